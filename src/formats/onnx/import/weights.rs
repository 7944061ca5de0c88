//! Telling weights from the other floats that a model stores.

use rustc_hash::{FxHashMap, FxHashSet};

use super::proto;
use crate::erased::IteratorExt;
use crate::tensor::Tensor;

/// The initializers that look like scalars, masks or running statistics.
pub(super) fn untrained<'a>(
    graph: &'a proto::Graph,
    initializers: &'a [(String, Tensor)],
) -> impl Iterator<Item = String> {
    let copies = graph.nodes.iter().filter(|node| node.op == "Identity");
    let originals: FxHashMap<_, _> = copies.flat_map(|node| node.outputs.iter().zip(&node.inputs)).collect_dyn();
    let operands = |places: fn(&str) -> std::ops::Range<usize>| -> FxHashSet<&str> {
        graph
            .nodes
            .iter()
            .flat_map(|node| places(&node.op).filter_map(|place| node.inputs.get(place)))
            .map(|name| originals.get(name).copied().unwrap_or(name).as_str())
            .collect_dyn()
    };
    let statistics = operands(|op| if op == "BatchNormalization" { 3..5 } else { 0..0 });
    let weights = operands(|op| match op {
        "Conv" | "ConvTranspose" | "Gemm" | "MatMul" | "PRelu" | "BatchNormalization" | "InstanceNormalization" => 1..3,
        _ => 0..0,
    });
    let is_untrained = move |(name, tensor): &&(String, Tensor)| {
        let is_weight = weights.contains(name.as_str()) || name.ends_with("bias") || name.ends_with("weight");
        let is_scalar = tensor.shape().is_empty() || (tensor.scalars().len() == 1 && !is_weight);
        let is_statistic = statistics.contains(name.as_str())
            || matches!(name.rsplit(['.', '_']).next(), Some("mean" | "var" | "std"));
        is_scalar || is_statistic || is_mask(tensor)
    };
    initializers.iter().filter(is_untrained).map(|(name, _)| name.clone())
}

/// Whether it has zeros and one other value, which is 1 or far below zero. A mask of one value hides nothing.
fn is_mask(tensor: &Tensor) -> bool {
    const HIDES: f64 = -1e4;

    let numbers = || tensor.scalars().map(|x| x.real());
    let other = numbers().find(|&x| x != 0.0).filter(|&x| x == 1.0 || x <= HIDES);
    other
        .is_some_and(|other| numbers().all(|x| x == 0.0 || x == other) && (other != 1.0 || numbers().any(|x| x == 0.0)))
}

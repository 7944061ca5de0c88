//! Planning the values that a segment computes once for many runs.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use super::host_program::{PrecomputePlan, PrepackedWeight, WeightSource};
use super::lower::lower;
use super::plan::ResultTarget;
use super::schedule::schedule_in_order;
use crate::erased::IteratorExt;
use crate::ir::ops::{Constant, PackNarrow, Slice, Transpose};
use crate::ir::{Block, Node, Op, PerValue, Value};
use crate::passes::{Constancy, prune};
use crate::tensor::{PackedForm, Packing, Permutation};

/// Plans the results of `block`, and puts them in the order that the plan gives them in among the parameters of `rest`.
/// The plan has no slots yet.
pub(super) fn plan_precomputation(block: Block, rest: &mut Block, constancy: Constancy) -> PrecomputePlan {
    let producers = block.producers();
    let param_indices: FxHashMap<_, _> = block.params.iter().copied().zip(0..).collect_dyn();
    let (mut weights, mut packed, mut computed) = (Vec::new(), Vec::new(), Vec::new());
    let mut is_packed = block.table(false);
    for &result in &block.results {
        let weight = prepacked_weight(&block, &producers, &param_indices, result);
        is_packed[result] = weight.is_some();
        if weight.is_some() { &mut packed } else { &mut computed }.push(result);
        weights.extend(weight);
    }
    let param_count = block.params.len();
    rest.params.splice(param_count.., packed.iter().chain(&computed).copied());

    let targets = vec![ResultTarget::New; computed.len()];
    let mut block = Block { results: computed, ..block };
    block.params.extend(packed);
    block.nodes.retain(|node| !is_packed[node.results[0]]);
    // In stages, the intermediate forms of all weights would be alive at once.
    let mut plan = lower(&one_result_at_a_time(prune(&block)), &targets);
    schedule_in_order(&mut plan);
    let packed_params = weights.iter().filter_map(|weight| match weight.source {
        WeightSource::Param(param) => Some(param),
        WeightSource::Constant(_) => None,
    });
    let sources = plan.used_params().filter(|&param| param < param_count).chain(packed_params).collect_dyn();
    PrecomputePlan { plan, weights, sources, shared_results: (constancy == Constancy::AcrossRuns).then(Mutex::default) }
}

/// Orders the nodes of a block by the first of its results that needs them.
fn one_result_at_a_time(mut block: Block) -> Block {
    let mut first_need = block.table(usize::MAX);
    for (index, &result) in block.results.iter().enumerate().rev() {
        first_need[result] = index;
    }
    let need_of = |first_need: &PerValue<usize>, node: &Node| {
        node.results.iter().map(|&result| first_need[result]).min().unwrap_or(0)
    };
    for node in block.nodes.iter().rev() {
        let own = need_of(&first_need, node);
        node.operands.iter().for_each(|&operand| first_need[operand] = first_need[operand].min(own));
    }
    // The sort is stable, so each node still comes after those that it reads.
    block.nodes.sort_by_key(|node| need_of(&first_need, node));
    block
}

/// Describes a value that packs a parameter or a constant, or one of its equal parts along the first axis, after any reshapes
/// and at most one transpose.
fn prepacked_weight(
    block: &Block,
    producers: &PerValue<Option<&Node>>,
    param_indices: &FxHashMap<Value, usize>,
    packed: Value,
) -> Option<PrepackedWeight> {
    let Node { op, operands, .. } = producers[packed]?;
    let mut stored = *operands.first()?;
    let form = match op {
        Op::Pack(pack) => PackedForm::Floats {
            shape: block.types[stored].fixed_shape()?.try_into().ok()?,
            is_transposed: pack.transposed,
        },
        &Op::PackNarrow(PackNarrow(layout)) => PackedForm::Narrow(layout),
        _ => return None,
    };
    let (mut permutation, mut part) = (None, None);
    let source = loop {
        let Some(node) = producers[stored] else { break WeightSource::Param(*param_indices.get(&stored)?) };
        match &node.op {
            Op::Constant(Constant(tensor)) => break WeightSource::Constant(tensor.clone()),
            Op::Reshape(_) => {}
            Op::Transpose(Transpose { order }) if permutation.is_none() && part.is_none() && order.len() > 1 => {
                let ty = &block.types[node.operands[0]];
                permutation = Some(Permutation {
                    element_size: ty.dtype().size(),
                    shape: ty.fixed_shape()?,
                    order: order.clone(),
                });
            }
            Op::Slice(Slice { axis: 0, bounds }) if part.is_none() => {
                let [start, end] = [bounds[0].fixed()?, bounds[1].fixed()?];
                let shape = block.types[node.operands[0]].fixed_shape().filter(|shape| !shape.contains(&0))?;
                let len = end.checked_sub(start).filter(|&len| len > 0 && start % len == 0 && shape[0] % len == 0)?;
                part = Some([start / len, shape[0] / len]);
            }
            _ => return None,
        }
        stored = node.operands[0];
    };
    Some(PrepackedWeight { source, part, packing: Packing { permutation, form } })
}

//! What each value of a program is computed from.

use rustc_hash::FxHashMap;

use super::layout::Grid;
use crate::erased::IteratorExt;
use crate::ir::{Block, Graph, Init, Kind, Node, Op, PerValue, Value};
use crate::tensor::Scalar;

pub(super) struct Sources<'a> {
    pub(super) block: &'a Block,
    pub(super) producers: PerValue<Option<&'a Node>>,
    pub(super) mask: Value,
    pub(super) grid: Grid,
    /// The frozen scalar parameters that were declared with a value. Exporters store the constants of masks in those.
    pub(super) scalars: FxHashMap<Value, Scalar>,
    /// Whether a value depends on any other input or state than the mask and those scalars.
    pub(super) is_data: PerValue<bool>,
    /// Whether a value depends on any input.
    pub(super) is_fed: PerValue<bool>,
    /// Whether the mask reaches a value without going through a matmul, a normalisation or the like.
    pub(super) is_masked: PerValue<bool>,
}

impl<'a> Sources<'a> {
    /// `mask` is the name of an input of two axes.
    pub(super) fn new(Graph { block, interface }: &'a Graph, mask: &str) -> Self {
        let mask = interface.declarations[mask].value;
        let frozen = interface.declarations.iter().filter(|(name, _)| interface.frozen.contains(*name));
        let scalars = frozen.filter(|(_, declared)| declared.update.is_none()).filter_map(|(_, declared)| {
            let Init::Value(tensor) = declared.kind.init()? else { return None };
            block.types[declared.value].count().is_one().then_some(())?;
            Some((declared.value, tensor.scalars().next()?))
        });
        let scalars: FxHashMap<_, _> = scalars.collect_dyn();
        let data = block.params.iter().copied().filter(|param| *param != mask && !scalars.contains_key(param));
        let inputs = interface.declarations.values().filter(|declared| declared.kind == Kind::Input);

        let mut is_masked = block.table(false);
        is_masked[mask] = true;
        for node in block.nodes.iter().filter(|node| carries_mask(&node.op)) {
            is_masked[node.results[0]] = node.operands.iter().any(|&operand| is_masked[operand]);
        }
        Self {
            block,
            producers: block.producers(),
            mask,
            grid: Grid::of(&block.types[mask]),
            is_data: block.descendants(data),
            is_fed: block.descendants(inputs.map(|declared| declared.value)),
            is_masked,
            scalars,
        }
    }

    /// The number that a value of one element is, if it is a constant or a frozen parameter.
    pub(super) fn number(&self, value: Value) -> Option<Scalar> {
        match self.producers[value].map(|node| &node.op) {
            None => self.scalars.get(&value).copied(),
            Some(Op::Fill(fill)) => Some(fill.value),
            Some(Op::Constant(constant)) => constant.0.scalars().next(),
            Some(_) => None,
        }
    }
}

/// Whether an op only moves elements, by a rule that does not depend on data.
pub(super) fn is_movement(op: &Op) -> bool {
    matches!(op, Op::Reshape(_) | Op::Conform(_) | Op::Broadcast(_) | Op::Transpose(_) | Op::Slice(_) | Op::Concat(_))
}

fn carries_mask(op: &Op) -> bool {
    op.is_elementwise()
        || is_movement(op)
        || matches!(op, Op::StopGradient(_) | Op::Gather(_) | Op::Take(_) | Op::Softmax(_))
}

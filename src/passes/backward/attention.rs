//! Choosing the decomposed attention whose gradient can be fused.

use rustc_hash::FxHashMap;

use super::activity::active_values;
use crate::erased::IteratorExt;
use crate::ir::{Block, Value};
use crate::passes::attention::DecomposedAttention;

/// The attention of a block, by its result, whose scores and weights get a gradient only through that result.
///
/// `observed` are the values whose gradient is given or wanted.
pub(super) fn fusable_attention(
    block: &Block,
    observed: impl Iterator<Item = Value>,
    wanted: &[Value],
) -> FxHashMap<Value, DecomposedAttention> {
    let mut found = DecomposedAttention::all_in(block);
    if found.is_empty() {
        return found;
    }
    let mut reads = block.table(0);
    for value in block.nodes.iter().flat_map(|node| &node.operands).copied().chain(observed) {
        reads[value] += 1;
    }
    // The gradient of a mask needs the weights to be stored, so a learned one gains nothing. But most scalars in masks
    // are constants of an imported model, whose gradient no run fetches.
    let tensors: Vec<_> = wanted.iter().copied().filter(|&value| !block.types[value].count().is_one()).collect_dyn();
    let is_learned = active_values(block, &tensors);
    found.retain(|_, attention| {
        attention.inner.iter().all(|&(value, own)| reads[value] == own)
            && !attention.modifiers().any(|value| is_learned[value])
    });
    found
}

//! Attention with dropout on its weights, which the attention op has no place for.

use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::ops::{self, Fill, MatMul, OpDef};
use crate::ir::{Type, Var};

/// `op` on its operands, with dropout on the weights in training.
///
/// This builds both the op and its decomposed form, and selects between them. The mode is a constant by the time that a
/// program is compiled, so only one of the two runs.
pub(super) fn attend_with_dropout<'g>(op: ops::Attention, operands: &[Var<'g>], rate: f64) -> Result<Var<'g>> {
    ensure!((0.0..=1.0).contains(&rate), Type, "the rate of dropout must be 0 to 1, not {rate}");
    let types: Vec<Type> = operands.iter().map(|operand| operand.ty()).collect_dyn();
    op.infer(&types.iter().collect_dyn::<Vec<_>>())?;

    let g = operands[0].guard();
    let training = g.training();
    // Selecting the operands too cuts the op's gradient off in training, where it would be computed from zeros.
    let gated: Vec<_> = operands.iter().map(|&operand| training.select(0.0, operand)).collect_dyn();
    let fused = g.emit(op, &gated)[0];

    let dtype = types[0].dtype();
    let wide: Vec<_> = operands.iter().map(|operand| operand.cast(dtype.widened())).collect_dyn();
    let [q, k, v] = [wide[0], wide[1], wide[2]];
    let weights = weights(op, q, k, wide.get(3).copied()) * dropout_factors(q, k, rate)?;
    let padded = weights.apply_with(MatMul::PLAIN, by_head(v)).transpose([0, 2, 1, 3]);
    let decomposed = if is_ragged(q) { padded.sequence_unpad_as(q) } else { padded };
    Ok(training.select(decomposed.cast(dtype), fused))
}

/// Whether an operand is `[seqs/steps, heads, width]` rather than `[batch, steps, heads, width]`.
fn is_ragged(x: Var<'_>) -> bool {
    x.ty().rank() == 3
}

/// An operand as `[batch, heads, steps, width]`.
fn by_head(x: Var<'_>) -> Var<'_> {
    if is_ragged(x) { x.padded_with_zeros() } else { x }.transpose([0, 2, 1, 3])
}

/// The weights, `[batch, heads, queries, keys]`. Those of padded keys are zero.
fn weights<'g>(op: ops::Attention, q: Var<'g>, k: Var<'g>, mask: Option<Var<'g>>) -> Var<'g> {
    let scores = by_head(q).apply_with(MatMul::new(false, true), by_head(k)) * op.scale.real();
    let mut scores = mask.map_or(scores, |mask| scores + mask);
    let key = scores.indices_along(3);
    if op.is_causal {
        scores = key.less_equal(scores.indices_along(2).unsqueeze(1)).select(scores, f64::NEG_INFINITY);
    }
    if is_ragged(k) {
        scores = key.less(k.sequence_lengths().aligned_first(4)).select(scores, f64::NEG_INFINITY);
    }
    scores.safe_softmax(3)
}

/// What dropout multiplies each weight by.
///
/// A draw depends on its row and on its place in that row. So the padded keys are drawn as the outermost axis of a row,
/// and ragged queries as rows of their own. No draw then depends on the lengths of the other sequences.
fn dropout_factors<'g>(q: Var<'g>, k: Var<'g>, rate: f64) -> Result<Var<'g>> {
    let ty = q.ty();
    let [count, queries, heads, _] = ops::Attention::sizes(&ty)?;
    let [_, keys, ..] = ops::Attention::sizes(&k.ty())?;
    let draw = |shape| Fill::exactly(ty.with_shape(shape), 1.0).map(|ones| q.beside(ones, &[]).dropout(rate));
    Ok(match is_ragged(q) {
        true => draw(vec![q.dim(0), keys, heads])?.padded_with_zeros().transpose([0, 3, 1, 2]),
        false => draw(vec![count, keys, heads, queries])?.transpose([0, 2, 3, 1]),
    })
}

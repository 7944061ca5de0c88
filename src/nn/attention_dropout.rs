//! Attention with dropout on its weights, which the attention op has no place for.

use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::ops::{self, Fill, OpDef};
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
    let decomposed = op.decomposed(&wide, Some(dropout_factors(wide[0], wide[1], rate)?));
    Ok(training.select(decomposed.cast(dtype), fused))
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
    Ok(match ty.rank() == 3 {
        true => draw(vec![q.dim(0), keys, heads])?.padded_with_zeros().transpose([0, 3, 1, 2]),
        false => draw(vec![count, keys, heads, queries])?.transpose([0, 2, 3, 1]),
    })
}

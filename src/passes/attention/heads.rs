//! Finding keys and values whose heads are repeated, as in grouped-query attention.

use crate::ir::ops::{Binary, OpDef};
use crate::ir::{Dim, Op, Var};

/// Keys and values before each of their heads was repeated, if both were repeated equally often.
pub(in crate::passes) fn unrepeated_pair<'g>(k: Var<'g>, v: Var<'g>) -> Option<(Var<'g>, Var<'g>)> {
    unrepeated(k).zip(unrepeated(v)).filter(|(k, v)| k.dim(-2) == v.dim(-2))
}

fn unrepeated(x: Var<'_>) -> Option<Var<'_>> {
    /// The most transposes, casts and scales that are followed.
    const MAX_DEPTH: usize = 8;

    along(x, x.ty().rank() - 2, MAX_DEPTH)
}

fn along(x: Var<'_>, axis: usize, max_depth: usize) -> Option<Var<'_>> {
    let max_depth = max_depth.checked_sub(1)?;
    let ty = x.ty();
    let (op, operands) = x.producer()?;
    match op {
        Op::Transpose(ref transpose) => Some(along(operands[0], transpose.order[axis], max_depth)?.apply(op)),
        Op::Cast(_) => Some(along(operands[0], axis, max_depth)?.apply(op)),
        Op::Binary(Binary::Mul | Binary::Div) => {
            let heads = along(operands[0], axis, max_depth)?;
            let factor = match operands[1].producer()? {
                (Op::Fill(fill), _) => heads.fill_like(fill.value.real()),
                (Op::Broadcast(_), one) if one[0].ty().count().is_one() => one[0].broadcast_like(heads),
                _ => return None,
            };
            Some(heads.apply_with(op, factor))
        }
        Op::Reshape(_) if operands[0].ty() == ty => along(operands[0], axis, max_depth),
        // All heads are one.
        Op::Broadcast(_) => (operands[0].ty() == ty.with_dim(axis, 1)).then_some(operands[0]),
        // The heads are merged with an axis after them, along which they were broadcast.
        Op::Reshape(reshape) if reshape.requirements(&[&operands[0].ty()]).is_empty() => {
            let (Op::Broadcast(broadcast), source) = operands[0].producer()? else { return None };
            let heads = broadcast.shape.get(axis)?;
            let with_copies =
                |copies: Dim| [&ty.shape()[..axis], &[heads.clone(), copies], &ty.shape()[axis + 1..]].concat();
            let is_repetition = broadcast.shape == with_copies(ty.shape()[axis].divide(heads)?)
                && source[0].ty().shape() == with_copies(Dim::ONE);
            is_repetition.then(|| source[0].reshaped(ty.with_dim(axis, heads).shape()))
        }
        _ => None,
    }
}

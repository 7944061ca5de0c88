//! Rewriting the ops that have no kernel in terms of those that do.

use super::rewrite::{Site, one, rewrite};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{Cast, Halves, Normalize, Reduce, Scan, Softmax, Yield};
use crate::ir::{Block, Op, Var, Vars};
use crate::tensor::DType;

pub(super) fn is_half(dtype: DType) -> bool {
    dtype.widened() != dtype
}

/// Makes arithmetic on `f16` and `bf16` go through f32.
pub(super) fn widen_halves(block: &Block) -> Result<Block> {
    let mut any = false;
    block.walk(&mut |block| {
        let mut operands = block.nodes.iter().flat_map(|node| &node.operands);
        any |= operands.any(|&operand| is_half(block.types[operand].dtype()));
    });
    if !any {
        return Ok(block.clone());
    }
    rewrite(block, |site| {
        if let Op::Scan(scan) = site.op {
            return Some(widen_sums(site, scan));
        }
        let is_widened = |dtype: &DType| is_half(*dtype) && site.op.describe().halves == Halves::Widened;
        let half = site.operands.first().map(|x| x.dtype()).filter(is_widened)?;
        let widened = site.operands.iter().map(|&x| if x.dtype() == half { widen(x) } else { x });
        let results = site.g.emit(
            site.op.allowing_bf16(half == DType::BF16 || site.op.allows_bf16()),
            &widened.collect_dyn::<Vars<'_>>(),
        );
        Some(results.into_iter().map(|result| result.cast(half)).collect_dyn())
    })
}

/// Casts to f32 before any ops that only rearrange `x`. The cast then meets the one that made the half, and both fuse
/// with the op before them, so the half is never stored.
fn widen(mut x: Var<'_>) -> Var<'_> {
    let mut moves = Vec::new();
    while let Some((op @ (Op::Reshape(_) | Op::Conform(_) | Op::Transpose(_) | Op::Broadcast(_)), source)) =
        x.producer()
    {
        moves.push(op);
        x = source[0];
    }
    moves.into_iter().rfold(x.cast(DType::F32), Var::apply)
}

/// Keeps a loop's sums in f32 until it ends, since a half stops growing after some hundred terms.
fn widen_sums<'g>(site: &Site<'_, 'g>, scan: &Scan) -> Vars<'g> {
    let mut widened = scan.clone();
    let producers = scan.body.producers();
    let body = &mut widened.body;
    for (result, (term, how)) in scan.results().enumerate() {
        let ty = &scan.body.types[term];
        if how == Yield::Sum && is_half(ty.dtype()) {
            let narrowed = producers[term].filter(|node| matches!(node.op, Op::Cast(_))).map(|node| node.operands[0]);
            body.results[result] =
                narrowed.filter(|&wide| body.types[wide].dtype() == DType::F32).unwrap_or_else(|| {
                    body.add_node(Cast(DType::F32), &[term], ty.with_dtype(DType::F32), &site.node.origin)
                });
        }
    }
    let results = site.g.emit(widened, site.operands).into_iter().zip(scan.body.types_of(&scan.body.results));
    results.map(|(result, ty)| result.cast(ty.dtype())).collect_dyn()
}

/// Decomposes softmax and normalisation, so that they fuse with their neighbours, and makes each
/// reduction one of a single axis.
pub(super) fn decompose(block: &Block) -> Result<Block> {
    rewrite(block, |site| match *site.op {
        Op::Softmax(Softmax { axis, log }) => {
            let x = site.operands[0];
            let shifted = x - along(x, axis, |x, axis| x.max_axis(axis));
            let exp = shifted.exp();
            let total = along(exp, axis, |x, axis| x.sum_axis(axis));
            Some(one(if log { shifted - total.log() } else { exp / total }))
        }
        Op::Normalize(Normalize { axis, epsilon }) => {
            let x = site.operands[0];
            let centred = x - along(x, axis, |x, axis| x.mean_axis(axis));
            let variance = along(centred * centred, axis, |x, axis| x.mean_axis(axis));
            let scale = 1.0 / (variance + epsilon.real()).sqrt();
            Some([centred * scale, scale].into_iter().collect_dyn())
        }
        Op::Reduce(ref reduce) => {
            let x = site.operands[0];
            let reduction = reduce.reduction;
            let order = order_of_axes(&reduce.axes, x.ty().rank());
            let reduced = order.iter().enumerate().fold(x, |x, (done, &axis)| {
                let gone = order[..done].iter().filter(|&&earlier| earlier < axis).count();
                x.apply(Reduce { reduction, axes: vec![axis - gone], keep: false })
            });
            Some(one(reduced.reshaped(&reduce.shape(&x.ty(), reduce.keep))))
        }
        _ => None,
    })
}

/// The last axis goes first, where it fuses. But if the channels of images are kept it goes last, since `simplify`
/// can take only the other axes past the transpose from a convolution's layout.
fn order_of_axes(axes: &[usize], rank: usize) -> Vec<usize> {
    let mut order: Vec<_> = axes.iter().rev().copied().collect_dyn();
    if axes.last().is_some_and(|&axis| axis + 1 == rank) && !axes.contains(&1) {
        order.rotate_left(1);
    }
    order
}

/// Reduces one axis, and puts it back with size 1.
fn along<'g>(x: Var<'g>, axis: usize, reduce: fn(Var<'g>, isize) -> Var<'g>) -> Var<'g> {
    reduce(x, axis as isize).unsqueeze(axis as isize)
}

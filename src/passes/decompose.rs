//! Rewriting the ops that have no kernel in terms of those that do.

use super::rewrite::{one, rewrite};
use crate::error::Result;
use crate::ir::ops::{Normalize, Reduce, Softmax};
use crate::ir::{Block, Op, Var, Vars};
use crate::tensor::DType;

/// Makes arithmetic on `f16` and `bf16` go through f32.
pub(super) fn widen_halves(block: &Block) -> Result<Block> {
    let is_half = |dtype: DType| matches!(dtype, DType::F16 | DType::BF16);
    let mut any = false;
    block.walk(&mut |block| {
        let mut operands = block.nodes.iter().flat_map(|node| &node.operands);
        any |= operands.any(|&operand| is_half(block.types[operand].dtype()));
    });
    if !any {
        return Ok(block.clone());
    }
    rewrite(block, |site| {
        let computes = matches!(
            site.op,
            Op::Unary(_)
                | Op::Binary(_)
                | Op::Reduce(_)
                | Op::Softmax(_)
                | Op::Normalize(_)
                | Op::MatMul(_)
                | Op::SumTo(_)
                | Op::ScatterAdd(_)
                | Op::SegmentReduce(_)
        );
        let half = site.operands.first().map(|x| x.dtype()).filter(|&dtype| computes && is_half(dtype))?;
        let widened = site.operands.iter().map(|&x| if x.dtype() == half { x.cast(DType::F32) } else { x });
        let results = site.g.emit(site.op.clone(), &widened.collect::<Vars<'_>>());
        Some(results.into_iter().map(|result| result.cast(half)).collect())
    })
}

/// Spells out softmax and normalisation, so that they fuse with their neighbours, and makes each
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
            Some([centred * scale, scale].into_iter().collect())
        }
        Op::Reduce(ref reduce) => {
            let (x, reduction) = (site.operands[0], reduce.reduction);
            let axes = reduce.axes.iter().rev();
            let reduced = axes.fold(x, |x, &axis| x.apply(Reduce { reduction, axes: vec![axis], keep: false }));
            Some(one(reduced.reshaped(&reduce.shape(&x.ty(), reduce.keep))))
        }
        _ => None,
    })
}

/// Reduces one axis, and puts it back with size 1.
fn along<'g>(x: Var<'g>, axis: usize, reduce: fn(Var<'g>, isize) -> Var<'g>) -> Var<'g> {
    reduce(x, axis as isize).unsqueeze(axis as isize)
}

//! Finding attention that is decomposed into matmuls and a softmax, as it is in imported models.

use super::fold::filled_with;
use super::rewrite::{one, rewrite};
use crate::error::Result;
use crate::ir::ops::{Attention, Binary, MatMul, OpDef, RightLayout, Softmax, has_fast_kernels};
use crate::ir::{Block, Dim, Op, Var};
use crate::tensor::Scalar;

/// Whether a block has a softmax of stacked matrices, and so might have attention.
pub(super) fn may_have_attention(block: &Block) -> bool {
    let mut found = false;
    block.walk(&mut |block| {
        let is_stacked = |node: &crate::ir::Node| block.types[node.results[0]].rank() > 2;
        found |= block.nodes.iter().any(|node| matches!(node.op, Op::Softmax(_)) && is_stacked(node));
    });
    found
}

/// Rewrites `softmax(q·kᵀ · scale + mask) · v`, over stacks of matrices, to one op that stores no scores.
///
/// Only the rounding changes. The transposes that this adds cancel those of a model that splits its heads.
pub(super) fn find_attention(block: &Block) -> Result<Block> {
    rewrite(block, |site| {
        let (Op::MatMul(MatMul::PLAIN), &[weights, v]) = (site.op, site.operands) else { return None };
        let (Op::Softmax(Softmax { axis, log: false }), scores) = weights.producer()? else { return None };
        let shape = weights.ty().shape().to_vec();
        let is_dense = shape.len() > 2 && shape.len() <= 4 && !shape[0].is_ragged();
        (is_dense && axis + 1 == shape.len() && has_fast_kernels(v.dtype())).then_some(())?;
        let (Scores { q, k, scale }, mask) = match scores[0].producer()? {
            (Op::Binary(Binary::Add), terms) => {
                [0, 1].into_iter().find_map(|side| Some((Scores::of(terms[side])?, Some(terms[1 - side]))))?
            }
            _ => (Scores::of(scores[0])?, None),
        };
        let with_heads = |x| if shape.len() == 3 { Var::unsqueeze(x, 1) } else { x };
        let by_step = [q, k, v].map(|x| with_heads(x).transpose([0, 2, 1, 3]));
        let operands = Vec::from_iter(by_step.into_iter().chain(mask.map(|mask| with_heads(before_broadcast(mask)))));
        let op = Attention { scale: Scalar::Real(scale), is_causal: false, is_strict: true };
        let y = site.g.emit(op, &operands)[0].transpose([0, 2, 1, 3]);
        Some(one(if shape.len() == 3 { y.squeeze(1) } else { y }))
    })
}

/// `q·kᵀ · scale`.
struct Scores<'g> {
    q: Var<'g>,
    k: Var<'g>,
    scale: f64,
}

impl<'g> Scores<'g> {
    fn of(scores: Var<'g>) -> Option<Self> {
        let (op, x) = scores.producer()?;
        let scaled = |side: usize, factor: fn(f64) -> f64| {
            let scale = Some(factor(filled_with(x[1 - side])?.real())).filter(|&scale| (scale as f32).is_normal())?;
            Self::of(x[side]).filter(|inner| inner.scale == 1.0).map(|inner| Self { scale, ..inner })
        };
        match op {
            Op::MatMul(MatMul { transpose_left: false, right }) => {
                let rank = x[1].ty().rank();
                let k = if right == RightLayout::Transposed { x[1] } else { x[1].moved(rank - 1, rank - 2) };
                Some(Self { q: x[0], k, scale: 1.0 })
            }
            Op::Binary(Binary::Mul) => scaled(0, |scale| scale).or_else(|| scaled(1, |scale| scale)),
            Op::Binary(Binary::Div) => scaled(0, f64::recip),
            _ => None,
        }
    }
}

/// A mask before it was broadcast along any axis but the last.
fn before_broadcast(mask: Var<'_>) -> Var<'_> {
    let Some((Op::Broadcast(broadcast), small)) = mask.producer() else { return mask };
    let own = small[0].ty();
    let full = &broadcast.shape;
    if !broadcast.requirements(&[&own]).is_empty() || own.shape().last() != full.last() {
        return mask;
    }
    small[0].reshaped(&[&vec![Dim::ONE; full.len() - own.rank()], own.shape()].concat())
}

//! Finding attention that is decomposed into matmuls and a softmax, as it is in imported models, and giving attention
//! its operands in their smallest form.

mod causal;
mod heads;
mod pattern;

pub(super) use self::heads::unrepeated_pair;
pub(super) use self::pattern::DecomposedAttention;
use super::rewrite::{one, rewrite, rewrite_with};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{Attention, AttentionGrad, has_fast_kernels};
use crate::ir::{Block, Node, Op, Vars};

/// Whether a block has a softmax of stacked matrices, and so might have decomposed attention.
pub(super) fn may_have_attention(block: &Block) -> bool {
    let mut found = false;
    block.walk(&mut |block| {
        let is_stacked = |node: &Node| block.types[node.results[0]].rank() > 2;
        found |= block.nodes.iter().any(|node| matches!(node.op, Op::Softmax(_)) && is_stacked(node));
    });
    found
}

/// Rewrites `softmax(q·kᵀ · scale + mask) · v`, over stacks of matrices, to one op that stores no scores.
///
/// Only the rounding changes. The transposes that this adds cancel those of a model that splits its heads.
pub(super) fn find_attention(block: &Block) -> Result<Block> {
    let analyse = |block: &Block, _: Option<&_>| DecomposedAttention::all_in(block);
    rewrite_with(block, analyse, |site, found| {
        found.get(&site.node.results[0])?.result(&|value| site.var(value)).map(one)
    })
}

/// Gives attention a causal mask as two rows and a limit for each query, and keys and values whose heads are not
/// repeated. Its memory is then linear in the length. No bits change, unless a hidden value is not finite.
pub(super) fn compact_attention(block: &Block) -> Result<Block> {
    rewrite(block, |site| {
        let (Op::Attention(op) | Op::AttentionGrad(AttentionGrad(op))) = *site.op else { return None };
        has_fast_kernels(site.operands[0].dtype().widened()).then_some(())?;
        let is_gradient = matches!(site.op, Op::AttentionGrad(_));
        let (forward, dy) = site.operands.split_at(site.operands.len() - usize::from(is_gradient));
        let (&[q, k, v], masks) = forward.split_first_chunk()?;

        let shared = unrepeated_pair(k, v);
        let split = causal::split(masks).filter(|_| q.ty().rank() == 4);
        let mut form = op.form;
        (form.shares_heads, form.has_limits) = (shared.is_some(), split.is_some());
        let (k, v) = shared.unwrap_or((k, v));
        let operands: Vars<'_> =
            [q, k, v].iter().chain(split.as_deref().unwrap_or(masks)).chain(dy).copied().collect_dyn();
        let op = Attention { form, ..op };
        Some(site.g.emit(if is_gradient { Op::from(AttentionGrad(op)) } else { op.into() }, &operands))
    })
}

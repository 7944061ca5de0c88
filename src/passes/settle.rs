//! Work that need not be repeated: packing right operands, and all that depends only on
//! *settled* values, which are constants and the state that a plan does not change.

use super::prune;
use super::rewrite::{one, rewrite_with};
use crate::error::Result;
use crate::ir::ops::{MatMul, Pack, RightLayout, Role, Scan};
use crate::ir::{Block, Op, PerValue};
use crate::tensor::DType;

/// The values that are the same in every run, given which parameters are.
fn settled_values(block: &Block, params: impl IntoIterator<Item = bool>) -> PerValue<bool> {
    let mut settled = block.table(false);
    block.params.iter().zip(params).for_each(|(&param, is_settled)| settled[param] = is_settled);
    for node in &block.nodes {
        let mut fixed = node.op.dims().iter().all(|dim| dim.fixed().is_some());
        if let Op::Fused(fused) = &node.op {
            fixed = fused.body.nodes.iter().flat_map(|node| node.op.dims()).all(|dim| dim.fixed().is_some());
        }
        let is_settled = fixed && node.operands.iter().all(|&operand| settled[operand]);
        node.results.iter().for_each(|&result| settled[result] = is_settled);
    }
    settled
}

/// Packs the right operand of a product ahead of time if it is settled, or invariant in a loop.
pub(super) fn pack_once(block: &Block, settled: &[bool]) -> Result<Block> {
    let reused = |block: &Block, scan: Option<&Scan>| match scan {
        Some(scan) => settled_values(block, scan.roles.iter().map(|&role| role == Role::Invariant)),
        None => settled_values(block, settled.iter().copied()),
    };
    rewrite_with(block, reused, |site, reused| {
        let (&Op::MatMul(product), &[a, b]) = (site.op, site.operands) else { return None };
        let shape = b.ty().fixed_shape().filter(|shape| shape.len() == 2)?;
        (reused[site.node.operands[1]] && b.dtype() == DType::F32).then(|| {
            let packed = b.apply(Pack { transposed: product.right == RightLayout::Transposed });
            let right = RightLayout::Packed(shape[product.right_axes()[1]]);
            one(a.apply_with(MatMul { right, ..product }, packed))
        })
    })
}

/// Splits off the settled values that other work reads.
///
/// The first block computes them from the same parameters. The second is the rest, which takes
/// them as further parameters.
pub(crate) fn split_settled(block: &Block, params: &[bool]) -> (Block, Block) {
    let settled = settled_values(block, params.iter().copied());
    let mut read = block.table(false);
    for node in block.nodes.iter().filter(|node| !settled[node.results[0]]) {
        node.operands.iter().for_each(|&operand| read[operand] = true);
    }
    let (mut once, mut rest) = (Block { results: Vec::new(), ..block.clone() }, block.clone());
    rest.nodes.retain(|node| {
        let moves =
            !matches!(node.op, Op::Constant(_)) && node.results.iter().any(|&result| settled[result] && read[result]);
        if moves {
            once.results.extend(&node.results);
        }
        !moves
    });
    rest.params.extend(&once.results);
    (prune(&once), prune(&rest))
}

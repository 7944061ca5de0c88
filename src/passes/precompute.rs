//! Work that need not be repeated: packing right operands, and all that depends only on *settled*
//! values. Those are constants, the state that a plan does not change, and the invariants of a `while`.

use super::prune;
use super::rewrite::{one, rewrite_with};
use crate::error::Result;
use crate::ir::ops::{Convolve, MatMul, Pack, RightLayout, Role, Scan};
use crate::ir::{Atom, Block, Op, PerValue};
use crate::tensor::DType;

/// How long a parameter of a block keeps its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Constancy {
    /// For one call of the block.
    PerCall,
    /// For all rounds of a loop.
    PerLoop,
    /// From run to run.
    AcrossRuns,
}

/// The values that last at least so long, given how long the parameters do.
fn constant_values(block: &Block, params: impl IntoIterator<Item = Constancy>, least: Constancy) -> PerValue<bool> {
    let mut settled = block.table(false);
    block.params.iter().zip(params).for_each(|(&param, constancy)| settled[param] = constancy >= least);
    let changes = &mut |atom: &Atom| least == Constancy::AcrossRuns || atom.computed_name().is_some();
    for node in &block.nodes {
        let is_settled = node.operands.iter().all(|&operand| settled[operand]) && !node.op.any_atom(changes);
        node.results.iter().for_each(|&result| settled[result] = is_settled);
    }
    settled
}

/// Packs the right operand of a product ahead of time if it is settled, or invariant in a loop.
pub(super) fn prepack_weights(block: &Block, constancy: &[Constancy]) -> Result<Block> {
    let reused = |block: &Block, scan: Option<&Scan>| match scan {
        Some(scan) => {
            let constancy = scan
                .roles
                .iter()
                .map(|&role| if role == Role::Invariant { Constancy::AcrossRuns } else { Constancy::PerCall });
            constant_values(block, constancy, Constancy::AcrossRuns)
        }
        None => constant_values(block, constancy.iter().copied(), Constancy::PerLoop),
    };
    rewrite_with(block, reused, |site, reused| {
        let (Op::MatMul(matmul) | Op::Convolve(Convolve { matmul, is_winograd: false, .. })) = *site.op else {
            return None;
        };
        let (a, b) = (site.operands[0], site.operands[1]);
        let shape = b.ty().fixed_shape().filter(|shape| shape.len() == 2)?;
        (reused[site.node.operands[1]] && b.dtype() == DType::F32).then(|| {
            let packed = b.apply(Pack { transposed: matmul.right == RightLayout::Transposed });
            let right = RightLayout::Packed(shape[matmul.right_axes()[1]]);
            one(match (site.op, MatMul { right, ..matmul }) {
                (Op::Convolve(op), matmul) => a.apply_with(Convolve { matmul, ..op.clone() }, packed),
                (_, matmul) => a.apply_with(matmul, packed),
            })
        })
    })
}

/// Splits off the values that other work reads and that last at least so long.
///
/// The first block computes them from the same parameters. The second is the rest, which takes
/// them as further parameters.
pub(crate) fn split_precomputed(block: &Block, params: &[Constancy], least: Constancy) -> (Block, Block) {
    let settled = constant_values(block, params.iter().copied(), least);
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

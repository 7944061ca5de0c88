//! Work that need not be repeated: prepacking weights, and precomputing all that depends only on values that stay
//! the same. Those are constants, the state that a run leaves alone, and the invariants of a loop.

use super::narrow::pack_halves;
use super::prune;
use super::rewrite::{one, rewrite_with};
use crate::error::Result;
use crate::ir::ops::{Convolve, ConvolveTransposed, MatMul, Pack, RightLayout, Role, Scan, has_fast_kernels};
use crate::ir::{Atom, Block, Op, PerValue};

/// How long a parameter of a block keeps its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Constancy {
    /// It may differ in each call of the block.
    PerCall,
    /// It is the same in all rounds of a loop.
    PerLoop,
    /// It is the same from run to run, until the user sets it.
    AcrossRuns,
}

/// Marks the values that stay the same for at least as long as `least`, given the constancy of the parameters.
fn constant_values(block: &Block, params: impl IntoIterator<Item = Constancy>, least: Constancy) -> PerValue<bool> {
    let mut constant = block.table(false);
    block.params.iter().zip(params).for_each(|(&param, constancy)| constant[param] = constancy >= least);
    let changes = &mut |atom: &Atom| least == Constancy::AcrossRuns || atom.computed_name().is_some();
    for node in &block.nodes {
        let is_constant = node.operands.iter().all(|&operand| constant[operand]) && !node.op.any_atom(changes);
        node.results.iter().for_each(|&result| constant[result] = is_constant);
    }
    constant
}

/// Prepacks the right operand of each matmul that can be precomputed, or that is invariant in a scan.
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
        let (Op::MatMul(matmul)
        | Op::Convolve(Convolve { matmul, is_winograd: false, .. })
        | Op::ConvolveTransposed(ConvolveTransposed { matmul, .. })) = *site.op
        else {
            return None;
        };
        let a = site.operands[0];
        let b = site.operands[1];
        let shape = b.ty().fixed_shape().filter(|shape| shape.len() == 2)?;
        (reused[site.node.operands[1]] && has_fast_kernels(b.dtype())).then(|| {
            let (right, packed) = pack_halves(matmul, b).unwrap_or_else(|| {
                let packed = b.apply(Pack { transposed: matmul.right == RightLayout::Transposed });
                (RightLayout::Packed(shape[matmul.right_axes()[1]]), packed)
            });
            one(match (site.op, MatMul { right, ..matmul }) {
                (Op::Convolve(op), matmul) => a.apply_with(Convolve { matmul, ..op.clone() }, packed),
                (Op::ConvolveTransposed(op), matmul) => {
                    a.apply_with(ConvolveTransposed { matmul, ..op.clone() }, packed)
                }
                (_, matmul) => a.apply_with(matmul, packed),
            })
        })
    })
}

/// Splits off the values that other work reads and that stay the same for at least as long as `least`.
///
/// The first block computes them from the same parameters. The second is the rest, which takes
/// them as further parameters.
pub(crate) fn split_precomputed(block: &Block, params: &[Constancy], least: Constancy) -> (Block, Block) {
    let constant = constant_values(block, params.iter().copied(), least);
    let mut read = block.table(false);
    for node in block.nodes.iter().filter(|node| !constant[node.results[0]]) {
        node.operands.iter().for_each(|&operand| read[operand] = true);
    }
    let mut precomputed = Block { results: Vec::new(), ..block.clone() };
    let mut rest = block.clone();
    rest.nodes.retain(|node| {
        let moves =
            !matches!(node.op, Op::Constant(_)) && node.results.iter().any(|&result| constant[result] && read[result]);
        if moves {
            precomputed.results.extend(&node.results);
        }
        !moves
    });
    rest.params.extend(&precomputed.results);
    (prune(&precomputed), prune(&rest))
}

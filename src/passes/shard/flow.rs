//! Whether replicas can share a node, which follows from how its op describes its axes.

use super::sizes::Sharding;
use crate::error::{Result, ensure};
use crate::ir::ops::Reduction;
use crate::ir::{Block, Node, Op};

/// How replicas share the work of a node.
pub(super) enum Flow {
    /// Each replica computes its own part. If there is a reduction, a result without the batch's axis is partial,
    /// and the replicas' results are merged with that reduction.
    Local(Option<Reduction>),
    /// The op reduces over the batch's axis and broadcasts the result back, so it must be decomposed first.
    Decomposed,
}

/// How replicas share a node, or why they cannot. Its types have no more than one sharded axis each.
pub(super) fn flow(sharding: &Sharding, block: &Block, node: &Node) -> Result<Flow> {
    let types = block.types_of(&node.operands);
    for requirement in node.op.def().requirements(&types) {
        let [a, b] = &requirement.sizes;
        ensure!(
            sharding.has(a) == sharding.has(b),
            Shard,
            "it relates the sizes {a} and {b}, and only one is shared out"
        );
    }

    let flow = node.op.describe().axes;
    let mut touches_batch = false;
    let mut mixes_batch = false;
    for (operand, ty) in types.iter().enumerate() {
        if let Some(axis) = sharding.axis(ty)? {
            touches_batch = true;
            mixes_batch |= flow.mixes_axis(operand, axis, ty.rank());
        }
    }
    for (index, _) in node.op.dims().iter().enumerate().filter(|(_, dim)| sharding.has(dim)) {
        touches_batch = true;
        mixes_batch |= flow.mixes_size(index);
    }

    match &node.op {
        Op::Softmax(_) | Op::Normalize(_) if mixes_batch => return Ok(Flow::Decomposed),
        // The pass rewrites these in terms of the sizes of the whole batch.
        Op::Size(_) | Op::Iota(_) => mixes_batch = false,
        Op::Random(_) => {
            ensure!(!mixes_batch, Shard, "a draw needs the batch on its first axis");
        }
        Op::Scan(scan) => mixes_batch |= scan.body.any_op(&|op| op.dims().iter().any(|dim| sharding.has(dim))),
        _ => {}
    }
    ensure!(!mixes_batch, Shard, "it mixes the items of the batch");
    Ok(Flow::Local(flow.reduction.filter(|_| touches_batch)))
}

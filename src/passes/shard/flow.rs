//! What each op does with the axis of the batch.

use super::Sharding;
use crate::error::{Result, ensure};
use crate::ir::ops::{Factor, Measure, Reduction, Role};
use crate::ir::{Block, Node, Op};

pub(super) enum Flow {
    /// Each replica computes its own part. A result without the axis is a partial one, to be merged so.
    Local(Option<Reduction>),
    /// It reduces the axis and puts it back, and so must be spelled out.
    Composite,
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
    let axes = types.iter().map(|ty| sharding.axis(ty)).collect::<Result<Vec<_>>>()?;
    let is_along = |operand: usize, axis: usize| axes[operand] == Some(axis);
    let only_along_rows = axes.iter().flatten().all(|&axis| axis == 0);
    let has_sharded_sizes = |op: &Op| op.dims().iter().any(|dim| sharding.has(dim));

    let (is_possible, reduction) = match &node.op {
        Op::Softmax(op) if is_along(0, op.axis) => return Ok(Flow::Composite),
        Op::Normalize(op) if is_along(0, op.axis) => return Ok(Flow::Composite),
        Op::Reduce(reduce) => (true, Some(reduce.reduction)),
        Op::MatMul(_) | Op::SumTo(_) => (true, Some(Reduction::Sum)),
        Op::ScatterAdd(_) => (!has_sharded_sizes(&node.op), Some(Reduction::Sum)),
        Op::Spread(op) => (op.depths[0] > 0 || !sharding.has(&op.shape[1]), Some(Reduction::Sum)),
        Op::Conv(conv) => {
            let weight = usize::from(conv.gives == Factor::Output);
            (only_along_rows && (conv.gives == Factor::Weight || axes[weight].is_none()), Some(Reduction::Sum))
        }
        Op::Scan(scan) => {
            let is_own = |(&role, axis): (&Role, &Option<usize>)| {
                axis.is_none() || (role != Role::Invariant && *axis == Some(0))
            };
            let are_own = scan.roles.iter().zip(&axes).all(is_own);
            (are_own && !scan.body.any_op(&has_sharded_sizes), Some(Reduction::Sum))
        }
        Op::Attention(_) | Op::AttentionGrad(_) | Op::WindowPool(_) | Op::Unpool(_) => (only_along_rows, None),
        Op::Gather(_) => (!is_along(0, 0), None),
        Op::Scatter(_) => (!is_along(0, 0) && !is_along(1, 0), None),
        Op::Take(take) => (!is_along(0, 1) || take.depths[0] > 0, None),
        Op::Slice(slice) => (!is_along(0, slice.axis) && !has_sharded_sizes(&node.op), None),
        Op::Concat(concat) => (!axes.contains(&Some(concat.axis)), None),
        Op::ArgMax(op) => (!is_along(0, op.axis), None),
        Op::Cumulative(op) => (!is_along(0, op.axis), None),
        Op::ArgSort(_) => (!is_along(0, types[0].rank() - 1), None),
        Op::OneHot(_) => (!has_sharded_sizes(&node.op), None),
        Op::Random(_) => {
            ensure!(!has_sharded_sizes(&node.op), Shard, "a draw needs the batch on its first axis");
            (true, None)
        }
        Op::Orthonormalize(_) => (axes[0].is_none(), None),
        // A run finds the distinct elements among those of all replicas.
        Op::Sizing(sizing) if sizing.measure == Measure::Unique => (true, None),
        Op::Constant(_)
        | Op::Fill(_)
        | Op::Size(_)
        | Op::Lengths(_)
        | Op::Iota(_)
        | Op::Training(_)
        | Op::Sizing(_)
        | Op::Unary(_)
        | Op::Binary(_)
        | Op::Compare(_)
        | Op::Select(_)
        | Op::Cast(_)
        | Op::StopGradient(_)
        | Op::NanCheck(_)
        | Op::Reshape(_)
        | Op::Conform(_)
        | Op::Broadcast(_)
        | Op::Transpose(_)
        | Op::Softmax(_)
        | Op::Normalize(_)
        | Op::SegmentReduce(_)
        | Op::SegmentMask(_)
        | Op::SegmentExpand(_)
        | Op::While(_) => (true, None),
        Op::Pack(_)
        | Op::Im2col(_)
        | Op::Col2im(_)
        | Op::Convolve(_)
        | Op::Depthwise(_)
        | Op::Fused(_)
        | Op::Collective(_) => {
            unreachable!("{} comes after sharding", node.op.name())
        }
    };
    ensure!(is_possible, Shard, "it mixes the items of the batch");
    Ok(Flow::Local(reduction.filter(|_| axes.iter().any(Option::is_some) || has_sharded_sizes(&node.op))))
}

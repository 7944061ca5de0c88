//! Merging collectives, so that replicas synchronise as seldom as possible.

use std::cmp::Reverse;

use crate::erased::{IteratorExt, SliceExt};
use crate::ir::ops::Collective;
use crate::ir::{Block, Node, Op};

/// Puts each collective as late as it can be, and makes one of those that then fall together.
///
/// A training step is left with one for all its gradients, and its forward and backward work stay in
/// one plan unless the one needs a sum over the other.
pub(super) fn merge_collectives(block: &mut Block) {
    // How many collectives must follow each value, and each node, one after another.
    let mut heights = block.table(0);
    let mut greatest = 0;
    let mut nodes = Vec::new();
    for node in std::mem::take(&mut block.nodes).into_iter().rev() {
        let is_collective = matches!(node.op, Op::Collective(_));
        // Any later node may use a size that another host op defines.
        let least = if node.op.is_host_op() && !is_collective { greatest } else { 0 };
        let height = node.results.iter().map(|&result| heights[result]).fold(least, usize::max);
        node.operands
            .iter()
            .for_each(|&operand| heights[operand] = heights[operand].max(height + usize::from(is_collective)));
        greatest = greatest.max(height);
        nodes.push(((Reverse(height), !is_collective), node));
    }
    nodes.reverse();
    nodes.sort_dyn_by_key(|&(order, _)| order);
    nodes.dedup_by(|(order, node), (earlier_order, earlier)| match (&node.op, &mut *earlier) {
        (Op::Collective(Collective(more)), Node { op: Op::Collective(Collective(merges)), operands, results, .. })
            if order == earlier_order =>
        {
            merges.extend(more);
            operands.extend_from_slice(&node.operands);
            results.extend_from_slice(&node.results);
            true
        }
        _ => false,
    });
    block.nodes = nodes.into_iter().map(|(_, node)| node).collect_dyn();
}

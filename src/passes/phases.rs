//! Cutting a block at its host ops into segments, so that all sizes are known while each segment runs.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::erased::{IteratorExt, SliceExt};
use crate::ir::ops::{Measure, Sizing};
use crate::ir::{Block, Node, Op, Value};

/// One piece of a block that has been cut at its host ops. Its values keep the numbers that they have in the whole.
pub(crate) enum Phase {
    Segment(Block),
    HostOp(Node),
}

/// Whether an op is so cheap, or fuses so well, that each segment that reads its result should compute it again.
fn is_recomputed(op: &Op) -> bool {
    matches!(op, Op::Fill(_) | Op::Constant(_) | Op::Training(_) | Op::Broadcast(_) | Op::Reshape(_) | Op::Transpose(_))
}

/// The indices of the host ops, in groups whose operands one segment computes.
///
/// Consecutive ops that take a number as a size are one group if none needs another, as for the experts of a mixture.
/// Any other host op is a group by itself.
fn group_host_ops(block: &Block) -> Vec<Vec<usize>> {
    let is_count = |op: &Op| matches!(op, Op::Sizing(Sizing { measure: Measure::Count, .. }));
    let mut groups: Vec<Vec<usize>> = Vec::new();
    // How many groups must have run before a value can be computed, and before a size is known.
    let mut value_needs = block.table(0);
    let mut size_needs = FxHashMap::default();
    for (index, node) in block.nodes.iter().enumerate() {
        let mut needs = node.operands.iter().map(|&operand| value_needs[operand]).max().unwrap_or(0);
        node.op.any_atom(&mut |atom| {
            needs = needs.max(atom.name().and_then(|name| size_needs.get(name)).copied().unwrap_or(0));
            false
        });
        if node.op.is_host_op() {
            let follows_count = groups.last().is_some_and(|group| is_count(&block.nodes[group[0]].op));
            if !(is_count(&node.op) && follows_count && needs < groups.len()) {
                groups.push(Vec::new());
            }
            needs = groups.len();
            groups[needs - 1].push(index);
            size_needs.extend(node.op.defines().and_then(|size| Some((size.atom()?.name()?.clone(), needs))));
        }
        node.results.iter().for_each(|&result| value_needs[result] = needs);
    }
    groups
}

/// Cuts a pruned block into its early phases and its final segment. The final segment gives all results. It takes
/// the block's parameters, and then the values that it needs from the early phases.
///
/// Each node runs as late as it can, which leaves the most work together for the optimiser.
pub(crate) fn split_at_host_ops(block: Block) -> (Vec<Phase>, Block) {
    if !block.nodes.iter().any(|node| node.op.is_host_op()) {
        return (Vec::new(), block);
    }
    let groups = group_host_ops(&block);
    let mut done = block.table(false);
    block.params.iter().for_each(|&param| done[param] = true);
    // Makes a segment of the nodes before `end` that `roots` need and that no earlier phase has computed.
    let take_segment = |done: &mut crate::ir::PerValue<bool>, roots: &[Value], end: usize| {
        let mut wanted: FxHashSet<Value> = roots.iter().copied().collect_dyn();
        let mut nodes = Vec::new();
        for node in block.nodes[..end].iter().rev() {
            if node.results.iter().any(|result| !done[*result] && wanted.contains(result)) {
                wanted.extend(&node.operands);
                nodes.push(node.clone());
            }
        }
        nodes.reverse();
        let operands = nodes.iter().flat_map(|node| &node.operands).copied();
        let mut params: Vec<_> = operands.filter(|&operand| done[operand]).collect_dyn();
        params.sort_dyn();
        params.dedup();
        let kept = nodes.iter().filter(|node| !is_recomputed(&node.op));
        kept.flat_map(|node| &node.results).for_each(|&result| done[result] = true);
        Block { types: block.types.clone(), params, nodes, results: roots.to_vec() }
    };

    let mut early = Vec::new();
    for group in groups {
        let host_ops = || group.iter().map(|&index| &block.nodes[index]);
        let operands: Vec<_> = host_ops().flat_map(|host_op| &host_op.operands).copied().collect_dyn();
        let segment = take_segment(&mut done, &operands, group[group.len() - 1]);
        early.extend((!segment.nodes.is_empty()).then_some(Phase::Segment(segment)));
        for host_op in host_ops() {
            host_op.results.iter().for_each(|&result| done[result] = true);
            early.push(Phase::HostOp(host_op.clone()));
        }
    }
    let passed_on: Vec<_> = block.results.iter().copied().filter(|&result| done[result]).collect_dyn();
    let mut last = take_segment(&mut done, &block.results, block.nodes.len());
    let params = block.params.iter().chain(&last.params).chain(&passed_on).copied();
    last.params = params.collect_dyn::<indexmap::IndexSet<_>>().into_iter().collect_dyn();

    // A segment gives the values that the next host op or any later phase reads.
    let mut read: FxHashSet<Value> = last.params.iter().copied().collect_dyn();
    for phase in early.iter_mut().rev() {
        match phase {
            Phase::HostOp(host_op) => read.extend(host_op.operands.iter().filter(|&&operand| done[operand])),
            Phase::Segment(segment) => {
                let made = segment.nodes.iter().flat_map(|node| &node.results);
                segment.results =
                    made.filter(|it| read.contains(it) || segment.results.contains(it)).copied().collect_dyn();
                read.extend(&segment.params);
            }
        }
    }
    (early, last)
}

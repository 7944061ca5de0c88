//! Cutting a block at its turns, so that all sizes are known while each straight part runs.

use rustc_hash::FxHashSet;

use crate::ir::{Block, Node, Op, Value};

/// Both kinds keep the numbers that their values have in the whole block.
pub(crate) enum Phase {
    Segment(Block),
    HostOp(Node),
}

/// Whether each phase that reads a node's result is better off with its own copy of the node.
fn is_copied(op: &Op) -> bool {
    matches!(op, Op::Fill(_) | Op::Constant(_) | Op::Training(_) | Op::Broadcast(_) | Op::Reshape(_) | Op::Transpose(_))
}

/// The phases of a pruned block before its last, and that last one. It gives all results, and takes the
/// block's parameters and then what it needs of earlier phases.
///
/// Each node runs as late as it can, which leaves the most work together for the optimiser.
pub(crate) fn phases(block: Block) -> (Vec<Phase>, Block) {
    let turns = block.nodes.iter().enumerate().filter(|(_, node)| node.op.is_host_op());
    if turns.clone().next().is_none() {
        return (Vec::new(), block);
    }
    let mut done = block.table(false);
    block.params.iter().for_each(|&param| done[param] = true);
    // What is not done yet of the nodes before `end` that `roots` need.
    let slice = |done: &mut crate::ir::PerValue<bool>, roots: &[Value], end: usize| {
        let mut wanted: FxHashSet<Value> = roots.iter().copied().collect();
        let mut nodes = Vec::new();
        for node in block.nodes[..end].iter().rev() {
            if node.results.iter().any(|result| !done[*result] && wanted.contains(result)) {
                wanted.extend(&node.operands);
                nodes.push(node.clone());
            }
        }
        nodes.reverse();
        let operands = nodes.iter().flat_map(|node| &node.operands).copied();
        let mut params: Vec<_> = operands.filter(|&operand| done[operand]).collect();
        params.sort();
        params.dedup();
        let kept = nodes.iter().filter(|node| !is_copied(&node.op));
        kept.flat_map(|node| &node.results).for_each(|&result| done[result] = true);
        Block { types: block.types.clone(), params, nodes, results: roots.to_vec() }
    };

    let mut early = Vec::new();
    for (index, turn) in turns {
        let straight = slice(&mut done, &turn.operands, index);
        early.extend((!straight.nodes.is_empty()).then_some(Phase::Segment(straight)));
        turn.results.iter().for_each(|&result| done[result] = true);
        early.push(Phase::HostOp(turn.clone()));
    }
    let passed_on: Vec<_> = block.results.iter().copied().filter(|&result| done[result]).collect();
    let mut last = slice(&mut done, &block.results, block.nodes.len());
    let params = block.params.iter().chain(&last.params).chain(&passed_on).copied();
    last.params = params.collect::<indexmap::IndexSet<_>>().into_iter().collect();

    // A straight phase gives what its turn takes, and what later phases do.
    let mut read: FxHashSet<Value> = last.params.iter().copied().collect();
    for phase in early.iter_mut().rev() {
        match phase {
            Phase::HostOp(turn) => read.extend(turn.operands.iter().filter(|&&operand| done[operand])),
            Phase::Segment(straight) => {
                let made = straight.nodes.iter().flat_map(|node| &node.results);
                straight.results =
                    made.filter(|it| read.contains(it) || straight.results.contains(it)).copied().collect();
                read.extend(&straight.params);
            }
        }
    }
    (early, last)
}

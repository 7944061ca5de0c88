//! Removing the branches whose condition is a constant, as one on the training mode is in a copy for evaluation.

use crate::erased::IteratorExt;
use crate::ir::ops::{Control, Reshape, Role, While, Yield};
use crate::ir::{Block, Node, Op, Value, Values};

/// Replaces each such branch with its body, or with the values that it passes on if it does not run. A layer in it can then
/// keep state like any other. All values keep their numbers.
pub(super) fn inline_known_branches(block: &mut Block) {
    if block.nodes.iter().any(|node| matches!(node.op, Op::While(_))) {
        for node in std::mem::take(&mut block.nodes) {
            append(block, node);
        }
    }
}

fn append(block: &mut Block, node: Node) {
    let Some((branch, runs)) = known_branch(block, &node) else { return block.nodes.push(node) };
    let yielded = match runs {
        true => append_body(block, &branch.body, &node.operands),
        false => carried_operands(branch).map(|index| node.operands[index]).collect_dyn(),
    };
    for (&result, value) in node.results.iter().zip(yielded) {
        let op = Reshape { shape: block.types[result].shape().to_vec() }.into();
        let [operands, results] = [value, result].map(|value| Values::from_elem(value, 1));
        block.nodes.push(Node { op, operands, results, origin: node.origin.clone() });
    }
}

/// If a node is a branch with a constant condition: that branch, and whether it runs.
fn known_branch<'n>(block: &Block, node: &'n Node) -> Option<(&'n While, bool)> {
    let Op::While(branch) = &node.op else { return None };
    let is_plain = branch.span.control == Control::When
        && !branch.roles.contains(&Role::Step)
        && carried_operands(branch).count() == node.results.len();
    let condition = block.nodes.iter().rev().find(|earlier| earlier.results.contains(&node.operands[0]));
    let Op::Fill(fill) = &condition.filter(|_| is_plain)?.op else { return None };
    Some((branch, fill.value.is_true()))
}

/// For each result that is a carry, the index of its operand.
fn carried_operands(branch: &While) -> impl Iterator<Item = usize> {
    branch.yields.iter().filter_map(|&how| if let Yield::Carry(index) = how { Some(index) } else { None })
}

/// Copies the nodes of a body to the end of `block`, and returns the copies of its results.
fn append_body(block: &mut Block, body: &Block, arguments: &[Value]) -> Values {
    let mut copies = body.table(None);
    body.params.iter().zip(arguments).for_each(|(&param, &argument)| copies[param] = Some(argument));
    for node in &body.nodes {
        let operands = node.operands.iter().filter_map(|&operand| copies[operand]).collect_dyn();
        let copy = |&result: &Value| *copies[result].insert(block.types.push(body.types[result].clone()));
        let results = node.results.iter().map(copy).collect_dyn();
        append(block, Node { operands, results, ..node.clone() });
    }
    body.results.iter().filter_map(|&result| copies[result]).collect_dyn()
}

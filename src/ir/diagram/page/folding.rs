//! What the page needs to know in order to fold a program: which nodes it can hide, and which are the optimizer's.

use crate::ir::{Block, Graph, Kind, Node, Op, PerValue, StateRole, Type, Value, print};

/// A value with at most this many elements can be a shape, or a list of axes or bounds.
const MAX_SHAPE_LEN: usize = 16;

/// Marks the values that are only sizes and small constants: no input or state goes into them, and each has a few
/// elements or only repeats such a value. `given` tells whether the parameter with an index is one already.
pub(super) fn size_values(block: &Block, given: &dyn Fn(usize) -> bool) -> PerValue<bool> {
    let is_small = |ty: &Type| ty.count().fixed().is_some_and(|count| count <= MAX_SHAPE_LEN);
    let mut is_size = block.table(false);
    for (index, &param) in block.params.iter().enumerate() {
        is_size[param] = given(index);
    }
    for node in &block.nodes {
        let only_repeats =
            matches!(node.op, Op::Fill(_) | Op::Broadcast(_) | Op::Reshape(_) | Op::Conform(_) | Op::Cast(_));
        let hides = node.op.body().is_none()
            && node.operands.iter().all(|&operand| is_size[operand])
            && (only_repeats || node.results.iter().all(|&result| is_small(&block.types[result])));
        node.results.iter().for_each(|&result| is_size[result] = hides);
    }
    is_size
}

/// [`size_values`] for the body of a node, given those of the block around it.
pub(super) fn size_values_inside(node: &Node, body: &Block, outside: &PerValue<bool>) -> PerValue<bool> {
    size_values(body, &|param| print::keyword(&node.op, param).is_none() && outside[node.operands[param]])
}

/// Which parameters a value of the optimizer goes into.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Updates<'a> {
    Only(&'a str),
    /// Several parameters, as a global norm does, or none.
    Shared,
}

/// Finds the values that an optimizer computes.
///
/// A text or an older file does not record which nodes an optimizer has built. There they are the nodes that lead to no
/// named value, and that read a gradient or the optimizer's state.
pub(super) fn optimizer_values(Graph { block, interface }: &Graph) -> PerValue<Option<Updates<'_>>> {
    let mut leads_to_name = block.table(false);
    interface.labels.values().for_each(|&value| leads_to_name[value] = true);
    let mut updates = block.table(None);
    let mut reads_gradient = block.table(false);
    for (name, declared) in &interface.declarations {
        reads_gradient[declared.value] = declared.kind.role() == Some(StateRole::Optimizer);
        if let (Kind::Parameter(_), Some(update)) = (&declared.kind, declared.update) {
            updates[update] = Some(Updates::Only(name.as_str()));
        }
    }
    for (_, &value) in interface.labels.iter().filter(|(label, _)| interface.is_gradient(label)) {
        reads_gradient[value] = true;
    }

    let any = |marks: &PerValue<bool>, values: &[Value]| values.iter().any(|&value| marks[value]);
    for node in block.nodes.iter().rev() {
        let is_named = any(&leads_to_name, &node.results);
        let own = node.results.iter().fold(None, |own, &result| merge(own, updates[result]));
        for &operand in &node.operands {
            leads_to_name[operand] |= is_named;
            updates[operand] = merge(updates[operand], own);
        }
    }
    let mut found = block.table(None);
    for node in &block.nodes {
        let follows_gradient = any(&reads_gradient, &node.operands) && !any(&leads_to_name, &node.results);
        if node.origin.is_optimizer() || (follows_gradient && !node.origin.is_gradient()) {
            for &result in &node.results {
                reads_gradient[result] = true;
                found[result] = updates[result].or(Some(Updates::Shared));
            }
        }
    }
    found
}

fn merge<'a>(a: Option<Updates<'a>>, b: Option<Updates<'a>>) -> Option<Updates<'a>> {
    if a.is_some() && b.is_some() && a != b { Some(Updates::Shared) } else { a.or(b) }
}

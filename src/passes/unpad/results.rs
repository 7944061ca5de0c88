//! The values that a user sees: which they are, where their padding is, and what becomes of the other names.

use rustc_hash::FxHashSet;

use super::flow::operand_layouts;
use super::layout::Layout;
use super::sources::Sources;
use crate::erased::IteratorExt;
use crate::ir::{Graph, Node, Op, Program, Value};

/// The labels that must stay: the outputs, and the unread values that a user has added to an imported model.
pub(super) fn result_names(program: &Program) -> Vec<String> {
    let Graph { block, interface } = &*program.graph;
    let (used, producers) = (block.used(), block.producers());
    let outputs = program.outputs();
    let is_added =
        |value: Value| !used[value] && producers[value].is_some_and(|it| it.origin.imported_node().is_none());
    let labels = interface.labels.iter().filter(|&(name, &value)| outputs.contains(&name.as_str()) || is_added(value));
    labels.map(|(name, _)| name.clone()).collect_dyn()
}

/// The values of the named results and of the handles.
pub(super) fn result_values(graph: &Graph, names: &[String]) -> Vec<Value> {
    let interface = &graph.interface;
    names.iter().map(|name| interface.labels[name]).chain(interface.handles.values().copied()).collect_dyn()
}

/// The values that replace state.
pub(super) fn updates(graph: &Graph) -> impl Iterator<Item = Value> {
    graph.interface.declarations.values().filter_map(|declared| declared.update)
}

/// The layout in which a result has padded positions, if it has any.
///
/// An axis is evidently time if it has the mask's symbol. A fixed size may be a coincidence, and the order within a
/// merged axis does not show, so those must be followed back to an input.
pub(super) fn result_layout(sources: &Sources<'_>, value: Value) -> Option<Layout> {
    let grid = &sources.grid;
    let shape = sources.block.types[value].shape();
    let is_evident = |layout: &Layout| {
        let has_batch = layout
            .batch
            .as_ref()
            .is_none_or(|batch| shape[batch.axis] == grid.batch && (grid.batch.fixed().is_none() || batch.axis == 0));
        grid.time.fixed().is_none() && has_batch
    };
    sources.producers[value]?;
    grid.candidates(shape).into_iter().find(|layout| is_evident(layout) || comes_from_input(sources, value, layout))
}

/// Whether a layout leads back to the first two axes of an input.
fn comes_from_input(sources: &Sources<'_>, value: Value, layout: &Layout) -> bool {
    let Sources { block, grid, producers, is_fed, .. } = sources;
    let mut seen = FxHashSet::default();
    let mut pending = vec![(value, layout.clone())];
    while let Some((value, layout)) = pending.pop() {
        if !is_fed[value] || !grid.is_complete(&layout) || !seen.insert(value) {
            continue;
        }
        // An input may have been stretched to the sizes of the mask.
        let is_of_input = |node: &&Node| {
            matches!(node.op, Op::Broadcast(_))
                && producers[node.operands[0]].is_none()
                && layout.batch.is_some()
                && block.types[node.operands[0]].rank() == block.types[value].rank()
        };
        match producers[value].filter(|node| !is_of_input(node)) {
            None if grid.leading(block.types[value].shape()) == Some(layout.clone()) => return true,
            None => {}
            Some(node) => {
                let layouts = operand_layouts(grid, block, node, &layout).unwrap_or_default();
                pending.extend(node.operands.iter().copied().zip(layouts));
            }
        }
    }
    false
}

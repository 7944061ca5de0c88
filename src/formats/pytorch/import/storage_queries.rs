//! Leaves out the assertions about where a tensor lies in PyTorch's memory.
//!
//! After a slice whose bounds depend on data, the exporter asks for its storage offset, only to assert that this is not
//! negative. A program has no such offsets, so the question and all that follows from it are not built.

use rustc_hash::FxHashSet;

use super::schema::{Argument, Graph, Node};
use crate::erased::IteratorExt;

const QUERIES: [&str; 3] = ["sym_storage_offset", "sym_stride", "sym_is_contiguous"];

/// The nodes of a graph without such assertions. If an answer is put to any other use, these are all its nodes.
pub(super) fn needed_nodes(graph: &Graph) -> Vec<&Node> {
    let mut answers = FxHashSet::default();
    let mut needed = Vec::new();
    let mut is_used = false;
    for node in &graph.nodes {
        let is_query = node.target.split('.').nth(3).is_some_and(|name| QUERIES.contains(&name));
        if !is_query && !node.inputs.iter().any(|input| mentions(&input.arg, &answers)) {
            needed.push(node);
            continue;
        }
        is_used |= node.outputs.iter().any(|output| !output.tensor_names().is_empty());
        answers.extend(node.outputs.iter().filter_map(Argument::name));
    }
    is_used |= graph.outputs.iter().any(|output| mentions(output, &answers));
    if is_used { graph.nodes.iter().collect_dyn() } else { needed }
}

fn mentions(argument: &Argument, names: &FxHashSet<&str>) -> bool {
    match argument {
        Argument::List(items) => items.iter().any(|item| mentions(item, names)),
        single => single.name().is_some_and(|name| names.contains(name)),
    }
}

//! Lists all unsupported operators, arguments and dtypes of a program in one error, before anything is built.

use super::ops;
use super::schema::{Argument, Graph, NamedArgument};
use super::storage_queries::needed_nodes;
use crate::error::Result;
use crate::formats::build::UnsupportedFeatures;

pub(super) fn survey(graph: &Graph) -> Result<()> {
    let mut unsupported = UnsupportedFeatures::default();
    visit(graph, &mut unsupported);
    unsupported.into_result()
}

fn visit(graph: &Graph, unsupported: &mut UnsupportedFeatures) {
    for meta in graph.tensor_values.values() {
        if let Err(error) = meta.dtype() {
            unsupported.add(error.to_string());
        }
        if !meta.is_strided() {
            unsupported.add("a sparse tensor".to_owned());
        }
    }
    for node in needed_nodes(graph) {
        let found = ops::find(&node.target);
        let title = node.target.trim_start_matches("torch.ops.");
        if found.is_none() {
            unsupported.add(format!("the operator {title}"));
        }
        for NamedArgument { name, arg } in &node.inputs {
            if let Argument::Graph(inner) = arg {
                visit(&inner.graph, unsupported);
            }
            if found.is_some_and(|(row, _)| !row.takes(name)) && !matches!(arg, Argument::None(_)) {
                unsupported.add(format!("the argument `{name}` of {title}"));
            }
        }
    }
}

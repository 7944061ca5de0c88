//! Lists all unsupported operators, arguments and dtypes of a program in one error, before anything is built.

use super::schema::{Argument, Graph, NamedArgument};
use super::storage_queries::needed_nodes;
use super::{foreign, ops};
use crate::error::Result;
use crate::formats::build::UnsupportedFeatures;
use crate::formats::foreign::BoundOps;

pub(super) fn survey(graph: &Graph, bound_ops: &BoundOps) -> Result<()> {
    let mut unsupported = UnsupportedFeatures::default();
    visit(graph, bound_ops, &mut unsupported);
    unsupported.into_result()
}

fn visit(graph: &Graph, bound_ops: &BoundOps, unsupported: &mut UnsupportedFeatures) {
    for meta in graph.tensor_values.values() {
        if let Err(error) = meta.dtype() {
            unsupported.add(error.to_string());
        }
        if !meta.is_strided() {
            unsupported.add("a sparse tensor".to_owned());
        }
    }
    for node in needed_nodes(graph) {
        if foreign::function_for(bound_ops, &node.target).is_some() {
            continue;
        }
        let found = ops::find(&node.target);
        let title = node.target.trim_start_matches("torch.ops.");
        if found.is_none() {
            unsupported.add(format!("the operator {title}"));
        }
        for NamedArgument { name, arg } in &node.inputs {
            if let Argument::Graph(inner) = arg {
                visit(&inner.graph, bound_ops, unsupported);
            }
            if found.is_some_and(|(row, _)| !row.takes(name)) && !matches!(arg, Argument::None(_)) {
                unsupported.add(format!("the argument `{name}` of {title}"));
            }
        }
    }
}

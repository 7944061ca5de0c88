//! Lists all unsupported operators, arguments and dtypes of a program in one error, before anything is built.

use super::ops;
use super::schema::{Argument, Graph, NamedArgument};
use crate::error::Result;
use crate::formats::build::Lacking;

pub(super) fn survey(graph: &Graph) -> Result<()> {
    let mut lacking = Lacking::default();
    visit(graph, &mut lacking);
    lacking.into_result()
}

fn visit(graph: &Graph, lacking: &mut Lacking) {
    for meta in graph.tensor_values.values() {
        if let Err(error) = meta.dtype() {
            lacking.add(error.to_string());
        }
        if !meta.is_strided() {
            lacking.add("a sparse tensor".to_owned());
        }
    }
    for node in &graph.nodes {
        let found = ops::find(&node.target);
        let title = node.target.trim_start_matches("torch.ops.");
        if found.is_none() {
            lacking.add(format!("the operator {title}"));
        }
        for NamedArgument { name, arg } in &node.inputs {
            if let Argument::Graph(inner) = arg {
                visit(&inner.graph, lacking);
            }
            if found.is_some_and(|(row, _)| !row.takes(name)) && !matches!(arg, Argument::None(_)) {
                lacking.add(format!("the argument `{name}` of {title}"));
            }
        }
    }
}

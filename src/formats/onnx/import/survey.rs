//! Finding all that a model has and we lack, before anything is built.

use super::{ops, proto, tensor};
use crate::error::Result;
use crate::formats::build::UnsupportedFeatures;

/// The newest version of the default operator set whose ops are known.
const NEWEST: i64 = 27;

pub(super) fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

pub(super) fn standard_version(opsets: &[proto::Opset]) -> Option<i64> {
    opsets.iter().find(|opset| is_standard(opset.domain())).map(|opset| opset.version)
}

pub(super) fn function_of<'a>(model: &'a proto::Model, node: &proto::Node) -> Option<&'a proto::Function> {
    model.functions.iter().find(|it| (&it.name, &it.domain, &it.overload) == (&node.op, &node.domain, &node.overload))
}

struct Survey<'a> {
    model: &'a proto::Model,
    unsupported: UnsupportedFeatures,
    /// The functions that are called.
    called: Vec<&'a proto::Function>,
}

pub(super) fn survey(model: &proto::Model, graph: &proto::Graph) -> Result<()> {
    let mut survey = Survey { model, unsupported: UnsupportedFeatures::default(), called: Vec::new() };
    let opset = standard_version(&model.opsets);
    survey.graph(graph, opset);
    for index in 0.. {
        let Some(function) = survey.called.get(index) else { break };
        survey.nodes(&function.nodes, standard_version(&function.opsets).or(opset));
    }
    survey.unsupported.into_result()
}

impl<'a> Survey<'a> {
    fn dtype(&mut self, code: i64, of: &str) {
        if let Err(error) = tensor::dtype(code) {
            self.unsupported.add(format!("{} in {of}", error.to_string().trim_end_matches(" is not supported")));
        }
    }

    fn graph(&mut self, graph: &'a proto::Graph, opset: Option<i64>) {
        for _ in graph.sparse_initializers.iter() {
            self.unsupported.add("a sparse initializer".to_owned());
        }
        for stored in graph.initializers.iter() {
            self.dtype(stored.dtype.into(), "an initializer");
        }
        let declared = graph.inputs.iter().filter_map(proto::ValueInfo::tensor_type).filter(|ty| ty.dtype != 0);
        for ty in declared {
            self.dtype(ty.dtype.into(), "an input");
        }
        self.nodes(&graph.nodes, opset);
    }

    fn nodes(&mut self, nodes: &'a [proto::Node], opset: Option<i64>) {
        for node in nodes {
            for graph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
                self.graph(graph, opset);
            }
            let op = &node.op;
            let is_in_domain =
                if ops::is_of_runtime(op) { node.domain == ops::RUNTIME_DOMAIN } else { is_standard(&node.domain) };
            // ONNX Runtime's ops have only one version.
            let opset = if ops::is_of_runtime(op) { Some(NEWEST) } else { opset };
            match (function_of(self.model, node), ops::find(op).filter(|_| is_in_domain), opset) {
                (Some(function), ..) => {
                    let is_known = |name: &String| {
                        function.attributes.contains(name) || function.defaults.iter().any(|it| it.name == *name)
                    };
                    for attribute in node.attributes.iter().filter(|attribute| !is_known(&attribute.name)) {
                        self.unsupported.add(format!("the attribute `{}` of {op}", attribute.name));
                    }
                    self.called
                        .extend((!self.called.iter().any(|&known| std::ptr::eq(known, function))).then_some(function));
                }
                (_, Some(row), Some(opset)) if (ops::oldest_opset(op)..=NEWEST).contains(&opset) => {
                    for attribute in &node.attributes {
                        self.attribute(row, attribute);
                    }
                }
                (_, Some(_), opset) => self.unsupported.add(format!("the op {op} of opset {}", opset.unwrap_or(0))),
                (_, None, _) if node.domain.is_empty() => self.unsupported.add(format!("the op {op}")),
                (_, None, _) => self.unsupported.add(format!("the op {op} of {}", node.domain)),
            }
        }
    }

    fn attribute(&mut self, row: &ops::Row, attribute: &proto::Attribute) {
        let op = row.name;
        let name = attribute.name.as_str();
        row.unsupported_attribute(name, attribute)
            .into_iter()
            .for_each(|unsupported| self.unsupported.add(unsupported));
        for stored in attribute.tensor.iter() {
            self.dtype(stored.dtype.into(), op);
        }
        for &code in attribute.int.iter().filter(|&&code| code != 0 && matches!(name, "to" | "dtype" | "output_dtype"))
        {
            self.dtype(code, op);
        }
    }
}

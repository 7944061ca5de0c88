//! Finding all that a model has and we lack, before anything is built.

use rustc_hash::FxHashMap;

use super::proto::is_standard;
pub(super) use super::proto::standard_version;
use super::{foreign, ops, proto, tensor};
use crate::error::Result;
use crate::formats::build::UnsupportedFeatures;
use crate::formats::foreign::BoundOps;

/// The newest version of the default operator set whose ops are known.
const NEWEST: i64 = 29;

pub(super) fn function_of<'a>(model: &'a proto::Model, node: &proto::Node) -> Option<&'a proto::Function> {
    model.functions.iter().find(|it| (&it.name, &it.domain, &it.overload) == (&node.op, &node.domain, &node.overload))
}

struct Survey<'a> {
    model: &'a proto::Model,
    bound_ops: &'a BoundOps,
    unsupported: UnsupportedFeatures,
    /// The functions that are called.
    called: Vec<&'a proto::Function>,
    /// The initializers of fewer than 8 bits so far.
    narrow: FxHashMap<&'a str, &'a proto::Tensor>,
}

pub(super) fn survey(model: &proto::Model, graph: &proto::Graph, bound_ops: &BoundOps) -> Result<()> {
    let mut survey = Survey {
        model,
        bound_ops,
        unsupported: UnsupportedFeatures::default(),
        called: Vec::new(),
        narrow: FxHashMap::default(),
    };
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
        for stored in graph.initializers.iter() {
            if tensor::is_narrow(stored.dtype) {
                self.narrow.insert(&stored.name, stored);
            } else {
                self.dtype(stored.dtype.into(), "an initializer");
            }
        }
        for output in &graph.outputs {
            self.narrow_value(&output.name, "an output");
        }
        let declared = graph.inputs.iter().filter_map(proto::ValueInfo::tensor_type).filter(|ty| ty.dtype != 0);
        for ty in declared {
            self.dtype(ty.dtype.into(), "an input");
        }
        self.nodes(&graph.nodes, opset);
    }

    fn nodes(&mut self, nodes: &'a [proto::Node], opset: Option<i64>) {
        for node in nodes {
            if foreign::function_for(self.bound_ops, node).is_some() {
                self.narrow_operands(node);
                continue;
            }
            for graph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
                self.graph(graph, opset);
            }
            // The ops of other domains have the domain in their names, and only one version.
            let unqualified = node.op.strip_prefix(&node.domain).and_then(|rest| rest.strip_prefix('.'));
            let op = unqualified.unwrap_or(&node.op);
            let row = ops::find(&node.op).filter(|_| unqualified.is_some() || is_standard(&node.domain));
            let opset = if unqualified.is_some() { Some(NEWEST) } else { opset };
            self.narrow_operands(node);
            match (function_of(self.model, node), row, opset) {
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

    /// Integers of fewer than 8 bits are read as bytes, which only ops that turn them into other dtypes do not show.
    fn narrow_operands(&mut self, node: &proto::Node) {
        const CONVERSIONS: [&str; 4] =
            ["Cast", "DequantizeLinear", "com.microsoft.DequantizeLinear", "com.microsoft.GatherBlockQuantized"];

        if !CONVERSIONS.contains(&node.op.as_str()) {
            node.inputs.iter().for_each(|input| self.narrow_value(input, &node.op));
        }
    }

    fn narrow_value(&mut self, name: &str, of: &str) {
        if let Some(stored) = self.narrow.get(name) {
            self.dtype(stored.dtype.into(), of);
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

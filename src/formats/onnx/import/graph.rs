//! Walking graphs and functions, and finding their values by name.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashMap;

use super::node::{Item, Node};
use super::straight_through::Surrogates;
use super::survey::{function_of, standard_version};
use super::weights::{Address, Revision, Storage, StoredTensors};
use super::{foreign, ops, proto, tensor};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::Known;
use crate::formats::build::assume::Use;
use crate::formats::foreign::BoundOps;
use crate::ir::{Guard, Var};
use crate::limits::NODES;
use crate::origin::Origin;
use crate::tensor::Tensor;

/// How deep functions and subgraphs may nest.
const MOST_DEPTH: usize = 48;

pub(super) struct Importer<'a, 'g> {
    pub(super) g: &'g Guard,
    pub(super) known: Known<'g>,
    pub(super) stored: StoredTensors<'a, 'g>,
    pub(super) surrogates: Surrogates<'g>,
    /// Whether only one branch is built of each `If` that sizes or example feeds decide.
    pub(super) decides_branches: bool,
    bound_ops: &'a BoundOps,
    model: &'a proto::Model,
    pub(super) store: &'a tensor::Store<'a>,
    /// The node at which building has failed.
    pub(super) place: RefCell<Option<String>>,
    visited: Cell<usize>,
}

/// The values of a graph or of a call of a function.
pub(super) struct Frame<'f, 'a, 'g> {
    values: FxHashMap<&'a str, Item<'g>>,
    /// That of the enclosing graph, whose values and attributes this sees too.
    outer: Option<&'f Frame<'f, 'a, 'g>>,
    /// Those that the function was called with, and then its defaults.
    attributes: Vec<(&'a str, &'a proto::Attribute)>,
    pub(super) opset: i64,
    depth: usize,
}

impl<'a, 'g> Frame<'_, 'a, 'g> {
    pub(super) fn define(&mut self, name: &'a str, item: Item<'g>) {
        self.values.insert(name, item);
    }

    /// Whether it is that of the model's own graph.
    pub(super) fn is_top(&self) -> bool {
        self.depth == 0
    }

    pub(super) fn get(&self, name: &str) -> Result<Item<'g>> {
        let found = std::iter::successors(Some(self), |frame| frame.outer).find_map(|frame| frame.values.get(name));
        found.cloned().ok_or_else(|| error!(Format, "`{name}` is used before it is defined"))
    }
}

impl<'a, 'g> Importer<'a, 'g> {
    pub(super) fn new(
        g: &'g Guard,
        model: &'a proto::Model,
        store: &'a tensor::Store<'a>,
        revision: &'a Revision,
        bound_ops: &'a BoundOps,
        decides_branches: bool,
    ) -> Self {
        Self {
            g,
            bound_ops,
            decides_branches,
            stored: StoredTensors::new(revision),
            known: Known::default(),
            surrogates: Surrogates::default(),
            model,
            store,
            place: RefCell::default(),
            visited: Cell::new(0),
        }
    }

    pub(super) fn top_frame<'f>(&self) -> Frame<'f, 'a, 'g> {
        let opset = standard_version(&self.model.opsets).unwrap_or(0);
        Frame { values: FxHashMap::default(), outer: None, attributes: Vec::new(), opset, depth: 0 }
    }

    /// How the nodes of the model's own graph use one of its values. Any subgraph may read its shape.
    pub(super) fn uses_of(&self, name: &str) -> Vec<Use<'a>> {
        let using = |node: &'a proto::Node| match (&node.inputs[..], &node.outputs[..]) {
            _ if node.attributes.iter().any(|attribute| attribute.graph.is_some()) => Some(Use::Shape),
            (inputs, _) if !inputs.iter().any(|input| input == name) => None,
            ([_], [result]) if ops::is_elementwise(&node.op) => Some(Use::Elementwise(result)),
            _ => Some(if node.op == "Shape" { Use::Shape } else { Use::Other }),
        };
        self.model.graph.iter().flat_map(|graph| &graph.nodes).filter_map(using).collect_dyn()
    }

    /// Builds nodes, and gives their values their names if they are those of the model's own graph.
    pub(super) fn nodes(&self, frame: &mut Frame<'_, 'a, 'g>, nodes: &'a [proto::Node], are_named: bool) -> Result<()> {
        ensure!(frame.depth <= MOST_DEPTH, Unsupported, "functions and graphs nest more than {MOST_DEPTH} deep");
        for node in nodes.iter().take_while(|_| !self.g.has_failed()) {
            self.visited.set(self.visited.get() + 1);
            ensure!(self.visited.get() <= NODES, Unsupported, "the model has more than {NODES} nodes");
            let name = [&node.name].into_iter().chain(&node.outputs).find(|name| !name.is_empty());
            let title = format!("{} `{}`", node.op, name.map_or("", String::as_str));
            let origin = self.g.origin().in_imported_node(&title);
            let origin = module_of(node).into_iter().fold(origin, Origin::with_scope);
            let built = self.g.at(&origin, || self.node(frame, node));
            let outcome = built.and_then(|items| {
                ensure!(
                    node.outputs.iter().skip(items.len()).all(String::is_empty),
                    Unsupported,
                    "only {} outputs are supported",
                    items.len()
                );
                for (name, item) in node.outputs.iter().zip(items).filter(|(name, _)| !name.is_empty()) {
                    if let (Item::Tensor(var), true) = (&item, are_named)
                        && !self.stored.is_named(*var, name)
                    {
                        self.g.label_imported(name, *var);
                    }
                    frame.define(name, item);
                }
                Ok(())
            });
            if outcome.map_err(|error| self.g.fail(error)).is_err() || self.g.has_failed() {
                self.place.borrow_mut().get_or_insert(title);
            }
        }
        Ok(())
    }

    fn node(&self, frame: &Frame<'_, 'a, 'g>, node: &'a proto::Node) -> Result<Vec<Item<'g>>> {
        let inputs = node.inputs.iter().map(|name| if name.is_empty() { Ok(Item::Absent) } else { frame.get(name) });
        let mut inputs = inputs.collect_dyn::<Result<Vec<_>>>()?;
        let resolve = |attribute: &'a proto::Attribute| match attribute.reference.as_str() {
            "" => Some((attribute.name.as_str(), attribute)),
            reference => frame.attributes.iter().find(|it| it.0 == reference).map(|it| (attribute.name.as_str(), it.1)),
        };
        let mut attributes: Vec<_> = node.attributes.iter().filter_map(resolve).collect_dyn();
        if let Some(function) = foreign::function_for(self.bound_ops, node) {
            return foreign::build(self.g, function, &inputs, &attributes, node.outputs.len());
        }
        let Some(function) = function_of(self.model, node) else {
            let row = ops::find(&node.op).expect("the survey has found all ops");
            // What a function's caller has chosen is known only now.
            if let Some(unsupported) =
                attributes.iter().flat_map(|(name, attribute)| row.unsupported_attribute(name, attribute)).next()
            {
                return Err(error!(Unsupported, "{unsupported} is not supported"));
            }
            self.stored.note_operands(row.name, &mut inputs);
            let node = Node { importer: self, frame, inputs, attributes, outputs: &node.outputs };
            return self.g.at(&self.g.origin().part_of(row.name), || (row.build)(&node));
        };
        attributes.extend(function.defaults.iter().map(|default| (default.name.as_str(), default)).as_dyn());
        let opset = standard_version(&function.opsets).unwrap_or(frame.opset);
        let mut inner = Frame { attributes, opset, depth: frame.depth + 1, ..self.top_frame() };
        let given = inputs.into_iter().chain(std::iter::repeat(Item::Absent));
        for (name, item) in function.inputs.iter().zip(given) {
            inner.define(name, item);
        }
        self.nodes(&mut inner, &function.nodes, false)?;
        function.outputs.iter().map(|name| inner.get(name)).collect_dyn()
    }

    /// The value of a `Constant` node. It is a parameter if an earlier build has found it to be a weight.
    pub(super) fn constant(&self, node: &Node<'_, 'a, 'g>, value: &Tensor) -> Var<'g> {
        let Some((&(_, attribute), name)) = node.attributes.first().zip(node.outputs.first()) else {
            return self.g.constant(value);
        };
        let address = Address::of(attribute);
        self.stored.parameter_at(self.g, address).unwrap_or_else(|| {
            let var = self.g.constant(value);
            let storage =
                if node.frame.depth == 0 { Storage::Constant(address) } else { Storage::LocalConstant(address) };
            self.stored.add(var, name, value, storage);
            var
        })
    }

    /// The value of an initializer of a subgraph. A float matrix is a parameter, and so is any other weight.
    fn local_initializer(&self, stored: &proto::Tensor) -> Result<Var<'g>> {
        let address = Address::of(stored);
        if let Some(parameter) = self.stored.parameter_at(self.g, address) {
            return Ok(parameter);
        }
        let name = &stored.name;
        let value = tensor::read(stored, self.store)?;
        // Another graph may use the name for something else.
        let is_later = || self.model.graph.iter().flat_map(|top| &top.nodes).any(|node| node.outputs.contains(name));
        if value.dtype().is_float() && value.shape().len() > 1 && !self.g.has_name(name) && !is_later() {
            return Ok(self.stored.declare(self.g, address, name, &value));
        }
        let var = self.g.constant(&value);
        self.stored.add(var, name, &value, Storage::LocalInitializer(address));
        Ok(var)
    }

    /// Builds a graph that is an attribute, and gives its outputs.
    pub(super) fn subgraph(
        &self,
        outer: &Frame<'_, 'a, 'g>,
        graph: &'a proto::Graph,
        inputs: Vec<Item<'g>>,
    ) -> Result<Vec<Item<'g>>> {
        ensure!(
            inputs.len() == graph.inputs.len(),
            Format,
            "its graph takes {} inputs, not {}",
            graph.inputs.len(),
            inputs.len()
        );
        let attributes = outer.attributes.clone();
        let depth = outer.depth + 1;
        let mut frame = Frame { outer: Some(outer), attributes, depth, opset: outer.opset, ..self.top_frame() };
        for stored in &graph.initializers {
            frame.define(&stored.name, self.local_initializer(stored)?.into());
        }
        for (input, item) in graph.inputs.iter().zip(inputs) {
            frame.define(&input.name, item);
        }
        self.nodes(&mut frame, &graph.nodes, false)?;
        graph.outputs.iter().map(|output| frame.get(&output.name)).collect_dyn()
    }
}

/// The path of the module that a node comes from, if PyTorch has recorded it. That is the last entry but one of a list
/// such as `['', 'encoder', 'encoder.dense', 'linear_3']`.
fn module_of(node: &proto::Node) -> Option<&str> {
    let scopes = node.metadata.iter().find(|pair| pair.key == "pkg.torch.onnx.name_scopes")?;
    scopes.value.rsplit('\'').nth(3)
}

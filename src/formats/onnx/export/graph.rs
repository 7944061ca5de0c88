//! Adding nodes to an ONNX graph, and computing sizes in it.

use std::cell::{Cell, RefCell};

use rustc_hash::{FxHashMap, FxHashSet};

use super::proto::{self, Attribute, AttributeType};
use super::tensor;
use crate::erased::IteratorExt;
use crate::formats::dense::Dense;
use crate::ir::{Atom, Dim, Function, Type};
use crate::tensor::{DType, Scalar, Tensor};

/// What all graphs of a model share.
pub(super) struct Names {
    taken: RefCell<FxHashSet<String>>,
    pub(super) needs_recent_opset: Cell<bool>,
}

impl Names {
    pub(super) fn new(dense: &Dense) -> Self {
        let results =
            dense.block.nodes.iter().flat_map(|node| &node.results).filter_map(|&result| dense.names[result].as_ref());
        let edges = dense.inputs.iter().chain(&dense.outputs).map(|(name, _)| name);
        let taken =
            results.chain(edges).chain(dense.weights.iter().flat_map(|weight| &weight.names)).cloned().collect_dyn();
        Self { taken: RefCell::new(taken), needs_recent_opset: Cell::new(false) }
    }

    pub(super) fn fresh(&self, stem: &str) -> String {
        let mut taken = self.taken.borrow_mut();
        let name = (taken.len()..)
            .map(|number| format!("{}_{number}", stem.to_lowercase()))
            .find(|name| !taken.contains(name));
        name.inspect(|name| _ = taken.insert(name.clone())).unwrap_or_default()
    }
}

/// What a graph, and any graph inside it, can use again.
#[derive(Clone, Default)]
pub(super) struct Scope {
    /// The input and axis of each symbol that is fed.
    fed: FxHashMap<Dim, (String, usize)>,
    /// Each is a vector of `i64`.
    pub(super) shapes: FxHashMap<Vec<Dim>, String>,
    scalars: FxHashMap<(DType, Scalar), String>,
}

pub(super) struct Builder<'a> {
    pub(super) names: &'a Names,
    pub(super) scope: Scope,
    nodes: Vec<proto::Node>,
}

fn attribute(name: &str, attribute_type: AttributeType) -> Attribute {
    Attribute { name: name.to_owned(), attribute_type: attribute_type as i32, ..Default::default() }
}

pub(super) fn int(name: &str, value: impl TryInto<i64>) -> Attribute {
    Attribute { int: value.try_into().ok(), ..attribute(name, AttributeType::Int) }
}

pub(super) fn ints(name: &str, values: impl IntoIterator<Item = usize>) -> Attribute {
    Attribute {
        ints: values.into_iter().map(|value| value as i64).collect_dyn(),
        ..attribute(name, AttributeType::Ints)
    }
}

pub(super) fn float(name: &str, value: f64) -> Attribute {
    Attribute { float: Some(value as f32), ..attribute(name, AttributeType::Float) }
}

pub(super) fn text(name: &str, value: &'static str) -> Attribute {
    Attribute { string: value.into(), ..attribute(name, AttributeType::String) }
}

pub(super) fn graph(name: &str, value: proto::Graph) -> Attribute {
    Attribute { graph: Some(value), ..attribute(name, AttributeType::Graph) }
}

/// A size has a name only if it is fed.
pub(super) fn value_info(name: &str, ty: &Type) -> proto::ValueInfo {
    let size = |dim: &Dim| {
        let symbol = dim.atom().and_then(Atom::name).filter(|_| !dim.is_computed());
        proto::Dimension {
            size: dim.number().map(proto::Size::Fixed).or(symbol.map(|name| proto::Size::Named(name.to_string()))),
        }
    };
    let shape = Some(proto::Shape { dims: ty.shape().iter().map(size).collect_dyn() });
    let tensor = Some(proto::TensorType { dtype: tensor::code(ty.dtype()), shape });
    proto::ValueInfo { name: name.to_owned(), ty: Some(proto::Type { tensor }) }
}

impl<'a> Builder<'a> {
    pub(super) fn new(names: &'a Names, scope: Scope) -> Self {
        Self { names, scope, nodes: Vec::new() }
    }

    pub(super) fn finish(self, inputs: Vec<proto::ValueInfo>, outputs: Vec<proto::ValueInfo>) -> proto::Graph {
        proto::Graph { nodes: self.nodes, name: self.names.fresh("graph"), inputs, outputs, ..Default::default() }
    }

    /// Adds a node with so many outputs, and gives their names.
    pub(super) fn add_many(
        &mut self,
        op: &str,
        inputs: &[&str],
        attributes: Vec<Attribute>,
        outputs: usize,
    ) -> Vec<String> {
        let (inputs, outputs): (_, Vec<_>) = (
            inputs.iter().map(|&name| name.to_owned()).collect_dyn(),
            (0..outputs).map(|_| self.names.fresh(op)).collect_dyn(),
        );
        self.nodes.push(proto::Node {
            op: op.to_owned(),
            inputs,
            outputs: outputs.clone(),
            attributes,
            ..Default::default()
        });
        outputs
    }

    pub(super) fn add_with(&mut self, op: &str, inputs: &[&str], attributes: Vec<Attribute>) -> String {
        self.add_many(op, inputs, attributes, 1).remove(0)
    }

    pub(super) fn add(&mut self, op: &str, inputs: &[&str]) -> String {
        self.add_with(op, inputs, Vec::new())
    }

    /// Gives a value a name of the program's, besides any that it has.
    pub(super) fn rename(&mut self, value: &str, name: &str) {
        if value != name {
            self.add("Identity", &[value]);
            self.name_last(name);
        }
    }

    /// Makes the first output of the last node go by a name, which nothing has read under another.
    pub(super) fn name_last(&mut self, name: &str) {
        self.nodes.last_mut().into_iter().for_each(|node| name.clone_into(&mut node.outputs[0]));
    }

    /// Whether a value is the only output of the last node, and is not kept for further use.
    pub(super) fn is_last(&self, value: &str) -> bool {
        self.nodes
            .last()
            .is_some_and(|node| node.outputs == [value] && node.op != "Constant" && !node.op.starts_with("Shape"))
    }

    pub(super) fn constant(&mut self, value: &Tensor) -> String {
        self.add_with(
            "Constant",
            &[],
            vec![Attribute { tensor: Some(tensor::write("", value)), ..attribute("value", AttributeType::Tensor) }],
        )
    }

    pub(super) fn scalar(&mut self, dtype: DType, value: Scalar) -> String {
        if let Some(known) = self.scope.scalars.get(&(dtype, value)) {
            return known.clone();
        }
        let name = self
            .constant(&Tensor::from_scalars(dtype, &[], &mut [value].into_iter()).expect("a scalar fits in memory"));
        self.scope.scalars.entry((dtype, value)).or_insert(name).clone()
    }

    pub(super) fn number(&mut self, dtype: DType, value: f64) -> String {
        self.scalar(dtype, Scalar::of(dtype, value))
    }

    pub(super) fn cast(&mut self, x: &str, from: DType, to: DType) -> String {
        if from == to { x.to_owned() } else { self.add_with("Cast", &[x], vec![int("to", tensor::code(to))]) }
    }

    pub(super) fn reshape(&mut self, x: &str, shape: &[Dim]) -> String {
        let shape = self.shape(shape);
        self.add_with("Reshape", &[x, &shape], vec![int("allowzero", 1)])
    }

    /// Broadcasts `x` to a type of its dtype.
    pub(super) fn expand(&mut self, x: &str, ty: &Type) -> String {
        // ONNX Runtime has no kernel for bf16.
        let wide = if ty.dtype() == DType::BF16 { DType::F32 } else { ty.dtype() };
        let [x, shape] = [self.cast(x, ty.dtype(), wide), self.shape(ty.shape())];
        let whole = self.add("Expand", &[&x, &shape]);
        self.cast(&whole, wide, ty.dtype())
    }

    /// A list of axes or other numbers.
    pub(super) fn list(&mut self, numbers: &[usize]) -> String {
        self.shape(&numbers.iter().map(|&number| number.into()).collect_dyn::<Vec<_>>())
    }

    pub(super) fn take_sizes(&mut self, input: &str, ty: &Type) {
        for (axis, dim) in ty.shape().iter().enumerate() {
            self.scope.fed.entry(dim.clone()).or_insert_with(|| (input.to_owned(), axis));
        }
    }

    pub(super) fn shape(&mut self, dims: &[Dim]) -> String {
        if let Some(known) = self.scope.shapes.get(dims) {
            return known.clone();
        }
        let name = match (dims.iter().map(Dim::number).collect_dyn::<Option<Vec<_>>>(), dims) {
            (Some(numbers), _) => {
                self.constant(&Tensor::new([numbers.len()], numbers).expect("a vector fits in memory"))
            }
            (_, [dim]) => self.size(dim),
            _ => {
                let sizes: Vec<_> = dims.chunks(1).map(|dim| self.shape(dim)).collect_dyn();
                self.add_with("Concat", &sizes.iter().map(String::as_str).collect_dyn::<Vec<_>>(), vec![int("axis", 0)])
            }
        };
        self.scope.shapes.entry(dims.to_vec()).or_insert(name).clone()
    }

    fn combined(&mut self, op: &str, dims: impl IntoIterator<Item = Dim>) -> String {
        let sizes: Vec<_> = dims.into_iter().map(|dim| self.shape(&[dim])).collect_dyn();
        sizes.into_iter().reduce(|a, b| self.add(op, &[&a, &b])).unwrap_or_default()
    }

    fn size(&mut self, dim: &Dim) -> String {
        match (dim.atom(), &dim.terms()[..]) {
            (Some(Atom::Apply(Function::Quotient, dims)), _) => self.combined("Div", dims.clone()),
            (Some(Atom::Apply(Function::Min, dims)), _) => self.combined("Min", dims.clone()),
            // The greatest, unless one is zero.
            (Some(Atom::Apply(Function::Broadcast, dims)), _) => {
                let [most, least] =
                    [self.combined("Max", dims.clone()), self.combined("Min", dims.iter().cloned().chain([Dim::ONE]))];
                self.add("Mul", &[&most, &least])
            }
            (Some(_), _) => {
                let (input, axis) = self.scope.fed[dim].clone();
                self.add_with("Shape", &[&input], vec![int("start", axis), int("end", axis + 1)])
            }
            (None, [term]) => {
                let coefficient = Some(Dim::integer(term.coefficient)).filter(|it| !it.is_one());
                self.combined("Mul", term.factors.iter().map(|atom| atom.clone().into()).chain(coefficient))
            }
            (None, terms) => self.combined(
                "Add",
                terms.iter().map(|term| {
                    term.factors.iter().fold(Dim::integer(term.coefficient), |product, atom| product * atom.clone())
                }),
            ),
        }
    }
}

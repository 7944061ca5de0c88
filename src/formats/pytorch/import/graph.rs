//! Walking a graph, and finding its values by name.

use std::cell::RefCell;
use std::rc::Rc;

use num_complex::Complex64;
use rustc_hash::FxHashMap;

use super::foreign;
use super::node::{Arg, Call};
use super::ops::{self, Effect};
use super::region::{self, Modes};
use super::schema::{Argument, ComplexValue, Float, Graph, Node, TensorMeta};
use super::storage_queries::needed_nodes;
use super::values::{Slot, Values, View};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::{self, Known, complex};
use crate::formats::foreign::{BoundOps, BuildOp};
use crate::ir::{Dim, Guard, Var};
use crate::tensor::{DType, Scalar};

pub(super) struct Importer<'a, 'g> {
    pub(super) g: &'g Guard,
    /// The graph of the whole module.
    top: &'a Graph,
    bound_ops: &'a BoundOps,
    pub(super) known: Known<'g>,
    pub(super) values: Values<'a, 'g>,
    /// The node at which building has failed.
    pub(super) failed_node: RefCell<Option<String>>,
    pub(super) modes: Modes,
}

/// The values of one graph.
pub(super) struct Frame<'a, 'g> {
    graph: &'a Graph,
    tensors: FxHashMap<&'a str, Slot>,
    /// Python numbers, such as sizes, as scalars.
    numbers: FxHashMap<&'a str, Var<'g>>,
}

fn undefined(name: &str) -> crate::Error {
    error!(Format, "`{name}` is used before it is defined")
}

impl<'a, 'g> Frame<'a, 'g> {
    pub(super) fn new(graph: &'a Graph) -> Self {
        Self { graph, tensors: FxHashMap::default(), numbers: FxHashMap::default() }
    }

    /// What PyTorch has recorded about a value, if that is a tensor.
    pub(super) fn meta(&self, name: &str) -> Option<&'a TensorMeta> {
        self.graph.tensor_values.get(name)
    }

    pub(super) fn slot(&self, name: &str) -> Result<Slot> {
        self.tensors.get(name).copied().ok_or_else(|| undefined(name))
    }

    pub(super) fn define_tensor(&mut self, name: &'a str, slot: Slot) {
        self.tensors.insert(name, slot);
    }

    pub(super) fn define_number(&mut self, name: &'a str, value: Var<'g>) {
        self.numbers.insert(name, value);
    }

    fn define(&mut self, name: &'a str, value: &Arg<'a, 'g>, g: &'g Guard) {
        match value {
            Arg::Tensor(_, slot, _) => self.define_tensor(name, *slot),
            other => other.as_var(g).into_iter().for_each(|number| self.define_number(name, number)),
        }
    }
}

impl<'a, 'g> Importer<'a, 'g> {
    pub(super) fn new(g: &'g Guard, top: &'a Graph, bound_ops: &'a BoundOps) -> Self {
        Self {
            g,
            top,
            bound_ops,
            known: Known::default(),
            values: Values::default(),
            failed_node: RefCell::default(),
            modes: Modes::default(),
        }
    }

    pub(super) fn is_top(&self, graph: &Graph) -> bool {
        std::ptr::eq(graph, self.top)
    }

    /// Looks up the values that an argument names.
    pub(super) fn argument(&self, frame: &Frame<'a, 'g>, argument: &'a Argument) -> Result<Arg<'a, 'g>> {
        let tensor = |name: &str| {
            let slot = frame.slot(name)?;
            Ok(Arg::Tensor(self.values.read(self, slot)?, slot, frame.meta(name)))
        };
        let int = |number: i64| Ok(Arg::Literal(Scalar::Int(number.into()), DType::I64));
        let float = |Float(number)| Ok(Arg::Literal(Scalar::Real(number), DType::F64));
        let flag = |truth: bool| Ok(Arg::Literal(truth.into(), DType::Bool));
        match argument {
            Argument::None(_) => Ok(Arg::None),
            Argument::Tensor(own) => tensor(&own.name),
            Argument::Tensors(all) => list(all.len(), &|at| tensor(&all[at].name)),
            Argument::Int(number) => int(*number),
            Argument::Ints(all) => list(all.len(), &|at| int(all[at])),
            Argument::Float(number) => float(*number),
            Argument::Floats(all) => list(all.len(), &|at| float(all[at])),
            Argument::Bool(truth) => flag(*truth),
            Argument::Bools(all) => list(all.len(), &|at| flag(all[at])),
            Argument::String(text) => Ok(Arg::Text(text)),
            Argument::Strings(all) => list(all.len(), &|at| Ok(Arg::Text(&all[at]))),
            &Argument::Complex(ComplexValue { real: Float(re), imag: Float(im) }) => {
                Ok(Arg::Literal(Scalar::Complex(Complex64::new(re, im)), DType::Complex64))
            }
            Argument::Graph(inner) => Ok(Arg::Graph(&inner.graph)),
            Argument::Name(name) => Ok(Arg::Number(*frame.numbers.get(name.as_str()).ok_or_else(|| undefined(name))?)),
            Argument::SymInt(inner) | Argument::SymFloat(inner) | Argument::OptionalTensor(inner) => {
                self.argument(frame, inner)
            }
            Argument::List(all) => list(all.len(), &|at| self.argument(frame, &all[at])),
            Argument::TensorOption(_) => Ok(Arg::Other),
            Argument::Unknown(form) => Err(error!(Unsupported, "an argument of the form `{form}` is not supported")),
        }
    }

    /// Builds the nodes of a graph. Returns each tensor that they have made, as it was before any later write.
    pub(super) fn nodes(&self, frame: &mut Frame<'a, 'g>) -> Vec<(&'a str, Var<'g>)> {
        let mut made = Vec::new();
        for node in needed_nodes(frame.graph).into_iter().take_while(|_| !self.g.has_failed()) {
            let operator = node.target.trim_start_matches("torch.ops.");
            let title = format!("{operator} `{}`", node.outputs.first().and_then(Argument::name).unwrap_or(""));
            let mut origin = self.g.origin().in_imported_node(&title);
            if let Some(path) = node.module_path() {
                origin = origin.with_scope(path);
            }
            match self.g.at(&origin, || self.node(frame, node)) {
                Ok(own) => made.extend(own),
                Err(error) => _ = self.g.fail(error),
            }
            if self.g.has_failed() {
                self.failed_node.borrow_mut().get_or_insert(title);
            }
        }
        made
    }

    fn node(&self, frame: &mut Frame<'a, 'g>, node: &'a Node) -> Result<Vec<(&'a str, Var<'g>)>> {
        let target = node.target.as_str();
        let mut arguments = Vec::new();
        for input in &node.inputs {
            arguments.push((input.name.as_str(), self.argument(frame, &input.arg)?));
        }
        // A name for each result. One that is `None` or a constant has no name.
        let mut names = Vec::new();
        for output in &node.outputs {
            match output {
                Argument::Tensors(all) => all.iter().for_each(|tensor| names.push(Some(tensor.name.as_str()))),
                single => names.push(single.name()),
            }
        }
        if let Some(function) = foreign::function_for(self.bound_ops, target) {
            return self.bound_node(frame, function, &arguments, &names);
        }
        let (row, effect) = ops::find(target).expect("the survey has found all operators");
        let metas = names.iter().map(|&name| frame.meta(name?)).collect_dyn();
        let place = (frame.graph, names.first().copied().flatten().unwrap_or_default());
        let mut call = Call { row, target, arguments, metas, place, maps_positions: false };
        if self.modes.autocasts.get() {
            region::autocast(&mut call)?;
        }
        let call = Rc::new(call);

        if effect == Effect::Region {
            let mut made = Vec::new();
            for (name, result) in names.into_iter().zip(region::build(self, &call)?) {
                let Some(name) = name else { continue };
                frame.define(name, &result, self.g);
                if let Arg::Tensor(var, ..) = result {
                    made.push((name, var));
                }
            }
            return Ok(made);
        }
        let results = call.build(self)?;
        let mut made = Vec::new();
        for (result, (name, &meta)) in names.into_iter().zip(&call.metas).enumerate() {
            let (Some(name), Some(&value)) = (name, results.get(result)) else { continue };
            let Some(meta) = meta else {
                frame.define_number(name, value);
                continue;
            };
            let value = as_recorded(value, meta)?;
            self.known.add_lengths(value);
            let is_view = |own: Option<&TensorMeta>| {
                effect == Effect::View
                    || (effect == Effect::ViewIfAble && own.is_some_and(|own| own.is_viewed_by(meta)) && !call.copies())
                    || call.only_rearranges()
            };
            let (value, slot) = match call.viewed(result) {
                Some((parent, own)) if is_view(own) => {
                    (value, self.values.add_view(value, View { parent, call: call.clone(), result }))
                }
                Some((parent, _)) if effect == Effect::Write => {
                    self.values.write(self, parent, value)?;
                    (self.values.read(self, parent)?, parent)
                }
                _ => {
                    let value = self.tracked(value);
                    (value, self.values.add(value, self.modes.has_gradients.get()))
                }
            };
            frame.define_tensor(name, slot);
            made.push((name, value));
        }
        Ok(made)
    }

    /// Builds a call of an operator that the user has bound. It must give new tensors, and change none.
    fn bound_node(
        &self,
        frame: &mut Frame<'a, 'g>,
        function: &BuildOp,
        arguments: &[(&'a str, Arg<'a, 'g>)],
        names: &[Option<&'a str>],
    ) -> Result<Vec<(&'a str, Var<'g>)>> {
        let results = names.iter().map(|&name| name.zip(frame.meta(name?))).collect_dyn::<Option<Vec<_>>>();
        let results = results.filter(|results| !results.is_empty());
        let results = results.ok_or_else(|| error!(Unsupported, "only an operator that gives tensors can be bound"))?;
        let values = foreign::node(self.g, arguments).build(function, results.len())?;
        let mut made = Vec::new();
        for ((name, meta), value) in results.into_iter().zip(values) {
            let value = self.tracked(as_recorded(value, meta)?);
            frame.define_tensor(name, self.values.add(value, self.modes.has_gradients.get()));
            made.push((name, value));
        }
        Ok(made)
    }

    /// Stops the gradient of a value that is made in a `no_grad` region.
    fn tracked(&self, value: Var<'g>) -> Var<'g> {
        if self.modes.has_gradients.get() || !complex::is_differentiable(value) { value } else { value.stop_gradient() }
    }

    /// Builds a graph that is an argument, and gives its outputs.
    pub(super) fn subgraph(&self, graph: &'a Graph, inputs: &[Arg<'a, 'g>]) -> Result<Vec<Arg<'a, 'g>>> {
        let expected = graph.inputs.len();
        ensure!(expected == inputs.len(), Format, "its graph takes {expected} inputs, not {}", inputs.len());
        let mut frame = Frame::new(graph);
        for (parameter, input) in graph.inputs.iter().zip(inputs) {
            if let Some(name) = parameter.name() {
                frame.define(name, input, self.g);
            }
        }
        self.nodes(&mut frame);
        resolved(graph.outputs.len(), &|at| self.argument(&frame, &graph.outputs[at]))
    }
}

/// Resolves the argument at an index of a list. It is a trait object, so that the loop is compiled only once.
type Resolver<'r, 'a, 'g> = &'r dyn Fn(usize) -> Result<Arg<'a, 'g>>;

fn resolved<'a, 'g>(len: usize, item: Resolver<'_, 'a, 'g>) -> Result<Vec<Arg<'a, 'g>>> {
    let mut items = Vec::with_capacity(len);
    for at in 0..len {
        items.push(item(at)?);
    }
    Ok(items)
}

fn list<'a, 'g>(len: usize, item: Resolver<'_, 'a, 'g>) -> Result<Arg<'a, 'g>> {
    resolved(len, item).map(Arg::List)
}

/// Casts a result to the dtype that PyTorch's promotion gave it, and fixes the sizes that PyTorch knew to be fixed.
fn as_recorded<'g>(value: Var<'g>, meta: &TensorMeta) -> Result<Var<'g>> {
    let mut shape = build::shape(value);
    let rank = meta.sizes.len();
    ensure!(shape.len() == rank, Type, "gives {}, but PyTorch has recorded {rank} axes", value.ty());
    for (size, recorded) in shape.iter_mut().zip(&meta.sizes) {
        if let Some(fixed) = recorded.fixed() {
            *size = Dim::integer(fixed);
        }
    }
    Ok(complex::through_parts(complex::cast(value.conform(&shape, "the recorded shape"), meta.dtype()?)))
}

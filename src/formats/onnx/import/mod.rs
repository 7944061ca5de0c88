//! From an ONNX model to a program.

mod graph;
mod node;
mod ops;
mod survey;
mod weights;

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;

use self::graph::Importer;
use super::{proto, tensor};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::exec::Scope;
use crate::formats::Model;
use crate::ir::{Atom, Dim, Guard, Init, Kind, Program, Type, Var};
use crate::origin::Origin;
use crate::tensor::Tensor;

/// Loads a model with the defaults of [`Import`].
#[track_caller]
pub fn load(path: impl AsRef<Path>) -> Result<Model> {
    Import::new().load(path)
}

/// Like [`load`], from the contents of a file.
#[track_caller]
pub fn from_bytes(bytes: &[u8]) -> Result<Model> {
    Import::new().from_bytes(bytes)
}

/// How to import a model.
///
/// Its values keep their names, and its outputs are the program's [outputs](Program::outputs). Each float
/// initializer is a parameter, unless it sets a shape. Scalars, masks and running statistics are not
/// [trainable](Program::trainable). An error of kind [`Unsupported`](crate::ErrorKind::Unsupported) lists all ops
/// and attributes that cannot be imported.
#[derive(Clone, Debug, Default)]
pub struct Import {
    bound: BTreeMap<String, Tensor>,
    examples: Scope,
}

impl Import {
    /// Keeps all inputs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes an input a constant. One that sets axes, a rank or the like must be.
    pub fn bind(mut self, input: &str, value: &Tensor) -> Self {
        self.bound.insert(input.to_owned(), value.clone());
        self
    }

    /// [Binds](Self::bind) those inputs to these values that turn out to set a shape, and no others. An input
    /// whose rank the model leaves open gets that of its value.
    pub fn bind_as_needed(self, feeds: &Scope) -> Self {
        Self { examples: feeds.clone(), ..self }
    }

    /// Reads a file. External data must be inside its folder.
    #[track_caller]
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        let path = path.as_ref();
        let origin = Origin::caller();
        crate::data::files::whole::take(path, |bytes| self.read(bytes.into(), Some(&tensor::Folder::of(path)), origin))
    }

    /// Like [`load`](Self::load), from the contents of a file without external data.
    #[track_caller]
    pub fn from_bytes(&self, bytes: &[u8]) -> Result<Model> {
        self.read(Bytes::copy_from_slice(bytes), None, Origin::caller())
    }

    fn read(&self, bytes: Bytes, folder: Option<&tensor::Folder<'_>>, origin: Origin) -> Result<Model> {
        let model = proto::Model::decode(bytes)
            .map_err(|why| error!(Format, "this is no ONNX model, or it is damaged: {why}"))?;
        let graph = model.graph.as_ref().ok_or_else(|| error!(Format, "this is no ONNX model: it has no graph"))?;
        survey::survey(&model, graph)?;
        let named = |stored: &proto::Tensor| {
            tensor::read(stored, folder)
                .map(|it| (stored.name.clone(), it))
                .map_err(|e| e.context(format_args!("initializer `{}`", stored.name)))
        };
        let initializers = graph.initializers.iter().map(named).collect_dyn::<Result<Vec<_>>>()?;
        let inputs = || graph.inputs.iter().map(|input| input.name.as_str());
        if let Some(name) = self.bound.keys().find(|name| !inputs().any(|input| input == *name)) {
            return Err(crate::Error::unknown_name("input", name, inputs()));
        }

        // What turns out to set a shape is a constant the next time round.
        let mut constants = self.bound.clone();
        let mut program = loop {
            let mut program = Program::new();
            let mut place = None;
            let demanded = program.guard(|g| {
                let importer = Importer::new(g, &model, folder);
                g.at(origin, || {
                    self.build(&importer, graph, &initializers, &constants).unwrap_or_else(|error| _ = g.fail(error))
                });
                place = importer.place.take();
                importer.known.demanded.take()
            });
            let demanded =
                demanded.map_err(|error| place.into_iter().fold(error.unlocated(), crate::Error::context))?;
            let stored = |name: &str| initializers.iter().find(|it| it.0 == name).map(|it| &it.1);
            let known = constants.len();
            constants.extend(
                demanded
                    .iter()
                    .filter_map(|name| Some((name.clone(), self.examples.find(name).or(stored(name))?.clone())))
                    .as_dyn(),
            );
            if constants.len() == known {
                break program;
            }
        };
        let interface = &mut std::sync::Arc::make_mut(&mut program.graph).interface;
        interface.outputs = graph.outputs.iter().map(|output| output.name.clone()).collect_dyn();
        interface.frozen = weights::untrained(graph, &initializers)
            .filter(|name| interface.declarations.contains_key(name))
            .collect_dyn();
        let mut imported = Model::with_initial_values(program);
        let metadata = model.metadata.iter().filter(|pair| !pair.key.starts_with("rillgraph."));
        imported.metadata = metadata.map(|pair| (pair.key.clone(), pair.value.clone())).collect_dyn();
        Ok(imported)
    }

    fn build<'a, 'g>(
        &self,
        importer: &Importer<'a, 'g>,
        graph: &'a proto::Graph,
        initializers: &'a [(String, Tensor)],
        constants: &BTreeMap<String, Tensor>,
    ) -> Result<()> {
        let g = importer.g;
        let mut frame = importer.top_frame();
        let is_stored = |name: &str| initializers.iter().any(|it| it.0 == name);
        for input in graph.inputs.iter().filter(|input| !is_stored(&input.name)) {
            let name = &input.name;
            let example = constants.get(&input.name).or(self.examples.find(&input.name));
            let ty = input_type(input, example).map_err(|error| error.context(format_args!("input `{name}`")))?;
            let fits = |value: &&Tensor| value.dtype() == ty.dtype() && ty.may_have_shape(Type::of(value).shape());
            let var = match constants.get(name) {
                Some(value) => {
                    ensure!(fits(&value), Feed, "the input `{name}` is {ty}, but is bound to {}", value.describe());
                    g.label_imported(name, g.constant(value))
                }
                None => g.declare(name.clone(), Ok(ty.clone()), Kind::Input),
            };
            example
                .filter(fits)
                .filter(|_| !constants.contains_key(name))
                .into_iter()
                .for_each(|it| importer.known.offer(var, name, it));
            frame.define(name, var.into());
        }
        for (name, stored) in initializers {
            let var = match constants.get(name) {
                None if stored.dtype().is_float() => parameter(g, name, stored),
                value => g.label_imported(name, g.constant(value.unwrap_or(stored))),
            };
            if var.producer().is_none() {
                importer.known.offer(
                    var,
                    name,
                    self.examples.find(name).filter(|it| Type::of(it) == var.ty()).unwrap_or(stored),
                );
            }
            frame.define(name, var.into());
        }
        importer.nodes(&mut frame, &graph.nodes, true)?;
        graph.outputs.iter().try_for_each(|output| {
            frame.get(&output.name)?.tensor().map(drop).map_err(|e| e.context(format_args!("output `{}`", output.name)))
        })
    }
}

fn parameter<'g>(g: &'g Guard, name: &str, value: &Tensor) -> Var<'g> {
    g.declare(name.to_owned(), Ok(Type::of(value)), Kind::Parameter(Init::Value(value.clone())))
}

/// A size without a name is named after its input and axis.
fn input_type(input: &proto::ValueInfo, example: Option<&Tensor>) -> Result<Type> {
    let ty =
        input.tensor_type().ok_or_else(|| error!(Unsupported, "sequences, maps and optionals are not supported"))?;
    let symbol = |name: &str| {
        let name: String = name.chars().map(|c| if c.is_alphanumeric() { c } else { '_' }).collect_dyn();
        let is_plain = name.starts_with(|c: char| c.is_alphabetic() || c == '_') && name != "active";
        Dim::from(Atom::Symbol(if is_plain { name } else { format!("_{name}") }.into()))
    };
    let shape: Vec<_> = match (&ty.shape, example) {
        (Some(shape), _) => shape
            .dims
            .iter()
            .enumerate()
            .map(|(axis, dim)| match &dim.size {
                Some(proto::Size::Fixed(size @ 0..)) => Dim::integer(*size),
                Some(proto::Size::Named(name)) if name.contains(char::is_alphabetic) => {
                    symbol(&name.replace('+', "plus").replace('*', "times"))
                }
                _ => symbol(&format!("{}_{axis}", input.name)),
            })
            .collect_dyn(),
        (None, Some(example)) => Type::of(example).shape().to_vec(),
        (None, None) => {
            return Err(error!(Unsupported, "its rank is not given").hint("give an example with `bind_as_needed`"));
        }
    };
    crate::ir::IntoType::into_type(Type::new(tensor::dtype(ty.dtype.into())?, shape))
}

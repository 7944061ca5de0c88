//! From an ONNX model to a program.

mod foreign;
mod graph;
mod inputs;
mod node;
mod ops;
mod readable;
mod straight_through;
mod survey;
mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::RefUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::graph::Importer;
use self::inputs::Symbols;
use self::weights::{Revision, Storage, parameter};
use super::decode::decode;
use super::{proto, tensor};
use crate::data::files::whole::{self, Contents};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::exec::Scope;
use crate::formats::Model;
use crate::formats::foreign::{BoundOps, ForeignNode};
use crate::ir::{Init, Kind, Program, StateRole, Type, Var};
use crate::origin::Origin;
use crate::passes::drop_weights;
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
/// initializer is a parameter, unless it sets a shape, and is [trainable](Program::trainable) if the model uses it as a
/// weight and not as a scalar, mask, running statistic or the like. If no initializer is a weight, the `Constant` nodes
/// that are used as weights are parameters. An error of kind [`Unsupported`](crate::ErrorKind::Unsupported) lists all
/// ops and attributes that cannot be imported.
#[derive(Clone, Debug, Default)]
pub struct Import {
    bound: BTreeMap<String, Tensor>,
    bound_ops: BoundOps,
    examples: Scope,
    is_specialized: bool,
}

/// A decoded model, as all builds of it see it.
struct Source<'a> {
    model: &'a proto::Model,
    graph: &'a proto::Graph,
    initializers: &'a [(String, Tensor)],
    /// The initializers that are not floats, and are the defaults of inputs. They are state, which a feed overrides.
    defaults: BTreeSet<&'a str>,
    /// Whether only one branch is built of each `If` that sizes or example feeds decide.
    decides_branches: bool,
    store: &'a tensor::Store<'a>,
    origin: Origin,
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

    /// Like [`bind_as_needed`](Self::bind_as_needed), and builds the case that these feeds are of wherever an op's rule
    /// turns on a size. A `Squeeze` without axes then drops a batch axis of size 1, and runs with a larger batch fail.
    pub fn specialize(self, feeds: &Scope) -> Self {
        Self { is_specialized: true, ..self.bind_as_needed(feeds) }
    }

    /// Has `build` make the results of each node of this op, from a [custom op](crate::Guard::custom) or any others. The
    /// name of an op outside the default domain starts with its domain, as in `com.example.Cube`.
    ///
    /// It is used in place of any import or function of that op, and may be called more than once for a node.
    /// [`extend`](crate::extend#importing-an-op-that-is-not-supported) has an example.
    pub fn bind_op(
        mut self,
        op: &str,
        build: impl for<'g> Fn(&ForeignNode<'g>) -> Result<Vec<Var<'g>>> + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        self.bound_ops.0.insert(op.to_owned(), Arc::new(build));
        self
    }

    /// Reads a file. External data must be inside its folder.
    #[track_caller]
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        let path = path.as_ref();
        let origin = Origin::caller();
        whole::read(path, |contents| self.read(contents, Some(tensor::Folder::of(path)), &origin))
    }

    /// The files that the initializers of a model's main graph are kept in, beside its own.
    #[doc(hidden)]
    pub fn external_files(path: &Path) -> Result<BTreeSet<PathBuf>> {
        whole::read(path, |contents| {
            let graph = decode(contents)?.0.graph;
            let entries = graph.iter().flat_map(|graph| &graph.initializers).flat_map(|stored| &stored.external);
            Ok(entries.filter(|entry| entry.key == "location").map(|it| path.with_file_name(&it.value)).collect_dyn())
        })
    }

    /// Like [`load`](Self::load), from the contents of a file without external data.
    #[track_caller]
    pub fn from_bytes(&self, bytes: &[u8]) -> Result<Model> {
        self.read(Contents::of(bytes), None, &Origin::caller())
    }

    fn read(&self, contents: Contents<'_>, folder: Option<tensor::Folder<'_>>, origin: &Origin) -> Result<Model> {
        let (model, blobs) = decode(contents)?;
        let store = &tensor::Store { blobs, folder };
        let graph = model.graph.as_ref().ok_or_else(|| error!(Format, "this is no ONNX model: it has no graph"))?;
        survey::survey(&model, graph, &self.bound_ops)?;
        let named = |stored: &proto::Tensor| {
            tensor::read(stored, store)
                .map(|it| (stored.name.clone(), it))
                .map_err(|e| e.context(format_args!("initializer `{}`", stored.name)))
        };
        let initializers = graph.initializers.iter().map(named).collect_dyn::<Result<Vec<_>>>()?;
        let inputs = || graph.inputs.iter().map(|input| input.name.as_str());
        if let Some(name) = self.bound.keys().find(|name| !inputs().any(|input| input == *name)) {
            return Err(crate::Error::unknown_name("input", name, inputs()));
        }

        // Before version 4 of the format, every initializer had to be listed as an input.
        let overridable: BTreeSet<_> = inputs().filter(|_| model.ir_version >= 4).collect_dyn();
        let defaults = initializers.iter().filter(|(name, it)| !it.dtype().is_float() && overridable.contains(&**name));
        let defaults = defaults.map(|(name, _)| name.as_str()).collect_dyn();
        let mut source = Source {
            model: &model,
            graph,
            initializers: &initializers,
            defaults,
            decides_branches: false,
            store,
            origin: origin.clone(),
        };

        let mut program = self.first_that_builds(&mut source)?;
        readable::add_readable_names(Arc::make_mut(&mut program.graph));
        let mut imported = Model::with_initial_values(program);
        let metadata = model.metadata.iter().filter(|pair| !pair.key.starts_with("rillgraph."));
        imported.metadata = metadata.map(|pair| (pair.key.clone(), pair.value.clone())).collect_dyn();
        Ok(imported)
    }

    /// The program, or if that cannot be built, one that assumes more or less about the inputs.
    fn first_that_builds(&self, source: &mut Source<'_>) -> Result<Program> {
        let mut built = self.revised_program(source);
        if built.is_err() && !source.defaults.is_empty() {
            // The model may need a default to be known, as for an `If` whose branches give different ranks.
            source.defaults.clear();
            built = self.revised_program(source);
        }
        let has_subgraphs = source.graph.nodes.iter().flat_map(|node| &node.attributes).any(|it| it.graph.is_some());
        if built.is_err() && has_subgraphs {
            // A branch may not fit the types, because it is meant for other inputs than these.
            source.decides_branches = true;
            built = self.revised_program(source).or(built);
        }
        if built.is_err() && has_subgraphs && self.examples.iter().next().is_some() {
            // The body of a loop may not fit the examples, because it has no rounds for them.
            source.decides_branches = false;
            built = Self { examples: Scope::new(), ..self.clone() }.revised_program(source).or(built);
        }
        built
    }

    /// Builds the program, and again if that has shown some constants to be weights.
    fn revised_program(&self, source: &Source<'_>) -> Result<Program> {
        let (program, revision) = self.program(source, &Revision::default())?;
        // A constant that is a weight may also be needed as a constant, and then the first build stands.
        let revised = (!revision.is_empty()).then(|| self.program(source, &revision).ok()).flatten();
        Ok(revised.map_or(program, |(revised, _)| revised))
    }

    /// Builds the program and freezes what is no weight. Also returns what another build should do differently.
    fn program(&self, source: &Source<'_>, revision: &Revision) -> Result<(Program, Revision)> {
        let stored = |name: &str| source.initializers.iter().find(|it| it.0 == name).map(|it| &it.1);
        let mut constants = self.bound.clone();
        // State has one shape, so a feed of another can replace a default only as a constant.
        for input in &source.graph.inputs {
            if let Some((example, default)) = self.examples.find(&input.name).zip(stored(&input.name))
                && example.dtype() == default.dtype()
                && example.shape() != default.shape()
                && Symbols::new(&[input], None)
                    .input_type(input, Some(example))?
                    .may_have_shape(Type::of(example).shape())
            {
                constants.entry(input.name.clone()).or_insert_with(|| example.clone());
            }
        }
        // What turns out to set a shape is a constant the next time round.
        let (mut program, inventory) = loop {
            let mut program = Program::new();
            let mut place = None;
            let built = program.guard(|g| {
                let importer =
                    Importer::new(g, source.model, source.store, revision, &self.bound_ops, source.decides_branches);
                g.at(&source.origin, || {
                    self.build(&importer, source, &constants).unwrap_or_else(|error| _ = g.fail(error))
                });
                place = importer.place.take();
                (importer.known.demanded.take(), importer.stored.into_inventory())
            });
            let (demanded, inventory) =
                built.map_err(|error| place.into_iter().fold(error.unlocated(), crate::Error::context))?;
            let known = constants.len();
            constants.extend(
                demanded
                    .iter()
                    .filter_map(|name| Some((name.clone(), self.examples.find(name).or(stored(name))?.clone())))
                    .as_dyn(),
            );
            if constants.len() == known {
                break (program, inventory);
            }
        };
        let graph = Arc::make_mut(&mut program.graph);
        graph.interface.outputs = source.graph.outputs.iter().map(|output| output.name.clone()).collect_dyn();
        let replaced = inventory.replaced();
        let revision = inventory.classify(graph);
        if !replaced.is_empty() {
            let outputs = Vec::from_iter(source.graph.outputs.iter().map(|output| output.name.as_str()));
            *graph =
                drop_weights(std::mem::take(graph), &Vec::from_iter(replaced.iter().map(String::as_str)), &outputs)?;
        }
        Ok((program, revision))
    }

    fn build<'a, 'g>(
        &self,
        importer: &Importer<'a, 'g>,
        source: &Source<'a>,
        constants: &BTreeMap<String, Tensor>,
    ) -> Result<()> {
        let Source { graph, initializers, .. } = *source;
        let g = importer.g;
        let mut frame = importer.top_frame();
        let is_stored = |name: &str| initializers.iter().any(|it| it.0 == name);
        let inputs: Vec<_> = graph.inputs.iter().filter(|input| !is_stored(&input.name)).collect_dyn();
        let symbols = Symbols::new(&inputs, self.is_specialized.then_some(&self.examples));
        for input in inputs {
            let name = &input.name;
            let example = constants.get(&input.name).or(self.examples.find(&input.name));
            let ty =
                symbols.input_type(input, example).map_err(|error| error.context(format_args!("input `{name}`")))?;
            let fits = |value: &&Tensor| value.dtype() == ty.dtype() && ty.may_have_shape(Type::of(value).shape());
            let var = match constants.get(name) {
                Some(value) => {
                    ensure!(fits(&value), Feed, "the input `{name}` is {ty}, but is bound to {}", value.describe());
                    g.label_imported(name, g.constant(value))
                }
                None => g.declare(name.clone(), Ok(ty.clone()), Kind::Input),
            };
            if let Some(feed) = example.filter(fits).filter(|_| self.is_specialized) {
                importer.known.specialize(&var.ty(), feed);
            }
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
                None if source.defaults.contains(name.as_str()) => g.declare(
                    name.clone(),
                    Ok(Type::of(stored)),
                    Kind::State(Init::Value(stored.clone()), StateRole::Model),
                ),
                value => g.label_imported(name, g.constant(value.unwrap_or(stored))),
            };
            if !(constants.contains_key(name) && stored.dtype().is_float()) {
                importer.stored.add(var, name, stored, Storage::Initializer);
            }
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

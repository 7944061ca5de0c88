//! The `.rill` file: a safetensors file with a program in its header.

use std::collections::BTreeMap;
use std::path::Path;

use super::checksum;
use super::rill::{self, VERSION};
use crate::data::files::safetensors::{self, Layout};
use crate::data::files::whole::{self, Contents};
use crate::data::{Position, Reader};
use crate::erased::IteratorExt;
use crate::error::{Error, Result, error};
use crate::exec::{Scope, require_exact_state, require_state};
use crate::ir::{Declaration, Graph, Init, Kind, Program, ReaderBinding, Type};
use crate::origin::Origin;

const RESERVED: &str = "rillgraph.";
const VERSION_KEY: &str = "rillgraph.version";
const READERS_KEY: &str = "rillgraph.readers";
const PROGRAM_KEY: &str = "rillgraph.program";

/// The name of a reader's first input, under which its position is saved.
fn key_of(reader: &Reader) -> &str {
    reader.feeder().inputs().next().map_or("", |(name, _)| name)
}

/// A program with its state and any text of yours, which is saved as one `.rill` file.
///
/// With a program that trains, this is a checkpoint: the state includes the optimizer's and the count of
/// random runs, so a resumed run gives the same bits as an unbroken one. For serving, save a
/// [pruned](Program::pruned) program.
///
/// ```
/// # use rillgraph::{Executor, NO_FEEDS, NO_FETCHES, Predictor, Program, formats::Model, nn::fc};
/// # let (mut program, mut executor) = (Program::new(), Executor::new());
/// # program.guard(|g| _ = fc(g.input("x", "f32[n, 2]"), 3).named("y"))?;
/// # executor.run(&program.startup(), NO_FEEDS, NO_FETCHES)?;
/// let bytes = Model::new(&program, executor.scope()).strict()?.with_metadata("classes", "a b c").to_bytes()?;
/// let model = Model::from_bytes(&bytes)?;
/// assert_eq!(model.metadata["classes"], "a b c");
/// let predictor = Predictor::new(&model.program, &model.scope, ["y"])?;
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// Names are saved, but handles, readers and source lines are not. The errors of a loaded program point at the
    /// line that loaded it.
    pub program: Program,
    /// State that is missing here is made by its initializer when an executor or an exporter needs it. To refuse
    /// that, use [`strict`](Self::strict).
    pub scope: Scope,
    /// Such as a vocabulary. Keys that start with `rillgraph.` are reserved.
    pub metadata: BTreeMap<String, String>,
    /// How far each reader had come, by the name of its first input.
    pub positions: BTreeMap<String, Position>,
}

impl Model {
    /// Takes from `scope` the state that `program` declares, and the positions of its readers. Nothing is
    /// copied. Where an initializer is a tensor, the present value replaces it, so that only one is saved.
    pub fn new(program: &Program, scope: &Scope) -> Self {
        let is_state =
            |name: &str| program.graph.interface.declarations.get(name).is_some_and(|it| it.kind.init().is_some());
        let scope: Scope =
            scope.iter().filter(|(name, _)| is_state(name)).map(|(name, tensor)| (name, tensor.clone())).collect_dyn();
        let interface = &program.graph.interface;
        let first_input =
            |reader: &ReaderBinding| interface.declarations.get_index(reader.inputs[0]).map(|(name, _)| name.clone());
        let positions =
            interface.readers.iter().filter_map(|reader| Some((first_input(reader)?, reader.source.position())));
        let mut graph = Graph::clone(&program.graph);
        for (name, declared) in &mut graph.interface.declarations {
            if let (Kind::Parameter(Init::Value(first)) | Kind::State(Init::Value(first), _), Some(now)) =
                (&mut declared.kind, scope.find(name))
                && Type::of(first) == Type::of(now)
            {
                *first = now.clone();
            }
        }
        Self {
            program: Program { graph: graph.into() },
            scope,
            metadata: BTreeMap::new(),
            positions: positions.collect_dyn(),
        }
    }

    /// The same model, or an error of kind [`State`](crate::ErrorKind::State) if its scope lacks a parameter or other
    /// model state of its program, or has any that the program does not declare. The state of optimizers and random
    /// draws may be missing or left over.
    ///
    /// Call it before saving or exporting, and after loading, so that fresh random weights cannot pass for trained ones.
    pub fn strict(self) -> Result<Self> {
        let graph = &self.program.graph;
        let state = graph.interface.declarations.iter().filter(|(_, declared)| declared.kind.init().is_some());
        require_exact_state(graph, &self.scope, state.map(|(name, _)| name.as_str()))?;
        self.check_state()?;
        Ok(self)
    }

    /// The model of an imported program. Its initializers are its weights, so they fill the scope.
    pub(super) fn with_initial_values(program: Program) -> Self {
        let declarations = program.graph.interface.declarations.iter();
        let value = |(name, declared): (_, &Declaration)| {
            if let Init::Value(tensor) = declared.kind.init()? { Some((name, tensor.clone())) } else { None }
        };
        Self {
            scope: declarations.filter_map(value).collect_dyn(),
            program,
            metadata: BTreeMap::new(),
            positions: BTreeMap::new(),
        }
    }

    /// Moves a reader, made in the same way as the saved one, to where that was, and has it feed the program.
    #[track_caller]
    pub fn resume(&mut self, reader: &Reader) -> Result<()> {
        let key = key_of(reader);
        let known = self.positions.keys().map(String::as_str);
        let position = *self
            .positions
            .get(key)
            .ok_or_else(|| Error::unknown_name("saved reader with a first input", key, known))?;
        self.program = self.program.reading(reader)?;
        reader.seek(position);
        Ok(())
    }

    /// Adds an entry to the metadata.
    pub fn with_metadata(mut self, key: &str, value: impl Into<String>) -> Self {
        self.metadata.insert(key.to_owned(), value.into());
        self
    }

    /// Writes the file atomically. A process that is killed meanwhile leaves the old file whole, and may
    /// leave a hidden `.rillgraph-*` beside it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(|parts| whole::replace(path.as_ref(), parts))
    }

    /// The contents of its file. Equal models give equal bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.write(|parts| Ok(parts.concat()))
    }

    /// Reads a file. It is an error of kind [`Format`](crate::ErrorKind::Format) if that is cut short, has any
    /// byte changed, or is of a newer version, and of kind [`Unsupported`](crate::ErrorKind::Unsupported) if it has a
    /// custom op that is not [registered](crate::extend::register).
    #[track_caller]
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let origin = Origin::caller();
        whole::read(path.as_ref(), |contents| Self::read(contents, &origin))
    }

    /// Like [`load`](Self::load), from the contents of a file.
    #[track_caller]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::read(Contents::of(bytes), &Origin::caller())
    }

    fn check_state(&self) -> Result<()> {
        let graph = &self.program.graph;
        let stored = graph.interface.declarations.iter().filter(|(_, declared)| declared.kind.init().is_some());
        stored.filter_map(|(name, declared)| Some((name, declared, self.scope.find(name)?))).try_for_each(
            |(name, declared, tensor)| require_state(name, &graph.block.types[declared.value], tensor, false),
        )
    }

    fn write<T>(&self, output: impl FnOnce(&[&[u8]]) -> Result<T>) -> Result<T> {
        self.check_state()?;
        if let Some(key) = self.metadata.keys().find(|key| key.starts_with(RESERVED)) {
            return Err(error!(Config, "the metadata key `{key}` is reserved"));
        }
        let mut tensors = self.scope.clone();
        let program = rill::write(&self.program.graph, &mut tensors)?;
        let version = VERSION.to_string();
        let mut metadata = vec![(checksum::KEY, "00000000"), (VERSION_KEY, &*version), (PROGRAM_KEY, &*program)];
        let positions: BTreeMap<_, _> =
            self.positions.iter().map(|(key, it)| (key, [it.pass, it.batches])).collect_dyn();
        let positions = serde_json::json!(positions).to_string();
        metadata.extend((!self.positions.is_empty()).then_some((READERS_KEY, &*positions)));
        metadata.extend(self.metadata.iter().map(|(key, value)| (key.as_str(), value.as_str())));
        let mut layout = Layout::new(tensors.iter(), &metadata)?;
        let checksum = checksum::of(&layout.parts());
        layout.head[checksum::DIGITS].copy_from_slice(checksum.as_bytes());
        output(&layout.parts())
    }

    fn read(contents: Contents<'_>, origin: &Origin) -> Result<Self> {
        let mut file = safetensors::File::open(contents)?;
        let mut metadata = std::mem::take(&mut file.metadata);
        if !metadata.keys().any(|key| key.starts_with(RESERVED)) {
            let error = error!(Format, "this is a safetensors file without a program");
            return Err(error.hint("read it with `load_weights` or `load_tensors`"));
        }
        // A later version may have another checksum, so this comes first.
        metadata.get(VERSION_KEY).and_then(|text| text.parse().ok()).map_or(Ok(()), rill::require_readable)?;
        file.require_whole()?;
        checksum::verify(&mut file)?;

        let mut scope = Scope::from_iter(file.tensors(&|_| true)?);
        let graph = rill::read(metadata.get(PROGRAM_KEY).map_or("", String::as_str), &mut scope, origin);
        let positions: BTreeMap<String, [u64; 2]> =
            serde_json::from_str(metadata.get(READERS_KEY).map_or("{}", String::as_str))
                .map_err(|why| error!(Format, "the positions of the readers are not valid: {why}"))?;
        let positions =
            positions.into_iter().map(|(key, [pass, batches])| (key, Position { pass, batches })).collect_dyn();
        metadata.retain(|key, _| !key.starts_with(RESERVED));
        let model = graph.map(|graph| Self { program: Program { graph: graph.into() }, scope, metadata, positions });
        let model = model.and_then(|model| model.check_state().map(|()| model));
        model.map_err(rill::invalid_program)
    }
}

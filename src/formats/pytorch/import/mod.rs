//! From a `.pt2` archive to a program.

mod archive;
mod expression;
mod foreign;
mod graph;
mod guards;
mod meta;
mod node;
mod ops;
mod region;
mod schema;
mod signature;
mod storage_queries;
mod survey;
mod unit_guards;
mod values;

use std::panic::RefUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use self::archive::Archive;
use self::graph::Importer;
use crate::data::files::whole::{self, Contents};
use crate::erased::IteratorExt;
use crate::error::{Error, Result};
use crate::formats::Model;
use crate::formats::foreign::{BoundOps, ForeignNode};
use crate::ir::{Graph, Program, Var};
use crate::origin::Origin;
use crate::passes::trimmed;

/// Reads a `.pt2` archive that `torch.export.save` of PyTorch 2.9 or later has written.
///
/// Parameters and buffers have their names in the `state_dict`, and inputs and [outputs](Program::outputs) those of
/// the archive's signature. An error of kind [`Unsupported`](crate::ErrorKind::Unsupported) lists all operators that
/// cannot be imported.
#[track_caller]
pub fn load(path: impl AsRef<Path>) -> Result<Model> {
    Import::new().load(path)
}

/// Like [`load`], from the contents of a file.
#[track_caller]
pub fn from_bytes(bytes: &[u8]) -> Result<Model> {
    Import::new().from_bytes(bytes)
}

/// How to import an archive that has operators of its own.
#[derive(Clone, Debug, Default)]
pub struct Import {
    bound_ops: BoundOps,
}

impl Import {
    /// Imports as [`load`] does.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has `build` make the results of each call of this operator, from a [custom op](crate::Guard::custom) or any others.
    /// The name is that in `torch.ops`, such as `mine.cube`, and may end in an overload.
    ///
    /// The operator must give new tensors, and change none of its arguments. `build` is used in place of any import of
    /// it, and may be called more than once for a node.
    pub fn bind_op(
        mut self,
        op: &str,
        build: impl for<'g> Fn(&ForeignNode<'g>) -> Result<Vec<Var<'g>>> + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        self.bound_ops.0.insert(op.to_owned(), Arc::new(build));
        self
    }

    /// Reads a file.
    #[track_caller]
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        let origin = Origin::caller();
        whole::read(path.as_ref(), |contents| read(contents, &self.bound_ops, &origin))
    }

    /// Like [`load`](Self::load), from the contents of a file.
    #[track_caller]
    pub fn from_bytes(&self, bytes: &[u8]) -> Result<Model> {
        read(Contents::of(bytes), &self.bound_ops, &Origin::caller())
    }
}

fn read(contents: Contents<'_>, bound_ops: &BoundOps, origin: &Origin) -> Result<Model> {
    let mut archive = Archive::open(contents)?;
    let exported = archive.program()?;
    survey::survey(&exported.graph_module.graph, bound_ops)?;

    let mut program = Program::new();
    let mut failed_node = None;
    let names = program.guard(|g| {
        let importer = Importer::new(g, &exported.graph_module.graph, bound_ops);
        let names =
            g.at(origin, || signature::build(&importer, &exported, &mut archive).map_err(|error| g.fail(error)));
        failed_node = importer.failed_node.take();
        // After a failure the guard returns the error, and drops this.
        names.unwrap_or_default()
    });
    let names = names.map_err(|error| failed_node.into_iter().fold(error.unlocated(), Error::context))?;
    let mut graph = Graph::clone(&program.graph);
    let interface = &mut graph.interface;
    interface.outputs = names.outputs;
    interface.frozen = names.frozen;
    // Dead code is removed here, since our exporters keep an input that nothing reads, but would drop one that only
    // dead code reads.
    let is_result = |name: &String| interface.outputs.contains(name) || name.ends_with(".after");
    let results = interface.labels.iter().filter(|(name, _)| is_result(name)).map(|(_, &value)| value);
    let roots = interface
        .declarations
        .values()
        .flat_map(|it| it.update.into_iter().chain([it.value]))
        .chain(results)
        .collect_dyn();
    Ok(Model::with_initial_values(Program { graph: trimmed(graph, roots)?.into() }))
}

//! A compiled request with what it keeps between runs, and its links to feeds and state.

use std::sync::{Arc, Weak};

use super::Scope;
use super::bindings::Bindings;
use super::compile::{Compiled, Routine};
use super::request::{Feeds, Task, declaration};
use super::run::{Argument, Frame, Machine};
use crate::error::{ErrorKind, Result};
use crate::ir::Graph;
use crate::tensor::Tensor;
use crate::unique::unique;

/// What a task does with an entry of the scope.
#[derive(Clone, Copy)]
struct Link {
    position: usize,
    is_updated: bool,
    /// The version that the settled values were computed from, if they depend on it.
    settled_from: Option<u64>,
}

pub(super) struct Prepared {
    /// Keeps the graph's address, which is in the cache's key, from being used again.
    graph: Weak<Graph>,
    compiled: Compiled,
    once: Frame,
    main: Frame,
    /// The results of [`Compiled::once`].
    settled: Option<Vec<Tensor>>,
    /// For each entry of the scope, as it was at `revision`.
    links: Vec<Option<Link>>,
    revision: Option<u64>,
}

impl Prepared {
    pub(super) fn new(graph: &Arc<Graph>, compiled: Compiled, threads: usize) -> Self {
        let [once, main] = [&compiled.once, &compiled.main].map(|routine| Frame::new(&routine.plan, threads));
        Self { graph: Arc::downgrade(graph), compiled, once, main, settled: None, links: Vec::new(), revision: None }
    }

    /// Whether its program still exists, unchanged.
    pub(super) fn is_alive(&self) -> bool {
        self.graph.strong_count() > 0
    }

    pub(super) fn task(&self) -> &Task {
        &self.compiled.task
    }

    /// Whether the scope is known to have all the state that the task reads, in its types.
    pub(super) fn is_linked_to(&self, scope: &Scope) -> bool {
        self.revision == Some(scope.revision())
    }

    /// Finds the task's state in a scope that has it.
    pub(super) fn link(&mut self, graph: &Graph, scope: &Scope) {
        let (task, once) = (&self.compiled.task, &self.compiled.once.plan);
        let mut versions = vec![None; once.params];
        once.used_params().for_each(|position| versions[position] = Some(u64::MAX));
        self.links.drain(..).flatten().for_each(|link| versions[link.position] = link.settled_from);
        self.links.resize(scope.iter().len(), None);
        for &position in &task.reads {
            let index = scope.index_of(declaration(graph, position).0).expect("the state has been initialised");
            let is_updated = task.updates.binary_search(&position).is_ok();
            self.links[index] = Some(Link { position, is_updated, settled_from: versions[position] });
        }
        self.revision = Some(scope.revision());
    }

    /// Runs on a linked scope, and returns the fetches.
    pub(super) fn run(
        &mut self,
        machine: &mut Machine,
        (graph, scope): (&Graph, &mut Scope),
        (feeds, bindings): (&Feeds<'_>, &Bindings<'_>),
    ) -> Result<Vec<Tensor>> {
        self.settle(machine, scope)?;
        let Self { compiled: Compiled { main, created, .. }, main: frame, settled, links, .. } = self;
        let mut results = allocate(main, bindings)?;
        let version = unique();
        let state = scope.entries_mut().zip(&*links).filter_map(|(entry, link)| {
            let Link { position, is_updated, .. } = (*link)?;
            if !is_updated {
                return Some((position, Argument::Read(entry.tensor.as_bytes())));
            }
            entry.version = version;
            Some((position, Argument::Update(entry.tensor.bytes_mut())))
        });
        let settled = (graph.interface.declarations.len()..).zip(settled.iter().flatten());
        let read =
            feeds.iter().copied().chain(settled).map(|(param, tensor)| (param, Argument::Read(tensor.as_bytes())));
        machine.run((&main.plan, frame), bindings, state.chain(read), &mut results)?;
        for (&position, tensor) in created.iter().zip(results.drain(results.len() - created.len()..)) {
            scope.set(declaration(graph, position).0, tensor);
        }
        Ok(results)
    }

    /// Computes the settled values, unless the state that they came from is still the same.
    fn settle(&mut self, machine: &mut Machine, scope: &Scope) -> Result<()> {
        for (entry, link) in scope.entries().zip(&mut self.links) {
            if let Some(Link { settled_from: Some(version), .. }) = link
                && std::mem::replace(version, entry.version) != entry.version
            {
                self.settled = None;
            }
        }
        if self.settled.is_none() {
            let (once, bindings) = (&self.compiled.once, Bindings::none());
            let mut results = allocate(once, &bindings)?;
            let state = scope.entries().zip(&self.links);
            let state = state
                .filter_map(|(entry, link)| Some((link.as_ref()?.position, Argument::Read(entry.tensor.as_bytes()))));
            machine.run((&once.plan, &mut self.once), &bindings, state, &mut results)?;
            self.settled = Some(results);
        }
        Ok(())
    }
}

/// The tensors that a routine writes its fresh results to.
fn allocate(routine: &Routine, bindings: &Bindings<'_>) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::with_capacity(routine.fresh.len());
    for ty in &routine.fresh {
        let shape: smallvec::SmallVec<[usize; 4]> = ty.shape().iter().map(|dim| bindings.size(dim)).collect();
        let tensor = Tensor::zeros(ty.dtype(), shape).map_err(|error| error.with_kind(ErrorKind::Run))?;
        tensors.push(tensor.with_levels(bindings.levels(ty)));
    }
    Ok(tensors)
}

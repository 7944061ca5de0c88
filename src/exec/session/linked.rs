//! A compiled program whose parameters are linked to the entries of a scope.

use std::sync::Arc;

use super::early_phases::run_early_phases;
use super::segment::{RunContext, SegmentCaches};
use crate::cancel::CancelToken;
use crate::error::Result;
use crate::exec::compile::{CompiledProgram, compile};
use crate::exec::cpu::{Argument, CpuBackend};
use crate::exec::request::{Bindings, Declared, Feed, Request, require_exact_state};
use crate::exec::scope::{Scope, VersionedTensor};
use crate::exec::settings::Settings;
use crate::ir::{Graph, Program};
use crate::tensor::Tensor;

/// A compiled program that knows where in a scope its state is, so that a run looks up no names.
pub(crate) struct LinkedProgram {
    pub(crate) compiled: Arc<CompiledProgram>,
    /// The revision of the scope that the links hold for.
    linked_revision: Option<u64>,
    /// For each entry of the scope, how the program uses it, if at all.
    use_of_entry: Vec<Option<StateUse>>,
    /// For each declaration that is read from the scope, the index of its entry.
    entry_of_param: Vec<usize>,
}

#[derive(Clone, Copy)]
struct StateUse {
    /// The position of the state's declaration, which is also its index as a parameter.
    position: usize,
    is_updated: bool,
}

impl LinkedProgram {
    /// A program that has yet to be linked.
    pub(crate) fn new(compiled: Arc<CompiledProgram>) -> Self {
        let entry_of_param = vec![0; compiled.pruned.block.params.len()];
        Self { compiled, linked_revision: None, use_of_entry: Vec::new(), entry_of_param }
    }

    /// Checks the state that the program reads, initialises any that is missing, and links to it. This does nothing if
    /// no entry of the scope has been set or removed since the last time.
    pub(crate) fn initialize_and_link(
        &mut self,
        program: &Program,
        scope: &mut Scope,
        settings: &Settings,
        backend: &mut CpuBackend,
        cancel: Option<&CancelToken>,
    ) -> Result<()> {
        if self.linked_revision == Some(scope.revision()) {
            return Ok(());
        }
        if settings.has_strict_state {
            let read = self.compiled.pruned.state_read.iter();
            require_exact_state(&program.graph, scope, read.map(|&at| Declared::at(&program.graph, at).name))?;
        }
        if let Some(startup) = self.compiled.pruned.startup(program, scope, false)? {
            // A startup program reads no state, so it needs no links.
            let startup = Self::new(Arc::new(compile(&startup.graph, &Request::default(), settings)?));
            let mut caches = SegmentCaches::default();
            startup.run(&mut RunContext::new(backend, &mut caches, Bindings::default(), cancel), scope, &[])?;
        }
        self.link(&program.graph, scope);
        Ok(())
    }

    /// Links to a scope that has all the state that the program reads, in the declared types.
    pub(crate) fn link(&mut self, graph: &Graph, scope: &Scope) {
        let pruned = &self.compiled.pruned;
        self.use_of_entry = vec![None; scope.iter().len()];
        for &position in &pruned.state_read {
            let entry = scope.index_of(Declared::at(graph, position).name).expect("the state has been initialised");
            self.use_of_entry[entry] = Some(StateUse { position, is_updated: pruned.updates(position) });
            self.entry_of_param[position] = entry;
        }
        self.linked_revision = Some(scope.revision());
    }

    /// Runs on the scope that it is linked to, and returns the fetches.
    pub(crate) fn run(
        &self,
        cx: &mut RunContext<'_, '_>,
        scope: &mut Scope,
        feeds: &[Feed<'_>],
    ) -> Result<Vec<Tensor>> {
        let mut param = |position: usize| self.param(scope, feeds, position);
        let early_results = run_early_phases(cx, &self.compiled.host_program, &mut param)?;
        self.run_final_segment(cx, scope, feeds, &early_results)
    }

    /// The value of a declaration: its feed if it has one, and otherwise its state.
    pub(crate) fn param(&self, scope: &Scope, feeds: &[Feed<'_>], position: usize) -> VersionedTensor {
        match feeds.iter().find(|feed| feed.position == position) {
            Some(feed) => VersionedTensor::new(feed.tensor.clone()),
            None => scope.entry_at(self.entry_of_param[position]).clone(),
        }
    }

    /// Runs the segment that computes the fetches and updates the state. `early_results` are the values that it takes
    /// from the early phases.
    pub(crate) fn run_final_segment(
        &self,
        cx: &mut RunContext<'_, '_>,
        scope: &mut Scope,
        feeds: &[Feed<'_>],
        early_results: &[VersionedTensor],
    ) -> Result<Vec<Tensor>> {
        let CompiledProgram { host_program, created_state, .. } = &*self.compiled;
        let segment = &host_program.final_segment;
        cx.prepare_segment(segment, &|position| scope.entry_at(self.entry_of_param[position]))?;

        let run_id = cx.run_id;
        let state = scope.entries_mut().zip(&self.use_of_entry).filter_map(|(entry, state_use)| {
            let StateUse { position, is_updated } = (*state_use)?;
            if !is_updated {
                return Some(Argument::read(position, &entry.tensor));
            }
            entry.version = run_id;
            Some(Argument::update(position, &mut entry.tensor))
        });
        let fed = feeds.iter().map(|feed| Argument::read(feed.position, feed.tensor));
        let early_params = self.entry_of_param.len()..;
        let early = early_params.zip(early_results).map(|(param, value)| Argument::read(param, &value.tensor));
        let mut results = Vec::new();
        cx.run_prepared_segment(segment, state.chain(fed).chain(early), &mut results)?;

        for (name, tensor) in created_state.iter().zip(results.drain(results.len() - created_state.len()..)) {
            scope.set(name, tensor);
        }
        Ok(results)
    }
}

//! The steps of a run, from the caller's request to its results.

use std::sync::Arc;

use super::linked::LinkedProgram;
use super::plan_cache::PlanCache;
use super::segment::{RunContext, SegmentCaches};
use crate::cancel::{CancelToken, check_cancelled};
use crate::error::Result;
use crate::exec::compile::compile;
use crate::exec::cpu::CpuBackend;
use crate::exec::request::{Batches, Feed, Request};
use crate::exec::scope::Scope;
use crate::exec::settings::Settings;
use crate::ir::Program;
use crate::tensor::Tensor;

/// All of an executor but its state: the compiled programs, and the threads and memory that run them.
pub(crate) struct Session {
    pub(crate) settings: Settings,
    /// Made on first use, because that is when invalid settings can be reported.
    backend: Option<CpuBackend>,
    plans: PlanCache<CachedProgram>,
}

/// A compiled program with all that it keeps from run to run.
struct CachedProgram {
    linked: LinkedProgram,
    caches: SegmentCaches,
}

impl Session {
    pub(crate) fn new(settings: Settings) -> Self {
        Self { settings, backend: None, plans: PlanCache::default() }
    }

    /// Runs a request, and returns its fetches. If that fails, the scope and the readers are as they were.
    pub(crate) fn run(
        &mut self,
        scope: &mut Scope,
        program: &Program,
        request: Request,
        feeds: &[Feed<'_>],
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<Tensor>> {
        check_cancelled(cancel)?;
        let graph = &*program.graph;
        let request = request.with_folded_scalars(graph, scope);
        let settings = &self.settings;
        let backend = backend_in(&mut self.backend, settings)?;
        let CachedProgram { linked, caches } = self.plans.get_or_compile(program, request, |request| {
            let linked = LinkedProgram::new(Arc::new(compile(graph, request, settings)?));
            Ok(CachedProgram { linked, caches: SegmentCaches::default() })
        })?;

        let compiled = Arc::clone(&linked.compiled);
        let batches = Batches::take_one(graph, &compiled.pruned.readers)?;
        let results = scope.undo_additions_on_error(|scope| {
            let feeds = batches.added_to(feeds);
            let bindings = compiled.pruned.bind(graph, &feeds)?;
            linked.initialize_and_link(program, scope, settings, backend, cancel)?;
            linked.run(&mut RunContext::new(backend, caches, bindings, cancel), scope, &feeds)
        })?;
        batches.consume();
        Ok(results)
    }

    pub(crate) fn backend(&mut self) -> Result<&mut CpuBackend> {
        backend_in(&mut self.backend, &self.settings)
    }

    pub(crate) fn plans_compiled(&self) -> usize {
        self.plans.compiled_count()
    }
}

/// The backend in `slot`, which is made if there is none yet.
fn backend_in<'a>(slot: &'a mut Option<CpuBackend>, settings: &Settings) -> Result<&'a mut CpuBackend> {
    match slot {
        Some(backend) => Ok(backend),
        None => Ok(slot.insert(CpuBackend::new(settings)?)),
    }
}

//! A program that is compiled for fixed weights.

use std::sync::Arc;

use crate::cancel::CancelToken;
use crate::error::Result;
use crate::exec::compile::{CompiledProgram, compile};
use crate::exec::cpu::CpuBackend;
use crate::exec::request::{Declared, Feed, Request, require_state};
use crate::exec::scope::Scope;
use crate::exec::session::{LinkedProgram, RunContext, SegmentCaches};
use crate::exec::settings::Settings;
use crate::ir::{Graph, StateRole};
use crate::tensor::Tensor;

pub(super) struct Served {
    pub(super) graph: Arc<Graph>,
    pub(super) request: Request,
    compiled: Arc<CompiledProgram>,
    pub(super) weights: Scope,
}

/// What one worker keeps for a served program.
pub(super) struct Instance {
    linked: LinkedProgram,
    caches: SegmentCaches,
    /// Shares the data of the served weights.
    pub(super) weights: Scope,
}

/// The values in `scope` of a program's parameters and state, apart from its run counter. It is an error if any is missing.
pub(super) fn weights_of(graph: &Graph, scope: &Scope) -> Result<Scope> {
    let mut weights = Scope::new();
    for (position, declaration) in graph.interface.declarations.values().enumerate() {
        let Declared { name, ty, is_input, .. } = Declared::at(graph, position);
        if !is_input && declaration.kind.role() != Some(StateRole::RunCounter) {
            let hint = "train the model, load its weights, or run its startup program";
            let tensor = scope.get(name).map_err(|error| error.hint(hint))?;
            require_state(name, ty, tensor, false)?;
            weights.set(name, tensor.clone());
        }
    }
    Ok(weights)
}

impl Served {
    pub(super) fn new(graph: Arc<Graph>, request: Request, weights: Scope, settings: &Settings) -> Result<Self> {
        let request = request.with_folded_scalars(&graph, &weights);
        let compiled = Arc::new(compile(&graph, &request, settings)?);
        Ok(Self { graph, request, compiled, weights })
    }

    /// The instance in a worker's slot, which is made if there is none yet.
    pub(super) fn instance<'a>(&self, slot: &'a mut Option<Instance>) -> &'a mut Instance {
        slot.get_or_insert_with(|| {
            let weights = self.weights.clone();
            let mut linked = LinkedProgram::new(Arc::clone(&self.compiled));
            linked.link(&self.graph, &weights);
            Instance { linked, caches: SegmentCaches::default(), weights }
        })
    }

    /// Runs the program. `feeds` must have each declaration that the request says is fed.
    pub(super) fn run(
        &self,
        backend: &mut CpuBackend,
        instance: &mut Instance,
        feeds: &[Feed<'_>],
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<Tensor>> {
        let bindings = self.compiled.pruned.bind(&self.graph, feeds)?;
        let mut cx = RunContext::new(backend, &mut instance.caches, bindings, cancel);
        instance.linked.run(&mut cx, &mut instance.weights, feeds)
    }
}

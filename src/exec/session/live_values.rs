//! The tensors that pass from one phase of a host program to another.

use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::exec::compile::{HostProgram, Phase};
use crate::exec::cpu::MemoryBudget;
use crate::exec::scope::VersionedTensor;
use crate::ir::Value;

/// The values that a later phase still needs. Each is a tensor of its own, outside the arena.
pub(crate) struct LiveValues {
    tensors: FxHashMap<Value, VersionedTensor>,
    /// Those that a phase has computed. They count against the memory budget, and the parameters do not.
    computed: Vec<Value>,
    budget_at_start: MemoryBudget,
}

impl LiveValues {
    /// The values before the first phase of a program. `param` gives a parameter by its index.
    pub(crate) fn new(
        program: &HostProgram,
        budget: MemoryBudget,
        param: &mut dyn FnMut(usize) -> VersionedTensor,
    ) -> Self {
        let tensors = program.early_params.iter().map(|&(index, value)| (value, param(index))).collect();
        Self { tensors, computed: Vec::new(), budget_at_start: budget }
    }

    /// The inputs of a phase. Those that no later phase needs are given up, so that the phase can reuse their memory.
    pub(crate) fn take_inputs(&mut self, phase: &Phase) -> Vec<VersionedTensor> {
        let inputs = phase.inputs.iter().map(|input| self.tensors[input].clone()).collect();
        self.drop_last_uses(phase);
        inputs
    }

    /// Keeps the outputs of a phase, and returns the budget that is left beside all live values.
    pub(crate) fn store_outputs(&mut self, phase: &Phase, outputs: Vec<VersionedTensor>) -> Result<MemoryBudget> {
        self.tensors.extend(phase.outputs.iter().copied().zip(outputs));
        self.drop_last_uses(phase);
        self.computed.extend_from_slice(&phase.outputs);
        self.computed.retain(|value| self.tensors.contains_key(value));
        self.budget_at_start.after(self.computed.iter().map(|value| self.tensors[value].tensor.as_bytes().len()).sum())
    }

    fn drop_last_uses(&mut self, phase: &Phase) {
        for value in &phase.last_uses {
            self.tensors.remove(value);
        }
    }

    /// The values that outlive the early phases of the program.
    pub(crate) fn finish(mut self, program: &HostProgram) -> Vec<VersionedTensor> {
        program.early_results.iter().filter_map(|value| self.tensors.remove(value)).collect()
    }
}

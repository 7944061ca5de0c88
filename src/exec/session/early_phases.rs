//! Running the host ops of a program on the caller's thread, and the segments between them.

use super::host_loop::LoopProgress;
use super::live_values::LiveValues;
use super::segment::RunContext;
use crate::error::Result;
use crate::exec::compile::{HostLoop, HostProgram, PhaseKind};
use crate::exec::scope::VersionedTensor;
use crate::ir::ops::Sizing;
use crate::origin::Origin;

/// Runs all of a host program but its final segment, and returns the values that this takes after the parameters.
/// `param` gives a parameter by its index.
pub(super) fn run_early_phases(
    cx: &mut RunContext<'_, '_>,
    program: &HostProgram,
    param: &mut dyn FnMut(usize) -> VersionedTensor,
) -> Result<Vec<VersionedTensor>> {
    if program.early_phases.is_empty() && program.early_results.is_empty() {
        return Ok(Vec::new());
    }
    let mut live = LiveValues::new(program, cx.budget, param);
    for phase in &program.early_phases {
        let inputs = live.take_inputs(phase);
        let outputs = match &phase.kind {
            PhaseKind::Segment(segment) => cx.run_segment(segment, &Vec::from_iter(&inputs))?,
            PhaseKind::Loop(looped) => run_loop(cx, looped, inputs)?,
            PhaseKind::Sizing(sizing, origin) => run_sizing(cx, sizing, origin, &inputs[0])?,
            PhaseKind::Collective(_) => unreachable!("only a sharded program has collectives"),
        };
        cx.budget = live.store_outputs(phase, outputs)?;
    }
    Ok(live.finish(program))
}

fn run_loop(
    cx: &mut RunContext<'_, '_>,
    looped: &HostLoop,
    operands: Vec<VersionedTensor>,
) -> Result<Vec<VersionedTensor>> {
    let mut progress = LoopProgress::new(cx, looped, operands);
    while progress.has_next_round() {
        progress.begin_round()?;
        let early_results = run_early_phases(cx, &looped.body, &mut |index| progress.take_param(index));
        let outcome = early_results.and_then(|early_results| progress.end_round(cx, early_results));
        outcome.map_err(|error| progress.locate(error))?;
    }
    progress.finish(cx)
}

/// Runs an op that defines a size from data, and binds that size.
pub(crate) fn run_sizing(
    cx: &mut RunContext<'_, '_>,
    sizing: &Sizing,
    origin: &Origin,
    operand: &VersionedTensor,
) -> Result<Vec<VersionedTensor>> {
    let x = operand.tensor.as_slice::<i64>()?;
    // A few lengths can ask for any amount of memory, so the budget is checked before the results are made.
    cx.budget.after(sizing.result_bytes(x)).map_err(|error| error.at(origin))?;
    let results = sizing.apply(x, origin)?;
    cx.bindings.define_from_rows(&sizing.size, &results[0]);
    Ok(results.into_iter().map(VersionedTensor::new).collect())
}

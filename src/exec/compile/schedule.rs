//! Sorting kernel calls into stages, and finding the state that can be updated in place.

use super::plan::{KernelCall, Plan, Storage};
use super::scatter::scatter_in_place;
use crate::erased::IteratorExt;

/// Puts each call in the first stage after its inputs are ready.
///
/// State is written only after every call that can fail, and after every other call that reads its old value.
pub(super) fn schedule(plan: &mut Plan) {
    plan.bodies_mut().for_each(schedule_in_order);

    let waits_for = scatter_in_place(plan);
    let uses = BufferUses::new(plan, waits_for);
    let state_copies = find_state_copies(plan);
    let mut is_state_copy = vec![false; plan.calls.len()];
    for copy in &state_copies {
        is_state_copy[copy.call] = true;
    }
    let in_place_updates = find_in_place_updates(plan, &uses, &state_copies, &is_state_copy);

    let mut stage_of = dataflow_stages(plan, &uses);
    let failing_stages = plan.calls.iter().zip(&stage_of).filter(|(call, _)| call.can_fail);
    let first_safe_stage = failing_stages.map(|(_, stage)| stage + 1).max().unwrap_or(0);
    for update in &in_place_updates {
        let other_readers = update.old_readers.iter().filter(|&&reader| reader != update.writer);
        let after_readers = other_readers.map(|&reader| stage_of[reader] + 1).max().unwrap_or(0);
        stage_of[update.writer] = stage_of[update.writer].max(first_safe_stage).max(after_readers);
    }
    // A run cannot be cancelled once it has overwritten much state. So an update that keeps no intermediate value
    // alive, and gains nothing by being early, goes to the end.
    let end = stage_of.iter().zip(&is_state_copy).filter(|(_, is_copy)| !**is_copy).map(|(&stage, _)| stage).max();
    for update in &in_place_updates {
        if plan.calls[update.writer].inputs.iter().all(|input| uses.writers[input.buffer.0].is_none()) {
            stage_of[update.writer] = end.unwrap_or(0);
        }
    }
    // The copies onto state come after everything else.
    let last_stage = end.map_or(0, |end| end + 1);
    for copy in &state_copies {
        stage_of[copy.call] = last_stage;
    }

    // For an update in place, the new value's buffer takes the state's memory, and the copy is dropped.
    let mut is_dropped = vec![false; plan.calls.len()];
    for update in &in_place_updates {
        let copy = &plan.calls[update.copy];
        let state = std::mem::replace(&mut plan.buffers[copy.outputs[0].buffer.0].storage, Storage::Unassigned);
        plan.buffers[copy.inputs[0].buffer.0].storage = state;
        is_dropped[update.copy] = true;
    }

    let mut stages: Vec<Vec<KernelCall>> = (0..=last_stage).map(|_| Vec::new()).collect_dyn();
    for (index, call) in std::mem::take(&mut plan.calls).into_iter().enumerate() {
        if !is_dropped[index] {
            stages[stage_of[index]].push(call);
        }
    }
    for mut stage in stages.into_iter().filter(|stage| !stage.is_empty()) {
        let start = plan.calls.len();
        plan.calls.append(&mut stage);
        plan.stages.push(start..plan.calls.len());
    }
}

/// Leaves the calls of a plan that writes no state in their order, each as a stage of its own. That suits the body of a
/// scan, which one thread runs.
pub(super) fn schedule_in_order(plan: &mut Plan) {
    plan.bodies_mut().for_each(schedule_in_order);
    plan.stages = (0..plan.calls.len()).map(|call| call..call + 1).collect_dyn();
}

/// The calls that write and read each buffer, by their indices.
struct BufferUses {
    writers: Vec<Option<usize>>,
    /// A call appears once for each of its inputs that is the buffer.
    readers: Vec<Vec<usize>>,
    /// For each call, earlier ones that it must wait for even if it reads nothing of theirs.
    waits_for: Vec<Vec<usize>>,
    /// For each call, those that wait for it in that way.
    awaited_by: Vec<Vec<usize>>,
}

impl BufferUses {
    fn new(plan: &Plan, waits_for: Vec<Vec<usize>>) -> Self {
        let count = plan.buffers.len();
        let mut awaited_by = vec![Vec::new(); waits_for.len()];
        for (index, earlier) in waits_for.iter().enumerate() {
            earlier.iter().for_each(|&earlier| awaited_by[earlier].push(index));
        }
        let mut uses =
            BufferUses { writers: vec![None; count], readers: vec![Vec::new(); count], waits_for, awaited_by };
        for (index, call) in plan.calls.iter().enumerate() {
            call.outputs.iter().for_each(|output| uses.writers[output.buffer.0] = Some(index));
            call.inputs.iter().for_each(|input| uses.readers[input.buffer.0].push(index));
        }
        uses
    }

    /// The calls that must come after the one with this index.
    fn dependents<'a>(&'a self, plan: &'a Plan, call: usize) -> impl Iterator<Item = usize> + 'a {
        let readers = plan.calls[call].outputs.iter().flat_map(|output| &self.readers[output.buffer.0]);
        readers.chain(&self.awaited_by[call]).copied()
    }
}

/// The stage of each call, as far as the flow of data decides it.
fn dataflow_stages(plan: &Plan, uses: &BufferUses) -> Vec<usize> {
    let mut stage_of = vec![0; plan.calls.len()];
    for (index, call) in plan.calls.iter().enumerate() {
        let writers = call.inputs.iter().filter_map(|input| uses.writers[input.buffer.0]);
        let earlier = writers.chain(uses.waits_for[index].iter().copied());
        stage_of[index] = earlier.map(|earlier| stage_of[earlier] + 1).max().unwrap_or(0);
    }
    // A call that waits for no other starts only when it is needed, so that its result is short-lived.
    for index in 0..plan.calls.len() {
        let first_needed = uses.dependents(plan, index).map(|reader| stage_of[reader]).min();
        if let (0, Some(first_needed)) = (stage_of[index], first_needed) {
            stage_of[index] = first_needed - 1;
        }
    }
    stage_of
}

/// A call that lowering has added to copy a new value onto state.
struct StateCopy {
    call: usize,
    /// The parameter that has the old value.
    param: usize,
}

fn find_state_copies(plan: &Plan) -> Vec<StateCopy> {
    let as_state_copy = |(index, call): (usize, &KernelCall)| {
        Some(StateCopy { call: index, param: plan.overwritten_state(call.outputs.first()?.buffer)? })
    };
    plan.calls.iter().enumerate().filter_map(as_state_copy).collect_dyn()
}

/// An update of state that needs no copy, because the call that computes the new value can write it over the old.
struct InPlaceUpdate<'a> {
    /// The call that computes the new value.
    writer: usize,
    /// The copy that is no longer needed.
    copy: usize,
    /// The calls that read the old value.
    old_readers: &'a [usize],
}

fn find_in_place_updates<'a>(
    plan: &Plan,
    uses: &'a BufferUses,
    state_copies: &[StateCopy],
    is_state_copy: &[bool],
) -> Vec<InPlaceUpdate<'a>> {
    let param_buffers = plan.param_buffers();
    let in_place = |copy: &StateCopy| {
        let new = plan.calls[copy.call].inputs[0].buffer;
        let old = param_buffers[copy.param]?;
        let writer = uses.writers[new.0]?;
        let call = &plan.calls[writer];
        // The writer will be moved to a later stage, so no call but a copy onto state may depend on it.
        let is_possible = matches!(plan.buffer(new).storage, Storage::Unassigned)
            && uses.readers[new.0].len() == 1
            && !call.can_fail
            && uses.dependents(plan, writer).all(|dependent| is_state_copy[dependent])
            && call.can_write_over(old, new);
        is_possible.then_some(InPlaceUpdate { writer, copy: copy.call, old_readers: &uses.readers[old.0] })
    };
    let mut updates: Vec<_> = state_copies.iter().filter_map(in_place).collect_dyn();

    // Two writers that read each other's state would each have to wait for the other. To rule that out, state that
    // another writer reads is not updated in place.
    let mut is_writer = vec![false; plan.calls.len()];
    for update in &updates {
        is_writer[update.writer] = true;
    }
    updates.retain(|update| update.old_readers.iter().all(|&reader| reader == update.writer || !is_writer[reader]));
    updates
}

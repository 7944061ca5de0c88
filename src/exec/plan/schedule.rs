//! Ordering steps into stages, and finding the state that can be updated in place.

use super::place::Commit;
use super::{BufferId, Home, Plan, Step};

/// Makes each step a stage of its own, as in a loop body, which one thread runs.
pub(super) fn in_order(plan: &mut Plan) {
    plan.stages = (0..plan.steps.len()).map(|step| step..step + 1).collect();
}

/// Who writes and reads each buffer.
struct Uses {
    writers: Vec<Option<usize>>,
    /// A step appears once for each of its inputs that is the buffer.
    readers: Vec<Vec<usize>>,
}

impl Uses {
    fn new(plan: &Plan) -> Self {
        let count = plan.buffers.len();
        let mut uses = Uses { writers: vec![None; count], readers: vec![Vec::new(); count] };
        for (index, step) in plan.steps.iter().enumerate() {
            step.outputs.iter().for_each(|output| uses.writers[output.buffer.0] = Some(index));
            step.inputs.iter().for_each(|input| uses.readers[input.buffer.0].push(index));
        }
        uses
    }

    fn dependents<'a>(&'a self, step: &'a Step) -> impl Iterator<Item = usize> + 'a {
        step.outputs.iter().flat_map(|output| self.readers[output.buffer.0].iter().copied())
    }
}

/// A commit that its source's writer does itself, by writing straight over the state.
struct InPlace<'a> {
    commit: &'a Commit,
    writer: usize,
    /// The steps that read the old state.
    old_readers: &'a [usize],
}

/// Puts each step in the first stage after its inputs are ready. State is written only after every
/// step that can fail, and after every other step that reads it.
pub(super) fn in_stages(plan: &mut Plan, commits: &[Commit]) {
    let (uses, count) = (Uses::new(plan), plan.steps.len());
    let mut is_commit = vec![false; count];
    commits.iter().for_each(|commit| is_commit[commit.step] = true);
    let in_place = find_in_place(plan, &uses, commits, &is_commit);

    let mut stages = vec![0; count];
    for (index, step) in plan.steps.iter().enumerate() {
        let after = step.inputs.iter().filter_map(|input| Some(stages[uses.writers[input.buffer.0]?] + 1));
        stages[index] = after.max().unwrap_or(0);
    }
    // A step that waits for nothing starts only when it is needed, so that its result is short-lived.
    for (index, step) in plan.steps.iter().enumerate() {
        let needed = uses.dependents(step).map(|reader| stages[reader]).min();
        if let (0, Some(needed)) = (stages[index], needed) {
            stages[index] = needed - 1;
        }
    }
    let failing = plan.steps.iter().zip(&stages).filter(|(step, _)| step.can_fail);
    let safe = failing.map(|(_, stage)| stage + 1).max().unwrap_or(0);
    for InPlace { writer, old_readers, .. } in &in_place {
        let others = old_readers.iter().filter(|&reader| reader != writer).map(|&reader| stages[reader] + 1);
        stages[*writer] = others.fold(stages[*writer].max(safe), usize::max);
    }
    let last = (0..count).filter(|&step| !is_commit[step]).map(|step| stages[step] + 1).max().unwrap_or(0);
    commits.iter().for_each(|commit| stages[commit.step] = last);

    let mut dropped = vec![false; count];
    for InPlace { commit, .. } in in_place {
        let [source, target] = [plan.steps[commit.step].inputs[0], plan.steps[commit.step].outputs[0]];
        plan.buffers[source.buffer.0].home = std::mem::replace(&mut plan.buffers[target.buffer.0].home, Home::Nowhere);
        dropped[commit.step] = true;
    }
    let steps = stages.into_iter().zip(std::mem::take(&mut plan.steps)).zip(dropped);
    let mut steps: Vec<(usize, Step)> = steps.filter(|(_, dropped)| !dropped).map(|(step, _)| step).collect();
    steps.sort_by_key(|&(stage, _)| stage);
    for stage in steps.chunk_by(|a, b| a.0 == b.0) {
        let start = plan.stages.last().map_or(0, |previous| previous.end);
        plan.stages.push(start..start + stage.len());
    }
    plan.steps = steps.into_iter().map(|(_, step)| step).collect();
}

fn find_in_place<'a>(plan: &Plan, uses: &'a Uses, commits: &'a [Commit], is_commit: &[bool]) -> Vec<InPlace<'a>> {
    let params = plan.buffers.iter().enumerate().filter_map(|(id, buffer)| match buffer.home {
        Home::Param(param) => Some((param, BufferId(id))),
        _ => None,
    });
    let params: rustc_hash::FxHashMap<usize, BufferId> = params.collect();
    let candidate = |commit: &'a Commit| {
        let source = plan.steps[commit.step].inputs[0].buffer;
        let (writer, old) = (uses.writers[source.0]?, *params.get(&commit.param)?);
        let step = &plan.steps[writer];
        // The writer will be delayed, so no other step may wait for it.
        let fits = matches!(plan.buffers[source.0].home, Home::Nowhere)
            && uses.readers[source.0].len() == 1
            && !step.can_fail
            && uses.dependents(step).all(|dependent| is_commit[dependent])
            && step.can_write_over(old, source);
        fits.then_some(InPlace { commit, writer, old_readers: &uses.readers[old.0] })
    };
    let mut in_place: Vec<_> = commits.iter().filter_map(candidate).collect();
    // Two writers might each have to wait for the other to read, so none waits for another.
    let mut is_writer = vec![false; plan.steps.len()];
    in_place.iter().for_each(|it| is_writer[it.writer] = true);
    in_place.retain(|it| it.old_readers.iter().all(|&reader| reader == it.writer || !is_writer[reader]));
    in_place
}

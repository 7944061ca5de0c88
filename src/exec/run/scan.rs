//! Running a loop over some of the sequences of a batch.
//!
//! The sequences are taken longest first, so those still running are always a prefix. Stacks of
//! steps stay in the caller's order, and each step *picks* its rows from them. Everything else that
//! has rows is *held*: copied to contiguous memory in the order of the running sequences.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::PoisonError;

use rillgraph_kernels::Picks;
use rillgraph_kernels::matmul::Ahead;

use super::call::{Call, Part, Worker};
use super::frame::{Frame, Surroundings};
use super::memory::{Arena, Bytes};
use crate::error::Result;
use crate::exec::plan::{Access, Carry, Kernel, Level, Loop, Plan, Port};
use crate::ir::ops::{Role, Yield};

/// What a step costs beyond its rows, in rows: mostly reading the weights once more.
const STEP_OVERHEAD: usize = 3;
/// The cost of a loop from which its stacks are taken not to fit in the nearer caches.
const FAR_COST: usize = 10_000_000;

pub(super) fn run(call: &Call<'_>, scan: &Loop, worker: &mut Worker) -> Result<()> {
    let mut state = call.frame.loops[scan.number][call.part.index].lock().unwrap_or_else(PoisonError::into_inner);
    let state = state.get_or_insert_with(|| Box::new(LoopState::new(scan)));
    state.cursor.sort(&call.frame[scan.level]);
    if call.part.count > 1 {
        // Shares vary from batch to batch, so each part keeps room for the whole.
        state.reserve(call, scan)?;
        state.cursor.narrow(&call.frame[scan.level], call.part);
    }
    state.enter(call, scan)?;
    for time in 0.. {
        let before = state.cursor.items.len();
        state.cursor.move_to(&call.frame[scan.level], time, scan.reverse);
        let active = state.cursor.items.len();
        if active < before {
            state.retire(call, scan, active..before);
        }
        if active == 0 {
            break;
        }
        if time == 0 || active < before || !scan.body.sizes.levels.is_empty() {
            state.resize(call, scan)?;
        }
        state.step(call, scan, worker)?;
    }
    state.leave(call, scan);
    Ok(())
}

/// The bytes that the loops of a plan work in at their first step, if none is split.
pub(super) fn working_bytes(plan: &Plan, frame: &Frame) -> usize {
    let of_loop = |scan: &Loop| {
        let LoopState { mut cursor, frame: mut inner, .. } = LoopState::new(scan);
        cursor.sort(&frame[scan.level]);
        cursor.move_to(&frame[scan.level], 0, scan.reverse);
        cursor.measure(scan, frame, &mut inner, true);
        let ports = scan.params.iter().map(|param| param.1).chain(scan.results.iter().map(|result| result.1));
        let held = ports.map(|port| if let Port::Held { bytes, .. } = port { inner[bytes] } else { 0 });
        held.chain([inner.arena_bytes(), working_bytes(&scan.body, &inner)]).fold(0, usize::saturating_add)
    };
    let loops = plan.steps.iter().map(|step| if let Kernel::Loop(scan) = &step.kernel { of_loop(scan) } else { 0 });
    loops.fold(0, usize::saturating_add)
}

/// Which sequences are running, and where they are.
#[derive(Default)]
struct Cursor {
    /// This part's sequences, longest first.
    sequences: Vec<usize>,
    /// For each running sequence, its current entry in the loop's level.
    items: Vec<usize>,
    /// For each level of the body and each running sequence, its entries of that level outside.
    entries: Vec<Vec<Range<usize>>>,
}

impl Cursor {
    /// Takes all sequences.
    fn sort(&mut self, offsets: &[usize]) {
        self.sequences.clear();
        self.sequences.extend(0..offsets.len() - 1);
        self.sequences.sort_unstable_by_key(|&sequence| (Reverse(offsets[sequence + 1] - offsets[sequence]), sequence));
        self.rewind();
    }

    /// Keeps a part's sequences: a run of similar lengths, so that its steps have many rows.
    fn narrow(&mut self, offsets: &[usize], part: Part) {
        let all = &mut self.sequences;
        let share = balanced_run(all.len(), |rank| offsets[all[rank] + 1] - offsets[all[rank]], part);
        all.truncate(share.end);
        all.drain(..share.start);
        self.rewind();
    }

    /// Counts all sequences as running, at no step in particular.
    fn rewind(&mut self) {
        self.items.resize(self.sequences.len(), 0);
    }

    fn move_to(&mut self, offsets: &[usize], time: usize, reverse: bool) {
        let items = self.sequences.iter().map_while(|&sequence| {
            let (start, end) = (offsets[sequence], offsets[sequence + 1]);
            (start + time < end).then(|| if reverse { end - 1 - time } else { start + time })
        });
        self.items.clear();
        self.items.extend(items);
    }

    /// Gives the body's frame its levels and sizes. Those of steps are empty unless `at_step`.
    fn measure(&mut self, scan: &Loop, outer: &Frame, frame: &mut Frame, at_step: bool) {
        for (index, level) in scan.body.sizes.levels.iter().enumerate() {
            let &Level::Inner { outer: source, parent, role } = level else { unreachable!("a loop is not fed") };
            let (above, own) = self.entries.split_at_mut(index);
            let (source, entries, offsets) = (&outer[source], &mut own[0], &mut frame.levels[index]);
            entries.clear();
            offsets.clear();
            offsets.push(0);
            for (rank, (&item, &sequence)) in self.items.iter().zip(&self.sequences).enumerate() {
                let groups = match (parent, role) {
                    (_, Role::Step) if !at_step => break,
                    (Some(parent), _) => above[parent.0][rank].clone(),
                    (None, Role::Step) => item..item + 1,
                    (None, _) => sequence..sequence + 1,
                };
                let (first, base) = (source[groups.start], offsets[offsets.len() - 1]);
                entries.push(first..source[groups.end]);
                offsets.extend(source[groups.start + 1..=groups.end].iter().map(|offset| base + offset - first));
            }
        }
        frame.evaluate(&scan.body, Surroundings::Loop { outer, active: self.items.len() });
    }

    /// Queues the rows of stacks that the rest of this step uses, and the start of the next.
    fn fetch_ahead(&self, scan: &Loop, frame: &Frame, ahead: &mut Ahead) {
        const MOST_COMPARED: usize = 32;

        ahead.clear();
        for (index, &(stack, in_this_step)) in scan.stacks.iter().enumerate() {
            // A stack that is written over another has the same rows.
            let start = frame.place(stack).address(0);
            if scan.stacks[..index].iter().take(MOST_COMPARED).any(|earlier| frame.place(earlier.0).address(0) == start)
            {
                continue;
            }
            let row_bytes = frame[scan.body.buffers[stack.0].bytes] / self.items.len();
            let shift = if in_this_step {
                0
            } else if scan.reverse {
                -1
            } else {
                1
            };
            for item in &self.items {
                ahead.push_bytes(
                    frame.place(stack).address(item.wrapping_add_signed(shift).wrapping_mul(row_bytes)),
                    row_bytes,
                );
            }
        }
    }

    /// Copies the rows of the running sequences from `ranks.start` on, which must be 0 if they are
    /// ragged, between a value outside and its held copy.
    fn exchange(&self, frame: &Frame, port: Port, ranks: Range<usize>, [outside, held]: [Bytes; 2], way: Way) {
        let Port::Held { row_bytes, level, .. } = port else { return };
        let (row_bytes, mut next) = (frame[row_bytes], ranks.start);
        for rank in ranks {
            let dense = || self.sequences[rank]..self.sequences[rank] + 1;
            let rows = level.map_or_else(dense, |level| self.entries[level.0][rank].clone());
            let (held, outside) =
                (held.rows(next..next + rows.len(), row_bytes), outside.rows(rows.clone(), row_bytes));
            let (from, to) = if way == Way::In { (outside, held) } else { (held, outside) };
            // SAFETY: held memory is this part's own. Outside, nothing writes the inputs that are
            // held, and the rows of its outputs belong to one sequence each.
            unsafe { to.write().copy_from_slice(from.read()) };
            next += rows.len();
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    In,
    Out,
}

/// A part's share of `count` sequences of descending lengths.
///
/// A sequence costs its rows, and the steps that the next shorter one lacks. Those are what makes
/// an earlier part run for more steps than a later one.
fn balanced_run(count: usize, length: impl Fn(usize) -> usize, part: Part) -> Range<usize> {
    let cost = |rank: usize| {
        let next = length((rank + 1).min(count - 1));
        (length(rank) + STEP_OVERHEAD * (length(rank) - next)) as f64
    };
    let total: f64 = (0..count).map(cost).sum();
    let edge = |bound: f64| {
        let mut spent = 0.0;
        let before = |&rank: &usize| {
            spent += cost(rank);
            spent - cost(rank) / 2.0 < bound * total
        };
        if bound == 1.0 { count } else { (0..count).take_while(before).count() }
    };
    edge(part.bounds[0])..edge(part.bounds[1])
}

/// What one part of a loop keeps from run to run, so that it need not allocate.
pub(super) struct LoopState {
    cursor: Cursor,
    frame: Frame,
    arena: Arena,
    /// The memory behind each held parameter and result.
    stores: [Vec<Arena>; 2],
    /// What the body is given for each parameter and result.
    params: Vec<Bytes>,
    results: Vec<Bytes>,
}

impl LoopState {
    fn new(scan: &Loop) -> Self {
        let counts = [scan.params.len(), scan.results.len()];
        Self {
            cursor: Cursor { entries: vec![Vec::new(); scan.body.sizes.levels.len()], ..Cursor::default() },
            frame: Frame::new(&scan.body, 1),
            arena: Arena::default(),
            stores: counts.map(|count| (0..count).map(|_| Arena::default()).collect()),
            params: vec![Bytes::EMPTY; counts[0]],
            results: vec![Bytes::EMPTY; counts[1]],
        }
    }

    /// Gives each parameter and result memory for all of the cursor's sequences.
    fn reserve(&mut self, call: &Call<'_>, scan: &Loop) -> Result<()> {
        let Self { cursor, frame, arena, stores: [param_stores, result_stores], params, results } = self;
        cursor.measure(scan, call.frame, frame, false);
        let memory = |port: Port, outside: Access, store: &mut Arena| match port {
            Port::Shared => Ok(call.place(outside)),
            Port::Held { bytes, .. } => store.reserve(frame[bytes]),
        };
        for (index, &(_, port)) in scan.params.iter().enumerate() {
            params[index] = memory(port, call.step.inputs[index], &mut param_stores[index])?;
        }
        for (index, &(_, port)) in scan.results.iter().enumerate() {
            results[index] = memory(port, call.step.outputs[index], &mut result_stores[index])?;
        }
        for carry in scan.carries.iter().filter(|carry| carry.is_in_place) {
            results[carry.result] = params[carry.param];
        }
        arena.reserve(frame.arena_bytes()).map(drop)
    }

    /// Brings in what each sequence starts with, and clears the sums.
    fn enter(&mut self, call: &Call<'_>, scan: &Loop) -> Result<()> {
        self.reserve(call, scan)?;
        let all = 0..self.cursor.items.len();
        for ((&(role, port), &input), &held) in scan.params.iter().zip(&call.step.inputs).zip(&self.params) {
            if role != Role::Step {
                self.cursor.exchange(&self.frame, port, all.clone(), [call.place(input), held], Way::In);
            }
        }
        for (_, sums) in scan.results.iter().zip(&self.results).filter(|((how, _), _)| *how == Yield::Sum) {
            // SAFETY: held memory is this part's own, and a loop with a shared sum has one part.
            unsafe { sums.write().fill(0) };
        }
        Ok(())
    }

    /// Fits the frame to the running sequences, and brings in the steps that are ragged.
    fn resize(&mut self, call: &Call<'_>, scan: &Loop) -> Result<()> {
        let Self { cursor, frame, arena, stores: [param_stores, result_stores], params, results } = self;
        cursor.measure(scan, call.frame, frame, true);
        frame.check(&scan.body)?;
        for (index, &param) in scan.params.iter().enumerate() {
            if let (Role::Step, port @ Port::Held { bytes, .. }) = param {
                params[index] = param_stores[index].reserve(frame[bytes])?;
                let outside = call.place(call.step.inputs[index]);
                cursor.exchange(frame, port, 0..cursor.items.len(), [outside, params[index]], Way::In);
            }
        }
        for (index, &result) in scan.results.iter().enumerate() {
            if let (Yield::Stack, Port::Held { bytes, .. }) = result {
                results[index] = result_stores[index].reserve(frame[bytes])?;
            }
        }
        frame.bind(&scan.body, arena.reserve(frame.arena_bytes())?, params, results);
        Ok(())
    }

    fn step(&mut self, call: &Call<'_>, scan: &Loop, worker: &mut Worker) -> Result<()> {
        let Self { cursor, frame, params, results, .. } = self;
        let (plan, picks) = (&scan.body, Picks::new(&cursor.items));
        for (index, step) in plan.steps.iter().enumerate() {
            if scan.fetching_step == Some(index) && call.frame[call.step.cost] >= FAR_COST {
                cursor.fetch_ahead(scan, frame, &mut worker.products.ahead);
            }
            Call { plan, frame, step, picks, part: Part::WHOLE }.run(worker)?;
        }

        for &Carry { param, result, buffers, .. } in scan.carries.iter().filter(|carry| !carry.is_in_place) {
            std::mem::swap(&mut params[param], &mut results[result]);
            frame.rebind(plan, buffers, [params[param], results[result]]);
        }
        if !plan.sizes.levels.is_empty() {
            for ((&(how, port), &output), &held) in scan.results.iter().zip(&call.step.outputs).zip(&*results) {
                if how == Yield::Stack {
                    cursor.exchange(frame, port, 0..cursor.items.len(), [call.place(output), held], Way::Out);
                }
            }
        }
        Ok(())
    }

    /// Hands out the final carries of sequences that have ended.
    fn retire(&self, call: &Call<'_>, scan: &Loop, ranks: Range<usize>) {
        for &Carry { param, result, .. } in &scan.carries {
            let memory = [call.place(call.step.outputs[result]), self.params[param]];
            self.cursor.exchange(&self.frame, scan.results[result].1, ranks.clone(), memory, Way::Out);
        }
    }

    /// Hands out the sums of each sequence.
    fn leave(&mut self, call: &Call<'_>, scan: &Loop) {
        let Self { cursor, frame, results, .. } = self;
        cursor.rewind();
        if !scan.body.sizes.levels.is_empty() {
            cursor.measure(scan, call.frame, frame, false);
        }
        for ((&(how, port), &output), &held) in scan.results.iter().zip(&call.step.outputs).zip(&*results) {
            if how == Yield::Sum {
                cursor.exchange(frame, port, 0..cursor.items.len(), [call.place(output), held], Way::Out);
            }
        }
    }
}

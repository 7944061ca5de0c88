//! Running a loop over some of the sequences of a batch.
//!
//! The sequences are taken longest first, so those still running are always a prefix. Stacks of
//! steps stay in the caller's order, and each step *picks* its rows from them. Everything else that
//! has rows is *held*: copied to contiguous memory in the order of the running sequences.

use std::ops::Range;
use std::sync::PoisonError;

use rillgraph_kernels::RowIndices;

use super::call::{Call, Part, Worker};
use super::cursor::{Cursor, Way};
use super::frame::Frame;
use super::memory::{Arena, Bytes};
use crate::error::Result;
use crate::exec::plan::{Access, Carry, Kernel, Loop, Plan, Port};
use crate::ir::ops::{Role, Yield};

/// The cost of a loop from which its stacks are taken not to fit in the nearer caches.
const FAR_COST: usize = 10_000_000;

pub(super) fn run(call: &Call<'_>, scan: &Loop, worker: &mut Worker) -> Result<()> {
    let mut state = call.frame.loops[scan.number][call.part.index].lock().unwrap_or_else(PoisonError::into_inner);
    let state = state.get_or_insert_with(|| Box::new(LoopState::new(scan, call.frame)));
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
        state.step(call, scan, worker).map_err(|error| state.cursor.locate(call, scan, time, error))?;
    }
    state.leave(call, scan);
    Ok(())
}

/// The bytes that the loops of a plan work in at their first step, if none is split.
pub(super) fn working_bytes(plan: &Plan, frame: &Frame) -> usize {
    let of_loop = |scan: &Loop| {
        let LoopState { mut cursor, frame: mut inner, .. } = LoopState::new(scan, frame);
        cursor.sort(&frame[scan.level]);
        cursor.move_to(&frame[scan.level], 0, scan.reverse);
        cursor.measure(scan, frame, &mut inner, true);
        own_bytes(scan, &inner).saturating_add(working_bytes(&scan.body, &inner))
    };
    let loops = plan.steps.iter().map(|step| if let Kernel::Loop(scan) = &step.kernel { of_loop(scan) } else { 0 });
    loops.fold(0, usize::saturating_add)
}

/// The bytes of a loop's arena and of what it holds, without those of loops inside it.
fn own_bytes(scan: &Loop, frame: &Frame) -> usize {
    let ports = scan.params.iter().map(|param| param.1).chain(scan.results.iter().map(|result| result.1));
    let held = ports.map(|port| if let Port::Held { bytes, .. } = port { frame[bytes] } else { 0 });
    held.fold(frame.arena_bytes(), usize::saturating_add)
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
    fn new(scan: &Loop, outer: &Frame) -> Self {
        let counts = [scan.params.len(), scan.results.len()];
        Self {
            cursor: Cursor::new(scan),
            frame: Frame::new(&scan.body, 1, outer.is_checked),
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
        frame.allowance = call.frame.allowance.less(own_bytes(scan, frame))?;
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
        // With dense steps, a loop only shrinks.
        if !scan.body.sizes.levels.is_empty() {
            frame.allowance = call.frame.allowance.less(own_bytes(scan, frame))?;
        }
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
        let (plan, picks) = (&scan.body, RowIndices::new(&cursor.items));
        let steps = || {
            plan.steps.iter().enumerate().try_for_each(|(index, step)| {
                if scan.fetching_step == Some(index) && call.frame[call.step.cost] >= FAR_COST {
                    cursor.fetch_ahead(scan, frame, &mut worker.products.prefetch_queue);
                }
                Call { plan, frame, step, picks, part: Part::WHOLE }.run(worker)
            })
        };
        // SAFETY: the arena is this part's own, and `resize` has bound the frame to it.
        unsafe { frame.fenced(plan, steps)? };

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

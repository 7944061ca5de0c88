//! Running a scan over some of the sequences of a batch.
//!
//! Step inputs and stacked results stay in the caller's order, and each time step reaches its rows of them through row
//! indices. Everything else that has rows, such as a carry, is copied to contiguous memory in the order of the running
//! sequences.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rillgraph_kernels::RowIndices;

use super::arena::Arena;
use super::cursor::{CopiedValue, Cursor, Direction, ScanProgress};
use super::frame::Frame;
use super::invocation::{Cooperation, Invocation};
use super::part::Part;
use super::raw_buffer::RawBuffer;
use super::recorder::Recorder;
use super::thread_state::ThreadState;
use crate::cancel::check_cancelled;
use crate::error::Result;
use crate::exec::compile::{Access, Kernel, Plan, Port, ScanArgs, ScanParam, ScanResult};
use crate::ir::ops::{Role, Yield};

/// A scan that costs this much or more is assumed to have stacks that do not fit in the nearer caches.
const PREFETCH_COST: usize = 10_000_000;

/// The working state of a plan's scans: for each scan, one for each part that it can be split into.
///
/// Only one thread at a time uses a state. The locks let threads get theirs through a shared reference.
pub(super) struct ScanStates(Vec<Vec<Mutex<Option<Box<ScanState>>>>>);

impl ScanStates {
    pub(super) fn new(plan: &Plan, threads: usize) -> Self {
        Self((0..plan.scan_count).map(|_| (0..threads).map(|_| Mutex::default()).collect()).collect())
    }
}

/// Runs one part of a scan: all time steps of some of its sequences. `run_call` runs each call of the body.
pub(super) fn run(
    invocation: &Invocation<'_>,
    scan: &ScanArgs,
    states: &ScanStates,
    thread: &mut ThreadState,
    run_call: impl Fn(&Invocation<'_>, &ScanStates, &mut ThreadState) -> Result<()> + Sync,
) -> Result<()> {
    let offsets = &invocation.frame[scan.level];
    let mut state = states.0[scan.index][invocation.part.index].lock().unwrap_or_else(PoisonError::into_inner);
    let state = state.get_or_insert_with(|| Box::new(ScanState::new(scan, invocation.frame)));
    state.cursor.take_all(offsets);
    if invocation.part.count > 1 {
        // A part's share varies from batch to batch. Reserving room for all sequences keeps later runs from allocating.
        state.reserve(invocation, scan)?;
        state.cursor.keep_part(offsets, invocation.part);
    }
    state.begin(invocation, scan)?;
    let recorded_before = thread.recorder.as_ref().map(Recorder::recorded);
    for time in 0.. {
        let active_before = state.cursor.active();
        state.cursor.move_to(offsets, time, scan.reverse);
        let active = state.cursor.active();
        if active < active_before {
            state.store_final_carries(invocation, scan, active..active_before);
        }
        if active == 0 {
            break;
        }
        check_cancelled(invocation.cancel)?;
        if time == 0 || active < active_before || has_ragged_values(scan) {
            state.resize(invocation, scan)?;
        }
        let outcome = state.run_body(invocation, scan, thread, &run_call);
        outcome.map_err(|error| state.cursor.locate_nan(invocation, scan, time, error))?;
        state.end_step(invocation, scan);
    }
    state.store_sums(invocation, scan);
    if let (Some(recorder), Some(before)) = (&mut thread.recorder, recorded_before) {
        recorder.end_body(before);
    }
    Ok(())
}

/// Whether a scan's body has sequence levels. If not, its sizes change only when a sequence ends.
fn has_ragged_values(scan: &ScanArgs) -> bool {
    !scan.body.sizes.levels.is_empty()
}

/// The bytes that the scans of a plan work in at their first time step, if none is split over threads.
pub(super) fn working_bytes(plan: &Plan, frame: &Frame) -> usize {
    let of_scan = |scan: &ScanArgs| {
        let ScanState { mut cursor, frame: mut body_frame, .. } = ScanState::new(scan, frame);
        cursor.take_all(&frame[scan.level]);
        cursor.move_to(&frame[scan.level], 0, scan.reverse);
        cursor.evaluate_frame(scan, frame, &mut body_frame, ScanProgress::AtStep);
        own_bytes(scan, &body_frame).saturating_add(working_bytes(&scan.body, &body_frame))
    };
    let each = plan.calls.iter().map(|call| if let Kernel::Scan(scan) = &call.kernel { of_scan(scan) } else { 0 });
    each.fold(0, usize::saturating_add)
}

/// The bytes of a scan's arena and of its copied values, without those of the scans inside it.
fn own_bytes(scan: &ScanArgs, frame: &Frame) -> usize {
    let ports = scan.params.iter().map(|param| param.port).chain(scan.results.iter().map(|result| result.port));
    let copied = ports.map(|port| if let Port::Copied { bytes, .. } = port { frame[bytes] } else { 0 });
    copied.fold(frame.arena_bytes(), usize::saturating_add)
}

/// What one part of a scan keeps from run to run, so that it does not allocate.
struct ScanState {
    cursor: Cursor,
    /// The frame and the arena of the body.
    frame: Frame,
    arena: Arena,
    inner_scans: ScanStates,
    /// The memory for each parameter and result that is copied.
    param_storage: Vec<Arena>,
    result_storage: Vec<Arena>,
    /// What the body is given for each parameter and result.
    params: Vec<RawBuffer>,
    results: Vec<RawBuffer>,
}

impl ScanState {
    fn new(scan: &ScanArgs, outer: &Frame) -> Self {
        let arenas = |count: usize| (0..count).map(|_| Arena::default()).collect();
        Self {
            cursor: Cursor::new(scan),
            frame: Frame::new(&scan.body, outer.checks_arena),
            arena: Arena::default(),
            inner_scans: ScanStates::new(&scan.body, 1),
            param_storage: arenas(scan.params.len()),
            result_storage: arenas(scan.results.len()),
            params: vec![RawBuffer::EMPTY; scan.params.len()],
            results: vec![RawBuffer::EMPTY; scan.results.len()],
        }
    }

    /// Gives each parameter and result enough memory for all of the cursor's sequences.
    fn reserve(&mut self, invocation: &Invocation<'_>, scan: &ScanArgs) -> Result<()> {
        let Self { cursor, frame, params, results, .. } = self;
        cursor.evaluate_frame(scan, invocation.frame, frame, ScanProgress::OutsideSteps);
        frame.budget = invocation.frame.budget.after(own_bytes(scan, frame))?;
        let memory = |port: Port, outside: Access, storage: &mut Arena| match port {
            Port::Shared => Ok(invocation.buffer(outside)),
            Port::Copied { bytes, .. } => storage.reserve(frame[bytes]),
        };
        for (index, param) in scan.params.iter().enumerate() {
            params[index] = memory(param.port, invocation.call.inputs[index], &mut self.param_storage[index])?;
        }
        for (index, result) in scan.results.iter().enumerate() {
            results[index] = memory(result.port, invocation.call.outputs[index], &mut self.result_storage[index])?;
        }
        for carry in scan.carries.iter().filter(|carry| carry.is_in_place) {
            results[carry.result] = params[carry.param];
        }
        self.arena.reserve(frame.arena_bytes()).map(drop)
    }

    /// Copies in the static inputs and the initial carries, and sets the sums to zero.
    fn begin(&mut self, invocation: &Invocation<'_>, scan: &ScanArgs) -> Result<()> {
        self.reserve(invocation, scan)?;
        for (index, _) in scan.params.iter().enumerate().filter(|(_, param)| param.role != Role::Step) {
            self.copy_in(invocation, scan, index);
        }
        for (result, memory) in scan.results.iter().zip(&self.results) {
            if result.yielded_as == Yield::Sum {
                // SAFETY: copied memory belongs to this part, and a scan with a shared sum has only one part.
                unsafe { memory.write().fill(0) };
            }
        }
        Ok(())
    }

    /// Fits the body's frame to the running sequences, and copies in the step inputs that are ragged.
    fn resize(&mut self, invocation: &Invocation<'_>, scan: &ScanArgs) -> Result<()> {
        self.cursor.evaluate_frame(scan, invocation.frame, &mut self.frame, ScanProgress::AtStep);
        self.frame.check_sizes(&scan.body)?;
        // Without ragged values a scan only shrinks, so the budget that `reserve` checked still holds.
        if has_ragged_values(scan) {
            self.frame.budget = invocation.frame.budget.after(own_bytes(scan, &self.frame))?;
        }
        for (index, &param) in scan.params.iter().enumerate() {
            if let ScanParam { role: Role::Step, port: Port::Copied { bytes, .. } } = param {
                self.params[index] = self.param_storage[index].reserve(self.frame[bytes])?;
                self.copy_in(invocation, scan, index);
            }
        }
        for (index, &result) in scan.results.iter().enumerate() {
            if let ScanResult { yielded_as: Yield::Stack, port: Port::Copied { bytes, .. } } = result {
                self.results[index] = self.result_storage[index].reserve(self.frame[bytes])?;
            }
        }
        let arena = self.arena.reserve(self.frame.arena_bytes())?;
        self.frame.bind(&scan.body, arena, &self.params, &self.results);
        Ok(())
    }

    /// Runs the calls of the body for one time step.
    fn run_body(
        &self,
        invocation: &Invocation<'_>,
        scan: &ScanArgs,
        thread: &mut ThreadState,
        run_call: impl Fn(&Invocation<'_>, &ScanStates, &mut ThreadState) -> Result<()> + Sync,
    ) -> Result<()> {
        let Self { cursor, frame, inner_scans, .. } = self;
        let plan = &scan.body;
        let row_indices = RowIndices::new(&cursor.row_indices);
        let run_calls = || {
            for (index, call) in plan.calls.iter().enumerate() {
                if scan.prefetching_call == Some(index) && invocation.frame[invocation.call.cost] >= PREFETCH_COST {
                    cursor.queue_prefetches(scan, frame, &mut thread.matmul_scratch.prefetch_queue);
                }
                let inner = Invocation { plan, frame, call, row_indices, part: Part::WHOLE, ..*invocation };
                match (invocation.cooperation, &call.kernel) {
                    (Cooperation::Leads(team), Kernel::Matmul(args))
                        if team.is_worth_sharing(frame[args.depth] * frame[args.cols]) =>
                    {
                        let run_part = |part: Part, thread: &mut ThreadState| {
                            run_call(&Invocation { part, ..inner }, inner_scans, thread).expect("a matmul cannot fail");
                        };
                        team.share(thread, &run_part);
                    }
                    _ => run_call(&inner, inner_scans, thread)?,
                }
            }
            Ok(())
        };
        // SAFETY: the arena belongs to this part, and `resize` has bound the frame to it.
        unsafe { frame.with_arena_check(plan, run_calls) }
    }

    /// Makes each carry's new value its present one, and copies out the stacked results that are ragged.
    fn end_step(&mut self, invocation: &Invocation<'_>, scan: &ScanArgs) {
        for carry in scan.carries.iter().filter(|carry| !carry.is_in_place) {
            std::mem::swap(&mut self.params[carry.param], &mut self.results[carry.result]);
            self.frame.rebind(&scan.body, carry.param_buffer, self.params[carry.param]);
            self.frame.rebind(&scan.body, carry.result_buffer, self.results[carry.result]);
        }
        if has_ragged_values(scan) {
            self.copy_out_all(invocation, scan, Yield::Stack);
        }
    }

    /// Copies out the carries of the sequences with these sorted positions, which have just ended.
    fn store_final_carries(&self, invocation: &Invocation<'_>, scan: &ScanArgs, positions: Range<usize>) {
        for carry in &scan.carries {
            let value = CopiedValue {
                port: scan.results[carry.result].port,
                outside: invocation.buffer(invocation.call.outputs[carry.result]),
                inside: self.params[carry.param],
            };
            self.cursor.copy_rows(&self.frame, value, positions.clone(), Direction::OutOfBody);
        }
    }

    /// Copies out the sums of each sequence, once all have ended.
    fn store_sums(&mut self, invocation: &Invocation<'_>, scan: &ScanArgs) {
        self.cursor.activate_all();
        if has_ragged_values(scan) {
            self.cursor.evaluate_frame(scan, invocation.frame, &mut self.frame, ScanProgress::OutsideSteps);
        }
        self.copy_out_all(invocation, scan, Yield::Sum);
    }

    /// Copies the running sequences' rows of one operand into the body.
    fn copy_in(&self, invocation: &Invocation<'_>, scan: &ScanArgs, param: usize) {
        let outside = invocation.buffer(invocation.call.inputs[param]);
        let value = CopiedValue { port: scan.params[param].port, outside, inside: self.params[param] };
        self.cursor.copy_rows(&self.frame, value, 0..self.cursor.active(), Direction::IntoBody);
    }

    /// Copies the running sequences' rows out of the body, for each result that is yielded in this way.
    fn copy_out_all(&self, invocation: &Invocation<'_>, scan: &ScanArgs, how: Yield) {
        for (index, result) in scan.results.iter().enumerate().filter(|(_, result)| result.yielded_as == how) {
            let outside = invocation.buffer(invocation.call.outputs[index]);
            let value = CopiedValue { port: result.port, outside, inside: self.results[index] };
            self.cursor.copy_rows(&self.frame, value, 0..self.cursor.active(), Direction::OutOfBody);
        }
    }
}

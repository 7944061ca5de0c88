//! How far a plan can be cancelled without changing state.
//!
//! A plan that has overwritten state must finish, unless the old values can be put back. Counters and running
//! statistics are often written in the first stages, and would then keep all the rest from being cancelled. So a run
//! that has a token saves the state that is written first, as long as that is small.

use super::frame::Frame;
use super::raw_buffer::RawBuffer;
use crate::cancel::CancelToken;
use crate::exec::compile::{KernelCall, Plan, ResultTarget, Storage};

/// The most state that a run saves. Copying this much takes about ten microseconds.
const MAX_SAVED_BYTES: usize = 256 << 10;

/// A run's token, with the part of a plan in which it counts.
#[derive(Clone, Copy, Default)]
pub(super) struct Cancellation<'a> {
    pub(super) token: Option<&'a CancelToken>,
    /// How many of the plan's calls can be cancelled. These are whole stages, so that no thread stops while another
    /// writes state that was not saved.
    pub(super) calls: usize,
}

impl<'a> Cancellation<'a> {
    /// The token, if the call with this index can be cancelled.
    #[inline]
    pub(super) fn during(self, call: usize) -> Option<&'a CancelToken> {
        self.token.filter(|_| call < self.calls)
    }
}

/// The old values of the state that a plan writes while it can still be cancelled.
#[derive(Default)]
pub(super) struct Rollback {
    /// The memory of each value that was saved.
    buffers: Vec<RawBuffer>,
    /// Their contents, one after another.
    bytes: Vec<u8>,
}

impl Rollback {
    /// Saves the state that the plan's first stages write, and returns the number of calls in those stages. The stage
    /// after them writes too much to save, so from there on the plan must finish.
    ///
    /// # Safety
    /// The frame must be bound to live memory, and none of the plan's calls may be running.
    pub(super) unsafe fn save(&mut self, plan: &Plan, frame: &Frame) -> usize {
        self.buffers.clear();
        self.bytes.clear();
        for stage in &plan.stages {
            let written = || state_written_by(&plan.calls[stage.clone()], plan, frame);
            if self.bytes.len() + written().map(RawBuffer::len).sum::<usize>() > MAX_SAVED_BYTES {
                return stage.start;
            }
            for buffer in written() {
                self.buffers.push(buffer);
                // SAFETY: the caller guarantees that the memory is alive, and that no call writes it.
                self.bytes.extend_from_slice(unsafe { buffer.read() });
            }
        }
        plan.calls.len()
    }

    /// Puts back what was last saved.
    ///
    /// # Safety
    /// The memory that was saved must still be alive, and nothing else may be using it.
    pub(super) unsafe fn restore(&self) {
        let mut rest = &self.bytes[..];
        for buffer in &self.buffers {
            let (old, later) = rest.split_at(buffer.len());
            // SAFETY: the caller guarantees that the memory is alive, and ours alone.
            unsafe { buffer.write() }.copy_from_slice(old);
            rest = later;
        }
    }
}

/// The memory of the state that these calls overwrite.
fn state_written_by(calls: &[KernelCall], plan: &Plan, frame: &Frame) -> impl Iterator<Item = RawBuffer> {
    let outputs = calls.iter().flat_map(|call| &call.outputs).map(|output| output.buffer);
    let state = outputs.filter(|&buffer| match plan.buffer(buffer).storage {
        Storage::Result(result) => matches!(plan.targets[result], ResultTarget::Overwrite(_)),
        _ => false,
    });
    state.map(|buffer| frame.buffer(buffer))
}

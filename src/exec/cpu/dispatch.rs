//! From a kernel call to the code of its kernel.

use std::time::Instant;

use super::fast::{attention, cached_attention, channelwise, matmul, region};
use super::invocation::Invocation;
use super::scan::{self, ScanStates};
use super::thread_state::ThreadState;
use super::{generic, transfer};
use crate::error::{Error, ErrorKind, Result};
use crate::exec::compile::Kernel;

/// Runs one part of a kernel call on this thread. `scans` is the working state of the scans of the call's plan.
pub(super) fn run_call(invocation: &Invocation<'_>, scans: &ScanStates, thread: &mut ThreadState) -> Result<()> {
    let Invocation { call, frame, .. } = *invocation;
    // A call with empty outputs is skipped. A value without elements can have an axis so long that a loop over it
    // would never end.
    if call.outputs.iter().all(|&output| invocation.buffer(output).len() == 0) && !call.can_fail {
        return Ok(());
    }
    let started = thread.recorder.as_ref().map(|_| Instant::now());
    let in_op = |error: Error| error.in_op(call.label.op, &call.label.origin);
    match &call.kernel {
        &Kernel::Copy { row_bytes } => transfer::copy(invocation, frame[row_bytes]),
        &Kernel::Accumulate { dtype, row_bytes } => {
            transfer::accumulate(invocation, frame[row_bytes], dtype, thread.isa)
        }
        &Kernel::Scatter { row_bytes } => transfer::scatter(invocation, frame[row_bytes]),
        &Kernel::Pack { transposed, shape } => matmul::pack(invocation, transposed, shape, thread.isa),
        Kernel::Matmul(args) => matmul::run(invocation, args, thread),
        Kernel::Region(args) => region::run(invocation, args, thread.isa, &mut thread.region_scratch),
        Kernel::Col2im(args) => matmul::run_col2im(invocation, args, thread),
        Kernel::Planar(args) => channelwise::run_planar(invocation, args, thread.isa, &mut thread.planar_scratch),
        Kernel::Channelwise(args) => channelwise::run(invocation, args, thread.isa),
        Kernel::Attention(args) => attention::run(invocation, args, thread),
        &Kernel::CacheAppend { cache, steps } => cached_attention::append(invocation, cache, steps, thread),
        Kernel::CachedAttention(args) => cached_attention::attend(invocation, args, thread),
        Kernel::Scan(args) => scan::run(invocation, args, scans, thread, run_call)?,
        Kernel::Custom(args) => generic::run_custom(invocation, args).map_err(in_op)?,
        &Kernel::CheckIndices { dtype, rows } => {
            generic::check_indices_of(invocation, dtype, frame[rows]).map_err(in_op)?
        }
        Kernel::Generic(args) => generic::run(invocation, args, thread.isa).map_err(|error| match error.kind() {
            // A NaN check's message already names the op that it watches.
            ErrorKind::Nan => error.at(&call.label.origin),
            _ => in_op(error),
        })?,
    }
    if let (Some(recorder), Some(started)) = (&mut thread.recorder, started) {
        let flops = match &call.kernel {
            Kernel::Matmul(args) => matmul::flops(frame, args),
            Kernel::Col2im(args) => matmul::flops(frame, &args.matmul),
            _ => 0,
        };
        recorder.record(&call.label, started, (invocation.part.index == 0).then_some(flops));
    }
    Ok(())
}

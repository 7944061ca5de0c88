//! One thread's part of one kernel call, through which the kernel reaches its buffers.
//!
//! The accessors are safe functions because of these facts:
//!
//! 1. A frame is bound to live memory for as long as its calls run. `CpuBackend::run` and `scan` see to that.
//! 2. Calls that run at the same time share no memory that any of them writes. The plan verifier checks that.
//! 3. An output has the memory of an input only if `Kernel::can_run_in_place` allows it, which the verifier checks
//!    too. Of the kernels that it allows, regions use only views, which may alias, and scatter and scan take care.
//! 4. The parts of a call write different elements, since each kernel divides its output with [`Part::share_of`].

use std::ops::Range;

use rillgraph_kernels::{ElementKind, RowIndices, View};

use super::frame::Frame;
use super::pages::PagedCache;
use super::part::Part;
use super::raw_buffer::RawBuffer;
use super::team::Team;
use crate::cancel::CancelToken;
use crate::exec::compile::{Access, KernelCall, Plan};

/// A kernel call with all that is needed to run one part of it.
#[derive(Clone, Copy)]
pub(super) struct Invocation<'a> {
    pub(super) plan: &'a Plan,
    pub(super) frame: &'a Frame,
    pub(super) call: &'a KernelCall,
    /// In the run of a stream, the caches of each sequence.
    pub(super) caches: &'a [Vec<PagedCache>],
    /// In a scan, the row of each stack that each running sequence is at.
    pub(super) row_indices: RowIndices<'a>,
    pub(super) part: Part,
    /// The run's token, if it has one and can still be cancelled during this call.
    pub(super) cancel: Option<&'a CancelToken>,
    pub(super) cooperation: Cooperation<'a>,
}

/// How a part of a call works with other threads, beyond dividing the output with them.
#[derive(Clone, Copy)]
pub(super) enum Cooperation<'a> {
    None,
    /// For a scan: it may share its matmuls with this team.
    Leads(&'a Team),
    /// For a matmul: it only packs its share of the right operand, into this memory.
    PacksInto(&'a RawBuffer),
    /// For a matmul: an earlier stage has packed its right operand into this memory.
    Packed(&'a RawBuffer),
}

impl<'a> Invocation<'a> {
    #[inline]
    pub(super) fn buffer(&self, access: Access) -> RawBuffer {
        self.frame.buffer(access.buffer)
    }

    #[inline]
    pub(super) fn is_indexed(&self, access: Access) -> bool {
        self.plan.buffer(access.buffer).is_indexed
    }

    /// All the bytes of an input. No output of the call may be written over it.
    pub(super) fn input(&self, index: usize) -> &'a [u8] {
        // SAFETY: the memory is alive (1), and neither another call (2) nor this one (3) writes it.
        unsafe { self.buffer(self.call.inputs[index]).read() }
    }

    /// Lends `write` a range of the bytes of the call's only output. The range must belong to this part alone.
    pub(super) fn with_output<T>(&self, bytes: Range<usize>, write: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: the memory is alive (1), and neither another call (2) nor another part (4) uses these bytes.
        write(unsafe { self.buffer(self.call.outputs[0]).slice(bytes).write() })
    }

    /// An input or output as a matrix that begins `offset` elements into its buffer. If the buffer is indexed, the
    /// matrix has the rows that the running sequences are at.
    #[inline(always)]
    pub(super) fn matrix(
        &self,
        access: Access,
        kind: ElementKind,
        offset: usize,
        [rows, cols]: [usize; 2],
    ) -> View<'a> {
        let buffer = self.buffer(access);
        let is_indexed = self.is_indexed(access);
        let rows = if is_indexed { self.row_indices.bound() } else { rows };
        // SAFETY: the memory is alive (1). Other threads neither write what this part reads nor use what it writes
        // (2, 4). A kernel that takes a view of an output takes no reference to it.
        let view = unsafe { buffer.slice(offset * kind.size()..buffer.len()).view(kind, [rows, cols]) };
        if is_indexed { view.index_rows(self.row_indices) } else { view }
    }
}

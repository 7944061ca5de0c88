//! The address of a buffer that several calls and threads use at once, in parts that the plan keeps apart.

use std::ops::Range;

use rillgraph_kernels::{AlignedBytes, ElementKind, View};

/// The address and length of a buffer. It keeps nothing alive, so reading or writing through it is unsafe.
#[derive(Clone, Copy, Debug)]
pub(super) struct RawBuffer {
    start: *mut u8,
    len: usize,
    mode: Mode,
}

/// This fills a whole word so that `RawBuffer` has no padding. With padding, a copy would load words that were stored
/// in pieces, and so miss the CPU's store-to-load forwarding.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(usize)]
enum Mode {
    ReadOnly,
    Writable,
}

// SAFETY: it is only an address. Each access through it is unsafe, and its caller must rule out data races.
unsafe impl Send for RawBuffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawBuffer {}

impl RawBuffer {
    pub(super) const EMPTY: RawBuffer =
        RawBuffer { start: std::ptr::without_provenance_mut(AlignedBytes::ALIGN), len: 0, mode: Mode::Writable };

    pub(super) fn read_only(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), len: bytes.len(), mode: Mode::ReadOnly }
    }

    pub(super) fn writable(bytes: &mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), mode: Mode::Writable }
    }

    pub(super) fn len(self) -> usize {
        self.len
    }

    /// The address of the byte at `offset`, which need not be inside the buffer.
    pub(super) fn address(self, offset: usize) -> usize {
        self.start.addr().wrapping_add(offset)
    }

    /// Whether two buffers begin at the same address, as they do when one is written over the other.
    pub(super) fn aliases(self, other: RawBuffer) -> bool {
        self.start == other.start
    }

    /// A range of its bytes.
    #[inline]
    pub(super) fn slice(self, Range { start, end }: Range<usize>) -> Self {
        assert!(start <= end && end <= self.len, "a part lies outside its buffer");
        Self { start: self.start.wrapping_add(start), len: end - start, ..self }
    }

    /// A range of its rows, of `row_bytes` each.
    #[inline]
    pub(super) fn rows(self, rows: Range<usize>, row_bytes: usize) -> Self {
        self.slice(rows.start * row_bytes..rows.end * row_bytes)
    }

    /// # Safety
    /// The memory must live for `'a`, and nothing may write it meanwhile.
    #[inline]
    pub(super) unsafe fn read<'a>(self) -> &'a [u8] {
        // SAFETY: the address and length are those of a slice. The caller guarantees that it is alive and not written.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// The memory must live for `'a`, and nothing else may use it meanwhile.
    #[inline]
    pub(super) unsafe fn write<'a>(self) -> &'a mut [u8] {
        assert!(self.mode == Mode::Writable, "the buffer is not writable");
        // SAFETY: the assertion shows that it came from a mutable slice. The caller guarantees exclusive access.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// # Safety
    /// The memory must live for `'a`, and be shared only as [`View::from_raw`] allows.
    #[inline(always)]
    pub(super) unsafe fn view<'a>(self, kind: ElementKind, shape: [usize; 2]) -> View<'a> {
        assert!(self.len == 0 || self.start.addr() & (kind.size() - 1) == 0, "the buffer is misaligned");
        let bytes = std::ptr::slice_from_raw_parts_mut(self.start, self.len);
        // SAFETY: it came from a slice, and the assertion shows that it is aligned. The caller guarantees the rest.
        unsafe { View::from_raw(bytes, kind, shape, self.mode == Mode::Writable) }
    }
}

//! Memory that many steps and threads use at once, in parts that a plan keeps apart.

use std::ops::Range;

use rillgraph_kernels::{AlignedBytes, ElementKind, View};

use crate::error::{Result, error};

/// The address and length of a buffer. It keeps nothing alive, so using it is unsafe.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bytes {
    start: *mut u8,
    len: usize,
    mode: Mode,
}

/// A whole word, since copying a struct with padding stalls on the stores that made it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(usize)]
enum Mode {
    ReadOnly,
    Writable,
}

// SAFETY: it is only an address. Each use is unsafe, and answers for other threads.
unsafe impl Send for Bytes {}
// SAFETY: as for `Send`.
unsafe impl Sync for Bytes {}

impl Bytes {
    pub(super) const EMPTY: Bytes =
        Bytes { start: std::ptr::without_provenance_mut(AlignedBytes::ALIGN), len: 0, mode: Mode::Writable };

    pub(super) fn of(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), len: bytes.len(), mode: Mode::ReadOnly }
    }

    pub(super) fn of_mut(bytes: &mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), mode: Mode::Writable }
    }

    pub(super) fn len(self) -> usize {
        self.len
    }

    /// The address of a byte, which need not be inside.
    pub(super) fn address(self, offset: usize) -> usize {
        self.start.addr().wrapping_add(offset)
    }

    #[inline]
    pub(super) fn part(self, Range { start, end }: Range<usize>) -> Self {
        assert!(start <= end && end <= self.len, "a part lies outside its buffer");
        Self { start: self.start.wrapping_add(start), len: end - start, ..self }
    }

    /// Some of its rows, of `row_bytes` each.
    #[inline]
    pub(super) fn rows(self, rows: Range<usize>, row_bytes: usize) -> Self {
        self.part(rows.start * row_bytes..rows.end * row_bytes)
    }

    /// # Safety
    /// The memory must live for `'a`, and nothing may write it meanwhile.
    #[inline]
    pub(super) unsafe fn read<'a>(self) -> &'a [u8] {
        // SAFETY: it came from a slice, and the caller answers for the rest.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// The memory must live for `'a`, and nothing else may use it meanwhile.
    #[inline]
    pub(super) unsafe fn write<'a>(self) -> &'a mut [u8] {
        assert!(self.mode == Mode::Writable, "the buffer is not writable");
        // SAFETY: it came from a mutable slice, and the caller answers for the rest.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// # Safety
    /// The memory must live for `'a`, and be shared only as [`View::from_raw`] allows.
    #[inline(always)]
    pub(super) unsafe fn view<'a>(self, cell: ElementKind, shape: [usize; 2]) -> View<'a> {
        assert!(self.len == 0 || self.start.addr() & (cell.size() - 1) == 0, "the buffer is misaligned");
        let bytes = std::ptr::slice_from_raw_parts_mut(self.start, self.len);
        // SAFETY: it came from a slice and is aligned, and the caller answers for the rest.
        unsafe { View::from_raw(bytes, cell, shape, self.mode == Mode::Writable) }
    }
}

/// Memory that only ever grows, so that runs stop allocating once they have seen their largest batch.
#[derive(Default)]
pub(super) struct Arena(AlignedBytes);

impl Arena {
    /// `len` bytes. If the arena has to grow, its contents are lost and earlier results dangle.
    #[inline]
    pub(super) fn reserve(&mut self, len: usize) -> Result<Bytes> {
        if self.0.len() < len {
            self.grow(len)?;
        }
        Ok(Bytes::of_mut(&mut self.0[..len]))
    }

    /// Leaves room for somewhat larger batches, which costs no memory until it is used.
    #[cold]
    fn grow(&mut self, len: usize) -> Result<()> {
        self.0 = AlignedBytes::default();
        let grown = AlignedBytes::try_zeroed(len.saturating_add(len / 2)).or_else(|| AlignedBytes::try_zeroed(len));
        self.0 = grown.ok_or_else(|| error!(Memory, "cannot allocate {len} bytes of working memory"))?;
        Ok(())
    }
}

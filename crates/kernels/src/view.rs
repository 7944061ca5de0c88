//! Matrices as kernels see them: rows of contiguous elements, anywhere in one buffer.

use std::marker::PhantomData;
use std::ops::Range;

/// What a [`View`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElementKind {
    /// An `f32`.
    F32,
    /// A byte that is 0 or 1.
    Bool,
}

impl ElementKind {
    /// The size in bytes.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            ElementKind::F32 => size_of::<f32>(),
            ElementKind::Bool => 1,
        }
    }
}

/// Row numbers with a known bound, so that many views can use them without checking each.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowIndices<'a> {
    rows: &'a [usize],
    bound: usize,
}

impl<'a> RowIndices<'a> {
    /// Finds the bound of `rows`.
    #[inline]
    pub fn new(rows: &'a [usize]) -> Self {
        Self { rows, bound: rows.iter().max().map_or(0, |row| row.saturating_add(1)) }
    }

    /// A number above all of them.
    #[inline]
    pub fn bound(self) -> usize {
        self.bound
    }

    /// The row numbers.
    #[inline]
    pub fn rows(self) -> &'a [usize] {
        self.rows
    }
}

/// A borrowed matrix.
///
/// Like a slice of `ElementKind`s it is `Copy` even when writable and stays on its thread, so a kernel's
/// output may be one of its inputs.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(crate) base: *mut u8,
    /// Bytes from one row of the buffer to the next.
    pub(crate) stride: usize,
    /// The buffer's row for each row of the view, if they differ.
    pub(crate) picks: Option<&'a [usize]>,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) kind: ElementKind,
    pub(crate) writable: bool,
    borrow: PhantomData<&'a std::cell::Cell<f32>>,
}

impl<'a> View<'a> {
    /// Views `data` as a row-major matrix.
    #[inline]
    pub fn new(data: &'a [f32], [rows, cols]: [usize; 2]) -> Self {
        let bytes = std::ptr::slice_from_raw_parts_mut(data.as_ptr() as *mut u8, size_of_val(data));
        // SAFETY: the slice is borrowed for `'a`, and the view is not writable.
        unsafe { Self::from_raw(bytes, ElementKind::F32, [rows, cols], false) }
    }

    /// Views `data` as a writable row-major matrix.
    #[inline]
    pub fn new_mut(data: &'a mut [f32], [rows, cols]: [usize; 2]) -> Self {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(data);
        // SAFETY: the slice is borrowed exclusively for `'a`.
        unsafe { Self::from_raw(bytes, ElementKind::F32, [rows, cols], true) }
    }

    /// Views the start of `bytes` as a row-major matrix.
    ///
    /// # Safety
    /// For `'a`, `bytes` must be initialised, aligned for `kind`, and valid for reads, and for
    /// writes if `writable`. While a kernel uses this view or one made from it, no other thread
    /// may write the elements in that view, nor read them if it is writable, and no reference may
    /// point to elements that the kernel writes.
    #[inline]
    pub unsafe fn from_raw(bytes: *mut [u8], kind: ElementKind, [rows, cols]: [usize; 2], writable: bool) -> Self {
        let stride = cols.saturating_mul(kind.size());
        assert!(rows.saturating_mul(stride) <= bytes.len(), "the matrix overruns its buffer");
        let base = bytes.cast();
        Self { base, stride, picks: None, rows, cols, kind, writable, borrow: PhantomData }
    }

    /// The numbers of rows and columns.
    #[inline]
    pub fn shape(self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    /// The view whose row `i` is row `picks[i]` of this one.
    #[inline]
    pub fn index_rows(self, picks: RowIndices<'a>) -> Self {
        assert!(self.picks.is_none() && picks.bound <= self.rows, "a picked row is out of range");
        Self { picks: Some(picks.rows), rows: picks.rows.len(), ..self }
    }

    /// This single row, `rows` times over and not writable.
    #[inline]
    pub fn broadcast_row(self, rows: usize) -> Self {
        Self { base: self.row(0), stride: 0, picks: None, rows, writable: false, ..self }
    }

    /// A range of the rows.
    #[inline]
    pub fn rows(self, Range { start, end }: Range<usize>) -> Self {
        assert!(start <= end && end <= self.rows, "rows out of range");
        let rows = end - start;
        match self.picks {
            Some(picks) => Self { picks: Some(&picks[start..end]), rows, ..self },
            None => Self { base: self.base.wrapping_add(start * self.stride), rows, ..self },
        }
    }

    /// A range of the columns.
    #[inline]
    pub fn cols(self, Range { start, end }: Range<usize>) -> Self {
        assert!(start <= end && end <= self.cols, "columns out of range");
        Self { base: self.base.wrapping_add(start * self.kind.size()), cols: end - start, ..self }
    }

    /// The address of a row, valid for `cols` cells.
    #[inline(always)]
    pub(crate) fn row(self, row: usize) -> *mut u8 {
        assert!(row < self.rows, "row out of range");
        self.base.wrapping_add(self.picks.map_or(row, |picks| picks[row]) * self.stride)
    }

    /// The distance between rows in floats, for a view of evenly spaced floats.
    #[inline]
    pub(crate) fn float_stride(self) -> usize {
        assert!(self.picks.is_none() && self.kind == ElementKind::F32, "expected evenly spaced floats");
        self.stride / size_of::<f32>()
    }
}

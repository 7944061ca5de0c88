//! Matrices as kernels see them: rows of contiguous elements, anywhere in one buffer.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use crate::{ElementKind, elements};

/// A list of row indices with a precomputed upper bound, so that a view can bounds-check all of
/// them with one comparison.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowIndices<'a> {
    rows: &'a [usize],
    bound: usize,
}

impl<'a> RowIndices<'a> {
    /// Wraps `rows` and computes their bound.
    #[inline]
    pub fn new(rows: &'a [usize]) -> Self {
        Self { rows, bound: rows.iter().max().map_or(0, |row| row.saturating_add(1)) }
    }

    /// One more than the largest index, or zero if there are none.
    #[inline]
    pub fn bound(self) -> usize {
        self.bound
    }

    /// The indices.
    #[inline]
    pub fn rows(self) -> &'a [usize] {
        self.rows
    }
}

/// A borrowed matrix.
///
/// Like `&[Cell<f32>]`, it is `Copy` even when it is writable, and it cannot leave its thread. A
/// kernel's output may therefore alias one of its inputs.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(crate) base: *mut u8,
    /// The distance between rows of the buffer, in bytes.
    pub(crate) stride: usize,
    /// For a view with indexed rows, the row of the buffer that each row of the view refers to.
    pub(crate) row_indices: Option<&'a [usize]>,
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

    /// Views the start of `data` as a matrix whose rows lie `stride` floats apart.
    #[inline]
    pub(crate) fn strided(data: &'a [f32], shape: [usize; 2], stride: usize) -> Self {
        Self::new(data, [1, data.len()]).restrided(shape, stride)
    }

    /// Like [`strided`](Self::strided), for writing.
    #[inline]
    pub(crate) fn strided_mut(data: &'a mut [f32], shape: [usize; 2], stride: usize) -> Self {
        let len = data.len();
        Self::new_mut(data, [1, len]).restrided(shape, stride)
    }

    /// Cuts a view of one row into rows that lie `stride` elements apart.
    #[inline]
    fn restrided(self, [rows, cols]: [usize; 2], stride: usize) -> Self {
        let end = rows.checked_sub(1).map_or(0, |last| last.saturating_mul(stride).saturating_add(cols));
        assert!(end <= self.cols, "the matrix overruns its buffer");
        Self { stride: stride * self.kind.size(), rows, cols, ..self }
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
        Self { base, stride, row_indices: None, rows, cols, kind, writable, borrow: PhantomData }
    }

    /// The numbers of rows and columns.
    #[inline]
    pub fn shape(self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    /// The view whose row `i` is row `row_indices[i]` of this one.
    #[inline]
    pub fn index_rows(self, row_indices: RowIndices<'a>) -> Self {
        assert!(self.row_indices.is_none() && row_indices.bound <= self.rows, "a row index is out of range");
        Self { row_indices: Some(row_indices.rows), rows: row_indices.rows.len(), ..self }
    }

    /// A read-only view that repeats the first row `rows` times.
    #[inline]
    pub fn broadcast_row(self, rows: usize) -> Self {
        Self { base: self.row(0), stride: 0, row_indices: None, rows, writable: false, ..self }
    }

    /// A range of the rows.
    #[inline]
    pub fn rows(self, Range { start, end }: Range<usize>) -> Self {
        assert!(start <= end && end <= self.rows, "rows out of range");
        let rows = end - start;
        match self.row_indices {
            Some(row_indices) => Self { row_indices: Some(&row_indices[start..end]), rows, ..self },
            None => Self { base: self.base.wrapping_add(start * self.stride), rows, ..self },
        }
    }

    /// A range of the columns.
    #[inline]
    pub fn cols(self, Range { start, end }: Range<usize>) -> Self {
        assert!(start <= end && end <= self.cols, "columns out of range");
        Self { base: self.base.wrapping_add(start * self.kind.size()), cols: end - start, ..self }
    }

    /// The address of a row, valid for `cols` elements.
    #[inline(always)]
    pub(crate) fn row(self, row: usize) -> *mut u8 {
        assert!(row < self.rows, "row out of range");
        self.base.wrapping_add(self.row_indices.map_or(row, |row_indices| row_indices[row]) * self.stride)
    }

    /// Lends `read` the bytes of a row as elements of any type. It must not write through a view.
    #[inline]
    pub(crate) fn read_row<T: Pod>(self, row: usize, read: impl FnOnce(&[T])) {
        // SAFETY: the row is initialised, no other thread writes it, and this one does not until `read` returns.
        read(elements(unsafe { std::slice::from_raw_parts(self.row(row), self.cols * self.kind.size()) }));
    }

    /// Copies a matrix of the same shape and kind to this one.
    pub(crate) fn copy_from(self, source: View<'_>) {
        assert!(self.writable && (self.shape(), self.kind) == (source.shape(), source.kind), "the matrices differ");
        for row in 0..self.rows {
            // SAFETY: both rows have this many bytes, and this one is writable.
            unsafe { self.row(row).copy_from(source.row(row), self.cols * self.kind.size()) };
        }
    }

    /// The same bits as elements of another kind of the same size.
    #[inline]
    pub(crate) fn reinterpreted(self, kind: ElementKind) -> Self {
        assert_eq!(kind.size(), self.kind.size(), "the kinds have different sizes");
        Self { kind, ..self }
    }

    /// The row stride in floats. The view must hold floats and must not have indexed rows.
    #[inline]
    pub(crate) fn float_stride(self) -> usize {
        assert!(self.row_indices.is_none() && self.kind == ElementKind::F32, "expected floats with a fixed row stride");
        self.stride / size_of::<f32>()
    }
}

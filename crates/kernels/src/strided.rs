//! Copying a matrix whose elements lie at any strides.

use bytemuck::Pod;
use pulp::{Simd, WithSimd};

use crate::element::{elements, elements_mut, with_bits};
use crate::{Isa, View, transpose};

/// A row with fewer bytes than this is not worth a loop of its own, so the copy goes down the columns.
const MIN_ROW_BYTES: usize = 24;
/// How many rows are copied at a time if the copy goes down the columns, so that they stay in cache.
const BLOCK_ROWS: usize = 256;
/// The side of the tiles in which a matrix is transposed.
const TILE: usize = 16;

/// A copy from a strided matrix to one whose rows are contiguous. Strides count elements, and may be zero.
#[derive(Clone, Copy, Debug)]
pub struct StridedCopy {
    /// The size of an element in bytes: 1, 2, 4 or 8.
    pub element_size: usize,
    /// The numbers of rows and columns.
    pub shape: [usize; 2],
    /// The source's strides from row to row, and from column to column.
    pub source_strides: [usize; 2],
    /// The target's stride from row to row.
    pub target_stride: usize,
}

impl StridedCopy {
    /// Copies the matrix that starts at the start of `source` to the start of `target`.
    ///
    /// # Panics
    /// If a slice is too short or misaligned.
    pub fn run(self, isa: Isa, source: &[u8], target: &mut [u8]) {
        let StridedCopy { element_size, shape: [rows, cols], source_strides: [row_stride, col_stride], target_stride } =
            self;
        if rows == 0 || cols == 0 {
            return;
        }
        // The SIMD transpose only moves bits, so it serves every kind of four bytes.
        if element_size == size_of::<f32>() && row_stride == 1 && col_stride > 1 && rows.min(cols) >= 8 {
            let from = View::strided(elements(source), [cols, rows], col_stride);
            return transpose(isa, from, View::strided_mut(elements_mut(target), [rows, cols], target_stride));
        }
        with_bits!(element_size, T => self.typed::<T>(isa, elements(source), elements_mut(target)));
    }

    fn typed<T: Pod>(self, isa: Isa, source: &[T], target: &mut [T]) {
        let StridedCopy { shape: [rows, cols], source_strides: [row_stride, col_stride], target_stride, .. } = self;
        if cols * size_of::<T>() < MIN_ROW_BYTES && rows > cols {
            for top in (0..rows).step_by(BLOCK_ROWS) {
                for col in 0..cols {
                    let (from, to) = (top * row_stride + col * col_stride, top * target_stride + col);
                    copy_line(
                        BLOCK_ROWS.min(rows - top),
                        &source[from..],
                        row_stride,
                        &mut target[to..],
                        target_stride,
                    );
                }
            }
            return;
        }
        // If neighbours in a row are in different cache lines, rows share those lines while they are in cache.
        let is_tiled = col_stride >= TILE && row_stride < col_stride && rows > 1;
        let [tile_rows, tile_cols] = if is_tiled { [4 * TILE, TILE] } else { [rows, cols] };
        for top in (0..rows).step_by(tile_rows) {
            for left in (0..cols).step_by(tile_cols) {
                for row in top..rows.min(top + tile_rows) {
                    let from = &source[row * row_stride + left * col_stride..];
                    let to = &mut target[row * target_stride + left..][..tile_cols.min(cols - left)];
                    match col_stride {
                        0 => to.fill(from[0]),
                        1 => to.copy_from_slice(&from[..to.len()]),
                        2..=4 if size_of::<T>() <= 4 => isa.dispatch(Deinterleave { from, stride: col_stride, to }),
                        _ => copy_line(to.len(), from, col_stride, to, 1),
                    }
                }
            }
        }
    }
}

/// Copies `len` elements, where `len` is not zero.
#[inline]
fn copy_line<T: Pod>(len: usize, from: &[T], from_stride: usize, to: &mut [T], to_stride: usize) {
    let fits = |stride: usize, room: usize| (len - 1).checked_mul(stride).is_some_and(|last| last < room);
    assert!(fits(from_stride, from.len()) && fits(to_stride, to.len()), "the line overruns its buffer");
    for at in 0..len {
        // SAFETY: the assertion covers the last element of each line.
        unsafe { *to.get_unchecked_mut(at * to_stride) = *from.get_unchecked(at * from_stride) };
    }
}

/// Fills `to` with every `stride`th element of `from`.
pub(crate) struct Deinterleave<'a, T> {
    pub(crate) from: &'a [T],
    pub(crate) stride: usize,
    pub(crate) to: &'a mut [T],
}

impl<T: Pod> WithSimd for Deinterleave<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        /// With a constant stride, the compiler makes this of vector shuffles.
        #[inline(always)]
        fn every<T: Pod, const STRIDE: usize>(from: &[T], to: &mut [T]) {
            let Some((last, rest)) = to.split_last_mut() else { return };
            let groups = &from.as_chunks::<STRIDE>().0[..rest.len()];
            for at in 0..rest.len() {
                rest[at] = groups[at][0];
            }
            *last = from[rest.len() * STRIDE];
        }

        let Deinterleave { from, stride, to } = self;
        match stride {
            2 if const { size_of::<T>() <= 4 } => every::<T, 2>(from, to),
            3 if const { size_of::<T>() <= 4 } => every::<T, 3>(from, to),
            4 if const { size_of::<T>() <= 4 } => every::<T, 4>(from, to),
            _ if to.is_empty() => {}
            _ => copy_line(to.len(), from, stride, to, 1),
        }
    }
}

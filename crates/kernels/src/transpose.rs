//! Transposing a matrix of floats, in 8×8 tiles that are shuffled in registers.

use pulp::{Simd, WithSimd};

use crate::{Isa, View};

/// The number of rows and of columns in a tile.
const TILE: usize = 8;

/// Writes each column of `from` as a row of `to`. Every bit is preserved, including those of NaNs.
///
/// # Panics
/// If the shapes disagree, or `to` is not writable.
pub fn transpose(isa: Isa, from: View<'_>, to: View<'_>) {
    isa.dispatch(Transpose { from, to });
}

struct Transpose<'a> {
    from: View<'a>,
    to: View<'a>,
}

impl WithSimd for Transpose<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        /// Rows are transposed this many at a time, so that the cache lines being written stay in
        /// cache until they are full.
        const BLOCK_ROWS: usize = 64;

        let Transpose { from, to } = self;
        assert_eq!(from.rows, to.cols, "the result has the wrong shape");
        for top in (0..from.rows).step_by(BLOCK_ROWS) {
            let block = top..from.rows.min(top + BLOCK_ROWS);
            transpose_block::<S>(from.rows(block.clone()), to.cols(block));
        }
    }
}

/// Transposes without cache blocking. The caller must be compiled with the target features of `S`.
#[inline(always)]
pub(crate) fn transpose_block<S: Simd>(from: View<'_>, to: View<'_>) {
    assert!(to.writable && to.shape() == [from.cols, from.rows], "the result is read-only or has the wrong shape");
    let (source, source_stride) = (from.base.cast::<f32>(), from.float_stride());
    let (target, target_stride) = (to.base.cast::<f32>(), to.float_stride());
    // SAFETY: each tile or element lies inside `from`, and by the assertion its transpose lies inside `to`.
    unsafe {
        if from.rows < TILE || from.cols < TILE {
            for i in 0..from.rows {
                for j in 0..from.cols {
                    *target.add(j * target_stride + i) = *source.add(i * source_stride + j);
                }
            }
            return;
        }
        // The source is read in strips that are one cache line wide. The last tile along each axis
        // overlaps the one before it, so that no partial tiles are needed.
        for left in (0..from.cols).step_by(2 * TILE) {
            for top in (0..from.rows).step_by(TILE) {
                for j in (left..from.cols.min(left + 2 * TILE)).step_by(TILE) {
                    let (i, j) = (top.min(from.rows - TILE), j.min(from.cols - TILE));
                    let source = source.add(i * source_stride + j);
                    transpose_tile::<S>(source, source_stride, target.add(j * target_stride + i), target_stride);
                }
            }
        }
    }
}

/// # Safety
/// A tile must be readable at `from` and writable at `to`, with these row strides.
#[inline(always)]
unsafe fn transpose_tile<S: Simd>(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
    #[cfg(target_arch = "x86_64")]
    if const { S::F32_LANES >= TILE } {
        use std::arch::x86_64::{
            _mm256_loadu2_m128, _mm256_setzero_ps, _mm256_shuffle_ps, _mm256_storeu_ps, _mm256_unpackhi_ps,
            _mm256_unpacklo_ps,
        };

        // SAFETY: the caller guarantees the memory, and vectors of this width imply AVX.
        unsafe {
            for left in [0, 4] {
                // Vector `i` holds four columns of row `i` and the same columns of row `i + 4`.
                let mut rows = [_mm256_setzero_ps(); 4];
                for (i, pair) in rows.iter_mut().enumerate() {
                    *pair =
                        _mm256_loadu2_m128(from.add((i + 4) * from_stride + left), from.add(i * from_stride + left));
                }
                let [a, b, c, d] = rows;
                let halves = [
                    [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)],
                    [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)],
                ];
                for (j, [upper, lower]) in [left, left + 2].into_iter().zip(halves) {
                    _mm256_storeu_ps(to.add(j * to_stride), _mm256_shuffle_ps::<0x44>(upper, lower));
                    _mm256_storeu_ps(to.add((j + 1) * to_stride), _mm256_shuffle_ps::<0xee>(upper, lower));
                }
            }
        }
        return;
    }
    for j in 0..TILE {
        // SAFETY: the caller guarantees the memory.
        (0..TILE).for_each(|i| unsafe { *to.add(j * to_stride + i) = *from.add(i * from_stride + j) });
    }
}

//! Packing: copying operands into the order in which the microkernel reads them.
//!
//! A packed right operand is a sequence of panels. Each panel holds a few columns in row-major
//! order, so the microkernel reads it front to back. The last panel is padded with zeros to whole
//! vectors.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::Operand;
use super::microkernel::{panel_width, panel_width_of};
use crate::simd::{CACHE_LINE, MAX_LANES, SimdExt, prefetch_l2};
use crate::transpose::transpose_block;
use crate::{Isa, StridedCopy, View};

/// How many floats to reserve per row of a packed matrix with `cols` columns.
#[inline]
pub fn packed_width(cols: usize) -> usize {
    cols.next_multiple_of(MAX_LANES)
}

/// Packs `b` into `out`, which holds [`packed_width`] floats for each row of `b`.
///
/// The layout depends on `isa`. Ranges of columns that start at multiples of
/// [`COLUMN_MULTIPLE`](super::COLUMN_MULTIPLE) can be packed separately, into consecutive parts of `out`.
pub fn pack(isa: Isa, b: Operand<'_>, out: &mut [f32]) {
    pack_rows(isa, b, 0..b.shape()[0], b.shape()[0], out);
}

/// Like [`pack`], where `b` is only these `rows` of a matrix that has `depth`. The rest of `out` is left alone.
pub fn pack_rows(isa: Isa, b: Operand<'_>, rows: Range<usize>, depth: usize, out: &mut [f32]) {
    assert!(rows.len() == b.shape()[0] && rows.end <= depth, "the rows are not those of the operand");
    isa.dispatch(Pack { b, top: rows.start, depth, out });
}

/// Undoes [`pack`] for a matrix of this shape. If `transposed` is set, `out` gets its transpose.
pub fn unpack(isa: Isa, packed: &[f32], [depth, cols]: [usize; 2], transposed: bool, out: &mut [f32]) {
    for left in (0..if depth == 0 { 0 } else { cols }).step_by(panel_width_of(isa)) {
        let own = panel_width_of(isa).min(cols - left);
        let width = own.next_multiple_of(isa.lanes());
        let (shape, source_strides, target_stride, first) = match transposed {
            true => ([own, depth], [1, width], depth, left * depth),
            false => ([depth, own], [width, 1], cols, left),
        };
        let copy = StridedCopy { element_size: size_of::<f32>(), shape, source_strides, target_stride };
        copy.run(isa, bytemuck::cast_slice(&packed[left * depth..]), bytemuck::cast_slice_mut(&mut out[first..]));
    }
}

struct Pack<'a> {
    b: Operand<'a>,
    /// Where the rows of `b` start in the whole matrix, and how many that has.
    top: usize,
    depth: usize,
    out: &'a mut [f32],
}

impl WithSimd for Pack<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Pack { b, top, depth, out } = self;
        let [rows, cols] = b.shape();
        let full_width = panel_width::<S>();
        let copied_cols = if b.transposed { 0 } else { cols / full_width * full_width };
        if copied_cols > 0 {
            copy_full_panels(s, b.view.cols(0..copied_cols), depth, &mut out[top * full_width..]);
        }
        for left in (copied_cols..cols).step_by(full_width) {
            let part = b.cols(left..cols.min(left + full_width));
            let width = part.shape()[1].next_multiple_of(S::F32_LANES);
            let panel = &mut out[left * depth + top * width..][..rows * width];
            if b.transposed {
                transpose_into_panel::<S>(part.view, panel, width);
            } else {
                CopyRows { from: part.view, to: panel, to_stride: width }.with_simd(s);
            }
        }
    }
}

/// Packs a row-major matrix that is a whole number of panels wide, into panels that have `depth` rows.
#[inline(always)]
fn copy_full_panels<S: Simd>(s: S, from: View<'_>, depth: usize, to: &mut [f32]) {
    /// This many rows are copied to all panels before moving on, so that the source is read nearly
    /// in order. The next block of rows is prefetched meanwhile.
    const BLOCK_ROWS: usize = 16;

    let width = panel_width::<S>();
    let stride = from.float_stride();
    assert!(from.cols.is_multiple_of(width) && (from.cols - width) * depth + from.rows * width <= to.len());
    for top in (0..from.rows).step_by(BLOCK_ROWS) {
        for left in (0..from.cols).step_by(width) {
            let mut source = from.row(top).cast::<f32>().wrapping_add(left);
            let mut target = to.as_mut_ptr().wrapping_add(left * depth + top * width);
            for _ in top..from.rows.min(top + BLOCK_ROWS) {
                for col in (0..width).step_by(MAX_LANES) {
                    prefetch_l2(source.wrapping_add(BLOCK_ROWS * stride + col).addr());
                }
                for col in (0..width).step_by(S::F32_LANES) {
                    // SAFETY: by the assertion, the panel lies inside both the view and `to`.
                    unsafe { s.store(target.add(col), s.load(source.add(col))) };
                }
                source = source.wrapping_add(stride);
                target = target.wrapping_add(width);
            }
        }
    }
}

/// Copies the short rows of `from` to `to`, and pads them with zeros to whole vectors.
///
/// It also prefetches the columns to the right of `from`, since those are copied next.
pub(super) struct CopyRows<'a> {
    pub(super) from: View<'a>,
    pub(super) to: &'a mut [f32],
    pub(super) to_stride: usize,
}

impl WithSimd for CopyRows<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let CopyRows { from, to, to_stride } = self;
        let lanes = S::F32_LANES;
        let from_stride = from.float_stride();
        assert!(from.cols.next_multiple_of(lanes) <= to_stride && from.rows * to_stride <= to.len());
        let full_cols = from.cols / lanes * lanes;
        let tail_mask = s.prefix_mask(from.cols - full_cols);
        let mut source = from.base.cast::<f32>();
        let mut target = to.as_mut_ptr();
        for _ in 0..from.rows {
            let next_end = source.wrapping_add(2 * from.cols).addr();
            prefetch_l2(next_end.wrapping_sub(1 + CACHE_LINE));
            prefetch_l2(next_end.wrapping_sub(1));
            // SAFETY: loads stop at the row's last column, and the assertion covers the stores.
            unsafe {
                let mut col = 0;
                while col < full_cols {
                    s.store(target.add(col), s.load(source.add(col)));
                    // `black_box` stops LLVM from calling `memcpy`, which is slow for a few vectors.
                    col = std::hint::black_box(col + lanes);
                }
                if full_cols < from.cols {
                    s.store(target.add(full_cols), s.load_masked(tail_mask, source.add(full_cols)));
                }
            }
            source = source.wrapping_add(from_stride);
            target = target.wrapping_add(to_stride);
        }
    }
}

/// Writes column `j` of `from` as row `j` of `panel`, whose rows are zero-padded to `width` floats.
#[inline(always)]
fn transpose_into_panel<S: Simd>(from: View<'_>, panel: &mut [f32], width: usize) {
    if from.rows < width {
        panel.chunks_exact_mut(width).for_each(|row| row[width - S::F32_LANES..].fill(0.0));
    }
    transpose_block::<S>(from, View::new_mut(panel, [from.cols, width]).cols(0..from.rows));
}

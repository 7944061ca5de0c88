//! Copying operands into the order in which tiles read them.
//!
//! A packed right operand is a run of panels. Each holds a few columns for every depth, row after
//! row, so a tile reads it front to back. The last panel is padded with zeros to whole vectors.

use pulp::{Simd, WithSimd};

use super::Operand;
use super::tile::panel_width;
use crate::lanes::{LINE, Lanes, MAX_LANES, prefetch_far};
use crate::transpose::transpose_with;
use crate::{Isa, View};

/// How many floats to reserve per row of a packed matrix with `cols` columns.
pub fn packed_width(cols: usize) -> usize {
    cols.next_multiple_of(MAX_LANES)
}

/// Packs `b` into `out`, which holds [`packed_width`] floats for each row of `b`.
///
/// The layout depends on `isa`. Ranges of columns that start at multiples of
/// [`COLUMN_MULTIPLE`](super::COLUMN_GRAIN) can be packed apart, into consecutive parts of `out`.
pub fn pack(isa: Isa, b: Operand<'_>, out: &mut [f32]) {
    isa.dispatch(Pack(b, out));
}

/// Does [`pack`].
pub(super) struct Pack<'a>(pub(super) Operand<'a>, pub(super) &'a mut [f32]);

impl WithSimd for Pack<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        pack_panels(s, self.0, self.1);
    }
}

/// Does [`copy_rows`].
pub(super) struct CopyRows<'a>(pub(super) View<'a>, pub(super) &'a mut [f32], pub(super) usize);

impl WithSimd for CopyRows<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        copy_rows(s, self.0, self.1, self.2);
    }
}

#[inline(always)]
fn pack_panels<S: Simd>(s: S, b: Operand<'_>, out: &mut [f32]) {
    let ([depth, cols], full) = (b.shape(), panel_width::<S>());
    let copied = if b.transposed { 0 } else { cols / full * full };
    if copied > 0 {
        copy_panels(s, b.view.cols(0..copied), out);
    }
    for left in (copied..cols).step_by(full) {
        let part = b.cols(left..cols.min(left + full));
        let width = part.shape()[1].next_multiple_of(S::F32_LANES);
        let panel = &mut out[left * depth..][..depth * width];
        if b.transposed {
            transpose::<S>(part.view, panel, width);
        } else {
            copy_rows(s, part.view, panel, width);
        }
    }
}

/// Packs a matrix that is a whole number of panels wide.
#[inline(always)]
fn copy_panels<S: Simd>(s: S, from: View<'_>, to: &mut [f32]) {
    /// Rows copied to every panel in turn, so that the source is read nearly in order. The next are fetched meanwhile.
    const BAND: usize = 16;

    let (width, step) = (panel_width::<S>(), from.float_stride());
    assert!(from.cols.is_multiple_of(width) && from.rows * from.cols <= to.len());
    for top in (0..from.rows).step_by(BAND) {
        for left in (0..from.cols).step_by(width) {
            let mut source = from.row(top).cast::<f32>().wrapping_add(left);
            let mut target = to.as_mut_ptr().wrapping_add(left * from.rows + top * width);
            for _ in top..from.rows.min(top + BAND) {
                for col in (0..width).step_by(MAX_LANES) {
                    prefetch_far(source.wrapping_add(BAND * step + col).addr());
                }
                for col in (0..width).step_by(S::F32_LANES) {
                    // SAFETY: by the assertion, the panel lies inside both the view and `to`.
                    unsafe { s.store(target.add(col), s.load(source.add(col))) };
                }
                (source, target) = (source.wrapping_add(step), target.wrapping_add(width));
            }
        }
    }
}

/// Copies the short rows of `from` to `to`, `stride` floats apart and padded to whole vectors. It fetches the
/// columns that follow, which are copied next.
#[inline(always)]
fn copy_rows<S: Simd>(s: S, from: View<'_>, to: &mut [f32], stride: usize) {
    let (lanes, step) = (S::F32_LANES, from.float_stride());
    assert!(from.cols.next_multiple_of(lanes) <= stride && from.rows * stride <= to.len());
    let whole = from.cols / lanes * lanes;
    let tail = s.first_lanes(from.cols - whole);
    let (mut source, mut target) = (from.base.cast::<f32>(), to.as_mut_ptr());
    for _ in 0..from.rows {
        let next_end = source.wrapping_add(2 * from.cols).addr();
        prefetch_far(next_end.wrapping_sub(1 + LINE));
        prefetch_far(next_end.wrapping_sub(1));
        // SAFETY: loads stop at the row's last column, and the assertion covers the stores.
        unsafe {
            let mut col = 0;
            while col < whole {
                s.store(target.add(col), s.load(source.add(col)));
                // Opaque, or a few vectors would be copied by a call.
                col = std::hint::black_box(col + lanes);
            }
            if whole < from.cols {
                s.store(target.add(whole), s.load_masked(tail, source.add(whole)));
            }
        }
        (source, target) = (source.wrapping_add(step), target.wrapping_add(stride));
    }
}

/// Writes column `j` of `from` as row `j` of `to`, whose rows are zero-padded to `stride` floats.
#[inline(always)]
fn transpose<S: Simd>(from: View<'_>, to: &mut [f32], stride: usize) {
    if from.rows < stride {
        to.chunks_exact_mut(stride).for_each(|row| row[stride - S::F32_LANES..].fill(0.0));
    }
    transpose_with::<S>(from, View::new_mut(to, [from.cols, stride]).cols(0..from.rows));
}

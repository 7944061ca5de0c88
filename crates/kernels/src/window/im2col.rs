//! The im2col matrix of a convolution. It is never stored whole: a matmul materialises one block at a time.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::Geometry;
use crate::simd::{MAX_LANES, SimdExt};
use crate::{AlignedBytes, Isa, View};

/// A matrix with a row for each window position. A row holds the pixels that the taps read, side by
/// side, with zeros for padding.
#[derive(Clone, Copy, Debug)]
pub struct Im2col<'a> {
    /// The shape of the window and the images.
    pub geometry: &'a Geometry,
    /// The images.
    pub x: &'a [f32],
}

impl Im2col<'_> {
    /// The row stride of a materialised block of `cols` columns. It leaves room for a full vector to
    /// be stored at any column.
    pub(crate) const fn padded_stride(cols: usize) -> usize {
        (cols + MAX_LANES - 1).next_multiple_of(MAX_LANES)
    }

    /// Copies a block of the matrix into `scratch`, and returns a view of the copy.
    pub(crate) fn materialize(
        self,
        isa: Isa,
        rows: Range<usize>,
        cols: Range<usize>,
        scratch: &mut AlignedBytes,
    ) -> View<'_> {
        let (height, width) = (rows.len(), cols.len());
        let stride = Self::padded_stride(width);
        let out = scratch.floats(height * stride);
        isa.dispatch(CopyBlock { from: self, rows, cols, out });
        View::new(out, [height, stride]).cols(0..width)
    }

    /// Roughly the part of the images that a range of positions reads. It is only used for prefetching.
    pub(crate) fn approximate_input(&self, positions: Range<usize>) -> &[f32] {
        let [z_axis, y_axis, x_axis] = &self.geometry.axes;
        let row_offset = |position: usize, y_tap: usize| {
            let line = self.geometry.scanlines(position..position + 1).next()?;
            let y = (line.y * y_axis.stride + y_tap * y_axis.dilation).saturating_sub(y_axis.padding);
            let plane = line.image * z_axis.pixels + line.z * z_axis.stride;
            let row = plane * y_axis.pixels + y.min(y_axis.pixels);
            Some((row * x_axis.pixels * self.geometry.channels).min(self.x.len()))
        };
        let last = positions.clone().next_back();
        let range = last.and_then(|last| Some(row_offset(positions.start, 0)?..row_offset(last, y_axis.taps)?));
        range.and_then(|range| self.x.get(range)).unwrap_or_default()
    }
}

struct CopyBlock<'a> {
    from: Im2col<'a>,
    rows: Range<usize>,
    cols: Range<usize>,
    out: &'a mut [f32],
}

impl WithSimd for CopyBlock<'_> {
    type Output = ();

    /// A *run* is a range of columns that is contiguous in the image too: a whole row of the window, or
    /// a single tap if the window is dilated. Runs are copied from left to right in whole vectors, so
    /// whatever one run writes beyond its end is overwritten by the next.
    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let CopyBlock { from: Im2col { geometry, x }, rows, cols, out } = self;
        let Geometry { axes: [z_axis, y_axis, x_axis], channels } = *geometry;
        if cols.is_empty() {
            return;
        }
        let stride = Im2col::padded_stride(cols.len());
        let image_row_len = x_axis.pixels * channels;
        let (runs_per_row, run_len) =
            if x_axis.dilation == 1 { (1, x_axis.taps * channels) } else { (x_axis.taps, channels) };
        let first_run = cols.start / run_len;
        let first_window_row = first_run / runs_per_row;
        let first_taps = [first_window_row / y_axis.taps, first_window_row % y_axis.taps, first_run % runs_per_row];
        for line in geometry.scanlines(rows.clone()) {
            let [mut z_tap, mut y_tap, mut x_tap] = first_taps;
            let mut run_start = first_run * run_len;
            while run_start < cols.end {
                let start = run_start.max(cols.start);
                let len = cols.end.min(run_start + run_len) - start;
                let (z, y) = (z_axis.pixel(line.z, z_tap), y_axis.pixel(line.y, y_tap));
                let source = if z < z_axis.pixels && y < y_axis.pixels {
                    let row = (line.image * z_axis.pixels + z) * y_axis.pixels + y;
                    ImageRow { data: &x[row * image_row_len..], len: image_row_len }
                } else {
                    ImageRow { data: &[], len: 0 }
                };
                let mut from =
                    x_axis.pixel(line.xs.start, x_tap).wrapping_mul(channels).wrapping_add(start - run_start);
                let mut to = (line.first - rows.start) * stride + start - cols.start;
                for _ in line.xs.clone() {
                    copy_run(s, source, from, len, &mut out[to..][..len.next_multiple_of(S::F32_LANES)]);
                    from = from.wrapping_add(x_axis.stride * channels);
                    to += stride;
                }
                run_start += run_len;
                x_tap += 1;
                (x_tap, y_tap) = if x_tap == runs_per_row { (0, y_tap + 1) } else { (x_tap, y_tap) };
                (y_tap, z_tap) = if y_tap == y_axis.taps { (0, z_tap + 1) } else { (y_tap, z_tap) };
            }
        }
    }
}

/// One row of an image. A row of padding is empty.
#[derive(Clone, Copy)]
struct ImageRow<'a> {
    /// The row and everything after it in the batch, so that a vector load may run past the row's end.
    data: &'a [f32],
    /// The number of floats in the row itself.
    len: usize,
}

/// Copies `len` floats starting at offset `from` of a row, with zeros for those outside the row.
///
/// A negative offset is given wrapped around. The length of `to` is `len` rounded up to whole vectors.
#[inline(always)]
fn copy_run<S: Simd>(s: S, row: ImageRow<'_>, from: usize, len: usize, to: &mut [f32]) {
    let lanes = S::F32_LANES;
    let source = &row.data[..row.len];
    // SAFETY: `to` is a whole number of vectors. Each load is either inside `row.data`, or is masked to
    // the lanes that are inside the row.
    unsafe {
        if let Some(vectors) = row.data.get(from..from.wrapping_add(to.len())).filter(|_| from + len <= row.len) {
            for at in (0..vectors.len() / lanes).map(|vector| vector * lanes) {
                // `black_box` stops LLVM from calling `memcpy`, which would take longer than the copy.
                s.store(std::hint::black_box(to.as_mut_ptr().add(at)), s.load(vectors.as_ptr().add(at)));
            }
            return;
        }
        // `start..end` is the part of the run that lies inside the row.
        let start = (from as isize).saturating_neg().clamp(0, len as isize) as usize;
        let end = (source.len() as isize).saturating_sub(from as isize).clamp(start as isize, len as isize) as usize;
        for at in (0..to.len() / lanes).map(|vector| vector * lanes) {
            let [low, high] = [start.saturating_sub(at).min(lanes) as u32, end.saturating_sub(at).min(lanes) as u32];
            let vector = if low < high {
                s.load_masked(
                    s.mask_between_m32s(low, high).mask(),
                    source.as_ptr().wrapping_add(from.wrapping_add(at)),
                )
            } else {
                s.splat_f32s(0.0)
            };
            s.store(to.as_mut_ptr().add(at), vector);
        }
    }
}

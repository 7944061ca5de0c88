//! Images as the matrix of a convolution, of which only a block at a time ever exists.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::Geometry;
use crate::lanes::{Lanes, MAX_LANES};

/// A row for each place, with the pixels under its taps side by side, and zeros for padding.
#[derive(Clone, Copy, Debug)]
pub struct Im2col<'a> {
    /// The window.
    pub geometry: &'a Geometry,
    /// The images.
    pub x: &'a [f32],
}

impl Im2col<'_> {
    /// The floats that a copy needs for each row of `cols` columns.
    pub(crate) const fn stride(cols: usize) -> usize {
        (cols + MAX_LANES - 1).next_multiple_of(MAX_LANES)
    }

    /// Copies some rows and columns to `out`, a [`stride`](Self::stride) apart.
    #[inline(always)]
    pub(crate) fn copy<S: Simd>(self, s: S, block: [Range<usize>; 2], out: &mut [f32]) {
        s.vectorize(Gather { from: self, block, out });
    }

    /// About the part of the images that some places cover.
    pub(crate) fn under(&self, positions: Range<usize>) -> &[f32] {
        let [deep, high, wide] = &self.geometry.axes;
        let edge = |place: usize, tap: usize| {
            let line = self.geometry.lines(place..place + 1).next()?;
            let row = (line.at[1] * high.stride + tap * high.dilation).saturating_sub(high.padding).min(high.pixels);
            let plane = line.member * deep.pixels + line.at[0] * deep.stride;
            Some(((plane * high.pixels + row) * wide.pixels * self.geometry.channels).min(self.x.len()))
        };
        let span =
            positions.clone().next_back().and_then(|last| Some(edge(positions.start, 0)?..edge(last, high.taps)?));
        span.and_then(|span| self.x.get(span)).unwrap_or_default()
    }
}

struct Gather<'a> {
    from: Im2col<'a>,
    block: [Range<usize>; 2],
    out: &'a mut [f32],
}

impl WithSimd for Gather<'_> {
    type Output = ();

    /// A *run* is the adjacent pixels under some taps. Runs are copied from left to right in whole vectors, so
    /// what one writes beyond its end is overwritten by the next.
    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Gather { from: Im2col { geometry, x }, block: [rows, cols], out } = self;
        let (Geometry { axes: [deep, high, wide], channels }, stride) = (*geometry, Im2col::stride(cols.len()));
        if cols.is_empty() {
            return;
        }
        let (runs, run) = if wide.dilation == 1 { (1, wide.taps * channels) } else { (wide.taps, channels) };
        let (first, line_floats) = (cols.start / run, wide.pixels * channels);
        let first_taps = [first / runs / high.taps, first / runs % high.taps, first % runs];
        for line in geometry.lines(rows.clone()) {
            let ([mut i, mut j, mut k], mut left) = (first_taps, first * run);
            while left < cols.end {
                let (start, z, y) = (left.max(cols.start), deep.pixel(line.at[0], i), high.pixel(line.at[1], j));
                let len = cols.end.min(left + run) - start;
                let source = match z < deep.pixels && y < high.pixels {
                    true => (&x[((line.member * deep.pixels + z) * high.pixels + y) * line_floats..], line_floats),
                    false => (&[][..], 0),
                };
                let mut from = wide.pixel(line.span.start, k).wrapping_mul(channels).wrapping_add(start - left);
                let mut to = (line.first - rows.start) * stride + start - cols.start;
                for _ in line.span.clone() {
                    copy_run(s, source, from, len, &mut out[to..][..len.next_multiple_of(S::F32_LANES)]);
                    (from, to) = (from.wrapping_add(wide.stride * channels), to + stride);
                }
                (left, k) = (left + run, k + 1);
                (k, j) = if k == runs { (0, j + 1) } else { (k, j) };
                (j, i) = if j == high.taps { (0, i + 1) } else { (j, i) };
            }
        }
    }
}

/// Copies `len` floats from `from` on, which wraps if it is negative, with zeros for those outside the line.
/// That is the first `floats` of `rest`. `to` has `len` rounded up to whole vectors.
#[inline(always)]
fn copy_run<S: Simd>(s: S, (rest, floats): (&[f32], usize), from: usize, len: usize, to: &mut [f32]) {
    let (lanes, source) = (S::F32_LANES, &rest[..floats]);
    // SAFETY: the vectors of `to` are whole. Those of `rest` are whole, or masked to the lanes inside it.
    unsafe {
        if let Some(whole) = rest.get(from..from.wrapping_add(to.len())).filter(|_| from + len <= floats) {
            for at in (0..whole.len() / lanes).map(|vector| vector * lanes) {
                // Opaque, or this becomes a call that takes longer than the copy.
                s.store(std::hint::black_box(to.as_mut_ptr().add(at)), s.load(whole.as_ptr().add(at)));
            }
            return;
        }
        let start = (from as isize).saturating_neg().clamp(0, len as isize) as usize;
        let end = (source.len() as isize).saturating_sub(from as isize).clamp(start as isize, len as isize) as usize;
        for at in (0..to.len() / lanes).map(|vector| vector * lanes) {
            let [low, high] = [start.saturating_sub(at).min(lanes) as u32, end.saturating_sub(at).min(lanes) as u32];
            let vector = match low < high {
                true => s.load_masked(
                    s.mask_between_m32s(low, high).mask(),
                    source.as_ptr().wrapping_add(from.wrapping_add(at)),
                ),
                false => s.splat_f32s(0.0),
            };
            s.store(to.as_mut_ptr().add(at), vector);
        }
    }
}

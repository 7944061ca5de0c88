//! Depthwise convolution of several neighbouring positions at once.
//!
//! One position is one chain of multiply-adds, each of which waits for the last and needs two loads. Neighbours have
//! independent chains and share their weights. Each chain is in the same order either way, so the bits are the same.

use std::ops::Range;

use pulp::Simd;

use super::{Geometry, Scanline, WindowPosition, for_each_tap};
use crate::simd::unroll;
use crate::vectors::Vectors;

/// The number of positions in a block.
const BLOCK: usize = 4;
/// The largest window whose taps are listed on the stack.
const MAX_TAPS: usize = 64;

/// Convolves the positions of a scanline whose windows are inside the image along the x axis, and returns which those are.
/// It takes none unless they fill a block, the channels fill a vector, and the window is small. `out` starts at the
/// first position of the line.
///
/// # Panics
/// If a slice is too short.
#[inline(always)]
pub(super) fn convolve_interior<S: Simd>(
    s: S,
    geometry: &Geometry,
    line: &Scanline,
    x: &[f32],
    w: &[f32],
    out: &mut [f32],
) -> Range<usize> {
    let Geometry { axes: [.., axis], channels } = *geometry;
    let lanes = S::F32_LANES;
    let room = (axis.pixels + axis.padding).saturating_sub(axis.taps.saturating_sub(1) * axis.dilation);
    let interior = axis.padding.div_ceil(axis.stride).max(line.xs.start)..room.div_ceil(axis.stride).min(line.xs.end);
    if interior.len() < BLOCK || channels < lanes || geometry.taps() > MAX_TAPS {
        return line.xs.end..line.xs.end;
    }
    let position = &geometry.scanline_positions(line.part(interior.clone())).next().expect("the interior is not empty");
    // How far the pixels of the last position are from those of the first.
    let reach = (interior.len() - 1).saturating_mul(axis.stride);
    let (pixel_count, tap_count) = (x.len() / channels, w.len() / channels);
    let mut offsets = [[0; 2]; MAX_TAPS];
    let mut count = 0;
    for_each_tap!(geometry, position, |tap, pixel| {
        assert!(pixel.saturating_add(reach) < pixel_count && tap < tap_count, "a tap overruns its buffer");
        offsets[count] = [pixel * channels, tap * channels];
        count += 1;
    });

    // The last block and the last vector overlap those before them, and write the same values again.
    let stride = axis.stride * channels;
    for first in (0..interior.len()).step_by(BLOCK).map(|first| first.min(interior.len() - BLOCK)) {
        let out = &mut out[(interior.start + first - line.xs.start) * channels..][..BLOCK * channels];
        let block =
            Block { x: x.as_ptr().wrapping_add(first * stride), w, offsets: &offsets[..count], stride, channels };
        let mut done = 0;
        // SAFETY: the assertion has covered all channels of each tap, for all positions of the interior.
        unsafe {
            while done + 2 * lanes <= channels {
                block.convolve::<S, 2>(s, done, out);
                done += 2 * lanes;
            }
            while done < channels {
                block.convolve::<S, 1>(s, done.min(channels - lanes), out);
                done += lanes;
            }
        }
    }
    interior
}

/// [`BLOCK`] neighbouring positions. Offsets and strides count floats.
#[derive(Clone, Copy)]
struct Block<'a> {
    x: *const f32,
    w: &'a [f32],
    /// For each tap, where its pixel of the first position is in `x`, and its weights in `w`.
    offsets: &'a [[usize; 2]],
    /// From a pixel of one position to that of the next.
    stride: usize,
    channels: usize,
}

impl Block<'_> {
    /// Convolves `N` vectors of channels from `start` on.
    ///
    /// # Safety
    /// Those channels must be readable in the weights of each tap, and in its pixel for each position.
    #[inline(always)]
    unsafe fn convolve<S: Simd, const N: usize>(self, s: S, start: usize, out: &mut [f32]) {
        let mut sums = [Vectors::<S, N>::splat(s, 0.0); BLOCK];
        for &[pixel, tap] in self.offsets {
            // SAFETY: the caller guarantees the memory.
            unsafe {
                let weights = Vectors::<S, N>::load(s, self.w.as_ptr().add(tap + start));
                unroll!(I < BLOCK <= 4, {
                    let pixels = Vectors::<S, N>::load(s, self.x.wrapping_add(pixel + start + I * self.stride));
                    sums[I] = pixels.mul_add(weights, sums[I]);
                });
            }
        }
        unroll!(I < BLOCK <= 4, { sums[I].store_slice(&mut out[I * self.channels + start..][..N * S::F32_LANES]) });
    }
}

//! Max pooling and its gradient, for the usual case of windows that read no padding.
//!
//! Every position then has its taps at the same offsets. A pixel's last vector ends at its last channel, and so overlaps
//! the one before it, which is faster than a masked one.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::Geometry;
use crate::Isa;
use crate::vectors::Vectors;

/// The most taps that a window may have here.
const MAX_TAPS: usize = 32;

/// A window that never leaves its image.
#[derive(Clone, Copy)]
pub(super) struct InteriorWindow<'a> {
    geometry: &'a Geometry,
    /// How many floats each tap is after the first, in ascending order.
    offsets: [usize; MAX_TAPS],
}

impl<'a> InteriorWindow<'a> {
    pub(super) fn new(isa: Isa, geometry: &'a Geometry) -> Option<Self> {
        let is_inside = geometry.axes.iter().all(|axis| {
            axis.padding == 0
                && axis.positions.min(axis.taps) > 0
                && axis.pixel(axis.positions - 1, axis.taps - 1) < axis.pixels
        });
        (is_inside && geometry.taps() <= MAX_TAPS && geometry.channels >= isa.lanes()).then(|| {
            let mut offsets = [0; MAX_TAPS];
            for first in geometry.window_positions(0..1) {
                geometry.for_each_tap(&first, |tap, pixel| offsets[tap] = pixel * geometry.channels);
            }
            Self { geometry, offsets }
        })
    }

    /// Whether no pixel is in two windows.
    pub(super) fn is_disjoint(&self) -> bool {
        self.geometry.axes.iter().all(|axis| (axis.taps - 1) * axis.dilation < axis.stride)
    }

    /// Writes the maximum at each of some positions.
    pub(super) fn pool(&self, isa: Isa, x: &[f32], positions: Range<usize>, out: &mut [f32]) {
        isa.dispatch(Kernel::<false> { window: self, x, dy: &[], positions, out });
    }

    /// Writes the gradient of one image `x`, if the windows are [disjoint](Self::is_disjoint).
    pub(super) fn unpool(&self, isa: Isa, x: &[f32], dy: &[f32], out: &mut [f32]) {
        let Geometry { axes, .. } = self.geometry;
        if axes.iter().any(|axis| axis.positions * axis.taps < axis.pixels) {
            out.fill(0.0);
        }
        isa.dispatch(Kernel::<true> { window: self, x, dy, positions: 0..self.geometry.positions(), out });
    }
}

struct Kernel<'a, const IS_GRADIENT: bool> {
    window: &'a InteriorWindow<'a>,
    x: &'a [f32],
    dy: &'a [f32],
    positions: Range<usize>,
    out: &'a mut [f32],
}

impl<const IS_GRADIENT: bool> WithSimd for Kernel<'_, IS_GRADIENT> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Kernel { window: InteriorWindow { geometry, offsets }, x, dy, positions, out } = self;
        let &&Geometry { axes: [z_axis, y_axis, x_axis], channels } = geometry;
        let offsets = &offsets[..geometry.taps()];
        let window_len = offsets[offsets.len() - 1] + channels;
        let last_vector = channels.checked_sub(S::F32_LANES).expect("a pixel fills a vector");
        let zero = Vectors::<S, 1>::splat(s, 0.0);
        for line in geometry.scanlines(positions.clone()) {
            let row = (line.image * z_axis.pixels + line.z * z_axis.stride) * y_axis.pixels + line.y * y_axis.stride;
            for (position, at) in (line.first - positions.start..).zip(line.xs) {
                let first = (row * x_axis.pixels + at * x_axis.stride) * channels;
                let pooled = position * channels..(position + 1) * channels;
                let x = x[first..][..window_len].as_ptr();
                let (dy, out) = match IS_GRADIENT {
                    true => (dy[pooled].as_ptr(), out[first..][..window_len].as_mut_ptr()),
                    false => (std::ptr::null(), out[pooled].as_mut_ptr()),
                };
                for vector in 0..channels.div_ceil(S::F32_LANES) {
                    let start = last_vector.min(vector * S::F32_LANES);
                    // SAFETY: the vector at `start` lies inside a pixel. The slices above cover the pixel of every tap,
                    // since the last offset is the greatest, and the pooled pixel.
                    unsafe {
                        // The first maximum in the window. NaN counts as greater than any number.
                        let mut max = Vectors::load(s, x.add(start));
                        for &offset in &offsets[1..] {
                            let value = Vectors::load(s, x.add(start + offset));
                            max = value.select_le(max, max, max.select_eq(max, value, max));
                        }
                        if !IS_GRADIENT {
                            max.store(out.add(start));
                            continue;
                        }
                        // The first tap that equals the maximum or is NaN takes the gradient.
                        let mut unclaimed = zero + Vectors::load(s, dy.add(start));
                        for &offset in offsets {
                            let value = Vectors::load(s, x.add(start + offset));
                            let claimed = value.select_eq(max, unclaimed, value.select_eq(value, zero, unclaimed));
                            unclaimed = value.select_eq(max, zero, value.select_eq(value, unclaimed, zero));
                            claimed.store(out.add(start + offset));
                        }
                    }
                }
            }
        }
    }
}

//! Window operations that treat each channel separately: pooling and depthwise convolution, with their gradients.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::max_pool::InteriorWindow;
use super::{Geometry, WindowPosition, depthwise, for_each_tap};
use crate::simd::SimdExt;
use crate::vectors::Vectors;
use crate::{Isa, ReduceOp};

/// An operation and its operands.
///
/// `x` is the input images. `w` is the weights, with a pixel for each tap. `y` is the gradient of the
/// output, with a pixel for each window position.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the fields are described above")]
pub enum Channelwise<'a> {
    /// Sum or max pooling.
    Pool { op: ReduceOp, x: &'a [f32] },
    /// The gradient of pooling. Each element of `y` is added to the input elements that were summed,
    /// or to the first that was the maximum.
    Unpool { op: ReduceOp, x: &'a [f32], y: &'a [f32] },
    /// Depthwise convolution.
    Convolve { x: &'a [f32], w: &'a [f32] },
    /// The gradient of a depthwise convolution with respect to `x`.
    InputGradient { w: &'a [f32], y: &'a [f32] },
    /// The gradient of a depthwise convolution with respect to `w`.
    WeightGradient { x: &'a [f32], y: &'a [f32] },
}

impl Channelwise<'_> {
    /// Writes a range of the result to `out`.
    ///
    /// `items` counts window positions for `Pool` and `Convolve`, whole images for `Unpool` and
    /// `InputGradient`, and taps for `WeightGradient`.
    ///
    /// # Panics
    /// If a slice is too short.
    pub fn run(self, isa: Isa, geometry: &Geometry, items: Range<usize>, out: &mut [f32]) {
        let channels = geometry.channels;
        let run = |positions: Range<usize>, first_out: usize, out: &mut [f32]| {
            isa.dispatch(Kernel { op: self, geometry, positions, first_out, out });
        };
        match (self, InteriorWindow::new(isa, geometry)) {
            _ if channels == 0 => {}
            (Self::Pool { op: ReduceOp::Max, x }, Some(window)) => window.pool(isa, x, items, out),
            (Self::Unpool { op: ReduceOp::Max, x, y }, Some(window)) if window.is_disjoint() => {
                let (image_len, pooled_len) = (geometry.pixels() * channels, geometry.positions() * channels);
                for (index, image) in items.enumerate() {
                    let out = &mut out[index * image_len..][..image_len];
                    window.unpool(isa, &x[image * image_len..], &y[image * pooled_len..], out);
                }
            }
            (Self::Pool { .. } | Self::Convolve { .. }, _) => {
                run(items.clone(), items.start, &mut out[..items.len() * channels]);
            }
            (Self::WeightGradient { y, .. }, _) => {
                let out = &mut out[..items.len() * channels];
                out.fill(0.0);
                run(0..y.len() / channels, items.start, out);
            }
            // Each image is zeroed just before it is accumulated into, so that it is still in cache.
            (Self::Unpool { .. } | Self::InputGradient { .. }, _) => {
                let (positions, pixels) = (geometry.positions(), geometry.pixels());
                let image_len = pixels * channels;
                for (index, image) in items.enumerate() {
                    let out = &mut out[index * image_len..][..image_len];
                    out.fill(0.0);
                    run(image * positions..(image + 1) * positions, image * pixels, out);
                }
            }
        }
    }
}

/// Applies an operation at a range of window positions.
struct Kernel<'a> {
    op: Channelwise<'a>,
    geometry: &'a Geometry,
    positions: Range<usize>,
    /// The index that the first pixel of `out` has in the whole result.
    first_out: usize,
    out: &'a mut [f32],
}

impl WithSimd for Kernel<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, s: S) {
        let geometry = self.geometry;
        let lanes = S::F32_LANES;
        for line in geometry.scanlines(self.positions.clone()) {
            let blocked = match self.op {
                Channelwise::Convolve { x, w } if !S::IS_PORTABLE => {
                    let out = &mut self.out[(line.first - self.first_out) * geometry.channels..];
                    depthwise::convolve_interior(s, geometry, &line, x, w, out)
                }
                _ => line.xs.end..line.xs.end,
            };
            let part = |xs: Range<usize>| geometry.scanline_positions(line.part(xs));
            for position in part(line.xs.start..blocked.start).chain(part(blocked.end..line.xs.end)) {
                let mut done = 0;
                while let remaining @ 1.. = geometry.channels - done {
                    done += match remaining / lanes {
                        4.. => self.apply::<S, 4>(s, &position, done, 4 * lanes),
                        2.. if const { !S::IS_PORTABLE } => self.apply::<S, 2>(s, &position, done, 2 * lanes),
                        _ => self.apply::<S, 1>(s, &position, done, remaining.min(lanes)),
                    };
                }
            }
        }
    }
}

impl Kernel<'_> {
    /// Applies the operation to `len` channels from `start` on, which fit in `N` vectors. Returns `len`.
    #[inline(always)]
    fn apply<S: Simd, const N: usize>(&mut self, s: S, position: &WindowPosition, start: usize, len: usize) -> usize {
        let Kernel { geometry, first_out, .. } = *self;
        let zero = Vectors::<S, N>::splat(s, 0.0);
        macro_rules! load {
            ($data:expr, $pixel:expr) => {
                Vectors::<S, N>::load_slice(s, &$data[$pixel * geometry.channels + start..][..len])
            };
        }
        macro_rules! load_out {
            ($pixel:expr) => {
                load!(self.out, $pixel - first_out)
            };
        }
        macro_rules! store_out {
            ($pixel:expr, $value:expr) => {
                $value.store_slice(&mut self.out[($pixel - first_out) * geometry.channels + start..][..len])
            };
        }
        // The first maximum in the window. NaN counts as greater than any number.
        macro_rules! window_max {
            ($x:expr) => {{
                let mut max = zero.constant(f32::NEG_INFINITY);
                for_each_tap!(geometry, position, |_, pixel| {
                    let value = load!($x, pixel);
                    max = value.select_le(max, max, max.select_eq(max, value, max));
                });
                max
            }};
        }
        match self.op {
            Channelwise::Pool { op: ReduceOp::Max, x } => store_out!(position.index, window_max!(x)),
            Channelwise::Pool { op: ReduceOp::Sum, x } => {
                let mut sum = zero;
                for_each_tap!(geometry, position, |_, pixel| sum = sum + load!(x, pixel));
                store_out!(position.index, sum);
            }
            Channelwise::Convolve { x, w } => {
                let mut sum = zero;
                for_each_tap!(geometry, position, |tap, pixel| sum = load!(x, pixel).mul_add(load!(w, tap), sum));
                store_out!(position.index, sum);
            }
            Channelwise::Unpool { op: ReduceOp::Max, x, y } => {
                let max = window_max!(x);
                // The first tap that equals the maximum or is NaN takes the gradient, and leaves zero for the rest.
                let mut unclaimed = load!(y, position.index);
                for_each_tap!(geometry, position, |_, pixel| {
                    let value = load!(x, pixel);
                    let claimed = value.select_eq(max, unclaimed, value.select_eq(value, zero, unclaimed));
                    unclaimed = value.select_eq(max, zero, value.select_eq(value, unclaimed, zero));
                    store_out!(pixel, load_out!(pixel) + claimed);
                });
            }
            Channelwise::Unpool { op: ReduceOp::Sum, y, .. } => {
                let dy = load!(y, position.index);
                for_each_tap!(geometry, position, |_, pixel| store_out!(pixel, load_out!(pixel) + dy));
            }
            Channelwise::InputGradient { w, y } => {
                let dy = load!(y, position.index);
                for_each_tap!(geometry, position, |tap, pixel| {
                    store_out!(pixel, dy.mul_add(load!(w, tap), load_out!(pixel)));
                });
            }
            Channelwise::WeightGradient { x, y } => {
                let dy = load!(y, position.index);
                let out_len = self.out.len();
                for_each_tap!(geometry, position, |tap, pixel| {
                    if tap >= first_out && (tap - first_out) * geometry.channels < out_len {
                        store_out!(tap, dy.mul_add(load!(x, pixel), load_out!(tap)));
                    }
                });
            }
        }
        len
    }
}

//! Windows that treat each channel by itself: pooling and depthwise convolution, with their gradients.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::{Geometry, WindowPosition, under};
use crate::wide::Wide;
use crate::{Isa, ReduceOp};

/// What is computed, and from what. `x` is images, `y` has a pixel for each place, and `w` one for each tap.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the fields are described above")]
pub enum Channelwise<'a> {
    /// Gives `y`.
    Pool { op: ReduceOp, x: &'a [f32] },
    /// Gives images: each element of `y` added onto those that pooling `x` takes.
    Unpool { op: ReduceOp, x: &'a [f32], y: &'a [f32] },
    /// Gives `y`.
    Convolve { x: &'a [f32], w: &'a [f32] },
    /// Gives images: the gradient of `x`, given that of `y`.
    InputGradient { w: &'a [f32], y: &'a [f32] },
    /// Gives the gradient of `w`, given that of `y`.
    WeightGradient { x: &'a [f32], y: &'a [f32] },
}

impl Channelwise<'_> {
    /// Writes some items of the result to `out`: places of `y`, members of images, or taps of `w`.
    ///
    /// # Panics
    /// If a slice is too short.
    pub fn run(self, isa: Isa, geometry: &Geometry, items: Range<usize>, out: &mut [f32]) {
        let (positions, channels) = (geometry.positions(), geometry.channels);
        let mut job = |positions: Range<usize>, first: usize, part: Range<usize>, is_summed: bool| {
            let out = &mut out[part];
            if is_summed {
                out.fill(0.0);
            }
            isa.dispatch(Job { op: self, geometry, positions, first, out });
        };
        match self {
            _ if channels == 0 => {}
            Self::Pool { .. } | Self::Convolve { .. } => {
                job(items.clone(), items.start, 0..items.len() * channels, false)
            }
            Self::WeightGradient { y, .. } => job(0..y.len() / channels, items.start, 0..items.len() * channels, true),
            // A member at a time, so that its zeros are still in cache.
            Self::Unpool { .. } | Self::InputGradient { .. } => {
                let (pixels, len) = (geometry.pixels(), geometry.pixels() * channels);
                for (index, member) in items.enumerate() {
                    job(
                        member * positions..(member + 1) * positions,
                        member * pixels,
                        index * len..(index + 1) * len,
                        true,
                    );
                }
            }
        }
    }
}

struct Job<'a> {
    op: Channelwise<'a>,
    geometry: &'a Geometry,
    positions: Range<usize>,
    /// The number of the first pixel of `out` in the whole result.
    first: usize,
    out: &'a mut [f32],
}

impl WithSimd for Job<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, s: S) {
        let (geometry, lanes) = (self.geometry, S::F32_LANES);
        for line in geometry.lines(self.positions.clone()) {
            for spot in geometry.spots_of(line) {
                let mut done = 0;
                while let left @ 1.. = geometry.channels - done {
                    done += match left / lanes {
                        4.. => self.run::<S, 4>(s, &spot, done, 4 * lanes),
                        2.. => self.run::<S, 2>(s, &spot, done, 2 * lanes),
                        _ => self.run::<S, 1>(s, &spot, done, left.min(lanes)),
                    };
                }
            }
        }
    }
}

impl Job<'_> {
    /// Does `len` channels from `start` on, and gives that number back.
    #[inline(always)]
    fn run<S: Simd, const N: usize>(&mut self, s: S, spot: &WindowPosition, start: usize, len: usize) -> usize {
        let (geometry, first, zero) = (self.geometry, self.first, Wide::<S, N>::splat(s, 0.0));
        macro_rules! read {
            ($data:expr, $pixel:expr) => {
                Wide::<S, N>::read(s, &$data[$pixel * geometry.channels + start..][..len])
            };
        }
        macro_rules! put {
            ($pixel:expr, $value:expr) => {
                $value.write(&mut self.out[($pixel - first) * geometry.channels + start..][..len])
            };
        }
        // The first maximum, where NaN is the greatest.
        macro_rules! greatest {
            ($x:expr) => {{
                let mut best = zero.all(f32::NEG_INFINITY);
                under!(geometry, spot, |_, pixel| {
                    let new = read!($x, pixel);
                    best = new.if_at_most(best, best, best.if_equal(best, new, best));
                });
                best
            }};
        }
        match self.op {
            Channelwise::Pool { op: ReduceOp::Max, x } => put!(spot.index, greatest!(x)),
            Channelwise::Pool { op: ReduceOp::Sum, x } => {
                let mut sum = zero;
                under!(geometry, spot, |_, pixel| sum = sum + read!(x, pixel));
                put!(spot.index, sum);
            }
            Channelwise::Convolve { x, w } => {
                let mut sum = zero;
                under!(geometry, spot, |tap, pixel| sum = read!(x, pixel).mul_add(read!(w, tap), sum));
                put!(spot.index, sum);
            }
            Channelwise::Unpool { op: ReduceOp::Max, x, y } => {
                let (best, mut left) = (greatest!(x), read!(y, spot.index));
                under!(geometry, spot, |_, pixel| {
                    let own = read!(x, pixel);
                    let taken = own.if_equal(best, left, own.if_equal(own, zero, left));
                    left = own.if_equal(best, zero, own.if_equal(own, left, zero));
                    put!(pixel, read!(self.out, pixel - first) + taken);
                });
            }
            Channelwise::Unpool { op: ReduceOp::Sum, y, .. } => {
                let term = read!(y, spot.index);
                under!(geometry, spot, |_, pixel| put!(pixel, read!(self.out, pixel - first) + term));
            }
            Channelwise::InputGradient { w, y } => {
                let term = read!(y, spot.index);
                under!(geometry, spot, |tap, pixel| put!(
                    pixel,
                    term.mul_add(read!(w, tap), read!(self.out, pixel - first))
                ));
            }
            Channelwise::WeightGradient { x, y } => {
                let (term, floats) = (read!(y, spot.index), self.out.len());
                under!(geometry, spot, |tap, pixel| {
                    if tap >= first && (tap - first) * geometry.channels < floats {
                        put!(tap, term.mul_add(read!(x, pixel), read!(self.out, tap - first)));
                    }
                });
            }
        }
        len
    }
}

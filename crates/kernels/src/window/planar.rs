//! Pooling and depthwise convolution of *planes*, which are images of one channel. Vectors run along the rows.
//!
//! The input rows for a band of output rows are copied to scratch with their padding. With a stride, each is split into
//! *phases*: the pixels whose columns are equal modulo the stride. Every tap then reads consecutive floats.
//!
//! Taps are combined in the same order as in [`Channelwise`](super::Channelwise).

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::Geometry;
use crate::simd::MAX_LANES;
use crate::strided::Deinterleave;
use crate::vectors::Vectors;
use crate::{AlignedBytes, Isa, ReduceOp};

/// The target size of a band's input rows.
const BAND_FLOATS: usize = 6 * 1024;
/// The most output columns in a band.
const BAND_COLS: usize = 2048;

/// An operation on planes.
#[derive(Clone, Copy)]
pub enum Planar<'a> {
    /// Sum or max pooling.
    Pool(ReduceOp),
    /// A depthwise convolution.
    Convolve {
        /// The taps of each output channel.
        weights: &'a [f32],
        /// How many consecutive output planes each input plane gives.
        multiplier: usize,
    },
}

/// Working memory for one thread.
#[derive(Default)]
pub struct Scratch {
    band: AlignedBytes,
    tap_offsets: Vec<usize>,
}

/// Where the pixels of a band are in scratch: `[z taps, rows, phases, pitch]`.
#[derive(Clone, Copy)]
struct BandLayout {
    rows: usize,
    phases: usize,
    pitch: usize,
}

impl Planar<'_> {
    /// Writes some rows of the result to `out`. They are numbered across all output planes.
    ///
    /// # Panics
    /// If the images have several channels, or a slice is too short.
    pub fn run(
        self,
        isa: Isa,
        geometry: &Geometry,
        x: &[f32],
        rows: Range<usize>,
        out: &mut [f32],
        scratch: &mut Scratch,
    ) {
        assert_eq!(geometry.channels, 1, "a plane has one channel");
        let [z_axis, y_axis, x_axis] = geometry.axes;
        let width = x_axis.positions;
        let y_extent = (y_axis.taps - 1) * y_axis.dilation + 1;
        let x_reach = (x_axis.taps - 1) * x_axis.dilation;
        let phases = x_axis.stride.min(x_reach + 1);
        let pitch = width.min(BAND_COLS) + x_reach / x_axis.stride;
        let rows_that_fit = BAND_FLOATS / (z_axis.taps * phases * pitch).max(1);
        let band_height =
            (rows_that_fit.saturating_sub(y_extent) / y_axis.stride + 1).max(y_extent).min(y_axis.positions.max(1));
        let layout = BandLayout { rows: (band_height - 1) * y_axis.stride + y_extent, phases, pitch };

        let Scratch { band, tap_offsets } = scratch;
        tap_offsets.clear();
        for tap in 0..geometry.taps() {
            let (z_tap, y_tap) = (tap / x_axis.taps / y_axis.taps, tap / x_axis.taps % y_axis.taps);
            let col = tap % x_axis.taps * x_axis.dilation;
            let row = z_tap * layout.rows + y_tap * y_axis.dilation;
            tap_offsets.push((row * phases + col % x_axis.stride) * pitch + col / x_axis.stride);
        }
        // The last vector of a row may read beyond it.
        let band = band.floats(z_axis.taps * layout.rows * phases * pitch + MAX_LANES);

        let mut row = rows.start;
        while row < rows.end {
            let (slab, y) = (row / y_axis.positions, row % y_axis.positions);
            let (plane, z) = (slab / z_axis.positions, slab % z_axis.positions);
            let height = band_height.min(y_axis.positions - y).min(rows.end - row);
            let (input_plane, weights) = match self {
                Planar::Pool(_) => (plane, &[][..]),
                Planar::Convolve { weights, multiplier } => {
                    let taps = tap_offsets.len();
                    (plane / multiplier, &weights[plane * taps % weights.len()..][..taps])
                }
            };
            let pixels = &x[input_plane * geometry.pixels()..][..geometry.pixels()];
            for left in (0..width).step_by(BAND_COLS) {
                let input_rows = (height - 1) * y_axis.stride + y_extent;
                let has_nan = self.fill_band(isa, geometry, pixels, [z, y, left], input_rows, layout, band);
                let sweep = Sweep {
                    band,
                    band_stride: y_axis.stride * phases * pitch,
                    tap_offsets,
                    weights,
                    shape: [height, BAND_COLS.min(width - left)],
                    out: &mut out[(row - rows.start) * width + left..],
                    out_stride: width,
                };
                match self {
                    Planar::Pool(ReduceOp::Sum) => isa.dispatch(Combined::<SUM>(sweep)),
                    Planar::Pool(ReduceOp::Max) if has_nan => isa.dispatch(Combined::<MAX_WITH_NAN>(sweep)),
                    Planar::Pool(ReduceOp::Max) => isa.dispatch(Combined::<MAX>(sweep)),
                    Planar::Convolve { .. } => isa.dispatch(Combined::<WEIGHTED>(sweep)),
                }
            }
            row += height;
        }
    }

    /// Copies the input of the band that starts at a position. Returns whether a maximum would meet a NaN in it.
    #[expect(clippy::too_many_arguments, reason = "they are the locals of its only caller")]
    fn fill_band(
        self,
        isa: Isa,
        geometry: &Geometry,
        pixels: &[f32],
        [z, y, left]: [usize; 3],
        input_rows: usize,
        BandLayout { rows, phases, pitch }: BandLayout,
        band: &mut [f32],
    ) -> bool {
        let [z_axis, y_axis, x_axis] = geometry.axes;
        let is_max = matches!(self, Planar::Pool(ReduceOp::Max));
        let padding = if is_max { f32::NEG_INFINITY } else { 0.0 };
        let mut has_nan = false;
        for z_tap in 0..z_axis.taps {
            let slab = &mut band[z_tap * rows * phases * pitch..][..input_rows * phases * pitch];
            for phase in 0..phases {
                // Entry `i` of the phase is the pixel `origin + i·stride` of the padded row.
                let origin = left * x_axis.stride + phase;
                let entries_before = |pixel: usize| pixel.saturating_sub(origin).div_ceil(x_axis.stride).min(pitch);
                let inside = entries_before(x_axis.padding)..entries_before(x_axis.padding + x_axis.pixels);
                for row in 0..input_rows {
                    let line = &mut slab[(row * phases + phase) * pitch..][..pitch];
                    let (z, y) = (z_axis.pixel(z, z_tap), y_axis.pixel(y, 0).wrapping_add(row));
                    if z >= z_axis.pixels || y >= y_axis.pixels || inside.is_empty() {
                        line.fill(padding);
                        continue;
                    }
                    let first = origin + inside.start * x_axis.stride - x_axis.padding;
                    let from = &pixels[(z * y_axis.pixels + y) * x_axis.pixels + first..];
                    line[..inside.start].fill(padding);
                    line[inside.end..].fill(padding);
                    match (x_axis.stride, &mut line[inside.clone()]) {
                        (1, to) => to.copy_from_slice(&from[..to.len()]),
                        (stride, to) => isa.dispatch(Deinterleave::<u32> {
                            from: bytemuck::cast_slice(from),
                            stride,
                            to: bytemuck::cast_slice_mut(to),
                        }),
                    }
                }
            }
            has_nan |= is_max && isa.dispatch(HasNan(slab));
        }
        has_nan
    }
}

struct HasNan<'a>(&'a [f32]);

impl WithSimd for HasNan<'_> {
    type Output = bool;

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> bool {
        let mut found = 0u32;
        for x in self.0 {
            found |= u32::from(x.is_nan());
        }
        found != 0
    }
}

/// The operands for the output rows of one band.
struct Sweep<'a> {
    band: &'a [f32],
    /// The distance in the band between the windows of one output row and the next.
    band_stride: usize,
    /// Where each tap reads, from the first pixel of its window.
    tap_offsets: &'a [usize],
    weights: &'a [f32],
    shape: [usize; 2],
    out: &'a mut [f32],
    out_stride: usize,
}

// The ways to combine taps.
const SUM: u8 = 0;
const WEIGHTED: u8 = 1;
const MAX: u8 = 2;
const MAX_WITH_NAN: u8 = 3;

struct Combined<'a, const HOW: u8>(Sweep<'a>);

impl<const HOW: u8> WithSimd for Combined<'_, HOW> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Combined(sweep) = self;
        let Sweep { band, band_stride, tap_offsets, weights, shape: [rows, cols], out, out_stride } = sweep;
        let lanes = S::F32_LANES;
        let reach = tap_offsets.iter().max().copied().unwrap_or(0) + cols.next_multiple_of(lanes);
        assert!(HOW != WEIGHTED || weights.len() == tap_offsets.len(), "one weight for each tap");
        // Two rows are computed together, which gives the additions twice as many independent chains. An odd last row
        // is computed twice.
        for top in (0..rows).step_by(2) {
            let pair = [top, (top + 1).min(rows - 1)];
            let windows = pair.map(|row| band[row * band_stride..][..reach].as_ptr());
            macro_rules! combine {
                ($n:literal, $col:expr, $len:expr) => {{
                    let start = if HOW == SUM || HOW == WEIGHTED { 0.0 } else { f32::NEG_INFINITY };
                    let mut totals = [Vectors::<S, $n>::splat(s, start); 2];
                    for (tap, &offset) in tap_offsets.iter().enumerate() {
                        for side in 0..2 {
                            // SAFETY: the vectors end within `reach`, and there is a weight for each tap.
                            totals[side] = unsafe {
                                let (total, x) = (totals[side], Vectors::load(s, windows[side].add($col + offset)));
                                match HOW {
                                    SUM => total + x,
                                    WEIGHTED => x.mul_add(x.constant(*weights.get_unchecked(tap)), total),
                                    MAX => x.greater_or_second(total),
                                    _ => x.select_le(total, total, total.select_eq(total, x, total)),
                                }
                            };
                        }
                    }
                    for side in 0..2 {
                        totals[side].store_slice(&mut out[pair[side] * out_stride + $col..][..$len]);
                    }
                }};
            }
            let mut col = 0;
            if cols >= 4 * lanes && HOW != MAX_WITH_NAN {
                // The last vectors overlap those before them.
                while col < cols {
                    combine!(4, col.min(cols - 4 * lanes), 4 * lanes);
                    col += 4 * lanes;
                }
            }
            while col < cols {
                combine!(1, col, lanes.min(cols - col));
                col += lanes;
            }
        }
    }
}

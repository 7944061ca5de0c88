//! A transposed convolution: a matmul whose result is an im2col matrix, which is added onto images.
//!
//! That matrix is never stored whole. Each pixel gets its terms in the order of the window's positions, so its bits
//! do not depend on which other pixels a call computes.

use std::ops::Range;

use super::{Axis, Geometry};
use crate::indexed::Sums;
use crate::matmul::{self, Operand, ROW_MULTIPLE, RightOperand, Sink, matmul};
use crate::{AlignedBytes, ElementKind, Isa, View};

/// The target size of a block of the im2col matrix.
const BLOCK_FLOATS: usize = 48 * 1024;
/// With fewer rows in a block, the matmul would spend too long reading its right operand.
const MIN_BLOCK_ROWS: usize = 8 * ROW_MULTIPLE;

/// Working memory for one thread.
#[derive(Default)]
pub struct Scratch {
    block: AlignedBytes,
    pixels: Vec<i64>,
}

impl Geometry {
    /// The outermost axis along which the window moves or extends. A *slice* is the pixels at one index of it.
    fn outer_axis(&self) -> Axis {
        self.axes.into_iter().find(|axis| *axis != Axis::UNIT).unwrap_or(Axis::UNIT)
    }

    /// The number of slices in one image. They are the units in which a transposed convolution is divided.
    pub fn slices(&self) -> usize {
        self.outer_axis().pixels
    }

    /// The positions whose windows may reach some slices, which are numbered across the batch and are not none.
    fn positions_reaching(&self, slices: Range<usize>) -> Range<usize> {
        let axis = self.outer_axis();
        let reach = (axis.taps - 1) * axis.dilation;
        let first = (slices.start % axis.pixels + axis.padding).saturating_sub(reach).div_ceil(axis.stride);
        let end = ((slices.end - 1) % axis.pixels + axis.padding) / axis.stride + 1;
        let position = |slice: usize, along: usize| {
            slice / axis.pixels * self.positions()
                + along.min(axis.positions) * (self.positions() / axis.positions.max(1))
        };
        position(slices.start, first)..position(slices.end - 1, end)
    }

    /// Sets `pixels` to the pixel that each tap reads at each of some positions, or to -1 for padding.
    pub fn list_pixels(&self, positions: Range<usize>, pixels: &mut Vec<i64>) {
        let taps = self.taps();
        pixels.clear();
        pixels.resize(positions.len() * taps, -1);
        for (position, own) in self.window_positions(positions).zip(pixels.chunks_exact_mut(taps)) {
            self.for_each_tap(&position, |tap, pixel| own[tap] = pixel as i64);
        }
    }
}

/// The operands of a transposed convolution.
#[derive(Clone, Copy)]
pub struct Col2im<'a> {
    /// The shape of the window and of the resulting images.
    pub geometry: &'a Geometry,
    /// The left operand, with a row for each position of the window.
    pub y: Operand<'a>,
    /// The right operand, with a column for each channel of each tap.
    pub weights: RightOperand<'a>,
}

impl Col2im<'_> {
    /// Writes some [slices](Geometry::slices) of the images to `out`. They are numbered across the batch.
    ///
    /// # Panics
    /// If the shapes disagree.
    pub fn run(
        self,
        isa: Isa,
        slices: Range<usize>,
        out: &mut [f32],
        scratch: &mut Scratch,
        matmul_scratch: &mut matmul::Scratch,
    ) {
        let Col2im { geometry, y, weights } = self;
        if out.is_empty() {
            return;
        }
        out.fill(0.0);
        let first = (slices.start * (geometry.pixels() / geometry.slices())) as i64;
        let mut sums =
            Sums { kind: ElementKind::F32, width: geometry.channels, first, bytes: bytemuck::cast_slice_mut(out) };
        let cols = geometry.taps() * geometry.channels;
        // An unpacked operand is packed again for each block.
        let min_rows = if matches!(weights, RightOperand::Unpacked(_) | RightOperand::AllowingBf16(_)) {
            4 * MIN_BLOCK_ROWS
        } else {
            MIN_BLOCK_ROWS
        };
        let block_rows = (BLOCK_FLOATS / cols / ROW_MULTIPLE * ROW_MULTIPLE).max(min_rows);
        let positions = geometry.positions_reaching(slices);
        for top in positions.clone().step_by(block_rows) {
            let rows = top..positions.end.min(top + block_rows);
            let block = scratch.block.floats(rows.len() * cols);
            let sink = Sink::Overwrite(View::new_mut(block, [rows.len(), cols]));
            matmul(isa, y.rows(rows.clone()), weights, sink, matmul_scratch);
            geometry.list_pixels(rows, &mut scratch.pixels);
            sums.add(isa, bytemuck::cast_slice(block), &scratch.pixels);
        }
    }
}

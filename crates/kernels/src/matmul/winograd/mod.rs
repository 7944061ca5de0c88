//! Convolution with a 3×3 window of stride 1 by Winograd's F(2×2, 3×3), which needs 16
//! multiplications where the direct method needs 36.
//!
//! The output is divided into *patches* of 2×2 window positions, each of which reads 4×4 input pixels.
//! (The literature calls them tiles, but here a tile belongs to the GEMM microkernel.) The input
//! transform turns those pixels into 16 *terms*, and [`FILTER_TRANSFORM`] turns the 9 taps into 16
//! terms too. For each term, a matmul sums over the input channels. The output transform then turns
//! the 16 results into the 4 outputs of the patch.
//!
//! A block of patches goes through all of these stages while it is in cache. As in any matmul, the
//! bits of a result do not depend on the blocking.

mod transform;

use std::ops::Range;

use self::transform::{InputTransform, OutputGradientTransform, OutputTransform};
use super::blocking::split_evenly;
use super::macrokernel::{MAX_GROUP_ROWS, Panels, Prefetch, multiply_group};
use super::microkernel::{TILE_ROWS, panel_width_of};
use super::{COLUMN_MULTIPLE, Operand, PrefetchQueue, Scratch, Sink, packed_width};
use crate::simd::MAX_LANES;
use crate::window::{Axis, Geometry, Im2col, Scanline};
use crate::{AlignedBytes, ElementKind, Isa, View};

/// The number of elements in a transformed patch or filter, which form a 4×4 matrix.
pub const TERMS: usize = 16;
/// The filter transform along one axis, usually called G. It maps three taps to four terms.
pub const FILTER_TRANSFORM: [[f32; 3]; 4] = [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];

/// Weights with more floats than this do not stay in L2 from one block of patches to the next.
const MAX_CACHED_WEIGHTS: usize = 96 * 1024;

/// A batch of images, divided into patches.
#[derive(Clone, Copy)]
pub struct Patches<'a> {
    im2col: Im2col<'a>,
    /// A 4×4 window of stride 2, which has one position for each patch.
    grid: Geometry,
    count: usize,
}

/// The terms of a block of patches. Each patch has a row, in which each term has `width` floats.
struct Terms<'a> {
    data: &'a mut [f32],
    patches: usize,
    width: usize,
}

impl<'a> Terms<'a> {
    fn new(scratch: &'a mut AlignedBytes, patches: usize, channels: usize) -> Self {
        let mut terms = Self { data: &mut [], patches, width: packed_width(channels) };
        terms.data = scratch.floats(patches * terms.stride());
        terms
    }

    /// Rows are padded by a cache line. Otherwise all rows of one term would map to the same cache set.
    fn stride(&self) -> usize {
        TERMS * self.width + MAX_LANES
    }

    /// The first `cols` channels of one term, with a row for each patch.
    #[inline]
    fn term(&mut self, term: usize, cols: usize) -> View<'_> {
        let shape = [self.patches, self.stride()];
        let first_col = term * self.width;
        View::new_mut(self.data, shape).cols(first_col..first_col + cols)
    }
}

impl<'a> Patches<'a> {
    /// Divides a batch into patches. `positions` is the number of window positions in the whole batch.
    ///
    /// # Panics
    /// If the window is not 3×3 with a stride and dilation of 1.
    pub fn new(im2col: Im2col<'a>, positions: usize) -> Self {
        let Geometry { axes: [z_axis, y_axis, x_axis], channels } = *im2col.geometry;
        let is_supported = |axis: Axis| axis.taps == 3 && axis.stride == 1 && axis.dilation == 1;
        assert!(
            z_axis == Axis::UNIT && is_supported(y_axis) && is_supported(x_axis),
            "Winograd convolution needs a 3×3 window with a stride and dilation of 1"
        );
        let patch_axis = |axis: Axis| Axis { positions: axis.positions.div_ceil(2), taps: 4, stride: 2, ..axis };
        let grid = Geometry { axes: [z_axis, patch_axis(y_axis), patch_axis(x_axis)], channels };
        Self { im2col, grid, count: positions / im2col.geometry.positions().max(1) * grid.positions() }
    }

    /// The number of patches in the whole batch.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The window positions in the upper and in the lower half of a scanline of patches. The lower
    /// range is empty at the bottom of an output of odd height.
    #[inline]
    fn output_positions(&self, line: &Scanline) -> [Range<usize>; 2] {
        let [_, Axis { positions: height, .. }, Axis { positions: width, .. }] = self.im2col.geometry.axes;
        let row_start = (line.image * height + 2 * line.y) * width;
        let upper = row_start + 2 * line.xs.start..row_start + width.min(2 * line.xs.end);
        let lower = if 2 * line.y + 1 < height { upper.start + width..upper.end + width } else { 0..0 };
        [upper, lower]
    }

    /// Queues the input pixels of a range of patches.
    fn prefetch_input(&self, patches: Range<usize>, queue: &mut PrefetchQueue) {
        let patches = patches.start.min(self.count)..patches.end.min(self.count);
        queue.push_floats(Im2col { geometry: &self.grid, ..self.im2col }.approximate_input(patches));
    }

    /// Computes the outputs of a range of patches.
    ///
    /// `weights` is a packed matrix with `cols` columns, and a row for each term and input channel.
    /// The sink has a row for each window position in the whole batch.
    ///
    /// # Panics
    /// If the shapes disagree, or the sink is not writable or is [`Sink::Accumulate`].
    pub fn convolve(
        self,
        isa: Isa,
        patches: Range<usize>,
        weights: &[f32],
        cols: usize,
        mut sink: Sink<'_, '_>,
        scratch: &mut Scratch,
    ) {
        assert!(!matches!(sink, Sink::Accumulate(_)), "Winograd convolution cannot accumulate");
        if patches.is_empty() || cols == 0 {
            return;
        }
        let Scratch { left, right, sums, row_pointers, prefetch_queue, .. } = scratch;
        let channels = self.grid.channels;
        let depth = TERMS * channels;
        let panel_width = panel_width_of(isa);
        let weights_stay_cached = depth * cols <= MAX_CACHED_WEIGHTS;
        let max_patches = if weights_stay_cached { 6 * TILE_ROWS } else { MAX_GROUP_ROWS };
        for block in split_evenly(patches.len(), max_patches, TILE_ROWS) {
            let block = patches.start + block.start..patches.start + block.end;
            let mut input_terms = Terms::new(left, block.len(), channels);
            isa.dispatch(InputTransform {
                batch: &self,
                patches: block.clone(),
                term_rows: 0..4,
                terms: &mut input_terms,
            });
            self.prefetch_input(block.end..patches.end.min(block.end + block.len()).max(block.end), prefetch_queue);
            for first_col in (0..cols).step_by(COLUMN_MULTIPLE) {
                let block_cols = first_col..cols.min(first_col + COLUMN_MULTIPLE);
                let width = block_cols.len();
                self.prefetch_output(block.clone(), block_cols.clone(), &sink, prefetch_queue);
                let mut output_terms = Terms::new(right, block.len(), width);
                for panel_start in (0..width).step_by(panel_width) {
                    let data = &weights[(first_col + panel_start) * depth..];
                    let panel_cols = panel_start..width.min(panel_start + panel_width);
                    for term in 0..TERMS {
                        let a = Operand::new(input_terms.term(term, channels), false);
                        let rows = term * channels..(term + 1) * channels;
                        let prefetch = if weights_stay_cached { Prefetch::Nothing } else { Prefetch::Following };
                        let b = Panels::Packed { data, depth, rows, prefetch };
                        let c = output_terms.term(term, width).cols(panel_cols.clone());
                        multiply_group(isa, a, &b, c, false, row_pointers, prefetch_queue);
                    }
                }
                self.write_output(isa, &output_terms, block.clone(), block_cols, &mut sink, sums);
            }
        }
    }

    /// Queues the memory that the sink will access for some columns of a range of patches.
    fn prefetch_output(
        &self,
        patches: Range<usize>,
        cols: Range<usize>,
        sink: &Sink<'_, '_>,
        queue: &mut PrefetchQueue,
    ) {
        for line in self.grid.scanlines(patches) {
            for positions in self.output_positions(&line) {
                match sink {
                    Sink::Epilogue(epilogue) => epilogue.prefetch(positions, cols.clone(), queue),
                    Sink::Overwrite(c) | Sink::Accumulate(c) => queue.push(c.rows(positions).cols(cols.clone())),
                }
            }
        }
    }

    /// Applies the output transform to `terms`, which holds some columns of a range of patches, and
    /// passes the results to the sink one scanline at a time.
    fn write_output(
        &self,
        isa: Isa,
        terms: &Terms<'_>,
        patches: Range<usize>,
        cols: Range<usize>,
        sink: &mut Sink<'_, '_>,
        scratch: &mut AlignedBytes,
    ) {
        for line in self.grid.scanlines(patches.clone()) {
            let [upper, lower] = self.output_positions(&line);
            let outputs = match &sink {
                Sink::Overwrite(c) | Sink::Accumulate(c) => {
                    let c = c.cols(cols.clone());
                    [c.rows(upper.clone()), c.rows(lower.clone())]
                }
                Sink::Epilogue(_) => {
                    let rows = 2 * upper.len();
                    let both =
                        View::new_mut(scratch.floats(rows * terms.width), [rows, terms.width]).cols(0..cols.len());
                    [both.rows(0..upper.len()), both.rows(upper.len()..upper.len() + lower.len())]
                }
            };
            isa.dispatch(OutputTransform { terms, first_patch: line.first - patches.start, outputs });
            if let Sink::Epilogue(epilogue) = sink {
                for (positions, output) in [upper, lower].into_iter().zip(outputs) {
                    if !positions.is_empty() {
                        epilogue.apply(positions, cols.clone(), output);
                    }
                }
            }
        }
    }

    /// Computes a range of the terms of the gradient of the transformed weights.
    ///
    /// `dy` is the gradient of the output. `out` has a row for each input channel of each of the
    /// [`TERMS`] terms, and only the rows of `terms` are written.
    ///
    /// # Panics
    /// If the shapes disagree, or `out` is not writable.
    pub fn weight_gradient(self, isa: Isa, terms: Range<usize>, dy: View<'_>, out: View<'_>, scratch: &mut Scratch) {
        const MAX_PATCHES: usize = 64;

        let channels = self.grid.channels;
        assert!(
            out.writable && out.shape() == [TERMS * channels, dy.cols],
            "the result is read-only or has the wrong shape"
        );
        assert!(dy.kind == ElementKind::F32 && out.kind == ElementKind::F32, "the operands must be floats");
        assert!(terms.end <= TERMS, "terms out of range");
        if terms.is_empty() || out.rows == 0 || out.cols == 0 {
            return;
        }
        let Scratch { left, right, row_pointers, prefetch_queue, .. } = scratch;
        let term_rows = terms.start / 4..terms.end.div_ceil(4);
        for block in split_evenly(self.count, MAX_PATCHES, 1) {
            let mut input_terms = Terms::new(left, block.len(), channels);
            let mut dy_terms = Terms::new(right, block.len(), dy.cols);
            isa.dispatch(InputTransform {
                batch: &self,
                patches: block.clone(),
                term_rows: term_rows.clone(),
                terms: &mut input_terms,
            });
            isa.dispatch(OutputGradientTransform {
                batch: &self,
                patches: block.clone(),
                term_rows: term_rows.clone(),
                dy,
                terms: &mut dy_terms,
            });
            let next_block = block.end..self.count.min(block.end + block.len());
            self.prefetch_input(next_block.clone(), prefetch_queue);
            for line in self.grid.scanlines(next_block) {
                for positions in self.output_positions(&line) {
                    prefetch_queue.push(dy.rows(positions));
                }
            }
            for term in terms.clone() {
                let a = Operand::new(input_terms.term(term, channels), true);
                let b = Panels::InPlace(dy_terms.term(term, dy_terms.width));
                let c = out.rows(term * channels..(term + 1) * channels);
                let accumulate = block.start > 0;
                for group in split_evenly(channels, MAX_GROUP_ROWS, TILE_ROWS) {
                    multiply_group(
                        isa,
                        a.rows(group.clone()),
                        &b,
                        c.rows(group),
                        accumulate,
                        row_pointers,
                        prefetch_queue,
                    );
                }
            }
        }
    }
}

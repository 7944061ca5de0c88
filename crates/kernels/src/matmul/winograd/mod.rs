//! Convolution with a 3×3 window of stride 1 by Winograd's F(2×2, 3×3), in 16 multiplications for 36.
//!
//! The places are cut into *patches* of 2×2, each of which sees 4×4 pixels. Sums and differences turn those pixels
//! into 16 *terms*, and [`FILTER_TRANSFORM`] turns the 9 taps into 16 too. For each term, a product sums over the channels.
//! More sums and differences then turn the 16 results into the 4 of the patch.
//!
//! A block of patches goes through all of that while it is in cache. As in any product, the bits of a result do
//! not depend on its block.

mod transform;

use std::ops::Range;

use pulp::{Simd, WithSimd};

use self::transform::{FromPixels, FromPlaces, ToPlaces};
use super::blocks::cut;
use super::group::{MAX_GROUP, Panels, multiply_group};
use super::tile::{TILE_ROWS, panel_width};
use super::{COLUMN_MULTIPLE, Operand, Scratch, Sink, packed_width};
use crate::lanes::MAX_LANES;
use crate::window::{Axis, Geometry, Im2col, Line};
use crate::{AlignedBytes, ElementKind, Isa, View};

/// The terms of a patch.
pub const TERMS: usize = 16;
/// Along one axis, the four terms of the three taps.
pub const FILTER_TRANSFORM: [[f32; 3]; 4] = [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];

/// Weights of more floats do not stay in L2 from one block to the next.
const WARM_FLOATS: usize = 96 * 1024;

/// The patches of some images.
#[derive(Clone, Copy)]
pub struct Patches<'a> {
    im2col: Im2col<'a>,
    /// Has a place for each patch.
    grid: Geometry,
    count: usize,
}

/// The terms of a block of patches. Each patch has a row, in which each term has `width` floats.
struct Terms<'a> {
    data: &'a mut [f32],
    width: usize,
}

impl<'a> Terms<'a> {
    fn new(memory: &'a mut AlignedBytes, patches: usize, cols: usize) -> Self {
        let width = packed_width(cols);
        Self { data: memory.floats(patches * Self { data: &mut [], width }.stride()), width }
    }

    /// One line more than a row needs, or the rows of a term would all fall in one set of the cache.
    fn stride(&self) -> usize {
        TERMS * self.width + MAX_LANES
    }

    /// A row for each patch.
    fn term(&mut self, term: usize, cols: usize) -> View<'_> {
        let (stride, left) = (self.stride(), term * self.width);
        let rows = self.data.len() / stride;
        View::new_mut(self.data, [rows, stride]).cols(left..left + cols)
    }
}

impl<'a> Patches<'a> {
    /// Of images that have so many places in all.
    ///
    /// # Panics
    /// If the window is another.
    pub fn new(im2col: Im2col<'a>, positions: usize) -> Self {
        let Geometry { axes: [deep, high, wide], channels } = *im2col.geometry;
        let fits = |axis: Axis| (axis.taps, axis.stride, axis.dilation) == (3, 1, 1);
        assert!(deep == Axis::UNIT && fits(high) && fits(wide), "unfit window");
        let halved = |axis: Axis| Axis { positions: axis.positions.div_ceil(2), taps: 4, stride: 2, ..axis };
        let grid = Geometry { axes: [deep, halved(high), halved(wide)], channels };
        Self { im2col, grid, count: positions / im2col.geometry.positions().max(1) * grid.positions() }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The upper and the lower places of a line of patches.
    fn positions(&self, Line { member, at: [_, y], span, .. }: &Line) -> [Range<usize>; 2] {
        let [_, height, width] = self.im2col.geometry.axes.map(|axis| axis.positions);
        let upper = (member * height + 2 * y) * width;
        let upper = upper + 2 * span.start..upper + width.min(2 * span.end);
        [upper.clone(), if 2 * y + 1 < height { upper.start + width..upper.end + width } else { 0..0 }]
    }

    fn expect(&self, patches: Range<usize>, prefetch_queue: &mut super::PrefetchQueue) {
        let patches = patches.start.min(self.count)..patches.end.min(self.count);
        prefetch_queue.push_floats(Im2col { geometry: &self.grid, ..self.im2col }.under(patches));
    }

    /// Computes the places of some patches. `weights` is a packed matrix with `cols` columns, and a row for each
    /// term and channel. The sink has a row for each place of all the images.
    ///
    /// # Panics
    /// If the shapes disagree, or the sink is not writable or is one of sums.
    pub fn convolve(
        self,
        isa: Isa,
        patches: Range<usize>,
        weights: &[f32],
        cols: usize,
        sink: Sink<'_, '_>,
        scratch: &mut Scratch,
    ) {
        assert!(!matches!(sink, Sink::Accumulate(_)), "unfit result");
        if !patches.is_empty() && cols > 0 {
            isa.select(Convolve { all: self, patches, weights: (weights, cols), sink, scratch });
        }
    }

    /// Computes some terms of the gradient of the weights, given that of the places. `out` has a row for each of
    /// all terms and channels.
    ///
    /// # Panics
    /// If the shapes disagree, or `out` is not writable.
    pub fn weight_gradient(self, isa: Isa, terms: Range<usize>, dy: View<'_>, out: View<'_>, scratch: &mut Scratch) {
        let fits = out.writable && out.shape() == [TERMS * self.grid.channels, dy.cols];
        assert!(fits && [dy.kind, out.kind] == [ElementKind::F32; 2] && terms.end <= TERMS, "unfit operands");
        if !terms.is_empty() && out.rows * out.cols > 0 {
            isa.select(Correlate { all: self, terms, dy, out, scratch });
        }
    }
}

struct Convolve<'a, 'f> {
    all: Patches<'a>,
    patches: Range<usize>,
    weights: (&'a [f32], usize),
    sink: Sink<'a, 'f>,
    scratch: &'a mut Scratch,
}

impl WithSimd for Convolve<'_, '_> {
    type Output = ();

    #[inline(never)]
    fn with_simd<S: Simd>(self, s: S) {
        let Convolve { all, patches, weights: (weights, cols), mut sink, scratch } = self;
        let Scratch { left, right, sums, starts, prefetch_queue } = scratch;
        let (channels, depth) = (all.grid.channels, TERMS * all.grid.channels);
        let is_warm = depth * cols <= WARM_FLOATS;
        for block in cut(patches.len(), if is_warm { 6 * TILE_ROWS } else { MAX_GROUP }, TILE_ROWS) {
            let block = patches.start + block.start..patches.start + block.end;
            let mut pixels = Terms::new(left, block.len(), channels);
            s.vectorize(FromPixels { all: &all, patches: block.clone(), rows: 0..4, terms: &mut pixels });
            all.expect(block.end..patches.end.min(block.end + block.len()).max(block.end), prefetch_queue);
            for js in (0..cols).step_by(COLUMN_MULTIPLE).map(|left| left..cols.min(left + COLUMN_MULTIPLE)) {
                for positions in all.grid.lines(block.clone()).flat_map(|line| all.positions(&line)) {
                    match &sink {
                        Sink::Epilogue(epilogue) => epilogue.prefetch(positions, js.clone(), prefetch_queue),
                        Sink::Overwrite(c) | Sink::Accumulate(c) => {
                            prefetch_queue.push(c.rows(positions).cols(js.clone()))
                        }
                    }
                }
                let mut products = Terms::new(right, block.len(), js.len());
                for left in (0..js.len()).step_by(panel_width::<S>()) {
                    let (data, own) =
                        (&weights[(js.start + left) * depth..], left..js.len().min(left + panel_width::<S>()));
                    for term in 0..TERMS {
                        let (a, rows) =
                            (Operand::new(pixels.term(term, channels), false), term * channels..(term + 1) * channels);
                        let b = if is_warm {
                            Panels::Packed { data, depth, rows }
                        } else {
                            Panels::Streamed { data, depth, rows }
                        };
                        multiply_group(
                            s,
                            a,
                            &b,
                            products.term(term, js.len()).cols(own.clone()),
                            false,
                            starts,
                            prefetch_queue,
                        );
                    }
                }
                for line in all.grid.lines(block.clone()) {
                    let (positions, width) = (all.positions(&line), products.width);
                    let outputs = match &sink {
                        Sink::Overwrite(c) | Sink::Accumulate(c) => {
                            positions.clone().map(|positions| c.rows(positions).cols(js.clone()))
                        }
                        Sink::Epilogue(_) => {
                            let [upper, lower] = positions.each_ref().map(Range::len);
                            let both =
                                View::new_mut(sums.floats(2 * upper * width), [2 * upper, width]).cols(0..js.len());
                            [both.rows(0..upper), both.rows(upper..upper + lower)]
                        }
                    };
                    s.vectorize(ToPlaces { terms: &products, first: line.first - block.start, outputs });
                    for (positions, output) in
                        positions.into_iter().zip(outputs).filter(|(positions, _)| !positions.is_empty())
                    {
                        if let Sink::Epilogue(epilogue) = &mut sink {
                            epilogue.apply(positions, js.clone(), output);
                        }
                    }
                }
            }
        }
    }
}

struct Correlate<'a> {
    all: Patches<'a>,
    terms: Range<usize>,
    dy: View<'a>,
    out: View<'a>,
    scratch: &'a mut Scratch,
}

impl WithSimd for Correlate<'_> {
    type Output = ();

    #[inline(never)]
    fn with_simd<S: Simd>(self, s: S) {
        let Correlate { all, terms, dy, out, scratch: Scratch { left, right, starts, prefetch_queue, .. } } = self;
        let (channels, rows) = (all.grid.channels, terms.start / 4..terms.end.div_ceil(4));
        for block in cut(all.count, 64, 1) {
            let (mut pixels, mut positions) =
                (Terms::new(left, block.len(), channels), Terms::new(right, block.len(), dy.cols));
            s.vectorize(FromPixels { all: &all, patches: block.clone(), rows: rows.clone(), terms: &mut pixels });
            s.vectorize(FromPlaces {
                all: &all,
                patches: block.clone(),
                rows: rows.clone(),
                dy,
                terms: &mut positions,
            });
            let next = block.end..all.count.min(block.end + block.len());
            all.expect(next.clone(), prefetch_queue);
            all.grid
                .lines(next)
                .flat_map(|line| all.positions(&line))
                .for_each(|positions| prefetch_queue.push(dy.rows(positions)));
            for term in terms.clone() {
                let (a, width) = (Operand::new(pixels.term(term, channels), true), positions.width);
                let (b, c) =
                    (Panels::InPlace(positions.term(term, width)), out.rows(term * channels..(term + 1) * channels));
                for group in cut(channels, MAX_GROUP, TILE_ROWS) {
                    multiply_group(
                        s,
                        a.rows(group.clone()),
                        &b,
                        c.rows(group),
                        block.start > 0,
                        starts,
                        prefetch_queue,
                    );
                }
            }
        }
    }
}

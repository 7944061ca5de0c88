//! Cutting a product into blocks that fit the caches, and those into tiles.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::group::{MAX_GROUP, Panels, multiply_group};
use super::left::Left;
use super::tile::{TILE_ROWS, panel_width};
use super::{COLUMN_MULTIPLE, Im2colRows, Operand, RightOperand, Scratch, Sink, packed_width};
use crate::View;
use crate::window::Im2col;

/// The most that is worked on at once.
struct Limits {
    depth: usize,
    /// Floats in a block of the right operand, which stays in L2 while all rows pass over it.
    right: usize,
    /// Rows that pass over one panel together.
    group: usize,
}

const PLAIN: Limits = Limits { depth: 512, right: 96 * 1024, group: 8 * TILE_ROWS };
/// A transposed left operand is copied group by group, and the copy should stay in L1.
const TRANSPOSED: Limits = Limits { depth: 192, right: 72 * 1024, group: 4 * TILE_ROWS };
/// How much of a panel is fetched while the stretch before it is used.
const STREAMED_DEPTH: usize = 128;
const MAX_COLS: usize = 1024;
/// Floats of unfinished sums kept between depth blocks when there is no matrix to hold them.
const PENDING_SUMS: usize = 192 * 1024;

/// Floats of scratch for the left operand, the right operand and the sums.
pub(super) const SCRATCH: [usize; 3] = [PLAIN.group * Im2col::stride(PLAIN.depth), PLAIN.right, PENDING_SUMS];

/// A product with at least one row and column, whose shapes agree.
pub(super) struct Product<'a, 'f, L> {
    pub(super) a: L,
    pub(super) b: RightOperand<'a>,
    pub(super) sink: Sink<'a, 'f>,
    pub(super) scratch: &'a mut Scratch,
}

/// Cuts `0..len` into the fewest near-equal ranges of at most `most`, at multiples of `grain`.
/// Nothing is cut into one empty range.
#[inline(always)]
pub(super) fn cut(len: usize, most: usize, grain: usize) -> impl Iterator<Item = Range<usize>> {
    let size = if len <= most { len } else { len.div_ceil(len.div_ceil(most)).next_multiple_of(grain) };
    let mut next = Some(0);
    std::iter::from_fn(move || {
        let start = next?;
        let end = len.min(start + size);
        next = (end < len).then_some(end);
        Some(start..end)
    })
}

impl WithSimd for Product<'_, '_, Im2colRows<'_>> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        self.run_blocks(s);
    }
}

impl WithSimd for Product<'_, '_, Operand<'_>> {
    type Output = ();

    /// The steps of a loop mostly have products of one block, for which cutting would be dear.
    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let ([rows, depth], [_, cols]) = (self.a.shape(), self.b.shape());
        let is_one_block = rows <= PLAIN.group && depth <= PLAIN.depth && cols <= MAX_COLS;
        let (RightOperand::Packed(data, _), true) = (self.b, is_one_block && !self.a.transposed) else {
            return self.run_blocks(s);
        };
        let (Product { a, sink, scratch, .. }, panels) = (self, Panels::Packed { data, depth, rows: 0..depth });
        let Scratch { sums, starts, prefetch_queue, .. } = scratch;
        match sink {
            Sink::Overwrite(c) | Sink::Accumulate(c) => {
                multiply_group(s, a, &panels, c, matches!(sink, Sink::Accumulate(_)), starts, prefetch_queue);
            }
            Sink::Epilogue(epilogue) => {
                let width = packed_width(cols);
                let c = View::new_mut(sums.floats(rows * width), [rows, width]).cols(0..cols);
                multiply_group(s, a, &panels, c, false, starts, prefetch_queue);
                epilogue.apply(0..rows, 0..cols, c);
            }
        }
    }
}

impl<L: Left> Product<'_, '_, L> {
    /// One group of rows takes so little time that memory would keep it waiting. So it goes through the right
    /// operand in the order of its addresses, and fetches ahead.
    fn stream<S: Simd>(self, s: S, data: &[f32]) {
        let Product { a, b, mut sink, scratch: Scratch { left, sums, starts, prefetch_queue, .. } } = self;
        let ([rows, depth], [_, cols]) = (a.shape(), b.shape());
        let a = a.block(s, [0..rows, 0..depth], left);
        for js in cut(cols, MAX_COLS / 4, COLUMN_MULTIPLE) {
            let (width, padded) = (js.len(), packed_width(js.len()));
            let c = match &sink {
                Sink::Overwrite(c) | Sink::Accumulate(c) => c.cols(js.clone()),
                Sink::Epilogue(_) => View::new_mut(sums.floats(rows * padded), [rows, padded]).cols(0..width),
            };
            for left in (0..width).step_by(panel_width::<S>()) {
                let (data, c) =
                    (&data[(js.start + left) * depth..], c.cols(left..width.min(left + panel_width::<S>())));
                for ks in cut(depth, STREAMED_DEPTH * COLUMN_MULTIPLE / panel_width::<S>(), 1) {
                    let (panel, resume) = (Panels::Streamed { data, depth, rows: ks.clone() }, ks.start > 0);
                    multiply_group(
                        s,
                        a.cols(ks),
                        &panel,
                        c,
                        resume || matches!(sink, Sink::Accumulate(_)),
                        starts,
                        prefetch_queue,
                    );
                }
            }
            if let Sink::Epilogue(epilogue) = &mut sink {
                epilogue.apply(0..rows, js, c);
            }
        }
    }

    #[inline(never)]
    fn run_blocks<S: Simd>(self, s: S) {
        if let (RightOperand::PackedCold(data, _), false, ..=MAX_GROUP) =
            (self.b, self.a.is_transposed(), self.a.shape()[0])
        {
            return self.stream(s, data);
        }
        let Product { a, b, mut sink, scratch } = self;
        let ([rows, depth], [_, cols]) = (a.shape(), b.shape());
        let most = if a.is_transposed() { TRANSPOSED } else { PLAIN };
        let block_depth = cut(depth, most.depth, 1).next().map_or(0, |first| first.len());
        let block_cols = if block_depth * packed_width(cols) <= most.right {
            MAX_COLS
        } else {
            MAX_COLS.min(most.right / block_depth / COLUMN_MULTIPLE * COLUMN_MULTIPLE)
        };
        let keeps_sums = matches!(sink, Sink::Epilogue(_)) && depth > most.depth;
        let block_rows = if keeps_sums { PENDING_SUMS / block_cols / most.group * most.group } else { rows };

        for js in cut(cols, block_cols, COLUMN_MULTIPLE) {
            let (b, width) = (b.cols(js.clone()), packed_width(js.len()));
            for is in cut(rows, block_rows, TILE_ROWS) {
                for ks in cut(depth, most.depth, 1) {
                    let panels = Panels::new(s, b, ks.clone(), rows, &mut scratch.right);
                    for group in cut(is.len(), most.group, TILE_ROWS) {
                        let at = is.start + group.start..is.start + group.end;
                        let c = match &sink {
                            Sink::Overwrite(c) | Sink::Accumulate(c) => c.rows(at.clone()).cols(js.clone()),
                            Sink::Epilogue(_) => {
                                let held = if keeps_sums { group } else { 0..group.len() };
                                let sums = scratch.sums.floats(held.end * width);
                                View::new_mut(sums, [held.end, width]).rows(held).cols(0..js.len())
                            }
                        };
                        let left = a.block(s, [at.clone(), ks.clone()], &mut scratch.left);
                        if js.start == 0 {
                            a.expect([at.end..is.end.min(at.end + at.len()), ks.clone()], &mut scratch.prefetch_queue);
                        }
                        if let (Sink::Epilogue(epilogue), true) = (&sink, ks.end == depth) {
                            epilogue.prefetch(at.clone(), js.clone(), &mut scratch.prefetch_queue);
                        }
                        let resume = ks.start > 0 || matches!(sink, Sink::Accumulate(_));
                        multiply_group(s, left, &panels, c, resume, &mut scratch.starts, &mut scratch.prefetch_queue);
                        if let (Sink::Epilogue(epilogue), true) = (&mut sink, ks.end == depth) {
                            epilogue.apply(at, js.clone(), c);
                        }
                    }
                }
            }
        }
    }
}

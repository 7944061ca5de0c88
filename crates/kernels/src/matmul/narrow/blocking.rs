//! The outer loops of a narrow matmul.
//!
//! Converting the left operand costs more than reading the weights, so a group of rows is converted once and then meets
//! all the columns. The sums go to scratch memory in whole vectors, and from there to the sink.

use std::ops::Range;

use super::arithmetic::{Arithmetic, LeftForm};
use super::pack::round_and_pack;
use super::tile::{Strip, Sums};
use super::{Format, Matrix, PANEL};
use crate::matmul::blocking::split_evenly;
use crate::matmul::left::LeftOperand;
use crate::matmul::{COLUMN_MULTIPLE, Operand, PrefetchQueue, Scratch, Sink};
use crate::quantize::Encoding;
use crate::{AlignedBytes, ElementKind, Isa, View};

/// The rows that are converted at a time. The weights are read once for each such group.
const GROUP_ROWS: usize = 96;
/// A number of rows that fills the tiles of every inner loop.
const ROW_MULTIPLE: usize = 12;
/// The sums that a sink is given at a time, and the most columns among them.
const SINK_SUMS: usize = 24 * 1024;
const MAX_SINK_COLS: usize = 1024;
/// The largest block of a `bf16` matmul whose right operand is packed as it goes, or whose depth is too large for the
/// caches. Integer matmuls are never cut along the depth.
const BF16_BLOCK: [usize; 3] = [4 * GROUP_ROWS, 1024, 512];

/// The right operand of a narrow matmul.
#[derive(Clone, Copy)]
pub(in crate::matmul) enum Right<'a> {
    Packed(Matrix<'a>),
    /// Floats that may be rounded to `bf16`.
    Floats(Operand<'a>),
}

/// Computes a matmul whose shapes agree and whose result is not empty. Returns `false`, having done nothing, if the f32
/// kernel is the better one for it.
pub(in crate::matmul) fn multiply(
    isa: Isa,
    a: LeftOperand<'_>,
    b: Right<'_>,
    sink: &mut Sink<'_, '_>,
    scratch: &mut Scratch,
) -> bool {
    let [rows, depth] = a.shape();
    let (cols, arithmetic) = match b {
        Right::Packed(matrix) => (matrix.shape[1], Arithmetic::choose(isa, matrix, rows)),
        Right::Floats(operand) => (operand.shape()[1], Arithmetic::for_bf16(isa)),
    };
    let Some(arithmetic) = arithmetic else { return false };
    let takes_bytes = matches!(arithmetic.left, LeftForm::Bytes { .. });
    assert_eq!(a.kind(), if takes_bytes { ElementKind::U8 } else { ElementKind::F32 }, "the operands do not match");

    let may_cut = matches!(arithmetic.left, LeftForm::Bf16) && (rows > ROW_MULTIPLE || matches!(b, Right::Floats(_)));
    let is_cut = may_cut && depth > BF16_BLOCK[1];
    let [max_rows, max_depth, max_cols] = match b {
        _ if is_cut => BF16_BLOCK,
        Right::Floats(_) => [rows, depth, BF16_BLOCK[2]],
        Right::Packed(_) => [rows, depth, cols],
    };
    let Scratch { left, right, sums, narrow_left, row, prefetch_queue, .. } = scratch;
    for block_cols in split_evenly(cols, max_cols, COLUMN_MULTIPLE) {
        for block_rows in split_evenly(rows, max_rows, ROW_MULTIPLE) {
            for depths in split_evenly(depth, max_depth, 2) {
                let (weights, first_line) = match b {
                    Right::Packed(matrix) => (matrix.cols(block_cols.clone()), depths.start / 2),
                    Right::Floats(operand) => {
                        (round_and_pack(isa, operand.rows(depths.clone()).cols(block_cols.clone()), right, row), 0)
                    }
                };
                for group in split_evenly(block_rows.len(), GROUP_ROWS, ROW_MULTIPLE) {
                    let own_rows = block_rows.start + group.start..block_rows.start + group.end;
                    let converted = Converted::new(isa, a, arithmetic, [&own_rows, &depths], narrow_left, [left, row]);
                    let max_cols = (SINK_SUMS / group.len() / COLUMN_MULTIPLE * COLUMN_MULTIPLE).min(MAX_SINK_COLS);
                    for piece in split_evenly(block_cols.len(), max_cols, COLUMN_MULTIPLE) {
                        // Between two blocks of the depth, the sums of the whole block stay in scratch.
                        let stride =
                            if is_cut { block_cols.len() } else { piece.len() }.next_multiple_of(COLUMN_MULTIPLE);
                        let (held_rows, first) = if is_cut {
                            (block_rows.len(), group.start * stride + piece.start)
                        } else {
                            (group.len(), 0)
                        };
                        let sums = &mut sums.words(held_rows * stride)[first..];
                        let own_cols = block_cols.start + piece.start..block_cols.start + piece.end;
                        if depths.end == depth {
                            sink.prefetch(own_rows.clone(), own_cols.clone(), prefetch_queue);
                        }
                        if piece.end == block_cols.len() {
                            let next_rows = own_rows.end..block_rows.end.min(own_rows.end + group.len());
                            a.prefetch(next_rows, depths.clone(), prefetch_queue);
                        }
                        converted.multiply(weights.cols(piece.clone()), first_line, sums, stride, prefetch_queue);
                        if depths.end == depth {
                            let sums = View::strided(bytemuck::cast_slice(sums), [group.len(), piece.len()], stride);
                            let kind = if takes_bytes { ElementKind::I32 } else { ElementKind::F32 };
                            sink.consume(own_rows.clone(), own_cols, sums.reinterpreted(kind));
                        }
                    }
                }
            }
        }
    }
    true
}

/// A group of left rows in the form that an inner loop reads.
struct Converted<'a> {
    arithmetic: Arithmetic,
    rows: usize,
    /// The range of the depth that it has.
    depths: Range<usize>,
    words: &'a [u32],
    stride: usize,
}

impl<'a> Converted<'a> {
    fn new(
        isa: Isa,
        a: LeftOperand<'_>,
        arithmetic: Arithmetic,
        [rows, depths]: [&Range<usize>; 2],
        memory: &'a mut AlignedBytes,
        [block_scratch, row_scratch]: [&mut AlignedBytes; 2],
    ) -> Self {
        /// The rows that are copied at a time, if they cannot be read in place.
        const COPIED_ROWS: usize = 32;

        // An odd number of cache lines keeps the rows of a tile in different sets of the cache.
        let stride = (arithmetic.left.row_words(depths.len()).div_ceil(PANEL) | 1) * PANEL;
        let words = memory.words(rows.len() * stride);
        for (top, out) in rows.clone().step_by(COPIED_ROWS).zip(words.chunks_mut(COPIED_ROWS * stride)) {
            let own = top..rows.end.min(top + COPIED_ROWS);
            let block = a.row_major_block(isa, own, depths.clone(), block_scratch, row_scratch);
            arithmetic.left.convert(isa, block, out, stride, row_scratch);
        }
        Self { arithmetic, rows: rows.len(), depths: depths.clone(), words, stride }
    }

    /// Multiplies these rows by the lines of `weights` from `first_line` on. Unless they start the depth, the products are
    /// added to `sums`.
    fn multiply(
        &self,
        weights: Matrix<'_>,
        first_line: usize,
        sums: &mut [u32],
        sums_stride: usize,
        queue: &mut PrefetchQueue,
    ) {
        /// How many lines ahead a single row prefetches.
        const NEAR_LINES: usize = 8;

        let Arithmetic { left, widest, narrowest, one_row } = self.arithmetic;
        let widest = if self.rows == 1 { one_row } else { widest };
        // A single row does next to nothing with each weight, unless it has to unpack 4 bits. So it only keeps ahead within its
        // own panels, where other strips have the time to fetch all the next ones.
        let prefetches_near = self.rows == 1
            && matches!(weights.format, Format::F16 | Format::Bf16 | Format::Bytes | Format::Encoded(Encoding::Int8));
        let (kind, steps) = left.sums_and_steps(self.depths.len());
        let kind = if self.depths.start > 0 { Sums::MoreFloats } else { kind };
        let panels = weights.shape[1].div_ceil(PANEL);
        assert!(first_line + weights.format.column_words(self.depths.len()) <= weights.column_words());
        assert!((self.rows - 1) * sums_stride + weights.shape[1].next_multiple_of(COLUMN_MULTIPLE) <= sums.len());
        for first in (0..panels).step_by(widest.0) {
            let line_of = |panel: usize| {
                weights.words.as_ptr().wrapping_add((panel * weights.column_words() + first_line) * PANEL)
            };
            let strip = Strip {
                kind,
                rows: self.rows,
                steps,
                left: self.words.as_ptr(),
                left_stride: self.stride,
                panels: std::array::from_fn(|index| line_of((first + index).min(panels - 1))),
                prefetched: if prefetches_near {
                    line_of(first).wrapping_add(NEAR_LINES * PANEL)
                } else {
                    line_of(first + widest.0)
                },
                panel_words: weights.column_words() * PANEL,
                sums: sums[first * PANEL..].as_mut_ptr(),
                sums_stride,
            };
            let (_, run) = if panels - first <= narrowest.0 { narrowest } else { widest };
            // SAFETY: the arithmetic was chosen for this CPU and for the format of these weights, and the rows were
            // converted for it. The assertions cover the lines of each panel, and the sums of the widest tile.
            unsafe { run(&strip, queue) };
        }
    }
}

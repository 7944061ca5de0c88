//! Cache blocking: the outer loops of a matmul, which split it into blocks for the macrokernel.

use std::ops::Range;

use super::left::LeftOperand;
use super::macrokernel::{MAX_GROUP_ROWS, Panels, Prefetch, multiply_group};
use super::microkernel::{TILE_ROWS, panel_width_of};
use super::narrow::{self, Right};
use super::{COLUMN_MULTIPLE, Operand, RightOperand, Scratch, Sink, packed_width};
use crate::quantize::BLOCK;
use crate::window::Im2col;
use crate::{Isa, View};

/// Upper limits on the size of a block.
struct BlockSizes {
    /// The depth of a block (KC in BLIS).
    depth: usize,
    /// The floats in a block of the right operand, which stays in L2 while all rows are multiplied by it.
    right_floats: usize,
    /// The rows of the left operand that are multiplied by one panel before the next panel is read.
    group_rows: usize,
}

/// The limits for a row-major left operand.
const ROW_MAJOR: BlockSizes = BlockSizes { depth: 512, right_floats: 96 * 1024, group_rows: 8 * TILE_ROWS };
/// The limits for a transposed left operand. It is copied group by group, and the copy should stay in L1.
const TRANSPOSED: BlockSizes = BlockSizes { depth: 192, right_floats: 72 * 1024, group_rows: 4 * TILE_ROWS };
/// The maximum number of columns in a block.
const MAX_COLS: usize = 1024;
/// How many floats of a cold right operand are prefetched while as many before them are being used.
const STREAMED_FLOATS: usize = 8 * 1024;

pub(super) const LEFT_SCRATCH_FLOATS: usize = ROW_MAJOR.group_rows * Im2col::padded_stride(ROW_MAJOR.depth);
pub(super) const RIGHT_SCRATCH_FLOATS: usize = ROW_MAJOR.right_floats;
/// With an epilogue there is no result matrix, so partial sums wait in scratch between depth blocks.
pub(super) const SUMS_SCRATCH_FLOATS: usize = 192 * 1024;

/// Splits `0..len` into the fewest near-equal ranges of at most `max_len`, with boundaries at
/// multiples of `multiple`. If `len` is zero, there is one empty range.
#[inline]
pub(super) fn split_evenly(len: usize, max_len: usize, multiple: usize) -> impl Iterator<Item = Range<usize>> {
    let size = if len <= max_len { len } else { len.div_ceil(len.div_ceil(max_len)).next_multiple_of(multiple) };
    let mut next = Some(0);
    std::iter::from_fn(move || {
        let start = next?;
        let end = len.min(start + size);
        next = (end < len).then_some(end);
        Some(start..end)
    })
}

/// Whether [`multiply_one_block`] can multiply `a` by a packed matrix with `cols` columns.
#[inline]
pub(super) fn fits_one_block(a: Operand<'_>, cols: usize) -> bool {
    let [rows, depth] = a.shape();
    !a.transposed && rows <= ROW_MAJOR.group_rows && depth <= ROW_MAJOR.depth && cols <= MAX_COLS
}

/// A fast path for small matmuls with prepacked weights. Most matmuls in the time steps of a loop are
/// of this kind, and the overhead of the blocking loops would be significant for them.
#[inline]
pub(super) fn multiply_one_block(
    isa: Isa,
    a: Operand<'_>,
    packed: &[f32],
    cols: usize,
    sink: Sink<'_, '_>,
    scratch: &mut Scratch,
) {
    let [rows, depth] = a.shape();
    let panels = Panels::Packed { data: packed, depth, rows: 0..depth, prefetch: Prefetch::Nothing };
    let Scratch { sums, row_pointers, prefetch_queue, .. } = scratch;
    match sink {
        Sink::Overwrite(c) | Sink::Accumulate(c) => {
            multiply_group(isa, a, &panels, c, matches!(sink, Sink::Accumulate(_)), row_pointers, prefetch_queue);
        }
        Sink::Epilogue(epilogue) => {
            let stride = packed_width(cols);
            let c = View::new_mut(sums.floats(rows * stride), [rows, stride]).cols(0..cols);
            multiply_group(isa, a, &panels, c, false, row_pointers, prefetch_queue);
            epilogue.apply(0..rows, 0..cols, c);
        }
    }
}

/// Computes a matmul whose shapes agree and whose result is not empty.
pub(super) fn multiply(
    isa: Isa,
    a: LeftOperand<'_>,
    b: RightOperand<'_>,
    mut sink: Sink<'_, '_>,
    scratch: &mut Scratch,
) {
    let [rows, _] = a.shape();
    match b {
        RightOperand::Narrow(b) if narrow::multiply(isa, a, Right::Packed(b), &mut sink, scratch) => {}
        RightOperand::AllowingBf16(b) if narrow::multiply(isa, a, Right::Floats(b), &mut sink, scratch) => {}
        RightOperand::PackedCold(packed, [_, cols]) if !a.is_transposed() && rows <= MAX_GROUP_ROWS => {
            multiply_streaming(isa, a, packed, cols, sink, scratch);
        }
        _ => multiply_blocked(isa, a, b, sink, scratch),
    }
}

/// Multiplies a single group of rows by a packed matrix that is not in cache.
///
/// There is so little arithmetic per weight that memory is the bottleneck. The weights are therefore
/// read in the order of their addresses, and prefetched.
fn multiply_streaming(
    isa: Isa,
    a: LeftOperand<'_>,
    packed: &[f32],
    cols: usize,
    mut sink: Sink<'_, '_>,
    scratch: &mut Scratch,
) {
    let Scratch { left, sums, row_pointers, prefetch_queue, .. } = scratch;
    let [rows, depth] = a.shape();
    let a = a.block(isa, 0..rows, 0..depth, left);
    let panel_width = panel_width_of(isa);
    let max_depth = STREAMED_FLOATS / panel_width;
    for block_cols in split_evenly(cols, MAX_COLS / 4, COLUMN_MULTIPLE) {
        let width = block_cols.len();
        let c = match &sink {
            Sink::Overwrite(c) | Sink::Accumulate(c) => c.cols(block_cols.clone()),
            Sink::Epilogue(_) => {
                let stride = packed_width(width);
                View::new_mut(sums.floats(rows * stride), [rows, stride]).cols(0..width)
            }
        };
        for first_col in (0..width).step_by(panel_width) {
            let data = &packed[(block_cols.start + first_col) * depth..];
            let c = c.cols(first_col..width.min(first_col + panel_width));
            for depths in split_evenly(depth, max_depth, 1) {
                let panel = Panels::Packed { data, depth, rows: depths.clone(), prefetch: Prefetch::Following };
                let accumulate = depths.start > 0 || matches!(sink, Sink::Accumulate(_));
                multiply_group(isa, a.cols(depths), &panel, c, accumulate, row_pointers, prefetch_queue);
            }
        }
        if let Sink::Epilogue(epilogue) = &mut sink {
            epilogue.apply(0..rows, block_cols, c);
        }
    }
}

/// The general case. From the outside in, it loops over blocks of columns, blocks of rows, blocks of
/// the depth, and groups of rows.
fn multiply_blocked(isa: Isa, a: LeftOperand<'_>, b: RightOperand<'_>, mut sink: Sink<'_, '_>, scratch: &mut Scratch) {
    let Scratch { left, right, sums, row_pointers, prefetch_queue, .. } = scratch;
    let [rows, depth] = a.shape();
    let [_, cols] = b.shape();
    let limits = if a.is_transposed() { TRANSPOSED } else { ROW_MAJOR };
    let depth_multiple = if let RightOperand::Narrow(_) = b { BLOCK } else { 1 };
    let block_depth = split_evenly(depth, limits.depth, depth_multiple).next().map_or(0, |first| first.len());
    let max_cols = if block_depth * packed_width(cols) <= limits.right_floats {
        MAX_COLS
    } else {
        MAX_COLS.min(limits.right_floats / block_depth / COLUMN_MULTIPLE * COLUMN_MULTIPLE)
    };
    // Weights that are widened for only a few rows should not leave the nearest caches before they are read.
    let max_cols = if depth_multiple > 1 && rows <= MAX_GROUP_ROWS { COLUMN_MULTIPLE } else { max_cols };
    // The rows only need blocking when their partial sums must fit in scratch.
    let keeps_partial_sums = matches!(sink, Sink::Epilogue(_)) && depth > limits.depth;
    let max_rows =
        if keeps_partial_sums { SUMS_SCRATCH_FLOATS / max_cols / limits.group_rows * limits.group_rows } else { rows };

    for block_cols in split_evenly(cols, max_cols, COLUMN_MULTIPLE) {
        let b = b.cols(block_cols.clone());
        let sums_stride = packed_width(block_cols.len());
        for block_rows in split_evenly(rows, max_rows, TILE_ROWS) {
            for depths in split_evenly(depth, limits.depth, depth_multiple) {
                let panels = Panels::new(isa, b, depths.clone(), rows, right);
                let accumulate = depths.start > 0 || matches!(sink, Sink::Accumulate(_));
                let completes_sums = depths.end == depth;
                for group in split_evenly(block_rows.len(), limits.group_rows, TILE_ROWS) {
                    let group_rows = block_rows.start + group.start..block_rows.start + group.end;
                    let c = match &sink {
                        Sink::Overwrite(c) | Sink::Accumulate(c) => c.rows(group_rows.clone()).cols(block_cols.clone()),
                        Sink::Epilogue(_) => {
                            let sums_rows = if keeps_partial_sums { group } else { 0..group.len() };
                            let sums = sums.floats(sums_rows.end * sums_stride);
                            View::new_mut(sums, [sums_rows.end, sums_stride]).rows(sums_rows).cols(0..block_cols.len())
                        }
                    };
                    let a_block = a.block(isa, group_rows.clone(), depths.clone(), left);
                    if block_cols.start == 0 {
                        let next_rows = group_rows.end..block_rows.end.min(group_rows.end + group_rows.len());
                        a.prefetch(next_rows, depths.clone(), prefetch_queue);
                    }
                    if completes_sums && let Sink::Epilogue(epilogue) = &sink {
                        epilogue.prefetch(group_rows.clone(), block_cols.clone(), prefetch_queue);
                    }
                    multiply_group(isa, a_block, &panels, c, accumulate, row_pointers, prefetch_queue);
                    if completes_sums && let Sink::Epilogue(epilogue) = &mut sink {
                        epilogue.apply(group_rows, block_cols.clone(), c);
                    }
                }
            }
        }
    }
}

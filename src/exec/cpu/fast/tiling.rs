//! Dividing the product of a matmul between threads, in both of its dimensions.
//!
//! The parts form *bands* of columns, and those of one band divide its rows. Every band reads the whole left operand,
//! and every part reads its band of the right one, and packs that unless it is packed already. So the best number of
//! bands follows from what those cost.

use std::ops::Range;

use rillgraph_kernels::matmul::narrow::Format;
use rillgraph_kernels::matmul::{COLUMN_MULTIPLE, ROW_MULTIPLE, packed_width};

use crate::exec::compile::MatmulArgs;
use crate::exec::cpu::frame::Frame;
use crate::exec::cpu::part::Part;
use crate::ir::ops::{RightLayout, has_fast_kernels};

// Each of these is the cost for one element of an operand, in multiply-adds.
const READ_LEFT: usize = 6;
/// A left operand that is transposed, or is an im2col matrix, is copied block by block.
const COPY_LEFT: usize = 16;
/// One that meets quantised weights is rotated and rounded.
const QUANTIZE_LEFT: usize = 32;
const READ_RIGHT: usize = 6;
const PACK_RIGHT: usize = 16;

/// The most memory that a matmul may use to pack its right operand once for all parts.
const MAX_SHARED_BYTES: usize = 8 << 20;

/// Some rows and columns of a matmul's product.
#[derive(Clone)]
pub(super) struct OutputBlock {
    pub(super) rows: Range<usize>,
    pub(super) cols: Range<usize>,
}

/// What decides how a product is best divided.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub(super) rows: usize,
    pub(super) cols: usize,
    /// What each band spends on an element of the left operand.
    pub(super) left_cost: usize,
    pub(super) is_packed: bool,
}

impl Tiling {
    #[inline]
    pub(super) fn of(frame: &Frame, args: &MatmulArgs) -> Self {
        Self {
            rows: frame[args.rows],
            cols: frame[args.cols],
            left_cost: match args.layout.right {
                RightLayout::Narrow(Format::Encoded(_), _) => QUANTIZE_LEFT,
                _ if args.layout.transpose_left || args.layout.allows_bf16 || args.im2col.is_some() => COPY_LEFT,
                _ => READ_LEFT,
            },
            is_packed: args.layout.is_prepacked(),
        }
    }

    fn col_multiple(self) -> usize {
        if self.is_packed { COLUMN_MULTIPLE } else { packed_width(1) }
    }

    /// The cost of the largest part for each unit of depth, and the number of bands, for the best way to divide.
    fn best(self, parts: usize) -> (usize, usize) {
        let right = if self.is_packed { READ_RIGHT } else { PACK_RIGHT };
        let largest =
            |len: usize, shares: usize, multiple: usize| len.min(len.div_ceil(shares).next_multiple_of(multiple));
        let cost = |bands: usize| {
            let (rows, cols) =
                (largest(self.rows, parts / bands, ROW_MULTIPLE), largest(self.cols, bands, self.col_multiple()));
            rows * cols + rows * self.left_cost + cols * right
        };
        (1..=parts).map(|bands| (cost(bands), bands)).min().unwrap_or((0, 1))
    }

    /// The block that a part computes.
    #[inline]
    pub(super) fn block_of(self, part: Part) -> OutputBlock {
        let (row_part, col_part) = match part.count {
            1 => return OutputBlock { rows: 0..self.rows, cols: 0..self.cols },
            parts => match self.best(parts).1 {
                1 => (part, Part::WHOLE),
                bands if bands == parts => (Part::WHOLE, part),
                bands => {
                    // The first bands have one more part each, if the parts do not divide evenly.
                    let band = part.index % bands;
                    (Part::even(part.index / bands, (parts - band).div_ceil(bands)), Part::even(band, bands))
                }
            },
        };
        OutputBlock {
            rows: row_part.share_of(self.rows, ROW_MULTIPLE),
            cols: col_part.share_of(self.cols, self.col_multiple()),
        }
    }
}

/// The size of a matmul's packed right operand, if its parts had better pack that together in a stage of their own,
/// which costs `stage_cost` more.
pub(crate) fn shared_packing_bytes(frame: &Frame, args: &MatmulArgs, parts: usize, stage_cost: usize) -> Option<usize> {
    let tiling = Tiling::of(frame, args);
    let is_winograd = args.im2col.as_ref().is_some_and(|im2col| im2col.is_winograd);
    let is_plain_f32 = has_fast_kernels(args.dtype) && !args.layout.allows_bf16;
    if parts <= 2 || tiling.is_packed || is_winograd || frame[args.batch] != 1 || !is_plain_f32 {
        return None;
    }
    let depth = frame[args.depth];
    let bytes = depth
        .checked_mul(packed_width(tiling.cols) * size_of::<f32>())
        .filter(|bytes| (1..=MAX_SHARED_BYTES).contains(bytes))?;
    let together = Tiling { is_packed: true, ..tiling }.best(parts).0 + PACK_RIGHT * tiling.cols.div_ceil(parts);
    // A multiply-add is two units of cost.
    (2 * depth * tiling.best(parts).0.saturating_sub(together) > stage_cost).then_some(bytes)
}

//! The f32 matrix product.
//!
//! Each element of the result is one chain of multiply-adds in ascending depth, whichever tile,
//! block or call computes it. So a product may be split by rows or columns at no cost in bits.

mod ahead;
mod blocks;
mod group;
mod left;
mod pack;
mod tile;
pub mod winograd;

use std::ops::Range;

pub use ahead::PrefetchQueue;
pub use left::Im2colRows;
pub use pack::{pack, packed_width};

use crate::{AlignedBytes, ElementKind, Isa, View};

/// A packed operand can be cut at multiples of this many columns.
pub const COLUMN_MULTIPLE: usize = 64;
/// Cutting a product at multiples of this many rows leaves every tile full.
pub const ROW_MULTIPLE: usize = tile::TILE_ROWS;

/// A matrix of floats, or its transpose.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    view: View<'a>,
    transposed: bool,
}

impl<'a> Operand<'a> {
    /// Only a left operand that is not transposed may have picked rows.
    #[inline]
    pub fn new(view: View<'a>, transposed: bool) -> Self {
        assert_eq!(view.kind, ElementKind::F32, "products are of floats");
        Self { view, transposed }
    }

    /// The numbers of rows and columns, after any transposition.
    #[inline]
    pub fn shape(self) -> [usize; 2] {
        let [rows, cols] = self.view.shape();
        if self.transposed { [cols, rows] } else { [rows, cols] }
    }

    /// A range of the rows.
    #[inline]
    pub fn rows(self, range: Range<usize>) -> Self {
        let view = if self.transposed { self.view.cols(range) } else { self.view.rows(range) };
        Self { view, ..self }
    }

    /// A range of the columns.
    #[inline]
    pub fn cols(self, range: Range<usize>) -> Self {
        let view = if self.transposed { self.view.rows(range) } else { self.view.cols(range) };
        Self { view, ..self }
    }
}

/// The right operand of a product.
#[derive(Clone, Copy, Debug)]
pub enum RightOperand<'a> {
    /// Packed during the call, or read in place if few rows use it.
    Unpacked(Operand<'a>),
    /// The output of [`pack`], and the shape of what was packed.
    Packed(&'a [f32], [usize; 2]),
    /// Likewise, but unlikely to be in cache.
    PackedCold(&'a [f32], [usize; 2]),
}

impl RightOperand<'_> {
    #[inline]
    fn shape(self) -> [usize; 2] {
        match self {
            RightOperand::Unpacked(operand) => operand.shape(),
            RightOperand::Packed(_, shape) | RightOperand::PackedCold(_, shape) => shape,
        }
    }

    /// A range of the columns, which starts at a multiple of [`COLUMN_MULTIPLE`] and ends at one or
    /// at the last column.
    #[inline]
    pub fn cols(self, range: Range<usize>) -> Self {
        match self {
            RightOperand::Unpacked(operand) => RightOperand::Unpacked(operand.cols(range)),
            RightOperand::Packed(data, [depth, _]) => {
                RightOperand::Packed(&data[range.start * depth..], [depth, range.len()])
            }
            RightOperand::PackedCold(data, [depth, _]) => {
                RightOperand::PackedCold(&data[range.start * depth..], [depth, range.len()])
            }
        }
    }
}

/// Where a product goes.
pub enum Sink<'a, 'f> {
    /// Into a matrix.
    Overwrite(View<'a>),
    /// Onto what a matrix holds, which starts each chain of multiply-adds.
    Accumulate(View<'a>),
    /// To an epilogue, block by block while each is in cache.
    Epilogue(&'f mut dyn Epilogue),
}

/// What is done with the blocks of a product, each of which is given as its rows and columns.
pub trait Epilogue {
    /// Says what memory a block will need, before it is computed.
    fn prefetch(&self, rows: Range<usize>, cols: Range<usize>, prefetch_queue: &mut PrefetchQueue);

    /// Takes a block's sums.
    fn apply(&mut self, rows: Range<usize>, cols: Range<usize>, sums: View<'_>);
}

/// Working memory for one thread's products.
pub struct Scratch {
    left: AlignedBytes,
    right: AlignedBytes,
    sums: AlignedBytes,
    starts: group::Starts,
    /// What the next products fetch while they compute.
    pub prefetch_queue: PrefetchQueue,
}

impl Default for Scratch {
    /// Reserves all that a product of matrices needs; pages cost memory only once they are used.
    fn default() -> Self {
        let [left, right, sums] = blocks::SCRATCH.map(|n| AlignedBytes::zeroed(n * size_of::<f32>()));
        Self { left, right, sums, starts: Default::default(), prefetch_queue: PrefetchQueue::default() }
    }
}

/// Computes `a · b`.
///
/// # Panics
/// If the shapes disagree, or the sink is not writable.
pub fn matmul(isa: Isa, a: Operand<'_>, b: RightOperand<'_>, sink: Sink<'_, '_>, scratch: &mut Scratch) {
    if has_work(a.shape(), b, &sink) {
        isa.select(blocks::Product { a, b, sink, scratch });
    }
}

/// Like [`matmul`], for a convolution.
pub fn matmul_im2col(isa: Isa, a: Im2colRows<'_>, b: RightOperand<'_>, sink: Sink<'_, '_>, scratch: &mut Scratch) {
    if has_work(a.shape, b, &sink) {
        isa.select(blocks::Product { a, b, sink, scratch });
    }
}

/// Checks the shapes too.
#[inline(always)]
fn has_work([rows, depth]: [usize; 2], b: RightOperand<'_>, sink: &Sink<'_, '_>) -> bool {
    let [b_depth, cols] = b.shape();
    assert_eq!(depth, b_depth, "the operands have different depths");
    if let Sink::Overwrite(c) | Sink::Accumulate(c) = sink {
        assert!(c.writable && c.kind == ElementKind::F32 && c.shape() == [rows, cols], "unfit result");
    }
    rows > 0 && cols > 0
}

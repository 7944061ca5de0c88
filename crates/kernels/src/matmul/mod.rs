//! Matrix multiplication in f32 (GEMM). [`narrow`] has the kernels for weights of fewer bits.
//!
//! The structure follows BLIS. `blocking` splits a matmul into blocks that fit the caches, `pack`
//! copies the right operand into *panels* of a few columns, `macrokernel` loops over the panels of
//! a block, and `microkernel` computes one *tile* of the result in registers. Unlike in BLIS, a
//! row-major left operand is read in place. The *depth* is the contracted dimension, usually called K.
//!
//! Each element of the result is one chain of multiply-adds in ascending depth, whichever tile,
//! block or call computes it. Splitting a matmul by rows or columns therefore changes no bits.

mod blocking;
mod left;
mod macrokernel;
mod microkernel;
pub mod narrow;
mod pack;
mod prefetch;
pub mod typed;
pub mod winograd;

use std::ops::Range;

pub use left::Im2colRows;
pub use pack::{pack, pack_rows, packed_width, unpack};
pub use prefetch::PrefetchQueue;

use self::left::LeftOperand;
pub(crate) use self::macrokernel::{PackedRows, Prefetch};
pub(crate) use self::microkernel::panel_width_of;
use crate::{AlignedBytes, ElementKind, Isa, View};

/// A packed operand can be split at multiples of this many columns.
pub const COLUMN_MULTIPLE: usize = 64;
/// Splitting a matmul at multiples of this many rows leaves every tile full.
pub const ROW_MULTIPLE: usize = microkernel::TILE_ROWS;

/// A matrix of floats, or its transpose.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    view: View<'a>,
    transposed: bool,
}

impl<'a> Operand<'a> {
    /// Wraps a view. It may have indexed rows only if it is a left operand and is not transposed.
    #[inline]
    pub fn new(view: View<'a>, transposed: bool) -> Self {
        assert_eq!(view.kind, ElementKind::F32, "the operands of a matmul must be floats");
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

/// The right operand of a matmul.
#[derive(Clone, Copy, Debug)]
pub enum RightOperand<'a> {
    /// A matrix that is packed during the call, or read in place if the left operand has few rows.
    Unpacked(Operand<'a>),
    /// The output of [`pack()`], and the shape of the matrix that was packed.
    Packed(&'a [f32], [usize; 2]),
    /// The same as `Packed`, with a hint that the data is probably not in cache.
    PackedCold(&'a [f32], [usize; 2]),
    /// Prepacked weights of fewer than 32 bits.
    Narrow(narrow::Matrix<'a>),
    /// The same as `Unpacked`, but both operands are rounded to `bf16` if the CPU has instructions for that.
    AllowingBf16(Operand<'a>),
}

impl RightOperand<'_> {
    #[inline]
    fn shape(self) -> [usize; 2] {
        match self {
            Self::Unpacked(operand) | Self::AllowingBf16(operand) => operand.shape(),
            Self::Narrow(matrix) => matrix.shape,
            Self::Packed(_, shape) | Self::PackedCold(_, shape) => shape,
        }
    }

    /// A range of the columns, which starts at a multiple of [`COLUMN_MULTIPLE`] and ends at one or
    /// at the last column.
    #[inline]
    pub fn cols(self, range: Range<usize>) -> Self {
        match self {
            Self::Unpacked(operand) => Self::Unpacked(operand.cols(range)),
            Self::AllowingBf16(operand) => Self::AllowingBf16(operand.cols(range)),
            Self::Narrow(matrix) => Self::Narrow(matrix.cols(range)),
            Self::Packed(data, [depth, _]) => Self::Packed(&data[range.start * depth..], [depth, range.len()]),
            Self::PackedCold(data, [depth, _]) => Self::PackedCold(&data[range.start * depth..], [depth, range.len()]),
        }
    }
}

/// Where the result of a matmul goes.
pub enum Sink<'a, 'f> {
    /// The result replaces the contents of a matrix.
    Overwrite(View<'a>),
    /// The result is added to a matrix. Each chain of multiply-adds starts from the existing element. Narrow matmuls
    /// cannot do this.
    Accumulate(View<'a>),
    /// The result is passed to an epilogue, one block at a time while that block is in cache.
    Epilogue(&'f mut dyn Epilogue),
}

impl Sink<'_, '_> {
    /// Queues the memory that these rows and columns of the result will need.
    fn prefetch(&self, rows: Range<usize>, cols: Range<usize>, queue: &mut PrefetchQueue) {
        match self {
            Self::Overwrite(c) | Self::Accumulate(c) => queue.push(c.rows(rows).cols(cols)),
            Self::Epilogue(epilogue) => epilogue.prefetch(rows, cols, queue),
        }
    }

    /// Takes these rows and columns of the result from scratch memory.
    fn consume(&mut self, rows: Range<usize>, cols: Range<usize>, sums: View<'_>) {
        match self {
            Self::Overwrite(c) => c.rows(rows).cols(cols).copy_from(sums),
            Self::Accumulate(_) => panic!("a narrow matmul cannot accumulate"),
            Self::Epilogue(epilogue) => epilogue.apply(rows, cols, sums),
        }
    }
}

/// A computation that is fused onto the end of a matmul, and consumes its result block by block.
pub trait Epilogue {
    /// Queues the memory that [`apply`](Self::apply) will need for these rows and columns of the
    /// result. It is prefetched while the block is being computed.
    fn prefetch(&self, rows: Range<usize>, cols: Range<usize>, prefetch_queue: &mut PrefetchQueue);

    /// Consumes `sums`, which holds these rows and columns of the result.
    fn apply(&mut self, rows: Range<usize>, cols: Range<usize>, sums: View<'_>);
}

/// Working memory for one thread's matmuls.
pub struct Scratch {
    /// A copy of a block of the left operand.
    left: AlignedBytes,
    /// A packed block of the right operand.
    right: AlignedBytes,
    /// The results that an epilogue has yet to consume.
    sums: AlignedBytes,
    /// A group of left rows as a narrow matmul reads them, and one row on its way there. These grow as needed.
    narrow_left: AlignedBytes,
    row: AlignedBytes,
    row_pointers: macrokernel::RowPointers,
    /// The memory that the next matmuls prefetch while they compute.
    pub prefetch_queue: PrefetchQueue,
}

impl Default for Scratch {
    /// Reserves all that a matmul in f32 can need. The pages cost physical memory only once they are used.
    fn default() -> Self {
        let buffer = |floats: usize| AlignedBytes::zeroed(floats * size_of::<f32>());
        Self {
            left: buffer(blocking::LEFT_SCRATCH_FLOATS),
            right: buffer(blocking::RIGHT_SCRATCH_FLOATS),
            sums: buffer(blocking::SUMS_SCRATCH_FLOATS),
            narrow_left: AlignedBytes::default(),
            row: AlignedBytes::default(),
            row_pointers: Default::default(),
            prefetch_queue: PrefetchQueue::default(),
        }
    }
}

/// Computes `a · b`.
///
/// # Panics
/// If the shapes disagree, or the sink is not writable.
pub fn matmul(isa: Isa, a: Operand<'_>, b: RightOperand<'_>, sink: Sink<'_, '_>, scratch: &mut Scratch) {
    let [rows, cols] = check_shapes(a.shape(), b, &sink, ElementKind::F32);
    if rows == 0 || cols == 0 {
        return;
    }
    match b {
        RightOperand::Packed(packed, _) if blocking::fits_one_block(a, cols) => {
            blocking::multiply_one_block(isa, a, packed, cols, sink, scratch);
        }
        _ => blocking::multiply(isa, LeftOperand::Matrix(a), b, sink, scratch),
    }
}

/// Computes `a · b`, where `a` is part of the im2col matrix of a convolution.
///
/// # Panics
/// If the shapes disagree, or the sink is not writable.
pub fn matmul_im2col(isa: Isa, a: Im2colRows<'_>, b: RightOperand<'_>, sink: Sink<'_, '_>, scratch: &mut Scratch) {
    let [rows, cols] = check_shapes(a.shape, b, &sink, ElementKind::F32);
    if rows > 0 && cols > 0 {
        blocking::multiply(isa, LeftOperand::Im2col(a), b, sink, scratch);
    }
}

/// Computes `a · b` exactly, for unsigned bytes and weights that are [signed ones](narrow::Format::Bytes). The result is
/// of `i32`, which wraps around.
///
/// # Panics
/// If the shapes or the kinds disagree, or the sink is not writable.
pub fn matmul_bytes(isa: Isa, a: View<'_>, b: narrow::Matrix<'_>, mut sink: Sink<'_, '_>, scratch: &mut Scratch) {
    let [rows, cols] = check_shapes(a.shape(), RightOperand::Narrow(b), &sink, ElementKind::I32);
    if rows > 0 && cols > 0 {
        let a = LeftOperand::Matrix(Operand { view: a, transposed: false });
        assert!(narrow::multiply(isa, a, narrow::Right::Packed(b), &mut sink, scratch), "the weights are not bytes");
    }
}

/// Checks that the operands and the sink fit together, and returns the shape of the result.
#[inline]
fn check_shapes(a_shape: [usize; 2], b: RightOperand<'_>, sink: &Sink<'_, '_>, kind: ElementKind) -> [usize; 2] {
    let [rows, depth] = a_shape;
    let [b_depth, cols] = b.shape();
    assert_eq!(depth, b_depth, "the operands have different depths");
    if let Sink::Overwrite(c) | Sink::Accumulate(c) = sink {
        assert!(
            c.writable && c.kind == kind && c.shape() == [rows, cols],
            "the result must be a writable matrix with the right kind and shape"
        );
    }
    [rows, cols]
}

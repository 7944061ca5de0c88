//! The left operand of a matmul, which is either a stored matrix or the im2col matrix of some images.

use std::ops::Range;

use super::pack::CopyRows;
use super::{Operand, PrefetchQueue};
use crate::simd::MAX_LANES;
use crate::window::Im2col;
use crate::{AlignedBytes, ElementKind, Isa, View, transpose};

/// A range of the rows of an im2col matrix, or of its transpose.
#[derive(Clone, Copy, Debug)]
pub struct Im2colRows<'a> {
    /// The matrix before any transposition.
    pub im2col: Im2col<'a>,
    /// Whether the operand has a column for each window position, as in the gradient of a weight.
    pub transposed: bool,
    /// The first row of the range, after any transposition.
    pub first_row: usize,
    /// The number of rows in the range, and the depth.
    pub shape: [usize; 2],
}

#[derive(Clone, Copy)]
pub(super) enum LeftOperand<'a> {
    Matrix(Operand<'a>),
    Im2col(Im2colRows<'a>),
}

impl<'a> LeftOperand<'a> {
    /// The number of rows, and the depth.
    pub(super) fn shape(&self) -> [usize; 2] {
        match self {
            Self::Matrix(matrix) => matrix.shape(),
            Self::Im2col(rows) => rows.shape,
        }
    }

    pub(super) fn is_transposed(&self) -> bool {
        match self {
            Self::Matrix(matrix) => matrix.transposed,
            Self::Im2col(rows) => rows.transposed,
        }
    }

    /// Returns a block in a layout that the microkernel can read, either in place or copied to `scratch`.
    #[inline(always)]
    pub(super) fn block(
        self,
        isa: Isa,
        rows: Range<usize>,
        depths: Range<usize>,
        scratch: &'a mut AlignedBytes,
    ) -> Operand<'a> {
        match self {
            Self::Matrix(matrix) if !matrix.transposed => matrix.rows(rows).cols(depths),
            Self::Matrix(matrix) => copy_transposed(isa, matrix.view.rows(depths).cols(rows), scratch),
            Self::Im2col(Im2colRows { im2col, transposed, first_row, .. }) => {
                let rows = first_row + rows.start..first_row + rows.end;
                let (positions, cols) = if transposed { (depths, rows) } else { (rows, depths) };
                Operand::new(im2col.materialize(isa, positions, cols, scratch), transposed)
            }
        }
    }

    pub(super) fn kind(&self) -> ElementKind {
        match self {
            Self::Matrix(matrix) => matrix.view.kind,
            Self::Im2col(_) => ElementKind::F32,
        }
    }

    /// Returns a block with contiguous rows, either in place or copied to `copy`.
    pub(super) fn row_major_block(
        self,
        isa: Isa,
        rows: Range<usize>,
        depths: Range<usize>,
        copy: &'a mut AlignedBytes,
        scratch: &mut AlignedBytes,
    ) -> View<'a> {
        let shape = [rows.len(), depths.len()];
        let columns = match self {
            _ if !self.is_transposed() => return self.block(isa, rows, depths, copy).view,
            Self::Matrix(matrix) => matrix.view.rows(depths).cols(rows),
            Self::Im2col(im2col) => LeftOperand::Im2col(im2col).block(isa, rows, depths, scratch).view,
        };
        // Rows of a power of two would all fall in the same sets of the cache.
        let stride = (shape[1].div_ceil(MAX_LANES) | 1) * MAX_LANES;
        let block = View::strided_mut(copy.floats(shape[0] * stride), shape, stride);
        transpose(isa, columns, block);
        block
    }

    /// Queues the memory of a block that will be read in place.
    ///
    /// Copying a transposed matrix does its own prefetching. The windows of an im2col matrix overlap,
    /// so most of their pixels are in cache already.
    #[inline]
    pub(super) fn prefetch(&self, rows: Range<usize>, depths: Range<usize>, queue: &mut PrefetchQueue) {
        if let Self::Matrix(Operand { view, transposed: false }) = self {
            queue.push(view.rows(rows).cols(depths));
        }
    }
}

/// Copies a block of a transposed operand to contiguous memory. If it were read in place, each
/// iteration of the microkernel would touch a different page.
fn copy_transposed<'a>(isa: Isa, block: View<'_>, scratch: &'a mut AlignedBytes) -> Operand<'a> {
    let stride = block.cols.next_multiple_of(isa.lanes());
    let copy = scratch.floats(block.rows * stride);
    isa.dispatch(CopyRows { from: block, to: copy, to_stride: stride });
    Operand::new(View::new(copy, [block.rows, stride]).cols(0..block.cols), true)
}

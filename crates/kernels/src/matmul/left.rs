//! The kinds of left operand.

use std::ops::Range;

use pulp::Simd;

use super::pack::CopyRows;
use super::{Operand, PrefetchQueue};
use crate::window::Im2col;
use crate::{AlignedBytes, View};

pub(super) trait Left: Copy {
    /// Rows and depth.
    fn shape(self) -> [usize; 2];

    fn is_transposed(self) -> bool;

    /// Some rows to some depth, where tiles can read them: in place, or in `copy`.
    fn block<'b, S: Simd>(self, s: S, block: [Range<usize>; 2], copy: &'b mut AlignedBytes) -> Operand<'b>
    where
        Self: 'b;

    /// Says what memory a block will need.
    fn expect(self, block: [Range<usize>; 2], prefetch_queue: &mut PrefetchQueue);
}

impl Left for Operand<'_> {
    #[inline(always)]
    fn shape(self) -> [usize; 2] {
        Operand::shape(self)
    }

    #[inline(always)]
    fn is_transposed(self) -> bool {
        self.transposed
    }

    #[inline(always)]
    fn block<'b, S: Simd>(self, s: S, [is, ks]: [Range<usize>; 2], copy: &'b mut AlignedBytes) -> Operand<'b>
    where
        Self: 'b,
    {
        let (own, stride) = (self.rows(is.clone()).cols(ks.clone()), is.len().next_multiple_of(S::F32_LANES));
        if !self.transposed {
            return own;
        }
        // In place, each step in depth would touch another page.
        let copy = copy.floats(ks.len() * stride);
        s.vectorize(CopyRows(own.view, copy, stride));
        Operand::new(View::new(copy, [ks.len(), stride]).cols(0..is.len()), true)
    }

    #[inline(always)]
    fn expect(self, [is, ks]: [Range<usize>; 2], prefetch_queue: &mut PrefetchQueue) {
        if !self.transposed {
            prefetch_queue.push(self.rows(is).cols(ks).view);
        }
    }
}

/// Some rows of unfolded images, or of their transpose.
#[derive(Clone, Copy, Debug)]
pub struct Im2colRows<'a> {
    /// The matrix before any transposition.
    pub im2col: Im2col<'a>,
    /// Whether it has a column for each place, as for the gradient of a weight.
    pub transposed: bool,
    /// The first of the rows.
    pub first_row: usize,
    /// The number of rows, and the depth.
    pub shape: [usize; 2],
}

impl Left for Im2colRows<'_> {
    #[inline(always)]
    fn shape(self) -> [usize; 2] {
        self.shape
    }

    #[inline(always)]
    fn is_transposed(self) -> bool {
        self.transposed
    }

    #[inline(always)]
    fn block<'b, S: Simd>(self, s: S, [is, ks]: [Range<usize>; 2], copy: &'b mut AlignedBytes) -> Operand<'b>
    where
        Self: 'b,
    {
        let is = self.first_row + is.start..self.first_row + is.end;
        let block = if self.transposed { [ks, is] } else { [is, ks] };
        let [rows, cols] = block.each_ref().map(Range::len);
        let copy = copy.floats(rows * Im2col::stride(cols));
        self.im2col.copy(s, block, copy);
        Operand::new(View::new(copy, [rows, Im2col::stride(cols)]).cols(0..cols), self.transposed)
    }

    /// Windows overlap, so the hardware has mostly fetched them.
    fn expect(self, _: [Range<usize>; 2], _: &mut PrefetchQueue) {}
}

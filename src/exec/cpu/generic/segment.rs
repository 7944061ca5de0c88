//! Ops between the rows of a ragged axis and its sequences.

use std::ops::Range;

use super::kernel::{Chunk, GenericKernel, Operands, Output, sequence_of_row};
use super::reduce::Matrix;
use crate::error::Result;
use crate::ir::ops::{Pooling, Reduction, SegmentExpand, SegmentMask, SegmentReduce};

/// The row that pooling by `First` or `Last` takes from a sequence with these rows, which must not be empty.
fn end_row(pooling: Pooling, rows: &Range<usize>) -> usize {
    if pooling == Pooling::First { rows.start } else { rows.end - 1 }
}

/// Each sequence that has any of `rows`, as its index and all of its own rows.
pub(super) fn sequences_overlapping(
    offsets: &[usize],
    rows: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let first = sequence_of_row(offsets, rows.start);
    let sequences = (first..offsets.len() - 1).map(|sequence| (sequence, offsets[sequence]..offsets[sequence + 1]));
    sequences.take_while(move |(_, own)| own.start < rows.end).filter(|(_, own)| !own.is_empty())
}

impl GenericKernel for SegmentReduce {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        let offsets = operands.offsets();
        let width = out.width;
        let matrix = Matrix { input: &x, width };
        for Chunk { index: sequence, range: cols, bytes } in out.chunks(width) {
            let rows = offsets[sequence]..offsets[sequence + 1];
            match self.0 {
                _ if rows.is_empty() => bytes.fill(0),
                Pooling::Sum => matrix.reduce_rows(Reduction::Sum, rows, cols, bytes, operands.isa),
                Pooling::Max => matrix.reduce_rows(Reduction::Max, rows, cols, bytes, operands.isa),
                Pooling::First | Pooling::Last => {
                    let row = end_row(self.0, &rows);
                    bytes.copy_from_slice(x.slice(row * width..(row + 1) * width));
                }
            }
        }
        Ok(())
    }
}

impl GenericKernel for SegmentMask {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        const BLOCK_COLS: usize = 128;

        let x = operands.input(0);
        let Output { rows, width, bytes, .. } = out;
        let matrix = Matrix { input: &x, width };
        bytes.fill(0);
        let mut mark = |row: usize, cols: Range<usize>| {
            if rows.contains(&row) {
                bytes[(row - rows.start) * width..][cols].fill(1);
            }
        };
        for (_, own) in sequences_overlapping(operands.offsets(), rows.clone()) {
            if self.0 == Pooling::Max {
                for left in (0..width).step_by(BLOCK_COLS) {
                    let maxima = &mut [0; BLOCK_COLS][..BLOCK_COLS.min(width - left)];
                    matrix.first_maxima(own.clone(), left..left + maxima.len(), maxima, operands.isa);
                    (left..).zip(maxima).for_each(|(col, row)| mark(own.start + *row as usize, col..col + 1));
                }
            } else {
                mark(end_row(self.0, &own), 0..width);
            }
        }
        Ok(())
    }
}

impl GenericKernel for SegmentExpand {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        let Output { dtype, rows, width, bytes, .. } = out;
        let mut targets = bytes.chunks_mut(width * dtype.size());
        for (sequence, own) in sequences_overlapping(operands.offsets(), rows.clone()) {
            let source = x.slice(sequence * width..(sequence + 1) * width);
            let copies = own.end.min(rows.end) - own.start.max(rows.start);
            targets.by_ref().take(copies).for_each(|target| target.copy_from_slice(source));
        }
        Ok(())
    }
}

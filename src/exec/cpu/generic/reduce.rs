//! Reductions and running totals along one axis.

use std::ops::Range;

use rillgraph_kernels::{Isa, View};

use super::kernel::{Chunk, GenericKernel, Input, Operands, Output, element_count};
use super::movement::{broadcast_strides, strided_offset};
use crate::error::Result;
use crate::exec::compile::reduce_op;
use crate::ir::ops::{ArgMax, Binary, Cumulative, Reduce, Reduction, SumTo};
use crate::tensor::{DType, Stored, elements, elements_mut, with_stored};

/// An operand seen as a matrix, whose columns are reduced over ranges of its rows.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub(super) input: &'a Input<'a>,
    pub(super) width: usize,
}

impl Matrix<'_> {
    /// Reduces each of the columns `cols` over `rows`, into one element of `target`.
    pub(super) fn reduce_rows(
        self,
        reduction: Reduction,
        rows: Range<usize>,
        cols: Range<usize>,
        target: &mut [u8],
        isa: Isa,
    ) {
        let Self { input, width } = self;
        let bytes = input.slice(rows.start * width..rows.end * width);
        if input.dtype == DType::F32 {
            let view = View::new(elements(bytes), [rows.len(), width]).cols(cols);
            return rillgraph_kernels::reduce_rows(isa, reduce_op(reduction), view, elements_mut(target));
        }
        let combiner = reduction.combiner();
        let identity = reduction.identity(input.dtype);
        with_stored!(input.dtype, T => {
            let totals = elements_mut::<T>(target);
            totals.fill(T::from_scalar(identity));
            for row in elements::<T>(bytes).chunks(width) {
                for (total, term) in totals.iter_mut().zip(&row[cols.clone()]) {
                    *total = T::from_scalar(combiner.apply(total.to_scalar(), term.to_scalar()));
                }
            }
        });
    }

    /// The position among `rows` of the first maximum of a column, or 0 if there are no rows.
    pub(super) fn first_maximum(self, rows: Range<usize>, col: usize) -> usize {
        with_stored!(self.input.dtype, T => {
            let all = elements::<T>(self.input.bytes);
            ArgMax::of(rows.map(|row| all[row * self.width + col].to_scalar())).unwrap_or(0)
        })
    }
}

impl GenericKernel for Reduce {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let [axis] = self.axes[..] else { unreachable!("decomposition leaves one axis in each reduction") };
        let x = operands.input(0);
        let len = x.shape[axis];
        let matrix = Matrix { input: &x, width: element_count(&x.shape[axis + 1..]) };
        for Chunk { index, range: cols, bytes } in out.chunks(matrix.width) {
            matrix.reduce_rows(self.reduction, index * len..(index + 1) * len, cols, bytes, operands.isa);
        }
        Ok(())
    }
}

impl GenericKernel for ArgMax {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        let len = x.shape[self.axis];
        let matrix = Matrix { input: &x, width: element_count(&x.shape[self.axis + 1..]) };
        for (position, target) in out.positions().zip(elements_mut::<i64>(out.bytes)) {
            let first_row = position / matrix.width * len;
            *target = matrix.first_maximum(first_row..first_row + len, position % matrix.width) as i64;
        }
        Ok(())
    }
}

impl GenericKernel for SumTo {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        let strides = broadcast_strides(&out.shape, x.shape.len());
        out.bytes.fill(0);
        with_stored!(x.dtype, T => {
            let sums = elements_mut::<T>(out.bytes);
            for (position, term) in elements::<T>(x.bytes).iter().enumerate() {
                let sum = &mut sums[strided_offset(position, &x.shape, &strides)];
                *sum = T::from_scalar(Binary::Add.apply(sum.to_scalar(), term.to_scalar()));
            }
        });
        Ok(())
    }
}

impl GenericKernel for Cumulative {
    /// The running total is kept as a `Scalar`, so it is rounded only where it is stored.
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let Cumulative { axis, reverse, .. } = *self;
        let combiner = self.combiner();
        let x = operands.input(0);
        let len = x.shape[axis];
        let width = element_count(&x.shape[axis + 1..]);
        with_stored!(x.dtype, T => {
            let blocks = elements::<T>(x.bytes).chunks(len * width);
            for (terms, totals) in blocks.zip(elements_mut::<T>(out.bytes).chunks_mut(len * width)) {
                for col in 0..width {
                    let mut total = None;
                    for index in 0..len {
                        let position = (if reverse { len - 1 - index } else { index }) * width + col;
                        let term = terms[position].to_scalar();
                        let next = total.map_or(term, |total| combiner.apply(total, term));
                        totals[position] = T::from_scalar(next);
                        total = Some(next);
                    }
                }
            }
        });
        Ok(())
    }
}

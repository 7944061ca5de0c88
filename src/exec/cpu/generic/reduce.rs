//! Reductions and running totals along one axis.

use std::ops::Range;

use rillgraph_kernels::order::argmax;
use rillgraph_kernels::{AlignedBytes, Isa, reduce_columns};

use super::kernel::{Chunk, GenericKernel, Input, Operands, Output, element_count};
use crate::error::Result;
use crate::exec::compile::{element_kind, reduce_op};
use crate::ir::ops::{ArgMax, Cumulative, Reduce, Reduction, SumTo};
use crate::tensor::elements_mut;

/// An operand seen as a matrix, whose columns are reduced over ranges of its rows.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub(super) input: &'a Input<'a>,
    pub(super) width: usize,
}

impl Matrix<'_> {
    fn rows(&self, rows: Range<usize>) -> &[u8] {
        self.input.slice(rows.start * self.width..rows.end * self.width)
    }

    /// Reduces each of the columns `cols` over `rows`, into one element of `target`.
    pub(super) fn reduce_rows(
        self,
        reduction: Reduction,
        rows: Range<usize>,
        cols: Range<usize>,
        target: &mut [u8],
        isa: Isa,
    ) {
        let kind = element_kind(self.input.dtype);
        reduce_columns(isa, reduce_op(reduction), kind, (self.rows(rows), self.width), cols, target);
    }

    /// Writes the position among `rows` of the first maximum of each of the columns `cols`, or 0 if there are no rows.
    pub(super) fn first_maxima(self, rows: Range<usize>, cols: Range<usize>, target: &mut [i64], isa: Isa) {
        argmax(isa, element_kind(self.input.dtype), self.rows(rows), self.width, cols, target);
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

    fn row_axes(&self, _: &Operands<'_>, shape: &[usize]) -> usize {
        shape.len()
    }
}

impl GenericKernel for ArgMax {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        let len = x.shape[self.axis];
        let matrix = Matrix { input: &x, width: element_count(&x.shape[self.axis + 1..]) };
        for Chunk { index, range: cols, bytes } in out.chunks(matrix.width) {
            matrix.first_maxima(index * len..(index + 1) * len, cols, elements_mut(bytes), operands.isa);
        }
        Ok(())
    }

    fn row_axes(&self, _: &Operands<'_>, shape: &[usize]) -> usize {
        shape.len()
    }
}

impl GenericKernel for SumTo {
    /// Sums over one stretched axis after another. Usually there is none.
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let Input { dtype, mut shape, bytes } = operands.input(0);
        if bytes.is_empty() {
            out.bytes.fill(0);
            return Ok(());
        }
        let new_axes = shape.len() - out.shape.len();
        let mut partial = None::<AlignedBytes>;
        for axis in 0..shape.len() {
            let len = shape[axis];
            if len == 1 || axis.checked_sub(new_axes).is_some_and(|own| out.shape[own] == len) {
                continue;
            }
            let terms = Input { dtype, shape: shape.clone(), bytes: partial.as_deref().unwrap_or(bytes) };
            let matrix = Matrix { input: &terms, width: element_count(&shape[axis + 1..]) };
            let mut sums = AlignedBytes::zeroed(terms.bytes.len() / len);
            for (index, target) in sums.chunks_exact_mut(matrix.width * dtype.size()).enumerate() {
                matrix.reduce_rows(
                    Reduction::Sum,
                    index * len..(index + 1) * len,
                    0..matrix.width,
                    target,
                    operands.isa,
                );
            }
            partial = Some(sums);
            shape[axis] = 1;
        }
        out.bytes.copy_from_slice(partial.as_deref().unwrap_or(bytes));
        Ok(())
    }
}

impl GenericKernel for Cumulative {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let Cumulative { axis, multiplies, reverse } = *self;
        let shape = [out.shape[axis], element_count(&out.shape[axis + 1..])];
        let kernel = rillgraph_kernels::Cumulative { kind: element_kind(out.dtype), shape, multiplies, reverse };
        kernel.run(operands.isa, operands.input(0).slice(out.positions()), out.bytes);
        Ok(())
    }

    fn row_axes(&self, _: &Operands<'_>, _: &[usize]) -> usize {
        self.axis
    }
}

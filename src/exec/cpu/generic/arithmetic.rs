//! Arithmetic in any dtype, one element at a time.

use ndarray::{ArrayView2, ArrayViewMut2, ShapeBuilder};
use rillgraph_kernels::Isa;

use super::kernel::{Chunk, GenericKernel, Input, Operands, Output, sequence_of_row};
use crate::error::Result;
use crate::ir::ops::{Binary, Cast, Compare, MatMul, NanCheck, Orthonormalize, RightLayout, Unary};
use crate::tensor::{DType, Flag, Scalar, Stored, convert, elements, elements_mut, with_stored};

impl GenericKernel for Unary {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let op = *self;
        let x = operands.input(0).slice(out.positions());
        with_stored!(out.dtype, T => {
            for (y, x) in elements_mut::<T>(out.bytes).iter_mut().zip(elements::<T>(x)) {
                *y = T::from_scalar(op.apply(x.to_scalar()));
            }
        });
        Ok(())
    }
}

impl GenericKernel for Binary {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let op = *self;
        let [a, b] = [0, 1].map(|index| operands.input(index).slice(out.positions()));
        with_stored!(out.dtype, T => pairwise::<T, T>(a, b, out.bytes, |a, b| op.apply(a, b)));
        Ok(())
    }
}

impl GenericKernel for Compare {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let op = *self;
        let [a, b] = [0, 1].map(|index| operands.input(index).slice(out.positions()));
        with_stored!(operands.input(0).dtype, T => pairwise::<T, Flag>(a, b, out.bytes, |a, b| op.apply(a, b)));
        Ok(())
    }
}

/// Applies `f` to corresponding elements of `a` and `b`, which hold `X`, to fill `out`, which holds `Y`.
fn pairwise<X: Stored, Y: Stored>(a: &[u8], b: &[u8], out: &mut [u8], f: impl Fn(Scalar, Scalar) -> Scalar) {
    for (y, (a, b)) in elements_mut::<Y>(out).iter_mut().zip(elements::<X>(a).iter().zip(elements::<X>(b))) {
        *y = Y::from_scalar(f(a.to_scalar(), b.to_scalar()));
    }
}

impl GenericKernel for Cast {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        convert(x.dtype, x.slice(out.positions()), out.dtype, out.bytes);
        Ok(())
    }
}

impl GenericKernel for NanCheck {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        let bytes = x.slice(out.positions());
        let found =
            with_stored!(x.dtype, T => elements::<T>(bytes).iter().position(|x| x.to_scalar().complex().is_nan()));
        let Some(position) = found.map(|found| out.positions().start + found) else {
            out.bytes.copy_from_slice(bytes);
            return Ok(());
        };
        // In a scan, the levels lead from the row to the sorted position of the running sequence that has it.
        let row = position / out.width;
        let sequence =
            operands.levels(0).map(|levels| levels.iter().rfold(row, |row, offsets| sequence_of_row(offsets, row)));
        Err(self.failure(position, &x.shape).with_item(sequence))
    }
}

impl GenericKernel for Orthonormalize {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        out.bytes.copy_from_slice(operands.input(0).bytes);
        Orthonormalize::apply(elements_mut(out.bytes), out.width);
        Ok(())
    }
}

impl GenericKernel for MatMul {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let [a, b] = [0, 1].map(|index| operands.input(index));
        let rank = out.shape.len();
        let rows = out.shape[rank - 2];
        let cols = out.shape[rank - 1];
        let depth = a.shape[if self.transpose_left { rank - 2 } else { rank - 1 }];
        let a_strides = if self.transpose_left { [1, rows] } else { [depth, 1] };
        let b_strides = if self.right == RightLayout::Transposed { [1, depth] } else { [cols, 1] };

        if out.dtype == DType::F64 && depth > 0 {
            for Chunk { index: matrix, bytes, .. } in out.chunks(rows * cols) {
                let a = f64_matrix(&a, matrix, [rows, depth], a_strides);
                let b = f64_matrix(&b, matrix, [depth, cols], b_strides);
                let mut c = ArrayViewMut2::from_shape([rows, cols], elements_mut(bytes)).expect("a chunk is a matrix");
                ndarray::linalg::general_mat_mul(1.0, &a, &b, 0.0, &mut c);
            }
            return Ok(());
        }
        let zero = Scalar::of(out.dtype, 0.0);
        out.fill_with(&|position| {
            let matrix = position / (rows * cols);
            let row = position / cols % rows;
            let col = position % cols;
            let left = |k: usize| a.get(matrix * rows * depth + row * a_strides[0] + k * a_strides[1]);
            let right = |k: usize| b.get(matrix * depth * cols + k * b_strides[0] + col * b_strides[1]);
            (0..depth).fold(zero, |sum, k| Binary::Add.apply(sum, Binary::Mul.apply(left(k), right(k))))
        });
        Ok(())
    }
}

/// The matrix with this index in a batch of f64 matrices.
fn f64_matrix<'a>(batch: &Input<'a>, index: usize, shape: [usize; 2], strides: [usize; 2]) -> ArrayView2<'a, f64> {
    let data = &elements::<f64>(batch.bytes)[index * shape[0] * shape[1]..];
    ArrayView2::from_shape(shape.strides(strides), data).expect("the batch has the matrix")
}

/// Combines each element of `totals` with that of `terms`.
pub(crate) fn combine_into(op: Binary, dtype: DType, terms: &[u8], totals: &mut [u8]) {
    with_stored!(dtype, T => {
        for (total, term) in elements_mut::<T>(totals).iter_mut().zip(elements::<T>(terms)) {
            *total = T::from_scalar(op.apply(total.to_scalar(), term.to_scalar()));
        }
    });
}

/// Adds each element of `terms` to that of `sums`.
pub(crate) fn add_to(isa: Isa, dtype: DType, terms: &[u8], sums: &mut [u8]) {
    match dtype {
        DType::F32 => rillgraph_kernels::add_to(isa, elements(terms), elements_mut(sums)),
        _ => combine_into(Binary::Add, dtype, terms, sums),
    }
}

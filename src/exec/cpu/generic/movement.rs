//! Ops that only move elements, and so need to know only the size of their dtype.

use std::ops::Range;

use rillgraph_kernels::{Isa, View};

use super::kernel::{Chunk, GenericKernel, Operands, Output, Shape, element_count};
use crate::error::Result;
use crate::ir::ops::{Barrier, Broadcast, Concat, Select, Slice, Transpose};
use crate::tensor::{elements, elements_mut};

/// Evaluates an expression with a constant bound to the size of a dtype.
macro_rules! with_size {
    ($dtype:expr, $N:ident => $body:expr) => {
        with_size!(@ $dtype, $N, $body; 1, 2, 4, 8)
    };
    (@ $dtype:expr, $N:ident, $body:expr; $($size:literal),+) => {
        match $dtype.size() {
            $($size => {
                const $N: usize = $size;
                $body
            })+
            size => unreachable!("no element has {size} bytes"),
        }
    };
}

impl GenericKernel for Select {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let [condition, if_true, if_false] = [0, 1, 2].map(|index| operands.input(index).slice(out.positions()));
        with_size!(out.dtype, N => {
            let choices = if_true.as_chunks::<N>().0.iter().zip(if_false.as_chunks::<N>().0);
            let targets = out.bytes.as_chunks_mut::<N>().0.iter_mut();
            for (target, (&condition, (if_true, if_false))) in targets.zip(condition.iter().zip(choices)) {
                *target = if condition == 0 { *if_false } else { *if_true };
            }
        });
        Ok(())
    }
}

impl GenericKernel for Broadcast {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        copy_strided(x.bytes, &broadcast_strides(&x.shape, out.shape.len()), out);
        Ok(())
    }
}

impl GenericKernel for Slice {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        let start = operands.size(0);
        let strides = row_major_strides(&x.shape);
        copy_strided(x.slice(start * strides[self.axis]..x.len()), &strides, out);
        Ok(())
    }
}

impl GenericKernel for Concat {
    /// Each chunk of the result is one chunk of each operand, end to end.
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let joined_len = element_count(&out.shape[self.axis..]);
        let element_size = out.dtype.size();
        let mut start = 0;
        for x in (0..operands.input_count()).map(|index| operands.input(index)) {
            let len = element_count(&x.shape[self.axis..]);
            for Chunk { index, range, bytes } in out.chunks(joined_len) {
                let overlap = range.start.max(start)..range.end.min(start + len);
                if !overlap.is_empty() {
                    let source = x.slice(index * len + overlap.start - start..index * len + overlap.end - start);
                    bytes[(overlap.start - range.start) * element_size..][..source.len()].copy_from_slice(source);
                }
            }
            start += len;
        }
        Ok(())
    }
}

impl GenericKernel for Transpose {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        let source_strides = row_major_strides(&x.shape);
        let strides: Shape = self.order.iter().map(|&axis| source_strides[axis]).collect();
        // The SIMD transpose only moves bits, so it serves every dtype of four bytes.
        match MatrixTranspose::find(&out.shape, &strides).filter(|_| x.dtype.size() == size_of::<f32>()) {
            Some(matrices) => matrices.run(elements(x.bytes), &strides, out, operands.isa),
            None => copy_strided(x.bytes, &strides, out),
        }
        Ok(())
    }
}

/// A transpose that changes the last axis, seen as many transposes of matrices.
struct MatrixTranspose {
    /// The axes of the result that are contiguous in the source. Together they make the rows of each matrix.
    row_axes: Range<usize>,
    /// The axes of the result from this one on have a single stride in the source. Together they make the columns.
    first_col_axis: usize,
}

impl MatrixTranspose {
    /// `strides` are those of the source along each axis of the result, which has this `shape`.
    fn find(shape: &[usize], strides: &[usize]) -> Option<Self> {
        /// A matrix with fewer rows or columns is copied faster element by element.
        const MIN_SIDE: usize = 8;

        // The first of the axes up to `last` that can be merged into one.
        let first_mergeable =
            |last: usize| (1..=last).rfind(|&axis| strides[axis - 1] != strides[axis] * shape[axis]).unwrap_or(0);
        let first_col_axis = first_mergeable(shape.len().checked_sub(1)?);
        let last_row_axis = (0..first_col_axis).rfind(|&axis| strides[axis] == 1 && shape[axis] > 1)?;
        let row_axes = first_mergeable(last_row_axis)..last_row_axis + 1;
        let shorter_side = element_count(&shape[first_col_axis..]).min(element_count(&shape[row_axes.clone()]));
        (shorter_side >= MIN_SIDE && shape[shape.len() - 1] > 1).then_some(Self { row_axes, first_col_axis })
    }

    fn run(self, source: &[f32], strides: &[usize], out: Output<'_>, isa: Isa) {
        let mut shape = out.shape.clone();
        shape[0] = out.rows.len();
        // The result is `[outer, height, middle, width]`, with a matrix for each index of `outer` and `middle`.
        let outer_axes = 0..self.row_axes.start;
        let middle_axes = self.row_axes.end..self.first_col_axis;
        let [outer, height, middle, width] =
            [outer_axes.clone(), self.row_axes, middle_axes.clone(), self.first_col_axis..shape.len()]
                .map(|axes| element_count(&shape[axes]));
        let offset_along =
            |axes: &Range<usize>, index| strided_offset(index, &shape[axes.clone()], &strides[axes.clone()]);

        let col_stride = strides[strides.len() - 1];
        let source = View::new(source, [source.len() / col_stride, col_stride]);
        let targets = elements_mut::<f32>(out.bytes).chunks_exact_mut(height * middle * width);
        for (outer_index, target) in targets.take(outer).enumerate() {
            let target = View::new_mut(target, [height, middle * width]);
            let outer_offset = out.rows.start * strides[0] + offset_along(&outer_axes, outer_index);
            for index in 0..middle {
                let offset = outer_offset + offset_along(&middle_axes, index);
                let row = offset / col_stride;
                let col = offset % col_stride;
                let from = source.rows(row..row + width).cols(col..col + height);
                rillgraph_kernels::transpose(isa, from, target.cols(index * width..(index + 1) * width));
            }
        }
    }
}

/// The stride of each axis of a row-major array, in elements.
fn row_major_strides(shape: &[usize]) -> Shape {
    (1..=shape.len()).map(|axis| element_count(&shape[axis..])).collect()
}

/// The strides of an array of `shape` once it is broadcast to `rank` axes. They are zero where it is repeated.
pub(super) fn broadcast_strides(shape: &[usize], rank: usize) -> Shape {
    let own = row_major_strides(shape).into_iter().zip(shape).map(|(stride, &size)| if size == 1 { 0 } else { stride });
    std::iter::repeat_n(0, rank - shape.len()).chain(own).collect()
}

/// The offset that `strides` give to the element at a row-major position of `shape`.
pub(super) fn strided_offset(mut position: usize, shape: &[usize], strides: &[usize]) -> usize {
    let mut offset = 0;
    for (&size, &stride) in shape.iter().zip(strides).skip(1).rev() {
        offset += position % size * stride;
        position /= size;
    }
    offset + position * strides.first().unwrap_or(&0)
}

/// Fills `out` from `source`, which has these strides along the axes of the result.
fn copy_strided(source: &[u8], strides: &[usize], mut out: Output<'_>) {
    // As many of the last axes as possible are merged into one run with a single stride.
    let shape = out.shape.clone();
    let mut outer_axes = shape.len();
    let mut run_len = 1;
    let mut run_stride = 0;
    while outer_axes > 0
        && (run_len == 1 || shape[outer_axes - 1] == 1 || strides[outer_axes - 1] == run_len * run_stride)
    {
        outer_axes -= 1;
        if run_len == 1 {
            run_stride = strides[outer_axes];
        }
        run_len *= shape[outer_axes];
    }
    let dtype = out.dtype;
    for Chunk { index, range, bytes } in out.chunks(run_len) {
        let first = strided_offset(index, &shape[..outer_axes], &strides[..outer_axes]) + range.start * run_stride;
        with_size!(dtype, N => {
            let source = &source.as_chunks::<N>().0[first..];
            let target = bytes.as_chunks_mut::<N>().0;
            match run_stride {
                0 => target.fill(source[0]),
                1 => target.copy_from_slice(&source[..range.len()]),
                _ => target.iter_mut().zip(source.iter().step_by(run_stride)).for_each(|(y, x)| *y = *x),
            }
        });
    }
}

impl GenericKernel for Barrier {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        out.bytes.copy_from_slice(operands.input(0).slice(out.positions()));
        Ok(())
    }
}

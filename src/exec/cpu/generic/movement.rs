//! Ops that only move elements, and so need to know only the size of their dtype.

use std::ops::Range;

use rillgraph_kernels::{Isa, StridedCopy};
use smallvec::SmallVec;

use super::kernel::{GenericKernel, Operands, Output, Shape, element_count};
use crate::error::Result;
use crate::exec::cpu::part::cut_at_multiples;
use crate::ir::ops::{Barrier, BitCast, Broadcast, Concat, Slice, Transpose};

/// An op whose result is its operand, read from some element on with a stride for each axis of the result.
trait Strided {
    /// The first element and the strides, for a result of this shape.
    fn layout(&self, operands: &Operands<'_>, shape: &[usize]) -> (usize, Shape);
}

impl Strided for Broadcast {
    fn layout(&self, operands: &Operands<'_>, shape: &[usize]) -> (usize, Shape) {
        let own = operands.input(0).shape;
        let strides =
            row_major_strides(&own).into_iter().zip(&own).map(|(stride, &size)| if size == 1 { 0 } else { stride });
        (0, std::iter::repeat_n(0, shape.len() - own.len()).chain(strides).collect())
    }
}

impl Strided for Slice {
    fn layout(&self, operands: &Operands<'_>, _: &[usize]) -> (usize, Shape) {
        let strides = row_major_strides(&operands.input(0).shape);
        (operands.size(0) * strides[self.axis], strides)
    }
}

impl Strided for Transpose {
    fn layout(&self, operands: &Operands<'_>, _: &[usize]) -> (usize, Shape) {
        let strides = row_major_strides(&operands.input(0).shape);
        (0, self.order.iter().map(|&axis| strides[axis]).collect())
    }
}

macro_rules! strided_kernels {
    ($($op:ty),+) => {$(
        impl GenericKernel for $op {
            fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
                let (first, strides) = self.layout(operands, &out.shape);
                let x = operands.input(0);
                copy_strided(x.slice(first..x.len()), &strides, out, operands.isa);
                Ok(())
            }

            fn row_axes(&self, operands: &Operands<'_>, shape: &[usize]) -> usize {
                row_axes(shape, &self.layout(operands, shape).1)
            }
        }
    )+};
}

strided_kernels!(Broadcast, Slice, Transpose);

/// The stride of each axis of a row-major array, in elements.
fn row_major_strides(shape: &[usize]) -> Shape {
    (1..=shape.len()).map(|axis| element_count(&shape[axis..])).collect()
}

/// Some axes of a result, with their strides in the source. Neighbours that have one stride together are merged.
struct Axes {
    /// The size and the stride of each axis but the innermost.
    outer: SmallVec<[(usize, usize); 4]>,
    len: usize,
    stride: usize,
}

impl Axes {
    fn new(shape: &[usize], strides: &[usize]) -> Self {
        let mut outer = SmallVec::<[(usize, usize); 4]>::new();
        for (&size, &stride) in shape.iter().zip(strides).filter(|(size, _)| **size != 1) {
            match outer.last_mut() {
                Some(last) if last.1 == stride * size => *last = (last.0 * size, stride),
                _ => outer.push((size, stride)),
            }
        }
        let (len, stride) = outer.pop().unwrap_or((1, 1));
        Self { outer, len, stride }
    }

    /// The offset in the source of a row-major position among the outer axes.
    fn offset(&self, mut position: usize) -> usize {
        let mut offset = 0;
        for &(size, stride) in self.outer.iter().rev() {
            offset += position % size * stride;
            position /= size;
        }
        offset
    }
}

/// Where to divide a result's axes into rows and columns, so that the innermost of each make a matrix that is quick to
/// copy. For a transpose of the last axis, the rows end with the axis that is contiguous in the source.
fn row_axes(shape: &[usize], strides: &[usize]) -> usize {
    /// A contiguous run of this many elements is worth a copy of its own, and threads may then divide it.
    const LONG_RUN: usize = 1024;

    let Axes { len, stride, .. } = Axes::new(shape, strides);
    let contiguous = (0..shape.len()).rfind(|&axis| strides[axis] == 1 && shape[axis] > 1);
    let start_of_run = (0..=shape.len()).rfind(|&axis| element_count(&shape[axis..]) == len).unwrap_or(0);
    match contiguous {
        Some(axis) if stride > 1 => axis + 1,
        _ if len >= LONG_RUN => shape.len(),
        _ => start_of_run,
    }
}

/// Fills `out` from `source`, which has these strides along the axes of the result.
fn copy_strided(source: &[u8], strides: &[usize], out: Output<'_>, isa: Isa) {
    let split = row_axes(&out.shape, strides);
    let rows = Axes::new(&out.shape[..split], &strides[..split]);
    let cols = Axes::new(&out.shape[split..], &strides[split..]);
    let element_size = out.dtype.size();
    let mut written = 0;
    for (outer, own) in cut_at_multiples(out.rows, rows.len) {
        let (shape, source_strides) = match out.width {
            1 => ([1, own.len()], [0, rows.stride]),
            _ => ([own.len(), cols.len], [rows.stride, cols.stride]),
        };
        let copy = StridedCopy { element_size, shape, source_strides, target_stride: out.width };
        let first = rows.offset(outer) + own.start * rows.stride;
        for middle in 0..out.width / cols.len {
            let (from, to) = (first + cols.offset(middle), written + middle * cols.len);
            copy.run(isa, &source[from * element_size..], &mut out.bytes[to * element_size..]);
        }
        written += own.len() * out.width;
    }
}

impl GenericKernel for Concat {
    /// The result is seen as a matrix, in which each operand is a range of the columns.
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        /// Operands are copied in blocks of about this many elements, so that the result's cache lines are filled whole.
        const BLOCK_LEN: usize = 4096;

        let width = element_count(&out.shape[self.axis..]);
        let element_size = out.dtype.size();
        let inputs: SmallVec<[_; 4]> = (0..operands.input_count()).map(|index| operands.input(index)).collect();
        let Range { start, end } = out.positions();
        let mut position = start;
        while position < end {
            // This is some whole rows, or a part of one.
            let (row, left) = (position / width, position % width);
            let rows =
                if left == 0 { ((end - position) / width).clamp(1, BLOCK_LEN.div_ceil(width).max(16)) } else { 1 };
            let right = width.min(left + end - position);
            let mut first_col = 0;
            for x in &inputs {
                let len = element_count(&x.shape[self.axis..]);
                let cols = left.max(first_col)..right.min(first_col + len);
                if !cols.is_empty() {
                    let copy = StridedCopy {
                        element_size,
                        shape: [rows, cols.len()],
                        source_strides: [len, 1],
                        target_stride: width,
                    };
                    let (from, to) = (row * len + cols.start - first_col, row * width + cols.start - start);
                    copy.run(operands.isa, &x.bytes[from * element_size..], &mut out.bytes[to * element_size..]);
                }
                first_col += len;
            }
            position += (rows - 1) * width + right - left;
        }
        Ok(())
    }

    fn row_axes(&self, _: &Operands<'_>, shape: &[usize]) -> usize {
        shape.len()
    }
}

impl GenericKernel for Barrier {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        out.bytes.copy_from_slice(operands.input(0).slice(out.positions()));
        Ok(())
    }
}

impl GenericKernel for BitCast {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        out.bytes.copy_from_slice(operands.input(0).slice(out.positions()));
        Ok(())
    }
}

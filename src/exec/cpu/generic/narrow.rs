//! Prepacking narrow weights, and decoding and encoding their rows.

use rillgraph_kernels::matmul::narrow::{Format, Layout, Matrix};
use rillgraph_kernels::quantize::Encoding;

use super::index::{check_indices, for_each_block};
use super::kernel::{GenericKernel, Operands, Output};
use crate::error::Result;
use crate::ir::ops::{DecodeRows, EncodeRows, PackNarrow};
use crate::tensor::{elements, elements_mut};

impl GenericKernel for PackNarrow {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let [first, end] = [out.rows.start, out.rows.end].map(|panel| self.0.shape[1].min(panel * Self::panel_width()));
        self.0.pack(operands.isa, operands.input(0).bytes, first..end, elements_mut(out.bytes));
        Ok(())
    }
}

impl GenericKernel for EncodeRows {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let floats = &elements::<f32>(operands.input(0).bytes)[out.rows.start * self.depth..];
        let rows = elements_mut::<u32>(out.bytes).chunks_exact_mut(Encoding::Int8.row_words(self.depth));
        for (words, row) in rows.zip(floats.chunks_exact(self.depth)) {
            match Encoding::Int8.encode(operands.isa, row, self.depth) {
                Some(encoded) => words.copy_from_slice(&encoded),
                // The scale of a row that is not finite is NaN.
                None => words.fill(f32::NAN.to_bits()),
            }
        }
        Ok(())
    }

    fn row_axes(&self, _: &Operands<'_>, _: &[usize]) -> usize {
        1
    }
}

impl GenericKernel for DecodeRows {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let Layout { format, shape: shape @ [depth, rows], .. } = self.layout;
        let words: &[u32] = elements(operands.input(0).bytes);
        let indices = operands.input(1);
        let decode = |row: usize, floats: &mut [f32]| match format {
            Format::Encoded(encoding) if !self.is_packed => {
                encoding.decode(operands.isa, &words[row * encoding.row_words(depth)..], 1, floats);
            }
            _ => Matrix::new(format, shape, words).decode_column(operands.isa, row, floats),
        };
        let floats = elements_mut(out.bytes);
        let mut are_valid = true;
        for_each_block(&indices, out.rows, |first, block| {
            for (at, &index) in (first..).zip(block) {
                match usize::try_from(index) {
                    Ok(row) if row < rows => decode(row, &mut floats[at * depth..][..depth]),
                    _ => are_valid = false,
                }
            }
        });
        // All threads report the same index, which is the first that is out of range.
        if are_valid { Ok(()) } else { check_indices(&indices, rows) }
    }

    fn row_axes(&self, operands: &Operands<'_>, _: &[usize]) -> usize {
        operands.rank(1)
    }
}

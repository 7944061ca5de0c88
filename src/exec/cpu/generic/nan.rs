//! The check for NaN.

use super::kernel::{GenericKernel, Operands, Output, sequence_of_row};
use crate::error::Result;
use crate::ir::ops::NanCheck;
use crate::tensor::{Stored, elements, with_stored};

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

//! Ops that make values from their attributes, from sizes, or from random keys and draws.

use super::kernel::{Chunk, GenericKernel, Operands, Output, element_count};
use super::segment::sequences_overlapping;
use crate::error::Result;
use crate::ir::ops::{Distribution, Fill, Iota, Lengths, Omitted, Orthonormalize, Random, Size};
use crate::tensor::{DType, Stored, elements, elements_mut, with_stored};

impl GenericKernel for Fill {
    fn run(&self, _: &Operands<'_>, out: Output<'_>) -> Result<()> {
        with_stored!(out.dtype, T => elements_mut::<T>(out.bytes).fill(T::from_scalar(self.value)));
        Ok(())
    }
}

impl GenericKernel for Size {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        out.fill_with(&|_| operands.size(0).into());
        Ok(())
    }
}

impl GenericKernel for Lengths {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let offsets = operands.offsets();
        out.fill_with(&|sequence| (offsets[sequence + 1] - offsets[sequence]).into());
        Ok(())
    }
}

impl GenericKernel for Iota {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let one_sequence = [0, out.shape[0]];
        let offsets = if self.restarts { operands.offsets() } else { &one_sequence };
        let first_row = out.rows.start;
        let positions = sequences_overlapping(offsets, out.rows)
            .flat_map(|(_, own)| own.start.max(first_row) - own.start..own.len());
        for (target, position) in elements_mut::<i64>(out.bytes).iter_mut().zip(positions) {
            *target = position as i64;
        }
        Ok(())
    }
}

impl GenericKernel for Random {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let keys = operands.input(0);
        let dtype = out.dtype;
        let draws_per_key = element_count(&out.shape[keys.shape.len()..]);
        for Chunk { index, range, bytes } in out.chunks(draws_per_key) {
            let key = elements::<u64>(keys.bytes)[index];
            // Dropout draws these, so they get a loop that the compiler can vectorise.
            if self.distribution == Distribution::Uniform && dtype == DType::F32 {
                for (position, y) in range.zip(elements_mut::<f32>(bytes)) {
                    *y = Random::uniform(key, position, f32::MANTISSA_DIGITS);
                }
                continue;
            }
            with_stored!(dtype, T => {
                for (position, y) in range.zip(elements_mut::<T>(bytes)) {
                    *y = T::from_scalar(self.draw(key, position));
                }
            });
        }
        Ok(())
    }
}

impl GenericKernel for Omitted {
    fn run(&self, _: &Operands<'_>, _: Output<'_>) -> Result<()> {
        Err(self.failure())
    }
}

impl GenericKernel for Orthonormalize {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        out.bytes.copy_from_slice(operands.input(0).bytes);
        Orthonormalize::apply(elements_mut(out.bytes), out.width);
        Ok(())
    }
}

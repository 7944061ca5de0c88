//! Ops that take or give integer indices.

use super::arithmetic::add_to;
use super::kernel::{Chunk, GenericKernel, Input, Operands, Output, Shape, element_count};
use crate::error::Result;
use crate::exec::cpu::invocation::Invocation;
use crate::ir::ops::{ArgSort, Gather, OneHot, ScatterAdd, checked_index};
use crate::tensor::{DType, elements_mut};

/// Checks every index. This is for a result without elements, which would otherwise leave them unchecked.
fn check_indices(indices: &Input<'_>, limit: usize) -> Result<()> {
    (0..indices.len()).try_for_each(|position| checked_index(indices.get(position), limit).map(drop))
}

/// Checks the indices that are the only input of a call.
pub(crate) fn check_indices_of(invocation: &Invocation<'_>, dtype: DType, limit: usize) -> Result<()> {
    check_indices(&Input { dtype, shape: Shape::new(), bytes: invocation.input(0) }, limit)
}

impl GenericKernel for Gather {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let [table, indices] = [0, 1].map(|index| operands.input(index));
        let rows = table.shape[0];
        let width = element_count(&table.shape[1..]);
        if width == 0 {
            return check_indices(&indices, rows);
        }
        for Chunk { index, range, bytes } in out.chunks(width) {
            let first = checked_index(indices.get(index), rows)? * width;
            bytes.copy_from_slice(table.slice(first + range.start..first + range.end));
        }
        Ok(())
    }
}

impl GenericKernel for ScatterAdd {
    /// Every part reads all indices, and adds the terms that fall in its own rows.
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let [terms, indices] = [0, 1].map(|index| operands.input(index));
        let Output { dtype, shape, rows, width, bytes } = out;
        bytes.fill(0);
        for position in 0..indices.len() {
            let row = checked_index(indices.get(position), shape[0])?;
            if rows.contains(&row) {
                let terms = terms.slice(position * width..(position + 1) * width);
                add_to(operands.isa, dtype, terms, &mut bytes[(row - rows.start) * terms.len()..][..terms.len()]);
            }
        }
        Ok(())
    }
}

impl GenericKernel for OneHot {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let indices = operands.input(0);
        let classes = operands.size(0);
        if classes == 0 {
            return check_indices(&indices, classes);
        }
        out.bytes.fill(0);
        for Chunk { index, range, bytes: flags } in out.chunks(classes) {
            let class = checked_index(indices.get(index), classes)?;
            if range.contains(&class) {
                flags[class - range.start] = 1;
            }
        }
        Ok(())
    }
}

impl GenericKernel for ArgSort {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        let len = x.shape[x.shape.len() - 1];
        for Chunk { index: row, range, bytes } in out.chunks(len) {
            let order = ArgSort::of(len, &|position| x.get(row * len + position));
            for (target, &position) in elements_mut::<i64>(bytes).iter_mut().zip(&order[range]) {
                *target = position as i64;
            }
        }
        Ok(())
    }
}

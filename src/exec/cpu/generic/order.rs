//! Sorting along the last axis.

use rillgraph_kernels::order::{Selection, top_k};

use super::kernel::{GenericKernel, Operands, Output};
use crate::error::Result;
use crate::exec::compile::element_kind;
use crate::ir::ops::{ArgSort, TopK};
use crate::tensor::elements_mut;

impl GenericKernel for ArgSort {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        sort_rows(operands, out, false);
        Ok(())
    }

    fn row_axes(&self, _: &Operands<'_>, shape: &[usize]) -> usize {
        shape.len() - 1
    }
}

impl GenericKernel for TopK {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        sort_rows(operands, out, self.is_descending);
        Ok(())
    }

    fn row_axes(&self, _: &Operands<'_>, shape: &[usize]) -> usize {
        shape.len() - 1
    }
}

/// Writes as many of the first positions of each sorted row as the result is wide.
fn sort_rows(operands: &Operands<'_>, out: Output<'_>, is_descending: bool) {
    let x = operands.input(0);
    let len = x.shape[x.shape.len() - 1];
    let selection = Selection { len, count: out.width, is_descending };
    let rows = x.slice(out.rows.start * len..out.rows.end * len);
    top_k(operands.isa, element_kind(x.dtype), selection, rows, elements_mut(out.bytes));
}

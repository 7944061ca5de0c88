//! Ops that take integer indices. An index out of range fails the run.

use super::{Grad, OpDef, Types, Vjp, exactly};
use crate::error::{Result, ensure, error};
use crate::ir::{Dim, Type};
use crate::tensor::{DType, Scalar};

/// `index` as a position among `count`.
#[inline]
pub(crate) fn checked_index(index: Scalar, count: usize) -> Result<usize> {
    match index {
        Scalar::Int(index) if (0..count as i128).contains(&index) => Ok(index as usize),
        _ => Err(error!(Run, "index {index} is outside 0..{count}")),
    }
}

/// Looks up rows of a table: `[rows, ...]` by indices `[n...]` gives `[n..., ...]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gather;

impl OpDef for Gather {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [table, indices] = exactly(operands)?;
        table.dim(0)?;
        let shape = indices.require_integer()?.shape().iter().chain(&table.shape()[1..]);
        Ok([table.with_shape(shape)].into())
    }

    fn mixes_rows(&self, operands: &[&Type]) -> bool {
        operands[0].mentions_active()
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (table, _, dy) = cx.parts();
        dy.apply_with(ScatterAdd { rows: table.ty().shape()[0].clone() }, cx.operands[1]).into()
    }
}

/// Adds each row of the first operand to the indexed row of a table of zeros, in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScatterAdd {
    pub(crate) rows: Dim,
}

impl OpDef for ScatterAdd {
    fn name(&self) -> &'static str {
        "scatter_add"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [terms, indices] = exactly(operands)?;
        let row = terms.require_float()?.shape().strip_prefix(indices.require_integer()?.shape());
        let row = row.ok_or_else(|| error!(Type, "needs one index for each row"))?;
        Ok([terms.with_shape([&self.rows].into_iter().chain(row))].into())
    }

    fn mixes_rows(&self, _: &[&Type]) -> bool {
        true
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        cx.parts().2.gather(cx.operands[1]).into()
    }
}

/// Adds a last axis that is true only at each index.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OneHot {
    pub(crate) classes: Dim,
}

impl OpDef for OneHot {
    fn name(&self) -> &'static str {
        "one_hot"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [indices] = exactly(operands)?;
        ensure!(self.classes.fixed() != Some(0), Type, "there are no classes");
        let shape = indices.require_integer()?.shape().iter().chain([&self.classes]);
        Ok([Type::new(DType::Bool, shape)].into())
    }
}

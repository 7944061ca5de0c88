//! Ops that take integer indices. An index out of range fails the run, unless the op says otherwise.

use smallvec::{SmallVec, smallvec};

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Binary, Grad, OpDef, Reduction, Types, Vjp, exactly};
use crate::error::{Result, ensure, error};
use crate::ir::{Dim, Type, Var};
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

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::OperandAxis { operand: 0, axis: 0 }]),
            failure: Failure::OnValues,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [table, indices] = exactly(operands)?;
        table.dim(0)?;
        let shape = indices.require_integer()?.shape().iter().chain(&table.shape()[1..]);
        Ok([table.with_shape(shape)].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (table, _, dy) = cx.parts();
        dy.apply_with(ScatterAdd { rows: table.ty().shape()[0].clone() }, cx.operands[1]).into()
    }
}

/// A [`Gather`] along any axis, which the axes of the indices replace, or along several in one pass, each with a vector
/// of `i64`. The compiler makes it after gradients are taken, of gathers between transposes and of pads.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GatherAlong {
    /// Ascending. Each has an operand of indices, after the table.
    pub(crate) axes: SmallVec<[usize; 2]>,
    /// Whether an index out of range fails the run, rather than giving zeros.
    pub(crate) is_checked: bool,
}

impl GatherAlong {
    pub(crate) fn axis(axis: usize) -> Self {
        Self { axes: smallvec![axis], is_checked: true }
    }
}

impl OpDef for GatherAlong {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn attributes(&self) -> String {
        format!("axes={:?}{}", self.axes, if self.is_checked { "" } else { " or zero" })
    }

    fn describe(&self) -> Description {
        let axes = self.axes.iter().map(|&axis| Mixed::OperandAxis { operand: 0, axis });
        Description {
            axes: AxisFlow::mixes(Vec::from_iter(axes.chain((1..=self.axes.len()).map(Mixed::Operand)))),
            failure: if self.is_checked { Failure::OnValues } else { Failure::Never },
            ..Gather.describe()
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        ensure!(operands.len() == self.axes.len() + 1, Type, "needs indices for each axis");
        let mut shape = operands[0].shape().to_vec();
        for (&axis, indices) in self.axes.iter().zip(&operands[1..]).rev() {
            operands[0].dim(axis)?;
            let is_vector = indices.dtype() == DType::I64 && indices.rank() == 1;
            ensure!(is_vector || self.axes.len() == 1, Type, "expected vectors of indices");
            shape.splice(axis..=axis, indices.require_integer()?.shape().iter().cloned());
        }
        Ok([operands[0].with_shape(shape)].into())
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

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::Sizes]).and_reduces(Reduction::Sum),
            failure: Failure::OnValues,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [terms, indices] = exactly(operands)?;
        Binary::Add.infer(&[terms, terms])?;
        let row = terms.shape().strip_prefix(indices.require_integer()?.shape());
        let row = row.ok_or_else(|| error!(Type, "needs one index for each row"))?;
        Ok([terms.with_shape([&self.rows].into_iter().chain(row))].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        cx.parts().2.gather(cx.operands[1]).into()
    }
}

/// A table with the rows at some indices replaced. The last of equal indices counts, and one out of
/// range is skipped: it cannot fail, so that it can write state in place.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scatter;

impl OpDef for Scatter {
    fn name(&self) -> &'static str {
        "scatter"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::OperandAxis { operand: 0, axis: 0 }, Mixed::Operand(1)]),
            failure: Failure::Never,
            splitting: Splitting::Never,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [table, indices, rows] = exactly(operands)?;
        ensure!(indices.dtype() == DType::I64 && indices.rank() == 1, Type, "expected a vector of indices");
        let expected = &Gather.infer(&[table, indices])?[0];
        ensure!(rows == expected, Type, "the new rows must be {expected}, not {rows}");
        Ok([table.clone()].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, operand: usize) -> Grad<'g> {
        let (table, _, dy) = cx.parts();
        let indices = cx.operands[1];
        let rows = cx.operands[2];
        let scatter = |table: Var<'g>, rows| table.guard().emit(Scatter, &[table, indices, rows])[0];
        if operand == 0 {
            return scatter(dy, rows.fill_like(0.0)).into();
        }
        let order = indices.indices_along(0);
        let counts = scatter(table.indices_along(0), order).gather(indices).equal(order);
        counts.aligned_first(rows.ty().rank()).select(dy.gather(indices), 0.0).into()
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

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::Sizes]),
            failure: Failure::OnValues,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [indices] = exactly(operands)?;
        ensure!(self.classes.fixed() != Some(0), Type, "there are no classes");
        let shape = indices.require_integer()?.shape().iter().chain([&self.classes]);
        Ok([Type::new(DType::Bool, shape)].into())
    }
}

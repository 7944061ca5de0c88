//! Ops that take integer indices. An index out of range fails the run, unless the op says otherwise.

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Binary, Compare, Grad, OpDef, Reduction, Types, Vjp, exactly};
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

/// The order that sorts the last axis ascending. Ties keep their order, and NaN comes last.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ArgSort;

impl ArgSort {
    /// The order of `count` elements.
    pub(crate) fn of(count: usize, element: &dyn Fn(usize) -> Scalar) -> Vec<usize> {
        let is_less =
            |a: Scalar, b: Scalar| Compare::Less.apply(a, b).is_true() || (b.real().is_nan() && !a.real().is_nan());
        let mut order: Vec<_> = (0..count).collect();
        order.sort_by(|&a, &b| is_less(element(b), element(a)).cmp(&is_less(element(a), element(b))));
        order
    }
}

impl OpDef for ArgSort {
    fn name(&self) -> &'static str {
        "argsort"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::LastAxis]),
            failure: Failure::Never,
            splitting: Splitting::Never,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        x.dim(0)?;
        Ok([Compare::Less.infer(&[x, x])?[0].with_dtype(DType::I64)].into())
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

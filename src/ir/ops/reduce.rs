//! Reductions over dense axes.

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Binary, Compare, Grad, OpDef, Relation, Requirement, Types, Vjp, exactly};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::{Dim, Type};
use crate::tensor::{DType, Scalar};

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reduction {
    Sum,
    Max,
}

impl Reduction {
    pub(crate) fn combiner(self) -> Binary {
        if self == Reduction::Sum { Binary::Add } else { Binary::Max }
    }

    /// The result for no elements.
    pub(crate) fn identity(self, dtype: DType) -> Scalar {
        let lowest = if dtype == DType::Bool { 0.0 } else { f64::NEG_INFINITY };
        Scalar::of(dtype, if self == Reduction::Sum { 0.0 } else { lowest })
    }
}

/// Reduces over some axes, which are dropped or kept with size 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Reduce {
    pub(crate) reduction: Reduction,
    /// Ascending.
    pub(crate) axes: Vec<usize>,
    pub(crate) keep: bool,
}

impl Reduce {
    pub(crate) fn shape(&self, x: &Type, keep: bool) -> Vec<Dim> {
        let size = |(axis, dim): (usize, &Dim)| match self.axes.contains(&axis) {
            true => keep.then_some(Dim::ONE),
            false => Some(dim.clone()),
        };
        x.shape().iter().enumerate().filter_map(size).collect_dyn()
    }
}

impl OpDef for Reduce {
    fn name(&self) -> &'static str {
        if self.reduction == Reduction::Sum { "sum" } else { "max" }
    }

    fn attributes(&self) -> String {
        format!("axes={:?}", self.axes)
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::reduces(self.reduction),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        self.reduction.combiner().infer(&[x, x])?;
        x.dim(self.axes.last().copied().unwrap_or(usize::MAX))?;
        ensure!(self.axes.is_sorted_by(|a, b| a < b), Type, "the axes are not ascending");
        Ok([x.with_shape(self.shape(x, self.keep))].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (x, y, dy) = cx.parts();
        let kept = self.shape(&x.ty(), true);
        let leading = self.axes.iter().copied().eq(0..self.axes.len());
        let dy = if leading { dy } else { dy.reshaped(&kept) };
        Grad::Whole(match self.reduction {
            Reduction::Sum => dy.broadcast_like(x),
            Reduction::Max => {
                // Ties share the gradient equally.
                let chosen = x.equal(y.reshaped(&kept)).cast(x.dtype());
                chosen * (dy / chosen.sum_axes(self.axes.clone(), true))
            }
        })
    }
}

/// The position of the first maximum along an axis, where NaN counts as the greatest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ArgMax {
    pub(crate) axis: usize,
}

impl ArgMax {
    /// The position of the first maximum of `values`, if there are any.
    #[inline]
    pub(crate) fn of(values: impl Iterator<Item = Scalar>) -> Option<usize> {
        let beats = |new: Scalar, best: Scalar| !best.real().is_nan() && !Compare::LessEqual.apply(new, best).is_true();
        let best = values.enumerate().reduce(|best, new| if beats(new.1, best.1) { new } else { best });
        best.map(|(position, _)| position)
    }
}

impl OpDef for ArgMax {
    fn name(&self) -> &'static str {
        "argmax"
    }

    fn attributes(&self) -> String {
        format!("axis={}", self.axis)
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::Axis(self.axis)]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let max = Reduce { reduction: Reduction::Max, axes: vec![self.axis], keep: false };
        Ok([max.infer(operands)?[0].with_dtype(DType::I64)].into())
    }

    fn requirements(&self, operands: &[&Type]) -> Vec<Requirement> {
        let size = &operands[0].shape()[self.axis];
        Requirement::unless_evident(Relation::AtMost, &Dim::ONE, size).into_iter().collect_dyn()
    }
}

/// Combines each element with all before it along an axis, or all after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cumulative {
    pub(crate) axis: usize,
    /// Whether it multiplies the elements, rather than adding them.
    pub(crate) multiplies: bool,
    pub(crate) reverse: bool,
}

impl Cumulative {
    pub(crate) fn combiner(self) -> Binary {
        if self.multiplies { Binary::Mul } else { Binary::Add }
    }
}

impl OpDef for Cumulative {
    fn name(&self) -> &'static str {
        if self.multiplies { "cumprod" } else { "cumsum" }
    }

    fn attributes(&self) -> String {
        format!("axis={}{}", self.axis, if self.reverse { " reverse" } else { "" })
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::Axis(self.axis)]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        x.dim(self.axis)?;
        self.combiner().infer(&[x, x])
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (x, y, dy) = cx.parts();
        let sum = Cumulative { multiplies: false, ..*self };
        let onward = Cumulative { reverse: !self.reverse, ..sum };
        if !self.multiplies {
            return dy.apply(onward).into();
        }
        // Of the zeros only the first has a gradient, from the products that leave it out.
        let is_zero = x.equal(0.0);
        let is_first = is_zero & is_zero.cast(DType::I64).apply(sum).equal(1.0);
        let at_first = (dy * is_first.select(1.0, x).apply(*self)).apply(onward);
        is_first.select(at_first, (dy * y).apply(onward) / is_zero.select(1.0, x)).into()
    }
}

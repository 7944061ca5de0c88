//! Ops that rearrange elements.

use std::borrow::Cow;

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Grad, OpDef, Reduction, Relation, Requirement, Types, Vjp, exactly, require_same_dtype};
use crate::erased::{IteratorExt, SliceExt};
use crate::error::{Result, ensure, error};
use crate::ir::{Dim, Type};

/// The same elements in the same order, under another shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Reshape {
    pub(crate) shape: Vec<Dim>,
}

impl OpDef for Reshape {
    fn name(&self) -> &'static str {
        "reshape"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        let from = x.count();
        let shape = &self.shape;
        ensure!(from.may_equal(&Dim::product(shape)), Type, "{from} elements do not fill {shape:?}");
        Ok([x.with_shape(shape)].into())
    }

    fn requirements(&self, operands: &[&Type]) -> Vec<Requirement> {
        let from = operands[0].count();
        let to = Dim::product(&self.shape);
        Requirement::unless_evident(Relation::Equal, &from, &to).into_iter().collect_dyn()
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (x, _, dy) = cx.parts();
        dy.reshaped(x.ty().shape()).into()
    }
}

/// The operand under other names for its sizes, which a run checks are the same.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conform {
    pub(crate) shape: Vec<Dim>,
    /// The op that needs the sizes to agree, for the error.
    pub(crate) reason: Cow<'static, str>,
}

impl OpDef for Conform {
    fn name(&self) -> &'static str {
        "conform"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        ensure!(x.may_have_shape(&self.shape), Type, "shapes {:?} and {:?} differ", x.shape(), self.shape);
        Ok([x.with_shape(&self.shape)].into())
    }

    fn requirements(&self, operands: &[&Type]) -> Vec<Requirement> {
        let mut requirements = Vec::new();
        for (from, to) in operands[0].shape().iter().zip(&self.shape) {
            requirements.extend(Requirement::unless_evident(Relation::Equal, from, to));
            for (from, to) in from.levels().into_iter().rev().zip(to.levels().into_iter().rev()) {
                requirements.extend(Requirement::unless_evident(Relation::SameLengths, from, to));
            }
        }
        requirements
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (x, _, dy) = cx.parts();
        dy.apply(Conform { shape: x.ty().shape().to_vec(), reason: self.reason.clone() }).into()
    }
}

/// The pairs of sizes that broadcasting aligns: from the last axis back.
fn aligned<'a>(small: &'a [Dim], large: &'a [Dim]) -> impl Iterator<Item = (&'a Dim, &'a Dim)> {
    small.iter().rev().zip(large.iter().rev())
}

fn require_stretchable(small: &[Dim], large: &[Dim]) -> Result<()> {
    let fits = |(from, to): (&Dim, &Dim)| from.may_equal(&Dim::ONE) || from.may_equal(to);
    let fits = small.len() <= large.len() && aligned(small, large).all(fits);
    ensure!(fits, Type, "cannot stretch {small:?} to {large:?}");
    Ok(())
}

fn stretch_requirements(small: &[Dim], large: &[Dim]) -> Vec<Requirement> {
    let requirement = |(from, to)| Requirement::unless_evident(Relation::Stretches, from, to);
    aligned(small, large).filter_map(requirement).collect_dyn()
}

/// Repeats the operand along new leading axes, and along axes whose size is 1 in this run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Broadcast {
    pub(crate) shape: Vec<Dim>,
}

impl OpDef for Broadcast {
    fn name(&self) -> &'static str {
        "broadcast"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        require_stretchable(x.shape(), &self.shape)?;
        Ok([x.with_shape(&self.shape)].into())
    }

    fn requirements(&self, operands: &[&Type]) -> Vec<Requirement> {
        stretch_requirements(operands[0].shape(), &self.shape)
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (x, _, dy) = cx.parts();
        let ty = x.ty();
        let new_axes = self.shape.len() - x.ty().rank();
        if !self.requirements(&[&ty]).is_empty() {
            return dy.apply(SumTo { shape: ty.shape().to_vec() }).into();
        }
        let stretched = |&axis: &usize| axis < new_axes || ty.shape()[axis - new_axes] != self.shape[axis];
        let axes = (0..self.shape.len()).filter(stretched).collect_dyn();
        dy.sum_axes(axes, new_axes == 0).reshaped(ty.shape()).into()
    }
}

/// Undoes a [`Broadcast`] from `shape`, summing over the axes that it stretched in this run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SumTo {
    pub(crate) shape: Vec<Dim>,
}

impl OpDef for SumTo {
    fn name(&self) -> &'static str {
        "sum_to"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::reduces(Reduction::Sum),
            failure: Failure::Never,
            splitting: Splitting::Never,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        require_stretchable(&self.shape, x.require_float()?.shape())?;
        Ok([x.with_shape(&self.shape)].into())
    }

    fn requirements(&self, operands: &[&Type]) -> Vec<Requirement> {
        stretch_requirements(&self.shape, operands[0].shape())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (x, _, dy) = cx.parts();
        dy.broadcast_like(x).into()
    }
}

/// Axis `i` of the result is axis `order[i]` of the operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Transpose {
    pub(crate) order: Vec<usize>,
}

impl Transpose {
    pub(crate) fn inverse(&self) -> Transpose {
        let mut order: Vec<_> = (0..self.order.len()).collect_dyn();
        order.sort_dyn_by_key(|&axis| self.order[axis]);
        Transpose { order }
    }

    /// Whether this swaps the last two axes and nothing else.
    pub(crate) fn is_of_matrices(&self) -> bool {
        let Some(batch) = self.order.len().checked_sub(2) else { return false };
        self.order.iter().copied().eq((0..batch).chain([batch + 1, batch]))
    }
}

impl OpDef for Transpose {
    fn name(&self) -> &'static str {
        "transpose"
    }

    fn attributes(&self) -> String {
        format!("order={:?}", self.order)
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        let order = &self.order;
        let rank = x.rank();
        let complete = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
        ensure!(complete, Type, "{order:?} is not an order of {rank} axes");
        Ok([x.with_shape(order.iter().map(|&axis| &x.shape()[axis]))].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        cx.parts().2.apply(self.inverse()).into()
    }
}

/// A range of one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slice {
    pub(crate) axis: usize,
    /// The start, and the end beyond the last element.
    pub(crate) bounds: [Dim; 2],
}

impl OpDef for Slice {
    fn name(&self) -> &'static str {
        "slice"
    }

    fn attributes(&self) -> String {
        format!("axis={} {}..{}", self.axis, self.bounds[0], self.bounds[1])
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::Axis(self.axis), Mixed::Sizes]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        let [start, end] = &self.bounds;
        let size = x.dim(self.axis)?;
        let gaps = [start.clone(), end.clone() - start, size.clone() - end];
        let fits = gaps.iter().all(|gap| gap.number().is_none_or(|gap| gap >= 0));
        ensure!(fits, Type, "{start}..{end} is not a range of an axis of size {size}");
        Ok([x.with_dim(self.axis, &gaps[1])].into())
    }

    fn requirements(&self, operands: &[&Type]) -> Vec<Requirement> {
        let [start, end] = &self.bounds;
        let size = &operands[0].shape()[self.axis];
        // Sizes saturate at zero, so a start that may be negative is checked by the length.
        let rest = size.clone() - start;
        let pairs = [(start, end), (end, size), (&rest, size)].into_iter();
        pairs.filter_map(|(a, b)| Requirement::unless_evident(Relation::AtMost, a, b)).collect_dyn()
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        Grad::Part { axis: self.axis, start: self.bounds[0].clone(), value: cx.parts().2 }
    }
}

/// Joins the operands along an axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Concat {
    pub(crate) axis: usize,
}

impl OpDef for Concat {
    fn name(&self) -> &'static str {
        "concat"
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
        let first = operands.first().ok_or_else(|| error!(Type, "there is nothing to join"))?;
        let axis = self.axis;
        let mut total = Dim::from(0);
        for part in operands {
            require_same_dtype(first, part)?;
            total = total + part.dim(axis)?;
            let fits = part.with_dim(axis, 0) == first.with_dim(axis, 0);
            ensure!(fits, Type, "the shapes differ in more than axis {axis}");
        }
        Ok([first.with_dim(axis, total)].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, operand: usize) -> Grad<'g> {
        let sizes = cx.operands.iter().map(|part| part.ty().shape()[self.axis].clone());
        let end = |parts: usize| sizes.clone().take(parts).fold(Dim::from(0), |sum, size| sum + size);
        cx.parts().2.apply(Slice { axis: self.axis, bounds: [end(operand), end(operand + 1)] }).into()
    }
}

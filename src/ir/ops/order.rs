//! Ops that give the positions of elements in sorted order.

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Compare, OpDef, Requirement, Slice, Types, exactly};
use crate::error::{Result, ensure};
use crate::ir::{Dim, Type, Var, Vars};
use crate::tensor::{DType, Scalar};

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
            splitting: Splitting::Allowed,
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

/// The positions of the first `count` elements once the last axis is sorted. Ties keep their order, and NaN counts as
/// the greatest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TopK {
    pub(crate) count: Dim,
    pub(crate) is_descending: bool,
}

impl OpDef for TopK {
    fn name(&self) -> &'static str {
        "top_k"
    }

    fn attributes(&self) -> String {
        if self.is_descending { "" } else { "ascending" }.to_owned()
    }

    fn describe(&self) -> Description {
        Description { axes: AxisFlow::mixes([Mixed::LastAxis, Mixed::Sizes]), ..ArgSort.describe() }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let order = ArgSort.infer(operands)?.remove(0);
        let last = order.rank() - 1;
        let (count, size) = (&self.count, &order.shape()[last]);
        let gaps = [count.clone(), size.clone() - count];
        ensure!(
            gaps.iter().all(|gap| gap.number().is_none_or(|gap| gap >= 0)),
            Type,
            "cannot take {count} of {size} elements"
        );
        Ok([order.with_dim(last, count)].into())
    }

    fn requirements(&self, operands: &[&Type]) -> Vec<Requirement> {
        let first = Slice { axis: operands[0].rank() - 1, bounds: [0.into(), self.count.clone()] };
        first.requirements(operands)
    }

    fn definition<'g>(&self, operands: &[Var<'g>]) -> Option<Vars<'g>> {
        let x = operands[0];
        let axis = x.ty().rank() - 1;
        let order = match self.is_descending {
            true => x.size_of_axis(axis) - 1.0 - x.flipped(axis).apply(ArgSort).flipped(axis),
            false => x.apply(ArgSort),
        };
        let is_whole = x.ty().shape()[axis] == self.count;
        let first = if is_whole { order } else { order.apply(Slice { axis, bounds: [0.into(), self.count.clone()] }) };
        Some(Vars::from_elem(first, 1))
    }
}

//! Indexing within each sequence, or within each row of a dense batch.

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Binary, Grad, OpDef, Reduction, Types, Vjp, exactly, innermost_levels};
use crate::error::{Result, ensure, error};
use crate::ir::{Dim, Type};
use crate::tensor::DType;

/// Takes items of a source by their positions within the same member of a batch.
///
/// Each operand has its own number of levels under the batch. Without any, a member of the source
/// is a row, whose items lie along axis 1. So `[n, k, ...]` or `[n/a, ...]` by positions `[n, p...]`
/// or `[n/b, p...]` gives the shape of the positions and then that of an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Take {
    /// The levels of the source and of the positions.
    pub(crate) depths: [usize; 2],
    /// Whether a position out of range fails the run, rather than giving zeros.
    pub(crate) is_checked: bool,
}

impl Take {
    /// The number of axes of the source before those of an item.
    pub(crate) fn leading_axes(self) -> usize {
        if self.depths[0] == 0 { 2 } else { 1 }
    }

    fn result(self, source: &Type, positions: &Type) -> Result<Type> {
        ensure!(positions.dtype() == DType::I64, Type, "expected positions of i64");
        source.dim(self.leading_axes() - 1)?;
        let batch = |rows, depth| std::iter::successors(Some(rows), |dim: &&Dim| dim.parent()).nth(depth);
        let own = batch(source.dim(0)?, self.depths[0]);
        let other = batch(positions.dim(0)?, self.depths[1]);
        ensure!(own.is_some() && own == other, Type, "the positions are of another batch");
        Ok(source.with_shape(positions.shape().iter().chain(&source.shape()[self.leading_axes()..])))
    }

    fn levels(self, source: &[Dim], positions: &Type) -> Vec<Vec<Dim>> {
        vec![innermost_levels(&source[0], self.depths[0]), innermost_levels(&positions.shape()[0], self.depths[1])]
    }
}

impl OpDef for Take {
    fn name(&self) -> &'static str {
        "take"
    }

    fn attributes(&self) -> String {
        format!("levels={:?}{}", self.depths, if self.is_checked { "" } else { " or zero" })
    }

    fn describe(&self) -> Description {
        let items = Mixed::OperandAxis { operand: 0, axis: 1 };
        Description {
            axes: if self.depths[0] == 0 { AxisFlow::mixes([items]) } else { AxisFlow::INDEPENDENT },
            failure: if self.is_checked { Failure::OnValues } else { Failure::Never },
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [source, positions] = exactly(operands)?;
        Ok([self.result(source, positions)?].into())
    }

    fn sequence_levels(&self, operands: &[&Type]) -> Vec<Vec<Dim>> {
        self.levels(operands[0].shape(), operands[1])
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (source, _, dy) = cx.parts();
        dy.apply_with(Spread { depths: self.depths, shape: source.ty().shape().to_vec() }, cx.operands[1]).into()
    }
}

/// Adds the items that a [`Take`] would give onto the items that they came from, in zeros of `shape`, in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spread {
    pub(crate) depths: [usize; 2],
    pub(crate) shape: Vec<Dim>,
}

impl Spread {
    pub(crate) fn adjoint(&self) -> Take {
        Take { depths: self.depths, is_checked: false }
    }
}

impl OpDef for Spread {
    fn name(&self) -> &'static str {
        "spread"
    }

    fn attributes(&self) -> String {
        format!("levels={:?}", self.depths)
    }

    fn describe(&self) -> Description {
        let axes = if self.depths[0] == 0 { AxisFlow::mixes([Mixed::Size(1)]) } else { AxisFlow::INDEPENDENT };
        Description {
            axes: axes.and_reduces(Reduction::Sum),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [items, positions] = exactly(operands)?;
        Binary::Add.infer(&[items, items])?;
        let result = items.with_shape(&self.shape);
        let fits = self.adjoint().result(&result, positions)? == *items;
        fits.then(|| [result].into()).ok_or_else(|| error!(Type, "needs one position for each item"))
    }

    fn sequence_levels(&self, operands: &[&Type]) -> Vec<Vec<Dim>> {
        self.adjoint().levels(&self.shape, operands[1])
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        cx.parts().2.apply_with(self.adjoint(), cx.operands[1]).into()
    }
}

//! Ops between the rows of a ragged axis and the sequences of its innermost level.

use super::description::{AxisFlow, Description, Failure, Halves, Splitting};
use super::{Grad, OpDef, Types, Vjp, exactly};
use crate::error::{Result, ensure};
use crate::ir::ops::Binary;
use crate::ir::{Dim, Type};
use crate::tensor::DType;

/// How the rows of a sequence become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pooling {
    Sum,
    Max,
    First,
    Last,
}

impl Pooling {
    fn attribute(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// Pools each sequence, column by column. An empty one gives zeros.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SegmentReduce(pub(crate) Pooling);

impl OpDef for SegmentReduce {
    fn name(&self) -> &'static str {
        "sequence_pool"
    }

    fn attributes(&self) -> String {
        self.0.attribute()
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        match self.0 {
            Pooling::Sum => drop(Binary::Add.infer(&[x, x])?),
            Pooling::Max => drop(Binary::Max.infer(&[x, x])?),
            Pooling::First | Pooling::Last => {}
        }
        Ok([x.with_dim(0, x.require_ragged()?.1)].into())
    }

    fn sequence_levels(&self, operands: &[&Type]) -> Vec<Vec<Dim>> {
        vec![operands[0].shape()[..1].to_vec()]
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (x, _, dy) = cx.parts();
        let spread = dy.apply(SegmentExpand { level: x.ty().shape()[0].clone() });
        Grad::Whole(match self.0 {
            Pooling::Sum => spread,
            chosen => x.apply(SegmentMask(chosen)).select(spread, 0.0),
        })
    }
}

/// True at the elements that [`SegmentReduce`] takes; for a maximum, at the first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SegmentMask(pub(crate) Pooling);

impl OpDef for SegmentMask {
    fn name(&self) -> &'static str {
        "sequence_choice"
    }

    fn attributes(&self) -> String {
        self.0.attribute()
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
        ensure!(self.0 != Pooling::Sum, Type, "a sum takes every element");
        SegmentReduce(self.0).infer(operands)?;
        Ok([operands[0].with_dtype(DType::Bool)].into())
    }

    fn sequence_levels(&self, operands: &[&Type]) -> Vec<Vec<Dim>> {
        SegmentReduce(self.0).sequence_levels(operands)
    }
}

/// Repeats row `i` for each row of sequence `i` of a level.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SegmentExpand {
    pub(crate) level: Dim,
}

impl OpDef for SegmentExpand {
    fn name(&self) -> &'static str {
        "sequence_expand"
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
        let level = &self.level;
        ensure!(level.parent() == Some(x.dim(0)?), Type, "needs a row for each sequence of {level}");
        Ok([x.with_dim(0, level)].into())
    }

    fn sequence_levels(&self, _: &[&Type]) -> Vec<Vec<Dim>> {
        vec![vec![self.level.clone()]]
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        cx.parts().2.apply(SegmentReduce(Pooling::Sum)).into()
    }
}

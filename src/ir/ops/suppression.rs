//! Greedy non-maximum suppression, which chooses among the overlapping boxes of a detector.

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{OpDef, Types, exactly};
use crate::error::{Result, ensure};
use crate::ir::{Dim, Type};
use crate::tensor::DType;

/// For each image and class, goes through the candidates from the highest score down, and chooses each whose intersection
/// over union with every chosen box is at most a threshold. Of equal scores, the first comes first.
///
/// | operand | type |
/// | --- | --- |
/// | boxes, as the two lower and then the two upper coordinates | `f32[images, boxes, 4]` |
/// | scores | `f32[images, classes, boxes]` |
/// | whether each is a candidate | `bool[images, classes, boxes]` |
/// | the threshold | `f64[]` |
///
/// The result is `i64[images, classes, count]`: the indices of the first `count` chosen boxes, and then -1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Suppression {
    pub(crate) count: Dim,
}

impl OpDef for Suppression {
    fn name(&self) -> &'static str {
        "non_max_suppression"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::InnerAxes, Mixed::Sizes]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [boxes, scores, candidates, threshold] = exactly(operands)?;
        ensure!(
            scores.dtype() == DType::F32 && scores.rank() == 3,
            Type,
            "expected scores `f32[images, classes, boxes]`"
        );
        let expected = scores.with_shape([scores.dim(0)?.clone(), scores.dim(2)?.clone(), 4.into()]);
        ensure!(*boxes == expected, Type, "expected the boxes as {expected}");
        ensure!(*candidates == scores.with_dtype(DType::Bool), Type, "expected a bool for each score");
        ensure!(*threshold == Type::scalar(DType::F64), Type, "expected one f64 as the threshold");
        Ok([scores.with_dtype(DType::I64).with_dim(2, &self.count)].into())
    }
}

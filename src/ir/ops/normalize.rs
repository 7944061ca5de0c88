//! Ops that rescale along an axis. They are primitives for the sake of their short gradients.

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Grad, OpDef, Types, Vjp, exactly};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::Type;
use crate::tensor::Scalar;

/// Exponentiates and normalises to a sum of one along `axis`, or gives the logarithm of that.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Softmax {
    pub(crate) axis: usize,
    pub(crate) log: bool,
}

impl OpDef for Softmax {
    fn name(&self) -> &'static str {
        if self.log { "log_softmax" } else { "softmax" }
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
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        x.require_float()?.dim(self.axis)?;
        Ok([x.clone()].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        // Reads only the result, so the logits can be freed after the forward pass.
        let (_, y, dy) = cx.parts();
        let axis = self.axis as isize;
        Grad::Whole(match self.log {
            true => dy - y.exp() * dy.sum_keepdims(axis),
            false => {
                // A fully masked row of scores gives NaN, which attention then replaces with zeros. Nothing depends
                // on such a result, so it passes on no gradient, rather than 0 · NaN.
                let y = (y.not_equal(y) & dy.equal(0.0)).select(0.0, y);
                y * (dy - (dy * y).sum_keepdims(axis))
            }
        })
    }
}

/// Standardises along `axis`. The results are `(x - mean)·scale`, and `scale`, which is
/// `1 / sqrt(variance + epsilon)` with the axis kept.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Normalize {
    pub(crate) axis: usize,
    pub(crate) epsilon: Scalar,
}

impl OpDef for Normalize {
    fn name(&self) -> &'static str {
        "normalize"
    }

    fn attributes(&self) -> String {
        format!("axis={} epsilon={}", self.axis, self.epsilon)
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::Axis(self.axis)]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 2,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        x.require_float()?.dim(self.axis)?;
        ensure!(self.epsilon.real() >= 0.0, Type, "epsilon must be at least 0, not {}", self.epsilon);
        Ok([x.clone(), x.with_dim(self.axis, 1)].into_iter().collect_dyn())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let y = cx.results[0];
        let scale = cx.results[1];
        let axis = self.axis as isize;
        let through_y = cx.grads[0].map(|dy| (dy - dy.mean_keepdims(axis) - y * (dy * y).mean_keepdims(axis)) * scale);
        let through_scale = cx.grads[1].map(|ds| y * (-ds * scale * scale / y.size_of(&[self.axis])));
        through_y.into_iter().chain(through_scale).reduce(|a, b| a + b).map_or(Grad::Zero, Grad::Whole)
    }
}

/// Makes the rows of a matrix orthonormal by Gram-Schmidt, for initializers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Orthonormalize;

impl Orthonormalize {
    /// Applies the op in place to independent rows of `width` elements.
    pub(crate) fn apply(matrix: &mut [f64], width: usize) {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        for start in (0..matrix.len()).step_by(width.max(1)) {
            let (done, rest) = matrix.split_at_mut(start);
            let row = &mut rest[..width];
            for earlier in done.chunks(width) {
                let overlap = dot(row, earlier);
                row.iter_mut().zip(earlier).for_each(|(x, e)| *x -= overlap * e);
            }
            let norm = dot(row, row).sqrt();
            row.iter_mut().for_each(|x| *x /= norm);
        }
    }
}

impl OpDef for Orthonormalize {
    fn name(&self) -> &'static str {
        "orthonormalize"
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::Operand(0)]),
            failure: Failure::Never,
            splitting: Splitting::Never,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        ensure!(x.rank() == 2 && x.dtype() == crate::DType::F64, Type, "expected a matrix of f64");
        Ok([x.clone()].into())
    }
}

//! The discrete Fourier transform.

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Grad, OpDef, Types, Vjp, exactly};
use crate::error::{Result, ensure};
use crate::ir::Type;

/// Transforms complex numbers along `axis`. Their real and imaginary parts are the two floats of the last axis.
///
/// Neither direction divides by the length, so each is the adjoint of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fourier {
    pub(crate) axis: usize,
    /// Whether the exponents are positive.
    pub(crate) is_inverse: bool,
}

impl OpDef for Fourier {
    fn name(&self) -> &'static str {
        "fft"
    }

    fn attributes(&self) -> String {
        format!("axis={}{}", self.axis, if self.is_inverse { " inverse" } else { "" })
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::Axis(self.axis), Mixed::LastAxis]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = exactly(operands)?;
        let has_pairs = x.require_float()?.shape().last().is_some_and(|parts| parts.fixed() == Some(2));
        ensure!(has_pairs, Type, "the last axis must hold a real and an imaginary part");
        ensure!(self.axis < x.rank() - 1, Type, "there is no axis {} before the last", self.axis);
        Ok([x.clone()].into())
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        let (_, _, dy) = cx.parts();
        dy.apply(Fourier { is_inverse: !self.is_inverse, ..*self }).into()
    }
}

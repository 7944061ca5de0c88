//! Reading the bits of elements as another dtype.

use super::description::{AxisFlow, Description, Failure, Halves, Splitting};
use super::{Grad, OpDef, Types, Vjp, exactly};
use crate::error::{Result, ensure};
use crate::ir::Type;
use crate::tensor::DType;

/// Keeps the bits of each element, in a dtype of the same size. That cannot be `bool`, in which most bytes mean nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BitCast(pub(crate) DType);

impl OpDef for BitCast {
    fn name(&self) -> &'static str {
        "bitcast"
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
        ensure!(x.dtype().size() == self.0.size(), Type, "{} and {} differ in size", x.dtype(), self.0);
        ensure!(self.0 != DType::Bool, Type, "most bytes are no bool");
        Ok([x.with_dtype(self.0)].into())
    }

    fn vjp<'g>(&self, _: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        Grad::Zero
    }
}

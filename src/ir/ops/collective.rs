//! The one op by which the replicas of a sharded block exchange values.

use super::description::{AxisFlow, Description, Failure, Halves, Splitting};
use super::{OpDef, Reduction, Types};
use crate::error::{Result, ensure};
use crate::ir::Type;
use crate::ir::print::list;

/// How the replicas' values of an operand become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Merge {
    /// Element by element, in the order of the replicas.
    Reduce(Reduction),
    /// End to end along an axis. The result is larger than its type says, so no node may read it.
    Join(usize),
}

/// Merges each operand over all replicas. It is added after gradients are taken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Collective(pub(crate) Vec<Merge>);

impl OpDef for Collective {
    fn name(&self) -> &'static str {
        "collective"
    }

    fn attributes(&self) -> String {
        list(self.0.iter().map(|merge| match merge {
            Merge::Reduce(Reduction::Sum) => "sum",
            Merge::Reduce(Reduction::Max) => "max",
            Merge::Join(_) => "join",
        }))
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::INDEPENDENT,
            failure: Failure::OnResources,
            splitting: Splitting::Never,
            results: self.0.len(),
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        ensure!(operands.len() == self.0.len(), Type, "takes {} operands, not {}", self.0.len(), operands.len());
        Ok(operands.iter().copied().cloned().collect())
    }
}

//! Identity ops that change only how gradients are built or when they run.
//!
//! [`CustomGradient`] and [`Recompute`] are *annotations*: `append_backward` reads them, and a run drops them before it
//! compiles anything. A [`Barrier`] stays until the plan.

use super::description::{AxisFlow, Description, Failure, Halves, Splitting};
use super::{Grad, Op, OpDef, Types, Vjp};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::{Block, Dim, Type};

fn describe_identity(results: usize) -> Description {
    Description {
        axes: AxisFlow::INDEPENDENT,
        failure: Failure::Never,
        splitting: Splitting::Allowed,
        results,
        halves: Halves::Kept,
    }
}

/// The types of the first `count` operands, which an identity op passes on.
fn leading_types(operands: &[&Type], count: usize) -> Result<Types> {
    let leading = operands.get(..count).filter(|leading| !leading.is_empty());
    let leading = leading.ok_or_else(|| error!(Type, "cannot give {count} results for {} operands", operands.len()))?;
    Ok(leading.iter().copied().cloned().collect_dyn())
}

impl Op {
    /// Whether its results are its leading operands, and it matters only to `append_backward`.
    pub(crate) fn is_annotation(&self) -> bool {
        matches!(self, Op::CustomGradient(_) | Op::Recompute(_))
    }
}

/// Passes on its first `results` operands. Their gradients go through `body` to other operands, and not to themselves.
///
/// The body has a parameter for each operand. The first `results` are the gradients of the results, and the others are
/// the operands themselves.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CustomGradient {
    pub(crate) results: usize,
    pub(crate) body: Block,
    /// For each result of the body, the operand that it is a gradient of.
    pub(crate) targets: Vec<usize>,
}

impl CustomGradient {
    /// In a step of a scan, refuses a body in which the gradient of one sequence depends on another sequence. A sum
    /// over all sequences is allowed as the gradient of a weight, since the loop adds those up.
    fn require_rowwise(&self) -> Result<()> {
        let body = &self.body;
        let mut is_pooled = body.table(false);
        for node in &body.nodes {
            let flow = node.op.describe().axes;
            let operands = body.types_of(&node.operands);
            let mixes_rows = |(operand, ty): (usize, &&Type)| {
                let mut axes = ty.shape().iter().enumerate();
                axes.any(|(axis, dim)| dim.mentions_active() && flow.mixes_axis(operand, axis, ty.rank()))
            };
            let counts_rows = |(index, dim): (usize, &Dim)| dim.mentions_active() && flow.mixes_size(index);
            let reads_pooled = node.operands.iter().any(|&operand| is_pooled[operand]);
            let has_rows = node.results.iter().any(|&result| body.types[result].mentions_active());
            if operands.iter().enumerate().any(mixes_rows)
                || node.op.dims().iter().enumerate().any(counts_rows)
                || (has_rows && reads_pooled)
            {
                return Err(error!(Build, "a loop body must treat each sequence apart, in its gradient too"));
            }
            let pools = !has_rows && operands.iter().any(|ty| ty.mentions_active());
            node.results.iter().for_each(|&result| is_pooled[result] = reads_pooled || pools);
        }
        Ok(())
    }
}

impl OpDef for CustomGradient {
    fn name(&self) -> &'static str {
        "custom_gradient"
    }

    fn describe(&self) -> Description {
        describe_identity(self.results)
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let Self { results, body, targets } = self;
        let matched = body.types_of(&body.params).as_slice() == operands && targets.len() == body.results.len();
        ensure!(matched, Type, "the operands do not match the body");
        for (&target, gradient) in targets.iter().zip(body.types_of(&body.results)) {
            let input = operands.get(target).filter(|_| target >= *results);
            let input = input.ok_or_else(|| error!(Type, "operand {target} cannot get a gradient"))?;
            ensure!(*input == gradient, Type, "the gradient of {input} is {gradient}");
        }
        self.require_rowwise()?;
        leading_types(operands, *results)
    }
}

/// Passes on its first `results` operands. The other operands are the *saved* values: all that lies between those and
/// the results is computed again for the backward pass.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Recompute {
    pub(crate) results: usize,
}

impl OpDef for Recompute {
    fn name(&self) -> &'static str {
        "recompute"
    }

    fn describe(&self) -> Description {
        describe_identity(self.results)
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        leading_types(operands, self.results)
    }
}

/// A copy of its first operand, which is made only once the other operands have been computed.
///
/// Passes cannot see through it, so work on the copy is neither merged with equal work on the original nor done early.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Barrier;

impl OpDef for Barrier {
    fn name(&self) -> &'static str {
        "barrier"
    }

    fn describe(&self) -> Description {
        describe_identity(1)
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        leading_types(operands, 1)
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, operand: usize) -> Grad<'g> {
        if operand == 0 { cx.parts().2.into() } else { Grad::Zero }
    }
}

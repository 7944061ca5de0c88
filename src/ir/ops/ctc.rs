//! Connectionist temporal classification (CTC), after Graves and others.
//!
//! An *alignment* gives each step of a sequence a class. It spells the labels that remain once repeats are merged and
//! blanks are dropped. Both ops sum over all alignments that spell a sequence's labels.

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Grad, OpDef, SegmentExpand, Types, Vjp, checked_index, exactly};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::{Dim, Type};
use crate::tensor::{DType, Scalar};

/// Takes log probabilities `[seqs/steps, classes]` and labels `[seqs/labels]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ctc {
    pub(crate) blank: usize,
    /// Unless this is set, it gives the negative log likelihood of each sequence, which is infinite if no alignment
    /// spells the labels. If it is set, it gives the gradient of that with respect to the log probabilities: minus the
    /// share of the likelihood that passes through each class at each step, or zeros if there is no alignment.
    pub(crate) is_gradient: bool,
}

impl Ctc {
    /// The class of a label, which must exist and not be the blank.
    pub(crate) fn checked_label(self, label: Scalar, classes: usize) -> Result<usize> {
        let class = checked_index(label, classes)?;
        ensure!(class != self.blank, Run, "a label is {class}, which is the blank");
        Ok(class)
    }
}

impl OpDef for Ctc {
    fn name(&self) -> &'static str {
        if self.is_gradient { "ctc_gradient" } else { "ctc" }
    }

    fn attributes(&self) -> String {
        format!("blank={}", self.blank)
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::InnerAxes]),
            failure: Failure::OnValues,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [scores, labels] = exactly(operands)?;
        let sequences = scores.require_float()?.require_ragged()?.1;
        ensure!(scores.rank() == 2, Type, "expected scores `[seqs/steps, classes]`");
        let classes = &scores.shape()[1];
        let count = classes.fixed().ok_or_else(|| error!(Type, "needs a fixed number of classes, not {classes}"))?;
        ensure!(self.blank < count, Type, "the blank {} is not one of the {count} classes", self.blank);
        let fits = labels.dtype() == DType::I64 && labels.rank() == 1 && labels.require_ragged()?.1 == sequences;
        ensure!(fits, Type, "expected a sequence of i64 labels for each sequence of scores");
        Ok([if self.is_gradient { scores.clone() } else { scores.with_shape([sequences]) }].into())
    }

    fn sequence_levels(&self, operands: &[&Type]) -> Vec<Vec<Dim>> {
        operands.iter().map(|ty| ty.shape()[..1].to_vec()).collect_dyn()
    }

    fn vjp<'g>(&self, cx: &Vjp<'_, 'g>, _: usize) -> Grad<'g> {
        if self.is_gradient {
            return Grad::NoRule;
        }
        let (scores, _, dy) = cx.parts();
        let per_step = dy.apply(SegmentExpand { level: scores.dim(0) }).unsqueeze(1);
        (scores.apply_with(Ctc { is_gradient: true, ..*self }, cx.operands[1]) * per_step).into()
    }
}

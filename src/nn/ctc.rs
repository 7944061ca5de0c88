//! The loss of connectionist temporal classification.

use crate::ir::Var;
use crate::ir::ops;
use crate::tensor::DType;

/// The loss of connectionist temporal classification (CTC), for labels that are not aligned with the steps, as in
/// speech recognition. It takes logits `[seqs/steps, classes]`, with a fixed number of classes, and integer labels
/// `[seqs/labels]`.
///
/// A sequence may have no labels. If its labels need more steps than it has, its loss is infinite and its gradient
/// zero. A label that is the blank or no class fails the run. The loss has no second derivative, and cannot be
/// exported.
///
/// ```
/// # rillgraph::Program::new().guard(|g| {
/// let (logits, labels) = (g.input("logits", "f32[seqs/steps, 29]"), g.input("labels", "i64[seqs/letters]"));
/// rillgraph::nn::Ctc::new().zero_infinity().apply(logits, labels).named("loss");
/// # })?; Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Ctc {
    blank: usize,
    zeroes_infinity: bool,
}

const CTC: &str = "ctc";

impl Ctc {
    /// A loss whose blank is class 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the class of the blank.
    pub fn blank(self, blank: usize) -> Self {
        Self { blank, ..self }
    }

    /// Makes an infinite loss zero, so that one impossible sequence does not hide the loss of the others.
    pub fn zero_infinity(self) -> Self {
        Self { zeroes_infinity: true, ..self }
    }

    /// The mean over the sequences of each one's loss divided by its number of labels, or by 1 if it has none. That is
    /// PyTorch's default. It is zero if there are no sequences.
    #[track_caller]
    pub fn apply<'g>(&self, logits: Var<'g>, labels: Var<'g>) -> Var<'g> {
        logits.compose(CTC, &[labels], |ty| {
            let wide = ty.dtype().widened();
            let losses = self.each(logits.cast(wide), labels);
            let per_label = losses / labels.sequence_lengths().maximum(1.0).cast(wide);
            Ok((per_label.sum() / losses.size_of(&[0]).maximum(1.0)).cast(ty.dtype()))
        })
    }

    /// The negative log likelihood of each sequence's labels, `[seqs]`.
    #[track_caller]
    pub fn each<'g>(&self, logits: Var<'g>, labels: Var<'g>) -> Var<'g> {
        logits.compose(CTC, &[labels], |ty| {
            let sequences = ty.require_float()?.require_ragged()?.1;
            labels.ty().require_integer()?;
            let labels = labels.in_batch(sequences, CTC)?.cast(DType::I64);
            let log_probabilities = logits.cast(ty.dtype().widened()).log_softmax(-1);
            let losses = log_probabilities.apply_with(ops::Ctc { blank: self.blank, is_gradient: false }, labels);
            Ok(if self.zeroes_infinity { losses.equal(f64::INFINITY).select(0.0, losses) } else { losses }
                .cast(ty.dtype()))
        })
    }
}

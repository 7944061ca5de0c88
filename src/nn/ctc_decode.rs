//! Decoding the outputs of a model that was trained with connectionist temporal classification (CTC).

use crate::error::ensure;
use crate::ir::{Type, Var};
use crate::tensor::DType;

/// Takes the best class of each frame, merges runs of one class, and then drops the class `blank`.
///
/// Logits or probabilities `[seqs/frames, classes]` give `i64` labels with a new level, `[seqs/kept]`. Of equal scores
/// the first counts. A sequence that is empty or all blank has no labels.
///
/// ```
/// # use rillgraph::{Executor, Program, Tensor, nn::ctc_greedy_decode};
/// let mut program = Program::new();
/// program.guard(|g| _ = ctc_greedy_decode(g.input("logits", "f32[seqs/frames, 2]"), 0).named("labels"))?;
/// // The best classes are 1, 1, 0 and 1.
/// let logits = Tensor::new([4, 2], [0f32, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0, 1.0])?.with_lengths([4])?;
/// let [labels] = Executor::new().run(&program, [("logits", &logits)], ["labels"])?;
/// assert_eq!(labels, Tensor::new([2], [1i64, 1])?.with_lengths([2])?);
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[track_caller]
pub fn ctc_greedy_decode(logits: Var<'_>, blank: usize) -> Var<'_> {
    logits.compose("ctc_greedy_decode", &[], |ty| {
        ty.require_float()?.require_ragged()?;
        ensure!(ty.rank() == 2, Type, "expected `[seqs/frames, classes]`");
        let classes = &ty.shape()[1];
        let is_class = classes.fixed().is_none_or(|classes| blank < classes);
        ensure!(is_class, Type, "the blank {blank} is not one of the {classes} classes");
        // If the number of classes is symbolic, this lookup checks the blank in the run.
        let blank = logits.indices_along(1).gather(logits.guard().fill(Type::scalar(DType::I64), blank as f64));

        let best = logits.argmax(1);
        let previous = best.sequence_windows([-1]).squeeze(1);
        let starts_run = best.sequence_positions().equal(0.0) | best.not_equal(previous);
        Ok(best.sequence_filter(starts_run & best.not_equal(blank)))
    })
}

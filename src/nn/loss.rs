//! Losses.

use crate::error::ensure;
use crate::ir::Var;

/// The cross-entropy between the softmax of `logits`, `[..., classes]`, and integer `labels`,
/// `[...]`, averaged over all rows. A label outside `0..classes` fails the run.
#[track_caller]
pub fn softmax_cross_entropy<'g>(logits: Var<'g>, labels: Var<'g>) -> Var<'g> {
    const NAME: &str = "softmax_cross_entropy";

    logits.compose(NAME, &[labels], |ty| {
        let (rows, classes) = ty.shape().split_at(ty.require_float()?.axis(-1)?);
        let given = labels.ty();
        ensure!(given.require_integer()?.may_have_shape(rows), Type, "needs one label for each row");
        // Selecting, unlike multiplying, ignores a class whose logit is masked with `-inf`.
        let chosen = labels.conform(rows, NAME).one_hot(&classes[0]).select(logits.log_softmax(-1), 0.0);
        Ok(-chosen.sum_axis(-1).mean())
    })
}

/// The mean of `(prediction - target)²` over all elements. The shapes must be equal, since
/// broadcasting them is nearly always a mistake.
#[track_caller]
pub fn mean_squared_error<'g>(prediction: Var<'g>, target: Var<'g>) -> Var<'g> {
    const NAME: &str = "mean_squared_error";

    prediction.compose(NAME, &[target], |ty| {
        ensure!(target.ty().may_have_shape(ty.shape()), Type, "the shapes differ");
        let error = prediction - target.conform(ty.shape(), NAME);
        Ok((error * error).mean())
    })
}

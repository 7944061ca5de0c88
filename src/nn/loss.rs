//! Losses, and accuracy.

use crate::error::{Result, ensure};
use crate::ir::{Type, Var};
use crate::tensor::{DType, Tensor};

/// The cross-entropy between the softmax of logits, `[..., classes]`, and integer labels, `[...]`, with
/// PyTorch's options. A label that is neither in `0..classes` nor ignored fails the run.
///
/// ```
/// # rillgraph::Program::new().guard(|g| {
/// let (logits, labels) = (g.input("logits", "f32[seqs/words, 5]"), g.input("labels", "i64[seqs/words]"));
/// let entropy = rillgraph::nn::CrossEntropy::new().ignore(-100).smoothing(0.1);
/// entropy.apply(logits, labels).named("loss");
/// entropy.count(labels).named("count");
/// # })?; Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct CrossEntropy {
    ignored: Option<i64>,
    class_weights: Option<Vec<f64>>,
    smoothing: f64,
}

const CROSS_ENTROPY: &str = "cross_entropy";

/// `labels` with one for each row of logits of type `ty`.
fn labels_for<'g>(op: &'static str, ty: &Type, labels: Var<'g>) -> Result<Var<'g>> {
    let rows = &ty.shape()[..ty.require_float()?.axis(-1)?];
    ensure!(labels.ty().require_integer()?.may_have_shape(rows), Type, "needs one label for each row");
    labels.paired_with(rows, op)
}

/// The sum of `terms` over `count`, or zero if that is.
fn mean_over<'g>(terms: Var<'g>, count: Var<'g>) -> Var<'g> {
    let wide = terms.dtype().widened();
    (terms.cast(wide).sum() / count.equal(0.0).select(1.0, count).cast(wide)).cast(terms.dtype())
}

impl CrossEntropy {
    /// Counts every row alike.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves out the rows with this label.
    pub fn ignore(self, label: i64) -> Self {
        Self { ignored: Some(label), ..self }
    }

    /// Makes each row count as much as the weight of its label.
    pub fn class_weights(self, weights: impl Into<Vec<f64>>) -> Self {
        Self { class_weights: Some(weights.into()), ..self }
    }

    /// Spreads this share of each target, from 0 to 1, evenly over all classes.
    pub fn smoothing(self, smoothing: f64) -> Self {
        Self { smoothing, ..self }
    }

    /// The sum of the rows' losses over their [`count`](Self::count); zero if none counts.
    #[track_caller]
    pub fn apply<'g>(&self, logits: Var<'g>, labels: Var<'g>) -> Var<'g> {
        logits.compose(CROSS_ENTROPY, &[labels], |_| Ok(mean_over(self.each(logits, labels), self.count(labels))))
    }

    /// The loss of each row, times its weight.
    #[track_caller]
    pub fn each<'g>(&self, logits: Var<'g>, labels: Var<'g>) -> Var<'g> {
        logits.compose(CROSS_ENTROPY, &[labels], |ty| {
            let smoothing = self.smoothing;
            let (counts, labels) = self.counted(labels_for(CROSS_ENTROPY, ty, labels)?);
            ensure!((0.0..=1.0).contains(&smoothing), Type, "the smoothing must be 0 to 1, not {smoothing}");
            // An ignored row may be all `-inf`, whose softmax would spoil the gradient.
            let logs = counts.map_or(logits, |counts| counts.unsqueeze(-1).select(logits, 0.0)).log_softmax(-1);
            let classes = logits.dim(-1);
            let weights = self.weights(logits, ty.dtype())?;
            let fits = weights.is_none_or(|weights| weights.dim(0).may_equal(&classes));
            ensure!(fits, Type, "needs one weight for each of the {classes} classes");
            let weigh =
                |terms| weights.map_or(terms, |weights| terms * weights.conform_axis(0, &classes, CROSS_ENTROPY));
            // Selecting, unlike multiplying, ignores a class whose logit is masked with `-inf`.
            let mut likelihood = weigh(labels.one_hot(&classes).select(logs, 0.0)).sum_axis(-1);
            if smoothing > 0.0 {
                likelihood = likelihood * (1.0 - smoothing) + weigh(logs).mean_axis(-1) * smoothing;
            }
            Ok(counts.map_or(-likelihood, |counts| counts.select(-likelihood, 0.0)))
        })
    }

    /// How many rows are not ignored, or the sum of their weights, as an `f64` scalar. Name it for
    /// [`accumulate`](crate::optim::Optimizer::accumulate).
    #[track_caller]
    pub fn count<'g>(&self, labels: Var<'g>) -> Var<'g> {
        labels.compose(CROSS_ENTROPY, &[], |ty| {
            let rows = ty.require_integer()?.count();
            let (counts, labels) = self.counted(labels);
            Ok(match (counts, self.weights(labels, DType::F64)?.map(|weights| weights.gather(labels))) {
                (None, None) => labels.beside(crate::ir::ops::Size { dim: rows, dtype: DType::F64 }, &[]),
                (Some(counts), None) => counts.cast(DType::F64).sum(),
                (counts, Some(weights)) => counts.map_or(weights, |counts| counts.select(weights, 0.0)).sum(),
            })
        })
    }

    /// The share of the rows that are not ignored whose greatest logit is at their label, as f32.
    #[track_caller]
    pub fn accuracy<'g>(&self, logits: Var<'g>, labels: Var<'g>) -> Var<'g> {
        logits.compose("accuracy", &[labels], |ty| {
            let (counts, own) = self.counted(labels_for("accuracy", ty, labels)?);
            // The lookup fails on a label that is no class.
            let is_right = logits.argmax(-1).equal(logits.indices_along(-1).gather(own));
            let hits = counts.map_or(is_right, |counts| counts & is_right).cast(DType::F32);
            Ok(mean_over(hits, Self { ignored: self.ignored, ..Self::new() }.count(labels)))
        })
    }

    /// Which rows count, unless all do, and the labels with class 0 for the others.
    fn counted<'g>(&self, labels: Var<'g>) -> (Option<Var<'g>>, Var<'g>) {
        let counts = self.ignored.map(|ignored| labels.cast(DType::I64).not_equal(ignored as f64));
        (counts, counts.map_or(labels, |counts| counts.select(labels, 0.0)))
    }

    fn weights<'g>(&self, beside: Var<'g>, dtype: DType) -> Result<Option<Var<'g>>> {
        let Some(weights) = &self.class_weights else { return Ok(None) };
        let are_valid = weights.iter().all(|weight| (0.0..f64::INFINITY).contains(weight));
        ensure!(are_valid, Type, "class weights must be finite and at least 0");
        Ok(Some(beside.guard().constant(&Tensor::new([weights.len()], weights)?.cast(dtype)?)))
    }
}

/// [`CrossEntropy`] with its defaults: the mean over all rows.
#[track_caller]
pub fn softmax_cross_entropy<'g>(logits: Var<'g>, labels: Var<'g>) -> Var<'g> {
    CrossEntropy::new().apply(logits, labels)
}

/// The share of rows whose greatest logit is at their label, as f32.
#[track_caller]
pub fn accuracy<'g>(logits: Var<'g>, labels: Var<'g>) -> Var<'g> {
    CrossEntropy::new().accuracy(logits, labels)
}

/// The mean of a loss of each element and its target. The shapes must be equal, since broadcasting them
/// is nearly always a mistake.
#[track_caller]
fn elementwise<'g>(
    op: &'static str,
    x: Var<'g>,
    target: Var<'g>,
    loss: impl FnOnce(Var<'g>) -> Result<Var<'g>>,
) -> Var<'g> {
    x.compose(op, &[target], |ty| {
        ensure!(target.ty().may_have_shape(ty.require_float()?.shape()), Type, "the shapes differ");
        Ok(loss(target.paired_with(ty.shape(), op)?)?.mean())
    })
}

/// The mean of `(prediction - target)²` over all elements. The shapes must be equal.
#[track_caller]
pub fn mean_squared_error<'g>(prediction: Var<'g>, target: Var<'g>) -> Var<'g> {
    elementwise("mean_squared_error", prediction, target, |target| {
        let error = prediction - target;
        Ok(error * error)
    })
}

/// The mean of half the squared error where that is at most `delta` in size, and beyond of a line with
/// the slope `delta`. The shapes must be equal.
#[track_caller]
pub fn huber<'g>(prediction: Var<'g>, target: Var<'g>, delta: f64) -> Var<'g> {
    elementwise("huber", prediction, target, |target| {
        ensure!(delta > 0.0, Type, "delta must be above 0, not {delta}");
        let error = prediction - target;
        let limited = error.clamp(-delta, delta);
        Ok(limited * (error - limited * 0.5))
    })
}

/// The mean cross-entropy between the sigmoid of `logits` and `targets` of the same shape, which are
/// probabilities, or 0 and 1 in any dtype.
#[track_caller]
pub fn binary_cross_entropy<'g>(logits: Var<'g>, targets: Var<'g>) -> Var<'g> {
    elementwise("binary_cross_entropy", logits, targets, |targets| {
        // On the side where the softplus is small, so that nothing cancels.
        let targets = targets.cast(logits.dtype());
        let is_negative = logits.less(0.0);
        let small = is_negative.select(logits, -logits);
        let weight = is_negative.select(targets, 1.0 - targets);
        Ok(small.exp().log1p() - small * weight)
    })
}

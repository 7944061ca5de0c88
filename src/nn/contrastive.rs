//! The in-batch contrastive loss.

use crate::error::ensure;
use crate::ir::{Operand, Var};

/// InfoNCE over a batch of pairs: row `i` of one side should be more like row `i` of the other side than like its
/// other rows.
///
/// The logits are the cosine similarities of the rows, divided by a temperature. `T` is the type of that: `f64`, or a
/// scalar [`Var`] if it is learned.
///
/// ```
/// # use rillgraph::nn::ContrastiveLoss;
/// # rillgraph::Program::new().guard(|g| {
/// let (queries, passages) = (g.input("queries", "f32[n, 64]"), g.input("passages", "f32[n, 64]"));
/// ContrastiveLoss::new(0.05).symmetric().apply(queries, passages).named("loss");
/// # })?; Ok::<(), rillgraph::Error>(())
/// ```
#[doc(alias("InfoNCE", "MultipleNegativesRankingLoss"))]
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ContrastiveLoss<T = f64> {
    temperature: T,
    is_symmetric: bool,
}

impl<'g, T: Operand<'g> + Copy> ContrastiveLoss<T> {
    /// A loss with this temperature, which must be above 0. A scale of 20 is a temperature of 0.05.
    pub fn new(temperature: T) -> Self {
        Self { temperature, is_symmetric: false }
    }

    /// Averages the losses of both directions, as CLIP does.
    pub fn symmetric(self) -> Self {
        Self { is_symmetric: true, ..self }
    }

    /// The mean cross-entropy of choosing, for each row of `a`, its partner among the rows of `b`. Both are `[n, d]`,
    /// and need not be normalised. With fewer than two pairs, the loss is zero.
    #[track_caller]
    pub fn apply(&self, a: Var<'g>, b: Var<'g>) -> Var<'g> {
        const NAME: &str = "contrastive_loss";
        const EPSILON: f64 = 1e-12;

        a.compose(NAME, &[b], |ty| {
            ensure!(ty.require_float()?.rank() == 2, Type, "expected two values of the shape `[n, d]`");
            ensure!(b.dtype() == ty.dtype(), Type, "the dtypes differ");
            ensure!(b.ty().may_have_shape(ty.shape()), Type, "the shapes differ");
            if let Some(number) = self.temperature.as_number() {
                ensure!(number > 0.0, Type, "the temperature must be above 0, not {number}");
            }
            let wide = ty.dtype().widened();
            let [a, b] = [a, b.paired_with(ty.shape(), NAME)?].map(|side| side.cast(wide).l2_normalize(1, EPSILON));
            let temperature = a.operand(self.temperature);
            let given = temperature.ty();
            ensure!(given.require_float()?.count().is_one(), Type, "the temperature must be one number, not {given}");

            let logits = (a / temperature.reshaped(&[]).cast(wide)).matmul(b.t());
            let mut logs = logits.log_softmax(1);
            if self.is_symmetric {
                logs = (logs + logits.log_softmax(0)) * 0.5;
            }
            let rows = a.indices_along(0);
            let total = rows.unsqueeze(1).equal(rows).select(-logs, 0.0).sum();
            Ok((total / a.size_of(&[0]).maximum(1.0)).cast(ty.dtype()))
        })
    }
}

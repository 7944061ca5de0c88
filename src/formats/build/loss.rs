//! Losses.

use super::{index, size};
use crate::error::{Result, ensure};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

/// What becomes of the losses of single items.
#[derive(Clone, Copy)]
pub(in crate::formats) enum Summary {
    Each,
    Sum,
    Mean,
}

impl Summary {
    pub(in crate::formats) fn of(self, losses: Var<'_>) -> Var<'_> {
        match self {
            Summary::Each => losses,
            Summary::Sum => losses.sum(),
            Summary::Mean => losses.mean(),
        }
    }
}

/// The negative log likelihood of each label.
pub(in crate::formats) struct Likelihoods<'g> {
    /// Each is already multiplied by its weight.
    pub(in crate::formats) losses: Var<'g>,
    /// False where the label is the ignored one.
    pub(in crate::formats) counts: Var<'g>,
    weights: Var<'g>,
}

impl<'g> Likelihoods<'g> {
    /// For logarithms of probabilities, whose second axis is the classes.
    pub(in crate::formats) fn new(
        logs: Var<'g>,
        labels: Var<'g>,
        class_weights: Option<Var<'g>>,
        ignored: Option<i64>,
    ) -> Result<Self> {
        let labels = labels.cast(DType::I64);
        ensure!(logs.ty().rank() == labels.ty().rank() + 1, Type, "needs a label for each row of {}", logs.ty());
        let counts = ignored
            .map_or(labels.equal(labels), |ignored| labels.not_equal(size(logs.guard(), &Dim::integer(ignored))));
        let labels = counts.select(labels, 0.0);
        let gathered = index::gather(logs, &index::coordinates_along(logs, 1, labels.unsqueeze(1))?)?.squeeze(1);
        let weights =
            counts.select(class_weights.map_or(gathered.fill_like(1.0), |weights| weights.gather(labels)), 0.0);
        Ok(Self { losses: counts.select(-gathered * weights, 0.0), counts, weights })
    }

    /// A mean is weighted as its terms are.
    pub(in crate::formats) fn summarized(&self, summary: Summary) -> Var<'g> {
        if matches!(summary, Summary::Mean) { self.losses.sum() / self.weights.sum() } else { summary.of(self.losses) }
    }
}

/// The summary of some [`Likelihoods`].
pub(in crate::formats) fn likelihood_loss<'g>(
    logs: Var<'g>,
    labels: Var<'g>,
    class_weights: Option<Var<'g>>,
    ignored: Option<i64>,
    summary: Summary,
) -> Result<Var<'g>> {
    Ok(Likelihoods::new(logs, labels, class_weights, ignored)?.summarized(summary))
}

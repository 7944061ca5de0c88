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

/// For logarithms of probabilities, whose second axis is the classes. A mean is weighted as its terms are.
pub(in crate::formats) fn likelihood_loss<'g>(
    logs: Var<'g>,
    labels: Var<'g>,
    class_weights: Option<Var<'g>>,
    ignored: Option<i64>,
    summary: Summary,
) -> Result<Var<'g>> {
    let labels = labels.cast(DType::I64);
    ensure!(logs.ty().rank() == labels.ty().rank() + 1, Type, "needs a label for each row of {}", logs.ty());
    let counts =
        ignored.map_or(labels.equal(labels), |ignored| labels.not_equal(size(logs.guard(), &Dim::integer(ignored))));
    let labels = counts.select(labels, 0.0);
    let gathered = index::gather(logs, &index::coordinates_along(logs, 1, labels.unsqueeze(1))?)?.squeeze(1);
    let weights = counts.select(class_weights.map_or(gathered.fill_like(1.0), |weights| weights.gather(labels)), 0.0);
    let losses = counts.select(-gathered * weights, 0.0);
    Ok(if matches!(summary, Summary::Mean) { losses.sum() / weights.sum() } else { summary.of(losses) })
}

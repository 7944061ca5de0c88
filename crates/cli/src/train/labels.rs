//! Labels that are words, and not the numbers of classes.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use rillgraph::data::{Feeder, Table, TableRow};
use rillgraph_recipe::Objective;

use super::arguments::Arguments;

/// Sorts labels as text, or by their values if all are numbers.
pub(crate) fn in_natural_order(labels: BTreeSet<String>) -> Vec<String> {
    let mut labels = Vec::from_iter(labels);
    if labels.iter().all(|label| label.parse::<f64>().is_ok()) {
        let value = |label: &String| label.parse::<f64>().unwrap_or_default();
        labels.sort_by(|a, b| value(a).total_cmp(&value(b)));
    }
    labels
}

/// The first few labels, for a message.
pub(crate) fn shown_labels(labels: &[String]) -> String {
    const MOST_SHOWN: usize = 8;

    let shown = Vec::from_iter(labels.iter().take(MOST_SHOWN).map(|label| format!("{label:?}"))).join(", ");
    match labels.len() {
        0 => "none".to_owned(),
        1..=MOST_SHOWN => shown,
        count => format!("{shown} and {} more", count - MOST_SHOWN),
    }
}

/// The labels that the data of a numeric model has for `input`, in the order of their classes. There are none if its first
/// row has a number there. A model that was trained with labels keeps those, which are `earlier`.
pub(super) fn of_data(
    arguments: &Arguments,
    objective: &Objective,
    feeder: &Feeder,
    input: &str,
    earlier: &[String],
) -> Result<Vec<String>> {
    let index = feeder.inputs().position(|(name, _)| name == input).unwrap_or_default();
    let label = |row: &TableRow| row.wanted(index).text().trim().to_owned();
    let table = Table::for_inputs(arguments.files(&arguments.data), feeder);
    // A file that cannot be read is reported by the reader of its records.
    let first = table.rows().next().and_then(Result::ok).map(|row| label(&row));
    if !first.is_some_and(|label| is_word(&label)) {
        return Ok(Vec::new());
    }
    if !earlier.is_empty() {
        return Ok(earlier.to_vec());
    }
    let mut labels = table.rows().map(|row| Ok(label(&row?))).collect::<Result<BTreeSet<_>>>()?;
    labels.remove("");
    let labels = in_natural_order(labels);
    let classes = objective.target_values.as_ref().map_or(f64::MAX, |values| values.range.end() + 1.0);
    ensure!(
        labels.len() as f64 <= classes,
        "the model has {classes} classes, but the data has {} labels: {}",
        labels.len(),
        shown_labels(&labels)
    );
    Ok(labels)
}

/// Whether a cell has letters, and is no number or truth value.
fn is_word(cell: &str) -> bool {
    let plain = cell.to_lowercase().replace(',', ".");
    cell.contains(char::is_alphabetic) && plain.parse::<f64>().is_err() && plain.parse::<bool>().is_err()
}

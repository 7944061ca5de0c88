//! What `train` records in a model, so that `predict` reads and reports as training did.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rillgraph::formats::Model;
use serde_json::{Value as Json, json};

/// The key of the metadata.
const KEY: &str = "train.record";

/// How a model was trained. All of it is empty for a model that `train` has not written.
#[derive(Clone, Debug, Default)]
pub(crate) struct TrainingRecord {
    /// The columns of its texts.
    pub(crate) texts: Vec<String>,
    /// Any `--max-length` of its texts.
    pub(crate) max_length: Option<usize>,
    /// The columns of each input that did not have the one of its own name.
    pub(crate) columns: BTreeMap<String, Vec<String>>,
    /// The standard loss, and the value that it was attached to.
    pub(crate) loss: Option<String>,
    pub(crate) prediction: Option<String>,
    /// The names of the classes of a numeric model. A text model has its own.
    pub(crate) labels: Vec<String>,
}

impl TrainingRecord {
    pub(crate) fn of(model: &Model) -> Result<Self> {
        let Some(text) = model.metadata.get(KEY) else { return Ok(Self::default()) };
        let read = || {
            let mut entries: Json = serde_json::from_str::<serde_json::Map<_, _>>(text)?.into();
            serde_json::Result::Ok(Self {
                texts: serde_json::from_value(entries["texts"].take())?,
                max_length: serde_json::from_value(entries["max-length"].take())?,
                columns: serde_json::from_value(entries["columns"].take())?,
                loss: serde_json::from_value(entries["loss"].take())?,
                prediction: serde_json::from_value(entries["prediction"].take())?,
                labels: serde_json::from_value(entries["labels"].take())?,
            })
        };
        read().with_context(|| format!("the model's metadata `{KEY}` is not valid"))
    }

    pub(crate) fn record_in(&self, model: &mut Model) {
        let Self { texts, max_length, columns, loss, prediction, labels } = self;
        let entries = json!({ "texts": texts, "max-length": max_length, "columns": columns, "loss": loss, "prediction": prediction, "labels": labels });
        model.metadata.insert(KEY.to_owned(), entries.to_string());
    }
}

//! `--keep-best`: which epoch has done best on the validation data.

use anyhow::{Result, ensure};
use rillgraph_recipe::Objective;
use serde_json::{Map, Value as Json, json};

/// The best epoch so far, whose weights `--out` has.
#[derive(Clone, Debug)]
pub(super) struct Best {
    /// The key of the metric in an epoch's line.
    key: String,
    /// Its number and its value of the metric.
    epoch: Option<(u64, f64)>,
}

impl Best {
    pub(super) fn new(metric: &str, objective: &Objective) -> Result<Self> {
        ensure!(
            objective.metrics.iter().any(|own| own.name == metric),
            "--keep-best: this loss comes with no {metric}"
        );
        Ok(Self { key: format!("validation_{metric}"), epoch: None })
    }

    /// Takes in the line of an epoch, and returns whether it is better than all before it.
    pub(super) fn add(&mut self, epoch: u64, line: &Map<String, Json>) -> bool {
        let Some(value) = line.get(&self.key).and_then(Json::as_f64) else { return false };
        let is_better = |(_, best): (u64, f64)| if self.key.ends_with("loss") { value < best } else { value > best };
        // A run that has died after writing `--out` meets that epoch again.
        let is_best = self.epoch.is_none_or(|best| is_better(best) || best.0 == epoch);
        if is_best {
            self.epoch = Some((epoch, value));
        }
        is_best
    }

    pub(super) fn summary(&self) -> Option<String> {
        self.epoch.map(|(epoch, value)| format!("epoch {epoch}, whose {} is {value}", self.key))
    }

    /// What a checkpoint records.
    pub(super) fn to_text(&self) -> String {
        json!({ &self.key: self.epoch }).to_string()
    }

    /// Goes on from a checkpoint, if that was made with the same metric.
    pub(super) fn resume(&mut self, text: &str) -> Result<()> {
        let mut recorded: Map<String, Json> = serde_json::from_str(text)?;
        self.epoch = serde_json::from_value(recorded.remove(&self.key).unwrap_or_default())?;
        Ok(())
    }
}

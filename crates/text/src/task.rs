//! What a model computes for its texts.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value as Json, json};

use crate::files::Settings;

/// What a model computes, which decides its head and its output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// A vector for each text: `embedding` is `f32[texts, width]`.
    Embed,
    /// A class for each text or pair: `logits` is `f32[texts, labels]`. With one label, that is a score.
    Classify(Vec<String>),
    /// A class for each token: `logits` is `f32[texts/tokens, labels]`.
    Tag(Vec<String>),
    /// The token that follows each token: `logits` is `f32[texts/tokens, vocabulary]`.
    Generate,
}

impl Task {
    /// The name of the program's output.
    pub fn output(&self) -> &'static str {
        if *self == Task::Embed { "embedding" } else { "logits" }
    }

    /// The names of the classes, in the order of the logits.
    pub fn labels(&self) -> &[String] {
        match self {
            Task::Classify(labels) | Task::Tag(labels) => labels,
            Task::Embed | Task::Generate => &[],
        }
    }

    /// `embed`, `classify`, `tag` or `generate`.
    pub fn name(&self) -> &'static str {
        match self {
            Task::Embed => "embed",
            Task::Classify(_) => "classify",
            Task::Tag(_) => "tag",
            Task::Generate => "generate",
        }
    }

    /// Fails unless a new head can be made for these labels.
    pub(crate) fn check_labels(&self) -> Result<()> {
        let (Task::Classify(labels) | Task::Tag(labels)) = self else { return Ok(()) };
        ensure!(!labels.is_empty(), "the task needs at least one label");
        let mut seen = HashSet::new();
        match labels.iter().find(|label| !seen.insert(*label)) {
            Some(label) => bail!("the task has the label {label:?} twice"),
            None => Ok(()),
        }
    }

    /// The task of the class that a `config.json` names. A head that is not implemented leaves a model that embeds.
    pub(crate) fn of_config(config: &Settings) -> Result<Self> {
        let classes = config.texts("architectures")?.unwrap_or_default();
        let is = |suffix: &str| classes.first().is_some_and(|class| class.ends_with(suffix));
        Ok(if is("ForSequenceClassification") {
            if config.text("problem_type")? == Some("multi_label_classification") {
                return config.refuse("problem_type");
            }
            Task::Classify(labels_of(config)?)
        } else if is("ForTokenClassification") {
            Task::Tag(labels_of(config)?)
        } else if is("ForCausalLM") || is("LMHeadModel") {
            Task::Generate
        } else {
            Task::Embed
        })
    }

    /// Puts the labels into a `config.json`, in place of any that it had.
    pub(crate) fn write_labels(&self, config: &mut Settings) {
        config
            .values
            .retain(|key, _| !["id2label", "label2id", "num_labels", "_num_labels", "problem_type"].contains(&&**key));
        if !self.labels().is_empty() {
            let numbered = || self.labels().iter().enumerate();
            let by_id = Map::from_iter(numbered().map(|(id, label)| (id.to_string(), json!(label))));
            let by_label = Map::from_iter(numbered().map(|(id, label)| (label.clone(), json!(id))));
            config.values.extend([("id2label".to_owned(), by_id.into()), ("label2id".to_owned(), by_label.into())]);
        }
    }

    pub(crate) fn to_json(&self) -> String {
        json!({ "name": self.name(), "labels": self.labels() }).to_string()
    }

    pub(crate) fn from_json(text: &str) -> Result<Self> {
        let task = Settings::parse("the model's task", Some(text))?;
        let labels = Vec::from_iter(task.texts("labels")?.into_iter().flatten().map(str::to_owned));
        Ok(match task.text("name")? {
            Some("embed") => Task::Embed,
            Some("classify") if !labels.is_empty() => Task::Classify(labels),
            Some("tag") if !labels.is_empty() => Task::Tag(labels),
            Some("generate") => Task::Generate,
            _ => bail!("the model has the unknown task {text}"),
        })
    }
}

/// The labels that `transformers` gives classes without names.
pub(crate) fn default_labels(count: usize) -> Vec<String> {
    (0..count).map(|id| format!("LABEL_{id}")).collect()
}

fn labels_of(config: &Settings) -> Result<Vec<String>> {
    const MOST_UNNAMED: usize = 1 << 20;

    let by_id = config.nested("id2label")?;
    if by_id.values.is_empty() {
        let count = config.optional_size("num_labels")?.unwrap_or(2);
        ensure!(count <= MOST_UNNAMED, "config.json: `num_labels` is more than {MOST_UNNAMED}");
        return Ok(default_labels(count));
    }
    let label =
        |id: usize| match by_id.get(&id.to_string()).with_context(|| format!("config.json: `id2label` lacks {id}"))? {
            Json::String(label) => Ok(label.clone()),
            other => Ok(other.to_string()),
        };
    (0..by_id.values.len()).map(label).collect()
}

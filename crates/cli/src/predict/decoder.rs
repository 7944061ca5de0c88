//! From a model's numbers to a prediction.

use anyhow::{Result, ensure};
use serde_json::Value as Json;

/// What the numbers of one item mean. Classes without labels go by their numbers.
#[derive(Clone, Debug)]
pub(crate) enum OutputDecoder {
    /// A score for each class.
    Classes {
        labels: Vec<String>,
        are_logits: bool,
    },
    /// One score, for the second of two classes.
    Binary {
        labels: Vec<String>,
        is_logit: bool,
    },
    /// They are the prediction.
    Floats,
    Integers,
}

impl OutputDecoder {
    /// The names of the columns that it gives.
    pub(crate) fn columns(&self) -> &'static [&'static str] {
        match self {
            OutputDecoder::Classes { .. } | OutputDecoder::Binary { .. } => &["prediction", "probability"],
            OutputDecoder::Floats | OutputDecoder::Integers => &["prediction"],
        }
    }

    /// The value of each column for an item.
    pub(crate) fn of_item(&self, numbers: &[f64]) -> Result<Vec<Json>> {
        ensure!(!numbers.iter().any(|number| number.is_nan()), "the model gives NaN");
        let class = |labels: &[String], class: usize, probability: f64| {
            vec![labels.get(class).map_or(class.into(), |label| label.as_str().into()), Self::float(probability as f32)]
        };
        let one_or_all = |mut values: Vec<Json>| vec![if values.len() == 1 { values.remove(0) } else { values.into() }];
        Ok(match self {
            OutputDecoder::Classes { labels, are_logits } => {
                let greatest = numbers.iter().copied().fold(f64::NEG_INFINITY, f64::max);
                let best = numbers.iter().position(|&score| score == greatest).unwrap_or_default();
                let softmax = || numbers.iter().map(|score| (score - greatest).exp()).sum::<f64>().recip();
                class(labels, best, if *are_logits { softmax() } else { greatest })
            }
            OutputDecoder::Binary { labels, is_logit } => {
                let second = if *is_logit { (1.0 + (-numbers[0]).exp()).recip() } else { numbers[0] };
                class(labels, usize::from(second > 0.5), second.max(1.0 - second))
            }
            OutputDecoder::Floats => one_or_all(numbers.iter().map(|&number| Self::float(number as f32)).collect()),
            OutputDecoder::Integers => one_or_all(numbers.iter().map(|&number| (number as i64).into()).collect()),
        })
    }

    /// The value of each column for a sequence of items: a list with what each item has there.
    pub(crate) fn of_items<'a>(&self, items: impl Iterator<Item = &'a [f64]>) -> Result<Vec<Json>> {
        let items = items.map(|numbers| self.of_item(numbers)).collect::<Result<Vec<_>>>()?;
        Ok((0..self.columns().len()).map(|column| items.iter().map(|item| item[column].clone()).collect()).collect())
    }

    /// A float with no more digits than it takes to tell it from the others. JSON has no infinity, so that is text.
    pub(crate) fn float(number: f32) -> Json {
        let text = number.to_string();
        text.parse::<f64>().ok().and_then(serde_json::Number::from_f64).map_or(Json::String(text), Json::Number)
    }
}

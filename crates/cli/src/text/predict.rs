//! `rillgraph predict` for a text model.

use anyhow::{Context, Result, bail};
use rillgraph::DType;
use rillgraph::formats::Model;
use rillgraph_text::{Task, TextModel};

use super::batches::Job;
use super::is_regression;
use crate::predict::{Arguments, Output, OutputDecoder, RowWriter};
use crate::training_record::TrainingRecord;

pub(crate) fn predict(arguments: &Arguments, model: Model, output: Output) -> Result<()> {
    let loss = TrainingRecord::of(&model)?.loss;
    let text = TextModel::from_model(model)?;
    let task = text.task().clone();
    let decoder = match task.labels() {
        [] => {
            bail!("the model has no head for classes\n  hint: give it one with `train --task classify`, or use `embed`")
        }
        _ if arguments.raw || (loss.is_none() && is_regression(&text)) => OutputDecoder::Floats,
        [_] if loss.as_deref() == Some("binary-cross-entropy") => {
            OutputDecoder::Binary { labels: Vec::new(), is_logit: true }
        }
        [_] => OutputDecoder::Floats,
        labels => OutputDecoder::Classes { labels: labels.to_vec(), are_logits: true },
    };
    let width = task.labels().len();
    let is_per_word = matches!(task, Task::Tag(_));
    let mut writer = RowWriter::new(output, decoder.columns());
    Job::new(&arguments.common, text, task)?.run(|batch, logits| {
        let logits = logits.cast(DType::F64)?;
        let numbers = logits.as_slice::<f64>()?;
        let item =
            |index: usize| numbers.get(index * width..(index + 1) * width).context("the model has too few logits");
        for (index, (row, word_starts)) in batch.rows.iter().zip(&batch.word_starts).enumerate() {
            let values = match logits.offsets().first().filter(|_| is_per_word) {
                Some(offsets) => {
                    let items = tagged_tokens(word_starts).into_iter().map(|token| item(offsets[index] + token));
                    decoder.of_items(items.collect::<Result<Vec<_>>>()?.into_iter())
                }
                None => decoder.of_item(item(index)?),
            };
            writer.write(Some(row), &values.with_context(|| row.place())?)?;
        }
        Ok(())
    })?;
    writer.finish()
}

/// The token whose tag each word gets. A word without tokens takes that of the next word, so that the tags stay in step
/// with the words. Those at the end, which were cut off, get none.
fn tagged_tokens(word_starts: &[Option<usize>]) -> Vec<usize> {
    let mut next = None;
    let from_the_end = word_starts.iter().rev().filter_map(|start| {
        next = start.or(next);
        next
    });
    let mut tokens = Vec::from_iter(from_the_end);
    tokens.reverse();
    tokens
}

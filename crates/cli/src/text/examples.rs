//! From the rows of data files to the records that a text model is trained on.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rillgraph::Tensor;
use rillgraph::data::{Feeder, Reader, Table, TableRow};
use rillgraph_text::{ChatTemplate, Message, Tokenizer, Tokens};

use super::{warn_if_cut, words};
use crate::paths::data_files;
use crate::train::shown_labels;

/// The label of a token that the loss leaves out, as in `transformers`.
pub(super) const IGNORED: i64 = -100;

/// What a row is an example of.
#[derive(Clone, Debug)]
pub(super) enum Kind {
    /// A text or a pair, and its class or number.
    Classify { target: Target, loss: String },
    /// Words, and a class for each.
    Tag(Classes),
    /// Two texts that belong together, or with a score of how alike they are.
    Embed { has_scores: bool },
    /// A text, or a prompt and its completion. With a template, those are a user's message and the reply.
    Generate { template: Option<ChatTemplate> },
}

#[derive(Clone, Debug)]
pub(super) enum Target {
    Class(Classes),
    Number,
    /// A number from 0 to 1.
    Probability,
}

/// The labels of a model, with what stands for each in the data.
#[derive(Clone, Debug)]
pub(super) struct Classes {
    pub(super) labels: Vec<String>,
    pub(super) by_cell: HashMap<String, usize>,
}

impl Classes {
    fn of(&self, cell: &str) -> Result<i64> {
        ensure!(!cell.is_empty(), "the cell is empty");
        let unknown = || format!("the label {cell:?} is unknown; the model has {}", shown_labels(&self.labels));
        Ok(*self.by_cell.get(cell).with_context(unknown)? as i64)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Examples(pub(super) Arc<RowEncoder>);

#[derive(Debug)]
pub(super) struct RowEncoder {
    pub(super) kind: Kind,
    pub(super) tokenizer: Tokenizer,
    /// The columns of the texts, and then any of the target.
    pub(super) columns: Vec<String>,
    pub(super) text_count: usize,
    pub(super) has_header: Option<bool>,
    /// Whether the model has the input `token_type_ids`.
    pub(super) has_types: bool,
}

/// The record of a row: a tensor for each input of the loss.
struct Example {
    tensors: Vec<Tensor>,
    is_truncated: bool,
}

pub(super) fn table(paths: &[PathBuf], columns: &[String], has_header: Option<bool>) -> Table {
    Table::new(data_files(paths, has_header), columns)
}

impl Examples {
    /// The records of some files, for the feeder that [`attach`](Self::attach) has given.
    pub(crate) fn reader(&self, paths: &[PathBuf], feeder: &Feeder) -> Reader {
        let encoder = Arc::clone(&self.0);
        let table = table(paths, &encoder.columns, encoder.has_header);
        let records = move || {
            let encoder = Arc::clone(&encoder);
            table.rows().map(move |row| encoder.example(&row?).map(|example| example.tensors))
        };
        // A reader keeps only the text of an error, and not its causes.
        let flat = |error: anyhow::Error| format!("{error:#}");
        match feeder.inputs().len() {
            2 => Reader::new(feeder, move || {
                records().map(move |it| it.map(|it| (it[0].clone(), it[1].clone())).map_err(flat))
            }),
            _ => Reader::new(feeder, move || {
                records().map(move |it| it.map(|it| (it[0].clone(), it[1].clone(), it[2].clone())).map_err(flat))
            }),
        }
    }

    /// Reads all rows, so that a bad one is found before any training, and says how many texts are too long.
    pub(super) fn check(&self, paths: &[PathBuf]) -> Result<()> {
        let [mut rows, mut cut] = [0, 0];
        for row in table(paths, &self.0.columns, self.0.has_header).rows() {
            cut += u64::from(self.0.example(&row?)?.is_truncated);
            rows += 1;
        }
        warn_if_cut(cut, rows, &self.0.tokenizer);
        Ok(())
    }
}

impl RowEncoder {
    fn example(&self, row: &TableRow) -> Result<Example> {
        let text = |index| row.wanted(index).text();
        let in_row = || row.place();
        let in_target = || row.place_of(self.text_count);
        let target = || text(self.text_count).trim();
        let (tokens, rest) = match &self.kind {
            Kind::Classify { target: kind, .. } => {
                let tokens = match self.text_count {
                    1 => self.tokenizer.encode(text(0)),
                    _ => self.tokenizer.encode_pair(text(0), text(1)),
                };
                (tokens.with_context(in_row)?, vec![kind.read(target()).with_context(in_target)?])
            }
            Kind::Tag(classes) => {
                let (tokens, starts) =
                    words::encode(&self.tokenizer, &words::items(row.wanted(0))).with_context(in_row)?;
                let labels =
                    token_labels(classes, &words::items(row.wanted(1)), &starts, &tokens).with_context(in_target)?;
                (tokens, vec![list(labels)?])
            }
            Kind::Embed { has_scores } => {
                let [first, second] = [0, 1].map(|side| self.tokenizer.encode(text(side)).with_context(in_row));
                let (mut first, second) = (first?, second?);
                first.is_truncated |= second.is_truncated;
                let score = has_scores.then(|| similarity(target()).with_context(in_target)).transpose()?;
                (first, [list(second.ids)?].into_iter().chain(score).collect())
            }
            Kind::Generate { template } => {
                let encoded = match template {
                    Some(template) => self.chat_tokens(template, text(0), text(1)),
                    None => self.plain_tokens((0..self.text_count).map(text).collect()),
                };
                let (tokens, first_learnt) = encoded.with_context(in_row)?;
                let labels = self.next_tokens(&tokens, first_learnt);
                (tokens, vec![list(labels)?])
            }
        };
        let types = self.has_types.then(|| list(tokens.type_ids)).transpose()?;
        Ok(Example {
            tensors: [list(tokens.ids)?].into_iter().chain(types).chain(rest).collect(),
            is_truncated: tokens.is_truncated,
        })
    }

    /// The tokens of a text or of a prompt and its completion, and the position at which the last of those begins.
    fn plain_tokens(&self, texts: Vec<&str>) -> Result<(Tokens, usize)> {
        let (tokens, starts) = self.tokenizer.encode_pieces(&texts)?;
        Ok((tokens, starts[texts.len() - 1]))
    }

    /// The tokens of the prompt that `generate --chat` makes of a message, and then those of the reply. It also gives the
    /// position at which the reply begins.
    fn chat_tokens(&self, template: &ChatTemplate, message: &str, reply: &str) -> Result<(Tokens, usize)> {
        let prompt = template.encode(&self.tokenizer, &[Message::user(message)])?;
        let (mut tokens, starts) = self.tokenizer.encode_pieces([reply])?;
        tokens.ids = [&prompt, &tokens.ids[starts[0]..starts[1]]].concat();
        tokens.is_truncated |= tokens.ids.len() > self.tokenizer.max_length();
        tokens.ids.truncate(self.tokenizer.max_length());
        tokens.type_ids = vec![0; tokens.ids.len()];
        Ok((tokens, prompt.len()))
    }

    /// The token that follows each token, where that is to be learnt. After the last comes the end of the text, unless it is cut.
    fn next_tokens(&self, tokens: &Tokens, first_learnt: usize) -> Vec<i64> {
        let end = self.tokenizer.eos_token().filter(|end| !tokens.is_truncated && tokens.ids.last() != Some(end));
        let next =
            (1..=tokens.ids.len()).map(|next| tokens.ids.get(next).copied().or(end).filter(|_| next >= first_learnt));
        next.map(|next| next.map_or(IGNORED, i64::from)).collect()
    }
}

impl Target {
    fn read(&self, cell: &str) -> Result<Tensor> {
        match self {
            Target::Class(classes) => Ok(Tensor::scalar(classes.of(cell)?)),
            Target::Number => Ok(Tensor::scalar(number(cell)?)),
            Target::Probability => match number(cell)? {
                probability @ 0.0..=1.0 => Ok(Tensor::scalar(probability)),
                other => bail!("{other} is not a binary target, which is from 0 to 1"),
            },
        }
    }
}

/// The tag of each word goes to its first token.
fn token_labels(classes: &Classes, tags: &[String], starts: &[Option<usize>], tokens: &Tokens) -> Result<Vec<i64>> {
    ensure!(tags.len() == starts.len(), "there are {} tags for {} words", tags.len(), starts.len());
    let mut labels = vec![IGNORED; tokens.ids.len()];
    for (tag, start) in tags.iter().zip(starts) {
        let class = classes.of(tag)?;
        start.iter().for_each(|&start| labels[start] = class);
    }
    Ok(labels)
}

fn similarity(cell: &str) -> Result<Tensor> {
    match number(cell)? {
        cosine @ -1.0..=1.0 => Ok(Tensor::scalar(cosine)),
        other => bail!("{other} is not a cosine, which is from -1 to 1; scale the scores first"),
    }
}

/// A finite number. A comma is its decimal mark, unless it could be a thousands separator.
fn number(cell: &str) -> Result<f64> {
    let is_doubtful =
        cell.split_once(',').is_some_and(|(whole, rest)| rest.len() == 3 && whole.trim_start_matches('-') != "0");
    let number = cell.replace(',', ".").parse::<f64>().ok().filter(|number| number.is_finite() && !is_doubtful);
    number.ok_or_else(|| anyhow!("{cell:?} is no number"))
}

fn list<T: Into<i64>>(numbers: Vec<T>) -> Result<Tensor> {
    Ok(Tensor::new([numbers.len()], Vec::from_iter(numbers.into_iter().map(Into::into)))?)
}

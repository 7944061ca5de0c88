//! `rillgraph predict`, and what `rillgraph embed` shares with it.

mod decoder;
mod numeric;
mod output;
mod row_writer;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};
use rillgraph::Predictor;
use rillgraph::data::{Files, Table};
use rillgraph::formats::Model;
use rillgraph_recipe::{first_state, with_program};

pub(crate) use self::decoder::OutputDecoder;
pub(crate) use self::output::Output;
pub(crate) use self::row_writer::RowWriter;
use crate::model::{Import, warn_if_untrained};
use crate::paths::data_files;
use crate::text;

#[derive(clap::Args)]
pub(crate) struct Common {
    /// A .rill, .onnx or .pt2 file, a folder or hf:ORG/NAME; give it before --data
    pub(crate) model: PathBuf,
    /// The files to read, with one record a row: CSV, TSV, JSON Lines or Parquet
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    pub(crate) data: Vec<PathBuf>,
    /// The column with the texts, or two columns for pairs of texts [default: those that the model was trained on]
    #[arg(long, value_name = "COLUMN", num_args = 1..=2)]
    pub(crate) text: Vec<String>,
    /// Whether CSV files have a header, in case that cannot be detected
    #[arg(long, value_name = "BOOL")]
    pub(crate) header: Option<bool>,
    /// The .csv, .tsv or .jsonl file to write
    #[arg(long, value_name = "FILE")]
    pub(crate) out: PathBuf,
    /// Truncate texts to this many tokens [default: the model's limit]
    #[arg(long, value_name = "N")]
    pub(crate) max_length: Option<usize>,
    /// The maximum number of tokens in a batch; a longer text gets a batch of its own
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = value_parser!(u32).range(1..))]
    pub(crate) batch_tokens: u32,
    /// Use at most this many threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub(crate) threads: Option<u16>,
    #[command(flatten)]
    pub(crate) precision: crate::precision::Options,
    #[command(flatten)]
    pub(crate) import: Import,
}

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    pub(crate) common: Common,
    /// Read an input of a numeric model from these columns [default: those that it was trained on, or the column with its name]
    #[arg(long, value_name = "INPUT=A,B", value_parser = crate::train::parse_columns, conflicts_with = "text")]
    columns: Vec<(String, Vec<String>)>,
    /// The output of a numeric model to write [default: the one that it was trained on, or its only output]
    #[arg(long, value_name = "NAME", conflicts_with = "text")]
    prediction: Option<String>,
    /// Write the model's raw outputs, instead of the most likely class
    #[arg(long)]
    pub(crate) raw: bool,
}

pub(crate) fn predict(arguments: &Arguments) -> Result<()> {
    let Common { model, text, out, import, .. } = &arguments.common;
    RowWriter::check_extension(out)?;
    let output = Output::create(&arguments.common)?;
    if !text.is_empty() || text::is_folder(model) {
        return text::predict(arguments, text::load(model, import)?, output);
    }
    let model = import.load(model, &rillgraph::Scope::new())?;
    // With `--columns`, a text model is given the ids of its tokens, like any other.
    if text::has_tokenizer(&model) && arguments.columns.is_empty() {
        ensure!(arguments.prediction.is_none(), "--prediction is only for numeric models");
        return text::predict(arguments, model, output);
    }
    numeric::predict(arguments, model, output)
}

impl Common {
    pub(crate) fn files(&self) -> Files {
        data_files(&self.data, self.header)
    }

    /// The predictor of one value, in the chosen precision. Nothing else then holds the model's weights.
    pub(crate) fn predictor(&self, model: Model, value: &str) -> Result<Predictor> {
        let mut pruned = with_program(&model, &model.program.without_optimizer()?.pruned([value])?, &model.scope);
        drop(model);
        warn_if_untrained(&pruned);
        if pruned.program.parameters().any(|(name, _)| pruned.scope.get(name).is_err()) {
            pruned.scope = first_state(&pruned.program, &pruned.scope)?;
        }
        self.precision.apply(&mut pruned.program, &mut pruned.scope)?;
        let predictor = Predictor::new(&pruned.program, &pruned.scope, [value])?;
        Ok(self.threads.map(usize::from).into_iter().fold(predictor, Predictor::with_threads))
    }
}

/// A bar over the rows of a table. They are counted only if the bar will be seen.
pub(crate) fn progress_bar(table: Option<&Table>) -> Result<ProgressBar> {
    let count = |table: &Table| table.rows().try_fold(0, |count, row| row.map(|_| count + 1));
    bar_of_rows(table.filter(|_| std::io::stderr().is_terminal()).map(count).transpose()?)
}

/// A bar over so many rows, or a counter if their number is not known.
pub(crate) fn bar_of_rows(count: Option<u64>) -> Result<ProgressBar> {
    let (bar, template) = match count {
        Some(count) => (ProgressBar::new(count), "{bar:30} {human_pos}/{human_len} rows, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {human_pos} rows"),
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?))
}

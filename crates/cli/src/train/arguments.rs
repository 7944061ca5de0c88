//! The options of `rillgraph train`.

use std::path::PathBuf;

use clap::value_parser;
use rillgraph::data::Files;
use rillgraph_recipe::OPTIMIZERS;

use super::weights::Selection;
use crate::model::Import;
use crate::paths::data_files;

pub(crate) const DEFAULT_LOSS: &str = "loss";
pub(crate) const DEFAULT_TARGET: &str = "label";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A .rill, .onnx or .pt2 file, a folder or hf:ORG/NAME; give it before --data
    pub(crate) model: PathBuf,
    /// Files to train on: CSV, TSV, JSON Lines, RecordIO, .npz, safetensors or Parquet
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    pub(crate) data: Vec<PathBuf>,
    /// Files to measure the loss on after each epoch
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub(crate) validation: Vec<PathBuf>,
    /// The name of a loss in the model, or a standard loss: cross-entropy, binary-cross-entropy, mse or huber
    #[arg(long, default_value = DEFAULT_LOSS)]
    pub(crate) loss: String,
    /// The output that a standard loss is computed from [default: the model's only output]
    #[arg(long, value_name = "NAME")]
    pub(super) prediction: Option<String>,
    /// The column with the correct answers, for a standard loss [default: label]
    #[arg(long, value_name = "NAME")]
    pub(crate) target: Option<String>,
    /// The axis of the classes, for cross-entropy [default: the last]
    #[arg(long, value_name = "AXIS")]
    pub(super) class_axis: Option<usize>,
    /// Read an input from these columns, and not from the column with its name; without a header, columns are numbered from 1
    #[arg(long, value_name = "INPUT=A,B", value_parser = parse_columns)]
    pub(super) columns: Vec<(String, Vec<String>)>,
    /// Whether CSV files have a header, in case that cannot be detected
    #[arg(long, value_name = "BOOL")]
    pub(crate) header: Option<bool>,
    /// Write the trained model to this .rill, .onnx or .py file; for a text model, a path without an extension is a folder
    #[arg(long, value_name = "FILE", required_unless_present = "checkpoint")]
    pub(super) out: Option<PathBuf>,

    /// The optimizer; momentum is SGD with a momentum of 0.9
    #[arg(long, default_value = "adam", value_parser = OPTIMIZERS)]
    pub(super) optimizer: String,
    /// The learning rate
    #[arg(long, default_value_t = 1e-3)]
    pub(super) lr: f64,
    /// How the learning rate decays to zero over all epochs, after any warm-up
    #[arg(long, default_value = "constant")]
    pub(super) schedule: Decay,
    /// Warm up the learning rate linearly over this many updates; a number below 1 is a fraction of all updates
    #[arg(long, value_name = "N", default_value_t = 0.0)]
    pub(super) warmup: f64,
    /// Accumulate gradients over this many steps before each update; an epoch always ends with an update
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=1 << 32))]
    pub(super) accumulate: u64,
    /// Update only the rows of embedding tables that a step looks up
    #[arg(long, conflicts_with = "accumulate")]
    pub(super) sparse_embeddings: bool,
    /// The weight decay, which is decoupled for adamw and an L2 penalty for the others [default: 0.01 for adamw, else 0]
    #[arg(long, value_name = "X")]
    pub(super) weight_decay: Option<f64>,
    /// Clip the gradients to this global norm
    #[arg(long, value_name = "NORM")]
    pub(super) clip: Option<f64>,
    #[command(flatten)]
    pub(super) weights: Selection,
    #[command(flatten)]
    pub(super) precision: crate::precision::Options,
    /// The number of epochs, including those before a --resume
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    pub(super) epochs: u64,
    /// The number of records in a batch, on each MPI rank [default: 32, or the size that the model fixes]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(super) batch_size: Option<u32>,
    /// Fill each batch with records up to this many tokens or time steps, instead of using --batch-size
    #[arg(long, value_name = "N", conflicts_with = "batch_size", value_parser = value_parser!(u32).range(1..))]
    pub(super) batch_tokens: Option<u32>,
    /// The size of the shuffle buffer, in records; 1 keeps their order
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    pub(super) shuffle: u32,
    /// The seed of the shuffling, and of the new weights of a text model
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) seed: u64,
    /// Use at most this many threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub(super) threads: Option<u16>,
    /// Under mpirun, let each rank train by itself, and average the weights every N steps
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub(super) average_every: Option<u64>,

    /// Write the epoch with the best --validation result to --out, instead of the last epoch [default: loss]
    #[arg(long, value_name = "METRIC", num_args = 0..=1, default_missing_value = "loss", value_parser = ["loss", "accuracy"])]
    #[arg(requires_all = ["validation", "out"])]
    pub(super) keep_best: Option<String>,
    /// Write a line of JSON for each epoch to this file, as well as to standard output
    #[arg(long, value_name = "FILE")]
    pub(super) metrics: Option<PathBuf>,
    /// Save all state to this .rill file after each epoch, and on Ctrl-C
    #[arg(long, value_name = "FILE")]
    pub(super) checkpoint: Option<PathBuf>,
    /// Also save every N steps
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = value_parser!(u64).range(1..))]
    pub(super) checkpoint_every: Option<u64>,
    /// Continue from the checkpoint, if it exists
    #[arg(long, requires = "checkpoint")]
    pub(super) resume: bool,
    #[command(flatten)]
    pub(crate) import: Import,
    #[command(flatten)]
    pub(crate) text: TextOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Decay {
    /// Keep the learning rate constant
    Constant,
    Linear,
    Cosine,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Text models")]
#[group(conflicts_with_all = ["columns", "prediction", "class_axis"])]
pub(crate) struct TextOptions {
    /// The task to train for [default: the model's current task]
    #[arg(long, requires = "text")]
    pub(crate) task: Option<TaskName>,
    /// The column with the texts, or two columns for pairs of texts
    #[arg(long, value_name = "COLUMN", num_args = 1..=2)]
    pub(crate) text: Vec<String>,
    /// For --task generate: treat the two columns as a user's message and the reply, in the model's chat template
    #[arg(long, requires = "text")]
    pub(crate) chat: bool,
    /// Freeze the model, and train LoRA adapters of this rank and any classification head
    #[arg(long, value_name = "RANK", requires = "text", value_parser = value_parser!(u16).range(1..=4096))]
    pub(crate) lora: Option<u16>,
    /// Truncate texts to this many tokens [default: the model's limit, and at most 1024 for --task generate]
    #[arg(long, value_name = "N", requires = "text")]
    pub(crate) max_length: Option<usize>,
    /// The dropout rate, wherever the architecture has dropout [default: 0]
    #[arg(long, value_name = "RATE", requires = "text")]
    pub(crate) dropout: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum TaskName {
    /// Predict a label for each text or pair; with --loss mse, predict a number
    Classify,
    /// Predict a label for each word
    Tag,
    /// Give the two texts of a pair similar embeddings, or the similarity that --target has
    Embed,
    /// Predict the next token; with two columns, learn only the second
    Generate,
}

/// The word by which a choice is given.
fn word(choice: &impl clap::ValueEnum) -> Option<String> {
    Some(choice.to_possible_value()?.get_name().to_owned())
}

impl Arguments {
    pub(super) fn files(&self, paths: &[PathBuf]) -> Files {
        data_files(paths, self.header)
    }

    /// The options that all ranks, and a resumed run, must share. One that is not in use is null.
    pub(super) fn shared_options(&self) -> serde_json::Value {
        let Self { batch_size, shuffle, seed, optimizer, loss, class_axis, .. } = self;
        let batch_size = batch_size.unwrap_or(32);
        serde_json::json!({
            "loss": loss,
            "class-axis": class_axis,
            "batch-size": batch_size,
            "shuffle": shuffle,
            "seed": seed,
            "optimizer": optimizer,
            "precision": self.precision.precision.to_string(),
            "keep-f32": self.precision.keep_f32,
            "batch-tokens": self.batch_tokens,
            "schedule": word(&self.schedule).filter(|_| self.schedule != Decay::Constant),
            "warmup": (self.warmup != 0.0).then_some(self.warmup),
            "accumulate": (self.accumulate > 1).then_some(self.accumulate),
            "sparse-embeddings": self.sparse_embeddings.then_some(true),
            "task": self.text.task.as_ref().and_then(word),
            "text": (!self.text.text.is_empty()).then_some(&self.text.text),
            "target": self.target.as_ref().filter(|_| !self.text.text.is_empty()),
            "chat": self.text.chat.then_some(true),
            "lora": self.text.lora,
            "max-length": self.text.max_length,
            "dropout": self.text.dropout,
            "unpad": self.import.unpad,
        })
    }
}

pub(crate) fn parse_columns(text: &str) -> Result<(String, Vec<String>), &'static str> {
    let (input, columns) = text.split_once('=').ok_or("expected an input, `=` and its columns")?;
    Ok((input.to_owned(), columns.split(',').map(Into::into).collect()))
}

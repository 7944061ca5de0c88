//! The options of `rillgraph train`.

use std::path::PathBuf;

use clap::value_parser;
use rillgraph_recipe::OPTIMIZERS;

use super::weights::Selection;
use crate::model::Import;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A .rill, .onnx or .pt2 file, before any list of files
    pub(super) model: PathBuf,
    /// Files to train on: CSV, TSV, JSON Lines, RecordIO, .npz, safetensors or Parquet
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    pub(super) data: Vec<PathBuf>,
    /// Files to measure the loss on after each epoch
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub(super) validation: Vec<PathBuf>,
    /// A value of the model, or one of cross-entropy, binary-cross-entropy, mse and huber
    #[arg(long, default_value = "loss")]
    pub(super) loss: String,
    /// The value that a standard loss is attached to [default: the model's only output]
    #[arg(long, value_name = "NAME")]
    pub(super) prediction: Option<String>,
    /// The column that a standard loss compares it with [default: label]
    #[arg(long, value_name = "NAME")]
    pub(super) target: Option<String>,
    /// The axis of the classes, for cross-entropy [default: the last]
    #[arg(long, value_name = "AXIS")]
    pub(super) class_axis: Option<usize>,
    /// Make an input of these columns, and not of the one with its name; without a header, they are numbered from 1
    #[arg(long, value_name = "INPUT=A,B", value_parser = columns)]
    pub(super) columns: Vec<(String, Vec<String>)>,
    /// Whether CSV files have a header, where that is in doubt
    #[arg(long, value_name = "BOOL")]
    pub(super) header: Option<bool>,
    /// Write the trained model to this .rill, .onnx or .py file
    #[arg(long, value_name = "FILE", required_unless_present = "checkpoint")]
    pub(super) out: Option<PathBuf>,

    /// How parameters follow their gradients; momentum is SGD with a momentum of 0.9
    #[arg(long, default_value = "adam", value_parser = OPTIMIZERS)]
    pub(super) optimizer: String,
    /// The learning rate
    #[arg(long, default_value_t = 1e-3)]
    pub(super) lr: f64,
    /// The weight decay: decoupled for adamw, and else an L2 penalty [default: 0.01 for adamw, else 0]
    #[arg(long, value_name = "X")]
    pub(super) weight_decay: Option<f64>,
    /// The greatest global norm of the gradients
    #[arg(long, value_name = "NORM")]
    pub(super) clip: Option<f64>,
    #[command(flatten)]
    pub(super) weights: Selection,
    #[command(flatten)]
    pub(super) precision: crate::precision::Options,
    /// How often to go through the data, resumed epochs included
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    pub(super) epochs: u64,
    /// Records in a step, on each rank [default: 32, or the size that the model fixes]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(super) batch_size: Option<u32>,
    /// How many records are shuffled at a time; 1 keeps their order
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    pub(super) shuffle: u32,
    /// The seed of the shuffling
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(super) seed: u64,
    /// Use at most this many threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub(super) threads: Option<u16>,
    /// Under mpirun, let each rank train by itself, and average the weights after every so many steps
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub(super) average_every: Option<u64>,

    /// Write a line of JSON for each epoch to this file, as well as to standard output
    #[arg(long, value_name = "FILE")]
    pub(super) metrics: Option<PathBuf>,
    /// Save all state to this .rill file after each epoch, and on Ctrl-C
    #[arg(long, value_name = "FILE")]
    pub(super) checkpoint: Option<PathBuf>,
    /// Also save after every so many steps
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = value_parser!(u64).range(1..))]
    pub(super) checkpoint_every: Option<u64>,
    /// Go on from the checkpoint, if it exists
    #[arg(long, requires = "checkpoint")]
    pub(super) resume: bool,
    #[command(flatten)]
    pub(super) import: Import,
}

impl Arguments {
    /// The options that all ranks, and a resumed run, must share.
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
        })
    }
}

fn columns(text: &str) -> Result<(String, Vec<String>), &'static str> {
    let (input, columns) = text.split_once('=').ok_or("expected an input, `=` and its columns")?;
    Ok((input.to_owned(), columns.split(',').map(Into::into).collect()))
}

//! The `rillgraph` command.

#![warn(clippy::print_stdout, clippy::print_stderr, reason = "they panic on a closed pipe, unlike `console`")]

mod console;
mod generate;
mod model;
mod paths;
mod precision;
mod predict;
mod run;
mod show;
#[cfg_attr(not(feature = "text"), path = "text/absent.rs")]
mod text;
mod train;
mod training_record;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use self::console::report;

/// Runs, shows, converts, trains and applies models. A model is a .rill, .onnx or .pt2 file, or a text model: a folder in
/// Hugging Face's layout, or hf:ORG/NAME.
#[derive(Parser)]
#[command(name = "rillgraph", version)]
enum Command {
    /// Compute values of a model from tensors in files
    Run(run::Arguments),
    /// Print the graph of a model
    Show(show::Arguments),
    /// Write a model in the format of another extension
    Convert {
        /// A .rill, .onnx or .pt2 file, a folder or hf:ORG/NAME
        #[arg(value_name = "IN")]
        from: PathBuf,
        /// A .rill or .onnx file, or a .py file of PyTorch source, whose weights go beside it; for a text model, also a folder
        #[arg(value_name = "OUT")]
        to: PathBuf,
        /// Keep only what this value needs, in place of the model's outputs
        #[arg(long, value_name = "NAME")]
        keep: Vec<String>,
        #[command(flatten)]
        precision: precision::Options,
        #[command(flatten)]
        import: model::Import,
    },
    /// Train a model on data files
    Train(Box<train::Arguments>),
    /// Write a model's prediction for each row of data files
    Predict(predict::Arguments),
    /// Write a text model's embedding of each row of data files
    #[command(mut_arg("bind", |bind| bind.hide(true)))]
    Embed(predict::Common),
    /// Continue a prompt, or each row of data files, with a language model
    Generate(Box<generate::Arguments>),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Run(arguments) => report(run::run(&arguments)),
        Command::Show(arguments) => report(show::show(&arguments)),
        Command::Convert { from, to, keep, precision, import } => {
            report(model::convert(&from, &to, &keep, &precision, &import))
        }
        Command::Train(arguments) => train::train(&arguments),
        Command::Predict(arguments) => report(predict::predict(&arguments)),
        Command::Embed(arguments) => report(text::embed(&arguments)),
        Command::Generate(arguments) => report(text::generate(&arguments)),
    }
}

//! The `rillgraph` command.

#![warn(clippy::print_stdout, clippy::print_stderr, reason = "they panic on a closed pipe, unlike `console`")]

mod console;
mod model;
mod precision;
mod run;
mod show;
mod train;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use self::console::report;

/// Runs, shows, converts and trains models. A model is a .rill, .onnx or .pt2 file.
#[derive(Parser)]
#[command(name = "rillgraph", version)]
enum Command {
    /// Compute values of a model from tensors in files
    Run(run::Arguments),
    /// Print the graph of a model
    Show(show::Arguments),
    /// Write a model in the format of another extension
    Convert {
        /// A .rill, .onnx or .pt2 file
        #[arg(value_name = "IN")]
        from: PathBuf,
        /// A .rill or .onnx file, or a .py file of PyTorch source, whose weights go beside it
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
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Run(arguments) => report(run::run(&arguments)),
        Command::Show(arguments) => report(show::show(&arguments)),
        Command::Convert { from, to, keep, precision, import } => {
            report(model::convert(&from, &to, &keep, &precision, &import))
        }
        Command::Train(arguments) => train::train(&arguments),
    }
}

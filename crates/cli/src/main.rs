//! The `rillgraph` command.

mod model;
mod run;
mod show;
mod train;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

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
        import: model::Import,
    },
    /// Train a model on data files
    Train(Box<train::Arguments>),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Run(arguments) => report(run::run(&arguments)),
        Command::Show(arguments) => report(show::show(&arguments)),
        Command::Convert { from, to, keep, import } => report(model::convert(&from, &to, &keep, &import)),
        Command::Train(arguments) => train::train(&arguments),
    }
}

fn report(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {}", rillgraph_recipe::message(&error));
    ExitCode::FAILURE
}

/// Writes to standard output. A closed pipe, as after `| head`, is no error.
fn print(text: impl std::fmt::Display) -> Result<()> {
    match write!(std::io::stdout().lock(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

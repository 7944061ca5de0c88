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

/// Runs, inspects, converts and trains models. A model is a .rill, .onnx or .pt2 file, or a text model: a folder in
/// Hugging Face's layout, or hf:ORG/NAME.
#[derive(Parser)]
#[command(name = "rillgraph", version)]
enum Command {
    /// Run a model on input tensors from files
    Run(run::Arguments),
    /// Print the graph of a model
    Show(show::Arguments),
    /// Convert a model to another file format or precision
    Convert {
        /// A .rill, .onnx or .pt2 file, a folder or hf:ORG/NAME
        #[arg(value_name = "IN")]
        from: PathBuf,
        /// The .rill, .onnx or .py (PyTorch source) file to write; a text model can also be written as a folder
        #[arg(value_name = "OUT")]
        to: PathBuf,
        /// Make this value an output, and drop what no output needs; can be repeated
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
    #[command(mut_arg("out", |out| out.help("The .npy, .safetensors or .jsonl file to write")))]
    #[command(mut_arg("text", |text| text.help("The column with the texts [default: the one that the model was trained on]")))]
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

//! `rillgraph show`.

use std::path::PathBuf;

use anyhow::Result;
use rillgraph::Scope;

use crate::console;
use crate::model::{Import, differentiate};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A .rill, .onnx or .pt2 file, a folder or hf:ORG/NAME
    model: PathBuf,
    /// Differentiate the sum of this value, and show the gradient ops too
    #[arg(long, value_name = "LOSS")]
    backward: Option<String>,
    /// Show the graph after optimisation
    #[arg(long)]
    optimized: bool,
    /// What to print
    #[arg(long, default_value = "text")]
    format: Format,
    #[command(flatten)]
    import: Import,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Dot,
    Html,
}

pub(crate) fn show(arguments: &Arguments) -> Result<()> {
    let mut program = arguments.import.load(&arguments.model, &Scope::new())?.program;
    let mut fetches: Vec<String> = program.outputs().into_iter().map(Into::into).collect();
    if let Some(loss) = &arguments.backward {
        program = program.without_optimizer()?;
        fetches.extend(differentiate(&mut program, loss, &[])?);
    }
    let diagram = match arguments.optimized {
        true => program.optimized_diagram(&fetches)?,
        false => program.diagram(),
    };
    console::print(match arguments.format {
        Format::Text => diagram.to_string(),
        Format::Json => diagram.to_json() + "\n",
        Format::Dot => diagram.to_dot(),
        Format::Html => diagram.to_html(),
    })
}

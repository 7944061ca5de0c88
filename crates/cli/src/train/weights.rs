//! Which weights are trained.

use anyhow::Result;
use rillgraph::Program;

/// The options that choose them.
#[derive(clap::Args)]
pub(super) struct Selection {
    /// Leave alone the parameters of this name or scope, in which * is any text
    #[arg(long, value_name = "PATTERN")]
    freeze: Vec<String>,
}

impl Selection {
    pub(super) fn apply(&self, program: &mut Program) -> Result<()> {
        Ok(self.freeze.iter().try_for_each(|pattern| program.set_trainable(pattern, false))?)
    }
}

//! What the examples that train on files share.

use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressStyle};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Runs an example, and shows any error as plain text.
pub(crate) fn report(outcome: Result<()>) -> ExitCode {
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

pub(crate) fn progress(steps: usize) -> Result<ProgressBar> {
    Ok(ProgressBar::new(steps as u64).with_style(ProgressStyle::with_template("{bar:40} step {pos}/{len}  {msg}")?))
}

//! What the examples that train on files share.

use std::path::PathBuf;
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressStyle};
use rillgraph::precision::Narrowing;

pub(crate) type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Runs an example, and shows any error as plain text.
pub(crate) fn report(outcome: Result<()>) -> ExitCode {
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// The paths on the command line, and the precision of a last `--precision NAME`.
#[allow(dead_code, reason = "not every example has this option")]
pub(crate) fn paths_and_precision() -> Result<(Vec<PathBuf>, Narrowing)> {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let (paths, precision) = match &arguments[..] {
        [paths @ .., flag, name] if flag == "--precision" => (paths, name.to_string_lossy().parse()?),
        paths => (paths, Default::default()),
    };
    Ok((paths.iter().map(PathBuf::from).collect(), Narrowing::new(precision)))
}

pub(crate) fn progress(steps: usize) -> Result<ProgressBar> {
    Ok(ProgressBar::new(steps as u64).with_style(ProgressStyle::with_template("{bar:40} step {pos}/{len}  {msg}")?))
}

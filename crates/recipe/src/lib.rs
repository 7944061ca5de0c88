//! Models, losses and optimizers that are chosen by text, for rillgraph's command and its C ABI.
//!
//! This crate uses only what is public in `rillgraph`, and has no stable interface of its own.

mod files;
mod method;
mod objective;
mod state;

pub use self::files::{extension, from_bytes, load, writer};
pub use self::method::{OPTIMIZERS, optimizer};
pub use self::objective::{Loss, Metric, Objective, TargetValues};
pub use self::state::{first_state, with_program};

/// The text of an error, without lines of the front end's source, which would mean nothing to its user.
pub fn message(error: &anyhow::Error) -> String {
    let text = format!("{error:#}");
    Vec::from_iter(text.lines().filter(|line| !(line.starts_with("  at ") && line.contains(".rs:")))).join("\n")
}

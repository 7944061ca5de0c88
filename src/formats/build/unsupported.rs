//! Collects all the unsupported features of a model, so that one error can list them.

use std::collections::BTreeMap;

use crate::error::{Error, Result, error};

/// The unsupported features found so far, with how often each occurs.
#[derive(Default)]
pub(in crate::formats) struct UnsupportedFeatures(BTreeMap<String, usize>);

impl UnsupportedFeatures {
    pub(in crate::formats) fn add(&mut self, what: String) {
        *self.0.entry(what).or_default() += 1;
    }

    pub(in crate::formats) fn into_result(self) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let lines =
            self.0.into_iter().map(|(what, count)| if count > 1 { format!("{what} ({count} times)") } else { what });
        Err(lines.fold(error!(Unsupported, "the model has what is not supported"), Error::note))
    }
}

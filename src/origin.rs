//! Where an op came from.

use std::panic::Location;

/// The user's line that an op or declaration came from, and what they asked for there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub(crate) location: &'static Location<'static>,
    /// The composite op that it is a part of, or the op whose gradient it computes.
    whole: Option<&'static str>,
    is_gradient: bool,
}

impl Origin {
    #[track_caller]
    pub(crate) fn caller() -> Self {
        Self { location: Location::caller(), whole: None, is_gradient: false }
    }

    /// The origin of the parts of `op`. The outermost composite is the one that the user knows.
    pub(crate) fn part_of(self, op: &'static str) -> Self {
        Self { whole: self.whole.or(Some(op)), ..self }
    }

    pub(crate) fn gradient_of(self, op: &'static str) -> Self {
        Self { is_gradient: true, ..self.part_of(op) }
    }

    /// How errors that occur while building name an op. In a gradient, `op` is already the name of the forward op.
    pub(crate) fn in_whole(self, op: &str) -> String {
        if self.is_gradient { op.to_owned() } else { self.title(op) }
    }

    /// How errors that occur in a run name an op with this origin.
    pub(crate) fn title(self, op: &str) -> String {
        match self.whole {
            Some(whole) if self.is_gradient => format!("{op} in the gradient of {whole}"),
            Some(whole) if whole != op => format!("{op} in {whole}"),
            _ => op.to_owned(),
        }
    }
}

//! Where an op came from.

use std::collections::BTreeSet;
use std::panic::Location;
use std::sync::{Mutex, PoisonError};

use crate::limits::{ALL_NODE_NAMES, NODE_NAME};

/// The user's line that an op or declaration came from, and what they asked for there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub(crate) location: &'static Location<'static>,
    /// The composite op that it is a part of, or the op whose gradient it computes.
    whole: Option<&'static str>,
    is_gradient: bool,
    /// The node of an imported model that it is a part of, such as ``Gather `embedding` ``.
    imported_node: Option<&'static str>,
}

impl Origin {
    #[track_caller]
    pub(crate) fn caller() -> Self {
        Self { location: Location::caller(), whole: None, is_gradient: false, imported_node: None }
    }

    /// The origin of the parts of `op`. The outermost composite is the one that the user knows.
    pub(crate) fn part_of(self, op: &'static str) -> Self {
        Self { whole: self.whole.or(Some(op)), ..self }
    }

    /// The origin of what is built for a node of an imported model.
    #[cfg_attr(not(feature = "formats"), expect(dead_code, reason = "only importers call it"))]
    pub(crate) fn in_imported_node(self, title: &str) -> Self {
        Self { imported_node: interned(title), ..self }
    }

    pub(crate) fn imported_node(self) -> Option<&'static str> {
        self.imported_node
    }

    pub(crate) fn gradient_of(self, op: &'static str) -> Self {
        Self { is_gradient: true, ..self.part_of(op) }
    }

    /// How errors that occur while building name an op. In a gradient, `op` is already the name of the forward op.
    pub(crate) fn in_whole(self, op: &str) -> String {
        if self.is_gradient { op.to_owned() } else { Self { imported_node: None, ..self }.title(op) }
    }

    /// How errors that occur in a run name an op with this origin.
    pub(crate) fn title(self, op: &str) -> String {
        match self.imported_node().or(self.whole) {
            Some(whole) if self.is_gradient => format!("{op} in the gradient of {whole}"),
            Some(whole) if whole != op => format!("{op} in {whole}"),
            _ => op.to_owned(),
        }
    }
}

/// A copy of a name that lasts as long as the process, which lets an origin be `Copy`.
///
/// Equal names share one, so loading a model again takes no more memory. There is none once all have reached a limit.
fn interned(name: &str) -> Option<&'static str> {
    struct Names {
        all: BTreeSet<&'static str>,
        bytes: usize,
    }
    static NAMES: Mutex<Names> = Mutex::new(Names { all: BTreeSet::new(), bytes: 0 });

    let name = &name[..name.char_indices().nth(NODE_NAME).map_or(name.len(), |(end, _)| end)];
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    if !names.all.contains(name) && names.bytes < ALL_NODE_NAMES {
        names.bytes += name.len();
        names.all.insert(name.to_owned().leak());
    }
    names.all.get(name).copied()
}

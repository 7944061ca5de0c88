//! Where an op came from.

use std::panic::Location;
use std::sync::Arc;

use crate::limits::NODE_NAME;

/// The user's line that an op or declaration came from, and what they asked for there.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub(crate) location: &'static Location<'static>,
    /// The composite op that it is a part of, or the op whose gradient it computes.
    whole: Option<&'static str>,
    is_gradient: bool,
    /// The node of an imported model that it is a part of, such as ``Gather `embedding` ``.
    imported_node: Option<Arc<str>>,
    /// The name scopes that it was built in, outermost first and with dots between them.
    scope: Option<Arc<str>>,
}

impl Origin {
    #[track_caller]
    pub(crate) fn caller() -> Self {
        Self { location: Location::caller(), whole: None, is_gradient: false, imported_node: None, scope: None }
    }

    /// The origin of the parts of `op`. The outermost composite is the one that the user knows.
    pub(crate) fn part_of(&self, op: &'static str) -> Self {
        Self { whole: self.whole.or(Some(op)), ..self.clone() }
    }

    /// The origin of what is built for a node of an imported model.
    #[cfg_attr(not(feature = "formats"), expect(dead_code, reason = "only importers call it"))]
    pub(crate) fn in_imported_node(&self, title: &str) -> Self {
        let end = title.char_indices().nth(NODE_NAME).map_or(title.len(), |(end, _)| end);
        Self { imported_node: Some(title[..end].into()), ..self.clone() }
    }

    pub(crate) fn imported_node(&self) -> Option<&str> {
        self.imported_node.as_deref()
    }

    /// This origin inside a further name scope.
    pub(crate) fn within(self, outer: &Arc<str>) -> Self {
        let scope = self.scope.as_ref().map_or_else(|| outer.clone(), |inner| format!("{outer}.{inner}").into());
        Self { scope: Some(scope), ..self }
    }

    pub(crate) fn gradient_of(&self, op: &'static str) -> Self {
        Self { is_gradient: true, ..self.part_of(op) }
    }

    /// How errors that occur while building name an op. In a gradient, `op` is already the name of the forward op.
    pub(crate) fn in_whole(&self, op: &str) -> String {
        if self.is_gradient { op.to_owned() } else { Self { imported_node: None, ..self.clone() }.title(op) }
    }

    /// How errors that occur in a run name an op with this origin.
    pub(crate) fn title(&self, op: &str) -> String {
        match self.imported_node().or(self.whole) {
            Some(whole) if self.is_gradient => format!("{op} in the gradient of {whole}"),
            Some(whole) if whole != op => format!("{op} in {whole}"),
            _ => op.to_owned(),
        }
    }
}

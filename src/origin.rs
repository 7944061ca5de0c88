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
    /// What the ops of an update are [a part of](Self::part_of).
    pub(crate) const OPTIMIZER: &str = "the optimizer";

    #[track_caller]
    pub(crate) fn caller() -> Self {
        Self { location: Location::caller(), whole: None, is_gradient: false, imported_node: None, scope: None }
    }

    /// The origin of the parts of `op`. The outermost composite is the one that the user knows.
    pub(crate) fn part_of(&self, op: &'static str) -> Self {
        Self { whole: self.whole.or(Some(op)), ..self.clone() }
    }

    /// The origin of what is built for a node of an imported model, whose `title` is like ``Gather `embedding` ``.
    /// If the node's name is a path, the directories of that path become the scope.
    #[cfg_attr(not(feature = "formats"), expect(dead_code, reason = "only importers call it"))]
    pub(crate) fn in_imported_node(&self, title: &str) -> Self {
        let title = shortened(title);
        let scope = title.split_once('`').and_then(|(_, name)| scope_of_path(name)).or_else(|| self.scope.clone());
        Self { imported_node: Some(title.into()), scope, ..self.clone() }
    }

    pub(crate) fn imported_node(&self) -> Option<&str> {
        self.imported_node.as_deref()
    }

    /// The name scopes that the op is in, outermost first and with dots between them, such as `encoder.layer.0`.
    pub(crate) fn scope(&self) -> Option<&str> {
        self.scope.as_deref()
    }

    /// This origin with the scope that a file gives for it, in place of its own. An empty scope means none.
    #[cfg_attr(not(feature = "formats"), expect(dead_code, reason = "only importers call it"))]
    pub(crate) fn with_scope(self, scope: &str) -> Self {
        Self { scope: (!scope.is_empty()).then(|| shortened(scope).into()), ..self }
    }

    /// This origin inside a further name scope.
    pub(crate) fn within(self, outer: &Arc<str>) -> Self {
        let scope = self.scope.as_ref().map_or_else(|| outer.clone(), |inner| format!("{outer}.{inner}").into());
        Self { scope: Some(scope), ..self }
    }

    /// The origin of an op that a pass builds at this line, to replace an op with the origin `replaced`.
    ///
    /// The new op inherits the old one's scope and imported node, and whether it belongs to a gradient or an optimizer.
    /// If this line is not the user's, as in LoRA's passes, it inherits the old one's line too.
    pub(crate) fn in_place_of(&self, replaced: &Self) -> Self {
        if !self.has_users_line() {
            return replaced.clone();
        }
        let whole = replaced.whole.filter(|_| replaced.is_gradient || replaced.is_optimizer());
        Self { location: self.location, whole, ..replaced.clone() }
    }

    pub(crate) fn gradient_of(&self, op: &'static str) -> Self {
        Self { is_gradient: true, ..self.part_of(op) }
    }

    pub(crate) fn is_gradient(&self) -> bool {
        self.is_gradient
    }

    /// Whether the op is a part of an optimizer's update.
    pub(crate) fn is_optimizer(&self) -> bool {
        self.whole == Some(Self::OPTIMIZER)
    }

    /// This origin with the part of a training step that a file gives for it.
    #[cfg(feature = "formats")]
    pub(crate) fn in_training_step(self, is_gradient: bool, is_optimizer: bool) -> Self {
        Self { is_gradient, whole: is_optimizer.then_some(Self::OPTIMIZER), ..self }
    }

    /// Whether its line is the user's. It is in this crate if a `#[track_caller]` is missing on the way, and in the
    /// standard library if that has called a method which the user passed by name, as in `map(Var::tanh)`.
    pub(crate) fn has_users_line(&self) -> bool {
        let file = self.location.file();
        let is_ours = file!().strip_suffix("origin.rs").is_some_and(|directory| file.starts_with(directory));
        !is_ours && !file.replace('\\', "/").contains("library/core/src/")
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

/// The scopes around a name, outermost first: `a` and `a.b` for `a.b.c`.
pub(crate) fn outer_scopes(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(end, _)| &name[..end])
}

/// As much of a name from a file as is kept.
fn shortened(name: &str) -> &str {
    name.char_indices().nth(NODE_NAME).map_or(name, |(end, _)| &name[..end])
}

/// The scope of a node that is named by a path: `/encoder/layer.0/MatMul` is in `encoder.layer.0`.
fn scope_of_path(path: &str) -> Option<Arc<str>> {
    let (directories, _) = path.rsplit_once('/')?;
    let mut parts: Vec<&str> = Vec::new();
    for part in directories.split('/').filter(|part| !part.is_empty()) {
        // PyTorch repeats the name of a `Sequential` in those of its children, as in `/layer1/layer1.0/Conv`.
        if parts.last().and_then(|parent| part.strip_prefix(parent)).is_some_and(|rest| rest.starts_with('.')) {
            parts.pop();
        }
        parts.push(part);
    }
    (!parts.is_empty()).then(|| parts.join(".").into())
}

#[cfg(all(test, feature = "formats"))]
mod tests {
    use super::Origin;

    #[test]
    fn imported_nodes_take_their_scope_from_their_name() {
        let scope = |title: &str| Origin::caller().in_imported_node(title).scope().map(str::to_owned);
        assert_eq!(scope("MatMul `/encoder/layer.0/query/MatMul`").as_deref(), Some("encoder.layer.0.query"));
        assert_eq!(scope("Conv `/layer1/layer1.0/conv1/Conv`").as_deref(), Some("layer1.0.conv1"));
        assert_eq!(scope("Relu `model/dense/Relu`").as_deref(), Some("model.dense"));
        assert_eq!(scope("Cast `/Cast`"), None);
        assert_eq!(scope("Add `Add_7`"), None);
    }
}

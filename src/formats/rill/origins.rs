//! What a file keeps of where its nodes came from, for errors, profiles and graph pages.
//!
//! Neighbouring nodes mostly agree, so each list has an entry only for the nodes at which its value changes.

use super::schema::{self, Part};
use crate::ir::Node;
use crate::origin::Origin;

/// A block that has only the origins of `nodes`.
pub(super) fn save(nodes: &[Node]) -> schema::Block {
    let mut saved = schema::Block::default();
    let (mut source, mut scope, mut part) = (None, None, Part::Forward);
    for (index, Node { origin, .. }) in nodes.iter().enumerate() {
        if origin.imported_node() != source {
            source = origin.imported_node();
            saved.sources.push((index, source.map(str::to_owned)));
        }
        if origin.scope() != scope {
            scope = origin.scope();
            saved.scopes.push((index, scope.unwrap_or_default().to_owned()));
        }
        let own = match (origin.is_gradient(), origin.is_optimizer()) {
            (true, _) => Part::Gradient,
            (false, true) => Part::Optimizer,
            (false, false) => Part::Forward,
        };
        if own != part {
            part = own;
            saved.parts.push((index, part));
        }
    }
    saved
}

/// The origin of each node of a block that is loaded at `line`.
pub(super) fn load(saved: &schema::Block, line: &Origin) -> impl Iterator<Item = Origin> {
    let mut sources = saved.sources.iter().peekable();
    let mut scopes = saved.scopes.iter().peekable();
    let mut parts = saved.parts.iter().peekable();
    let (mut origin, mut scope, mut part) = (line.clone(), None, Part::Forward);
    (0..saved.nodes.len()).map(move |index| {
        if let Some((_, source)) = sources.next_if(|(first, _)| *first == index) {
            origin = source.as_ref().map_or(line.clone(), |name| line.in_imported_node(name));
        }
        scope = scopes.next_if(|(first, _)| *first == index).or(scope);
        part = parts.next_if(|(first, _)| *first == index).map_or(part, |&(_, part)| part);
        // A file without scopes has those that the names of its imported nodes imply.
        if let Some((_, scope)) = scope.filter(|(_, scope)| origin.scope().unwrap_or_default() != scope) {
            origin = origin.clone().with_scope(scope);
        }
        origin.clone().in_training_step(part == Part::Gradient, part == Part::Optimizer)
    })
}

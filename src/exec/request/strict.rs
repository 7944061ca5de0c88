//! Refusing state that is missing or unknown, for callers who ask for that.

use crate::error::{Error, Result, error};
use crate::exec::scope::Scope;
use crate::ir::{Graph, StateRole};

/// Fails if `scope` lacks any model state among `needed`, or has any that the program does not declare.
///
/// The state of optimizers and the run counter are exempt both ways, since weights are often loaded without them, or
/// served from a checkpoint that has them.
pub(crate) fn require_exact_state<'a>(
    graph: &Graph,
    scope: &Scope,
    needed: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let interface = &graph.interface;
    let missing: Vec<_> =
        needed.filter(|name| scope.find(name).is_none() && !interface.is_training_state(name)).collect();
    // A scope records no roles, so that of an undeclared value can only follow from its name.
    let is_unknown = |name: &&str| match interface.declarations.get(*name) {
        Some(declared) => declared.kind.init().is_none(),
        None => StateRole::implied_by(name) == StateRole::Model,
    };
    let unknown: Vec<_> = scope.iter().map(|(name, _)| name).filter(is_unknown).collect();
    let undeclared = || format!("the scope has {}, which the program does not declare as state", listed(&unknown));
    let lacking = || -> Error { error!(State, "the scope has no value for {}", listed(&missing)) };
    match (missing.is_empty(), unknown.is_empty()) {
        (true, true) => Ok(()),
        (true, false) => Err(error!(State, "{}", undeclared())),
        (false, true) => Err(lacking().hint("load the weights, or run the startup program to begin with fresh ones")),
        (false, false) => Err(lacking().note(undeclared())),
    }
}

/// The first few names, and the number of the others.
fn listed(names: &[&str]) -> String {
    const SHOWN: usize = 4;

    let shown = Vec::from_iter(names.iter().take(SHOWN).map(|name| format!("`{name}`"))).join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

//! Giving the caller the parameters and other state of a called program.

use crate::error::{Result, error};
use crate::ir::{Atom, Declaration, Graph, Guard, Init, Interface, Kind, StateRole, Value, Var};
use crate::origin::outer_scopes;

/// The caller's value for some state of the callee, which is declared unless the caller has it already.
pub(super) fn declare<'g>(g: &'g Guard, callee: &Graph, value: Value) -> Result<Var<'g>> {
    let interface = &callee.interface;
    let (_, own_name, declared) = interface.declaration_of(value).expect("other parameters are arguments");
    if declared.kind.role() == Some(StateRole::RunCounter) {
        // The callee only derives keys from this, so a key that differs in each call, run and round serves as well.
        return Ok(g.stream());
    }
    let name = g.scoped(own_name);
    let known = g.with_interface(|caller| caller.declarations.get(&name).cloned());
    if let Some(known) = known.as_ref().filter(|known| is_accident(interface, own_name, declared, known)) {
        let error = error!(Name, "`{name}` would be shared with a {} of another model", known.kind.noun());
        let error = error.hint("to keep them apart, call the program in a `name_scope` of its own");
        return Err(error.hint("to share them, give the caller's as arguments"));
    }
    let ty = callee.block.types[value].clone();
    let start = g.at(&declared.origin, || g.shared(name.clone(), ty, declared.kind.clone()));
    if known.is_none() && !g.has_failed() {
        let readable = interface.readable_names.get(own_name).map(|readable| g.scoped(readable));
        g.with_interface(|caller| {
            caller.declarations[&name].identity = declared.identity;
            caller.readable_names.extend(readable.map(|readable| (name.clone(), readable)));
        });
    }
    if interface.frozen.contains(own_name) {
        g.with_interface(|caller| caller.frozen.insert(name.clone()));
    }
    // A second call reads the state that the first has left. All calls read the weights that the run began with.
    Ok(if matches!(declared.kind, Kind::Parameter(_)) { start } else { g.var(&name) })
}

/// Whether the callee's `declared` only happens to have the name of the caller's `known`: neither is a copy of the
/// other, and they start from different tensors or were named automatically, as in `fc_0.w`.
fn is_accident(callee: &Interface, name: &str, declared: &Declaration, known: &Declaration) -> bool {
    if declared.identity == known.identity {
        return false;
    }
    if let (Some(Init::Value(own)), Some(Init::Value(other))) = (declared.kind.init(), known.kind.init()) {
        return own != other;
    }
    let is_numbered = |scope: &str| {
        let stem = scope.rsplit_once('_').filter(|(_, number)| number.parse::<usize>().is_ok());
        stem.is_some_and(|(stem, _)| callee.counters.contains_key(stem))
    };
    outer_scopes(name).any(is_numbered)
}

/// Keeps the caller's later layers from taking the automatic names of the callee's, and so sharing their weights.
pub(super) fn reserve_layer_names(g: &Guard, callee: &Interface) {
    for (stem, &count) in callee.counters.iter().filter(|(stem, _)| !stem.starts_with(Atom::COMPUTED)) {
        let stem = g.scoped(stem);
        g.with_interface(|caller| {
            let own = caller.counters.entry(stem).or_default();
            *own = count.max(*own);
        });
    }
}

/// Assigns the caller's copy of the callee's state at `position`.
pub(super) fn update<'g>(g: &'g Guard, callee: &Graph, position: usize, value: Var<'g>) -> Result<()> {
    let (name, _) = callee.interface.declarations.get_index(position).expect("the position is of a declaration");
    if g.is_in_body() {
        let error = error!(Build, "the program assigns `{name}`, which cannot be done inside a loop or branch");
        return Err(error.hint("call its copy `for_evaluation`, or give that state as an argument"));
    }
    g.assign(g.var(&g.scoped(name)), value);
    Ok(())
}

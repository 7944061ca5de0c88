//! Finding what the symbolic sizes of a called program stand for.

use super::{Argument, Arguments};
use crate::error::{Result, ensure, error};
use crate::ir::{Atom, Block, Dim, Graph, Substitution, Type};

/// Binds each symbol and level to its size in the first argument that has it. Where a later argument has another size
/// in its place, that argument is conformed, so a run checks that the two agree.
pub(super) fn bind(callee: &Block, arguments: &mut Arguments<'_, '_>) -> Result<Substitution> {
    let mut sizes = Substitution::default();
    for (&value, argument) in arguments.iter_mut() {
        bind_argument(&callee.types[value], argument, &mut sizes)?;
    }
    for (&value, Argument { name, var }) in arguments.iter_mut() {
        let own = &callee.types[value];
        let is_unbound = &mut |atom: &Atom| atom.name().is_some() && sizes.get(atom).is_none();
        let has_unbound = own.shape().iter().any(|dim| dim.any_atom(is_unbound));
        ensure!(!has_unbound, Type, "`{name}` is {own}, and the arguments do not give all of those sizes");
        let expected = sizes.ty(own);
        let given = var.ty();
        ensure!(given.may_have_shape(expected.shape()), Type, "`{name}` must be {expected}, but is given {given}");
        *var = var.conform(expected.shape(), "call");
    }
    Ok(sizes)
}

fn bind_argument(own: &Type, Argument { name, var }: &mut Argument<'_, '_>, sizes: &mut Substitution) -> Result<()> {
    let given = var.ty();
    let mismatch = || error!(Type, "`{name}` is {own}, but is given {given}");
    if own.dtype() != given.dtype() || own.rank() != given.rank() {
        return Err(mismatch());
    }
    for (axis, own) in own.shape().iter().enumerate() {
        if own.levels().len() > given.shape()[axis].levels().len() {
            return Err(mismatch().hint("the program needs more sequence levels there"));
        }
        // The sequences of a new level must be those of the batch that is already known, as in `seqs/target` after
        // `seqs/source`.
        let is_known = |dim: &Dim| dim.atom().is_none_or(|atom| sizes.get(atom).is_some());
        if let Some(batch) = own.parent().filter(|batch| axis == 0 && is_known(batch) && !is_known(own)) {
            *var = var.in_batch(&sizes.dim(batch), "call")?;
        }
        if var.guard().has_failed() {
            break;
        }
        let given = var.dim(axis as isize);
        let mut pair = Some((own, &given));
        while let Some((own, given)) = pair {
            let is_new = own.atom().is_some_and(|atom| sizes.get(atom).is_none());
            if is_new {
                sizes.insert(own, given.clone());
            }
            pair = own.parent().zip(given.parent());
        }
    }
    Ok(())
}

/// Checks that the arguments give each size that `block`, the needed part of the callee, does not compute itself.
pub(super) fn require_all_bound(
    callee: &Graph,
    block: &Block,
    arguments: &Arguments<'_, '_>,
    sizes: &Substitution,
) -> Result<()> {
    for size in block.nodes.iter().filter_map(|node| node.op.defines()) {
        let is_given = size.atom().is_some_and(|atom| sizes.get(atom).is_some());
        ensure!(!is_given, Type, "an argument gives the size {size}, but the op that computes it is needed too");
    }
    let Some(size) = Graph::unbound_size(block, arguments.keys().map(|&value| &block.types[value])) else {
        return Ok(());
    };
    let error = error!(Feed, "the size {size} is needed, but no argument gives it");
    let mut inputs = callee.interface.declarations.iter();
    Err(match inputs.find(|(_, declared)| block.types[declared.value].binds(&size)) {
        Some((name, _)) => error.hint(format!("give the input `{name}`")),
        None => error,
    })
}

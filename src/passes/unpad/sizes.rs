//! Giving the mask and the inputs that it describes the same sizes.
//!
//! An exporter may give each input symbols of its own, so that `input_ids` is `[s72, s53]` and its mask `[s43, s53]`.

use super::layout::Grid;
use crate::erased::IteratorExt;
use crate::ir::ops::{Conform, Relation};
use crate::ir::{Atom, Block, Dim, Function, Graph, Kind, Substitution, Type};
use crate::origin::Origin;

/// Makes the first two sizes of each input that the mask describes stand for those of the mask.
///
/// Those are the inputs whose second axis has the mask's size, or is broadcast with it. If there are none, and the
/// inputs have only one other open size beyond their first axes, that is taken for time.
pub(super) fn shared_sizes(Graph { block, interface }: &Graph, mask: &str) -> Substitution {
    let mask = interface.declarations[mask].value;
    let grid = Grid::of(&block.types[mask]);
    let inputs = interface.declarations.values().filter(|it| it.kind == Kind::Input && it.value != mask);
    let shapes: Vec<&[Dim]> = inputs.map(|declared| block.types[declared.value].shape()).collect_dyn();
    let is_free = |size: &Dim| {
        let has_levels = shapes.iter().any(|shape| shape.first().is_some_and(|it| it.is_ragged() && it.root() == size));
        is_symbol(size) && !has_levels && *size != grid.batch && *size != grid.time
    };
    let mut times = paired_with(block, &grid.time);
    let open = || shapes.iter().flat_map(|shape| shape.iter().skip(1)).filter(|size| size.fixed().is_none());
    if !open().any(|size| times.contains(size)) && is_symbol(&grid.time) {
        times.extend(open().next().filter(|&first| open().all(|size| size == first)).cloned());
    }
    let mut sizes = Substitution::default();
    for shape in shapes.iter().filter(|shape| shape.len() >= 2 && times.contains(&shape[1])) {
        for (own, new) in shape.iter().zip([&grid.batch, &grid.time]).filter(|(own, _)| is_free(own)) {
            sizes.insert(own, new.clone());
        }
    }
    sizes
}

fn is_symbol(size: &Dim) -> bool {
    matches!(size.atom(), Some(Atom::Symbol(_)))
}

/// A size, and the symbols that a block broadcasts with it or requires to equal it.
fn paired_with(block: &Block, size: &Dim) -> Vec<Dim> {
    let mut groups: Vec<Vec<Dim>> = Vec::new();
    for node in &block.nodes {
        let requirements = node.op.def().requirements(&block.types_of(&node.operands)).into_iter();
        let pairs = requirements.filter(|it| matches!(it.relation, Relation::Equal | Relation::Stretches));
        groups.extend(pairs.map(|requirement| requirement.sizes.to_vec()));
        node.op.any_atom(&mut |atom| {
            if let Atom::Apply(Function::Broadcast, sizes) = atom {
                groups.push(sizes.to_vec());
            }
            false
        });
    }
    let mut paired = vec![size.clone()];
    let mut next = 0;
    while let Some(known) = paired.get(next).cloned().filter(is_symbol) {
        for other in groups.iter().filter(|group| group.contains(&known)).flatten() {
            if is_symbol(other) && !paired.contains(other) {
                paired.push(other.clone());
            }
        }
        next += 1;
    }
    paired
}

/// Gives the names and handles of a program the types that they have in `original`.
pub(super) fn restore_types(Graph { block, interface }: &mut Graph, original: &Graph, origin: &Origin) {
    let old = &original.interface;
    let labels = interface.labels.iter_mut().map(|(name, value)| (value, old.labels[name]));
    let handles = interface.handles.iter_mut().map(|(handle, value)| (value, old.handles[handle]));
    for (value, old) in labels.chain(handles) {
        let ty: &Type = &original.block.types[old];
        if block.types[*value] != *ty && !ty.shape().iter().any(Dim::is_computed) {
            let conform = Conform { shape: ty.shape().to_vec(), reason: "unpad".into() };
            *value = block.add_node(conform, &[*value], ty.clone(), origin);
        }
    }
}

//! Replacing the sizes of one block by those of the place that it is copied to.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::erased::IteratorExt;
use crate::ir::{Atom, Dim, Type};

/// What some symbols and levels stand for. All others stand for themselves.
#[derive(Default)]
pub(crate) struct Substitution {
    symbols: FxHashMap<Arc<str>, Dim>,
    levels: FxHashMap<Arc<str>, Dim>,
}

impl Substitution {
    /// Makes a symbol or level stand for `new`, which must be a level too if `old` is.
    pub(crate) fn insert(&mut self, old: &Dim, new: Dim) {
        match old.atom() {
            Some(Atom::Symbol(name)) => self.symbols.insert(name.clone(), new),
            Some(Atom::Level { name, .. }) => self.levels.insert(name.clone(), new),
            _ => None,
        };
    }

    /// What a symbol or level stands for. A symbol with the name of a level is the total length of that.
    pub(crate) fn get(&self, atom: &Atom) -> Option<&Dim> {
        match atom {
            Atom::Symbol(name) => self.symbols.get(name).or_else(|| self.levels.get(name)),
            Atom::Level { name, .. } => self.levels.get(name),
            Atom::Active | Atom::Longest(_) | Atom::Apply(..) => None,
        }
    }

    /// The new name of a level.
    pub(super) fn level_name(&self, name: &Arc<str>) -> Arc<str> {
        self.levels.get(name).and_then(Dim::level_name).unwrap_or(name).clone()
    }

    pub(crate) fn dim(&self, dim: &Dim) -> Dim {
        dim.map_atoms(|atom| match atom {
            Atom::Active | Atom::Symbol(_) => self.get(atom).cloned().unwrap_or_else(|| atom.clone().into()),
            // A level is rebuilt from its parent, since that is `active` in the body of a scan.
            Atom::Level { parent, name } => {
                Atom::Level { parent: self.dim(parent), name: self.level_name(name) }.into()
            }
            Atom::Longest(level) => self.dim(level).longest(),
            Atom::Apply(function, dims) => function.of(dims.iter().map(|dim| self.dim(dim)).collect_dyn()),
        })
    }

    pub(crate) fn ty(&self, ty: &Type) -> Type {
        ty.with_shape(ty.shape().iter().map(|dim| self.dim(dim)))
    }
}

//! Which sizes differ from replica to replica.

use std::sync::Arc;

use indexmap::IndexMap;

use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::{Atom, Dim, Function, Type};

/// What a replica knows of a sharded size besides its own part. A run binds each as a symbol.
#[derive(Clone, Copy)]
pub(crate) enum GlobalSize {
    /// The sum over all replicas.
    Total,
    /// The sum over the replicas before this one, which is where its part starts in the whole batch.
    Offset,
}

impl GlobalSize {
    /// The symbol that stands for this quantity of the sharded size `name`.
    pub(crate) fn symbol(self, name: &str) -> Arc<str> {
        format!("{}({name})", if matches!(self, GlobalSize::Total) { "whole" } else { "before" }).into()
    }
}

/// The symbols whose items the replicas share out, and the levels of the feeds under those.
///
/// The longest sequence of a level is not sharded: a run makes it that of the whole batch.
#[derive(Clone, Debug)]
pub(crate) struct Sharding {
    /// Each name, with that of its parent if it is a level. Parents come first.
    pub(crate) names: IndexMap<Arc<str>, Option<Arc<str>>>,
}

fn name_of(dim: &Dim) -> Option<&Arc<str>> {
    dim.atom()?.name()
}

impl Sharding {
    /// Shards `roots`, for feeds of these types.
    pub(crate) fn new<'a>(roots: &[Arc<str>], feeds: impl Iterator<Item = &'a Type>) -> Self {
        let levels = feeds.flat_map(|ty| ty.shape().first().map(Dim::levels).unwrap_or_default());
        let parents: IndexMap<_, _> =
            levels.filter_map(|level| Some((name_of(level)?, name_of(level.parent()?)?))).collect_dyn();
        // A symbol may go by the name of another input's level, as in `i64[words]`. Names can form a ring.
        let outermost =
            |root| std::iter::successors(Some(root), |name| parents.get(name).copied()).take(parents.len() + 1).last();
        let mut names: IndexMap<_, _> =
            roots.iter().filter_map(outermost).map(|root| (root.clone(), None)).collect_dyn();
        while let Some((&level, &parent)) =
            parents.iter().find(|(level, parent)| !names.contains_key(**level) && names.contains_key(**parent))
        {
            names.insert(level.clone(), Some(parent.clone()));
        }
        Self { names }
    }

    fn has_atom(&self, atom: &Atom) -> bool {
        match atom {
            Atom::Symbol(name) => self.names.contains_key(name),
            Atom::Level { parent, .. } => self.has(parent),
            Atom::Apply(_, dims) => dims.iter().any(|dim| self.has(dim)),
            Atom::Active | Atom::Longest(_) => false,
        }
    }

    /// Whether a size differs from replica to replica.
    pub(super) fn has(&self, dim: &Dim) -> bool {
        dim.terms().iter().flat_map(|term| &term.factors).any(|atom| self.has_atom(atom))
    }

    /// Whether a size is the same number of elements for each item of the batch.
    fn is_proportional(&self, dim: &Dim) -> bool {
        let terms = dim.terms();
        let own: Vec<_> = terms.iter().flat_map(|term| &term.factors).filter(|atom| self.has_atom(atom)).collect_dyn();
        match (terms.len(), &own[..]) {
            (1, [Atom::Apply(function, dims)]) => {
                *function == Function::Broadcast && dims.iter().all(|dim| self.is_proportional(dim))
            }
            (1, [_]) => true,
            _ => false,
        }
    }

    /// The axis along which replicas have their own parts of a value, unless each has all of it.
    pub(crate) fn axis(&self, ty: &Type) -> Result<Option<usize>> {
        let mut axes = (0..ty.rank()).filter(|&axis| self.has(&ty.shape()[axis]));
        let Some(axis) = axes.next() else { return Ok(None) };
        ensure!(axes.next().is_none(), Shard, "{ty} has the batch on two axes");
        ensure!(self.is_proportional(&ty.shape()[axis]), Shard, "{ty} does not have a part for each item of the batch");
        Ok(Some(axis))
    }

    /// A size with each sharded symbol and level replaced by its total or its offset.
    pub(super) fn global(&self, dim: &Dim, which: GlobalSize) -> Dim {
        dim.map_atoms(|atom| match atom {
            Atom::Apply(function, dims) => function.of(dims.iter().map(|dim| self.global(dim, which)).collect_dyn()),
            Atom::Symbol(name) | Atom::Level { name, .. } if self.has_atom(atom) => {
                Atom::Symbol(which.symbol(name)).into()
            }
            _ => atom.clone().into(),
        })
    }
}

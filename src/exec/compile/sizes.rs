//! Symbolic sizes, compiled to a table that a run evaluates from front to back.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::erased::IteratorExt;
use crate::ir::ops::{Role, Span};
use crate::ir::{Atom, Dim, Function};

/// An index into [`SizeTable::sizes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SizeId(pub(crate) usize);

/// An index into [`SizeTable::levels`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LevelId(pub(crate) usize);

/// How to compute one size. It refers only to earlier entries of its table.
#[derive(Clone, Debug)]
pub(crate) enum Size {
    Fixed(usize),
    /// A symbol that the feeds or an earlier host op have bound.
    Bound(Arc<str>),
    /// In a scan's body, an entry of the table of the enclosing plan.
    Outer(SizeId),
    /// In a scan's body, the number of running sequences.
    Active,
    /// The total length of a level.
    Level(LevelId),
    /// The greatest length in a level.
    Longest(LevelId),
    Apply(Function, Vec<SizeId>),
    /// A polynomial, as a sum of terms.
    Sum(Vec<Term>),
}

/// A coefficient times some sizes.
#[derive(Clone, Debug)]
pub(crate) struct Term {
    pub(crate) coefficient: i64,
    pub(crate) factors: SmallVec<[SizeId; 2]>,
}

/// Where the offsets of a level come from.
#[derive(Clone, Debug)]
pub(crate) enum Level {
    /// The feeds or an earlier host op have bound it.
    Bound(Arc<str>),
    /// In a scan's body, the running sequences' part of a level of the enclosing plan.
    Inner {
        outer: LevelId,
        /// The level above it in this table, or none if that is `active`.
        parent: Option<LevelId>,
        /// The role of the scan's inputs that have this level.
        role: Role,
    },
}

/// The sizes and levels that a plan mentions.
#[derive(Default)]
pub(crate) struct SizeTable {
    pub(crate) sizes: Vec<Size>,
    /// Parents come before their children.
    pub(crate) levels: Vec<Level>,
    /// The sizes that are not fixed, in order. Only these are evaluated again for each run or time step.
    pub(crate) varying: Vec<SizeId>,
    /// The expression that each size stands for.
    pub(super) dims: Vec<Dim>,
}

/// A size table under construction.
#[derive(Default)]
pub(super) struct SizeTableBuilder {
    pub(super) table: SizeTable,
    /// If the table is for the body of a scan, what that scan runs over.
    span: Option<Span>,
    size_ids: FxHashMap<Dim, SizeId>,
    level_ids: FxHashMap<Dim, LevelId>,
}

impl SizeTableBuilder {
    pub(super) fn for_scan_body(span: &Span) -> Self {
        Self { span: Some(span.clone()), ..Self::default() }
    }
}

/// The tables of a block and of the blocks around it, outermost first. Entries are added to the last one, and to the
/// others as far as it refers to them.
pub(super) struct NestedTables<'a>(pub(super) &'a mut [SizeTableBuilder]);

impl NestedTables<'_> {
    fn innermost(&mut self) -> &mut SizeTableBuilder {
        self.0.last_mut().expect("there is a table")
    }

    fn enclosing(&mut self) -> NestedTables<'_> {
        NestedTables(self.0.split_last_mut().expect("there is a table").1)
    }

    /// The entry of a size, which is added if it is new.
    pub(super) fn size(&mut self, dim: &Dim) -> SizeId {
        if let Some(&known) = self.innermost().size_ids.get(dim) {
            return known;
        }
        let size = match (dim.number(), dim.atom()) {
            (Some(_), _) => Size::Fixed(dim.fixed().unwrap_or(0)),
            _ if self.0.len() > 1 && !dim.mentions_active() => Size::Outer(self.enclosing().size(dim)),
            (_, Some(Atom::Active)) => Size::Active,
            (_, Some(Atom::Symbol(name))) => Size::Bound(name.clone()),
            (_, Some(Atom::Level { .. })) => Size::Level(self.level(dim)),
            (_, Some(Atom::Longest(level))) => Size::Longest(self.level(level)),
            (_, Some(Atom::Apply(function, dims))) => {
                Size::Apply(*function, dims.iter().map(|dim| self.size(dim)).collect_dyn())
            }
            (_, None) => {
                let mut terms = Vec::new();
                for term in dim.terms() {
                    let factors = term.factors.into_iter().map(|atom| self.size(&atom.into())).collect_dyn();
                    terms.push(Term { coefficient: term.coefficient, factors });
                }
                Size::Sum(terms)
            }
        };
        let SizeTableBuilder { table, size_ids, .. } = self.innermost();
        let id = SizeId(table.sizes.len());
        if !matches!(size, Size::Fixed(_)) {
            table.varying.push(id);
        }
        table.sizes.push(size);
        table.dims.push(dim.clone());
        size_ids.insert(dim.clone(), id);
        id
    }

    /// The entry of a level, which is added if it is new. In a scan's body, the level must be under `active`.
    pub(super) fn level(&mut self, dim: &Dim) -> LevelId {
        if let Some(&known) = self.innermost().level_ids.get(dim) {
            return known;
        }
        let Some(Atom::Level { parent, name }) = dim.atom() else { unreachable!("{dim} is no level") };
        let level = match &self.innermost().span {
            None => Level::Bound(name.clone()),
            Some(span) => {
                let role = span.role_of_level(dim);
                let outer_dim = span.outer_dim(dim, role).expect("a level has its own role");
                let outer = self.enclosing().level(&outer_dim);
                Level::Inner { outer, parent: parent.is_ragged().then(|| self.level(parent)), role }
            }
        };
        let SizeTableBuilder { table, level_ids, .. } = self.innermost();
        let id = LevelId(table.levels.len());
        table.levels.push(level);
        level_ids.insert(dim.clone(), id);
        id
    }
}

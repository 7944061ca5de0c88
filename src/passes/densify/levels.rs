//! Sequence levels as vectors of integers, and the ops on them as lookups.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::erased::IteratorExt;
use crate::ir::ops::{Fill, Iota, Pooling, Reduction, ScatterAdd, Size, Slice, Take};
use crate::ir::{Atom, Dim, Guard, Type, Var};
use crate::tensor::DType;

pub(super) fn size<'g>(g: &'g Guard, dim: &Dim) -> Var<'g> {
    g.source(Size { dim: dim.clone(), dtype: DType::I64 })
}

pub(super) fn iota<'g>(g: &'g Guard, dim: &Dim) -> Var<'g> {
    g.source(Iota { size: dim.clone(), restarts: false })
}

/// Zeros like the rows of `x`.
pub(super) fn zero_rows<'g>(x: Var<'g>, rows: &Dim) -> Var<'g> {
    x.guard().source(Fill { ty: x.ty().with_dim(0, rows), value: crate::tensor::Scalar::of(x.dtype(), 0.0) })
}

/// A sequence level as dense values. All are built at once, in the block that defines the level, and the unused ones
/// are pruned later.
#[derive(Clone)]
pub(super) struct Level<'g> {
    /// The total length of all sequences.
    pub(super) rows: Dim,
    pub(super) longest: Dim,
    /// The length of each sequence.
    pub(super) lengths: Var<'g>,
    /// The first row of each sequence.
    pub(super) starts: Var<'g>,
    /// The sequence that each row belongs to.
    pub(super) owners: Var<'g>,
    /// The position of each row within its sequence.
    pub(super) positions: Var<'g>,
}

impl<'g> Level<'g> {
    /// `rows` is the sum of the lengths, if that has a name.
    pub(super) fn new(lengths: Var<'g>, rows: Option<Dim>) -> Self {
        let g = lengths.guard();
        let ends = lengths.cumsum(0);
        let rows = rows.unwrap_or_else(|| lengths.sum().to_size("rows"));
        let longest = g.concat(0, [zero_rows(lengths, &Dim::ONE), lengths]).max().to_size("longest");
        let ended = lengths.fill_like(1.0).apply_with(ScatterAdd { rows: rows.clone() + 1 }, ends).cumsum(0);
        let starts = ends - lengths;
        let owners = ended.apply(Slice { axis: 0, bounds: [0.into(), rows.clone()] });
        Self { positions: iota(g, &rows) - starts.gather(owners), rows, longest, lengths, starts, owners }
    }

    pub(super) fn pool(&self, x: Var<'g>, pooling: Pooling) -> Var<'g> {
        let lengths = self.lengths;
        let starts = self.starts;
        let rank = x.ty().rank();
        match pooling {
            Pooling::Sum => x.apply_with(ScatterAdd { rows: lengths.dim(0) }, self.owners),
            Pooling::First => or_zeros(x, starts, lengths.greater(0.0)),
            Pooling::Last => or_zeros(x, starts + lengths - 1.0, lengths.greater(0.0)),
            Pooling::Max => {
                let steps = iota(x.guard(), &(self.longest.clone() + 1));
                let is_real = steps.less(lengths.unsqueeze(1));
                let padded = or_zeros(x, starts.unsqueeze(1) + steps, is_real);
                let lowest = x.guard().source(Fill { ty: padded.ty(), value: Reduction::Max.identity(x.dtype()) });
                lengths
                    .greater(0.0)
                    .aligned_first(rank)
                    .select(is_real.aligned_first(rank + 1).select(padded, lowest).max_axis(1), 0.0)
            }
        }
    }
}

/// Looks up rows where `is_real` holds, and gives zeros elsewhere.
fn or_zeros<'g>(x: Var<'g>, rows: Var<'g>, is_real: Var<'g>) -> Var<'g> {
    x.guard().concat(0, [x, zero_rows(x, &Dim::ONE)]).gather(is_real.select(rows, x.size_of_axis(0)))
}

/// Builds a `spread` without levels, whose result has type `ty`, as a `scatter_add`. The items whose positions are out
/// of range go to one more row, which is cut off.
pub(super) fn spread_within_rows<'g>(items: Var<'g>, positions: Var<'g>, ty: &Type) -> Var<'g> {
    let g = items.guard();
    let (per_row, rows) = (size(g, &ty.shape()[1]), Dim::product(&ty.shape()[..2]));
    let starts = (positions.indices_along(0) * per_row).aligned_first(positions.ty().rank());
    let is_real = positions.greater_equal(0.0) & positions.less(per_row);
    let sums =
        items.apply_with(ScatterAdd { rows: rows.clone() + 1 }, is_real.select(starts + positions, size(g, &rows)));
    sums.apply(Slice { axis: 0, bounds: [0.into(), rows] }).reshaped(ty.shape())
}

/// Maps the sizes of the old block to those of the dense one.
#[derive(Clone, Default)]
pub(super) struct Sizes<'g> {
    pub(super) active: Option<Dim>,
    pub(super) levels: FxHashMap<Dim, Level<'g>>,
    /// The sizes that host ops define.
    pub(super) symbols: FxHashMap<Arc<str>, Dim>,
}

impl<'g> Sizes<'g> {
    pub(super) fn dim(&self, dim: &Dim) -> Dim {
        dim.map_atoms(|atom| match atom {
            Atom::Active => self.active.clone().expect("only a step has this size"),
            Atom::Symbol(name) => self.symbols.get(name).cloned().unwrap_or_else(|| atom.clone().into()),
            Atom::Level { .. } => self.levels[&atom.clone().into()].rows.clone(),
            Atom::Longest(level) => self.levels[level].longest.clone(),
            Atom::Apply(function, dims) => function.of(dims.iter().map(|dim| self.dim(dim)).collect_dyn()),
        })
    }

    /// Builds a `take` as a gather. `chains` are the op's sequence levels. If the op checks its positions, one that is
    /// out of range becomes a row index that is out of range, so that the gather fails too.
    pub(super) fn take(&self, take: Take, chains: &[Vec<Dim>], source: Var<'g>, positions: Var<'g>) -> Var<'g> {
        let g = source.guard();
        let mut owners = chains[1].iter().rev().map(|level| self.levels[level].owners);
        let first = owners.next().unwrap_or_else(|| positions.indices_along(0));
        let members = owners.fold(first, |entries, owners| owners.gather(entries));
        let (rows, [start, end]) = match (source.ty().shape(), &chains[0][..]) {
            ([batch, items, item @ ..], []) => {
                let start = members * size(g, items);
                (source.reshaped(&[&[batch.clone() * items], item].concat()), [start, start + size(g, items)])
            }
            (_, levels) => (
                source,
                levels.iter().map(|level| &self.levels[level]).fold([members, members + 1.0], |bounds, level| {
                    let offsets = g.concat(0, [level.starts, size(g, &level.rows).unsqueeze(0)]);
                    bounds.map(|bound| offsets.gather(bound))
                }),
            ),
        };
        let [start, end] = [start, end].map(|bound| bound.aligned_first(positions.ty().rank()));
        let wanted = start + positions;
        let beyond = rows.size_of_axis(0);
        let is_real = positions.greater_equal(0.0) & wanted.less(end);
        if take.is_checked { rows.gather(is_real.select(wanted, beyond)) } else { or_zeros(rows, wanted, is_real) }
    }
}

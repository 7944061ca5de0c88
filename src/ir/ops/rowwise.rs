//! Whether a node treats each item of a batch apart, be those the running sequences of a scan or the steps of a stream.

use super::Relation;
use crate::ir::{Atom, Block, Dim, Node, Type};

/// The items that a size counts.
#[derive(Clone, Copy)]
pub(crate) struct Items<'a>(pub(crate) &'a Atom);

impl Items<'_> {
    /// Whether an atom is their number. A symbol with the name of a level is that level's total length.
    pub(crate) fn are_counted_by(self, atom: &Atom) -> bool {
        atom == self.0 || (atom.name().is_some() && atom.name() == self.0.name())
    }

    pub(crate) fn occur_in(self, dim: &Dim) -> bool {
        dim.any_atom(&mut |atom| self.are_counted_by(atom))
    }

    pub(crate) fn occur_in_type(self, ty: &Type) -> bool {
        ty.shape().iter().any(|dim| self.occur_in(dim))
    }

    /// Whether `dim` is their number, or a level under that.
    pub(crate) fn own(self, dim: &Dim) -> bool {
        std::iter::successors(Some(dim), |dim| dim.parent()).any(|dim| dim.atom() == Some(self.0))
    }

    /// Whether the first axis, and no other, holds consecutive rows for each item.
    pub(crate) fn have_rows_in(self, ty: &Type) -> bool {
        let Some((rows, rest)) = ty.shape().split_first() else { return false };
        if rest.iter().any(|dim| self.occur_in(dim)) {
            return false;
        }
        if rows.atom().is_some() {
            return self.own(rows);
        }
        let terms = rows.terms();
        let [term] = &terms[..] else { return false };
        let mut factors = term.factors.iter().map(|atom| Dim::from(atom.clone())).filter(|dim| self.occur_in(dim));
        factors.next().is_some_and(|factor| self.own(&factor)) && factors.next().is_none()
    }

    /// Whether a node gives each item a result that depends on that item alone.
    pub(crate) fn are_kept_apart_by(self, block: &Block, node: &Node) -> bool {
        let operands = block.types_of(&node.operands);
        let flow = node.op.describe().axes;
        let mixes_rows =
            |(operand, ty): (usize, &&Type)| self.occur_in_type(ty) && flow.mixes_axis(operand, 0, ty.rank());
        let counts_rows = |(index, dim): (usize, &Dim)| self.occur_in(dim) && flow.mixes_size(index);
        let is_inner_level = |dim: &Dim| dim.parent().is_some_and(|parent| self.own(parent));
        let reads_size = node.op.def().requirements(&operands).iter().any(|requirement| {
            let [a, b] = &requirement.sizes;
            let compares_levels = is_inner_level(a) && is_inner_level(b) && requirement.relation != Relation::Stretches;
            (self.occur_in(a) || self.occur_in(b)) && !compares_levels
        });
        node.results.iter().all(|&result| self.have_rows_in(&block.types[result]))
            && operands.iter().all(|ty| self.have_rows_in(ty) || !self.occur_in_type(ty))
            && !operands.iter().enumerate().any(mixes_rows)
            && !node.op.dims().iter().enumerate().any(counts_rows)
            && !reads_size
    }
}

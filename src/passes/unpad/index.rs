//! Symbolic indices of elements: polynomials in a sequence, a query, a key and any other coordinates.

use std::cmp::Ordering;

use super::layout::{Grid, Layout, factors};
use crate::erased::IteratorExt;
use crate::ir::{Atom, Dim};

/// A coordinate for each axis of a value.
pub(super) type Index = Vec<Dim>;

/// The unknown coordinates of one proof.
pub(super) struct Symbols {
    pub(super) sequence: Dim,
    pub(super) query: Dim,
    pub(super) key: Dim,
    /// How the key's position compares with the query's.
    pub(super) order: Ordering,
    /// Each symbol, with the number that it is less than.
    extents: Vec<(Dim, Dim)>,
}

/// A symbol whose name no size of a program can have.
fn symbol(name: impl std::fmt::Display) -> Dim {
    Atom::Symbol(format!("?{name}").into()).into()
}

impl Symbols {
    pub(super) fn new(grid: &Grid, order: Ordering) -> Self {
        let [sequence, query, key] = ["sequence", "query", "key"].map(symbol);
        let extents = [(&sequence, &grid.batch), (&query, &grid.time), (&key, &grid.time)];
        Self {
            extents: extents.map(|(symbol, extent)| (symbol.clone(), extent.clone())).into(),
            sequence: if grid.batch.is_one() { 0.into() } else { sequence },
            key: if order.is_eq() { query.clone() } else { key },
            query,
            order,
        }
    }

    /// A coordinate of which it is only known that it is less than `extent`.
    pub(super) fn any_below(&mut self, extent: &Dim) -> Dim {
        if extent.is_one() {
            return 0.into();
        }
        let fresh = symbol(self.extents.len());
        self.extents.push((fresh.clone(), extent.clone()));
        fresh
    }

    /// The index of any element that is at the key's position in one layout, and at the query's in another.
    pub(super) fn element(
        &mut self,
        grid: &Grid,
        shape: &[Dim],
        key: &Layout,
        query: Option<&Layout>,
    ) -> Option<Index> {
        let places = [
            (key.batch.as_ref(), &grid.batch),
            (key.time.as_ref(), &grid.time),
            (query.and_then(|query| query.time.as_ref()), &grid.time),
        ];
        let known = [self.sequence.clone(), self.key.clone(), self.query.clone()];
        let mut index = vec![Dim::from(0); shape.len()];
        for factor in factors(shape, &places)? {
            let coordinate = factor.place.map_or_else(|| self.any_below(&factor.size), |place| known[place].clone());
            index[factor.axis] = index[factor.axis].clone() * &factor.size + coordinate;
        }
        Some(index)
    }

    /// The index in the shape `to` of the element that has `index` in the shape `from`.
    pub(super) fn reshaped(&mut self, index: &[Dim], from: &[Dim], to: &[Dim]) -> Index {
        let mut rest = Some(index.iter().zip(from).fold(Dim::from(0), |outer, (own, size)| outer * size + own));
        let mut reshaped = Vec::new();
        for size in to.iter().rev() {
            let parts = rest.and_then(|offset| self.divide(&offset, size));
            reshaped.push(parts.as_ref().map_or_else(|| self.any_below(size), |(_, remainder)| remainder.clone()));
            rest = parts.map(|(quotient, _)| quotient);
        }
        reshaped.reverse();
        reshaped
    }

    /// The quotient and the remainder, if each term of `offset` belongs to one of them.
    fn divide(&self, offset: &Dim, size: &Dim) -> Option<(Dim, Dim)> {
        let quotient = terms(offset).iter().filter_map(|term| term.divide(size)).fold(Dim::from(0), |sum, it| sum + it);
        let remainder = offset.clone() - quotient.clone() * size;
        self.is_within(&remainder, size).then_some((quotient, remainder))
    }

    /// Whether `0 <= coordinate < size` can be shown.
    pub(super) fn is_within(&self, coordinate: &Dim, size: &Dim) -> bool {
        self.is_never_negative(coordinate) && self.is_less(coordinate, size) == Some(true)
    }

    /// Whether `a < b`, if that is the same for all values of the symbols.
    pub(super) fn is_less(&self, a: &Dim, b: &Dim) -> Option<bool> {
        let gap = b.clone() - a;
        if self.is_never_negative(&(gap.clone() - 1)) {
            return Some(true);
        }
        self.is_never_negative(&(Dim::from(0) - gap)).then_some(false)
    }

    fn is_never_negative(&self, expression: &Dim) -> bool {
        let (earlier, later) = if self.order.is_lt() { (&self.key, &self.query) } else { (&self.query, &self.key) };
        let ordered = || expression.replace(later, &(earlier.clone() + 1 + symbol("gap")));
        // A term that is subtracted is at its greatest when its symbols are.
        let least = || {
            let greatest = |term: Dim| {
                self.extents.iter().fold(term, |term, (symbol, extent)| term.replace(symbol, &(extent.clone() - 1)))
            };
            let least = |term: Dim| if term.is_never_negative() { term } else { greatest(term) };
            terms(expression).into_iter().fold(Dim::from(0), |sum, term| sum + least(term))
        };
        expression.is_never_negative()
            || (self.order.is_ne() && ordered().is_never_negative())
            || least().is_never_negative()
    }
}

fn terms(sum: &Dim) -> Vec<Dim> {
    let terms = sum.terms().into_iter();
    terms
        .map(|term| term.factors.into_iter().fold(Dim::integer(term.coefficient), |all, atom| all * atom))
        .collect_dyn()
}

//! Symbolic sizes.
//!
//! A size is a signed polynomial over atoms, so `16 - n` may be negative until it becomes the length of an axis. An atom
//! is never negative: [`Dim::quotient`] and [`Dim::minimum`] move whatever could be out of their atom. A polynomial
//! without a negative coefficient therefore cannot be negative, which all reasoning about order rests on.

mod display;
mod division;
mod order;
mod sampling;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::ops::{Add, Mul, Sub};
use std::sync::Arc;

pub(crate) use self::sampling::sample_values;
use crate::erased::{IteratorExt, SliceExt};
use crate::limits::{SIZE_ATOMS, SIZE_DEPTH, SIZE_TERMS};

/// The size of an axis: a number, or an expression in sizes that are known only in a run.
///
/// Expressions are kept as canonical polynomials, so sizes that are equal by ordinary algebra
/// compare equal. A sequence level such as `seqs/words` is a size too, the total number of words,
/// and an axis of exactly that size is *ragged*.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Dim(Repr);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Number(i64),
    /// Sorted, with distinct factors, no zero coefficient, and at least one atom.
    Sum(Arc<[Term]>),
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Term {
    /// The atoms that are multiplied, in sorted order.
    pub(crate) factors: Vec<Atom>,
    pub(crate) coefficient: i64,
}

/// A variable of a polynomial: a size that is not expanded any further.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Atom {
    /// How many sequences of the innermost enclosing loop are still running.
    Active,
    /// A size that inputs bind, or that a node defines.
    Symbol(Arc<str>),
    /// The total length of `parent` sequences, whose offsets inputs bind or a node defines.
    Level { parent: Dim, name: Arc<str> },
    /// The greatest length in a level; zero if it has no sequences.
    Longest(Dim),
    /// A function of other sizes.
    Apply(Function, Vec<Dim>),
}

/// The order of atoms in canonical forms. `Dim` is not `Ord`, since users would expect that to compare sizes.
impl Ord for Atom {
    fn cmp(&self, other: &Self) -> Ordering {
        let kind = |atom: &Atom| match atom {
            Atom::Active => (0, None),
            Atom::Symbol(_) => (1, None),
            Atom::Level { .. } => (2, None),
            Atom::Longest(_) => (3, None),
            Atom::Apply(function, _) => (4, Some(*function)),
        };
        let by_inner = || self.inner().iter().map(|dim| &dim.0).cmp(other.inner().iter().map(|dim| &dim.0));
        kind(self).cmp(&kind(other)).then_with(by_inner).then_with(|| self.name().cmp(&other.name()))
    }
}

impl PartialOrd for Atom {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// A function of sizes that are not negative. One that is negative counts as zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Function {
    /// The one size that is not 1, or else 1. The sizes are sorted and distinct.
    Broadcast,
    /// The first size divided by the second, rounded down; zero if the second is zero.
    Quotient,
    /// The least of sizes that are sorted and distinct.
    Min,
}

impl Function {
    pub(crate) fn apply(self, mut sizes: impl Iterator<Item = usize>) -> usize {
        match self {
            Function::Broadcast => sizes.find(|&size| size != 1).unwrap_or(1),
            Function::Quotient => sizes.reduce(|a, b| a.checked_div(b).unwrap_or(0)).unwrap_or(0),
            Function::Min => sizes.min().unwrap_or(0),
        }
    }

    /// The canonical form of its value for these sizes.
    pub(crate) fn of(self, dims: Vec<Dim>) -> Dim {
        match (self, &dims[..]) {
            (Function::Broadcast, _) => Dim::broadcast(dims),
            (Function::Quotient, [dividend, divisor]) if divisor.fixed().is_some_and(|divisor| divisor > 0) => {
                dividend.quotient(divisor.fixed().unwrap_or(1))
            }
            (Function::Min, [a, b]) if a.is_at_most(b) => a.clone(),
            (Function::Min, [a, b]) if b.is_at_most(a) => b.clone(),
            (Function::Min, [a, b]) if a.0 > b.0 => Atom::Apply(self, vec![b.clone(), a.clone()]).into(),
            (Function::Quotient | Function::Min, _) => Atom::Apply(self, dims).into(),
        }
    }
}

impl Atom {
    /// Marks the name of a size that a node defines at run time. No input's type can have it.
    pub(crate) const COMPUTED: char = '#';

    /// The sizes that it is made of.
    fn inner(&self) -> &[Dim] {
        match self {
            Atom::Active | Atom::Symbol(_) => &[],
            Atom::Level { parent: dim, .. } | Atom::Longest(dim) => std::slice::from_ref(dim),
            Atom::Apply(_, dims) => dims,
        }
    }

    /// The name of a symbol or level.
    pub(crate) fn name(&self) -> Option<&Arc<str>> {
        if let Atom::Symbol(name) | Atom::Level { name, .. } = self { Some(name) } else { None }
    }

    /// The name, if a node defines this size.
    pub(crate) fn computed_name(&self) -> Option<&Arc<str>> {
        self.name().filter(|name| name.contains(Self::COMPUTED))
    }
}

impl Dim {
    pub(crate) const ONE: Dim = Dim(Repr::Number(1));

    pub(crate) fn active() -> Dim {
        Atom::Active.into()
    }

    /// A constant. Unlike a size, it may be negative.
    pub(crate) fn integer(number: i64) -> Dim {
        Dim(Repr::Number(number))
    }

    /// The canonical form of a sum of terms.
    fn from_terms(mut terms: Vec<Term>) -> Dim {
        for term in &mut terms {
            term.factors.sort_dyn();
        }
        terms.sort_dyn_by(|a, b| a.factors.cmp(&b.factors));
        terms.dedup_by(|term, earlier| {
            let is_like = term.factors == earlier.factors;
            if is_like {
                earlier.coefficient = earlier.coefficient.saturating_add(term.coefficient);
            }
            is_like
        });
        terms.retain(|term| term.coefficient != 0);
        match &terms[..] {
            [] => Dim::integer(0),
            [term] if term.factors.is_empty() => Dim::integer(term.coefficient),
            _ => Dim(Repr::Sum(terms.into())),
        }
    }

    pub(crate) fn terms(&self) -> Vec<Term> {
        match &self.0 {
            &Repr::Number(coefficient) => vec![Term { factors: Vec::new(), coefficient }],
            Repr::Sum(terms) => terms.to_vec(),
        }
    }

    /// The size, if it is the same in every run.
    pub fn fixed(&self) -> Option<usize> {
        self.number().and_then(|number| usize::try_from(number).ok())
    }

    /// Like [`fixed`](Self::fixed), for differences, which may be negative.
    pub(crate) fn number(&self) -> Option<i64> {
        if let Repr::Number(number) = self.0 { Some(number) } else { None }
    }

    pub(crate) fn is_one(&self) -> bool {
        *self == Dim::ONE
    }

    pub(crate) fn atom(&self) -> Option<&Atom> {
        let Repr::Sum(terms) = &self.0 else { return None };
        let [Term { factors, coefficient: 1 }] = &terms[..] else { return None };
        if let [atom] = &factors[..] { Some(atom) } else { None }
    }

    /// For a ragged axis, how many sequences its innermost level has.
    pub(crate) fn parent(&self) -> Option<&Dim> {
        if let Atom::Level { parent, .. } = self.atom()? { Some(parent) } else { None }
    }

    pub(crate) fn level_name(&self) -> Option<&Arc<str>> {
        if let Atom::Level { name, .. } = self.atom()? { Some(name) } else { None }
    }

    pub(crate) fn is_ragged(&self) -> bool {
        self.parent().is_some()
    }

    /// The levels of a ragged axis, outermost first and ending with itself.
    pub(crate) fn levels(&self) -> Vec<&Dim> {
        let chain = std::iter::successors(Some(self), |dim| dim.parent());
        let mut levels: Vec<_> = chain.filter(|dim| dim.is_ragged()).collect();
        levels.reverse();
        levels
    }

    /// Whether one of the two is ragged, and the other is the number of sequences at one of its levels.
    pub(crate) fn is_nested_with(&self, other: &Dim) -> bool {
        let has_sequences = |rows: &Dim, sequences| rows.levels().iter().any(|level| level.parent() == Some(sequences));
        has_sequences(self, other) || has_sequences(other, self)
    }

    /// The number of outermost sequences of a ragged axis; any other axis itself.
    pub(crate) fn root(&self) -> &Dim {
        self.parent().map_or(self, Dim::root)
    }

    /// Whether `test` holds for any atom, at any depth.
    pub(crate) fn any_atom(&self, test: &mut dyn FnMut(&Atom) -> bool) -> bool {
        let Repr::Sum(terms) = &self.0 else { return false };
        terms
            .iter()
            .flat_map(|term| &term.factors)
            .any(|atom| test(atom) || atom.inner().iter().any(|dim| dim.any_atom(test)))
    }

    /// Adds the names of the symbols that it mentions to a list, unless they are there already.
    pub(crate) fn list_symbols<'a>(&'a self, names: &mut Vec<&'a str>) {
        let Repr::Sum(terms) = &self.0 else { return };
        for atom in terms.iter().flat_map(|term| &term.factors) {
            match atom {
                Atom::Symbol(name) if !names.contains(&&**name) => names.push(name),
                _ => atom.inner().iter().for_each(|dim| dim.list_symbols(names)),
            }
        }
    }

    /// Whether a shape is within the limits on symbolic sizes. Without them, a few ops could make an expression that
    /// is exponentially long.
    pub(crate) fn are_simple(dims: &[Dim]) -> bool {
        let terms = |dim: &Dim| if let Repr::Sum(terms) = &dim.0 { terms.len() } else { 1 };
        let mut atoms_left = SIZE_ATOMS;
        dims.iter().map(terms).fold(1, usize::saturating_mul) <= SIZE_TERMS
            && dims.iter().all(|dim| dim.fits(&mut atoms_left, SIZE_DEPTH))
    }

    /// Whether it is written with at most so many atoms, which nest at most so deep.
    #[cfg(feature = "formats")]
    pub(crate) fn is_within(&self, mut atoms: usize, depth: usize) -> bool {
        self.fits(&mut atoms, depth)
    }

    fn fits(&self, atoms_left: &mut usize, depth: usize) -> bool {
        let Repr::Sum(terms) = &self.0 else { return true };
        terms.iter().flat_map(|term| &term.factors).all(|atom| {
            if *atoms_left == 0 || depth == 0 {
                return false;
            }
            *atoms_left -= 1;
            atom.inner().iter().all(|dim| dim.fits(atoms_left, depth - 1))
        })
    }

    /// Whether it is a polynomial in symbols and levels alone.
    #[cfg(feature = "formats")]
    pub(crate) fn is_plain(&self) -> bool {
        !self.any_atom(&mut |atom| matches!(atom, Atom::Apply(..)))
    }

    /// Whether it has a `min`, as the length of a slice has whose ends are clamped to its axis.
    pub(crate) fn is_clamped(&self) -> bool {
        self.any_atom(&mut |atom| matches!(atom, Atom::Apply(Function::Min, _)))
    }

    /// Whether it is known only once some node has run.
    pub(crate) fn is_computed(&self) -> bool {
        self.any_atom(&mut |atom| atom.computed_name().is_some())
    }

    pub(crate) fn mentions_active(&self) -> bool {
        self.any_atom(&mut |atom| *atom == Atom::Active)
    }

    /// Replaces `old`, which is an atom or the root of a level, wherever it occurs.
    pub(crate) fn replace(&self, old: &Dim, new: &Dim) -> Dim {
        if self == old {
            return new.clone();
        }
        self.map_atoms(|atom| match atom {
            _ if old.atom() == Some(atom) => new.clone(),
            Atom::Active | Atom::Symbol(_) => atom.clone().into(),
            Atom::Level { parent, name } => Atom::Level { parent: parent.replace(old, new), name: name.clone() }.into(),
            Atom::Longest(level) => level.replace(old, new).longest(),
            Atom::Apply(function, dims) => function.of(dims.iter().map(|dim| dim.replace(old, new)).collect_dyn()),
        })
    }

    /// Replaces each factor of each term.
    pub(crate) fn map_atoms(&self, replace: impl Fn(&Atom) -> Dim) -> Dim {
        let Repr::Sum(terms) = &self.0 else { return self.clone() };
        let mut sum = Dim::integer(0);
        for term in terms.iter() {
            let mut product = Dim::integer(term.coefficient);
            for factor in &term.factors {
                product = product * replace(factor);
            }
            sum = sum + product;
        }
        sum
    }

    /// The size that results from broadcasting sizes of which any may turn out to be 1.
    pub(crate) fn broadcast(dims: impl IntoIterator<Item = Dim>) -> Dim {
        let flatten = |dim: Dim| match dim.atom() {
            Some(Atom::Apply(Function::Broadcast, dims)) => dims.clone(),
            _ => vec![dim],
        };
        let mut dims: Vec<_> = dims.into_iter().flat_map(flatten).collect_dyn();
        dims.sort_dyn_by(|a, b| a.0.cmp(&b.0));
        dims.dedup();
        if dims.len() == 1 { dims.remove(0) } else { Atom::Apply(Function::Broadcast, dims).into() }
    }

    /// The greatest length in this level.
    pub(crate) fn longest(&self) -> Dim {
        Atom::Longest(self.clone()).into()
    }

    /// The sum of the negative terms, with its sign flipped, if there are any.
    pub(crate) fn negative_part(&self) -> Option<Dim> {
        let Repr::Sum(terms) = &self.0 else { return None };
        let negative: Vec<_> = terms.iter().filter(|term| term.coefficient < 0).cloned().collect_dyn();
        (!negative.is_empty()).then(|| Dim::from(0) - Dim::from_terms(negative))
    }

    /// Whether some run could make the two equal.
    pub(crate) fn may_equal(&self, other: &Dim) -> bool {
        (self.clone() - other.clone()).number().is_none_or(|difference| difference == 0)
    }

    pub(crate) fn product<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> Dim {
        dims.into_iter().as_dyn().fold(Dim::ONE, Mul::mul)
    }

    /// The body of `+`. The operators are generic, so they only convert their operand and call shared code.
    fn plus(self, other: Dim) -> Dim {
        match (self.number(), other.number()) {
            (Some(a), Some(b)) => Dim::integer(a.saturating_add(b)),
            _ => Dim::from_terms([self.terms(), other.terms()].concat()),
        }
    }

    /// The body of `*`.
    fn times(self, other: Dim) -> Dim {
        match (self.number(), other.number()) {
            (Some(a), Some(b)) => return Dim::integer(a.saturating_mul(b)),
            (Some(1), _) => return other,
            (_, Some(1)) => return self,
            _ => {}
        }
        let (left, right) = (self.terms(), other.terms());
        let degree = |terms: &[Term]| terms.iter().map(|term| term.factors.len()).max().unwrap_or(0);
        // Like a number that overflows, this gives a size that no type can have.
        if left.len() * right.len() > SIZE_TERMS || degree(&left) + degree(&right) > SIZE_ATOMS {
            return Dim::integer(i64::MAX);
        }
        let mut terms = Vec::new();
        for a in &left {
            for b in &right {
                let factors = [&a.factors[..], &b.factors[..]].concat();
                terms.push(Term { factors, coefficient: a.coefficient.saturating_mul(b.coefficient) });
            }
        }
        Dim::from_terms(terms)
    }

    /// The value as the length of an axis, for given values of the symbols and levels. One that would be negative is
    /// zero, and one that would overflow saturates.
    pub(crate) fn evaluate(&self, atom: &mut dyn FnMut(&Atom) -> usize) -> usize {
        usize::try_from(self.evaluate_signed(atom).max(0)).unwrap_or(usize::MAX)
    }

    /// The value with its sign.
    pub(crate) fn evaluate_signed(&self, atom: &mut dyn FnMut(&Atom) -> usize) -> i128 {
        let terms = match &self.0 {
            &Repr::Number(number) => return number.into(),
            Repr::Sum(terms) => terms,
        };
        let mut sum = 0i128;
        for Term { factors, coefficient } in terms.iter() {
            let values = factors.iter().map(|factor| match factor {
                Atom::Apply(function, dims) => function.apply(dims.iter().map(|dim| dim.evaluate(atom))),
                _ => atom(factor),
            });
            let term = values.fold(i128::from(*coefficient), |a, b| a.saturating_mul(b as i128));
            sum = sum.saturating_add(term);
        }
        sum
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Dim(Repr::Number(size.try_into().unwrap_or(i64::MAX)))
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl From<Atom> for Dim {
    fn from(atom: Atom) -> Self {
        Dim(Repr::Sum([Term { factors: vec![atom], coefficient: 1 }].into()))
    }
}

impl<T: Into<Dim>> Add<T> for Dim {
    type Output = Dim;

    fn add(self, other: T) -> Dim {
        self.plus(other.into())
    }
}

impl<T: Into<Dim>> Sub<T> for Dim {
    type Output = Dim;

    fn sub(self, other: T) -> Dim {
        self.plus(other.into().times(Dim::integer(-1)))
    }
}

impl<T: Into<Dim>> Mul<T> for Dim {
    type Output = Dim;

    fn mul(self, other: T) -> Dim {
        self.times(other.into())
    }
}

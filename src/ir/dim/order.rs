//! Proving that one size is at most another, and taking the lesser of two.

use super::{Atom, Dim, Function, Term};

/// How many cases a proof may look at.
const MOST_CASES: usize = 64;
/// Coefficients and divisors below this can be multiplied without overflow.
const SMALL: u64 = 1 << 30;

impl Dim {
    /// Whether algebra shows that `self <= other` in every run.
    pub(crate) fn is_at_most(&self, other: &Dim) -> bool {
        (other.clone() - self).is_never_negative()
    }

    /// Whether algebra shows that it is at least zero in every run.
    pub(crate) fn is_never_negative(&self) -> bool {
        Proof { cases_left: MOST_CASES }.is_never_negative(self)
    }

    /// This size with one factor of one of its terms replaced.
    fn with_factor(&self, term: &Term, place: usize, factor: &Dim) -> Dim {
        let (atom, cofactor) = term.split_off(place);
        self.clone() + cofactor * (factor.clone() - atom)
    }
}

#[cfg(any(test, feature = "formats"))]
impl Dim {
    /// The lesser of two sizes, which may be negative.
    ///
    /// What they have in common stays outside the atom, so `min(n - 3, 0)` is `min(3, n) - 3`.
    pub(crate) fn minimum(&self, other: &Dim) -> Dim {
        if self.is_at_most(other) {
            return self.clone();
        }
        if other.is_at_most(self) {
            return other.clone();
        }
        let [own, others] = [self.clone() - other, other.clone() - self].map(|difference| difference.positive_part());
        let common = self.clone() - &own;
        // `min(n, 1 + min(n, 2))` is `min(n, 3)`, which keeps a chain of slices from nesting.
        for (a, b) in [(&own, &others), (&others, &own)] {
            if let Some(simpler) = b.without_idle_minimum(a) {
                return common + a.minimum(&simpler);
            }
        }
        common + Function::Min.of(vec![own, others])
    }

    fn positive_part(&self) -> Dim {
        let mut terms = self.terms();
        terms.retain(|term| term.coefficient > 0);
        Dim::from_terms(terms)
    }

    /// Replaces a `min` in a sum of positive terms by one of its arguments, if the other cannot bring it below `limit`.
    fn without_idle_minimum(&self, limit: &Dim) -> Option<Dim> {
        self.terms().iter().find_map(|term| {
            let (place, [a, b]) = term.find(Function::Min)?;
            let [a, b] = [a, b].map(|argument| self.with_factor(term, place, argument));
            if limit.is_at_most(&a) { Some(b) } else { limit.is_at_most(&b).then_some(a) }
        })
    }
}

impl Term {
    /// The place and the arguments of the first factor that applies `function` to two sizes without negative terms.
    fn find(&self, function: Function) -> Option<(usize, &[Dim; 2])> {
        self.factors.iter().enumerate().find_map(|(place, atom)| {
            let Atom::Apply(own, dims) = atom else { return None };
            let is_plain = *own == function && dims.iter().all(Dim::has_no_negative_term);
            Some((place, dims[..].try_into().ok().filter(|_| is_plain)?))
        })
    }

    /// One factor, and the product of the coefficient and the other factors.
    fn split_off(&self, place: usize) -> (Atom, Dim) {
        let mut rest = self.clone();
        (rest.factors.remove(place), Dim::from_terms(vec![rest]))
    }
}

impl Dim {
    fn has_no_negative_term(&self) -> bool {
        self.terms().iter().all(|term| term.coefficient >= 0)
    }
}

/// A search for a proof, which replaces one `min` or `quotient` after another by a bound on it.
struct Proof {
    cases_left: usize,
}

impl Proof {
    fn is_never_negative(&mut self, size: &Dim) -> bool {
        if size.has_no_negative_term() {
            return true;
        }
        // Most false claims fail when all symbols are zero, or all are large.
        if self.cases_left == 0 || [0, 1 << 12].into_iter().any(|value| size.evaluate_signed(&mut |_| value) < 0) {
            return false;
        }
        self.cases_left -= 1;
        let terms = size.terms();
        let first = |function: Function, is_added: bool| {
            let mut signed = terms.iter().filter(|term| (term.coefficient > 0) == is_added);
            signed.find_map(|term| term.find(function).map(|(place, arguments)| (term, place, arguments)))
        };
        // A minimum equals one of its arguments, and is at most each of them.
        if let Some((term, place, arguments)) = first(Function::Min, true) {
            return arguments.iter().all(|argument| self.is_never_negative(&size.with_factor(term, place, argument)));
        }
        if let Some((term, place, arguments)) = first(Function::Min, false) {
            return arguments.iter().any(|argument| self.is_never_negative(&size.with_factor(term, place, argument)));
        }
        let quotient = first(Function::Quotient, false).or_else(|| first(Function::Quotient, true));
        let Some((term, place, [dividend, divisor])) = quotient else { return false };
        let is_small = |dim: &Dim| dim.terms().iter().all(|term| term.coefficient.unsigned_abs() < SMALL);
        if divisor.fixed().is_none_or(|divisor| divisor == 0) || ![size, dividend, divisor].into_iter().all(is_small) {
            return false;
        }
        // For `q = a / d`, the product `d * q` lies in `a - (d - 1)..=a`. And an integer `x` is at least zero exactly if
        // `d * x + (d - 1)` is.
        let slack = divisor.clone() - 1;
        let bound = if term.coefficient > 0 { dividend.clone() - &slack } else { dividend.clone() };
        let others = size.with_factor(term, place, &0.into());
        self.is_never_negative(&(others.clone() * divisor + term.split_off(place).1 * bound + slack))
            || (term.coefficient > 0 && self.is_never_negative(&others))
    }
}

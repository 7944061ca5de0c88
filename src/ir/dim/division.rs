//! Dividing sizes.

use super::{Atom, Dim, Function, Term};
use crate::limits::SIZE_TERMS;

impl Dim {
    /// The quotient by a number above zero, rounded down.
    ///
    /// Each coefficient leaves only its remainder inside the atom, so `(16 - n) / 2` is `8 - n + quotient(n, 2)`.
    pub(crate) fn quotient(&self, divisor: usize) -> Dim {
        let by = i64::try_from(divisor).unwrap_or(i64::MAX);
        let mut whole = self.terms();
        let mut rest = self.terms();
        for (whole, rest) in whole.iter_mut().zip(&mut rest) {
            whole.coefficient = whole.coefficient.div_euclid(by);
            rest.coefficient = rest.coefficient.rem_euclid(by);
        }
        let whole = Dim::from_terms(whole);
        let rest = Dim::from_terms(rest);
        if rest.number().is_some() {
            return whole;
        }
        let single = rest.merged_quotient(divisor);
        whole + single.unwrap_or_else(|| Atom::Apply(Function::Quotient, vec![rest, divisor.into()]).into())
    }

    /// Rewrites `(a / c + b) / d` to `(a + c * b) / (c * d)`. The length after several strided windows then equals the
    /// one that an exporter has worked out in another way.
    fn merged_quotient(&self, divisor: usize) -> Option<Dim> {
        const LARGEST: usize = 1 << 20;

        self.terms().iter().filter(|term| term.coefficient == 1).find_map(|term| {
            let [inner @ Atom::Apply(Function::Quotient, dims)] = &term.factors[..] else { return None };
            let [dividend, by] = &dims[..] else { return None };
            let both = by.fixed()?.checked_mul(divisor).filter(|both| (1..=LARGEST).contains(both))?;
            Some(((self.clone() - inner.clone()) * by + dividend).quotient(both))
        })
    }

    /// The quotient, if long division of the polynomials leaves no remainder.
    pub(crate) fn divide(&self, divisor: &Dim) -> Option<Dim> {
        let by = divisor.leading_term();
        let mut quotient = Dim::from(0);
        let mut rest = self.clone();
        for _ in 0..SIZE_TERMS {
            let mut term = rest.leading_term();
            if term.coefficient.checked_rem(by.coefficient)? != 0 {
                return None;
            }
            if term.coefficient == 0 {
                return Some(quotient);
            }
            term.coefficient /= by.coefficient;
            for factor in &by.factors {
                term.factors.remove(term.factors.iter().position(|atom| atom == factor)?);
            }
            let term = Dim::from_terms(vec![term]);
            rest = rest - divisor.clone() * &term;
            quotient = quotient + term;
        }
        None
    }

    /// The last of the terms of the highest degree. That of a product is the product of those of its factors.
    fn leading_term(&self) -> Term {
        self.terms().into_iter().max_by_key(|term| term.factors.len()).expect("a size has a term")
    }
}

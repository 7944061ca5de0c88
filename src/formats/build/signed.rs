//! Arithmetic on sizes that may be negative, with what other formats mean by each operation.

use crate::ir::{Dim, Function};

/// No size comes near this. Larger numbers mean "to the end", and arithmetic on them saturates.
const BEYOND_ANY_SIZE: i64 = 1 << 61;

/// How deep the atoms of a size may nest, so that a saved program stays within the limit on nested JSON.
const MOST_DEPTH: usize = 12;

/// Sizes that cannot be negative although algebra does not show it, such as the `n - 2` that a convolution leaves.
///
/// They only make results simpler. Without any, each method is right for all values.
#[derive(Clone, Default)]
pub(in crate::formats) struct Lengths(Vec<Dim>);

impl Lengths {
    /// Adds a size that is not negative in any run that gets this far. Only the latest few are kept.
    pub(in crate::formats) fn add(&mut self, length: &Dim) {
        const MOST: usize = 8;

        if length.number().is_none() && !length.is_never_negative() {
            self.0.retain(|known| known != length);
            self.0.insert(0, length.clone());
            self.0.truncate(MOST);
        }
    }

    pub(in crate::formats) fn with(&self, length: &Dim) -> Self {
        let mut more = self.clone();
        more.add(length);
        more
    }

    pub(in crate::formats) fn is_at_most(&self, a: &Dim, b: &Dim) -> bool {
        let gap = b.clone() - a;
        if gap.terms().iter().any(|term| term.factors.is_empty() && term.coefficient > BEYOND_ANY_SIZE) {
            return true;
        }
        let exceeds = |length: &Dim| length.is_at_most(&gap) || (length.clone() * 2).is_at_most(&gap);
        gap.is_never_negative() || (gap.number().is_none() && self.0.iter().any(exceeds))
    }

    pub(in crate::formats) fn is_never_negative(&self, size: &Dim) -> bool {
        self.is_at_most(&0.into(), size)
    }

    pub(in crate::formats) fn min(&self, a: &Dim, b: &Dim) -> Dim {
        if self.is_at_most(a, b) {
            a.clone()
        } else if self.is_at_most(b, a) {
            b.clone()
        } else {
            a.minimum(b)
        }
    }

    pub(in crate::formats) fn max(&self, a: &Dim, b: &Dim) -> Dim {
        match self.min(a, b) {
            least if least == *a => b.clone(),
            least if least == *b => a.clone(),
            least => a.clone() - least + b,
        }
    }

    /// The size, or zero where it is negative.
    pub(in crate::formats) fn positive(&self, size: &Dim) -> Dim {
        self.max(size, &0.into())
    }

    /// Its magnitude where it is negative, and else zero.
    pub(in crate::formats) fn deficit(&self, size: &Dim) -> Dim {
        self.positive(&(Dim::from(0) - size))
    }

    /// 1 where `a < b`, and else 0.
    pub(in crate::formats) fn less(&self, a: &Dim, b: &Dim) -> Dim {
        // The difference below would saturate for a `b` at the end of the integers' range.
        if self.is_at_most(b, a) {
            return 0.into();
        }
        if self.is_at_most(&(a.clone() + 1), b) {
            return Dim::ONE;
        }
        self.min(&(a.clone() + 1), b) - self.min(a, b)
    }

    /// 1 where `a != b`, and else 0.
    pub(in crate::formats) fn differs(&self, a: &Dim, b: &Dim) -> Dim {
        self.less(a, b) + self.less(b, a)
    }

    /// The quotient rounded down, as Python's `//` gives it. There is none if the sign of the divisor is open.
    pub(in crate::formats) fn floor_quotient(&self, a: &Dim, b: &Dim) -> Option<Dim> {
        let (a, b) = self.with_positive_divisor(a, b)?;
        if let Some(exact) = a.divide(&b) {
            return Some(exact);
        }
        Some(match b.fixed() {
            Some(divisor) => a.quotient(divisor),
            None if self.is_never_negative(&a) => quotient(a, &b),
            None => quotient(self.positive(&a), &b) - quotient(self.positive(&(self.deficit(&a) + &b - 1)), &b),
        })
    }

    /// The quotient rounded toward zero, as ONNX's `Div` gives it.
    pub(in crate::formats) fn truncated_quotient(&self, a: &Dim, b: &Dim) -> Option<Dim> {
        let (a, b) = self.with_positive_divisor(a, b)?;
        a.divide(&b).or_else(|| Some(quotient(self.positive(&a), &b) - quotient(self.deficit(&a), &b)))
    }

    /// The same fraction with a divisor that is not negative.
    fn with_positive_divisor(&self, a: &Dim, b: &Dim) -> Option<(Dim, Dim)> {
        let negated = |size: &Dim| Dim::from(0) - size;
        match (self.is_never_negative(b), self.is_never_negative(&negated(b))) {
            (true, false) => Some((a.clone(), b.clone())),
            (false, true) => Some((negated(a), negated(b))),
            _ => None,
        }
    }
}

/// For two sizes that are not negative.
fn quotient(a: Dim, b: &Dim) -> Dim {
    if a.number() == Some(0) { a } else { Function::Quotient.of(vec![a, b.clone()]) }
}

/// Whether a size is short enough to compute with. A product of two such sizes is within the limits of [`Dim`].
pub(super) fn is_short(size: &Dim) -> bool {
    const MOST_TERMS: usize = 32;
    const MOST_ATOMS: usize = 512;

    let terms = size.terms();
    let is_exact = terms.iter().all(|term| term.coefficient.unsigned_abs() <= crate::limits::ELEMENTS);
    size.number().is_some() || (is_exact && terms.len() <= MOST_TERMS && size.is_within(MOST_ATOMS, MOST_DEPTH))
}

/// Whether a size is short enough to be the length of an axis, where it is multiplied by all the others.
pub(super) fn suits_an_axis(size: &Dim) -> bool {
    const MOST_TERMS: usize = 5;
    const MOST_ATOMS: usize = 128;

    !size.is_clamped() || (size.terms().len() <= MOST_TERMS && size.is_within(MOST_ATOMS, MOST_DEPTH))
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::ir::Atom;

    /// The values of `n` and `m` that each expression is tried at.
    fn points() -> Vec<[usize; 2]> {
        (0..13).flat_map(|n| [0, 1, 2, 5, 11].map(|m| [n, m])).chain([[40, 3], [3, 40], [1000, 999]]).collect()
    }

    fn values_of(size: &Dim) -> Vec<i128> {
        let at = |[n, m]: [usize; 2]| size.evaluate_signed(&mut |atom| if atom.to_string() == "n" { n } else { m });
        points().into_iter().map(at).collect()
    }

    /// A size, and what plain integers give at each point. There is nothing where they would divide by zero.
    type Expression = (Dim, Vec<Option<i128>>);

    fn random_expression(rng: &mut Rng, lengths: &Lengths, depth: usize) -> Expression {
        if depth == 0 {
            let symbol = |name: &str| Dim::from(Atom::Symbol(name.into()));
            let leaf = [symbol("n"), symbol("m"), Dim::integer(rng.i64(-9..10))][rng.usize(..3)].clone();
            let values = values_of(&leaf).into_iter().map(Some).collect();
            return (leaf, values);
        }
        let (a, left) = random_expression(rng, lengths, depth - 1);
        let right_depth = rng.usize(..depth);
        let (b, right) = random_expression(rng, lengths, right_depth);
        let (size, plain): (_, fn(i128, i128) -> Option<i128>) = match rng.u8(..9) {
            0 => (Some(a.clone() + &b), |a, b| Some(a + b)),
            1 => (Some(a.clone() - &b), |a, b| Some(a - b)),
            2 => (Some(a.clone() * &b), |a, b| Some(a * b)),
            3 => (Some(lengths.min(&a, &b)), |a, b| Some(a.min(b))),
            4 => (Some(lengths.max(&a, &b)), |a, b| Some(a.max(b))),
            5 => (Some(lengths.less(&a, &b)), |a, b| Some((a < b).into())),
            6 => (Some(lengths.differs(&a, &b)), |a, b| Some((a != b).into())),
            7 => (lengths.truncated_quotient(&a, &b), i128::checked_div),
            _ => (lengths.floor_quotient(&a, &b), |a, b| (a * b.signum()).checked_div_euclid(b.abs())),
        };
        if lengths.is_at_most(&a, &b) {
            let holds = left.iter().zip(&right).zip(is_allowed(lengths));
            assert!(
                holds.filter_map(|((a, b), allowed)| a.zip(*b).filter(|_| allowed)).all(|(a, b)| a <= b),
                "{a} <= {b}"
            );
        }
        match size.filter(is_short) {
            Some(size) => (size, left.iter().zip(right).map(|(a, b)| plain((*a)?, b?)).collect()),
            None => (a, left),
        }
    }

    /// Whether each point makes none of the lengths negative.
    fn is_allowed(lengths: &Lengths) -> Vec<bool> {
        let all: Vec<_> = lengths.0.iter().map(values_of).collect();
        (0..points().len()).map(|point| all.iter().all(|values| values[point] >= 0)).collect()
    }

    #[test]
    fn comparisons_with_the_ends_of_the_integers_do_not_saturate() {
        let n = Dim::from(Atom::Symbol("n".into()));
        let [least, greatest] = [i64::MIN, i64::MAX].map(Dim::integer);
        let less = |a, b| Lengths::default().less(a, b).number();
        assert_eq!(
            [less(&n, &least), less(&least, &n), less(&n, &greatest), less(&greatest, &n)],
            [0, 1, 1, 0].map(Some)
        );
    }

    #[test]
    fn random_expressions_agree_with_signed_integers() {
        for seed in 0..1500 {
            let mut rng = Rng::with_seed(seed);
            let mut lengths = Lengths::default();
            if seed % 3 == 0 {
                lengths.add(&random_expression(&mut rng, &Lengths::default(), 1).0);
            }
            let (size, expected) = random_expression(&mut rng, &lengths, 1 + seed as usize % 4);
            let found = values_of(&size);
            for (point, is_allowed) in is_allowed(&lengths).into_iter().enumerate() {
                let expected = expected[point].filter(|_| is_allowed);
                assert!(expected.is_none_or(|it| it == found[point]), "seed {seed}: {size} at {:?}", points()[point]);
            }
        }
    }
}

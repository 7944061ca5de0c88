//! Relations between sizes that types cannot show.

use crate::error::{Error, Result, error};
use crate::ir::Dim;

/// A relation between two sizes that a run must check.
#[derive(Clone, Debug)]
pub(crate) struct Requirement {
    pub(crate) relation: Relation,
    pub(crate) sizes: [Dim; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Relation {
    Equal,
    /// Both are levels, with the same offsets.
    SameLengths,
    /// The first is 1 or equals the second.
    Stretches,
    AtMost,
    /// The two are what a size adds and what it takes away, which must be no more.
    Covers,
}

impl Requirement {
    /// The requirement, unless it holds in every run.
    pub(super) fn unless_evident(relation: Relation, a: &Dim, b: &Dim) -> Option<Self> {
        let evident = a == b
            || match relation {
                Relation::Equal | Relation::SameLengths | Relation::Covers => false,
                Relation::Stretches => a.is_one(),
                Relation::AtMost => a.is_at_most(b),
            };
        (!evident).then(|| Self { relation, sizes: [a.clone(), b.clone()] })
    }

    /// That a size is not negative, unless it cannot be.
    pub(crate) fn not_negative(size: &Dim) -> Option<Self> {
        let taken = size.negative_part().filter(|_| !size.is_never_negative())?;
        Some(Self { relation: Relation::Covers, sizes: [size.clone() + &taken, taken] })
    }

    /// Checks the requirement, given the two sizes and a way to get the two levels' offsets.
    pub(crate) fn check<'a>(&self, [a, b]: [usize; 2], offsets: impl Fn(usize) -> &'a [usize]) -> Result<()> {
        let show = |side: usize, size: usize| match &self.sizes[side] {
            dim if dim.fixed().is_some() => size.to_string(),
            dim => format!("{dim} = {size}"),
        };
        let left = || show(0, a);
        let right = || show(1, b);
        let failure: Error = match self.relation {
            Relation::Equal if a != b => error!(Run, "sizes {} and {} differ", left(), right()),
            Relation::SameLengths if offsets(0) != offsets(1) => {
                let [a, b] = &self.sizes;
                error!(Run, "{a} and {b} have different sequence lengths")
            }
            Relation::Stretches if a != 1 && a != b => {
                error!(Run, "cannot stretch size {} to {}", left(), right())
            }
            Relation::AtMost if a > b => {
                error!(Run, "needs a size of at least {}, but has {}", left(), right())
            }
            Relation::Covers if a < b => error!(Run, "a size is negative, since {} is less than {}", left(), right()),
            _ => return Ok(()),
        };
        Err(failure)
    }
}

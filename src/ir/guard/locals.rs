//! Questions about the sizes that the innermost open loop or branch computes, which cannot leave it.

use super::Guard;
use crate::ir::ops::Relation;
use crate::ir::{Atom, Dim, Function};

/// Through how many computed sizes a bound is followed.
const MOST_STEPS: usize = 8;

impl Guard {
    /// Whether a size mentions one that the body computes.
    pub(crate) fn is_local(&self, size: &Dim) -> bool {
        let builder = self.builder.borrow();
        let locals = &builder.frame(builder.innermost()).locals;
        size.any_atom(&mut |atom| atom.name().is_some_and(|name| locals.contains(name)))
    }

    /// A size that is known outside the body, and is at least `size` in every run that gets through the body.
    pub(crate) fn outer_bound(&self, size: &Dim) -> Option<Dim> {
        self.bound_within(size, MOST_STEPS)
    }

    fn bound_within(&self, size: &Dim, steps: usize) -> Option<Dim> {
        if !self.is_local(size) {
            return Some(size.clone());
        }
        let steps = steps.checked_sub(1)?;
        let mut bound = Dim::from(0);
        // No atom is negative, so the terms that are taken away can be left out.
        for term in size.terms().iter().filter(|term| term.coefficient > 0) {
            let mut factors = term.factors.iter();
            let product =
                factors.try_fold(Dim::integer(term.coefficient), |all, atom| Some(all * self.bound_of(atom, steps)?));
            bound = bound + product?;
        }
        Some(bound)
    }

    fn bound_of(&self, atom: &Atom, steps: usize) -> Option<Dim> {
        let size = Dim::from(atom.clone());
        match atom {
            _ if !self.is_local(&size) => Some(size),
            Atom::Apply(Function::Min, sizes) => sizes.iter().find_map(|size| self.bound_within(size, steps)),
            Atom::Apply(Function::Quotient, sizes) => self.bound_within(sizes.first()?, steps),
            _ => self.bound_within(&self.required_bound(&size)?, steps),
        }
    }

    /// What the first node that limits a size limits it to, as taking that many elements of an axis does.
    fn required_bound(&self, size: &Dim) -> Option<Dim> {
        let builder = self.builder.borrow();
        let block = &builder.frame(builder.innermost()).block;
        let mut requirements =
            block.nodes.iter().flat_map(|node| node.op.def().requirements(&block.types_of(&node.operands)));
        let limit = requirements.find(|it| it.relation == Relation::AtMost && it.sizes[0] == *size)?;
        Some(limit.sizes[1].clone())
    }
}

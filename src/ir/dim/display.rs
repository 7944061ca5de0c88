//! The text of a size.

use std::fmt;

use super::{Atom, Dim, Function, Term};
use crate::erased::{IteratorExt, SliceExt};
use crate::ir::print::list;

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Atom::Active => f.write_str("active"),
            Atom::Symbol(name) => f.write_str(name),
            // Without brackets, a level under `n + 1` would read as `n` plus a level.
            Atom::Level { parent, name } if parent.atom().is_none() && parent.fixed().is_none() => {
                write!(f, "({parent})/{name}")
            }
            Atom::Level { parent, name } => write!(f, "{parent}/{name}"),
            Atom::Longest(level) => write!(f, "longest({level})"),
            Atom::Apply(Function::Broadcast, dims) => write!(f, "broadcast({})", list(dims)),
            Atom::Apply(Function::Min, dims) => write!(f, "min({})", list(dims)),
            Atom::Apply(Function::Quotient, dims) => write!(f, "quotient({})", list(dims)),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut terms = self.terms();
        terms.sort_dyn_by_key(|term| term.factors.is_empty());
        for (index, Term { factors, coefficient }) in terms.iter().enumerate() {
            f.write_str(match (index, *coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let size = coefficient.unsigned_abs();
            let number = (size != 1 || factors.is_empty()).then(|| size.to_string());
            let parts: Vec<_> = number.into_iter().chain(factors.iter().map(Atom::to_string)).collect_dyn();
            f.write_str(&parts.join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

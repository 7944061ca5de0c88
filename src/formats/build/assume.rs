//! Refusing the runs in which a model would mean something else than its program.
//!
//! A program has one rank for each value, and is fast only while its sizes stay simple. Where a format's rule turns on
//! a size, an importer therefore builds the usual case, and has runs check that they are of it.

use crate::erased::IteratorExt;
use crate::ir::ops::Conform;
use crate::ir::{Applies, Assumption, Dim, Formula, Operator, Token, Var};

/// Has runs fail with `message` unless `violation`, which is never negative, is zero. Gives `x`.
pub(in crate::formats) fn refuse_if<'g>(x: Var<'g>, violation: &Dim, message: &str, scopes: Vec<Applies>) -> Var<'g> {
    let g = x.guard();
    let ty = x.ty();
    if violation.number() == Some(0) {
        return x;
    }
    let is_zero = Token::Apply(Operator::named("not").expect("formulas have this operator"));
    // A size that depends on data is not known when a run starts, nor is whether it will enter a branch.
    let is_checked_first = !g.is_in_body() && !violation.is_computed();
    let Some(condition) = Formula::new(vec![Token::Size(violation.clone()), is_zero]).filter(|_| is_checked_first)
    else {
        // It is renamed to a shape that is the same only if all is well, and then back.
        let x = if ty.rank() == 0 { x.unsqueeze(0) } else { x };
        let own = x.ty();
        let mut shape = own.shape().to_vec();
        if let Some(last) = shape.last_mut() {
            *last = last.clone() + violation;
        }
        let checked = x.apply(Conform { shape, reason: message.to_owned().into() });
        return checked.conform(own.shape(), "assumption").reshaped(ty.shape());
    };
    for applies in scopes {
        g.assume(Assumption { condition: condition.clone(), message: message.to_owned(), applies });
    }
    x
}

/// How many of these lengths are 1.
pub(in crate::formats) fn count_of_ones<'a>(sizes: impl IntoIterator<Item = &'a Dim>) -> Dim {
    let is_one = |size: &Dim| size.minimum(&1.into()) * 2 - size.minimum(&2.into()) - size.minimum(&0.into());
    sizes.into_iter().fold(Dim::from(0), |count, size| count + is_one(size))
}

/// How a node of a foreign graph uses a value.
pub(in crate::formats) enum Use<'a> {
    /// It gives the value with this name, element by element, and reads nothing else.
    Elementwise(&'a str),
    /// It reads only the shape.
    Shape,
    Other,
}

/// The runs to which it matters that the value `name` may lack an axis of size 1. `uses` lists those of a value.
///
/// If only elementwise functions follow, no element depends on that axis. Fetching one of their results would show it,
/// but a loss that the user attaches is defined on the program's own types. So a model that ends in `squeeze()` can be
/// trained on a last batch of one record.
pub(in crate::formats) fn where_rank_matters<'a>(name: &'a str, uses: &dyn Fn(&str) -> Vec<Use<'a>>) -> Vec<Applies> {
    let mut names = vec![name];
    let mut is_used_otherwise = false;
    let mut next = 0;
    while let Some(&current) = names.get(next) {
        next += 1;
        for using in uses(current) {
            match using {
                Use::Elementwise(result) if !names.contains(&result) => names.push(result),
                Use::Elementwise(_) | Use::Other => is_used_otherwise = true,
                Use::Shape => return vec![Applies::Always],
            }
        }
    }
    if is_used_otherwise {
        vec![Applies::IfComputed(name.to_owned())]
    } else {
        names.into_iter().map(|name| Applies::IfFetched(name.to_owned())).collect_dyn()
    }
}

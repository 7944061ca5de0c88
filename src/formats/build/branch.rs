//! Branches whose results differ in size.
//!
//! The results of a `cond` have one type, made of sizes that are known outside it. A size that a branch computes itself is
//! *local*, and is not. Where the two branches do not give one such type, there are two `cond`s:
//!
//! ```text
//! sizes   = cond(c, sizes of yes(), sizes of no())
//! results = cond(c, yes() in those sizes, no() in those sizes)
//! ```
//!
//! A run prunes from the first all that the sizes do not need. That is nearly everything, unless a size is local. If the
//! local sizes have bounds, the first `cond` therefore also gives the results, padded to those bounds, and the second only
//! cuts them.

use std::cell::Cell;

use super::layout::narrow;
use super::{Lengths, iota, item, shape, size};
use crate::erased::IteratorExt;
use crate::ir::{Dim, Type, Var};

/// Builds the results of one branch. It may be called several times.
pub(in crate::formats) type Branch<'a, 'g> = &'a dyn Fn() -> Vec<Var<'g>>;

/// What the first `cond` has found out about one branch.
#[derive(Default)]
struct Measured<'g> {
    types: Vec<Type>,
    has_local_sizes: bool,
    /// The size of each axis of each result, as scalars. They are zero if the branch is not taken.
    sizes: Vec<Var<'g>>,
    /// The results padded to their bounds, if any size is local and all have bounds.
    padded: Option<Vec<Var<'g>>>,
}

/// The results of `yes` if the one `bool` of `condition` is true, and else those of `no`.
///
/// It returns `None` if the branches differ in the number, the ranks or the dtypes of their results.
pub(in crate::formats) fn branch<'g>(condition: Var<'g>, branches: [Branch<'_, 'g>; 2]) -> Option<Vec<Var<'g>>> {
    let g = condition.guard();
    let condition = item(condition);
    // A branch that is built twice must find the same random sizes both times.
    let first_draws = [(); 2].map(|()| Cell::new(None));
    let build = |side: usize| g.with_same_draws(&first_draws[side], branches[side]);

    let (yes, of_yes) = measure(condition, &|| build(0), None);
    let (no, of_either) = measure(!condition, &|| build(1), Some((&yes.types, &of_yes)));
    if yes.types == no.types || g.has_failed() {
        return Some(of_either);
    }
    let is_alike = |(yes, no): (&Type, &Type)| yes.rank() == no.rank() && yes.dtype() == no.dtype();
    if yes.types.len() != no.types.len() || !yes.types.iter().zip(&no.types).all(is_alike) {
        return None;
    }

    let shapes = common_shapes(&yes, &no);
    let in_common_shapes = |side: usize, measured: &Measured<'g>| -> Vec<_> {
        let values = match &measured.padded {
            Some(padded) => padded.iter().zip(&shapes).map(|(&value, shape)| cut_to(value, shape)).collect_dyn(),
            None => build(side),
        };
        values.into_iter().zip(&shapes).map(|(value, shape)| value.conform(shape, "cond")).collect_dyn()
    };
    Some(g.cond(condition, || in_common_shapes(0, &yes), || in_common_shapes(1, &no)))
}

/// Builds a branch that runs if `condition` holds, and measures its results.
///
/// It also gives those results, unless they have local sizes. `other` is the types and the results of the other branch,
/// which stand where this one is not taken, if the types are the same.
fn measure<'g>(
    condition: Var<'g>,
    build: Branch<'_, 'g>,
    other: Option<(&[Type], &Vec<Var<'g>>)>,
) -> (Measured<'g>, Vec<Var<'g>>) {
    let mut measured = Measured::default();
    let (mut result_count, mut size_count) = (0, 0);
    let mut results = condition.guard().when(condition, other.map(|(_, results)| results), || {
        let values = build();
        measured.types = values.iter().map(|value| value.ty()).collect_dyn();
        measured.has_local_sizes =
            values.iter().any(|&value| shape(value).iter().any(|size| value.guard().is_local(size)));
        let padded =
            measured.has_local_sizes.then(|| values.iter().copied().map(padded_to_bounds).collect_dyn()).flatten();
        let sizes = sizes_of(&values);
        let results = match other {
            Some((types, results)) if types != measured.types => results.clone(),
            _ if measured.has_local_sizes => Vec::new(),
            _ => values,
        };
        (result_count, size_count) = (results.len(), sizes.len());
        measured.padded = padded.clone();
        [results, sizes, padded.unwrap_or_default()].concat()
    });
    let padded = results.split_off(result_count + size_count);
    measured.padded = measured.padded.map(|_| padded);
    measured.sizes = results.split_off(result_count);
    (measured, results)
}

/// The shape of each result, with a computed size for each axis on which the branches differ.
fn common_shapes<'g>(yes: &Measured<'g>, no: &Measured<'g>) -> Vec<Vec<Dim>> {
    let [yes_bounds, no_bounds] = [yes, no].map(Measured::bounds);
    let mut axes = yes.sizes.iter().zip(&no.sizes).zip(yes_bounds.into_iter().zip(no_bounds));
    // Axes that have the same size in one branch and in the other share a size outside too.
    let mut computed: Vec<([&Dim; 2], Dim)> = Vec::new();
    let mut shapes = Vec::new();
    for (yes_type, no_type) in yes.types.iter().zip(&no.types) {
        let mut shape = Vec::new();
        for ((a, b), ((&if_yes, &if_no), bounds)) in yes_type.shape().iter().zip(no_type.shape()).zip(&mut axes) {
            if a != b && computed.iter().all(|(pair, _)| *pair != [a, b]) {
                let size = (if_yes + if_no).to_size("branch");
                // No one reads this slice. It tells a branch around this one that the new size has a bound.
                if let (Some(a), Some(b)) = bounds {
                    narrow(iota(if_yes.guard(), &(a + b)), 0, &0.into(), &size);
                }
                computed.push(([a, b], size));
            }
            shape.push(computed.iter().find(|(pair, _)| *pair == [a, b]).map_or(a, |(_, size)| size).clone());
        }
        shapes.push(shape);
    }
    shapes
}

impl Measured<'_> {
    /// For each axis of each result, a size outside the branch that it does not exceed, if there is one.
    fn bounds(&self) -> Vec<Option<Dim>> {
        let types: Vec<Type> = match &self.padded {
            Some(padded) => padded.iter().map(|value| value.ty()).collect_dyn(),
            None => self.types.clone(),
        };
        let bound =
            |size: &Dim| (!self.has_local_sizes || self.padded.is_some()).then(|| Lengths::default().positive(size));
        types.iter().flat_map(Type::shape).map(bound).collect_dyn()
    }
}

/// A value that is padded along each axis with a local size to the bound of that, if all have one.
fn padded_to_bounds(value: Var<'_>) -> Option<Var<'_>> {
    let mut local_axes = shape(value).into_iter().enumerate().filter(|(_, size)| value.guard().is_local(size));
    local_axes.try_fold(value, |value, (axis, size)| {
        let bound = value.guard().outer_bound(&size)?;
        let extended = value.extended(axis, [0.into(), bound.clone() - size], value.new_zeros([0usize; 0]));
        Some(extended.conform_axis(axis, &bound, "cond"))
    })
}

/// The start of each axis.
fn cut_to<'g>(value: Var<'g>, shape: &[Dim]) -> Var<'g> {
    shape.iter().enumerate().fold(value, |value, (axis, size)| narrow(value, axis, &0.into(), size))
}

/// The size of each axis of each value, as scalars.
pub(super) fn sizes_of<'g>(values: &[Var<'g>]) -> Vec<Var<'g>> {
    values.iter().flat_map(|&value| shape(value).into_iter().map(move |dim| size(value.guard(), &dim))).collect_dyn()
}

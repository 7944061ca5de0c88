//! Branches whose results differ in size.
//!
//! The results of a `cond` have one type, made of sizes that are known outside it. Where two branches do not give that, a
//! first `cond` gives the sizes, and a second gives the values in those sizes.
//!
//! The second builds a branch again, and a run prunes from the first all that the sizes do not need. That is nearly all,
//! unless the branch computes a size from data. If such sizes have bounds, the results therefore leave the first `cond`
//! padded to those, and the second only cuts them.

use super::layout::narrow;
use super::{item, shape, size};
use crate::erased::IteratorExt;
use crate::ir::{Dim, Type, Var};

/// Builds the results of one branch. It may be called several times.
pub(in crate::formats) type Branch<'a, 'g> = &'a dyn Fn() -> Vec<Var<'g>>;

/// The results of a branch padded to sizes that are known outside it, if it computes any of their sizes and all have bounds.
fn padded_to_bounds<'g>(values: &[Var<'g>]) -> Option<Vec<Var<'g>>> {
    let padded = |&value: &Var<'g>| {
        let mut local_axes = shape(value).into_iter().enumerate().filter(|(_, size)| value.guard().is_local(size));
        local_axes.try_fold(value, |value, (axis, size)| {
            let bound = value.guard().outer_bound(&size)?;
            let extended = value.extended(axis, [0.into(), bound.clone() - size], value.new_zeros([0usize; 0]));
            Some(extended.conform_axis(axis, &bound, "cond"))
        })
    };
    values.iter().copied().any(has_local_size).then(|| values.iter().map(padded).collect_dyn())?
}

fn has_local_size(value: Var<'_>) -> bool {
    shape(value).iter().any(|size| value.guard().is_local(size))
}

/// The size of each axis of each value, as scalars.
pub(super) fn sizes_of<'g>(values: &[Var<'g>]) -> Vec<Var<'g>> {
    values.iter().flat_map(|&value| shape(value).into_iter().map(move |dim| size(value.guard(), &dim))).collect_dyn()
}

/// The results of `yes` if the one `bool` of `condition` is true, and else those of `no`.
///
/// There are none if the branches differ in the number, the ranks or the dtypes of their results.
pub(in crate::formats) fn branch<'g>(condition: Var<'g>, [yes, no]: [Branch<'_, 'g>; 2]) -> Option<Vec<Var<'g>>> {
    let g = condition.guard();
    let condition = item(condition);
    let mut types: [Vec<Type>; 2] = Default::default();
    let mut is_padded = [false; 2];
    // It gives the results of `yes`, and then their sizes.
    let first = g.when(condition, None, || {
        let values = yes();
        types[0] = values.iter().map(|value| value.ty()).collect_dyn();
        let padded = padded_to_bounds(&values);
        is_padded[0] = padded.is_some();
        // A value that cannot leave has another hold its place.
        let leaving =
            || values.iter().map(|&value| if has_local_size(value) { condition } else { value }).collect_dyn();
        [padded.unwrap_or_else(leaving), sizes_of(&values)].concat()
    });
    let count = types[0].len();
    let (mut has_same_ranks, mut has_same_types) = (false, false);
    // It replaces the results or else the sizes, and adds any padded results of `no`.
    let mut results = g.when(!condition, Some(&first), || {
        let values = no();
        types[1] = values.iter().map(|value| value.ty()).collect_dyn();
        let is_alike = |(yes, no): (&Type, &Type)| yes.rank() == no.rank() && yes.dtype() == no.dtype();
        has_same_ranks = values.len() == count && types[0].iter().zip(&types[1]).all(is_alike);
        has_same_types = types[0] == types[1];
        let padded = padded_to_bounds(&values);
        is_padded[1] = padded.is_some();
        match (has_same_ranks, has_same_types) {
            (_, true) => [&values[..], &first[count..]].concat(),
            (true, _) => [&first[..count], &sizes_of(&values), &padded.unwrap_or_default()].concat(),
            _ => first.clone(),
        }
    });
    let padded = [first[..count].to_vec(), results.split_off(first.len())];
    let mut measured = results.split_off(count).into_iter();
    if has_same_types || g.has_failed() {
        return Some(results);
    }
    if !has_same_ranks {
        return None;
    }

    // Axes that have the same size in one branch and in the other share a size outside too.
    let mut computed: Vec<([&Dim; 2], Dim)> = Vec::new();
    let mut shapes = Vec::new();
    for (yes, no) in types[0].iter().zip(&types[1]) {
        let mut shape = Vec::new();
        for ((a, b), measured) in yes.shape().iter().zip(no.shape()).zip(&mut measured) {
            if a != b && computed.iter().all(|(pair, _)| *pair != [a, b]) {
                computed.push(([a, b], measured.to_size("branch")));
            }
            shape.push(computed.iter().find(|(pair, _)| *pair == [a, b]).map_or(a, |(_, size)| size).clone());
        }
        shapes.push(shape);
    }
    let conformed = |side: usize| -> Vec<_> {
        let values = if is_padded[side] { padded[side].clone() } else { [yes, no][side]() };
        let fitted = |(value, shape): (Var<'g>, &Vec<Dim>)| {
            let axes = shape.iter().enumerate().filter(|_| is_padded[side]);
            axes.fold(value, |value, (axis, size)| narrow(value, axis, &0.into(), size)).conform(shape, "cond")
        };
        values.into_iter().zip(&shapes).map(fitted).collect_dyn()
    };
    Some(g.cond(condition, || conformed(0), || conformed(1)))
}

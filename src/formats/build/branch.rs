//! Branches whose results differ in size.
//!
//! The results of a `cond` have one type, made of sizes that are known outside it. Where two branches do not give that,
//! they are built twice. The first `cond` gives only the sizes, and a run prunes from it all that those do not need. The
//! second gives the values, in those sizes.

use super::{item, shape, size};
use crate::erased::IteratorExt;
use crate::ir::{Dim, Type, Var};

/// Builds the results of one branch. It may be called several times.
pub(in crate::formats) type Branch<'a, 'g> = &'a dyn Fn() -> Vec<Var<'g>>;

/// Whether the innermost open loop or branch computes a size of `value`.
pub(in crate::formats) fn has_local_size(value: Var<'_>) -> bool {
    shape(value).iter().any(|dim| value.guard().is_local(dim))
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
    let first = g.when(condition, None, || {
        let values = yes();
        types[0] = values.iter().map(|value| value.ty()).collect_dyn();
        // A value with a size that is computed in the branch cannot leave it yet, so another holds its place.
        let leaving = values.iter().map(|&value| if has_local_size(value) { condition } else { value });
        [leaving.collect_dyn(), sizes_of(&values)].concat()
    });
    let count = types[0].len();
    let (mut has_same_ranks, mut has_same_types) = (false, false);
    let mut results = g.when(!condition, Some(&first), || {
        let values = no();
        types[1] = values.iter().map(|value| value.ty()).collect_dyn();
        let pairs = || types[0].iter().zip(&types[1]);
        has_same_ranks =
            values.len() == count && pairs().all(|(yes, no)| yes.rank() == no.rank() && yes.dtype() == no.dtype());
        has_same_types = types[0] == types[1];
        match (has_same_ranks, has_same_types) {
            (_, true) => [&values[..], &first[count..]].concat(),
            (true, _) => [&first[..count], &sizes_of(&values)].concat(),
            _ => first.clone(),
        }
    });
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
    let conformed = |build: Branch<'_, 'g>| -> Vec<_> {
        build().into_iter().zip(&shapes).map(|(value, shape)| value.conform(shape, "cond")).collect_dyn()
    };
    Some(g.cond(condition, || conformed(yes), || conformed(no)))
}

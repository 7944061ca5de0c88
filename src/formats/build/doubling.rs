//! Searches that take one round for each bit of a length.

use super::{along, index, shape_from, size};
use crate::error::Result;
use crate::ir::{Dim, Type, Var};
use crate::tensor::DType;

/// One round: from a stride, which is an `i64` scalar, and the state to the next state.
type Round<'r, 'g> = &'r dyn Fn(Var<'g>, &[Var<'g>]) -> Result<Vec<Var<'g>>>;

/// Runs a round for each stride 1, 2, 4 and so on that is below `limit`. An open limit makes this a loop.
fn for_each_stride<'g>(limit: &Dim, state: &[Var<'g>], round: Round<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let g = state[0].guard();
    if let Some(limit) = limit.fixed() {
        let strides = (0..usize::BITS).map(|bit| 1usize << bit);
        return strides
            .take_while(|&stride| stride < limit)
            .try_fold(state.to_vec(), |state, stride| round(size(g, &stride.into()), &state));
    }
    let limit = size(g, limit);
    let body = |carried: Vec<Var<'g>>| {
        let next = round(carried[0], &carried[1..]).unwrap_or_else(|error| vec![g.fail(error); state.len()]);
        ([vec![carried[0] * 2.0], next].concat(), Vec::<Var<'g>>::new())
    };
    let (last, _) = g.while_loop([&[size(g, &Dim::ONE)], state].concat(), |carried| carried[0].less(limit), body);
    Ok(last[1..].to_vec())
}

/// For each of `values`, how many elements of the ascending last axis of `sorted` are below it, or equal if
/// `counts_equal`. All count for a NaN. Unless `sorted` is a vector, both have the same other axes.
pub(in crate::formats) fn search_sorted<'g>(sorted: Var<'g>, values: Var<'g>, counts_equal: bool) -> Result<Var<'g>> {
    let g = sorted.guard();
    let last = shape_from(sorted, 1)?.len() - 1;
    let len = sorted.dim(-1);
    let [sorted, values] = [sorted, values].map(Var::stop_gradient);
    // A binary search. Before each round, the answer is at most `len / stride` above `count`.
    let halve = |stride: Var<'g>, state: &[Var<'g>]| {
        let count = state[0];
        let span = size(g, &len) / stride;
        let candidate = count + (span - span / 2.0);
        let probe = match last {
            0 => sorted.gather(candidate - 1.0),
            _ => index::gather_elements(sorted, last, candidate - 1.0)?,
        };
        let is_before = if counts_equal { probe.less_equal(values) } else { probe.less(values) };
        Ok(vec![(is_before | values.not_equal(values)).select(candidate, count)])
    };
    let zeros = g.fill(Type::new(DType::I64, values.ty().shape()), 0.0);
    Ok(for_each_stride(&(len.clone() + 1), &[zeros], &halve)?[0])
}

/// `x` moved on by `stride` along an axis. Its first element fills the gap.
fn delayed<'g>(x: Var<'g>, axis: usize, stride: Var<'g>) -> Var<'g> {
    x.gather_along(axis, (x.indices_along(axis as isize) - stride).maximum(0.0))
}

/// The position of the greatest element so far along an axis. A NaN is greatest, and the last of equals wins.
pub(in crate::formats) fn running_argmax<'g>(x: Var<'g>, axis: usize) -> Result<Var<'g>> {
    let shape = shape_from(x, axis + 1)?;
    let positions = along(x.indices_along(axis as isize), axis, shape.len()).stretch(&shape, x, "cummax");
    let merge = |stride: Var<'g>, state: &[Var<'g>]| {
        let (own, earlier) = (state[0], delayed(state[0], axis, stride));
        let stays = own.greater_equal(earlier) | own.not_equal(own);
        Ok(vec![stays.select(own, earlier), stays.select(state[1], delayed(state[1], axis, stride))])
    };
    Ok(for_each_stride(&shape[axis], &[x.stop_gradient(), positions], &merge)?[1])
}

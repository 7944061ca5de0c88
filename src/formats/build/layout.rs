//! Reshaping, splitting and repeating, with sizes that may be symbolic.

use super::{axes_of, shape, shape_from};
use crate::erased::{IteratorExt, SliceExt};
use crate::error::{Result, ensure, error};
use crate::ir::ops::Slice;
use crate::ir::{Dim, Function, Var};

/// One size may be -1, for what the others leave.
pub(in crate::formats) fn reshape<'g>(x: Var<'g>, mut shape: Vec<Dim>) -> Result<Var<'g>> {
    if let Some(open) = shape.iter().position(|size| size.number() == Some(-1)) {
        shape[open] = Dim::ONE;
        let count = x.ty().count();
        let others = Dim::product(&shape);
        ensure!(
            others.number().is_none_or(|others| others > 0),
            Type,
            "cannot infer the size -1 beside a size of {others}"
        );
        shape[open] = count.divide(&others).unwrap_or_else(|| Function::Quotient.of(vec![count, others]));
    }
    Ok(x.reshaped(&shape))
}

/// Makes one axis of a range of them.
pub(in crate::formats) fn merge(x: Var<'_>, axes: std::ops::Range<usize>) -> Result<Var<'_>> {
    let mut shape = shape_from(x, axes.end)?;
    ensure!(axes.start <= axes.end, Type, "the axes {axes:?} are no range");
    let merged = Dim::product(&shape[axes.clone()]);
    shape.splice(axes, [merged]);
    Ok(x.reshaped(&shape))
}

/// Makes several axes of one. A size may be -1.
pub(in crate::formats) fn unmerge<'g>(x: Var<'g>, axis: usize, sizes: &[Dim]) -> Result<Var<'g>> {
    let mut shape = shape_from(x, axis + 1)?;
    shape.splice(axis..=axis, sizes.iter().cloned());
    reshape(x, shape)
}

/// `axes` are those of the result.
pub(in crate::formats) fn unsqueeze<'g>(x: Var<'g>, axes: &[i64]) -> Result<Var<'g>> {
    let mut shape = shape(x);
    let mut axes = axes_of(x.ty().rank() + axes.len(), axes)?;
    axes.sort_dyn();
    axes.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
    Ok(x.reshaped(&shape))
}

pub(in crate::formats) fn squeeze<'g>(x: Var<'g>, mut axes: Vec<usize>) -> Var<'g> {
    axes.sort_dyn();
    axes.into_iter().rev().fold(x, |x, axis| x.squeeze(axis as isize))
}

/// Broadcasts `x` and `shape` against each other.
pub(in crate::formats) fn expand<'g>(x: Var<'g>, shape: &[Dim]) -> Result<Var<'g>> {
    Ok(x.stretch(&crate::ir::unify_shapes(x.ty().shape(), shape)?, x, "expand"))
}

/// Repeats an axis as a whole, or each of its elements in turn.
pub(in crate::formats) fn repeat<'g>(x: Var<'g>, axis: usize, times: &Dim, each_in_turn: bool) -> Result<Var<'g>> {
    if times.is_one() {
        return Ok(x);
    }
    shape_from(x, axis + 1)?;
    Ok(x.repeated(axis, times, each_in_turn))
}

pub(in crate::formats) fn tile<'g>(x: Var<'g>, times: &[Dim]) -> Result<Var<'g>> {
    ensure!(times.len() == x.ty().rank(), Type, "needs a count for each axis of {}", x.ty());
    times.iter().enumerate().try_fold(x, |x, (axis, times)| repeat(x, axis, times, false))
}

/// A range that must be within the axis.
pub(in crate::formats) fn narrow<'g>(x: Var<'g>, axis: usize, start: &Dim, len: &Dim) -> Var<'g> {
    let is_whole = start.fixed() == Some(0) && x.ty().shape().get(axis) == Some(len);
    if is_whole { x } else { x.apply(Slice { axis, bounds: [start.clone(), start.clone() + len] }) }
}

/// Parts of these sizes, which must add up to that of the axis.
pub(in crate::formats) fn split<'g>(x: Var<'g>, axis: usize, sizes: &[Dim]) -> Vec<Var<'g>> {
    let total = sizes.iter().fold(Dim::from(0), |sum, size| sum + size);
    let mut end = Dim::from(0);
    let x = x.conform_axis(axis, &total, "split");
    let part = |size: &Dim| {
        end = end.clone() + size;
        narrow(x, axis, &(end.clone() - size), size)
    };
    sizes.iter().map(part).collect_dyn()
}

/// The sizes of `count` parts of `each`, of which the last has what is left of `total`.
pub(in crate::formats) fn chunks(total: &Dim, each: &Dim, count: usize) -> Vec<Dim> {
    (1..=count)
        .map(|part| if part < count { each.clone() } else { total.clone() - each.clone() * (count - 1) })
        .collect_dyn()
}

/// Zeroes each matrix below a diagonal, or above it. `diagonal` is an integer scalar.
pub(in crate::formats) fn triangle<'g>(x: Var<'g>, diagonal: Var<'g>, keeps_upper: bool) -> Result<Var<'g>> {
    shape_from(x, 2)?;
    // The diagonal is clamped to the matrix, so that the sum cannot overflow.
    let [rows, cols] = [2, 1].map(|back| x.size_of_axis(x.ty().rank() - back));
    let limits = x.indices_along(-2).unsqueeze(1) + diagonal.maximum(-rows).minimum(cols);
    let cols = x.indices_along(-1);
    Ok(if keeps_upper { cols.greater_equal(limits) } else { cols.less_equal(limits) }.select(x, 0.0))
}

/// Moves channels of `[n, c, h, w]` into blocks of pixels. They are the outer part of the channels, or the inner.
pub(in crate::formats) fn depth_to_space(x: Var<'_>, block: usize, blocks_are_outer: bool) -> Result<Var<'_>> {
    let [n, c, h, w] = super::exact_shape(x)?;
    let b = Dim::from(block);
    let c = c
        .divide(&(Dim::from(block) * block))
        .ok_or_else(|| error!(Type, "cannot make blocks of {block} of {c} channels"))?;
    let (cut, order) = match blocks_are_outer {
        true => ([&n, &b, &b, &c, &h, &w], [0, 3, 4, 1, 5, 2]),
        false => ([&n, &c, &b, &b, &h, &w], [0, 1, 4, 2, 5, 3]),
    };
    Ok(x.reshaped(&cut.map(Dim::clone)).transpose(order).reshaped(&[n, c, h * block, w * block]))
}

/// Undoes [`depth_to_space`].
pub(in crate::formats) fn space_to_depth(x: Var<'_>, block: usize, blocks_are_outer: bool) -> Result<Var<'_>> {
    let [n, c, h, w] = super::exact_shape(x)?;
    ensure!(block > 0, Type, "the block is empty");
    let b = Dim::from(block);
    let h = h.quotient(block);
    let w = w.quotient(block);
    let order = if blocks_are_outer { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    Ok(x.reshaped(&[&n, &c, &h, &b, &w, &b].map(Dim::clone)).transpose(order).reshaped(&[n, c * block * block, h, w]))
}

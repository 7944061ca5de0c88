//! Indexing. An index may count from the end, and one out of range fails the run.

use super::arithmetic::floor_divide;
use super::prefix::running_totals;
use super::{Known, along, iota, layout, shape, shape_from, size};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::ops::ScatterAdd;
use crate::ir::{Dim, Var};
use crate::tensor::DType;

fn from_the_start<'g>(indices: Var<'g>, len: &Dim) -> Var<'g> {
    let indices = indices.cast(DType::I64);
    indices.less(0.0).select(indices + size(indices.guard(), len), indices)
}

/// Looks up along an axis, which the axes of `indices` replace.
pub(in crate::formats) fn take<'g>(known: &Known<'g>, x: Var<'g>, axis: usize, indices: Var<'g>) -> Result<Var<'g>> {
    indices.ty().require_integer()?;
    let len = x.dim(axis as isize);
    let only = known.constant(indices).filter(|indices| indices.scalars().len() == 1);
    let Some(index) = only.and_then(|indices| i64::try_from(indices.scalars().next()?.integer()).ok()) else {
        return Ok(x.gather_along(axis, from_the_start(indices, &len)));
    };
    let start = Dim::integer(index) + if index < 0 { len } else { 0.into() };
    layout::unmerge(layout::narrow(x, axis, &start, &Dim::ONE), axis, indices.ty().shape())
}

/// The row-major positions in `shape` of some coordinates, which broadcast against each other.
fn flat_positions<'g>(shape: &[Dim], coordinates: &[Var<'g>]) -> Result<Var<'g>> {
    let checked = |(&index, len): (&Var<'g>, &Dim)| {
        Ok((
            iota(index.guard(), len).gather(from_the_start(index.ty().require_integer().map(|_| index)?, len)),
            len.clone(),
        ))
    };
    let all = coordinates.iter().zip(shape).map(checked).collect_dyn::<Result<Vec<_>>>()?;
    let flat = all.into_iter().reduce(|(outer, _), (inner, len)| (outer * size(outer.guard(), &len) + inner, len));
    flat.map(|(flat, _)| flat).ok_or_else(|| error!(Type, "there is no axis to index"))
}

/// Looks up by a coordinate for each of the first axes.
pub(in crate::formats) fn gather<'g>(x: Var<'g>, coordinates: &[Var<'g>]) -> Result<Var<'g>> {
    let positions = flat_positions(&shape_from(x, coordinates.len())?, coordinates)?;
    Ok(layout::merge(x, 0..coordinates.len())?.gather(positions))
}

/// The coordinates of elements that are where `indices` are, but for one axis along which it says where.
pub(in crate::formats) fn coordinates_along<'g>(x: Var<'g>, axis: usize, indices: Var<'g>) -> Result<Vec<Var<'g>>> {
    let rank = x.ty().rank();
    ensure!(indices.ty().rank() == rank, Type, "the indices must have {rank} axes, unlike {}", indices.ty());
    Ok((0..rank)
        .map(|own| if own == axis { indices } else { along(indices.indices_along(own as isize), own, rank) })
        .collect_dyn())
}

/// The elements that are where `indices` are, but for one axis along which it says where.
pub(in crate::formats) fn gather_elements<'g>(x: Var<'g>, axis: usize, indices: Var<'g>) -> Result<Var<'g>> {
    let (own, given) = (shape(x), shape(indices));
    if axis == 0 || axis + 1 != own.len() || given.len() != own.len() || own[..axis] != given[..axis] {
        return gather(x, &coordinates_along(x, axis, indices)?);
    }
    // Along the last axis the indices are positions within rows, so they need no other coordinates.
    indices.ty().require_integer()?;
    let positions = layout::merge(from_the_start(indices, &own[axis]), 0..axis)?;
    Ok(layout::merge(x, 0..axis)?.pick(positions).reshaped(&given))
}

/// The coordinates that the last axis of `indices` lists, after those of some axes of a batch.
pub(in crate::formats) fn listed_coordinates(indices: Var<'_>, batch: usize) -> Result<Vec<Var<'_>>> {
    let rank = shape_from(indices, batch + 1)?.len() - 1;
    let batch = (0..batch).map(|axis| along(indices.indices_along(axis as isize), axis, rank));
    Ok(batch
        .chain((0..super::fixed(&indices.dim(-1))?).map(|axis| indices.slice(-1, axis..=axis).squeeze(-1)))
        .collect_dyn())
}

/// What a scatter does with an element and its updates.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::formats) enum Combine {
    /// The last one replaces it.
    Replace,
    Add,
    Multiply,
    /// The mean of the element and its updates. That of integers is rounded down.
    Mean,
    Max,
    Min,
}

/// `x` with `updates` at what [`gather`] would look up. They are broadcast to that.
pub(in crate::formats) fn scatter<'g>(
    x: Var<'g>,
    coordinates: &[Var<'g>],
    updates: Var<'g>,
    combine: Combine,
) -> Result<Var<'g>> {
    let g = x.guard();
    let whole = shape_from(x, coordinates.len())?;
    let positions = flat_positions(&whole, coordinates)?;
    let table = layout::merge(x, 0..coordinates.len())?;
    let updates = updates.stretch(&[&shape(positions), &whole[coordinates.len()..]].concat(), x, "scatter");
    let updated = match combine {
        Combine::Replace => table.scatter(positions, updates),
        Combine::Add => table + updates.apply_with(ScatterAdd { rows: table.dim(0) }, positions),
        Combine::Mean => {
            let sum = |terms: Var<'g>| terms.apply_with(ScatterAdd { rows: table.dim(0) }, positions);
            let exact = if x.dtype().is_float() { x.dtype().widened() } else { DType::I64 };
            let totals = table.cast(exact) + sum(updates.cast(exact));
            let counts = along(sum(positions.fill_like(1.0)) + 1.0, 0, table.ty().rank()).cast(exact);
            if x.dtype().is_float() { totals / counts } else { floor_divide(totals, counts) }.cast(x.dtype())
        }
        Combine::Multiply => multiply_rows(table, positions, updates)?,
        // Element by element in ascending order, so that the last to be written is the greatest.
        Combine::Max | Combine::Min => {
            let flat =
                |x: Var<'g>| if combine == Combine::Min { x.in_reverse_order() } else { x }.reshaped(&[x.ty().count()]);
            let places = iota(g, &x.ty().count()).reshaped(table.ty().shape()).gather(positions);
            let table = flat(table);
            let order = flat(updates).argsort(0);
            let places = places.reshaped(&[updates.ty().count()]).gather(order);
            flat(table.scatter(places, flat(updates).gather(order).maximum(table.gather(places))))
        }
    };
    Ok(updated.reshaped(&whole))
}

/// Multiplies the rows of a table at `positions`, which may repeat, by `updates`.
fn multiply_rows<'g>(table: Var<'g>, positions: Var<'g>, updates: Var<'g>) -> Result<Var<'g>> {
    let updates = layout::merge(updates, 0..positions.ty().rank())?;
    let (positions, order) = positions.reshaped(&[positions.ty().count()]).sort(0);
    // The updates of a row are now adjacent. Of equal indices a scatter keeps the last, so in reverse it finds the
    // first.
    let firsts = table.indices_along(0).scatter(positions.flipped(0), order.indices_along(0).flipped(0));
    let products = running_totals(updates.gather(order), Some(firsts.gather(positions)), |a, b| a * b);
    Ok(table.scatter(positions, table.gather(positions) * products))
}

/// `x` with `updates` at the elements that `view` selects. `view` must only move elements.
pub(in crate::formats) fn scatter_through<'g>(
    x: Var<'g>,
    view: impl FnOnce(Var<'g>) -> Result<Var<'g>>,
    updates: Var<'g>,
    combine: Combine,
) -> Result<Var<'g>> {
    let whole = shape(x);
    let count = x.ty().count();
    let positions = view(iota(x.guard(), &count).reshaped(&whole))?;
    Ok(scatter(x.reshaped(&[count]), &[positions], super::fit(updates, &shape(positions)), combine)?.reshaped(&whole))
}

/// The row-major positions of the elements that are not zero.
pub(in crate::formats) fn true_positions(mask: Var<'_>) -> Var<'_> {
    let mask = mask.cast(DType::Bool).reshaped(&[mask.ty().count()]);
    mask.leading_order(0, &mask.cast(DType::I64).sum().to_size("nonzero"), true)
}

/// Their coordinates, as a vector for each axis.
pub(in crate::formats) fn nonzero(mask: Var<'_>) -> Vec<Var<'_>> {
    let g = mask.guard();
    let shape = shape(mask);
    let flat = true_positions(mask);
    (0..shape.len()).map(|axis| flat / size(g, &Dim::product(&shape[axis + 1..])) % size(g, &shape[axis])).collect_dyn()
}

/// The first `count` elements along an axis once it is sorted, and their indices. Ties keep their order.
pub(in crate::formats) fn sorted<'g>(x: Var<'g>, axis: usize, count: &Dim, descending: bool) -> Result<[Var<'g>; 2]> {
    let order = x.leading_order(axis, count, descending);
    Ok([gather_elements(x, axis, order)?, order])
}

//! Indexing within the members of a batch.

use std::ops::Range;

use super::array::{Array, add, from_elements, zeros};
use super::env::Env;
use crate::error::Result;
use crate::ir::ops::{Take, checked_index};
use crate::ir::{Dim, Type};

/// For each position, the row-major elements of a source of `shape` that it means, if it is in range.
/// `levels` are those of the source and of the positions.
fn items(
    env: &Env<'_>,
    take: Take,
    levels: &[Vec<Dim>],
    shape: &[usize],
    positions: &Array,
) -> Result<Vec<Option<Range<usize>>>> {
    let rows_of = |member: usize, levels: &[Dim]| {
        levels
            .iter()
            .map(|level| env.offsets(level))
            .fold(member..member + 1, |range, offsets| offsets[range.start]..offsets[range.end])
    };
    let members = levels[1].first().map_or(positions.shape()[0], |level| env.offsets(level).len() - 1);
    let per_row: usize = shape[1..take.leading_axes()].iter().product();
    let width: usize = shape[take.leading_axes()..].iter().product();
    let mut items = Vec::new();
    for member in 0..members {
        let rows = rows_of(member, &levels[0]);
        for &position in positions.slice_axis(ndarray::Axis(0), rows_of(member, &levels[1]).into()) {
            let index = checked_index(position, rows.len() * per_row);
            let index = if take.is_checked { Some(index?) } else { index.ok() };
            items.push(index.map(|index| (rows.start * per_row + index) * width).map(|start| start..start + width));
        }
    }
    Ok(items)
}

pub(super) fn take(
    env: &Env<'_>,
    take: Take,
    levels: &[Vec<Dim>],
    source: &Array,
    positions: &Array,
    ty: &Type,
) -> Result<Array> {
    let elements: Vec<_> = source.iter().copied().collect();
    let shape = env.shape(ty);
    let blank = zeros(&shape[positions.ndim()..], ty).into_iter().collect::<Vec<_>>();
    let items = items(env, take, levels, source.shape(), positions)?;
    Ok(from_elements(
        &shape,
        items.into_iter().flat_map(|item| item.map_or(&blank[..], |item| &elements[item])).copied(),
    ))
}

pub(super) fn spread(
    env: &Env<'_>,
    take: Take,
    levels: &[Vec<Dim>],
    terms: &Array,
    positions: &Array,
    ty: &Type,
) -> Result<Array> {
    let shape = env.shape(ty);
    let terms: Vec<_> = terms.iter().copied().collect();
    let mut sums: Vec<_> = zeros(&shape, ty).into_iter().collect();
    for (number, item) in items(env, take, levels, &shape, positions)?.into_iter().enumerate() {
        let item = item.unwrap_or_default();
        let terms = &terms[number * item.len()..];
        sums[item].iter_mut().zip(terms).for_each(|(sum, &term)| *sum = add(*sum, term));
    }
    Ok(from_elements(&shape, sums))
}

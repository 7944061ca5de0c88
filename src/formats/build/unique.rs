//! The distinct elements or slices of a tensor.

use super::{index, iota, layout, shape_from, size};
use crate::error::Result;
use crate::ir::Var;
use crate::ir::ops::ScatterAdd;
use crate::tensor::DType;

/// In which order the distinct items come.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::formats) enum Order {
    /// Slices are compared element by element.
    Ascending,
    FirstOccurrence,
    /// As they are, and only neighbours are merged.
    Consecutive,
}

/// The distinct items, and three vectors of `i64` that relate them to all items.
pub(in crate::formats) struct Unique<'g> {
    pub(in crate::formats) values: Var<'g>,
    /// Where each distinct item first occurs.
    pub(in crate::formats) first: Var<'g>,
    /// Which of the distinct items each item is.
    pub(in crate::formats) inverse: Var<'g>,
    /// How often each distinct item occurs.
    pub(in crate::formats) counts: Var<'g>,
}

/// The items are the slices along `axis`, or without one all elements in row-major order.
pub(in crate::formats) fn unique(x: Var<'_>, axis: Option<usize>, order: Order) -> Result<Unique<'_>> {
    let g = x.guard();
    let (x, axis) = axis.map_or_else(|| (x.reshaped(&[x.ty().count()]), 0), |axis| (x, axis));
    let shape = shape_from(x, axis + 1)?;
    let rows = layout::merge(x.stop_gradient().moved(axis, 0), 1..shape.len())?;
    let positions = iota(g, &shape[axis]);

    let sorting = if order == Order::Consecutive { positions } else { lexicographic_order(rows) };
    let previous = sorting.gather((positions - 1.0).maximum(0.0));
    let differences = rows.gather(sorting).not_equal(rows.gather(previous)).cast(DType::I64).sum_axis(1);
    let starts_group = positions.equal(0.0) | differences.greater(0.0);
    let mut first = sorting.gather(index::true_positions(starts_group));
    let mut inverse = positions.scatter(sorting, starts_group.cast(DType::I64).cumsum(0) - 1.0);
    if order == Order::FirstOccurrence {
        let by_occurrence = first.argsort(0);
        first = first.gather(by_occurrence);
        inverse = by_occurrence.argsort(0).gather(inverse);
    }
    let counts = inverse.fill_like(1.0).apply_with(ScatterAdd { rows: first.dim(0) }, inverse);
    Ok(Unique { values: x.gather_along(axis, first), first, inverse, counts })
}

/// The stable order of the rows of a matrix, which is that of one stable sort for each column, from the last.
fn lexicographic_order(rows: Var<'_>) -> Var<'_> {
    let g = rows.guard();
    if rows.dim(1).is_one() {
        return rows.squeeze(1).argsort(0);
    }
    let columns = rows.t();
    let ([_, order], []) = g.while_loop(
        [size(g, &rows.dim(1)), rows.indices_along(0)],
        |[left, _]| left.greater(0.0),
        |[left, order]| ([left - 1.0, order.gather(columns.gather(left - 1.0).gather(order).argsort(0))], []),
    );
    order
}

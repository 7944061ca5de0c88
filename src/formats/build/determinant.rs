//! Determinants, by Gaussian elimination.

use super::{iota, shape_from, size, wide};
use crate::error::Result;
use crate::ir::{Dim, Var};
use crate::tensor::DType;

/// The determinant of each square matrix in the last two axes.
///
/// Each round takes the largest remaining element as its pivot. So a pivot is zero only once nothing is left to divide by
/// it, and the gradient is right for singular matrices too.
pub(in crate::formats) fn determinant(x: Var<'_>) -> Result<Var<'_>> {
    let g = x.guard();
    x.ty().require_float()?;
    let shape = shape_from(x, 2)?;
    let (leading, side) = (&shape[..shape.len() - 2], &shape[shape.len() - 1]);
    let count = Dim::product(leading);
    let matrices =
        wide(x).conform_axis(leading.len(), side, "det").reshaped(&[count.clone(), side.clone(), side.clone()]);
    let (indices, len) = (iota(g, side), size(g, side));
    let all = g.fill(crate::Type::new(DType::Bool, [count.clone(), side.clone()]), 1.0);

    let start = [g.fill("i64[]", 0.0), matrices, matrices.new_full([&count], 1.0), all, all];
    let ([_, _, product, ..], []) = g.while_loop(
        start,
        |[round, ..]| round.less(len),
        |[round, matrices, product, free_rows, free_columns]| {
            let flat = [count.clone(), side.clone() * side];
            let is_free = free_rows.unsqueeze(2) & free_columns.unsqueeze(1);
            let place = is_free.select(matrices.stop_gradient().abs(), -1.0).reshaped(&flat).argmax(1);
            let (row, column) = (place / len, place % len);
            let pivot = matrices.reshaped(&flat).pick(place);
            let factors = matrices.t().pick(column) / pivot.equal(0.0).select(1.0, pivot).unsqueeze(1);
            let eliminated = matrices - factors.unsqueeze(2) * matrices.pick(row).unsqueeze(1);

            // Moving the pivot to the first free row and column takes one swap for each that it passes.
            let swaps = [(free_rows, row), (free_columns, column)]
                .map(|(free, own)| (free & indices.less(own.unsqueeze(1))).cast(DType::I64).sum_axis(1));
            let signed = ((swaps[0] + swaps[1]) % 2.0).equal(0.0).select(pivot, -pivot);
            let [free_rows, free_columns] = [(free_rows, row), (free_columns, column)]
                .map(|(free, own)| free & indices.not_equal(own.unsqueeze(1)));
            ([round + 1.0, eliminated, product * signed, free_rows, free_columns], [])
        },
    );
    Ok(product.reshaped(leading).cast(x.dtype()))
}

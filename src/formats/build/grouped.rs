//! Matmuls in which each row has one of several matrices, as in a mixture of experts.
//!
//! There is one matmul for each matrix, on as many rows as the run finds for it. So a row costs only its own matmul,
//! and no matrix is copied.

use super::pad::{Border, pad};
use super::{Known, exact_shape, iota, layout, shape_from, size};
use crate::error::{Result, ensure};
use crate::ir::ops::ScatterAdd;
use crate::ir::{Dim, Var};
use crate::tensor::DType;

/// Multiplies consecutive groups of `rows` by one of `matrices` each. `ends` has the row at which each group ends.
/// Rows after the last group give zeros.
pub(in crate::formats) fn grouped_matmul<'g>(
    known: &Known<'g>,
    rows: Var<'g>,
    matrices: Var<'g>,
    ends: Var<'g>,
) -> Result<Var<'g>> {
    let total = shape_from(rows, 2)?.remove(0);
    let [groups, _, _] = exact_shape(matrices)?;
    ensure!(ends.ty().require_integer()?.shape() == [groups.clone()], Type, "needs an end for each of {groups} groups");
    // Matmuls that have the same `ends` share these sizes.
    let ends = known.shape(ends);
    let mut start = Dim::from(0);
    let mut results = Vec::new();
    for (group, end) in ends.into_iter().enumerate() {
        let own = layout::narrow(rows, 0, &start, &(end.clone() - &start));
        results.push(own.matmul(matrices.slice(0, group..=group).squeeze(0)));
        start = end;
    }
    let zero = Border::Constant(rows.new_zeros([0usize; 0]));
    let rest = size(rows.guard(), &(total.clone() - &start)).to_size("rest");
    Ok(pad(rows.guard().concat(0, results), 0, [0.into(), rest], zero)?.conform_axis(0, &total, "grouped matmul"))
}

/// Multiplies each item of `rows` by the one of `matrices` that the vector `choices` names for it.
pub(in crate::formats) fn chosen_matmul<'g>(
    known: &Known<'g>,
    rows: Var<'g>,
    matrices: Var<'g>,
    choices: Var<'g>,
) -> Result<Var<'g>> {
    let [count] = exact_shape(choices)?;
    let [groups, _, _] = exact_shape(matrices)?;
    let choices = choices.cast(DType::I64);
    let ends = choices.fill_like(1.0).apply_with(ScatterAdd { rows: groups }, choices).cumsum(0);
    let order = choices.argsort(0);
    let places = iota(rows.guard(), &count).apply_with(ScatterAdd { rows: count }, order);
    Ok(grouped_matmul(known, rows.gather(order), matrices, ends)?.gather(places))
}

//! Reductions, and what is made of them.

use super::Node;
use crate::error::Result;
use crate::formats::build::arithmetic::log_add_exp;
use crate::formats::build::prefix::running_totals;
use crate::formats::build::reduce::{ReductionAxes, cumulate};
use crate::formats::build::{along, as_floats, axis_of, layout, shape};
use crate::ir::Var;
use crate::ir::ops::Cumulative;

table! { n;
    ReduceSum "axes keepdims noop_with_empty_axes" => reduced_axes(n)?.sum(n.x(0)?);
    ReduceMean "axes keepdims noop_with_empty_axes" => reduced_axes(n)?.mean(n.x(0)?);
    ReduceMax "axes keepdims noop_with_empty_axes" => reduced_axes(n)?.max(n.x(0)?);
    ReduceMin "axes keepdims noop_with_empty_axes" => reduced_axes(n)?.min(n.x(0)?);
    ReduceProd "axes keepdims noop_with_empty_axes" => reduced_axes(n)?.product(n.x(0)?);
    ReduceL1 "axes keepdims noop_with_empty_axes" => reduced_axes(n)?.norm(n.x(0)?, 1.0);
    ReduceL2 "axes keepdims noop_with_empty_axes" => reduced_axes(n)?.norm(n.x(0)?, 2.0);
    ReduceSumSquare "axes keepdims noop_with_empty_axes" => reduced_axes(n)?.sum(n.x(0)? * n.x(0)?);
    ReduceLogSum "axes keepdims noop_with_empty_axes" => as_floats(reduced_axes(n)?.sum(n.x(0)?), Var::log);
    ReduceLogSumExp "axes keepdims noop_with_empty_axes" => reduced_axes(n)?.log_sum_exp(n.x(0)?);
    ArgMax "axis keepdims select_last_index" => search(n, Var::argmax)?;
    ArgMin "axis keepdims select_last_index" => search(n, Var::argmin)?;
    CumSum "exclusive reverse" => cumulative(n, false)?;
    CumProd "exclusive reverse" => cumulative(n, true)?;
    LogCumSumExp "axis" => n.widened(log_cumulative_sum_exp)?;
    Softmax "axis" => along_rows(n, |x, axis| x.softmax(axis as isize))?;
    LogSoftmax "axis" => along_rows(n, |x, axis| x.log_softmax(axis as isize))?;
    Hardmax "axis" => along_rows(n, hardmax)?;
}

fn reduced_axes(n: &Node<'_, '_, '_>) -> Result<ReductionAxes> {
    let axes = n.axes(1)?.filter(|axes| !axes.is_empty()).or(n.flag("noop_with_empty_axes", false).then(Vec::new));
    ReductionAxes::new(n.x(0)?, axes.as_deref(), n.flag("keepdims", true))
}

fn search<'g>(n: &Node<'_, '_, 'g>, first: fn(Var<'g>, isize) -> Var<'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let axis = n.axis(x, 0)?;
    let found = match n.flag("select_last_index", false) {
        true => x.size_of_axis(axis) - 1.0 - first(x.flipped(axis), axis as isize),
        false => first(x, axis as isize),
    };
    Ok(if n.flag("keepdims", true) { found.unsqueeze(axis as isize) } else { found })
}

fn cumulative<'g>(n: &Node<'_, '_, 'g>, multiplies: bool) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let axis = n.required("axis", n.integer(1)?)?;
    let op = Cumulative { axis: axis_of(x.ty().rank(), axis)?, multiplies, reverse: n.flag("reverse", false) };
    cumulate(x, op, n.flag("exclusive", false))
}

fn log_cumulative_sum_exp<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let axis = n.axis(x, 0)?;
    Ok(running_totals(x.moved(axis, 0), None, log_add_exp).moved(0, axis))
}

/// Before opset 13, a row is all axes from `axis` on.
fn along_rows<'g>(n: &Node<'_, '_, 'g>, apply: fn(Var<'g>, usize) -> Var<'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    if n.opset() >= 13 {
        return Ok(apply(x, n.axis(x, -1)?));
    }
    let axis = n.axis(x, 1)?;
    Ok(apply(layout::merge(x, axis..x.ty().rank())?, axis).reshaped(&shape(x)))
}

fn hardmax(x: Var<'_>, axis: usize) -> Var<'_> {
    x.argmax_keepdims(axis as isize).equal(along(x.indices_along(axis as isize), axis, x.ty().rank())).cast(x.dtype())
}

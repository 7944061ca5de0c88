//! Reductions, and running totals along an axis.

use super::Node;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::arithmetic::log_add_exp;
use crate::formats::build::attention::safe_softmax;
use crate::formats::build::complex::is_complex;
use crate::formats::build::prefix::running_totals;
use crate::formats::build::reduce::ReductionAxes;
use crate::formats::build::{axis_of, index, item, layout};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n;
    "sum" "dim keepdim dtype" => reduced_axes(n)?.sum(n.y()?);
    "mean" "dim keepdim dtype" => reduced_axes(n)?.mean(n.y()?);
    "nansum" "dim keepdim dtype" => reduced_axes(n)?.sum(without_nans(n.y()?));
    "nanmean" "dim keepdim dtype" => { let (x, over) = (n.y()?, reduced_axes(n)?); over.sum(without_nans(x)) / over.sum(x.equal(x).cast(x.dtype())) };
    "prod" "dim keepdim dtype" => reduced_axes(n)?.product(n.y()?);
    "amax" "dim keepdim" => reduced_axes(n)?.max(n.x()?);
    "amin" "dim keepdim" => reduced_axes(n)?.min(n.x()?);
    "aminmax" "dim keepdim" => [reduced_axes(n)?.min(n.x()?), reduced_axes(n)?.max(n.x()?)];
    "max" "dim keepdim other" => extreme(n, Var::maximum, Var::max, Var::argmax_keepdims)?;
    "min" "dim keepdim other" => extreme(n, Var::minimum, Var::min, Var::argmin_keepdims)?;
    "argmax" "dim keepdim" => search(n, Var::argmax_flat, Var::argmax_keepdims)?;
    "argmin" "dim keepdim" => search(n, Var::argmin_flat, Var::argmin_keepdims)?;
    "any" "dim keepdim" => listed_axes(n)?.max(n.x()?.cast(DType::Bool));
    "all" "dim keepdim" => listed_axes(n)?.min(n.x()?.cast(DType::Bool));
    "count_nonzero" "dim" => reduced_axes(n)?.sum(n.x()?.cast(DType::Bool).cast(DType::I64));
    "logsumexp" "dim keepdim" => reduced_axes(n)?.log_sum_exp(n.y()?);
    "var" "dim keepdim unbiased correction" => variance(n)?;
    "std" "dim keepdim unbiased correction" => deviation(n)?;
    "var_mean" "dim keepdim unbiased correction" => [variance(n)?, reduced_axes(n)?.mean(terms(n)?)];
    "std_mean" "dim keepdim unbiased correction" => [deviation(n)?, reduced_axes(n)?.mean(terms(n)?)];
    "norm linalg_vector_norm" "p ord dim keepdim dtype" => reduced_axes(n)?.norm(terms(n)?, n.real("ord").or(n.real("p")).unwrap_or(2.0));
    "linalg_norm" "ord dim keepdim dtype" => vector_norm(n)?;
    "linalg_matrix_norm" "ord dim keepdim dtype" => matrix_norm(n)?;
    "renorm" "p dim maxnorm" => renorm(n)?;
    "cumsum" "dim dtype" => along_axis(n, Var::cumsum)?;
    "cumprod" "dim dtype" => along_axis(n, Var::cumprod)?;
    "logcumsumexp" "dim" => along_axis(n, |x, axis| running_totals(x.moved(axis as usize, 0), None, log_add_exp).moved(0, axis as usize))?;
    "softmax _softmax" "dim dtype half_to_float" => along_axis(n, Var::softmax)?;
    "log_softmax _log_softmax" "dim dtype half_to_float" => along_axis(n, Var::log_softmax)?;
    "_safe_softmax" "dim dtype" => along_axis(n, safe_softmax)?;
}

/// No axes mean all, and a scalar has none to reduce.
fn reduced_axes(n: &Node<'_, '_, '_>) -> Result<ReductionAxes> {
    let x = n.x()?;
    let axes = n.ints("dim");
    ReductionAxes::new(
        x,
        Some(&axes[..]).filter(|axes| !axes.is_empty() && x.ty().rank() > 0),
        n.flag("keepdim", false),
    )
}

/// Like [`reduced_axes`], but an empty list of axes means none.
fn listed_axes(n: &Node<'_, '_, '_>) -> Result<ReductionAxes> {
    if n.has("dim") && n.list("dim").is_empty() {
        ReductionAxes::new(n.x()?, Some(&[]), false)
    } else {
        reduced_axes(n)
    }
}

/// The first argument of a reduction whose result is real even if that argument is complex.
fn terms<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    if is_complex(n.x()?) { n.x() } else { n.y() }
}

/// `x` and its axis `dim`. A scalar counts as a vector of one element.
pub(super) fn with_axis<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<(Var<'g>, usize)> {
    let x = if x.ty().rank() == 0 { x.unsqueeze(0) } else { x };
    Ok((x, axis_of(x.ty().rank(), n.int("dim").unwrap_or(-1))?))
}

/// Takes from a result the axis that [`with_axis`] has given a scalar.
pub(super) fn without_added_axis<'g>(n: &Node<'_, '_, 'g>, result: Var<'g>) -> Var<'g> {
    if n.x().is_ok_and(|x| x.ty().rank() == 0) { item(result) } else { result }
}

fn along_axis<'g>(n: &Node<'_, '_, 'g>, apply: Along<'g>) -> Result<Var<'g>> {
    let (x, axis) = with_axis(n, n.y()?)?;
    Ok(without_added_axis(n, apply(x, axis as isize)))
}

/// Its gradient is zero where it is zero.
fn deviation<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let variance = variance(n)?;
    let is_zero = variance.equal(0.0);
    Ok(is_zero.select(0.0, is_zero.select(1.0, variance).sqrt()))
}

fn variance<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    Ok(reduced_axes(n)?.variance(terms(n)?, n.real("correction").unwrap_or(n.flag("unbiased", true).into())))
}

fn vector_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let axes = if n.has("dim") { n.ints("dim").len() } else { n.x()?.ty().rank() };
    let is_euclidean = !n.has("ord") || n.text("ord") == "fro";
    if axes != 1 && !is_euclidean {
        return matrix_norm(n);
    }
    Ok(reduced_axes(n)?.norm(terms(n)?, if is_euclidean { 2.0 } else { n.required("ord", n.real("ord"))? }))
}

/// Frobenius's norm, or the greatest or least sum of magnitudes in a column or in a row.
fn matrix_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = terms(n)?;
    let axes = if n.has("dim") { n.ints("dim") } else { vec![-2, -1] };
    ensure!(axes.len() == 2, Type, "a matrix has two axes, not {axes:?}");
    let both = ReductionAxes::new(x, Some(&axes), n.flag("keepdim", false))?;
    if !n.has("ord") || n.text("ord") == "fro" {
        return Ok(both.norm(x, 2.0));
    }
    let order = if n.text("ord").is_empty() { n.required("ord", n.real("ord"))? } else { f64::NAN };
    ensure!(order.abs() == 1.0 || order.is_infinite(), Unsupported, "norms of singular values are not supported");
    let sums = ReductionAxes::new(x, Some(&[axes[usize::from(order.is_infinite())]]), true)?.norm(x, 1.0);
    Ok(if order > 0.0 { both.max(sums) } else { both.min(sums) })
}

/// Scales down those parts of `x` whose `norms` are above `limit`.
pub(super) fn limited<'g>(x: Var<'g>, norms: Var<'g>, limit: f64) -> Var<'g> {
    x * norms.greater(limit).select(limit / (norms + 1e-7), 1.0)
}

fn renorm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.y()?;
    let kept = n.axis("dim", 0)? as i64;
    let others = Vec::from_iter((0..x.ty().rank() as i64).filter(|&axis| axis != kept));
    let norms = ReductionAxes::new(x, Some(&others), true)?.norm(x, n.required("p", n.real("p"))?);
    Ok(limited(x, norms, n.required("maxnorm", n.real("maxnorm"))?))
}

fn without_nans(x: Var<'_>) -> Var<'_> {
    x.equal(x).select(x, 0.0)
}

type Along<'g> = fn(Var<'g>, isize) -> Var<'g>;

pub(super) fn kept_if_asked<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, axes: Vec<usize>) -> Var<'g> {
    if n.flag("keepdim", false) { x } else { layout::squeeze(x, axes) }
}

fn search<'g>(n: &Node<'_, '_, 'g>, among_all: fn(Var<'g>) -> Var<'g>, along: Along<'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let rank = n.x()?.ty().rank();
    if !n.has("dim") || rank == 0 {
        return Ok(kept_if_asked(n, among_all(x).reshaped(&vec![Dim::ONE; rank]), (0..rank).collect_dyn()));
    }
    let axis = n.axis("dim", 0)?;
    Ok(kept_if_asked(n, along(x, axis as isize), vec![axis]))
}

/// Of two tensors, of all elements, or along an axis, where the first extreme gets the whole gradient.
fn extreme<'g>(
    n: &Node<'_, '_, 'g>,
    of_two: fn(Var<'g>, Var<'g>) -> Var<'g>,
    of_all: fn(Var<'g>) -> Var<'g>,
    along: Along<'g>,
) -> Result<Vec<Var<'g>>> {
    if !n.has("dim") {
        return Ok(vec![if n.has("other") { of_two(n.y()?, n.value("other")?) } else { of_all(n.x()?) }]);
    }
    let (x, axis) = with_axis(n, n.x()?)?;
    let indices = along(x, axis as isize);
    let values = index::gather_elements(x, axis, indices)?;
    Ok([values, indices].map(|result| without_added_axis(n, kept_if_asked(n, result, vec![axis]))).to_vec())
}

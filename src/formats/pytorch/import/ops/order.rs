//! Operators that sort, rank, search and count.

use super::Node;
use super::reduce::{kept_if_asked, with_axis, without_added_axis};
use crate::error::{Result, ensure, error};
use crate::formats::build::doubling::{running_argmax, search_sorted};
use crate::formats::build::unique::{Order, unique};
use crate::formats::build::{index, layout, shape, size};
use crate::ir::ops::ScatterAdd;
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n;
    // Every sort is stable.
    "sort" "dim descending stable" => sorted(n, None, n.flag("descending", false))?;
    "argsort" "dim descending stable" => sorted(n, None, n.flag("descending", false))?[1];
    "topk" "k dim largest sorted" => sorted(n, Some(n.size("k")?), n.flag("largest", true))?;
    "kthvalue" "k dim keepdim" => kth(n)?;
    "median nanmedian" "dim keepdim" => median(n)?;
    "quantile" "q dim keepdim interpolation" => quantile(n)?;
    "cummax cummin" "dim" => running_extreme(n)?;

    "searchsorted" "sorted_sequence out_int32 right side sorter" => search(n, "sorted_sequence")?;
    "bucketize" "boundaries out_int32 right" => search(n, "boundaries")?;
    "isin" "elements element test_elements test_element assume_unique invert" => is_in(n)?;

    "_unique _unique2 unique_dim" "dim sorted return_inverse return_counts" => distinct(n, Order::Ascending)?;
    "unique_consecutive" "dim return_inverse return_counts" => distinct(n, Order::Consecutive)?;
    "bincount" "weights minlength" => n.x()?.bincount(n.has("weights").then(|| n.value("weights")).transpose()?, n.count("minlength", 0)?);
    "histc" "bins min max" => histogram(n)?;
}

fn flat(x: Var<'_>) -> Var<'_> {
    x.reshaped(&[x.ty().count()])
}

/// The element of each rank along an axis, and its index. `ranks` broadcasts to `x` with size 1 on that axis.
fn ranked<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, axis: usize, ranks: Var<'g>) -> Result<Vec<Var<'g>>> {
    let ranks = layout::expand(ranks, x.ty().with_dim(axis, &Dim::ONE).shape())?;
    let indices = index::gather_elements(x.argsort(axis as isize), axis, ranks)?;
    let values = index::gather_elements(x, axis, indices)?;
    Ok([values, indices].map(|result| without_added_axis(n, kept_if_asked(n, result, vec![axis]))).to_vec())
}

fn kth<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let (x, axis) = with_axis(n, n.x()?)?;
    ensure!(n.size("k")?.number().is_none_or(|k| k > 0), Type, "`k` counts from 1");
    ranked(n, x, axis, n.tensor("k")? - 1.0)
}

/// The lower median. Unless NaNs are skipped, it is the first NaN if there is one.
fn median<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    // NaNs sort last, so the rank of the first is the count of the numbers.
    let rank_of_median = |x: Var<'g>, axis: usize| {
        let numbers = x.equal(x).cast(DType::I64).sum_keepdims(axis as isize);
        let middle = (numbers - 1.0).maximum(0.0) / 2.0;
        if n.is("nanmedian") {
            middle
        } else {
            numbers.less(size(n.g(), &x.dim(axis as isize))).select(numbers, middle)
        }
    };
    if n.has("dim") {
        let (x, axis) = with_axis(n, n.x()?)?;
        return ranked(n, x, axis, rank_of_median(x, axis));
    }
    // The median of all elements shares its gradient among equal ones, as a maximum does.
    let x = flat(n.x()?);
    let median = x.gather(x.argsort(0).gather(rank_of_median(x, 0))).stop_gradient();
    let least = x.stop_gradient().min();
    Ok(vec![x.equal(median).select(x, median.equal(median).select(least, median)).max()])
}

/// The quantiles are on the first axis, unless there is only one number.
fn quantile<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let (x, axis) = if n.has("dim") { with_axis(n, n.y()?)? } else { (flat(n.y()?), 0) };
    let shares = n.value("q")?;
    let ordered = x.sort(axis as isize).0.moved(axis, 0);
    let last = size(n.g(), &x.dim(axis as isize)) - 1.0;
    let ranks = shares * last.cast(x.dtype());
    let at = |ranks: Var<'g>| ordered.gather(ranks.cast(DType::I64));
    let between = |weight: Var<'g>| {
        let weight = weight.aligned_first(shares.ty().rank() + x.ty().rank() - 1);
        crate::formats::build::arithmetic::lerp(at(ranks.floor()), at(ranks.ceil()), weight)
    };
    let quantiles = match n.text("interpolation") {
        "" | "linear" => between(ranks - ranks.floor()),
        "midpoint" => between(ranks.fill_like(0.5)),
        "lower" => at(ranks.floor()),
        "higher" => at(ranks.ceil()),
        "nearest" => at(ranks.round()),
        other => return Err(error!(Format, "there is no interpolation {other:?}")),
    };
    let greatest = ordered.gather(last);
    let quantiles = greatest.equal(greatest).select(quantiles, greatest);
    if !n.flag("keepdim", false) {
        return Ok(quantiles);
    }
    let reduced = |(own, size): (usize, Dim)| if own == axis || !n.has("dim") { Dim::ONE } else { size };
    Ok(quantiles
        .reshaped(&Vec::from_iter(shape(shares).into_iter().chain(shape(n.x()?).into_iter().enumerate().map(reduced)))))
}

fn running_extreme<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let (x, axis) = with_axis(n, n.x()?)?;
    let indices = running_argmax(if n.is("cummin") { x.in_reverse_order() } else { x }, axis)?;
    Ok([index::gather_elements(x, axis, indices)?, indices].map(|result| without_added_axis(n, result)))
}

fn search<'g>(n: &Node<'_, '_, 'g>, sequence: &str) -> Result<Var<'g>> {
    let dtype = n.promoted()?;
    let mut sorted = n.tensor(sequence)?.cast(dtype);
    if let Some(order) = n.optional("sorter") {
        sorted = index::gather_elements(sorted, sorted.ty().rank().saturating_sub(1), order)?;
    }
    let values = n.converted(n.get("self"), "self", dtype)?;
    search_sorted(sorted, values, n.flag("right", false) || n.text("side") == "right")
}

fn is_in<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let dtype = n.promoted()?;
    let values = n.converted(n.call.subject(), "elements", dtype)?;
    let set = flat(n.converted(n.get("test_elements").or(n.get("test_element")), "test_elements", dtype)?).sort(0).0;
    let is_member = search_sorted(set, values, false)?.less(search_sorted(set, values, true)?);
    Ok(if n.flag("invert", false) { !is_member } else { is_member })
}

/// The distinct items, which of them each item is, and their counts. A result that is not asked for may be empty.
fn distinct<'g>(n: &Node<'_, '_, 'g>, order: Order) -> Result<Vec<Var<'g>>> {
    let x = n.x()?;
    let axis = n.has("dim").then(|| n.axis("dim", 0)).transpose()?;
    let found = unique(x, axis, order)?;
    let inverse = if axis.is_some() { found.inverse } else { found.inverse.reshaped(&shape(x)) };
    let mut results = vec![found.values, inverse, found.counts];
    for (result, meta) in results.iter_mut().zip(&n.call.metas).skip(1) {
        if meta.is_some_and(|meta| matches!(&meta.sizes[..], [only] if only.fixed() == Some(0))) {
            *result = result.new_zeros([0usize]);
        }
    }
    Ok(results)
}

/// Counts in bins of equal width. Equal limits ask for those of the data, and elements beyond them are left out.
fn histogram<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = flat(n.y()?).stop_gradient();
    let x = if x.dtype().is_float() { x } else { x.cast(DType::F64) };
    let bins = n.count("bins", 100)?;
    let limits = ["min", "max"].map(|name| n.real(name).unwrap_or(0.0));
    ensure!(bins > 0 && limits[0] <= limits[1], Type, "cannot make {bins} bins from {} to {}", limits[0], limits[1]);
    let [low, high] =
        if limits[0] == limits[1] { [x.min(), x.max()] } else { limits.map(|limit| x.new_full([0usize; 0], limit)) };
    let widening = low.equal(high).cast(x.dtype());
    let [low, high] = [low - widening, high + widening];
    let is_inside = x.greater_equal(low) & x.less_equal(high);
    let places = ((x - low) * bins as f64 / (high - low)).cast(DType::I64).minimum(bins as f64 - 1.0);
    Ok(is_inside.cast(DType::I64).apply_with(ScatterAdd { rows: bins.into() }, is_inside.select(places, 0.0)))
}

/// The first `count` elements in order, or all, and their indices.
fn sorted<'g>(n: &Node<'_, '_, 'g>, count: Option<Dim>, descending: bool) -> Result<[Var<'g>; 2]> {
    let (x, axis) = with_axis(n, n.x()?)?;
    let count = count.unwrap_or_else(|| x.dim(axis as isize));
    Ok(index::sorted(x, axis, &count, descending)?.map(|result| without_added_axis(n, result)))
}

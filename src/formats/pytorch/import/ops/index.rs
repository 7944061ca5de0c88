//! Operators that take or give indices.

use super::{Arg, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::arithmetic::floor_divide;
use crate::formats::build::index::{self, Combine, coordinates_along, scatter_through};
use crate::formats::build::{axis_of, layout, shape};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n;
    "index _unsafe_index" "indices" => look_up(n, n.x()?)?;
    "index_put _unsafe_index_put" "indices values accumulate" => put(n)?;
    "index_select" "dim index" => rows(n, n.x()?)?;
    "index_copy" "dim index source" => scatter_through(n.y()?, |it| rows(n, it), n.value("source")?, Combine::Replace)?;
    "index_fill" "dim index value" => scatter_through(n.y()?, |it| rows(n, it), n.value("value")?, Combine::Replace)?;
    "index_add" "dim index source alpha" => scatter_through(n.y()?, |it| rows(n, it), n.value("source")? * n.real("alpha").unwrap_or(1.0), Combine::Add)?;
    "gather" "dim index sparse_grad" => index::gather_elements(n.x()?, n.axis("dim", 0)?, n.tensor("index")?)?;
    "take" "index" => index::take(n.known(), n.x()?.reshaped(&[n.x()?.ty().count()]), 0, n.tensor("index")?)?;
    "take_along_dim" "indices dim" => take_along(n)?;
    "scatter scatter_reduce" "dim index src value reduce include_self" => scatter(n, n.text("reduce"))?;
    "scatter_add" "dim index src" => scatter(n, "sum")?;
    "index_reduce" "dim index source reduce include_self" => reduced(n, n.text("reduce"), n.value("source")?, &|x, source, combine| scatter_through(x, |it| rows(n, it), source, combine))?;
    "masked_scatter" "mask source" => masked_scatter(n)?;
    "masked_select" "mask" => selected(n)?;
    "nonzero argwhere" "" => n.g().stack(1, index::nonzero(n.x()?));
    "nonzero_numpy" "" => index::nonzero(n.x()?);
}

/// NumPy's advanced indexing. The axes of the indices replace the indexed ones if those are adjacent, and else
/// come first.
fn look_up<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let mut per_axis = Vec::new();
    for given in n.list("indices") {
        match *given {
            Arg::Tensor(mask, ..) if matches!(mask.dtype(), DType::Bool | DType::U8) => {
                ensure!(mask.ty().rank() > 0, Unsupported, "a scalar mask is not supported");
                per_axis.extend(index::nonzero(mask).into_iter().map(Some));
            }
            ref other => per_axis.push(other.as_var(n.g())),
        }
    }
    let (axes, coordinates): (Vec<_>, Vec<_>) =
        per_axis.iter().enumerate().filter_map(|(axis, it)| Some((axis, (*it)?))).unzip();
    let rank = x.ty().rank();
    ensure!(per_axis.len() <= rank, Type, "there are too many indices for {}", x.ty());
    let (first, last) = match (&axes[..], &coordinates[..]) {
        ([], _) => return Ok(x),
        (&[axis], &[only]) => return index::take(n.known(), x, axis, only),
        _ => (axes[0], axes[axes.len() - 1]),
    };
    let found = index::gather(
        x.permuted(axes.iter().copied().chain((0..rank).filter(|axis| !axes.contains(axis))).collect_dyn()),
        &coordinates,
    )?;
    let own = coordinates.iter().map(|it| it.ty().rank()).max().unwrap_or(0);
    let before = if last - first < axes.len() { first } else { 0 };
    Ok(found.permuted((own..own + before).chain(0..own).chain(own + before..own + rank - axes.len()).collect_dyn()))
}

fn put<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.y()?;
    let values = n.value("values")?;
    let adds = n.flag("accumulate", false);
    match *n.list("indices") {
        [Arg::Tensor(mask, ..)] if mask.dtype() == DType::Bool && values.ty().rank() == 0 && !adds => {
            Ok(mask.aligned_first(x.ty().rank()).select(values, x))
        }
        _ => scatter_through(
            x,
            |positions| look_up(n, positions),
            values,
            if adds { Combine::Add } else { Combine::Replace },
        ),
    }
}

fn rows<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    index::take(n.known(), x, n.axis("dim", 0)?, layout::expand(n.tensor("index")?, &[Dim::ONE])?)
}

fn elements<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    coordinates_along(n.x()?, n.axis("dim", 0)?, n.tensor("index")?)
}

/// `x` and the indices broadcast against each other on the other axes. Without an axis, both are flattened.
fn take_along<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let operands = [n.x()?, n.tensor("indices")?];
    let [x, indices] = operands.map(|it| if n.has("dim") { it } else { it.reshaped(&[it.ty().count()]) });
    let axis = axis_of(x.ty().rank(), n.int("dim").unwrap_or(0))?;
    ensure!(indices.ty().rank() == x.ty().rank(), Type, "the indices must have as many axes as {}", x.ty());
    let indices = layout::expand(indices, x.ty().with_dim(axis, &Dim::ONE).shape())?;
    let mut coordinates = coordinates_along(x, axis, indices)?;
    for (own, coordinate) in coordinates.iter_mut().enumerate() {
        if own != axis && x.dim(own as isize).is_one() {
            *coordinate = coordinate.fill_like(0.0);
        }
    }
    index::gather(x, &coordinates)
}

/// The source may be larger than the indices.
fn scatter<'g>(n: &Node<'_, '_, 'g>, reduction: &str) -> Result<Var<'g>> {
    let source = n.value(if n.has("src") { "src" } else { "value" })?;
    let sizes = shape(n.tensor("index")?).into_iter().take(source.ty().rank()).enumerate();
    let source = sizes.fold(source, |x, (axis, len)| layout::narrow(x, axis, &0.into(), &len));
    let coordinates = elements(n)?;
    reduced(n, reduction, source, &|x, source, combine| index::scatter(x, &coordinates, source, combine))
}

/// Combines a tensor with updates at the indices of a call.
type Scatter<'s, 'g> = &'s dyn Fn(Var<'g>, Var<'g>, Combine) -> Result<Var<'g>>;

/// The first argument, with `source` reduced into it. Unless `include_self` is set, an element that has an update does
/// not count itself.
fn reduced<'g>(n: &Node<'_, '_, 'g>, reduction: &str, source: Var<'g>, scatter: Scatter<'_, 'g>) -> Result<Var<'g>> {
    let (combine, neutral) = match reduction {
        "" => (Combine::Replace, 0.0),
        "sum" | "add" | "mean" => (Combine::Add, 0.0),
        "prod" | "multiply" => (Combine::Multiply, 1.0),
        "amax" => (Combine::Max, f64::NEG_INFINITY),
        "amin" => (Combine::Min, f64::INFINITY),
        other => return Err(error!(Unsupported, "the reduction {other:?} is not supported")),
    };
    let x = n.y()?;
    let includes_self = n.flag("include_self", true);
    let counts = || scatter(x.fill_like(0.0), source.fill_like(1.0), Combine::Add);
    // The cast turns an infinity into the limit of an integer dtype.
    let neutral = n.g().fill("f64[]", neutral).cast(x.dtype());
    let totals = scatter(if includes_self { x } else { counts()?.equal(0.0).select(x, neutral) }, source, combine)?;
    if reduction != "mean" {
        return Ok(totals);
    }
    let counts = (counts()? + f64::from(includes_self)).maximum(1.0);
    Ok(if x.dtype().is_float() { totals / counts } else { floor_divide(totals, counts) })
}

/// Fills the places of the mask with the first elements of the source, in row-major order.
fn masked_scatter<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = layout::expand(n.x()?, n.tensor("mask")?.ty().shape())?;
    let mask = n.tensor("mask")?.cast(DType::Bool).broadcast_like(x);
    let source = n.tensor("source")?;
    // The other places read an added first element, so the source may be empty.
    let source = n.g().concat(0, [source.new_zeros([1usize]), source.reshaped(&[source.ty().count()])]);
    let counts = mask.cast(DType::I64).reshaped(&[x.ty().count()]).cumsum(0).reshaped(&shape(x));
    Ok(mask.select(source.gather(mask.select(counts, 0.0)), x))
}

fn selected<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = layout::expand(n.x()?, n.tensor("mask")?.ty().shape())?;
    Ok(x.reshaped(&[x.ty().count()]).gather(index::true_positions(n.tensor("mask")?.broadcast_like(x))))
}

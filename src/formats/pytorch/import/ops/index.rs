//! Operators that take or give indices.

use super::{Arg, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::index::{self, Combine, coordinates_along, scatter_through};
use crate::formats::build::{layout, shape, size};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n;
    "embedding" "weight indices padding_idx scale_grad_by_freq sparse" => embedding(n)?;
    "index _unsafe_index" "indices" => look_up(n, n.x()?)?;
    "index_put _unsafe_index_put" "indices values accumulate" => put(n)?;
    "index_select" "dim index" => rows(n, n.x()?)?;
    "index_copy" "dim index source" => scatter_through(n.y()?, |it| rows(n, it), n.value("source")?, Combine::Replace)?;
    "index_fill" "dim index value" => scatter_through(n.y()?, |it| rows(n, it), n.value("value")?, Combine::Replace)?;
    "index_add" "dim index source alpha" => scatter_through(n.y()?, |it| rows(n, it), n.value("source")? * n.real("alpha").unwrap_or(1.0), Combine::Add)?;
    "gather" "dim index sparse_grad" => index::gather_elements(n.x()?, n.axis("dim", 0)?, n.tensor("index")?)?;
    "scatter" "dim index src value" => scatter(n, Combine::Replace)?;
    "scatter_add" "dim index src" => scatter(n, Combine::Add)?;
    "scatter_reduce" "dim index src reduce include_self" => scatter(n, combiner(n)?)?;
    "masked_select" "mask" => selected(n)?;
    "nonzero" "" => n.g().stack(1, index::nonzero(n.x()?));
    "nonzero_numpy" "" => index::nonzero(n.x()?);
}

/// The row of the padding gets no gradient.
fn embedding<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    ensure!(!n.flag("scale_grad_by_freq", false), Unsupported, "`scale_grad_by_freq` is not supported");
    let rows = n.x()?.gather(n.tensor("indices")?);
    let indices = n.tensor("indices")?.cast(DType::I64);
    Ok(match n.int("padding_idx") {
        Some(padding @ 0..) => {
            indices.equal(size(n.g(), &Dim::integer(padding))).unsqueeze(-1).select(rows.stop_gradient(), rows)
        }
        _ => rows,
    })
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

fn combiner(n: &Node<'_, '_, '_>) -> Result<Combine> {
    ensure!(n.flag("include_self", true), Unsupported, "only `include_self=True` is supported");
    match n.text("reduce") {
        "sum" => Ok(Combine::Add),
        "amax" => Ok(Combine::Max),
        "amin" => Ok(Combine::Min),
        other => Err(error!(Unsupported, "the reduction {other:?} is not supported")),
    }
}

/// The source may be larger than the indices.
fn scatter<'g>(n: &Node<'_, '_, 'g>, combine: Combine) -> Result<Var<'g>> {
    let source = n.value(if n.has("src") { "src" } else { "value" })?;
    let sizes = shape(n.tensor("index")?).into_iter().take(source.ty().rank()).enumerate();
    index::scatter(
        n.y()?,
        &elements(n)?,
        sizes.fold(source, |x, (axis, len)| layout::narrow(x, axis, &0.into(), &len)),
        combine,
    )
}

fn selected<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = layout::expand(n.x()?, n.tensor("mask")?.ty().shape())?;
    Ok(x.reshaped(&[x.ty().count()]).gather(index::true_positions(n.tensor("mask")?.broadcast_like(x))))
}

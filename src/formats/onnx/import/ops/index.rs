//! Ops that take or give indices.

use super::Node;
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::formats::build::index::{self, Combine, coordinates_along, listed_coordinates};
use crate::formats::build::unique::{Order, Unique, unique};
use crate::formats::build::{along, count, shape_from};
use crate::ir::{Dim, Var};

table! { n;
    Gather "axis" => index::take(n.known(), n.x(0)?, n.axis(n.x(0)?, 0)?, n.x(1)?)?;
    GatherElements "axis" => index::gather_elements(n.x(0)?, n.axis(n.x(0)?, 0)?, n.x(1)?)?;
    GatherND "batch_dims" => index::gather(n.x(0)?, &listed_coordinates(n.x(1)?, count(n.int("batch_dims").unwrap_or(0))?)?)?;
    Scatter "axis" => scatter(n, n.x(0)?, &elements(n)?)?;
    ScatterElements "axis reduction=none|add|mul|mean|max|min" => scatter(n, n.x(0)?, &elements(n)?)?;
    ScatterND "reduction=none|add|mul|mean|max|min" => scatter_listed(n)?;
    TensorScatter "axis mode=linear|circular" => update_cache(n)?;
    NonZero "" => nonzero(n)?;
    Unique "axis sorted=0|1" => distinct(n)?;
    Compress "axis" => compress(n)?;
    // An unsorted result may have any order.
    TopK "axis largest sorted k" => top_k(n)?;
}

fn elements<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    coordinates_along(n.x(0)?, n.axis(n.x(0)?, 0)?, n.x(1)?)
}

fn scatter<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, coordinates: &[Var<'g>]) -> Result<Var<'g>> {
    let combine = match n.text("reduction") {
        "add" => Combine::Add,
        "mul" => Combine::Multiply,
        "mean" => Combine::Mean,
        "max" => Combine::Max,
        "min" => Combine::Min,
        _ => Combine::Replace,
    };
    index::scatter(x, coordinates, n.x(2)?, combine)
}

fn scatter_listed<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, indices] = n.first()?;
    let coordinates = listed_coordinates(indices, 0)?;
    if !coordinates.is_empty() {
        return scatter(n, x, &coordinates);
    }
    // An empty list of coordinates addresses the whole tensor.
    let zeros = indices.new_zeros(&shape_from(indices, 1)?[..indices.ty().rank() - 1]);
    Ok(scatter(n, x.unsqueeze(0), &[zeros])?.squeeze(0))
}

fn top_k<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let x = n.x(0)?;
    let k = if n.int("k").is_some() { n.count("k")?.into() } else { n.size(1)? };
    index::sorted(x, n.axis(x, -1)?, &k, n.flag("largest", true))
}

fn update_cache<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [cache, update] = n.first()?;
    let axis = n.axis(cache, -2)?;
    shape_from(update, axis + 1)?;
    let mut coordinates: Vec<_> =
        (0..=axis).map(|own| along(update.indices_along(own as isize), own, axis + 1)).collect_dyn();
    let places = n.optional(2).map_or(coordinates[axis], |starts| coordinates[axis] + along(starts, 0, axis + 1));
    coordinates[axis] = if n.text("mode") == "circular" { places.modulo(cache.size_of_axis(axis)) } else { places };
    index::scatter(cache, &coordinates, update, Combine::Replace)
}

fn nonzero<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    Ok(match x.ty().rank() {
        0 => n.g().fill(crate::Type::new(crate::DType::I64, [Dim::from(0), index::true_positions(x).dim(0)]), 0.0),
        _ => n.g().stack(0, index::nonzero(x)),
    })
}

fn distinct<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 4]> {
    let x = n.x(0)?;
    let axis = n.int("axis").map(|_| n.axis(x, 0)).transpose()?;
    let order = if n.flag("sorted", true) { Order::Ascending } else { Order::FirstOccurrence };
    let Unique { values, first, inverse, counts } = unique(x, axis, order)?;
    Ok([values, first, inverse, counts])
}

fn compress<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = if n.int("axis").is_some() { n.x(0)? } else { n.x(0)?.reshaped(&[n.x(0)?.ty().count()]) };
    Ok(x.gather_along(n.axis(x, 0)?, index::true_positions(n.x(1)?)))
}

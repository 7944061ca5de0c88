//! `Reshape` and `Squeeze`, whose rules turn on whether a size is 0, 1 or -1.

use super::Node;
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::formats::build::assume::{count_of_ones, refuse_if};
use crate::formats::build::{Lengths, axes_of, item, layout, shape, size};
use crate::ir::{Applies, Dim, Var, sample_values};
use crate::tensor::DType;

pub(super) fn reshape<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [mut x, given] = n.first()?;
    let own = shape(x);
    // The size that a 0 stands for at each place.
    let copied = |axis: usize| own.get(axis).filter(|_| !n.flag("allowzero", false));
    // A size that depends on data is `None` here.
    let mut shape = n.known().sizes(given)?;
    let lengths = n.known().lengths();
    let count = x.ty().count();
    // The places whose size may be zero only in a run in which `x` is empty.
    let mut rarely_zero = Vec::new();
    for (axis, size) in shape.iter_mut().enumerate() {
        let Some(size) = size else { continue };
        if size.number() == Some(0) && !n.flag("allowzero", false) {
            *size = x.ty().dim(axis)?.clone();
        }
        if size.number().is_some() || own.get(axis) == Some(size) {
            continue;
        }
        match (n.known().specialized(size), copied(axis)) {
            (Some(-1), _) => {
                x = n.specialize(x, size, -1);
                *size = Dim::integer(-1);
            }
            (Some(0), Some(copy)) => {
                x = n.specialize(x, size, 0);
                *size = copy.clone();
            }
            (_, Some(copy)) if lengths.is_at_most(&1.into(), size) || copy.divide(size).is_some() => {}
            // A copy of a longer expression would grow with each further reshape.
            (_, Some(copy))
                if copy.is_plain()
                    && sample_values([size, &count]).any(|run| run.values[0] == 0 && run.values[1] > 0) =>
            {
                *size = size.clone() + lengths.less(size, &1.into()) * copy;
            }
            (_, Some(_)) => rarely_zero.push(axis),
            (_, None) => {}
        }
    }
    let message = "a size of 0 makes a Reshape keep the size of its input, which the import has not provided for";
    // A size that depends on data may be whatever makes the shape fit, so it counts as -1.
    let open: Vec<_> = shape.iter().map(|size| size.clone().unwrap_or(Dim::integer(-1))).collect_dyn();
    for &axis in &rarely_zero {
        x = refuse_if(x, &copies_a_size(&lengths, &open, &own, axis, &rarely_zero), message, vec![Applies::Always]);
    }
    if shape.contains(&None) {
        return Ok(x.reshaped(&computed_shape(n, x, given, &shape)));
    }
    layout::reshape(x, open.iter().map(|size| n.known().axis_length(n.g(), size)).collect_dyn())
}

/// Above zero in the runs in which ONNX would put another size at `axis`, and still find the right number of elements.
///
/// Taken literally, the shape has no elements then, so it fits only an empty tensor. The shape with the copy fits that
/// too if it has a -1 or another zero.
fn copies_a_size(lengths: &Lengths, shape: &[Dim], own: &[Dim], axis: usize, copying: &[usize]) -> Dim {
    let others =
        shape.iter().enumerate().filter(|(place, _)| *place != axis).map(|(place, size)| match size.number() {
            Some(-1) => Dim::from(0),
            _ if copying.contains(&place) => size.clone() + &own[place],
            _ => size.clone(),
        });
    let least = others.fold(Dim::ONE, |least, size| lengths.min(&least, &size));
    let is_zero = lengths.less(&(shape[axis].clone() + least), &1.into());
    is_zero * lengths.min(&own[axis], &1.into())
}

/// The shape if some sizes depend on data, and so are not `known`. A run then resolves their 0, and any -1.
fn computed_shape<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, given: Var<'g>, known: &[Option<Dim>]) -> Vec<Dim> {
    let g = n.g();
    let own: Vec<_> = shape(x).iter().map(|len| size(g, len)).collect_dyn();
    let list = given.cast(DType::I64).reshaped(&[known.len().into()]);
    let with_copies = |axis: usize| match &known[axis] {
        Some(known) => size(g, known),
        None => {
            let element = item(list.slice(0, axis..=axis));
            let copy = own.get(axis).filter(|_| !n.flag("allowzero", false));
            copy.map_or(element, |&copy| element.equal(0.0).select(copy, element))
        }
    };
    let sizes: Vec<_> = (0..known.len()).map(with_copies).collect_dyn();
    let product = |sizes: &[Var<'g>], least: f64| {
        sizes.iter().fold(size(g, &Dim::ONE), |product, &size| product * size.abs().maximum(least))
    };
    // Beside a size of 0, any size would fit a -1. ONNX Runtime then leaves out the zeros on both sides.
    let count = product(&sizes, 0.0).equal(0.0).select(product(&own, 1.0), product(&own, 0.0));
    let left_over = count / product(&sizes, 1.0);
    let resolved = |axis: usize| match &known[axis] {
        Some(size) if size.number() != Some(-1) => n.known().axis_length(g, size),
        _ => sizes[axis].equal(-1.0).select(left_over, sizes[axis]).to_size("size"),
    };
    (0..known.len()).map(resolved).collect_dyn()
}

pub(super) fn squeeze<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let shape = shape(x);
    // ONNX Runtime takes an empty list for none.
    if let Some(axes) = n.axes(1)?.filter(|axes| !axes.is_empty()) {
        return Ok(layout::squeeze(x, axes_of(shape.len(), &axes)?));
    }
    let is_one = |axis: &usize| n.known().assumed_value(&shape[*axis]) == 1;
    let (dropped, kept): (Vec<_>, Vec<_>) = (0..shape.len()).partition(is_one);
    let violation = count_of_ones(kept.iter().map(|&axis| &shape[axis]));
    let name = n.outputs.first().map_or("", String::as_str);
    let not_ones = Dim::from(dropped.len()) - count_of_ones(dropped.iter().map(|&axis| &shape[axis]));
    let message =
        format!("the Squeeze that gives `{name}` names no axes, and in this run would keep one more of {}", x.ty());
    let x = refuse_if(x, &not_ones, &message, vec![Applies::Always]);
    let message =
        format!("the Squeeze that gives `{name}` names no axes, and in this run would drop one more of {}", x.ty());
    let scopes = if violation.number().is_none() { n.where_rank_matters() } else { Vec::new() };
    Ok(refuse_if(layout::squeeze(x, dropped), &violation, &message, scopes))
}

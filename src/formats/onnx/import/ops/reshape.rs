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
    let Some(mut shape) = n.known().sizes(given)?.into_iter().collect_dyn::<Option<Vec<_>>>() else {
        return Ok(x.reshaped(&computed_shape(n, x, given)?));
    };
    let lengths = n.known().lengths();
    let count = x.ty().count();
    // The places whose size may be zero only in a run in which `x` is empty.
    let mut rarely_zero = Vec::new();
    for (axis, size) in shape.iter_mut().enumerate() {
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
    for &axis in &rarely_zero {
        x = refuse_if(x, &copies_a_size(&lengths, &shape, &own, axis, &rarely_zero), message, vec![Applies::Always]);
    }
    layout::reshape(x, shape.iter().map(|size| n.known().axis_length(n.g(), size)).collect_dyn())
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

/// The shape if a part of it depends on data. A run then resolves its 0 and -1 too.
fn computed_shape<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, given: Var<'g>) -> Result<Vec<Dim>> {
    let g = n.g();
    let own = shape(x);
    let known = n.known().sizes(given)?;
    let list = given.cast(DType::I64).reshaped(&[known.len().into()]);
    let with_copies = |axis: usize| {
        let element = known[axis].as_ref().map_or_else(|| item(list.slice(0, axis..=axis)), |it| size(g, it));
        let copy = own.get(axis).filter(|_| !n.flag("allowzero", false));
        copy.map_or(element, |copy| element.equal(0.0).select(size(g, copy), element))
    };
    let sizes: Vec<_> = (0..known.len()).map(with_copies).collect_dyn();
    let product = sizes.iter().fold(size(g, &Dim::ONE), |product, &size| product * size.abs());
    let left_over = size(g, &x.ty().count()) / product.maximum(1.0);
    let resolved = |axis: usize| match &known[axis] {
        // A symbolic size stays what it is, so that a batch keeps its name. If it is 0 after all, the run fails.
        Some(size) if size.number().is_none_or(|number| number > 0) => size.clone(),
        Some(size) if size.number() == Some(0) => n.known().shape(sizes[axis]).remove(0),
        _ => sizes[axis].equal(-1.0).select(left_over, sizes[axis]).to_size("size"),
    };
    Ok((0..known.len()).map(resolved).collect_dyn())
}

pub(super) fn squeeze<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let shape = shape(x);
    // ONNX Runtime takes an empty list for none.
    if let Some(axes) = n.axes(1)?.filter(|axes| !axes.is_empty()) {
        return Ok(layout::squeeze(x, axes_of(shape.len(), &axes)?));
    }
    let is_one = |axis: &usize| shape[*axis].is_one() || n.known().specialized(&shape[*axis]) == Some(1);
    let (dropped, kept): (Vec<_>, Vec<_>) = (0..shape.len()).partition(is_one);
    let violation = count_of_ones(kept.iter().map(|&axis| &shape[axis]));
    let name = n.outputs.first().map_or("", String::as_str);
    let message =
        format!("the Squeeze that gives `{name}` names no axes, and in this run would drop one more of {}", x.ty());
    let scopes = if violation.number().is_none() { n.where_rank_matters() } else { Vec::new() };
    Ok(refuse_if(layout::squeeze(x, dropped), &violation, &message, scopes))
}

//! Convolution and pooling.

use super::Node;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::index::{self, Combine};
use crate::formats::build::layout;
use crate::formats::build::pad::{self, Border};
use crate::formats::build::reduce::ReductionAxes;
use crate::formats::build::window::{self, Margins, Pool, with_bias};
use crate::formats::build::{self, along, count, iota, shape_from, size};
use crate::ir::ops::{Reduction, WindowAxis};
use crate::ir::{Dim, Var};
use crate::tensor::Scalar;

table! { n;
    Conv "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides group" => with_bias(conv(n, n.x(0)?, n.x(1)?)?, n.optional(2));
    ConvTranspose "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides group output_padding output_shape" => with_bias(conv_transpose(n)?, n.optional(2));
    CausalConvWithState "activation=none|silu|swish dilation" => n.widened(causal_conv)?;
    MaxPool "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides ceil_mode storage_order" => max_pool(n)?;
    AveragePool "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides ceil_mode count_include_pad" => n.widened(average_pool)?;
    LpPool "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides ceil_mode p" => n.widened(norm_pool)?;
    GlobalAveragePool "" => globally(n)?.mean(n.x(0)?);
    GlobalMaxPool "" => globally(n)?.max(n.x(0)?);
    GlobalLpPool "p" => globally(n)?.norm(n.x(0)?, p(n));
    MaxUnpool "kernel_shape pads strides" => unpool(n)?;
    Col2Im "dilations pads strides" => fold(n)?;
}

fn p(n: &Node<'_, '_, '_>) -> f64 {
    n.int("p").unwrap_or(2) as f64
}

fn groups(n: &Node<'_, '_, '_>) -> Result<usize> {
    count(n.int("group").unwrap_or(1))
}

fn globally(n: &Node<'_, '_, '_>) -> Result<ReductionAxes> {
    ReductionAxes::new(n.x(0)?, Some(&Vec::from_iter(2..n.x(0)?.ty().rank() as i64)), true)
}

/// The window that the attributes describe, with the padding of `pads` and none of `auto_pad`.
pub(super) fn declared_window(n: &Node<'_, '_, '_>, sizes: &[usize]) -> Result<Vec<WindowAxis>> {
    let (pads, kernel) = (n.counts("pads")?, n.counts("kernel_shape")?);
    ensure!(kernel.is_empty() || kernel == sizes, Format, "`kernel_shape` is {kernel:?}, but the weight has {sizes:?}");
    let (before, after) = pads.split_at(pads.len() / 2);
    window::window_axes(sizes, [&n.counts("strides")?, &n.counts("dilations")?, before, after])
}

/// The window over `x` with its automatic padding. What of that depends on an open size is among the margins.
fn window_over(n: &Node<'_, '_, '_>, x: Var<'_>, sizes: &[usize]) -> Result<(Vec<WindowAxis>, Margins)> {
    let mut window_axes = declared_window(n, sizes)?;
    let margins = match n.text("auto_pad").strip_prefix("SAME_") {
        Some(side) => window::pad_to_same(x, &mut window_axes, side == "UPPER")?,
        None => Margins::default(),
    };
    Ok((window_axes, margins))
}

pub(super) fn conv<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, w: Var<'g>) -> Result<Var<'g>> {
    let (window_axes, margins) = window_over(n, x, &window::window_of(w)?)?;
    window::conv(margins.around(x, Scalar::Int(0))?, w, window_axes, groups(n)?)
}

fn conv_transpose<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, w] = n.first()?;
    let window_axes = declared_window(n, &window::window_of(w)?)?;
    let extra = n.counts("output_padding")?;
    let wanted = n.counts("output_shape")?;
    let wanted = &wanted[wanted.len().saturating_sub(window_axes.len())..];
    let auto = n.text("auto_pad");
    // What is cut from each end of an axis of the unpadded result. With a wanted size, that is what it has to spare.
    let cuts = |(axis, window_axis): (usize, &WindowAxis)| {
        let size = x.dim(axis as isize + 2);
        let extra = extra.get(axis).copied().unwrap_or(0);
        let wanted = wanted
            .get(axis)
            .map(|&size| Dim::from(size))
            .or(auto.starts_with("SAME").then(|| size.clone() * window_axis.stride));
        let Some(wanted) = wanted else {
            return Ok([window_axis.padding[0].into(), Dim::from(window_axis.padding[1]) - extra]);
        };
        let spare = window::spread_size(&size, window_axis) - wanted;
        let total = n.required("output_shape", (spare.clone() + extra).number())?.max(0) as usize;
        let before = if auto == "SAME_UPPER" { total / 2 } else { total.div_ceil(2) };
        Ok([before.into(), spare - before])
    };
    window::conv_transpose(
        x,
        w,
        &window_axes,
        groups(n)?,
        window_axes.iter().enumerate().map(cuts).collect_dyn::<Result<_>>()?,
    )
}

fn causal_conv<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let [x, w] = n.first()?;
    let [_, channels, len] = build::exact_shape(x)?;
    let sizes = window::window_of(w)?;
    // With one step of padding, the window also fits if there are no new steps.
    let window_axes = window::window_axes(&sizes, [&[], &[count(n.int("dilation").unwrap_or(1))?], &[], &[1]])?;
    let past = Dim::from(window_axes[0].extent()) - 1;
    let whole = match n.optional(3) {
        Some(state) => n.g().concat(2, [state, x]),
        None => pad::pad(x, 2, [past.clone(), 0.into()], Border::Constant(x.new_zeros([0usize; 0])))?,
    };
    let y = window::conv(whole, w, window_axes, build::fixed(&channels)?)?;
    let y = with_bias(layout::narrow(y, 2, &0.into(), &len), n.optional(2));
    Ok([
        if matches!(n.text("activation"), "silu" | "swish") { y.silu() } else { y },
        layout::narrow(whole, 2, &len, &past),
    ])
}

fn pool(n: &Node<'_, '_, '_>) -> Result<(Pool, Margins)> {
    let is_automatic = !matches!(n.text("auto_pad"), "" | "NOTSET");
    let (window_axes, margins) = window_over(n, n.x(0)?, &n.counts("kernel_shape")?)?;
    Ok((Pool { window_axes, rounds_up: n.flag("ceil_mode", false) && !is_automatic }, margins))
}

fn average_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let (pool, margins) = pool(n)?;
    let counts_padding = n.flag("count_include_pad", false);
    let mean = |x: Var<'g>| pool.mean(margins.around(x, Scalar::Int(0))?, counts_padding);
    if counts_padding || margins.is_empty() {
        return mean(x);
    }
    let ones = x.new_full([&[Dim::ONE; 2], &shape_from(x, 2)?[2..]].concat(), 1.0);
    Ok(mean(x)? / mean(ones)?)
}

fn norm_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let (pool, margins) = pool(n)?;
    Ok(pool.sum(margins.around(n.x(0)?.abs().pow(p(n)), Scalar::Int(0))?).pow(p(n).recip()))
}

fn max_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let x = n.x(0)?;
    let (pool, margins) = pool(n)?;
    let shape = shape_from(x, 2)?;
    let order: Vec<_> = if n.flag("storage_order", false) {
        [0, 1].into_iter().chain((2..shape.len()).rev()).collect_dyn()
    } else {
        (0..shape.len()).collect_dyn()
    };
    let positions =
        iota(n.g(), &x.ty().count()).reshaped(&order.iter().map(|&axis| shape[axis].clone()).collect_dyn::<Vec<_>>());
    let x = margins.around(x, Reduction::Max.identity(x.dtype()))?;
    Ok([pool.max(x), pool.label_of_max(x, margins.around(positions.permuted(order), Scalar::Int(0))?)])
}

/// The indices are into the shape that the window implies, whose ends a given one pads.
fn unpool<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, indices] = n.first()?;
    let window_axes = declared_window(n, &n.counts("kernel_shape")?)?;
    let mut shape = shape_from(x, 2 + window_axes.len())?;
    for (size, window_axis) in shape[2..].iter_mut().zip(&window_axes) {
        *size = window::spread_size(size, window_axis) - window_axis.padding[0] - window_axis.padding[1];
    }
    let y = index::scatter(x.new_zeros([Dim::product(&shape)]), &[indices], x, Combine::Replace)?.reshaped(&shape);
    let wanted = if n.optional(2).is_some() { n.sizes(2)? } else { Vec::new() };
    let zero = Border::Constant(x.new_zeros([0usize; 0]));
    wanted
        .into_iter()
        .zip(&shape)
        .enumerate()
        .try_fold(y, |y, (axis, (wanted, own))| pad::pad(y, axis, [0.into(), wanted - own], zero))
}

/// Adds `[batch, channels · taps, places]` onto an image.
fn fold<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let g = n.g();
    let x = n.x(0)?;
    let image = n.sizes(1)?;
    let window_axes = declared_window(n, &build::counts(&n.required("block_shape", n.integers(2)?)?)?)?;
    let [batch, rows, places] = build::exact_shape(x)?;
    let axes = window_axes.len();
    ensure!(image.len() == axes, Format, "the image and the block differ in their axes");
    let mut positions = g.fill("i64[]", 0.0);
    let mut padded = Vec::new();
    for (axis, (len, window_axis)) in image.iter().zip(&window_axes).enumerate() {
        let taps = along(iota(g, &window_axis.size.into()) * window_axis.dilation as f64, axis, 2 * axes);
        padded.push(len.clone() + window_axis.padding[0] + window_axis.padding[1]);
        positions = positions * size(g, &padded[axis])
            + taps
            + along(iota(g, &window_axis.positions(len)) * window_axis.stride as f64, axes + axis, 2 * axes);
    }
    let taps = window_axes.iter().map(|window_axis| window_axis.size).product();
    let channels = rows.quotient(taps);
    let terms = places * taps;
    let updates = x.reshaped(&[batch.clone() * &channels, terms.clone()]).t();
    let sums = index::scatter(
        x.new_zeros([Dim::product(&padded), batch.clone() * &channels]),
        &[positions.reshaped(&[terms])],
        updates,
        Combine::Add,
    )?;
    let whole = sums.t().reshaped(&[vec![batch, channels], padded].concat());
    Ok((0..axes).fold(whole, |y, axis| layout::narrow(y, axis + 2, &window_axes[axis].padding[0].into(), &image[axis])))
}

//! Convolution, pooling and interpolation.

use super::Node;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::resample::{self, Alignment, Filter, Outside, Resize, Rounding, Scaling};
use crate::formats::build::window::{self, Pool, adaptive_argmax, adaptive_pool, with_bias};
use crate::formats::build::{fixed, iota, shape_from};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n;
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution" "weight bias stride padding dilation groups transposed output_padding" => batched(n, conv)?;
    "max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices" "kernel_size stride padding dilation ceil_mode" => batched(n, max_pool)?;
    "avg_pool1d avg_pool2d avg_pool3d" "kernel_size stride padding ceil_mode count_include_pad divisor_override" => batched(n, average_pool)?;
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d" "output_size" => adaptive(n)?;
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa" "output_size align_corners scale_factors scales scales_d scales_h scales_w" => resize(n)?;
    "grid_sampler grid_sampler_2d grid_sampler_3d" "grid interpolation_mode padding_mode align_corners" => grid_sample(n)?;
    "affine_grid_generator" "theta size align_corners" => resample::affine_grid(n.x()?, n.sizes("size").get(2..).unwrap_or_default(), n.flag("align_corners", false))?;
}

/// Applies an op for batches to the first argument, which may be a single item.
fn batched<'g>(
    n: &Node<'_, '_, 'g>,
    op: fn(&Node<'_, '_, 'g>, Var<'g>) -> Result<Vec<Var<'g>>>,
) -> Result<Vec<Var<'g>>> {
    let x = n.y()?;
    if n.spatial_axes().is_none_or(|axes| x.ty().rank() != axes + 1) {
        return op(n, x);
    }
    Ok(op(n, x.unsqueeze(0))?.into_iter().map(|y| y.squeeze(0)).collect_dyn())
}

fn conv<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<Vec<Var<'g>>> {
    let w = n.value("weight")?;
    let groups = n.count("groups", 1)?;
    let padding = if n.text("padding").is_empty() { n.counts("padding")? } else { Vec::new() };
    let mut window_axes = window::window_axes(
        &window::window_of(w)?,
        [&n.counts("stride")?, &n.counts("dilation")?, &padding, &padding],
    )?;
    if n.text("padding") == "same" {
        window::pad_to_same(x, &mut window_axes, true)?;
    }
    let y = if n.flag("transposed", n.is("transpose")) {
        let extra = n.counts("output_padding")?;
        let extra = |axis: usize| extra.get(axis).or(extra.first()).copied().unwrap_or(0);
        let cuts = window_axes
            .iter()
            .enumerate()
            .map(|(axis, it)| [it.padding[0].into(), Dim::from(it.padding[1]) - extra(axis)]);
        window::conv_transpose(x, w, &window_axes, groups, cuts.collect_dyn())?
    } else {
        window::conv(x, w, window_axes, groups)?
    };
    Ok(vec![with_bias(y, n.has("bias").then(|| n.value("bias")).transpose()?)])
}

fn pool(n: &Node<'_, '_, '_>) -> Result<Pool> {
    let sizes = n.counts("kernel_size")?;
    let strides = n.counts("stride")?;
    let padding = n.counts("padding")?;
    let sizes = if sizes.len() == 1 { sizes.repeat(n.spatial_axes().unwrap_or(1)) } else { sizes };
    let window_axes = window::window_axes(
        &sizes,
        [if strides.is_empty() { &sizes } else { &strides }, &n.counts("dilation")?, &padding, &padding],
    )?;
    Ok(Pool { window_axes, rounds_up: n.flag("ceil_mode", false) })
}

/// With the position of each maximum in its channel.
fn max_pool<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<Vec<Var<'g>>> {
    let pool = pool(n)?;
    let spatial = &shape_from(x, 2)?[2..];
    let indices = n.is("indices").then(|| pool.label_of_max(x, iota(n.g(), &Dim::product(spatial)).reshaped(spatial)));
    Ok([pool.max(x)].into_iter().chain(indices).collect_dyn())
}

fn average_pool<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<Vec<Var<'g>>> {
    Ok(vec![match n.real("divisor_override") {
        Some(divisor) => pool(n)?.sum(x) / divisor,
        None => pool(n)?.mean(x, n.flag("count_include_pad", true))?,
    }])
}

/// Maxima come with their positions in their channel.
fn adaptive<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let x = n.y()?;
    let sizes = n.sizes("output_size");
    let sizes = if let [only] = &sizes[..] { vec![only.clone(); n.spatial_axes().unwrap_or(1)] } else { sizes };
    let first = shape_from(x, sizes.len())?.len() - sizes.len();
    if !n.is("max") && sizes.iter().all(Dim::is_one) {
        return Ok(vec![x.mean_axes((first..first + sizes.len()).collect_dyn(), true)]);
    }
    let pooled = sizes.iter().zip(first..).try_fold(x, |x, (len, axis)| adaptive_pool(x, axis, len, n.is("max")))?;
    Ok(if n.is("max") { vec![pooled, adaptive_argmax(x, &sizes)?] } else { vec![pooled] })
}

fn resize<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let aligns = n.flag("align_corners", false);
    let antialiases = n.is("_aa");
    let scales =
        ["scale_factors", "scales", "scales_d", "scales_h", "scales_w"].into_iter().flat_map(|name| n.numbers(name));
    let (scales, sizes, axes): (Vec<_>, _, _) =
        (scales.map(|it| it.real()).collect_dyn(), n.sizes("output_size"), shape_from(x, 3)?.len() - 2);
    let fits =
        [sizes.len(), scales.len()].iter().all(|&given| given == 0 || given == axes) && sizes.len() + scales.len() > 0;
    ensure!(fits, Format, "needs a size or a scale for each of {axes} axes");
    // With antialiasing, `align_corners` changes only the scale, and the outer edges still line up at the start.
    let edges = if aligns && !antialiases { Alignment::Corners } else { Alignment::Edges };
    let (filter, alignment) = match () {
        () if n.is("nearest") => {
            (Filter::Nearest(Rounding::Down), if n.is("exact") { Alignment::Shifted } else { Alignment::Starts })
        }
        () if n.is("cubic") => (Filter::Cubic(if antialiases { -0.5 } else { -0.75 }), edges),
        () => (Filter::Linear, edges),
    };
    let new_size = |axis: usize| {
        sizes.get(axis).cloned().map_or_else(|| resample::scaled_size(x, axis + 2, scales[axis], DType::F64), Ok)
    };
    let sizes = (0..axes).map(new_size).collect_dyn::<Result<Vec<_>>>()?;
    let is_small = n.is("nearest") && is_small_image(&sizes);
    let precision = if x.dtype() == DType::F64 && !is_small { DType::F64 } else { DType::F32 };
    let excludes_outside = antialiases;
    let resize = Resize { scaling: Scaling::Multiply, precision, filter, alignment, antialiases, excludes_outside };
    // Bytes are rounded after each axis, so for them it matters that PyTorch starts with the last.
    let changes: Vec<_> = (2..).zip(&sizes).map(|(axis, len)| [x.dim(axis), len.clone()]).collect_dyn();
    let order = if x.dtype().is_float() { resample::order_of_axes(&changes) } else { (0..axes).rev().collect_dyn() };
    order.into_iter().try_fold(x, |x, axis| {
        let (old, len) = (x.dim(axis as isize + 2), &sizes[axis]);
        let is_copied = *len == old && (aligns || antialiases || n.is("linear"));
        let is_repeated = is_small && !n.is("exact") && (*len == old || *len == old.clone() * 2);
        let scale = match (is_copied || is_repeated, aligns, antialiases) {
            (false, true, true) => Some(scale_between_corners(&old, len)?),
            (false, false, _) => scales.get(axis).copied(),
            _ => None,
        };
        resize.axis(x, axis + 2, len, scale)
    })
}

/// Whether PyTorch makes a result of these sizes with its other kernel for nearest interpolation. That one always
/// computes in f32, and unless it is exact, it ignores the scale of an axis that keeps or doubles its size.
fn is_small_image(sizes: &[Dim]) -> bool {
    matches!(sizes, [height, width] if (height.clone() + width).fixed().is_some_and(|sum| sum <= 128))
}

/// The ratio of the distances from the first element to the last. For one new element it is infinite, which puts that
/// element at the start.
fn scale_between_corners(old: &Dim, new: &Dim) -> Result<f64> {
    let gaps = |len| {
        fixed(len).map(|len| len as f64 - 1.0).map_err(|error| error.context("antialiasing with `align_corners`"))
    };
    Ok(if new.is_one() { f64::INFINITY } else { gaps(new)? / gaps(old)? })
}

fn grid_sample<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let filter = [Filter::Linear, Filter::Nearest(Rounding::HalfEven), Filter::Cubic(-0.75)]
        .get(n.count("interpolation_mode", 0)?);
    let outside = [Outside::Zeros, Outside::Border, Outside::Reflection].get(n.count("padding_mode", 0)?);
    let (&filter, &outside) = n.required("interpolation_mode", filter.zip(outside))?;
    resample::grid_sample(n.x()?, n.tensor("grid")?, filter, outside, n.flag("align_corners", false))
}

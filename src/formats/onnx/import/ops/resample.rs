//! Interpolation.

use super::Node;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::resample::{self, Alignment, Filter, Outside, Resize, Rounding, Scale, Scaling};
use crate::formats::build::{axes_of, item, size};
use crate::ir::{Dim, Var};
use crate::tensor::{DType, Scalar};

table! { n;
    Resize "antialias axes cubic_coeff_a exclude_outside extrapolation_value mode=nearest|linear|cubic
        nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil keep_aspect_ratio_policy=stretch|not_larger|not_smaller
        coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|\
        tf_half_pixel_for_nn|tf_crop_and_resize" => resize(n)?;
    GridSample "align_corners mode=linear|bilinear|nearest|cubic|bicubic padding_mode=zeros|border|reflection" => grid_sample(n)?;
    AffineGrid "align_corners" => resample::affine_grid(n.x(0)?, n.sizes(1)?.get(2..).unwrap_or_default(), n.flag("align_corners", false))?;
}

/// An input that may also be left out by being empty.
fn given<'g>(n: &Node<'_, '_, 'g>, index: usize) -> Option<Var<'g>> {
    n.optional(index).filter(|var| var.ty().count().fixed() != Some(0))
}

fn reals(n: &Node<'_, '_, '_>, index: usize) -> Result<Vec<f64>> {
    Ok(given(n, index)
        .map(|var| n.known().numbers(var))
        .transpose()?
        .into_iter()
        .flatten()
        .map(Scalar::real)
        .collect_dyn())
}

/// The new size of each axis, and its scale.
fn targets<'g>(n: &Node<'_, '_, 'g>, axes: &[usize]) -> Result<Vec<(Dim, Scale<'g>)>> {
    let x = n.x(0)?;
    let length = |axis: usize| size(n.g(), &x.dim(axis as isize)).cast(DType::F32);
    if given(n, 3).is_none() {
        let scales = given(n, 2).ok_or_else(|| error!(Format, "it has neither scales nor sizes"))?;
        let target = |(index, &axis): (usize, &usize)| {
            let scale = item(scales.conform(&[axes.len().into()], "Resize").slice(0, index..=index));
            Ok(match n.known().numbers(scale).ok().and_then(|known| known.first().map(|it| it.real())) {
                Some(scale) => (resample::scaled_size(x, axis, scale, DType::F32)?, Scale::Fixed(scale)),
                None => ((length(axis) * scale.cast(DType::F32)).to_size("resized"), Scale::Computed(scale)),
            })
        };
        return axes.iter().enumerate().map(target).collect_dyn();
    }
    let sizes = n.sizes(3)?;
    let policy = n.text("keep_aspect_ratio_policy");
    if matches!(policy, "" | "stretch") {
        return Ok(sizes.into_iter().map(|size| (size, Scale::Ratio)).collect_dyn());
    }
    let ratios = sizes.iter().zip(axes).map(|(new, &axis)| size(n.g(), new).cast(DType::F32) / length(axis));
    let scale = ratios.reduce(if policy == "not_larger" { Var::minimum } else { Var::maximum });
    let scale = scale.ok_or_else(|| error!(Format, "it has no axis to resize"))?;
    let fixed = n.known().constant(scale).and_then(|scale| Some(Scale::Fixed(scale.scalars().next()?.real())));
    let new_size = |axis: usize| n.known().shape((length(axis) * scale + 0.5).floor()).remove(0);
    Ok(axes.iter().map(|&axis| (new_size(axis), fixed.unwrap_or(Scale::Computed(scale)))).collect_dyn())
}

fn resize<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let axes =
        n.ints("axes").map_or_else(|| Ok((0..x.ty().rank()).collect_dyn()), |axes| axes_of(x.ty().rank(), axes))?;
    let targets = targets(n, &axes)?;
    let mode = n.text("coordinate_transformation_mode");
    let region = if mode == "tf_crop_and_resize" { reals(n, 1)? } else { vec![0.0; 2 * axes.len()] };
    ensure!(
        targets.len() == axes.len() && region.len() == 2 * axes.len(),
        Format,
        "needs a scale or size for each of {} axes",
        axes.len()
    );
    let filter = match (n.text("mode"), n.text("nearest_mode")) {
        ("linear", _) => Filter::Linear,
        ("cubic", _) => Filter::Cubic(n.float("cubic_coeff_a").unwrap_or(-0.75)),
        (_, "floor") => Filter::Nearest(Rounding::Down),
        (_, "ceil") => Filter::Nearest(Rounding::Up),
        (_, "round_prefer_ceil") => Filter::Nearest(Rounding::HalfUp),
        _ => Filter::Nearest(Rounding::HalfDown),
    };
    // Integers are interpolated as floats, and rounded only after the last axis.
    let is_rounded = x.dtype().is_integer() && !matches!(filter, Filter::Nearest(_));
    let start = if is_rounded { x.cast(DType::F64) } else { x };
    let sizes: Vec<_> = axes.iter().zip(&targets).map(|(&axis, it)| [x.dim(axis as isize), it.0.clone()]).collect_dyn();
    let resized = resample::order_of_axes(&sizes).into_iter().try_fold(start, |x, index| {
        let (len, scale) = &targets[index];
        // Scaling 4 elements by 0.6 aligns the corners of 2.4 elements in ONNX's own cases, and of 2 in runtimes.
        let old = x.dim(axes[index] as isize).fixed().filter(|_| mode == "align_corners");
        let is_disputed =
            matches!((old, *scale), (Some(old), Scale::Fixed(scale @ ..1.0)) if (old as f32 * scale as f32).fract() != 0.0);
        ensure!(!is_disputed, Unsupported, "`align_corners` is ambiguous when it shrinks to no whole size; give sizes");
        let alignment = match mode {
            "asymmetric" => Alignment::Starts,
            "align_corners" => Alignment::Corners,
            "pytorch_half_pixel" => Alignment::EdgesOrFirst,
            "half_pixel_symmetric" => Alignment::Middles,
            "tf_half_pixel_for_nn" => Alignment::Shifted,
            "tf_crop_and_resize" => Alignment::Cropped(
                [region[index], region[index + axes.len()]],
                n.float("extrapolation_value").unwrap_or(0.0),
            ),
            _ => Alignment::Edges,
        };
        let resize = Resize {
            scaling: Scaling::Divide,
            precision: DType::F32,
            filter,
            alignment,
            antialiases: n.flag("antialias", false),
            excludes_outside: n.flag("exclude_outside", false),
        };
        resize.axis(x, axes[index], len, *scale)
    })?;
    Ok(if is_rounded { resized.round().cast(x.dtype()) } else { resized })
}

fn grid_sample<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let filter = match n.text("mode") {
        "nearest" => Filter::Nearest(Rounding::HalfEven),
        "cubic" | "bicubic" => Filter::Cubic(-0.75),
        _ => Filter::Linear,
    };
    let outside = match n.text("padding_mode") {
        "border" => Outside::Border,
        "reflection" => Outside::Reflection,
        _ => Outside::Zeros,
    };
    resample::grid_sample(n.x(0)?, n.x(1)?, filter, outside, n.flag("align_corners", false))
}

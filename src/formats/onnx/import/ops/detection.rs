//! The ops of object detectors.

use super::Node;
use crate::error::{Result, ensure, error};
use crate::formats::build::deform::DeformConv;
use crate::formats::build::roi::{Regions, Sampling};
use crate::formats::build::{count, exact_shape, window};
use crate::ir::Var;

table! { n;
    RoiAlign "mode=avg|max coordinate_transformation_mode=half_pixel|output_half_pixel output_height output_width sampling_ratio spatial_scale" => roi_align(n)?;
    MaxRoiPool "pooled_shape spatial_scale" => roi_pool(n)?;
    DeformConv "dilations group kernel_shape offset_group pads strides" => deform_conv(n)?;
}

fn spatial_scale(n: &Node<'_, '_, '_>) -> f64 {
    n.float("spatial_scale").unwrap_or(1.0)
}

fn roi_align<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, boxes, images] = n.first()?;
    let [rows, columns] = ["output_height", "output_width"].map(|name| count(n.int(name).unwrap_or(1)));
    let sampling = Sampling {
        ratio: count(n.int("sampling_ratio").unwrap_or(0))?,
        is_half_pixel: match n.text("coordinate_transformation_mode") {
            "" => n.opset() >= 16,
            mode => mode == "half_pixel",
        },
        takes_max: n.text("mode") == "max",
    };
    Regions { boxes, images, scale: spatial_scale(n), bins: [rows?, columns?] }.align(x, sampling)
}

/// Each region is the index of its image, followed by its box.
fn roi_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, regions] = n.first()?;
    exact_shape::<2>(regions)?;
    let regions = regions.conform_axis(1, &5.into(), "regions");
    let bins =
        n.counts("pooled_shape")?.try_into().map_err(|_| error!(Format, "`pooled_shape` must have two sizes"))?;
    Regions { boxes: regions.slice(1, 1..), images: regions.slice(1, ..1).squeeze(1), scale: spatial_scale(n), bins }
        .max_pool(x)
}

fn deform_conv<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, weight, offsets] = n.first()?;
    let (sizes, kernel, pads) = (window::window_of(weight)?, n.counts("kernel_shape")?, n.counts("pads")?);
    ensure!(kernel.is_empty() || kernel == sizes, Format, "`kernel_shape` is {kernel:?}, but the weight has {sizes:?}");
    let (before, after) = pads.split_at(pads.len() / 2);
    let conv = DeformConv {
        weight,
        offsets,
        bias: n.optional(3),
        mask: n.optional(4),
        window_axes: window::window_axes(&sizes, [&n.counts("strides")?, &n.counts("dilations")?, before, after])?,
        groups: count(n.int("group").unwrap_or(1))?,
        offset_groups: count(n.int("offset_group").unwrap_or(1))?,
    };
    conv.apply(x)
}

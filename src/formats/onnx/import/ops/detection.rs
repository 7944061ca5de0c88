//! The ops of object detectors.

use super::Node;
use super::window::declared_window;
use crate::error::{Result, error};
use crate::formats::build::deform::DeformConv;
use crate::formats::build::roi::{Regions, Sampling};
use crate::formats::build::suppression::{Criteria, non_max_suppression};
use crate::formats::build::{count, exact_shape, item, size, window};
use crate::ir::Var;

table! { n;
    RoiAlign "mode=avg|max coordinate_transformation_mode=half_pixel|output_half_pixel output_height output_width sampling_ratio spatial_scale" => roi_align(n)?;
    MaxRoiPool "pooled_shape spatial_scale" => roi_pool(n)?;
    NonMaxSuppression "center_point_box" => suppress(n)?;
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

/// A box is two opposite corners, or its centre and its size. Without a limit, no box is chosen.
fn suppress<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let g = n.g();
    let [boxes, scores] = n.first()?;
    exact_shape::<3>(boxes)?;
    let [first, second] = boxes.conform_axis(2, &4.into(), "boxes").split(2);
    let corners = match n.flag("center_point_box", false) {
        true => [first - second / 2.0, first + second / 2.0],
        false => [first.minimum(second), first.maximum(second)],
    };
    // Exporters write "no limit" as the greatest integer, which is too large for a size.
    let [_, _, len] = exact_shape(scores)?;
    let limit = n.optional(2).map_or(g.fill("i64[]", 0.0), item);
    let is_unlimited =
        n.known().constant(limit).is_some_and(|it| it.scalars().all(|it| it.real() >= f64::from(i32::MAX)));
    let limit = (!is_unlimited).then(|| n.known().shape(limit.maximum(0.0).minimum(size(g, &len))).remove(0));
    let criteria = Criteria { overlap: n.optional(3).unwrap_or_else(|| g.fill([], 0.0)), score: n.optional(4), limit };
    Ok(g.stack(1, non_max_suppression(g.concat(2, corners), scores, criteria)?))
}

fn deform_conv<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, weight, offsets] = n.first()?;
    let window_axes = declared_window(n, &window::window_of(weight)?)?;
    let conv = DeformConv {
        weight,
        offsets,
        bias: n.optional(3),
        mask: n.optional(4),
        window_axes,
        groups: count(n.int("group").unwrap_or(1))?,
        offset_groups: count(n.int("offset_group").unwrap_or(1))?,
    };
    conv.apply(x)
}

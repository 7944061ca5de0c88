//! The operators of `torchvision`.

use super::Node;
use crate::error::Result;
use crate::formats::build::deform::DeformConv;
use crate::formats::build::roi::{Regions, Sampling};
use crate::formats::build::suppression::{Criteria, non_max_suppression};
use crate::formats::build::window::{window_axes, window_of};
use crate::formats::build::{self, exact_shape};
use crate::ir::{Dim, Var};

table! { n;
    "torchvision.nms.default" "dets scores iou_threshold" => suppress(n)?;
    // Loading the library asks for this. The graph has the answer as a constant.
    "torchvision._cuda_version.default" "" => super::control::nothing(n);
    "torchvision.roi_align.default" "rois spatial_scale pooled_height pooled_width sampling_ratio aligned" => align(n)?;
    "torchvision.roi_pool.default" "rois spatial_scale pooled_height pooled_width" => regions(n)?.max_pool(n.x()?)?;
    "torchvision.deform_conv2d.default" "weight offset mask bias stride_h stride_w pad_h pad_w dilation_h dilation_w groups offset_groups use_mask" => deform(n)?;
}

/// The indices of the boxes that are kept, from the best down.
fn suppress<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let boxes = n.x()?;
    let [count, _] = exact_shape(boxes)?;
    let scores = n.tensor("scores")?.reshaped(&[Dim::ONE, Dim::ONE, count]);
    let criteria = Criteria { overlap: n.tensor("iou_threshold")?, score: None, limit: None };
    Ok(non_max_suppression(boxes.unsqueeze(0), scores, criteria)?[2])
}

/// Each row of `rois` has the index of an image and then a box. As in `torchvision`, the boxes get no gradient.
fn regions<'g>(n: &Node<'_, '_, 'g>) -> Result<Regions<'g>> {
    let rois = n.tensor("rois")?.stop_gradient();
    exact_shape::<2>(rois)?;
    Ok(Regions {
        boxes: rois.slice(1, 1..),
        images: rois.slice(1, ..1).squeeze(1),
        scale: n.real("spatial_scale").unwrap_or(1.0),
        bins: [n.count("pooled_height", 1)?, n.count("pooled_width", 1)?],
    })
}

fn align<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let ratio = build::count(n.int("sampling_ratio").unwrap_or(0).max(0))?;
    regions(n)?.align(n.x()?, Sampling { ratio, is_half_pixel: n.flag("aligned", false), takes_max: false })
}

fn deform<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let weight = n.tensor("weight")?;
    let both = |name: &str| build::counts(&[n.ints(&format!("{name}_h")), n.ints(&format!("{name}_w"))].concat());
    let padding = both("pad")?;
    let conv = DeformConv {
        weight,
        offsets: n.tensor("offset")?,
        mask: n.optional("mask").filter(|_| n.flag("use_mask", false)),
        bias: n.optional("bias"),
        window_axes: window_axes(&window_of(weight)?, [&both("stride")?, &both("dilation")?, &padding, &padding])?,
        groups: n.count("groups", 1)?,
        offset_groups: n.count("offset_groups", 1)?,
    };
    conv.apply(n.x()?)
}

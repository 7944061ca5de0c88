//! The operators of `torchvision`.

use super::Node;
use crate::error::Result;
use crate::formats::build::exact_shape;
use crate::formats::build::suppression::{Criteria, non_max_suppression};
use crate::ir::{Dim, Var};

table! { n;
    "torchvision.nms.default" "dets scores iou_threshold" => suppress(n)?;
}

/// The indices of the boxes that are kept, from the best down.
fn suppress<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let boxes = n.x()?;
    let [count, _] = exact_shape(boxes)?;
    let scores = n.tensor("scores")?.reshaped(&[Dim::ONE, Dim::ONE, count]);
    let criteria = Criteria { overlap: n.tensor("iou_threshold")?, score: None, limit: None };
    Ok(non_max_suppression(boxes.unsqueeze(0), scores, criteria)?[2])
}

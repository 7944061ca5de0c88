//! Non-maximum suppression.

use super::{exact_shape, index, item};
use crate::error::Result;
use crate::ir::ops::Suppression;
use crate::ir::{Dim, Var};
use crate::tensor::DType;

/// What decides which boxes are chosen.
pub(in crate::formats) struct Criteria<'g> {
    /// A box is dropped if its intersection over union with a better one is above this one number.
    pub(in crate::formats) overlap: Var<'g>,
    /// Only a box whose score is above this one number is chosen.
    pub(in crate::formats) score: Option<Var<'g>>,
    /// The most boxes for each image and class.
    pub(in crate::formats) limit: Option<Dim>,
}

/// The image, the class and the index of each chosen box, as three vectors. Within a class, the best comes first.
///
/// `boxes` are `[images, boxes, 4]`, with the two lower coordinates first, and `scores` are `[images, classes, boxes]`.
pub(in crate::formats) fn non_max_suppression<'g>(
    boxes: Var<'g>,
    scores: Var<'g>,
    criteria: Criteria<'g>,
) -> Result<[Var<'g>; 3]> {
    let g = boxes.guard();
    let [images, classes, len] = exact_shape(scores)?;
    exact_shape::<3>(boxes)?;
    let count = criteria.limit.map_or(len.clone(), |limit| limit.minimum(&len));
    let [boxes, scores] = [boxes, scores].map(|x| x.stop_gradient().cast(DType::F32));
    let boxes = boxes.conform(&[images, len, 4.into()], "non_max_suppression");
    let candidates = match criteria.score {
        Some(least) => scores.greater(item(least).cast(DType::F32)),
        None => g.fill(scores.ty().with_dtype(DType::Bool), 1.0),
    };
    let threshold = item(criteria.overlap).stop_gradient().cast(DType::F64);
    let chosen = g.emit(Suppression { count: count.clone() }, &[boxes, scores, candidates, threshold])[0];
    let places = index::true_positions(chosen.greater_equal(0.0));
    // Other runtimes refuse a divisor of zero even if there is nothing to divide.
    let [count, classes] = [count, classes].map(|dim| super::size(g, &dim).maximum(1.0));
    let rows = places / count;
    Ok([rows / classes, rows % classes, chosen.reshaped(&[chosen.ty().count()]).gather(places)])
}

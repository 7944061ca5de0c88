//! Non-maximum suppression, which takes the best candidate and strikes out what overlaps it until none is left.

use super::array::{Array, filled};
use crate::ir::ops::ArgMax;
use crate::tensor::Scalar;

fn intersection_over_union(a: [f64; 4], b: [f64; 4]) -> f64 {
    let area = |corners: [f64; 4]| (corners[2] - corners[0]) * (corners[3] - corners[1]);
    let overlap = |axis: usize| (a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis])).max(0.0);
    let intersection = overlap(0) * overlap(1);
    intersection / (area(a) + area(b) - intersection)
}

pub(super) fn run(operands: &[&Array], shape: &[usize]) -> Array {
    let &[boxes, scores, candidates, threshold] = operands else { unreachable!("the op has four operands") };
    let threshold = threshold[&[][..]].real();
    let mut chosen = filled(shape, Scalar::Int(-1));
    for image in 0..shape[0] {
        let corners = |index: usize| std::array::from_fn(|coordinate| boxes[[image, index, coordinate]].real());
        for class in 0..shape[1] {
            let mut left = Vec::from_iter((0..boxes.shape()[1]).filter(|&at| candidates[[image, class, at]].is_true()));
            for place in 0..shape[2] {
                let Some(best) = ArgMax::of(left.iter().map(|&at| scores[[image, class, at]])) else { break };
                let best = left.remove(best);
                chosen[[image, class, place]] = best.into();
                let overlaps = |other: usize| intersection_over_union(corners(best), corners(other)) > threshold;
                left.retain(|&other| !overlaps(other));
            }
        }
    }
    chosen
}

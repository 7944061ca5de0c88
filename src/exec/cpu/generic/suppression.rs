//! Non-maximum suppression. It stops as soon as enough boxes are chosen, and so sorts no more candidates than it needs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::kernel::{GenericKernel, Operands, Output};
use crate::error::Result;
use crate::ir::ops::Suppression;
use crate::tensor::{elements, elements_mut};

/// How many chosen boxes a candidate is compared with at once.
const LANES: usize = 8;

/// The boxes that have been chosen, in blocks that hold each coordinate of [`LANES`] boxes. Unused lanes are NaN.
#[derive(Default)]
struct Chosen {
    blocks: Vec<[[f32; LANES]; 4]>,
    count: usize,
}

impl Chosen {
    fn clear(&mut self) {
        self.blocks.clear();
        self.count = 0;
    }

    fn push(&mut self, corners: [f32; 4]) {
        self.blocks.resize(self.count / LANES + 1, [[f32::NAN; LANES]; 4]);
        for (lanes, coordinate) in self.blocks[self.count / LANES].iter_mut().zip(corners) {
            lanes[self.count % LANES] = coordinate;
        }
        self.count += 1;
    }

    /// Whether the intersection over union of a box with any of these is above `threshold`.
    fn overlaps(&self, [left, top, right, bottom]: [f32; 4], threshold: f32) -> bool {
        // Unlike `f32::min` and `f32::max`, each of these is one instruction.
        let min = |a: f32, b: f32| if a < b { a } else { b };
        let max = |a: f32, b: f32| if a > b { a } else { b };
        let area = (right - left) * (bottom - top);
        self.blocks.iter().any(|[lefts, tops, rights, bottoms]| {
            // Most boxes are far apart, which two comparisons show.
            let is_near = (0..LANES).fold(false, |any, lane| any | ((lefts[lane] < right) & (rights[lane] > left)));
            if !is_near && threshold >= 0.0 {
                return false;
            }
            let mut is_above = false;
            for lane in 0..LANES {
                let width = max(min(rights[lane], right) - max(lefts[lane], left), 0.0);
                let height = max(min(bottoms[lane], bottom) - max(tops[lane], top), 0.0);
                let intersection = width * height;
                let own_area = (rights[lane] - lefts[lane]) * (bottoms[lane] - tops[lane]);
                is_above |= intersection / (own_area + area - intersection) > threshold;
            }
            is_above
        })
    }
}

/// An integer that is greater for a greater score. NaN is greatest, and the two zeros are equal.
fn rank_of(score: f32) -> i32 {
    let magnitude = score.abs().to_bits() as i32;
    match score {
        _ if score.is_nan() => i32::MAX,
        ..0.0 => -magnitude,
        _ => magnitude,
    }
}

impl GenericKernel for Suppression {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let boxes: &[[f32; 4]] = bytemuck::cast_slice(operands.input(0).bytes);
        let (classes, len) = (out.shape[1], operands.input(1).shape[2]);
        let scores = elements::<f32>(operands.input(1).bytes);
        let candidates = operands.input(2).bytes;
        // An f32 is above the threshold exactly if it is above the greatest f32 that is not.
        let exact = operands.input(3).get(0).real();
        let threshold = if f64::from(exact as f32) > exact { (exact as f32).next_down() } else { exact as f32 };

        let mut chosen = Chosen::default();
        let mut queue = BinaryHeap::new();
        for (row, indices) in out.rows.zip(elements_mut::<i64>(out.bytes).chunks_exact_mut(out.width)) {
            let boxes = &boxes[row / classes * len..][..len];
            let entries = scores[row * len..][..len].iter().zip(&candidates[row * len..]).enumerate();
            queue.clear();
            queue.extend(
                entries.filter(|(_, (_, is))| **is != 0).map(|(at, (&score, _))| (rank_of(score), Reverse(at))),
            );
            chosen.clear();
            indices.fill(-1);
            while chosen.count < indices.len()
                && let Some((_, Reverse(at))) = queue.pop()
            {
                if !chosen.overlaps(boxes[at], threshold) {
                    indices[chosen.count] = at as i64;
                    chosen.push(boxes[at]);
                }
            }
        }
        Ok(())
    }

    fn row_axes(&self, _: &Operands<'_>, _: &[usize]) -> usize {
        2
    }
}

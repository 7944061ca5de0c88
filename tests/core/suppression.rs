//! The op for non-maximum suppression, which only importers and the IR's text make.

use rillgraph::{Program, Tensor};

use crate::support::{expect, floats, random, run_all};

fn program(count: &str) -> Program {
    let text = format!(
        "program {{
           input boxes: f32[images, n, 4]
           input scores: f32[images, classes, n]
           input threshold: f64[]
           least: f32[images, classes, n] = fill -0.5
           candidates: bool[images, classes, n] = less least, scores
           chosen: i64[images, classes, {count}] = non_max_suppression boxes, scores, candidates, threshold
         }}"
    );
    Program::parse(&text).unwrap()
}

#[test]
fn the_best_boxes_suppress_those_that_overlap_them_by_more_than_the_threshold() {
    let boxes = floats([1, 4, 4], [0., 0., 2., 2., 0., 0., 2., 1., 5., 5., 6., 6., 9., 9., 9., 9.]);
    let scores = floats([1, 2, 4], [0.9, 0.8, -1., 0.1, 0., 0.5, -0., 0.5]);
    for (threshold, chosen) in [(0.5, [0., 1., 3., -1., 1., 3., 0., 2.]), (0.49, [0., 3., -1., -1., 1., 3., 2., -1.])] {
        let feeds = [("boxes", &boxes), ("scores", &scores), ("threshold", &Tensor::scalar::<f64>(threshold))];
        expect(&program("n"), &feeds, [("chosen", &chosen)]);
    }
}

#[test]
fn random_boxes_agree_with_the_interpreter() {
    for (images, classes, n) in [(0, 1, 3), (1, 1, 0), (1, 1, 1), (2, 3, 70), (3, 20, 9)] {
        // Each box gets its sides from a second pair of random numbers.
        let numbers = random(1, [images, n, 4]);
        let corners = numbers
            .as_slice::<f32>()
            .unwrap()
            .chunks(4)
            .flat_map(|it| [it[0], it[1], it[0] + it[2], it[1] + it[3].abs()]);
        let boxes = floats([images, n, 4], Vec::from_iter(corners));
        let scores = random(2, [images, classes, n]);
        let feeds = [("boxes", &boxes), ("scores", &scores), ("threshold", &Tensor::scalar(0.2f64))];
        for count in ["n", "2"] {
            run_all(&program(count), &feeds, ["chosen"]);
        }
    }
}

//! The founding case: a `dynamic_rnn` of an `fc`, its last step, and the mean.

use rillgraph::nn::Fc;
use rillgraph::{Executor, GradientCheck, Pool, Program, Tensor, append_backward};

use crate::support::{build, mismatch, numbers, ragged, random};

const WIDTH: usize = 32;
const HIDDEN: usize = 10;

fn program(has_memory: bool) -> Program {
    build(|g| {
        let x = g.input("X", "f32[seqs/steps, 32]");
        let steps = g.dynamic_rnn(|rnn| {
            let mut out = Fc::new(HIDDEN).weight("W").without_bias().apply(rnn.step_input(x));
            if has_memory {
                let h = rnn.memory([HIDDEN]);
                out = (out + Fc::new(HIDDEN).weight("U").without_bias().apply(h.previous())).tanh();
                h.update(out);
            }
            rnn.output(out)
        });
        steps.sequence_pool(Pool::Last).named("last").mean().named("loss");
    })
}

/// The last step of each sequence. `weights` are `W`, and `U` if there is a memory.
fn plain_loop(x: &Tensor, weights: &[Vec<f64>]) -> Vec<f64> {
    let times = |row: &[f64], matrix: &[f64], col: usize| -> f64 {
        row.iter().zip(matrix.chunks(HIDDEN)).map(|(x, weights)| x * weights[col]).sum()
    };
    let step = |h: Vec<f64>, row: &[f64]| -> Vec<f64> {
        let unit = |col| match weights {
            [w, u] => (times(row, w, col) + times(&h, u, col)).tanh(),
            _ => times(row, &weights[0], col),
        };
        (0..HIDDEN).map(unit).collect()
    };
    x.sequences().iter().flat_map(|sequence| numbers(sequence).chunks(WIDTH).fold(vec![0.0; HIDDEN], step)).collect()
}

fn check(has_memory: bool, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let x = ragged(seed, &[(); 5].map(|()| rng.usize(1..=14)), WIDTH);
    let (w, u) = (random(seed + 100, [WIDTH, HIDDEN]), random(seed + 200, [HIDDEN, HIDDEN]));
    let feeds = &[("X", &x), ("W", &w), ("U", &u)][..2 + usize::from(has_memory)];
    let mut program = program(has_memory);
    GradientCheck::new("loss").run(&program, feeds.iter().copied()).unwrap();
    append_backward(&mut program, "loss").unwrap();

    let mut executor = Executor::new();
    let weights: Vec<_> = feeds[1..].iter().map(|(_, matrix)| numbers(matrix)).collect();
    let loss = |weights: &[Vec<f64>]| plain_loop(&x, weights).iter().sum::<f64>() / (5 * HIDDEN) as f64;
    let [last, mean] = executor.run(&program, feeds.iter().copied(), ["last", "loss"]).unwrap();
    assert_eq!(mismatch(&numbers(&last), &plain_loop(&x, &weights), 1e-5), None);
    assert_eq!(mismatch(&numbers(&mean), &[loss(&weights)], 1e-6), None);

    for (matrix, name) in ["W@GRAD", "U@GRAD"].into_iter().enumerate().take(weights.len()) {
        let moved = |element: usize, shift: f64| {
            let mut weights = weights.clone();
            weights[matrix][element] += shift;
            loss(&weights)
        };
        let differences: Vec<_> =
            (0..weights[matrix].len()).map(|at| (moved(at, 1e-6) - moved(at, -1e-6)) / 2e-6).collect();
        let [gradient] = executor.run(&program, feeds.iter().copied(), [name]).unwrap();
        assert_eq!(mismatch(&numbers(&gradient), &differences, 1e-6), None, "{name}");
    }
    assert_eq!(executor.scope().iter().len(), 0, "fed parameters are not stored");
}

#[test]
fn without_a_memory() {
    check(false, 1);
}

#[test]
fn with_a_memory() {
    check(true, 2);
}

#[test]
fn ir_before_and_after_append_backward() {
    for (name, mut program) in [("plain", program(false)), ("memory", program(true))] {
        insta::assert_snapshot!(format!("{name}_forward"), program);
        append_backward(&mut program, "loss").unwrap();
        insta::assert_snapshot!(format!("{name}_backward"), program);
    }
}

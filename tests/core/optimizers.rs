//! Optimizers.

use rillgraph::nn::{Recurrent, fc, mean_squared_error};
use rillgraph::optim::{Adam, Optimizer, Sgd, Trainable};
use rillgraph::{Executor, Guard, Init, Program};

use crate::support::{assert_close, build, executors, numbers, ragged, random, run_all, vector};

/// Parameters of 1 whose gradients are the two elements of the input.
fn linear(dtype: &str, optimizer: impl Optimizer) -> Program {
    let mut program = build(|g| {
        let [a, b, _] = ["a", "b", "unused"].map(|name| g.parameter(name, format!("{dtype}[1]"), Init::Constant(1.0)));
        (g.concat(0, [a, b]) * g.input("gradients", [2]).cast(a.dtype())).sum().named("loss");
    });
    optimizer.minimize(&mut program, "loss").unwrap();
    program
}

#[test]
fn adam_takes_known_steps() {
    for (dtype, mut executor) in
        ["f32", "f64"].into_iter().flat_map(|dtype| executors().map(|executor| (dtype, executor)))
    {
        let program = linear(dtype, Adam::new(0.1));
        for (gradient, expected) in [(1.0, 0.9), (1.0, 0.8), (-1.0, 0.773801), (-1.0, 0.784298)] {
            let [a, b] = executor.run(&program, [("gradients", &vector([gradient, 0.0]))], ["a", "b"]).unwrap();
            assert_close(&a, [expected]);
            assert_close(&b, [1.0]);
        }
        let names: Vec<_> = executor.scope().iter().map(|(name, _)| name).collect();
        assert_eq!(names, ["a", "b", "a@adam.step", "a@adam.m", "a@adam.v", "b@adam.step", "b@adam.m", "b@adam.v"]);
    }
}

#[test]
fn adam_adds_epsilon_to_the_corrected_root() {
    let program = linear("f32", Adam::new(0.1).epsilon(1.0));
    assert_close(&run_all(&program, &[("gradients", &vector([3.0, 0.0]))], ["a"])[0][0], [0.925]);
}

#[test]
fn adam_moves_half_precision_parameters() {
    let [a] = &run_all(&linear("f16", Adam::new(0.125)), &[("gradients", &vector([1e-4, 0.0]))], ["a"])[0];
    assert_close(a, [0.875]);
}

#[test]
fn clipping_scales_all_gradients_together() {
    let program = linear("f32", Sgd::new(1.0).clip_by_global_norm(1.0));
    for (gradients, expected) in [([3.0, -4.0], [0.4, 1.8]), ([0.3, 0.4], [0.7, 0.6]), ([0.0; 2], [1.0; 2])] {
        for results in run_all(&program, &[("gradients", &vector(gradients))], ["a", "b"]) {
            results.iter().zip(expected).for_each(|(actual, expected)| assert_close(actual, [expected]));
        }
    }
}

#[test]
fn a_user_can_write_one() {
    struct Sign;

    impl Optimizer for Sign {
        fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
            parameters.iter().for_each(|it| g.assign(it.value, it.value - it.gradient.less(0.0).select(-0.5, 0.5)));
        }
    }
    let results = run_all(&linear("f32", Sign), &[("gradients", &vector([9.0, -0.1]))], ["a", "b"]);
    assert_eq!(results[0], [vector([0.5]), vector([1.5])]);
}

#[test]
fn a_bilstm_learns() {
    let mut program = build(|g| {
        let last = Recurrent::lstm(8).bidirectional().apply(g.input("x", "f32[seqs/steps, 3]")).last;
        mean_squared_error(fc(last, 1), g.input("y", "f32[seqs, 1]")).named("loss");
    });
    Adam::new(0.02).clip_by_global_norm(1.0).minimize(&mut program, "loss").unwrap();
    let (mut executor, x, y) = (Executor::new(), ragged(1, &[3, 5, 1, 4, 2], 3), random(2, [5, 1]));
    let step = |_| numbers(&executor.run(&program, [("x", &x), ("y", &y)], ["loss"]).unwrap()[0])[0];
    let losses: Vec<f64> = (0..150).map(step).collect();
    assert!(losses[149] < losses[0] / 100.0, "{losses:?}");
}

#[test]
fn the_global_norm_can_be_fetched_before_and_after_clipping() {
    let own = Sgd::new(1.0).report_global_norm("of_b");
    let nothing = Sgd::new(1.0).report_global_norm("of_nothing");
    let grouped = Sgd::new(1.0).group("b", own).group("unused", nothing);
    let program =
        linear("f32", grouped.report_global_norm("after").clip_by_global_norm(1.0).report_global_norm("norm"));
    let fetches = ["norm", "after", "of_b", "of_nothing", "a"];
    for results in run_all(&program, &[("gradients", &vector([3.0, -4.0]))], fetches) {
        results.iter().zip([5.0, 1.0, 0.8, 0.0, 0.4]).for_each(|(actual, expected)| assert_close(actual, [expected]));
    }
    let error = Sgd::new(1.0).report_global_norm("norm").minimize(&mut program.clone(), "loss").unwrap_err();
    assert!(error.to_string().starts_with("the name `norm` is already taken"), "{error}");
}

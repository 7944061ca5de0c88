//! Mistakes that are easy to make with the Rust API, and how each is refused or pointed out.

use rillgraph::formats::Model;
use rillgraph::nn::{BatchNorm, MultiHeadAttention, fc, mean_squared_error};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{
    BuildStrategy, ErrorKind, ExecutionStrategy, Executor, Guard, Init, NO_FEEDS, NO_FETCHES, ParallelExecutor,
    Program, Scope, Tensor,
};

use crate::support::{build, random, vector};

/// The whole text of the error that building gives, with its hints.
fn full_refusal(ops: impl FnOnce(&Guard)) -> String {
    Program::new().guard(ops).unwrap_err().to_string()
}

/// A linear layer with its loss and an optimizer.
fn regression() -> Program {
    let mut program = build(|g| {
        let y = fc(g.input("x", "f32[n, 2]"), 1).named("y");
        mean_squared_error(y, g.input("target", "f32[n, 1]")).named("loss");
    });
    Adam::new(0.1).minimize(&mut program, "loss").unwrap();
    program
}

/// The weights of [`regression`], without the optimizer's state.
fn weights() -> Scope {
    Scope::from_iter([("fc_0.w", random(0, [2, 1])), ("fc_0.b", vector([1.]))])
}

#[test]
fn strict_executors_and_models_refuse_missing_and_unknown_state() {
    let program = regression();
    let feeds = [("x", &random(1, [4, 2])), ("target", &random(2, [4, 1]))];
    let outcomes = |scope: Scope| {
        let mut single = Executor::new().with_strict_state(true).with_scope(scope.clone());
        let strategy = ExecutionStrategy::new().strict_state(true);
        let parallel = ParallelExecutor::new(BuildStrategy::new().replicas(2), strategy).unwrap();
        let mut model = Model::new(&program, &Scope::new());
        model.scope = scope.clone();
        [
            single.run(&program, feeds, ["loss"]).err(),
            parallel.with_scope(scope).run(&program, feeds, ["loss"]).err(),
            model.strict().err(),
        ]
    };
    assert!(outcomes(weights()).iter().all(Option::is_none));

    let mut lacking = weights();
    lacking.remove("fc_0.b");
    let mut surplus = weights();
    surplus.set("fc_1.b", vector([1.]));
    for (scope, cause) in [(lacking, "no value for `fc_0.b`"), (surplus, "has `fc_1.b`, which")] {
        for error in outcomes(scope).map(Option::unwrap) {
            assert_eq!(error.kind(), ErrorKind::State);
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}

#[test]
fn a_strict_executor_starts_from_the_startup_program_and_serves_a_pruned_one() {
    let program = regression();
    let x = random(1, [4, 2]);
    let mut executor = Executor::new().with_strict_state(true);
    executor.run(&program.startup(), NO_FEEDS, NO_FETCHES).unwrap();
    executor.run(&program, [("x", &x), ("target", &random(2, [4, 1]))], ["loss"]).unwrap();
    let served = program.pruned(["y"]).unwrap();
    executor.run(&served, [("x", &x)], ["y"]).unwrap();
    executor.scope_mut().remove("fc_0.w");
    assert_eq!(executor.run(&served, [("x", &x)], ["y"]).unwrap_err().kind(), ErrorKind::State);
}

#[test]
fn copies_for_evaluation_share_a_plan_until_the_program_changes() {
    let mut program = regression();
    let mut executor = Executor::new();
    let x = random(1, [4, 2]);
    for _ in 0..3 {
        executor.run(&program.for_evaluation(), [("x", &x)], ["y"]).unwrap();
        executor.run(&program.clone().for_evaluation(), [("x", &x)], ["y"]).unwrap();
    }
    assert_eq!(executor.plans_compiled(), 1);
    program.guard(|g| _ = g.var("y").tanh().named("z")).unwrap();
    executor.run(&program.for_evaluation(), [("x", &x)], ["z"]).unwrap();
    assert_eq!(executor.plans_compiled(), 2);
}

#[test]
fn updates_that_serving_would_drop_are_listed() {
    let mut program = build(|g| {
        let x = BatchNorm::new().apply(fc(g.input("x", "f32[n, 2]"), 2)).dropout(0.5);
        let [total, calls] = ["total", "calls"].map(|name| g.state(name, [], Init::Zeros));
        g.assign(calls, calls + 1.0);
        g.assign(total, total + x.sum());
        (g.var("total") * 2.0).named("y");
    });
    assert_eq!(program.dropped_updates(["y"]).unwrap(), ["total"]);
    Adam::new(0.1).minimize(&mut program, "y").unwrap();
    assert_eq!(program.dropped_updates(["y"]).unwrap(), ["total"]);
    assert!(regression().dropped_updates(["y"]).unwrap().is_empty());
}

#[test]
fn integers_that_an_f64_may_have_rounded_are_refused() {
    for number in [(1i64 << 53) + 1, (1 << 61) - 1, 6_364_136_223_846_793_005, -(1 << 60) - 1] {
        let number = number as f64;
        for text in [
            full_refusal(|g| _ = g.input("x", "i64[n]") * number),
            full_refusal(|g| _ = g.fill("u64[]", number.abs())),
            full_refusal(|g| _ = g.state("s", "i64[]", Init::Constant(number))),
        ] {
            assert!(text.contains("may have been rounded") && text.contains("Tensor::scalar"), "{text}");
        }
    }
    for number in [(1i64 << 53) - 1, 1_000_000_000_000_000_000, i64::MIN, i64::MAX] {
        let program = build(|g| _ = g.fill("i64[]", number as f64).named("y"));
        assert_eq!(Executor::new().run(&program, NO_FEEDS, ["y"]).unwrap(), [Tensor::scalar(number)]);
    }
}

#[test]
fn attention_to_a_source_from_outside_the_loop_hints_at_static_input() {
    for source in ["f32[seqs/source, 4]", "f32[seqs, steps, 4]"] {
        let text = full_refusal(|g| {
            let source = g.input("source", source);
            let target = g.input("target", "f32[seqs/target, 4]");
            g.dynamic_rnn(|rnn| _ = rnn.output(MultiHeadAttention::new(2).apply_to(rnn.step_input(target), source)));
        });
        assert!(text.contains("hint: pass them in with `rnn.static_input`"), "{text}");
    }
}

#[test]
fn a_prediction_from_a_training_program_hints_at_evaluation() {
    let feeds = [("x", &random(1, [4, 2]))];
    let failure = |fetch| Executor::new().run(&regression(), feeds, [fetch]).unwrap_err().to_string();
    assert!(failure("y").contains("for_evaluation"));
    assert!(!failure("loss").contains("for_evaluation"));
}

//! Calling one program inside another.

use rillgraph::formats::{Model, onnx};
use rillgraph::nn::{BatchNorm, Fc, Recurrent, fc};
use rillgraph::optim::{Optimizer, Sgd};
use rillgraph::{Executor, Guard, Init, Pool, Program, Scope, Tensor, Var};

use crate::support::{build, check_gradients, failure, numbers, parameter, ragged, random, refusal, run_all, vector};

fn dense(x: Var<'_>) -> Var<'_> {
    Fc::new(2).name("layer").apply(x).tanh()
}

fn dense_program() -> Program {
    build(|g| _ = dense(g.input("x", "f32[n, 2]")).named("y"))
}

fn apply<'g>(program: &Program, x: Var<'g>) -> Var<'g> {
    x.guard().call(program, [("x", x)], ["y"])[0]
}

/// Checks a model that calls `layer` as a program against the same model with `layer` written out, and its gradients.
#[track_caller]
fn check_inlined(
    ty: &str,
    layer: fn(Var<'_>) -> Var<'_>,
    model: for<'g> fn(&'g Guard, &dyn Fn(Var<'g>) -> Var<'g>) -> Var<'g>,
    feeds: &[(&str, &Tensor)],
) {
    let callee = build(|g| _ = layer(g.input("x", ty)).named("y"));
    let called = build(|g| _ = model(g, &|x| apply(&callee, x)).named("out"));
    let written = build(|g| _ = model(g, &|x| layer(x)).named("out"));
    assert_eq!(run_all(&called, feeds, ["out"]), run_all(&written, feeds, ["out"]));
    check_gradients(&called, feeds);
}

#[test]
fn sizes_follow_the_arguments() {
    let (a, b) = (random(1, [3, 2]), ragged(2, &[2, 0, 3], 2));
    check_inlined(
        "f32[n, 2]",
        |x| dense(x) - x.mean_axis(0),
        |g, layer| {
            let (a, b) = (g.input("a", "f32[m, 2]"), g.input("b", "f32[n/steps, 2]"));
            let computed = layer(b.sequence_slice(1.0, 2.0)).sequence_pool(Pool::Sum);
            layer(a)
                + layer(b).sequence_pool(Pool::Sum)
                + computed
                + layer(g.concat(0, [a, a])).sum()
                + layer(a.slice(0, ..1))
        },
        &[("a", &a), ("b", &b)],
    );
}

#[test]
fn a_call_can_be_in_a_step_a_round_or_a_branch() {
    let x = ragged(1, &[2, 0, 3], 2);
    let feeds = [("x", &x)];
    check_inlined(
        "f32[n, 2]",
        |x| dense(x) + x.fill_like(0.5),
        |g, layer| {
            let x = g.input("x", "f32[seqs/steps, 2]");
            let last = g.dynamic_rnn(|rnn| {
                let h = rnn.memory([2]);
                h.update(layer(rnn.step_input(x) + h.previous()));
                h.last()
            });
            let round =
                |[h, count]: [_; 2]| ([g.cond(Var::less(count, 1.0), || layer(h), || layer(-h)), count + 1.0], h);
            g.while_loop([last, g.fill([], 0.0)], |[_, count]| count.less(3.0), round).0[0]
        },
        &feeds,
    );
}

#[test]
fn a_called_program_can_have_loops_and_computed_sizes() {
    fn encode(x: Var<'_>) -> Var<'_> {
        Recurrent::gru(2).name("gru").apply(x).steps.sequence_pool(Pool::Last)
    }
    let x = ragged(1, &[2, 0, 3, 1], 2).with_lengths([3, 0, 1]).unwrap();
    check_inlined(
        "f32[seqs/steps, 2]",
        encode,
        |g, layer| {
            let x = g.input("x", "f32[docs/sentences/words, 2]");
            layer(layer(x)) + g.dynamic_rnn(|rnn| rnn.output(layer(rnn.step_input(x)))).sequence_pool(Pool::Sum)
        },
        &[("x", &x)],
    );
    check_inlined(
        "f32[seqs/steps, 2]",
        |x| {
            let halve = |y| (dense(y) * y * 0.25, y);
            x.guard().while_loop(x.sequence_slice(1.0, 9.0), |y| y.abs().sum().greater(0.3), halve).0
        },
        |g, layer| layer(layer(g.input("x", "f32[seqs/steps, 2]"))),
        &[("x", &ragged(1, &[4, 0, 3], 2))],
    );
}

#[test]
fn arguments_replace_parameters_and_named_values() {
    let callee = build(|g| {
        let kept = g.input("x", "f32[seqs/steps, 2]").sequence_slice(1.0, 1.0).named("kept");
        kept.matmul(g.parameter("w", [2, 2], Init::Xavier)).sequence_pool(Pool::Sum).named("y");
    });
    let program = build(|g| {
        let w = parameter(g, "half", vector([1.0, 2.0])).broadcast_to([2, 2]) * 2.0;
        g.call(&callee, [("kept", g.input("h", "f32[a/b, 2]")), ("w", w)], ["y"])[0].named("out");
    });
    assert!(program.parameters().map(|(name, _)| name).eq(["half"]));
    let h = Tensor::new([2, 2], [1f32, 2.0, 3.0, 4.0]).unwrap().with_lengths([2]).unwrap();
    assert_eq!(numbers(&run_all(&program, &[("h", &h)], ["out"])[0][0]), [20.0, 40.0]);
    check_gradients(&program, &[("h", &h)]);
}

#[test]
fn sizes_that_must_agree_are_checked_by_the_run() {
    let callee = build(|g| {
        let [a, b] =
            ["a", "b"].map(|name| g.input(name, format!("f32[seqs/{name}_steps, 2]")).sequence_pool(Pool::Sum));
        (a + b).named("y");
    });
    let program = build(|g| {
        let (a, b) = (g.input("a", "f32[m/p, 2]"), g.input("b", "f32[n/q, width]"));
        g.call(&callee, [("a", a), ("b", b)], ["y"])[0].named("out");
    });
    let a = ragged(1, &[2, 1], 2);
    check_gradients(&program, &[("a", &a), ("b", &ragged(2, &[0, 4], 2))]);
    assert!(failure(&program, &[("a", &a), ("b", &ragged(2, &[4], 2))], "out").contains("differ"));
    assert!(failure(&program, &[("a", &a), ("b", &ragged(2, &[0, 4], 3))], "out").contains("width = 3"));
}

#[test]
fn parameters_are_shared_within_a_scope_and_stay_frozen() {
    let mut callee = dense_program();
    callee.set_trainable("layer.b", false).unwrap();
    let program = build(|g| {
        let x = g.input("x", "f32[n, 2]");
        (apply(&callee, apply(&callee, x)) + g.name_scope("teacher", || apply(&callee, x))).named("out");
    });
    assert!(program.trainable().eq(["layer.w", "teacher.layer.w"]));
    assert_eq!(program.parameters().count(), 4);
    assert!(program.nodes().any(|node| node.scope() == Some("teacher.layer")));
}

#[test]
fn a_program_can_call_itself_as_it_was() {
    let mut program = build(|g| _ = fc(g.input("x", "f32[n, 2]"), 2).named("y"));
    let before = program.clone();
    program.guard(|g| _ = apply(&before, g.var("y")).named("out")).unwrap();
    assert_eq!(program.parameters().count(), 2);
    check_gradients(&program, &[("x", &random(1, [3, 2]))]);
}

#[test]
fn models_do_not_share_weights_by_accident() {
    let callee = build(|g| _ = fc(g.input("x", "f32[n, 2]"), 2).named("y"));
    let program = build(|g| _ = fc(apply(&callee, g.input("x", "f32[n, 2]")), 2));
    assert!(program.trainable().eq(["fc_0.w", "fc_0.b", "fc_1.w", "fc_1.b"]));
    let cause = refusal(|g| _ = apply(&callee, fc(g.input("x", "f32[n, 2]"), 2)));
    assert_eq!(cause, "call: `fc_0.w` would be shared with a parameter of another model");

    let [a, b] = [0, 1].map(|_| Program::parse(&callee.to_string()).unwrap());
    build(|g| _ = apply(&a, apply(&a, g.input("x", "f32[n, 2]"))));
    let error = Program::new().guard(|g| _ = apply(&a, apply(&b, g.input("x", "f32[n, 2]")))).unwrap_err();
    assert!(error.to_string().contains("would be shared") && error.location().unwrap().file() == file!(), "{error}");

    let [a, b] =
        [1, 2].map(|seed| build(|g| _ = (g.input("x", [2]) * parameter(g, "w", random(seed, [2]))).named("y")));
    assert!(refusal(|g| _ = apply(&a, apply(&b, g.input("x", [2])))).contains("`w` would be shared"));
}

#[test]
fn each_call_step_and_round_draws_its_own_numbers() {
    let callee = build(|g| _ = g.input("x", "f32[n, 64]").dropout(0.5).named("y"));
    let program = build(|g| {
        let x = g.input("x", "f32[seqs/steps, 64]");
        let steps = g.dynamic_rnn(|rnn| rnn.output(apply(&callee, rnn.step_input(x))));
        let (_, rounds) =
            g.while_loop(g.fill([], 0.0), |count| count.less(2.0), |count| (count + 1.0, apply(&callee, x)));
        let all = [apply(&callee, x), apply(&callee, x), steps, rounds].map(|y| y.flatten(0));
        g.concat(0, all).named("out");
    });
    let x = Tensor::new([3, 64], [1f32; 192]).unwrap().with_lengths([2, 1]).unwrap();
    run_all(&program, &[("x", &x)], ["out"]);
    let mut executor = Executor::new();
    let runs = [0, 1].map(|_| numbers(&executor.run(&program, [("x", &x)], ["out"]).unwrap()[0])).concat();
    let rows = Vec::from_iter(runs.chunks(64));
    assert!(rows.iter().enumerate().all(|(index, row)| !rows[..index].contains(row)));
    let [out] = executor.run(&program.for_evaluation(), [("x", &x)], ["out"]).unwrap();
    assert!(numbers(&out).iter().all(|&x| x == 1.0));
}

#[test]
fn state_is_updated_by_each_call_in_turn_and_optimizers_are_left_out() {
    fn norm(x: Var<'_>) -> Var<'_> {
        BatchNorm::new().name("norm").apply(x)
    }
    let mut callee = build(|g| _ = norm(g.input("x", "f32[n, 2]")).named("y").sum().named("loss"));
    Sgd::new(0.1).minimize(&mut callee, "loss").unwrap();
    let called = build(|g| _ = apply(&callee, apply(&callee, g.input("x", "f32[n, 2]")) * 3.0).named("out"));
    let written = build(|g| _ = norm(norm(g.input("x", "f32[n, 2]")) * 3.0).named("out"));
    let [called, written] = [called, written].map(|program| {
        let (mut executor, x) = (Executor::new(), random(1, [5, 2]));
        executor.run(&program, [("x", &x)], ["out"]).unwrap();
        let evaluated = executor.run(&program.for_evaluation(), [("x", &x)], ["out"]).unwrap();
        let state = executor.scope().iter().map(|(name, tensor)| (name.to_owned(), tensor.clone()));
        (evaluated, std::collections::BTreeMap::from_iter(state))
    });
    assert_eq!(called, written);

    let in_branch = |callee: &Program, g: &Guard| {
        let x = g.input("x", "f32[n, 2]");
        g.cond(x.sum().less(0.0), || apply(callee, x), || x);
    };
    assert!(refusal(|g| in_branch(&callee, g)).contains("cannot be done inside a loop or branch"));
    build(|g| in_branch(&callee.for_evaluation(), g));
}

#[test]
fn an_imported_model_brings_its_weights() {
    let x = random(1, [3, 2]);
    let imported = onnx::from_bytes(&onnx::to_bytes(&Model::new(&dense_program(), &Scope::new())).unwrap()).unwrap();
    let [own, other] = [dense_program(), imported.program].map(|callee| {
        let program = build(|g| _ = apply(&callee, apply(&callee, g.input("x", "f32[rows, 2]"))).named("out"));
        run_all(&program, &[("x", &x)], ["out"])
    });
    assert_eq!(own, other);
}

#[test]
fn assumptions_carry_over() {
    let text = "program {\n input x: f32[n, m]\n y: f32[n, m] = neg x\n assume [size m, 3, less] \"too long\"\n}";
    let callee = Program::parse(text).unwrap();
    let program = build(|g| _ = apply(&callee, g.input("x", "f32[seqs/steps]").sequence_pad(0.0)).named("out"));
    let x = |lengths: [usize; 2]| vector([1.0; 4]).with_lengths(lengths).unwrap();
    run_all(&program, &[("x", &x([2, 2]))], ["out"]);
    assert_eq!(failure(&program, &[("x", &x([1, 3]))], "out"), "too long");
    let computed =
        refusal(|g| _ = apply(&callee, g.input("x", "f32[seqs/steps]").sequence_slice(1.0, 2.0).sequence_pad(0.0)));
    assert!(computed.contains("a run could not check"), "{computed}");
}

#[test]
fn bad_calls_are_refused() {
    let callee = dense_program();
    let sized = build(|g| _ = g.arange(g.input("x", "f32[n]").dim(0)).named("y"));
    let pooling = build(|g| _ = g.input("x", "f32[seqs/steps, 2]").sequence_pool(Pool::Sum).named("y"));
    let mixing = build(|g| _ = g.input("x", "f32[n, 2]").softmax(0).named("y"));
    let none: [(&str, Var<'_>); 0] = [];
    let errors = [
        refusal(|g| _ = g.call(&callee, none, ["y"])),
        refusal(|g| _ = g.call(&sized, none, ["y"])),
        refusal(|g| _ = g.call(&callee, [("xs", g.input("x", [1, 2]))], ["y"])),
        refusal(|g| _ = g.call(&callee, [("x", g.input("x", [1, 2]))], ["z"])),
        refusal(|g| _ = g.call(&callee, [("x", g.input("x", [1, 2])); 2], ["y"])),
        refusal(|g| _ = apply(&callee, g.input("x", [1, 3]))),
        refusal(|g| _ = apply(&callee, g.input("x", "f64[n, 2]"))),
        refusal(|g| _ = apply(&callee, g.input("x", "f32[n]"))),
        refusal(|g| _ = apply(&pooling, g.input("x", "f32[n, 2]"))),
        refusal(|g| _ = g.dynamic_rnn(|rnn| rnn.output(apply(&mixing, rnn.step_input(g.input("x", "f32[a/b, 2]")))))),
    ];
    insta::assert_snapshot!(errors.join("\n"));
}

#[test]
fn a_recompute_scope_needs_no_inputs_of_its_own() {
    let callee = build(|g| {
        let [x, z] = ["x", "z"].map(|name| g.input(name, "f32[n]"));
        let [a, b] = g.recompute(|| [x.sin().named("hidden").exp(), z.cos()]);
        a.named("a");
        b.named("b");
    });
    assert!(callee.pruned(["a"]).unwrap().inputs().map(|(name, _)| name).eq(["x"]));

    let program = build(|g| {
        let x = g.input("x", "f32[k]");
        let whole = g.call(&callee, [("x", x)], ["a"])[0];
        let tail = g.call(&callee, [("hidden", x.sin())], ["a"])[0];
        (whole.named("whole") + tail.named("tail")).named("out");
    });
    assert_eq!(program.nodes().filter(|node| node.op() == "recompute" && node.operands().len() == 2).count(), 1);
    let feeds = [("x", &random(1, [3]))];
    let [whole, tail] = &run_all(&program, &feeds, ["whole", "tail"])[0];
    assert_eq!(whole, tail);
    check_gradients(&program, &feeds);
}

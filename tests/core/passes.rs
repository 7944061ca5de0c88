//! What the compiler makes of programs. That results stay right is tested in `random.rs`.

use rillgraph::nn::{Fc, LayerNorm, Recurrent, fc, mean_squared_error};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{Executor, Explanation, Guard, Init, NO_FETCHES, Program, Var, append_backward};

use crate::support::{Feeds, build, check_gradients, ragged, random, vector};

fn explain(program: &Program, feeds: Feeds<'_>, fetches: &[&str]) -> Explanation {
    Executor::new().explain(program, feeds.iter().copied(), fetches).unwrap()
}

/// The ops directly inside each loop. A matmul with an epilogue counts as `matmul+fused`.
fn loop_bodies(ir: &str) -> Vec<Vec<String>> {
    let (mut bodies, mut inside) = (Vec::<Vec<String>>::new(), false);
    for line in ir.lines() {
        let op = line.split(" = ").nth(1).and_then(|rest| rest.split(' ').next()).unwrap_or_default();
        match (line.len() - line.trim_start().len(), bodies.last_mut()) {
            (2, _) => {
                inside = op == "scan";
                bodies.extend(inside.then(Vec::new));
            }
            (4, Some(body)) if inside && line.trim_start().starts_with('%') => body.push(op.to_owned()),
            (6, Some(body)) if inside && op == "matmul" => body.last_mut().unwrap().insert_str(0, "matmul+"),
            _ => {}
        }
    }
    bodies
}

/// Snapshots the training step of a cell, and returns what is left in its two loops.
fn compile_cell(name: &str, cell: for<'g> fn(&'g Guard, Var<'g>) -> Var<'g>) -> Vec<Vec<String>> {
    let mut program = build(|g| {
        let h = cell(g, g.input("x", "f32[seqs/steps, 3]")).named("out");
        mean_squared_error(h, g.input("y", h.ty())).named("mse");
    });
    let (x, y) = (ragged(1, &[2, 0, 3], 3), ragged(2, &[2, 0, 3], 4));
    check_gradients(&program, &[("x", &x)]);
    let gradients = append_backward(&mut program, "mse").unwrap();
    let fetches: Vec<_> = gradients.iter().map(|(_, gradient)| gradient).collect();
    let explanation = explain(&program, &[("x", &x), ("y", &y)], &fetches);
    insta::assert_snapshot!(name, explanation.final_ir());
    let outside =
        explanation.final_ir().lines().filter(|line| line.starts_with("  %") && line.ends_with("transpose=left"));
    assert!(outside.count() >= 2, "the weight gradients are matmuls outside the loops");
    loop_bodies(explanation.final_ir())
}

#[test]
fn an_lstm_keeps_one_product_and_one_region_in_each_loop() {
    assert_eq!(
        compile_cell("lstm", |_, x| Recurrent::lstm(4).apply(x).steps),
        [["matmul", "fused"], ["fused", "matmul"]]
    );
}

#[test]
fn a_gru_written_gate_by_gate_does_too() {
    let bodies = compile_cell("gru", |g, x| {
        g.dynamic_rnn(|rnn| {
            let (x, h) = (rnn.step_input(x), rnn.memory([4]));
            let [r, z] = ["r", "z"].map(|gate| Fc::new(4).name(gate).apply(g.concat(1, [x, h.previous()])).sigmoid());
            let n = (Fc::new(4).name("nx").apply(x) + r * Fc::new(4).name("nh").apply(h.previous())).tanh();
            let next = (1.0 - z) * n + z * h.previous();
            h.update(next);
            rnn.output(next)
        })
    });
    assert_eq!(bodies[0], ["matmul", "fused"]);
    assert_eq!(bodies[1], ["fused", "matmul", "matmul", "matmul+fused"]);
}

#[test]
fn a_cell_with_layer_norms_does_too() {
    let bodies = compile_cell("custom_cell", |g, x| {
        let (wx, wh) = (g.parameter("wx", [3, 12], Init::Xavier), g.parameter("wh", [4, 12], Init::Xavier));
        g.dynamic_rnn(|rnn| {
            let h = rnn.memory([4]);
            let [ar, az, an] = LayerNorm::new().name("lnx").apply(rnn.step_input(x).matmul(wx)).split(1);
            let [ur, uz, un] = LayerNorm::new().name("lnh").apply(h.previous().matmul(wh)).split(1);
            let (r, z) = ((ar + ur).sigmoid(), (az + uz).sigmoid());
            let next = (1.0 - z) * (an + r * un).tanh() + z * h.previous();
            h.update(next);
            rnn.output(next)
        })
    });
    assert_eq!(bodies, [["matmul", "fused"], ["fused", "matmul+fused"]]);
}

#[test]
fn constants_fold_and_duplicates_and_dead_code_go() {
    let program = build(|g| {
        let x = g.input("x", [2]);
        let scale = g.constant(&vector([1.0, 2.0])).exp().log() * 2.0;
        x.sqrt().named("unused");
        ((x * 1.0).tanh() * scale + (-(-x)).tanh() / 4.0).named("out");
    });
    insta::assert_snapshot!(explain(&program, &[("x", &vector([1.0, 2.0]))], &["out"]));
}

#[test]
fn products_take_in_transposes_biases_and_activations() {
    let program = build(|g| {
        let (x, w) = (g.input("x", "f32[3, n]"), g.parameter("w", [5, 3], Init::Xavier));
        fc((x.t().matmul(w.t()) + g.parameter("b", [5], Init::Zeros)).relu(), 2).softmax(1).named("out");
    });
    insta::assert_snapshot!(explain(&program, &[("x", &random(0, [3, 7]))], &["out"]).final_ir());
}

#[test]
fn an_optimizer_updates_in_place_in_the_product_of_its_gradient() {
    let mut program =
        build(|g| _ = Fc::new(300).without_bias().apply(g.input("x", "f32[n, 200]")).tanh().sum().named("loss"));
    Adam::new(0.1).minimize(&mut program, "loss").unwrap();
    let explanation = explain(&program, &[("x", &random(0, [2, 200]))], &NO_FETCHES);
    assert!(explanation.peak_memory() < 200 * 300 * 4 / 10, "no copy of the weight exists\n{explanation}");
}

#[test]
fn a_chain_reuses_its_memory() {
    let peak = |layers: usize, rows: usize| {
        let program = build(|g| {
            let layer = Fc::new(64).name("shared");
            (0..layers).fold(g.input("x", "f32[n, 64]"), |x, _| layer.apply(x).tanh()).sum().named("out");
        });
        explain(&program, &[("x", &random(0, [rows, 64]))], &["out"]).peak_memory()
    };
    assert_eq!(peak(20, 1000), peak(4, 1000));
    assert!((2 * 256_000..3 * 256_000).contains(&peak(20, 1000)));
    assert!(peak(4, 10_000) <= 10 * peak(4, 1000));
}

#[test]
fn without_optimisation_ops_stay_as_written() {
    let program = build(|g| _ = (g.input("x", [2]) * 1.0).exp().named("out"));
    let explanation =
        Executor::new().with_optimization(false).explain(&program, [("x", &vector([0.0; 2]))], ["out"]).unwrap();
    let ir = explanation.final_ir();
    assert!(ir.contains("mul") && ir.matches("fused").count() == 2, "{ir}");
}

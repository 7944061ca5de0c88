//! The gradient of work that needs no carry stays out of the backward loop.

use rillgraph::nn::{Recurrent, fc};
use rillgraph::{Backward, Executor, Init, Program};

use crate::support::{Feeds, build, check_gradients, differentiated, floats, numbers, ragged, random, run_all};

/// The optimised step of each scan that is not inside another.
fn scan_bodies(program: &Program, feeds: Feeds<'_>) -> Vec<String> {
    let mut program = program.clone();
    program.guard(|g| _ = g.var("out").sin().sum().named("loss")).unwrap();
    let gradients = rillgraph::append_backward(&mut program, "loss").unwrap();
    let fetches = Vec::from_iter(gradients.iter().map(|(_, gradient)| gradient));
    let explanation = Executor::new().explain(&program, feeds.iter().copied(), &fetches).unwrap();
    let nodes = explanation.final_ir().split("\n  %").filter(|node| node.lines().next().unwrap().contains("= scan"));
    nodes.map(str::to_owned).collect()
}

#[test]
fn the_keys_of_a_static_input() {
    let program = build(|g| {
        let (x, source) = (g.input("x", "f32[seqs/steps, 2]"), g.input("source", "f32[seqs/words, 3]"));
        let out = g.dynamic_rnn(|rnn| {
            let (h, keys) = (rnn.memory([2]), fc(fc(rnn.static_input(source), 4).tanh(), 2));
            let context = (keys * h.previous().sequence_expand_as(keys)).sigmoid().sequence_pool(rillgraph::Pool::Sum);
            h.update(context + rnn.step_input(x));
            rnn.output(context)
        });
        out.named("out");
    });
    let feeds = [("x", &ragged(1, &[2, 0, 3], 2)), ("source", &ragged(2, &[3, 2, 0], 3))];
    check_gradients(&program, &feeds);
    let bodies = scan_bodies(&program, &feeds);
    assert!(bodies.len() == 2 && !bodies.concat().contains("matmul"), "{}", bodies.concat());
}

#[test]
fn an_inner_loop_over_a_step_input() {
    let program = build(|g| {
        let x = g.input("x", "f32[docs/sentences/words, 2]");
        let out = g.dynamic_rnn(|rnn| {
            let h = rnn.memory([3]);
            let next = (Recurrent::gru(3).apply(rnn.step_input(x)).last + h.previous()).tanh();
            h.update(next);
            rnn.output(next)
        });
        out.named("out");
    });
    let feeds = [("x", &ragged(1, &[2, 0, 3, 1, 2], 2).with_lengths([1, 0, 4]).unwrap())];
    check_gradients(&program, &feeds);
    for body in scan_bodies(&program, &feeds) {
        assert_eq!(body.matches("= scan").count(), 1, "{body}");
    }
}

#[test]
fn the_static_input_of_an_empty_sequence_may_be_anything() {
    let program = build(|g| {
        let (x, aside) = (g.input("x", "f32[seqs/steps, 2]"), g.input("aside", "f32[seqs, 2]"));
        let scale = g.parameter("scale", [2], Init::Constant(2.0));
        let out = g.dynamic_rnn(|rnn| rnn.output(rnn.step_input(x) * fc((rnn.static_input(aside) * scale).sqrt(), 2)));
        out.sum().named("loss");
    });
    let program = differentiated(program, Backward::new("loss").also("aside"));
    let aside = floats([3, 2], [0.0, f32::NAN, 1.0, 2.0, -1.0, f32::INFINITY]);
    let feeds = [("x", &ragged(1, &[0, 3, 0], 2)), ("aside", &aside)];
    for gradient in run_all(&program, &feeds, ["aside@GRAD", "scale@GRAD", "fc_0.w@GRAD"]).iter().flatten() {
        assert!(numbers(gradient).iter().all(|x| x.is_finite()), "{gradient:?}");
    }
}

#[test]
fn a_state_space_cell_stores_no_broadcast() {
    let program = build(|g| {
        let (x, a) = (g.input("x", "f32[seqs/steps, 5]"), g.input("a", [5, 3]));
        let out = g.dynamic_rnn(|rnn| {
            let (x, h) = (rnn.step_input(x), rnn.memory([5, 3]));
            let (delta, b, c) = (fc(x, 5).softplus(), fc(x, 3), fc(x, 3));
            let next = (delta.unsqueeze(2) * a).exp() * h.previous() + (delta * x).unsqueeze(2) * b.unsqueeze(1);
            h.update(next);
            rnn.output((next * c.unsqueeze(1)).sum_axis(2))
        });
        out.named("out");
    });
    let feeds = [("x", &ragged(1, &[4, 0, 9], 5)), ("a", &random(2, [5, 3]))];
    check_gradients(&program, &feeds);
    // A node of the step itself is indented by four spaces, and one inside a region by six.
    let is_stored_broadcast = |line: &str| line.starts_with("    %") && line.contains("= broadcast");
    let bodies = scan_bodies(&program, &feeds).concat();
    assert!(bodies.contains("= broadcast") && !bodies.lines().any(is_stored_broadcast), "{bodies}");
}

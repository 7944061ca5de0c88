//! Recompute scopes, and how long activations live.

use rillgraph::nn::{BatchNorm, Embedding, Recurrent, TransformerLayer, fc};
use rillgraph::optim::{Adam, Optimizer, Sgd};
use rillgraph::{Backward, ErrorKind, Executor, Guard, Init, NO_FETCHES, Pool, Program, Tensor, Var};

use crate::parallel::replicas;
use crate::support::{build, check_gradients, executors, ids, ragged, threaded};

/// Wraps a part of a model in a recompute scope, or does not.
#[derive(Clone, Copy)]
struct Scopes(bool);

impl Scopes {
    fn around<'g, B: rillgraph::Bundle<'g>>(self, g: &'g Guard, build: impl FnOnce() -> B) -> B {
        if self.0 { g.recompute(build) } else { build() }
    }
}

type Model = for<'g> fn(&'g Guard, Scopes, Var<'g>) -> Var<'g>;

fn forward(model: Model, scopes: Scopes) -> Program {
    build(|g| _ = model(g, scopes, g.input("x", "f32[seqs/steps, 4]")).named("out").tanh().sum().named("total"))
}

/// Checks that three training steps give the same bits with the scopes as without, on each kind of executor.
#[track_caller]
fn check_bits(model: Model) {
    let programs = [false, true].map(|recomputes| {
        let mut program = forward(model, Scopes(recomputes));
        Adam::new(0.01).minimize(&mut program, Backward::new("total").also("x")).unwrap();
        program.verify().unwrap();
        program
    });
    assert!(programs[1].nodes().count() > programs[0].nodes().count() + 1);
    crate::parsing::check_text(&programs[1]);
    let batches = [ragged(1, &[3, 0, 5, 2], 4), ragged(2, &[2], 4), ragged(3, &[4, 4], 4)];
    let [plain, recomputed] = programs.map(|program| {
        let mut seen = Vec::new();
        for mut executor in executors() {
            seen.extend(batches.iter().flat_map(|x| executor.run(&program, [("x", x)], ["total", "x@GRAD"]).unwrap()));
            seen.extend(executor.scope().iter().map(|(_, state)| state.clone()));
        }
        seen.extend(replicas(2).run(&program, [("x", &batches[0])], ["total", "x@GRAD"]).unwrap());
        seen
    });
    assert!(plain == recomputed);
}

#[test]
fn layers_give_the_same_bits() {
    check_bits(|g, scopes, x| {
        (0..2).fold(x, |x, _| scopes.around(g, || TransformerLayer::new(2, 8).apply(x).dropout(0.3)))
    });
    check_bits(|g, scopes, x| scopes.around(g, || BatchNorm::new().apply(fc(x, 4)).relu()));
    check_bits(|g, scopes, x| scopes.around(g, || fc(Recurrent::lstm(3).apply(fc(x, 4).tanh()).steps, 2)));
}

#[test]
fn scopes_nest_and_have_several_results() {
    let model: Model = |g, scopes, x| {
        let [a, b, same, again] = scopes.around(g, || {
            let a = scopes.around(g, || fc(x, 4).tanh());
            [a, scopes.around(g, || fc(a, 4).sigmoid() * a.named("inside")), x, a]
        });
        let [left, right] = a.split(1);
        g.concat(1, [right, left]) * b + same * again + a + g.var("inside")
    };
    check_bits(model);
    check_gradients(&forward(model, Scopes(true)), &[("x", &ragged(1, &[2, 1], 4))]);
}

#[test]
fn scopes_can_be_in_loops_and_hold_host_ops() {
    check_bits(|g, scopes, x| {
        g.dynamic_rnn(|rnn| {
            let (step, h) = (rnn.step_input(x), rnn.memory([4]));
            let next = scopes.around(g, || fc(fc(step + h.previous(), 4).tanh().dropout(0.2), 4).tanh());
            h.update(next);
            rnn.output(next)
        })
    });
    check_bits(|g, scopes, x| {
        let round = |[h, count]: [_; 2]| ([scopes.around(g, || fc(Var::exp(h), 4).tanh()), count + 1.0], h);
        g.while_loop([x, g.fill([], 0.0)], |[_, count]| count.less(2.0), round).0[0]
    });
    check_bits(|g, scopes, x| {
        scopes.around(g, || {
            let kept = fc(x, 4).tanh().sequence_slice(1.0, 2.0).exp();
            g.cond(kept.sum().less(20.0), || kept.sin(), || kept).tanh().sequence_pool(Pool::Sum)
        })
    });
}

#[test]
fn a_run_without_gradients_is_not_affected() {
    let [plain, recomputed] = [false, true].map(|recomputes| {
        let program = forward(|g, scopes, x| fc(scopes.around(g, || fc(x, 4)).relu(), 2), Scopes(recomputes));
        Executor::new().explain(&program, [("x", &ragged(1, &[2], 4))], ["out"]).unwrap().to_string()
    });
    assert_eq!(plain, recomputed);
}

/// The least memory limit, within a few percent, under which a training step runs.
fn memory_needed(program: &Program, feed: (&str, &Tensor)) -> f64 {
    let fits = |limit: f64| match Executor::new().with_threads(1).with_memory_limit(limit as usize).run(
        program,
        [feed],
        NO_FETCHES,
    ) {
        Ok(_) => true,
        Err(error) if error.kind() == ErrorKind::Memory => false,
        Err(error) => panic!("{error}"),
    };
    let (mut low, mut high) = (1e5f64, 1e8f64);
    while high / low > 1.05 {
        let middle = (low * high).sqrt();
        *(if fits(middle) { &mut high } else { &mut low }) = middle;
    }
    high
}

/// Eight blocks of four layers.
fn deep(scopes: Scopes, input: impl Fn(&Guard) -> Var<'_>) -> Program {
    let mut program = build(|g| {
        let block = |x, _| scopes.around(g, || (0..4).fold(x, |x, _| fc(x, 16).tanh()));
        (0..8).fold(input(g), block).mean().named("loss");
    });
    Sgd::new(0.1).minimize(&mut program, "loss").unwrap();
    program
}

#[test]
fn activations_are_freed() {
    let tokens = ids([1; 2000]);
    let looked_up = |recomputes| {
        let program = deep(Scopes(recomputes), |g| Embedding::new(3, 16).apply(g.input("tokens", "i64[n]")));
        memory_needed(&program, ("tokens", &tokens))
    };
    let layer = (2000 * 16 * 4) as f64;
    // An update that waited for the embedding's gradient would keep the gradient of its layer's result too.
    assert!(looked_up(false) < 38.0 * layer, "{}", looked_up(false) / layer);
    assert!(looked_up(true) < 18.0 * layer, "{}", looked_up(true) / layer);
}

#[test]
fn a_bad_index_of_a_gradient_still_changes_nothing() {
    // The table's gradient needs the indices, but no value of the forward lookup is needed.
    let mut program = build(|g| {
        let rows = g.parameter("table", [3, 2], Init::Xavier).gather(g.input("ids", "i64[n]"));
        (rows.sum() + g.parameter("w", [4], Init::Xavier).exp().sum()).named("loss");
    });
    Sgd::new(0.1).minimize(&mut program, "loss").unwrap();
    for threads in [1, 3] {
        let mut executor = threaded(threads);
        executor.run(&program, [("ids", &ids([0, 2]))], NO_FETCHES).unwrap();
        let before = executor.scope().clone();
        let error = executor.run(&program, [("ids", &ids([0, 3]))], NO_FETCHES).unwrap_err();
        assert!(error.to_string().contains("index 3 is outside 0..3"), "{error}");
        assert!(executor.scope().iter().eq(before.iter()));
    }
}

//! The predictor.

use rillgraph::nn::{BatchNorm, Crf, Embedding, Recurrent, SequenceConv, TransformerLayer, fc};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{ErrorKind, Executor, Init, NO_FEEDS, NO_FETCHES, Predictor, Program, Scope, Tensor};

use crate::support::{assert_close, build, floats, ids, vector};

fn batch(seed: u64, lengths: impl IntoIterator<Item = usize>) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    Tensor::from_sequences(
        lengths.into_iter().map(|length| ids((0..length).map(|_| rng.i64(0..9)).collect::<Vec<_>>())),
    )
    .unwrap()
}

fn tagger() -> (Program, Executor) {
    let mut program = build(|g| {
        let words = Embedding::new(9, 20).apply(g.input("words", "i64[seqs/words]")).dropout(0.3);
        let states = Recurrent::lstm(18)
            .bidirectional()
            .apply(BatchNorm::new().apply(SequenceConv::new(20, 3).apply(words)))
            .steps;
        let scores = fc(TransformerLayer::new(3, 40).dropout(0.1).apply(states), 9).named("scores");
        (-Crf::new().log_likelihood(scores, g.input("tags", "i64[seqs/words]")).mean()).named("loss");
        Crf::new().decode(scores).named("best");
    });
    Adam::new(0.01).minimize(&mut program, "loss").unwrap();
    let (mut executor, words) = (Executor::new(), batch(0, [3, 5]));
    executor.run(&program, [("words", &words), ("tags", &words)], NO_FETCHES).unwrap();
    (program, executor)
}

#[test]
fn a_sequence_has_the_same_bits_in_any_batch_on_any_thread() {
    let ((program, mut executor), words) = (tagger(), batch(1, (0..30).map(|sequence| sequence * 7 % 23)));
    let expected = executor.run(&program.for_evaluation(), [("words", &words)], ["scores", "best"]).unwrap();
    for threads in [1, 3] {
        let predictor = Predictor::new(&program, executor.scope(), ["scores", "best"]).unwrap().with_threads(threads);
        assert!(predictor.program().inputs().map(|(name, _)| name).eq(["words"]));
        std::thread::scope(|scope| {
            for share in 0..6 {
                let (predictor, words, expected) = (&predictor, &words, &expected);
                scope.spawn(move || {
                    let own = |all: &Tensor| {
                        Tensor::from_sequences(all.sequences().into_iter().skip(share).step_by(1 + share * share))
                            .unwrap()
                    };
                    assert_eq!(predictor.run([("words", &own(words))]).unwrap(), expected.each_ref().map(own));
                });
            }
        });
    }
}

#[test]
fn it_goes_on_after_errors_and_keeps_its_weights() {
    let ((program, mut executor), words) = (tagger(), batch(1, [4, 2]));
    let predictor = Predictor::new(&program, executor.scope(), ["scores"]).unwrap();
    let first = predictor.run([("words", &words)]).unwrap();
    let failure = |feeds: &[(&str, &Tensor)]| predictor.run(feeds.iter().copied()).unwrap_err().to_string();
    assert!(failure(&[("words", &ids([9]).with_lengths([1]).unwrap())]).starts_with("gather: index 9 is outside 0..9"));
    assert!(failure(&[]).starts_with("the input `words`, i64[seqs/words], is needed but not fed"));
    assert!(failure(&[("words", &ids([1]))]).starts_with("the feed for `words`: has 0 sequence levels"));
    assert!(failure(&[("words", &words), ("tags", &words)]).starts_with("there is no input named `tags`"));
    assert!(failure(&[("fc_0.b", &vector([0.0; 9]))]).starts_with("`fc_0.b` is state"));
    executor.run(&program, [("words", &words), ("tags", &words)], NO_FETCHES).unwrap();
    assert_eq!(predictor.run([("words", &words)]).unwrap(), first);
    assert_eq!(predictor.with_threads(0).run([("words", &words)]).unwrap_err().kind(), ErrorKind::Config);
}

#[test]
fn missing_weights_are_an_error() {
    let error = Predictor::new(&tagger().0, &Scope::new(), ["best"]).unwrap_err();
    assert!(error.to_string().starts_with("there is no stored value named `embedding_0.w`"), "{error}");
}

#[test]
fn sampling_differs_from_run_to_run() {
    let program = build(|g| _ = g.uniform([4]).named("u"));
    let (predictor, mut executor) = (Predictor::new(&program, &Scope::new(), ["u"]).unwrap(), Executor::new());
    for _ in 0..3 {
        assert_eq!(predictor.run(NO_FEEDS).unwrap(), executor.run(&program, NO_FEEDS, ["u"]).unwrap());
    }
}

#[test]
fn pruning_keeps_an_input_that_only_gives_a_size() {
    let program = build(|g| {
        g.input("unused", [1]).exp().named("other");
        g.input("x", "f32[seqs/steps]").sequence_lengths().named("lengths");
    });
    let pruned = program.pruned(["lengths"]).unwrap();
    pruned.verify().unwrap();
    assert_eq!(
        pruned.to_string(),
        "program {\n  input x: f32[seqs/steps]\n  lengths: i64[seqs] = lengths seqs/steps\n}\n"
    );
}

#[test]
fn inputs_that_only_training_needs_are_pruned() {
    let forms: [crate::ops::Op; 4] = [
        |gold, x| x.guard().cond(x.guard().training(), || gold.exp(), || x),
        |gold, x| x.guard().cond(!x.guard().training(), || x, || gold),
        |gold, x| (!x.guard().training()).select(x, gold),
        |gold, x| (x.guard().training() & x.guard().uniform([1]).less(0.5)).select(gold, x),
    ];
    for form in forms {
        let program = build(|g| _ = form(g.input("gold", [1]), g.input("x", [1])).named("y"));
        let predictor = Predictor::new(&program, &Scope::new(), ["y"]).unwrap();
        assert_eq!(predictor.run([("x", &vector([3.0]))]).unwrap(), [vector([3.0])]);
    }
}

#[test]
fn a_head_that_is_added_after_the_optimizer_sees_no_update() {
    let mut program = build(|g| _ = (g.parameter("w", [1], Init::Zeros) * g.input("target", [1])).named("loss"));
    Adam::new(0.1).minimize(&mut program, "loss").unwrap();
    program.guard(|g| _ = (g.var("w") * 2.0).named("y")).unwrap();
    let predictor = Predictor::new(&program, &Scope::from_iter([("w", vector([3.0]))]), ["y"]).unwrap();
    assert_eq!(predictor.run(NO_FEEDS).unwrap(), [vector([6.0])]);
}

#[test]
fn each_caller_can_keep_the_state_that_the_program_assigns() {
    let program = build(|g| {
        let (rows, count) = (g.state("rows", "f32[3, 2]", Init::Zeros), g.state("count", "i64[1]", Init::Zeros));
        let x = BatchNorm::new().apply(g.input("x", "f32[1, 2]")).dropout(0.5);
        g.assign(rows.gather(count), x);
        g.assign(count, count + 1.0);
        g.var("rows").sum_axis(0).named("total");
    });
    let mut executor = Executor::new();
    executor.run(&program.startup(), NO_FEEDS, NO_FETCHES).unwrap();
    let predictor = Predictor::keeping_state(&program, executor.scope(), ["total"]).unwrap();
    assert!(predictor.initial_state().iter().map(|(name, _)| name).eq(["rows", "count"]));
    std::thread::scope(|threads| {
        for caller in 1..4 {
            let (predictor, x) = (&predictor, floats([1, 2], [caller as f32, -1.0]));
            threads.spawn(move || {
                let mut state = predictor.initial_state();
                for runs in 1..=3 {
                    let total = predictor.run_with_state(&mut state, [("x", &x)]).unwrap();
                    let scale = f64::from(runs) / (1.0 + 1e-5f64).sqrt();
                    assert_close(&total[0], [f64::from(caller) * scale, -scale]);
                }
                let full = state.clone();
                assert_eq!(predictor.run_with_state(&mut state, [("x", &x)]).unwrap_err().kind(), ErrorKind::Run);
                assert_eq!(state, full);
                assert_eq!(predictor.run([("x", &x)]).unwrap(), predictor.run([("x", &x)]).unwrap());
                let error = predictor.run_with_state(&mut Scope::new(), [("x", &x)]).unwrap_err();
                assert!(error.to_string().contains("initial_state"));
            });
        }
    });
}

#[test]
fn assigned_state_that_is_read_by_name_has_its_new_value() {
    let program = build(|g| {
        let x = g.input("x", "f32[]");
        let [halved, replaced, scratch] =
            ["halved", "replaced", "scratch"].map(|name| g.state(name, "f32[]", Init::Zeros));
        g.assign(halved, halved + x);
        g.assign(replaced, x * 3.0);
        g.assign(scratch, x * 5.0);
        (g.var("halved") + g.var("replaced") + g.var("scratch")).named("y");
        g.assign(halved, halved * 0.5 + 1.0);
        g.assign(scratch, x);
    });
    let mut executor = Executor::new();
    executor.run(&program.startup(), NO_FEEDS, NO_FETCHES).unwrap();
    let predictor = Predictor::keeping_state(&program, executor.scope(), ["y"]).unwrap();
    let mut state = predictor.initial_state();
    for x in [1.0f32, 2.0, 4.0].map(Tensor::scalar) {
        let expected = executor.run(&program, [("x", &x)], ["y"]).unwrap();
        assert_eq!(predictor.run_with_state(&mut state, [("x", &x)]).unwrap(), expected);
    }
}

//! Narrow arithmetic: its accuracy, its kernels, its files, and training with it.

use rillgraph::formats::{Model, onnx};
use rillgraph::lora::Lora;
use rillgraph::nn::{Conv, Embedding, Fc, Recurrent, TransformerLayer, Window, fc, mean_squared_error};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::precision::{Conversion, ConversionReport, Precision};
use rillgraph::{
    Backward, DType, Executor, GradientCheck, Guard, Init, Interpreter, NO_FEEDS, NO_FETCHES, Program, Scope, Tensor,
    Type, Var,
};

use crate::support::*;

/// Each precision with the most relative error that a few layers may have against f32.
const PRECISIONS: [(Precision, f64); 3] = [(Precision::Bf16, 0.012), (Precision::Int8, 0.03), (Precision::Int4, 0.25)];
/// The interpreter does not round activations, which is the only difference that is allowed.
const ACTIVATION_ERROR: f64 = 0.025;
const LENGTHS: [usize; 4] = [5, 0, 9, 1];

fn relative_error(found: &Tensor, exact: &Tensor) -> f64 {
    let (found, exact) = (numbers(found), numbers(exact));
    let squares: f64 = found.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / exact.iter().map(|x| x * x).sum::<f64>()).sqrt()
}

fn narrowed(program: &Program, conversion: &Conversion) -> (Program, Scope, ConversionReport) {
    let (mut program, mut scope) = (program.clone(), Scope::new());
    let narrowed = conversion.apply(&mut program, &mut scope).unwrap();
    program.verify().unwrap();
    (program, scope, narrowed)
}

fn run(program: &Program, feeds: Feeds<'_>, fetch: &str) -> Tensor {
    let [result] = threaded(1).run(program, feeds.iter().copied(), [fetch]).unwrap();
    result
}

/// The IR after the last pass.
fn compiled(program: &Program, feeds: Feeds<'_>) -> String {
    Executor::new().explain(program, feeds.iter().copied(), ["y"]).unwrap().final_ir().to_owned()
}

/// Checks that all weights are narrowed and stay narrow, and that `y` is near f32 and the interpreter on all executors.
#[track_caller]
fn check(program: &Program, feeds: Feeds<'_>) {
    let exact = run(program, feeds, "y");
    for (precision, tolerance) in PRECISIONS {
        let (narrow, scope, report) = narrowed(program, &Conversion::new(precision));
        assert!(report.kept().next().is_none() && report.converted().next().is_some(), "{report}");
        assert!(narrow.parameters().all(|(_, ty)| ty.rank() < 2 || ty.fixed_shape().unwrap()[0] <= 2), "{narrow}");
        let [interpreted] = Interpreter::new().run(&narrow, feeds.iter().copied(), ["y"]).unwrap();
        let results =
            executors().map(|it| it.with_scope(scope.clone()).run(&narrow, feeds.iter().copied(), ["y"]).unwrap());
        for [[serial], [parallel]] in results.as_chunks().0 {
            assert_eq!(serial, parallel, "{precision} depends on the thread count");
            let errors = [&exact, &interpreted].map(|expected| relative_error(serial, expected));
            assert!(
                errors[0] > 0.0 && errors[0] < tolerance && errors[1] < ACTIVATION_ERROR,
                "{precision}: {errors:?}"
            );
        }
        let text = compiled(&narrow, feeds);
        let is_narrow = |line: &str| ["bf16", "int8", "int4"].iter().any(|format| line.contains(format));
        assert!(text.lines().filter(|line| line.contains("= pack ")).all(is_narrow), "{text}");
        assert!(text.contains("= pack ") || text.contains("= gather"), "{text}");
        assert!(!text.contains("arange"), "a whole weight is decoded:\n{text}");

        let saved = Model::from_bytes(&Model::new(&narrow, &scope).to_bytes().unwrap()).unwrap();
        let loaded = threaded(1).with_scope(saved.scope).run(&saved.program, feeds.iter().copied(), ["y"]).unwrap();
        assert_eq!(loaded, results[0]);
        assert_eq!(Program::parse(&format!("{narrow:#}")).unwrap().to_string(), narrow.to_string());
    }
}

fn weight<'g>(g: &'g Guard, name: &str, shape: impl AsRef<[usize]>) -> Var<'g> {
    g.parameter(name, shape.as_ref(), Init::Normal(0.0, 0.1))
}

#[test]
fn matmuls_take_weights_in_any_orientation() {
    let x = random(0, [7, 45]);
    let matmuls: [for<'g> fn(&'g Guard, Var<'g>) -> Var<'g>; 6] = [
        |_, x| fc(fc(x, 70).relu(), 19),
        |g, x| x.matmul(weight(g, "w", [33, 45]).t()),
        |g, x| weight(g, "w", [20, 45]).matmul(x.t()),
        |g, x| weight(g, "w", [45, 20]).t().matmul(x.t()),
        |g, x| x.matmul((weight(g, "w", [45, 3, 8]) * 0.5).reshape([45, 24]).slice(1, 2..)),
        |g, x| {
            let w = g.parameter("w", "f16[45, 18]", Init::Normal(0.0, 0.1));
            x.cast(DType::F16).matmul(w).cast(DType::F32)
        },
    ];
    for matmul in matmuls {
        check(&build(|g| _ = matmul(g, g.input("x", "f32[n, 45]")).named("y")), &[("x", &x)]);
    }
}

#[test]
fn a_stack_of_matrices_can_share_a_weight() {
    let x = random(0, [3, 40, 36]);
    let matmuls: [for<'g> fn(&'g Guard, Var<'g>) -> Var<'g>; 5] = [
        |g, x| weight(g, "w", [20, 40]).matmul(x),
        |g, x| weight(g, "w", [36, 20]).t().matmul(x.t()),
        |g, x| weight(g, "w", [1, 20, 40]).matmul(x),
        |g, x| x.matmul(weight(g, "w", [1, 36, 20])),
        |g, x| x.matmul(weight(g, "w", [36, 20]).broadcast_to([x.dim(0), 36.into(), 20.into()])),
    ];
    for (matmul, ty) in matmuls.into_iter().flat_map(|it| [(it, "f32[n, 40, 36]"), (it, "f32[3, 40, 36]")]) {
        let program = build(|g| _ = matmul(g, g.input("x", ty)).named("y").pow(2.0).sum().named("loss"));
        check(&program, &[("x", &x)]);
        let program = differentiated(program, Backward::new("loss").freeze("*").also("x"));
        let (narrow, ..) = narrowed(&program, &Conversion::new(Precision::Int8));
        let [found, exact] = [narrow, program].map(|it| run(&it, &[("x", &x)], "x@GRAD"));
        assert!(relative_error(&found, &exact) < ACTIVATION_ERROR);
    }
}

#[test]
fn convolutions_become_narrow_matmuls() {
    let x = random(0, [2, 32, 5, 6]);
    for window in [Window::new([1, 1]), Window::new([3, 3]).padding(1), Window::new([2, 3]).stride(2)] {
        let program = build(|g| _ = Conv::new(12, window).apply(g.input("x", "f32[n, 32, 5, 6]")).relu().named("y"));
        check(&program, &[("x", &x)]);
    }
}

fn words() -> Tensor {
    ids(Vec::from_iter((0..15).map(|at| at * 7 % 40))).with_lengths(LENGTHS).unwrap()
}

fn tagger() -> Program {
    build(|g| {
        let vectors = Embedding::new(40, 36).apply(g.input("words", "i64[seqs/words]"));
        let states = Recurrent::gru(32).apply(Recurrent::lstm(34).apply(vectors).steps).steps;
        fc(states, 5).named("y");
    })
}

#[test]
fn loops_and_lookups_are_narrow_too() {
    check(&tagger(), &[("words", &words())]);
    let x = ragged(0, &LENGTHS, 20);
    let joined = build(|g| {
        let (x, w) = (g.input("x", "f32[seqs/steps, 20]"), weight(g, "w", [44, 24]));
        let states = g.dynamic_rnn(|rnn| {
            let h = rnn.memory([24]);
            let next = g.concat(1, [rnn.step_input(x), h.previous()]).matmul(w).tanh();
            h.update(next);
            rnn.output(next)
        });
        states.named("y");
    });
    check(&joined, &[("x", &x)]);
    let branching = build(|g| {
        let (x, w) = (g.input("x", "f32[n, 40]"), weight(g, "w", [40, 40]));
        g.cond(x.abs().sum().greater(0.0), || x.matmul(w.t()), || x).named("y");
    });
    check(&branching, &[("x", &random(1, [3, 40]))]);
}

#[test]
fn a_tied_table_is_one_weight_of_at_least_eight_bits() {
    let program = build(|g| {
        let table = weight(g, "table", [40, 64]);
        table.gather(g.input("words", "i64[seqs/words]")).tanh().matmul(table.t()).named("y");
    });
    let feeds = [("words", &words())];
    check(&program, &feeds);
    for (precision, _) in PRECISIONS {
        let (narrow, scope, _) = narrowed(&program, &Conversion::new(precision));
        assert_eq!(Vec::from_iter(scope.iter().map(|(name, _)| name)), ["table"]);
        let text = compiled(&narrow, &feeds);
        assert!(text.contains(if precision == Precision::Bf16 { "bf16 packed" } else { "int8 packed" }), "{text}");
        let beyond = ids([3, 40]).with_lengths([2]).unwrap();
        assert!(failure(&narrow, &[("words", &beyond)], "y").contains("index 40 is outside 0..40"));
    }
}

#[test]
fn a_sequence_has_the_same_bits_in_any_batch() {
    let lengths = [60, 3, 0, 51, 1];
    let x = ragged(0, &lengths, 48);
    let program = build(|g| {
        let states = Recurrent::lstm(40).apply(g.input("x", "f32[seqs/steps, 48]")).steps;
        TransformerLayer::new(2, 70).apply(states).named("y");
    });
    for (precision, _) in PRECISIONS {
        let (narrow, scope, _) = narrowed(&program, &Conversion::new(precision));
        let mut executor = threaded(3).with_scope(scope);
        let [together] = executor.run(&narrow, [("x", &x)], ["y"]).unwrap();
        for (sequence, expected) in x.sequences().into_iter().zip(together.sequences()) {
            let length = sequence.shape()[0];
            let [alone] = executor.run(&narrow, [("x", &sequence.with_lengths([length]).unwrap())], ["y"]).unwrap();
            assert_eq!(alone.as_bytes(), expected.as_bytes(), "{precision}");
        }
    }
}

#[test]
fn unsuitable_weights_stay_and_are_listed() {
    let mut infinite = vec![0.5f32; 40 * 8];
    infinite[9] = f32::INFINITY;
    let mut program = build(|g| {
        let x = g.input("x", "f32[n, 40]");
        let results = [
            x.matmul(weight(g, "good", [40, 8])).matmul(weight(g, "shallow", [8, 8])),
            x.matmul(weight(g, "head.w", [40, 8])),
            x.matmul(parameter(g, "infinite", floats([40, 8], &infinite))),
            x.cast(DType::F64).matmul(g.parameter("wide", "f64[40, 8]", Init::Xavier)).cast(DType::F32),
            x.matmul(g.state("filters", [40, 8], Init::Xavier)),
            x.matmul(g.concat(1, ["head.left", "right"].map(|name| weight(g, name, [40, 8])))),
            x.reshape([x.dim(0), 1.into(), 1.into(), 40.into()]).matmul(weight(g, "experts", [2, 40, 8])).flatten(1),
            x + weight(g, "positions", [9, 40]).sum_axis(0),
        ];
        g.concat(1, results).named("y");
    });
    let (narrow, _, report) = narrowed(&program, &Conversion::new(Precision::Int8).keep_f32("head"));
    insta::assert_snapshot!(report, @r"
    int8: 1 of 10 weights
      unchanged (too small): shallow
      unchanged (left out by a pattern): head.w, head.left, right
      unchanged (not finite, or too large): infinite
      unchanged (in f64): wide
      unchanged (not learned): filters
      unchanged (a stack of matrices): experts
      unchanged (used in another way): positions
    ");
    let feeds = [("x", &random(0, [1, 40]))];
    assert_eq!(run(&narrow, &feeds, "y").as_bytes()[32..], run(&program, &feeds, "y").as_bytes()[32..]);
    let (_, _, again) = narrowed(&narrow, &Conversion::new(Precision::Int4));
    assert_eq!(again.kept().next(), Some(("good", "quantised already")));
    let (halves, ..) = narrowed(&program, &Conversion::new(Precision::Bf16));
    assert_eq!(narrowed(&halves, &Conversion::new(Precision::Int8)).2.converted().next(), Some("good"));

    let before = program.to_string();
    let misspelt = Conversion::new(Precision::Int8).keep_f32("haed").apply(&mut program, &mut Scope::new());
    assert!(misspelt.unwrap_err().to_string().contains("did you mean `head`"));
    let mut wrong = Scope::from_iter([("good", random(0, [2, 2]))]);
    assert!(Conversion::new(Precision::Int8).apply(&mut program, &mut wrong).is_err());
    Conversion::new(Precision::F32).apply(&mut program, &mut wrong).unwrap();
    assert_eq!(program.to_string(), before);
}

#[test]
fn a_row_that_is_not_finite_spoils_no_other() {
    let program = build(|g| _ = Fc::new(9).without_bias().apply(g.input("x", "f32[n, 33]")).named("y"));
    let ordinary = random(0, [1, 33]);
    let rows = [&[f32::NAN; 33], &[f32::INFINITY; 33], &[0.0; 33], ordinary.as_slice().unwrap()].concat();
    for (precision, _) in PRECISIONS {
        let (narrow, ..) = narrowed(&program, &Conversion::new(precision));
        let y = numbers(&run(&narrow, &[("x", &floats([4, 33], &rows))], "y"));
        assert!(y[..18].iter().all(|y| !y.is_finite()) && y[18..27] == [0.0; 9]);
        assert_eq!(y[27..], numbers(&run(&narrow, &[("x", &ordinary)], "y")));
        assert_eq!(run(&narrow, &[("x", &random(0, [0, 33]))], "y").shape(), [0, 9]);
    }
}

fn regression() -> Program {
    build(|g| {
        let hidden = Fc::new(48).name("first").apply(g.input("x", "f32[seqs/steps, 32]")).tanh();
        let states = Recurrent::lstm(32).name("lstm").apply(hidden).steps;
        let y = Fc::new(4).name("last").apply(states).named("y");
        mean_squared_error(y, g.input("target", y.ty())).named("loss");
    })
}

/// The loss before and after some steps.
fn train(program: &mut Program, executor: &mut Executor) -> [f32; 2] {
    let (x, target) = (ragged(0, &LENGTHS, 32), ragged(1, &LENGTHS, 4));
    Adam::new(0.01).minimize(program, "loss").unwrap();
    let step = |_| executor.run(program, [("x", &x), ("target", &target)], ["loss"]).unwrap()[0].item().unwrap();
    let losses = Vec::from_iter((0..40).map(step));
    [losses[0], losses[39]]
}

#[test]
fn bf16_trains_f32_weights_with_narrow_matmuls_in_both_passes() {
    let [first, last] = train(&mut regression(), &mut threaded(1));
    let (mut before_optimizer, ..) = narrowed(&regression(), &Conversion::new(Precision::Bf16).for_training());
    let mut executor = threaded(3);
    let losses = train(&mut before_optimizer, &mut executor);
    assert!((losses[0] / first - 1.0).abs() < 0.01 && losses[1] < 1.5 * last && last < 0.1 * first, "{losses:?}");
    assert!(executor.scope().iter().all(|(_, state)| state.dtype() != DType::BF16));

    let mut with_optimizer = regression();
    Adam::new(0.01).minimize(&mut with_optimizer, "loss").unwrap();
    let (after_optimizer, scope, _) = narrowed(&with_optimizer, &Conversion::new(Precision::Bf16));
    assert_eq!(scope.iter().len(), 0);
    for program in [before_optimizer, after_optimizer] {
        assert!(program.nodes().filter(|node| node.op() == "matmul").all(|node| node.attributes().contains("bf16")));
    }
}

#[test]
fn a_gradient_keeps_most_of_the_long_tail_of_a_softmax() {
    const CLASSES: usize = 9000;

    let mut program = Program::new();
    // The weights have a common part, which adds up over the tail.
    let build = |g: &Guard| {
        let logits = g.input("x", "f32[n, 64]").matmul(g.parameter("w", [CLASSES, 64], Init::Normal(0.1, 0.02)).t());
        (logits.logsumexp(1) - logits.slice(1, 0..1).squeeze(1) * 0.5).sum().named("loss");
    };
    program.guard(build).unwrap();
    let (narrow, ..) = narrowed(&program, &Conversion::new(Precision::Int8));
    let program = differentiated(narrow, Backward::new("loss").also("x"));
    let x = Tensor::new([1, 64], [0.01f32; 64]).unwrap();
    let [expected] = Interpreter::new().run(&program, [("x", &x)], ["x@GRAD"]).unwrap();
    let [actual] = Executor::new().run(&program, [("x", &x)], ["x@GRAD"]).unwrap();
    // The tail is twice the whole gradient. Only the piece that has the large element rounds some of it away.
    assert!(relative_error(&actual, &expected) < 0.15, "{}", relative_error(&actual, &expected));
}

#[test]
fn gradients_flow_through_quantised_weights() {
    let (x, target) = (ragged(0, &[2, 1], 32), ragged(1, &[2, 1], 4));
    let feeds = [("x", &x), ("target", &target)];
    for precision in [Precision::Int8, Precision::Int4] {
        let (narrow, ..) = narrowed(&regression(), &Conversion::new(precision));
        let backward = Backward::new("loss").freeze("*").also("x");
        GradientCheck::new(backward.clone()).run(&narrow, feeds).unwrap();
        let narrowed_first = differentiated(narrow, backward.clone());
        let (narrowed_last, scope, _) = narrowed(&differentiated(regression(), backward), &Conversion::new(precision));
        assert_eq!(scope.iter().len(), 4, "the backward pass has weights of its own");
        let [expected] = Interpreter::new().run(&narrowed_first, feeds, ["x@GRAD"]).unwrap();
        for program in [narrowed_first, narrowed_last] {
            let [serial, parallel, ..] = executors().map(|mut it| it.run(&program, feeds, ["x@GRAD"]).unwrap());
            assert!(serial == parallel && relative_error(&serial[0], &expected) < ACTIVATION_ERROR);
        }
    }
}

#[test]
fn adapters_train_on_a_narrow_base_and_fit_the_f32_one() {
    let patterns = ["first.w", "lstm", "last.w"];
    let feeds = [("x", &ragged(0, &LENGTHS, 32))];
    for (precision, adapts_first) in [(Precision::Int8, true), (Precision::Int8, false), (Precision::Bf16, false)] {
        let (mut program, mut executor) = (regression(), threaded(1));
        let mut adapters = adapts_first.then(|| Lora::new(4).apply(&mut program, patterns).unwrap());
        let conversion =
            if adapts_first { Conversion::new(precision).for_training() } else { Conversion::new(precision) };
        assert_eq!(conversion.apply(&mut program, executor.scope_mut()).unwrap().converted().count(), 4);
        let adapters = adapters.get_or_insert_with(|| Lora::new(4).apply(&mut program, patterns).unwrap());
        let base = executor.scope().get("first.w").unwrap().clone();
        let [first, last] = train(&mut program, &mut executor);
        assert!(last < 0.3 * first && *executor.scope().get("first.w").unwrap() == base, "{first} {last}");
        let refusal = adapters.merge(executor.scope()).err().map(|error| error.to_string());
        assert_eq!(refusal.is_some_and(|it| it.contains("into the narrow weight")), precision == Precision::Int8);

        let [trained] = executor.run(&program.for_evaluation(), feeds, ["y"]).unwrap();
        let wide_adapters = Lora::new(4).apply(&mut regression(), patterns).unwrap();
        let merged = wide_adapters.merge(&adapters.extract(executor.scope()).unwrap()).unwrap();
        let [found] = Executor::new().with_scope(merged).run(&regression(), feeds, ["y"]).unwrap();
        assert!(relative_error(&found, &trained) < 0.03);
    }
}

#[test]
fn adapters_of_a_model_in_halves_fit_it_whichever_comes_first() {
    for (dtype, adapts_first) in [DType::F16, DType::BF16].into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let original = build(|g| {
            let [table, w] = [("table", [40, 48]), ("w", [33, 48])]
                .map(|(name, shape)| g.parameter(name, Type::new(dtype, shape), Init::Normal(0.0, 0.3)));
            let vectors = table.gather(g.input("words", "i64[seqs/words]")).cast(DType::F32);
            (vectors.matmul(w.cast(DType::F32).t()).named("y") - 1.0).pow(2.0).mean().named("loss");
        });
        let (mut program, mut executor) = (original.clone(), threaded(1));
        let adapt = |program: &mut Program| Lora::new(2).apply(program, ["table", "w"]).unwrap();
        let early = adapts_first.then(|| adapt(&mut program));
        let conversion = Conversion::new(Precision::Int8);
        let conversion = if adapts_first { conversion.for_training() } else { conversion };
        assert!(conversion.apply(&mut program, executor.scope_mut()).unwrap().converted().eq(["table", "w"]));
        let adapters = early.unwrap_or_else(|| adapt(&mut program));
        let feeds = [("words", &words())];
        assert!(!compiled(&program, &feeds).contains("arange"), "a whole weight is decoded");
        Adam::new(0.02).minimize(&mut program, "loss").unwrap();
        (0..30).for_each(|_| _ = executor.run(&program, feeds, ["loss"]).unwrap());
        let [trained] = executor.run(&program.for_evaluation(), feeds, ["y"]).unwrap();

        let merged = adapt(&mut original.clone()).merge(&adapters.extract(executor.scope()).unwrap()).unwrap();
        let [found] = Executor::new().with_scope(merged).run(&original, feeds, ["y"]).unwrap();
        assert!(
            relative_error(&found, &trained) < 0.03 && relative_error(&run(&original, &feeds, "y"), &trained) > 0.3
        );
    }
}

#[test]
fn the_report_finds_the_weight_that_matters() {
    let program = build(|g| {
        let x = g.input("x", "f32[n, 64]");
        let y = (x.matmul(weight(g, "faint", [64, 8])) * 0.01 + x.matmul(weight(g, "loud", [64, 8]))).named("y");
        y.argmax(-1).named("best");
        x.sum().named("untouched");
    });
    let (conversion, feeds) = (Conversion::new(Precision::Int4), Scope::from_iter([("x", random(0, [200, 64]))]));
    let report = conversion.measure(&program, &Scope::new(), &feeds, &["y", "best", "untouched"]).unwrap();
    let fed = [("x", feeds.get("x").unwrap())];
    let expected = relative_error(&run(&narrowed(&program, &conversion).0, &fed, "y"), &run(&program, &fed, "y"));
    assert!((report.outputs[0].relative / expected - 1.0).abs() < 1e-9, "{report}");
    assert!((0.005..0.3).contains(&report.outputs[1].relative) && report.outputs[2].relative == 0.0, "{report}");
    assert!(
        report.weights[0].name == "loud" && report.weights[0].relative > 5.0 * report.weights[1].relative,
        "{report}"
    );
}

#[test]
fn halves_are_prepacked_as_halves() {
    for dtype in [DType::F16, DType::BF16] {
        let program = build(|g| {
            let w = g.parameter("w", format!("{dtype}[37, 50]"), Init::Xavier);
            g.input("x", "f32[n, 50]").matmul(w.cast(DType::F32).t()).matmul(w.cast(DType::F32)).named("y");
        });
        let feeds = [("x", &random(0, [5, 50]))];
        run_all(&program, &feeds, ["y"]);
        assert_eq!(compiled(&program, &feeds).matches(&format!("= pack w {dtype}")).count(), 2);
    }
}

#[test]
fn products_of_quantised_bytes_run_on_the_integer_kernel() {
    let bytes = |seed, dtype: DType, shape: &[usize]| {
        let mut random = fastrand::Rng::with_seed(seed);
        let data =
            Vec::from_iter((0..shape.iter().product()).map(|_| [0, 127, 128, 255, random.u8(..)][random.usize(..5)]));
        Tensor::from_bytes(dtype, shape, &data).unwrap()
    };
    let signs = [DType::U8, DType::I8];
    for (case, [left, right]) in signs.into_iter().flat_map(|left| signs.map(|right| [left, right])).enumerate() {
        let (rows, images) = (bytes(0, left, &[9, 45]), bytes(1, left, &[2, 5, 4, 6]));
        let program = build(|g| {
            let centred = |x: Var<'_>, dtype, seed, zero_shape: &[usize]| {
                let zero = g.constant(&bytes(seed, x.dtype(), zero_shape));
                let x = g.var(x.handle()).cast(dtype);
                if case == 1 { x } else { x - zero.cast(dtype) }
            };
            let (a, b) = (g.input("rows", format!("{left}[n, 45]")), g.constant(&bytes(2, right, &[45, 27])));
            centred(a, DType::F64, 3, &[]).matmul(centred(b, DType::F64, 4, &[27])).cast(DType::I32).named("y");
            let scales = g.constant(&random(5, [27]));
            (centred(a, DType::F32, 3, &[]) * 0.01).matmul(centred(b, DType::F32, 4, &[27]) * scales).named("scaled");

            let x = centred(g.input("images", format!("{left}[m, 5, 4, 6]")), DType::F64, 6, &[]);
            let w = centred(g.constant(&bytes(7, right, &[25, 5, 3, 3])), DType::F64, 8, &[25, 1, 1, 1]);
            let convolution = Conv::new(25, Window::new([3, 3]).padding(1).stride(1 + case % 2)).name("conv");
            let mut callee = Program::new();
            callee.guard(|g| _ = convolution.without_bias().apply(g.input("x", "f64[m, 5, 4, 6]")).named("y")).unwrap();
            g.call(&callee, [("x", x), ("conv.w", w)], ["y"])[0].cast(DType::I32).named("convolved");
        });
        let feeds = [("rows", &rows), ("images", &images)];
        run_all(&program, &feeds, ["y", "scaled", "convolved"]);
        let explanation = Executor::new().explain(&program, feeds, ["y", "scaled", "convolved"]).unwrap();
        let last = explanation.final_ir();
        assert!(!last.contains("f64") && last.contains(" i8"), "{last}");
    }
}

#[test]
fn damaged_narrow_programs_are_refused() {
    let text = |state: &str, node: &str| format!("program {{\n  state w: {state} = zeros\n  y: {node}\n}}");
    let refusal = |state, node| Program::parse(&text(state, node)).unwrap_err().to_string();
    let valid = Program::parse(&text("u32[3, 9]", "f32[20, 3] = dequantize w encoding=int8 order=[1, 0]")).unwrap();
    assert_eq!(numbers(&run(&valid, &[], "y")), [0.0; 60]);
    assert!(refusal("u32[3, 8]", "f32[20, 3] = dequantize w encoding=int8 order=[1, 0]").contains("needs u32[3, 9]"));
    assert!(refusal("u32[3, 9]", "f32[20, 3] = dequantize w encoding=int8 order=[1, 1]").contains("no order"));
    assert!(refusal("u32[3, 1]", "f32[0, 3] = dequantize w encoding=int8 order=[1, 0]").contains("from 1 to"));
    assert!(refusal("u32[3, 9]", "f32[20, 3] = dequantize w encoding=int3 order=[1, 0]").contains("int8"));

    let (narrow, scope, _) = narrowed(&tagger(), &Conversion::new(Precision::Int8));
    let mut executor = Executor::new().with_scope(scope);
    executor.run(&narrow.startup(), NO_FEEDS, NO_FETCHES).unwrap();
    let error = onnx::to_bytes(&Model::new(&narrow, executor.scope())).unwrap_err();
    assert!(error.to_string().contains("has no ONNX form"), "{error}");
}

/// The file has a weight in each encoding, with rows that take a rotation of each length.
#[test]
fn saved_encodings_keep_their_meaning() {
    let model = Model::load(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/saved/narrow-weights.rill")).unwrap();
    let [y] = threaded(1).with_scope(model.scope.clone()).run(&model.program, [("x", &sawtooth())], ["y"]).unwrap();
    assert!(relative_error(&y, model.scope.get("expected").unwrap()) < ACTIVATION_ERROR);
    let [y] =
        Interpreter::new().with_scope(model.scope.clone()).run(&model.program, [("x", &sawtooth())], ["y"]).unwrap();
    assert!(relative_error(&y, model.scope.get("expected").unwrap()) < 1e-6);
}

fn sawtooth() -> Tensor {
    floats([2, 990], Vec::from_iter((0..1980).map(|at| (at * 37 % 101) as f32 / 50.0 - 1.0)))
}

//! Attention that is written as matmuls and a softmax, as imported models have it.

use rillgraph::{Backward, DType, Executor, GradientCheck, Guard, Init, Program, Tensor, Var};

use crate::support::{build, differentiated, random, run_all};

/// Gives the weights from the queries, the transposed keys, and whether each key is a real token.
type Weights = for<'g> fn(Var<'g>, Var<'g>, Var<'g>) -> Var<'g>;

/// Whether a key is at or before a query, where the queries are the last of the tokens.
fn is_visible<'g>(q: Var<'g>, k: Var<'g>) -> Var<'g> {
    let (queries, keys) = (q.guard().arange(q.dim(2)), q.guard().arange(k.dim(3)));
    keys.less_equal((queries + (keys.fill_like(1.0).sum() - queries.fill_like(1.0).sum())).unsqueeze(1))
}

fn or_lowest(is_kept: Var<'_>) -> Var<'_> {
    is_kept.select(is_kept.guard().fill([], 0.0), f64::from(f32::MIN))
}

const CAUSAL_FORMS: [Weights; 4] = [
    |q, k, _| (q.matmul(k) * 0.3 + or_lowest(is_visible(q, k))).softmax(-1),
    |q, k, _| is_visible(q, k).select(q.matmul(k) / 3.0, f64::NEG_INFINITY).softmax(-1),
    |q, k, is_real| (!is_visible(q, k)).select(-1e4, (q * 0.3).matmul(k) + or_lowest(is_real)).softmax(-1),
    |q, k, is_real| {
        let mask = (is_visible(q, k) & is_real).select(q.guard().fill([], 0.0), f64::NEG_INFINITY);
        let weights = ((q * 0.5).matmul(k * 0.5) + mask).softmax(-1);
        weights.not_equal(weights).select(0.0, weights)
    },
];

/// Four heads of queries, which share `key_heads` heads of keys and values.
fn model(weights: Weights, key_heads: usize) -> Program {
    let program = build(|g: &Guard| {
        let q = g.input("q", "f32[n, queries, 4, 3]").transpose([0, 2, 1, 3]);
        let [k, v] = ["k", "v"].map(|name| {
            let x = g.input(name, format!("f32[n, keys, {key_heads}, 3]")).transpose([0, 2, 1, 3]);
            let copies = [x.dim(0), key_heads.into(), (4 / key_heads).into(), x.dim(2), x.dim(3)];
            x.unsqueeze(2).broadcast_to(copies).reshape([x.dim(0), 4.into(), x.dim(2), x.dim(3)])
        });
        let is_real = g.input("is_real", "bool[n, 1, 1, keys]");
        weights(q, k.transpose([0, 1, 3, 2]), is_real).matmul(v).named("y").sin().sum().named("loss");
    });
    differentiated(program, backward())
}

fn backward() -> Backward<'static> {
    Backward::new("loss").also("q").also("k").also("v")
}

/// Two sequences, in the second of which every third key after the first is padding.
fn feeds(queries: usize, keys: usize, key_heads: usize) -> [(&'static str, Tensor); 4] {
    let is_real = Vec::from_iter((0..2 * keys).map(|at| at <= keys || at % 3 > 0));
    [
        ("q", random(1, [2, queries, 4, 3])),
        ("k", random(2, [2, keys, key_heads, 3])),
        ("v", random(3, [2, keys, key_heads, 3])),
        ("is_real", Tensor::new([2, 1, 1, keys], is_real).unwrap()),
    ]
}

const FETCHES: [&str; 4] = ["y", "q@GRAD", "k@GRAD", "v@GRAD"];

#[test]
fn masked_forms_and_their_gradients_are_right() {
    for (weights, key_heads) in CAUSAL_FORMS.into_iter().zip([4, 2, 1, 2]) {
        let program = model(weights, key_heads);
        for (queries, keys) in [(0, 0), (1, 1), (1, 6), (5, 5), (3, 19)] {
            let feeds = feeds(queries, keys, key_heads);
            let feeds = feeds.each_ref().map(|(name, feed)| (*name, feed));
            run_all(&program, &feeds, FETCHES);
            GradientCheck::new(backward()).sample(4).run(&program, feeds).unwrap();
        }
    }
}

#[test]
fn hidden_keys_are_skipped_without_a_change_in_the_results() {
    for weights in CAUSAL_FORMS {
        let (program, feeds) = (model(weights, 2), feeds(230, 260, 2));
        let feeds = feeds.each_ref().map(|(name, feed)| (*name, feed));
        let [fused, as_written] = [true, false]
            .map(|optimizes| Executor::new().with_optimization(optimizes).run(&program, feeds, FETCHES).unwrap());
        for (fused, as_written) in fused.iter().zip(&as_written) {
            assert_eq!(crate::support::tensor_mismatch(fused, as_written, 3e-6), None);
        }
    }
}

#[test]
fn the_memory_of_a_causal_form_and_its_gradient_is_linear() {
    for weights in CAUSAL_FORMS {
        let program = model(weights, 2);
        let [short, long] = [2048, 8192].map(|length| {
            let feeds = feeds(length, length, 2);
            Executor::new().explain(&program, feeds.each_ref().map(|(name, feed)| (*name, feed)), FETCHES).unwrap()
        });
        assert!(long.peak_memory() <= 4 * short.peak_memory(), "{}", long.final_ir());
    }
}

#[test]
fn the_zero_that_replaces_nan_may_be_a_frozen_parameter() {
    let mut program = model(
        |q, k, _| {
            let weights = is_visible(q, k).select(q.matmul(k), f64::NEG_INFINITY).softmax(-1);
            let zero = q.guard().parameter("zero", [], Init::Value(Tensor::scalar(0f32)));
            weights.not_equal(weights).select(zero, weights)
        },
        2,
    );
    program.set_trainable("zero", false).unwrap();
    let (long, short) = (feeds(2048, 2048, 2), feeds(5, 3, 2));
    let [long, short] = [&long, &short].map(|feeds| feeds.each_ref().map(|(name, feed)| (*name, feed)));
    assert!(Executor::new().explain(&program, long, FETCHES).unwrap().peak_memory() < 2048 * 2048);
    assert!(!program.optimized_diagram(["y"]).unwrap().to_string().contains("= exp"));
    run_all(&program, &short, FETCHES);
    run_all(&program, &[&short[..], &[("zero", &Tensor::scalar(0.5f32))]].concat(), ["y"]);
}

#[test]
fn a_query_that_sees_no_key_gives_what_the_ops_would() {
    for weights in CAUSAL_FORMS {
        // With more queries than keys, the first ones come before all keys.
        let feeds = feeds(5, 3, 4);
        run_all(&model(weights, 4), &feeds.each_ref().map(|(name, feed)| (*name, feed)), ["y"]);
    }
}

#[test]
fn it_is_found_with_and_without_heads() {
    let stacked = build(|g| {
        let [q, k, v] = ["q", "k", "v"].map(|name| g.input(name, "f32[n, 9, 2, 8]").transpose([0, 2, 1, 3]));
        let scores = q.matmul(k.transpose([0, 1, 3, 2])) / 3.0 + g.input("mask", "f32[n, 1, 1, 9]");
        scores.softmax(-1).matmul(v).transpose([0, 2, 1, 3]).named("y");
    });
    let headless = build(|g| {
        let [q, k, v] = ["q", "k", "v"].map(|name| g.input(name, "f32[n, 9, 2, 8]").sum_axis(2));
        g.input("mask", "f32[n, 1, 1, 9]");
        (0.5 * q.matmul(k.transpose([0, 2, 1]))).softmax(-1).matmul(v).named("y");
    });
    // The last sequence sees nothing, for which a softmax gives NaN.
    let mask = Vec::from_iter((0..27).map(|at| if at % 4 == 0 || at >= 18 { f32::NEG_INFINITY } else { 0.5 }));
    let ([q, k, v], mask) = ([1, 2, 3].map(|seed| random(seed, [3, 9, 2, 8])), Tensor::new([3, 1, 1, 9], mask));
    let feeds = [("q", &q), ("k", &k), ("v", &v), ("mask", &mask.unwrap())];
    for program in [stacked, headless] {
        run_all(&program, &feeds, ["y"]);
        let explanation = Executor::new().explain(&program, feeds, ["y"]).unwrap();
        let ir = explanation.final_ir();
        assert!(ir.contains("= attention") && !ir.contains("= transpose") && !ir.contains("= exp"), "{ir}");
    }
}

#[test]
fn looking_for_attention_changes_no_other_result() {
    let program = build(|g| {
        g.input("scores", [1, 1, 2]).softmax(-1).named("weights");
        let x = g.input("x", [64]);
        ((x * 2f64.powi(-10)).cast(DType::F16) / 2f64.powi(-16)).named("half");
        (x * g.constant(&random(1, [64])).softmax(0)).named("folded");
    });
    let (x, scores, mut executor) = (random(0, [64]), random(2, [1, 1, 2]), Executor::new());
    let feeds = [("x", &x), ("scores", &scores)];
    let [half, folded, _] = executor.run(&program, feeds, ["half", "folded", "weights"]).unwrap();
    assert_eq!([half, folded], executor.run(&program, feeds, ["half", "folded"]).unwrap());
}

//! Ops on `Var` and layers that are built from other ops, against results that are worked out directly.

use rillgraph::nn::{
    Attention, ContrastiveLoss, Embedding, MultiHeadAttention, Rotary, TransformerLayer, ctc_greedy_decode,
};
use rillgraph::{Backward, DType, Dim, ErrorKind, Executor, GradientCheck, Init, Pool, Program, Tensor, Var};

use crate::parallel::replicas;
use crate::support::{
    Feeds, build, check_gradients, differentiated, expect, failure, floats, ids, numbers, ragged, random, refusal,
    run_all, tensor_mismatch, vector,
};

#[test]
fn l2_normalization_is_finite_at_zero() {
    let program = build(|g| _ = g.input("x", "f32[n, 2]").l2_normalize(-1, 0.5).named("out").sum().named("loss"));
    let program = differentiated(program, Backward::new("loss").also("x"));
    let x = floats([3, 2], [3.0, -4.0, 0.0, 0.0, 0.1, 0.0]);
    let gradient = [0.224, 0.168, 2.0, 2.0, 2.0, 2.0];
    expect(&program, &[("x", &x)], [("out", &[0.6, -0.8, 0.0, 0.0, 0.2, 0.0]), ("x@GRAD", &gradient)]);
    for epsilon in [0.0, 1e-50, 1e50] {
        let message = refusal(|g| _ = g.input("x", [2]).l2_normalize(0, epsilon));
        assert!(message.contains("epsilon must be finite and above 0"), "{message}");
    }
}

#[test]
fn the_contrastive_loss_has_the_values_of_pytorch() {
    let program = build(|g| {
        let (a, b) = (g.input("a", "f32[n, 2]"), g.input("b", "f32[m, 2]"));
        ContrastiveLoss::new(0.5).apply(a, b).named("one_way");
        ContrastiveLoss::new(g.parameter("t", [1], Init::Constant(0.5))).symmetric().apply(a, b).named("out");
    });
    let (a, b) = (floats([3, 2], [1.0, 2.0, -3.0, 1.0, 0.5, 0.0]), floats([3, 2], [2.0, 1.0, 0.0, 1.0, 1.0, 1.0]));
    expect(&program, &[("a", &a), ("b", &b)], [("one_way", &[0.852632]), ("out", &[0.987065])]);
    check_gradients(&program, &[("a", &a), ("b", &b)]);
    for pairs in [0, 1] {
        expect(&program, &[("a", &random(1, [pairs, 2])), ("b", &random(2, [pairs, 2]))], [("out", &[0.0])]);
    }
    let refused = |temperature: f64, shape: [usize; 2]| {
        refusal(|g| _ = ContrastiveLoss::new(temperature).apply(g.input("a", [3, 2]), g.input("b", shape)))
    };
    assert_eq!(refused(0.0, [3, 2]), "contrastive_loss: the temperature must be above 0, not 0");
    assert_eq!(refused(1.0, [4, 2]), "contrastive_loss: the shapes differ");
}

type Unary = for<'g> fn(Var<'g>) -> Var<'g>;

fn integers<'g>(x: Var<'g>, shape: &[usize], data: &[i64]) -> Var<'g> {
    x.guard().constant(&Tensor::new(shape, data).unwrap())
}

#[test]
fn ops_along_an_axis_have_the_values_of_pytorch() {
    let cases: [(Unary, &[f64]); 20] = [
        (|x| x.sort(-1).0, &[1.0, 3.0, 3.0, -2.0, 0.0, 5.0]),
        (|x| x.sort(-1).1, &[1.0, 0.0, 2.0, 2.0, 0.0, 1.0]),
        (|x| x.sort_descending(0).0, &[3.0, 5.0, 3.0, 0.0, 1.0, -2.0]),
        (|x| x.top_k(1, 2).0, &[3.0, 3.0, 5.0, 0.0]),
        (|x| x.top_k(1, x.dim(0)).1, &[0.0, 2.0, 1.0, 0.0]),
        (|x| x.top_k(1, 0).0, &[]),
        (|x| x.flip(0), &[0.0, 5.0, -2.0, 3.0, 1.0, 3.0]),
        (|x| x.roll(1, -4.0), &[1.0, 3.0, 3.0, 5.0, -2.0, 0.0]),
        (|x| x.roll(-1, integers(x, &[], &[1])), &[3.0, 3.0, 1.0, -2.0, 0.0, 5.0]),
        (|x| x.roll(1, integers(x, &[], &[i64::MIN])), &[3.0, 3.0, 1.0, -2.0, 0.0, 5.0]),
        (|x| x.roll(1, integers(x, &[], &[-1]).cast(DType::U64)), &[3.0, 1.0, 3.0, 0.0, 5.0, -2.0]),
        (|x| x.pad(1, 1, 0, 9.0), &[9.0, 3.0, 1.0, 3.0, 9.0, 0.0, 5.0, -2.0]),
        (|x| x.guard().stack(-1, [x, -x]).slice(0, 1..), &[0.0, 0.0, 5.0, -5.0, -2.0, 2.0]),
        (|x| x.narrow(1, x.dim(1) - 2, 2), &[1.0, 3.0, 5.0, -2.0]),
        (|x| x.narrow_at(1, integers(x, &[], &[-2]), 2), &[1.0, 3.0, 5.0, -2.0]),
        (|x| x.narrow_at(1, integers(x, &[2], &[1, 0]), 2), &[1.0, 3.0, 0.0, 5.0]),
        (|x| x.narrow(0, 0, x.argmax(1).max().to_dim()), &[3.0, 1.0, 3.0]),
        (|x| x.scatter_add(1, integers(x, &[2, 2], &[2, 2, 0, 1]), x.slice(1, ..2)), &[3.0, 1.0, 7.0, 0.0, 10.0, -2.0]),
        (|x| x.scatter_add(0, integers(x, &[1, 3], &[1, 0, 1]), x.slice(0, ..1)), &[3.0, 2.0, 3.0, 3.0, 5.0, 1.0]),
        (|x| x.scatter_add(0, integers(x, &[2], &[1, 1]), x), &[3.0, 1.0, 3.0, 3.0, 11.0, -1.0]),
    ];
    for dtype in [DType::F32, DType::I32] {
        let x = floats([2, 3], [3.0, 1.0, 3.0, 0.0, 5.0, -2.0]).cast(dtype).unwrap();
        for (op, expected) in cases {
            let program = build(|g| _ = op(g.input("x", format!("{dtype}[n, m]"))).named("out"));
            expect(&program, &[("x", &x)], [("out", expected)]);
        }
    }
}

/// Ops on `[rows, a, b]` that treat each row apart.
const ROWWISE: [Unary; 12] = [
    |x| x.sort(1).0,
    |x| x.sort_descending(2).0,
    |x| x.flip(1).flip(-1),
    |x| x.roll(2, 1.0),
    |x| x.top_k(1, 1).0,
    |x| x.narrow_at(1, integers(x, &[], &[-1]), 1),
    |x| x.pad(1, 1, x.dim(2), 2.0),
    |x| x.guard().stack(2, [x, x * x]),
    |x| x.pad(2, 0, 2, 1.0).narrow(2, x.dim(2), 2),
    |x| x.pad(2, 1, 1, 1.0).narrow_at(2, x.flatten(1).sum_axis(1).less(0.0).cast(DType::I32), x.dim(2) + 1),
    |x| x.scatter_add(2, x.argsort(2) / 2.0, x * x),
    |x| x.scatter_add(1, x.sum_axis(2).argsort(1) / 2.0, x * x),
];

#[test]
fn rowwise_ops_give_the_same_in_a_step_and_at_the_smallest_sizes() {
    for (op, dtype) in ROWWISE.into_iter().flat_map(|op| [(op, DType::F32), (op, DType::I64)]) {
        let callee = build(|g| _ = op(g.input("x", format!("{dtype}[n, a, b]"))).named("y"));
        let program = build(|g| {
            let x = (g.input("x", "f32[seqs/steps, a, b]") * if dtype.is_float() { 1.0 } else { 9.0 }).cast(dtype);
            op(x).named("whole");
            g.dynamic_rnn(|rnn| rnn.output(op(rnn.step_input(x)))).named("out");
            g.dynamic_rnn(|rnn| rnn.output(g.call(&callee, [("x", rnn.step_input(x))], ["y"])[0])).named("called");
        });
        let sizes = [(&[2, 0, 1][..], 3, 2), (&[1], 1, 1), (&[2], 2, 0), (&[], 2, 2)];
        for (lengths, a, b) in sizes {
            let x = random(1, [lengths.iter().sum(), a, b]).with_lengths(lengths).unwrap();
            let [whole, stepwise, called] = &run_all(&program, &[("x", &x)], ["whole", "out", "called"])[0];
            assert_eq!([whole, whole], [stepwise, called], "{program}");
            if dtype.is_float() && a == 3 {
                check_sampled_gradients(&program, &[("x", &x)]);
            }
        }
    }
}

#[test]
fn ops_along_the_first_axis_take_any_size() {
    let ops: [Unary; 5] = [
        |x| x.sort_descending(0).0,
        |x| x.flip(0).roll(0, 5.0),
        |x| x.pad(0, x.dim(0), 1, 0.5),
        |x| x.scatter_add(0, x.argsort(0) / 2.0, x * x),
        |x| x.narrow_at(0, integers(x, &[], &[0]), x.dim(0)),
    ];
    for op in ops {
        let program = build(|g| _ = op(g.input("x", "f32[n, 2]")).named("out"));
        [0, 1, 3].into_iter().for_each(|rows| check_gradients(&program, &[("x", &random(1, [rows, 2]))]));
    }
}

#[test]
fn a_computed_start_works_in_a_while_loop() {
    let program = build(|g| {
        let x = g.input("x", "f32[n]");
        g.while_loop(g.fill("i64[]", 0.0), |at| at.less(2.0), |at| (at + 1.0, x.narrow_at(0, at, 2))).1.named("out");
    });
    let x = vector([1.0, 2.0, 3.0]);
    expect(&program, &[("x", &x)], [("out", &[1.0, 2.0, 2.0, 3.0])]);
    check_gradients(&program, &[("x", &x)]);
}

#[test]
fn misfits_are_refused_while_building() {
    let cases: [(Unary, &str); 17] = [
        (|x| x.flip(0), "flip: axis 0 is ragged, so this would mix its sequences"),
        (|x| x.sort(0).1, "sort: axis 0 is ragged, so this would mix its sequences"),
        (|x| x.pad(-2, 1, 1, 0.0), "pad: axis 0 is ragged, so this would mix its sequences"),
        (|x| x.top_k(1, 4).0, "top_k: cannot take 4 of 3 elements"),
        (|x| x.roll(2, 1.0), "roll: there is no axis 2"),
        (|x| x.roll(1, x.sum()), "roll: the shift must be one integer, not f32[]"),
        (|x| x.pad(1, x.dim(1) - 4, 0, 0.0), "pad: the amount -1 is negative"),
        (|x| x.narrow(1, 2, 2), "2..4 is not a range of an axis of size 3"),
        (|x| x.narrow_at(1, x.sum(), 2), "narrow_at: expected integers, not f32"),
        (|x| x.narrow(1, 0, x.argmax(1).to_dim()), "to_dim: expected one integer"),
        (|x| x.guard().stack(1, [x, x.slice(1, 1..)]), "stack: the shapes differ"),
        (|x| x.scatter_add(1, x.argmax(1), x), "the indices must have the shape [seqs/steps, 3], to match the values"),
        (|x| x.sequence_filter(x.less(0.0)), "sequence_filter: the mask must be bool[seqs/steps]"),
        (|x| x.merge_levels(-1), "merge_levels: seqs/steps has no size -1 with a level under it"),
        (|x| x.t().sequence_cumsum(), "sequence_cumsum: the rows are not grouped into sequences"),
        (|x| ctc_greedy_decode(x, 3), "ctc_greedy_decode: the blank 3 is not one of the 3 classes"),
        (|x| Embedding::new(5, 3).logits(x), "an embedding without a name has no table to share"),
    ];
    for (op, expected) in cases {
        let message = refusal(|g| _ = op(g.input("x", "f32[seqs/steps, 3]")));
        assert!(message.ends_with(expected), "{message}");
    }
}

#[test]
fn misfits_of_symbolic_sizes_fail_the_run() {
    let cases: [(Unary, &str); 8] = [
        (|x| x.top_k(1, 4).0, "top_k"),
        (|x| x.narrow(1, x.dim(1) - 4, 2), "narrow"),
        (|x| x.narrow(1, 2, x.dim(1) - 4), "narrow"),
        (|x| x.pad(1, 0, Dim::from(2) - x.dim(1), 0.0), "pad"),
        (|x| x.narrow_at(1, integers(x, &[], &[2]), 2), "index 3 is outside 0..3"),
        (|x| x.narrow_at(1, integers(x, &[], &[-1]).cast(DType::U64), 1), "is outside 0..3"),
        (|x| x.scatter_add(1, x.argsort(1) + 1.0, x), "index 3 is outside 0..3"),
        (|x| ctc_greedy_decode(x, 3), "index 3 is outside 0..3"),
    ];
    for (op, expected) in cases {
        let program = build(|g| _ = op(g.input("x", "f32[seqs/steps, m]")).named("out"));
        let message = failure(&program, &[("x", &ragged(1, &[2], 3))], "out");
        assert!(message.contains(expected), "{message}");
    }
}

fn nested(data: &[i64], inner: &[usize], outer: &[usize]) -> Tensor {
    ids(data).with_lengths(inner).unwrap().with_lengths(outer).unwrap()
}

#[test]
fn sequences_are_filtered_summed_and_merged() {
    let program = build(|g| {
        let x = g.input("x", "i64[docs/sentences/words]");
        x.sequence_filter((x % 2.0).equal(1.0)).named("odd");
        x.sequence_cumsum().named("sums");
        g.dynamic_rnn(|rnn| rnn.output(rnn.step_input(x).sequence_cumsum())).named("stepwise");
        x.merge_levels(-2).named("by_document");
        x.merge_levels(0).named("by_sentence");
        x.merge_levels(0).merge_levels(0).named("words");
    });
    let fetches = ["odd", "sums", "stepwise", "by_document", "by_sentence", "words"];
    let big = (1 << 60) + 1;
    let (data, inner, outer) = ([big, 2, 3, 4, 5], [3, 0, 1, 1], [3, 0, 1]);
    let sums = nested(&[big, big + 2, big + 5, 4, 5], &inner, &outer);
    let grouped = |lengths: &[usize]| ids(data).with_lengths(lengths).unwrap();
    let odd = nested(&[big, 3, 5], &[2, 0, 0, 1], &outer);
    let expected = [odd, sums.clone(), sums, grouped(&[4, 0, 1]), grouped(&inner), ids(data)];
    assert_eq!(run_all(&program, &[("x", &nested(&data, &inner, &outer))], fetches)[0], expected);
    for (inner, outer) in [(&[][..], &[][..]), (&[], &[0]), (&[0], &[1])] {
        run_all(&program, &[("x", &nested(&[], inner, outer))], fetches);
    }
}

#[test]
fn merged_levels_serve_later_ops_and_replicas() {
    let x = ragged(1, &[2, 0, 1, 3], 2).with_lengths([1, 2, 1]).unwrap().with_lengths([2, 0, 1]).unwrap();
    for outer in 0..3 {
        let program = build(|g| {
            let merged = g.input("x", "f32[books/pages/lines/words, 2]").merge_levels(outer);
            merged.sequence_softmax().sequence_pool(Pool::First).sequence_pool(Pool::Sum).named("out");
        });
        check_gradients(&program, &[("x", &x)]);
        let [expected] = Executor::new().run(&program, [("x", &x)], ["out"]).unwrap();
        match replicas(2).run(&program, [("x", &x)], ["out"]) {
            Ok([actual]) => assert_eq!(tensor_mismatch(&actual, &expected, 1e-6), None),
            Err(error) => assert_eq!((outer, error.kind()), (0, ErrorKind::Shard), "{error}"),
        }
    }
}

#[test]
fn filters_work_on_replicas() {
    let program = build(|g| {
        let x = g.input("x", "i64[seqs/words]");
        x.sequence_filter(x.greater(1.0)).sequence_cumsum().named("out");
    });
    let x = ids([2, 1, 3, 0, 4, 5]).with_lengths([3, 1, 0, 2]).unwrap();
    let expected = ids([2, 5, 4, 9]).with_lengths([2, 0, 0, 2]).unwrap();
    assert_eq!(replicas(2).run(&program, [("x", &x)], ["out"]).unwrap(), [expected]);
}

#[test]
fn running_sums_are_accurate() {
    let program = build(|g| _ = g.input("x", "f32[seqs/steps]").sequence_cumsum().named("out"));
    let x = vector([f32::INFINITY, 1e30, 1e8, 1.0, -1e8, 0.25]).with_lengths([1, 1, 3, 1]).unwrap();
    let [out] = &run_all(&program, &[("x", &x)], ["out"])[0];
    assert_eq!(out.as_slice::<f32>().unwrap(), [f32::INFINITY, 1e30, 1e8, 1e8, 1.0, 0.25]);
}

#[test]
fn greedy_ctc_decoding_merges_runs_and_drops_blanks() {
    let best = ids([0, 0, 2, 0, 1, 1, 1, 2, 2]).with_lengths([6, 0, 1, 2]).unwrap();
    for (blank, labels, lengths) in [(2, &[0, 0, 1, 1][..], [3, 0, 1, 0]), (0, &[2, 1, 1, 2], [2, 0, 1, 1])] {
        let program = build(|g| {
            ctc_greedy_decode(g.input("best", "i64[seqs/frames]").one_hot(3).cast(DType::F32), blank).named("out");
        });
        assert_eq!(run_all(&program, &[("best", &best)], ["out"])[0], [ids(labels).with_lengths(lengths).unwrap()]);
    }
}

#[test]
fn a_tied_output_layer_trains_the_table() {
    let program = build(|g| {
        let table = Embedding::new(3, 2).name("tokens").init(Init::Value(floats([3, 2], [1., 0., 0.5, 1., -1., 0.25])));
        table.logits(table.apply(g.input("ids", "i64[n]"))).named("out");
    });
    assert!(program.trainable().eq(["tokens.w"]));
    expect(&program, &[("ids", &ids([1]))], [("out", &[0.5, 1.25, -0.25])]);
    check_gradients(&program, &[("ids", &ids([1, 2, 1]))]);
}

/// `sin(phase + i)` for the element `i`.
fn wave(phase: usize, shape: &[usize]) -> Tensor {
    floats(shape, Vec::from_iter((0..shape.iter().product()).map(|i: usize| ((phase + i) as f32).sin())))
}

/// The numbers are those of Llama and GPT-J in the `transformers` package.
#[test]
fn rotary_positions_have_known_values() {
    let program = build(|g| {
        let (x, positions) = (g.input("x", "f32[n, steps, 1, 4]"), g.input("positions", "i64[steps]"));
        let rotary = Rotary::new().base(100.0).positions(positions);
        rotary.apply(x).named("out");
        rotary.interleaved().apply(x).named("interleaved");
        rotary.positions(positions.unsqueeze(0)).apply(x).named("batched");
        rotary.apply(x.squeeze(0)).named("single_steps");
    });
    let half: &[f64] = &[-0.765147, 0.823179, 0.491295, 0.224422, -0.386983, -1.156668, -0.707861, -0.115265];
    let interleaved: &[f64] = &[-0.708073, 0.454649, 0.890666, 0.231193, 0.059445, -1.220144, -0.636951, 0.322487];
    let feeds = [("x", &wave(0, &[1, 2, 1, 4])), ("positions", &ids([1, 7]))];
    expect(&program, &feeds, [("out", half), ("interleaved", interleaved), ("batched", half), ("single_steps", half)]);
    check_gradients(&program, &feeds);
}

#[test]
fn rotary_positions_restart_in_each_sequence() {
    let program = build(|g| {
        let (x, rotary) = (g.input("x", "f32[seqs/steps, 2, 4]"), Rotary::new());
        rotary.apply(x).named("ragged");
        rotary.apply(x.sequence_pad(0.0)).sequence_unpad_as(x).named("dense");
        let positions = x.sequence_positions();
        g.dynamic_rnn(|rnn| rnn.output(rotary.positions(rnn.step_input(positions)).apply(rnn.step_input(x))))
            .named("stepwise");
    });
    let x = random(1, [6, 2, 4]).with_lengths([2, 0, 4]).unwrap();
    let [ragged, dense, stepwise] = &run_all(&program, &[("x", &x)], ["ragged", "dense", "stepwise"])[0];
    assert_eq!([dense, stepwise].map(|other| tensor_mismatch(other, ragged, 1e-6)), [None, None]);
}

/// The numbers are those of PyTorch's `scaled_dot_product_attention`, after Llama's rotary positions.
#[test]
fn grouped_queries_in_a_sliding_window_have_known_values() {
    let program = build(|g| {
        let [q, k, v] = [("q", 4, 2), ("k", 2, 2), ("v", 2, 1)]
            .map(|(name, heads, width)| g.input(name, format!("f32[seqs/steps, {heads}, {width}]")));
        let attention = Attention::new().sliding_window(2).rotary(Rotary::new());
        attention.apply(q, k, v).named("out");
        attention.causal().apply(q, k, v).named("causal");
        let [padded_q, padded_k, padded_v] = [q, k, v].map(|side| side.sequence_pad(0.0));
        attention.apply(padded_q, padded_k, padded_v).named("dense");
    });
    let both: &[f64] = &[
        0.496626, 0.430893, -0.172480, -0.658506, 0.276229, -0.271519, -0.129469, -0.544652, -0.450929, -0.603231,
        -0.713253, -0.021284,
    ];
    let causal: &[f64] = &[
        0.909297, 0.909297, 0.141120, 0.141120, 0.615764, -0.269168, -0.405807, -0.766388, -0.450929, -0.603231,
        -0.713253, -0.021284,
    ];
    let feeds = |lengths: &[usize]| {
        let rows = lengths.iter().sum();
        [(0, 4, 2), (1, 2, 2), (2, 2, 1)]
            .map(|(phase, heads, width)| wave(phase, &[rows, heads, width]).with_lengths(lengths).unwrap())
    };
    let [q, k, v] = feeds(&[3]);
    expect(&program, &[("q", &q), ("k", &k), ("v", &v)], [("out", both), ("dense", both), ("causal", causal)]);
    for lengths in [&[1, 0, 4][..], &[]] {
        let [q, k, v] = feeds(lengths);
        check_sampled_gradients(&program, &[("q", &q), ("k", &k), ("v", &v)]);
    }
}

#[test]
fn attention_dropout_drops_single_weights() {
    // With the identity for values, the result is the weights.
    let layouts: [Unary; 2] = [|x| x, |x| x.sequence_pad(0.0)];
    for layout in layouts {
        let program = build(|g| {
            let x = g.input("x", "f32[seqs/steps, 2, 3]");
            let identity = x.sequence_positions().one_hot(12).cast(DType::F32).unsqueeze(1);
            let v = layout(g.concat(1, [identity, identity]));
            let attention = Attention::new().causal().key_mask(layout(x.sequence_positions().greater(0.0)));
            attention.apply(layout(x), layout(x), v).named("plain");
            attention.dropout(0.25).apply(layout(x), layout(x), v).named("out");
        });
        let feeds = [("x", &random(1, [19, 2, 3]).with_lengths([12, 0, 7]).unwrap())];
        let [plain, out] = run_all(&program, &feeds, ["plain", "out"])[0].each_ref().map(numbers);
        let pairs = || plain.iter().zip(&out);
        assert!(pairs().all(|(plain, out)| *out == 0.0 || (out * 0.75 - plain).abs() < 1e-6));
        let seen = pairs().filter(|(plain, _)| **plain > 0.0);
        let share = seen.clone().filter(|(_, out)| **out == 0.0).count() as f64 / seen.count() as f64;
        assert!((share - 0.25).abs() < 0.1, "{share}");
        let [plain, out] = &run_all(&program.for_evaluation(), &feeds, ["plain", "out"])[0];
        assert_eq!(plain, out);
    }
}

/// A quicker [`check_gradients`] for large programs. It compares a sample of each gradient with finite differences, and
/// runs the executors only for that of the first feed.
#[track_caller]
fn check_sampled_gradients(program: &Program, feeds: Feeds<'_>) {
    let mut program = program.clone();
    program.guard(|g| _ = g.var("out").sin().sum().named("loss")).unwrap();
    let backward = feeds.iter().fold(Backward::new("loss"), |backward, (name, _)| backward.also(name));
    GradientCheck::new(backward.clone()).sample(3).run(&program, feeds.iter().copied()).unwrap();
    run_all(&differentiated(program, backward), feeds, ["out", &format!("{}@GRAD", feeds[0].0)]);
}

#[test]
fn a_transformer_with_attention_dropout_is_fused_only_in_evaluation() {
    let program = build(|g| {
        let attention = Attention::new().causal().sliding_window(2).rotary(Rotary::new()).dropout(0.5);
        let layer = TransformerLayer::new(2, 3).kv_heads(1).attention(attention).activation(Var::tanh);
        layer.apply(g.input("x", "f32[seqs/steps, 4]")).named("out").sin().sum().named("total");
    });
    assert_eq!(program.type_of("transformer_0.qkv.w").unwrap().to_string(), "f32[4, 8]");
    let feeds = [("x", &ragged(1, &[3, 0, 1], 4))];
    check_sampled_gradients(&program, &feeds);
    let ir = |program: &Program, fetch| Executor::new().explain(program, feeds, [fetch]).unwrap().final_ir().to_owned();
    let evaluation = ir(&program.for_evaluation(), "out");
    assert!(evaluation.contains("= attention") && !evaluation.contains("random"), "{evaluation}");
    let training = ir(&differentiated(program, "total"), "transformer_0.qkv.w@GRAD");
    assert!(!training.contains("= attention"), "{training}");
}

#[test]
fn the_options_of_attention_work_in_a_step() {
    for has_positions in [true, false] {
        let program = build(|g| {
            let (source, target) = (g.input("source", "f32[seqs/source, 3]"), g.input("target", "f32[seqs/target, 4]"));
            let layer = |attention| MultiHeadAttention::new(2).kv_heads(1).attention(attention);
            let out = g.dynamic_rnn(|rnn| {
                let (x, h) = (rnn.step_input(target), rnn.memory([4]));
                let (query, source) = (x + h.previous(), rnn.static_input(source));
                let next = if has_positions {
                    let two_queries = g.stack(1, [query, x]);
                    layer(Attention::new().sliding_window(2).rotary(Rotary::new()))
                        .apply_to(two_queries, source)
                        .sum_axis(1)
                } else {
                    layer(Attention::new().dropout(0.5)).apply_to(query, source)
                };
                let next = next.tanh();
                h.update(next);
                rnn.output(next)
            });
            out.named("out");
        });
        check_sampled_gradients(
            &program,
            &[("source", &ragged(0, &[4, 3, 0], 3)), ("target", &ragged(1, &[1, 3, 2], 4))],
        );
    }
}

#[test]
fn misfits_of_attention_are_refused() {
    let cases: [(Unary, &str); 7] = [
        (
            |x| Attention::new().apply(x, x.slice(1, 1..), x.slice(1, 1..)),
            "cannot share 2 key heads among 3 query heads",
        ),
        (
            |x| MultiHeadAttention::new(3).kv_heads(0).apply(x.flatten(1)),
            "cannot share 0 key heads among 3 query heads",
        ),
        (|x| Attention::new().sliding_window(0).apply(x, x, x), "the sliding window is empty"),
        (|x| Attention::new().dropout(1.5).apply(x, x, x), "the rate of dropout must be 0 to 1, not 1.5"),
        (|x| Rotary::new().apply(x.slice(2, 1..)), "cannot make pairs of a width of 3"),
        (|x| Rotary::new().apply(x.sequence_pool(Pool::Sum)), "so they have no positions"),
        (|x| Rotary::new().positions(x.sequence_lengths()).apply(x), "needs one position for each of [seqs/steps]"),
    ];
    for (op, expected) in cases {
        let message = refusal(|g| _ = op(g.input("x", "f32[seqs/steps, 3, 4]")));
        assert!(message.ends_with(expected), "{message}");
    }
}

#[test]
fn scattering_within_rows_works_on_replicas() {
    let program = build(|g| {
        let x = g.input("x", "f32[n, 5]");
        let (values, indices) = x.top_k(1, 2);
        x.scatter_add(1, indices, values.exp()).named("out");
    });
    let feeds = [("x", &random(1, [4, 5]))];
    check_gradients(&program, &feeds);
    assert_eq!(replicas(2).run(&program, feeds, ["out"]).unwrap(), run_all(&program, &feeds, ["out"])[0]);
}

#[test]
fn layers_refuse_what_would_be_wrong_without_a_word() {
    for is_rotary in [false, true] {
        let cause = refusal(|g| {
            let (query, source) = (g.input("query", "f32[seqs, 4]"), g.input("source", "f32[seqs/steps, 4]"));
            let attention =
                if is_rotary { Attention::new().rotary(Rotary::new()) } else { Attention::new().sliding_window(1) };
            MultiHeadAttention::new(2).attention(attention).apply_to(query, source);
        });
        assert!(cause.contains("a lone query has no position"), "{cause}");
    }
    let tokens = Embedding::new(5, 2).name("tokens");
    let cause = refusal(|g| _ = tokens.logits(g.name_scope("encoder", || tokens.apply(g.input("ids", "i64[n]")))));
    assert!(cause.contains("there is no table `tokens.w`"), "{cause}");
}

/// The list of the API does not show whether a trait can be used with `dyn`, so this must keep compiling.
const _: fn(&dyn rillgraph::Operand<'_>, &dyn rillgraph::optim::Optimizer, &dyn rillgraph::extend::CustomOp) =
    |_, _, _| ();

//! `Program::unpad`, against the padded programs that it is given.

use rillgraph::formats::{Model, onnx};
use rillgraph::lora::Lora;
use rillgraph::nn::{Conv, Embedding, Fc, Window, fc};
use rillgraph::precision::{Conversion, Precision};
use rillgraph::{Backward, DType, ErrorKind, Executor, Init, NO_FEEDS, NO_FETCHES, Program, Scope, Tensor};

use crate::padded_models::{
    ADDED, BATCHES, CAUSAL, EVERY_TOKEN, FIRST_TOKEN, Head, LOWEST, RELATIVE, SELECTED, WIDTH, Weights, as_keys, check,
    compare, distances, embedded, factors, feeds_for, is_real, model, model_of, with_gradients,
};
use crate::parallel::replicas;
use crate::support::{build, differentiated, numbers, run_all, tensor_mismatch};

/// The number of operands and the attributes of each attention op.
fn attentions(program: &Program) -> Vec<(usize, String)> {
    program.nodes().filter(|node| node.op() == "attention").map(|it| (it.operands().len(), it.attributes())).collect()
}

const ALL_RAGGED: &str = "9 of 9 matmuls with weights and 2 of 2 attentions run on real tokens alone";

#[test]
fn masks_that_hide_padded_keys_leave_nothing_padded() {
    let windowed: Weights = |scores, mask| SELECTED(distances(mask).abs().less(3.0).select(scores, -1e9), mask);
    let stored_triangle: Weights = |scores, mask| {
        let lower = Tensor::new([8, 8], Vec::from_iter((0..64).map(|at| at % 8 <= at / 8))).unwrap();
        let steps = mask.guard().arange(mask.dim(1));
        ADDED(mask.guard().constant(&lower).gather(steps).t().gather(steps).t().select(scores, LOWEST), mask)
    };
    let by_pairs: Weights = |scores, mask| {
        let mask = as_keys(mask);
        (mask * mask.t()).equal(0.0).select(LOWEST, scores).softmax(-1)
    };
    let regrouped: Weights = |scores, mask| {
        let stack = [scores.dim(0) * 2, scores.dim(2), scores.dim(3)];
        as_keys(is_real(mask)).select(scores, LOWEST).reshape(stack).softmax(-1).reshape(scores.ty().shape())
    };
    for weights in [ADDED, SELECTED, CAUSAL, RELATIVE, windowed, stored_triangle, by_pairs, regrouped] {
        assert_eq!(check(&model(weights, EVERY_TOKEN)).1, ALL_RAGGED);
    }
}

#[test]
fn a_mask_that_says_nothing_more_goes_and_the_gradient_is_fused() {
    for (weights, attributes) in [(SELECTED, "scale=1.0"), (CAUSAL, "scale=1.0 causal")] {
        let (unpadded, _) = model(weights, EVERY_TOKEN).unpad("mask").unwrap();
        assert_eq!(attentions(&unpadded), [(); 2].map(|()| (3, attributes.to_owned())));
        let (training, _) = with_gradients(&unpadded);
        assert_eq!(training.nodes().filter(|node| node.op() == "attention_gradient").count(), 2);
    }
}

#[test]
fn attention_without_a_kernel_stays_padded_between_ragged_matmuls() {
    let capped: Weights = |scores, mask| ADDED(scores.tanh() * 3.0, mask);
    let dropped: Weights = |scores, mask| CAUSAL(scores, mask).dropout(0.3);
    // With zeros for the padded keys, this would divide zero by zero.
    let signed: Weights = |scores, mask| ADDED(scores / scores.abs().sqrt(), mask);
    let spelt_out: Weights = |scores, mask| {
        let scores = as_keys(is_real(mask)).select(scores, LOWEST);
        let exp = (scores - scores.max_keepdims(-1).stop_gradient()).exp();
        exp / exp.sum_keepdims(-1)
    };
    for weights in [capped, dropped, spelt_out] {
        let (_, report) = check(&model(weights, EVERY_TOKEN));
        assert!(report.starts_with("9 of 9 matmuls with weights and 0 of"), "{report}");
    }
    let padded = model(signed, EVERY_TOKEN);
    let feeds = feeds_for(&padded, BATCHES[0]);
    let y = [padded.clone(), padded.unpad("mask").unwrap().0].map(|program| {
        let feeds = feeds.iter().map(|(name, tensor)| (*name, tensor));
        Executor::new().run(&with_gradients(&program).0, feeds, ["real"]).unwrap()
    });
    assert_eq!(tensor_mismatch(&y[1][0], &y[0][0], 1e-4), None);
}

#[test]
fn keys_stay_padded_unless_they_are_shown_to_be_hidden() {
    let unmasked: Weights = |scores, _| scores.softmax(-1);
    let too_weak: Weights = |scores, mask| (scores + as_keys(mask).cast(DType::F32) * 3.0).softmax(-1);
    let inverted: Weights = |scores, mask| as_keys(is_real(mask)).select(LOWEST, scores).softmax(-1);
    let of_queries: Weights = |scores, mask| as_keys(is_real(mask)).t().select(scores, LOWEST).softmax(-1);
    // The first query sees no key, and so attends to all of them equally.
    let strictly_causal: Weights = |scores, mask| SELECTED(distances(mask).greater(0.0).select(scores, LOWEST), mask);
    for weights in [unmasked, too_weak, inverted, of_queries, strictly_causal] {
        let (_, report) = check(&model(weights, EVERY_TOKEN));
        assert!(report.contains("has no mask that is shown to hide the padded keys"), "{report}");
    }
}

#[test]
fn pooling_that_ignores_the_padding_is_ragged() {
    let mean: Head = |h, mask| (h * factors(mask)).sum_axis(1) / factors(mask).sum_axis(1).maximum(1e-9);
    let maximum: Head = |h, mask| is_real(mask).unsqueeze(2).select(h, -2.0).max_axis(1);
    let by_matmul: Head = |h, mask| factors(mask).t().matmul(h).squeeze(1);
    for head in [mean, maximum, by_matmul] {
        assert_eq!(check(&model(ADDED, head)).1, ALL_RAGGED.replace('9', "8"));
    }
    let attentive: Head = |h, mask| ((fc(h, 1) + (1.0 - factors(mask)) * LOWEST).softmax(1) * h).sum_axis(1);
    let (_, report) = check(&model(SELECTED, attentive));
    assert!(report.starts_with(ALL_RAGGED) && report.contains("if it has no real token"), "{report}");
}

#[test]
fn a_sequence_keeps_its_padding_in_the_runs_that_read_it() {
    let last: Head = |h, mask| h.pick((mask.sum_axis(1) - 1.0).maximum(0.0));
    let second: Head = |h, mask| {
        let index = mask.guard().arange(mask.dim(1)).max().minimum(1.0);
        h.transpose([1, 0, 2]).gather(index)
    };
    let flat: Head = |h, mask| {
        let starts = mask.guard().arange(mask.dim(0)) * mask.fill_like(1.0).sum_axis(1);
        h.reshape([h.dim(0) * h.dim(1), h.dim(2)]).gather(starts + mask.argmax(1))
    };
    for (weights, head) in
        [(ADDED, FIRST_TOKEN), (CAUSAL, FIRST_TOKEN), (SELECTED, last), (RELATIVE, second), (CAUSAL, flat)]
    {
        let (_, report) = check(&model(weights, head));
        assert!(report.starts_with(&ALL_RAGGED.replace('9', "8")), "{report}");
        assert!(report.ends_with("reads one of its padded positions"), "{report}");
    }
}

#[test]
fn what_mixes_padded_positions_in_stays_padded_and_is_reported() {
    let convolved: Head = |h, _| fc(Conv::new(4, Window::new([3]).padding(1)).apply(h.t()).t(), 3);
    let heads: [(Head, &str); 3] = [
        (convolved, "conv mixes padded positions with real ones"),
        (|h, _| h.mean_axis(1), "reduces over padded positions too"),
        (|h, _| fc(h.cumsum(1), 3), "cumsum mixes padded positions with real ones"),
    ];
    for (head, cause) in heads {
        let (_, report) = check(&model(ADDED, head));
        assert!(report.contains("2 attentions, since") && report.contains(cause), "{report}");
    }
    // Padding that is set to zero first does not need the layers before it.
    let masked: Head = |h, mask| (h * factors(mask)).cumsum(1);
    assert_eq!(check(&model(ADDED, masked)).1, ALL_RAGGED.replace('9', "8"));
}

#[test]
fn the_keys_of_attention_from_another_sequence_are_ragged() {
    let head: Head = |h, mask| {
        let queries = h.guard().parameter("queries", [2, WIDTH], Init::Xavier);
        let scores = queries.matmul(fc(h, WIDTH).t()).unsqueeze(1);
        SELECTED(scores, mask).matmul(h.unsqueeze(1)).flatten(1)
    };
    let (_, report) = check(&model(CAUSAL, head));
    assert!(report.starts_with("9 of 9 matmuls with weights and 2 of 3"), "{report}");
    assert!(report.contains("has queries from another sequence"), "{report}");
}

#[test]
fn the_constants_of_a_mask_may_be_frozen_parameters() {
    let stored: Weights = |scores, mask| {
        let lowest = mask.guard().shared_parameter("lowest", [], Init::Value(Tensor::scalar(f32::MIN)));
        (scores + (1.0 - as_keys(is_real(mask)).cast(DType::F32)) * lowest).softmax(-1)
    };
    let mut padded = model(stored, EVERY_TOKEN);
    assert!(padded.unpad("mask").unwrap().1.to_string().contains("still padded"));
    padded.set_trainable("lowest", false).unwrap();
    let (unpadded, report) = padded.unpad("mask").unwrap();
    assert_eq!(report.to_string(), ALL_RAGGED);
    assert!(attentions(&unpadded).iter().all(|(operands, _)| *operands == 3));
}

#[test]
fn ops_on_the_other_axes_and_annotations_are_ragged() {
    let head: Head = |h, _| {
        let g = h.guard();
        let by_step = h.transpose([1, 2, 0]).cumsum(1).log_softmax(1).transpose([0, 2, 1]);
        let [a, b] = fc(by_step.reshape([h.dim(1) * h.dim(0), h.dim(2)]), 4).split(1);
        let pairs = g.concat(1, [b, a]).reshape([h.dim(1), h.dim(0), 2.into(), 2.into()]);
        let mixed = pairs.matmul(pairs.t()).sum_axis(2).transpose([1, 0, 2]).dropout(0.2);
        let rounded = g.custom_gradient(mixed, mixed.floor(), |dy| dy * 0.5);
        let swapped = rounded.transpose([2, 0, 1]).gather(1.0 - g.arange(2)).transpose([1, 2, 0]);
        g.recompute(|| fc(swapped + h.argmax(2).one_hot(WIDTH).cast(DType::F32).slice(2, ..2), 3).tanh())
    };
    assert_eq!(check(&model(ADDED, head)).1, ALL_RAGGED.replace('9', "10"));
}

#[test]
fn the_mask_may_have_any_dtype_and_sizes_of_its_own() {
    for mask in ["bool[batch, time]", "f32[batch, time]", "u8[rows, time]", "i32[rows, columns]"] {
        assert_eq!(check(&model_of(["i64[batch, time]", mask], SELECTED, EVERY_TOKEN)).1, ALL_RAGGED, "{mask}");
    }
    // These sizes are also those of the heads and the width.
    let fixed: [(&str, &[&str]); 4] =
        [("2, 6", &["xx.x..", ".xxxxx"]), ("2, 3", &["xx.", "..x"]), ("1, time", &["x.x."]), ("2, 2", &["x.", "xx"])];
    for (sizes, rows) in fixed {
        let ty = format!("i64[{sizes}]");
        for head in [EVERY_TOKEN, |h, _| h.slice(1, ..1).squeeze(1)] {
            let padded = model_of([&ty, &ty], CAUSAL, head);
            let (unpadded, report) = padded.unpad("mask").unwrap();
            assert!(!report.to_string().contains("still padded"), "{sizes}: {report}");
            compare(&padded, &unpadded, &[rows]);
        }
    }
}

#[test]
fn any_nonzero_number_marks_a_real_position() {
    let weighted: Head = |h, mask| (h * factors(mask)).sum_axis(1);
    let padded = model_of(["i64[batch, time]", "f32[batch, time]"], SELECTED, weighted);
    let [ids, _] = feeds_for(&padded, &["xxx"]);
    let feeds = [(ids.0, &ids.1), ("mask", &Tensor::new([1, 3], [-2f32, 0.0, 0.5]).unwrap())];
    let [expected, actual] = [&padded, &padded.unpad("mask").unwrap().0].map(|it| run_all(it, &feeds, ["y"]).remove(0));
    assert_eq!(tensor_mismatch(&actual[0], &expected[0], 1e-5), None);
}

#[test]
fn names_state_and_updates_carry_over() {
    let mut padded = build(|g| {
        let (ids, mask) = (g.input("ids", "i64[batch, time]"), g.input("mask", "i64[batch, time]"));
        let hidden = fc(embedded(g, ids), 2).named("hidden");
        let seen = g.state("seen", "i64[]", Init::Zeros);
        g.assign(seen, seen + mask.sum().named("count"));
        Fc::new(3).name("head").apply(hidden.t().named("turned").t()).named("y");
    });
    padded.set_trainable("head", false).unwrap();
    let (unpadded, _) = check(&padded);
    assert!(unpadded.trainable().eq(padded.trainable()));
    assert_eq!(unpadded.type_of("turned").unwrap_err().kind(), ErrorKind::Name);
    let feeds = feeds_for(&padded, &["x.", "xx"]);
    let feeds = || feeds.iter().map(|(name, tensor)| (*name, tensor));
    let [hidden, count, seen] = Executor::new().run(&unpadded, feeds(), ["hidden", "count", "seen"]).unwrap();
    let mut expected = numbers(&Executor::new().run(&padded, feeds(), ["hidden"]).unwrap()[0]);
    expected[2..4].fill(0.0);
    assert_eq!((numbers(&hidden), numbers(&count), numbers(&seen)), (expected, vec![3.0], vec![3.0]));
}

#[test]
fn the_result_is_an_ordinary_program() {
    let (unpadded, _) = model(CAUSAL, FIRST_TOKEN).unpad("mask").unwrap();
    let feeds = feeds_for(&unpadded, BATCHES[2]);
    let feeds = [(feeds[0].0, &feeds[0].1), (feeds[1].0, &feeds[1].1)];
    let [expected] = run_all(&unpadded, &feeds, ["y"]).remove(0);
    let mut executor = Executor::new();
    executor.run(&unpadded.startup(), NO_FEEDS, NO_FETCHES).unwrap();
    let agrees = |program: &Program, scope: &Scope, tolerance| {
        let [y] = Executor::new().with_scope(scope.clone()).run(program, feeds, ["y"]).unwrap();
        assert_eq!(tensor_mismatch(&y, &expected, tolerance), None);
    };

    let (saved, folder) = (Model::new(&unpadded, executor.scope()), tempfile::tempdir().unwrap());
    saved.save(folder.path().join("model.rill")).unwrap();
    let exported = onnx::Import::new().from_bytes(&onnx::to_bytes(&saved).unwrap()).unwrap();
    for model in [Model::load(folder.path().join("model.rill")).unwrap(), exported] {
        agrees(&model.program, &model.scope, 1e-5);
    }
    agrees(&unpadded.unpad("mask").unwrap().0, executor.scope(), 1e-5);

    let (training, names) = with_gradients(&unpadded);
    let whole = Executor::new().run(&training, feeds, Vec::from_iter(&names)).unwrap();
    for count in [2, 5] {
        for (shared, whole) in replicas(count).run(&training, feeds, Vec::from_iter(&names)).unwrap().iter().zip(&whole)
        {
            assert_eq!(tensor_mismatch(shared, whole, 1e-5), None);
        }
    }

    let [mut before, mut after] = [model(CAUSAL, FIRST_TOKEN), unpadded];
    [&mut before, &mut after].into_iter().for_each(|it| drop(Lora::new(2).apply(it, ["fc_*"]).unwrap()));
    compare(&before, &after, &BATCHES[..2]);
}

#[test]
fn narrow_weights_give_the_same_with_and_without_padding() {
    let padded = build(|g| {
        g.input("mask", "i64[batch, time]");
        fc(fc(Embedding::new(9, 128).apply(g.input("ids", "i64[batch, time]")), 128).tanh(), 128).named("y");
    });
    for precision in [Precision::Bf16, Precision::Int8] {
        let [expected, actual] = [padded.clone(), padded.unpad("mask").unwrap().0].map(|mut program| {
            let mut scope = Scope::new();
            let report = Conversion::new(precision).apply(&mut program, &mut scope).unwrap();
            assert!(report.converted().count() >= 2, "{report}");
            let feeds = feeds_for(&program, &["xxx."]);
            let feeds = feeds.iter().map(|(name, tensor)| (*name, tensor));
            numbers(&Executor::new().with_scope(scope).run(&program, feeds, ["y"]).unwrap()[0])
        });
        assert_eq!(actual[..3 * 128], expected[..3 * 128]);
    }
}

#[test]
fn it_can_be_called_on_sequences_that_the_caller_pads() {
    let padded = model(ADDED, FIRST_TOKEN);
    let words = Tensor::new([6], [1i64, 2, 3, 4, 5, 6]).unwrap().with_lengths([1, 0, 3, 2]).unwrap();
    let [expected, actual] = [&padded, &padded.unpad("mask").unwrap().0].map(|encoder| {
        let program = build(|g| {
            let words = g.input("words", "i64[seqs/words]");
            let arguments = [("ids", words.sequence_pad(0.0)), ("mask", words.sequence_mask().cast(DType::I64))];
            g.call(encoder, arguments, ["y"])[0].named("y").sin().sum().named("loss");
        });
        let program = differentiated(program, Backward::new("loss"));
        replicas(2).run(&program, [("words", &words)], ["y", "fc_0.w@GRAD"]).unwrap()
    });
    actual
        .iter()
        .zip(&expected)
        .for_each(|(actual, expected)| assert_eq!(tensor_mismatch(actual, expected, 1e-5), None));
}

#[test]
fn a_wrong_mask_or_existing_gradients_are_refused() {
    let program = build(|g| {
        g.input("flags", "bool[batch]");
        g.input("mask", "bool[batch, time]");
        fc(g.input("x", "f32[batch, time, 2]"), 1).sum().named("loss");
    });
    let refusal = |program: &Program, mask| program.unpad(mask).unwrap_err().to_string();
    assert!(refusal(&program, "masks").contains("`masks`"));
    assert!(
        refusal(&program, "flags").contains("must be `[batch, time]` of integers, floats or bool, not bool[batch]")
    );
    assert!(refusal(&differentiated(program, "loss"), "mask").contains("already has gradients"));
}

#[test]
fn the_text_of_a_small_program() {
    let padded = build(|g| {
        let (x, mask) = (g.input("x", "f32[batch, time, 4]"), g.input("mask", "bool[batch, time]"));
        let q = x.matmul(g.parameter("w", [4, 4], Init::Xavier));
        mask.unsqueeze(1).select(q.matmul(x.t()), f64::NEG_INFINITY).softmax(-1).matmul(x).named("y");
    });
    insta::assert_snapshot!(padded.unpad("mask").unwrap().0);
}

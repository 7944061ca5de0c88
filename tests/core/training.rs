//! Schedules, groups, freezing, accumulation and sparse updates.

use rillgraph::nn::{BatchNorm, CrossEntropy, Embedding, Fc, Recurrent, accuracy, fc};
use rillgraph::optim::{Adam, AdamW, Optimizer, Schedule, Sgd};
use rillgraph::{Backward, Executor, Init, NO_FEEDS, NO_FETCHES, Program, Tensor, append_backward};

use crate::support::{
    assert_close, build, executors, expect, floats, ids, numbers, ragged, random, run_all, tensor_mismatch, vector,
};

fn trained<'a>(mut program: Program, optimizer: impl Optimizer, loss: impl Into<Backward<'a>>) -> Program {
    optimizer.minimize(&mut program, loss).unwrap();
    program
}

#[test]
fn schedules() {
    let cases = [
        (Schedule::linear(1.0, 0.25, 3), [1.0, 0.75, 0.5, 0.25, 0.25]),
        (Schedule::steps(1.0, 0.5, 1).warmup(2), [0.5, 1.0, 1.0, 0.5, 0.25]),
        (Schedule::cosine(1.0, 0.0, 2), [1.0, 0.5, 0.0, 0.0, 0.0]),
        (Schedule::inverse_sqrt(1.0, 1), [1.0, 0.5f64.sqrt(), 0.577350, 0.5, 0.447214]),
        (Schedule::custom(|t| t % 2.0), [0.0, 1.0, 0.0, 1.0, 0.0]),
    ];
    for (schedule, rates) in cases {
        let program =
            trained(build(|g| _ = (-g.parameter("w", [], Init::Zeros)).named("loss")), Sgd::new(schedule), "loss");
        let mut executor = Executor::new();
        rates
            .into_iter()
            .for_each(|rate| assert_close(&executor.run(&program, NO_FEEDS, ["sgd_0.rate"]).unwrap()[0], [rate]));
        assert_close(executor.scope().get("w").unwrap(), [rates.iter().sum()]);
    }
}

fn three_parameters() -> Program {
    build(|g| {
        _ = ["a.w", "a.b", "z.b"]
            .map(|name| -g.parameter(name, [], Init::Zeros))
            .into_iter()
            .reduce(|a, b| a + b)
            .unwrap()
            .named("loss")
    })
}

#[test]
fn groups_have_their_own_optimizers() {
    let optimizer = Sgd::new(1.0).group("*.b", Sgd::new(2.0)).group("z", Adam::new(3.0));
    expect(&trained(three_parameters(), optimizer, "loss"), &[], [("a.w", &[1.0]), ("a.b", &[2.0]), ("z.b", &[3.0])]);
}

#[test]
fn a_pattern_that_matches_nothing_is_an_error() {
    let errors = [
        Sgd::new(1.0).group("a.x", Sgd::new(2.0)).minimize(&mut three_parameters(), "loss"),
        Sgd::new(1.0).minimize(&mut three_parameters(), Backward::new("loss").freeze("a.x")),
        Sgd::new(1.0).minimize(&mut three_parameters(), Backward::new("loss").sparse("a.x")),
    ];
    for error in errors.map(|outcome| outcome.unwrap_err().to_string()) {
        assert!(
            error.contains("there is no parameter or scope named `a.x`") && error.contains("did you mean `a.w`"),
            "{error}"
        );
    }
}

#[test]
fn a_frozen_part_costs_no_backward_work() {
    let model = build(|g| {
        let x = g.input("x", "f32[seqs/steps, 2]");
        let encoded = g.name_scope("encoder", || Recurrent::lstm(3).apply(x).last);
        Fc::new(1).name("head").apply(encoded).sum().named("loss");
    });
    let program = trained(model.clone(), AdamW::new(0.1), Backward::new("loss").freeze("encoder"));
    assert_eq!(program.to_string().matches(" = scan ").count(), 1, "{program}");
    assert!(!program.to_string().contains("wx@"), "{program}");
    let feeds = [("x", &ragged(0, &[2, 3], 2))];
    let [before, after] =
        [&model, &program].map(|program| run_all(program, &feeds, ["encoder.lstm_0.l0.fwd.wx", "head.w"]).remove(0));
    assert!(before[0] == after[0] && before[1] != after[1]);
}

#[test]
fn accumulated_batches_weigh_as_much_as_their_counts() {
    let model = build(|g| {
        let x = g.input("x", "f32[n]");
        (g.parameter("w", [], Init::Constant(1.0)) * x).mean().named("loss");
        x.fill_like(1.0).sum().named("count");
    });
    let program = trained(model, Sgd::new(1.0).accumulate(3, "count"), "loss");
    for mut executor in executors() {
        for (x, w) in [(&[1.0, 2.0, 3.0][..], 1.0), (&[], 1.0), (&[10.0], -3.0), (&[], -3.0), (&[], -3.0), (&[], -3.0)]
        {
            assert_close(&executor.run(&program, [("x", &vector(x))], ["w"]).unwrap()[0], [w]);
        }
    }
}

#[test]
fn accumulating_equals_one_large_batch() {
    let model = build(|g| {
        let (words, entropy) = (g.input("words", "i64[seqs/words]"), CrossEntropy::new().ignore(0));
        entropy.apply(fc(Recurrent::gru(3).apply(Embedding::new(4, 2).apply(words)).steps, 4), words).named("loss");
        entropy.count(words).named("count");
    });
    let optimizer = || Adam::new(Schedule::linear(0.1, 0.0, 4)).clip_by_global_norm(0.1);
    let (whole, parts) =
        (trained(model.clone(), optimizer(), "loss"), trained(model, optimizer().accumulate(2, "count"), "loss"));
    let sequences = [ids([1, 2, 0, 3, 3]), ids([0, 2])];
    let [mut at_once, mut in_parts] = [(); 2].map(|()| Executor::new());
    for _ in 0..3 {
        at_once.run(&whole, [("words", &Tensor::from_sequences(&sequences).unwrap())], NO_FETCHES).unwrap();
        for sequence in &sequences {
            in_parts.run(&parts, [("words", &Tensor::from_sequences([sequence]).unwrap())], NO_FETCHES).unwrap();
        }
    }
    for (name, expected) in at_once.scope().iter() {
        assert_eq!(tensor_mismatch(in_parts.scope().get(name).unwrap(), expected, 1e-5), None, "{name}");
    }
}

fn lookups(rows: usize) -> Program {
    build(|g| {
        let table = Embedding::new(rows, 2).name("table");
        let [a, b] = ["a", "b"].map(|name| table.apply(g.input(name, format!("i64[{name}]"))));
        (a.sin().sum() + fc(b, 1).sum()).named("loss");
    })
}

#[test]
fn sparse_updates_touch_only_the_rows_that_are_looked_up() {
    let optimizer = || Adam::new(0.1).clip_by_global_norm(1.0);
    let (dense, sparse) = (
        trained(lookups(4), optimizer(), "loss"),
        trained(lookups(4), optimizer(), Backward::new("loss").sparse("table")),
    );
    let (first, names) = ([("a", &ids([2, 0, 2])), ("b", &ids([0]))], ["table.w", "table.w@adam.v", "fc_0.w"]);
    for (actual, expected) in run_all(&sparse, &first, names)[0].iter().zip(&run_all(&dense, &first, names)[0]) {
        assert_eq!(tensor_mismatch(actual, expected, 1e-6), None);
    }
    for mut executor in executors() {
        let before = executor.run(&sparse, first, names).unwrap();
        executor.run(&sparse, [("a", &ids([4])), ("b", &ids([1]))], NO_FETCHES).unwrap_err();
        executor.run(&sparse, [("a", &ids([3, 0])), ("b", &ids([]))], NO_FETCHES).unwrap();
        for (before, name) in before.iter().map(numbers).zip(&names[..2]) {
            let after = numbers(executor.scope().get(name).unwrap());
            assert_eq!([0, 1, 2, 3].map(|row| before[2 * row] != after[2 * row]), [true, false, false, true], "{name}");
        }
    }
}

#[test]
fn a_sparse_step_makes_nothing_as_large_as_the_table() {
    let program = trained(lookups(100_000), Adam::new(0.1), Backward::new("loss").sparse("table.w"));
    let explanation = Executor::new().explain(&program, [("a", &ids([1])), ("b", &ids([2]))], NO_FETCHES).unwrap();
    let large = explanation.final_ir().lines().filter(|line| line.contains("f32[100000, 2] = "));
    assert!(
        large.map(|line| line.split(" = ").nth(1).unwrap().split(' ').next()).eq([Some("scatter"); 3]),
        "{explanation}"
    );
}

#[test]
fn a_table_with_other_uses_cannot_be_sparse() {
    let mut program = lookups(4);
    program.guard(|g| _ = (g.var("loss") + g.var("table.w").sum()).named("tied")).unwrap();
    let error = Sgd::new(0.1).minimize(&mut program, Backward::new("tied").sparse("table")).unwrap_err();
    assert!(error.to_string().starts_with("`table.w` cannot be sparse"), "{error}");
}

#[test]
fn accuracy_leaves_out_ignored_labels() {
    let program = build(|g| {
        let (logits, labels) =
            (g.constant(&floats([3, 2], [1.0, 0.0, 1.0, 0.0, 0.0, 1.0])), g.input("labels", "u8[3]"));
        accuracy(logits, labels.minimum(1.0)).named("all");
        CrossEntropy::new().ignore(255).class_weights([9.0, 1.0]).accuracy(logits, labels).named("counted");
    });
    expect(
        &program,
        &[("labels", &Tensor::new([3], [255u8, 0, 0]).unwrap())],
        [("all", &[1.0 / 3.0]), ("counted", &[0.5])],
    );
}

#[test]
fn running_statistics_survive_tiny_batches_and_sharing() {
    let mut program = build(|g| {
        let (x, norm) = (g.input("x", "f32[n, 1]"), BatchNorm::new().name("n").momentum(0.5));
        (norm.apply(x) + norm.apply(x + 8.0)).sum().named("loss");
    });
    append_backward(&mut program, "loss").unwrap();
    expect(&program, &[("x", &floats([2, 1], [1.0, 3.0]))], [("n.mean", &[5.5]), ("n.variance", &[1.75])]);
    for rows in [0, 1] {
        expect(
            &program,
            &[("x", &random(0, [rows, 1]))],
            [("n.mean", &[0.0]), ("n.variance", &[1.0]), ("n.g@GRAD", &[0.0])],
        );
    }
}

#[test]
fn programs_that_train_other_parameters_count_apart() {
    let mut model = three_parameters();
    model.guard(|g| _ = g.fill([], 1.0).named("count")).unwrap();
    let optimizer = || Adam::new(Schedule::linear(1.0, 0.0, 2)).accumulate(2, "count");
    let programs = ["a", "z"].map(|frozen| trained(model.clone(), optimizer(), Backward::new("loss").freeze(frozen)));
    let mut executor = Executor::new();
    programs.iter().cycle().take(8).for_each(|program| [] = executor.run(program, NO_FEEDS, NO_FETCHES).unwrap());
    ["a.w", "z.b"].into_iter().for_each(|name| assert_close(executor.scope().get(name).unwrap(), [1.5]));
}

#[test]
fn a_parameter_that_thaws_takes_its_own_first_steps() {
    let [frozen, whole] = [Backward::new("loss").freeze("z"), "loss".into()]
        .map(|loss| trained(three_parameters(), Adam::new(1.0), loss));
    let mut executor = Executor::new();
    [&frozen; 20]
        .into_iter()
        .chain([&whole; 2])
        .for_each(|program| [] = executor.run(program, NO_FEEDS, NO_FETCHES).unwrap());
    [("a.w", 22.0), ("z.b", 2.0)]
        .into_iter()
        .for_each(|(name, steps)| assert_close(executor.scope().get(name).unwrap(), [steps]));
}

#[test]
fn assignments_to_rows_add_up() {
    let program = build(|g| {
        let state = g.state("state", [3], Init::Zeros);
        [0, 2].map(|row| state.gather(g.constant(&ids([row])))).into_iter().for_each(|row| g.assign(row, row + 1.0));
    });
    expect(&program, &[], [("state", &[1.0, 0.0, 1.0])]);
}

#[test]
fn masked_classes_and_rows_give_no_nan() {
    const NO: f32 = f32::NEG_INFINITY;

    let mut program = build(|g| {
        let logits = g.parameter("w", [2], Init::Zeros) + g.constant(&floats([2, 2], [0.0, NO, NO, NO]));
        CrossEntropy::new().ignore(9).class_weights([1.0, 0.0]).apply(logits, g.constant(&ids([0, 9]))).named("loss");
        accuracy(logits, g.constant(&ids([0, 9]))).named("accuracy");
    });
    append_backward(&mut program, "loss").unwrap();
    assert_close(&Executor::new().with_nan_check(true).run(&program, NO_FEEDS, ["w@GRAD"]).unwrap()[0], [0.0; 2]);
    assert_eq!(crate::support::failure(&program, &[], "accuracy"), "gather in accuracy: index 9 is outside 0..2");
}

#[test]
fn labels_of_sequences_are_not_those_of_rows() {
    for (logits, labels) in [("f32[s/t, 3]", "i64[s]"), ("f32[s, 3]", "i64[s/t]")] {
        let built = Program::new().guard(|g| _ = CrossEntropy::new().apply(g.input("x", logits), g.input("y", labels)));
        let error = built.unwrap_err().to_string();
        assert!(error.contains("cannot pair") && error.contains("sequence_pool"), "{error}");
    }
}

#[test]
fn a_part_of_the_weights_can_be_loaded() {
    use rillgraph::formats::{PartialWeights, save_tensors};
    use rillgraph::nn::Fc;

    let model = |head: &str, classes| {
        build(|g| _ = Fc::new(classes).name(head).apply(Fc::new(3).name("encoder").apply(g.input("x", "f32[n, 2]"))))
    };
    let mut pretrained = Executor::new();
    pretrained.run(&model("head", 5).startup(), rillgraph::NO_FEEDS, rillgraph::NO_FETCHES).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pretrained.safetensors");
    save_tensors(&path, pretrained.scope()).unwrap();

    let (all, resized, renamed) = (PartialWeights::new, model("head", 2), model("tagger", 2));
    let encoder = pretrained.scope().iter().filter(|(name, _)| name.starts_with("encoder"));
    let encoder: rillgraph::Scope = encoder.map(|(name, tensor)| (name, tensor.clone())).collect();
    assert_eq!(encoder.iter().len(), 2);
    assert_eq!(all().except("head").load(&path, &resized).unwrap(), encoder);
    assert_eq!(all().only("encoder").load(&path, &renamed).unwrap(), encoder);
    assert_eq!(all().only("*.w").only("*.b").except("tagger").load(&path, &renamed).unwrap(), encoder);

    for (part, program, expected) in [
        (all().only("encodr"), &resized, "`encodr`"),
        (all().except("head"), &renamed, "`head`"),
        (all().only("tagger"), &renamed, "`tagger.w`"),
        (all().only("head"), &resized, "`head.w` is declared as f32[3, 2]"),
        (all().only("encoder").only("head").except("head"), &resized, "all that `head` matches is left out"),
        (all().except("*"), &resized, "all weights are left out"),
    ] {
        let error = part.load(&path, program).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

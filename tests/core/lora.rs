//! Low-rank adapters.

use rillgraph::formats::{Model, load_tensors, save_tensors};
use rillgraph::lora::{Adapters, Lora};
use rillgraph::nn::{Conv, Recurrent, fc};
use rillgraph::optim::{Adam, Optimizer, Sgd};
use rillgraph::{
    Backward, Executor, GradientCheck, Guard, Init, NO_FETCHES, Pool, Program, Scope, Tensor, Var, append_backward,
};

use crate::onnx_bytes::{field, import, input, node, stored};
use crate::support::{build, ids, random, run_all, tensor_mismatch};

/// Reads weights by lookup, in a loop, plain, transposed, in a convolution and elementwise.
fn model() -> Program {
    build(|g| {
        let table = g.parameter("table", [5, 4], Init::Normal(0.0, 1.0));
        let hidden = Recurrent::gru(4).name("gru").apply(table.gather(g.input("words", "i64[seqs/words]"))).steps;
        let image = fc(hidden, 8).matmul(g.parameter("transposed", [8, 8], Init::Xavier).t()).sequence_pool(Pool::Sum);
        let image = image.reshape([image.dim(0), 2.into(), 2.into(), 2.into()]);
        let features = Conv::new(4, [2, 2]).name("conv").apply(image).flatten(1);
        let logits =
            features.matmul(table.t()) * g.parameter("gain", [2, 3, 5], Init::Constant(0.1)).sum_axis(0).sum_axis(0);
        logits.named("out").tanh().sum().named("loss");
    })
}

fn words() -> Tensor {
    ids([0, 3, 4, 1, 1]).with_lengths([2, 0, 3]).unwrap()
}

fn predict(program: &Program, scope: &Scope) -> Tensor {
    let mut executor = Executor::new().with_scope(scope.clone());
    executor.run(&program.for_evaluation(), [("words", &words())], ["out"]).unwrap()[0].clone()
}

fn trained() -> (Program, Adapters, Scope) {
    let mut program = model();
    let adapters = Lora::new(2).alpha(3.0).apply(&mut program, ["*"]).unwrap();
    let (mut training, mut executor) = (program.clone(), Executor::new());
    Adam::new(0.05).minimize(&mut training, "loss").unwrap();
    (0..3).for_each(|_| _ = executor.run(&training, [("words", &words())], NO_FETCHES).unwrap());
    (program, adapters, executor.scope().clone())
}

#[test]
fn only_adapters_are_trained_and_merging_keeps_the_results() {
    let (program, adapters, scope) = trained();
    let before = predict(&model(), &Scope::new());
    assert_eq!(tensor_mismatch(&predict(&program, &Scope::new()), &before, 1e-6), None);
    assert_eq!(predict(&model(), &scope), before);
    assert!(program.trainable().eq(adapters.iter().flat_map(|names| [names.a, names.b])));
    assert_eq!(adapters.iter().count(), model().parameters().filter(|(_, ty)| ty.rank() > 1).count());

    let (after, merged) = (predict(&program, &scope), adapters.merge(&scope).unwrap());
    assert!(tensor_mismatch(&after, &before, 1e-2).is_some());
    assert_eq!(tensor_mismatch(&predict(&model(), &merged), &after, 1e-5), None);
    assert!(adapters.iter().all(|names| merged.get(names.weight).unwrap() != scope.get(names.weight).unwrap()));
    assert!(merged.iter().all(|(name, _)| !name.contains("lora")));
    Model::new(&model(), &merged).strict().unwrap();
}

#[test]
fn every_reader_of_a_weight_sees_its_adapter() {
    type Layer = for<'g> fn(&'g Guard, Var<'g>, Var<'g>) -> Var<'g>;
    let layers: [Layer; 5] = [
        |g, w, _| g.custom_gradient(w, (w * 64.0).round() / 64.0, |dy| dy),
        |g, w, _| g.custom_gradient(w, w, |dy| dy),
        |g, w, v| g.cond(g.training(), || w, || v + w),
        |g, w, _| {
            g.while_loop([w, g.fill([], 0.0)], |[_, count]| count.less(2.0), |[w, count]| ([w.tanh(), count + 1.0], w))
                .0[0]
        },
        |_, w, v| w.matmul(v).matmul(w.t()),
    ];
    let x = random(1, [3, 4]);
    for layer in layers {
        let base = build(|g| {
            let [w, v] = ["w", "v"].map(|name| g.parameter(name, [4, 4], Init::Xavier));
            g.input("x", "f32[n, 4]").matmul(layer(g, w, v)).tanh().sum().named("loss");
        });
        let mut program = base.clone();
        let adapters = Lora::new(2).apply(&mut program, ["*"]).unwrap();
        let (mut training, mut executor) = (program.clone(), Executor::new());
        assert!(
            !Sgd::new(0.1).minimize(&mut training, "loss").unwrap().unreached().iter().any(|it| it.starts_with("w."))
        );
        (0..2).for_each(|_| _ = executor.run(&training, [("x", &x)], NO_FETCHES).unwrap());
        let loss = |program: &Program, scope: Scope| {
            Executor::new().with_scope(scope).run(program, [("x", &x)], ["loss"]).unwrap()
        };
        let [adapted] = loss(&program, executor.scope().clone());
        assert_eq!(tensor_mismatch(&adapted, &loss(&base, adapters.merge(executor.scope()).unwrap())[0], 1e-5), None);
        assert!(tensor_mismatch(&adapted, &loss(&base, Scope::new())[0], 1e-2).is_some());
    }
}

#[test]
fn adapters_are_thin_for_any_layout_and_may_go_unused() {
    let mut program = build(|g| {
        g.parameter("unused", [4, 4], Init::Xavier);
        let [stack, row] =
            [("stack", &[1, 24, 8][..]), ("row", &[1, 48])].map(|(name, shape)| g.parameter(name, shape, Init::Xavier));
        (stack.tanh().sum() + row.sum()).named("loss");
    });
    let adapters = Lora::new(2).apply(&mut program, ["*"]).unwrap();
    let shapes = program.trainable().map(|name| program.type_of(name).unwrap().to_string());
    assert!(shapes.eq(["f32[4, 2]", "f32[2, 4]", "f32[2, 8]", "f32[24, 2]"]));
    Sgd::new(0.1).minimize(&mut program, "loss").unwrap();
    let mut executor = Executor::new();
    executor.run(&program, rillgraph::NO_FEEDS, NO_FETCHES).unwrap();
    assert!(adapters.merge(executor.scope()).unwrap().get("stack").is_ok());

    let other_rank = Scope::from_iter([("stack.lora_a", random(1, [3, 8])), ("stack.lora_b", random(2, [24, 3]))]);
    assert_eq!(adapters.merge(&other_rank).unwrap_err().kind(), rillgraph::ErrorKind::State);
}

#[test]
fn the_gradients_of_adapters_are_right() {
    let (program, _, scope) = trained();
    let words = words();
    let feeds =
        Vec::from_iter(scope.iter().filter(|(name, _)| program.type_of(*name).is_ok()).chain([("words", &words)]));
    GradientCheck::new(Backward::new("loss")).sample(4).run(&program, feeds.iter().copied()).unwrap();
    run_all(&program, &feeds, ["out"]);
}

#[test]
fn adapters_are_saved_alone() {
    let (program, adapters, scope) = trained();
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    save_tensors(&path, &adapters.extract(&scope).unwrap()).unwrap();
    let loaded = load_tensors(&path).unwrap();
    assert_eq!(loaded.iter().count(), program.trainable().count());
    assert_eq!(predict(&program, &loaded), predict(&program, &scope));
    assert_eq!(
        predict(&model(), &adapters.merge(&loaded).unwrap()),
        predict(&model(), &adapters.merge(&scope).unwrap())
    );
    assert!(adapters.merge(&Scope::new()).unwrap_err().to_string().contains("table.lora_a"));
}

#[test]
fn a_training_step_computes_nothing_as_large_as_a_frozen_weight() {
    let mut program = build(|g| {
        let hidden = g.parameter("table", [31, 37], Init::Xavier).gather(g.input("ids", "i64[n]"));
        fc(hidden, 41).tanh().matmul(g.parameter("w", [43, 41], Init::Xavier).t()).tanh().sum().named("loss");
    });
    Lora::new(2).apply(&mut program, ["*"]).unwrap();
    Sgd::new(0.1).minimize(&mut program, "loss").unwrap();
    let text = Executor::new().explain(&program, [("ids", &ids([1]))], ["loss"]).unwrap().to_string();
    for shape in [
        "[31, 37] = ",
        "[37, 41] = matmul",
        "[37, 41] = add",
        "[43, 41] = matmul",
        "[41, 43] = matmul",
        "[43, 41] = add",
    ] {
        assert!(!text.contains(shape), "{shape}\n{text}");
    }
}

#[test]
fn generated_names_get_a_second_one() {
    let from_module =
        field(9, [field(1, "pkg.torch.onnx.name_scopes"), field(2, "['', 'head', 'head.0', 'linear']")].concat());
    let imported = import(&crate::onnx_bytes::model(&[
        input("x", 1, "n 2"),
        stored("onnx::MatMul_7", random(3, [2, 2])),
        stored("val_8", random(4, [2, 2])),
        stored("W2", random(5, [2, 2])),
        node("a = MatMul x onnx::MatMul_7", &[field(3, "/encoder/query/MatMul")]),
        node("b = MatMul a val_8", &[from_module]),
        node("y = MatMul b W2", &[field(3, "/encoder/last/MatMul")]),
    ]));
    let mut program = Model::from_bytes(&imported.to_bytes().unwrap()).unwrap().program;
    let names = ["onnx::MatMul_7", "val_8", "W2"].map(|name| program.readable_name(name));
    assert_eq!(names, [Some("encoder.query.weight"), Some("head.0.weight"), None]);
    crate::parsing::check_text(&program);

    let mut frozen = program.clone();
    frozen.set_trainable("encoder", false).unwrap();
    assert!(frozen.trainable().eq(["val_8", "W2"]));
    let mut with_gradients = program.clone();
    append_backward(&mut with_gradients, Backward::seeded("y", "x")).unwrap();
    let (x, w) = (random(1, [3, 2]), random(2, [2, 2]));
    let [first, second] = ["onnx::MatMul_7", "encoder.query.weight"].map(|name| {
        Executor::new().run(&with_gradients, [("x", &x), (name, &w)], ["y", name, &format!("{name}@GRAD")]).unwrap()
    });
    assert_eq!(first, second);

    let adapters = Lora::new(1).apply(&mut program, ["*.query"]).unwrap();
    assert!(
        adapters
            .iter()
            .map(|names| (names.weight, [names.a, names.b]))
            .eq([("onnx::MatMul_7", ["encoder.query.weight.lora_a", "encoder.query.weight.lora_b"])])
    );
}

#[test]
fn bad_settings_are_refused_and_change_nothing() {
    let mut with_gradients = model();
    append_backward(&mut with_gradients, "loss").unwrap();
    let cases = [
        (model(), Lora::new(0), &["table"][..], "a rank of at least 1"),
        (model(), Lora::new(2).alpha(f64::NAN), &["table"], "a finite alpha"),
        (model(), Lora::new(2), &[], "at least one pattern"),
        (model(), Lora::new(2), &["table", "tables"], "no parameter or scope named `tables`"),
        (model(), Lora::new(2), &["fc_0.b"], "`fc_0.b` matches no parameter that is a matrix"),
        (with_gradients, Lora::new(2), &["table"], "must come before gradients"),
        (trained().0, Lora::new(2), &["table"], "`table.lora_a` is already taken"),
    ];
    for (mut program, lora, patterns, cause) in cases {
        let before = format!("{program:#}");
        let error = lora.apply(&mut program, patterns.iter().copied()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(format!("{program:#}"), before);
    }
}

#[test]
fn the_base_stays_frozen_whichever_copy_is_called_first() {
    let base = build(|g| _ = fc(g.input("x", "f32[n, 4]"), 4).named("y"));
    let mut adapted = base.clone();
    Lora::new(2).apply(&mut adapted, ["*"]).unwrap();
    for callees in [[&base, &adapted], [&adapted, &base]] {
        let program = build(|g| {
            let x = g.input("x", "f32[n, 4]");
            let [first, second] = callees.map(|callee| g.call(callee, [("x", x)], ["y"])[0]);
            (first - second).named("difference");
        });
        assert!(program.trainable().eq(["fc_0.w.lora_a", "fc_0.w.lora_b"]), "{program:#}");
    }
}

#[test]
fn adapted_ops_and_errors_keep_the_users_lines_and_scopes() {
    let (mut program, adapters, mut scope) = trained();
    assert!(program.nodes().all(|node| node.location().file() == file!()));
    let scopes = |program: &Program| {
        let matmuls = program.nodes().filter(|node| node.op() == "matmul");
        matmuls.map(|node| node.scope().map(str::to_owned)).collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(scopes(&program), scopes(&model()));

    let unknown_word = ids([7]).with_lengths([1]).unwrap();
    scope.set("table.lora_a", random(1, [5, 3]));
    let errors = [
        Executor::new().run(&program, [("words", &unknown_word)], ["out"]).unwrap_err(),
        adapters.merge(&scope).unwrap_err(),
        Lora::new(2).apply(&mut program, ["fc_0.w"]).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.location().unwrap().file(), file!(), "{error}");
    }
}

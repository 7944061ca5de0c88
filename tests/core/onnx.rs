//! Importing ONNX models. `checks/onnx_nodes.py` covers the ops.

use rillgraph::formats::Model;
use rillgraph::formats::onnx::{self, Import};
use rillgraph::nn::fc;
use rillgraph::optim::{Optimizer, Sgd};
use rillgraph::{ErrorKind, Executor, Tensor};

use crate::onnx_bytes::*;
use crate::support::{assert_close, differentiated, floats, ids, random, vector};

pub(crate) fn run(model: &Model, feeds: &[(&str, &Tensor)]) -> rillgraph::Result<Tensor> {
    Executor::new().with_threads(1).run(&model.program, feeds.iter().copied(), ["y"]).map(|[y]| y)
}

/// Flattens by shape arithmetic, multiplies, scales, masks and resizes.
fn network() -> Bytes {
    model(&[
        input("x", 1, "batch steps 2"),
        stored("w", floats([2, 2], [1., 2., 3., 4.])),
        stored("half", Tensor::scalar(0.5f32)),
        stored("mask", vector([0., f32::MIN])),
        stored("scales", vector([1., 2.])),
        stored("two", ids([2])),
        node("sizes = Shape x", &[int("end", 2)]),
        node("rows = ReduceProd sizes", &[]),
        node("shape = Concat rows two", &[int("axis", 0)]),
        node("flat = Reshape x shape", &[]),
        node("hidden = MatMul flat w", &[]),
        node("scaled = Mul hidden half", &[]),
        node("masked = Add scaled mask", &[]),
        node("kept = Relu masked", &[]),
        node("y = Resize kept _ scales", &[]),
    ])
}

#[test]
fn shape_arithmetic_folds_and_one_plan_serves_all_sizes() {
    let (model, mut executor) = (import(&network()), Executor::new());
    assert_eq!(model.program.type_of("y").unwrap().to_string(), "f32[batch*steps, 4]");
    executor.scope_mut().set_all(&model.scope);
    for (batch, steps) in [(1, 1), (2, 3), (0, 4)] {
        let x = floats([batch, steps, 2], vec![1.; batch * steps * 2]);
        let [y] = executor.run(&model.program, [("x", &x)], ["y"]).unwrap();
        assert_close(&y, [2., 2., 0., 0.].repeat(batch * steps));
    }
    assert_eq!(executor.plans_compiled(), 1);
}

#[test]
fn floats_are_parameters_and_only_weights_are_trained() {
    let program = import(&network()).program;
    assert_eq!(Vec::from_iter(program.parameters().map(|it| it.0)), ["w", "half", "mask"]);
    assert_eq!(Vec::from_iter(program.trainable()), ["w"]);

    let mut summed = program.clone();
    summed.guard(|g| _ = g.var("y").sum().named("loss")).unwrap();
    let x = floats([1, 1, 2], [1., 2.]);
    let [w, half] = Executor::new().run(&differentiated(summed, "loss"), [("x", &x)], ["w@GRAD", "half@GRAD"]).unwrap();
    assert_close(&w, [1., 0., 2., 0.]);
    assert_close(&half, [14.]);
}

#[test]
fn a_cut_model_takes_a_new_head() {
    let mut program = import(&network()).program.pruned(["scaled"]).unwrap();
    program.set_trainable("w", false).unwrap();
    program.guard(|g| _ = fc(g.var("scaled"), 1).sum().named("loss")).unwrap();
    Sgd::new(0.1).minimize(&mut program, "loss").unwrap();
    let mut executor = Executor::new();
    let mut step = || executor.run(&program, [("x", &random(0, [1, 1, 2]))], ["w", "half", "fc_0.b"]).unwrap();
    let ([.., before], [w, half, after]) = (step(), step());
    assert_close(&w, [1., 2., 3., 4.]);
    assert_close(&half, [0.5]);
    assert_close(&after, [f64::from(before.item::<f32>().unwrap()) - 0.1]);
    assert!(program.type_of("y").is_err());
}

#[test]
fn an_input_that_sets_axes_must_be_bound() {
    let bytes = model(&[input("x", 1, "2 2"), input("axes", 7, "1"), node("y = ReduceSum x axes", &[])]);
    let error = Import::new().from_bytes(&bytes).unwrap_err().to_string();
    assert!(error.contains("ReduceSum `y`") && error.contains("bind"), "{error}");
    let model = Import::new().bind("axes", &ids([1])).from_bytes(&bytes).unwrap();
    assert_close(&run(&model, &[("x", &floats([2, 2], [1., 2., 3., 4.]))]).unwrap(), [3., 7.]);
}

#[test]
fn all_that_is_unsupported_is_in_one_error() {
    let nodes = [
        node("a = StringSplit x", &[]),
        node("b = StringSplit a", &[]),
        node("c = acme.Fold b", &[]),
        node("y = Relu c", &[int("leak", 1)]),
    ];
    let error = Import::new().from_bytes(&model(&[input("x", 1, "2 2"), nodes.concat()])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    for part in ["the op StringSplit (2 times)", "the op Fold of acme", "the attribute `leak` of Relu"] {
        assert!(error.to_string().contains(part), "{error}");
    }
}

#[test]
fn functions_are_inlined_and_cannot_recurse() {
    let with = |body: &str| {
        let function =
            [field(1, "Twice"), field(10, "local"), names(4, "a"), names(5, "b"), field(7, node_body(body, &[]))];
        Import::new().from_bytes(
            &[model(&[input("x", 1, "n"), node("y = local.Twice x", &[])]), field(25, function.concat())].concat(),
        )
    };
    assert_close(&run(&with("b = Add a a").unwrap(), &[("x", &vector([1., 2.]))]).unwrap(), [2., 4.]);
    assert!(with("b = local.Twice a").unwrap_err().to_string().contains("nest more than"));
}

#[test]
fn recurrent_ops_stop_at_their_lengths() {
    let weights = [stored("w", floats([1, 1, 1], [1.])), stored("r", floats([1, 1, 1], [0.5]))].concat();
    let model = import(&model(&[
        input("x", 1, "steps batch 1"),
        input("lengths", 6, "batch"),
        weights,
        node("y = RNN x w r _ lengths", &[]),
    ]));
    assert!(model.program.to_string().contains("scan"));
    let feeds = [("x", &floats([2, 2, 1], [1., 2., 3., f32::NAN])), ("lengths", &Tensor::new([2], [2i32, 1]).unwrap())];
    assert_close(&run(&model, &feeds).unwrap(), [1f64.tanh(), 2f64.tanh(), (3. + 0.5 * 1f64.tanh()).tanh(), 0.]);
}

#[test]
fn external_data_comes_only_from_the_folder() {
    let (root, w) = (tempfile::tempdir().unwrap(), vector([1., 2.]));
    let (folder, outside) = (root.path().join("model"), root.path().join("outside"));
    std::fs::create_dir(&folder).unwrap();
    [folder.join("data"), outside.clone()]
        .iter()
        .for_each(|path| std::fs::write(path, [b"skip", w.as_bytes()].concat()).unwrap());
    let load = |location: &str| {
        let entries = [("location", location), ("offset", "4")]
            .map(|(key, value)| field(13, [field(1, key), field(2, value)].concat()));
        let bytes =
            model(&[field(5, [head("w", &w), entries.concat(), number(14, 1)].concat()), node("y = Neg w", &[])]);
        std::fs::write(folder.join("model.onnx"), bytes).unwrap();
        onnx::load(folder.join("model.onnx"))
    };
    assert_close(&run(&load("data").unwrap(), &[]).unwrap(), [-1., -2.]);
    assert_eq!(onnx::Import::external_files(&folder.join("model.onnx")).unwrap(), [folder.join("data")].into());
    #[cfg(unix)]
    std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
    for location in ["../outside", outside.to_str().unwrap(), "."].into_iter().chain(cfg!(unix).then_some("link")) {
        assert!(load(location).unwrap_err().to_string().contains("inside the model's folder"), "{location}");
    }
}

//! Weights from files, whose plain bytes give way to prepacked ones, and scalar weights, which fold like constants.

use rillgraph::formats::{Model, load_tensors, save_tensors};
use rillgraph::nn::Conv;
use rillgraph::optim::{Optimizer, Sgd};
use rillgraph::{Executor, Init, Predictor, Program, Scope, Tensor};

use crate::support::{assert_close, build, random, vector};

/// One weight is a right operand as it is, one transposed, one both that and a table, and one a convolution's. Of a
/// stack, two matrices are operands and one is not read.
fn layers() -> Program {
    build(|g| {
        let [plain, transposed, tied] = [("plain", [5, 70]), ("transposed", [19, 70]), ("tied", [5, 19])]
            .map(|(name, shape)| g.parameter(name, shape, Init::Xavier));
        let hidden = g.input("x", "f32[n, 5]").matmul(plain).tanh().matmul(transposed.t());
        let images = hidden.pad(1, 0, 5, 0.0).reshape([hidden.dim(0), 2.into(), 3.into(), 4.into()]);
        let hidden = Conv::new(19, [3, 4]).apply(images).flatten(1);
        let stack = g.parameter("stack", [3, 19, 19], Init::Xavier);
        let hidden = hidden.matmul(stack.slice(0, ..1).squeeze(0)).matmul(stack.slice(0, 2..).squeeze(0).t());
        (hidden + tied.gather(g.fill("i64[]", 2.0))).matmul(tied.t()).named("out").sin().sum().named("loss");
    })
}

#[test]
fn prepacked_weights_can_still_be_read_saved_and_trained() {
    let (program, x, mut fresh) = (layers(), random(0, [3, 5]), Executor::new());
    let expected = fresh.run(&program, [("x", &x)], ["out"]).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    save_tensors(&path, fresh.scope()).unwrap();
    let after_a_run = || {
        let mut executor = Executor::new();
        *executor.scope_mut() = load_tensors(&path).unwrap();
        assert_eq!(executor.run(&program, [("x", &x)], ["out"]).unwrap(), expected);
        executor
    };
    assert_eq!(after_a_run().scope(), fresh.scope());
    let saved = Model::new(&program, after_a_run().scope()).to_bytes().unwrap();
    assert_eq!(Model::from_bytes(&saved).unwrap().scope, *fresh.scope());

    let mut trainer = program.clone();
    Sgd::new(0.1).minimize(&mut trainer, "loss").unwrap();
    let mut loaded = after_a_run();
    std::fs::write(&path, "overwritten").unwrap();
    let [from_file, from_memory] = [&mut loaded, &mut fresh].map(|executor| {
        executor.run(&trainer, [("x", &x)], ["loss"]).unwrap();
        executor.run(&program, [("x", &x)], ["out"]).unwrap()
    });
    assert!(from_file == from_memory && from_file != expected);
}

#[test]
fn a_frozen_scalar_folds_until_it_is_set_or_fed() {
    let mut program = build(|g| {
        let exponent = g.parameter("exponent", [], Init::Value(Tensor::scalar(2f32)));
        g.input("x", "f32[n]").pow(exponent).named("out");
    });
    program.set_trainable("exponent", false).unwrap();
    let (x, half, mut executor) = (vector([4.0, 9.0]), Tensor::scalar(0.5f32), Executor::new());
    let mut check = |set: Option<f32>, is_folded: bool, expected: [f64; 2]| {
        set.into_iter().for_each(|value| executor.scope_mut().set("exponent", Tensor::scalar(value)));
        assert_close(&executor.run(&program, [("x", &x)], ["out"]).unwrap()[0], expected);
        let explanation = executor.explain(&program, [("x", &x)], ["out"]).unwrap();
        assert_eq!(explanation.final_ir().contains("= pow"), !is_folded, "{}", explanation.final_ir());
    };
    check(None, true, [16.0, 81.0]);
    check(Some(0.5), false, [2.0, 3.0]);
    check(Some(-1.0), false, [0.25, 1.0 / 9.0]);
    check(Some(2.0), true, [16.0, 81.0]);
    assert_close(&executor.run(&program, [("x", &x), ("exponent", &half)], ["out"]).unwrap()[0], [2.0, 3.0]);

    let mut scope = Scope::new();
    scope.set("exponent", half);
    let predictor = Predictor::new(&program, &scope, ["out"]).unwrap();
    assert_close(&predictor.run([("x", &x)]).unwrap()[0], [2.0, 3.0]);
}

//! What the tests share.

use rillgraph::{Backward, DType, Executor, GradientCheck, Guard, Init, Interpreter, Program, Tensor, Var};

pub(crate) type Feeds<'a> = &'a [(&'a str, &'a Tensor)];

pub(crate) fn build(ops: impl FnOnce(&Guard)) -> Program {
    let mut program = Program::new();
    program.guard(ops).unwrap();
    program.verify().unwrap();
    program
}

pub(crate) fn floats(shape: impl AsRef<[usize]>, data: impl AsRef<[f32]>) -> Tensor {
    Tensor::new(shape, data).unwrap()
}

pub(crate) fn vector(data: impl AsRef<[f32]>) -> Tensor {
    floats([data.as_ref().len()], data)
}

pub(crate) fn ids(data: impl AsRef<[i64]>) -> Tensor {
    Tensor::new([data.as_ref().len()], data).unwrap()
}

/// Uniform in -1..1.
pub(crate) fn random(seed: u64, shape: impl AsRef<[usize]>) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    let data: Vec<f32> = (0..shape.as_ref().iter().product()).map(|_| rng.f32() * 2.0 - 1.0).collect();
    floats(shape, data)
}

pub(crate) fn ragged(seed: u64, lengths: &[usize], width: usize) -> Tensor {
    random(seed, [lengths.iter().sum(), width]).with_lengths(lengths).unwrap()
}

pub(crate) fn parameter<'g>(g: &'g Guard, name: &str, value: Tensor) -> Var<'g> {
    g.parameter(name, value.shape(), Init::Value(value.clone()))
}

pub(crate) fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::F64).unwrap().as_slice().unwrap().to_vec()
}

/// The first element that is further from the expected one than `tolerance`. NaN and infinities
/// must be in the same places.
pub(crate) fn mismatch(actual: &[f64], expected: &[f64], tolerance: f64) -> Option<String> {
    assert_eq!(actual.len(), expected.len(), "{actual:?} is not {expected:?}");
    let differs =
        |(_, (a, e)): &(usize, (&f64, &f64))| !(a == e || (*a - *e).abs() <= tolerance || (a.is_nan() && e.is_nan()));
    actual.iter().zip(expected).enumerate().find(differs).map(|(at, (a, e))| format!("element {at} is {a}, not {e}"))
}

/// Within `tolerance` times one more than the largest finite expected element.
pub(crate) fn tensor_mismatch(actual: &Tensor, expected: &Tensor, tolerance: f64) -> Option<String> {
    assert_eq!((actual.shape(), actual.offsets()), (expected.shape(), expected.offsets()));
    let expected = numbers(expected);
    let largest = expected.iter().filter(|x| x.is_finite()).fold(0.0, |largest, x| x.abs().max(largest));
    mismatch(&numbers(actual), &expected, tolerance * (1.0 + largest))
}

/// Against numbers given to six places.
#[track_caller]
pub(crate) fn assert_close(actual: &Tensor, expected: impl AsRef<[f64]>) {
    let expected = Tensor::new(actual.shape(), expected).unwrap();
    let actual = Tensor::from_bytes(actual.dtype(), actual.shape(), actual.as_bytes()).unwrap();
    assert_eq!(tensor_mismatch(&actual, &expected, 1e-6), None, "{actual:?}");
}

pub(crate) fn threaded(threads: usize) -> Executor {
    Executor::new().with_threads(threads).stressed()
}

/// With and without optimisation, each on one thread and on three.
pub(crate) fn executors() -> [Executor; 4] {
    [(true, 1), (true, 3), (false, 1), (false, 3)]
        .map(|(optimizes, threads)| threaded(threads).with_optimization(optimizes))
}

/// Checks all [`executors`] against the interpreter, and returns the results of all five.
#[track_caller]
pub(crate) fn run_all<const N: usize>(program: &Program, feeds: Feeds<'_>, fetches: [&str; N]) -> Vec<[Tensor; N]> {
    let expected = Interpreter::new().run(program, feeds.iter().copied(), fetches).unwrap();
    let results = executors().map(|mut executor| executor.run(program, feeds.iter().copied(), fetches).unwrap());
    for [serial, parallel] in results.as_chunks().0 {
        for (index, name) in fetches.iter().enumerate() {
            let (actual, expected) = (&serial[index], &expected[index]);
            assert_eq!(*actual, parallel[index], "{name} depends on the thread count");
            assert_eq!(actual.dtype(), expected.dtype());
            let tolerance = match actual.dtype() {
                DType::F64 => 1e-13,
                DType::F32 => 3e-6,
                DType::F16 => 1e-3,
                DType::BF16 => 8e-3,
                _ => {
                    assert_eq!(actual, expected, "{name}");
                    continue;
                }
            };
            assert_eq!(tensor_mismatch(actual, expected, tolerance), None, "{name}\n{program}");
        }
    }
    crate::parsing::check_text(program);
    crate::exports::keep(program, feeds, &fetches);
    results.into_iter().chain([expected]).collect()
}

/// Checks the gradients of `sum(sin-weighted out)` to all parameters and float feeds against finite
/// differences, and then all executors' against the interpreter's.
#[track_caller]
pub(crate) fn check_gradients(program: &Program, feeds: Feeds<'_>) {
    let [out] = &run_all(program, feeds, ["out"])[0];
    let mut program = program.clone();
    program.guard(|g| _ = (g.var("out") * 0.7 + 0.3).tanh().sum().named("loss")).unwrap();
    assert!(out.dtype().is_float());
    let inputs = feeds.iter().filter(|(_, tensor)| tensor.dtype().is_float());
    let backward = inputs.fold(Backward::new("loss"), |backward, (name, _)| backward.also(name));
    GradientCheck::new(backward.clone()).run(&program, feeds.iter().copied()).unwrap();
    let gradients = rillgraph::append_backward(&mut program, backward).unwrap();
    program.verify().unwrap();
    gradients.iter().for_each(|(_, gradient)| drop(run_all(&program, feeds, [gradient])));
}

/// Has each result of each of [`run_all`] checked against numbers given to six places.
#[track_caller]
pub(crate) fn expect<const N: usize>(program: &Program, feeds: Feeds<'_>, expected: [(&str, &[f64]); N]) {
    for results in run_all(program, feeds, expected.map(|(name, _)| name)) {
        results.iter().zip(expected).for_each(|(actual, (_, expected))| assert_close(actual, expected));
    }
}

pub(crate) fn differentiated<'a>(mut program: Program, backward: impl Into<Backward<'a>>) -> Program {
    rillgraph::append_backward(&mut program, backward).unwrap();
    program
}

/// The first line of the error that building gives.
pub(crate) fn refusal(ops: impl FnOnce(&Guard)) -> String {
    Program::new().guard(ops).unwrap_err().to_string().lines().next().unwrap().to_owned()
}

/// The first line of the error of a run, which all executors and the interpreter agree on.
#[track_caller]
pub(crate) fn failure(program: &Program, feeds: Feeds<'_>, fetch: &str) -> String {
    let expected = Interpreter::new().run(program, feeds.iter().copied(), [fetch]).unwrap_err().to_string();
    for mut executor in executors() {
        assert_eq!(executor.run(program, feeds.iter().copied(), [fetch]).unwrap_err().to_string(), expected);
    }
    expected.lines().next().unwrap().to_owned()
}

pub(crate) fn json_list<T>(value: &serde_json::Value, item: impl Fn(&serde_json::Value) -> T) -> Vec<T> {
    value.as_array().into_iter().flatten().map(item).collect()
}

pub(crate) fn json_sizes(value: &serde_json::Value) -> Vec<usize> {
    json_list(value, |size| size.as_u64().unwrap() as usize)
}

/// An f32 tensor from `{shape, data, lod}`.
pub(crate) fn json_tensor(value: &serde_json::Value) -> Tensor {
    let dense = floats(json_sizes(&value["shape"]), json_list(&value["data"], |x| x.as_f64().unwrap() as f32));
    json_list(&value["lod"], json_sizes)
        .into_iter()
        .rev()
        .fold(dense, |tensor, offsets| tensor.with_offsets(offsets).unwrap())
}

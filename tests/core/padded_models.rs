//! Small transformers on padded batches, and comparing them with their copies without padding.

use rillgraph::nn::{Embedding, LayerNorm, fc};
use rillgraph::{DType, Executor, Guard, Program, Tensor, Var};

use crate::support::{build, numbers, tensor_mismatch, threaded};

pub(crate) const WIDTH: usize = 6;
pub(crate) const LOWEST: f64 = f32::MIN as f64;

/// Each row has an `x` for a token and a `.` for padding.
pub(crate) const BATCHES: [&[&str]; 7] = [
    &["xxxxx", "xx...", "x...."],
    &["...xx", "xxxxx"],
    &["x.x..x", "......", ".xx.x."],
    &["xxx", "xxx"],
    &["x"],
    &["."],
    &["..", ".."],
];

/// Gives the weights from the scores `[batch, heads, queries, keys]` and the mask.
pub(crate) type Weights = for<'g> fn(Var<'g>, Var<'g>) -> Var<'g>;
/// Gives the result from the hidden states `[batch, time, WIDTH]` and the mask.
pub(crate) type Head = for<'g> fn(Var<'g>, Var<'g>) -> Var<'g>;

pub(crate) fn as_keys(mask: Var<'_>) -> Var<'_> {
    mask.unsqueeze(1).unsqueeze(1)
}

pub(crate) fn is_real(mask: Var<'_>) -> Var<'_> {
    mask.not_equal(0.0)
}

pub(crate) fn factors(mask: Var<'_>) -> Var<'_> {
    mask.cast(DType::F32).unsqueeze(2)
}

/// How far each key is before each query.
pub(crate) fn distances(mask: Var<'_>) -> Var<'_> {
    let steps = mask.guard().arange(mask.dim(1));
    steps.unsqueeze(1) - steps
}

pub(crate) const ADDED: Weights =
    |scores, mask| (scores + (1.0 - as_keys(mask).cast(DType::F32)) * -10000.0).softmax(-1);
pub(crate) const SELECTED: Weights = |scores, mask| as_keys(is_real(mask)).select(scores, LOWEST).softmax(-1);
pub(crate) const CAUSAL: Weights = |scores, mask| {
    let is_seen = as_keys(is_real(mask)) & distances(mask).greater_equal(0.0);
    (scores + is_seen.select(mask.guard().fill([], 0.0), LOWEST)).softmax(-1)
};
pub(crate) const RELATIVE: Weights = |scores, mask| {
    let bias = Embedding::new(7, 2).apply(distances(mask).maximum(-3.0).minimum(3.0) + 3.0);
    SELECTED(scores + bias.transpose([2, 0, 1]), mask)
};
pub(crate) const EVERY_TOKEN: Head = |h, _| fc(h, 3);
pub(crate) const FIRST_TOKEN: Head = |h, _| fc(h.slice(1, ..1).squeeze(1), 3);

fn layer<'g>(x: Var<'g>, mask: Var<'g>, weights: Weights) -> Var<'g> {
    let heads = || fc(x, WIDTH).reshape([x.dim(0), x.dim(1), 2.into(), 3.into()]).transpose([0, 2, 1, 3]);
    let [q, k, v] = [heads(), heads(), heads()];
    let attended = weights(q.matmul(k.t()) * 0.6, mask).matmul(v).transpose([0, 2, 1, 3]).reshape(x.ty().shape());
    LayerNorm::new().apply(x + fc(attended, WIDTH).tanh())
}

pub(crate) fn embedded<'g>(g: &'g Guard, ids: Var<'g>) -> Var<'g> {
    Embedding::new(9, WIDTH).apply(ids) + Embedding::new(8, WIDTH).apply(g.arange(ids.dim(1)))
}

/// Two layers of attention, whose result is `y`.
pub(crate) fn model_of(types: [&str; 2], weights: Weights, head: Head) -> Program {
    build(|g| {
        let (ids, mask) = (g.input("ids", types[0]), g.input("mask", types[1]));
        head(layer(layer(embedded(g, ids), mask, weights), mask, weights), mask).named("y");
    })
}

pub(crate) fn model(weights: Weights, head: Head) -> Program {
    model_of(["i64[batch, time]"; 2], weights, head)
}

pub(crate) fn feeds_for(program: &Program, rows: &[&str]) -> [(&'static str, Tensor); 2] {
    let shape = [rows.len(), rows[0].len()];
    let mask = Vec::from_iter(rows.concat().chars().map(|it| i64::from(it == 'x')));
    let ids = Vec::from_iter((0..mask.len() as i64).map(|at| (at * at + 2 * at) % 9));
    let mask = Tensor::new(shape, mask).unwrap().cast(program.type_of("mask").unwrap().dtype()).unwrap();
    [("ids", Tensor::new(shape, ids).unwrap()), ("mask", mask)]
}

/// Adds the gradients of a loss that ignores the padding, and gives the names of `y` and of those.
pub(crate) fn with_gradients(program: &Program) -> (Program, Vec<String>) {
    let mut program = program.clone();
    let loss = |g: &Guard| {
        let (y, mask) = (g.var("y"), g.var("mask"));
        let y = if y.ty().rank() == 3 { (y * factors(is_real(mask))).named("real") } else { y };
        (y + 0.3).sin().sum().named("loss");
    };
    program.guard(loss).unwrap();
    let gradients = rillgraph::append_backward(&mut program, "loss").unwrap();
    let names = ["y"].into_iter().chain(gradients.iter().map(|(_, gradient)| gradient)).map(str::to_owned).collect();
    (program, names)
}

/// Checks the result, its zeros and all gradients, for some batches.
#[track_caller]
pub(crate) fn compare(padded: &Program, unpadded: &Program, batches: &[&[&str]]) {
    let [(padded, names), (unpadded, own_names)] = [padded, unpadded].map(with_gradients);
    assert_eq!(names, own_names);
    let mut expected_names = names.clone();
    if padded.type_of("real").is_ok() {
        expected_names[0] = "real".to_owned();
    }
    let [mut theirs, mut ours] = [Executor::new().with_threads(1), threaded(2)];
    for rows in batches {
        let feeds = feeds_for(&padded, rows);
        let feeds = || feeds.iter().map(|(name, tensor)| (*name, tensor));
        let expected = theirs.run(&padded, feeds(), Vec::from_iter(&expected_names)).unwrap();
        let actual = ours.run(&unpadded, feeds(), Vec::from_iter(&names)).unwrap();
        for ((name, actual), expected) in names.iter().zip(&actual).zip(&expected) {
            assert_eq!(tensor_mismatch(actual, expected, 1e-5), None, "{name} for {rows:?}\n{unpadded}");
        }
        if actual[0].shape().len() == 3 {
            let (y, mask) = (numbers(&actual[0]), rows.concat());
            let mut tokens = y.chunks(y.len() / mask.len()).zip(mask.chars());
            assert!(tokens.all(|(row, kind)| kind == 'x' || row.iter().all(|&it| it == 0.0)), "{rows:?}");
        }
    }
}

/// Removes the padding, compares the programs for all batches, and gives the new one and the report.
#[track_caller]
pub(crate) fn check(padded: &Program) -> (Program, String) {
    let (unpadded, report) = padded.unpad("mask").unwrap();
    assert!(unpadded.inputs().eq(padded.inputs()) && unpadded.parameters().eq(padded.parameters()));
    assert_eq!(unpadded.outputs(), padded.outputs());
    assert_eq!(unpadded.type_of("y").unwrap(), padded.type_of("y").unwrap());
    compare(padded, &unpadded, &BATCHES);
    (unpadded, report.to_string())
}

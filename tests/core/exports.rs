//! Exporting. With `RILLGRAPH_EXPORTS` set to a folder, tests leave their programs there for `checks/exports.py`.

use std::cell::Cell;
use std::path::PathBuf;

use rillgraph::formats::{Model, onnx, save_tensors};
use rillgraph::nn::{Crf, Embedding, LayerNorm, Recurrent, TransformerLayer, fc};
use rillgraph::{ErrorKind, Executor, Init, NO_FEEDS, NO_FETCHES, Pool, Program, Scope, Tensor, Var};

use crate::support::{Feeds, build, ids, ragged, random, tensor_mismatch};

/// Each ragged value as its rows and lengths.
fn flattened<'a>(tensors: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Scope {
    let mut flat = Scope::new();
    for (name, tensor) in tensors {
        flat.set(name, tensor.reshape(tensor.shape()).unwrap());
        for (lengths, depth) in tensor.lengths().into_iter().rev().zip(1..) {
            flat.set(
                &(name.to_owned() + &".lengths".repeat(depth)),
                ids(Vec::from_iter(lengths.iter().map(|&it| it as i64))),
            );
        }
    }
    flat
}

/// The model that computes `outputs`, with its flat feeds and results.
fn case(program: &Program, feeds: Feeds<'_>, outputs: &[&str]) -> (Model, Scope, Scope) {
    let (program, mut executor) = (program.pruned(outputs.iter().copied()).unwrap(), Executor::new().with_threads(1));
    executor.run(&program.startup(), NO_FEEDS, NO_FETCHES).unwrap();
    let is_input = |name: &str| program.inputs().any(|input| input.0 == name);
    let (feeds, others): (Vec<_>, Vec<_>) = feeds.iter().copied().partition(|feed| is_input(feed.0));
    others
        .into_iter()
        .filter(|feed| program.type_of(feed.0).is_ok())
        .for_each(|(name, it)| executor.scope_mut().set(name, it.clone()));
    let model = Model::new(&program, executor.scope());
    let results = executor.run(&program, feeds.iter().copied(), &outputs.to_vec()).unwrap();
    (model, flattened(feeds.into_iter()), flattened(outputs.iter().copied().zip(&results)))
}

pub(crate) fn keep(program: &Program, feeds: Feeds<'_>, outputs: &[&str]) {
    thread_local!(static COUNT: Cell<usize> = const { Cell::new(0) });
    let Some(folder) = std::env::var_os("RILLGRAPH_EXPORTS").map(PathBuf::from) else { return };
    let (model, feeds, results) = case(program, feeds, outputs);
    // Other runtimes draw other numbers, and have neither users' ops nor CTC. PyTorch has no suppression.
    let is_own = |op: String| op.starts_with("custom.") || op.starts_with("ctc") || op == "non_max_suppression";
    if model.scope.get("@random").is_err() && !model.program.nodes().any(|node| is_own(node.op())) {
        let test = std::thread::current().name().unwrap().replace("::", "-");
        let path = folder.join(format!("{test}-{}.rill", COUNT.replace(COUNT.get() + 1)));
        std::fs::create_dir_all(folder).unwrap();
        model.save(&path).unwrap();
        save_tensors(path.with_extension("feeds"), &feeds).unwrap();
        save_tensors(path.with_extension("results"), &results).unwrap();
    }
}

/// Checks that the outputs survive the way to ONNX and back.
#[track_caller]
fn check(program: &Program, feeds: Feeds<'_>, outputs: &[&str]) {
    keep(program, feeds, outputs);
    let (model, feeds, expected) = case(program, feeds, outputs);
    let again = onnx::Import::new().from_bytes(&onnx::to_bytes(&model).unwrap()).unwrap();
    let feeds = again.program.inputs().map(|(name, _)| (name, feeds.get(name).unwrap()));
    let names: Vec<_> = expected.iter().map(|(name, _)| name).collect();
    let results =
        Executor::new().with_threads(1).with_scope(again.scope.clone()).run(&again.program, feeds, &names).unwrap();
    for ((name, expected), actual) in expected.iter().zip(&results) {
        assert_eq!(tensor_mismatch(actual, expected, 1e-4), None, "{name}\n{}", model.program);
    }
}

/// Checks `out`, and has its gradients compared by those who take `loss`.
fn check_layer(layer: for<'g> fn(Var<'g>) -> Var<'g>) {
    let program =
        build(|g| _ = (layer(g.input("x", "f32[seqs/steps, 12]")).named("out") + 1.0).tanh().sum().named("loss"));
    for lengths in [&[5, 8, 2][..], &[0, 3, 0, 1], &[]] {
        check(&program, &[("x", &ragged(1, lengths, 12))], &["out", "loss"]);
    }
}

#[test]
fn vowels_model() {
    check_layer(|frames| fc(Recurrent::lstm(100).bidirectional().apply(frames).last, 9));
}

#[test]
fn custom_cell() {
    check_layer(|x| {
        let (wx, wh) =
            (x.guard().parameter("wx", [12, 21], Init::Xavier), x.guard().parameter("wh", [7, 21], Init::Xavier));
        x.guard().dynamic_rnn(|rnn| {
            let h = rnn.memory([7]);
            let [ar, az, an] = LayerNorm::new().name("lnx").apply(rnn.step_input(x).matmul(wx)).split(1);
            let [ur, uz, un] = LayerNorm::new().name("lnh").apply(h.previous().matmul(wh)).split(1);
            let (r, z) = ((ar + ur).sigmoid(), (az + uz).sigmoid());
            let next = (1.0 - z) * (an + r * un).tanh() + z * h.previous();
            h.update(next);
            rnn.output(next)
        })
    });
}

#[test]
fn ragged_transformer() {
    check_layer(|x| TransformerLayer::new(3, 8).apply(x).sequence_pool(Pool::Max));
}

#[test]
fn two_levels() {
    let program = build(|g| {
        let letters = Embedding::new(9, 4).apply(g.input("letters", "i64[sentences/words/letters]"));
        let words = Recurrent::gru(5).bidirectional().apply(letters).last;
        let scores = fc(Recurrent::lstm(6).apply(words).steps, 3).named("scores");
        Crf::new().decode(scores).named("tags");
    });
    let letters =
        ids([3, 1, 4, 1, 5, 8, 2, 6, 5]).with_lengths([2, 3, 0, 1, 3]).unwrap().with_lengths([3, 0, 2]).unwrap();
    check(&program, &[("letters", &letters)], &["scores", "tags"]);
}

#[test]
fn loops_and_branches() {
    let program = build(|g| {
        let x = g.input("x", "f32[n, 3]");
        let (last, all) = g.while_loop(x, |x| x.abs().sum().less(20.0), |x| (x * 1.5, x.sum()));
        g.cond(last.sum().greater(0.0), || last.tanh(), || -last).named("last");
        all.named("all");
    });
    for scale in [1, 2, 30] {
        check(&program, &[("x", &random(scale, [scale as usize, 3]))], &["last", "all"]);
    }
}

#[test]
fn one_divided_by_an_integer_is_truncated() {
    let program = build(|g| {
        let x = g.input("x", "i64[n]");
        let one = x.fill_like(1.0);
        (one / x * (x + 6.0)).named("product");
        (one % (x + 1.0)).named("remainder");
    });
    check(&program, &[("x", &ids([1, 2, 3, -3]))], &["product", "remainder"]);
}

#[test]
fn what_has_no_onnx_form_is_refused_by_name() {
    let program = build(|g| _ = g.input("z", "complex64[n]").angle().named("out"));
    let error = onnx::to_bytes(&Model::new(&program, &Scope::new())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().starts_with("angle has no ONNX form"), "{error}");
}

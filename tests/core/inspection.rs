//! Profiles and graph pages.

use std::time::Duration;

use rillgraph::extend::{CustomOp, OpError, TensorMut, TensorRef};
use rillgraph::formats::{onnx, pytorch};
use rillgraph::nn::{
    Attention, BatchNorm, Conv, Crf, CrossEntropy, Embedding, Fc, GroupNorm, LayerNorm, MultiHeadAttention, Recurrent,
    RmsNorm, SequenceConv, TransformerLayer, accuracy, average_pool, binary_cross_entropy, fc, huber, max_pool,
    mean_squared_error, softmax_cross_entropy,
};
use rillgraph::optim::{Adagrad, Adam, AdamW, Optimizer, RmsProp, Schedule, Sgd};
use rillgraph::{
    Backward, DType, Executor, Init, NO_FEEDS, NO_FETCHES, Profile, ProfileRow, Program, Tensor, Var, append_backward,
};
use serde_json::Value as Json;

use crate::onnx_bytes::{input, int, model, node, stored};
use crate::ops::{OPS, Op};
use crate::support::{Feeds, build, ids, ragged, random, threaded};

fn profile(mut executor: Executor, program: &Program, feeds: Feeds<'_>, fetches: &[&str]) -> Profile {
    executor.profile(|executor| executor.run(program, feeds.iter().copied(), fetches.to_vec())).unwrap().1
}

fn names(rows: &[ProfileRow]) -> Vec<&str> {
    let mut names: Vec<_> = rows.iter().map(|row| row.name.as_str()).collect();
    names.sort_unstable();
    names
}

fn row<'a>(rows: &'a [ProfileRow], name: &str) -> &'a ProfileRow {
    rows.iter().find(|row| row.name == name).unwrap_or_else(|| panic!("no row is named {name}: {rows:#?}"))
}

/// The rows of the calls of a first run that the profile cannot trace to a test's line or to an imported node.
fn unblamed(program: &Program, feeds: Feeds<'_>, fetches: &[&str]) -> Vec<String> {
    let mut lost = Vec::new();
    for optimizes in [false, true] {
        let text = format!("{:#}", profile(threaded(1).with_optimization(optimizes), program, feeds, fetches));
        let calls = text.lines().skip(1).take_while(|line| !line.is_empty());
        let is_blamed = |line: &str| line.contains("  tests") || line.ends_with('`') || line.ends_with("(copies)");
        lost.extend(calls.filter(|line| !is_blamed(line)).map(str::to_owned));
    }
    lost
}

/// An embedding, some named blocks with a loop in each, and Adam.
fn language_model(blocks: usize) -> Program {
    let mut program = build(|g| {
        let words = g.input("words", "i64[seqs/words]");
        let mut x = Embedding::new(10, 8).name("embedding").apply(words);
        for block in 0..blocks {
            x = g.name_scope(&format!("block{block}"), || {
                let states = Recurrent::gru(8).name("gru").apply(x).steps;
                TransformerLayer::new(2, 16).name("transformer").apply(states)
            });
        }
        softmax_cross_entropy(Fc::new(10).name("head").apply(x), words).named("loss");
    });
    Adam::new(0.01).clip_by_global_norm(1.0).minimize(&mut program, "loss").unwrap();
    program
}

fn words() -> Tensor {
    ids([1, 2, 3, 4, 5]).with_lengths([3, 2]).unwrap()
}

#[test]
fn totals_count_each_moment_once() {
    let program = language_model(1);
    for threads in [1, 3] {
        let profile = profile(threaded(threads), &program, &[("words", &words())], &["loss"]);
        let scopes = profile.by_scope();
        let outermost: Vec<_> = scopes.iter().filter(|row| !row.name.contains('.')).cloned().collect();
        assert_eq!(names(&outermost), ["(no scope)", "(optimizer)", "block0", "embedding", "head"]);
        assert!(
            row(&scopes, "block0").time >= row(&scopes, "block0.gru").time + row(&scopes, "block0.transformer").time
        );
        for rows in [profile.by_op(), profile.by_source(), outermost] {
            // Shares are rounded down to nanoseconds.
            let sum: Duration = rows.iter().map(|row| row.time).sum();
            assert!(profile.total() - sum < Duration::from_micros(2), "{rows:#?}");
            assert!(rows.is_sorted_by_key(|row| std::cmp::Reverse(row.time)));
        }
    }
}

#[test]
fn nested_loops_take_no_longer_than_the_outer_one() {
    let program = build(|g| {
        let x = g.input("x", "f32[docs/sentences/words, 4]");
        let last = g.dynamic_rnn(|rnn| {
            let state = rnn.memory([4]);
            let words = rnn.step_input(x);
            let states = Recurrent::gru(4).apply(words + state.previous().sequence_expand_as(words)).steps;
            state.update(states.sequence_pool(rillgraph::Pool::Last));
            state.last()
        });
        last.named("last");
    });
    let x = random(0, [9, 4]).with_lengths([4, 2, 3]).unwrap().with_lengths([2, 1]).unwrap();
    let profile = profile(threaded(1), &program, &[("x", &x)], &["last"]);

    // In the trace a loop's event spans those of its body, so the outermost events add up to the whole.
    let trace: Json = serde_json::from_str(&profile.to_chrome_trace()).unwrap();
    let nanoseconds = |event: &Json, key: &str| (event[key].as_f64().unwrap() * 1e3).round() as u64;
    let (mut outermost, mut earliest) = (0, u64::MAX);
    for event in trace["traceEvents"].as_array().unwrap().iter().rev() {
        if nanoseconds(event, "ts") < earliest {
            earliest = nanoseconds(event, "ts");
            outermost += nanoseconds(event, "dur");
        }
    }
    assert_eq!(row(&profile.by_op(), "scan").calls, 3);
    assert_eq!(profile.total(), Duration::from_nanos(outermost));
}

#[test]
fn a_fused_call_is_charged_to_its_matmul_or_shared_by_its_ops() {
    let program = build(|g| {
        let x = g.input("x", "f32[n, 4]");
        let w = g.input("w", [4, 4]);
        let product = g.name_scope("matmul", || x.matmul(w));
        g.name_scope("epilogue", || product.tanh()).named("y");
        let first = g.name_scope("one", || x.exp());
        g.name_scope("three", || first.sin().cos().tanh()).named("z");
    });
    let x = random(0, [4, 4]);
    let with_matmul = profile(threaded(1), &program, &[("x", &x), ("w", &x)], &["y"]);
    assert_eq!([names(&with_matmul.by_op()), names(&with_matmul.by_scope())], [["matmul"], ["matmul"]]);

    let region = profile(threaded(1), &program, &[("x", &x)], &["z"]);
    assert_eq!(names(&region.by_op()), ["fused"]);
    let scopes = region.by_scope();
    assert_eq!([row(&scopes, "one").time, row(&scopes, "three").time], [region.total() / 4, region.total() * 3 / 4]);
    assert_eq!((region.by_source().len(), scopes[0].calls), (2, 1));
}

#[test]
fn the_text_is_short_unless_all_of_it_is_asked_for() {
    let long = profile(threaded(1), &language_model(3), &[("words", &words())], &["loss"]);
    let (text, whole) = (long.to_string(), format!("{long:#}"));
    assert!(text.lines().count() < 70 && text.lines().all(|line| line.len() < 140), "{text}");
    assert!(["by op", "by scope", "by source", "more", "in all"].iter().all(|title| text.contains(title)), "{text}");
    assert!(whole.lines().count() > 500 && !whole.contains("... and"));
    assert!(whole.contains("    block2.gru") && whole.contains(file!()));
    assert!(!format!("{:#}", long.without_lines()).contains(".rs"));

    let empty = Executor::new().profile(|executor| executor.run(&Program::new(), NO_FEEDS, NO_FETCHES)).unwrap().1;
    assert!(empty.by_op().is_empty() && empty.to_string().ends_with("0.000 in all\n"));
}

fn labels(x: Var<'_>) -> Var<'_> {
    x.argmax(1)
}

fn images(x: Var<'_>) -> Var<'_> {
    x.reshape([x.dim(0), 2.into(), 3.into()])
}

/// Layers, losses and control flow on two values of type `[seqs/steps, 6]`.
const LAYERS: &[(&str, Op)] = &[
    ("fc", |a, _| fc(a, 3)),
    ("embedding", |a, b| Embedding::new(6, 6).apply(labels(a)) * b),
    ("lstm", |a, _| Recurrent::lstm(2).layers(2).bidirectional().dropout(0.1).learned_start().apply(a).steps),
    ("gru", |a, _| Recurrent::gru(2).apply(a).steps),
    ("one step", |a, _| Recurrent::tanh(2).step(a, Recurrent::tanh(2).initial_state(a)).0),
    ("attention", |a, _| MultiHeadAttention::new(2).attention(Attention::new().causal()).apply(a)),
    ("transformer", |a, _| TransformerLayer::new(2, 4).norm_first().dropout(0.1).activation(Var::gelu).apply(a)),
    ("convolution", |a, _| max_pool(Conv::new(2, [2]).apply(images(a)), [2])),
    ("transposed", |a, _| average_pool(Conv::new(2, [2]).transposed().apply(images(a)), [2])),
    ("sequence convolution", |a, _| SequenceConv::new(2, 3).causal().apply(a)),
    ("norms", |a, b| LayerNorm::new().apply(a) + RmsNorm::new().apply(b)),
    ("norms of images", |a, b| GroupNorm::new(2).apply(images(a)) + BatchNorm::new().apply(images(b))),
    ("crf", |a, b| Crf::new().log_likelihood(a, labels(b))),
    ("viterbi", |a, b| Crf::new().decode(a).one_hot(6).cast(DType::F32) * b),
    ("cross entropy", |a, b| softmax_cross_entropy(a, labels(b)) + accuracy(a, labels(b))),
    ("weighted", |a, b| CrossEntropy::new().ignore(0).smoothing(0.1).class_weights([2.0; 6]).apply(a, labels(b))),
    ("regression", |a, b| mean_squared_error(a, b) + huber(a, b, 1.0) + binary_cross_entropy(a, b)),
    ("while", |a, _| a.guard().while_loop(a.abs().sum(), |x| x.less(100.0), |x| (x * 3.0, x)).1),
    ("cond", |a, b| a.guard().cond(a.sum().less(0.0), || a * b, || a + b)),
    ("schedule", |a, _| a * Schedule::cosine(1.0, 0.0, 9).warmup(2).at(a.sum()).cast(DType::F32)),
    ("random", |a, _| a * a.guard().uniform([6]) + a.guard().normal([6])),
];

#[test]
fn ops_layers_and_their_gradients_blame_the_users_lines() {
    let (a, b) = (ragged(1, &[3, 2], 6), ragged(2, &[3, 2], 6));
    let mut lost = Vec::new();
    for (name, op) in OPS.iter().chain(LAYERS) {
        let mut program = build(|g| {
            let [a, b] = ["a", "b"].map(|name| g.input(name, "f32[seqs/steps, 6]"));
            let scale = g.parameter("scale", [], Init::Constant(1.0));
            (op(a * scale, b * scale).cast(DType::F32).sum() * scale).named("loss");
        });
        Sgd::new(0.1).minimize(&mut program, "loss").unwrap();
        let calls = unblamed(&program, &[("a", &a), ("b", &b)], &["loss"]);
        lost.extend(calls.iter().map(|call| format!("{name}: {call}")));
    }
    assert!(lost.is_empty(), "{}", lost.join("\n"));
}

#[test]
fn optimizers_blame_the_line_that_minimizes() {
    fn check(optimizer: impl Optimizer, backward: Backward<'_>) {
        let mut program = build(|g| {
            let words = g.input("words", "i64[seqs/words]");
            words.fill_like(1.0).sum().named("count");
            fc(Embedding::new(10, 4).name("table").apply(words), 2).mean().named("loss");
        });
        let line = line!() + 1;
        optimizer.minimize(&mut program, backward).unwrap();
        let feeds = [("words", &words())];
        assert_eq!(unblamed(&program, &feeds, &["loss"]), [""; 0]);
        let profile = profile(threaded(1), &program, &feeds, &["loss"]);
        assert!(
            row(&profile.by_source(), &format!("{}:{line}", file!())).time
                >= row(&profile.by_scope(), "(optimizer)").time
        );
    }
    check(Sgd::new(Schedule::steps(0.1, 0.5, 2)).nesterov(0.9).l2_penalty(0.1), Backward::new("loss").sparse("table"));
    check(
        Adam::new(Schedule::cosine(0.1, 0.0, 9).warmup(2)).clip_by_global_norm(1.0).accumulate(2, "count"),
        Backward::new("loss"),
    );
    check(
        AdamW::new(Schedule::inverse_sqrt(0.1, 4)).group("table", Adagrad::new(0.1)),
        Backward::new("loss").sparse("table"),
    );
    check(RmsProp::new(Schedule::linear(0.1, 0.0, 9)).momentum(0.9).centered(), Backward::new("loss"));
}

#[test]
fn a_method_that_is_passed_by_name_has_no_line() {
    let program = build(|g| _ = [g.input("x", [2])].map(Var::tanh)[0].named("y"));
    let profile = profile(threaded(1), &program, &[("x", &random(0, [2]))], &["y"]);
    assert_eq!(names(&profile.by_source()), ["(no source line)"]);
}

/// A user's op with the name that the executor gives its own copies.
struct Duplicate;

impl CustomOp for Duplicate {
    fn name(&self) -> &'static str {
        "copy"
    }

    fn infer(&self, inputs: &[rillgraph::Type]) -> Result<Vec<rillgraph::Type>, OpError> {
        Ok(inputs.to_vec())
    }

    fn run(&self, inputs: &[TensorRef<'_>], results: &mut [TensorMut<'_>]) -> Result<(), OpError> {
        results[0].as_mut_slice::<f32>()?.copy_from_slice(inputs[0].as_slice()?);
        Ok(())
    }
}

#[test]
fn a_custom_op_is_charged_to_its_line_whatever_its_name() {
    let program = build(|g| _ = g.custom::<1>(Duplicate, [g.input("x", [2])])[0].named("y"));
    let line = format!("{}:{}", file!(), line!() - 1);
    let profile = profile(threaded(1), &program, &[("x", &random(0, [2]))], &["y"]);
    assert_eq!(names(&profile.by_source()), [line]);
}

/// Flattens by shape arithmetic and multiplies, with nodes that are named as PyTorch's exporter names them.
fn onnx_model() -> Program {
    let bytes = model(&[
        input("x", 1, "batch 2 2"),
        stored("w", random(0, [4, 4])),
        stored("four", ids([4])),
        node("/flatten/Shape = Shape x", &[int("end", 1)]),
        node("/flatten/Concat = Concat /flatten/Shape four", &[int("axis", 0)]),
        node("/flatten/Reshape = Reshape x /flatten/Concat", &[]),
        node("/encoder/layer.0/MatMul = MatMul /flatten/Reshape w", &[]),
        node("y = Softmax /encoder/layer.0/MatMul", &[]),
    ]);
    onnx::from_bytes(&bytes).unwrap().program
}

#[test]
fn imports_blame_their_nodes_and_have_their_scopes() {
    let mut program = onnx_model();
    program.guard(|g| _ = g.var("y").log().sum().named("loss")).unwrap();
    append_backward(&mut program, "loss").unwrap();
    let feeds = [("x", &random(0, [3, 2, 2]))];
    assert_eq!(unblamed(&program, &feeds, &["w@GRAD"]), [""; 0]);
    let onnx = profile(threaded(1).with_optimization(false), &program, &feeds, &["w@GRAD"]);
    assert!(row(&onnx.by_source(), "MatMul `/encoder/layer.0/MatMul`").calls >= 2);
    assert!(names(&onnx.by_scope()).ends_with(&["encoder", "encoder.layer", "encoder.layer.0"]));

    for (archive, scope) in [("transformer_layer.pt2", "self_attn"), ("cnn_bn.pt2", "c1"), ("mlp.pt2", "0")] {
        let program = pytorch::load(crate::pt2::fixture(archive)).unwrap().program;
        let (name, ty) = program.inputs().next().unwrap();
        let shape: Vec<_> = ty.shape().iter().map(|size| size.fixed().unwrap_or(2)).collect();
        let feeds = [(name, &random(0, shape))];
        assert_eq!(unblamed(&program, &feeds, &program.outputs()), [""; 0]);
        assert!(row(&profile(threaded(1), &program, &feeds, &program.outputs()).by_scope(), scope).calls > 0);
    }
}

/// The nodes of the outermost block, as a program's page holds them.
fn page_nodes(program: &Program) -> Vec<Json> {
    let page = program.diagram().to_html();
    let (_, data) = page.split_once(r#"id="graph">"#).unwrap();
    let graph: Json = serde_json::from_str(data.split_once("</script>").unwrap().0).unwrap();
    graph["nodes"].as_array().unwrap().clone()
}

#[test]
fn the_page_hides_size_arithmetic_and_nothing_else() {
    let (hidden, shown): (Vec<_>, Vec<_>) =
        page_nodes(&onnx_model()).into_iter().partition(|node| node["size"] == true);
    assert!(hidden.iter().any(|node| node["op"] == "size") && hidden.iter().any(|node| node["op"] == "concat"));
    let shown: Vec<_> = shown.iter().map(|node| (node["op"].as_str().unwrap(), node["scope"].as_str())).collect();
    assert_eq!(shown, [("reshape", Some("flatten")), ("matmul", Some("encoder.layer.0")), ("softmax", None)]);
}

#[test]
fn the_page_tells_gradients_and_the_optimizer_from_the_model() {
    let nodes = page_nodes(&language_model(1));
    let scans: Vec<_> = nodes.iter().filter(|node| node["op"] == "scan").collect();
    assert!(scans.iter().all(|scan| scan["scope"].as_str().unwrap().starts_with("block0.gru")));
    assert_eq!(Vec::from_iter(scans.iter().map(|scan| scan["gradient"] == true)), [false, true]);

    // A saved program does not record which nodes are the optimizer's, so the page has to find them.
    let saved = rillgraph::formats::Model::new(&language_model(1), &rillgraph::Scope::new()).to_bytes().unwrap();
    let loaded = page_nodes(&rillgraph::formats::Model::from_bytes(&saved).unwrap().program);
    for nodes in [nodes, loaded] {
        let update = nodes.iter().find(|node| node["results"][0]["replaces"][0] == "head.b").unwrap();
        assert_eq!(update["optimizes"], "head.b");
        assert!(nodes.iter().filter(|node| node["op"] == "matmul").all(|node| node["optimizes"].is_null()));
    }
}

#[test]
fn names_stay_text_in_pages_and_profiles() {
    const NAME: &str = "</script><!--<img src=x>{{graph}}{{scripts}}\n\u{1b}";

    let program = build(|g| _ = g.name_scope(NAME, || g.input(NAME, [2]).tanh()).named("y"));
    let page = program.diagram().to_html();
    assert_eq!(page.matches("</script>").count(), 2);
    assert!(!page.contains("<img") && !page.contains("<!--") && !page.contains("http"));
    assert_eq!(page_nodes(&program)[0]["scope"], NAME);

    let text = profile(threaded(1), &program, &[(&format!("{NAME}.{NAME}"), &random(0, [2]))], &["y"]).to_string();
    assert!(text.contains(r"{{scripts}}\n\u{1b}"), "{text}");
}

#[test]
fn a_saved_program_keeps_its_scopes_gradients_and_optimizer() {
    let mut program =
        build(|g| _ = g.name_scope("block", || fc(g.input("x", "f32[n, 2]"), 3).tanh()).sum().named("loss"));
    Adam::new(0.1).report_global_norm("norm").minimize(&mut program, "loss").unwrap();
    let model = rillgraph::formats::Model::new(&program, &rillgraph::Scope::new());
    let loaded = rillgraph::formats::Model::from_bytes(&model.to_bytes().unwrap()).unwrap().program;
    let [own, other] = [program, loaded].map(|program| {
        let rows = profile(threaded(1), &program, &[("block.x", &random(1, [2, 2]))], &["loss"]).by_scope();
        std::collections::BTreeSet::from_iter(rows.into_iter().map(|row| row.name))
    });
    assert!(own.contains("(optimizer)") && own.contains("block.fc_0"), "{own:?}");
    assert_eq!(own, other);
}

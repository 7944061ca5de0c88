//! Imported ops whose result depends on sizes, at every small size. `checks/size_chains.py` tries random chains of them.

use rillgraph::formats::Model;
use rillgraph::formats::onnx::Import;
use rillgraph::{BuildStrategy, Executor, ParallelExecutor, Predictor, Scope, Tensor};

use crate::onnx_bytes::*;
use crate::support::{floats, ids, numbers, run_all, vector};

const END: i64 = i64::MAX;

/// 1, 2, 3 and so on.
fn counting(shape: &[usize]) -> Tensor {
    floats(shape, Vec::from_iter((1..=shape.iter().product::<usize>()).map(|number| number as f32)))
}

/// A model from lines such as `y = Add a b`, after it was saved and loaded. An operand that is a number is a constant.
fn converted(inputs: &[Bytes], lines: &str) -> Model {
    Model::from_bytes(&import(&source(inputs, lines)).to_bytes().unwrap()).unwrap()
}

fn source(inputs: &[Bytes], lines: &str) -> Bytes {
    let mut constants = Vec::from_iter(lines.split([' ', '\n', ';']).filter_map(|word| word.parse::<i64>().ok()));
    constants.sort();
    constants.dedup();
    let constants = constants.into_iter().map(|number| stored(&number.to_string(), ids([number])));
    let nodes = lines.split(';').map(|line| {
        let axis = Vec::from_iter(line.contains("Concat").then(|| int("axis", 0)));
        node(line.trim(), &axis)
    });
    model(&Vec::from_iter(inputs.iter().cloned().chain(constants).chain(nodes)))
}

/// The result of all executors and the interpreter.
fn result(model: &Model, feeds: &[(&str, &Tensor)]) -> Tensor {
    let [y] = run_all(&model.program, feeds, ["y"]).remove(0);
    y
}

fn refusal(model: &Model, feeds: &[(&str, &Tensor)], fetch: &str) -> Option<String> {
    Executor::new().run(&model.program, feeds.iter().copied(), [fetch]).err().map(|error| error.to_string())
}

/// The positions that ONNX's `Slice` takes from an axis of `len`.
fn sliced(len: i64, start: i64, end: i64, step: i64) -> Vec<i64> {
    let [start, end] = [start, end].map(|bound| if bound < 0 { bound + len } else { bound });
    if step > 0 {
        (start.clamp(0, len)..end.clamp(0, len)).step_by(step as usize).collect()
    } else {
        (end.max(-1).min(len - 1) + 1..=start.max(0).min(len - 1)).rev().step_by(-step as usize).collect()
    }
}

#[test]
fn slices_clamp_and_count_from_the_end() {
    type Bound = (&'static str, fn(i64) -> i64);
    let bounds: [Bound; 7] = [
        ("Identity 3", |_| 3),
        ("Identity -1", |_| -1),
        ("Identity 9223372036854775807", |_| END),
        ("Identity k", |k| k),
        ("Neg k", |k| -k),
        ("Sub k 3", |k| k - 3),
        ("Div gap 2", |k| (2 - k) / 2),
    ];
    let pairs = bounds.iter().flat_map(|start| bounds.iter().map(move |end| (start, end)));
    for (case, (start, end)) in pairs.enumerate() {
        let step = [1, -1, 1, 2, -3][case % 5];
        let axis = ["n", "4"][case % 2];
        let lines = format!("k = Shape z; gap = Sub 2 k; a = {}; b = {}; y = Slice x a b 0 {step}", start.0, end.0);
        let model = converted(&[input("x", 1, axis), input("z", 1, "k")], &lines);
        let mut executor = Executor::new().with_threads(1);
        for (n, k) in (0..6).filter(|&n| axis == "n" || n == 4).flat_map(|n| (0..8).map(move |k| (n, k))) {
            let feeds = [("x", &counting(&[n])), ("z", &counting(&[k]))];
            let [y] = executor.run(&model.program, feeds, ["y"]).unwrap();
            let expected = sliced(n as i64, start.1(k as i64), end.1(k as i64), step);
            assert_eq!(numbers(&y), Vec::from_iter(expected.iter().map(|&at| at as f64 + 1.)), "{lines} at {n}, {k}");
        }
    }
}

#[test]
fn a_centred_pad_turns_into_a_crop() {
    let lines =
        "n = Shape x; gap = Sub 5 n; left = Div gap 2; right = Sub gap left; pads = Concat left right; y = Pad x pads";
    let model = converted(&[input("x", 1, "n")], lines);
    assert_eq!(model.program.type_of("y").unwrap().to_string(), "f32[5]");
    for (n, expected) in [(0, [0.; 5]), (2, [0., 1., 2., 0., 0.]), (6, [1., 2., 3., 4., 5.]), (8, [2., 3., 4., 5., 6.])]
    {
        assert_eq!(numbers(&result(&model, &[("x", &counting(&[n]))])), expected);
    }
}

#[test]
fn fed_pads_may_be_negative() {
    let model = converted(&[input("x", 1, "n"), input("pads", 7, "2")], "y = Pad x pads");
    let y = result(&model, &[("x", &counting(&[4])), ("pads", &ids([-1, 2]))]);
    assert_eq!(numbers(&y), [2., 3., 4., 0., 0.]);
}

#[test]
fn ranges_go_either_way_and_may_be_empty() {
    let lines = "n = Shape x; up = Range n 7 3; down = Range n 2 -2; y = Concat up down";
    let model = converted(&[input("x", 1, "n")], lines);
    for (n, expected) in [(0, vec![0., 3., 6.]), (5, vec![5., 5., 3.]), (9, vec![9., 7., 5., 3.])] {
        assert_eq!(numbers(&result(&model, &[("x", &counting(&[n]))])), expected);
    }
}

#[test]
fn a_fed_shape_may_have_zero_and_minus_one() {
    let model = converted(&[input("x", 1, "a b"), input("shape", 7, "2")], "y = Reshape x shape");
    for (shape, expected) in [([4, 3], [4, 3]), ([-1, 3], [4, 3]), ([0, -1], [2, 6]), ([-1, 0], [2, 6])] {
        assert_eq!(result(&model, &[("x", &counting(&[2, 6])), ("shape", &ids(shape))]).shape(), expected);
    }
}

#[test]
fn a_size_of_zero_in_a_shape_copies_or_is_refused() {
    let inputs = [input("x", 1, "a b"), input("z", 1, "k")];
    let model = converted(&inputs, "k = Shape z; shape = Concat k -1; y = Reshape x shape");
    for (k, expected) in [(3, [3, 4]), (0, [2, 6])] {
        assert_eq!(result(&model, &[("x", &counting(&[2, 6])), ("z", &counting(&[k]))]).shape(), expected);
    }
    let model = converted(&inputs[..1], "s = Shape x; b = Slice s 1 2; shape = Concat b -1; y = Reshape x shape");
    assert!(refusal(&model, &[("x", &counting(&[2, 0]))], "y").unwrap().contains("makes a Reshape keep"));
}

#[test]
fn a_shape_that_is_partly_fed_resolves_its_sizes_for_an_empty_tensor_too() {
    let inputs = [input("x", 1, "a b c"), input("z", 1, "n"), input("k", 7, "1")];
    let model = converted(&inputs, "n = Shape z; shape = Concat k n -1; y = Reshape x shape");
    let (x, z) = (counting(&[2, 3, 0]), counting(&[0]));
    assert_eq!(result(&model, &[("x", &x), ("z", &z), ("k", &ids([5]))]).shape(), [5, 3, 0]);
    let (x, z) = (counting(&[0, 3, 4]), counting(&[2]));
    assert_eq!(result(&model, &[("x", &x), ("z", &z), ("k", &ids([0]))]).shape(), [0, 2, 6]);
}

#[test]
fn a_squeeze_without_axes_drops_a_slice_of_one_element() {
    let model = converted(&[input("x", 1, "n")], "last = Slice x -1 2147483647; y = Squeeze last");
    assert_eq!(result(&model, &[("x", &counting(&[3]))]), Tensor::scalar(3f32));
    assert!(refusal(&model, &[("x", &counting(&[0]))], "y").unwrap().contains("names no axes"));
}

#[test]
fn a_traced_squeeze_of_one_axis_is_right_or_refused() {
    let squeezing = |value: &str| {
        let yes = branch("then_branch", "less", &[node(&format!("less = Squeeze {value} 0"), &[])]);
        let no = branch("else_branch", "same", &[node(&format!("same = Identity {value}"), &[])]);
        let lines = ["last = Slice x -1 end", &format!("size = Shape {value}"), "is_one = Equal size 1"];
        let constants = [("-1", -1), ("0", 0), ("1", 1), ("end", END)].map(|(name, it)| stored(name, ids([it])));
        let nodes = lines.map(|line| node(line, &[])).concat();
        import(&model(&[input("x", 1, "n"), constants.concat(), nodes, node("y = If is_one", &[yes, no])]))
    };
    assert_eq!(result(&squeezing("last"), &[("x", &counting(&[3]))]), Tensor::scalar(3f32));
    assert!(refusal(&squeezing("last"), &[("x", &counting(&[0]))], "y").is_some());
    assert_eq!(result(&squeezing("x"), &[("x", &counting(&[3]))]).shape(), [3]);
    assert!(refusal(&squeezing("x"), &[("x", &counting(&[1]))], "y").unwrap().contains("squeezed only if it is 1"));
}

#[test]
fn a_target_may_have_the_type_of_a_clamped_prediction() {
    let mut model = converted(&[input("x", 1, "batch n")], "last = Slice x -2 99 1; y = Identity last");
    model.program.guard(|g| (g.var("y") - g.input("target", g.var("y").ty())).sum().named("gap").handle()).unwrap();
    let gap = |n: usize, len: usize| {
        let feeds = [("x", &counting(&[1, n])), ("target", &counting(&[1, len]))];
        Executor::new().run(&model.program, feeds, ["gap"]).map(|[gap]| numbers(&gap)[0]).ok()
    };
    assert_eq!([gap(5, 2), gap(1, 1), gap(5, 1)], [Some(6.), Some(0.), None]);
}

#[test]
fn a_clamped_table_adds_to_its_input_without_a_new_size() {
    let inputs = [input("x", 1, "n"), stored("table", vector([10., 20., 30.]))];
    let model = converted(&inputs, "n = Shape x; rows = Slice table 0 n; y = Add rows x");
    assert_eq!(model.program.type_of("y").unwrap().to_string(), "f32[n]");
    assert_eq!(numbers(&result(&model, &[("x", &counting(&[2]))])), [11., 22.]);
    assert!(refusal(&model, &[("x", &counting(&[4]))], "y").unwrap().starts_with("add in Add `y`: sizes"));
}

#[test]
fn a_long_chain_of_slices_stays_within_the_limits() {
    let links =
        (0..40).map(|at| format!("s{at} = Shape x{at}; a{at} = Div s{at} 9; x{} = Slice x{at} a{at} -1", at + 1));
    let model = converted(&[input("x0", 1, "n")], &format!("{}; y = Identity x40", Vec::from_iter(links).join(";")));
    let expected = (0..40).fold(9000, |len, _| len - len / 9 - 1);
    assert_eq!(result(&model, &[("x0", &counting(&[9000]))]).shape(), [expected]);
}

#[test]
fn a_squeeze_without_axes_is_right_or_refused() {
    let bytes = source(&[input("x", 1, "n 1 3")], "rows = Squeeze x; y = Gather rows 0");
    let model = Model::from_bytes(&import(&bytes).to_bytes().unwrap()).unwrap();
    let [one, two] = [1, 2].map(|n| counting(&[n, 1, 3]));
    assert_eq!(result(&model, &[("x", &two)]).shape(), [1, 3]);
    let error = refusal(&model, &[("x", &one)], "y").unwrap();
    assert!(error.contains("names no axes") && error.contains("n, axis 0 of `x`, is 1"), "{error}");
    assert!(Predictor::new(&model.program, &model.scope, ["y"]).unwrap().run([("x", &one)]).is_err());
    assert_eq!(refusal(&model, &[("x", &one)], "x"), None);
    // Each replica has one row here, but the batch has two.
    let mut replicas = ParallelExecutor::new(BuildStrategy::new().replicas(2), Default::default()).unwrap();
    let [rows] = replicas.run(&model.program, [("x", &two)], ["rows"]).unwrap();
    assert_eq!(rows.shape(), [2, 3]);

    let mut feeds = Scope::new();
    feeds.set("x", one.clone());
    let specialized = Import::new().specialize(&feeds).from_bytes(&bytes).unwrap();
    assert_eq!(result(&specialized, &[("x", &one)]).shape(), [1]);
    assert!(refusal(&specialized, &[("x", &two)], "y").is_some());
}

#[test]
fn a_squeeze_of_a_size_that_depends_on_data_is_checked_too() {
    let model = converted(&[input("x", 1, "n")], "found = NonZero x; y = Squeeze found");
    assert_eq!(numbers(&result(&model, &[("x", &vector([1., 0., 1.]))])), [0., 2.]);
    assert!(refusal(&model, &[("x", &vector([1., 0.]))], "y").unwrap().contains("names no axes"));
}

#[test]
fn a_loss_on_a_final_squeeze_takes_a_batch_of_one() {
    let mut model = converted(&[input("x", 1, "n 1")], "scores = Squeeze x; y = Sigmoid scores");
    model.program.guard(|g| _ = g.var("y").mean().named("loss")).unwrap();
    let one = counting(&[1, 1]);
    assert_eq!(refusal(&model, &[("x", &one)], "loss"), None);
    assert!(refusal(&model, &[("x", &one)], "y").is_some());
}

#[test]
fn an_error_in_a_run_names_the_imported_node() {
    let inputs = [input("x", 1, "n"), input("at", 7, "m")];
    let mut model = converted(&inputs, "twice = Add x x; picked = Gather twice at; y = Neg picked");
    let feeds = [("x", &counting(&[2])), ("at", &ids([2]))];
    assert!(refusal(&model, &feeds, "y").unwrap().contains("in Gather `picked`: "));
    model.program.guard(|g| _ = g.var("x").gather(g.var("at")).named("own")).unwrap();
    assert!(refusal(&model, &feeds, "own").unwrap().starts_with("gather: "));
}

/// The program takes every other element of three copies of `x`, and repeats the last two of those.
#[test]
fn saved_sizes_in_another_form_keep_their_meaning() {
    let model = Model::load(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/saved/symbolic-sizes.rill")).unwrap();
    assert_eq!(numbers(&result(&model, &[("x", &counting(&[1]))])), [1., 1.]);
    assert_eq!(numbers(&result(&model, &[("x", &counting(&[3]))])), [2., 1., 3., 2., 3., 2.]);
}

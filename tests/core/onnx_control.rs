//! Importing branches and loops whose sizes change. `checks/onnx_control.py` has more, beside ONNX Runtime.

use rillgraph::formats::onnx::Import;
use rillgraph::{Executor, Scope, Tensor};

use crate::onnx::run;
use crate::onnx_bytes::*;
use crate::support::{check_gradients, expect, floats, ids, mismatch, numbers, random, vector};

const BOOL: i64 = 9;

/// The attribute `body` of a `Loop`.
fn body(inputs: &str, outputs: &str, parts: &[Bytes]) -> Bytes {
    let edges = |tag, list: &str| Vec::from_iter(list.split(' ').flat_map(|name| field(tag, field(1, name))));
    field(
        5,
        [field(1, "body"), field(6, [parts.concat(), edges(11, inputs), edges(12, outputs)].concat()), number(20, 5)]
            .concat(),
    )
}

fn either(yes: &str, no: &str) -> Bytes {
    let side = |name, text: &str| {
        branch(name, &text[..1], &[node(text, &[int("axis", 0)][..usize::from(text.contains("Concat"))])])
    };
    model(&[
        input("x", 1, "n"),
        input("past", 1, "p"),
        input("c", BOOL, ""),
        node("y = If c", &[side("then_branch", yes), side("else_branch", no)]),
    ])
}

#[test]
fn branches_may_differ_in_size() {
    let program = import(&either("a = Concat past x", "b = Neg x")).program;
    let (x, past) = (vector([1., 2.]), vector([7.]));
    for (truth, y) in [(true, &[7., 1., 2.][..]), (false, &[-1., -2.])] {
        expect(&program, &[("x", &x), ("past", &past), ("c", &Tensor::scalar(truth))], [("y", y)]);
    }
}

#[test]
fn branches_of_two_ranks_need_an_example_of_the_input_that_chooses() {
    let bytes = either("a = NonZero x", "b = Shape x");
    let refusal = Import::new().from_bytes(&bytes).unwrap_err().to_string();
    assert!(refusal.contains("differ in a rank"), "{refusal}");
    let mut feeds = Scope::new();
    feeds.set("c", Tensor::scalar(true));
    let model = Import::new().specialize(&feeds).from_bytes(&bytes).unwrap();
    assert_eq!(run(&model, &[("x", &vector([0., 3.]))]).unwrap(), Tensor::new([1, 1], [1i64]).unwrap());
}

/// Appends `w` times the sum of its elements to a vector, while that sum is below `bar`.
fn growing(limit: &str) -> Bytes {
    let round = [
        node("sum = ReduceSum all", &[]),
        node("next = Mul sum w", &[]),
        node("longer = Concat all next", &[int("axis", 0)]),
        node("on = Less sum bar", &[]),
    ];
    model(&[
        input("x", 1, "n"),
        input("bar", 1, ""),
        input("m", 7, ""),
        input("c", BOOL, ""),
        stored("w", vector([1.])),
        node(&format!("y = Loop {limit} c x"), &[body("i go all", "on longer", &round)]),
        node("out = Log y", &[]),
    ])
}

#[test]
fn a_carried_vector_grows_within_a_limit_or_without_one() {
    let (x, yes) = (vector([1., 1.]), Tensor::scalar(true));
    let limited = import(&growing("m")).program;
    for (limit, y) in [(0, &[1., 1.][..]), (2, &[1., 1., 2., 4.]), (i64::MAX, &[1., 1., 2., 4., 8.])] {
        let feeds = [("x", &x), ("bar", &Tensor::scalar(5f32)), ("m", &Tensor::scalar(limit)), ("c", &yes)];
        expect(&limited, &feeds, [("y", y)]);
    }
    check_gradients(&limited, &[("x", &x), ("bar", &Tensor::scalar(5f32)), ("m", &Tensor::scalar(9i64)), ("c", &yes)]);

    // That many rounds outgrow the first buffer. Powers of two no longer add up exactly in f32.
    let y = run(&import(&growing("_")), &[("x", &x), ("bar", &Tensor::scalar(0.75 * 2f32.powi(100))), ("c", &yes)])
        .unwrap();
    let powers = Vec::from_iter(numbers(&y).into_iter().map(f64::log2));
    assert_eq!(mismatch(&powers, &Vec::from_iter([0].into_iter().chain(0..=100).map(f64::from)), 1e-5), None);
}

#[test]
fn a_loop_appends_slices_to_a_sequence() {
    let round = [
        node("start = Unsqueeze i zero", &[]),
        node("end = Add start two", &[]),
        node("part = Slice x start end", &[]),
        node("longer = SequenceInsert list part", &[]),
    ];
    let model = import(&model(&[
        input("x", 1, "n"),
        input("m", 7, ""),
        stored("zero", ids([0])),
        stored("two", ids([2])),
        node("none = SequenceEmpty ", &[]),
        node("all = Loop m _ none", &[body("i go list", "go longer", &round)]),
        node("y = ConcatFromSequence all", &[int("axis", 0)]),
    ]));
    let x = vector([1., 2., 3.]);
    expect(&model.program, &[("x", &x), ("m", &Tensor::scalar(2i64))], [("y", &[1., 2., 2., 3.])]);
    // The third slice is shorter.
    expect(&model.program, &[("x", &x), ("m", &Tensor::scalar(3i64))], [("y", &[1., 2., 2., 3., 3.])]);
}

#[test]
fn sizes_that_are_all_named_none_may_differ() {
    let model = import(&model(&[input("x", 1, "None None"), node("y = Transpose x", &[])]));
    assert_eq!(run(&model, &[("x", &random(1, [2, 3]))]).unwrap().shape(), [3, 2]);
}

#[test]
fn same_padding_with_a_stride_follows_an_open_size() {
    let attributes = [
        field(5, [field(1, "auto_pad"), field(4, "SAME_UPPER"), number(20, 3)].concat()),
        field(5, [field(1, "strides"), number(8, 2), number(20, 7)].concat()),
    ];
    let parts =
        [input("x", 1, "1 1 n"), stored("k", floats([1, 1, 3], [1., 10., 100.])), node("y = Conv x k", &attributes)];
    let program = import(&model(&parts)).program;
    assert_eq!(program.type_of("y").unwrap().shape()[2].to_string().matches("quotient").count(), 1);
    for (x, y) in [(&[1.][..], &[10.][..]), (&[1., 2., 3.], &[210., 32.]), (&[1., 2., 3., 4.], &[321., 43.])] {
        expect(&program, &[("x", &floats([1, 1, x.len()], x))], [("y", y)]);
    }
}

#[test]
fn a_loop_that_samples_until_chance_stops_it_finds_room_for_all() {
    let round = [
        node("draw = RandomUniformLike bar", &[]),
        node("longer = Concat all draw", &[int("axis", 0)]),
        node("on = Less draw bar", &[]),
    ];
    let parts =
        [input("x", 1, "n"), input("bar", 1, "1"), node("y = Loop _ _ x", &[body("i go all", "on longer", &round)])];
    let (model, mut executor) = (import(&model(&parts)), Executor::new().with_threads(1));
    let mut longest = 0;
    for _ in 0..20 {
        let [y] = executor.run(&model.program, [("x", &vector([])), ("bar", &vector([0.98]))], ["y"]).unwrap();
        let (last, earlier) = y.as_slice::<f32>().unwrap().split_last().unwrap();
        assert!(*last >= 0.98 && earlier.iter().all(|&draw| draw < 0.98));
        longest = longest.max(earlier.len());
    }
    assert!(longest > 64, "no run has outgrown the first buffer");
}

#[test]
fn suppression_is_written_back() {
    let parts = [
        input("boxes", 1, "2 n 4"),
        input("scores", 1, "2 3 n"),
        stored("most", ids([4])),
        stored("overlap", vector([0.1])),
        stored("least", vector([0.2])),
        node("y = NonMaxSuppression boxes scores most overlap least", &[]),
    ];
    let model = import(&model(&parts));
    let again = import(&rillgraph::formats::onnx::to_bytes(&model).unwrap());
    for n in [0, 1, 20] {
        let feeds = [("boxes", &random(1, [2, n, 4])), ("scores", &random(2, [2, 3, n]))];
        assert_eq!(run(&again, &feeds).unwrap(), run(&model, &feeds).unwrap());
    }
}

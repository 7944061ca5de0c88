//! Programs at and beyond the limits.

use std::io::Write;

use rillgraph::data::{Feeder, open_files};
use rillgraph::formats::{Model, tensors_from_bytes};
use rillgraph::nn::{Window, max_pool};
use rillgraph::{Backward, ErrorKind, Executor, Guard, NO_FEEDS, Pool, Predictor, Program, Scope, Tensor, Type, Var};

use crate::support::{assert_close, build, differentiated, ids, ragged, refusal, vector};

#[test]
#[ignore = "slow; CI runs it"]
fn a_chain_of_100_000_ops_needs_no_deep_stack() {
    let chain = |g: &Guard| _ = (0..50_000).fold(g.input("x", [1]), |x, _| -(x + 1.0)).sum().named("y");
    let program = differentiated(build(chain), Backward::new("y").also("x"));
    let Model { program, .. } = Model::from_bytes(&Model::new(&program, &Scope::new()).to_bytes().unwrap()).unwrap();
    assert!(program.to_string().lines().count() > 100_000);
    let [y, dx] = Executor::new().run(&program, [("x", &vector([3.0]))], ["y", "x@GRAD"]).unwrap();
    assert_close(&y, [3.0]);
    assert_close(&dx, [1.0]);
}

#[test]
fn a_type_has_at_most_64_axes() {
    let parse = |rank| format!("f32[{}]", vec!["1"; rank].join(",")).parse::<Type>();
    assert_eq!(parse(64).unwrap().rank(), 64);
    assert!(parse(65).unwrap_err().to_string().contains("65 axes, but the limit is 64"));
}

#[test]
fn the_algebra_of_sizes_cannot_explode() {
    let squared = |g: &Guard| _ = (0..60).fold(g.input("x", "f32[n]"), |x, _| (x.unsqueeze(1) * x).flatten(0));
    let halved = |g: &Guard| {
        (0..10_000).fold(g.input("x", "f32[1, 1, n]"), |x, _| max_pool(x, Window::new([3]).stride(2).padding(1)) + 1.0);
    };
    let widened = |g: &Guard| {
        let x = g.input("x", format!("f32[{}]", Vec::from_iter((0..60).map(|axis| format!("n{axis}"))).join(",")));
        x.reshape((0..60).map(|axis| x.dim(axis) + 1)).flatten(0);
    };
    for error in [refusal(squared), refusal(halved), refusal(widened)] {
        assert!(error.contains("too involved") || error.contains("too many elements"), "{error}");
    }
}

#[test]
fn rows_of_nothing_can_change_their_width() {
    let program = build(|g| {
        let x = g.input("x", [0, 6]);
        ((x.softmax(1).reshape([0, 2, 3]) + g.input("b", [0, 2, 3])).softmax(2)).named("y");
    });
    let [x, b] = [&[0, 6][..], &[0, 2, 3]].map(|shape| crate::support::random(0, shape));
    assert_eq!(crate::support::run_all(&program, &[("x", &x), ("b", &b)], ["y"])[0][0].shape(), [0, 2, 3]);
}

#[test]
#[ignore = "slow; CI runs it"]
fn branches_nest_at_most_16_deep() {
    fn nest<'g>(g: &'g Guard, x: Var<'g>, depth: usize) -> Var<'g> {
        if depth == 0 { x } else { g.cond(x.greater(0.0), || nest(g, x * 2.0, depth - 1), || x) }
    }
    let program = build(|g| _ = nest(g, g.input("x", []), 16).named("y"));
    let program = differentiated(program, Backward::new("y").also("x"));
    let Model { program, .. } = Model::from_bytes(&Model::new(&program, &Scope::new()).to_bytes().unwrap()).unwrap();
    let results = Executor::new().run(&program, [("x", &Tensor::scalar(1f32))], ["y", "x@GRAD"]).unwrap();
    results.iter().for_each(|result| assert_close(result, [2f64.powi(16)]));
    assert!(refusal(|g| _ = nest(g, g.input("x", []), 17)).contains("nest more than 16 deep"));
}

#[test]
#[ignore = "slow; CI runs it"]
fn a_block_has_at_most_two_million_nodes() {
    assert!(refusal(|g| _ = (0..=2_000_000).fold(g.input("x", []), |x, _| -x)).contains("more than 2000000 nodes"));
}

#[test]
fn a_run_keeps_to_its_memory_limit() {
    fn wide<'g>(x: Var<'g>, width: usize) -> Var<'g> {
        x.matmul(x.guard().fill([1, width], 1.0)).argsort(-1).sum_axis(-1)
    }
    let cases: [fn(Var<'_>) -> Var<'_>; 5] = [
        |x| x.broadcast_to([x.dim(0), 100_000.into()]),
        |x| wide(x, 100_000),
        |x| {
            x.guard().dynamic_rnn(|rnn| {
                let h = rnn.memory([1]);
                h.update(wide(rnn.step_input(x) + h.previous(), 100_000).unsqueeze(1).cast(x.dtype()));
                h.last()
            })
        },
        |x| x.guard().while_loop(x.sum(), |sum| sum.equal(sum), |sum| (sum, sum)).1,
        |x| x.sequence_pool(Pool::Sum).sequence_expand(x.guard().constant(&ids([1 << 20, 0]))),
    ];
    let (mut executor, x) = (Executor::new().with_memory_limit(1 << 18), ragged(0, &[2, 1], 1));
    for case in cases {
        let program = build(|g| _ = case(g.input("x", "f32[seqs/steps, 1]")).named("y"));
        let predictor = Predictor::new(&program, &Scope::new(), ["y"]).unwrap().with_memory_limit(1 << 18);
        for error in [executor.run(&program, [("x", &x)], ["y"]).unwrap_err(), predictor.run([("x", &x)]).unwrap_err()]
        {
            assert!(error.kind() == ErrorKind::Memory && error.to_string().contains("its limit is 262144"), "{error}");
        }
    }
    let small = build(|g| _ = wide(g.input("x", "f32[seqs/steps, 1]"), 100).named("y"));
    assert_eq!(executor.run(&small, [("x", &x)], ["y"]).unwrap()[0].as_slice::<i64>().unwrap(), [4950; 3]);
}

#[test]
#[cfg(target_os = "linux")]
fn no_run_takes_more_than_the_machine_has() {
    let mut program = Program::new();
    program.guard(|g| _ = g.fill([1 << 45], 1.0).named("y")).unwrap();
    assert!(Executor::new().run(&program, NO_FEEDS, ["y"]).unwrap_err().to_string().contains("but its limit is"));
}

#[test]
fn lengths_that_overflow_are_refused() {
    let program = build(|g| _ = g.arange(2).sequence_expand(g.constant(&ids([i64::MAX; 2]))).named("y"));
    assert_eq!(Executor::new().run(&program, NO_FEEDS, ["y"]).unwrap_err().kind(), ErrorKind::Memory);
    assert!(
        rillgraph::Interpreter::new().run(&program, NO_FEEDS, ["y"]).unwrap_err().to_string().contains("too large")
    );
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The error for a gzipped file that starts so, and then repeats `filler` for 4 GiB.
fn bomb(name: &str, start: &[u8], filler: &[u8]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let (path, member) = (folder.path().join(name), gzipped(&filler.repeat((1 << 20) / filler.len())));
    std::fs::write(&path, [gzipped(start), member.repeat(4096)].concat()).unwrap();
    let reader = open_files([&path], &Feeder::new([("x", "u8[rows, width]")]).unwrap());
    reader.and_then(|mut reader| reader.try_for_each(|record| record.map(drop))).unwrap_err().to_string()
}

fn huge_npy() -> Vec<u8> {
    let header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (1, 1000000000000)}";
    [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header].concat()
}

#[test]
#[ignore = "slow; CI runs it"]
fn a_small_file_cannot_unpack_to_a_huge_record() {
    let header = br#"{"x":{"dtype":"U8","shape":[1,1000000000000],"data_offsets":[0,1000000000000]}}"#;
    let starts = [
        ("a.idx", vec![0, 0, 8, 3, 0, 0, 0, 1, 1, 0, 0, 0, 1, 0, 0, 0]),
        ("a.npy", huge_npy()),
        ("a.safetensors", [&header.len().to_le_bytes()[..], header].concat()),
    ];
    for (name, start) in starts {
        let error = bomb(name, &start, &[0]);
        assert!(error.contains("would unpack to"), "{error}");
    }
    let open_quote = format!("x\n{}\"", "1\n".repeat(300));
    for (name, start, filler) in [("a.jsonl", "[", "1,"), ("a.csv", "", "1"), ("a.csv", &open_quote, "1111111\n")] {
        let error = bomb(name, start.as_bytes(), filler.as_bytes());
        assert!(error.contains("a record has more than 64 MiB of text"), "{error}");
    }

    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file("x.npy", zip::write::SimpleFileOptions::default()).unwrap();
    zip.write_all(&huge_npy()).unwrap();
    assert!(tensors_from_bytes(zip.finish().unwrap().get_ref()).unwrap_err().to_string().contains("would unpack to"));
}

#[test]
fn rows_that_take_no_room_are_refused() {
    assert!(bomb("a.idx", &[0, 0, 8, 2, 255, 255, 255, 255, 0, 0, 0, 0], &[0]).contains("nothing in its rows"));
}

#[test]
fn deep_json_is_refused() {
    let [open, close] = ["[", "]"].map(|bracket| bracket.repeat(100_000));
    assert!(bomb("a.jsonl", open.as_bytes(), b"\n").contains("not valid JSON"));
    assert!(bomb("a.jsonl", (open + &close).as_bytes(), b"\n").contains("recursion limit"));
}

//! Parsing the IR's text, and serde.

use rillgraph::data::{Feeder, Reader};
use rillgraph::formats::pytorch;
use rillgraph::nn::{Recurrent, fc};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{Complex32, DType, ErrorKind, Executor, Init, NO_FEEDS, Pool, Program, Tensor, Type, bf16, f16};
use serde_json::json;

use crate::support::{build, ids, parameter, ragged, random, run_all, vector};

/// Checks that printing, parsing and printing again is the identity, for the usual text and for the full one.
#[track_caller]
pub(crate) fn check_text(program: &Program) {
    let parse = |text: &str| Program::parse(text).unwrap_or_else(|error| panic!("{error}\n{text}"));
    let (usual, full) = (format!("{program}"), format!("{program:#}"));
    assert_eq!(format!("{}", parse(&usual)), usual);
    assert_eq!(format!("{:#}", parse(&full)), full);
}

/// A program whose text has each kind of statement and body.
pub(crate) fn with_every_statement() -> Program {
    let mut program = Program::with_seed(7);
    let built = program.guard(|g| {
        let x = g.input("x", "f32[seqs/steps, 2]");
        let h = g.recompute(|| Recurrent::gru(2).apply(x.sequence_slice(1.0, 2.0)).steps.dropout(0.5));
        let pooled = g.custom_gradient(h, h.round(), |dy| dy * h).sequence_pool(Pool::Sum).named("a b").named("yield");
        let (total, _) = g.while_loop(pooled.sum(), |total| total.abs().less(0.0), |total| (total * 2.0, total));
        g.cond(total.less(1.0), || total * g.parameter("input", [], Init::Uniform(0.1, 0.7)), || total).named("loss");
    });
    built.unwrap();
    program.set_trainable("input", false).unwrap();
    Adam::new(0.1).minimize(&mut program, "loss").unwrap();
    program
}

fn error_of(text: &str) -> String {
    let error = Program::parse(text).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Format);
    error.to_string()
}

#[test]
fn a_parsed_program_trains_as_the_original_does() {
    let program = with_every_statement();
    check_text(&program);
    let parsed = Program::parse(&format!("{program:#}")).unwrap();
    assert!(parsed.trainable().eq(program.trainable()));
    let x = ragged(1, &[4, 0, 3], 2);
    let [own, other] = [program, parsed].map(|program| {
        let mut executor = Executor::new();
        (0..3).for_each(|_| _ = executor.run(&program, [("x", &x)], ["loss"]).unwrap());
        Vec::from_iter(executor.scope().iter().map(|(name, tensor)| (name.to_owned(), tensor.clone())))
    });
    assert_eq!(own, other);
}

#[test]
fn imported_programs_keep_their_assumptions() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/pt2");
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension().is_some_and(|it| it == "pt2")) {
        check_text(&pytorch::load(path).unwrap().program);
    }
    let text = "program {\n  input x: f32[n]\n  seed 0\n  assume [size n, 3.0, less] \"too long\"\n}\n";
    let program = Program::parse(text).unwrap();
    assert_eq!(format!("{program:#}"), text);
    let error = Executor::new().run(&program, [("x", &vector([0.0; 3]))], ["x"]).unwrap_err();
    assert!(error.to_string().starts_with("too long"), "{error}");
}

#[test]
fn elements_keep_their_bits() {
    let edges = [0.1, -0.0, f64::from(0.1f32), 1e-40, 1e300, f64::INFINITY, f64::NAN, 65504.0, 1.0 / 3.0];
    let tensors = [
        Tensor::new([9], edges),
        Tensor::new([9], edges.map(|x| x as f32)),
        Tensor::new([9], edges.map(f16::from_f64)),
        Tensor::new([9], edges.map(bf16::from_f64)),
        Tensor::new([9], edges.map(|x| Complex32::new(-1.5, x as f32))),
        Tensor::new([3], [i64::MIN, -1, i64::MAX]),
        Tensor::new([1, 1], [u64::MAX]),
        Tensor::new([2], [true, false]),
        Tensor::zeros(DType::U8, [0, 3]),
    ];
    for tensor in tensors.map(Result::unwrap) {
        let program = build(|g| _ = g.constant(&tensor).named("c"));
        check_text(&program);
        let parsed = Program::parse(&format!("{program:#}")).unwrap();
        assert_eq!(Executor::new().run(&parsed, NO_FEEDS, ["c"]).unwrap(), [tensor]);
    }
}

#[test]
fn omitted_elements_fail_only_the_runs_that_need_them() {
    let weights = random(1, [3, 3]);
    let program = build(|g| {
        (parameter(g, "w", weights.clone()) * 2.0).named("y");
        (g.constant(&weights) * 2.0).named("z");
    });
    let parsed = Program::parse(&program.to_string()).unwrap();
    let mut executor = Executor::new();
    for fetch in ["y", "z"] {
        let error = executor.run(&parsed, NO_FEEDS, [fetch]).unwrap_err().to_string();
        assert!(error.contains("omits the elements of this f32[3, 3]") && error.contains("{:#}"), "{error}");
    }
    executor.scope_mut().set("w", weights.clone());
    assert_eq!(executor.run(&parsed, NO_FEEDS, ["y"]).unwrap(), run_all(&program, &[], ["y"])[0]);
}

#[test]
fn a_parsed_reader_must_be_replaced() {
    let reader = Reader::new(&Feeder::new([("x", "f32[n]")]).unwrap(), || [(1f32,), (2.0,)]).batch(2);
    let program = build(|g| _ = g.input("x", "f32[n]").sum().named("y")).reading(&reader).unwrap();
    check_text(&program);
    let parsed = Program::parse(&program.to_string()).unwrap();
    let error = Executor::new().run(&parsed, NO_FEEDS, ["y"]).unwrap_err();
    assert!(error.to_string().contains("does not have its reader"), "{error}");
    assert_eq!(
        Executor::new().run(&parsed.reading(&reader).unwrap(), NO_FEEDS, ["y"]).unwrap(),
        [Tensor::scalar(3f32)]
    );
}

#[test]
fn later_guards_make_new_layers_sizes_and_draws() {
    let layer = |program: &mut Program, from: &str, to: &str| {
        program.guard(|g| _ = fc(g.var(from).sequence_slice(0.0, 9.0), 2).dropout(0.5).named(to)).unwrap();
    };
    let mut program = build(|g| _ = g.input("x", "f32[seqs/steps, 2]"));
    layer(&mut program, "x", "y");
    let mut parsed = Program::parse(&program.to_string()).unwrap();
    layer(&mut parsed, "x", "z");
    parsed.verify().unwrap();
    assert_eq!(parsed.parameters().count(), 4);
    let [y, z] = Executor::new().run(&parsed, [("x", &ragged(1, &[9, 9], 2))], ["y", "z"]).unwrap();
    let kept = |tensor: &Tensor| Vec::from_iter(tensor.as_slice::<f32>().unwrap().iter().map(|&x| x != 0.0));
    assert_ne!(kept(&y), kept(&z));
}

#[test]
fn a_level_under_a_sum_is_bracketed() {
    let program = build(|g| {
        let lengths = g.input("lengths", "i64[n]");
        g.input("x", "f32[rows]").with_lengths(g.concat(0, [lengths, g.constant(&ids([1]))])).named("y");
    });
    assert!(program.to_string().contains("y: f32[(n + 1)/rows#0]"), "{program}");
    check_text(&program);
}

#[test]
fn texts_as_editors_save_them_read_alike() {
    let program = with_every_statement();
    let text = program.to_string();
    let commented = text.replace('\n', " ; a comment\n\n");
    for variant in
        [format!("\u{feff}{text}"), text.replace('\n', "\r\n"), text.replace("  ", "\t"), text.trim().into(), commented]
    {
        assert_eq!(Program::parse(&variant).unwrap().to_string(), text);
    }
}

#[test]
fn errors_have_a_line_and_a_column() {
    let statements = [
        "y: f32[n] = tanh z",
        "y: f32[n] = tanh %0",
        "y: f32[n] = tangent x",
        "y: f32[n] tanh x",
        "y: f33[n] = tanh x",
        "y: f32[n, 2] = tanh x",
        "y: f32[n] = add x",
        "y: f32[m] = fill 0",
        "y: i8[] = fill 300",
        "y: f32[2] = constant [1]",
        "y: f32[n] = softmax x",
        "y: f32[n] = tanh x x",
        "x: f32[n] = tanh x",
        "\"é\\q\": f32[n] = tanh x",
        "parameter w: f32[n] = zeros",
        "assign x = x",
        "y: f32[] = while rounds=r#0 {\n}",
    ];
    let errors = statements.map(|statement| error_of(&format!("program {{\n  input x: f32[n]\n  {statement}\n}}\n")));
    let wholes = ["", "function {", "program {\n", "program {\n}\n}"].map(error_of);
    insta::assert_snapshot!([&errors[..], &wholes].concat().join("\n"));
}

#[test]
fn texts_past_the_limits_are_refused() {
    let sizes =
        ["(".repeat(100_000), "n*".repeat(100_000), format!("n{}", "/a".repeat(100_000)), "min(1, ".repeat(100_000)];
    for size in sizes {
        assert!(error_of(&format!("program {{\ninput x: f32[{size}")).contains("too involved"));
    }
    assert!(error_of(&format!("program {{\n{}", "= repeat rounds=1 {\n".repeat(100_000))).contains("nest more than"));
}

#[test]
#[ignore = "it parses two million nodes"]
fn a_text_with_too_many_nodes_is_refused() {
    let nodes = String::from_iter((0..=2_000_000).map(|index| format!("%{index}: f32[] = neg x\n")));
    let error = error_of(&format!("program {{\ninput x: f32[]\n{nodes}}}"));
    assert!(error.contains("2000000"), "{error}");
}

#[test]
fn programs_types_and_tensors_go_through_serde() {
    let mut program = with_every_statement();
    program.guard(|g| _ = (parameter(g, "w", random(1, [4, 4])) + g.constant(&random(2, [4, 4]))).named("z")).unwrap();
    let ty = program.nodes().flat_map(|node| node.results()).map(|it| it.ty()).find(|it| it.to_string().contains('#'));
    let nan = f32::from_bits(0x7fc0_1234);
    let tensor = vector([nan, -0.0, 1.0]).with_lengths([2, 0, 1]).unwrap().with_lengths([0, 3]).unwrap();
    let all = (program.clone(), ty.unwrap().clone(), tensor);

    type All = (Program, Type, Tensor);
    let from_json: All = serde_json::from_str(&serde_json::to_string(&all).unwrap()).unwrap();
    let from_binary: All = postcard::from_bytes(&postcard::to_allocvec(&all).unwrap()).unwrap();
    for (program, ty, tensor) in [from_json, from_binary] {
        assert_eq!((format!("{program:#}"), ty, tensor), (format!("{:#}", all.0), all.1.clone(), all.2.clone()));
        assert!(program.nodes().map(|node| node.scope()).eq(all.0.nodes().map(|node| node.scope())));
    }
}

/// These forms are stored by users, so they must be read for good.
#[test]
fn serialized_forms_are_versioned_and_checked() {
    let ty = json!({"version": 1, "type": ["f32", [{"levels": ["seqs", ["words"]]}, 2]]});
    let tensor = json!({"version": 1, "dtype": "i16", "shape": [2], "offsets": [[0, 2]], "data": [1, 0, 255, 255]});
    assert_eq!(serde_json::to_value("f32[seqs/words, 2]".parse::<Type>().unwrap()).unwrap(), ty);
    assert_eq!(serde_json::to_value(Tensor::new([2], [1i16, -1]).unwrap().with_lengths([2]).unwrap()).unwrap(), tensor);
    let faults = [
        ("version", json!(2), "format version 2"),
        ("dtype", json!("i17"), "i17"),
        ("shape", json!([1u64 << 40]), "bytes"),
        ("offsets", json!([[0, 3]]), "3"),
    ];
    for (key, value, cause) in faults {
        let mut damaged = tensor.clone();
        damaged[key] = value;
        let error = serde_json::from_value::<Tensor>(damaged).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let mut program = serde_json::to_value(with_every_statement()).unwrap();
    program["program"]["block"]["nodes"][5]["operands"] = json!([10_000]);
    assert!(serde_json::from_value::<Program>(program).unwrap_err().to_string().contains("the program is not valid"));
}

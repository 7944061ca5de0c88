//! Saved models, checkpoints and weights.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rillgraph::formats::{Model, load_tensors, load_weights, save_tensors};
use rillgraph::nn::{BatchNorm, Embedding, Recurrent, TransformerLayer, fc, softmax_cross_entropy};
use rillgraph::optim::{Adam, AdamW, Optimizer, Schedule};
use rillgraph::{Backward, DType, ErrorKind, Executor, Init, Program, Scope, Tensor};
use serde_json::json;

use crate::ops::{OPS, program_of};
use crate::support::{assert_close, build, differentiated, ids, numbers, ragged, random, tensor_mismatch, vector};

const FROZEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/saved/version-1.rill");
/// Tells a test that it is the second process of itself, and where the file is.
const CHILD: &str = "RILLGRAPH_TEST_FILE";

fn again(test: &str, path: &std::path::Path) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("saving::{test}"), "--nocapture"]).env(CHILD, path).stdout(Stdio::piped());
    command
}

fn reloaded(program: &Program, scope: &Scope) -> Model {
    let bytes = Model::new(program, scope).to_bytes().unwrap();
    let model = Model::from_bytes(&bytes).unwrap();
    assert_eq!(model.program.to_string(), program.to_string());
    assert!(model.to_bytes().unwrap() == bytes);
    model
}

#[test]
fn every_op_and_gradient_survives() {
    let [a, b] = [3, 4].map(|seed| ragged(seed, &[2, 0, 3], 6));
    for &(name, op) in OPS {
        let mut program = program_of(op, DType::F32).unwrap();
        program.guard(|g| _ = g.var("out").tanh().sum().named("loss")).unwrap();
        let program = differentiated(program, Backward::new("loss").also("a"));
        let run = |program| Executor::new().run(program, [("a", &a), ("b", &b)], ["out", "a@GRAD"]).unwrap();
        assert_eq!(run(&reloaded(&program, &Scope::new()).program), run(&program), "{name}");
    }
}

/// A model with much state of many kinds.
fn training() -> Program {
    let mut program = Program::with_seed(u64::MAX - 1);
    let built = program.guard(|g| {
        let words = g.input("words", "i64[seqs/words]");
        let x = BatchNorm::new().apply(Embedding::new(5, 2).apply(words).dropout(0.2));
        let x = TransformerLayer::new(2, 3).apply(Recurrent::gru(2).layers(2).dropout(0.2).apply(x).steps);
        softmax_cross_entropy(fc(x, 5).named("logits"), words).named("loss");
        words.sequence_lengths().sum().named("count");
    });
    built.unwrap();
    let optimizer = AdamW::new(Schedule::cosine(0.1, 0.0, 5).warmup(1)).accumulate(2, "count");
    optimizer.minimize(&mut program, "loss").unwrap();
    program
}

fn words(step: i64) -> Tensor {
    ids([1, step % 5, 3, 0, 4]).with_lengths([2, 0, 3]).unwrap()
}

fn train(program: &Program, executor: &mut Executor, steps: std::ops::Range<i64>) -> Vec<[Tensor; 1]> {
    steps.map(|step| executor.run(program, [("words", &words(step))], ["loss"]).unwrap()).collect()
}

#[test]
fn a_resumed_run_equals_an_unbroken_one() {
    if let Ok(path) = std::env::var(CHILD) {
        let model = Model::load(&path).unwrap();
        let mut executor = Executor::new().with_scope(model.scope);
        train(&model.program, &mut executor, 3..8);
        return Model::new(&model.program, executor.scope()).save(&path).unwrap();
    }
    let (program, mut executor, folder) = (training(), Executor::new(), tempfile::tempdir().unwrap());
    let path = folder.path().join("checkpoint.rill");
    train(&program, &mut executor, 0..3);
    Model::new(&program, executor.scope()).save(&path).unwrap();
    train(&program, &mut executor, 3..8);
    assert!(again("a_resumed_run_equals_an_unbroken_one", &path).output().unwrap().status.success());
    assert!(std::fs::read(path).unwrap() == Model::new(&program, executor.scope()).to_bytes().unwrap());
}

#[test]
fn a_checkpoint_keeps_the_moments_and_the_step() {
    let mut program =
        build(|g| _ = (g.parameter("w", [], Init::Constant(1.0)) * g.input("gradient", [])).named("loss"));
    Adam::new(0.1).minimize(&mut program, "loss").unwrap();
    let mut executor = Executor::new();
    for (gradient, expected) in [(1f32, 0.9), (1.0, 0.8), (-1.0, 0.773801), (-1.0, 0.784298)] {
        assert_close(&executor.run(&program, [("gradient", &Tensor::scalar(gradient))], ["w"]).unwrap()[0], [expected]);
        let model = reloaded(&program, executor.scope());
        (program, executor) = (model.program, Executor::new().with_scope(model.scope));
    }
}

#[test]
fn a_killed_save_leaves_a_whole_file() {
    const SIZE: usize = 1 << 20;

    let model = |value: f32| {
        let program = build(|g| _ = g.parameter("w", [SIZE], Init::Zeros));
        Model::new(&program, &Scope::from_iter([("w", vector(vec![value; SIZE]))]))
    };
    if let Ok(path) = std::env::var(CHILD) {
        let models = [model(2.0), model(1.0)];
        println!("\nsaving");
        return models.iter().cycle().take(10_000).for_each(|model| model.save(&path).unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    let (path, files) = (folder.path().join("only.rill"), || std::fs::read_dir(folder.path()).unwrap().count());
    model(1.0).save(&path).unwrap();
    // Each kill that lands in the middle of a save leaves a temporary file, and three must.
    for _ in (0..100).take_while(|_| files() < 4) {
        let (known, mut child) = (files(), again("a_killed_save_leaves_a_whole_file", &path).spawn().unwrap());
        BufReader::new(child.stdout.as_mut().unwrap()).lines().find(|line| line.as_ref().unwrap() == "saving");
        while files() == known && child.try_wait().unwrap().is_none() {}
        child.kill().unwrap();
        assert!(!child.wait().unwrap().success());
        let loaded = Model::load(&path).unwrap().scope;
        assert!([1.0, 2.0].into_iter().any(|value| loaded == model(value).scope));
    }
    assert_eq!(files(), 4);
}

#[test]
#[cfg(unix)]
fn a_save_that_runs_out_of_room_leaves_the_old_file() {
    if let Ok(path) = std::env::var(CHILD) {
        let large = small().with_metadata("filler", "x".repeat(1 << 20));
        return assert_eq!(large.save(path).unwrap_err().kind(), ErrorKind::Io);
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("only.rill");
    small().save(&path).unwrap();
    let child = again("a_save_that_runs_out_of_room_leaves_the_old_file", &path);
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"trap "" XFSZ; ulimit -f 64; exec "$@""#, "sh"]).arg(child.get_program());
    let output = limited.args(child.get_args()).env(CHILD, &path).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    assert!(std::fs::read(path).unwrap() == small().to_bytes().unwrap());
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
}

fn small() -> Model {
    let program = build(|g| _ = (g.parameter("w", [2], Init::Zeros) + g.constant(&vector([3.0, 4.0]))).named("y"));
    Model::new(&program, &Scope::from_iter([("w", vector([1.0, 2.0])), ("other", vector([0.0]))]))
        .with_metadata("words", "\"é\"\n\\")
}

#[test]
fn any_cut_or_changed_byte_is_an_error() {
    let bytes = small().to_bytes().unwrap();
    let refused = |bytes: &[u8]| assert_eq!(Model::from_bytes(bytes).unwrap_err().kind(), ErrorKind::Format);
    for at in 0..bytes.len() {
        refused(&bytes[..at]);
        for change in [1, 0x20, 0x80] {
            refused(&[&bytes[..at], &[bytes[at] ^ change], &bytes[at + 1..]].concat());
        }
    }
    let message = |bytes: &[u8]| Model::from_bytes(bytes).unwrap_err().to_string();
    let (len, text) = (bytes.len(), String::from_utf8_lossy(&bytes));
    assert_eq!(message(&bytes[..len - 1]), format!("the file is cut short: it has {} of {len} bytes", len - 1));
    assert_eq!(message(&[&bytes[..len - 1], &[1]].concat()), "the file is damaged: its checksum does not match");
    assert!(message(&[&bytes[..], &[0]].concat()).starts_with("the file is damaged"));
    assert_eq!(message(b"word\ttag\nthe\tDET\n"), "this is no safetensors file, or it is damaged");
    assert!(text.contains("\"rillgraph.version\":\"1\""));
    let at = bytes.windows(10).position(|window| window == b"version\":\"").unwrap() + 10;
    let newer = message(&[&bytes[..at], b"2", &bytes[at + 1..]].concat());
    assert!(newer.starts_with("the file has format version 2, but this rillgraph reads up to 1"), "{newer}");
}

#[test]
fn a_model_is_a_safetensors_file_with_its_own_state_and_text() {
    let bytes = small().to_bytes().unwrap();
    let (model, plain) = (Model::from_bytes(&bytes).unwrap(), safetensors::SafeTensors::deserialize(&bytes).unwrap());
    assert_eq!(plain.tensor("w").unwrap().data(), vector([1.0, 2.0]).as_bytes());
    assert!(model.scope.iter().eq([("w", &vector([1.0, 2.0]))]) && model.metadata == small().metadata);
    assert_eq!(small().with_metadata("rillgraph.version", "7").to_bytes().unwrap_err().kind(), ErrorKind::Config);
    let mut misfit = small();
    misfit.scope.set("w", vector([1.0]));
    assert_eq!(misfit.to_bytes().unwrap_err().kind(), ErrorKind::State);
}

#[test]
fn a_loaded_program_can_grow() {
    let first = |g: &rillgraph::Guard| {
        _ = fc(g.input("x", "f32[seqs/steps, 2]").dropout(0.5).sequence_slice(0.0, 1.0), 2).named("y")
    };
    let second = |g: &rillgraph::Guard| _ = fc(g.var("y").dropout(0.5).sequence_slice(0.0, 1.0), 2).fill_like(0.0);
    let (mut program, mut loaded) = (build(first), reloaded(&build(first), &Scope::new()).program);
    [&mut program, &mut loaded].into_iter().for_each(|program| program.guard(second).unwrap());
    assert_eq!(loaded.to_string(), program.to_string());
}

#[test]
fn plain_weights_load_and_save_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let (path, program) = (folder.path().join("w.safetensors"), build(|g| _ = fc(g.input("x", [1, 2]), 3)));
    let half = random(0, [2, 3]).cast(DType::BF16).unwrap();
    let mut tensors =
        Scope::from_iter([("extra", Tensor::scalar(true)), ("fc_0.b", random(1, [3])), ("fc_0.w", half.clone())]);
    save_tensors(&path, &tensors).unwrap();
    assert!(load_tensors(&path).unwrap() == tensors);
    assert!(
        load_weights(&path, &program)
            .unwrap()
            .iter()
            .eq([("fc_0.w", &half.cast(DType::F32).unwrap()), ("fc_0.b", &random(1, [3]))])
    );
    assert!(
        Model::load(&path)
            .unwrap_err()
            .to_string()
            .contains("w.safetensors: this is a safetensors file without a program")
    );

    let refusal = |tensors: &Scope| {
        save_tensors(&path, tensors).and_then(|()| load_weights(&path, &program)).unwrap_err().to_string()
    };
    tensors.set("fc_0.w", random(0, [3, 2]));
    assert!(refusal(&tensors).ends_with("`fc_0.w` is declared as f32[2, 3], but its value is f32[3, 2]"));
    tensors.remove("fc_0.w");
    assert!(refusal(&tensors).contains("there is no stored value named `fc_0.w`"));
    tensors.set("batch", ragged(0, &[1], 1));
    assert_eq!(refusal(&tensors), "`batch` has sequence levels, which safetensors cannot hold");
    for path in [folder.path().to_owned(), folder.path().join("no/such.rill")] {
        assert_eq!(
            [small().save(&path).unwrap_err().kind(), Model::load(&path).unwrap_err().kind()],
            [ErrorKind::Io; 2]
        );
    }
}

fn results_of(model: Model) -> Scope {
    let mut executor = Executor::new().with_scope(model.scope);
    let [loss] = train(&model.program, &mut executor, 3..6).remove(2);
    let [a, b] = [3, 4].map(|seed| ragged(seed, &[2, 0, 3], 6));
    let names = ["all", "a@GRAD", "fc_0.w", "init.orthogonal", "init.xavier", "init.value"];
    let (p, q) = (vector([2.0]), vector([1.0, -2.0, 3.0, 0.5, 4.0]));
    let feeds = [("words", &words(0)), ("a", &a), ("b", &b), ("p", &p), ("q", &q)];
    let results = executor.run(&model.program, feeds, names).unwrap();
    names
        .into_iter()
        .zip(results.map(|result| result.reshape(result.shape()).unwrap()))
        .chain([("loss", loss)])
        .collect()
}

#[test]
fn the_file_of_version_1_is_saved_with_the_same_bytes() {
    let bytes = std::fs::read(FROZEN).unwrap();
    assert!(Model::from_bytes(&bytes).unwrap().to_bytes().unwrap() == bytes);
}

/// A program with the ops, sizes and scalars that are rare or absent in the frozen file, as release 0.1 writes it.
const RARE_FORMS: &str = concat!(
    r#"{"block":{"params":[["f32",["n","m"]],["f32",[{"levels":["seqs",["words"]]}]],["f32",[2]]],"nodes":["#,
    r#"{"type":["f64",[2,2]],"value":"-inf","op":"fill","operands":[]},"#,
    r#"{"op":"orthonormalize","operands":[3]},"#,
    r#"{"type":["complex64",[]],"value":["1.0","-0.5"],"op":"fill","operands":[]},"#,
    r#"{"type":["i64",[]],"value":-3,"op":"fill","operands":[]},"#,
    r#"{"type":["u64",[]],"value":18446744073709551615,"op":"fill","operands":[]},"#,
    r#"{"size":{"min":[3,"n"]},"dtype":"i64","op":"size","operands":[]},"#,
    r#"{"size":{"quotient":["n",2]},"dtype":"i64","op":"size","operands":[]},"#,
    r#"{"size":{"broadcast":["m","n"]},"dtype":"i64","op":"size","operands":[]},"#,
    r#"{"size":{"longest":{"levels":["seqs",["words"]]}},"dtype":"i64","op":"size","operands":[]},"#,
    r#"{"size":{"sum":[[-1,[]],[2,["m","n"]]]},"dtype":"i64","op":"size","operands":[]}"#,
    r#"],"results":[]},"declarations":[{"name":"x","kind":"input"},{"name":"y","kind":"input"},"#,
    r#"{"name":"s","kind":"state","init":{"uniform":["-1.0","1e-7"]}}],"#,
    r#""labels":[["q",4]],"counters":[["fc",1]],"outputs":["q"],"frozen":[],"seed":7,"embedded":[]}"#,
);

/// A file with this program and no tensors.
fn file_of(program: &str) -> Vec<u8> {
    let metadata = json!({ "rillgraph.checksum": "00000000", "rillgraph.version": "1", "rillgraph.program": program });
    let header = json!({ "__metadata__": metadata }).to_string();
    let mut file = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    let digits = 8 + header.find("00000000").unwrap();
    let checksum = crc32fast::hash(&[&file[..digits], &file[digits + 8..]].concat());
    file[digits..digits + 8].copy_from_slice(format!("{checksum:08x}").as_bytes());
    file
}

/// The JSON text that the program of a model is saved as.
pub(crate) fn saved_program(model: &Model) -> String {
    let (_, header) = safetensors::SafeTensors::read_metadata(&model.to_bytes().unwrap()).unwrap();
    header.metadata().as_ref().unwrap()["rillgraph.program"].clone()
}

#[test]
fn rare_forms_are_saved_with_the_same_text() {
    assert_eq!(saved_program(&Model::from_bytes(&file_of(RARE_FORMS)).unwrap()), RARE_FORMS);
}

#[test]
fn an_error_names_the_field_that_is_wrong_or_missing() {
    for (old, new, expected) in [
        (r#""seed":7,"#, "", "`seed` is missing"),
        (r#""seed":7"#, r#""seed":"7""#, r#"`seed`: expected a non-negative integer, not "7""#),
        (r#""value":-3,"#, "", "`block.nodes[3]`: `value` is missing"),
        (r#""value":"-inf""#, r#""value":"low""#, "`block.nodes[0]`: `value`: expected a float as text"),
        (
            r#""operands":[3]"#,
            r#""operands":[-3]"#,
            "`block.nodes[1]`: `operands[0]`: expected a non-negative integer, not -3",
        ),
        (r#"[3,"n"]"#, "[3,true]", "`block.nodes[5]`: `size.min[1]`: invalid type: boolean `true`, expected a size"),
        (r#""kind":"state""#, r#""kind":"cache""#, "`declarations[2].kind`: unknown variant `cache`"),
        (r#""kind":"state""#, r#""kind":{"state":5}"#, "`declarations[2].kind.state`: expected null, not 5"),
        (r#""kind":"state""#, r#""kind":"state","role":"run_counter""#, "`declarations[2].role`: unknown variant"),
        (r#""kind":"state""#, r#""kind":"parameter","role":"model""#, "`s`: only state has a `role`"),
        (r#""operands":[3]"#, r#""operands":[99]"#, "node 1: value 99 is used before it is defined"),
        (r#""init":"#, r#""first":"#, "`s`: `init` is missing"),
        (r#"["q",4]"#, r#"["q",4,5]"#, "`labels[0]`: expected a list of 2"),
        ("complex64", "complex65", "`type`: `complex65` is not a dtype"),
        ("orthonormalize", "invert", r#"`op`: expected a known op, not "invert""#),
    ] {
        let error = Model::from_bytes(&file_of(&RARE_FORMS.replace(old, new))).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Format);
        assert!(error.to_string().starts_with(&format!("the program is not valid: {expected}")), "{error}");
    }
}

#[test]
fn names_give_roles_to_the_state_and_gradients_of_a_user() {
    let program = build(|g| {
        let w = g.parameter("w", [], Init::Zeros);
        let runs = g.state("runs", [], Init::Zeros);
        let velocity = g.state("w@velocity", [], Init::Zeros);
        (w * w).named("loss");
        let step = velocity * 0.9 + (w * 2.0).named("w@GRAD");
        g.assign(runs, runs + 1.0);
        g.assign(velocity, step);
        g.assign(w, w - step);
    });
    let loaded = reloaded(&program, &Scope::new());
    let text = saved_program(&loaded);
    assert!(!text.contains("role") && !text.contains("gradient_of"), "{text}");
    for program in [&program, &loaded.program] {
        let text = program.without_optimizer().unwrap().to_string();
        assert!(!text.contains('@') && !text.contains("assign w") && text.contains("assign runs"), "{text}");
    }
}

#[test]
fn an_at_sign_in_a_scope_does_not_make_a_layer_part_of_the_optimizer() {
    let forward = build(|g| {
        let x = g.input("x", "f32[n, 2]").dropout(0.5);
        g.name_scope("v@2", || BatchNorm::new().apply(fc(x, 2))).sum().named("loss");
    });
    let mut program = forward.clone();
    Adam::new(0.1).minimize(&mut program, "loss").unwrap();
    let mut executor = Executor::new();
    executor.run(&program, [("x", &random(0, [3, 2]))], ["loss"]).unwrap();
    let model = reloaded(&program, executor.scope());
    assert_eq!(saved_program(&model).matches(r#""role":"model""#).count(), 2);
    // Of the optimizer, only the label of its constant rate stays.
    let text = model.program.without_optimizer().unwrap().to_string();
    assert_eq!(text.replace("  adam_0.rate: f64[] = fill 0.1\n", ""), forward.to_string());

    // The weights are four parameters and two running statistics, without Adam's state or the run counter.
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    model.save(&path).unwrap();
    let weights = load_weights(&path, &model.program).unwrap();
    assert_eq!(weights.iter().len(), 6);
    for (name, _) in model.scope.iter() {
        assert_eq!(model.program.is_training_state(name), weights.get(name).is_err(), "{name}");
    }
}

#[test]
fn the_file_of_version_1_opens_whole() {
    let model = Model::load(FROZEN).unwrap();
    assert_eq!(model.metadata["vocabulary"], "a b c d e");
    let (actual, expected) = (results_of(model), load_tensors(FROZEN.replace(".rill", ".safetensors")).unwrap());
    assert_eq!(expected.iter().len(), 7);
    for (name, expected) in expected.iter() {
        assert!(numbers(expected).iter().all(|x| x.is_finite()));
        assert_eq!(tensor_mismatch(actual.get(name).unwrap(), expected, 1e-4), None, "{name}");
    }
}

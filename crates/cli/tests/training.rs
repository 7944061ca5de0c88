//! Ways in which `rillgraph train` must neither lose work nor mislead.

mod folder;

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rillgraph::data::RecordIo;
use rillgraph::formats::{Model, load_tensors, save_tensors};
use rillgraph::nn::{Embedding, fc, softmax_cross_entropy};
use rillgraph::{Guard, Init, Pool, Program, Scope, Tensor};
use serde_json::Value as Json;

use self::folder::Folder;

const TRAIN: &str = "train model.rill --loss cross-entropy --lr 0.05 --batch-size 8 --threads 1";
const RESUME: &str = "--checkpoint state.rill --resume";

/// What the command has printed.
struct Printed {
    out: String,
    errors: String,
}

impl Folder {
    #[track_caller]
    fn ends(&self, command: Command, status: i32) -> Printed {
        let [out, errors] = self.printed(command, status);
        Printed { out, errors }
    }

    #[track_caller]
    fn succeeds(&self, line: &str) -> Printed {
        self.ends(self.command(line), 0)
    }

    /// Checks that the command fails for `cause` without having finished an epoch.
    #[track_caller]
    fn refuses(&self, line: &str, cause: &str) {
        let Printed { out, errors } = self.ends(self.command(line), 1);
        assert!(errors.contains(cause) && out.is_empty(), "{line}: {out}{errors}");
    }

    /// The command under a limit of the shell's `ulimit`.
    #[cfg(target_os = "linux")]
    fn limited(&self, limit: &str, line: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("ulimit {limit}; exec \"$0\" {line}"), env!("CARGO_BIN_EXE_rillgraph")]);
        command
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    fn weights(&self, name: &str) -> Scope {
        Model::load(self.path(name)).unwrap().scope
    }
}

fn rows(count: usize) -> String {
    String::from_iter((0..count).map(|n| format!("{}.5,{}.25,{}\n", n % 7, n % 5, usize::from(n % 7 >= n % 5))))
}

/// A model, and `rows.csv` with two features and a label.
fn with_rows(ops: impl FnOnce(&Guard)) -> Folder {
    let folder = Folder::new(ops);
    folder.write("rows.csv", &format!("a,b,label\n{}", rows(60)));
    folder
}

fn linear(g: &Guard) {
    fc(g.input("x", "f32[n, 2]"), 2).named("logits");
}

fn epochs(lines: &str) -> Vec<u64> {
    lines.lines().map(|line| serde_json::from_str::<Json>(line).unwrap()["epoch"].as_u64().unwrap()).collect()
}

#[test]
fn state_that_is_not_finite_is_never_saved() {
    // For a record of zeros, the loss is finite and its gradient NaN.
    let folder = with_rows(|g| {
        let hidden = g.input("x", "f32[n, 2]").matmul(g.parameter("w", [2, 4], Init::Xavier));
        (hidden * hidden).sum_axis(-1).sqrt().named("length");
    });
    let train = "train model.rill --loss mse --shuffle 1 --batch-size 64 --out out.rill --data";
    folder.succeeds(&format!("{train} rows.csv --checkpoint state.rill"));
    let good = [folder.read("state.rill"), folder.read("out.rill")];
    folder.write("zeros.csv", &format!("a,b,label\n{}0,0,0\n", rows(60)));
    for options in ["", " --checkpoint-every 1", " --validation rows.csv"] {
        folder.refuses(&format!("{train} zeros.csv --checkpoint state.rill{options}"), "NaN into `w`");
    }
    folder.refuses(&format!("{train} zeros.csv"), "NaN into `w`");
    // The square of this gradient overflows in Adam's state, while the weights stay finite.
    folder.write("huge.csv", "a,b,label\n1e15,1e15,0\n");
    folder.refuses(&format!("{train} huge.csv --checkpoint state.rill"), "inf into `w@");
    assert!(good == [folder.read("state.rill"), folder.read("out.rill")]);
}

#[test]
fn masks_may_be_infinite() {
    let folder = Folder::new(|g| {
        let stored = g.parameter("stored", [3], Init::Value(Tensor::new([3], [0.0, 0.0, f32::NEG_INFINITY]).unwrap()));
        (fc(g.input("x", "f32[n, 2]"), 3) + g.input("mask", "f32[n, 3]") + stored).named("logits");
    });
    folder.write("rows.csv", "x,mask,label\n1 2,0 -inf 0,0\n2 1,0 0 0,1\n");
    assert_eq!(epochs(&folder.succeeds(&format!("{TRAIN} --data rows.csv --checkpoint state.rill")).out), [1]);
}

#[test]
fn an_output_may_not_be_another_file_of_the_run() {
    let folder = with_rows(linear);
    folder.write("test.csv", &folder.text("rows.csv"));
    folder.write("out.safetensors", "");
    fs::create_dir(folder.path("sub")).unwrap();
    fs::hard_link(folder.path("rows.csv"), folder.path("hard.jsonl")).unwrap();
    let mut cases = vec![
        ("--out out.rill --metrics sub/../rows.csv", "--metrics would overwrite --data"),
        ("--out out.rill --metrics hard.jsonl", "--metrics would overwrite --data"),
        ("--out out.rill --metrics test.csv --validation ./test.csv", "--metrics would overwrite --validation"),
        ("--out out.rill --metrics model.rill", "--metrics would overwrite the model"),
        ("--out out.rill --metrics ./out.rill", "--metrics would overwrite --out"),
        ("--out ./new.rill --checkpoint sub/../new.rill", "--out would overwrite --checkpoint"),
        ("--checkpoint model.rill", "--checkpoint would overwrite the model"),
        ("--out out.py --validation out.safetensors", "the weights of --out would overwrite --validation"),
    ];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("../rows.csv", folder.path("sub/data.rill")).unwrap();
        std::os::unix::fs::symlink("new.rill", folder.path("dangling.rill")).unwrap();
        cases.push(("--out sub/data.rill", "--out would overwrite --data"));
        cases.push(("--out dangling.rill --checkpoint new.rill", "--out would overwrite --checkpoint"));
    }
    let before = [folder.read("rows.csv"), folder.read("model.rill")];
    for (options, cause) in cases {
        folder.refuses(&format!("{TRAIN} --data rows.csv {options}"), cause);
    }
    assert!(before == [folder.read("rows.csv"), folder.read("model.rill")]);
}

#[test]
fn an_output_that_cannot_be_written_is_found_before_training() {
    let folder = with_rows(linear);
    for name in ["folder.rill", "out.safetensors"] {
        fs::create_dir(folder.path(name)).unwrap();
    }
    for (options, cause) in [
        ("--out missing/out.onnx", "its folder does not exist"),
        ("--out folder.rill", "not a regular file"),
        ("--checkpoint folder.rill", "not a regular file"),
        ("--out out.py", "cannot write out.safetensors"),
        ("--out out.rill --metrics folder.rill", "cannot write folder.rill"),
    ] {
        folder.refuses(&format!("{TRAIN} --data rows.csv {options}"), cause);
    }
    let complex = with_rows(|g| {
        linear(g);
        g.input("z", "complex64[n]").named("other");
    });
    complex.refuses(&format!("{TRAIN} --prediction logits --data rows.csv --out out.onnx"), "no ONNX form");
}

#[test]
fn bad_validation_data_is_found_first_or_loses_nothing() {
    let folder = with_rows(linear);
    let train =
        format!("{TRAIN} --data rows.csv {RESUME} --out out.rill --metrics m.jsonl --validation rows.csv test.csv");
    folder.write("test.csv", "a,b,label\n1,2,7\n");
    folder.refuses(&train, "test.csv: line 2: column `label`");
    assert!(!folder.path("state.rill").exists());
    folder.write("empty.csv", "a,b,label\n");
    folder.refuses(&format!("{TRAIN} --data rows.csv {RESUME} --validation empty.csv"), "no batch to validate on");
    assert!(!folder.path("state.rill").exists());

    folder.write("test.csv", &format!("a,b,label\n{}1,inf,0\n", rows(30)));
    folder.refuses(&train, "test.csv: line 32: column `b`: inf is not a finite number");
    let saved = folder.weights("state.rill");
    folder.write("test.csv", &folder.text("rows.csv"));
    let resumed: Json = serde_json::from_str(&folder.succeeds(&train).out).unwrap();
    assert_eq!((folder.weights("state.rill"), epochs(&folder.text("m.jsonl"))), (saved, vec![1]));
    let whole = folder.succeeds(&format!("{TRAIN} --data rows.csv --out whole.rill")).out;
    assert_eq!(resumed["loss"], serde_json::from_str::<Json>(&whole).unwrap()["loss"]);
    assert!(folder.read("out.rill") == folder.read("whole.rill"));
}

#[test]
fn without_a_checkpoint_failed_validation_leaves_the_weights_in_the_output() {
    let folder = with_rows(linear);
    folder.write("test.csv", &format!("a,b,label\n{}1,oops,0\n", rows(30)));
    let train = format!("{TRAIN} --data rows.csv --out");
    folder.refuses(
        &format!("{train} out.rill --epochs 3 --validation test.csv"),
        "out.rill has the weights after epoch 1",
    );
    folder.succeeds(&format!("{train} whole.rill"));
    assert!(folder.read("out.rill") == folder.read("whole.rill"));
}

#[test]
fn a_file_without_a_header_may_not_contradict_an_earlier_header() {
    let folder = with_rows(linear);
    folder.write("first.csv", "label,a,b\n0,0.5,1\n");
    folder.write("rest.csv", "1,0.5,0\n");
    folder.refuses(&format!("{TRAIN} --out out.rill --data first.csv rest.csv"), "rest.csv: the file has no header");
    folder.refuses(&format!("{TRAIN} --out out.rill --data first.csv --validation rest.csv"), "has no header");
    folder.succeeds(&format!("{TRAIN} --out out.rill --data rows.csv rest.csv"));
}

#[test]
fn a_huge_cell_is_found() {
    let folder = with_rows(linear);
    folder.write("huge.csv", &format!("a,b,label\n{}1e25,1,0\n1e25,1,1\n", rows(3)));
    folder.refuses(&format!("{TRAIN} --out out.rill --data huge.csv"), "huge.csv: line 5: column `a`");
}

#[test]
fn resuming_with_other_trained_parameters_gets_a_warning() {
    let folder = with_rows(linear);
    let train = format!("{TRAIN} --data rows.csv {RESUME} --epochs");
    folder.succeeds(&format!("{train} 1"));
    assert!(!folder.succeeds(&format!("{train} 2")).errors.contains("warning"));
    assert!(folder.succeeds(&format!("{train} 3 --freeze *.b")).errors.contains("is now left alone"));
}

#[test]
fn metrics_have_each_epoch_once() {
    let folder = with_rows(linear);
    let train = format!("{TRAIN} --data rows.csv {RESUME} --metrics m.jsonl --epochs");
    folder.succeeds(&format!("{train} 1"));
    // As runs leave the file that die before their checkpoint, and in the middle of a line.
    folder.write("m.jsonl", &(folder.text("m.jsonl") + "{\"epoch\":2}\n{\"epo"));
    folder.succeeds(&format!("{train} 3"));
    assert_eq!(epochs(&folder.text("m.jsonl")), [1, 2, 3]);
}

#[cfg(target_os = "linux")]
#[test]
fn an_epoch_is_saved_although_its_metrics_cannot_be_written() {
    let folder = with_rows(linear);
    folder.ends(folder.command(&format!("{TRAIN} --data rows.csv {RESUME} --metrics /dev/full")), 1);
    assert_eq!(Model::load(folder.path("state.rill")).unwrap().positions["x"].batches, 8);
}

#[test]
fn a_checkpoint_has_one_trainer_until_that_is_killed() {
    let folder = with_rows(linear);
    let train = format!("{TRAIN} --data rows.csv --resume --checkpoint");
    let mut endless = folder.command(&format!("{train} state.rill --epochs 1000000"));
    let mut first = endless.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    BufReader::new(first.stdout.take().unwrap()).lines().nth(1).unwrap().unwrap();
    let second = folder.command(&format!("{train} ./state.rill")).output().unwrap();
    first.kill().unwrap();
    first.wait().unwrap();
    assert!(String::from_utf8(second.stderr).unwrap().contains("in use by another") && !second.status.success());
    folder.succeeds(&format!("{train} state.rill"));
    assert!(!folder.path(".state.rill.lock").exists());
}

#[test]
fn resuming_notices_what_has_changed() {
    let folder = with_rows(linear);
    let train = format!("{TRAIN} {RESUME} --epochs 2 --data");
    folder.succeeds(&format!("{TRAIN} {RESUME} --data rows.csv"));
    folder.write("swapped.csv", &format!("b,a,label\n{}", rows(60)));
    folder.refuses(&format!("{train} swapped.csv"), "`x` was read from `a,b`, and would now be from `b,a`");
    folder.refuses(&format!("{train} rows.csv --columns x=b,a"), "other columns");
    folder.refuses(&format!("{train} rows.csv --columns x=a,b --target a"), "other columns");
    folder.refuses(&format!("{train} rows.csv --class-axis 1"), "made without --class-axis");

    let model = folder.read("model.rill");
    let other_ops = |g: &Guard| _ = fc(g.input("x", "f32[n, 2]").tanh(), 2).named("logits");
    for (seed, ops) in [(1, linear as fn(&Guard)), (0, other_ops)] {
        let mut program = Program::with_seed(seed);
        program.guard(ops).unwrap();
        Model::new(&program, &Scope::new()).save(folder.path("model.rill")).unwrap();
        folder.refuses(&format!("{train} rows.csv"), "made from another model");
    }
    fs::write(folder.path("model.rill"), model).unwrap();

    folder.write("rows.csv", &folder.text("rows.csv").replacen("1.5", "2.5", 1));
    let Printed { out, errors } = folder.succeeds(&format!("{train} rows.csv"));
    assert!(errors.contains("warning: state.rill was made with other data") && epochs(&out) == [2], "{errors}");
}

#[test]
fn a_run_resumes_from_moved_files_and_from_its_own_results() {
    let folder = with_rows(|g| _ = fc(g.input("x", "f32[n, 2]").dropout(0.1), 2).named("logits"));
    folder.succeeds(&format!("{TRAIN} --data rows.csv --epochs 2 --out whole.rill"));
    folder.succeeds(&format!("{TRAIN} --data rows.csv {RESUME} --out first.rill"));
    fs::rename(folder.path("rows.csv"), folder.path("moved.csv")).unwrap();
    fs::rename(folder.path("model.rill"), folder.path("moved.rill")).unwrap();
    for model in ["moved.rill", "first.rill", "copy.rill"] {
        fs::copy(folder.path("state.rill"), folder.path("copy.rill")).unwrap();
        let options = "--data moved.csv --columns x=a,b --prediction logits --checkpoint copy.rill --resume --epochs 2 --out parts.rill";
        let Printed { out, errors } = folder.succeeds(&format!("{} {options}", TRAIN.replace("model.rill", model)));
        assert!(epochs(&out) == [2] && !errors.contains("made with"), "{model}: {errors}");
        assert_eq!(folder.weights("parts.rill"), folder.weights("whole.rill"), "{model}");
    }
}

#[test]
fn a_checkpoint_without_provenance_resumes() {
    let folder = with_rows(linear);
    let old = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/saved/train-without-provenance.rill");
    fs::copy(old, folder.path("state.rill")).unwrap();
    assert_eq!(
        epochs(&folder.succeeds(&format!("{TRAIN} --data rows.csv {RESUME} --epochs 2 --out parts.rill")).out),
        [2]
    );
    folder.succeeds(&format!("{TRAIN} --data rows.csv --epochs 2 --out whole.rill"));
    let parts = folder.weights("parts.rill");
    // The last bits depend on the processor that the file was made on.
    for (name, whole) in folder.weights("whole.rill").iter() {
        let pairs = parts.get(name).unwrap().as_slice::<f32>().unwrap().iter().zip(whole.as_slice::<f32>().unwrap());
        pairs.for_each(|(parts, whole)| assert!((parts - whole).abs() < 1e-5, "{name}: {parts} is not {whole}"));
    }
}

#[test]
fn exports_of_a_resumed_run_have_the_bytes_of_an_unbroken_one() {
    let folder = with_rows(|g| {
        let x = g.input("x", "f32[n, 2]");
        fc(x + g.uniform(x.ty()), 2).named("logits");
    });
    for extension in ["rill", "onnx", "py"] {
        let train = format!("{TRAIN} --data rows.csv --out out.{extension}");
        folder.succeeds(&format!("{train} --epochs 2 --validation rows.csv"));
        let whole = folder.read(&format!("out.{extension}"));
        folder.succeeds(&format!("{train} --checkpoint state.rill"));
        folder.succeeds(&format!("{train} --epochs 2 {RESUME}"));
        assert!(whole == folder.read(&format!("out.{extension}")), "{extension}");
    }
}

#[test]
fn closed_pipes_change_no_exit_status() {
    let folder = with_rows(linear);
    save_tensors(folder.path("x.npz"), &Scope::from_iter([("x", Tensor::new([1, 2], [1f32, 2.0]).unwrap())])).unwrap();
    for (line, status) in [
        ("run model.rill --feed x.npz --profile", 0),
        ("show model.rill", 0),
        ("convert model.rill model.onnx", 0),
        (&format!("{TRAIN} --data rows.csv --out out.rill"), 0),
        ("run missing.rill", 1),
        ("--help", 0),
    ] {
        let (_, closed) = std::io::pipe().unwrap();
        let ended = folder.command(line).stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap();
        assert_eq!(ended.code(), Some(status), "{line}");
    }
}

#[test]
fn columns_and_target_take_effect_or_are_refused() {
    let folder = with_rows(linear);
    let train = format!("{TRAIN} --out out.rill --data");
    folder.succeeds(&format!("{train} rows.csv"));
    let expected = folder.weights("out.rill");
    let label_first = |row: &str| row.rsplit_once(',').map(|(x, label)| format!("{label},{x}\n"));
    folder.write("bare.csv", &String::from_iter(rows(60).lines().filter_map(label_first)));
    for options in ["--target 1", "--columns x=2,3", "--columns x=2,3 --target 1"] {
        folder.succeeds(&format!("{train} bare.csv {options}"));
        assert_eq!(folder.weights("out.rill"), expected, "{options}");
    }
    folder.refuses(&format!("{train} bare.csv --target species"), "no column named `species`");
    folder.refuses(&format!("{train} bare.csv --columns x=a,b"), "no column named `a`");
    folder.refuses(&format!("{train} rows.csv --columns x=a --columns x=b"), "`x` twice");
    folder.refuses(
        "train model.rill --out out.rill --data rows.csv --loss logits --target b",
        "--target would be ignored",
    );

    // The default target needs no header, even if a value of the model has its name.
    let folder = Folder::new(|g| _ = fc(g.input("x", "f32[n, 2]"), 2).named("label"));
    folder.write("bare.csv", &rows(60));
    folder.succeeds(&format!("{train} bare.csv"));
    assert_eq!(folder.weights("out.rill"), expected);
}

#[test]
fn a_bad_label_or_cell_has_its_place_in_every_format() {
    let folder = with_rows(linear);
    for (cell, label, in_table, in_array) in [
        (4.0, 2, "column `label`: 2 is not a class", "input `label`: 2 is not a class"),
        (4.0, -1, "column `label`: -1 is not a class", "input `label`: -1 is not a class"),
        (f32::INFINITY, 0, "column `b`: inf is not a finite", "input `x`: element 1: inf is not a finite"),
    ] {
        folder.write("bad.csv", &format!("a,b,label\n1,2,0\n3,{cell},{label}\n"));
        folder.write(
            "bad.jsonl",
            &format!("{{\"a\":1,\"b\":2,\"label\":0}}\n\n{{\"a\":3,\"b\":\"{cell}\",\"label\":{label}}}"),
        );
        let record = |x: [f32; 2], label: i64| Ok([Tensor::new([1, 2], x)?, Tensor::new([1], [label])?]);
        RecordIo::new()
            .write(folder.path("bad.recordio"), [record([1.0, 2.0], 0), record([3.0, cell], label)])
            .unwrap();
        let arrays = [("x", Tensor::new([2, 2], [1.0, 2.0, 3.0, cell])), ("label", Tensor::new([2], [0, label]))];
        let arrays = Scope::from_iter(arrays.map(|(name, array)| (name, array.unwrap())));
        for name in ["bad.npz", "bad.safetensors"] {
            save_tensors(folder.path(name), &arrays).unwrap();
        }
        let tables = ["bad.csv", "bad.jsonl"].map(|name| (name, format!("line 3: {in_table}")));
        let arrays = ["bad.recordio", "bad.npz", "bad.safetensors"].map(|name| (name, format!("record 1, {in_array}")));
        for (name, place) in tables.into_iter().chain(arrays) {
            folder.refuses(&format!("{TRAIN} --out out.rill --data {name}"), &format!("{name}: {place}"));
        }
    }
    folder.write("signs.csv", "a,b,label\n1,2,1 0\n3,4,-1 1\n");
    let binary = "train model.rill --loss binary-cross-entropy --out out.rill --data signs.csv";
    folder.refuses(binary, "line 3: column `label`: -1.0 is not a binary target");
}

#[test]
fn an_id_or_label_that_the_models_own_loss_refuses_has_its_place() {
    let folder = Folder::new(|g| {
        let words = Embedding::new(7, 3).apply(g.input("words", "i64[n/words]"));
        softmax_cross_entropy(words.sequence_pool(Pool::Sum), g.input("class", "i64[n]")).named("loss");
    });
    let good = "6 1,2\n".repeat(70);
    for (row, place) in [("1 7 2,0", "column `words`: 7 is not"), ("1,3", "column `class`: 3 is not")] {
        folder.write("rows.csv", &format!("words,class\n{good}{row}\n{good}"));
        folder.refuses(
            "train model.rill --data rows.csv --shuffle 4 --out out.rill",
            &format!("rows.csv: line 72: {place}"),
        );
    }
}

#[test]
fn hints_name_flags() {
    let folder = with_rows(linear);
    for (text, flag) in
        [("id,a,b,label\n1,2,3,0\n", "--columns"), ("1,2,3,0\n", "--columns"), ("0,1,2\n1,2,0\n", "--header")]
    {
        folder.write("odd.csv", text);
        folder.refuses(&format!("{TRAIN} --data odd.csv --out out.rill"), flag);
    }
}

#[test]
fn sorted_data_that_the_buffer_cannot_mix_gets_a_warning() {
    let folder = with_rows(linear);
    folder.write("sorted.csv", &format!("a,b,label\n{}{}", "1,2,0\n".repeat(160), "2,1,1\n".repeat(160)));
    folder.write("mixed.csv", &format!("a,b,label\n{}", rows(320)));
    for (options, warnings) in [("sorted.csv --shuffle 40", 1), ("sorted.csv", 0), ("mixed.csv --shuffle 40", 0)] {
        let errors = folder.succeeds(&format!("{TRAIN} --out out.rill --epochs 2 --data {options}")).errors;
        assert_eq!(errors.matches("use --shuffle 320").count(), warnings, "{options}: {errors}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_long_record_takes_little_more_memory_than_its_text() {
    let folder = with_rows(linear);
    let count = 1 << 20;
    folder.write("long.jsonl", &format!("{{\"label\":0,\"x\":[{}1]}}", "1,".repeat(count)));
    let errors =
        folder.ends(folder.limited("-d 80000", &format!("{TRAIN} --out out.rill --data long.jsonl")), 1).errors;
    assert!(errors.contains(&format!("expected the shape [2], not [{}]", count + 1)), "{errors}");
}

#[test]
fn a_weight_may_have_an_at_sign() {
    let folder =
        with_rows(|g| _ = g.input("x", "f32[n, 2]").matmul(g.parameter("fc@w", [2, 2], Init::Zeros)).named("y"));
    folder.succeeds("convert model.rill model.onnx");
    folder.succeeds(&format!("{} --data rows.csv --out out.py", TRAIN.replace(".rill", ".onnx")));
    let trained = load_tensors(folder.path("out.safetensors")).unwrap();
    assert!(trained.get("fc@w").unwrap().as_slice::<f32>().unwrap().iter().all(|&weight| weight != 0.0));
}

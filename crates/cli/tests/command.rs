//! The command, as a user calls it.

mod folder;

use std::process::{Command, Stdio};

use rillgraph::formats::{Model, load_tensors, save_tensors};
use rillgraph::nn::fc;
use rillgraph::{Init, Pool, Tensor};

use self::folder::Folder;

impl Folder {
    /// What it prints: on standard output if `status` is zero, and else on standard error.
    #[track_caller]
    fn call(&self, line: &str, status: i32) -> String {
        let [stdout, stderr] = self.printed(self.command(line), status);
        if status == 0 { stdout } else { stderr }
    }

    /// The bytes of the model that training gives.
    #[track_caller]
    fn trained(&self, options: &str) -> Vec<u8> {
        self.call(&format!("{TRAIN} --out trained.rill {options}"), 0);
        std::fs::read(self.path("trained.rill")).unwrap()
    }
}

const TRAIN: &str = "train model.rill --loss cross-entropy --lr 0.05 --batch-size 8";

fn sums() -> Folder {
    let folder = Folder::new(|g| {
        let x = g.input("x", "f32[seqs/steps]") * g.parameter("w", [], Init::Value(Tensor::scalar(2f32)));
        (x.sequence_pool(Pool::Sum) + g.input("shift", "f32[]")).named("y");
    });
    let feeds = [
        ("x", Tensor::new([3], [1f32, 2., 3.])),
        ("x.lengths", Tensor::new([3], [2i64, 0, 1])),
        ("shift", Ok(Tensor::scalar(1f32))),
    ];
    save_tensors(folder.path("feeds.npz"), &feeds.map(|(name, it)| (name, it.unwrap())).into_iter().collect()).unwrap();
    folder
}

fn classifier() -> Folder {
    let folder = Folder::new(|g| _ = fc(g.input("x", "f32[n, 2]"), 2).named("logits"));
    let row = |n: usize| format!("{}.5,{}.25,{}\n", n % 7, n % 5, usize::from(n % 7 >= n % 5));
    folder.write("rows.csv", &("a,b,label\n".to_owned() + &String::from_iter((0..60).map(row))));
    folder
}

#[test]
fn runs_and_differentiates_both_formats() {
    let folder = sums();
    folder.call("convert model.rill model.onnx", 0);
    folder.call("convert model.onnx again.rill", 0);
    for model in ["model.rill", "model.onnx", "again.rill --no-optimize --threads 2 --profile"] {
        assert_eq!(folder.call(&format!("run {model} --feed feeds.npz"), 0), "y: f32[3] [7.0, 1.0, 7.0]\n");
        folder.call(&format!("run {model} --feed feeds.npz --backward y --fetch w@GRAD --out out.npz"), 0);
        assert_eq!(load_tensors(folder.path("out.npz")).unwrap().get("w@GRAD").unwrap(), &Tensor::scalar(6f32));
    }
}

#[test]
fn mistakes_have_their_status_and_cause() {
    let folder = sums();
    folder.write("text.onnx", "no model");
    for (line, status, cause) in [
        ("run", 2, "<MODEL>"),
        ("run model.rill --threads 0", 2, "--threads"),
        ("run missing.rill", 1, "cannot read missing.rill"),
        ("run text.onnx", 1, "no ONNX model"),
        ("run model.rill", 1, "`x`"),
        ("run model.rill --feed feeds.npz --fetch z", 1, "`z`"),
        ("convert model.rill model.txt", 1, "model.txt"),
    ] {
        assert!(folder.call(line, status).contains(cause), "{line}");
    }
}

#[test]
fn shows_all_formats() {
    let folder = sums();
    for (format, start) in
        [("text", "program"), ("json", "{\"params\""), ("dot", "digraph"), ("html", "<!doctype html>")]
    {
        let shown = folder.call(&format!("show model.rill --backward y --optimized --format {format}"), 0);
        assert!(shown.starts_with(start) && shown.contains("w@GRAD"), "{shown}");
    }
}

#[test]
fn trains_and_reports() {
    let folder = classifier();
    folder.trained("--data rows.csv --columns x=a,b --validation rows.csv --epochs 30 --metrics metrics.jsonl");
    let lines = std::fs::read_to_string(folder.path("metrics.jsonl")).unwrap();
    let last: serde_json::Value = serde_json::from_str(lines.lines().last().unwrap()).unwrap();
    assert_eq!((lines.lines().count(), &last["steps"]), (30, &8.into()));
    assert!(last["validation_accuracy"].as_f64().unwrap() > 0.95, "{last}");
}

#[test]
fn files_as_people_save_them_train_alike() {
    let folder = classifier();
    let (clean, expected) =
        (std::fs::read_to_string(folder.path("rows.csv")).unwrap(), folder.trained("--data rows.csv --columns x=a,b"));
    let excel = clean.replace(',', ";").replace('.', ",").replace('\n', "\r\n").replace("a;b;label", "A; B; Label");
    folder.write("excel.csv", &format!("\u{feff}Measurements;;\r\n{excel};;\r\n"));
    assert_eq!(folder.trained("--data excel.csv --columns x=a,b"), expected);
    let object =
        |row: &str| row.rsplit_once(',').map(|(x, label)| format!("{{\"label\": {label}, \"x\": [{x}]}}\r\n\r\n"));
    folder.write("rows.jsonl", &format!("\u{feff}{}", String::from_iter(clean.lines().skip(1).filter_map(object))));
    // The files record different columns.
    let [own, expected] =
        [folder.trained("--data rows.jsonl"), expected].map(|it| Model::from_bytes(&it).unwrap().scope);
    assert!(own.iter().eq(expected.iter()));

    folder.write("bad.csv", &clean.replacen("1.25", "high", 1));
    let error = folder.call(&format!("{TRAIN} --data bad.csv --columns x=a,b --out bad.rill"), 1);
    assert!(error.contains("bad.csv") && error.contains("line 3") && error.contains("high"), "{error}");
}

#[cfg(unix)]
#[test]
fn resuming_after_ctrl_c_gives_the_unbroken_result() {
    let (folder, options) = (classifier(), "--data rows.csv --columns x=a,b --checkpoint state.rill --resume --epochs");
    let mut endless = folder.command(&format!("{TRAIN} {options} 1000000"));
    let mut child = endless.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while !folder.path("state.rill").exists() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));

    let positions = Model::load(folder.path("state.rill")).unwrap().positions;
    let epochs = positions.values().next().unwrap().pass + 2;
    let resumed = folder.trained(&format!("{options} {epochs}"));
    assert_eq!(resumed, folder.trained(&format!("--data rows.csv --columns x=a,b --epochs {epochs}")));
}

#[cfg(not(feature = "mpi"))]
#[test]
fn several_processes_need_the_feature_mpi() {
    let folder = classifier();
    let output =
        folder.command(&format!("{TRAIN} --data rows.csv --out a.rill")).env("PMI_SIZE", "2").output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("built without MPI"));
}

/// Flags are kept for good, so a change here may only add or reword.
#[test]
fn help() {
    let pages = ["", "run ", "show ", "convert ", "train ", "predict ", "embed ", "generate "]
        .map(|name| sums().call(&format!("{name}--help"), 0));
    insta::assert_snapshot!(pages.join("\n"));
}

#[test]
fn mistakes_that_would_pass_unseen() {
    let folder = sums();
    assert!(folder.call("run model.rill --out out.json", 1).contains("written as .npz or .safetensors"));
    let output = folder.command("convert model.rill model.onnx").output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("no stored value for `w`"));
}

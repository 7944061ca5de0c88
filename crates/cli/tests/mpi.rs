//! The command under a real `mpirun`, on loopback.

#![cfg(feature = "mpi")]

mod folder;
mod tiny;

use std::process::{Command, Stdio};
use std::time::Duration;

use rillgraph::formats::Model;
use rillgraph::nn::{BatchNorm, Embedding, Recurrent, fc};
use serde_json::Value as Json;

use self::folder::Folder;

const MPIRUN: &str = "--allow-run-as-root --oversubscribe --bind-to none --timeout 120 --mca plm isolated --mca pml ob1 \
    --mca btl self,vader --mca oob_tcp_if_include lo";
const TRAIN: &str = "train model.rill --data rows.jsonl --loss cross-entropy --threads 1";
/// With batches of 4, the last step leaves one of 2 ranks a single record, and one of 3 ranks nothing.
const RECORDS: usize = 101;

/// Each rank has its own arguments.
fn mpirun(folder: &Folder, lines: &[String]) -> Command {
    let mut command = Command::new("mpirun");
    command.current_dir(folder.path("")).env("HWLOC_COMPONENTS", "-gl,-opencl").args(MPIRUN.split_whitespace());
    command.args(["--host", &format!("localhost:{}", lines.len())]);
    for (rank, line) in lines.iter().enumerate() {
        command
            .args((rank > 0).then_some(":"))
            .args(["-n", "1", env!("CARGO_BIN_EXE_rillgraph")])
            .args(line.split(' '));
    }
    command
}

/// The lines of metrics, and the trained model.
fn train(folder: &Folder, ranks: usize, options: &str) -> (Vec<Json>, Model) {
    let line = format!("{TRAIN} --out trained.rill {options}");
    let command = if ranks == 1 { folder.command(&line) } else { mpirun(folder, &vec![line; ranks]) };
    let [metrics, _] = folder.printed(command, 0);
    let lines = metrics.lines().map(|line| serde_json::from_str(line).unwrap());
    (lines.collect(), Model::load(folder.path("trained.rill")).unwrap())
}

fn mlp() -> Folder {
    let folder = Folder::new(|g| {
        let hidden = BatchNorm::new().apply(fc(g.input("x", "f32[n, 2]"), 600).tanh()).dropout(0.1);
        fc(fc(hidden, 600).tanh(), 2).named("logits");
    });
    let row = |n: usize| {
        let (a, b) = ((n * 7 % 19) as f32 / 9.0 - 1.0, (n * 5 % 23) as f32 / 11.0 - 1.0);
        format!("{{\"x\": [{a}, {b}], \"label\": {}}}\n", u8::from(a > b))
    };
    folder.write("rows.jsonl", &String::from_iter((0..RECORDS).map(row)));
    folder
}

/// Each word's label is that of the word before it.
fn lstm() -> Folder {
    let folder = Folder::new(|g| {
        let words = Embedding::new(7, 8).apply(g.input("words", "i64[seqs/words]"));
        fc(Recurrent::lstm(16).bidirectional().apply(words).steps, 2).named("logits");
    });
    let row = |n: usize| {
        let words = Vec::from_iter((0..n * 5 % 9).map(|at| (n + at * at * n / 3) % 7));
        let labels = Vec::from_iter([0].iter().chain(&words).take(words.len()).map(|word| word % 2));
        format!("{{\"words\": {words:?}, \"label\": {labels:?}}}\n")
    };
    folder.write("rows.jsonl", &String::from_iter((0..RECORDS).map(row)));
    folder
}

#[test]
fn uneven_ranks_give_the_weights_of_one_process() {
    let options = "--optimizer momentum --lr 0.002 --clip 1 --epochs 2 --validation rows.jsonl --batch-size";
    for (folder, ranks) in [(mlp(), 2), (mlp(), 3), (lstm(), 2), (lstm(), 3)] {
        let (lines, model) = train(&folder, ranks, &format!("{options} 4"));
        let (expected_lines, expected) = train(&folder, 1, &format!("{options} {}", 4 * ranks));
        assert_eq!(lines.len(), 2);
        for key in ["steps", "loss", "validation_loss"] {
            let [own, single] = [&lines, &expected_lines].map(|lines| lines[1][key].as_f64().unwrap());
            assert!((own - single).abs() < 1e-5, "{key}: {own} is not {single}");
        }
        for (name, single) in expected.scope.iter().filter(|(_, tensor)| tensor.dtype().is_float()) {
            let pairs =
                model.scope.get(name).unwrap().as_slice::<f32>().unwrap().iter().zip(single.as_slice::<f32>().unwrap());
            pairs.for_each(|(own, single)| assert!((own - single).abs() < 1e-6, "{name}: {own} is not {single}"));
        }
    }
}

#[test]
fn averaging_converges() {
    for (folder, ranks, rate) in [(mlp(), 2, 0.0005), (lstm(), 3, 0.03)] {
        let options = format!("--lr {rate} --batch-size 8 --epochs 25 --average-every 3 --validation rows.jsonl");
        let last = train(&folder, ranks, &options).0.pop().unwrap();
        assert!(last["validation_accuracy"].as_f64().unwrap() > 0.95, "{last}");
    }
}

#[test]
fn resuming_after_a_rank_is_killed_gives_the_unbroken_weights() {
    for (ranks, mode) in [(3, "--checkpoint-every 1"), (2, "--checkpoint-every 5 --average-every 2")] {
        let (folder, options) = (lstm(), format!("--batch-size 4 {mode} --checkpoint state.rill --resume --epochs"));
        let mut endless = mpirun(&folder, &vec![format!("{TRAIN} {options} 1000000"); ranks]);
        let mut job = endless.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let pass = || Model::load(folder.path("state.rill")).map_or(0, |it| it.positions["words"].pass);
        while pass() < 1 {
            assert!(job.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(5));
        }
        let kill = Command::new("pkill").args(["-KILL", "--newest", "--parent", &job.id().to_string()]).status();
        assert!(kill.unwrap().success() && !job.wait().unwrap().success());

        let options = format!("{options} {}", pass() + 2);
        let (mut lines, resumed) = train(&folder, ranks, &options);
        std::fs::remove_file(folder.path("state.rill")).unwrap();
        let (mut all_lines, unbroken) = train(&folder, ranks, &options);
        assert_eq!(resumed.scope, unbroken.scope);
        assert_eq!(lines.swap_remove(0)["loss"], all_lines.swap_remove(all_lines.len() - 2)["loss"]);
    }
}

#[test]
fn a_rank_that_fails_ends_the_job_with_its_message() {
    let folder = lstm();
    let good = std::fs::read_to_string(folder.path("rows.jsonl")).unwrap();
    folder.write("bad.jsonl", &good.replace('6', "66"));
    for mode in ["", " --average-every 2"] {
        for (data, message) in [("bad.jsonl", "66"), ("missing.jsonl", "missing.jsonl")] {
            let line = format!("{TRAIN} --out trained.rill{mode}");
            let output = mpirun(&folder, &[line.clone(), line.replace("rows.jsonl", data), line]).output().unwrap();
            let errors =
                Vec::from_iter(str::from_utf8(&output.stderr).unwrap().lines().filter(|it| it.starts_with("error")));
            assert_eq!((output.status.code(), errors.len()), (Some(1), 1), "{output:?}");
            assert!(errors[0].starts_with("error: on rank 1: ") && errors[0].contains(message), "{errors:?}");
            assert!(!folder.path("trained.rill").exists());
        }
    }
}

#[test]
fn a_fault_that_only_rank_0_checks_for_ends_all_ranks() {
    let folder = lstm();
    folder.write("empty.jsonl", "");
    for (options, message) in [
        ("--metrics rows.jsonl", "--metrics would overwrite --data"),
        ("--checkpoint missing/state.rill", "its folder does not exist"),
        ("--validation empty.jsonl", "no batch to validate on"),
        ("--validation empty.jsonl --average-every 2", "no batch to validate on"),
    ] {
        let output = mpirun(&folder, &vec![format!("{TRAIN} --out trained.rill {options}"); 2]).output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{output:?}");
        assert_eq!(str::from_utf8(&output.stderr).unwrap().matches(message).count(), 1, "{output:?}");
    }
}

#[test]
fn an_epoch_that_was_saved_before_validation_resumes_to_the_unbroken_weights() {
    for mode in ["", " --average-every 2"] {
        let folder = mlp();
        let rows = std::fs::read_to_string(folder.path("rows.jsonl")).unwrap();
        folder.write("test.jsonl", &format!("{rows}{{}}\n"));
        let options = format!("--batch-size 8 --epochs 2 --validation test.jsonl --checkpoint state.rill{mode}");
        let output = mpirun(&folder, &vec![format!("{TRAIN} {options}"); 3]).output().unwrap();
        assert!(output.status.code() == Some(1) && folder.path("state.rill").exists(), "{output:?}");

        folder.write("test.jsonl", &rows);
        let (lines, resumed) = train(&folder, 3, &format!("{options} --resume"));
        let (all_lines, unbroken) = train(&folder, 3, &options);
        assert_eq!((resumed.scope, &lines[0]["loss"]), (unbroken.scope, &all_lines[0]["loss"]));
    }
}

#[test]
fn ranks_that_differ_are_told_so() {
    let (folder, line) = (lstm(), format!("{TRAIN} --out trained.rill --batch-size 4"));
    let rows = std::fs::read_to_string(folder.path("rows.jsonl")).unwrap();
    folder.write("short.jsonl", &String::from_iter(rows.split_inclusive('\n').take(20)));
    for (other, code, message) in [
        (
            format!("{line} --seed 1"),
            1,
            r#""seed":1,"optimizer":"adam","precision":"f32","keep-f32":[]}, but rank 0 has others"#,
        ),
        (line.replace("rows.jsonl", "short.jsonl"), 0, "the data of rank 1 is shorter"),
    ] {
        let output = mpirun(&folder, &[line.clone(), other]).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        assert!(str::from_utf8(&output.stderr).unwrap().contains(message), "{output:?}");
    }
}

#[test]
fn text_models_train_on_several_ranks() {
    let folder = Folder::new(|_| {});
    tiny::write_bert(&folder.path("bert"));
    tiny::write_llama(&folder.path("llama"));
    let row =
        |n: usize| format!("{} film,very {},{},A B,0.{n}\n", tiny::WORDS[4 + n % 4], tiny::WORDS[4 + n % 3], n % 2);
    folder.write("texts.csv", &format!("text,other,label,tags,score\n{}", String::from_iter((0..9).map(row))));
    let last_loss = |command: Command| {
        let [lines, _] = folder.printed(command, 0);
        lines.lines().last().unwrap().parse::<Json>().unwrap()["loss"].as_f64().unwrap()
    };
    let line = |options: &str, size: usize| {
        format!(
            "train {options} --data texts.csv --epochs 3 --optimizer sgd --lr 0.1 --batch-size {size} --threads 1 --out out.rill"
        )
    };
    for options in [
        "bert --task classify --text text other --sparse-embeddings",
        "bert --task tag --text text --target tags --accumulate 2 --schedule linear",
        "bert --task embed --text text other --target score",
        "llama --task generate --text text --lora 2",
    ] {
        let alone = last_loss(folder.command(&line(options, 4)));
        let shared = last_loss(mpirun(&folder, &vec![line(options, 2); 2]));
        assert!((alone - shared).abs() < 1e-4, "{options}: {alone} and {shared}");
    }
    // Each rank has its own negatives here, so that a batch of one has no loss.
    assert_eq!(last_loss(mpirun(&folder, &vec![line("bert --task embed --text text other", 1); 2])), 0.0);
    assert!(last_loss(mpirun(&folder, &vec![line("bert --task embed --text text other", 2); 2])) > 0.0);
}

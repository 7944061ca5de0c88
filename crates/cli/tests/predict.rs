//! `rillgraph predict` with numeric models, and the options of `train` that shape its updates.

mod folder;

use std::fs;

use rillgraph::formats::Model;
use rillgraph::nn::{Embedding, Fc};
use rillgraph::{Guard, Init, Pool};
use serde_json::{Value as Json, json};

use self::folder::Folder;

const FLOWERS: &str = "name,width,height,kind\nA,1,0,rose\nB,0,1,iris\nC,-1,-1,Sweet pea\nD,0,2,iris\nE,2,0,rose\n";
const TRAIN: &str = "train model.rill --data flowers.csv --columns x=width,height --target kind";

fn linear(ty: &'static str, outputs: usize) -> Folder {
    let folder = Folder::new(|g| _ = Fc::new(outputs).name("fc").apply(g.input("x", ty)).named("y"));
    folder.write("flowers.csv", FLOWERS);
    folder
}

impl Folder {
    #[track_caller]
    fn run(&self, line: &str) -> [String; 2] {
        self.printed(self.command(line), 0)
    }

    #[track_caller]
    fn predicted(&self, options: &str, column: &str) -> Json {
        self.run(&format!("predict {options} --out predicted.jsonl"));
        let lines = fs::read_to_string(self.path("predicted.jsonl")).unwrap();
        lines.lines().map(|line| line.parse::<Json>().unwrap()[column].take()).collect()
    }

    /// The weight `name` after training with these options.
    #[track_caller]
    fn trained(&self, line: &str, name: &str) -> Vec<f32> {
        self.run(&format!("{line} --out out.rill"));
        Model::load(self.path("out.rill")).unwrap().scope.get(name).unwrap().as_slice().unwrap().to_vec()
    }
}

#[test]
fn labels_may_be_words_and_are_predicted_as_such() {
    let folder = linear("f32[n, 2]", 3);
    let kinds = json!(["rose", "iris", "Sweet pea", "iris", "rose"]);
    for out in ["out.rill", "out.onnx"] {
        folder.run(&format!("{TRAIN} --loss cross-entropy --lr 0.3 --epochs 30 --out {out}"));
        assert_eq!(folder.predicted(&format!("{out} --data flowers.csv"), "prediction"), kinds);
    }
    folder.write("new.csv", "height;width\n3,5;0\n");
    folder.run("predict out.rill --data new.csv --out new-out.csv");
    let written = fs::read_to_string(folder.path("new-out.csv")).unwrap();
    assert!(written.starts_with("height,width,prediction,probability\n\"3,5\",0,iris,"), "{written}");
    assert_eq!(folder.predicted("out.rill --data new.csv --raw", "prediction")[0].as_array().unwrap().len(), 3);

    folder.write(
        "other.jsonl",
        "{\"width\": 1, \"height\": 1, \"kind\": \"iris\"}\n{\"width\": 1, \"height\": 1, \"kind\": \"Iris\"}",
    );
    let line = format!("{TRAIN} --loss cross-entropy --validation other.jsonl --out never.rill");
    let [_, error] = folder.printed(folder.command(&line), 1);
    assert!(error.contains("line 2: column `kind`: there is no label named `Iris`"), "{error}");

    let narrow = linear("f32[n, 2]", 1);
    let line = format!("{TRAIN} --loss binary-cross-entropy --lr 0.3 --epochs 30 --out out.rill");
    assert!(narrow.printed(narrow.command(&line), 1)[1].contains("has 2 classes, but the data has 3 labels"));
    narrow.write("flowers.csv", &FLOWERS.replace("C,-1,-1,Sweet pea\n", ""));
    narrow.run(&line);
    assert_eq!(narrow.predicted("out.rill --data flowers.csv", "prediction"), json!(["rose", "iris", "iris", "rose"]));
}

#[test]
fn each_record_gets_its_own_numbers() {
    let fixed = Folder::new(|g| _ = g.input("x", "f32[2, 2]").sum_axis(1).named("y"));
    fixed.write("flowers.csv", FLOWERS);
    let sums = fixed.predicted("model.rill --data flowers.csv --columns x=width,height", "prediction");
    assert_eq!(sums, json!([1.0, 1.0, -2.0, 2.0, 2.0]));

    let ragged = Folder::new(|g| _ = (g.input("ids", "i64[n/ids]") * 2.0).named("y"));
    ragged.write("ids.jsonl", "{\"ids\": [1, 2]}\n{\"ids\": []}\n{\"ids\": [3]}");
    assert_eq!(ragged.predicted("model.rill --data ids.jsonl", "prediction"), json!([[2, 4], [], [6]]));
    assert_eq!(ragged.predicted("model.rill --data ids.jsonl", "ids"), json!([[1, 2], [], [3]]));
}

/// A weight whose gradient is the mean of the batch, so that SGD adds up its learning rates.
fn sum_of_rates(g: &Guard) {
    (g.input("x", "f32[n]") * g.parameter("w", [], Init::Zeros)).mean().named("loss");
}

#[test]
fn schedules_span_all_epochs_and_accumulation_ends_with_each() {
    let folder = Folder::new(sum_of_rates);
    folder.write("ones.csv", &format!("x\n{}", "-1\n".repeat(5)));
    let line = "train model.rill --data ones.csv --optimizer sgd --lr 1 --batch-size 1 --epochs 2";
    for (options, sum) in [
        ("--warmup 4", 0.25 + 0.5 + 0.75 + 7.0),
        ("--schedule linear", 5.5),
        ("--schedule cosine --warmup 0.2", 0.5 + 1.0 + 4.5),
        ("--accumulate 2", 6.0),
        ("--accumulate 9 --schedule linear", 1.5),
    ] {
        let weight = folder.trained(&format!("{line} {options}"), "w")[0];
        assert!((weight - sum).abs() < 1e-5, "{options}: {weight}");
    }
    folder.write("uneven.csv", "x\n-1\n-2\n-6\n");
    let line = "train model.rill --data uneven.csv --optimizer sgd --lr 1 --batch-size 2 --accumulate 2";
    assert_eq!(folder.trained(line, "w"), [3.0]);
}

#[test]
fn the_best_epoch_is_kept_across_a_resume() {
    let folder =
        Folder::new(|g| _ = (g.input("x", "f32[n]") - g.parameter("w", [], Init::Zeros)).abs().mean().named("loss"));
    folder.write("far.csv", "x\n100\n");
    folder.write("near.csv", "x\n2.1\n");
    let line = "train model.rill --data far.csv --validation near.csv --optimizer sgd --lr 1 --keep-best --checkpoint state.rill --resume";
    assert_eq!(folder.trained(&format!("{line} --epochs 3"), "w"), [2.0]);
    assert_eq!(folder.trained(&format!("{line} --epochs 5"), "w"), [2.0]);
}

#[test]
fn sparse_updates_leave_other_rows_alone() {
    let folder = Folder::new(|g| {
        let table = Embedding::new(3, 1).name("table").init(Init::Constant(1.0));
        table.apply(g.input("ids", "i64[n/ids]")).sequence_pool(Pool::Sum).mean().named("loss");
    });
    folder.write("ids.jsonl", "[0, 2]\n[2]\n");
    let line = "train model.rill --data ids.jsonl --optimizer adamw --lr 0.1 --batch-tokens 2";
    assert!(folder.trained(line, "table.w")[1] < 1.0);
    let sparse = folder.trained(&format!("{line} --sparse-embeddings"), "table.w");
    assert!(sparse[2] < sparse[0] && sparse[0] < 1.0 && sparse[1] == 1.0, "{sparse:?}");
}

//! Text models from the command line. `checks/text_models.py` compares their numbers with those of `transformers`.

#![cfg(feature = "text")]

mod folder;
mod tiny;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rillgraph::formats::{Model, load_tensors, save_tensors};
use rillgraph::{Scope, Tensor};
use serde_json::{Value as Json, json};

use self::folder::Folder;
use self::tiny::WIDTH;

const REVIEWS: &str = "text,mood\ngood film,glad\nbad film,sad\nvery good books,glad\n\"bad, bad book\",sad\n";
const TRAIN: &str = "train bert --task classify --data reviews.csv --text text --target mood --lr 0.01";

impl Folder {
    /// With the folders `bert` and `llama`, and `reviews.csv`.
    fn with_models() -> Self {
        let folder = Self::new(|_| {});
        tiny::write_bert(&folder.path("bert"));
        tiny::write_llama(&folder.path("llama"));
        folder.write("reviews.csv", REVIEWS);
        folder
    }

    #[track_caller]
    fn run(&self, line: &str) -> [String; 2] {
        self.printed(self.command(line), 0)
    }

    #[track_caller]
    fn refuses(&self, line: &str, cause: &str) {
        let [_, error] = self.printed(self.command(line), 1);
        assert!(error.contains(cause), "{error}");
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// One column of what `predict` writes.
    #[track_caller]
    fn predicted(&self, options: &str, column: &str) -> Json {
        self.run(&format!("predict {options} --out predicted.jsonl"));
        self.read("predicted.jsonl").lines().map(|line| line.parse::<Json>().unwrap()[column].take()).collect()
    }

    #[track_caller]
    fn embedded(&self, options: &str) -> Tensor {
        self.run(&format!("embed {options} --out embedded.safetensors"));
        load_tensors(self.path("embedded.safetensors")).unwrap().get("embedding").unwrap().clone()
    }

    fn configure(&self, model: &str, key: &str, value: Json) {
        let name = format!("{model}/config.json");
        let mut config: Json = self.read(&name).parse().unwrap();
        config[key] = value;
        self.write(&name, &config.to_string());
    }
}

fn losses(lines: &str) -> Vec<f64> {
    lines.lines().map(|line| line.parse::<Json>().unwrap()["loss"].as_f64().unwrap()).collect()
}

#[test]
fn rows_keep_their_order_and_their_bits_in_any_batches() {
    let folder = Folder::with_models();
    let texts = (0..60).map(|row| format!("\"{}\"\n", ["good ", "bad film ", "books "][row % 3].repeat(row % 7)));
    folder.write("texts.csv", &format!("text\n{}", String::from_iter(texts)));
    for model in ["bert", "llama"] {
        let whole = folder.embedded(&format!("{model} --data texts.csv --text text --threads 1"));
        assert_eq!(whole.shape(), [60, WIDTH]);
        assert_eq!(whole, folder.embedded(&format!("{model} --data texts.csv --text text --batch-tokens 5")));
    }
    let [_, report] = folder.run("embed bert --data texts.csv --text text --out all.npy");
    assert!(report.contains("5 of 60 texts were cut to 12 tokens"), "{report}");
    let array = fs::read(folder.path("all.npy")).unwrap();
    assert!(array.ends_with(folder.embedded("bert --data texts.csv --text text").as_bytes()));
    assert!(String::from_utf8_lossy(&array[..128]).contains("'shape': (60, 32)"));
}

#[test]
fn files_as_people_save_them_give_the_same_texts() {
    let folder = Folder::with_models();
    let texts = ["good, é", "\"bad\" film", "", " "];
    let lines = texts.map(|text| json!({ "id": 1, "text": text }).to_string());
    folder.write("clean.jsonl", &lines.join("\n"));
    let expected = folder.embedded("bert --data clean.jsonl --text text");
    let utf16 = "\u{feff}id\tText\r\n1\tgood, é\r\n2\t\"\"\"bad\"\" film\"\r\n3\t\r\n4\t \r\n".encode_utf16();
    let files: [(&str, Vec<u8>); 6] = [
        (
            "excel.csv",
            b"Reviews;\r\n;\r\nid;text\r\n1;good, \xe9\r\n2;\"\"\"bad\"\" film\"\r\n3;\r\n4; \r\n;\r\n".into(),
        ),
        ("unicode.txt", utf16.flat_map(u16::to_le_bytes).collect()),
        ("unquoted.tsv", "text\tid\ngood, é\t1\n\"bad\" film\t2\n\t3\n \t4\n".into()),
        ("breaks.csv", "text,id\n\"good,\né\",1\n\"\"\"bad\"\"\r\nfilm\",2\n,3\n ,4".into()),
        ("column.csv", "text\ngood, é\n\"\"\"bad\"\" film\"\n\"\"\n \n".into()),
        ("null.jsonl", lines.join("\r\n").replace("\"text\":\"\"", "\"text\":null").into()),
    ];
    for (name, bytes) in files {
        fs::write(folder.path(name), bytes).unwrap();
        assert_eq!(folder.embedded(&format!("bert --data {name} --text text")), expected, "{name}");
    }
    folder.write("headless.csv", "1,\"good, é\"\n2,\"\"\"bad\"\" film\"\n3,\n4, \n");
    assert_eq!(folder.embedded("bert --data headless.csv --text 2 --header false"), expected);

    folder.write("lines.txt", "\"good, film\nbad, book\"\n");
    folder.write("lines.jsonl", "[\"\\\"good, film\"]\n[\"bad, book\\\"\"]");
    let [plain, json] =
        ["txt", "jsonl"].map(|kind| folder.embedded(&format!("bert --data lines.{kind} --text 1 --header false")));
    assert_eq!(plain, json);

    folder.refuses("embed bert --data headless.csv --text 2 --out e.npy", "--header");
    folder.refuses("embed bert --data reviews.csv --text glad --out e.npy", "no column named `glad`");
    folder.write("stray.csv", "text,id\n\"good,1\nbad,2\n\"film\",3\n");
    folder.refuses("embed bert --data stray.csv --text text --out e.npy", "line 2: a cell starts with a quote");
    folder.refuses("embed bert --data clean.jsonl --text text --out clean.jsonl", "would overwrite");
    assert!(!folder.path("e.npy").exists());
}

#[test]
fn a_classifier_learns_and_predicts_from_one_file_or_a_folder() {
    let folder = Folder::with_models();
    let moods = json!(["glad", "sad", "glad", "sad"]);
    for (out, options) in
        [("mood.rill", ""), ("whole", ""), ("adapters", " --lora 2"), ("int8.rill", " --lora 2 --precision int8")]
    {
        folder.run(&format!("{TRAIN} --epochs 25 --out {out}{options}"));
        assert_eq!(folder.predicted(&format!("{out} --data reviews.csv"), "prediction"), moods, "{out}");
    }
    let probabilities = |model: &str| folder.predicted(&format!("{model} --data reviews.csv"), "probability");
    assert_eq!(probabilities("mood.rill"), probabilities("whole"));
    assert_eq!(folder.predicted("mood.rill --data reviews.csv --precision int8", "prediction"), moods);
    assert!(
        folder.path("adapters/adapter_model.safetensors").exists() && !folder.path("adapters/config.json").exists()
    );
    folder.refuses(&format!("{TRAIN} --lora 2 --out whole"), "another kind of model");
    folder.refuses("convert llama whole", "another kind of model");
    let again = TRAIN.replace("bert", "adapters");
    folder.refuses(&format!("{again} --lora 2 --out adapters"), "fit no base model");

    folder.write("odd.csv", "=id,text,prediction\n-1.5,=1+1,x\n@a,\"-good\n\"\"film\"\"\",y\n");
    folder.run("predict mood.rill --data odd.csv --out odd-out.csv");
    let written = folder.read("odd-out.csv");
    assert!(written.starts_with("'=id,text,input_prediction,prediction,probability\n-1.5,'=1+1,x,"), "{written}");
    assert!(written.contains("\n'@a,\"'-good\n\"\"film\"\"\",y,"), "{written}");

    folder.write("other.csv", "text,mood\n\"good\nfilm\",glad\nbook,calm\n");
    let unknown = "other.csv: line 4: column `mood`: the label \"calm\" is unknown";
    folder.refuses(&format!("{TRAIN} --validation other.csv --out never.rill"), unknown);
    folder.refuses("train mood.rill --data other.csv --text text --target mood --out never.rill", unknown);
}

#[test]
fn the_other_tasks_learn() {
    let folder = Folder::with_models();
    let rows =
        [(json!(["good", "books"]), "A N", "very good"), (json!(["bad", "\u{a0}", "film"]), "A A N", "very bad")];
    let lines = rows.map(|(words, tags, other)| json!({ "words": words, "tags": tags, "other": other }).to_string());
    folder.write("words.jsonl", &lines.join("\n"));
    let train =
        |options: &str| losses(&folder.run(&format!("train {options} --data words.jsonl --epochs 30 --lr 0.01"))[0]);
    for options in [
        "bert --task tag --text words --target tags --out tagger.rill",
        "bert --task embed --text words other --out embedder",
        "bert --task classify --text words other --target tags --dropout 0.05 --out pairs.rill",
        "llama --task generate --text other --out language",
        "llama --text words other --lora 4 --out completion",
    ] {
        let losses = train(options);
        assert!(losses[29] < 0.7 * losses[0], "{options}: {losses:?}");
    }
    assert_eq!(folder.predicted("tagger.rill --data words.jsonl", "prediction"), json!([["A", "N"], ["A", "N", "N"]]));
    assert_eq!(folder.predicted("pairs.rill --data words.jsonl", "prediction"), json!(["A N", "A A N"]));
    assert_eq!(folder.embedded("embedder --data words.jsonl").shape(), [2, WIDTH]);

    folder.write("pandas.csv", "words,tags\n\"['good', \"\"it's\"\"]\",['A' 'N']\n");
    folder.run("train tagger.rill --text words --target tags --data pandas.csv --max-length 4 --out short.rill");
    let [_, report] = folder.run("predict short.rill --data words.jsonl --out short.jsonl");
    assert!(report.contains("1 of 2 texts were cut to 4 tokens"), "{report}");

    folder.write("short.csv", "words,tags\ngood film,A N\nvery bad film,A N\n");
    let line = "train bert --task tag --text words --target tags --data short.csv --out never.rill";
    folder.refuses(line, "line 3: column `tags`: there are 2 tags for 3 words");
    folder.refuses("train bert --task generate --text text --data reviews.csv --out never.rill", "use a decoder");
    folder.printed(folder.command("train model.rill --data short.csv --columns x=a --lora 2 --out never.rill"), 2);
    folder.refuses("predict bert --text text --data reviews.csv --out never.csv", "no head for classes");
}

#[test]
fn a_resumed_run_equals_an_unbroken_one() {
    let folder = Folder::with_models();
    let train = format!("{TRAIN} --batch-size 1 --accumulate 3 --warmup 2 --dropout 0.1 --lora 2");
    folder.run(&format!("{train} --epochs 3 --out unbroken.rill"));
    folder.run(&format!("{train} --epochs 1 --checkpoint state.rill"));
    folder.run(&format!("{train} --epochs 3 --checkpoint state.rill --resume --out resumed.rill"));
    assert_eq!(fs::read(folder.path("unbroken.rill")).unwrap(), fs::read(folder.path("resumed.rill")).unwrap());

    let train = train.replace(" --dropout 0.1", "");
    folder.run(&format!("{train} --epochs 3 --out unbroken.rill"));
    folder.run(&format!("{train} --epochs 1 --checkpoint state.rill"));
    let from_checkpoint = train.replace("bert", "state.rill");
    folder.run(&format!("{from_checkpoint} --epochs 3 --checkpoint state.rill --resume --out resumed.rill"));
    assert_eq!(folder.embedded("unbroken.rill --data reviews.csv"), folder.embedded("resumed.rill --data reviews.csv"));
    assert_eq!(folder.embedded("state.rill --data reviews.csv"), folder.embedded("resumed.rill --data reviews.csv"));
}

#[test]
fn a_folder_runs_shows_and_converts() {
    let folder = Folder::with_models();
    let ids = Tensor::new([7], [2i64, 4, 6, 3, 2, 5, 3]).unwrap();
    let feeds = Scope::from_iter([("input_ids", ids), ("input_ids.lengths", Tensor::new([2], [4i64, 3]).unwrap())]);
    save_tensors(folder.path("feeds.npz"), &feeds).unwrap();
    folder.write("texts.csv", "text\ngood film\nbad\n");
    let expected = folder.embedded("bert --data texts.csv --text text");
    folder.run("convert bert bert.rill");
    folder.run("convert bert.rill copy");
    for model in ["bert", "bert.rill", "copy"] {
        folder.run(&format!("run {model} --feed feeds.npz --out results.npz"));
        assert_eq!(load_tensors(folder.path("results.npz")).unwrap().get("embedding").unwrap(), &expected);
    }
    assert!(folder.run("show llama")[0].contains("input_ids: i64[texts/tokens]"));
    assert_eq!(Model::load(folder.path("bert.rill")).unwrap().program.outputs(), ["embedding"]);

    folder.run("convert bert narrow.rill --precision int8");
    assert_eq!(
        folder.embedded("narrow.rill --data texts.csv --text text"),
        folder.embedded("bert --data texts.csv --text text --precision int8")
    );
    folder.refuses("convert narrow.rill never", "only a .rill file");
    folder.refuses("convert model.rill never", "only for text models");
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let folder = Folder::with_models();
    for (model, key, value, cause) in [
        (
            "bert",
            "position_embedding_type",
            json!("relative_key"),
            "`position_embedding_type`: \"relative_key\" is not",
        ),
        ("bert", "hidden_act", json!("mish"), "`hidden_act`"),
        ("bert", "auto_map", json!({ "AutoModel": "code.Model" }), "`auto_map`"),
        ("bert", "model_type", json!("t5"), "\"t5\" is not implemented"),
        ("bert", "num_hidden_layers", json!(2), "lack `encoder.layer.1."),
        ("bert", "num_hidden_layers", json!(1_000_000_000), "more than 1024 layers"),
        ("bert", "intermediate_size", json!(16), "config.json asks for f32[16, 32]"),
        ("bert", "num_attention_heads", json!(0), "`num_attention_heads` must be"),
        ("llama", "rope_scaling", json!({ "rope_type": "yarn" }), "`rope_type`: \"yarn\" is not"),
        ("llama", "quantization_config", json!({ "bits": 4 }), "`quantization_config`"),
    ] {
        let original = folder.read(&format!("{model}/config.json"));
        folder.configure(model, key, value);
        folder.refuses(&format!("show {model}"), cause);
        folder.write(&format!("{model}/config.json"), &original);
    }
    let class = |name| format!("sentence_transformers.models.{name}");
    let modules = json!([{ "type": class("Transformer"), "path": "" }, { "type": class("Dense"), "path": "1_Dense" }]);
    folder.write("bert/modules.json", &modules.to_string());
    folder.refuses("show bert", "models.Dense");

    let mut weights = load_tensors(folder.path("llama/model.safetensors")).unwrap();
    weights.set("model.layers.0.self_attn.q_proj.bias", Tensor::new([WIDTH], [1f32; WIDTH]).unwrap());
    save_tensors(folder.path("llama/model.safetensors"), &weights).unwrap();
    folder.refuses("show llama", "`model.layers.0.self_attn.q_proj.bias`, which the model of config.json does not use");
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    let folder = Folder::with_models();
    fs::rename(folder.path("bert/model.safetensors"), folder.path("outside.safetensors")).unwrap();
    for shard in ["../outside.safetensors", folder.path("outside.safetensors").to_str().unwrap()] {
        folder.write("bert/model.safetensors.index.json", &json!({ "weight_map": { "any": shard } }).to_string());
        folder.refuses("show bert", "not the name of a file inside the model's folder");
    }
}

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves a folder as the Hub serves `tiny/bert`, which `old/bert` has been renamed to. It gives its address, and the
/// requests that it has had.
fn serve(folder: PathBuf) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let requests = Arc::<Mutex<Vec<String>>>::default();
    let log = Arc::clone(&requests);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines =
                Vec::from_iter(BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
            log.lock().unwrap().push(lines.join("\n"));
            let path = lines[0].split(' ').nth(1).unwrap();
            let file = path
                .strip_prefix("/tiny/bert/resolve/")
                .and_then(|rest| fs::read(folder.join(rest.split_once('/')?.1)).ok());
            let (head, body) = match (path.strip_prefix("/old/"), file) {
                (Some(rest), _) => (format!("307 Moved\r\nlocation: /tiny/{rest}"), Vec::new()),
                (_, Some(body)) => {
                    (format!("200 OK\r\nx-repo-commit: {COMMIT}\r\netag: \"{:040x}\"", body.len()), body)
                }
                _ => ("404 Not Found".to_owned(), Vec::new()),
            };
            write!(stream, "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
            stream.write_all(if lines[0].starts_with("GET") { &body } else { &[] }).unwrap();
        }
    });
    (address, requests)
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache() {
    let folder = Folder::with_models();
    let (address, requests) = serve(folder.path("bert"));
    let show = |model: &str, is_offline: bool, status: i32| {
        let mut command = folder.command(&format!("show hf:{model}"));
        command.env_clear().env("HF_ENDPOINT", &address).env("HF_HOME", folder.path("home")).env("HF_TOKEN", "secret");
        command.env("HF_HUB_OFFLINE", if is_offline { "1" } else { "0" });
        folder.printed(command, status)
    };
    assert!(show("tiny/bert", true, 1)[1].contains("HF_HUB_OFFLINE"));
    assert!(show("tiny/missing", false, 1)[1].contains("no such model"));
    assert!(show("../bert", false, 1)[1].contains("hf:ORG/NAME"));

    let [program, _] = folder.run("show bert");
    assert_eq!(show("tiny/bert", false, 0)[0], program);
    assert_eq!(folder.read("home/hub/models--tiny--bert/refs/main"), COMMIT);
    let config = folder.read(&format!("home/hub/models--tiny--bert/snapshots/{COMMIT}/config.json"));
    assert_eq!(config, folder.read("bert/config.json"));
    assert!(requests.lock().unwrap().drain(..).all(|request| request.contains("Bearer secret")));

    assert_eq!(show("tiny/bert", false, 0)[0], program);
    assert_eq!(show("tiny/bert", true, 0)[0], program);
    assert_eq!(requests.lock().unwrap().len(), 1);
    assert_eq!(show("old/bert", false, 0)[0], program);
}

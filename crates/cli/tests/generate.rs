//! `rillgraph generate`, and the text that it is made of. `checks/generation.py` compares it with `transformers`.

#![cfg(feature = "text")]

mod folder;
mod tiny;

use std::fs;
use std::process::Stdio;

use rillgraph::generate::{FinishReason, Sampling};
use rillgraph::precision::{Conversion, Precision};
use rillgraph::{Error, ErrorKind};
use rillgraph_text::{DecodeStream, GenerateOptions, Message, Task, TaskConfig, TextGenerator, TextModel};
use serde_json::{Map, Value as Json, json};

use self::folder::Folder;
use self::tiny::{POSITIONS, WORDS};

const PROMPTS: &str = "id,text\n1,good film\n2,very very bad book\n3,good film\n4,book\n5,\"bad, good\"\n";
const SAMPLED: &str = "--temperature 3 --max-tokens 8";
const END: u64 = 3;

impl Folder {
    /// With the folders `bert` and `llama`, and `prompts.csv`.
    fn with_models() -> Self {
        let folder = Self::new(|_| {});
        tiny::write_bert(&folder.path("bert"));
        tiny::write_llama(&folder.path("llama"));
        folder.write("prompts.csv", PROMPTS);
        folder.configure("tokenizer.json", "decoder", json!({ "type": "WordPiece", "prefix": "##", "cleanup": false }));
        folder
    }

    /// Sets a key in a file of `llama`.
    fn configure(&self, file: &str, key: &str, value: Json) {
        let name = format!("llama/{file}");
        let mut settings: Json = fs::read_to_string(self.path(&name)).map_or(json!({}), |text| text.parse().unwrap());
        settings[key] = value;
        self.write(&name, &settings.to_string());
    }

    /// Runs the command with the words of `line`, and then with arguments that may have spaces.
    #[track_caller]
    fn call(&self, line: &str, more: &[&str], status: i32) -> [String; 2] {
        let mut command = self.command(line);
        command.args(more);
        self.printed(command, status)
    }

    #[track_caller]
    fn refuses(&self, line: &str, more: &[&str], cause: &str) {
        let [_, error] = self.call(line, more, 1);
        assert!(error.contains(cause), "{error}");
    }

    /// What is written for `prompts.csv`.
    #[track_caller]
    fn rows(&self, options: &str) -> Vec<Json> {
        self.call(&format!("generate {options} --data prompts.csv --text text --out out.jsonl"), &[], 0);
        fs::read_to_string(self.path("out.jsonl")).unwrap().lines().map(|line| line.parse().unwrap()).collect()
    }

    fn model(&self) -> TextModel {
        TextModel::load(self.path("llama")).unwrap()
    }

    fn rendered(&self, template: &str) -> Result<String, String> {
        self.write("llama/chat_template.jinja", template);
        let rendered =
            self.model().chat_template().and_then(|it| it.render(&[Message::system("<é>"), Message::user(" Hi ")]));
        rendered.map_err(|error| error.to_string())
    }
}

fn tokens(row: &Json) -> Vec<u64> {
    row["tokens"].as_array().unwrap().iter().map(|token| token.as_u64().unwrap()).collect()
}

#[test]
fn rows_keep_their_order_and_their_text_at_any_batch_size() {
    let folder = Folder::with_models();
    let rows = folder.rows(&format!("llama {SAMPLED}"));
    assert!(rows.iter().map(|row| row["id"].as_str().unwrap()).eq(["1", "2", "3", "4", "5"]));
    for options in ["--batch-size 1", "--batch-size 2 --threads 1"] {
        assert_eq!(folder.rows(&format!("llama {SAMPLED} {options}")), rows);
    }
    assert_ne!(tokens(&rows[0]), tokens(&rows[2]));
    assert_ne!(folder.rows(&format!("llama {SAMPLED} --seed 1")), rows);

    assert!(rows.iter().any(|row| tokens(row).len() < 8));
    for (row, endless) in rows.iter().zip(folder.rows(&format!("llama {SAMPLED} --ignore-eos"))) {
        let endless = tokens(&endless);
        assert_eq!(endless.len(), 8);
        assert_eq!(tokens(row), endless.split_inclusive(|&token| token == END).next().unwrap());
        let words = tokens(row).into_iter().filter(|&token| token != END).map(|token| WORDS[token as usize]);
        assert_eq!(row["completion"], String::from_iter(words.map(|word| format!(" {word}"))).replace(" ##", ""));
    }

    let [text, summary] = folder.call(&format!("generate llama {SAMPLED} --prompt"), &["good film"], 0);
    assert_eq!(text.strip_suffix('\n').unwrap(), rows[0]["completion"]);
    assert!(summary.starts_with("2 prompt tokens") && summary.contains("tokens/s"), "{summary}");
    let generator = TextGenerator::new(folder.model()).unwrap();
    let completion =
        generator.complete("good film", &GenerateOptions::new(8).sampling(Sampling::with_temperature(3.0))).unwrap();
    assert_eq!(completion.text, rows[0]["completion"]);
    assert!(completion.tokens.iter().map(|&id| u64::from(id)).eq(tokens(&rows[0])));
    assert_eq!(completion.finish_reason == FinishReason::StopToken, tokens(&rows[0]).last() == Some(&END));
    assert_eq!(generator.complete("good", &GenerateOptions::new(0)).unwrap_err().kind(), ErrorKind::Config);
    assert_eq!(TextModel::load(folder.path("absent")).unwrap_err().kind(), ErrorKind::Io);
    folder.configure("config.json", "hidden_act", json!("unheard"));
    assert_eq!(TextModel::load(folder.path("llama")).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn text_ends_at_a_stop_text_an_end_token_or_the_last_position() {
    let folder = Folder::with_models();
    let line = format!("generate llama {SAMPLED} --ignore-eos --prompt good");
    let [whole, _] = folder.call(&line, &[], 0);
    // This starts and ends inside a token.
    let space = whole.match_indices(' ').nth(3).unwrap().0;
    let stop = String::from_iter(whole[..space].chars().last().into_iter().chain(whole[space..].chars().take(2)));
    let [cut, _] = folder.call(&line, &["--stop", "never", "--stop", &stop], 0);
    assert_eq!(cut, format!("{}\n", &whole[..whole.find(&stop).unwrap()]));

    for beams in [1, 3] {
        let [_, notes] = folder.call(&format!("generate llama --beams {beams} --ignore-eos --prompt good"), &[], 0);
        assert!(notes.contains("the model has no more positions"), "{notes}");
        assert_eq!(tokens(&folder.rows(&format!("llama --beams {beams} --ignore-eos"))[3]).len(), POSITIONS);
    }

    let first = tokens(&folder.rows("llama")[0])[0];
    folder.configure("generation_config.json", "eos_token_id", json!([11, first]));
    let row = folder.rows("llama").remove(0);
    assert_eq!((tokens(&row), row["completion"].as_str()), (vec![first], Some("")));
}

#[test]
fn characters_and_stop_texts_may_span_tokens() {
    let folder = Folder::with_models();
    let pieces = ["<unk>", "<s>", "▁a", "b", "▁", "<0xE2>", "<0x82>", "<0xAC>", "<0xFF>", "a"];
    let decoders = json!([
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
    ]);
    let vocabulary = Map::from_iter(pieces.iter().zip(0..).map(|(piece, id)| (piece.to_string(), json!(id))));
    folder.configure(
        "tokenizer.json",
        "model",
        json!({ "type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>" }),
    );
    folder.configure("tokenizer.json", "decoder", json!({ "type": "Sequence", "decoders": decoders }));
    let options = ["single_word", "lstrip", "rstrip", "normalized"].map(|key| (key.to_owned(), json!(false)));
    let mut start = json!({ "id": 1, "content": "<s>", "special": true });
    start.as_object_mut().unwrap().extend(options);
    folder.configure("tokenizer.json", "added_tokens", json!([start]));
    let tokenizer = folder.model().tokenizer().unwrap();
    assert_eq!(["<s>", "b", "c"].map(|text| tokenizer.special_token(text)), [Some(1), None, None]);

    let decoded = |ids: &[u32], stops: &[&str]| {
        let decoder = DecodeStream::new(&tokenizer, &[1, 3]).unwrap();
        let mut decoder = stops.iter().fold(decoder, |decoder, stop| decoder.stop_at(stop).unwrap());
        let pieces = Vec::from_iter(ids.iter().map(|&id| decoder.push(id).unwrap()));
        format!("{}|{}", pieces.join("|"), decoder.finish().unwrap())
    };
    assert_eq!(decoded(&[2, 5, 6, 7, 1, 4, 2, 99], &[]), " a|||€|| | a||");
    assert_eq!(decoded(&[3, 5], &[]), "b||\u{fffd}");
    assert_eq!(decoded(&[5, 6, 7, 8, 3], &[]), "||€||\u{fffd}b|");
    assert_eq!(decoded(&[2, 2, 3, 3], &["ab"]), " |a |||");
    assert_eq!(decoded(&[2, 3, 2], &["a€", "bb"]), " |a|b |a");
    assert_eq!(decoded(&[2, 5, 6, 7, 3], &["€", "a€"]), " |||||");
}

#[test]
fn chat_templates_are_found_and_start_the_prompt_once() {
    let folder = Folder::with_models();
    folder.refuses("generate llama --chat --prompt good", &[], "the model has no chat template");
    let around = json!({ "type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["é", 10] });
    folder.configure("tokenizer.json", "post_processor", around);
    folder.configure("special_tokens_map.json", "bos_token", json!({ "content": "é" }));
    let template = "{{ bos_token }}{% for it in messages %} {{ it.content }},{% endfor %}";
    let named = json!([{ "name": "tools", "template": "bad" }, { "name": "default", "template": template }]);
    for templates in [json!(template), named] {
        folder.configure("tokenizer_config.json", "chat_template", templates);
        let [chat, summary] =
            folder.call(&format!("generate llama {SAMPLED} --chat --system very --prompt good"), &[], 0);
        let [plain, plain_summary] = folder.call(&format!("generate llama {SAMPLED} --prompt very,good,"), &[], 0);
        assert_eq!(chat, plain);
        let messages = json!([{ "role": "system", "content": "very" }, { "role": "user", "content": "good" }]);
        folder.write("chat.jsonl", &json!({ "messages": messages }).to_string());
        folder.call(
            &format!("generate llama {SAMPLED} --chat --data chat.jsonl --text messages --out out.jsonl"),
            &[],
            0,
        );
        let row: Json = fs::read_to_string(folder.path("out.jsonl")).unwrap().parse().unwrap();
        assert_eq!(row["completion"], chat.trim_end_matches('\n'));
        assert!([summary, plain_summary].iter().all(|it| it.starts_with("5 prompt tokens")));
        let generator = TextGenerator::new(folder.model()).unwrap();
        let reply = generator.chat(
            &[Message::system("very"), Message::user("good")],
            &GenerateOptions::new(8).sampling(Sampling::with_temperature(3.0)),
        );
        assert_eq!(reply.unwrap().text + "\n", chat);
    }
    assert_eq!(
        folder.rendered("  {% if true %}\r\n{{ messages[1].content.strip() }}\n  {% endif %}\n").unwrap(),
        "Hi\n"
    );
}

#[test]
fn files_past_their_limits_are_refused() {
    let refusal = |file: &str, contents: String| {
        let folder = Folder::with_models();
        folder.write(&format!("llama/{file}"), &contents);
        let [_, error] = folder.call("generate llama --chat --prompt good", &[], 1);
        error
    };
    let changed = |mut json: Json, pointer: &str, value: Json| {
        *json.pointer_mut(pointer).unwrap() = value;
        json.to_string()
    };
    let config = |pointer, value| changed(tiny::config("llama", "LlamaForCausalLM"), pointer, value);
    let cases = [
        ("config.json", " ".repeat((64 << 20) + 1), "more than 64 MiB"),
        ("tokenizer.json", " ".repeat((64 << 20) + 1), "more than 64 MiB"),
        ("config.json", format!("{{\"a\": {}", "[".repeat(100_000)), "recursion limit"),
        ("tokenizer.json", format!("{{\"a\": {}", "[".repeat(100_000)), "recursion limit"),
        ("config.json", config("/num_hidden_layers", json!(1025)), "more than 1024 layers"),
        ("config.json", config("/vocab_size", json!(1u64 << 32)), "`vocab_size` must be"),
        ("chat_template.jinja", "x".repeat((1 << 20) + 1), "more than 1 MiB"),
        ("chat_template.jinja", format!("{{{{ {} }}}}", "(".repeat(100_000)), "not valid"),
    ];
    for (file, contents, cause) in cases {
        let error = refusal(file, contents);
        assert!(error.contains(cause), "{file}: {error}");
    }

    let folder = Folder::with_models();
    for (id, is_read) in [((1 << 22) - 1, true), (1 << 22, false)] {
        folder.write("llama/tokenizer.json", &changed(tiny::tokenizer(false), "/model/vocab/bad", json!(id)));
        match folder.model().tokenizer() {
            Ok(tokenizer) => assert!(is_read && tokenizer.encode("bad").unwrap().ids == [id]),
            Err(error) => assert!(!is_read && error.to_string().contains("the limit is 4194303"), "{error}"),
        }
    }
}

#[test]
fn a_panic_of_the_tokenizer_is_an_error() {
    let folder = Folder::with_models();
    folder.configure("tokenizer.json", "decoder", json!({ "type": "Strip", "content": ",", "start": 1, "stop": 2 }));
    let error = folder.model().tokenizer().unwrap().decode(&[11]).unwrap_err();
    assert!(error.to_string().contains("do not fit each other"), "{error}");
}

#[test]
fn templates_that_fail_or_never_end_are_errors() {
    let folder = Folder::with_models();
    let doubled = |value: &str, then: &str| {
        let start = "{% set ns = namespace(x='ab') %}{% for _ in range(60) %}";
        format!("{start}{{% set ns.x = {value} %}}{{% endfor %}}{{{{ {then} }}}}")
    };
    let cases = [
        ("{% for %}".to_owned(), "the chat template is not valid"),
        ("{{ raise_exception('No system role') }}".to_owned(), "No system role"),
        ("{{ strftime_now('%Q') }}".to_owned(), "is no format of a date"),
        ("{% include 'config.json' %}".to_owned(), "the chat template is not valid"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(), "recursion"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}".to_owned(), "too much time"),
        (doubled("ns.x ~ ns.x", "1"), "too much time"),
        (doubled("[ns.x, ns.x]", "ns.x | tojson"), "too much time"),
    ];
    for (template, cause) in cases {
        let error = folder.rendered(&template).unwrap_err();
        assert!(error.contains(cause), "{template}: {error}");
    }
    let nested = "{% set ns = namespace(x=1) %}{% for _ in range(99999) %}{% set ns.x = [[[[ns.x]]]] %}{% endfor %}";
    assert!(folder.rendered(nested).unwrap_err().contains("too much time"));
    // Only the deadline ends this one, so it gets a process of its own.
    folder.write("llama/chat_template.jinja", &doubled("[ns.x, ns.x]", "ns.x"));
    folder.refuses("generate llama --chat --prompt good", &[], "too much time");
}

#[test]
fn a_chat_is_learnt_in_the_form_in_which_it_is_asked() {
    let folder = Folder::with_models();
    folder.write("pairs.csv", "text,then\ngood film,very bad book\nbook,good good\n");
    let train = "train llama --task generate --chat --data pairs.csv --epochs 60 --lr 0.02 --out tuned --text text";
    folder.refuses(train, &["then"], "no chat template");
    folder.write("llama/chat_template.jinja", "é {{ messages[0].content }} ,");
    folder.refuses(train, &[], "needs two columns");
    folder.call(train, &["then"], 0);
    let rows = folder.rows("tuned --chat");
    assert_eq!([&rows[0]["completion"], &rows[3]["completion"]], [" very bad book", " good good"]);
    folder.refuses("generate tuned --chat --prompt", &[r#"[{"role": "user", "contents": "good"}]"#], "`content`");
}

#[test]
fn the_library_stops_at_texts_and_tells_the_kinds_of_mistakes_apart() {
    let folder = Folder::with_models();
    let generator = TextGenerator::new(folder.model()).unwrap().with_threads(1);
    let options = GenerateOptions::new(8).sampling(Sampling::with_temperature(3.0));
    let whole = generator.complete("good film", &options).unwrap();
    let stop = &whole.text[whole.text.rfind(' ').unwrap()..];
    let stopped = generator.complete("good film", &options.clone().stop_at(stop)).unwrap();
    assert_eq!(
        (&*stopped.text, stopped.finish_reason),
        (whole.text.split(stop).next().unwrap(), FinishReason::StopText)
    );

    let classify = |labels: &[&str]| TaskConfig::new(Task::Classify(labels.iter().map(|&it| it.into()).collect()));
    let kinds = [
        (generator.complete("", &options).err(), ErrorKind::Feed),
        (generator.chat(&[Message::user("good")], &options).err(), ErrorKind::Config),
        (folder.model().with_adapters(folder.path("absent")).err(), ErrorKind::Io),
        (folder.model().for_task(&classify(&[])).err(), ErrorKind::Config),
        (folder.model().for_task(&classify(&["a", "a"])).err(), ErrorKind::Config),
        (folder.model().for_task(&classify(&["a", "b"]).dropout(10.0)).err(), ErrorKind::Config),
    ];
    kinds.into_iter().for_each(|(error, kind)| assert_eq!(error.as_ref().map(Error::kind), Some(kind), "{error:?}"));

    // A converted model still knows its base, which a folder of adapters names.
    let mut model = folder.model();
    assert!(model.convert(&Conversion::new(Precision::Int8)).unwrap().converted().count() > 0);
    model.for_task(&TaskConfig::new(Task::Generate).lora(2)).unwrap().save_folder(folder.path("tuned")).unwrap();
    assert!(fs::read_to_string(folder.path("tuned/adapter_config.json")).unwrap().contains("llama"));
}

#[test]
fn adapters_apply_in_every_form() {
    let folder = Folder::with_models();
    folder.write("pairs.csv", "text,then\ngood film, very bad book\nbook, good good\n");
    let train = "train llama --task generate --lora 8 --data pairs.csv --text text then --epochs 60 --lr 0.02";
    for out in ["tuned", "tuned.rill", "narrow.rill --precision int8"] {
        folder.call(&format!("{train} --out {out}"), &[], 0);
    }
    folder.call("convert llama int8.rill --precision int8", &[], 0);
    let learnt = |options: &str| {
        let rows = folder.rows(options);
        rows[0]["completion"] == " very bad book" && rows[3]["completion"] == " good good"
    };
    assert!(!learnt("llama") && !learnt("int8.rill"));
    for options in ["tuned", "tuned.rill", "narrow.rill", "tuned --precision int8 --kv-cache f16 --beams 2"] {
        assert!(learnt(options), "{options}");
    }
    folder.refuses("generate tuned --adapter tuned --prompt good", &[], "has adapters already");
    // The adapters go on the model that is given, and not on the one that they name.
    fs::rename(folder.path("llama"), folder.path("moved")).unwrap();
    for model in ["moved", "int8.rill"] {
        for adapter in ["tuned", "tuned.rill", "narrow.rill"] {
            assert!(learnt(&format!("{model} --adapter {adapter}")), "{model} with {adapter}");
        }
    }
    folder.refuses("generate tuned.rill --adapter tuned --prompt good", &[], "has adapters already");
    folder.refuses("generate moved --adapter int8.rill --prompt good", &[], "this model has no adapters");
    folder.refuses("generate moved --adapter bert --prompt good", &[], "there is no adapter_config.json");
    folder.refuses("generate moved --adapter missing --prompt good", &[], "no such folder or file");
    folder.refuses("generate moved --adapter pairs.csv --prompt good", &[], "adapters are in a folder");
    folder.refuses("generate bert --adapter tuned --prompt good", &[], "tuned: ");
}

#[test]
fn mistakes_are_named() {
    let folder = Folder::with_models();
    folder.refuses("generate llama --prompt", &[""], "the prompt is empty");
    folder.refuses("generate llama --prompt", &[" "], "the prompt has no tokens");
    folder.refuses("generate llama --prompt", &[&"good ".repeat(13)], "13 tokens, but the model has only 12 positions");
    folder.refuses("generate bert --prompt good", &[], "this is no language model");
    folder.refuses("generate model.rill --prompt good", &[], "this is no text model");
    folder.refuses("generate llama --prompt good --temperature -1", &[], "the temperature must");
    folder.refuses("generate llama --prompt good --temperature 1 --top-p 2", &[], "top-p must");
    folder.refuses("generate llama --prompt good --temperature 1 --beams 2", &[], "--beams draws nothing");
    for usage in
        ["llama", "llama --prompt a --data prompts.csv", "llama --data prompts.csv", "llama --prompt a --system b"]
    {
        folder.call(&format!("generate {usage}"), &[], 2);
    }

    folder.write("in.jsonl", "{\"text\": \"good\"}\n{\"text\": \"\"}\n");
    folder.write("out.jsonl", "earlier");
    let line = "generate llama --data in.jsonl --text text --out";
    folder.refuses(line, &["out.jsonl"], "in.jsonl: line 2: column `text`: the prompt is empty");
    assert_eq!(fs::read_to_string(folder.path("out.jsonl")).unwrap(), "earlier");
    folder.refuses(line, &["in.jsonl"], "it would overwrite in.jsonl");
    folder.refuses(line, &["out.csv"], "completions are written as .jsonl");
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let folder = Folder::with_models();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = folder.command("generate llama --prompt good --ignore-eos");
    command.stdout(Stdio::from(writer));
    assert_eq!(folder.printed(command, 0), ["", ""]);
}

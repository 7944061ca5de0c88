//! Each parser of the files of a text model, from bytes through to a result. The fuzzers use them too.

use std::fs;
use std::path::Path;

use rillgraph::formats::Model;
use rillgraph::{Executor, Program, Result, Scope};
use rillgraph_text::{DecodeStream, GenerateOptions, Message, Task, TextGenerator, TextModel, feeds};
use serde_json::{Map, Value as Json};

use crate::tiny;

/// The files that [`config`] writes. Adapters have a folder of their own, so that they never lead to a base model elsewhere.
const FILES: [&str; 11] = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.txt",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "model.safetensors.index.json",
    "adapters/adapter_config.json",
];
const TEXT: &str = "Very good films, é 字 <s>  12\n";

/// From an object with the contents of a folder's files of settings. Its weights are those of a tiny Llama if the object has
/// the key `llama`, and else of a tiny BERT.
pub fn config(form: &[u8]) -> Result<()> {
    let files: Map<String, Json> = serde_json::from_slice(form).unwrap_or_default();
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let write_model = if files.contains_key("llama") { tiny::write_llama } else { tiny::write_bert };
    write_model(folder.path());
    if files.contains_key("adapters/adapter_config.json") {
        write_adapters(folder.path())?;
    }
    if files.contains_key("vocab.txt") {
        fs::remove_file(path("tokenizer.json")).unwrap();
    }
    if files.contains_key("model.safetensors.index.json") {
        fs::rename(path("model.safetensors"), path("shard.safetensors")).unwrap();
    }
    for (name, contents) in files.iter().filter(|(name, _)| FILES.contains(&name.as_str())) {
        fs::create_dir_all(path(name).parent().unwrap()).unwrap();
        fs::write(path(name), contents.as_str().map_or_else(|| contents.to_string(), str::to_owned)).unwrap();
    }

    let mut model = TextModel::load(folder.path())?;
    if path("adapters").exists() {
        model = model.with_adapters(path("adapters"))?;
    }
    if *model.task() == Task::Generate {
        return TextGenerator::new(model)?.complete("good film", &GenerateOptions::new(2)).map(drop);
    }
    let Model { program, scope, .. } = model.model();
    let feeds = feeds(program, &[model.tokenizer()?.encode(TEXT)?])?;
    let mut executor = Executor::new().with_threads(1).with_memory_limit(1 << 22).with_scope(scope.clone());
    executor.run(program, feeds.iter(), [model.task().output()]).map(drop)
}

/// Writes untrained adapters for the model in `folder`.
fn write_adapters(folder: &Path) -> Result<()> {
    let base = TextModel::load(folder)?;
    let config = rillgraph_text::TaskConfig::new(base.task().clone()).lora(2);
    let mut model = base.for_task(&config)?.into_model();
    let mut executor = Executor::new().with_threads(1);
    executor.run(&model.program.startup(), rillgraph::NO_FEEDS, rillgraph::NO_FETCHES)?;
    model.scope = executor.scope().clone();
    TextModel::from_model(model)?.save_folder(folder.join("adapters"))
}

/// A model that computes nothing, with one file in its metadata.
fn model_with(name: &str, contents: &[u8]) -> Result<TextModel> {
    let mut program = Program::new();
    program.guard(|g| _ = g.input("input_ids", "i64[texts/tokens]").unsqueeze(1).named("logits"))?;
    let mut model = Model::new(&program, &Scope::new());
    model.metadata.insert("text.task".to_owned(), r#"{"name": "generate"}"#.to_owned());
    model.metadata.insert(format!("text.{name}"), String::from_utf8_lossy(contents).into_owned());
    TextModel::from_model(model)
}

/// From a `tokenizer.json`.
pub fn tokenizer(file: &[u8]) -> Result<()> {
    let tokenizer = model_with("tokenizer.json", file)?.tokenizer()?.with_max_length(9)?;
    tokenizer.encode_pair(TEXT, "bad")?;
    tokenizer.encode_pieces(TEXT.split_inclusive(' '))?;
    tokenizer.special_token("<s>");
    let mut decoder = DecodeStream::new(&tokenizer, &tokenizer.encode_prompt(TEXT)?)?;
    (0..20).chain([u32::MAX]).try_for_each(|id| decoder.push(id).map(drop))?;
    decoder.finish().map(drop)
}

/// From a `chat_template.jinja`.
pub fn template(file: &[u8]) -> Result<()> {
    let messages = [Message::system("Be brief."), Message::user(TEXT), Message::assistant(""), Message::user("Why?")];
    model_with("chat_template.jinja", file)?.chat_template()?.render(&messages).map(drop)
}

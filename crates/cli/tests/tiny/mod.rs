//! Tiny text models in Hugging Face's layout, with a tokenizer of whole words.

use std::fs;
use std::path::Path;

use rillgraph::formats::save_tensors;
use rillgraph::{Scope, Tensor};
use serde_json::{Map, Value as Json, json};

pub(crate) const WORDS: [&str; 12] =
    ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "book", "very", "##s", "é", ","];
pub(crate) const WIDTH: usize = 32;
pub(crate) const POSITIONS: usize = 12;

pub(crate) fn tokenizer(has_special_tokens: bool) -> Json {
    let vocabulary = Map::from_iter(WORDS.iter().zip(0..).map(|(word, id)| (word.to_string(), json!(id))));
    let special = json!({ "type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2] });
    json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": has_special_tokens.then_some(special),
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    })
}

fn write(folder: &Path, config: Json, tokenizer: Json, shapes: Vec<(String, Vec<usize>)>) {
    let mut state = 1u32;
    let mut draw = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as f32 / (1 << 24) as f32 - 0.5
    };
    let weights = shapes.into_iter().map(|(name, shape)| {
        let is_gain = name.ends_with(".weight") && shape.len() == 1;
        let numbers = Vec::from_iter((0..shape.iter().product()).map(|_| f32::from(is_gain) + 0.4 * draw()));
        (name, Tensor::new(shape, numbers).unwrap())
    });
    fs::create_dir_all(folder).unwrap();
    save_tensors(folder.join("model.safetensors"), &Scope::from_iter(weights)).unwrap();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
}

pub(crate) fn config(model_type: &str, class: &str) -> Json {
    json!({
        "model_type": model_type,
        "architectures": [class],
        "vocab_size": WORDS.len(),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": POSITIONS,
        "tie_word_embeddings": true,
        "eos_token_id": 3,
    })
}

pub(crate) fn write_bert(folder: &Path) {
    let tables = [("word", WORDS.len()), ("position", POSITIONS), ("token_type", 2)];
    let mut shapes =
        Vec::from(tables.map(|(name, rows)| (format!("embeddings.{name}_embeddings.weight"), vec![rows, WIDTH])));
    let dense = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"];
    let in_layer = dense.into_iter().chain([
        "intermediate.dense",
        "output.dense",
        "attention.output.LayerNorm",
        "output.LayerNorm",
    ]);
    for name in in_layer.map(|name| format!("encoder.layer.0.{name}")).chain(["embeddings.LayerNorm".to_owned()]) {
        shapes.push((format!("{name}.weight"), vec![WIDTH; if name.ends_with("Norm") { 1 } else { 2 }]));
        shapes.push((format!("{name}.bias"), vec![WIDTH]));
    }
    write(folder, config("bert", "BertModel"), tokenizer(true), shapes);
}

pub(crate) fn write_llama(folder: &Path) {
    let attention = ["q", "k", "v", "o"].map(|name| format!("layers.0.self_attn.{name}_proj"));
    let matrices = attention.into_iter().chain(["gate", "up", "down"].map(|name| format!("layers.0.mlp.{name}_proj")));
    let gains = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
        .map(|name| (name.to_owned(), vec![WIDTH]));
    let shapes = matrices
        .map(|name| (name, vec![WIDTH; 2]))
        .chain(gains)
        .chain([("embed_tokens".to_owned(), vec![WORDS.len(), WIDTH])]);
    let shapes = shapes.map(|(name, shape)| (format!("model.{name}.weight"), shape)).collect();
    write(folder, config("llama", "LlamaForCausalLM"), tokenizer(false), shapes);
}

//! Files of text models with random changes. Each must be read or refused, and never panic.
//!
//! With `RILLGRAPH_CORPUS=FOLDER`, the unchanged ones are left there for the fuzzers to start from.

#![cfg(feature = "text")]

#[path = "../../../../tests/core/mutations/check.rs"]
mod check;
#[path = "../../../../tests/core/mutations/edit.rs"]
#[allow(dead_code, unreachable_pub, reason = "other tests and the fuzzers use it too")]
mod edit;
#[allow(unreachable_pub, reason = "the fuzzers are another crate")]
mod text_targets;
#[path = "../tiny/mod.rs"]
mod tiny;

use serde_json::{Map, Value as Json, json};

use self::check::check;

/// Checks that each seed is read as it is, and then checks its mutations.
fn check_valid(name: &str, target: check::Target, edit: edit::Edit, count: usize, seeds: Vec<String>) {
    seeds.iter().for_each(|seed| target(seed.as_bytes()).unwrap_or_else(|error| panic!("{seed}: {error}")));
    check(name, target, edit, count, seeds.into_iter().map(String::into_bytes).collect());
}

fn extended(mut object: Json, more: Json) -> Json {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

#[test]
fn configs() {
    let bert = extended(tiny::config("bert", "BertModel"), json!({ "hidden_act": "gelu", "layer_norm_eps": 1e-12 }));
    let scaling = json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8,
    });
    let llama = json!({ "rope_scaling": scaling, "rope_theta": 100, "num_key_value_heads": 2, "head_dim": 16 });
    let llama = extended(tiny::config("llama", "LlamaForCausalLM"), llama);
    let module = |name, path| json!({ "type": format!("sentence_transformers.models.{name}"), "path": path });
    let seeds = [
        json!({
            "config.json": bert,
            "modules.json": [module("Transformer", ""), module("Pooling", "1_Pooling"), module("Normalize", "2_Normalize")],
            "1_Pooling/config.json": { "pooling_mode_mean_tokens": true, "pooling_mode_cls_token": false },
            "sentence_bert_config.json": { "max_seq_length": 8, "do_lower_case": true },
            "config_sentence_transformers.json": { "prompts": { "a": "very " }, "default_prompt_name": "a", "truncate_dim": 8 },
        }),
        json!({
            "config.json": bert,
            "vocab.txt": tiny::WORDS.join("\n"),
            "tokenizer_config.json": {
                "model_max_length": 10, "do_lower_case": true, "truncation_side": "left",
                "added_tokens_decoder": { "0": { "content": "[PAD]", "special": true } },
            },
            "model.safetensors.index.json": { "weight_map": { "any": "shard.safetensors" } },
        }),
        json!({
            "llama": true,
            "config.json": llama,
            "generation_config.json": { "eos_token_id": [3, 4] },
            "special_tokens_map.json": { "eos_token": { "content": "[SEP]" } },
        }),
        json!({
            "llama": true,
            "adapters/adapter_config.json": {
                "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4, "use_rslora": false,
                "target_modules": ["q_proj", "v_proj"],
            },
        }),
    ];
    check_valid("config", text_targets::config, edit::json, 120, seeds.map(|seed| seed.to_string()).into());
}

#[test]
fn tokenizers() {
    let numbered = |tokens: &[String]| Map::from_iter(tokens.iter().cloned().zip((0..).map(Json::from)));
    let tokens = ["<unk>", "<s>", "▁", "g", "o", "d", "a", "oo", "goo", "good"].map(str::to_owned);
    let start = json!({
        "id": 1, "content": "<s>", "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": true,
    });
    let piece = |kind: &str, id: &str, type_id: u32| json!({ kind: { "id": id, "type_id": type_id } });
    let template = json!({
        "type": "TemplateProcessing",
        "single": [piece("SpecialToken", "<s>", 0), piece("Sequence", "A", 0)],
        "pair": [piece("SpecialToken", "<s>", 0), piece("Sequence", "A", 0), piece("Sequence", "B", 1)],
        "special_tokens": { "<s>": { "id": "<s>", "ids": [1], "tokens": ["<s>"] } },
    });
    let metaspace = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true });
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false });
    let split = json!({ "type": "Split", "pattern": { "Regex": r"\s+(?!\S)| ?\p{L}+" }, "behavior": "Isolated", "invert": false });
    let replace = json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " });
    let strip = json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 });
    // A byte-level vocabulary has a character for each byte.
    let bytes = (33..127).chain(161..173).chain(174..324).filter_map(char::from_u32).map(String::from);
    let byte_tokens = Vec::from_iter(tokens.iter().filter(|token| token.len() > 1).cloned().chain(bytes));
    let bpe = |tokens: &[String]| {
        let merges = [["o", "o"], ["g", "oo"], ["goo", "d"]];
        json!({ "type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "vocab": numbered(tokens), "merges": merges })
    };
    let scored = Vec::from_iter(tokens.iter().map(|token| json!([token, -1.5])));
    let seeds = [
        extended(tiny::tokenizer(true), json!({ "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true } })),
        json!({
            "pre_tokenizer": { "type": "Sequence", "pretokenizers": [split, byte_level] },
            "decoder": byte_level,
            "model": bpe(&byte_tokens),
        }),
        json!({
            "normalizer": { "type": "Sequence", "normalizers": [{ "type": "NFKC" }, { "type": "Prepend", "prepend": "▁" }] },
            "post_processor": template,
            "decoder": { "type": "Sequence", "decoders": [replace, { "type": "ByteFallback" }, { "type": "Fuse" }, strip] },
            "model": bpe(&tokens),
        }),
        json!({
            "pre_tokenizer": metaspace,
            "post_processor": template,
            "decoder": metaspace,
            "model": { "type": "Unigram", "unk_id": 0, "byte_fallback": false, "vocab": scored },
        }),
    ];
    let seeds = seeds.map(|seed| extended(json!({ "version": "1.0", "added_tokens": [start] }), seed).to_string());
    check_valid("tokenizer", text_targets::tokenizer, edit::json, 600, seeds.into());
}

#[test]
fn templates() {
    let seeds = [
        "{% for it in messages %}\n{{ '<' + it['role'] + '>' ~ it.content | trim }}\n{% endfor %}\n\
         {% if add_generation_prompt %}assistant{% else %}{{ raise_exception('no') }}{% endif %}",
        "{% set ns = namespace(last=-1, all=[]) %}\n{% for it in messages[::-1] %}\n\
         {% if it.role == 'user' and loop.index0 % 2 == 0 %}{% set ns.last = loop.index %}{% continue %}{% endif %}\n\
         {% set ns.all = ns.all + [it.content.split(' ')[-1].lstrip()] %}\n{% endfor %}\n{{ ns.all | tojson(indent=2) }}",
        "{% macro turn(it, width=3) %}{% generation %}{{ it.content[1:width] * 2 }}{% endgeneration %}{% endmacro %}\n\
         {{ strftime_now('%d %b %Y') }}\n{% for it in messages | selectattr('role', 'ne', 'system') %}{{ turn(it) }}{% endfor %}",
    ];
    check_valid("template", text_targets::template, edit::text, 600, seeds.map(str::to_owned).into());
}

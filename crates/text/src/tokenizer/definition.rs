//! The definition of a folder's tokenizer, as `transformers` would put it together.
//!
//! That is `tokenizer.json`, with some settings of `tokenizer_config.json` in place of its own. Older BERT models have only
//! their vocabulary.

use anyhow::{Context, Result};
use serde_json::{Map, Value as Json, json};

use crate::files::{Folder, Settings};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
const VOCABULARY: &str = "vocab.txt";

/// The text of a `tokenizer.json` that needs no other file, or None if the folder has no tokenizer. `settings` are those of
/// `tokenizer_config.json`.
pub(crate) fn read_definition(folder: &Folder, settings: &Settings) -> Result<Option<String>> {
    settings.require_off(&["auto_map"])?;
    let mut definition = match folder.text(TOKENIZER)? {
        Some(text) => Settings::parse(TOKENIZER, Some(&text))?.values.into(),
        None => match folder.text(VOCABULARY)? {
            Some(words) => word_piece(&words, settings)?,
            None => return Ok(None),
        },
    };
    let is_generic = settings
        .text("tokenizer_class")?
        .is_some_and(|class| class.starts_with("PreTrained") || class.ends_with("Backend"));
    let overrides = [
        ("normalizer", "BertNormalizer", "lowercase", "do_lower_case"),
        ("normalizer", "BertNormalizer", "strip_accents", "strip_accents"),
        ("normalizer", "BertNormalizer", "handle_chinese_chars", "tokenize_chinese_chars"),
        ("pre_tokenizer", "ByteLevel", "add_prefix_space", "add_prefix_space"),
    ];
    for (stage, kind, field, key) in overrides {
        if definition[stage]["type"] == kind && settings.get(key).is_some() && !is_generic {
            definition[stage][field] = settings.flag(key, false)?.into();
        }
    }
    add_tokens(&mut definition, settings)?;
    Ok(Some(definition.to_string()))
}

/// Adds the tokens that only the settings list.
fn add_tokens(definition: &mut Json, settings: &Settings) -> Result<()> {
    let mut added = definition["added_tokens"].as_array().cloned().unwrap_or_default();
    let listed = settings.nested("added_tokens_decoder")?;
    for key in listed.values.keys() {
        let token = listed.nested(key)?;
        let (id, content) = key
            .parse::<u32>()
            .ok()
            .zip(token.text("content")?)
            .context("an added token needs an id and a `content`")?;
        if added.iter().all(|known| known["content"] != content) {
            added.push(added_token(id, content, &token)?);
        }
    }
    definition["added_tokens"] = added.into();
    Ok(())
}

fn added_token(id: u32, content: &str, options: &Settings) -> Result<Json> {
    let is_special = options.flag("special", true)?;
    let mut token = json!({ "id": id, "content": content, "special": is_special, "normalized": options.flag("normalized", !is_special)? });
    for key in ["single_word", "lstrip", "rstrip"] {
        token[key] = options.flag(key, false)?.into();
    }
    Ok(token)
}

/// BERT's tokenizer, for a vocabulary with a token on each line.
fn word_piece(words: &str, settings: &Settings) -> Result<Json> {
    // Tokenizers for Japanese and others have a vocabulary of this name too, but find words in their own ways.
    let class = settings.text("tokenizer_class")?.unwrap_or("BertTokenizer").trim_end_matches("Fast");
    if !["BertTokenizer", "DistilBertTokenizer"].contains(&class) {
        return settings.refuse("tokenizer_class");
    }
    settings.require("do_basic_tokenize", true)?;
    settings.require_off(&["never_split"])?;
    let vocabulary = Map::from_iter(words.lines().zip(0u32..).map(|(word, id)| (word.to_owned(), id.into())));
    let special = |role: &str| {
        let named = settings.token(&format!("{role}_token"));
        let token = named.map_or_else(|| format!("[{}]", role.to_uppercase()), str::to_owned);
        let id = vocabulary.get(&token).and_then(Json::as_u64).with_context(|| format!("{VOCABULARY} lacks {token}"));
        id.map(|id| (token, id as u32))
    };
    let added = ["pad", "unk", "cls", "sep", "mask"].into_iter().filter_map(|role| special(role).ok());
    Ok(json!({
        "version": "1.0",
        "added_tokens": added.map(|(token, id)| added_token(id, &token, &Settings::default())).collect::<Result<Vec<_>>>()?,
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": true,
            "strip_accents": null,
            "lowercase": true,
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "sep": special("sep")?, "cls": special("cls")? },
        "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
        "model": {
            "type": "WordPiece",
            "unk_token": special("unk")?.0,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }))
}

//! The small files that describe a model. They are kept in its metadata, so that one `.rill` file has them too.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::bufread::{GzDecoder, GzEncoder};
use rillgraph::Pool;

use crate::architecture::{Architecture, MODULES, Modules, POOLING, Pooling};
use crate::files::{Folder, MOST_TEXT, Settings};
use crate::tokenizer::{Preparation, TOKENIZER, Tokenizer, read_definition};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TRANSFORMER_MODULE: &str = "sentence_bert_config.json";
const SENTENCE_MODEL: &str = "config_sentence_transformers.json";

/// The files of the tokenizer, and others that `transformers` keeps beside the weights.
pub(crate) const COMPANION_FILES: [&str; 5] =
    [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, GENERATION_CONFIG];
/// The files of sentence-transformers.
pub(crate) const SENTENCE_FILES: [&str; 4] = [MODULES, POOLING, TRANSFORMER_MODULE, SENTENCE_MODEL];

/// The start of all keys of the metadata that this crate uses. A file's name follows it.
pub(crate) const PREFIX: &str = "text.";
/// Entries that are no files: the task, and a mark on a model that was imported from ONNX.
pub(crate) const TASK: &str = "task";
pub(crate) const IMPORTED: &str = "imported";

pub(crate) type Metadata = BTreeMap<String, String>;

pub(crate) fn insert(metadata: &mut Metadata, name: &str, text: String) {
    metadata.insert(format!("{PREFIX}{name}"), text);
}

/// The metadata with the files of a folder.
pub(crate) fn read(folder: &Folder) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    read_into(&mut metadata, folder)?;
    ensure!(
        Description(&metadata).text(TOKENIZER).is_some(),
        "there is no {TOKENIZER}; `save_pretrained` of its tokenizer writes one"
    );
    Ok(metadata)
}

/// Adds the files that a folder has, in place of any of their names.
pub(crate) fn read_into(metadata: &mut Metadata, folder: &Folder) -> Result<()> {
    let names = [CONFIG].into_iter().chain(COMPANION_FILES).chain(SENTENCE_FILES);
    let mut files = BTreeMap::new();
    for name in names.filter(|name| ![TOKENIZER, POOLING].contains(name)) {
        files.extend(folder.text(name)?.map(|text| (name, text)));
    }
    let settings = Settings::parse(TOKENIZER_CONFIG, files.get(TOKENIZER_CONFIG).map(String::as_str))?;
    files.extend(
        read_definition(folder, &settings)?.map(|text| compressed(&text).map(|text| (TOKENIZER, text))).transpose()?,
    );
    if let Some(own) = Modules::parse(files.get(MODULES).map(String::as_str))?.pooling_folder {
        let name = format!("{own}/{CONFIG}");
        files.insert(POOLING, folder.text(&name)?.with_context(|| format!("there is no {name}"))?);
    }
    files.into_iter().for_each(|(name, text)| insert(metadata, name, text));
    Ok(())
}

/// A text in gzip and then Base64. A tokenizer is megabytes of JSON, which would be a noticeable part of a small model's file.
fn compressed(text: &str) -> Result<String> {
    let mut bytes = Vec::new();
    GzEncoder::new(text.as_bytes(), Compression::fast()).read_to_end(&mut bytes)?;
    Ok(BASE64_STANDARD.encode(bytes))
}

fn decompressed(stored: &str) -> Result<String> {
    let mut text = String::new();
    GzDecoder::new(&BASE64_STANDARD.decode(stored)?[..]).take(MOST_TEXT + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MOST_TEXT, "it has more than {MOST_TEXT} bytes");
    Ok(text)
}

/// What a model's metadata says about it.
#[derive(Clone, Copy)]
pub(crate) struct Description<'a>(pub(crate) &'a Metadata);

impl<'a> Description<'a> {
    pub(crate) fn text(self, name: &str) -> Option<&'a str> {
        self.0.get(&format!("{PREFIX}{name}")).map(String::as_str)
    }

    /// The contents of a file. Unlike [`text`](Self::text), this undoes the compression of the tokenizer.
    pub(crate) fn file(self, name: &str) -> Result<Option<Cow<'a, str>>> {
        match self.text(name) {
            Some(stored) if name == TOKENIZER && !stored.starts_with('{') => {
                Ok(Some(decompressed(stored).with_context(|| format!("the model's {TOKENIZER} is damaged"))?.into()))
            }
            stored => Ok(stored.map(Cow::Borrowed)),
        }
    }

    pub(crate) fn settings(self, name: &str) -> Result<Settings> {
        Settings::parse(name, self.text(name))
    }

    pub(crate) fn architecture(self) -> Result<Architecture> {
        ensure!(self.text(IMPORTED).is_none(), "the model was imported from ONNX, so its architecture is not known");
        ensure!(self.text(CONFIG).is_some(), "there is no {CONFIG}");
        Architecture::new(&self.settings(CONFIG)?)
    }

    pub(crate) fn modules(self) -> Result<Modules> {
        Modules::parse(self.text(MODULES))
    }

    /// A model without settings of its own is pooled as sentence-transformers would pool it.
    pub(crate) fn pooling(self) -> Result<Pooling> {
        let config = self.settings(CONFIG)?;
        let is_causal = config.texts("architectures")?.unwrap_or_default().iter().any(|it| it.ends_with("ForCausalLM"));
        let default = if is_causal && self.text(POOLING).is_none() { Pool::Last } else { Pool::Average };
        let width = self.settings(SENTENCE_MODEL)?.optional_size("truncate_dim")?;
        Pooling::new(&self.modules()?, &self.settings(POOLING)?, width, default)
    }

    /// How many tokens a text may have, if that is known.
    pub(crate) fn positions(self) -> Result<Option<usize>> {
        let config = self.settings(CONFIG)?;
        Ok(match Architecture::new(&config) {
            Ok(architecture) => Some(architecture.positions()),
            Err(_) => config.optional_size("max_position_embeddings").unwrap_or_default(),
        })
    }

    /// The settings of sentence-transformers apply only to a model that `embeds`.
    pub(crate) fn tokenizer(self, embeds: bool) -> Result<Tokenizer> {
        let config = self.settings(CONFIG)?;
        let positions = self.positions()?;
        let preparation = if embeds { self.preparation()? } else { Preparation::default() };
        let json = self.file(TOKENIZER)?.context("the model has no tokenizer")?;
        Tokenizer::new(&json, &self.settings(TOKENIZER_CONFIG)?, &config, positions, preparation)
    }

    fn preparation(self) -> Result<Preparation> {
        let module = self.settings(TRANSFORMER_MODULE)?;
        module.require_off(&["model_args", "config_args", "tokenizer_args", "processing_kwargs", "query_expansion"])?;
        // With this, sentence-transformers puts each text into the chat template.
        module.nested("modality_config")?.require_off(&["message"])?;
        let model = self.settings(SENTENCE_MODEL)?;
        let prompts = model.nested("prompts")?;
        let prompt = match model.text("default_prompt_name")? {
            Some(name) => prompts.text(name)?.with_context(|| format!("{SENTENCE_MODEL} has no prompt `{name}`"))?,
            None => "",
        };
        if !prompt.is_empty() {
            self.settings(POOLING)?.require("include_prompt", true)?;
        }
        Ok(Preparation {
            prompt: prompt.to_owned(),
            is_lowercased: module.flag("do_lower_case", false)?,
            max_length: module.optional_size("max_seq_length")?,
        })
    }
}

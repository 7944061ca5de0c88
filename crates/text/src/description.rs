//! The small files that describe a model. They are kept in its metadata, so that one `.rill` file has them too.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use rillgraph::Pool;

use crate::architecture::{Architecture, MODULES, Modules, POOLING, Pooling};
use crate::files::{Folder, Settings};
use crate::tokenizer::{Preparation, Tokenizer};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const TRANSFORMER_MODULE: &str = "sentence_bert_config.json";
const SENTENCE_MODEL: &str = "config_sentence_transformers.json";

/// The files of the tokenizer, and others that `transformers` keeps beside the weights.
pub(crate) const COMPANION_FILES: [&str; 5] =
    [TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "chat_template.jinja", "generation_config.json"];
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
    let mut copy = |name: &str, source: &str| {
        let text = folder.text(source)?;
        text.iter().for_each(|text| insert(&mut metadata, name, text.clone()));
        anyhow::Ok(text)
    };
    for name in [CONFIG].into_iter().chain(COMPANION_FILES) {
        let text = copy(name, name)?;
        ensure!(
            text.is_some() || name != TOKENIZER,
            "there is no {TOKENIZER}; a fast tokenizer of `transformers` saves one"
        );
    }
    let modules = Modules::parse(copy(MODULES, MODULES)?.as_deref())?;
    copy(TRANSFORMER_MODULE, TRANSFORMER_MODULE)?;
    copy(SENTENCE_MODEL, SENTENCE_MODEL)?;
    if let Some(own) = &modules.pooling_folder {
        copy(POOLING, &format!("{own}/{CONFIG}"))?.with_context(|| format!("there is no {own}/{CONFIG}"))?;
    }
    Ok(metadata)
}

/// What a model's metadata says about it.
#[derive(Clone, Copy)]
pub(crate) struct Description<'a>(pub(crate) &'a Metadata);

impl<'a> Description<'a> {
    pub(crate) fn text(self, name: &str) -> Option<&'a str> {
        self.0.get(&format!("{PREFIX}{name}")).map(String::as_str)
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

    pub(crate) fn tokenizer(self) -> Result<Tokenizer> {
        let config = self.settings(CONFIG)?;
        let positions = match Architecture::new(&config) {
            Ok(architecture) => Some(architecture.positions()),
            Err(_) => config.optional_size("max_position_embeddings").unwrap_or_default(),
        };
        let json = self.text(TOKENIZER).context("the model has no tokenizer")?;
        Tokenizer::new(json, &self.settings(TOKENIZER_CONFIG)?, &config, positions, self.preparation()?)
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

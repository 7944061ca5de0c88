//! Writing a text model as a folder that `transformers`, sentence-transformers or PEFT loads.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rillgraph::ErrorKind;
use rillgraph::Scope;
use rillgraph::formats::save_tensors;
use serde_json::json;

use crate::architecture::{MODULES, OUTPUT_LAYER, POOLING};
use crate::description::{COMPANION_FILES, CONFIG, Metadata, PREFIX, SENTENCE_FILES, TRANSFORMER_MODULE};
use crate::error::reported;
use crate::files::{Folder, Settings, WEIGHTS, WEIGHTS_INDEX, write_file};
use crate::{HIDDEN_STATES, Task, TextModel, adapters};

/// The entries of the metadata that no other file of the folder has, as a JSON object.
const OWN_FILE: &str = "rillgraph.json";

/// The contents of a folder.
pub(crate) struct Contents {
    /// The name of the file of weights, and those.
    pub(crate) weights: (&'static str, Scope),
    /// The names and the contents of the other files.
    pub(crate) texts: Vec<(&'static str, String)>,
    pub(crate) own_metadata: Metadata,
}

impl TextModel {
    /// Writes a folder that `transformers` loads, and sentence-transformers too if the model embeds. Of a model with
    /// adapters, it writes only those and any head, for PEFT.
    ///
    /// Files of the same names are replaced, and others are left. It is an error if one of those others would change what
    /// the folder means, or if the model is imported from ONNX or narrowed.
    pub fn save_folder(&self, folder: impl AsRef<Path>) -> rillgraph::Result<()> {
        reported(ErrorKind::Config, || {
            let folder = folder.as_ref();
            let Contents { weights: (weights_file, weights), mut texts, own_metadata } = self.contents(folder)?;
            texts.push((OWN_FILE, format!("{:#}\n", json!(own_metadata))));
            std::fs::create_dir_all(folder).with_context(|| format!("cannot write {}", folder.display()))?;
            save_tensors(folder.join(weights_file), &weights)?;
            texts.iter().try_for_each(|(name, text)| write_file(&folder.join(name), text))
        })
    }

    /// Fails if [`save_folder`](Self::save_folder) would refuse the model or the folder. It writes nothing.
    #[doc(hidden)]
    pub fn check_folder(&self, folder: impl AsRef<Path>) -> rillgraph::Result<()> {
        reported(ErrorKind::Config, || self.contents(folder.as_ref()).map(drop))
    }

    fn contents(&self, folder: &Path) -> Result<Contents> {
        let description = self.description();
        let mut contents = match description.text(adapters::CONFIG) {
            Some(config) => adapters::contents(self, config)?,
            None => self.whole_contents()?,
        };
        for name in COMPANION_FILES {
            contents.texts.extend(description.file(name)?.map(|text| (name, text.into_owned())));
        }
        if self.task == Task::Embed {
            contents.texts.extend(self.sentence_files()?);
        }
        let others = self.model.metadata.iter().filter(|(key, _)| !key.starts_with(PREFIX));
        contents.own_metadata.extend(others.map(|(key, value)| (key.clone(), value.clone())));

        let meaningful =
            [CONFIG, WEIGHTS, WEIGHTS_INDEX, adapters::CONFIG].into_iter().chain(COMPANION_FILES).chain(SENTENCE_FILES);
        let is_written = |name: &str| name == contents.weights.0 || contents.texts.iter().any(|(own, _)| *own == name);
        let model_type = |text: Option<&str>| Settings::parse(CONFIG, text).ok()?.get("model_type").cloned();
        let earlier = std::fs::read_to_string(folder.join(CONFIG)).ok();
        let is_alike = earlier.is_none() || model_type(earlier.as_deref()) == model_type(description.text(CONFIG));
        match meaningful.into_iter().find(|name| !(is_alike && is_written(name)) && folder.join(name).exists()) {
            Some(name) => bail!("{} has the {name} of another kind of model; choose another folder", folder.display()),
            None => Ok(contents),
        }
    }

    fn whole_contents(&self) -> Result<Contents> {
        let description = self.description();
        let architecture = description.architecture().context("only a .rill file can hold this model")?;
        ensure!(self.is_plain(), "only a .rill file can hold narrow weights");
        let own = self.model.scope.iter().filter(|(name, _)| !self.model.program.is_training_state(name));
        let weights = own.map(|(name, tensor)| (architecture.name_for(&self.task, name), tensor.clone())).collect();

        let mut config = description.settings(CONFIG)?;
        config.values.insert("architectures".to_owned(), json!([architecture.class(&self.task)]));
        for key in ["dtype", "torch_dtype"] {
            config.values.entry(key).and_modify(|dtype| *dtype = json!("float32"));
        }
        self.task.write_labels(&mut config);
        if self.model.scope.get(OUTPUT_LAYER).is_ok() {
            config.values.insert("tie_word_embeddings".to_owned(), false.into());
        }
        let texts = vec![(CONFIG, config.to_text())];
        Ok(Contents { weights: (WEIGHTS, weights), texts, own_metadata: Metadata::new() })
    }

    /// The files of sentence-transformers, also for a model that has come without them.
    fn sentence_files(&self) -> Result<Vec<(&'static str, String)>> {
        let description = self.description();
        let width = self.model.program.type_of(HIDDEN_STATES)?.shape()[1].fixed().unwrap_or_default();
        let [modules, pooling] = [description.modules()?.to_text(), description.pooling()?.to_text(width)];
        let text = |name| match name {
            MODULES => Some(modules.as_str()),
            POOLING => description.text(name).or(Some(&pooling)),
            TRANSFORMER_MODULE => description.text(name).or(Some("{}\n")),
            _ => description.text(name),
        };
        Ok(SENTENCE_FILES.into_iter().filter_map(|name| Some((name, text(name)?.to_owned()))).collect())
    }
}

/// The entries that [`TextModel::save_folder`] has put into a file of its own.
pub(crate) fn read_own_metadata(folder: &Folder) -> Result<Metadata> {
    let own = Settings::parse(OWN_FILE, folder.text(OWN_FILE)?.as_deref())?;
    own.values.keys().map(|key| Ok((key.clone(), own.text(key)?.unwrap_or_default().to_owned()))).collect()
}

//! Loading a text model from a folder, from the Hub or from a file.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rillgraph::formats::Model;
use rillgraph::{ErrorKind, Program, Scope};

use crate::architecture::{Architecture, Blueprint, OUTPUT_LAYER, is_of_pooler, load_onnx};
use crate::description::{self, CONFIG, Description, IMPORTED, Metadata};
use crate::error::reported;
use crate::files::{Folder, WEIGHTS, load_weights};
use crate::model::require_weights;
use crate::save::read_own_metadata;
use crate::task::default_labels;
use crate::tokenizer::TOKENIZER;
use crate::{Task, TextModel, adapters};

const USUAL_MASK: &str = "attention_mask";

impl TextModel {
    /// Loads any of these:
    ///
    /// - a folder in Hugging Face's layout, with safetensors, with adapters for PEFT, or with only an ONNX file
    /// - `hf:ORG/NAME` or `hf:ORG/NAME@REVISION`, which is such a folder on the Hub
    /// - a `.rill` file that a text model was saved as
    /// - an `.onnx` file with a tokenizer beside it, or one folder up
    ///
    /// Nothing in a folder is executed, and a setting that is not implemented is an error that names it.
    pub fn load(source: impl AsRef<Path>) -> rillgraph::Result<Self> {
        reported(ErrorKind::Format, || Self::load_source(source.as_ref(), false))
    }

    /// Like [`load`](Self::load), but takes the ONNX file even of a folder that has safetensors too. `mask` is the input
    /// that says which positions are real.
    pub fn load_onnx(source: impl AsRef<Path>, mask: &str) -> rillgraph::Result<Self> {
        reported(ErrorKind::Format, || {
            let source = source.as_ref();
            let load = || match Self::is_folder(source) {
                true => {
                    let folder = Folder::open(source)?;
                    from_onnx(
                        &folder,
                        &folder.onnx_file()?.context("there is no ONNX file to remove padding from")?,
                        mask,
                    )
                }
                false => {
                    let path = std::path::absolute(source)?;
                    let folder = path.ancestors().skip(1).take(2).find(|folder| folder.join(TOKENIZER).exists());
                    from_onnx(&Folder::open(folder.context("there is no tokenizer.json beside it")?)?, source, mask)
                }
            };
            load().with_context(|| source.display().to_string())
        })
    }

    /// `is_base` says that this is the base model of a folder of adapters.
    fn load_source(source: &Path, is_base: bool) -> Result<Self> {
        let extension = source.extension().unwrap_or_default().to_ascii_lowercase();
        let in_source = || source.display().to_string();
        let mut loaded = match extension.to_str().filter(|_| !Self::is_folder(source)) {
            Some("onnx") => Self::load_onnx(source, USUAL_MASK)?,
            Some("rill") => {
                let mut model = Model::load(source)?;
                // A checkpoint has an optimizer too.
                model.program = model.program.without_optimizer()?;
                model.scope = Model::new(&model.program, &model.scope).scope;
                Self::from_model(model).with_context(in_source)?
            }
            _ if source.is_file() => {
                bail!("{}: a text model is a folder, hf:ORG/NAME, or a .rill or .onnx file", in_source())
            }
            _ => {
                let folder = Folder::open(source).with_context(in_source)?;
                let has_config = folder.file(CONFIG).with_context(in_source)?.is_some();
                if let Some(config) =
                    if has_config { None } else { folder.text(adapters::CONFIG).with_context(in_source)? }
                {
                    ensure!(!is_base, "{}: a folder of adapters cannot be the base of another", in_source());
                    // The merged weights are in no folder, so they have no source for further adapters to name.
                    return adapters::load(&folder, &config, |base| Self::load_source(base, true))
                        .with_context(in_source);
                }
                from_folder(&folder).with_context(in_source)?
            }
        };
        let name = Folder::hub_name(source).map(str::to_owned);
        loaded.source = name.or_else(|| Some(source.canonicalize().ok()?.to_str()?.to_owned()));
        Ok(loaded)
    }
}

fn from_folder(folder: &Folder) -> Result<TextModel> {
    let mut metadata = description::read(folder)?;
    // The settings are checked first, so that no weights are downloaded for nothing.
    let architecture = Description(&metadata).architecture();
    let weights = if architecture.is_ok() { load_weights(folder)? } else { None };
    let Some(weights) = weights else {
        if let Some(path) = folder.onnx_file()? {
            return from_onnx(folder, &path, USUAL_MASK);
        }
        architecture?;
        bail!(
            "there is no {WEIGHTS} and no ONNX file\n  hint: pytorch_model.bin is a program and is not read; `save_pretrained` converts it"
        );
    };
    metadata.extend(read_own_metadata(folder)?);
    let description = Description(&metadata);
    let task = match description.modules()?.pooling_folder {
        Some(_) => Task::Embed,
        None => Task::of_config(&description.settings(CONFIG)?)?,
    };
    from_weights(&architecture?, weights, metadata, task)
}

/// The model of an architecture, whose weights must all be there.
pub(crate) fn from_weights(
    architecture: &Architecture,
    mut weights: Scope,
    metadata: Metadata,
    task: Task,
) -> Result<TextModel> {
    let tied = architecture.tied_table(&weights).zip(weights.get(OUTPUT_LAYER).ok());
    if tied.is_some_and(|(table, layer)| weights.get(&table).is_ok_and(|table| table == layer)) {
        weights.remove(OUTPUT_LAYER);
    }
    let weights = &weights;
    let pooling = Description(&metadata).pooling()?;
    let program = architecture.build(&Blueprint::plain(&task, &pooling), weights)?;
    require_weights(&program, weights, &|_| true)?;
    require_all_used(&program, weights, architecture.scope_in(weights))?;
    Ok(TextModel::new(&program, weights, metadata, task))
}

/// Fails if a layer of the body has a weight that the program lacks, since the model would then compute something else.
fn require_all_used(program: &Program, weights: &Scope, scope: &str) -> Result<()> {
    /// Tensors that `transformers` has saved but computes again.
    const BUFFERS: [&str; 5] = [".position_ids", ".token_type_ids", ".attn.bias", ".attn.masked_bias", ".inv_freq"];

    let first_scope = |name: &'_ str| name.split('.').next().map(str::to_owned);
    let is_of_body = |name: &str| match scope {
        "" => program.parameters().any(|(own, _)| first_scope(own) == first_scope(name)),
        _ => name.starts_with(scope),
    };
    let is_spare = |name: &str| is_of_pooler(name) || BUFFERS.iter().any(|buffer| name.ends_with(buffer));
    match weights.iter().find(|(name, _)| program.type_of(*name).is_err() && is_of_body(name) && !is_spare(name)) {
        Some((name, _)) => bail!("the weights have `{name}`, which the model of config.json does not use"),
        None => Ok(()),
    }
}

fn from_onnx(folder: &Folder, path: &Path, mask: &str) -> Result<TextModel> {
    let mut metadata = description::read(folder)?;
    description::insert(&mut metadata, IMPORTED, String::new());
    let description = Description(&metadata);
    let padding = description.settings(CONFIG)?.id("pad_token_id")?;
    let (Model { program, scope, .. }, unpad_report) = load_onnx(path, mask, padding.unwrap_or(0))?;
    let task = match program.type_of("logits") {
        Err(_) => Task::Embed,
        Ok(logits) => {
            let classes = logits.shape().get(1).and_then(|size| size.fixed()).filter(|_| logits.rank() == 2);
            let classes =
                classes.with_context(|| format!("the logits are {logits}, with no fixed number of classes"))?;
            let is_per_token = logits.shape()[0] == program.type_of(crate::INPUT_IDS)?.shape()[0];
            match Task::of_config(&description.settings(CONFIG)?)? {
                Task::Generate if is_per_token => Task::Generate,
                known => {
                    let labels = Some(known.labels().to_vec()).filter(|labels| labels.len() == classes);
                    let labels = labels.unwrap_or_else(|| default_labels(classes));
                    if is_per_token { Task::Tag(labels) } else { Task::Classify(labels) }
                }
            }
        }
    };
    let pooling = description.pooling()?;
    let program = Blueprint::plain(&task, &pooling).wrap(&program, program.type_of(task.output()).is_ok())?;
    Ok(TextModel { unpad_report: Some(unpad_report), ..TextModel::new(&program, &scope, metadata, task) })
}

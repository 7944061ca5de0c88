//! What the subcommands do with text models. Without the feature `text`, `absent.rs` takes the place of this module.

mod batches;
mod embed;
mod examples;
mod generate;
mod losses;
mod predict;
mod prepare;
mod words;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rillgraph::formats::Model;
use rillgraph_text::{TextModel, Tokenizer};
use serde_json::{Map, Value as Json};

pub(crate) use self::embed::embed;
pub(crate) use self::examples::Examples;
pub(crate) use self::generate::generate;
pub(crate) use self::predict::predict;
pub(crate) use self::prepare::prepare;
use crate::console;
use crate::model::Import;

/// Whether a model is given as a folder or as `hf:ORG/NAME`.
pub(crate) fn is_folder(model: &Path) -> bool {
    TextModel::is_folder(model)
}

pub(crate) fn has_tokenizer(model: &Model) -> bool {
    TextModel::from_model(model.clone()).is_ok()
}

/// Loads a model that must be one of text.
pub(crate) fn load(path: &Path, import: &Import) -> Result<Model> {
    load_text(path, import).map(TextModel::into_model)
}

fn load_text(path: &Path, import: &Import) -> Result<TextModel> {
    ensure!(import.bind.is_empty(), "--bind is not for text models");
    let text = match &import.unpad {
        Some(mask) => TextModel::load_onnx(path, mask)?,
        None => TextModel::load(path)?,
    };
    text.unpad_report().into_iter().for_each(console::note);
    Ok(text)
}

fn for_folder(model: &Model) -> Result<TextModel> {
    TextModel::from_model(model.clone())
        .context("a path without an extension is a folder, which is only for text models")
}

pub(crate) fn check_folder(path: &Path, model: &Model) -> Result<()> {
    Ok(for_folder(model)?.check_folder(path)?)
}

pub(crate) fn save_folder(path: &Path, model: &Model) -> Result<()> {
    Ok(for_folder(model)?.save_folder(path)?)
}

/// The model's tokenizer, with any limit of `--max-length`.
fn tokenizer(text: &TextModel, max_length: Option<usize>) -> Result<Tokenizer> {
    max_length.into_iter().try_fold(text.tokenizer()?, Tokenizer::with_max_length).context("--max-length")
}

/// The settings of the model's `config.json`, which loading has checked.
fn config(text: &TextModel) -> Map<String, Json> {
    text.config().and_then(|config| serde_json::from_str(config).ok()).unwrap_or_default()
}

/// Whether the model was published to predict numbers, and not classes.
fn is_regression(text: &TextModel) -> bool {
    config(text).get("problem_type").is_some_and(|kind| kind == "regression")
}

fn warn_if_cut(cut: u64, rows: u64, tokenizer: &Tokenizer) {
    if cut > 0 {
        console::warn(format_args!("{cut} of {rows} texts were cut to {} tokens", tokenizer.max_length()));
    }
}

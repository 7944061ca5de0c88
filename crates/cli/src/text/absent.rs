//! Takes the place of the module for text models, in a command that is built without the feature `text`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rillgraph::Program;
use rillgraph::data::{Feeder, Reader};
use rillgraph::formats::Model;
use rillgraph_recipe::Objective;

use crate::model::Import;
use crate::{generate, predict, train};

fn absent<T>() -> Result<T> {
    bail!("text models need a command that is built with the feature `text`")
}

pub(crate) enum Examples {}

impl Examples {
    pub(crate) fn attach(&self, _: &mut Program) -> Result<(Objective, Feeder)> {
        match *self {}
    }

    pub(crate) fn compares_records(&self) -> bool {
        match *self {}
    }

    pub(crate) fn reader(&self, _: &[PathBuf], _: &Feeder) -> Reader {
        match *self {}
    }
}

pub(crate) fn is_folder(model: &Path) -> bool {
    model.is_dir() || model.to_string_lossy().starts_with("hf:")
}

pub(crate) fn has_tokenizer(_: &Model) -> bool {
    false
}

pub(crate) fn load(_: &Path, _: &Import) -> Result<Model> {
    absent()
}

pub(crate) fn check_folder(_: &Path, _: &Model) -> Result<()> {
    absent()
}

pub(crate) fn save_folder(_: &Path, _: &Model) -> Result<()> {
    absent()
}

pub(crate) fn embed(_: &predict::Common) -> Result<()> {
    absent()
}

pub(crate) fn generate(_: &generate::Arguments) -> Result<()> {
    absent()
}

pub(crate) fn predict(_: &predict::Arguments, _: Model, _: predict::Output) -> Result<()> {
    absent()
}

pub(crate) fn prepare(_: &train::Arguments, _: bool) -> Result<(Model, Examples)> {
    absent()
}

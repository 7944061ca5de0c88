//! A model's folder, on the disk or on the Hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::hub::Repository;
use super::paths::is_inside;
use crate::error::bail_as;

/// The bytes of a tokenizer or of a file of settings.
pub(crate) const MOST_TEXT: u64 = 64 << 20;

#[derive(Debug)]
pub(crate) struct Folder(Place);

#[derive(Debug)]
enum Place {
    Local(PathBuf),
    Hub(Repository),
}

impl Folder {
    /// The name of the repository, if `source` is `hf:` and that.
    pub(crate) fn hub_name(source: &Path) -> Option<&str> {
        source.to_str()?.strip_prefix("hf:")
    }

    pub(crate) fn open(source: &Path) -> Result<Self> {
        if let Some(name) = Self::hub_name(source) {
            return Ok(Self(Place::Hub(Repository::open(name)?)));
        }
        if !source.is_dir() {
            bail_as!(Io, "there is no such folder; a model on the Hub is named hf:ORG/NAME");
        }
        Ok(Self(Place::Local(source.to_owned())))
    }

    /// The path of a file, or None if there is no such file. The name may come from the model's own files, so it must not
    /// lead out of the folder.
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        ensure!(is_inside(name), "{name:?} is not the name of a file inside the model's folder");
        let path = match &self.0 {
            Place::Local(folder) => Some(folder.join(name)).filter(|path| path.is_symlink() || path.exists()),
            Place::Hub(repository) => repository.file(name)?,
        };
        ensure!(path.as_ref().is_none_or(|path| path.is_file()), "{name} is not a regular file, or is a broken link");
        Ok(path)
    }

    pub(crate) fn required_file(&self, name: &str) -> Result<PathBuf> {
        self.file(name)?.with_context(|| format!("there is no {name}"))
    }

    /// The contents of a file of text, if there is one.
    pub(crate) fn text(&self, name: &str) -> Result<Option<String>> {
        let Some(path) = self.file(name)? else { return Ok(None) };
        let read = || {
            ensure!(fs::metadata(&path)?.len() <= MOST_TEXT, "it has more than {} MiB", MOST_TEXT >> 20);
            Ok(Some(fs::read_to_string(&path)?.trim_start_matches('\u{feff}').to_owned()))
        };
        read().with_context(|| format!("cannot read {name}"))
    }

    /// The ONNX file of the model: one with the usual name, or else the only one of a local folder.
    pub(crate) fn onnx_file(&self) -> Result<Option<PathBuf>> {
        for name in ["model.onnx", "onnx/model.onnx"] {
            if let Some(path) = self.file(name)? {
                // A large model has its weights beside it.
                self.file(&format!("{name}_data"))?;
                return Ok(Some(path));
            }
        }
        let Place::Local(folder) = &self.0 else { return Ok(None) };
        let entries = [folder.clone(), folder.join("onnx")].into_iter().flat_map(fs::read_dir).flatten().flatten();
        let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "onnx"));
        ensure!(paths.len() <= 1, "there are several ONNX files, so give one of them in place of the folder");
        Ok(paths.pop())
    }
}

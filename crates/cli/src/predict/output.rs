//! The file of `--out`, which replaces any earlier one only once it is whole.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::Common;
use crate::paths::{cannot_write, check_replaceable, destination, is_same_file};

pub(crate) struct Output {
    /// The path as the user gave it.
    pub(crate) path: PathBuf,
    target: PathBuf,
    pub(crate) writer: BufWriter<NamedTempFile>,
}

impl Output {
    /// Fails if the file cannot be written, or is one that the run reads.
    pub(crate) fn create(arguments: &Common) -> Result<Self> {
        let inputs = arguments.data.iter().chain(&arguments.import.bind).chain([&arguments.model]);
        Self::apart_from(&arguments.out, &Vec::from_iter(inputs))
    }

    /// Fails if the file cannot be written, or is one of the `inputs`, which may also be the folders of models.
    pub(crate) fn apart_from(path: &Path, inputs: &[&PathBuf]) -> Result<Self> {
        let create = || {
            let target = destination(path)?;
            // A model's folder has weights in safetensors, as embeddings may be.
            let in_folder = inputs.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
            let weights =
                in_folder.filter(|file| file.file_name().is_some_and(|name| name.to_string_lossy().contains("model")));
            for input in inputs.iter().copied().cloned().chain(weights) {
                let is_other = !destination(&input).is_ok_and(|read| is_same_file(&target, &read));
                ensure!(is_other, "it would overwrite {}, which is read", input.display());
            }
            check_replaceable(&target)?;
            let folder = target.parent().unwrap_or(&target);
            let file = tempfile::Builder::new().prefix(".rillgraph-").make_in(folder, |path| File::create_new(path))?;
            if let Ok(earlier) = fs::metadata(&target) {
                file.as_file().set_permissions(earlier.permissions())?;
            }
            Ok(Self { path: path.to_owned(), target, writer: BufWriter::new(file) })
        };
        create().with_context(|| cannot_write(path))
    }

    pub(crate) fn finish(self) -> Result<()> {
        let Self { path, target, writer } = self;
        let finish = || {
            let file = writer.into_inner().map_err(std::io::IntoInnerError::into_error)?;
            file.as_file().sync_all()?;
            anyhow::Ok(file.persist(target).map(drop)?)
        };
        finish().with_context(|| cannot_write(&path))
    }
}

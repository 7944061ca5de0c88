//! Checks, before any training, that the files of a run can be written and that writing them destroys nothing.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rillgraph::formats::Model;
use rillgraph::formats::onnx::Import;
use rillgraph_recipe::extension;

use super::Arguments;
use crate::model::{Format, names_folder};
use crate::paths::{cannot_write, check_replaceable, destination, folder_beside, is_same_file};

/// What a run does with a file.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Model,
    /// The external data of an ONNX model.
    ModelWeights,
    Bind,
    Data,
    Validation,
    Out,
    /// The safetensors file beside PyTorch source.
    OutWeights,
    Checkpoint,
    Metrics,
}

impl Role {
    fn title(self) -> &'static str {
        match self {
            Role::Model => "the model",
            Role::ModelWeights => "the weights of the model",
            Role::Bind => "--bind",
            Role::Data => "--data",
            Role::Validation => "--validation",
            Role::Out => "--out",
            Role::OutWeights => "the weights of --out",
            Role::Checkpoint => "--checkpoint",
            Role::Metrics => "--metrics",
        }
    }
}

/// Fails if an output cannot be written, or is also another file of the run.
pub(super) fn check_paths(arguments: &Arguments) -> Result<()> {
    let Arguments { model, data, validation, out, checkpoint, metrics, import, resume, .. } = arguments;
    out.as_deref().map(Format::of).transpose()?;
    // A folder is checked with the model that goes into it.
    let out = &out.clone().filter(|path| !names_folder(path));
    let weights = out.as_ref().filter(|path| extension(path) == "py").map(|path| path.with_extension("safetensors"));
    // A model that cannot be read is reported when it is loaded.
    let external = (extension(model) == "onnx").then(|| Import::external_files(model).unwrap_or_default());
    let external = Vec::from_iter(external.unwrap_or_default());
    let read = [
        (Role::Model, std::slice::from_ref(model)),
        (Role::ModelWeights, &external),
        (Role::Bind, &import.bind),
        (Role::Data, data),
        (Role::Validation, validation),
    ];
    let mut others = Vec::new();
    for (role, paths) in read {
        // An input that cannot be found is reported by whatever reads it.
        others.extend(paths.iter().filter_map(|path| Some((role, destination(path).ok()?))));
    }
    let written =
        [(Role::Checkpoint, checkpoint), (Role::Out, out), (Role::OutWeights, &weights), (Role::Metrics, metrics)];
    for (role, path) in written {
        let Some(path) = path else { continue };
        // Metrics may go to a pipe or a terminal. They are written in place, so opening the file is their check.
        let is_metrics = role == Role::Metrics;
        if is_metrics && fs::metadata(path).is_ok_and(|known| !known.is_file()) {
            continue;
        }
        let target = destination(path).with_context(|| cannot_write(path))?;
        for (other, _) in others.iter().filter(|(_, other)| is_same_file(&target, other)) {
            // Training in place replaces a model with a later state of itself, unless its f32 weights would be lost.
            let replaces_model =
                role == Role::Out && !arguments.precision.is_quantized() || role == Role::Checkpoint && *resume;
            let is_in_place = *other == Role::Model && replaces_model;
            ensure!(is_in_place, "{}: {} would overwrite {}", path.display(), role.title(), other.title());
        }
        if !is_metrics {
            check_replaceable(&target).with_context(|| cannot_write(path))?;
        }
        others.push((role, target));
    }
    Ok(())
}

/// Saves the untrained model as `path` would be saved, but in a temporary folder beside it. That finds an op that the
/// format lacks, and a disk that is too full.
pub(super) fn check_export(path: &Path, model: &Model) -> Result<()> {
    let attempt = || {
        let format = Format::of(path)?;
        format.check(path, model)?;
        // This drops a separator from the end of a folder's name.
        let path = path.components().as_path();
        let folder = folder_beside(&destination(path)?)?;
        format.write(&folder.path().join(path.file_name().unwrap_or("model".as_ref())), model)
    };
    attempt().with_context(|| cannot_write(path))
}

/// Writes the trained model. If that fails after all, the model goes to a temporary file that the error names.
pub(super) fn write_or_rescue(path: &Path, model: &Model) -> Result<()> {
    let Err(error) = Format::of(path)?.write(path, model) else { return Ok(()) };
    let rescue = || {
        let file = tempfile::Builder::new().prefix("rillgraph-").suffix(".rill").tempfile()?.into_temp_path();
        model.save(&file)?;
        anyhow::Ok(file.keep()?)
    };
    match rescue() {
        Ok(kept) => bail!("{error:#}\n  the trained model is in {} instead", kept.display()),
        Err(_) => Err(error),
    }
}

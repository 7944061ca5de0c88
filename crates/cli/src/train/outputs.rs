//! Checks, before any training, that the files of a run can be written and that writing them destroys nothing.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use rillgraph::formats::Model;
use rillgraph::formats::onnx::Import;
use rillgraph_recipe::{extension, writer};
use tempfile::TempDir;

use super::Arguments;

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
    out.as_deref().map(writer).transpose()?;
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
        let folder = folder_beside(&destination(path)?)?;
        anyhow::Ok(writer(path)?(&folder.path().join(path.file_name().unwrap_or_default()), model)?)
    };
    attempt().with_context(|| cannot_write(path))
}

/// Writes the trained model. If that fails after all, the model goes to a temporary file that the error names.
pub(super) fn write_or_rescue(path: &Path, model: &Model) -> Result<()> {
    let Err(error) = writer(path)?(path, model) else { return Ok(()) };
    let rescue = || {
        let file = tempfile::Builder::new().prefix("rillgraph-").suffix(".rill").tempfile()?.into_temp_path();
        model.save(&file)?;
        anyhow::Ok(file.keep()?)
    };
    match rescue() {
        Ok(kept) => bail!("{error}\n  the trained model is in {} instead", kept.display()),
        Err(_) => Err(error.into()),
    }
}

pub(super) fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// The canonical path of the file that `path` leads to. That need not exist yet, but its folder must.
pub(super) fn destination(path: &Path) -> Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    loop {
        // This also fails if links lead in a circle, so the loop ends.
        match path.canonicalize() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            found => return Ok(found?),
        }
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { bail!("it is no name of a file") };
        ensure!(folder.is_dir(), "its folder does not exist");
        ensure!(!path.to_string_lossy().ends_with(std::path::is_separator), "it is the name of a folder");
        match fs::read_link(&path) {
            Ok(link) => path = folder.join(link),
            Err(_) => return Ok(folder.canonicalize()?.join(name)),
        }
    }
}

/// Whether two canonical paths are one file, as hard links can be too.
fn is_same_file(a: &Path, b: &Path) -> bool {
    a == b || (a.is_file() && b.is_file() && same_file::is_same_file(a, b).unwrap_or(false))
}

/// A model is saved as a new file in the same folder, which is then renamed.
fn check_replaceable(target: &Path) -> Result<()> {
    ensure!(target.is_file() || !target.exists(), "it is not a regular file");
    let own = folder_beside(target)?;
    ensure!(
        !is_protected(target, own.path()),
        "it belongs to another user, in a folder where only its owner may replace it"
    );
    Ok(())
}

/// Whether the sticky bit of its folder, as `/tmp` has it, keeps the owner of `own` from replacing a file.
#[cfg(unix)]
fn is_protected(target: &Path, own: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    const STICKY: u32 = 0o1000;
    const ROOT: u32 = 0;

    let [Ok(file), Ok(folder), Ok(own)] = [target, target.parent().unwrap_or(target), own].map(fs::metadata) else {
        return false;
    };
    folder.mode() & STICKY != 0 && ![file.uid(), folder.uid(), ROOT].contains(&own.uid())
}

#[cfg(not(unix))]
fn is_protected(_: &Path, _: &Path) -> bool {
    false
}

fn folder_beside(target: &Path) -> Result<TempDir> {
    let folder = tempfile::Builder::new().prefix(".rillgraph-").tempdir_in(target.parent().unwrap_or(target));
    // The crate's message has the temporary name, which would only confuse.
    Ok(folder.map_err(|error| io::Error::from(error.kind()))?)
}

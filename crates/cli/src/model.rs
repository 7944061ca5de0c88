//! Reading and writing models by their extensions.

use std::path::{Path, PathBuf, is_separator};

use anyhow::{Result, anyhow, bail};
use rillgraph::formats::{Model, load_tensors, onnx};
use rillgraph::{Backward, Program, Scope, append_backward};
use rillgraph_recipe::{extension, load, with_program, writer};

use crate::console::{note, warn};
use crate::precision::Options;
use crate::text;

#[derive(clap::Args)]
pub(crate) struct Import {
    /// Turn inputs of an ONNX model into constants, with the values in this .npz or safetensors file
    #[arg(long, value_name = "FILE")]
    pub(crate) bind: Vec<PathBuf>,
    /// Skip padded positions, which are those where this [batch, time] mask is zero; outputs are zero there
    #[arg(long, value_name = "MASK_INPUT")]
    pub(crate) unpad: Option<String>,
}

/// The tensors of some files, no two of which have one name.
pub(crate) fn tensors(paths: &[PathBuf]) -> Result<Scope> {
    let mut all = Scope::new();
    for path in paths {
        let own = load_tensors(path)?;
        if let Some((name, _)) = own.iter().find(|(name, _)| all.iter().any(|(known, _)| known == *name)) {
            bail!("{}: `{name}` is in an earlier file too", path.display());
        }
        all.set_all(&own);
    }
    Ok(all)
}

impl Import {
    /// Loads a model of any format. An ONNX model is specialised to `feeds`, of which those that set a shape become
    /// constants.
    pub(crate) fn load(&self, path: &Path, feeds: &Scope) -> Result<Model> {
        if text::is_folder(path) {
            return text::load(path, self);
        }
        let model = match extension(path).as_str() {
            "onnx" => {
                let import = onnx::Import::new().specialize(feeds);
                tensors(&self.bind)?.iter().fold(import, |import, (name, value)| import.bind(name, value)).load(path)?
            }
            _ if !self.bind.is_empty() => bail!("--bind is only for ONNX models"),
            _ => load(path)?,
        };
        let Some(mask) = &self.unpad else { return Ok(model) };
        let (program, report) = model.program.unpad(mask)?;
        note(report);
        Ok(with_program(&model, &program, &model.scope))
    }
}

/// Whether a model that is written to this path becomes a folder.
pub(crate) fn names_folder(path: &Path) -> bool {
    path.extension().is_none()
        || path.is_dir() && writer(path).is_err()
        || path.to_string_lossy().ends_with(is_separator)
}

/// How a model is written.
#[derive(Clone, Copy)]
pub(crate) enum Format {
    File(fn(&Path, &Model) -> rillgraph::Result<()>),
    /// Hugging Face's layout.
    Folder,
}

impl Format {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        if names_folder(path) {
            return Ok(Format::Folder);
        }
        writer(path)
            .map(Format::File)
            .map_err(|error| anyhow!("{error}\n  hint: for a text model's folder, end the path with /"))
    }

    /// Fails if what is at `path` stands in the way of a folder.
    pub(crate) fn check(self, path: &Path, model: &Model) -> Result<()> {
        match self {
            Format::File(_) => Ok(()),
            Format::Folder if path.exists() && !path.is_dir() => {
                bail!("it is a file, but a path without an extension is a folder")
            }
            Format::Folder => text::check_folder(path, model),
        }
    }

    pub(crate) fn write(self, path: &Path, model: &Model) -> Result<()> {
        match self {
            Format::File(write) => Ok(write(path, model)?),
            Format::Folder => text::save_folder(path, model),
        }
    }
}

/// A model that was saved before it ran has no weights, and would pass for a trained one.
pub(crate) fn warn_if_untrained(model: &Model) {
    if let Some((name, _)) = model.program.parameters().find(|(name, _)| model.scope.get(name).is_err()) {
        warn(format_args!("the model has no stored value for `{name}`, so its initializer gives one"));
    }
}

/// A warning for each piece of state that `outputs` read, and that an ONNX file or a pruned model no longer updates.
pub(crate) fn dropped_updates(program: &Program, outputs: &[&str]) -> Result<Vec<String>> {
    let warning = |name| format!("an output reads the state `{name}`, which the written model never updates");
    Ok(program.dropped_updates(outputs.iter().copied())?.into_iter().map(warning).collect())
}

pub(crate) fn convert(from: &Path, to: &Path, outputs: &[String], precision: &Options, import: &Import) -> Result<()> {
    let format = Format::of(to)?;
    if precision.is_quantized() && extension(to) != "rill" {
        bail!("{}: only a .rill file can hold weights in {}", to.display(), precision.precision);
    }
    if precision.is_narrow() && same_file::is_same_file(from, to).unwrap_or(false) {
        bail!("{}: the model would lose its f32 weights; write the narrow one to another file", to.display());
    }
    let mut model = import.load(from, &Scope::new())?;
    if !outputs.is_empty() || extension(to) == "onnx" {
        let kept =
            if outputs.is_empty() { model.program.outputs() } else { outputs.iter().map(String::as_str).collect() };
        dropped_updates(&model.program, &kept)?.into_iter().for_each(crate::console::warn);
    }
    if !outputs.is_empty() {
        model = with_program(&model, &model.program.pruned(outputs)?, &model.scope);
    }
    warn_if_untrained(&model);
    // The optimizer of a checkpoint would keep all its weights in f32.
    if precision.is_narrow() {
        model = with_program(&model, &model.program.without_optimizer()?, &model.scope);
    }
    precision.apply(&mut model.program, &mut model.scope)?;
    format.write(to, &model)
}

/// Adds the gradients of the sum of `loss` for all parameters and for `also`, and gives their names.
pub(crate) fn differentiate(program: &mut Program, loss: &str, also: &[&str]) -> Result<Vec<String>> {
    let total = program.guard(|g| g.var(loss).sum().handle())?;
    let gradients =
        append_backward(program, also.iter().fold(Backward::new(total), |backward, name| backward.also(name)))?;
    Ok(gradients.iter().map(|(_, gradient)| gradient.to_owned()).collect())
}

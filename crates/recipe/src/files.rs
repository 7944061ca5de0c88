//! Reading and writing models of any format.

use std::path::Path;

use anyhow::{Context, Result, bail};
use rillgraph::formats::{Model, onnx, pytorch};

/// The extension of a path, in lower case.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Reads a model in the format of its extension.
pub fn load(path: &Path) -> Result<Model> {
    Ok(match extension(path).as_str() {
        "onnx" => onnx::load(path)?,
        "rill" => Model::load(path)?,
        "pt2" => pytorch::load(path)?,
        _ => bail!("{}: a model must be a .rill, .onnx or .pt2 file", path.display()),
    })
}

/// Reads a model in the format that its first bytes show.
pub fn from_bytes(bytes: &[u8]) -> Result<Model> {
    match bytes {
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Model::from_bytes(bytes)?),
        [b'P', b'K', ..] => Ok(pytorch::from_bytes(bytes)?),
        _ => onnx::Import::new().from_bytes(bytes).context("the bytes are no .rill or .pt2 file, and as ONNX"),
    }
}

/// The function that saves a model in the format of this path's extension.
pub fn writer(path: &Path) -> Result<fn(&Path, &Model) -> rillgraph::Result<()>> {
    Ok(match extension(path).as_str() {
        "rill" => |path, model| model.save(path),
        "onnx" => |path, model| onnx::save(path, model),
        "py" => |path, model| pytorch::save_source(path, model),
        _ => bail!("{}: a model can be written as a .rill, .onnx or .py file", path.display()),
    })
}

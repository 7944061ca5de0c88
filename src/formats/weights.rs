//! Files of named tensors.

use std::path::Path;

use super::checksum;
use crate::data::files::{npz, safetensors, whole};
use crate::erased::IteratorExt;
use crate::error::{Error, Result};
use crate::exec::{Scope, require_state};
use crate::ir::{Kind, Program};

/// Writes all of a scope by name: as `.npz` if the path ends so, and else as safetensors.
pub fn save_tensors(path: impl AsRef<Path>, tensors: &Scope) -> Result<()> {
    match path.as_ref().extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npz")) {
        true => whole::replace(path.as_ref(), &[&npz::write(tensors.iter())?]),
        false => whole::replace(path.as_ref(), &safetensors::Layout::new(tensors.iter(), &[])?.parts()),
    }
}

/// Reads all tensors of a safetensors or `.npz` file.
pub fn load_tensors(path: impl AsRef<Path>) -> Result<Scope> {
    whole::read(path.as_ref(), tensors_from_bytes)
}

/// Like [`load_tensors`], from the contents of a file.
pub fn tensors_from_bytes(bytes: &[u8]) -> Result<Scope> {
    read(bytes, &|_| true)
}

/// Reads the `wanted` tensors of a file in either format.
///
/// The checksum of a `.rill` file is verified too, but only if it is still at its fixed offset. If another tool has
/// rewritten the file and moved it, it no longer describes the bytes.
fn read(bytes: &[u8], wanted: &dyn Fn(&str) -> bool) -> Result<Scope> {
    if matches!(bytes, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..]) && bytes.get(safetensors::PREFIX) != Some(&b'{')
    {
        let mut archive = npz::Archive::new(std::io::Cursor::new(bytes))?;
        let names = archive.names.clone().into_iter().enumerate().filter(|(_, name)| wanted(name));
        return names
            .map(|(index, name)| {
                archive.array(index).map_err(|e| e.context(format_args!("`{name}`"))).map(|it| (name, it))
            })
            .collect_dyn();
    }
    let tensors = safetensors::read(bytes, wanted)?;
    let (metadata, _) = safetensors::header(bytes)?;
    if metadata.get(checksum::KEY).is_some_and(|digits| bytes.get(checksum::DIGITS) == Some(digits.as_bytes())) {
        checksum::verify(bytes)?;
    }
    Ok(Scope::from_iter(tensors))
}

/// Reads the state of `program` from a safetensors or `.npz` file, by name.
///
/// Each parameter must be there, in its shape. Other state, such as running statistics, is read if it is
/// there. Tensors that the program lacks are left out, and so is the state of optimizers and random draws.
/// Floats are converted to the declared dtype.
pub fn load_weights(path: impl AsRef<Path>, program: &Program) -> Result<Scope> {
    whole::read(path.as_ref(), |bytes| {
        let graph = &program.graph;
        let mut scope = Scope::new();
        let is_weight =
            |name: &str| graph.interface.declarations.contains_key(name) && !graph.interface.is_training_state(name);
        let tensors = read(bytes, &is_weight)?;
        for (name, declared) in &graph.interface.declarations {
            let tensor = match (&declared.kind, tensors.find(name)) {
                (Kind::Parameter(_), None) => {
                    let names = safetensors::names(bytes);
                    return Err(Error::unknown_name("stored value", name, names.iter().map(String::as_str)));
                }
                (Kind::Parameter(_) | Kind::State(..), Some(tensor)) => tensor,
                _ => continue,
            };
            let ty = &graph.block.types[declared.value];
            require_state(name, ty, tensor, true)?;
            scope.set(name, if tensor.dtype() == ty.dtype() { tensor.clone() } else { tensor.cast(ty.dtype())? });
        }
        Ok(scope)
    })
}

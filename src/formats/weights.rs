//! Files of named tensors.

use std::path::Path;

use super::checksum;
use crate::data::files::{npz, safetensors, whole};
use crate::erased::IteratorExt;
use crate::error::{Error, Result, ensure};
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
/// Floats are converted to the declared dtype. To read only some of the parameters, see [`PartialWeights`].
pub fn load_weights(path: impl AsRef<Path>, program: &Program) -> Result<Scope> {
    whole::read(path.as_ref(), |bytes| read_weights(bytes, program, &|_| true))
}

/// Reads the state of `program` whose names are `chosen`.
fn read_weights(bytes: &[u8], program: &Program, chosen: &dyn Fn(&str) -> bool) -> Result<Scope> {
    let graph = &program.graph;
    let mut scope = Scope::new();
    let tensors = read(bytes, &|name| is_weight(program, name) && chosen(name))?;
    for (name, declared) in graph.interface.declarations.iter().filter(|(name, _)| chosen(name)) {
        let tensor = match (&declared.kind, tensors.find(name)) {
            (Kind::Parameter(_), None) => {
                let names = safetensors::names(bytes);
                return Err(Error::unknown_name("stored value", name, names.iter().map(String::as_str)));
            }
            (_, Some(tensor)) => tensor,
            (_, None) => continue,
        };
        let ty = &graph.block.types[declared.value];
        require_state(name, ty, tensor, true)?;
        scope.set(name, if tensor.dtype() == ty.dtype() { tensor.clone() } else { tensor.cast(ty.dtype())? });
    }
    Ok(scope)
}

/// Whether this names a parameter of the program, or other state of its model.
fn is_weight(program: &Program, name: &str) -> bool {
    let interface = &program.graph.interface;
    let is_state = interface.declarations.get(name).is_some_and(|declared| declared.kind != Kind::Input);
    is_state && !interface.is_training_state(name)
}

/// Reads a part of a program's weights, such as a pretrained encoder under a new head.
///
/// The part is chosen by patterns, which are as for [`Backward::freeze`](crate::Backward::freeze): a name or a scope,
/// with `*` for any text. An executor initialises the rest as usual.
///
/// ```no_run
/// # use rillgraph::{Executor, Program, formats::PartialWeights};
/// # let program = Program::new();
/// let weights = PartialWeights::new().except("head").load("pretrained.safetensors", &program)?;
/// let fresh: Vec<_> = program.parameters().filter(|(name, _)| weights.get(name).is_err()).collect();
/// println!("loaded {} tensors, but not {fresh:?}", weights.iter().len());
/// let executor = Executor::new().with_scope(weights);
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PartialWeights {
    only: Vec<String>,
    except: Vec<String>,
}

impl PartialWeights {
    /// Chooses all weights.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses only the weights that match this pattern, or that of another call.
    pub fn only(mut self, pattern: &str) -> Self {
        self.only.push(pattern.to_owned());
        self
    }

    /// Leaves out the weights that match this pattern, whatever else they match.
    pub fn except(mut self, pattern: &str) -> Self {
        self.except.push(pattern.to_owned());
        self
    }

    /// Like [`load_weights`], for the chosen weights. The result has exactly those that were read.
    ///
    /// Each chosen parameter must be in the file, in its shape, and the others may be missing or have any shape. It is
    /// an error if a pattern matches nothing in the program, or if nothing is read, in all or for a pattern of
    /// [`only`](Self::only).
    pub fn load(&self, path: impl AsRef<Path>, program: &Program) -> Result<Scope> {
        let interface = &program.graph.interface;
        for pattern in self.only.iter().chain(&self.except) {
            interface.require_match_among(pattern, &|name| is_weight(program, name))?;
        }
        let matches = |patterns: &[String], name: &str| patterns.iter().any(|pattern| interface.matches(pattern, name));
        let chosen = |name: &str| (self.only.is_empty() || matches(&self.only, name)) && !matches(&self.except, name);
        whole::read(path.as_ref(), |bytes| {
            let scope = read_weights(bytes, program, &chosen)?;
            for pattern in &self.only {
                let is_read = scope.iter().any(|(name, _)| interface.matches(pattern, name));
                ensure!(is_read, Name, "all that `{pattern}` matches is left out, or missing from the file");
            }
            ensure!(scope.iter().len() > 0, Name, "all weights are left out, or missing from the file");
            Ok(scope)
        })
    }
}

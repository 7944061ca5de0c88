//! Files of named tensors.

use std::collections::BTreeSet;
use std::path::Path;

use super::checksum;
use crate::data::files::whole::{self, Contents};
use crate::data::files::{npz, safetensors};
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
    whole::read(path.as_ref(), |contents| Ok(read(contents, &|_| true)?.tensors))
}

/// Like [`load_tensors`], from the contents of a file.
pub fn tensors_from_bytes(bytes: &[u8]) -> Result<Scope> {
    Ok(read(Contents::of(bytes), &|_| true)?.tensors)
}

/// Reads the `wanted` tensors of a file in either format.
///
/// The checksum of a `.rill` file is verified too, but only if it is still at its fixed offset. If another tool has
/// rewritten the file and moved it, it no longer describes the bytes.
fn read(mut contents: Contents<'_>, wanted: &dyn Fn(&str) -> bool) -> Result<Stored> {
    let head = contents.head(safetensors::PREFIX + 1)?;
    if matches!(head[..], [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..])
        && head.get(safetensors::PREFIX) != Some(&b'{')
    {
        let mut archive = npz::Archive::new(contents)?;
        let names: BTreeSet<_> = archive.names.iter().cloned().collect_dyn();
        let chosen = archive.names.clone().into_iter().enumerate().filter(|(_, name)| wanted(name));
        let array =
            |(index, name)| archive.array(index).map_err(|e| e.context(format_args!("`{name}`"))).map(|it| (name, it));
        return Ok(Stored { tensors: chosen.map(array).collect_dyn::<Result<_>>()?, names });
    }
    let mut file = safetensors::File::open(contents)?;
    let tensors = Scope::from_iter(file.tensors(wanted)?);
    if file.metadata.get(checksum::KEY).is_some_and(|digits| file.head.get(checksum::DIGITS) == Some(digits.as_bytes()))
    {
        checksum::verify(&mut file)?;
    }
    Ok(Stored { tensors, names: file.names() })
}

/// Some tensors of a file, and the names of all.
struct Stored {
    tensors: Scope,
    names: BTreeSet<String>,
}

/// Reads the state of `program` from a safetensors or `.npz` file, by name.
///
/// Each parameter must be there, in its shape. Other state, such as running statistics, is read if it is
/// there. Tensors that the program lacks are left out, and so is the state of optimizers and random draws.
/// Floats are converted to the declared dtype. To read only some of the parameters, see [`PartialWeights`].
pub fn load_weights(path: impl AsRef<Path>, program: &Program) -> Result<Scope> {
    whole::read(path.as_ref(), |contents| read_weights(contents, program, &|_| true))
}

/// Reads the state of `program` whose names are `chosen`.
fn read_weights(contents: Contents<'_>, program: &Program, chosen: &dyn Fn(&str) -> bool) -> Result<Scope> {
    let graph = &program.graph;
    let mut scope = Scope::new();
    let Stored { tensors, names } = read(contents, &|name| is_weight(program, name) && chosen(name))?;
    for (name, declared) in graph.interface.declarations.iter().filter(|(name, _)| chosen(name)) {
        let tensor = match (&declared.kind, tensors.find(name)) {
            (Kind::Parameter(_), None) => {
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
        whole::read(path.as_ref(), |contents| {
            let scope = read_weights(contents, program, &chosen)?;
            for pattern in &self.only {
                let is_read = scope.iter().any(|(name, _)| interface.matches(pattern, name));
                ensure!(is_read, Name, "all that `{pattern}` matches is left out, or missing from the file");
            }
            ensure!(scope.iter().len() > 0, Name, "all weights are left out, or missing from the file");
            Ok(scope)
        })
    }
}

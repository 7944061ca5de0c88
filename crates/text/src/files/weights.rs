//! A model's weights, in one safetensors file or in shards.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rillgraph::formats::load_tensors;
use rillgraph::{DType, Scope};

use super::{Folder, Settings};

pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The weights of a folder, or None if it has no safetensors.
pub(crate) fn load_weights(folder: &Folder) -> Result<Option<Scope>> {
    if let Some(path) = folder.file(WEIGHTS)? {
        return load_safetensors(&path).map(Some);
    }
    let Some(index) = folder.text(WEIGHTS_INDEX)? else { return Ok(None) };
    let shard_of = Settings::parse(WEIGHTS_INDEX, Some(&index))?.nested("weight_map")?;
    let shards = shard_of.values.keys().filter_map(|name| shard_of.text(name).transpose());
    let mut weights = Scope::new();
    for shard in shards.collect::<Result<BTreeSet<_>>>()? {
        let own = load_safetensors(&folder.required_file(shard).context(WEIGHTS_INDEX)?)?;
        let repeated = own.iter().find(|(name, _)| weights.get(name).is_ok());
        ensure!(repeated.is_none(), "`{}` is in two shards", repeated.map_or("", |(name, _)| name));
        weights.set_all(&own);
    }
    Ok(Some(weights))
}

/// The tensors of a file with all floats in f32, under the names that `transformers` gives them.
pub(crate) fn load_safetensors(path: &Path) -> Result<Scope> {
    const POINTER: &[u8; 23] = b"version https://git-lfs";

    let mut start = [0; POINTER.len()];
    let is_pointer = File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *POINTER;
    ensure!(!is_pointer, "{} is only a pointer to its contents; fetch those with `git lfs pull`", path.display());
    let mut stored = load_tensors(path)?;
    let mut weights = Scope::new();
    // Each tensor is dropped once it is widened, so that the file is not in memory beside its copy.
    for name in Vec::from_iter(stored.iter().map(|(name, _)| name.to_owned())) {
        let Some(tensor) = stored.remove(&name) else { continue };
        let needs_cast = tensor.dtype().is_float() && tensor.dtype() != DType::F32;
        // The first BERT models have TensorFlow's names for the parameters of their norms.
        let name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias");
        weights.set(&name, if needs_cast { tensor.cast(DType::F32)? } else { tensor });
    }
    Ok(weights)
}

//! What a run is made from. A checkpoint records it, so that `--resume` notices when it has changed.
//!
//! Files are known by their contents and never by their paths, so a run can be moved to another folder or machine.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rillgraph::formats::Model;
use serde_json::{Map, Value as Json, json};

use super::{Arguments, Setup};

/// An object with these keys:
///
/// - `model`: the fingerprints of the model's file and of those of `--bind`
/// - `weights`: the checksum of each stored value of the model, since ONNX may keep those in further files
/// - `prediction`: the value that a standard loss is attached to
/// - `columns`: the columns of each input, and under `--target` those of the target
/// - `data`: the fingerprints of the files of `--data`
pub(super) struct Provenance(pub(super) Json);

impl Provenance {
    pub(super) fn new(arguments: &Arguments, model: &Model, setup: &Setup) -> Result<Self> {
        let files = |paths: &[PathBuf]| paths.iter().map(|path| fingerprint(path)).collect::<Result<Vec<_>>>();
        let weights = model.scope.iter().map(|(name, it)| (name.to_owned(), crc32fast::hash(it.as_bytes()).into()));
        // The name of the target's input depends on which names the model has taken.
        let key = |input| if setup.objective.target.as_deref() == Some(input) { "--target" } else { input };
        let columns = setup.source.feeder.sources().map(|(input, columns)| (key(input).to_owned(), json!(columns)));
        // A folder is known by its weights alone.
        let file = std::slice::from_ref(&arguments.model).iter().filter(|path| !crate::text::is_folder(path));
        Ok(Self(json!({
            "model": files(&Vec::from_iter(file.chain(&arguments.import.bind).cloned()))?,
            "weights": Map::from_iter(weights),
            "prediction": setup.objective.prediction,
            "columns": Map::from_iter(columns),
            "data": files(&arguments.data)?,
        })))
    }

    fn entries(&self, key: &str) -> impl Iterator<Item = (&String, &Json)> {
        self.0[key].as_object().into_iter().flatten()
    }

    pub(super) fn has_model_of(&self, earlier: &Self) -> bool {
        // Another release may import other values as weights, so only those that both have are compared.
        let is_unchanged = |(name, checksum)| self.0["weights"].get(name).is_none_or(|own| own == checksum);
        self.0["model"] == earlier.0["model"] && earlier.entries("weights").all(is_unchanged)
    }

    pub(super) fn prediction(&self) -> &Json {
        &self.0["prediction"]
    }

    pub(super) fn has_data_of(&self, earlier: &Self) -> bool {
        self.0["data"] == earlier.0["data"]
    }

    /// Fails with the first difference, unless all inputs have the columns that they had.
    pub(super) fn require_columns_of(&self, earlier: &Self) -> Result<()> {
        for (input, columns) in earlier.entries("columns") {
            match self.0["columns"].get(input) {
                Some(own) if own == columns => {}
                Some(own) => {
                    bail!("`{input}` was read from {}, and would now be from {}", listed(columns), listed(own))
                }
                None => bail!("`{input}` was read from {}, and would now not be read", listed(columns)),
            }
        }
        Ok(())
    }
}

/// The first few names of a list, as `--columns` takes them.
fn listed(columns: &Json) -> String {
    const MOST_SHOWN: usize = 12;

    let names = Vec::from_iter(columns.as_array().into_iter().flatten().filter_map(Json::as_str));
    let rest = if names.len() > MOST_SHOWN { ",..." } else { "" };
    format!("`{}{rest}`", names[..names.len().min(MOST_SHOWN)].join(","))
}

/// The length and the CRC-32 of a file.
fn fingerprint(path: &Path) -> Result<String> {
    let read = || {
        let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
        let mut hasher = crc32fast::Hasher::new();
        let mut total = 0;
        while let bytes @ [_, ..] = file.fill_buf()? {
            let len = bytes.len();
            hasher.update(bytes);
            total += len as u64;
            file.consume(len);
        }
        anyhow::Ok(format!("{total}:{:08x}", hasher.finalize()))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

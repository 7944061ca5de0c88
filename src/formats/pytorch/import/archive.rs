//! The zip file: its program, and the tensors that it stores.

use std::io::Read;

use rillgraph_kernels::AlignedBytes;
use serde_json::Value as Json;
use zip::read::{ArchiveOffset, Config};
use zip::result::ZipError;

use super::schema::{ExportedProgram, PayloadConfig, TensorMeta, Versioned};
use crate::data::files::whole::Contents;
use crate::erased::IteratorExt;
use crate::error::{Error, Result, ensure, error};
use crate::formats::json::{SchemaError, typed};
use crate::limits::require_backed;
use crate::tensor::Tensor;

const SCHEMA: u64 = 8;
const FOLDERS: [&str; 2] = ["weights", "constants"];

pub(super) struct Archive<'a> {
    zip: zip::ZipArchive<Contents<'a>>,
    /// The folder that all entries are in.
    top: String,
    /// The size of the file.
    len: u64,
    /// The bytes of all tensors that have been read, which the size of the file must justify.
    taken: u64,
    /// The name of its program, which is part of the names of the entries.
    name: String,
    /// What each of the `FOLDERS` holds.
    configs: [PayloadConfig; 2],
}

/// Where a tensor is stored. Tied weights have equal places.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub(super) entry: String,
    meta: TensorMeta,
}

fn export_again(error: Error) -> Error {
    error.hint("with PyTorch 2.9 or later, call `torch.export.save(torch.export.export(module, inputs), path)`")
}

fn not_valid(entry: &str, why: &SchemaError) -> Error {
    error!(Format, "its entry {entry:?} is not valid: {why}")
}

impl<'a> Archive<'a> {
    pub(super) fn open(contents: Contents<'a>) -> Result<Self> {
        let len = contents.len();
        // A search for the start could find that of the archive of sample inputs inside.
        let config = Config { archive_offset: ArchiveOffset::Known(0) };
        let zip = zip::ZipArchive::with_config(config, contents)
            .map_err(|why| export_again(error!(Format, "this is no `.pt2` archive, or it is damaged: {why}")))?;
        let names: Vec<_> = zip.file_names().filter_map(Result::ok).collect_dyn();
        let top_of = |entry: &str| names.iter().find_map(|name| name.strip_suffix(entry).map(str::to_owned));
        let programs =
            names.iter().filter_map(|name| name.strip_suffix("_weights_config.json")?.rsplit_once("data/weights/"));
        let programs: Vec<_> = programs.map(|(top, name)| (top.to_owned(), name.to_owned())).collect_dyn();
        ensure!(programs.len() < 2, Unsupported, "it has {} programs, and only one can be imported", programs.len());
        let Some((top, name)) = programs.into_iter().next() else {
            return Err(export_again(match (top_of("data.pkl"), top_of(".json")) {
                (Some(_), None) => error!(Format, "this is a pickle of `torch.save` or `torch.jit.save`"),
                _ => error!(Format, "this is no `.pt2` archive, or one of a PyTorch before 2.9, with pickled weights"),
            }));
        };
        let mut archive = Self { zip, top, len, taken: 0, name, configs: Default::default() };
        let order = archive.entry("byteorder")?;
        ensure!(order.is_none_or(|order| *order == *b"little"), Unsupported, "its tensors are big-endian");
        for (index, folder) in FOLDERS.iter().enumerate() {
            let name = format!("data/{folder}/{}_{folder}_config.json", archive.name);
            if let Some(json) = archive.json(&name)? {
                archive.configs[index] = typed(&json).map_err(|why| not_valid(&name, &why))?;
            }
        }
        Ok(archive)
    }

    fn entry(&mut self, name: &str) -> Result<Option<AlignedBytes>> {
        let damaged = |why: &dyn std::fmt::Display| error!(Format, "its entry {name:?} is damaged: {why}");
        let mut entry = match self.zip.by_name(&format!("{}{name}", self.top)) {
            Err(ZipError::FileNotFound) => return Ok(None),
            entry => entry.map_err(|why| damaged(&why))?,
        };
        let len = entry.size();
        require_backed(len, self.len).map_err(|error| error.context(format_args!("its entry {name:?}")))?;
        let mut bytes =
            AlignedBytes::try_zeroed(len as usize).ok_or_else(|| error!(Memory, "cannot allocate {len} bytes"))?;
        let found = std::io::copy(&mut entry.by_ref().take(len), &mut &mut bytes[..]).map_err(|why| damaged(&why))?;
        // Reading on to the end checks the checksum.
        let beyond = entry.read(&mut [0]).map_err(|why| damaged(&why))?;
        ensure!(found == len && beyond == 0, Format, "its entry {name:?} does not have the {len} bytes that it claims");
        Ok(Some(bytes))
    }

    fn json(&mut self, name: &str) -> Result<Option<Json>> {
        let Some(bytes) = self.entry(name)? else { return Ok(None) };
        serde_json::from_slice(&bytes).map(Some).map_err(|why| error!(Format, "{name:?} is no JSON: {why}"))
    }

    pub(super) fn program(&mut self) -> Result<ExportedProgram> {
        let name = format!("models/{}.json", self.name);
        let no_program = || export_again(error!(Format, "it has no program of schema {SCHEMA}"));
        let json = self.json(&name)?.ok_or_else(no_program)?;
        let Versioned { schema_version } = typed(&json).map_err(|why| export_again(not_valid(&name, &why)))?;
        match schema_version.major {
            SCHEMA => typed(&json).map_err(|why| not_valid(&name, &why)),
            newer @ SCHEMA.. => {
                Err(error!(Unsupported, "it has schema {newer}, not {SCHEMA}").hint("upgrade rillgraph"))
            }
            _ => Err(no_program()),
        }
    }

    /// Finds a weight or constant by its name in the module.
    pub(super) fn place(&self, name: &str) -> Result<Place> {
        let found = FOLDERS.iter().zip(&self.configs).find_map(|(folder, it)| Some((folder, it.config.get(name)?)));
        let (folder, payload) = found.ok_or_else(|| error!(Format, "it is not in the archive"))?;
        if payload.use_pickle {
            let error = error!(Unsupported, "it is pickled, as a subclass of `Tensor` is");
            return Err(error.hint("make it a plain tensor, and call `torch.export.export` again"));
        }
        let meta = payload.tensor_meta.clone().ok_or_else(|| error!(Format, "`tensor_meta` is missing"))?;
        Ok(Place { entry: format!("data/{folder}/{}", payload.path_name), meta })
    }

    /// Copies a tensor out of its storage, into row-major order.
    pub(super) fn tensor(&mut self, place: &Place) -> Result<Tensor> {
        let storage = self.entry(&place.entry)?;
        let storage = storage.ok_or_else(|| error!(Format, "its entry {:?} is missing", place.entry))?;
        let dtype = place.meta.dtype()?;
        let layout = place.meta.storage_layout().ok_or_else(|| error!(Format, "its layout is not valid"))?;
        if layout.sizes.contains(&0) {
            return Tensor::zeros(dtype, layout.sizes);
        }
        let size = dtype.size();
        let axes = layout.sizes.iter().zip(&layout.strides);
        let last =
            axes.clone().fold(layout.offset, |at, (len, &stride)| at.saturating_add((len - 1).saturating_mul(stride)));
        ensure!(last < storage.len() / size, Format, "its entry {:?} is cut short", place.entry);
        // Tensors may share a storage, and a stride of zero repeats elements.
        self.taken =
            self.taken.saturating_add(layout.sizes.iter().fold(size, |len, &it| len.saturating_mul(it)) as u64);
        require_backed(self.taken, self.len)?;
        if layout.is_contiguous() && layout.offset == 0 && (last + 1) * size == storage.len() {
            return Tensor::loaded(dtype, &layout.sizes, storage.into());
        }
        if layout.is_contiguous() {
            return Tensor::from_bytes(dtype, layout.sizes, &storage[layout.offset * size..(last + 1) * size]);
        }
        let mut tensor = Tensor::zeros(dtype, &layout.sizes)?;
        for (index, element) in tensor.bytes_mut().chunks_mut(size).enumerate() {
            let mut rest = index;
            let mut at = layout.offset;
            for (len, stride) in axes.clone().rev() {
                at += rest % len * stride;
                rest /= len;
            }
            element.copy_from_slice(&storage[at * size..][..size]);
        }
        Ok(tensor)
    }
}

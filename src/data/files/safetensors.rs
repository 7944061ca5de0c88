//! The safetensors container: the length of a JSON header, that header, and the data of all tensors.

use std::collections::{BTreeMap, BTreeSet};

use rillgraph_kernels::AlignedBytes;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::{Value, json};

use super::Input;
use super::whole::Contents;
use crate::erased::{IteratorExt, SliceExt};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Tensor};

const METADATA: &str = "__metadata__";
/// The bytes before the header, which give its length.
pub(crate) const PREFIX: usize = size_of::<u64>();
/// The most that readers accept.
const MAX_HEADER: usize = 100_000_000;

const DTYPES: [(DType, Dtype); 14] = [
    (DType::Bool, Dtype::BOOL),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::Complex64, Dtype::C64),
];

/// A file in pieces, which borrows the data of its tensors.
pub(crate) struct Layout<'a> {
    /// The prefix and the header.
    pub(crate) head: Vec<u8>,
    data: Vec<&'a [u8]>,
}

impl<'a> Layout<'a> {
    /// The header has `metadata` first and in order, which the crate's writer cannot promise. Equal
    /// contents give equal bytes.
    pub(crate) fn new(tensors: impl Iterator<Item = (&'a str, &'a Tensor)>, metadata: &[(&str, &str)]) -> Result<Self> {
        let pairs: Vec<_> =
            metadata.iter().map(|(key, value)| format!("{}:{}", json!(key), json!(value))).collect_dyn();
        let mut header = format!("{{\"{METADATA}\":{{{}}}", pairs.join(","));
        let mut sorted: Vec<_> = tensors.collect_dyn();
        // Wide elements first, so that all are aligned.
        sorted.sort_dyn_by_key(|&(name, tensor)| (std::cmp::Reverse(tensor.dtype().size()), name));
        let mut end = 0;
        for &(name, tensor) in &sorted {
            ensure!(name != METADATA, Format, "a tensor cannot be saved as `{METADATA}`");
            ensure!(tensor.offsets().is_empty(), Format, "`{name}` has sequence levels, which safetensors cannot hold");
            let dtype = DTYPES.iter().find(|pair| pair.0 == tensor.dtype()).map(|pair| pair.1);
            let offsets = [end, end + tensor.as_bytes().len()];
            header += &format!(
                ",{}:{}",
                json!(name),
                json!({ "dtype": dtype, "shape": tensor.shape(), "data_offsets": offsets })
            );
            end = offsets[1];
        }
        let mut header = (header + "}").into_bytes();
        header.resize(header.len().next_multiple_of(PREFIX), b' ');
        ensure!(
            header.len() <= MAX_HEADER,
            Format,
            "the header would have {} bytes, and {MAX_HEADER} is the most",
            header.len()
        );
        let head = [&(header.len() as u64).to_le_bytes()[..], &header].concat();
        Ok(Self { head, data: sorted.iter().map(|(_, tensor)| tensor.as_bytes()).collect_dyn() })
    }

    pub(crate) fn parts(&self) -> Vec<&[u8]> {
        [&[&self.head[..]], &self.data[..]].concat()
    }
}

/// The metadata of a file, whose data need not be whole, and the length that its header gives it.
fn header(bytes: &[u8]) -> Result<(BTreeMap<String, String>, u64)> {
    let (len, rest) =
        bytes.split_first_chunk::<PREFIX>().ok_or_else(|| error!(Format, "the file is empty or cut short"))?;
    ensure!(rest.first().is_none_or(|&first| first == b'{'), Format, "this is no safetensors file, or it is damaged");
    let text = usize::try_from(u64::from_le_bytes(*len)).ok().and_then(|len| rest.get(..len));
    let text = text.ok_or_else(|| error!(Format, "the file is cut short or damaged: it ends inside its header"))?;
    let damaged = |why| error!(Format, "the header is damaged: {why}");
    let mut header: BTreeMap<String, Value> = serde_json::from_slice(text).map_err(damaged)?;
    let metadata: Option<_> = serde_json::from_value(header.remove(METADATA).unwrap_or_default()).map_err(damaged)?;
    let data = header.values().filter_map(|entry| entry["data_offsets"][1].as_u64()).max().unwrap_or(0);
    Ok((metadata.unwrap_or_default(), data.saturating_add((PREFIX + text.len()) as u64)))
}

/// As much of a file as its header gives it, which must be all.
pub(super) fn contents(input: &mut Input) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.append(PREFIX, &mut bytes)?;
    let len = bytes.first_chunk().map_or(0, |&len| u64::from_le_bytes(len));
    input.append(len.min(MAX_HEADER as u64) as usize, &mut bytes)?;
    let whole = header(&bytes)?.1;
    input.append(usize::try_from(whole).unwrap_or(usize::MAX) - bytes.len(), &mut bytes)?;
    ensure!(input.is_at_end()?, Format, "the file is damaged: it has more than the {whole} bytes that it claims");
    Ok(bytes)
}

/// A file whose header has been read. Its data need not be whole.
pub(crate) struct File<'a> {
    pub(crate) contents: Contents<'a>,
    /// The prefix and the header.
    pub(crate) head: AlignedBytes,
    pub(crate) metadata: BTreeMap<String, String>,
    /// The length that the header gives it.
    claimed_len: u64,
}

impl<'a> File<'a> {
    pub(crate) fn open(mut contents: Contents<'a>) -> Result<Self> {
        let len = contents.head(PREFIX)?.first_chunk().map_or(0, |&len| u64::from_le_bytes(len));
        let head = contents.head(PREFIX + len.clamp(1, MAX_HEADER as u64) as usize)?;
        let (metadata, claimed_len) = header(&head)?;
        Ok(Self { contents, head, metadata, claimed_len })
    }

    pub(crate) fn require_whole(&self) -> Result<()> {
        let (len, expected) = (self.contents.len(), self.claimed_len);
        ensure!(len >= expected, Format, "the file is cut short: it has {len} of {expected} bytes");
        ensure!(len == expected, Format, "the file is damaged: it has {len} bytes instead of {expected}");
        Ok(())
    }

    /// The entries of the header. The crate checks that they divide the data between them, each as its type needs.
    fn entries(&self) -> Result<Metadata> {
        serde_json::from_slice(&self.head[PREFIX..]).map_err(|why| error!(Format, "the file is damaged: {why}"))
    }

    pub(crate) fn names(&self) -> BTreeSet<String> {
        self.entries().map(|entries| entries.tensors().into_keys().collect_dyn()).unwrap_or_default()
    }

    /// Reads the tensors that are `wanted`.
    pub(crate) fn tensors(&mut self, wanted: &dyn Fn(&str) -> bool) -> Result<BTreeMap<String, Tensor>> {
        self.require_whole()?;
        let entries = self.entries()?;
        let mut chosen: Vec<_> = entries.tensors().into_iter().filter(|(name, _)| wanted(name)).collect_dyn();
        // The crate gives them in no fixed order, and the same file should always give the same error.
        chosen.sort_dyn_by_key(|(name, entry)| (entry.data_offsets, name.clone()));
        let mut tensors = BTreeMap::new();
        for (name, entry) in chosen {
            let dtype = DTYPES.iter().find(|pair| pair.1 == entry.dtype).map(|pair| pair.0);
            let dtype =
                dtype.ok_or_else(|| error!(Format, "`{name}` is of {}, which is not supported", entry.dtype))?;
            let (start, end) = entry.data_offsets;
            // Quantised weights are words, which are prepacked in place and so keep this memory.
            let allocate =
                if dtype == DType::U32 { AlignedBytes::try_zeroed_for_weight } else { AlignedBytes::try_zeroed };
            let mut bytes =
                allocate(end - start).ok_or_else(|| error!(Memory, "cannot allocate {} bytes", end - start))?;
            self.contents.read_at((self.head.len() + start) as u64, &mut bytes)?;
            let tensor = Tensor::loaded(dtype, &entry.shape, bytes.into())
                .map_err(|error| error.with_kind(crate::ErrorKind::Format).context(format_args!("`{name}`")))?;
            tensors.insert(name, tensor);
        }
        Ok(tensors)
    }
}

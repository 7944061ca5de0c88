//! Reading a case file.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;

use rillgraph::{DType, Tensor};
use safetensors::tensor::{Dtype, Metadata};

use crate::Result;

pub(crate) type Tensors = BTreeMap<String, Tensor>;

pub(crate) struct Case {
    pub(crate) params: Tensors,
    /// With their offsets as the sequence level of each tensor that has a row per token.
    pub(crate) batches: Vec<Tensors>,
    pub(crate) metadata: HashMap<String, String>,
}

impl Case {
    /// Reads one tensor at a time, so that the file is never in memory beside them.
    pub(crate) fn read(path: &str) -> Result<Self> {
        let mut file = File::open(path).map_err(|why| format!("{path}: {why}"))?;
        let mut next = |len: u64| -> Result<Vec<u8>> {
            let mut bytes = Vec::new();
            let complete = (&mut file).take(len).read_to_end(&mut bytes)? as u64 == len;
            if complete { Ok(bytes) } else { Err(format!("{path} is cut short, or is no safetensors file").into()) }
        };
        let header_len = u64::from_le_bytes(next(8)?[..].try_into()?);
        let header: Metadata = serde_json::from_slice(&next(header_len)?)?;

        let mut params = Tensors::new();
        let mut batches = BTreeMap::<usize, Tensors>::new();
        for key in header.offset_keys() {
            let info = header.info(&key).ok_or("the header lacks a tensor")?;
            let dtype = match info.dtype {
                Dtype::F32 => DType::F32,
                Dtype::I64 => DType::I64,
                other => return Err(format!("{key} is of {other}").into()),
            };
            let bytes = next((info.data_offsets.1 - info.data_offsets.0) as u64)?;
            let tensor = Tensor::from_bytes(dtype, &info.shape, &bytes)?;
            match (key.strip_prefix("param."), key.strip_prefix("batch.").and_then(|rest| rest.split_once('.'))) {
                (Some(name), _) => params.insert(name.to_owned(), tensor),
                (_, Some((index, name))) => batches.entry(index.parse()?).or_default().insert(name.to_owned(), tensor),
                _ => return Err(format!("{key} is neither a parameter nor in a batch").into()),
            };
        }
        let metadata = header.metadata().clone().unwrap_or_default();
        let workload = metadata.get("workload").map_or("", String::as_str);
        let batches = batches.into_values().map(|batch| into_sequences(batch, workload)).collect::<Result<_>>()?;
        Ok(Self { params, batches, metadata })
    }
}

fn into_sequences(mut batch: Tensors, workload: &str) -> Result<Tensors> {
    let Some(offsets) = batch.remove("offsets") else { return Ok(batch) };
    let offsets: Vec<usize> = offsets.as_slice::<i64>()?.iter().map(|&offset| offset as usize).collect();
    let is_per_token = |name: &str| name != "labels" || workload != "transformer";
    let level =
        |name: &str, tensor: Tensor| if is_per_token(name) { tensor.with_offsets(offsets.clone()) } else { Ok(tensor) };
    batch.into_iter().map(|(name, tensor)| Ok((name.clone(), level(&name, tensor)?))).collect()
}

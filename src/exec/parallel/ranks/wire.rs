//! The messages that ranks exchange. All ranks run the same build, so the format is native and has no version.

use std::hash::{BuildHasher, Hash};

use crate::error::{Result, error};
use crate::tensor::{DType, Tensor};

/// Some tensors, with a byte that says what they are for.
pub(super) struct Message {
    pub(super) tag: u8,
    pub(super) tensors: Vec<Tensor>,
}

/// Text as a tensor, to be sent.
pub(super) fn text(text: &str) -> Tensor {
    Tensor::new([text.len()], text).expect("a vector has its length")
}

/// Numbers as a tensor, to be sent.
pub(super) fn numbers(numbers: &[u64]) -> Tensor {
    Tensor::new([numbers.len()], numbers).expect("a vector has its length")
}

/// A hash that is the same in every process, by which ranks compare values without sending them.
pub(super) fn digest(value: impl Hash) -> u64 {
    rustc_hash::FxBuildHasher.hash_one(value)
}

pub(super) fn encode(tag: u8, tensors: &[Tensor]) -> Vec<u8> {
    let mut bytes = vec![tag];
    for tensor in tensors {
        let dtype = DType::ALL.iter().position(|&dtype| dtype == tensor.dtype()).expect("the list is complete");
        bytes.push(dtype as u8);
        encode_list(&mut bytes, &[tensor.offsets().len()]);
        encode_list(&mut bytes, tensor.shape());
        tensor.offsets().iter().for_each(|offsets| encode_list(&mut bytes, offsets));
        bytes.extend(tensor.as_bytes());
    }
    bytes
}

fn encode_list(bytes: &mut Vec<u8>, list: &[usize]) {
    for &number in [list.len()].iter().chain(list) {
        bytes.extend((number as u64).to_ne_bytes());
    }
}

pub(super) fn decode(mut bytes: &[u8]) -> Result<Message> {
    let unreadable = || error!(Rank, "a message cannot be read; all ranks must run the same build");
    let tag = *bytes.split_off_first().ok_or_else(unreadable)?;
    let mut tensors = Vec::new();
    while !bytes.is_empty() {
        tensors.push(decode_tensor(&mut bytes).ok_or_else(unreadable)?);
    }
    Ok(Message { tag, tensors })
}

fn decode_tensor(bytes: &mut &[u8]) -> Option<Tensor> {
    let dtype = *DType::ALL.get(usize::from(*bytes.split_off_first()?))?;
    let level_count = *decode_list(bytes)?.first()?;
    let shape = decode_list(bytes)?;
    let levels = (0..level_count).map(|_| decode_list(bytes)).collect::<Option<_>>()?;
    let len = shape.iter().try_fold(dtype.size(), |len, &size| len.checked_mul(size))?;
    Some(Tensor::from_bytes(dtype, shape, bytes.split_off(..len)?).ok()?.with_levels(levels))
}

fn decode_list(bytes: &mut &[u8]) -> Option<Vec<usize>> {
    let mut number = || usize::try_from(u64::from_ne_bytes(bytes.split_off(..8)?.try_into().ok()?)).ok();
    (0..number()?).map(|_| number()).collect()
}

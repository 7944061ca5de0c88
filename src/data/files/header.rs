//! How an array lies in an IDX or `.npy` file.

use std::io::Read;

use ndarray::ArrayViewD;

use super::Input;
use crate::erased::IteratorExt;
use crate::error::{ErrorKind, Result, error};
use crate::tensor::{DType, Tensor};

pub(super) struct Header {
    dtype: DType,
    pub(super) shape: Vec<usize>,
    is_big_endian: bool,
    pub(super) is_column_major: bool,
}

impl Header {
    pub(super) fn of_idx(input: &mut Input<impl Read>) -> Result<Self> {
        let [0, 0, code, rank] = input.next_bytes(4)?[..] else { return Err(error!(Format, "this is no IDX file")) };
        let dtypes =
            [(8, DType::U8), (9, DType::I8), (11, DType::I16), (12, DType::I32), (13, DType::F32), (14, DType::F64)];
        let dtype =
            dtypes.iter().find(|pair| pair.0 == code).ok_or_else(|| error!(Format, "{code:#x} is no dtype of IDX"))?.1;
        let shape = input
            .next_bytes(4 * usize::from(rank))?
            .as_chunks()
            .0
            .iter()
            .map(|&size| u32::from_be_bytes(size) as usize)
            .collect_dyn();
        Ok(Self { dtype, shape, is_big_endian: true, is_column_major: false })
    }

    /// The header is a Python dictionary with three keys. The crates that parse it all need a C compiler.
    pub(super) fn of_npy(input: &mut Input<impl Read>) -> Result<Self> {
        let start = input.next_bytes(8)?;
        let Some([version @ 1..=3, _]) = start.strip_prefix(b"\x93NUMPY") else {
            return Err(error!(Format, "this is no `.npy` file"));
        };
        let len = input
            .next_bytes(if *version == 1 { 2 } else { 4 })?
            .iter()
            .rev()
            .fold(0, |len, &byte| len << 8 | usize::from(byte));
        let text = String::from_utf8_lossy(&input.next_bytes(len)?).replace('"', "'").replace(char::is_whitespace, "");
        let damaged = || error!(Format, "the header is damaged");
        let after = |key: &str| Ok(text.split_once(&format!("'{key}':")).ok_or_else(damaged)?.1);

        let descr = after("descr")?.strip_prefix('\'').and_then(|rest| rest.split('\'').next()).unwrap_or("a record");
        let dtype = match descr.trim_start_matches(['<', '>', '|', '=']) {
            "b1" => Some(DType::Bool),
            "c8" => Some(DType::Complex64),
            code => code
                .split_at_checked(1)
                .and_then(|(kind, bytes)| format!("{kind}{}", 8 * u32::from(bytes.parse::<u8>().ok()?)).parse().ok()),
        };
        let dtype = dtype.ok_or_else(|| {
            error!(Format, "only arrays of plain numbers can be read, and this has the dtype `{descr}`")
        })?;
        let sizes = after("shape")?.strip_prefix('(').and_then(|rest| rest.split_once(')')).ok_or_else(damaged)?.0;
        let shape = sizes.split_terminator(',').map(|size| size.trim_end_matches('L').parse().map_err(|_| damaged()));
        let is_column_major = after("fortran_order")?.starts_with("True");
        Ok(Self {
            dtype,
            shape: shape.collect_dyn::<Result<_>>()?,
            is_big_endian: descr.starts_with('>'),
            is_column_major,
        })
    }

    /// How many bytes its elements take in a `shape`.
    pub(super) fn bytes(&self, shape: &[usize]) -> usize {
        shape.iter().fold(self.dtype.size(), |len, &size| len.saturating_mul(size))
    }

    /// Reads elements of the array as a tensor of `shape`.
    pub(super) fn read(&self, input: &mut Input<impl Read>, shape: &[usize], bytes: &mut Vec<u8>) -> Result<Tensor> {
        let size = self.dtype.size();
        input.read_next(self.bytes(shape), bytes)?;
        let unit = if self.dtype == DType::Complex64 { size / 2 } else { size };
        if self.is_big_endian && unit > 1 {
            bytes.chunks_mut(unit).for_each(<[u8]>::reverse);
        }
        if self.is_column_major && !bytes.is_empty() {
            let stored: Vec<_> = shape.iter().rev().copied().chain([size]).collect_dyn();
            let view = ArrayViewD::from_shape(stored, bytes).expect("the bytes fill the shape");
            *bytes = view
                .permuted_axes((0..shape.len()).rev().chain([shape.len()]).collect_dyn::<Vec<_>>())
                .iter()
                .copied()
                .collect();
        }
        Tensor::from_bytes(self.dtype, shape, bytes).map_err(|error| error.with_kind(ErrorKind::Format))
    }
}

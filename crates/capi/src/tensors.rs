//! Feeds and results.

use std::ffi::{CString, c_char, c_void};

use anyhow::{Context, Result};
use rillgraph::{DType, Tensor};

use crate::pointers::{free, items, text};
use crate::status::c_string;

/// The type of a tensor's elements.
#[repr(C)]
#[allow(non_camel_case_types, missing_docs, reason = "these are their names in C")]
pub enum RgDtype {
    RG_F32 = 0,
    RG_F64 = 1,
    RG_F16 = 2,
    RG_BF16 = 3,
    RG_I8 = 4,
    RG_I16 = 5,
    RG_I32 = 6,
    RG_I64 = 7,
    RG_U8 = 8,
    RG_U16 = 9,
    RG_U32 = 10,
    RG_U64 = 11,
    /// A byte that is 0 or 1.
    RG_BOOL = 12,
    /// Two f32.
    RG_COMPLEX64 = 13,
}

/// In the order of [`RgDtype`].
const DTYPES: [DType; 14] = {
    use DType::{BF16, Bool, Complex64, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    [F32, F64, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, Bool, Complex64]
};

pub(crate) fn read_dtype(number: u32) -> Result<DType> {
    DTYPES.get(number as usize).copied().with_context(|| format!("{number} is no RgDtype"))
}

/// Groups the rows of a tensor, or the sequences of the next level, into sequences.
#[repr(C)]
pub struct RgLevel {
    /// The number of sequences.
    pub count: usize,
    /// The length of each.
    pub lengths: *const usize,
}

/// A named tensor, in row-major order.
#[repr(C)]
pub struct RgTensor {
    /// UTF-8.
    pub name: *const c_char,
    /// An RgDtype.
    pub dtype: u32,
    /// The number of axes.
    pub rank: usize,
    /// The size of each. If it is ragged, the first is the number of rows in all.
    pub shape: *const usize,
    /// The elements.
    pub data: *const c_void,
    /// Their size in bytes.
    pub bytes: usize,
    /// The number of levels, which is 0 unless it is ragged.
    pub depth: usize,
    /// Outermost first.
    pub levels: *const RgLevel,
}

/// The results of a run. Only read them.
#[repr(C)]
pub struct RgTensors {
    /// How many there are.
    pub count: usize,
    /// They last as long as the list.
    pub tensors: *const RgTensor,
}

impl RgTensor {
    /// Its pointers must be valid.
    unsafe fn read<'a>(&self) -> Result<(&'a str, Tensor)> {
        let dtype = read_dtype(self.dtype)?;
        // SAFETY: the caller vouches for them.
        unsafe {
            let shape = items("shape", self.shape, self.rank)?;
            let data = items("data", self.data.cast(), self.bytes)?;
            let mut tensor = Tensor::from_bytes(dtype, shape, data)?;
            for level in items("levels", self.levels, self.depth)?.iter().rev() {
                tensor = tensor.with_lengths(items("lengths", level.lengths, level.count)?)?;
            }
            Ok((text("name", self.name)?, tensor))
        }
    }
}

/// Copies a list of feeds, whose pointers must be valid.
pub(crate) unsafe fn read_feeds<'a>(feeds: *const RgTensor, count: usize) -> Result<Vec<(&'a str, Tensor)>> {
    // SAFETY: the caller vouches for them.
    unsafe {
        let read = |(index, feed): (_, &RgTensor)| feed.read().with_context(|| format!("feed {index}"));
        items("feeds", feeds, count)?.iter().enumerate().map(read).collect()
    }
}

/// What a result points into. All of it is on the heap, or in the list of these.
struct Kept {
    name: CString,
    tensor: Tensor,
    levels: Vec<RgLevel>,
    _lengths: Vec<Vec<usize>>,
}

/// A pointer to this is one to its first field.
#[repr(C)]
struct OwnedTensors {
    list: RgTensors,
    _tensors: Vec<RgTensor>,
    _kept: Vec<Kept>,
}

impl RgTensors {
    pub(crate) fn boxed<'a>(results: impl Iterator<Item = (&'a str, Tensor)>) -> *mut Self {
        let keep = |(name, tensor): (&str, Tensor)| {
            let lengths = tensor.lengths();
            let levels = lengths.iter().map(|level| RgLevel { count: level.len(), lengths: level.as_ptr() }).collect();
            Kept { name: c_string(name), tensor, levels, _lengths: lengths }
        };
        let view = |Kept { name, tensor, levels, .. }: &Kept| RgTensor {
            name: name.as_ptr(),
            dtype: DTYPES.iter().position(|&dtype| dtype == tensor.dtype()).expect("C has all dtypes") as u32,
            rank: tensor.shape().len(),
            shape: tensor.shape().as_ptr(),
            data: tensor.as_bytes().as_ptr().cast(),
            bytes: tensor.as_bytes().len(),
            depth: levels.len(),
            levels: levels.as_ptr(),
        };
        let kept = Vec::from_iter(results.map(keep));
        let tensors = Vec::from_iter(kept.iter().map(view));
        let list = Self { count: tensors.len(), tensors: tensors.as_ptr() };
        Box::into_raw(Box::new(OwnedTensors { list, _tensors: tensors, _kept: kept })).cast()
    }
}

/// Frees the results of a run, with all that they point to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rg_tensors_free(tensors: *mut RgTensors) {
    // SAFETY: it came of `boxed`, by the header's contract.
    unsafe { free(tensors.cast::<OwnedTensors>()) }
}

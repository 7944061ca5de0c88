//! ONNX's dtypes and tensors.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use rillgraph_kernels::AlignedBytes;
use rustc_hash::FxHashMap;

use super::decode::Blobs;
use super::proto;
use crate::data::files::whole::Contents;
use crate::erased::IteratorExt;
use crate::error::{ErrorKind, Result, ensure, error};
use crate::limits::require_backed;
use crate::tensor::{DType, Scalar, Tensor};

/// In the order of their codes, from 1.
const DTYPES: [Result<DType, &str>; 26] = [
    Ok(DType::F32),
    Ok(DType::U8),
    Ok(DType::I8),
    Ok(DType::U16),
    Ok(DType::I16),
    Ok(DType::I32),
    Ok(DType::I64),
    Err("string"),
    Ok(DType::Bool),
    Ok(DType::F16),
    Ok(DType::F64),
    Ok(DType::U32),
    Ok(DType::U64),
    Ok(DType::Complex64),
    Err("complex128"),
    Ok(DType::BF16),
    Err("float8e4m3fn"),
    Err("float8e4m3fnuz"),
    Err("float8e5m2"),
    Err("float8e5m2fnuz"),
    Err("uint4"),
    Err("int4"),
    Err("float4e2m1"),
    Err("float8e8m0"),
    Err("uint2"),
    Err("int2"),
];

pub(super) fn dtype(code: i64) -> Result<DType> {
    match usize::try_from(code).ok().and_then(|code| DTYPES.get(code.checked_sub(1)?)) {
        Some(known) => known.map_err(|name| error!(Unsupported, "the dtype {name} is not supported")),
        None => Err(error!(Unsupported, "the dtype number {code} is not supported")),
    }
}

pub(super) fn code(dtype: DType) -> i32 {
    DTYPES.iter().position(|known| *known == Ok(dtype)).map_or(0, |index| index as i32 + 1)
}

pub(super) fn write(name: &str, tensor: &Tensor) -> proto::Tensor {
    let dims = tensor.shape().iter().map(|&size| size as i64).collect_dyn();
    let raw = Some(tensor.as_bytes().to_vec().into());
    proto::Tensor { name: name.to_owned(), dims, dtype: code(tensor.dtype()), raw, ..Default::default() }
}

/// Where the data of a model's tensors is, other than in their messages.
pub(super) struct Store<'a> {
    pub(super) blobs: Blobs,
    /// There is none if the model is not read from its path.
    pub(super) folder: Option<Folder<'a>>,
}

/// The folder of a model, which has its external data.
pub(super) struct Folder<'a> {
    path: &'a Path,
    /// The size of each file so far, and the bytes taken from all. Tensors may share theirs.
    seen: RefCell<(FxHashMap<PathBuf, u64>, u64)>,
}

impl<'a> Folder<'a> {
    pub(super) fn of(model: &'a Path) -> Self {
        let path = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Self { path, seen: RefCell::default() }
    }

    fn admit(&self, file: PathBuf, size: u64, len: u64) -> Result<()> {
        let (sizes, taken) = &mut *self.seen.borrow_mut();
        sizes.insert(file, size);
        *taken += len.min(size);
        require_backed(*taken, sizes.values().sum())
    }
}

/// The bits and the signedness of an integer dtype of fewer than 8 bits.
fn narrow_format(code: i32) -> Option<(usize, bool)> {
    match code {
        21 | 22 => Some((4, code == 22)),
        25 | 26 => Some((2, code == 26)),
        _ => None,
    }
}

/// Whether a dtype is one of integers of fewer than 8 bits. [`read`] widens those to `i8`, be they signed or not.
pub(super) fn is_narrow(code: i32) -> bool {
    narrow_format(code).is_some()
}

pub(super) fn read(stored: &proto::Tensor, store: &Store<'_>) -> Result<Tensor> {
    let shape = stored.dims.iter().map(|&size| usize::try_from(size).map_err(|_| error!(Format, "a size is {size}")));
    let shape = shape.collect_dyn::<Result<Vec<_>>>()?;
    let Some((bits, is_signed)) = narrow_format(stored.dtype) else {
        return read_as(stored, store, dtype(stored.dtype.into())?, shape);
    };
    let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    let per_byte = 8 / bits;
    let packed = read_as(stored, store, DType::U8, vec![count.div_ceil(per_byte)])?;
    let packed = packed.as_bytes();
    let widened = |index: usize| {
        // The first number of a byte is in its lowest bits.
        let at_top = packed[index / per_byte] << (8 - bits * (index % per_byte + 1));
        if is_signed { at_top.cast_signed() >> (8 - bits) } else { (at_top >> (8 - bits)).cast_signed() }
    };
    Tensor::from_bytes(DType::I8, &shape, bytemuck::cast_slice(&Vec::from_iter((0..count).map(widened))))
}

fn read_as(stored: &proto::Tensor, store: &Store<'_>, dtype: DType, shape: Vec<usize>) -> Result<Tensor> {
    let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    let listed = |len: usize, numbers: &mut dyn Iterator<Item = i128>| {
        ensure!(len == count, Format, "the shape {shape:?} needs {count} elements, not {len}");
        Tensor::from_scalars(dtype, &shape, &mut numbers.map(Scalar::Int))
    };
    let bytes = |bytes: &[u8]| Tensor::from_bytes(dtype, &shape, bytes);
    let tensor = match (&stored.raw, dtype) {
        _ if stored.is_external => Tensor::loaded(
            dtype,
            &shape,
            external(stored, store.folder.as_ref(), count.saturating_mul(dtype.size()))?.into(),
        ),
        (Some(raw), _) if !raw.is_empty() => {
            store.blobs.of(raw).map_or_else(|| bytes(raw), |blob| Tensor::loaded(dtype, &shape, blob))
        }
        (_, DType::F32 | DType::Complex64) => bytes(bytemuck::cast_slice(&stored.floats)),
        (_, DType::F64) => bytes(bytemuck::cast_slice(&stored.doubles)),
        (_, DType::I64) => bytes(bytemuck::cast_slice(&stored.longs)),
        (_, DType::F16 | DType::BF16) => {
            bytes(&stored.ints.iter().flat_map(|&bits| (bits as u16).to_le_bytes()).collect::<Vec<_>>())
        }
        (_, DType::U32 | DType::U64) => listed(stored.unsigned.len(), &mut stored.unsigned.iter().map(|&x| x.into())),
        _ => listed(stored.ints.len(), &mut stored.ints.iter().map(|&x| x.into())),
    };
    tensor.map_err(|error| error.with_kind(ErrorKind::Format))
}

/// The `len` bytes of a tensor that lie in another file.
fn external(stored: &proto::Tensor, folder: Option<&Folder<'_>>, len: usize) -> Result<AlignedBytes> {
    let entry = |key: &str| stored.external.iter().find(|pair| pair.key == key).map(|pair| pair.value.as_str());
    let number = |key: &str| {
        entry(key)
            .map(|text| text.parse::<u64>().map_err(|_| error!(Format, "the {key} of its data is {text:?}")))
            .transpose()
    };
    let location = entry("location").ok_or_else(|| error!(Format, "its external data has no location"))?;
    let folder = folder
        .ok_or_else(|| error!(Format, "its data is in the file {location:?}").hint("load the model from its path"))?;
    let failure = |why: std::io::Error| error!(Io, "cannot read its data in {location:?}: {why}");

    let path = folder.path.join(location).canonicalize().map_err(failure)?;
    if !path.starts_with(folder.path.canonicalize().map_err(failure)?) || !path.is_file() {
        let error = error!(Format, "its data, {location:?}, is no file inside the model's folder");
        return Err(error.hint("if that is a link, put the file itself there"));
    }
    let mut file = Contents::open(&path).map_err(failure)?;
    let offset = number("offset")?.unwrap_or(0);
    ensure!(
        number("length")?.is_none_or(|length| length == len as u64),
        Format,
        "its data in {location:?} does not have the {len} bytes of its shape"
    );
    folder.admit(path, file.len(), len as u64)?;
    ensure!(offset.saturating_add(len as u64) <= file.len() || len == 0, Format, "{location:?} is cut short");
    file.aligned_at(offset, len).map_err(|error| error.context(format_args!("its data in {location:?}")))
}

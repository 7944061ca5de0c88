//! Tensors: dense row-major data, with any number of sequence levels over its rows.

mod borrowed;
mod data;
mod dtype;
mod ndarray;
mod packing;
mod padded;
mod parts;
mod permutation;
mod scalar;
mod sequences;
mod source;

use std::fmt;
use std::sync::Arc;

use rillgraph_kernels::AlignedBytes;
pub(crate) use rillgraph_kernels::{elements, elements_mut};
use smallvec::SmallVec;

pub use self::borrowed::{TensorMut, TensorRef};
use self::data::Data;
pub use self::dtype::{DType, Element};
pub(crate) use self::packing::{PackedForm, Packing};
pub use self::padded::Padded;
pub(crate) use self::permutation::Permutation;
pub(crate) use self::scalar::{Flag, Scalar, Stored, convert, with_stored};
pub use self::source::Position;
pub(crate) use self::source::{Record, Source};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};

/// An array of one [`DType`], whose rows may be grouped into sequences.
///
/// The data is always dense and row-major. A *level* groups consecutive rows into sequences, and
/// each further level groups those sequences in turn. Cloning shares the data.
///
/// ```
/// # use rillgraph::Tensor;
/// let words = Tensor::new([3, 2], [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
/// let sentences = words.with_lengths([2, 0, 1])?;
/// assert_eq!(sentences.offsets(), [[0, 2, 2, 3]]);
/// assert_eq!(sentences.sequences()[2].as_slice::<f32>()?, [5.0, 6.0]);
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: SmallVec<[usize; 4]>,
    /// Outermost first. Each counts entries of the next, and the last counts rows.
    levels: Vec<Vec<usize>>,
    data: Arc<Data>,
}

/// The size of the data of a tensor, unless that overflows.
fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    // Zero sizes are left out so that no product of some of the sizes overflows either.
    let mut sizes = shape.iter().filter(|&&size| size > 0);
    let bytes = sizes.try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size));
    let bytes = bytes.filter(|&bytes| isize::try_from(bytes).is_ok());
    let bytes = bytes.ok_or_else(|| error!(Tensor, "the shape {shape:?} is too large"))?;
    Ok(if shape.contains(&0) { 0 } else { bytes })
}

/// Checks that some bytes are the elements of a tensor.
fn require_elements(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<()> {
    let wanted = byte_count(dtype, shape)?;
    let given = bytes.len();
    ensure!(wanted == given, Tensor, "{dtype}{shape:?} needs {wanted} bytes, not {given}");
    let valid = dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1);
    ensure!(valid, Tensor, "the byte of a bool must be 0 or 1");
    Ok(())
}

impl Tensor {
    /// Copies row-major `data`, which must have as many elements as `shape`.
    pub fn new<T: Element>(shape: impl AsRef<[usize]>, data: impl AsRef<[T]>) -> Result<Self> {
        let data = data.as_ref();
        Self::from_elements(T::DTYPE, shape.as_ref(), data.len(), bytemuck::cast_slice(data))
    }

    /// The body of [`new`](Self::new), which is compiled once for all types. `bytes` holds `given` valid elements.
    fn from_elements(dtype: DType, shape: &[usize], given: usize, bytes: &[u8]) -> Result<Self> {
        let wanted = byte_count(dtype, shape)? / dtype.size();
        ensure!(wanted == given, Tensor, "the shape {shape:?} needs {wanted} elements, not {given}");
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.bytes_mut().copy_from_slice(bytes);
        Ok(tensor)
    }

    /// Copies row-major data in the machine's byte order. The bytes need not be aligned.
    pub fn from_bytes(dtype: DType, shape: impl AsRef<[usize]>, bytes: &[u8]) -> Result<Self> {
        let shape = shape.as_ref();
        require_elements(dtype, shape, bytes)?;
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.bytes_mut().copy_from_slice(bytes);
        Ok(tensor)
    }

    /// Takes over bytes that were read from a file, or are otherwise new. If a matmul prepacks them, that
    /// [replaces](data) them.
    pub(crate) fn loaded(dtype: DType, shape: &[usize], bytes: Arc<AlignedBytes>) -> Result<Self> {
        require_elements(dtype, shape, &bytes)?;
        Ok(Self { dtype, shape: shape.into(), levels: Vec::new(), data: Arc::new(Data::resting(bytes)) })
    }

    /// A matrix of encoded weights with this many rows, which is held once as a [loaded](Self::loaded) one is.
    pub(crate) fn from_words(rows: usize, words: &[u32]) -> Result<Self> {
        let len = size_of_val(words);
        let mut bytes =
            AlignedBytes::try_zeroed_for_weight(len).ok_or_else(|| error!(Memory, "cannot allocate {len} bytes"))?;
        bytes.copy_from_slice(bytemuck::cast_slice(words));
        Self::loaded(DType::U32, &[rows, words.len() / rows.max(1)], bytes.into())
    }

    /// The same tensor, in a state in which prepacking replaces its bytes, unless another tensor shares those.
    pub(crate) fn into_loaded(mut self) -> Result<Self> {
        match Arc::get_mut(&mut self.data) {
            Some(Data::Plain(bytes)) => Self::loaded(self.dtype, &self.shape, Arc::new(std::mem::take(bytes))),
            _ => Ok(self),
        }
    }

    /// A tensor of rank 0.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new([], [value]).expect("a scalar has one element")
    }

    /// A tensor of zeros, or an error if memory cannot hold it.
    pub fn zeros(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::allocate(dtype, shape.as_ref())
    }

    /// The body of [`zeros`](Self::zeros), which is compiled once for all ways to give a shape.
    fn allocate(dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = byte_count(dtype, shape)?;
        let data = AlignedBytes::try_zeroed(bytes)
            .ok_or_else(|| error!(Tensor, "cannot allocate {bytes} bytes for {dtype}{shape:?}"))?;
        Ok(Self { dtype, shape: shape.into(), levels: Vec::new(), data: Arc::new(Data::Plain(data)) })
    }

    /// Converts each of `values` to `dtype`. They must fill the shape.
    pub(crate) fn from_scalars(
        dtype: DType,
        shape: &[usize],
        values: &mut dyn Iterator<Item = Scalar>,
    ) -> Result<Self> {
        let mut tensor = Self::zeros(dtype, shape)?;
        with_stored!(dtype, T => {
            for (element, value) in elements_mut::<T>(tensor.bytes_mut()).iter_mut().zip(values) {
                *element = T::from_scalar(value);
            }
        });
        Ok(tensor)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis. With sequence levels, the first is the total number of rows.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements in row-major order, or an error if they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        TensorRef { dtype: self.dtype, shape: &self.shape, offsets: &[], bytes: &self.data }.as_slice()
    }

    /// The only element, or an error if there are more or it is not of type `T`.
    pub fn item<T: Element>(&self) -> Result<T> {
        match self.as_slice()? {
            [item] => Ok(*item),
            _ => Err(error!(Tensor, "a tensor of shape {:?} is not one element", self.shape)),
        }
    }

    /// The elements in row-major order and the machine's byte order.
    pub fn as_bytes(&self) -> &[u8] {
        &self.data
    }

    /// The data for writing, copied first if another tensor shares it.
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        Data::make_mut(&mut self.data)
    }

    /// The same elements under another shape, and without levels. The data is shared.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        let fits = byte_count(self.dtype, shape)? == self.data.len();
        ensure!(fits, Tensor, "{} does not fill the shape {shape:?}", self.describe());
        Ok(Self { dtype: self.dtype, shape: shape.into(), levels: Vec::new(), data: self.data.clone() })
    }

    /// A copy of one item of the first axis, which has it.
    pub(crate) fn item_at(&self, index: usize) -> Result<Self> {
        Self::from_bytes(self.dtype, &self.shape[1..], &self.data[index * self.row_bytes()..][..self.row_bytes()])
    }

    /// The size of one item of the first axis.
    pub(crate) fn row_bytes(&self) -> usize {
        self.shape.iter().skip(1).product::<usize>() * self.dtype.size()
    }

    /// Converts each element as Rust's `as` does. Anything but zero is true, and a complex number
    /// gives its real part.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        let mut cast = Self::zeros(dtype, &self.shape)?.with_levels(self.levels.clone());
        convert(self.dtype, &self.data, dtype, cast.bytes_mut());
        Ok(cast)
    }

    pub(crate) fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> {
        let count = self.data.len() / self.dtype.size();
        (0..count).map(|index| self.scalar_at(index))
    }

    /// One element, by its position in row-major order.
    fn scalar_at(&self, index: usize) -> Scalar {
        with_stored!(self.dtype, T => elements::<T>(&self.data)[index].to_scalar())
    }

    /// The dtype and sizes in the notation of types: `f32[2/5, 32]` has 2 sequences of 5 rows in all.
    pub(crate) fn describe(&self) -> String {
        let counts: String = self.levels.iter().map(|level| format!("{}/", level.len() - 1)).collect_dyn();
        let sizes: Vec<_> = self.shape.iter().map(usize::to_string).collect_dyn();
        format!("{}[{counts}{}]", self.dtype, sizes.join(", "))
    }
}

/// Compares dtype, shape, levels and the bits of the elements, so NaN equals itself.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, &self.levels) == (other.dtype, &other.shape, &other.levels)
            && (Arc::ptr_eq(&self.data, &other.data) || self.as_bytes() == other.as_bytes())
    }
}

impl Eq for Tensor {}

/// Shows the type and the first elements.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 32;

        let mut items: Vec<_> = self.scalars().take(SHOWN).map(|x| x.to_string()).collect_dyn();
        if self.scalars().len() > SHOWN {
            items.push("...".to_owned());
        }
        write!(f, "{} [{}]", self.describe(), items.join(", "))
    }
}

//! Tensors that borrow a run's memory, as the kernel of a custom op sees them.

use super::{DType, Element};
use crate::error::{Result, ensure};

fn require_dtype(held: DType, wanted: DType) -> Result<()> {
    ensure!(held == wanted, Tensor, "cannot read a tensor of {held} as {wanted}");
    Ok(())
}

/// An input of a kernel: dense, row-major data that can be read.
#[derive(Clone, Copy, Debug)]
pub struct TensorRef<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    pub(crate) offsets: &'a [&'a [usize]],
    pub(crate) bytes: &'a [u8],
}

impl<'a> TensorRef<'a> {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis. With sequence levels, the first is the total number of rows.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The offsets of each sequence level, outermost first, as in [`Tensor::offsets`](super::Tensor::offsets).
    pub fn offsets(&self) -> &'a [&'a [usize]] {
        self.offsets
    }

    /// The elements, or an error if they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        require_dtype(self.dtype, T::DTYPE)?;
        Ok(bytemuck::checked::cast_slice(self.bytes))
    }
}

/// A result of a kernel: dense, row-major data that is to be written.
#[derive(Debug)]
pub struct TensorMut<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    pub(crate) bytes: &'a mut [u8],
}

impl<'a> TensorMut<'a> {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The elements, or an error if they are not of type `T`.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        require_dtype(self.dtype, T::DTYPE)?;
        Ok(bytemuck::checked::cast_slice_mut(self.bytes))
    }
}

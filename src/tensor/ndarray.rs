//! Conversions to and from `ndarray`.

use ndarray::{ArrayBase, ArrayViewD, Data, Dimension};

use super::{Element, Tensor};
use crate::error::{Result, error};

impl Tensor {
    /// Views the data as an `ndarray`, without its levels. Fails if it is not of type `T`.
    pub fn as_ndarray<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape(), self.as_slice()?).map_err(|why| error!(Tensor, "{why}"))
    }
}

/// Copies an array of any layout, in its logical order.
impl<T: Element, S: Data<Elem = T>, D: Dimension> From<&ArrayBase<S, D>> for Tensor {
    fn from(array: &ArrayBase<S, D>) -> Self {
        let standard = array.as_standard_layout();
        let data = standard.as_slice().expect("a standard layout is contiguous");
        Tensor::new(array.shape(), data).expect("an array has as many elements as its shape")
    }
}

/// Copies an array of any layout, in its logical order.
impl<T: Element, S: Data<Elem = T>, D: Dimension> From<ArrayBase<S, D>> for Tensor {
    fn from(array: ArrayBase<S, D>) -> Self {
        Self::from(&array)
    }
}

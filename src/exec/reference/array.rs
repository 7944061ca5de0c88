//! The interpreter's values: arrays of scalars that are wide enough for any dtype.

use ndarray::ArrayD;

use crate::ir::Type;
use crate::ir::ops::Binary;
use crate::tensor::{Scalar, Tensor};

pub(super) type Array = ArrayD<Scalar>;

pub(super) fn to_array(tensor: &Tensor) -> Array {
    from_elements(tensor.shape(), tensor.scalars())
}

/// An array of this shape, from its elements in row-major order.
pub(super) fn from_elements(shape: &[usize], elements: impl IntoIterator<Item = Scalar>) -> Array {
    // Many callers pass an iterator type of their own, and this keeps them from each compiling a `collect`.
    fn collect(shape: &[usize], elements: &mut dyn Iterator<Item = Scalar>) -> Array {
        Array::from_shape_vec(shape, elements.collect()).expect("the types fix the element count")
    }
    collect(shape, &mut elements.into_iter())
}

/// Zeros of this shape, with the dtype of `ty`.
pub(super) fn zeros(shape: &[usize], ty: &Type) -> Array {
    filled(shape, Scalar::of(ty.dtype(), 0.0))
}

pub(super) fn filled(shape: &[usize], element: Scalar) -> Array {
    Array::from_elem(shape, element)
}

/// Applies `f` to each element.
pub(super) fn map(x: &Array, f: &dyn Fn(Scalar) -> Scalar) -> Array {
    from_elements(x.shape(), x.iter().map(|&x| f(x)))
}

/// Applies `f` to corresponding elements, after broadcasting `b` to the shape of `a`.
pub(super) fn zip_map(a: &Array, b: &Array, f: &dyn Fn(Scalar, Scalar) -> Scalar) -> Array {
    let b = b.broadcast(a.shape()).expect("the types make the shapes agree");
    from_elements(a.shape(), a.iter().zip(&b).map(|(&a, &b)| f(a, b)))
}

pub(super) fn add(a: Scalar, b: Scalar) -> Scalar {
    Binary::Add.apply(a, b)
}

//! Rust values as rows.

use half::{bf16, f16};
use num_complex::Complex32;

use super::nested::Nested;
use crate::error::{Error, Result, error};
use crate::tensor::{Record, Scalar, Stored, Tensor};

/// One item of one input, without the axis of the batch: a number, a [`Tensor`], or an array, slice or
/// `Vec` of numbers to any depth. Its outer lists are the input's sequences.
///
/// Numbers are converted to the input's dtype. It is an error if that loses more than by rounding a float.
pub trait Datum: sealed::Datum {}

/// A tuple with a [`Datum`] for each input, or a `Result` of that, whose error fails the reader.
pub trait Row: sealed::Row {}

impl<T: sealed::Datum + ?Sized> Datum for T {}
impl<T: sealed::Row> Row for T {}

mod sealed {
    use super::{Nested, Record, Result};

    pub trait Datum {
        fn fill(&self, nested: &mut Nested<'_>) -> Result<()>;
    }

    pub trait Numbers {
        fn add_to(&self, nested: &mut Nested<'_>) -> Result<()>;
    }

    pub trait Row {
        /// What `convert` makes of its values.
        fn record(self, convert: &dyn Fn(&[&dyn Datum]) -> Result<Record>) -> Result<Record>;
    }
}

use sealed::Numbers;

impl<T: Numbers + ?Sized> sealed::Datum for T {
    fn fill(&self, nested: &mut Nested<'_>) -> Result<()> {
        self.add_to(nested)
    }
}

impl sealed::Datum for Tensor {
    fn fill(&self, nested: &mut Nested<'_>) -> Result<()> {
        nested.fill(self)
    }
}

macro_rules! numbers {
    ($($($type:ty)|+ => $convert:expr;)+) => {$($(
        impl Numbers for $type {
            fn add_to(&self, nested: &mut Nested<'_>) -> Result<()> {
                nested.number($convert(*self))
            }
        }
    )+)+};
}

numbers! {
    bool | usize => Scalar::from;
    i8 | i16 | i32 | i64 | u8 | u16 | u32 | u64 | f16 | bf16 | f32 | f64 | Complex32 => Stored::to_scalar;
}

macro_rules! lists {
    ($([$($generics:tt)*] $list:ty;)+) => {$(
        impl<T: Numbers, $($generics)*> Numbers for $list {
            fn add_to(&self, nested: &mut Nested<'_>) -> Result<()> {
                nested.list(|nested| self.iter().try_for_each(|item| item.add_to(nested)))
            }
        }
    )+};
}

lists! {
    [] [T];
    [] Vec<T>;
    [const N: usize] [T; N];
}

impl<T: Numbers + ?Sized> Numbers for &T {
    fn add_to(&self, nested: &mut Nested<'_>) -> Result<()> {
        (**self).add_to(nested)
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $first_cell:ident $($type:ident $cell:ident)*) => {
        impl<$first: Datum, $($type: Datum),*> sealed::Row for ($first, $($type),*) {
            fn record(self, convert: &dyn Fn(&[&dyn sealed::Datum]) -> Result<Record>) -> Result<Record> {
                let ($first_cell, $($cell),*) = self;
                convert(&[&$first_cell, $(&$cell),*])
            }
        }

        tuples!($($type $cell)*);
    };
}

tuples!(A a B b C c D d E e F f G g H h);

impl<R: Row, E: Into<Box<dyn std::error::Error>>> sealed::Row for Result<R, E> {
    fn record(self, convert: &dyn Fn(&[&dyn sealed::Datum]) -> Result<Record>) -> Result<Record> {
        self.map_err(|why| user_error(why.into()))?.record(convert)
    }
}

/// An error from a user's code as one of a reader. One of our own keeps its kind, unless it would pass for the end of
/// this reader.
pub(super) fn user_error(why: Box<dyn std::error::Error>) -> Error {
    match why.downcast::<Error>() {
        Ok(own) if own.kind() != crate::ErrorKind::EndOfData => *own,
        Ok(own) => error!(Data, "{own}"),
        Err(other) => error!(Data, "{other}"),
    }
}

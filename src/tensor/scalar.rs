//! One element of any dtype, and conversions between dtypes.

use std::fmt;
use std::hash::{Hash, Hasher};

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

use super::DType;
use super::{elements, elements_mut};

/// A number wide enough for any element. Truth values are the integers 0 and 1.
///
/// Equality is by bits, so that NaN equals itself and the two zeros differ.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Scalar {
    Int(i128),
    Real(f64),
    Complex(Complex64),
}

impl Scalar {
    /// The nearest value of `dtype`, by the rules of [`Stored::from_scalar`].
    pub(crate) fn to_dtype(self, dtype: DType) -> Scalar {
        with_stored!(dtype, T => T::from_scalar(self).to_scalar())
    }

    /// `value` as an element of `dtype`.
    pub(crate) fn of(dtype: DType, value: f64) -> Scalar {
        Scalar::Real(value).to_dtype(dtype)
    }

    #[inline(always)]
    pub(crate) fn real(self) -> f64 {
        match self {
            Scalar::Int(x) => x as f64,
            Scalar::Real(x) => x,
            Scalar::Complex(z) => z.re,
        }
    }

    #[inline(always)]
    pub(crate) fn integer(self) -> i128 {
        if let Scalar::Int(x) = self { x } else { self.real() as i128 }
    }

    #[inline(always)]
    pub(crate) fn complex(self) -> Complex64 {
        if let Scalar::Complex(z) = self { z } else { self.real().into() }
    }

    #[inline(always)]
    pub(crate) fn is_true(self) -> bool {
        self.complex() != Complex64::ZERO
    }

    fn bits(self) -> (u8, i128) {
        match self {
            Scalar::Int(x) => (0, x),
            Scalar::Real(x) => (1, x.to_bits().into()),
            Scalar::Complex(z) => (2, bytemuck::cast(z)),
        }
    }
}

impl From<bool> for Scalar {
    #[inline(always)]
    fn from(truth: bool) -> Self {
        Scalar::Int(truth.into())
    }
}

impl From<usize> for Scalar {
    #[inline(always)]
    fn from(count: usize) -> Self {
        Scalar::Int(count as i128)
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

/// Prints the shortest text that reads back as the same element.
impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Scalar::Int(x) => write!(f, "{x}"),
            Scalar::Real(x) if f64::from(x as f32) == x => write!(f, "{:?}", x as f32),
            Scalar::Real(x) => write!(f, "{x:?}"),
            Scalar::Complex(z) => write!(f, "{}", Complex32::new(z.re as f32, z.im as f32)),
        }
    }
}

/// How a dtype's elements lie in memory, where any bytes must be a valid value.
pub(crate) trait Stored: Pod {
    fn to_scalar(self) -> Scalar;

    /// Converts as Rust's `as` does: integers wrap, floats round, and a float becomes an integer
    /// by truncating and saturating. Anything but zero is true. Imaginary parts are dropped.
    fn from_scalar(scalar: Scalar) -> Self;
}

/// A stored `bool`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Flag(u8);

macro_rules! stored {
    ($($($type:ty)|+: |$x:ident| $widen:expr, |$scalar:ident| $narrow:expr;)+) => {$($(
        impl Stored for $type {
            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                let $x = self;
                $widen
            }

            #[inline(always)]
            fn from_scalar($scalar: Scalar) -> Self {
                $narrow
            }
        }
    )+)+};
}

stored! {
    Flag: |x| Scalar::Int(x.0.into()), |s| Flag(s.is_true().into());
    i8 | i16 | i32 | i64 | u8 | u16 | u32 | u64:
        |x| Scalar::Int(x.into()),
        |s| if let Scalar::Int(x) = s { x as Self } else { s.real() as Self };
    f32: |x| Scalar::Real(x.into()), |s| s.real() as Self;
    f64: |x| Scalar::Real(x), |s| s.real();
    f16 | bf16: |x| Scalar::Real(x.into()), |s| Self::from_f64(s.real());
    Complex32:
        |z| Scalar::Complex(Complex64::new(z.re.into(), z.im.into())),
        |s| Self::new(s.complex().re as f32, s.complex().im as f32);
}

/// Evaluates an expression with a type name bound to the [`Stored`] type of a dtype.
macro_rules! with_stored {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::tensor::with_stored!(@ $dtype, $T, $body;
            Bool $crate::tensor::Flag, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32,
            U64 u64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64,
            Complex64 num_complex::Complex32)
    };
    (@ $dtype:expr, $T:ident, $body:expr; $($variant:ident $type:ty),+) => {
        match $dtype {
            $($crate::tensor::DType::$variant => {
                type $T = $type;
                $body
            })+
        }
    };
}

pub(crate) use with_stored;

/// Converts elements between dtypes. The slices hold equally many.
pub(crate) fn convert(from: DType, source: &[u8], to: DType, target: &mut [u8]) {
    fn typed<A: Stored, B: Stored>(source: &[u8], target: &mut [u8]) {
        let source = elements::<A>(source);
        let target = &mut elements_mut::<B>(target)[..source.len()];
        // This is compiled for every pair of dtypes, and indexing takes much less code than zipped iterators.
        for index in 0..source.len() {
            target[index] = B::from_scalar(source[index].to_scalar());
        }
    }
    with_stored!(from, A => with_stored!(to, B => typed::<A, B>(source, target)));
}

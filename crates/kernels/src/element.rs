//! The types of elements, as values and as Rust types.

use bytemuck::Pod;
use num_complex::{Complex32, Complex64};

/// The type of the elements of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the numbers are named as in Rust")]
pub enum ElementKind {
    /// A byte that is 0 or 1.
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    BF16,
    F32,
    F64,
    /// A real and an imaginary `f32`.
    Complex,
}

impl ElementKind {
    /// The size in bytes.
    #[inline]
    pub fn size(self) -> usize {
        use ElementKind::*;
        match self {
            Bool | I8 | U8 => 1,
            I16 | U16 | F16 | BF16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | Complex => 8,
        }
    }

    /// The kind that arithmetic on this one is done in. It holds every value of this kind, and a result is wrapped or
    /// rounded back. Few kinds therefore need loops of their own.
    pub(crate) fn computed_as(self) -> ElementKind {
        use ElementKind::*;
        match self {
            I8 | I16 | U16 => I32,
            U32 => I64,
            F16 | BF16 => F32,
            Bool | U8 | I32 | I64 | U64 | F32 | F64 | Complex => self,
        }
    }
}

/// An element that can be added and multiplied. Integers wrap around.
pub(crate) trait Number: Pod {
    /// The type of a running total, which is rounded only where it is stored.
    type Total: Number;

    const ZERO: Self;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn to_total(self) -> Self::Total;
    fn from_total(total: Self::Total) -> Self;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Number for $type {
            type Total = Self;

            const ZERO: Self = 0;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn to_total(self) -> Self {
                self
            }

            #[inline(always)]
            fn from_total(total: Self) -> Self {
                total
            }
        }
    )+};
}

// Signed integers have the same sums and products as these, bit for bit.
integers!(u8, u16, u32, u64);

macro_rules! fields {
    ($($type:ty: $total:ty, $zero:expr, |$x:ident| $widen:expr, $narrow:expr;)+) => {$(
        impl Number for $type {
            type Total = $total;

            const ZERO: Self = $zero;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn to_total(self) -> $total {
                let $x = self;
                $widen
            }

            #[inline(always)]
            fn from_total($x: $total) -> Self {
                $narrow
            }
        }
    )+};
}

fields! {
    f32: f64, 0.0, |x| x.into(), x as f32;
    f64: f64, 0.0, |x| x, x;
    Complex32: Complex64, Self::ZERO, |z| Complex64::new(z.re.into(), z.im.into()), Self::new(z.re as f32, z.im as f32);
    Complex64: Complex64, Self::ZERO, |z| z, z;
}

/// Evaluates an expression with a type name bound to a [`Number`] that has the sums and products of a kind.
///
/// # Panics
/// For truth values and halves, which have no arithmetic of their own.
macro_rules! with_number {
    ($kind:expr, $T:ident => $body:expr) => {
        $crate::element::with_number!(@ $kind, $T, $body;
            I8 | U8 => u8, I16 | U16 => u16, I32 | U32 => u32, I64 | U64 => u64,
            F32 => f32, F64 => f64, Complex => num_complex::Complex32)
    };
    (@ $kind:expr, $T:ident, $body:expr; $($($variant:ident)|+ => $type:ty),+) => {
        match $kind {
            $($($crate::ElementKind::$variant)|+ => {
                type $T = $type;
                $body
            })+
            kind => panic!("{kind:?} has no arithmetic of its own"),
        }
    };
}

pub(crate) use with_number;

/// Evaluates an expression with a type name bound to the unsigned integer of `size` bytes, for code that only moves
/// elements.
macro_rules! with_bits {
    ($size:expr, $T:ident => $body:expr) => {
        $crate::element::with_bits!(@ $size, $T, $body; 1 => u8, 2 => u16, 4 => u32, 8 => u64)
    };
    (@ $size:expr, $T:ident, $body:expr; $($bytes:literal => $type:ty),+) => {
        match $size {
            $($bytes => {
                type $T = $type;
                $body
            })+
            size => panic!("no element has {size} bytes"),
        }
    };
}

pub(crate) use with_bits;

/// Views aligned bytes as elements. An empty slice need not be aligned.
#[inline]
pub fn elements<T: Pod>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

/// Like [`elements`], for writing.
#[inline]
pub fn elements_mut<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

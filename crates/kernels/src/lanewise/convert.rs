//! Converting between kinds of elements, as Rust's `as` does. Anything but zero is true, and imaginary parts are dropped.
//!
//! Only some pairs of kinds have a loop. The others go through a third kind. So a 64-bit integer is rounded
//! twice on its way to `f32`, as in the interpreter.

use num_complex::Complex32;

use super::{Loop, f16c, halves, lanewise};
use crate::ElementKind::{self, *};

/// How one kind becomes another.
pub(crate) enum Conversion {
    /// The bits stay as they are.
    Reinterpret,
    Direct(Loop),
    /// It is converted to this kind first.
    Through(ElementKind),
}

macro_rules! cast {
    ($from:ty => $to:ty) => {
        lanewise!(vector, $from => $to, |x| x as $to)
    };
}

/// A float's `as` to an integer of at most 32 bits, in steps that have vector instructions.
macro_rules! saturating {
    ($from:ty => $to:ty) => {
        lanewise!(vector, $from => $to, |x| {
            let is_large = x >= <$to>::MAX as $from;
            let raised = if x > <$to>::MIN as $from { x } else { <$to>::MIN as $from };
            let in_range = if is_large | x.is_nan() { 0.0 } else { raised };
            // SAFETY: the value is within the range of the target, and so within that of `i32`.
            let truncated = unsafe { in_range.to_int_unchecked::<i32>() };
            if is_large { <$to>::MAX } else { truncated as $to }
        })
    };
}

/// `x as f64`, in steps that have vector instructions on every CPU. Each half of `x` is placed in the mantissa of a
/// large power of two, which is then subtracted. Only the last addition rounds.
#[inline(always)]
fn i64_to_f64(x: i64) -> f64 {
    const LOW_BASE: f64 = (1u64 << 52) as f64;
    const HIGH_BASE: f64 = (1u128 << 84) as f64;
    const SIGN_OFFSET: f64 = (1u64 << 63) as f64;

    let unsigned = x as u64 ^ 1 << 63;
    let high = f64::from_bits(HIGH_BASE.to_bits() | unsigned >> 32) - (HIGH_BASE + SIGN_OFFSET + LOW_BASE);
    high + f64::from_bits(LOW_BASE.to_bits() | unsigned & u64::from(u32::MAX))
}

pub(crate) fn conversion(from: ElementKind, to: ElementKind) -> Conversion {
    use Conversion::{Direct, Reinterpret, Through};

    let is_integer = |kind| matches!(kind, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64);
    Direct(match (from, to) {
        _ if from == to => return Reinterpret,
        _ if (is_integer(from) || from == Bool) && is_integer(to) && from.size() == to.size() => return Reinterpret,

        (F16, F32) => f16c::widen,
        (BF16, F32) => lanewise!(vector, u16 => f32, |x| halves::from_bf16(x)),
        (F16 | BF16, _) => return Through(F32),
        (F32, F16) => f16c::narrow,
        (F32, BF16) => lanewise!(vector, f32 => u16, |x| halves::to_bf16(x)),

        (Complex, Bool) => lanewise!(scalar, Complex32 => u8, |z| (z != Complex32::ZERO).into()),
        (Complex, F32) => lanewise!(scalar, Complex32 => f32, |z| z.re),
        (F32, Complex) => lanewise!(scalar, f32 => Complex32, |x| x.into()),
        (Complex, _) | (_, Complex | F16 | BF16) => return Through(F32),

        (F32, Bool) => lanewise!(vector, f32 => u8, |x| (x != 0.0).into()),
        (F64, Bool) => lanewise!(vector, f64 => u8, |x| (x != 0.0).into()),
        (I8 | U8, Bool) => lanewise!(vector, u8 => u8, |x| (x != 0).into()),
        (I32 | U32, Bool) => lanewise!(vector, u32 => u8, |x| (x != 0).into()),
        (I64 | U64, Bool) => lanewise!(vector, u64 => u8, |x| (x != 0).into()),

        (F32, F64) => cast!(f32 => f64),
        (F64, F32) => cast!(f64 => f32),
        (F32, I8) => saturating!(f32 => i8),
        (F32, U8) => saturating!(f32 => u8),
        (F32, I32) => saturating!(f32 => i32),
        (F32, I64) => lanewise!(vector, f32 => i64, |x| x as i64),
        (F32, _) => return Through(F64),
        (F64, I8) => saturating!(f64 => i8),
        (F64, U8) => saturating!(f64 => u8),
        (F64, I16) => saturating!(f64 => i16),
        (F64, U16) => saturating!(f64 => u16),
        (F64, I32) => saturating!(f64 => i32),
        (F64, U32) => lanewise!(scalar, f64 => u32, |x| x as u32),
        (F64, I64) => lanewise!(scalar, f64 => i64, |x| x as i64),
        (F64, _) => lanewise!(scalar, f64 => u64, |x| x as u64),

        (Bool | U8, F32) => cast!(u8 => f32),
        (Bool | U8, I64 | U64) => cast!(u8 => u64),
        (Bool | U8, I32 | U32) => cast!(u8 => u32),
        (I8, I32 | U32) => cast!(i8 => i32),
        (I16, I32 | U32) => cast!(i16 => i32),
        (U16, I32 | U32) => cast!(u16 => u32),
        (Bool | U8 | I8 | I16 | U16, _) => return Through(I32),

        (I32 | U32, I8 | U8) => cast!(u32 => u8),
        (I32 | U32, I16 | U16) => cast!(u32 => u16),
        (I32, F32) => cast!(i32 => f32),
        (I32, F64) => cast!(i32 => f64),
        (I32, _) => cast!(i32 => i64),
        (U32, I64 | U64) => cast!(u32 => u64),
        (U32, _) => return Through(I64),

        (I64, F64) => lanewise!(vector, i64 => f64, |x| i64_to_f64(x)),
        (U64, F64) => lanewise!(scalar, u64 => f64, |x| x as f64),
        (_, F32) => return Through(F64),
        (_, I32 | U32) => cast!(u64 => u32),
        _ => return Through(I32),
    })
}

/// The loop that converts from `computed` to `stored` and back, if that pair has one. Halves then never leave `f32`
/// between one operation and the next.
pub(crate) fn rounding(computed: ElementKind, stored: ElementKind) -> Option<Loop> {
    match (computed, stored) {
        (F32, F16) => Some(f16c::round),
        (F32, BF16) => Some(lanewise!(vector, f32 => f32, |x| halves::round_to_bf16(x))),
        _ => None,
    }
}

//! The elementwise operations, and the loop of each for each kind of element.

use num_complex::Complex32;

use super::{Loop, lanewise, real};
use crate::ElementKind;
use crate::element::Number;

/// An elementwise operation, whose operands and result are of one kind. Truth values are 0 and 1 of any kind.
///
/// Integers wrap around. Their division rounds toward zero, and it and the remainder are zero if the divisor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "these are the standard names of the operations")]
pub enum Map {
    Copy,
    Neg,
    Abs,
    Relu,
    Exp,
    ExpM1,
    Log,
    Ln1p,
    Erf,
    Sqrt,
    Tanh,
    Sigmoid,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
    Floor,
    Ceil,
    /// Ties go to the even integer.
    Round,
    /// The argument of a complex number.
    Angle,
    Add,
    Sub,
    Mul,
    Div,
    /// The remainder that has the sign of the dividend.
    Rem,
    /// The greater operand, or NaN if either is.
    Max,
    /// The lesser operand, or NaN if either is.
    Min,
    Pow,
    Atan2,
    And,
    Or,
    Xor,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    /// The second operand where the first is true, and the third elsewhere.
    Select,
}

impl Map {
    pub(crate) fn is_comparison(self) -> bool {
        matches!(self, Map::Equal | Map::NotEqual | Map::Less | Map::LessEqual)
    }
}

/// The loop of an operation on elements of this kind.
///
/// # Panics
/// If there is none. Only sums, maxima and copies have a loop for kinds that are
/// [computed as](ElementKind::computed_as) another.
pub(crate) fn map_loop(op: Map, kind: ElementKind) -> Loop {
    use ElementKind::*;

    let found = by_size(op, kind.size()).or_else(|| match kind {
        Bool | U8 => wrapping_u8(op).or_else(|| ordered_u8(op)),
        I32 => wrapping_u32(op).or_else(|| ordered_i32(op)),
        I64 => wrapping_u64(op).or_else(|| ordered_i64(op)),
        U64 => wrapping_u64(op).or_else(|| ordered_u64(op)),
        I8 | I16 | U16 | U32 => narrow(op, kind),
        F32 => functions_f32(op).or_else(|| only_f32(op)),
        F64 => functions_f64(op).or_else(|| only_f64(op)),
        Complex => complex(op),
        F16 | BF16 => None,
    });
    found.unwrap_or_else(|| panic!("{op:?} has no loop for {kind:?}"))
}

/// The operations that only move bits.
fn by_size(op: Map, size: usize) -> Option<Loop> {
    Some(match (op, size) {
        (Map::Copy, 1) => lanewise!(vector, u8 => u8, |x| x),
        (Map::Copy, 2) => lanewise!(vector, u16 => u16, |x| x),
        (Map::Copy, 4) => lanewise!(vector, u32 => u32, |x| x),
        (Map::Copy, 8) => lanewise!(vector, u64 => u64, |x| x),
        (Map::Select, 1) => lanewise!(vector, u8 => u8, |truth, a, b| if truth == 0 { b } else { a }),
        (Map::Select, 4) => lanewise!(vector, u32 => u32, |truth, a, b| if truth == 0 { b } else { a }),
        (Map::Select, 8) => lanewise!(vector, u64 => u64, |truth, a, b| if truth == 0 { b } else { a }),
        _ => return None,
    })
}

/// Defines the operations that are the same for signed and unsigned integers.
macro_rules! wrapping {
    ($($name:ident $T:ty),+) => {$(
        fn $name(op: Map) -> Option<Loop> {
            Some(match op {
                Map::Neg => lanewise!(vector, $T => $T, |x| x.wrapping_neg()),
                Map::Add => lanewise!(vector, $T => $T, |a, b| a.wrapping_add(b)),
                Map::Sub => lanewise!(vector, $T => $T, |a, b| a.wrapping_sub(b)),
                Map::Mul => lanewise!(vector, $T => $T, |a, b| a.wrapping_mul(b)),
                Map::And => lanewise!(vector, $T => $T, |a, b| a & b),
                Map::Or => lanewise!(vector, $T => $T, |a, b| a | b),
                Map::Xor => lanewise!(vector, $T => $T, |a, b| a ^ b),
                Map::Equal => lanewise!(vector, $T => $T, |a, b| (a == b).into()),
                Map::NotEqual => lanewise!(vector, $T => $T, |a, b| (a != b).into()),
                _ => return None,
            })
        }
    )+};
}

wrapping!(wrapping_u8 u8, wrapping_u32 u32, wrapping_u64 u64);

/// Defines the operations on integers that depend on their sign.
macro_rules! ordered {
    ($($name:ident $T:ty: $how:ident),+) => {$(
        fn $name(op: Map) -> Option<Loop> {
            Some(match op {
                Map::Abs | Map::Relu if <$T>::MIN == 0 => by_size(Map::Copy, size_of::<$T>())?,
                Map::Abs => lanewise!($how, $T => $T, |x| x.max(x.wrapping_neg())),
                Map::Relu => lanewise!($how, $T => $T, |x| x.max(Default::default())),
                Map::Max => lanewise!($how, $T => $T, |a, b| a.max(b)),
                Map::Min => lanewise!($how, $T => $T, |a, b| a.min(b)),
                Map::Less => lanewise!($how, $T => $T, |a, b| (a < b).into()),
                Map::LessEqual => lanewise!($how, $T => $T, |a, b| (a <= b).into()),
                Map::Div => lanewise!(scalar, $T => $T, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
                Map::Rem => lanewise!(scalar, $T => $T, |a, b| if b == 0 { 0 } else { a.wrapping_rem(b) }),
                _ => return None,
            })
        }
    )+};
}

ordered!(ordered_u8 u8: vector, ordered_i32 i32: vector, ordered_i64 i64: vector, ordered_u64 u64: scalar);

/// What reductions need of the integers that regions widen.
fn narrow(op: Map, kind: ElementKind) -> Option<Loop> {
    Some(match (op, kind) {
        (Map::Add, ElementKind::I8) => wrapping_u8(op)?,
        (Map::Add, ElementKind::U32) => wrapping_u32(op)?,
        (Map::Add, _) => lanewise!(vector, u16 => u16, |a, b| a.wrapping_add(b)),
        (Map::Max, ElementKind::I8) => lanewise!(vector, i8 => i8, |a, b| a.max(b)),
        (Map::Max, ElementKind::I16) => lanewise!(vector, i16 => i16, |a, b| a.max(b)),
        (Map::Max, ElementKind::U16) => lanewise!(vector, u16 => u16, |a, b| a.max(b)),
        (Map::Max, _) => lanewise!(vector, u32 => u32, |a, b| a.max(b)),
        _ => return None,
    })
}

/// Defines the operations that have the same code for both floats.
macro_rules! functions {
    ($($name:ident $T:ty),+) => {$(
        fn $name(op: Map) -> Option<Loop> {
            Some(match op {
                Map::Floor => lanewise!(vector, $T => $T, |x| x.floor()),
                Map::Ceil => lanewise!(vector, $T => $T, |x| x.ceil()),
                Map::Round => lanewise!(vector, $T => $T, |x| x.round_ties_even()),
                Map::Add => lanewise!(vector, $T => $T, |a, b| a + b),
                Map::Max => lanewise!(vector, $T => $T, |a, b| if (a > b) | a.is_nan() { a } else { b }),
                Map::Rem => lanewise!(scalar, $T => $T, |a, b| a % b),
                Map::Sin => lanewise!($T, |x| real::sin_cos(x).0, else x.sin()),
                Map::Cos => lanewise!($T, |x| real::sin_cos(x).1, else x.cos()),
                Map::Tan => lanewise!($T, |x| real::tan(x), else x.tan()),
                Map::Asin => lanewise!($T, |x| real::atan2(x, real::complement(x)), else x.asin()),
                Map::Acos => lanewise!($T, |x| real::atan2(real::complement(x), x), else x.acos()),
                Map::Atan => lanewise!($T, |x| real::atan2(x, 1.0), else x.atan()),
                Map::Atan2 => lanewise!($T, |y, x| real::atan2(y, x), else y.atan2(x)),
                Map::Sinh => lanewise!($T, |x| real::sinh(x), else x.sinh()),
                Map::Cosh => lanewise!($T, |x| real::cosh(x), else x.cosh()),
                Map::Asinh => lanewise!($T, |x| real::asinh(x), else libm::Libm::<$T>::asinh(x)),
                // `libm` gives numbers for some large negative arguments.
                Map::Acosh => lanewise!($T, |x| real::acosh(x), else if x < 1.0 { <$T>::NAN } else { libm::Libm::<$T>::acosh(x) }),
                Map::Atanh => lanewise!($T, |x| real::atanh(x), else libm::Libm::<$T>::atanh(x)),
                _ => return None,
            })
        }
    )+};
}

functions!(functions_f32 f32, functions_f64 f64);

fn only_f32(op: Map) -> Option<Loop> {
    (op == Map::Pow).then_some(lanewise!(f32, |x, y| real::unless_small_power(x, y, real::pow(x, y)), else real::unless_small_power(x, y, x.powf(y))))
}

fn only_f64(op: Map) -> Option<Loop> {
    Some(match op {
        Map::Neg => lanewise!(vector, f64 => f64, |x| -x),
        Map::Abs => lanewise!(vector, f64 => f64, |x| x.abs()),
        Map::Relu => lanewise!(vector, f64 => f64, |x| if x < 0.0 { 0.0 } else { x }),
        Map::Sqrt => lanewise!(vector, f64 => f64, |x| x.sqrt()),
        Map::Exp => lanewise!(f64, |x| real::exp(x), else x.exp()),
        Map::ExpM1 => lanewise!(f64, |x| real::exp_m1(x), else x.exp_m1()),
        Map::Log => lanewise!(f64, |x| real::log(x), else x.ln()),
        Map::Ln1p => lanewise!(f64, |x| real::ln_1p(x), else x.ln_1p()),
        Map::Erf => lanewise!(f64, |x| real::erf(x), else libm::erf(x)),
        Map::Tanh => lanewise!(f64, |x| real::tanh(x), else x.tanh()),
        Map::Sigmoid => lanewise!(f64, |x| real::sigmoid(x), else 1.0 / (1.0 + (-x).exp())),
        Map::Sub => lanewise!(vector, f64 => f64, |a, b| a - b),
        Map::Mul => lanewise!(vector, f64 => f64, |a, b| a * b),
        Map::Div => lanewise!(vector, f64 => f64, |a, b| a / b),
        Map::Min => lanewise!(vector, f64 => f64, |a, b| if (a < b) | a.is_nan() { a } else { b }),
        // An accurate power needs a logarithm with more digits than `f64` has.
        Map::Pow => lanewise!(scalar, f64 => f64, |x, y| real::unless_small_power(x, y, x.powf(y))),
        Map::Equal => lanewise!(vector, f64 => f64, |a, b| if a == b { 1.0 } else { 0.0 }),
        Map::NotEqual => lanewise!(vector, f64 => f64, |a, b| if a != b { 1.0 } else { 0.0 }),
        Map::Less => lanewise!(vector, f64 => f64, |a, b| if a < b { 1.0 } else { 0.0 }),
        Map::LessEqual => lanewise!(vector, f64 => f64, |a, b| if a <= b { 1.0 } else { 0.0 }),
        _ => return None,
    })
}

/// Products and quotients are computed in `f64`, where their intermediate values cannot overflow.
fn complex(op: Map) -> Option<Loop> {
    type C = Complex32;

    Some(match op {
        Map::Neg => lanewise!(scalar, C => C, |z| -z),
        Map::Angle => lanewise!(scalar, C => C, |z| z.arg().into()),
        Map::Add => lanewise!(vector, C => C, |a, b| a + b),
        Map::Sub => lanewise!(vector, C => C, |a, b| a - b),
        Map::Mul => lanewise!(vector, C => C, |a, b| C::from_total(a.to_total() * b.to_total())),
        Map::Div => lanewise!(scalar, C => C, |a, b| C::from_total(a.to_total() / b.to_total())),
        Map::Equal => lanewise!(scalar, C => C, |a, b| f32::from(a == b).into()),
        Map::NotEqual => lanewise!(scalar, C => C, |a, b| f32::from(a != b).into()),
        _ => return None,
    })
}

//! Elementwise functions in terms of others, for those that ONNX lacks, or that ONNX Runtime lacks for f64.
//!
//! Each keeps a small relative error, also near zero and in the tails.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, PI};

use crate::formats::build::arithmetic::{ERFC_TAIL, erfc_tail};
use crate::formats::build::wide;
use crate::ir::ops::{Binary, Unary};
use crate::ir::{Op, Var};
use crate::tensor::DType;

/// From here on, one is lost beside a square, even in f64.
const HUGE: f64 = 1e9;

type Function = for<'g> fn(&[Var<'g>]) -> Var<'g>;

/// What an op on values of `dtype` is written as, unless it is written as itself.
pub(super) fn replacement(op: &Op, dtype: DType) -> Option<Function> {
    Some(match op {
        Op::Unary(Unary::ExpM1) => |x| expm1(wide(x[0])).cast(x[0].dtype()),
        Op::Unary(Unary::Ln1p) => |x| log1p(wide(x[0])).cast(x[0].dtype()),
        Op::Binary(Binary::Atan2) => |x| atan2(wide(x[0]), wide(x[1])).cast(x[0].dtype()),
        // ONNX Runtime takes this remainder through f64, which lacks the last digits.
        Op::Binary(Binary::Rem) if dtype.is_integer() && dtype.size() == 8 => |x| remainder(x[0], x[1]),
        Op::Unary(unary) if dtype == DType::F64 => match unary {
            Unary::Tan => |x| x[0].sin() / x[0].cos(),
            Unary::Asin => |x| (x[0] / ((1.0 - x[0]) * (1.0 + x[0])).sqrt()).atan(),
            Unary::Acos => |x| ((1.0 - x[0]) / (1.0 + x[0])).sqrt().atan() * 2.0,
            Unary::Atan => |x| atan(x[0]),
            Unary::Sinh => |x| x[0].tanh() * x[0].cosh(),
            Unary::Cosh => |x| cosh(x[0]),
            Unary::Asinh => |x| asinh(x[0]),
            Unary::Acosh => |x| acosh(x[0]),
            Unary::Atanh => |x| (x[0].log1p() - (-x[0]).log1p()) * 0.5,
            Unary::Erf => |x| erf(x[0]),
            _ => return None,
        },
        _ => return None,
    })
}

/// For integers. A divisor of 0 or -1 gives zero, as 1 does, and must not reach a division that traps on it.
fn remainder<'g>(a: Var<'g>, b: Var<'g>) -> Var<'g> {
    let b = (b.equal(0.0) | (b.less(0.0) & (-b).equal(1.0))).select(1.0, b);
    a - a / b * b
}

fn expm1(x: Var<'_>) -> Var<'_> {
    x.abs().less(1.0).select((x * 0.5).tanh() * (x.exp() + 1.0), x.exp() - 1.0)
}

/// `log(1 + x)`, corrected by the ratio of `x` to what is left of it in the rounded sum.
fn log1p(x: Var<'_>) -> Var<'_> {
    let sum = x + 1.0;
    let is_itself = sum.equal(1.0) | sum.equal(f64::INFINITY);
    is_itself.select(x, sum.log() * (x / is_itself.select(1.0, sum - 1.0)))
}

/// Whether the sign bit is set, as it is for a negative zero.
fn is_negative(x: Var<'_>) -> Var<'_> {
    x.less(0.0) | (1.0 / x).less(0.0)
}

fn atan2<'g>(y: Var<'g>, x: Var<'g>) -> Var<'g> {
    let (rise, run) = (y.abs(), x.abs());
    // Two zeros and two infinities have no quotient.
    let is_diagonal = rise.equal(run);
    let slope = is_diagonal.select(rise.not_equal(0.0).cast(x.dtype()), rise / run);
    let angle = is_negative(x).select(PI - slope.atan(), slope.atan());
    is_negative(y).select(-angle, angle)
}

/// The angle in f32, plus the tangent of what that is off by, which is so small that it equals its angle.
fn atan(x: Var<'_>) -> Var<'_> {
    let x = x.clamp(-HUGE * HUGE, HUGE * HUGE);
    let rough = x.cast(DType::F32).atan().cast(DType::F64);
    let (sin, cos) = (rough.sin(), rough.cos());
    rough + (x * cos - sin) / (cos + x * sin)
}

/// By the exponential of half of `x`, which does not overflow before the result does.
fn cosh(x: Var<'_>) -> Var<'_> {
    let root = (x.abs() * 0.5).exp();
    root * 0.5 * root + 0.5 / root / root
}

fn asinh(x: Var<'_>) -> Var<'_> {
    let (size, square) = (x.abs(), x * x);
    let result = size.greater(HUGE).select(size.log() + LN_2, (size + square / ((square + 1.0).sqrt() + 1.0)).log1p());
    x.less(0.0).select(-result, result)
}

fn acosh(x: Var<'_>) -> Var<'_> {
    x.greater(HUGE).select(x.log() + LN_2, (x - 1.0 + (x - 1.0).sqrt() * (x + 1.0).sqrt()).log1p())
}

/// Before the tails, by the series `2x/√π · exp(-x²) · (1 + 2x²/3 · (1 + 2x²/5 · (1 + ...)))`.
fn erf(x: Var<'_>) -> Var<'_> {
    const TERMS: i32 = 24;

    let near = x.clamp(-ERFC_TAIL, ERFC_TAIL);
    let square = near * near;
    let series = (1..=TERMS).rev().fold(x.fill_like(1.0), |rest, term| square / (f64::from(term) + 0.5) * rest + 1.0);
    let far = 1.0 - erfc_tail(x.abs());
    x.equal(near).select(near * FRAC_2_SQRT_PI * (-square).exp() * series, x.less(0.0).select(-far, far))
}

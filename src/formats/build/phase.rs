//! Recognising the phase of a spectrum, which ONNX has no op for.
//!
//! Exporters write `atan2(y, x)` as `x < 0 ? (y > 0 ? a + π : a - π) : a`, with `a = atan(y / x)`. That is wrong where `y` is
//! zero: it gives -π for π, and NaN for 0. An accurate transform of a real signal has many such zeros, where that of ONNX
//! Runtime leaves rounding errors that hide the fault. So a vocoder works as it was trained only with the real `atan2`.

use std::f32::consts::PI;

use super::Known;
use super::arithmetic::is_number;
use crate::ir::ops::{Binary, Compare, Select, Unary};
use crate::ir::{Op, Var};

/// The operands of the op that has given `x`, if it is this one.
fn operands_of<const N: usize>(x: Var<'_>, op: impl Into<Op>) -> Option<[Var<'_>; N]> {
    let (own, operands) = x.producer()?;
    operands[..].try_into().ok().filter(|_| own == op.into())
}

/// Whether the elements of `x` are among those of a Fourier transform.
fn is_of_spectrum(mut x: Var<'_>) -> bool {
    use Op::{Cast, Conform, Gather, Reshape, Slice, Transpose};

    loop {
        match x.producer() {
            Some((Reshape(_) | Conform(_) | Transpose(_) | Slice(_) | Gather(_) | Cast(_), from)) => x = from[0],
            producer => return matches!(producer, Some((Op::Fourier(_), _))),
        }
    }
}

/// The phase, if `condition.select(yes, no)` is the decomposed form of one.
pub(in crate::formats) fn phase<'g>(known: &Known<'g>, [condition, yes, no]: [Var<'g>; 3]) -> Option<Var<'g>> {
    let [slope] = operands_of(no, Unary::Atan)?;
    let [y, x] = operands_of(slope, Binary::Div)?;
    let [is_above, plus, minus] = operands_of(yes, Select)?;
    let [left, zero] = operands_of(condition, Compare::Less)?;
    let [other_zero, above] = operands_of(is_above, Compare::Less)?;
    let is_turned = |turned: Var<'g>, op: Binary| {
        operands_of(turned, op).is_some_and(|[angle, turn]| angle.is(no) && is_number(known, turn, PI.into()))
    };
    let compares_parts = left.is(x) && above.is(y) && [zero, other_zero].iter().all(|&it| is_number(known, it, 0.0));
    let is_phase = compares_parts && is_turned(plus, Binary::Add) && is_turned(minus, Binary::Sub);
    // Adding zero makes a negative zero positive. At the origin, any positive `x` gives the phase 0 and a finite gradient.
    (is_phase && is_of_spectrum(x) && is_of_spectrum(y))
        .then(|| (y + 0.0).atan2((x.equal(0.0) & y.equal(0.0)).select(1.0, x)))
}

//! Elementwise functions that the IR has no op for.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::{Known, scalar};
use crate::ir::ops::Binary;
use crate::ir::{Op, Var};
use crate::tensor::{DType, Scalar, Tensor};

/// In the dtype that its arithmetic is done in.
pub(in crate::formats) fn wide(x: Var<'_>) -> Var<'_> {
    x.cast(x.dtype().widened())
}

/// Applies a function of floats to numbers of any dtype. Complex numbers stay complex, so the function must either
/// handle them or fail the guard.
pub(in crate::formats) fn as_floats<'g>(x: Var<'g>, apply: impl FnOnce(Var<'g>) -> Var<'g>) -> Var<'g> {
    let is_whole = x.dtype().is_integer() || x.dtype() == DType::Bool;
    apply(if is_whole { x.cast(DType::F64) } else { wide(x) }).cast(x.dtype())
}

/// The square root. If `x` is a sum of squares, this is a norm or a deviation that an exporter has decomposed. It then
/// keeps the gradient of zero that those have at zero, as for a row of padding, where the parts would give 0 · ∞.
pub(in crate::formats) fn root<'g>(known: &Known<'g>, x: Var<'g>) -> Var<'g> {
    if !is_sum_of_squares(known, x) {
        return x.sqrt();
    }
    x.masked_root(x.equal(0.0), |x| x.sqrt())
}

/// Whether `x` is a sum of squares, or a multiple of one, as a mean of squares is.
fn is_sum_of_squares<'g>(known: &Known<'g>, x: Var<'g>) -> bool {
    const MOST_STEPS: usize = 16;

    let mut value = x;
    let mut is_summed = false;
    for _ in 0..MOST_STEPS {
        let Some((op, operands)) = value.producer() else { break };
        match op {
            Op::Binary(Binary::Mul) if operands[0].is(operands[1]) => return is_summed,
            Op::Binary(Binary::Pow) => return is_summed && is_number(known, operands[1], 2.0),
            Op::Reduce(_) => is_summed = true,
            Op::Binary(Binary::Mul | Binary::Div) | Op::Reshape(_) | Op::Conform(_) | Op::Cast(_) => {}
            _ => break,
        }
        value = operands[0];
    }
    false
}

/// Whether `x` is one constant number, which may be repeated.
pub(super) fn is_number<'g>(known: &Known<'g>, mut x: Var<'g>, number: f64) -> bool {
    while let Some((Op::Broadcast(_) | Op::Cast(_) | Op::Reshape(_), operands)) = x.producer() {
        x = operands[0];
    }
    x.ty().count().is_one() && known.stored(x).is_some_and(|it| it.scalars().all(|own| own.real() == number))
}

/// `base` to a power, in the dtype of `base`. A power of integers wraps around, and a fraction becomes zero.
pub(in crate::formats) fn power<'g>(known: &Known<'g>, base: Var<'g>, exponent: Var<'g>) -> Var<'g> {
    if base.dtype().is_float() && is_sum_of_squares(known, base) && is_number(known, exponent, 0.5) {
        let exponent = exponent.cast(base.dtype());
        // The exponent may be a parameter that has changed since the import.
        let is_zero = base.equal(0.0) & exponent.greater(0.0);
        return base.masked_root(is_zero, |base| base.pow(exponent));
    }
    if !(base.dtype().is_integer() && exponent.dtype().is_integer()) {
        return as_floats(base, |base| base.pow(exponent.cast(base.dtype())));
    }
    // Floats lack the last digits, so this squares and multiplies, once for each bit that the exponent may have.
    let constant = known.constant(exponent).and_then(|all| all.scalars().map(|it| it.integer()).max());
    let bits = constant.unwrap_or(integer_range(exponent.dtype())[1]).max(1).ilog2() + 1;
    let (product, _) = (0..bits).fold((base.fill_like(1.0), base), |(product, square), bit| {
        let is_set = (exponent & scalar(base.guard(), exponent.dtype(), Scalar::Int(1 << bit))).not_equal(0.0);
        (is_set.select(product * square, product), square * square)
    });
    (exponent.less(0.0) & base.abs().not_equal(1.0)).select(0.0, product)
}

/// `x` where it is positive, and `alpha · (exp(rate · x) - 1)` elsewhere.
pub(in crate::formats) fn exponential_unit(x: Var<'_>, alpha: f64, rate: f64) -> Var<'_> {
    if rate == 1.0 {
        return x.elu(alpha);
    }
    // A large `x` must not reach the exponential, whose gradient would be 0 · ∞.
    as_floats(x, |x| x.greater(0.0).select(x, (x.greater(0.0).select(0.0, x) * rate).expm1() * alpha))
}

/// 1, -1 or 0. NaN stays NaN.
pub(in crate::formats) fn sign(x: Var<'_>) -> Var<'_> {
    as_floats(x.stop_gradient(), |x| x.greater(0.0).select(1.0, x.less(0.0).select(-1.0, x)))
}

/// Limits each element, first from below. A bound passes the whole gradient to `x`.
pub(in crate::formats) fn clamp<'g>(x: Var<'g>, low: Option<Var<'g>>, high: Option<Var<'g>>) -> Var<'g> {
    let raised = low.map_or(x, |low| x.less(low).select(low, x));
    high.map_or(raised, |high| raised.greater(high).select(high, raised))
}

/// The quotient of integers, rounded down. No intermediate value overflows.
pub(in crate::formats) fn floor_divide<'g>(a: Var<'g>, b: Var<'g>) -> Var<'g> {
    // The two remainders differ exactly where rounding toward zero has rounded up.
    let truncated = a / b;
    a.modulo(b).equal(a % b).select(truncated, truncated - 1.0)
}

/// Shifts the bits of integers. A shift to the right keeps the sign. One by a negative count, or by the width of the
/// dtype or more, shifts out all bits.
pub(in crate::formats) fn shift<'g>(x: Var<'g>, bits: Var<'g>, is_left: bool) -> Var<'g> {
    let g = x.guard();
    // The sign bit is a factor for a shift to the left, but as a divisor it would be negative.
    let limit = 8 * x.dtype().size() - usize::from(!is_left && integer_range(x.dtype())[0] < 0);
    let powers = Vec::from_iter((0..limit).map(|bit| 1u64 << bit));
    let powers = Tensor::new([limit], powers).map_or_else(|error| g.fail(error), |powers| g.constant(&powers));
    let is_partial = bits.greater_equal(0.0) & bits.less(limit as f64);
    let factor = powers.cast(x.dtype()).gather(is_partial.select(bits, 0.0).cast(DType::I64));
    if is_left {
        return is_partial.select(x * factor, 0.0);
    }
    is_partial.select(floor_divide(x, factor), x.less(0.0).select(!x.fill_like(0.0), 0.0))
}

/// The least and the greatest value of an integer dtype.
pub(in crate::formats) fn integer_range(dtype: DType) -> [i128; 2] {
    let count = 1i128 << (8 * dtype.size());
    let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    if is_signed { [-count / 2, count / 2 - 1] } else { [0, count - 1] }
}

/// The logarithm to a base. It is exact at the powers of the base, and on the right side of them nearby.
pub(in crate::formats) fn logarithm(x: Var<'_>, base: f64) -> Var<'_> {
    // Dividing by the nearest power leaves only a small correction to be rounded. That power must be a normal number.
    let least = if x.dtype() == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    let limit = (-least.log(base)).floor() - 1.0;
    let whole = (x.stop_gradient().log() / base.ln()).round().clamp(-limit, limit);
    whole + (x / x.fill_like(base).pow(whole)).log() / base.ln()
}

/// `1 - erf(x)`, with a small relative error also in the tail, where that difference would cancel.
pub(in crate::formats) fn erfc(x: Var<'_>) -> Var<'_> {
    x.greater(ERFC_TAIL).select(erfc_tail(x), 1.0 - x.erf())
}

/// Where [`erfc_tail`] starts.
pub(in crate::formats) const ERFC_TAIL: f64 = 1.5;

/// `1 - erf(x)` for an `x` of at least [`ERFC_TAIL`], from the continued fraction
/// `2x/√π · exp(-x²) / (2x² + 1 - 1·2 / (2x² + 5 - 3·4 / (2x² + 9 - ...)))`.
pub(in crate::formats) fn erfc_tail(x: Var<'_>) -> Var<'_> {
    /// Beyond this, the result is zero in every dtype.
    const END: f64 = 30.0;

    // So many terms reach the precision of the dtype.
    let terms = if x.dtype() == DType::F64 { 44 } else { 10 };
    let x = x.clamp(ERFC_TAIL, END);
    let square = x * x;
    let twice = square + square;
    let denominator = |term: i32| twice + f64::from(4 * term + 1);
    let fraction = (1..=terms)
        .rev()
        .fold(denominator(terms), |rest, term| denominator(term - 1) - f64::from((2 * term - 1) * 2 * term) / rest);
    x * FRAC_2_SQRT_PI / fraction * (-square).exp()
}

/// `log(exp(a) + exp(b))`, which keeps a term that is much smaller than the other.
pub(in crate::formats) fn log_add_exp<'g>(a: Var<'g>, b: Var<'g>) -> Var<'g> {
    // Equal infinities have no difference.
    let is_same_infinity = a.equal(b) & a.abs().equal(f64::INFINITY);
    let gap = is_same_infinity.select(0.0, a - b);
    let is_below = gap.less(0.0);
    is_below.select(b, a) + is_below.select(gap, -gap).exp().log1p()
}

/// Interpolates from the nearer end, so that the weights 0 and 1 give `start` and `end` exactly.
pub(in crate::formats) fn lerp<'g>(start: Var<'g>, end: Var<'g>, weight: Var<'g>) -> Var<'g> {
    let is_near_start = super::complex::magnitude(weight).less(0.5);
    is_near_start.select(start, end) + is_near_start.select(weight, weight - 1.0) * (end - start)
}

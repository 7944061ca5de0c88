//! Elementwise functions that the IR has no op for.

use crate::ir::Var;
use crate::tensor::DType;

/// In the dtype that its arithmetic is done in.
pub(in crate::formats) fn wide(x: Var<'_>) -> Var<'_> {
    x.cast(x.dtype().widened())
}

/// Applies a function of floats to numbers of any dtype.
pub(in crate::formats) fn as_floats<'g>(x: Var<'g>, apply: impl FnOnce(Var<'g>) -> Var<'g>) -> Var<'g> {
    apply(if x.dtype().is_float() { wide(x) } else { x.cast(DType::F64) }).cast(x.dtype())
}

/// `base` to a power, in the dtype of `base`.
pub(in crate::formats) fn power<'g>(base: Var<'g>, exponent: Var<'g>) -> Var<'g> {
    let rounded = as_floats(base, |base| base.pow(exponent.cast(base.dtype())));
    if !(base.dtype().is_integer() && exponent.dtype().is_integer()) {
        return rounded;
    }
    // Floats lack the last digits. From an exponent of 64 on, only 0, 1 and -1 do not overflow.
    let exponent = exponent.cast(DType::I64);
    let (exact, _) = (0..6).fold((base.fill_like(1.0), base), |(product, square), bit| {
        let is_set = (exponent & exponent.fill_like(f64::from(1 << bit))).not_equal(0.0);
        (is_set.select(product * square, product), square * square)
    });
    (exponent.greater_equal(0.0) & exponent.less(64.0)).select(exact, rounded)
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

/// `x` times 2 to the power of `bits`, or divided by that, for integers.
pub(in crate::formats) fn shift<'g>(x: Var<'g>, bits: Var<'g>, is_left: bool) -> Var<'g> {
    let factor = bits.cast(DType::F64).fill_like(2.0).pow(bits.cast(DType::F64)).cast(DType::U64).cast(x.dtype());
    let shifted = if is_left { x * factor } else { (x - x.modulo(factor)) / factor };
    bits.less(8.0 * x.dtype().size() as f64).select(shifted, 0.0)
}

//! Operators on corresponding elements, and on Python's numbers.

use std::f64::consts::PI;

use super::{Arg, Node};
use crate::error::{Result, error};
use crate::formats::build::arithmetic::{
    erfc, exponential_unit, floor_divide, integer_range, lerp, log_add_exp, logarithm,
};
use crate::formats::build::complex::{self, hypotenuse, is_complex, magnitude};
use crate::formats::build::{self, along, shift, sign};
use crate::ir::Var;
use crate::tensor::{DType, Scalar};

table! { n;
    "acos arccos" "" => n.y()?.acos();
    "acosh arccosh" "" => n.y()?.acosh();
    "asin arcsin" "" => n.y()?.asin();
    "asinh arcsinh" "" => n.y()?.asinh();
    "atan arctan" "" => n.y()?.atan();
    "atanh arctanh" "" => n.y()?.atanh();
    "cos" "" => n.y()?.cos();
    "cosh" "" => n.y()?.cosh();
    "erf special_erf" "" => n.y()?.erf();
    "exp" "" => complex::exp(n.y()?);
    "expm1 special_expm1" "" => n.y()?.expm1();
    "log" "" => complex::log(n.y()?);
    "log1p special_log1p" "" => n.y()?.log1p();
    "sigmoid special_expit" "" => n.y()?.sigmoid();
    "sin" "" => n.y()?.sin();
    "sinh" "" => n.y()?.sinh();
    "sqrt" "" => root(n, n.y()?);
    "tan" "" => n.y()?.tan();
    "tanh" "" => n.y()?.tanh();
    "relu" "" => n.y()?.relu();
    "silu" "" => n.y()?.silu();
    "mish" "" => n.y()?.mish();
    "log_sigmoid" "" => n.y()?.log_sigmoid();
    "hardsigmoid" "" => n.y()?.hard_sigmoid();
    "hardswish" "" => n.y()?.hard_swish();
    "abs absolute _operator.abs" "a" => magnitude(n.x()?);
    "angle" "" => complex::angle(n.x()?);
    "neg negative _operator.neg" "a" => -n.y()?;
    "positive _operator.pos" "a" => n.x()?;
    "ceil math.ceil" "a" => rounded(n, Var::ceil)?;
    "floor math.floor" "a" => rounded(n, Var::floor)?;
    "round" "decimals" => match n.int("decimals") { Some(decimals) => to_decimals(n.y()?, decimals), None => rounded(n, Var::round)? };
    "trunc fix math.trunc torch.sym_int" "a" => rounded(n, truncated)?;
    "frac" "" => n.y()? - truncated(n.y()?);
    "torch.sym_float" "a" => n.x()?.cast(DType::F64);
    "torch._sym_sqrt" "a" => n.x()?.cast(DType::F64).sqrt();
    "sign sgn" "" => direction(n.y()?);
    "square" "" => n.y()? * n.y()?;
    "reciprocal" "" => 1.0 / n.y()?;
    "rsqrt" "" => 1.0 / n.y()?.sqrt();
    "erfc special_erfc" "" => erfc(n.y()?);
    "exp2" "" => n.y()?.fill_like(2.0).pow(n.y()?);
    "log2" "" => logarithm(n.y()?, 2.0);
    "log10" "" => logarithm(n.y()?, 10.0);
    "logit special_logit" "eps" => logit(n)?;
    "sinc special_sinc" "" => { let x = n.y()? * PI; x.equal(0.0).select(1.0, x.sin() / x.equal(0.0).select(1.0, x)) };
    "deg2rad" "" => n.y()? * (PI / 180.0);
    "rad2deg" "" => n.y()? * (180.0 / PI);
    "signbit" "" => has_sign_bit(n.x()?);
    "isposinf" "" => is_infinite(n.x()?) & n.x()?.greater(0.0);
    "isneginf" "" => is_infinite(n.x()?) & n.x()?.less(0.0);
    "isnan" "" => n.x()?.not_equal(n.x()?);
    "isinf" "" => is_infinite(n.x()?);
    "isfinite" "" => n.x()?.equal(n.x()?) & !is_infinite(n.x()?);
    "nan_to_num" "nan posinf neginf" => nan_to_num(n)?;

    "gelu" "approximate" => if n.text("approximate") == "tanh" { n.y()?.gelu_tanh() } else { n.y()?.gelu() };
    "leaky_relu" "negative_slope" => n.y()?.leaky_relu(n.real("negative_slope").unwrap_or(0.01));
    "elu" "alpha scale input_scale" => elu(n)?;
    "selu" "" => n.y()?.elu(1.6732632423543772) * 1.0507009873554805;
    "celu" "alpha" => { let alpha = n.real("alpha").unwrap_or(1.0); exponential_unit(n.y()?, alpha, alpha.recip()) };
    "softplus" "beta threshold" => softplus(n)?;
    "prelu" "weight" => { let x = n.y()?; x.greater(0.0).select(x, x * per_channel(n.value("weight")?, x)) };
    "relu6" "" => hard_tanh(n.y()?, 0.0, 6.0);
    "hardtanh" "min_val max_val" => hard_tanh(n.y()?, n.real("min_val").unwrap_or(-1.0), n.real("max_val").unwrap_or(1.0));
    "hardshrink" "lambd" => n.y()?.abs().less_equal(n.real("lambd").unwrap_or(0.5)).select(0.0, n.y()?);
    "softshrink" "lambd" => { let (x, limit) = (n.y()?, n.real("lambd").unwrap_or(0.5)); x.abs().less_equal(limit).select(0.0, x - sign(x) * limit) };
    "threshold" "threshold value" => n.y()?.less_equal(n.value("threshold")?).select(n.value("value")?, n.y()?);
    "glu" "dim" => { let [x, gate] = n.y()?.split(n.axis("dim", -1)? as isize); x * gate.sigmoid() };
    "clamp clip clamp_min clamp_max" "min max" => bounded(n, bounded(n, n.y()?, "min")?, "max")?;

    "add _operator.add" "other alpha a b" => sum(n.y()?, scaled(n, second(n)?, "alpha")?);
    "sub subtract _operator.sub" "other alpha a b" => n.y()? - scaled(n, second(n)?, "alpha")?;
    "rsub" "other alpha" => second(n)? - scaled(n, n.y()?, "alpha")?;
    "mul multiply _operator.mul" "other a b" => if n.dtype()? == DType::Bool { n.y()? & second(n)? } else { n.y()? * second(n)? };
    "div divide true_divide" "other rounding_mode" => divide(n, n.text("rounding_mode"))?;
    "floor_divide _operator.floordiv" "other a b" => divide(n, "floor")?;
    "_operator.truediv" "a b" => n.x()?.cast(DType::F64) / n.tensor("b")?.cast(DType::F64);
    "remainder _operator.mod" "other a b" => match size_quotient(n) { Some(times) => n.y()? - times * second(n)?, None => n.y()?.modulo(second(n)?) };
    "fmod" "other" => n.y()? % second(n)?;
    "pow _operator.pow" "exponent a b" => power(n)?;
    "atan2 arctan2" "other" => n.y()?.atan2(second(n)?);
    "maximum torch.sym_max" "other a b" => n.y()?.maximum(second(n)?);
    "minimum torch.sym_min" "other a b" => n.y()?.minimum(second(n)?);
    "fmax" "other" => { let (a, b) = (n.y()?, second(n)?); (a.greater_equal(b) | b.not_equal(b)).select(a, b) };
    "fmin" "other" => { let (a, b) = (n.y()?, second(n)?); (a.less_equal(b) | b.not_equal(b)).select(a, b) };
    "hypot" "other" => hypotenuse(n.y()?, second(n)?);
    "copysign" "other" => has_sign_bit(second(n)?).select(-n.y()?.abs(), n.y()?.abs());
    "heaviside" "values" => n.y()?.equal(0.0).select(second(n)?, n.y()?.greater(0.0).cast(n.y()?.dtype()));
    "xlogy special_xlogy" "other" => x_log_y(n.y()?, second(n)?);
    "logaddexp" "other" => log_add_exp(n.y()?, second(n)?);
    "lerp" "end weight" => lerp(n.y()?, n.value("end")?, n.value("weight")?);
    "addcmul" "tensor1 tensor2 value" => n.y()?.addcmul(n.value("tensor1")?, n.value("tensor2")?, n.real("value").unwrap_or(1.0));
    "addcdiv" "tensor1 tensor2 value" => n.y()?.addcdiv(n.value("tensor1")?, n.value("tensor2")?, n.real("value").unwrap_or(1.0));

    "bitwise_not" "" => !n.y()?;
    "bitwise_and __and__ _operator.and_" "other a b" => n.y()? & second(n)?;
    "bitwise_or __or__ _operator.or_" "other a b" => n.y()? | second(n)?;
    "bitwise_xor __xor__" "other" => n.y()? ^ second(n)?;
    "bitwise_left_shift __lshift__" "other" => shift(n.y()?, second(n)?, true);
    "bitwise_right_shift __rshift__" "other" => shift(n.y()?, second(n)?, false);
    "logical_not torch.sym_not" "a" => !n.x()?.cast(DType::Bool);
    "logical_and" "other" => n.x()?.cast(DType::Bool) & n.tensor("other")?.cast(DType::Bool);
    "logical_or" "other" => n.x()?.cast(DType::Bool) | n.tensor("other")?.cast(DType::Bool);
    "logical_xor" "other" => n.x()?.cast(DType::Bool) ^ n.tensor("other")?.cast(DType::Bool);

    "eq _operator.eq" "other a b" => compare(n, Var::equal)?;
    "ne not_equal _operator.ne" "other a b" => compare(n, Var::not_equal)?;
    "lt less _operator.lt" "other a b" => compare(n, Var::less)?;
    "le less_equal _operator.le" "other a b" => compare(n, Var::less_equal)?;
    "gt greater _operator.gt" "other a b" => compare(n, Var::greater)?;
    "ge greater_equal _operator.ge" "other a b" => compare(n, Var::greater_equal)?;
    "isclose" "other rtol atol equal_nan" => is_close(n)?;
    "where" "condition other" => if n.has("other") { vec![n.x()?.select(n.value("self")?, n.value("other")?)] } else { build::index::nonzero(n.x()?) };
    "masked_fill" "mask value" => n.tensor("mask")?.select(n.value("value")?, n.y()?);
}

fn operand<'g>(n: &Node<'_, '_, 'g>, index: usize, dtype: DType) -> Result<Var<'g>> {
    n.converted(n.call.arguments.get(index).map(|it| &it.1), "other", dtype)
}

fn second<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    operand(n, 1, n.dtype()?.widened())
}

fn compare<'g>(n: &Node<'_, '_, 'g>, test: fn(Var<'g>, Var<'g>) -> Var<'g>) -> Result<Var<'g>> {
    Ok(test(operand(n, 0, n.promoted()?)?, operand(n, 1, n.promoted()?)?))
}

fn sum<'g>(a: Var<'g>, b: Var<'g>) -> Var<'g> {
    if a.dtype() == DType::Bool { a | b } else { a + b }
}

fn scaled<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, factor: &str) -> Result<Var<'g>> {
    Ok(if n.has(factor) { x * n.value(factor)? } else { x })
}

/// At a bound that is a number the gradient is zero, and a tensor shares it.
fn bounded<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, side: &str) -> Result<Var<'g>> {
    let bound = match n.get(side) {
        None => return Ok(x),
        // A bound beyond the range of the dtype must not wrap around.
        Some(&Arg::Literal(Scalar::Int(number), _)) if x.dtype().is_integer() => {
            let [least, greatest] = integer_range(x.dtype());
            build::scalar(n.g(), x.dtype(), Scalar::Int(number.clamp(least, greatest)))
        }
        Some(Arg::Literal(number, _)) if number.real().is_nan() => return Ok(x.fill_like(f64::NAN)),
        Some(_) => n.value(side)?,
    };
    Ok(match (matches!(n.get(side), Some(Arg::Tensor(..))), side == "min") {
        (true, true) => x.maximum(bound),
        (true, false) => x.minimum(bound),
        (false, true) => x.less_equal(bound).select(bound, x),
        (false, false) => x.greater_equal(bound).select(bound, x),
    })
}

/// Whether a number, or either part of a complex one, is infinite.
fn is_infinite(x: Var<'_>) -> Var<'_> {
    if is_complex(x) {
        let [re, im] = complex::parts(x).map(is_infinite);
        return re | im;
    }
    if x.dtype().is_float() { x.abs().equal(f64::INFINITY) } else { x.not_equal(x) }
}

/// The sign, which is zero for a real NaN. That of a complex number is on the unit circle, unless it is zero.
fn direction(x: Var<'_>) -> Var<'_> {
    if is_complex(x) {
        return x.equal(0.0).select(0.0, x / magnitude(x).cast(x.dtype()));
    }
    x.not_equal(x).select(0.0, sign(x))
}

fn root<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Var<'g> {
    if is_complex(x) { complex::power(x, x.fill_like(0.5)) } else { build::root(n.known(), x) }
}

/// Whether a number is negative, or is the zero with a sign.
fn has_sign_bit(x: Var<'_>) -> Var<'_> {
    if x.dtype().is_float() { x.less(0.0) | (1.0 / x).less(0.0) } else { x.cast(DType::F64).less(0.0) }
}

/// `x · log(y)`, which is zero where `x` is, unless `y` is NaN.
pub(super) fn x_log_y<'g>(x: Var<'g>, y: Var<'g>) -> Var<'g> {
    x * (x.equal(0.0) & (y.less_equal(0.0) | y.equal(f64::INFINITY))).select(1.0, y).log()
}

fn logit<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.y()?;
    let bound = |value: f64| Some(build::scalar(n.g(), x.dtype(), Scalar::Real(value)));
    let p = n.real("eps").filter(|&eps| eps >= 0.0).map_or(x, |eps| build::clamp(x, bound(eps), bound(1.0 - eps)));
    Ok((p / (1.0 - p)).log())
}

fn is_close<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let (a, b) = (n.x()?, n.tensor("other")?);
    let [x, y] = [a, b].map(|it| if complex::is_differentiable(it) { build::wide(it) } else { it.cast(DType::F32) });
    let gap = magnitude(x - y);
    let tolerance = magnitude(y) * n.real("rtol").unwrap_or(1e-5) + n.real("atol").unwrap_or(1e-8);
    let is_close = a.equal(b) | (gap.less(f64::INFINITY) & gap.less_equal(tolerance));
    Ok(if n.flag("equal_nan", false) { is_close | (a.not_equal(a) & b.not_equal(b)) } else { is_close })
}

fn to_decimals(x: Var<'_>, decimals: i64) -> Var<'_> {
    let scale = 10f64.powf(decimals.unsigned_abs() as f64);
    build::as_floats(x, |x| if decimals < 0 { (x / scale).round() * scale } else { (x * scale).round() / scale })
}

fn truncated(x: Var<'_>) -> Var<'_> {
    x.less(0.0).select(x.ceil(), x.floor())
}

/// Python rounds its numbers to integers.
fn rounded<'g>(n: &Node<'_, '_, 'g>, round: fn(Var<'g>) -> Var<'g>) -> Result<Var<'g>> {
    let whole = if n.x()?.dtype().is_float() { round(n.x()?) } else { n.x()? };
    Ok(if matches!(n.call.subject(), Some(Arg::Tensor(..))) { whole } else { whole.cast(DType::I64) })
}

/// Python's `//` of two sizes, as a size.
fn size_quotient<'g>(n: &Node<'_, '_, 'g>) -> Option<Var<'g>> {
    let size = |(_, argument): &(&str, Arg<'_, 'g>)| {
        let number =
            argument.as_var(n.g()).filter(|it| it.dtype().is_integer() && !matches!(argument, Arg::Tensor(..)));
        n.known().size(number?)
    };
    let [a, b] = &n.call.arguments[..] else { return None };
    Some(build::size(n.g(), &n.known().lengths().floor_quotient(&size(a)?, &size(b)?)?))
}

fn divide<'g>(n: &Node<'_, '_, 'g>, rounding: &str) -> Result<Var<'g>> {
    let a = n.y()?;
    let b = second(n)?;
    Ok(match (rounding, a.dtype().is_float()) {
        ("", _) | ("trunc", false) => a / b,
        ("trunc", true) => truncated((a / b).cast(n.dtype()?)),
        ("floor", false) => size_quotient(n).unwrap_or_else(|| floor_divide(a, b)),
        ("floor", true) => {
            let rest = a % b;
            let whole = ((a - rest) / b).round();
            b.equal(0.0).select(a / b, a.modulo(b).equal(rest).select(whole, whole - 1.0)).stop_gradient()
        }
        _ => return Err(error!(Unsupported, "the rounding mode {rounding:?} is not supported")),
    })
}

fn power<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let base = n.y()?;
    let exponent = n.call.arguments.get(1).and_then(|it| match it.1 {
        Arg::Literal(number, dtype) if dtype != DType::Complex64 => Some(number.real()),
        _ => None,
    });
    Ok(match exponent {
        Some(0.5) => root(n, base),
        Some(-0.5) if !is_complex(base) => 1.0 / base.sqrt(),
        Some(2.0) => base * base,
        Some(3.0) => base * base * base,
        _ if is_complex(base) => complex::power(base, second(n)?),
        _ => build::power(n.known(), base, second(n)?),
    })
}

fn nan_to_num<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let most = match x.dtype() {
        DType::F64 => f64::MAX,
        DType::F32 => f32::MAX.into(),
        DType::F16 => half::f16::MAX.into(),
        DType::BF16 => half::bf16::MAX.into(),
        DType::Complex64 => return Err(error!(Unsupported, "complex numbers are not supported")),
        _ => return Ok(x),
    };
    let [nan, high, low] =
        [("nan", 0.0), ("posinf", most), ("neginf", -most)].map(|(name, usual)| n.real(name).unwrap_or(usual));
    Ok(x.not_equal(x).select(nan, x.equal(f64::INFINITY).select(high, x.equal(f64::NEG_INFINITY).select(low, x))))
}

fn elu<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let (x, [alpha, scale, inner]) =
        (n.y()?, ["alpha", "scale", "input_scale"].map(|name| n.real(name).unwrap_or(1.0)));
    Ok(exponential_unit(x, alpha, inner) * scale)
}

fn softplus<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.y()?;
    let beta = n.real("beta").unwrap_or(1.0);
    Ok((x * beta).greater(n.real("threshold").unwrap_or(20.0)).select(x, (x * beta).softplus() / beta))
}

/// At a bound, the gradient is zero.
fn hard_tanh(x: Var<'_>, low: f64, high: f64) -> Var<'_> {
    let [low, high] = [low, high].map(|bound| build::scalar(x.guard(), x.dtype(), Scalar::Real(bound)));
    x.less_equal(low).select(low, x.greater_equal(high).select(high, x))
}

fn per_channel<'g>(weight: Var<'g>, x: Var<'g>) -> Var<'g> {
    if weight.ty().count().is_one() { build::item(weight) } else { along(weight, 1, x.ty().rank()) }
}

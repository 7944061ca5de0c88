//! Ops on corresponding elements.

use super::Node;
use crate::error::{Result, error};
use crate::formats::build::arithmetic::exponential_unit;
use crate::formats::build::{self, as_floats, clamp, power, shift, sign};
use crate::ir::Var;
use crate::tensor::{DType, Scalar};

table! { n;
    Abs "" => n.x(0)?.abs();
    Acos "" => n.x(0)?.acos();
    Acosh "" => n.x(0)?.acosh();
    Asin "" => n.x(0)?.asin();
    Asinh "" => n.x(0)?.asinh();
    Atan "" => n.x(0)?.atan();
    Atanh "" => n.x(0)?.atanh();
    Ceil "" => n.x(0)?.ceil();
    Cos "" => n.x(0)?.cos();
    Cosh "" => n.x(0)?.cosh();
    Exp "" => n.x(0)?.exp();
    Expm1 "" => n.x(0)?.expm1();
    Floor "" => n.x(0)?.floor();
    Log "" => n.x(0)?.log();
    Log1p "" => n.x(0)?.log1p();
    Relu "" => n.x(0)?.relu();
    Round "" => n.x(0)?.round();
    Sigmoid "" => n.x(0)?.sigmoid();
    Sin "" => n.x(0)?.sin();
    Sinh "" => n.x(0)?.sinh();
    Sqrt "" => build::root(n.known(), n.x(0)?);
    Tan "" => n.x(0)?.tan();
    Tanh "" => n.x(0)?.tanh();
    Softplus "" => n.x(0)?.softplus();
    Mish "" => n.x(0)?.mish();
    Erf "" => as_floats(n.x(0)?, Var::erf);
    Neg "" => -n.x(0)?;
    Not "" => !n.x(0)?;
    BitwiseNot "" => !n.x(0)?;
    Reciprocal "" => 1.0 / n.x(0)?;
    Sign "" => sign(n.x(0)?);
    IsNaN "" => n.x(0)?.not_equal(n.x(0)?);
    IsInf "detect_negative detect_positive" => is_infinite(n)?;
    HardSwish "" => n.x(0)?.hard_swish();
    HardSigmoid "alpha beta" => (n.x(0)? * alpha(n, 0.2) + n.float("beta").unwrap_or(0.5)).clamp(0.0, 1.0);
    Elu "alpha" => n.x(0)?.elu(alpha(n, 1.0));
    Celu "alpha" => exponential_unit(n.x(0)?, alpha(n, 1.0), alpha(n, 1.0).recip());
    Selu "alpha gamma" => n.x(0)?.elu(alpha(n, 1.6732632423543772)) * n.float("gamma").unwrap_or(1.0507009873554805);
    LeakyRelu "alpha" => n.x(0)?.leaky_relu(alpha(n, 0.01));
    PRelu "" => n.x(0)?.greater(0.0).select(n.x(0)?, n.x(0)? * n.x(1)?);
    ThresholdedRelu "alpha" => n.x(0)?.greater(alpha(n, 1.0)).select(n.x(0)?, 0.0);
    Softsign "" => n.x(0)? / (n.x(0)?.abs() + 1.0);
    Swish "alpha" => swish(n.x(0)?, alpha(n, 1.0));
    Gelu "approximate=none|tanh" => gelu(n)?;
    Shrink "bias lambd" => as_floats(n.x(0)?, |x| shrink(n, x));
    Clip "min max" => clamp(n.x(0)?, bound(n, 1, "min")?, bound(n, 2, "max")?);

    Add "" => n.x(0)? + n.x(1)?;
    Sub "" => n.x(0)? - n.x(1)?;
    Mul "" => n.x(0)? * n.x(1)?;
    Div "" => n.x(0)? / n.x(1)?;
    Pow "" => power(n.known(), n.x(0)?, n.x(1)?);
    Mod "fmod" => if n.flag("fmod", false) { n.x(0)? % n.x(1)? } else { n.x(0)?.modulo(n.x(1)?) };
    And "" => n.x(0)? & n.x(1)?;
    Or "" => n.x(0)? | n.x(1)?;
    Xor "" => n.x(0)? ^ n.x(1)?;
    BitwiseAnd "" => n.x(0)? & n.x(1)?;
    BitwiseOr "" => n.x(0)? | n.x(1)?;
    BitwiseXor "" => n.x(0)? ^ n.x(1)?;
    BitShift "direction=LEFT|RIGHT" => shift(n.x(0)?, n.x(1)?, n.text("direction") == "LEFT");
    Equal "" => n.x(0)?.equal(n.x(1)?);
    Less "" => n.x(0)?.less(n.x(1)?);
    LessOrEqual "" => n.x(0)?.less_equal(n.x(1)?);
    Greater "" => n.x(0)?.greater(n.x(1)?);
    GreaterOrEqual "" => n.x(0)?.greater_equal(n.x(1)?);
    Where "" => choose(n)?;
    GeGLU "approximate=none|tanh" => n.widened(|n| Ok(gelu(n)? * n.x(1)?))?;
    SwiGLU "alpha" => n.widened(|n| Ok(swish(n.x(0)?, alpha(n, 1.0)) * n.x(1)?))?;
    Max "" => combined(n, Var::maximum)?;
    Min "" => combined(n, Var::minimum)?;
    Sum "" => combined(n, |a, b| a + b)?;
    Mean "" => combined(n, |a, b| a + b)? / n.inputs.len() as f64;

    // The other attributes are for dtypes of eight bits and less.
    Cast "to saturate round_mode" => n.importer.surrogates.cast(n.x(0)?, n.required("to", n.dtype("to")?)?);
    BitCast "to" => bitcast(n.x(0)?, n.required("to", n.dtype("to")?)?);
    CastLike "saturate round_mode" => n.importer.surrogates.cast(n.x(0)?, n.x(1)?.dtype());
}

fn choose<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let operands @ [condition, yes, no] = n.first()?;
    Ok(build::phase::phase(n.known(), operands).unwrap_or_else(|| condition.select(yes, no)))
}

fn alpha(n: &Node<'_, '_, '_>, default: f64) -> f64 {
    n.float("alpha").unwrap_or(default)
}

fn gelu<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    Ok(if n.text("approximate") == "tanh" { n.x(0)?.gelu_tanh() } else { n.x(0)?.gelu() })
}

pub(super) fn swish(x: Var<'_>, alpha: f64) -> Var<'_> {
    if alpha == 1.0 { x.silu() } else { x * (x * alpha).sigmoid() }
}

/// A truth value is the byte 0 or 1.
fn bitcast(x: Var<'_>, dtype: DType) -> Var<'_> {
    let as_number = |dtype: DType| if dtype == DType::Bool { DType::U8 } else { dtype };
    x.cast(as_number(x.dtype())).bitcast(as_number(dtype)).cast(dtype)
}

fn combined<'g>(n: &Node<'_, '_, 'g>, combine: fn(Var<'g>, Var<'g>) -> Var<'g>) -> Result<Var<'g>> {
    n.all()?.into_iter().reduce(combine).ok_or_else(|| error!(Format, "there are no inputs"))
}

fn is_infinite<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let signs = [("detect_negative", f64::NEG_INFINITY), ("detect_positive", f64::INFINITY)].into_iter();
    Ok(signs
        .filter(|sign| n.flag(sign.0, true))
        .fold(x.cast(DType::Bool).fill_like(0.0), |any, sign| any | x.equal(sign.1)))
}

fn shrink<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Var<'g> {
    let bias = n.float("bias").unwrap_or(0.0);
    let limit = n.float("lambd").unwrap_or(0.5);
    x.less(-limit).select(x + bias, x.greater(limit).select(x - bias, 0.0))
}

/// An input, or the attribute that older opsets have for it.
fn bound<'g>(n: &Node<'_, '_, 'g>, index: usize, name: &str) -> Result<Option<Var<'g>>> {
    let dtype = n.x(0)?.dtype();
    Ok(n.optional(index).map(build::item).or_else(|| Some(build::scalar(n.g(), dtype, Scalar::Real(n.float(name)?)))))
}

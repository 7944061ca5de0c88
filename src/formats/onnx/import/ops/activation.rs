//! The activations that recurrent layers and fused ops name in an attribute.

use std::rc::Rc;

use crate::error::{Result, error};
use crate::formats::build::recurrent::Activation;
use crate::ir::Var;

/// The activation of this name, in any case. It takes its first parameter from `alpha` and its second from `beta` only
/// if it has them, so that these can consume lists that several activations share. The defaults are ONNX Runtime's.
pub(super) fn activation<'g>(
    name: &str,
    alpha: &mut dyn FnMut() -> Option<f64>,
    beta: &mut dyn FnMut() -> Option<f64>,
) -> Result<Activation<'g>> {
    type Function<'g> = fn(Var<'g>, f64, f64) -> Var<'g>;

    let (defaults, function): (&[f64], Function<'g>) = match name.to_ascii_lowercase().as_str() {
        "relu" => (&[], |x, _, _| x.relu()),
        "tanh" => (&[], |x, _, _| x.tanh()),
        "sigmoid" => (&[], |x, _, _| x.sigmoid()),
        "softsign" => (&[], |x, _, _| x / (x.abs() + 1.0)),
        "softplus" => (&[], |x, _, _| x.softplus()),
        "hardswish" => (&[], |x, _, _| x.hard_swish()),
        "leakyrelu" => (&[0.01], |x, slope, _| x.leaky_relu(slope)),
        "thresholdedrelu" => (&[0.0], |x, threshold, _| x.greater(threshold).select(x, 0.0)),
        "elu" => (&[1.0], |x, alpha, _| x.elu(alpha)),
        "selu" => (&[1.6732632423543772, 1.0507009873554805], |x, alpha, gamma| x.elu(alpha) * gamma),
        "affine" => (&[0.0, 0.0], |x, alpha, beta| x * alpha + beta),
        "scaledtanh" => (&[0.0, 0.0], |x, alpha, beta| (x * beta).tanh() * alpha),
        "parametricsoftplus" => (&[1.0, 1.0], |x, alpha, beta| (x * beta).softplus() * alpha),
        "hardsigmoid" => (&[0.2, 0.5], |x, alpha, beta| (x * alpha + beta).clamp(0.0, 1.0)),
        "clip" => (&[f64::NEG_INFINITY, f64::INFINITY], |x, low, high| x.clamp(low, high)),
        _ => return Err(error!(Unsupported, "the activation {name:?} is not supported")),
    };
    let alpha = defaults.first().map_or(0.0, |&default| alpha().unwrap_or(default));
    let beta = defaults.get(1).map_or(0.0, |&default| beta().unwrap_or(default));
    Ok(Rc::new(move |x| function(x, alpha, beta)))
}

/// Applies one activation, whose parameters are given or left to their defaults.
pub(super) fn activated<'g>(x: Var<'g>, name: &str, [alpha, beta]: [Option<f64>; 2]) -> Result<Var<'g>> {
    Ok(activation(name, &mut || alpha, &mut || beta)?(x))
}

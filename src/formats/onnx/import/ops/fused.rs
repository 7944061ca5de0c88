//! The layers that ONNX Runtime's optimisers fuse from standard ops, other than attention.

use super::Node;
use super::activation::activated;
use super::elementwise::swish;
use super::layers::gemm;
use crate::error::{Result, ensure};
use crate::formats::build::{exact_shape, iota, norm, shape, shape_from};
use crate::ir::{Type, Var};
use crate::tensor::DType;

table! { n in "com.microsoft.";
    Gelu "" => n.x(0)?.gelu();
    BiasGelu "" => n.widened(|n| Ok((n.x(0)? + n.x(1)?).gelu()))?;
    FastGelu "" => n.widened(|n| Ok(n.plus_optional(n.x(0)?, 1).gelu_tanh()))?;
    QuickGelu "alpha" => n.widened(|n| Ok(swish(n.x(0)?, n.float("alpha").unwrap_or(1.702))))?;
    SkipLayerNormalization "epsilon" => skip_layer_norm(n)?;
    SkipSimplifiedLayerNormalization "epsilon" => skip_rms_norm(n)?;
    EmbedLayerNormalization "epsilon mask_index_type" => embed(n)?;
    FusedMatMul "alpha transA transB transBatchA transBatchB" => n.widened(fused_matmul)?;
    TransposeMatMul "alpha transA transB" => n.widened(fused_matmul)?;
    FusedGemm "alpha beta transA transB activation activation_alpha activation_beta activation_gamma" => n.widened(fused_gemm)?;
    FusedConv "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides group activation activation_params" => n.widened(fused_conv)?;
}

/// These ops have another default than the standard norms.
fn epsilon(n: &Node<'_, '_, '_>) -> f64 {
    n.float("epsilon").unwrap_or(1e-12)
}

/// The input plus the skip connection and any bias at `bias`, and its last axis.
fn residual<'g>(n: &Node<'_, '_, 'g>, bias: usize) -> Result<(Var<'g>, usize)> {
    let [x, skip] = n.first()?;
    let shape = shape_from(x, 1)?;
    Ok((n.plus_optional(x, bias) + skip.stretch(&shape, x, "skip"), shape.len() - 1))
}

fn skip_layer_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 4]> {
    let (sum, last) = residual(n, 4)?;
    let [y, mean, inverse] = norm::layer_norm(sum, last, [Some(n.x(2)?), n.optional(3)], epsilon(n))?;
    Ok([y, mean, inverse, sum])
}

/// An RMS norm subtracts no mean, so the one that this gives is zero.
fn skip_rms_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 4]> {
    let (sum, last) = residual(n, 3)?;
    let inverse = norm::inverse_rms(sum, last, epsilon(n));
    Ok([norm::rms_norm(sum, last, Some(n.x(2)?), epsilon(n)), inverse.fill_like(0.0), inverse, sum])
}

/// BERT's embedding layer. Its second result is the number of ones in each row of the mask.
fn embed<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 3]> {
    let ids = n.x(0)?;
    let [batch, steps] = exact_shape(ids)?;
    let positions = n.optional(8).unwrap_or_else(|| iota(n.g(), &steps));
    let words = n.x(2)?.gather(ids);
    let mut sum = words + n.x(3)?.gather(positions).stretch(&shape(words), words, "embedding");
    if let Some(segments) = n.optional(1) {
        sum = sum + n.x(4)?.gather(segments.conform(&shape(ids), "embedding"));
    }
    let [y, ..] = norm::layer_norm(sum, 2, [Some(n.x(5)?), Some(n.x(6)?)], epsilon(n))?;
    let lengths = match n.optional(7) {
        Some(mask) => mask.conform(&shape(ids), "embedding").equal(1.0).cast(DType::I32).sum_axes(vec![1], false),
        None => n.g().fill(Type::new(DType::I32, [batch]), 0.0),
    };
    Ok([y, lengths, sum])
}

fn fused_matmul<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let operand = |index: usize, [batch_flag, flag]: [&str; 2]| {
        let mut x = n.x(index)?;
        let rank = x.ty().rank();
        if n.flag(batch_flag, false) {
            ensure!(rank >= 3, Type, "`{batch_flag}` needs at least 3 axes, not {}", x.ty());
            x = x.moved(0, rank - 2);
        }
        Ok(if n.flag(flag, false) && rank >= 2 { x.t() } else { x })
    };
    let product = operand(0, ["transBatchA", "transA"])?.matmul(operand(1, ["transBatchB", "transB"])?);
    Ok(n.float("alpha").filter(|&alpha| alpha != 1.0).map_or(product, |alpha| product * alpha))
}

fn with_activation<'g>(n: &Node<'_, '_, 'g>, y: Var<'g>, parameters: [Option<f64>; 2]) -> Result<Var<'g>> {
    match n.text("activation") {
        "" => Ok(y),
        name => activated(y, name, parameters),
    }
}

fn fused_gemm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let second = n.float("activation_beta").or(n.float("activation_gamma"));
    with_activation(n, gemm(n)?, [n.float("activation_alpha"), second])
}

/// The fourth input is a residual, which is added before the activation.
fn fused_conv<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let y = n.as_op("Conv", Vec::from_iter((0..3).map(|index| n.item(index))))?[0].tensor()?;
    let parameters = n.floats("activation_params").unwrap_or_default();
    with_activation(n, n.plus_optional(y, 3), [0, 1].map(|index| parameters.get(index).map(|&it| it.into())))
}

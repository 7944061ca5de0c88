//! The layers that ONNX Runtime's optimisers fuse from standard ops, other than attention.

use super::Node;
use super::activation::activated;
use super::elementwise::swish;
use super::layers::gemm;
use super::quantized::centred;
use crate::error::{Result, ensure};
use crate::formats::build::{exact_shape, fixed, iota, item, layout, norm, shape, shape_from};
use crate::ir::{Type, Var};
use crate::tensor::DType;

table! { n in "com.microsoft.";
    Gelu "" => n.x(0)?.gelu();
    BiasGelu "" => n.widened(|n| Ok((n.x(0)? + n.x(1)?).gelu()))?;
    FastGelu "" => n.widened(|n| Ok(n.plus_optional(n.x(0)?, 1).gelu_tanh()))?;
    QuickGelu "alpha" => n.widened(|n| Ok(swish(n.x(0)?, n.float("alpha").unwrap_or(1.702))))?;
    SkipLayerNormalization "epsilon" => skip_layer_norm(n)?;
    SkipSimplifiedLayerNormalization "epsilon" => skip_rms_norm(n)?;
    EmbedLayerNormalization "epsilon mask_index_type" => embed(n, &|place, ids| Ok(rows_of(n.x(place)?, ids)), n.optional(8))?;
    QEmbedLayerNormalization "epsilon" => embed(n, &|place, ids| dequantized_rows(n, place, ids), None)?;
    GatedRMSNorm "epsilon activation=silu|swish|sigmoid" => n.widened(gated_norm)?;
    GatedAdd "" => gated_add(n)?;
    LinearAttentionGate "" => n.widened(linear_attention_gates)?;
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

/// The rows of a weight at some indices, or without any the whole weight.
fn rows_of<'g>(weight: Var<'g>, ids: Option<Var<'g>>) -> Var<'g> {
    ids.map_or(weight, |ids| weight.gather(ids))
}

/// Like [`rows_of`], for the quantised weight at `place` of an embedding layer. Only those rows are dequantised.
fn dequantized_rows<'g>(n: &Node<'_, '_, 'g>, place: usize, ids: Option<Var<'g>>) -> Result<Var<'g>> {
    // The five weights are followed by the mask, their five scales and their five zero points.
    let [scale, zero] = [n.x(place + 6)?, n.x(place + 11)?].map(item);
    Ok(centred(n, rows_of(n.x(place)?, ids), Some(zero), scale.dtype()) * scale)
}

/// BERT's embedding layer, whose `weight` gives [`rows_of`] the input at a place. Its second result is the number of
/// ones in each row of the mask, and its third is the sum of the embeddings.
fn embed<'g>(
    n: &Node<'_, '_, 'g>,
    weight: &dyn Fn(usize, Option<Var<'g>>) -> Result<Var<'g>>,
    positions: Option<Var<'g>>,
) -> Result<[Var<'g>; 3]> {
    let ids = n.x(0)?;
    let [batch, steps] = exact_shape(ids)?;
    let positions = positions.unwrap_or_else(|| iota(n.g(), &steps));
    let words = weight(2, Some(ids))?;
    let mut sum = words + weight(3, Some(positions))?.stretch(&shape(words), words, "embedding");
    if let Some(segments) = n.optional(1) {
        sum = sum + weight(4, Some(segments.conform(&shape(ids), "embedding")))?;
    }
    let [y, ..] = norm::layer_norm(sum, 2, [Some(weight(5, None)?), Some(weight(6, None)?)], epsilon(n))?;
    let lengths = match n.optional(7) {
        Some(mask) => mask.conform(&shape(ids), "embedding").equal(1.0).cast(DType::I32).sum_axes(vec![1], false),
        None => n.g().fill(Type::new(DType::I32, [batch]), 0.0),
    };
    Ok([y, lengths, sum])
}

/// Normalises each run of as many features as the gain has.
fn gated_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, gain, gate] = n.first()?;
    let [width] = exact_shape(gain)?;
    let last = shape_from(x, 1)?.len() - 1;
    let runs = layout::unmerge(x, last, &[x.dim(-1).quotient(fixed(&width)?.max(1)), width])?;
    let normalized = norm::rms_norm(runs, last + 1, Some(gain), n.epsilon()).reshaped(&shape(x));
    Ok(normalized * if n.text("activation") == "sigmoid" { gate.sigmoid() } else { gate.silu() })
}

fn gated_add<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, y, gate] = n.first()?;
    Ok(x + y * n.optional(3).map_or(gate, |weight| gate.matmul(weight).sigmoid()))
}

/// The logarithm of the decay of a linear attention, and its update rate if there is an input for that.
fn linear_attention_gates<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let [x, bias, scale] = n.first()?;
    Ok(Vec::from_iter([scale * (x + bias).softplus()].into_iter().chain(n.optional(3).map(Var::sigmoid))))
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

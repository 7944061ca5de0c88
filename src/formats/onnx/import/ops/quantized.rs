//! Quantised ops, computed in floats and wide integers. They are right, and no faster than those.

use super::Node;
use crate::error::Result;
use crate::formats::build::window::with_bias;
use crate::formats::build::{along, count, iota, item, wide};
use crate::ir::Var;
use crate::tensor::DType;

table! { n;
    QuantizeLinear "axis block_size output_dtype precision saturate" => quantize(n)?;
    DequantizeLinear "axis block_size output_dtype" => dequantize(n)?;
    DynamicQuantizeLinear "" => quantize_to_fit(n.x(0)?);
    MatMulInteger "" => integer_matmul(n, [0, 2, 1, 3])?.cast(DType::I32);
    ConvInteger "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides group" => conv(n, [0, 2, 1, 3])?.cast(DType::I32);
    QLinearMatMul "" => rescaled(n, integer_matmul(n, [0, 2, 3, 5])?, [per_row(n.x(1)?), n.x(4)?])?;
    QLinearConv "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides group" => quantized_conv(n)?;
}

/// A scale or zero point, made to broadcast to the first input.
fn placed<'g>(n: &Node<'_, '_, 'g>, given: Var<'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let block = count(n.int("block_size").unwrap_or(0))?;
    if given.ty().count().is_one() {
        return Ok(item(given));
    }
    let axis = n.axis(x, 1)?;
    Ok(if block == 0 {
        along(given, axis, x.ty().rank())
    } else {
        given.gather_along(axis, iota(n.g(), &x.dim(axis as isize)) / block as f64)
    })
}

/// Casts saturate, so no clamp is needed.
fn quantize<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, scale] = n.first()?;
    let zero = n.optional(2);
    let precision = n.dtype("precision")?.unwrap_or(if scale.dtype().is_float() { scale.dtype() } else { DType::F32 });
    let steps = wide(x.cast(precision) / placed(n, scale)?.cast(precision)).round();
    let shifted = zero.map_or(Ok(steps), |zero| placed(n, zero).map(|zero| steps + zero.cast(steps.dtype())))?;
    Ok(shifted.cast(n.dtype("output_dtype")?.or(zero.map(Var::dtype)).unwrap_or(DType::U8)))
}

fn dequantize<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, scale] = n.first()?;
    let steps = centred(x, n.optional(2).map(|zero| placed(n, zero)).transpose()?).cast(DType::F32);
    Ok((steps * placed(n, scale)?.cast(DType::F32)).cast(n.dtype("output_dtype")?.unwrap_or(scale.dtype())))
}

fn quantize_to_fit(x: Var<'_>) -> [Var<'_>; 3] {
    let low = x.min().minimum(0.0);
    let high = x.max().maximum(0.0);
    let scale = high.equal(low).select(1.0, (high - low) / 255.0);
    let zero = (-low / scale).clamp(0.0, 255.0).round();
    [((x / scale).round() + zero).cast(DType::U8), scale, zero.cast(DType::U8)]
}

/// In f64, where sums of products of bytes are exact.
fn centred<'g>(x: Var<'g>, zero: Option<Var<'g>>) -> Var<'g> {
    zero.map_or(x.cast(DType::F64), |zero| x.cast(DType::F64) - zero.cast(DType::F64))
}

fn per_row(x: Var<'_>) -> Var<'_> {
    if x.ty().rank() == 1 { x.unsqueeze(1) } else { x }
}

/// The places are those of each factor and its zero point among the inputs.
fn integer_matmul<'g>(n: &Node<'_, '_, 'g>, [a, a_zero, b, b_zero]: [usize; 4]) -> Result<Var<'g>> {
    Ok(centred(n.x(a)?, n.optional(a_zero).map(per_row)).matmul(centred(n.x(b)?, n.optional(b_zero))))
}

fn conv<'g>(n: &Node<'_, '_, 'g>, [x, x_zero, w, w_zero]: [usize; 4]) -> Result<Var<'g>> {
    let w = n.x(w)?;
    let w = centred(w, n.optional(w_zero).map(|zero| along(zero, 0, w.ty().rank())));
    super::window::conv(n, centred(n.x(x)?, n.optional(x_zero).map(item)), w)
}

fn quantized_conv<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let sums = with_bias(conv(n, [0, 2, 3, 5])?, n.optional(8).map(|bias| bias.cast(DType::F64)));
    rescaled(n, sums, [n.x(1)?, along(n.x(4)?, 1, sums.ty().rank())])
}

fn rescaled<'g>(n: &Node<'_, '_, 'g>, sums: Var<'g>, scales: [Var<'g>; 2]) -> Result<Var<'g>> {
    let [a, b, own] = [scales[0], scales[1], n.x(6)?].map(wide);
    let zero = n.x(7)?;
    Ok(((sums * (a * b / own).cast(DType::F64)).round() + zero.cast(DType::F64)).cast(zero.dtype()))
}

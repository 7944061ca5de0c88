//! Quantised ops, written in floats that hold their integers exactly. The compiler finds the integer matmuls in them.
//!
//! Gradients pass through them by the [straight-through estimator](super::super::straight_through).

use super::Node;
use crate::error::{Result, ensure};
use crate::formats::build::window::with_bias;
use crate::formats::build::{along, count, iota, item, wide};
use crate::ir::Var;
use crate::tensor::DType;

table! { n;
    QuantizeLinear "axis block_size output_dtype precision saturate" => quantize(n)?;
    DequantizeLinear "axis block_size output_dtype" => dequantize(n)?;
    DynamicQuantizeLinear "" => quantize_to_fit(n, n.x(0)?);
    MatMulInteger "" => as_integers(n, integer_matmul(n, [0, 2, 1, 3])?);
    ConvInteger "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides group" => as_integers(n, conv(n, [0, 2, 1, 3])?);
    QLinearMatMul "" => rescaled(n, integer_matmul(n, [0, 2, 3, 5])?, [per_row(n.x(1)?), n.x(4)?])?;
    QLinearConv "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides group" => quantized_conv(n)?;
}

/// The dtype in which sums of products of bytes are exact.
pub(super) const SUMS: DType = DType::F64;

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

fn quantize<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, scale] = n.first()?;
    let zero = n.optional(2);
    let precision = n.dtype("precision")?.unwrap_or(if scale.dtype().is_float() { scale.dtype() } else { DType::F32 });
    let steps = wide(x.cast(precision) / placed(n, scale)?.cast(precision));
    let dtype = n.dtype("output_dtype")?.or(zero.map(Var::dtype)).unwrap_or(DType::U8);
    ensure!(dtype.is_integer(), Type, "cannot quantise to {dtype}");
    Ok(n.importer.surrogates.quantize(steps, zero.map(|zero| placed(n, zero)).transpose()?, dtype))
}

fn dequantize<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, scale] = n.first()?;
    // f32 holds the differences of integers of up to 16 bits exactly.
    let exact = if x.dtype().size() <= 2 { DType::F32 } else { DType::F64 };
    let steps = centred(n, x, n.optional(2).map(|zero| placed(n, zero)).transpose()?, exact).cast(DType::F32);
    Ok((steps * placed(n, scale)?.cast(DType::F32)).cast(n.dtype("output_dtype")?.unwrap_or(scale.dtype())))
}

pub(super) fn quantize_to_fit<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> [Var<'g>; 3] {
    quantize_to_range(n, x, [x.stop_gradient().min(), x.stop_gradient().max()])
}

/// Gives unsigned bytes that span the range of `x` and zero, their scale and their zero point. The range counts as a
/// constant for the gradient.
pub(super) fn quantize_to_range<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, [low, high]: [Var<'g>; 2]) -> [Var<'g>; 3] {
    let (low, high) = (low.minimum(0.0), high.maximum(0.0));
    let scale = high.equal(low).select(1.0, (high - low) / 255.0);
    let zero = (-low / scale).clamp(0.0, 255.0).round();
    [n.importer.surrogates.quantize(x / scale, Some(zero), DType::U8), scale, zero.cast(DType::U8)]
}

/// The matmul of two quantised values with these zero points, times `scale`, in the dtype of that.
pub(super) fn scaled_matmul<'g>(
    n: &Node<'_, '_, 'g>,
    [a, b]: [Var<'g>; 2],
    [a_zero, b_zero]: [Option<Var<'g>>; 2],
    scale: Var<'g>,
) -> Var<'g> {
    centred(n, a, a_zero, SUMS).matmul(centred(n, b, b_zero, SUMS)).cast(scale.dtype()) * scale
}

/// A quantised value less its zero point, as floats of `dtype`.
pub(super) fn centred<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, zero: Option<Var<'g>>, dtype: DType) -> Var<'g> {
    let x = n.importer.surrogates.cast(x, dtype);
    zero.map_or(x, |zero| x - zero.cast(dtype))
}

/// Exact sums as `i32`.
fn as_integers<'g>(n: &Node<'_, '_, 'g>, sums: Var<'g>) -> Var<'g> {
    n.importer.surrogates.record(sums.cast(DType::I32), sums)
}

fn per_row(x: Var<'_>) -> Var<'_> {
    if x.ty().rank() == 1 { x.unsqueeze(1) } else { x }
}

/// The places are those of each factor and its zero point among the inputs.
fn integer_matmul<'g>(n: &Node<'_, '_, 'g>, [a, a_zero, b, b_zero]: [usize; 4]) -> Result<Var<'g>> {
    let left = centred(n, n.x(a)?, n.optional(a_zero).map(per_row), SUMS);
    Ok(left.matmul(centred(n, n.x(b)?, n.optional(b_zero), SUMS)))
}

fn conv<'g>(n: &Node<'_, '_, 'g>, [x, x_zero, w, w_zero]: [usize; 4]) -> Result<Var<'g>> {
    let w = n.x(w)?;
    let w = centred(n, w, n.optional(w_zero).map(|zero| along(zero, 0, w.ty().rank())), SUMS);
    super::window::conv(n, centred(n, n.x(x)?, n.optional(x_zero).map(item), SUMS), w)
}

fn quantized_conv<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let sums = with_bias(conv(n, [0, 2, 3, 5])?, n.optional(8).map(|bias| centred(n, bias, None, SUMS)));
    rescaled(n, sums, [n.x(1)?, along(n.x(4)?, 1, sums.ty().rank())])
}

fn rescaled<'g>(n: &Node<'_, '_, 'g>, sums: Var<'g>, scales: [Var<'g>; 2]) -> Result<Var<'g>> {
    let [a, b, own] = [scales[0], scales[1], n.x(6)?].map(wide);
    let zero = n.x(7)?;
    zero.ty().require_integer()?;
    // Runtimes scale the sums in f32, which decides how a near tie is rounded.
    Ok(n.importer.surrogates.quantize(sums.cast(own.dtype()) * (a * b / own), Some(zero), zero.dtype()))
}

//! The ops that ONNX Runtime's quantiser writes besides the standard ones. Most dequantise their inputs, compute a standard
//! op in floats, and quantise its result.

use super::quantized::{SUMS, centred, quantize_to_fit, scaled_matmul};
use super::{Item, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::{axis_of, item, layout, shape, wide};
use crate::ir::Var;
use crate::tensor::DType;

table! { n in "com.microsoft.";
    QLinearAdd "" => quantized_like(n, 0, floats(n, 0)? + floats(n, 3)?, 6)?;
    QLinearMul "" => quantized_like(n, 0, floats(n, 0)? * floats(n, 3)?, 6)?;
    QLinearWhere "" => quantized_like(n, 1, n.x(0)?.select(floats(n, 1)?, floats(n, 4)?), 7)?;
    QLinearSigmoid "" => unary(n, "Sigmoid")?;
    QLinearLeakyRelu "alpha" => unary(n, "LeakyRelu")?;
    QLinearAveragePool "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER kernel_shape pads strides ceil_mode count_include_pad channels_last" => unary(n, "AveragePool")?;
    QLinearGlobalAveragePool "channels_last" => unary(n, "GlobalAveragePool")?;
    QLinearSoftmax "axis opset" => quantized_like(n, 0, softmax(n)?, 3)?;
    QLinearConcat "axis" => concat(n)?;
    QGemm "alpha transA transB" => gemm(n)?;
    MatMulIntegerToFloat "" => matmul_to_floats(n)?;
    DynamicQuantizeMatMul "" => n.widened(dynamic_matmul)?;
}

/// Dequantises the input at `place`, which its scale and any zero point follow.
fn floats<'g>(n: &Node<'_, '_, 'g>, place: usize) -> Result<Var<'g>> {
    Ok(centred(n, n.x(place)?, n.optional(place + 2).map(item), DType::F32) * item(n.x(place + 1)?))
}

/// Quantises `y` to the dtype of the input at `like`, with the scale at `scale` and any zero point after it.
fn quantized_like<'g>(n: &Node<'_, '_, 'g>, like: usize, y: Var<'g>, scale: usize) -> Result<Var<'g>> {
    let ty = n.x(like)?.ty();
    ty.require_integer()?;
    Ok(n.importer.surrogates.quantize(y / item(n.x(scale)?), n.optional(scale + 1).map(item), ty.dtype()))
}

/// The quantised form of a standard op with one input, which takes this node's attributes.
fn unary<'g>(n: &Node<'_, '_, 'g>, op: &str) -> Result<Var<'g>> {
    let x = floats(n, 0)?;
    let channels = if n.flag("channels_last", false) && x.ty().rank() > 2 { Some(x.ty().rank() - 1) } else { None };
    let inputs = vec![Item::Tensor(channels.map_or(x, |last| x.moved(last, 1)))];
    let y = n.as_op(op, inputs)?[0].tensor()?;
    quantized_like(n, 0, channels.map_or(y, |last| y.moved(1, last)), 3)
}

/// Before opset 13, a softmax is over all axes from `axis` on.
fn softmax<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = floats(n, 0)?;
    let is_old = n.required("opset", n.int("opset"))? < 13;
    let axis = axis_of(x.ty().rank(), n.int("axis").unwrap_or(if is_old { 1 } else { -1 }))?;
    let rows = if is_old { layout::merge(x, axis..x.ty().rank())? } else { x };
    Ok(rows.softmax(axis as isize).reshaped(&shape(x)))
}

/// The scale and zero point of the result come first, and then three inputs for each part.
fn concat<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let parts = (2..n.inputs.len()).step_by(3).map(|place| floats(n, place)).collect_dyn::<Result<Vec<_>>>()?;
    quantized_like(n, 2, n.g().concat(n.required("axis", n.int("axis"))? as isize, parts), 0)
}

/// The bias is in the units of the integer sums. Without a scale of its own, the result is in floats.
fn gemm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [a, a_scale, b, b_scale] = [n.x(0)?, n.x(1)?, n.x(3)?, n.x(4)?];
    ensure!(a.ty().rank() == 2 && b.ty().rank() == 2, Type, "cannot multiply {} by {} as matrices", a.ty(), b.ty());
    let [a, b] = [(a, "transA"), (b, "transB")].map(|(x, flag)| if n.flag(flag, false) { x.t() } else { x });
    let sums = centred(n, a, n.optional(2).map(item), SUMS).matmul(centred(n, b, n.optional(5), SUMS));
    let sums = n.optional(6).map_or(sums, |bias| sums + centred(n, bias, None, SUMS)).cast(DType::F32);
    let scale = item(a_scale) * b_scale * n.float("alpha").unwrap_or(1.0);
    Ok(match n.optional(7) {
        Some(own) => {
            let zero = item(n.x(8)?);
            zero.ty().require_integer()?;
            n.importer.surrogates.quantize(sums * (scale / item(own)), Some(zero), zero.dtype())
        }
        None => sums * scale,
    })
}

fn matmul_to_floats<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [a, b, a_scale, b_scale] = n.first()?;
    let product = scaled_matmul(n, [a, b], [n.optional(4), n.optional(5)], wide(a_scale) * wide(b_scale));
    Ok(n.optional(6).map_or(product, |bias| product + wide(bias)).cast(a_scale.dtype()))
}

fn dynamic_matmul<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [a, b, b_scale] = n.first()?;
    let [a, a_scale, a_zero] = quantize_to_fit(n, a);
    Ok(n.plus_optional(scaled_matmul(n, [a, b], [Some(a_zero), n.optional(3)], a_scale * b_scale), 4))
}

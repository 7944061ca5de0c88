//! What the specifications of ONNX's ops say that their operands are.
//!
//! Only ops that say more than their IR shows are listed: a one-element gain looks like any other factor there.

use super::contents::Contents;
use super::purpose::Purpose::{
    self, IntegerWeight, Placeholder, QuantisationScale, RotaryTable, StatedWeight, Statistic, Window,
};
use crate::formats::onnx::import::node::Item;
use crate::ir::{Op, Var};

/// The places of the inputs whose purpose an op states. `contents` describes a value that is a stored tensor.
pub(super) fn purposes<'g>(
    op: &str,
    inputs: &[Item<'g>],
    contents: &dyn Fn(Var<'g>) -> Option<Contents>,
) -> &'static [(usize, Purpose)] {
    match op {
        "InstanceNormalization" if is_group_norm(inputs, contents) => &[(1, Placeholder), (2, Placeholder)],
        "BatchNormalization" => &[(1, StatedWeight), (2, StatedWeight), (3, Statistic), (4, Statistic)],
        "Conv" | "ConvTranspose" | "GroupNormalization" | "InstanceNormalization" | "LayerNormalization" => {
            &[(1, StatedWeight), (2, StatedWeight)]
        }
        "DeformConv" => &[(1, StatedWeight), (3, StatedWeight)],
        "PRelu" | "RMSNormalization" | "SimplifiedLayerNormalization" => &[(1, StatedWeight)],
        "GRU" | "LSTM" | "RNN" => &[(1, StatedWeight), (2, StatedWeight), (3, StatedWeight), (7, StatedWeight)],
        "RotaryEmbedding" => &[(1, RotaryTable), (2, RotaryTable)],
        "STFT" => &[(2, Window)],
        "QuantizeLinear" => &[(1, QuantisationScale)],
        "DequantizeLinear" => &[(0, IntegerWeight), (1, QuantisationScale)],
        "ConvInteger" | "MatMulInteger" => &[(1, IntegerWeight)],
        "QLinearConv" | "QLinearMatMul" => {
            &[(1, QuantisationScale), (3, IntegerWeight), (4, QuantisationScale), (6, QuantisationScale)]
        }
        _ => op.strip_prefix("com.microsoft.").map_or(&[], |op| runtime_purposes(op, inputs, contents)),
    }
}

/// Like [`purposes`], for ONNX Runtime's own ops.
fn runtime_purposes<'g>(
    op: &str,
    inputs: &[Item<'g>],
    contents: &dyn Fn(Var<'g>) -> Option<Contents>,
) -> &'static [(usize, Purpose)] {
    match op {
        "Attention" | "FusedConv" => &[(1, StatedWeight), (2, StatedWeight)],
        "BiasGelu" | "FastGelu" | "GatedRMSNorm" => &[(1, StatedWeight)],
        "MultiHeadAttention" => &[(3, StatedWeight)],
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => {
            &[(2, StatedWeight), (3, StatedWeight), (4, StatedWeight)]
        }
        "EmbedLayerNormalization" => &[(5, StatedWeight), (6, StatedWeight)],
        "MRotaryEmbedding" | "RotaryEmbedding" => &[(2, RotaryTable), (3, RotaryTable)],
        "GroupQueryAttention" => {
            &[(7, RotaryTable), (8, RotaryTable), (11, StatedWeight), (14, StatedWeight), (15, StatedWeight)]
        }
        "MatMulNBits" => &[(1, IntegerWeight), (2, QuantisationScale), (3, QuantisationScale)],
        "QEmbedLayerNormalization" => &[
            (2, IntegerWeight),
            (3, IntegerWeight),
            (4, IntegerWeight),
            (5, IntegerWeight),
            (6, IntegerWeight),
            (8, QuantisationScale),
            (9, QuantisationScale),
            (10, QuantisationScale),
            (11, QuantisationScale),
            (12, QuantisationScale),
        ],
        "QMoE" => &[(2, IntegerWeight), (3, QuantisationScale), (5, IntegerWeight), (6, QuantisationScale)],
        "MatMulBnb4" => &[(1, IntegerWeight), (2, QuantisationScale)],
        "GatherBlockQuantized" => &[(0, IntegerWeight), (2, QuantisationScale)],
        "DynamicQuantizeMatMul" => &[(1, IntegerWeight), (2, QuantisationScale), (4, StatedWeight)],
        "MatMulIntegerToFloat" => {
            &[(1, IntegerWeight), (2, QuantisationScale), (3, QuantisationScale), (6, StatedWeight)]
        }
        "QAttention" => &[(1, IntegerWeight), (2, StatedWeight), (3, QuantisationScale), (4, QuantisationScale)],
        "DynamicQuantizeLSTM" => &[
            (1, IntegerWeight),
            (2, IntegerWeight),
            (3, StatedWeight),
            (7, StatedWeight),
            (8, QuantisationScale),
            (10, QuantisationScale),
        ],
        "QGemm" => &[(1, QuantisationScale), (3, IntegerWeight), (4, QuantisationScale), (7, QuantisationScale)],
        "QuantizeLinear" | "DequantizeLinear" | "QLinearConv" => purposes(op, inputs, contents),
        _ => &[],
    }
}

/// The value that `var` is a rearranged or converted copy of.
pub(super) fn original(mut var: Var<'_>) -> Var<'_> {
    while let Some((Op::Reshape(_) | Op::Conform(_) | Op::Transpose(_) | Op::Cast(_), operands)) = var.producer() {
        var = operands[0];
    }
    var
}

/// Whether an instance norm is the core of a group norm as PyTorch exports it: of a reshaped value, with a gain of ones
/// and a bias of zeros. The real gain and bias follow.
fn is_group_norm<'g>(inputs: &[Item<'g>], contents: &dyn Fn(Var<'g>) -> Option<Contents>) -> bool {
    let &[Item::Tensor(x), Item::Tensor(gain), Item::Tensor(bias)] = inputs else { return false };
    let is_all = |var, number| contents(var).is_some_and(|contents| contents.is_all(number));
    matches!(x.producer(), Some((Op::Reshape(_), _))) && is_all(gain, 1.0) && is_all(bias, 0.0)
}

//! Layers with the names and the layouts that PyTorch gives their parameters.

use anyhow::Result;
use rillgraph::{DType, Dim, Guard, Init, Type, Var};

use crate::files::Settings;

/// How `transformers` starts a matrix. Only those of a new head are not loaded.
const MATRIX: Init = Init::Normal(0.0, 0.02);

pub(super) type Activation = for<'g> fn(Var<'g>) -> Var<'g>;

/// The activation that the setting `key` names.
pub(super) fn activation(config: &Settings, key: &str, default: &str) -> Result<Activation> {
    Ok(match config.text(key)?.unwrap_or(default) {
        "gelu" | "gelu_python" => |x| x.gelu(),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => |x| x.gelu_tanh(),
        "relu" => |x| x.relu(),
        "silu" | "swish" => |x| x.silu(),
        _ => return config.refuse(key),
    })
}

/// Applies an activation. Its intermediate values are wide and cheap, so a backward pass computes them again.
pub(super) fn activate(x: Var<'_>, activation: Activation) -> Var<'_> {
    x.guard().recompute(|| activation(x))
}

/// The matrix `NAME.weight`.
pub(super) fn matrix<'g>(g: &'g Guard, name: &str, shape: [Dim; 2]) -> Var<'g> {
    g.shared_parameter(&format!("{name}.weight"), Type::new(DType::F32, shape), MATRIX)
}

/// Looks up ids in a table of so many rows.
pub(super) fn embedding<'g>(ids: Var<'g>, name: &str, rows: usize, width: usize) -> Var<'g> {
    matrix(ids.guard(), name, [rows.into(), width.into()]).gather(ids)
}

/// `x·weightᵀ`, with the weight as `[outputs, inputs]`.
pub(super) fn linear_without_bias<'g>(x: Var<'g>, name: &str, outputs: usize) -> Var<'g> {
    let weight = matrix(x.guard(), name, [outputs.into(), x.dim(-1)]);
    x.guard().name_scope(name, || x.matmul(weight.t()))
}

pub(super) fn linear<'g>(x: Var<'g>, name: &str, outputs: usize) -> Var<'g> {
    with_bias(linear_without_bias(x, name, outputs), name)
}

/// GPT-2's linear layer, whose weight is `[inputs, outputs]`.
pub(super) fn transposed_linear<'g>(x: Var<'g>, name: &str, outputs: usize) -> Var<'g> {
    let weight = matrix(x.guard(), name, [x.dim(-1), outputs.into()]);
    with_bias(x.guard().name_scope(name, || x.matmul(weight)), name)
}

fn row_type(x: Var<'_>) -> Type {
    Type::new(DType::F32, [x.dim(-1)])
}

fn with_bias<'g>(x: Var<'g>, name: &str) -> Var<'g> {
    x.guard().name_scope(name, || x + x.guard().shared_parameter("bias", row_type(x), Init::Zeros))
}

fn with_gain<'g>(x: Var<'g>, name: &str) -> Var<'g> {
    x.guard().name_scope(name, || x * x.guard().shared_parameter("weight", row_type(x), Init::Constant(1.0)))
}

pub(super) fn layer_norm<'g>(x: Var<'g>, name: &str, epsilon: f64) -> Var<'g> {
    with_bias(with_gain(x.normalize(-1, epsilon), name), name)
}

pub(super) fn rms_norm<'g>(x: Var<'g>, name: &str, epsilon: f64) -> Var<'g> {
    with_gain(x * (1.0 / ((x * x).mean_keepdims(-1) + epsilon).sqrt()), name)
}

/// Cuts `[tokens, heads · width]` into `[tokens, heads, width]`.
pub(super) fn into_heads(x: Var<'_>, heads: usize, width: usize) -> Var<'_> {
    x.reshape([x.dim(0), heads.into(), width.into()])
}

/// Dropout that adds no op, and so no state, at a rate of zero.
pub(super) fn dropout(x: Var<'_>, rate: f64) -> Var<'_> {
    if rate == 0.0 { x } else { x.dropout(rate) }
}

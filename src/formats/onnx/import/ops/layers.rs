//! Matmuls, normalisations and losses.

use super::Node;
use super::experts::{of_expert, route};
use crate::error::{Result, ensure};
use crate::formats::build::determinant::determinant;
use crate::formats::build::einsum::einsum;
use crate::formats::build::loss::{self, Summary};
use crate::formats::build::reduce::ReductionAxes;
use crate::formats::build::window::{Pool, window_axes};
use crate::formats::build::{count, exact_shape, layout, norm, shape, shape_from};
use crate::ir::{Dim, Var};

// Whatever `stash_type` says, halves are computed in f32.
table! { n;
    MatMul "" => n.x(0)?.matmul(n.x(1)?);
    Gemm "alpha beta transA transB" => n.widened(gemm)?;
    GroupedMatMul "transB" => grouped_matmul(n)?;
    Det "" => determinant(n.x(0)?)?;
    Einsum "equation" => einsum(n.text("equation"), &n.all()?)?;
    BatchNormalization "epsilon momentum training_mode spatial" => batch_norm(n)?;
    LayerNormalization "axis epsilon stash_type" => norm::layer_norm(n.x(0)?, n.axis(n.x(0)?, -1)?, affine(n), n.epsilon())?;
    RMSNormalization "axis epsilon stash_type" => norm::rms_norm(n.x(0)?, n.axis(n.x(0)?, -1)?, n.optional(1), n.epsilon());
    SimplifiedLayerNormalization "axis epsilon stash_type" => simplified_norm(n)?;
    InstanceNormalization "epsilon" => norm::group_norm(n.x(0)?, &n.x(0)?.dim(1), affine(n), n.epsilon())?;
    GroupNormalization "epsilon num_groups stash_type" => group_norm(n)?;
    LpNormalization "axis p" => n.widened(unit_norm)?;
    MeanVarianceNormalization "axes epsilon" => n.widened(standardised)?;
    LRN "alpha beta bias size" => n.widened(local_response)?;
    NegativeLogLikelihoodLoss "ignore_index reduction=none|sum|mean" => n.widened(|n| likelihood_loss(n, n.x(0)?))?;
    SoftmaxCrossEntropyLoss "ignore_index reduction=none|sum|mean" => n.widened(cross_entropy)?;
}

/// From opset 29, the left operand may have any number of axes.
pub(super) fn gemm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [a, b] = [(n.x(0)?, "transA"), (n.x(1)?, "transB")]
        .map(|(x, flag)| if n.flag(flag, false) && x.ty().rank() > 1 { x.t() } else { x });
    exact_shape::<2>(b)?;
    ensure!(a.ty().rank() == 2 || n.opset() >= 29, Type, "expected a matrix, not {}", a.ty());
    let scaled = |x: Var<'g>, name| n.float(name).filter(|&factor| factor != 1.0).map_or(x, |factor| x * factor);
    let product = scaled(a.matmul(b), "alpha");
    let term = n.optional(2).filter(|_| n.float("beta") != Some(0.0));
    Ok(term.map_or(product, |term| product + scaled(term, "beta").broadcast_like(product)))
}

/// Multiplies each row by the matrices of the groups that it selects.
fn grouped_matmul<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, weights, selected] = n.first()?;
    let [groups, ..] = exact_shape::<3>(weights)?;
    let is_transposed = n.flag("transB", false);
    let y = route(x, selected, [&groups, &weights.dim(if is_transposed { 1 } else { 2 })], &|group, rows| {
        let matrix = of_expert(weights, group);
        Ok(rows.matmul(if is_transposed { matrix.t() } else { matrix }))
    })?;
    Ok(n.optional(3).map_or(y, |bias| y + bias.gather(selected)))
}

fn affine<'g>(n: &Node<'_, '_, 'g>) -> norm::Affine<'g> {
    [n.optional(1), n.optional(2)]
}

/// Before opset 14, a node is in training mode if it has more than one output. The last two are then the mean and the
/// inverse deviation of the batch.
fn batch_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let [given, gain, bias, mean, variance] = n.first()?;
    let rank = shape_from(given, 1)?.len();
    // A vector is a batch with one channel. Without `spatial`, each element of a sample is a channel.
    let is_flattened = rank == 1 || !n.flag("spatial", true);
    let x = if is_flattened { layout::merge(given, 1..rank)? } else { given };
    let flat = |it: Var<'g>| if is_flattened { it.reshaped(&[it.ty().count()]) } else { it };
    let weights = [gain, bias].map(|it| Some(flat(it)));
    let normalized =
        |statistics| norm::batch_norm(x, statistics, weights, n.epsilon()).map(|y| y.reshaped(&shape(given)));
    if !n.flag("training_mode", n.opset() < 14 && n.gives(1)) {
        return Ok(vec![normalized([mean, variance].map(flat))?]);
    }
    let own = norm::channel_statistics(x)?;
    let kept = n.float("momentum").unwrap_or(0.9);
    let like = |old: Var<'g>, new: Var<'g>| new.cast(old.dtype()).reshaped(&shape(old));
    let moved = |old: Var<'g>, new: Var<'g>| old * kept + like(old, new) * (1.0 - kept);
    let saved = [like(mean, own[0]), like(variance, 1.0 / (own[1] + n.epsilon()).sqrt())];
    Ok(vec![normalized(own)?, moved(mean, own[0]), moved(variance, own[1]), saved[0], saved[1]])
}

/// ONNX Runtime's name for an RMS norm, which also gives the inverse of the root mean square.
fn simplified_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let [x, gain] = n.first()?;
    let axis = n.axis(x, -1)?;
    Ok([norm::rms_norm(x, axis, Some(gain), n.epsilon()), norm::inverse_rms(x, axis, n.epsilon())])
}

/// Before opset 21, the weights are for each group.
fn group_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let groups = n.count("num_groups")?;
    let times = if n.opset() < 21 { x.dim(1).quotient(groups.max(1)) } else { Dim::ONE };
    let [gain, bias] = [1, 2].map(|index| layout::repeat(n.x(index)?, 0, &times, true));
    norm::group_norm(x, &groups.into(), [Some(gain?), Some(bias?)], n.epsilon())
}

fn unit_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let norm =
        ReductionAxes::new(x, Some(&[n.int("axis").unwrap_or(-1)]), true)?.norm(x, n.int("p").unwrap_or(2) as f64);
    Ok(x / norm.equal(0.0).select(1.0, norm))
}

fn standardised<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let over = ReductionAxes::new(x, Some(n.ints("axes").unwrap_or(&[0, 2, 3])), true)?;
    Ok((x - over.mean(x)) / (over.variance(x, 0.0).sqrt() + n.float("epsilon").unwrap_or(1e-9)))
}

fn local_response<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let size = count(n.required("size", n.int("size"))?)?;
    let shape = shape_from(x, 2)?;
    let pool = Pool {
        window_axes: window_axes(&[size, 1], [&[], &[], &[size.saturating_sub(1) / 2, 0], &[size / 2, 0]])?,
        rounds_up: false,
    };
    let sums = pool.sum(layout::merge(x * x, 2..shape.len())?.unsqueeze(1)).reshaped(&shape);
    let [alpha, beta, bias] =
        [("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0)].map(|(name, default)| n.float(name).unwrap_or(default));
    Ok(x / (sums * (alpha / size as f64) + bias).pow(beta))
}

fn cross_entropy<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let logs = n.x(0)?.log_softmax(1);
    Ok([likelihood_loss(n, logs)?, logs])
}

fn likelihood_loss<'g>(n: &Node<'_, '_, 'g>, logs: Var<'g>) -> Result<Var<'g>> {
    let summary = match n.text("reduction") {
        "none" => Summary::Each,
        "sum" => Summary::Sum,
        _ => Summary::Mean,
    };
    loss::likelihood_loss(logs, n.x(1)?, n.optional(2), n.int("ignore_index"), summary)
}

//! Matmuls, normalisations and losses.

use super::Node;
use crate::error::Result;
use crate::formats::build::einsum::einsum;
use crate::formats::build::loss::{self, Summary};
use crate::formats::build::reduce::ReductionAxes;
use crate::formats::build::window::{Pool, window_axes};
use crate::formats::build::{count, layout, norm, shape, shape_from};
use crate::ir::{Dim, Var};

// Whatever `stash_type` says, halves are computed in f32.
table! { n;
    MatMul "" => n.x(0)?.matmul(n.x(1)?);
    Gemm "alpha beta transA transB" => n.widened(gemm)?;
    Einsum "equation" => einsum(n.text("equation"), &n.all()?)?;
    BatchNormalization "epsilon momentum training_mode" => batch_norm(n)?;
    LayerNormalization "axis epsilon stash_type" => norm::layer_norm(n.x(0)?, n.axis(n.x(0)?, -1)?, affine(n), n.epsilon())?;
    RMSNormalization "axis epsilon stash_type" => norm::rms_norm(n.x(0)?, n.axis(n.x(0)?, -1)?, n.optional(1), n.epsilon());
    InstanceNormalization "epsilon" => norm::group_norm(n.x(0)?, &n.x(0)?.dim(1), affine(n), n.epsilon())?;
    GroupNormalization "epsilon num_groups stash_type" => group_norm(n)?;
    LpNormalization "axis p" => n.widened(unit_norm)?;
    MeanVarianceNormalization "axes" => n.widened(standardised)?;
    LRN "alpha beta bias size" => n.widened(local_response)?;
    NegativeLogLikelihoodLoss "ignore_index reduction=none|sum|mean" => n.widened(|n| likelihood_loss(n, n.x(0)?))?;
    SoftmaxCrossEntropyLoss "ignore_index reduction=none|sum|mean" => n.widened(cross_entropy)?;
}

fn gemm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [a, b] =
        [(n.x(0)?, "transA"), (n.x(1)?, "transB")].map(|(x, flag)| if n.flag(flag, false) { x.t() } else { x });
    let [alpha, beta] = ["alpha", "beta"].map(|name| n.float(name).unwrap_or(1.0));
    Ok(match n.optional(2) {
        Some(c) => c.addmm(a, b, beta, alpha),
        None => a.new_zeros([0usize; 0]).addmm(a, b, 0.0, alpha),
    })
}

fn affine<'g>(n: &Node<'_, '_, 'g>) -> norm::Affine<'g> {
    [n.optional(1), n.optional(2)]
}

fn batch_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let [given, _, _, mean, variance] = n.first()?;
    // A vector is a batch with one channel.
    let x = if given.ty().rank() == 1 { given.unsqueeze(1) } else { given };
    let normalized =
        |statistics| norm::batch_norm(x, statistics, affine(n), n.epsilon()).map(|y| y.reshaped(&shape(given)));
    if !n.flag("training_mode", false) {
        return Ok(vec![normalized([mean, variance])?]);
    }
    let own = norm::channel_statistics(x)?;
    let kept = n.float("momentum").unwrap_or(0.9);
    let moved = |old: Var<'g>, new: Var<'g>| old * kept + new.cast(old.dtype()) * (1.0 - kept);
    Ok(vec![normalized(own)?, moved(mean, own[0]), moved(variance, own[1])])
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
    Ok((x - over.mean(x)) / (over.variance(x, 0.0).sqrt() + 1e-9))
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

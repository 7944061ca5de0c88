//! Losses.

use std::f64::consts::TAU;

use super::Node;
use super::distance::pairwise_distance;
use super::elementwise::x_log_y;
use crate::error::{Result, ensure, error};
use crate::formats::build::complex::magnitude;
use crate::formats::build::loss::{Likelihoods, Summary};
use crate::formats::build::{along, exact_shape, index, layout, shape, shape_from};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n;
    "mse_loss" "target reduction" => { let gap = difference(n)?; summary(n)?.of(gap * gap) };
    "l1_loss" "target reduction" => summary(n)?.of(magnitude(difference(n)?));
    "huber_loss" "target reduction delta" => { let delta = n.real("delta").unwrap_or(1.0); summary(n)?.of(smooth_l1(n, delta)? * delta) };
    "smooth_l1_loss" "target reduction beta" => summary(n)?.of(smooth_l1(n, n.real("beta").unwrap_or(1.0))?);
    "poisson_nll_loss" "target log_input full eps reduction" => summary(n)?.of(poisson(n)?);
    "kl_div" "target reduction log_target" => summary(n)?.of(divergence(n)?);

    "binary_cross_entropy" "target weight reduction" => summary(n)?.of(weighted(n, binary_of_probabilities(n)?)?);
    "binary_cross_entropy_with_logits" "target weight pos_weight reduction" => summary(n)?.of(weighted(n, binary_of_logits(n)?)?);
    "nll_loss nll_loss_nd nll_loss2d" "target weight reduction ignore_index" => of_classes(n, false)?;
    "cross_entropy_loss" "target weight reduction ignore_index label_smoothing" => of_classes(n, true)?;

    "soft_margin_loss" "target reduction" => summary(n)?.of(-(n.y()? * n.value("target")?).log_sigmoid());
    "margin_ranking_loss" "input1 input2 target margin reduction" => summary(n)?.of((margin(n, 0.0) - n.value("target")? * (n.y()? - n.value("input2")?)).relu());
    "hinge_embedding_loss" "target margin reduction" => summary(n)?.of(hinge_embedding(n)?);
    "cosine_embedding_loss" "input1 input2 target margin reduction" => summary(n)?.of(cosine_embedding(n)?);
    "triplet_margin_loss" "anchor positive negative margin p eps swap reduction" => summary(n)?.of(triplet(n)?);
    "multi_margin_loss" "target p margin weight reduction" => multi_margin(n)?;
    "multilabel_margin_loss multilabel_margin_loss_forward" "target reduction" => multilabel_margin(n)?;
}

fn summary(n: &Node<'_, '_, '_>) -> Result<Summary> {
    let summary = [Summary::Each, Summary::Mean, Summary::Sum].get(n.count("reduction", 1)?).copied();
    summary.ok_or_else(|| error!(Format, "there is no such reduction"))
}

fn margin(n: &Node<'_, '_, '_>, default: f64) -> f64 {
    n.real("margin").unwrap_or(default)
}

fn weighted<'g>(n: &Node<'_, '_, 'g>, losses: Var<'g>) -> Result<Var<'g>> {
    Ok(if n.has("weight") { losses * n.value("weight")? } else { losses })
}

/// The first argument less the target. It stays complex if either is, although the loss is real.
fn difference<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let dtype = if n.promoted()? == DType::Complex64 { DType::Complex64 } else { n.dtype()?.widened() };
    Ok(n.x()?.cast(dtype) - n.tensor("target")?.cast(dtype))
}

/// Quadratic for differences below `width`, and with a slope of one beyond.
fn smooth_l1<'g>(n: &Node<'_, '_, 'g>, width: f64) -> Result<Var<'g>> {
    ensure!(width >= 0.0, Type, "the quadratic range cannot have a width of {width}");
    let gap = difference(n)?.abs();
    Ok(if width == 0.0 { gap } else { gap.less(width).select(gap * gap * (0.5 / width), gap - 0.5 * width) })
}

fn poisson<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.y()?;
    let target = n.value("target")?;
    let losses = match n.flag("log_input", true) {
        true => x.exp() - target * x,
        false => x - target * (x + n.real("eps").unwrap_or(1e-8)).log(),
    };
    if !n.flag("full", false) {
        return Ok(losses);
    }
    // Stirling's approximation of `log(target!)`.
    let count = target.maximum(1.0);
    Ok(losses + target.greater(1.0).select(count * count.log() - count + (count * TAU).log() * 0.5, 0.0))
}

fn divergence<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.y()?;
    let target = n.value("target")?;
    Ok(if n.flag("log_target", false) { target.exp() * (target - x) } else { x_log_y(target, target) - target * x })
}

/// PyTorch limits the logarithms, and separately the divisor of the gradient, so both stay finite at 0 and 1.
fn binary_of_probabilities<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    const LEAST_LOGARITHM: f64 = -100.0;
    const LEAST_DIVISOR: f64 = 1e-12;

    let x = n.y()?;
    let target = n.value("target")?;
    let frozen = x.stop_gradient();
    let is_saturated = (frozen * (1.0 - frozen)).less(LEAST_DIVISOR);
    let p = is_saturated.select(frozen, x);
    let [yes, no] = [p.log(), (-p).log1p()].map(|log| log.maximum(LEAST_LOGARITHM));
    // This term is zero, and has the gradient of the saturated elements.
    let slope = is_saturated.select((x - frozen) * (frozen - target) / LEAST_DIVISOR, 0.0);
    Ok(slope - target * yes - (1.0 - target) * no)
}

fn binary_of_logits<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.y()?;
    let target = n.value("target")?;
    let logs = match n.has("pos_weight") {
        true => x.log_sigmoid() * ((n.value("pos_weight")? - 1.0) * target + 1.0),
        false => x.log_sigmoid(),
    };
    Ok((1.0 - target) * x - logs)
}

/// A loss over the classes on the second axis, or on the only one. The targets are labels or probabilities.
fn of_classes<'g>(n: &Node<'_, '_, 'g>, takes_logits: bool) -> Result<Var<'g>> {
    let is_single = shape_from(n.x()?, 1)?.len() == 1;
    let x = if is_single { n.y()?.unsqueeze(0) } else { n.y()? };
    let logs = if takes_logits { x.log_softmax(1) } else { x };
    let weights = n.optional("weight").map(|weights| weights.cast(logs.dtype()));
    let weighted_logs = || weights.map_or(logs, |weights| logs * along(weights, 1, logs.ty().rank()));
    let smoothing = n.real("label_smoothing").unwrap_or(0.0);
    ensure!((0.0..=1.0).contains(&smoothing), Type, "{smoothing} is no share of a label");
    let uniform_share = smoothing / logs.size_of(&[1]);

    let target = n.tensor("target")?;
    let loss = if target.dtype().is_float() {
        let probabilities = target.cast(logs.dtype()) * (1.0 - smoothing) + uniform_share;
        summary(n)?.of(-(weighted_logs() * probabilities).sum_axis(1))
    } else {
        let labels = if is_single { target.reshaped(&[Dim::ONE]) } else { target };
        let mut each = Likelihoods::new(logs, labels, weights, Some(n.int("ignore_index").unwrap_or(-100)))?;
        if smoothing > 0.0 {
            let of_all_classes = each.counts.select(weighted_logs().sum_axis(1), 0.0);
            each.losses = each.losses * (1.0 - smoothing) - of_all_classes * uniform_share;
        }
        each.summarized(summary(n)?)
    };
    Ok(if is_single { loss.sum() } else { loss })
}

fn hinge_embedding<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.y()?;
    let target = n.value("target")?;
    Ok(target.equal(1.0).select(0.0, (margin(n, 1.0) - x).relu()) + target.equal(-1.0).select(0.0, x))
}

fn cosine_embedding<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    const EPSILON: f64 = 1e-12;

    let a = n.y()?;
    let b = n.value("input2")?;
    let target = n.value("target")?;
    let square = |x: Var<'g>| (x * x).sum_axis(-1) + EPSILON;
    let cosine = (a * b).sum_axis(-1) / (square(a) * square(b)).sqrt();
    Ok(target.equal(1.0).select(1.0 - cosine, target.equal(-1.0).select((cosine - margin(n, 0.0)).relu(), 0.0)))
}

fn triplet<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [anchor, positive, negative] = [n.y()?, n.value("positive")?, n.value("negative")?];
    let mut to_negative = pairwise_distance(n, anchor, negative)?;
    if n.flag("swap", false) {
        to_negative = to_negative.minimum(pairwise_distance(n, positive, negative)?);
    }
    Ok((pairwise_distance(n, anchor, positive)? - to_negative + margin(n, 1.0)).relu())
}

/// The first argument as `[batch, classes]`.
fn scores<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let scores = layout::expand(n.y()?, &[Dim::ONE, Dim::ONE])?;
    exact_shape::<2>(scores).map(|_| scores)
}

/// Summarises the loss of each row of [`scores`]. A single row may have no axis for the batch.
fn summarized_rows<'g>(n: &Node<'_, '_, 'g>, losses: Var<'g>) -> Result<Var<'g>> {
    let is_scalar = matches!(n.call.metas.first(), Some(Some(result)) if result.sizes.is_empty());
    let loss = summary(n)?.of(losses);
    Ok(if is_scalar { loss.reshaped(&[]) } else { loss })
}

fn multi_margin<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = scores(n)?;
    let labels = n.tensor("target")?.reshaped(&[x.dim(0), Dim::ONE]);
    let hinges = (x - x.pick(labels) + margin(n, 1.0)).relu();
    let mut terms = if n.real("p") == Some(2.0) { hinges * hinges } else { hinges };
    if n.has("weight") {
        terms = terms * n.value("weight")?.gather(labels);
    }
    summarized_rows(n, labels.equal(x.indices_along(1)).select(0.0, terms).mean_axis(1))
}

/// The loss, and which classes are labels. The labels of a row end at its first negative number.
fn multilabel_margin<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let x = scores(n)?;
    let target = n.tensor("target")?.reshaped(&shape(x));
    let is_listed = target.less(0.0).cast(DType::I64).cumsum(1).equal(0.0);
    let coordinates = index::coordinates_along(x, 1, is_listed.select(target, 0.0))?;
    let listings = index::scatter(x.fill_like(0.0), &coordinates, is_listed.cast(x.dtype()), index::Combine::Add)?;
    let is_label = listings.greater(0.0);
    // Each label, on the second axis, against each class on the third.
    let hinges = (1.0 - x.unsqueeze(2) + x.unsqueeze(1)).relu() * listings.unsqueeze(2);
    let losses = is_label.select(0.0, hinges.sum_axis(1)).mean_axis(1);
    Ok([summarized_rows(n, losses)?, is_label.reshaped(&shape(n.tensor("target")?))])
}

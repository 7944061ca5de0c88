//! Normalisations and attention.

use super::Node;
use super::random::dropped;
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::formats::build::attention::{additive, attend, for_each_head, safe_softmax, usual_scale};
use crate::formats::build::reduce::ReductionAxes;
use crate::formats::build::{axis_of, layout, norm, shape, shape_from, wide};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n;
    "scaled_dot_product_attention" "query key value attn_mask dropout_p is_causal scale enable_gqa" => attention(n)?;

    "layer_norm native_layer_norm" "normalized_shape weight bias eps cudnn_enable" => norm::layer_norm(n.x()?, first_axis(n)?, affine(n), epsilon(n))?;
    "rms_norm" "normalized_shape weight eps" => rms_norm(n)?;
    "group_norm native_group_norm" "num_groups group weight bias eps cudnn_enabled N C HxW" => norm::group_norm(n.x()?, &n.size(if n.has("group") { "group" } else { "num_groups" })?, affine(n), epsilon(n))?;
    "instance_norm" "weight bias running_mean running_var use_input_stats momentum eps cudnn_enabled" => instance_norm(n)?;
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _native_batch_norm_legit_functional" "weight bias running_mean running_var training momentum eps cudnn_enabled" => batch_norm(n)?;
    "_weight_norm" "v g dim" => weight_norm(n)?;
}

fn attention<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let ranks = ["query", "key", "value"].map(|name| Ok::<_, crate::Error>(shape_from(n.tensor(name)?, 2)?.len()));
    let rank = ranks.into_iter().try_fold(0, |most, rank| rank.map(|rank| rank.max(most)))?;
    let rate = n.real("dropout_p").unwrap_or(0.0);
    let is_causal = n.flag("is_causal", false);
    let [q, k, v] = ["query", "key", "value"].map(|name| layout::expand(n.value(name)?, &[Dim::ONE; 4]));
    let (q, k, v) = (q?, k?, v?);
    // The leading axes of all three broadcast against each other, except for heads that groups of queries share.
    let is_grouped = n.flag("enable_gqa", false);
    let own_axes = if is_grouped { 3 } else { 2 };
    let q = [k, v].into_iter().try_fold(q, |q, other| {
        let shape = shape_from(other, own_axes)?;
        layout::expand(q, &[&shape[..shape.len() - own_axes], &vec![Dim::ONE; own_axes]].concat())
    })?;
    let mask = n.optional("attn_mask").map(|mask| additive(mask, q.dtype()));
    let scale = n.real("scale").map_or_else(|| usual_scale(q), Ok)?;
    let y = if rank <= 4 && rate == 0.0 {
        attend([q, k, v], mask, scale, is_causal)?
    } else {
        let [k, v] = [k, v].map(|x| if is_grouped { for_each_head(q, x) } else { Ok(x) });
        let scores = mask.into_iter().fold(q.matmul(k?.t()) * scale, |scores, mask| scores + mask);
        let sees = scores.indices_along(-1).less_equal(scores.indices_along(-2).unsqueeze(1));
        let weights = safe_softmax(if is_causal { sees.select(scores, f64::NEG_INFINITY) } else { scores }, -1);
        dropped(weights, rate, shape(weights))?[0].matmul(v?)
    };
    Ok(layout::squeeze(y, (rank..4).map(|axis| axis - rank).collect_dyn()))
}

fn affine<'g>(n: &Node<'_, '_, 'g>) -> norm::Affine<'g> {
    [n.optional("weight"), n.optional("bias")]
}

fn epsilon(n: &Node<'_, '_, '_>) -> f64 {
    n.real("eps").unwrap_or(1e-5)
}

fn first_axis(n: &Node<'_, '_, '_>) -> Result<usize> {
    let axes = n.list("normalized_shape").len();
    Ok(shape_from(n.x()?, axes)?.len() - axes)
}

fn rms_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let usual = if n.dtype()? == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    Ok(norm::rms_norm(n.x()?, first_axis(n)?, n.optional("weight"), n.real("eps").unwrap_or(usual)))
}

fn running<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    Ok([n.tensor("running_mean")?, n.tensor("running_var")?])
}

fn moving_average<'g>(n: &Node<'_, '_, 'g>, old: Var<'g>, new: Var<'g>) -> Var<'g> {
    let old = old.cast(new.dtype());
    old + (new - old) * n.real("momentum").unwrap_or(0.1)
}

fn instance_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    if !n.flag("use_input_stats", true) {
        return norm::batch_norm(n.x()?, running(n)?, affine(n), epsilon(n));
    }
    if n.has("running_mean") {
        let x = wide(n.x()?);
        let spatial = Vec::from_iter(2..shape_from(x, 3)?.len() as i64);
        let over = ReductionAxes::new(x, Some(&spatial), false)?;
        for (name, new) in [("running_mean", over.mean(x)), ("running_var", over.variance(x, 1.0))] {
            n.write(name, moving_average(n, n.tensor(name)?, new.mean_axis(0)))?;
        }
    }
    norm::group_norm(n.x()?, &n.x()?.dim(1), affine(n), epsilon(n))
}

/// In training also the mean and inverse deviation of the batch, and the new running statistics.
fn batch_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let x = n.x()?;
    if !n.flag("training", false) {
        return Ok(vec![norm::batch_norm(x, running(n)?, affine(n), epsilon(n))?]);
    }
    let own @ [mean, variance] = norm::channel_statistics(x)?;
    let mut results =
        vec![norm::batch_norm(x, own, affine(n), epsilon(n))?, mean, 1.0 / (variance + epsilon(n)).sqrt()];
    let count = x.cast(mean.dtype()).size_of(&Vec::from_iter((0..x.ty().rank()).filter(|&axis| axis != 1)));
    for (name, new) in [("running_mean", mean), ("running_var", variance * (count / (count - 1.0)))] {
        let Some(old) = n.optional(name) else { continue };
        results.push(moving_average(n, old, new));
        if !n.is("functional") {
            n.write(name, results[results.len() - 1])?;
        }
    }
    Ok(results)
}

fn weight_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let v = n.y()?;
    // -1 asks for one norm of all elements. Any other negative axis counts from the end.
    let kept = Some(n.int("dim").unwrap_or(0)).filter(|&dim| dim != -1);
    let kept = kept.map(|dim| axis_of(v.ty().rank(), dim)).transpose()?;
    let norms = (v * v).sum_axes((0..v.ty().rank()).filter(|&axis| Some(axis) != kept).collect_dyn(), true).sqrt();
    Ok(v * (n.value("g")? / norms))
}

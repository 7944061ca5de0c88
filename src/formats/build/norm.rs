//! Normalisations with given weights.

use super::reduce::ReductionAxes;
use super::{along, layout, shape_from, wide};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::ops::Normalize;
use crate::ir::{Dim, Var};
use crate::tensor::Scalar;

/// A gain and a bias.
pub(in crate::formats) type Affine<'g> = [Option<Var<'g>>; 2];

fn affine<'g>(x: Var<'g>, [gain, bias]: Affine<'g>, place: impl Fn(Var<'g>) -> Var<'g>) -> Var<'g> {
    let scaled = gain.map_or(x, |gain| x * place(gain.cast(x.dtype())));
    bias.map_or(scaled, |bias| scaled + place(bias.cast(x.dtype())))
}

/// Standardises over the axes from `first` on. Also gives the mean and the inverse deviation, in at least f32.
pub(in crate::formats) fn layer_norm<'g>(
    x: Var<'g>,
    first: usize,
    weights: Affine<'g>,
    epsilon: f64,
) -> Result<[Var<'g>; 3]> {
    let shape = shape_from(x, first)?;
    let rows = layout::merge(wide(x), first..shape.len())?;
    let results = x.guard().emit(Normalize { axis: first, epsilon: Scalar::Real(epsilon) }, &[rows]);
    let y = affine(results[0].reshaped(&shape), weights, |weight| weight).cast(x.dtype());
    Ok([y, rows.mean_keepdims(-1).aligned_first(shape.len()), results[1].aligned_first(shape.len())])
}

pub(in crate::formats) fn rms_norm<'g>(x: Var<'g>, first: usize, gain: Option<Var<'g>>, epsilon: f64) -> Var<'g> {
    affine(wide(x) * inverse_rms(x, first, epsilon), [gain, None], |gain| gain).cast(x.dtype())
}

/// What [`rms_norm`] multiplies by before its gain, in at least f32.
pub(in crate::formats) fn inverse_rms(x: Var<'_>, first: usize, epsilon: f64) -> Var<'_> {
    let square = (wide(x) * wide(x)).mean_axes((first..x.ty().rank()).collect_dyn(), true);
    1.0 / (square + epsilon).sqrt()
}

/// For `[batch, channels, ...]`, with weights for each channel.
pub(in crate::formats) fn group_norm<'g>(
    x: Var<'g>,
    groups: &Dim,
    weights: Affine<'g>,
    epsilon: f64,
) -> Result<Var<'g>> {
    let shape = shape_from(x, 2)?;
    let Some(share) = shape[1].divide(groups) else {
        return Err(crate::error::error!(Type, "cannot cut {} channels into {groups} groups", shape[1]));
    };
    let rows = wide(x).reshaped(&[shape[0].clone(), groups.clone(), share * Dim::product(&shape[2..])]);
    Ok(affine(rows.normalize(2, epsilon).reshaped(&shape), weights, |weight| along(weight, 1, shape.len()))
        .cast(x.dtype()))
}

/// The mean and the biased variance of each channel of `[batch, channels, ...]`.
pub(in crate::formats) fn channel_statistics(x: Var<'_>) -> Result<[Var<'_>; 2]> {
    let axes: Vec<_> = (0..shape_from(x, 2)?.len() as i64).filter(|&axis| axis != 1).collect_dyn();
    let over = ReductionAxes::new(x, Some(&axes), false)?;
    Ok([over.mean(wide(x)), over.variance(wide(x), 0.0)])
}

/// Standardises each channel by a given mean and variance.
pub(in crate::formats) fn batch_norm<'g>(
    x: Var<'g>,
    statistics: [Var<'g>; 2],
    [gain, bias]: Affine<'g>,
    epsilon: f64,
) -> Result<Var<'g>> {
    ensure!(statistics.iter().all(|it| it.ty().rank() == 1), Type, "needs a mean and a variance for each channel");
    let rank = shape_from(x, 2)?.len();
    let [mean, variance] = statistics.map(|it| it.cast(x.dtype().widened()));
    let scale = affine(1.0 / (variance + epsilon).sqrt(), [gain, None], |gain| gain);
    Ok(affine(wide(x) - along(mean, 1, rank), [Some(scale), bias], |weight| along(weight, 1, rank)).cast(x.dtype()))
}

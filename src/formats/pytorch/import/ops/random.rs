//! Operators that draw random numbers. They draw other numbers than PyTorch does, from the same distributions.

use super::Node;
use super::source::ty;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::doubling::search_sorted;
use crate::formats::build::{shape, shape_from};
use crate::ir::{Dim, Type, Var};
use crate::tensor::DType;

table! { n;
    "rand rand_like" "size dtype" => n.g().uniform(ty(n)?);
    "randn randn_like" "size dtype" => n.g().normal(ty(n)?);
    "uniform" "from to" => between(n.g().uniform(ty(n)?), n.real("from").unwrap_or(0.0), n.real("to").unwrap_or(1.0));
    "normal normal_functional" "mean std size dtype" => normal(n)?;
    "exponential" "lambd" => exponential(n, ty(n)?.with_dtype(n.dtype()?.widened())) / n.real("lambd").unwrap_or(1.0);
    "randint randint_like" "low high size dtype" => integers(n)?;
    "randperm" "n dtype" => n.g().uniform(Type::new(DType::F64, [n.size("n")?])).argsort(0);
    "multinomial" "num_samples replacement" => multinomial(n)?;
    "bernoulli" "p" => bernoulli(n)?;

    "dropout" "p train" ViewIfAble => dropout(n, shape(n.x()?))?[0];
    "native_dropout" "p train" => dropout(n, shape(n.x()?))?;
    "feature_dropout" "p train" ViewIfAble => dropout(n, channels(n.x()?))?[0];
    "alpha_dropout" "p train" ViewIfAble => alpha_dropout(n, shape(n.x()?))?;
    "feature_alpha_dropout" "p train" ViewIfAble => alpha_dropout(n, channels(n.x()?))?;
    "rrelu rrelu_with_noise rrelu_with_noise_functional" "noise lower upper training" => random_relu(n)?;
}

fn between(uniform: Var<'_>, low: f64, high: f64) -> Var<'_> {
    uniform * (high - low) + low
}

/// Draws from the exponential distribution with a rate of one. The result is never zero.
fn exponential<'g>(n: &Node<'_, '_, 'g>, ty: Type) -> Var<'g> {
    (-(-n.g().uniform(ty)).log1p()).maximum(f64::from(f32::MIN_POSITIVE))
}

/// As in PyTorch, no gradient reaches the mean or the deviation.
fn normal<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let dtype = n.dtype()?.widened();
    let given =
        |name, default| n.optional(name).map_or_else(|| n.g().fill(Type::scalar(dtype), default), |it| it.cast(dtype));
    let [mean, deviation] = [given("mean", 0.0), given("std", 1.0)];
    let sizes = if n.has("self") || n.has("size") { ty(n)?.shape().to_vec() } else { shape(mean + deviation) };
    Ok((n.g().normal(Type::new(dtype, sizes)) * deviation + mean).stop_gradient())
}

fn integers<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let low = n.optional("low").unwrap_or_else(|| n.g().fill("i64[]", 0.0));
    let count = n.tensor("high")?.cast(DType::I64) - low;
    ensure!(n.known().size(count).and_then(|it| it.number()).is_none_or(|count| count > 0), Type, "the range is empty");
    Ok((n.g().uniform(ty(n)?.with_dtype(DType::F64)) * count.cast(DType::F64)).cast(DType::I64) + low)
}

fn multinomial<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let weights = n.x()?.stop_gradient().cast(DType::F64);
    let last = shape_from(weights, 1)?.len() - 1;
    let count = n.size("num_samples")?;
    if !n.flag("replacement", false) {
        // Each class waits for a time whose rate is its weight, and the first to arrive are drawn.
        return Ok((weights / exponential(n, weights.ty())).leading_order(last, &count, true));
    }
    let totals = weights.cumsum(-1);
    search_sorted(totals, n.g().uniform(weights.ty().with_dim(last, &count)) * totals.max_keepdims(-1), true)
}

/// The shape of a mask that drops whole channels.
fn channels(x: Var<'_>) -> Vec<Dim> {
    shape(x).into_iter().zip(0..).map(|(size, axis)| if axis < 2 { size } else { Dim::ONE }).collect_dyn()
}

/// Dropout that sets elements to the lower limit of SELU, and then restores the mean and the variance.
fn alpha_dropout<'g>(n: &Node<'_, '_, 'g>, shape: Vec<Dim>) -> Result<Var<'g>> {
    const LIMIT: f64 = 1.7580993408473766;

    let [dropped, keeps] = dropout(n, shape)?;
    let rate = rate(n);
    if rate == 0.0 || rate == 1.0 {
        return Ok(dropped);
    }
    Ok((keeps.select(n.y()?, -LIMIT) + LIMIT * rate) / ((LIMIT * LIMIT * rate + 1.0) * (1.0 - rate)).sqrt())
}

/// The result and the slopes. Outside training, the slope of negative elements is the mean of its range.
fn random_relu<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let x = n.y()?;
    let [low, high] = [n.real("lower").unwrap_or(1.0 / 8.0), n.real("upper").unwrap_or(1.0 / 3.0)];
    let draws = if n.flag("training", false) { n.g().uniform(x.ty()) } else { x.fill_like(0.5) };
    let slopes = x.greater(0.0).select(1.0, between(draws, low, high));
    Ok([x * slopes, slopes])
}

fn rate(n: &Node<'_, '_, '_>) -> f64 {
    if n.flag("train", true) { n.real("p").unwrap_or(0.5) } else { 0.0 }
}

/// Only the default overload takes the probabilities from its first argument. The others have a `p`, which an archive
/// leaves out if it is one half.
fn bernoulli<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    if n.is(".default") {
        return Ok(n.x()?.bernoulli());
    }
    let p = n.optional("p").unwrap_or_else(|| n.g().fill("f32[]", 0.5));
    Ok(p.cast(DType::F32).broadcast_like(n.x()?).bernoulli())
}

/// The result, and where it keeps its input, which is drawn in `shape`.
fn dropout<'g>(n: &Node<'_, '_, 'g>, shape: Vec<Dim>) -> Result<[Var<'g>; 2]> {
    dropped(n.x()?, rate(n), shape)
}

pub(super) fn dropped(x: Var<'_>, rate: f64, shape: Vec<Dim>) -> Result<[Var<'_>; 2]> {
    ensure!((0.0..=1.0).contains(&rate), Type, "{rate} is no probability");
    if rate == 0.0 {
        return Ok([x, x.guard().fill(x.ty().with_dtype(DType::Bool), 1.0)]);
    }
    let keeps = x.guard().uniform(Type::new(DType::F32, shape)).greater_equal(rate);
    Ok([keeps.select(x * if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 }, 0.0), keeps])
}

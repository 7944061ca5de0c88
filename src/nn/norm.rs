//! Normalisation layers.

use super::{channels, features};
use crate::erased::IteratorExt;
use crate::error::ensure;
use crate::ir::{Init, Type, Var};

/// `x * g + b`, with `size` of each, along the axis that has `trailing` axes after it.
fn scale_and_shift(x: Var<'_>, size: usize, trailing: usize) -> Var<'_> {
    let ty = Type::new(x.dtype(), [size]);
    let parameter = |name, init| x.guard().shared_parameter(name, ty.clone(), init).aligned_first(trailing + 1);
    x * parameter("g", Init::Constant(1.0)) + parameter("b", Init::Zeros)
}

/// Standardises the last axis, then scales by `g`, which starts at 1, and shifts by `b`.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    name: Option<String>,
    epsilon: f64,
}

impl Default for LayerNorm {
    fn default() -> Self {
        Self::new()
    }
}

impl LayerNorm {
    /// A layer that adds 1e-5 to the variance.
    pub fn new() -> Self {
        Self { name: None, epsilon: 1e-5 }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Sets what is added under the root.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Adds the layer, which keeps the type of `x`.
    #[track_caller]
    pub fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        x.compose("layer_norm", &[], |ty| {
            let size = features(ty)?;
            Ok(x.guard()
                .layer("layer_norm", self.name.as_deref(), || scale_and_shift(x.normalize(-1, self.epsilon), size, 0)))
        })
    }
}

/// Divides the last axis by the root of its mean square, then scales by `g`, which starts at 1.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    name: Option<String>,
    epsilon: f64,
}

impl Default for RmsNorm {
    fn default() -> Self {
        Self::new()
    }
}

impl RmsNorm {
    /// A layer that adds 1e-6 to the mean square.
    pub fn new() -> Self {
        Self { name: None, epsilon: 1e-6 }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Sets what is added under the root.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Adds the layer, which keeps the type of `x`.
    #[track_caller]
    pub fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        let g = x.guard();
        x.compose("rms_norm", &[], |ty| {
            ensure!(self.epsilon >= 0.0, Type, "epsilon must be at least 0, not {}", self.epsilon);
            let row = ty.with_shape([features(ty)?]);
            let wide = x.cast(ty.dtype().widened());
            let normal = (wide * (1.0 / ((wide * wide).mean_keepdims(-1) + self.epsilon).sqrt())).cast(ty.dtype());
            Ok(normal * g.layer("rms_norm", self.name.as_deref(), || g.shared_parameter("g", row, Init::Constant(1.0))))
        })
    }
}

/// Standardises each group of channels of each member of a batch, over all its positions. Then it scales
/// each channel by `g` and shifts it by `b`.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    name: Option<String>,
    epsilon: f64,
    groups: usize,
}

impl GroupNorm {
    /// A layer with this many groups, that adds 1e-5 to the variance.
    pub fn new(groups: usize) -> Self {
        Self { name: None, epsilon: 1e-5, groups }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Sets what is added under the root.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Adds the layer, for `x` of type `[batch, channels, ...]`.
    #[track_caller]
    pub fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        x.compose("group_norm", &[], |ty| {
            let size = channels(ty)?;
            let groups = self.groups;
            ensure!(groups > 0 && size % groups == 0, Type, "cannot cut {size} channels into {groups} groups");
            let group = ty.with_shape(&ty.shape()[2..]).count() * (size / groups);
            let normal = x.reshaped(&[x.dim(0), groups.into(), group]).normalize(2, self.epsilon).reshaped(ty.shape());
            Ok(x.guard().layer("group_norm", self.name.as_deref(), || scale_and_shift(normal, size, ty.rank() - 2)))
        })
    }
}

/// Standardises each channel over the batch and all positions, then scales it by `g` and shifts it by `b`.
///
/// Each run also moves the state `mean` and `variance` toward the batch's, the latter unbiased, unless
/// that has fewer than two values for a channel. A copy [for evaluation](crate::Program::for_evaluation)
/// standardises by those instead.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    name: Option<String>,
    epsilon: f64,
    momentum: f64,
}

impl Default for BatchNorm {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchNorm {
    /// A layer that adds 1e-5 to the variance, with a momentum of 0.1.
    pub fn new() -> Self {
        Self { name: None, epsilon: 1e-5, momentum: 0.1 }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Sets what is added under the root.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets how far each run moves the running statistics, from 0 to 1.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Adds the layer, for `x` of type `[batch, channels, ...]` or `[seqs/words, channels]`.
    #[track_caller]
    pub fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        let g = x.guard();
        x.compose("batch_norm", &[], |ty| {
            let Self { epsilon, momentum, .. } = *self;
            ensure!(epsilon >= 0.0, Type, "epsilon must be at least 0, not {epsilon}");
            ensure!((0.0..=1.0).contains(&momentum), Type, "the momentum must be 0 to 1, not {momentum}");
            let size = channels(ty)?;
            let wide = x.cast(ty.dtype().widened());
            let axes: Vec<_> = (0..ty.rank()).filter(|&axis| axis != 1).collect_dyn();
            let training = g.training();
            let count = wide.size_of(&axes);
            let statistic = |name, start, terms: Var<'g>, correction: Var<'g>| {
                let own = terms.sum_axes(axes.clone(), false) / count.maximum(1.0);
                let [stored, latest] = g.shared_state(name, own.ty(), Init::Constant(start));
                let moved = latest * (1.0 - momentum) + own.stop_gradient() * correction * momentum;
                g.assign(stored, (training & count.greater(1.0)).select(moved, latest));
                training.select(own, stored).aligned_first(ty.rank() - 1)
            };
            Ok(g.layer("batch_norm", self.name.as_deref(), || {
                let centred = wide - statistic("mean", 0.0, wide, count.fill_like(1.0));
                let variance = statistic("variance", 1.0, centred * centred, count / (count - 1.0).maximum(1.0));
                scale_and_shift((centred * (1.0 / (variance + epsilon).sqrt())).cast(ty.dtype()), size, ty.rank() - 2)
            }))
        })
    }
}

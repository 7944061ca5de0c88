//! Gradient clipping.

use super::{Optimizer, Trainable, require_option};
use crate::ir::Guard;
use crate::tensor::DType;

/// An optimizer that sees clipped gradients, from [`Optimizer::clip_by_global_norm`].
#[derive(Clone, Debug)]
pub struct ClipByGlobalNorm<O> {
    pub(super) inner: O,
    pub(super) limit: f64,
}

impl<O: Optimizer> Optimizer for ClipByGlobalNorm<O> {
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
        require_option(g, "the greatest norm", self.limit, f64::from(f32::MIN_POSITIVE)..f64::INFINITY);
        let any_f64 = parameters.iter().any(|parameter| parameter.value.dtype() == DType::F64);
        let dtype = if any_f64 { DType::F64 } else { DType::F32 };
        let squares = parameters.iter().map(|parameter| parameter.gradient.cast(dtype).pow(2.0).sum());
        let Some(total) = squares.reduce(|a, b| a + b) else { return };
        let scale = self.limit / total.sqrt().maximum(self.limit);
        let clipped =
            parameters.iter().map(|&it| Trainable { gradient: it.gradient * scale.cast(it.gradient.dtype()), ..it });
        self.inner.update(g, &clipped.collect::<Vec<_>>());
    }
}

//! Normalisation layers.

use super::features;
use crate::ir::{Init, Var};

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

    /// Sets what is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Adds the layer, which keeps the type of `x`.
    #[track_caller]
    pub fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        let g = x.guard();
        x.compose("layer_norm", &[], |ty| {
            let row = ty.with_shape([features(ty)?]);
            Ok(g.layer("layer_norm", self.name.as_deref(), || {
                let gain = g.shared_parameter("g", row.clone(), Init::Constant(1.0));
                x.normalize(-1, self.epsilon) * gain + g.shared_parameter("b", row, Init::Zeros)
            }))
        })
    }
}

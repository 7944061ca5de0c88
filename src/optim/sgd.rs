//! Stochastic gradient descent.

use super::{NOT_NEGATIVE, Optimizer, Schedule, Trainable, require_option};
use crate::ir::Guard;

/// `p -= rate * gradient`, with momentum if that is asked for.
#[derive(Clone, Debug)]
pub struct Sgd {
    rate: Schedule,
    momentum: f64,
    is_nesterov: bool,
}

impl Sgd {
    /// Steps at this learning rate.
    pub fn new(rate: impl Into<Schedule>) -> Self {
        Self { rate: rate.into(), momentum: 0.0, is_nesterov: false }
    }

    /// Follows `velocity = momentum * velocity + gradient`, the state `W@sgd.velocity`.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, is_nesterov: false, ..self }
    }

    /// Like [`momentum`](Self::momentum), but follows `gradient + momentum * velocity`, after Nesterov.
    pub fn nesterov(self, momentum: f64) -> Self {
        Self { momentum, is_nesterov: true, ..self }
    }
}

impl Optimizer for Sgd {
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
        require_option(g, "the momentum", self.momentum, NOT_NEGATIVE);
        let rate = self.rate.begin(g, "sgd", parameters);
        for parameter in parameters {
            let [value, mut direction] = parameter.widened();
            if self.momentum > 0.0 {
                let velocity = parameter.running("sgd.velocity", self.momentum, direction);
                direction = if self.is_nesterov { direction + velocity * self.momentum } else { velocity };
            }
            parameter.set(value - direction * rate.cast(value.dtype()));
        }
    }
}

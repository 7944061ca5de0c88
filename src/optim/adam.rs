//! Adam, after Kingma and Ba, and AdamW, after Loshchilov and Hutter.

use super::{NOT_NEGATIVE, Optimizer, Schedule, Trainable, require_option};
use crate::ir::Guard;
use crate::tensor::DType;

/// Steps along a running mean of the gradient, over the root of a running mean of its square.
///
/// The moments of `W` are the state `W@adam.m` and `W@adam.v`, and the number of its steps is
/// `W@adam.step`.
#[derive(Clone, Debug)]
pub struct Adam {
    rate: Schedule,
    betas: [f64; 2],
    epsilon: f64,
    /// The decoupled weight decay of [`AdamW`].
    decay: f64,
}

impl Adam {
    /// Steps at this learning rate, with the betas 0.9 and 0.999 and an epsilon of 1e-8.
    pub fn new(rate: impl Into<Schedule>) -> Self {
        Self { rate: rate.into(), betas: [0.9, 0.999], epsilon: 1e-8, decay: 0.0 }
    }

    /// Sets how much of the first and of the second moment each step keeps.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// Sets what is added to the root of the second moment.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }
}

impl Optimizer for Adam {
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
        let Self { betas: [beta1, beta2], epsilon, decay, .. } = *self;
        require_option(g, "epsilon", epsilon, NOT_NEGATIVE);
        require_option(g, "the weight decay", decay, NOT_NEGATIVE);
        self.betas.into_iter().for_each(|beta| require_option(g, "a beta", beta, 0.0..1.0));

        let rate = self.rate.begin(g, "adam", parameters);
        let kept = (decay > 0.0).then(|| 1.0 - rate * decay);
        for parameter in parameters {
            let taken = parameter.counter("adam.step", DType::F64);
            let step = taken + 1.0;
            g.assign(taken, step);
            // The bias corrections are folded into the rate and epsilon, which leaves one
            // division and one square root per element.
            let [bias1, bias2] = self.betas.map(|beta| 1.0 - step.fill_like(beta).pow(step));
            let root = bias2.sqrt();
            let rate = rate * root / bias1;
            let epsilon = epsilon * root;

            let [value, gradient] = parameter.widened();
            let m = parameter.running("adam.m", beta1, gradient * (1.0 - beta1));
            let v = parameter.running("adam.v", beta2, gradient * gradient * (1.0 - beta2));
            let change = m * rate.cast(m.dtype()) / (v.sqrt() + epsilon.cast(m.dtype()));
            parameter.set(kept.map_or(value, |kept| value * kept.cast(m.dtype())) - change);
        }
    }
}

/// [`Adam`] that also shrinks each parameter by the rate times a weight decay, whatever its gradient.
#[derive(Clone, Debug)]
pub struct AdamW(Adam);

impl AdamW {
    /// Like [`Adam::new`], with a weight decay of 0.01.
    pub fn new(rate: impl Into<Schedule>) -> Self {
        Self(Adam { decay: 0.01, ..Adam::new(rate) })
    }

    /// Sets the decoupled weight decay.
    pub fn weight_decay(self, decay: f64) -> Self {
        Self(Adam { decay, ..self.0 })
    }

    /// See [`Adam::betas`].
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self(self.0.betas(first, second))
    }

    /// See [`Adam::epsilon`].
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self(self.0.epsilon(epsilon))
    }
}

impl Optimizer for AdamW {
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
        self.0.update(g, parameters);
    }
}

//! Stochastic gradient descent.

use super::{Optimizer, Trainable, require_option};
use crate::ir::Guard;

/// `p -= rate * gradient`.
#[derive(Clone, Debug)]
pub struct Sgd {
    rate: f64,
}

impl Sgd {
    /// Steps at this learning rate.
    pub fn new(rate: f64) -> Self {
        Self { rate }
    }
}

impl Optimizer for Sgd {
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
        require_option(g, "the learning rate", self.rate, 0.0..f64::INFINITY);
        for &Trainable { value, gradient, .. } in parameters {
            g.assign(value, value - gradient * self.rate);
        }
    }
}

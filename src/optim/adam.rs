//! Adam, after Kingma and Ba.

use super::{Optimizer, Trainable, require_option};
use crate::ir::{Guard, Init, Type};
use crate::tensor::DType;

/// Steps along a running mean of the gradient, over the root of a running mean of its square.
///
/// The moments of `W` are the state `W@adam.m` and `W@adam.v`, and the number of steps taken is
/// `adam_0.step`. They are f32 for half-precision parameters, in which the square would vanish.
#[derive(Clone, Debug)]
pub struct Adam {
    rate: f64,
    betas: [f64; 2],
    epsilon: f64,
}

impl Adam {
    /// Steps at this learning rate, with the betas 0.9 and 0.999 and an epsilon of 1e-8.
    pub fn new(rate: f64) -> Self {
        Self { rate, betas: [0.9, 0.999], epsilon: 1e-8 }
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
        let Self { rate, betas: [beta1, beta2], epsilon } = *self;
        require_option(g, "the learning rate", rate, 0.0..f64::INFINITY);
        require_option(g, "epsilon", epsilon, 0.0..f64::INFINITY);
        self.betas.into_iter().for_each(|beta| require_option(g, "a beta", beta, 0.0..1.0));

        let taken = g.layer("adam", None, || g.state("step", Type::scalar(DType::I64), Init::Zeros));
        let step = taken + 1.0;
        g.assign(taken, step);
        // The corrections for the moments' start at zero move into two scalars, which leaves one
        // division and one root per element.
        let step = step.cast(DType::F64);
        let [bias1, bias2] = self.betas.map(|beta| 1.0 - step.fill_like(beta).pow(step));
        let root = bias2.sqrt();
        let (rate, epsilon) = (rate * root / bias1, epsilon * root);

        for &Trainable { name, value, gradient } in parameters {
            let dtype = if value.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            let gradient = gradient.cast(dtype);
            let [m, v] = [("m", beta1, gradient), ("v", beta2, gradient * gradient)].map(|(moment, beta, term)| {
                let old = g.state(&format!("{name}@adam.{moment}"), gradient.ty(), Init::Zeros);
                let new = old * beta + term * (1.0 - beta);
                g.assign(old, new);
                new
            });
            let change = m * rate.cast(dtype) / (v.sqrt() + epsilon.cast(dtype));
            g.assign(value, (value.cast(dtype) - change).cast(value.dtype()));
        }
    }
}

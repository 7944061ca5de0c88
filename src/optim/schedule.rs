//! Learning rates that change from step to step.

use std::sync::Arc;

use super::{NOT_NEGATIVE, Trainable, require_option};
use crate::ir::{Guard, Type, Var};
use crate::tensor::DType;

type Rule = dyn for<'g> Fn(Var<'g>) -> Var<'g> + Send + Sync;

/// The learning rate as a function of the number of steps taken before, `t`. A number converts into a
/// constant one.
///
/// It is part of the program, and `t` is state such as `W@adam.schedule`, so a checkpoint continues it.
///
/// ```
/// # use rillgraph::optim::{AdamW, Schedule};
/// let optimizer = AdamW::new(Schedule::cosine(1e-3, 1e-5, 10_000).warmup(500));
/// ```
#[derive(Clone)]
pub struct Schedule {
    rule: Arc<Rule>,
    is_constant: bool,
}

impl std::fmt::Debug for Schedule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Schedule").finish_non_exhaustive()
    }
}

impl From<f64> for Schedule {
    fn from(rate: f64) -> Self {
        Self { is_constant: true, ..Self::custom(move |t| checked(t, rate)) }
    }
}

/// Checks that a rate is valid, and makes it a value of the same type as `t`.
fn checked(t: Var<'_>, rate: f64) -> Var<'_> {
    require_option(t.guard(), "the learning rate", rate, NOT_NEGATIVE);
    t.fill_like(rate)
}

/// `t` in units of so many steps.
fn periods(t: Var<'_>, steps: u64) -> Var<'_> {
    require_option(t.guard(), "a number of steps", steps as f64, 1.0..f64::INFINITY);
    t / steps as f64
}

impl Schedule {
    /// A rule of your own, from `t` to the rate, both `f64` scalars. It can read other values by name, such
    /// as state that you lower when progress stalls.
    pub fn custom(rule: impl for<'g> Fn(Var<'g>) -> Var<'g> + Send + Sync + 'static) -> Self {
        Self { rule: Arc::new(rule), is_constant: false }
    }

    /// `rate`, multiplied by `factor` after every so many steps. With 1 step, the decay is exponential.
    pub fn steps(rate: f64, factor: f64, every: u64) -> Self {
        Self::custom(move |t| {
            require_option(t.guard(), "the factor", factor, NOT_NEGATIVE);
            checked(t, rate) * t.fill_like(factor).pow(periods(t, every).floor())
        })
    }

    /// A straight line from `start` to `end`, which is reached after `steps` and then kept.
    pub fn linear(start: f64, end: f64, steps: u64) -> Self {
        Self::custom(move |t| checked(t, end) + (checked(t, start) - end) * (1.0 - periods(t, steps).minimum(1.0)))
    }

    /// Like [`linear`](Self::linear), along half a wave of the cosine.
    pub fn cosine(start: f64, end: f64, steps: u64) -> Self {
        Self::custom(move |t| {
            let wave = (periods(t, steps).minimum(1.0) * std::f64::consts::PI).cos();
            checked(t, end) + (checked(t, start) - end) * (wave + 1.0) * 0.5
        })
    }

    /// `rate / sqrt(1 + t / steps)`. After a warmup of as many steps, that is the transformer's.
    pub fn inverse_sqrt(rate: f64, steps: u64) -> Self {
        Self::custom(move |t| checked(t, rate) / (periods(t, steps) + 1.0).sqrt())
    }

    /// First rises evenly to the starting rate over so many steps, and then begins the schedule.
    pub fn warmup(self, steps: u64) -> Self {
        Self::custom(move |t| {
            let share = ((t + 1.0) / steps.max(1) as f64).minimum(1.0);
            self.at((t - steps as f64).maximum(0.0)) * share
        })
    }

    /// The rate after `t` steps, as an `f64` scalar, for an optimizer of your own.
    #[track_caller]
    pub fn at<'g>(&self, t: Var<'g>) -> Var<'g> {
        t.guard().here(|| (self.rule)(t.cast(DType::F64)).cast(DType::F64).reshaped(&[]))
    }

    /// The rate of this run, under a name such as `adam_0.rate`, where `kind` is `adam`. Unless the rate is constant,
    /// this also declares the state that counts the steps.
    pub(super) fn begin<'g>(&self, g: &'g Guard, kind: &str, parameters: &[Trainable<'_, 'g>]) -> Var<'g> {
        let mut taken = g.fill(Type::scalar(DType::I64), 0.0);
        if let Some(first) = parameters.first().filter(|_| !self.is_constant) {
            taken = first.counter(&format!("{kind}.schedule"), DType::I64);
            g.assign(taken, taken + 1.0);
        }
        g.layer(kind, None, || self.at(taken).named("rate"))
    }
}

//! Optimizers that change or measure the gradients, or divide the parameters into groups, and leave the step to
//! another.

use super::{NOT_NEGATIVE, Optimizer, Trainable, require_option};
use crate::erased::IteratorExt;
use crate::ir::{Guard, Type, Var};
use crate::tensor::DType;

/// The joint Euclidean norm of the gradients, unless there are none.
fn global_norm<'g>(parameters: &[Trainable<'_, 'g>]) -> Option<Var<'g>> {
    let any_f64 = parameters.iter().any(|parameter| parameter.value.dtype() == DType::F64);
    let dtype = if any_f64 { DType::F64 } else { DType::F32 };
    let squares = parameters.iter().map(|parameter| parameter.gradient.cast(dtype).pow(2.0).sum());
    squares.reduce(|a, b| a + b).map(Var::sqrt)
}

/// An optimizer whose gradients have a norm that can be fetched, from [`Optimizer::report_global_norm`].
#[derive(Clone, Debug)]
pub struct ReportGlobalNorm<O> {
    pub(super) inner: O,
    pub(super) name: String,
}

impl<O: Optimizer> Optimizer for ReportGlobalNorm<O> {
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
        global_norm(parameters).unwrap_or_else(|| g.fill(Type::scalar(DType::F32), 0.0)).named(&self.name);
        self.inner.update(g, parameters);
    }
}

/// An optimizer that sees clipped gradients, from [`Optimizer::clip_by_global_norm`].
#[derive(Clone, Debug)]
pub struct ClipByGlobalNorm<O> {
    pub(super) inner: O,
    pub(super) limit: f64,
}

impl<O: Optimizer> Optimizer for ClipByGlobalNorm<O> {
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
        require_option(g, "the greatest norm", self.limit, f64::from(f32::MIN_POSITIVE)..f64::INFINITY);
        let Some(norm) = global_norm(parameters) else { return };
        let dtype = norm.dtype();
        let scale = self.limit / norm.maximum(self.limit);
        let clipped = parameters
            .iter()
            .map(|&it| Trainable { gradient: (it.gradient.cast(dtype) * scale).cast(it.gradient.dtype()), ..it });
        self.inner.update(g, &clipped.collect_dyn::<Vec<_>>());
    }
}

/// An optimizer that sees penalised gradients, from [`Optimizer::l2_penalty`].
#[derive(Clone, Debug)]
pub struct L2Penalty<O> {
    pub(super) inner: O,
    pub(super) decay: f64,
}

impl<O: Optimizer> Optimizer for L2Penalty<O> {
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
        require_option(g, "the weight decay", self.decay, NOT_NEGATIVE);
        let penalised = parameters.iter().map(|&it| Trainable { gradient: it.gradient + it.value * self.decay, ..it });
        self.inner.update(g, &penalised.collect_dyn::<Vec<_>>());
    }
}

/// Two optimizers with their own parameters, from [`Optimizer::group`].
#[derive(Clone, Debug)]
pub struct Group<A, B> {
    pub(super) rest: A,
    pub(super) pattern: String,
    pub(super) own: B,
}

impl<A: Optimizer, B: Optimizer> Optimizer for Group<A, B> {
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
        if let Err(error) = g.with_interface(|interface| interface.require_match(&self.pattern)) {
            g.fail(error.context("group"));
        }
        let is_own = |it: &&Trainable<'_, 'g>| g.with_interface(|interface| interface.matches(&self.pattern, it.name));
        let (own, rest): (Vec<_>, Vec<_>) = parameters.iter().partition(is_own);
        self.rest.update(g, &rest);
        self.own.update(g, &own);
    }
}

//! Gradient accumulation.

use super::{Optimizer, Trainable};
use crate::erased::IteratorExt;
use crate::error::{ensure, error};
use crate::ir::Guard;
use crate::tensor::DType;

/// An optimizer that steps once in several runs, from [`Optimizer::accumulate`].
///
/// The weighted gradients of `W` so far are the state `W@accumulate.sum`. A schedule counts steps, not runs.
#[derive(Clone, Debug)]
pub struct Accumulate<O> {
    pub(super) inner: O,
    pub(super) runs: u64,
    pub(super) count: String,
}

impl<O: Optimizer> Optimizer for Accumulate<O> {
    fn update<'g>(&self, g: &'g Guard, parameters: &[Trainable<'_, 'g>]) {
        let count = g.var(&self.count);
        let count = count.compose("accumulate", &[], |ty| {
            ensure!(self.runs > 0, Config, "a step needs at least one run");
            ensure!(ty.count().is_one(), Type, "the count must be one number");
            match parameters.iter().find(|it| it.rows.is_some()) {
                Some(sparse) => Err(error!(Config, "`{}` is sparse, but accumulated gradients are dense", sparse.name)),
                None => Ok(count.reshaped(&[]).cast(DType::F64)),
            }
        });
        let Some(first) = parameters.first() else { return };
        let runs = first.counter("accumulate.runs", DType::I64);
        let counted = first.counter("accumulate.count", DType::F64);
        let is_last = (runs + 1.0).greater_equal(self.runs as f64);
        let total = counted + count;
        // The run that takes the step resets each sum to zero.
        let store = |so_far, new| g.assign(so_far, is_last.select(0.0, new));
        store(runs, runs + 1.0);
        store(counted, total);

        let mean = |&parameter: &Trainable<'_, 'g>| {
            let so_far = parameter.state("accumulate.sum");
            let [_, gradient] = parameter.widened();
            // The gradient of a mean over nothing may be NaN.
            let sum = so_far + count.equal(0.0).select(0.0, gradient * count.cast(gradient.dtype()));
            store(so_far, sum);
            (sum / total.equal(0.0).select(1.0, total).cast(sum.dtype())).cast(parameter.value.dtype())
        };
        let means: Vec<_> = parameters.iter().map(|it| Trainable { gradient: mean(it), ..*it }).collect_dyn();
        g.only_if(is_last, || self.inner.update(g, &means));
    }
}

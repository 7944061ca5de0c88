//! Running a segment: its size checks, its precomputed values, and its main plan.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use crate::cancel::{CancelToken, check_cancelled};
use crate::error::Result;
use crate::exec::compile::{Precomputed, Segment, WeightSource};
use crate::exec::cpu::{Argument, CpuBackend, MemoryBudget, PlanRun, PlanState};
use crate::exec::request::Bindings;
use crate::exec::scope::VersionedTensor;
use crate::tensor::Tensor;
use crate::unique::unique;

/// What the segments of one compiled program keep from run to run, by their indices.
#[derive(Default)]
pub(crate) struct SegmentCaches(Vec<Option<SegmentCache>>);

/// The frames and precomputed values that one segment keeps between runs.
struct SegmentCache {
    /// For each precompute plan, and then for the main plan.
    plan_states: Vec<PlanState>,
    /// The latest results of each precompute plan that has run.
    precomputed: Vec<Arc<Precomputed>>,
    /// If the segment ends the body of a host loop, the stacks of that loop's latest run.
    stacks: Vec<Tensor>,
}

impl SegmentCaches {
    fn of(&mut self, segment: &Segment, backend: &CpuBackend) -> &mut SegmentCache {
        if self.0.len() <= segment.index {
            self.0.resize_with(segment.index + 1, || None);
        }
        self.0[segment.index].get_or_insert_with(|| SegmentCache {
            plan_states: segment.plans().map(|plan| backend.state_for(plan)).collect(),
            precomputed: Vec::new(),
            stacks: Vec::new(),
        })
    }
}

/// All that one run works with.
pub(crate) struct RunContext<'a, 'b> {
    pub(crate) backend: &'a mut CpuBackend,
    pub(crate) caches: &'a mut SegmentCaches,
    pub(crate) bindings: Bindings<'b>,
    /// The memory that this run may still allocate.
    pub(crate) budget: MemoryBudget,
    /// A number that no other run has.
    pub(crate) run_id: u64,
    pub(crate) cancel: Option<&'a CancelToken>,
}

impl<'a, 'b> RunContext<'a, 'b> {
    pub(crate) fn new(
        backend: &'a mut CpuBackend,
        caches: &'a mut SegmentCaches,
        bindings: Bindings<'b>,
        cancel: Option<&'a CancelToken>,
    ) -> Self {
        Self { budget: backend.full_budget(), backend, caches, bindings, run_id: unique(), cancel }
    }

    /// The latest stacks of the loop whose body ends with `segment`. Its next run reuses the memory of those that no one
    /// else holds, since fresh pages would cost more than most rounds do.
    pub(super) fn latest_stacks(&mut self, segment: &Segment) -> &mut Vec<Tensor> {
        &mut self.caches.of(segment, self.backend).stacks
    }

    /// Runs a segment that writes no state, on all its parameters.
    pub(crate) fn run_segment(
        &mut self,
        segment: &Segment,
        params: &[&VersionedTensor],
    ) -> Result<Vec<VersionedTensor>> {
        self.prepare_segment(segment, &|index| params[index])?;
        let arguments = params.iter().enumerate().map(|(index, param)| Argument::read(index, &param.tensor));
        let mut results = Vec::new();
        self.run_prepared_segment(segment, arguments, &mut results)?;
        Ok(results.into_iter().map(VersionedTensor::new).collect())
    }

    /// Checks a segment's sizes, and runs those of its precompute plans whose sources have changed.
    ///
    /// `param` gives a parameter by its index. It is asked only for those that stay the same over many calls.
    pub(super) fn prepare_segment<'p>(
        &mut self,
        segment: &Segment,
        param: &dyn Fn(usize) -> &'p VersionedTensor,
    ) -> Result<()> {
        segment.checks.iter().try_for_each(|check| check.run(&self.bindings))?;
        let SegmentCache { plan_states, precomputed, .. } = self.caches.of(segment, self.backend);
        for (index, (precompute, state)) in segment.precompute_plans.iter().zip(plan_states).enumerate() {
            // The results of earlier precompute plans are numbered after the segment's own parameters.
            let source = |number: usize| match number.checked_sub(segment.param_count) {
                Some(result) => results_of(&precomputed[..index]).nth(result).expect("an earlier plan has given it"),
                None => param(number),
            };
            let this_run = precompute.shared_results.is_none().then_some(self.run_id);
            let versions = precompute.sources.iter().map(|&number| source(number).version).chain(this_run);
            let is_current = |known: &Arc<Precomputed>| known.versions.iter().copied().eq(versions.clone());
            if precomputed.get(index).is_some_and(is_current) {
                continue;
            }

            // The lock is held while the plan runs, so that other threads wait for these results and do not repeat it.
            let shared = precompute.shared_results.as_ref();
            let mut shared = shared.map(|shared| lock_unless_cancelled(shared, self.cancel)).transpose()?;
            let current = match shared.as_deref().and_then(Option::as_ref).filter(|known| is_current(known)) {
                Some(known) => Arc::clone(known),
                None => {
                    let budget = self.budget.after(precompute.weights.iter().map(|it| it.packing.bytes()).sum())?;
                    let mut weights = Vec::new();
                    for weight in &precompute.weights {
                        check_cancelled(self.cancel)?;
                        let stored = match &weight.source {
                            WeightSource::Param(number) => &source(*number).tensor,
                            WeightSource::Constant(tensor) => tensor,
                        };
                        let part = weight.part.map(|[index, count]| stored.equal_part(index, count));
                        weights.push(part.as_ref().unwrap_or(stored).prepacked(self.backend.isa(), &weight.packing)?);
                    }
                    let plan = &precompute.plan;
                    let run = PlanRun { plan, state, bindings: &self.bindings, budget, cancel: self.cancel };
                    let sources = precompute.sources.iter().map(|&number| (number, &source(number).tensor));
                    let arguments = sources.chain((plan.param_count - weights.len()..).zip(&weights));
                    let mut computed = Vec::new();
                    self.backend.run(
                        run,
                        arguments.map(|(number, tensor)| Argument::read(number, tensor)),
                        &mut computed,
                    )?;
                    let results = weights.into_iter().chain(computed).map(VersionedTensor::new).collect();
                    Arc::new(Precomputed { versions: versions.collect(), results })
                }
            };
            if let Some(shared) = &mut shared {
                **shared = Some(Arc::clone(&current));
            }
            precomputed.truncate(index);
            precomputed.push(current);
        }
        Ok(())
    }

    /// Runs the main plan of a segment that has just been prepared. `results` is as for [`CpuBackend::run`].
    pub(super) fn run_prepared_segment<'p>(
        &mut self,
        segment: &Segment,
        arguments: impl Iterator<Item = Argument<'p>>,
        results: &mut Vec<Tensor>,
    ) -> Result<()> {
        let SegmentCache { plan_states, precomputed, .. } = self.caches.of(segment, self.backend);
        let numbered = (segment.param_count..).zip(results_of(precomputed));
        let precomputed = numbered.map(|(number, value)| Argument::read(number, &value.tensor));
        // The cast shortens the lifetime of each argument to that of the precomputed ones.
        let arguments = arguments.map(|argument| argument as Argument<'_>).chain(precomputed);
        let state = &mut plan_states[segment.precompute_plans.len()];
        let run = PlanRun {
            plan: &segment.main_plan,
            state,
            bindings: &self.bindings,
            budget: self.budget,
            cancel: self.cancel,
        };
        self.backend.run(run, arguments, results)
    }
}

fn results_of(precomputed: &[Arc<Precomputed>]) -> impl Iterator<Item = &VersionedTensor> {
    precomputed.iter().flat_map(|precomputed| &precomputed.results)
}

/// Waits for a lock that another caller may hold for a long time, but not beyond the cancellation of this run.
fn lock_unless_cancelled<'m, T>(mutex: &'m Mutex<T>, cancel: Option<&CancelToken>) -> Result<MutexGuard<'m, T>> {
    const POLLING_INTERVAL: Duration = Duration::from_micros(100);

    if cancel.is_none() {
        return Ok(mutex.lock().unwrap_or_else(PoisonError::into_inner));
    }
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Ok(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => check_cancelled(cancel)?,
        }
        std::thread::sleep(POLLING_INTERVAL);
    }
}

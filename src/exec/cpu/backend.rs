//! The threads and working memory that run plans.

use std::time::Duration;

use rillgraph_kernels::{FlushDenormals, Isa, RowIndices, reduce_into};
use smallvec::SmallVec;

use super::arena::Arena;
use super::budget::MemoryBudget;
use super::dispatch::run_call;
use super::frame::Frame;
use super::invocation::{Cooperation, Invocation};
use super::pages::PagedCache;
use super::part::Part;
use super::raw_buffer::RawBuffer;
use super::recorder::Recorder;
use super::rollback::{Cancellation, Rollback};
use super::scan::{self, ScanStates};
use super::scheduler::{BoundPlan, Scheduler};
use super::tasks::Thresholds;
use super::thread_state::ThreadState;
use crate::cancel::{CancelToken, check_cancelled};
use crate::error::{ErrorKind, Result, ensure};
use crate::exec::compile::{Plan, ResultTarget, element_kind, reduce_op};
use crate::exec::request::Bindings;
use crate::exec::settings::{MAX_THREADS, Settings};
use crate::ir::Type;
use crate::ir::ops::Reduction;
use crate::tensor::Tensor;

/// Runs plans. All plans of an executor share its threads and its arena.
pub(crate) struct CpuBackend {
    isa: Isa,
    /// The most threads that a run uses.
    thread_count: usize,
    is_simulated: bool,
    thresholds: Thresholds,
    memory_limit: usize,
    checks_arena: bool,
    /// Started by the first run that is large enough for threads.
    scheduler: Option<Scheduler>,
    /// The state of the caller's thread, followed by that of the scheduler's threads.
    threads: Vec<ThreadState>,
    arena: Arena,
    /// The memory of the parameters and results of the plan that is running. These lists are kept here so that a run
    /// does not allocate them.
    params: Vec<RawBuffer>,
    results: Vec<RawBuffer>,
    rollback: Rollback,
    /// The caches of each sequence, which streams lend for a run.
    pub(crate) caches: Vec<Vec<PagedCache>>,
    /// Results of the latest run that no one needs any more. The next one reuses those of the right shape.
    pub(crate) spare_results: Vec<Tensor>,
}

/// What a backend keeps for one plan from run to run, so that a run does not allocate it.
pub(crate) struct PlanState {
    frame: Frame,
    scans: ScanStates,
}

/// One run of a plan, apart from its arguments.
pub(crate) struct PlanRun<'a> {
    pub(crate) plan: &'a Plan,
    /// This must come from [`CpuBackend::state_for`], for the same backend and plan.
    pub(crate) state: &'a mut PlanState,
    pub(crate) bindings: &'a Bindings<'a>,
    pub(crate) budget: MemoryBudget,
    pub(crate) cancel: Option<&'a CancelToken>,
}

/// One parameter of a plan.
pub(crate) struct Argument<'a> {
    param: usize,
    tensor: Borrowed<'a>,
}

enum Borrowed<'a> {
    Shared(&'a Tensor),
    Exclusive(&'a mut Tensor),
}

impl<'a> Argument<'a> {
    /// A tensor that the plan only reads, as its parameter with this index.
    pub(crate) fn read(param: usize, tensor: &'a Tensor) -> Self {
        Self { param, tensor: Borrowed::Shared(tensor) }
    }

    /// State that the plan overwrites with one of its results.
    pub(crate) fn update(param: usize, tensor: &'a mut Tensor) -> Self {
        Self { param, tensor: Borrowed::Exclusive(tensor) }
    }
}

impl CpuBackend {
    /// A backend that has not started any thread yet, or an error if the settings are invalid.
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let isa = settings.isa.clone()?;
        let threads = settings.threads;
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            Config,
            "the thread count must be 1 to {MAX_THREADS}, not {threads}"
        );
        // Threads beyond the cores would only take turns, and each would wait for the others' turns at every barrier.
        let is_unlimited = settings.is_stressed || settings.is_simulated;
        Ok(Self {
            isa,
            thread_count: if is_unlimited { threads } else { threads.min(settings.cores) },
            is_simulated: settings.is_simulated,
            thresholds: if settings.is_stressed { Thresholds::LOWEST } else { Thresholds::DEFAULT },
            memory_limit: settings.memory_limit,
            checks_arena: settings.is_stressed,
            scheduler: None,
            threads: vec![ThreadState::new(isa, None)],
            arena: Arena::default(),
            params: Vec::new(),
            results: Vec::new(),
            rollback: Rollback::default(),
            caches: Vec::new(),
            spare_results: Vec::new(),
        })
    }

    pub(crate) fn isa(&self) -> Isa {
        self.isa
    }

    /// The budget that a run starts with.
    pub(crate) fn full_budget(&self) -> MemoryBudget {
        MemoryBudget::new(self.memory_limit)
    }

    pub(crate) fn state_for(&self, plan: &Plan) -> PlanState {
        PlanState { frame: Frame::new(plan, self.checks_arena), scans: ScanStates::new(plan, self.thread_count) }
    }

    /// Runs a plan, and gives those of its results that are new tensors in `results`. The arguments must include every
    /// parameter that the plan reads.
    ///
    /// If `results` is not empty, this must be a repetition of the latest run with this state: the sizes must be the
    /// same, and `results` must have tensors of the types that it gave, whose memory is then reused.
    pub(crate) fn run<'a>(
        &mut self,
        run: PlanRun<'_>,
        arguments: impl Iterator<Item = Argument<'a>>,
        results: &mut Vec<Tensor>,
    ) -> Result<()> {
        self.params.clear();
        self.params.resize(run.plan.param_count, RawBuffer::EMPTY);
        arguments.for_each(|Argument { param, tensor }| match tensor {
            // Weights that only their prepacked form stands for would be unpacked to be read.
            Borrowed::Shared(_) if !run.plan.reads_param[param] => {}
            Borrowed::Shared(tensor) => self.params[param] = RawBuffer::read_only(tensor.as_bytes()),
            Borrowed::Exclusive(tensor) => self.params[param] = RawBuffer::writable(tensor.bytes_mut()),
        });
        // The arguments stay borrowed for `'a`, which outlasts this call.
        self.run_on_params(run, results)
    }

    /// The rest of [`run`](Self::run), once `self.params` has the memory of the arguments.
    fn run_on_params(&mut self, run: PlanRun<'_>, new_results: &mut Vec<Tensor>) -> Result<()> {
        let PlanRun { plan, state: PlanState { frame, scans }, bindings, budget, cancel } = run;
        // Each round of a host loop comes here, even if its plan has no calls.
        check_cancelled(cancel)?;
        let budget = if new_results.is_empty() {
            let budget = budget.after(new_result_bytes(plan, bindings))?;
            new_results.reserve(plan.new_result_types.len());
            for ty in &plan.new_result_types {
                new_results.push(self.new_result(ty, bindings)?.with_levels(bindings.levels(ty)));
            }
            frame.start_run(plan, bindings)?;
            budget
        } else {
            budget.after(new_results.iter().map(|tensor| tensor.as_bytes().len()).sum())?
        };
        let mut unbound = new_results.iter_mut();
        self.results.clear();
        self.results.extend(plan.targets.iter().map(|target| match *target {
            ResultTarget::Overwrite(param) | ResultTarget::Scattered(param) => self.params[param],
            _ => unbound.next().map_or(RawBuffer::EMPTY, |tensor| RawBuffer::writable(tensor.bytes_mut())),
        }));

        frame.budget = budget.after(frame.arena_bytes())?;
        frame.bind(plan, self.arena.reserve(frame.arena_bytes())?, &self.params, &self.results);
        frame.undo_log.clear();
        let mut cancellation = Cancellation::default();
        if cancel.is_some() {
            // SAFETY: the frame has just been bound to memory that is borrowed for this call, and no call has begun.
            cancellation = Cancellation { token: cancel, calls: unsafe { self.rollback.save(plan, frame) } };
        }
        let caches = std::mem::take(&mut self.caches);
        let bound = BoundPlan { plan, frame, scans, caches: &caches, cancellation };
        // SAFETY: the frame has just been bound to our arena, which only the plan's calls use.
        let outcome = unsafe { frame.with_arena_check(plan, || self.run_calls(bound)) };
        self.caches = caches;
        if outcome.is_err() {
            // SAFETY: the state that was logged or saved in this run is still borrowed, and all calls have ended.
            unsafe {
                frame.undo_log.undo();
                if cancel.is_some() {
                    self.rollback.restore();
                }
            }
        }
        outcome
    }

    /// Memory for a result. Kernels write all of it, so it need not be zero.
    fn new_result(&mut self, ty: &Type, bindings: &Bindings<'_>) -> Result<Tensor> {
        let fits = |spare: &Tensor| {
            spare.dtype() == ty.dtype()
                && spare.shape().iter().copied().eq(ty.shape().iter().map(|it| bindings.size(it)))
        };
        match self.spare_results.iter().position(fits) {
            Some(index) => Ok(self.spare_results.swap_remove(index)),
            None => zeros(ty, bindings),
        }
    }

    fn run_calls(&mut self, bound: BoundPlan<'_>) -> Result<()> {
        let BoundPlan { plan, frame, scans, caches, cancellation } = bound;
        let threads = self.thresholds.threads_for(plan, frame, self.thread_count);
        if threads > 1 {
            // New threads inherit the floating-point mode, so they are started before denormals are flushed.
            let scheduler = self.scheduler.take().map_or_else(|| self.start_scheduler(), Ok)?;
            let _mode = FlushDenormals::enter();
            return self.scheduler.insert(scheduler).run(bound, &mut self.threads[..threads]);
        }
        let _mode = FlushDenormals::enter();
        for (index, call) in plan.calls.iter().enumerate() {
            let cancel = cancellation.during(index);
            check_cancelled(cancel)?;
            let invocation = Invocation {
                plan,
                frame,
                call,
                caches,
                row_indices: RowIndices::default(),
                part: Part::WHOLE,
                cancel,
                cooperation: Cooperation::None,
            };
            run_call(&invocation, scans, &mut self.threads[0])?;
        }
        Ok(())
    }

    fn start_scheduler(&mut self) -> Result<Scheduler> {
        let scheduler = Scheduler::new(self.thread_count, self.thresholds, self.is_simulated)?;
        let recorder = self.threads[0].recorder.as_ref().map(Recorder::for_new_thread);
        self.threads.resize_with(self.thread_count, || ThreadState::new(self.isa, recorder.clone()));
        Ok(scheduler)
    }

    /// Combines each element of `totals` with that of `terms`, which has the same type.
    pub(crate) fn reduce_into(&self, reduction: Reduction, terms: &Tensor, totals: &mut Tensor) {
        let _mode = FlushDenormals::enter();
        reduce_into(self.isa, reduce_op(reduction), element_kind(terms.dtype()), terms.as_bytes(), totals.bytes_mut());
    }

    /// For each stage that has been simulated since the last call, the time of each thread's tasks.
    pub(crate) fn take_simulated_times(&mut self) -> Vec<Vec<Duration>> {
        self.scheduler.as_mut().map(|scheduler| std::mem::take(&mut scheduler.simulated_times)).unwrap_or_default()
    }

    /// Has every thread time its kernel calls from now on.
    pub(crate) fn start_recording(&mut self) {
        let recorder = Recorder::new();
        self.threads.iter_mut().for_each(|thread| thread.recorder = Some(recorder.clone()));
    }

    /// Stops timing kernel calls, and returns what each thread has recorded.
    pub(crate) fn stop_recording(&mut self) -> Vec<Recorder> {
        self.threads.iter_mut().filter_map(|thread| thread.recorder.take()).collect()
    }
}

/// A tensor of zeros with the dtype and shape of `ty`, but without its levels.
pub(crate) fn zeros(ty: &Type, bindings: &Bindings<'_>) -> Result<Tensor> {
    let shape: SmallVec<[usize; 4]> = ty.shape().iter().map(|dim| bindings.size(dim)).collect();
    Tensor::zeros(ty.dtype(), shape).map_err(|error| error.with_kind(ErrorKind::Memory))
}

/// The bytes of the new tensors that a run of `plan` returns.
pub(crate) fn new_result_bytes(plan: &Plan, bindings: &Bindings<'_>) -> usize {
    let bytes =
        |ty: &Type| ty.shape().iter().map(|dim| bindings.size(dim)).fold(ty.dtype().size(), usize::saturating_mul);
    plan.new_result_types.iter().map(bytes).fold(0, usize::saturating_add)
}

/// The bytes that a run of `plan` needs for its intermediate values.
pub(crate) fn working_bytes(plan: &Plan, bindings: &Bindings<'_>) -> Result<usize> {
    let mut frame = Frame::new(plan, false);
    frame.start_run(plan, bindings)?;
    Ok(frame.arena_bytes().saturating_add(scan::working_bytes(plan, &frame)))
}

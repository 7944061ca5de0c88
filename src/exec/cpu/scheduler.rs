//! Spreading the kernel calls of a run over threads.
//!
//! The pool is entered once for each run. Every thread then goes through the stages: it waits until the stage before
//! has ended, runs the tasks that were assigned to it, and steals any that their thread has not begun. The caller is
//! thread 0, so a run makes progress while the others are still waking.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rillgraph_kernels::{FlushDenormals, RowIndices};

use super::dispatch::run_call;
use super::frame::Frame;
use super::invocation::Invocation;
use super::load_balancer::LoadBalancer;
use super::part::Part;
use super::rollback::Cancellation;
use super::scan::ScanStates;
use super::thread_state::ThreadState;
use crate::cancel::check_cancelled;
use crate::error::{Error, Result, error};
use crate::exec::compile::{Kernel, KernelCall, Plan};

/// How much work makes it worth using another thread, in the units of a call's cost.
#[derive(Clone, Copy, Debug)]
pub(super) struct Thresholds {
    /// The smallest run that is worth waking the threads for.
    run: usize,
    /// The smallest task that is worth handing to a thread that is awake.
    task: usize,
}

impl Thresholds {
    /// About 100 µs for a run, and 5 µs for a task.
    pub(super) const DEFAULT: Thresholds = Thresholds { run: 8_000_000, task: 400_000 };
    /// Splits all work, so that small tests exercise the threads.
    pub(super) const LOWEST: Thresholds = Thresholds { run: 0, task: 1 };

    pub(super) fn is_worth_threads(self, plan: &Plan, frame: &Frame) -> bool {
        total_cost(frame, &plan.calls) >= self.run
    }
}

fn total_cost<'a>(frame: &Frame, calls: impl IntoIterator<Item = &'a KernelCall>) -> usize {
    calls.into_iter().map(|call| frame[call.cost]).fold(0, usize::saturating_add)
}

/// A pool that makes `threads` threads together with the caller's. There must be at least two.
pub(crate) fn thread_pool(threads: usize) -> Result<rayon::ThreadPool> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads - 1);
    let pool = builder.thread_name(|index| format!("rillgraph-{}", index + 1)).build();
    pool.map_err(|why| error!(Config, "cannot start {threads} threads: {why}"))
}

/// A thread pool, and the list of tasks that each run fills in.
pub(super) struct Scheduler {
    pool: rayon::ThreadPool,
    thresholds: Thresholds,
    balancer: LoadBalancer,
    tasks: Vec<Task>,
    stages: Vec<Stage>,
    /// For each thread, the cost that has been assigned to it in the stage that is being filled.
    loads: Vec<usize>,
}

/// One part of a kernel call.
struct Task {
    call: usize,
    part: Part,
    /// The thread that runs it, unless another is idle and steals it.
    thread: usize,
    is_claimed: AtomicBool,
}

struct Stage {
    tasks: Range<usize>,
    /// Whether it is large enough for threads other than the caller's to take part.
    is_parallel: bool,
}

impl Scheduler {
    pub(super) fn new(threads: usize, thresholds: Thresholds) -> Result<Self> {
        Ok(Self {
            pool: thread_pool(threads)?,
            thresholds,
            balancer: LoadBalancer::new(threads),
            tasks: Vec::new(),
            stages: Vec::new(),
            loads: vec![0; threads],
        })
    }

    fn thread_count(&self) -> usize {
        self.loads.len()
    }

    /// Runs the calls of a plan whose frame is bound. `threads` has the state of each thread, the caller's first.
    pub(super) fn run(
        &mut self,
        plan: &Plan,
        frame: &Frame,
        scans: &ScanStates,
        cancellation: Cancellation<'_>,
        threads: &mut [ThreadState],
    ) -> Result<()> {
        self.tasks.clear();
        self.tasks.reserve(plan.calls.len() * self.thread_count());
        self.stages.clear();
        for calls in &plan.stages {
            self.add_stage(plan, frame, calls.clone());
        }

        let (caller, helpers) = threads.split_first_mut().expect("the caller's thread has a state");
        let progress = Progress {
            scheduler: self,
            plan,
            frame,
            scans,
            cancellation,
            finished_tasks: AtomicUsize::new(0),
            running_helpers: AtomicUsize::new(helpers.len()),
            stop_after: AtomicUsize::new(usize::MAX),
            failure: Mutex::new(None),
        };
        self.pool.in_place_scope(|scope| {
            for (thread, state) in (1..).zip(helpers) {
                let progress = &progress;
                scope.spawn(move |_| {
                    let _mode = FlushDenormals::enter();
                    progress.run_stages(thread, state);
                    progress.running_helpers.fetch_sub(1, Release);
                });
            }
            progress.run_stages(0, caller);
            // The scope would wait for the helpers too, but it would sleep, and waking takes longer than spinning.
            wait_until(|| {
                progress.running_helpers.load(Acquire) == 0 || progress.stop_after.load(Relaxed) != usize::MAX
            });
        });
        let failure = progress.failure.into_inner().unwrap_or_else(PoisonError::into_inner);
        self.balancer.update(threads.iter_mut().map(|thread| std::mem::take(&mut thread.timing)));
        failure.map_or(Ok(()), |failure| Err(failure.error))
    }

    /// Splits the calls of a stage into tasks, and assigns each to the thread that has the least work so far.
    fn add_stage(&mut self, plan: &Plan, frame: &Frame, call_indices: Range<usize>) {
        let threads = self.thread_count();
        let first_task = self.tasks.len();
        let calls = &plan.calls[call_indices.clone()];
        let is_parallel = total_cost(frame, calls) >= 2 * self.thresholds.task;
        let is_scan = |call: &KernelCall| matches!(call.kernel, Kernel::Scan(_));
        let cost_of_scans = total_cost(frame, calls.iter().filter(|call| is_scan(call)));
        self.loads.fill(0);
        for (index, call) in call_indices.zip(calls) {
            let cost = frame[call.cost];
            // Splitting a scan by sequences leaves fewer rows in each of its matmuls, which makes them less efficient.
            // So the scans of one stage divide the threads between them, rather than each using all.
            let max_parts = match is_scan(call) {
                true => (threads as f64 * cost as f64 / cost_of_scans.max(1) as f64).round() as usize,
                false => threads,
            };
            let parts = if call.can_split { max_parts.min(cost / self.thresholds.task).max(1) } else { 1 };
            for part in 0..parts {
                let thread = if parts == threads {
                    // Each thread gets the same rows as in the call before, since it has those in its cache.
                    part
                } else if is_parallel {
                    (0..threads).min_by_key(|&thread| self.loads[thread]).unwrap_or(0)
                } else {
                    0
                };
                self.loads[thread] = self.loads[thread].saturating_add(cost / parts);
                let part = self.balancer.part(part, parts);
                self.tasks.push(Task { call: index, part, thread, is_claimed: AtomicBool::new(false) });
            }
        }
        self.stages.push(Stage { tasks: first_task..self.tasks.len(), is_parallel });
    }
}

/// What the threads share while they run one plan.
struct Progress<'a> {
    scheduler: &'a Scheduler,
    plan: &'a Plan,
    frame: &'a Frame,
    scans: &'a ScanStates,
    /// A task that is cancelled fails like any other, so no later stage begins.
    cancellation: Cancellation<'a>,
    /// This is the barrier between stages: one begins when all the tasks before it have finished.
    finished_tasks: AtomicUsize,
    /// How many threads, other than the caller's, have not yet been through all stages.
    running_helpers: AtomicUsize,
    /// The index of the earliest task that has failed. No later stage begins.
    stop_after: AtomicUsize,
    /// The failure of the earliest task is kept, so that the error does not depend on timing.
    failure: Mutex<Option<TaskFailure>>,
}

struct TaskFailure {
    task: usize,
    error: Error,
}

impl Progress<'_> {
    fn run_stages(&self, thread: usize, state: &mut ThreadState) {
        let _guard = StopOnPanic(&self.stop_after);
        for Stage { tasks, is_parallel } in
            self.scheduler.stages.iter().filter(|stage| stage.is_parallel || thread == 0)
        {
            let is_stopped = || self.stop_after.load(Relaxed) < tasks.start;
            wait_until(|| self.finished_tasks.load(Acquire) >= tasks.start || is_stopped());
            if is_stopped() {
                return;
            }
            let own = tasks.clone().filter(|&task| self.scheduler.tasks[task].thread == thread);
            let stolen = tasks.clone().rev().filter(|_| *is_parallel);
            for task in own.chain(stolen) {
                self.run_unless_claimed(task, thread, state);
            }
        }
    }

    fn run_unless_claimed(&self, index: usize, thread: usize, state: &mut ThreadState) {
        let Self { scheduler, plan, frame, scans, .. } = *self;
        let task = &scheduler.tasks[index];
        // The load comes first because it does not take the cache line from the other threads.
        if task.is_claimed.load(Relaxed) || task.is_claimed.swap(true, Relaxed) {
            return;
        }
        let part = task.part;
        let call = &plan.calls[task.call];
        let started = Instant::now();
        let cancel = self.cancellation.during(task.call);
        let invocation = Invocation { plan, frame, call, row_indices: RowIndices::default(), part, cancel };
        let outcome = check_cancelled(cancel).and_then(|()| run_call(&invocation, scans, state));
        if outcome.is_ok() && task.thread == thread && part.count == scheduler.thread_count() {
            state.timing.add(frame[call.cost] as f64 * (part.end - part.start), started.elapsed());
        }
        if let Err(error) = outcome {
            self.stop_after.fetch_min(index, Relaxed);
            let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
            if failure.as_ref().is_none_or(|earliest| index < earliest.task) {
                *failure = Some(TaskFailure { task: index, error });
            }
        }
        self.finished_tasks.fetch_add(1, Release);
    }
}

/// If its thread panics, keeps the other threads from waiting for a task that will never finish.
struct StopOnPanic<'a>(&'a AtomicUsize);

impl Drop for StopOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.store(0, Relaxed);
        }
    }
}

/// Waits by spinning for some microseconds, then by yielding for some milliseconds, and then by sleeping.
fn wait_until(is_ready: impl Fn() -> bool) {
    for round in (0usize..).take_while(|_| !is_ready()) {
        match round {
            0..500 => std::hint::spin_loop(),
            500..20_000 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}

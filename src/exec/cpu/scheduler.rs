//! Running the tasks of a plan on several threads.
//!
//! The pool is entered once for each run. Every thread then goes through the stages: it runs the tasks of its own queue,
//! and while it waits for the stage to end it steals those that other threads have not begun. The caller is thread 0, so
//! a run makes progress while the others are still waking.
//!
//! A stage costs each thread one write to a shared counter. Threads wait on another word, which is written only once
//! for each stage.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rillgraph_kernels::{FlushDenormals, RowIndices};

use super::arena::Arena;
use super::dispatch::run_call;
use super::frame::Frame;
use super::invocation::{Cooperation, Invocation};
use super::pages::PagedCache;
use super::raw_buffer::RawBuffer;
use super::rollback::Cancellation;
use super::scan::ScanStates;
use super::tasks::{Task, TaskKind, Tasks, Thresholds};
use super::team::OnDrop;
use super::thread_state::ThreadState;
use super::wait::{Padded, wait_until};
use crate::cancel::check_cancelled;
use crate::error::{Error, Result, error};
use crate::exec::compile::Plan;

/// The number of the open stage once a run has failed.
const STOPPED: usize = usize::MAX;

/// A pool that makes `threads` threads together with the caller's. There must be at least two.
pub(crate) fn thread_pool(threads: usize) -> Result<rayon::ThreadPool> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads - 1);
    let pool = builder.thread_name(|index| format!("rillgraph-{}", index + 1)).build();
    pool.map_err(|why| error!(Config, "cannot start {threads} threads: {why}"))
}

/// A plan whose frame is bound, with all else that its calls need.
#[derive(Clone, Copy)]
pub(super) struct BoundPlan<'a> {
    pub(super) plan: &'a Plan,
    pub(super) frame: &'a Frame,
    pub(super) scans: &'a ScanStates,
    pub(super) caches: &'a [Vec<PagedCache>],
    /// A task that is cancelled fails like any other, so no later stage begins.
    pub(super) cancellation: Cancellation<'a>,
}

/// A thread pool, and the tasks that each run fills in.
pub(super) struct Scheduler {
    /// There is none if the threads are only simulated.
    pool: Option<rayon::ThreadPool>,
    tasks: Tasks,
    /// The right operands that several parts of a matmul share.
    packed: Arena,
    /// For each stage that has been simulated, the time of each thread's tasks.
    pub(super) simulated_times: Vec<Vec<Duration>>,
}

impl Scheduler {
    pub(super) fn new(max_threads: usize, thresholds: Thresholds, is_simulated: bool) -> Result<Self> {
        Ok(Self {
            pool: if is_simulated { None } else { Some(thread_pool(max_threads)?) },
            tasks: Tasks::new(max_threads, thresholds),
            packed: Arena::default(),
            simulated_times: Vec::new(),
        })
    }

    /// Runs the calls of a plan. `threads` has the state of each thread that is to take part, the caller's first.
    pub(super) fn run(&mut self, bound: BoundPlan<'_>, threads: &mut [ThreadState]) -> Result<()> {
        self.tasks.cut(bound.plan, bound.frame, threads.len());
        let progress = Progress {
            tasks: &self.tasks,
            thread_count: threads.len(),
            bound,
            packed: self.packed.reserve(self.tasks.packed_bytes)?,
            finished_tasks: Padded::default(),
            open_stage: Padded::default(),
            running_helpers: AtomicUsize::new(threads.len() - 1),
            failure: Mutex::new(None),
        };
        let (caller, helpers) = threads.split_first_mut().expect("the caller's thread has a state");
        match &self.pool {
            Some(pool) => pool.in_place_scope(|scope| {
                for (thread, state) in (1..).zip(helpers) {
                    let progress = &progress;
                    scope.spawn(move |_| {
                        let _mode = FlushDenormals::enter();
                        let _leave = OnDrop(|| _ = progress.running_helpers.fetch_sub(1, Release));
                        progress.run_stages(thread, state);
                    });
                }
                progress.run_stages(0, caller);
                // The scope would wait for the helpers too, but it would sleep, and waking takes longer than spinning.
                wait_until(|| progress.running_helpers.load(Acquire) == 0);
            }),
            None => progress.simulate(caller, &mut self.simulated_times),
        }
        let failure = progress.failure.into_inner().unwrap_or_else(PoisonError::into_inner);
        self.tasks.balancer.update(threads.iter_mut().map(|thread| std::mem::take(&mut thread.timing)));
        failure.map_or(Ok(()), |failure| Err(failure.error))
    }
}

/// What the threads share while they run one plan.
struct Progress<'a> {
    tasks: &'a Tasks,
    thread_count: usize,
    bound: BoundPlan<'a>,
    packed: RawBuffer,
    finished_tasks: Padded<AtomicUsize>,
    /// The stage whose tasks may run. The thread that finishes the last of them opens the next.
    open_stage: Padded<AtomicUsize>,
    /// How many threads, other than the caller's, have not yet been through all stages.
    running_helpers: AtomicUsize,
    /// The failure of the earliest part of the earliest call is kept, so that the error does not depend on timing.
    failure: Mutex<Option<TaskFailure>>,
}

struct TaskFailure {
    call_and_part: (usize, usize),
    error: Error,
}

impl Progress<'_> {
    fn run_stages(&self, thread: usize, state: &mut ThreadState) {
        // Without this, the other threads would wait for a task that will never finish.
        let _stop_on_panic = OnDrop(|| {
            if std::thread::panicking() {
                self.open_stage.store(STOPPED, Release);
            }
        });
        let mut stage = self.open_stage.load(Acquire);
        while let Some(own) = self.tasks.stages.get(stage) {
            self.run_queue(thread, stage, thread, state);
            // Another thread's queue is looked at only while there is nothing else to do.
            let others = if own.is_parallel { 1..self.thread_count } else { 0..0 };
            for victim in others.take_while(|_| self.open_stage.load(Relaxed) == stage) {
                self.run_queue((thread + victim) % self.thread_count, stage, thread, state);
            }
            let finished = stage;
            wait_until(|| {
                stage = self.open_stage.load(Acquire);
                stage != finished
            });
        }
    }

    /// Runs the tasks that a queue has left in the open stage, and opens the next stage if they were the last.
    fn run_queue(&self, owner: usize, stage: usize, thread: usize, state: &mut ThreadState) {
        let queue = &self.tasks.queues[owner];
        let after = |next: usize| queue.tasks.get(next).filter(|task| task.stage == stage).map(|_| next + 1);
        let mut count = 0;
        while let Ok(index) = queue.next.fetch_update(Relaxed, Relaxed, after) {
            let task = &queue.tasks[index];
            let is_comparable =
                owner == thread && task.part.count == self.thread_count && matches!(task.kind, TaskKind::Alone);
            let started = is_comparable.then(Instant::now);
            self.run_task(task, state);
            if let Some(started) = started {
                let cost = self.bound.frame[self.bound.plan.calls[task.call].cost];
                state.timing.add(cost as f64 * (task.part.end - task.part.start), started.elapsed());
            }
            count += 1;
        }
        if count > 0 && self.finished_tasks.fetch_add(count, AcqRel) + count == self.tasks.stages[stage].end {
            self.open_stage.fetch_max(if self.has_failed() { STOPPED } else { stage + 1 }, Release);
        }
    }

    fn has_failed(&self) -> bool {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).is_some()
    }

    fn run_task(&self, task: &Task, state: &mut ThreadState) {
        let BoundPlan { plan, frame, scans, caches, cancellation } = self.bound;
        let run = |cooperation: Cooperation<'_>, state: &mut ThreadState| {
            let (call, cancel) = (&plan.calls[task.call], cancellation.during(task.call));
            check_cancelled(cancel)?;
            let invocation = Invocation {
                plan,
                frame,
                call,
                caches,
                row_indices: RowIndices::default(),
                part: task.part,
                cancel,
                cooperation,
            };
            run_call(&invocation, scans, state)
        };
        let outcome = match &task.kind {
            TaskKind::Alone => run(Cooperation::None, state),
            TaskKind::Pack(bytes) => run(Cooperation::PacksInto(&self.packed.slice(bytes.clone())), state),
            TaskKind::AfterPack(bytes) => run(Cooperation::Packed(&self.packed.slice(bytes.clone())), state),
            TaskKind::InTeam(team) => {
                let team = &self.tasks.teams[*team];
                team.join(state, |state| run(Cooperation::Leads(team), state)).unwrap_or(Ok(()))
            }
        };
        if let Err(error) = outcome {
            let call_and_part = (task.call, task.part.index);
            let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
            if failure.as_ref().is_none_or(|earliest| call_and_part < earliest.call_and_part) {
                *failure = Some(TaskFailure { call_and_part, error });
            }
        }
    }

    /// Runs all tasks on this thread, and adds to `times` what each thread would have spent in each stage.
    fn simulate(&self, state: &mut ThreadState, times: &mut Vec<Vec<Duration>>) {
        let mut queues: Vec<_> =
            self.tasks.queues[..self.thread_count].iter().map(|queue| queue.tasks.iter().peekable()).collect();
        for stage in (0..self.tasks.stages.len()).take_while(|_| !self.has_failed()) {
            let mut own_times = Vec::with_capacity(queues.len());
            for queue in &mut queues {
                let mut time = Duration::ZERO;
                while let Some(task) = queue.next_if(|task| task.stage == stage) {
                    let started = Instant::now();
                    self.run_task(task, state);
                    time += started.elapsed();
                }
                own_times.push(time);
            }
            times.push(own_times);
        }
    }
}

//! Spreading the steps of a run over threads.
//!
//! Threads enter the pool once per run. Each *lane* then walks the stages: it waits for the one
//! before to finish, does the tasks dealt to it, and takes any that their owner has not begun. The
//! caller is lane 0, so a run makes progress while the others are still waking.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rillgraph_kernels::{FlushDenormals, RowIndices};

use super::call::{Call, Part, Worker};
use super::frame::Frame;
use super::pace::Paces;
use crate::error::{Error, Result, error};
use crate::exec::plan::{Kernel, Plan, Step};

/// How much work it takes for threads to pay, in the units of a step's cost.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grain {
    /// The least that is worth waking threads for.
    run: usize,
    /// The least that is worth handing to a thread that is awake.
    task: usize,
}

impl Grain {
    /// About 100 µs and 5 µs.
    pub(super) const USUAL: Grain = Grain { run: 8_000_000, task: 400_000 };
    pub(super) const FINEST: Grain = Grain { run: 0, task: 1 };

    pub(super) fn is_reached_by(self, plan: &Plan, frame: &Frame) -> bool {
        total_cost(frame, &plan.steps) >= self.run
    }
}

struct Task {
    step: usize,
    part: Part,
    lane: usize,
    claimed: AtomicBool,
}

struct Stage {
    tasks: Range<usize>,
    /// Whether it is large enough for lanes other than the caller's to join in.
    is_shared: bool,
}

/// The pool, and the list of tasks that each run refills.
pub(super) struct Team {
    pool: rayon::ThreadPool,
    grain: Grain,
    tasks: Vec<Task>,
    stages: Vec<Stage>,
    /// The cost dealt to each lane in one stage.
    loads: Vec<usize>,
    paces: Paces,
}

fn total_cost<'a>(frame: &Frame, steps: impl IntoIterator<Item = &'a Step>) -> usize {
    steps.into_iter().map(|step| frame[step.cost]).fold(0, usize::saturating_add)
}

/// Starts all but the caller's of `lanes` threads, which are at least two.
pub(in crate::exec) fn pool(lanes: usize) -> Result<rayon::ThreadPool> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(lanes - 1);
    let pool = builder.thread_name(|index| format!("rillgraph-{}", index + 1)).build();
    pool.map_err(|why| error!(Config, "cannot start {lanes} threads: {why}"))
}

impl Team {
    pub(super) fn new(lanes: usize, grain: Grain) -> Result<Self> {
        let pool = pool(lanes)?;
        Ok(Self { pool, grain, tasks: Vec::new(), stages: Vec::new(), loads: vec![0; lanes], paces: Paces::new(lanes) })
    }

    /// Cuts steps into tasks, and deals each to the lane that has least so far.
    fn deal(&mut self, plan: &Plan, frame: &Frame) {
        let lanes = self.loads.len();
        self.tasks.clear();
        self.tasks.reserve(plan.steps.len() * lanes);
        self.stages.clear();
        for stage in &plan.stages {
            let (first, steps) = (self.tasks.len(), &plan.steps[stage.clone()]);
            let is_shared = total_cost(frame, steps) >= 2 * self.grain.task;
            let is_loop = |step: &Step| matches!(step.kernel, Kernel::Loop(_));
            let cost_of_loops = total_cost(frame, steps.iter().filter(|step| is_loop(step)));
            self.loads.fill(0);
            for (index, step) in stage.clone().zip(steps) {
                let cost = frame[step.cost];
                // Splitting a loop thins its steps, so loops side by side divide the lanes instead.
                let most = match is_loop(step) {
                    true => (lanes as f64 * cost as f64 / cost_of_loops.max(1) as f64).round() as usize,
                    false => lanes,
                };
                let count = if step.kernel.is_divisible() { most.min(cost / self.grain.task).max(1) } else { 1 };
                for part in (0..count).map(|index| Part { index, count, bounds: self.paces.bounds(index, count) }) {
                    // A step that takes all lanes deals its rows as the last one did, to their caches.
                    let lane = match count == lanes {
                        true => part.index,
                        false => (0..lanes).min_by_key(|&lane| self.loads[lane]).filter(|_| is_shared).unwrap_or(0),
                    };
                    self.loads[lane] = self.loads[lane].saturating_add(cost / count);
                    self.tasks.push(Task { step: index, part, lane, claimed: AtomicBool::new(false) });
                }
            }
            self.stages.push(Stage { tasks: first..self.tasks.len(), is_shared });
        }
    }

    /// Runs a bound frame, with a worker for each lane.
    pub(super) fn run(&mut self, plan: &Plan, frame: &Frame, workers: &mut [Worker]) -> Result<()> {
        self.deal(plan, frame);
        let (own, others) = workers.split_first_mut().expect("the caller has a worker");
        let run = Run {
            team: self,
            plan,
            frame,
            finished: AtomicUsize::new(0),
            helpers: AtomicUsize::new(others.len()),
            stop_after: AtomicUsize::new(usize::MAX),
            failure: Mutex::new(None),
        };
        self.pool.in_place_scope(|scope| {
            for (lane, worker) in (1..).zip(others) {
                let run = &run;
                scope.spawn(move |_| {
                    let _mode = FlushDenormals::enter();
                    run.walk(lane, worker);
                    run.helpers.fetch_sub(1, Release);
                });
            }
            run.walk(0, own);
            // The scope would wait too, but asleep, and waking takes longer than this.
            wait_until(|| run.helpers.load(Acquire) == 0 || run.stop_after.load(Relaxed) != usize::MAX);
        });
        let failure = run.failure.into_inner().unwrap_or_else(PoisonError::into_inner);
        self.paces.learn(workers.iter_mut().map(|worker| std::mem::take(&mut worker.stint)));
        failure.map_or(Ok(()), |(_, error)| Err(error))
    }
}

struct Run<'a> {
    team: &'a Team,
    plan: &'a Plan,
    frame: &'a Frame,
    /// How many tasks are done. A stage begins when all those before it are.
    finished: AtomicUsize,
    /// How many lanes beside the caller's have yet to leave.
    helpers: AtomicUsize,
    /// After a failure, the last task that may begin.
    stop_after: AtomicUsize,
    /// The failure of the earliest task, so that the error does not depend on timing.
    failure: Mutex<Option<(usize, Error)>>,
}

impl Run<'_> {
    fn walk(&self, lane: usize, worker: &mut Worker) {
        let _guard = StopOnPanic(&self.stop_after);
        for Stage { tasks, is_shared } in self.team.stages.iter().filter(|stage| stage.is_shared || lane == 0) {
            let stopped = || self.stop_after.load(Relaxed) < tasks.start;
            wait_until(|| self.finished.load(Acquire) >= tasks.start || stopped());
            if stopped() {
                return;
            }
            let own = tasks.clone().filter(|&task| self.team.tasks[task].lane == lane);
            let others = tasks.clone().rev().filter(|_| *is_shared);
            own.chain(others).for_each(|task| self.attempt(task, lane, worker));
        }
    }

    fn attempt(&self, index: usize, lane: usize, worker: &mut Worker) {
        let (plan, frame, task) = (self.plan, self.frame, &self.team.tasks[index]);
        if task.claimed.load(Relaxed) || task.claimed.swap(true, Relaxed) {
            return;
        }
        let call = Call { plan, frame, step: &plan.steps[task.step], picks: RowIndices::default(), part: task.part };
        let (started, outcome) = (Instant::now(), call.run(worker));
        if task.lane == lane && task.part.count == self.team.loads.len() {
            worker.stint.add(frame[call.step.cost] as f64 * task.part.fraction(), started.elapsed());
        }
        if let Err(error) = outcome {
            self.stop_after.fetch_min(index, Relaxed);
            let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
            if failure.as_ref().is_none_or(|&(earliest, _)| index < earliest) {
                *failure = Some((index, error));
            }
        }
        self.finished.fetch_add(1, Release);
    }
}

/// Keeps the other lanes from waiting for a task that will never finish.
struct StopOnPanic<'a>(&'a AtomicUsize);

impl Drop for StopOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.store(0, Relaxed);
        }
    }
}

/// Spins for some microseconds, then yields for some milliseconds, then naps.
fn wait_until(ready: impl Fn() -> bool) {
    for round in (0usize..).take_while(|_| !ready()) {
        match round {
            0..500 => std::hint::spin_loop(),
            500..20_000 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}

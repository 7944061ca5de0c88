//! Cutting the kernel calls of a run into tasks, and giving each thread its own queue of them.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;

use super::fast::tiling::shared_packing_bytes;
use super::frame::Frame;
use super::load_balancer::LoadBalancer;
use super::part::Part;
use super::team::Team;
use super::wait::Padded;
use crate::exec::compile::{Kernel, KernelCall, Plan, ScanArgs};

/// How much work makes it worth using another thread, in the units of a call's cost.
#[derive(Clone, Copy, Debug)]
pub(super) struct Thresholds {
    /// The least work in a run that is worth waking one more thread for.
    per_thread: usize,
    /// The smallest task that is worth handing to a thread that is awake.
    task: usize,
    /// The fewest weights that are worth giving each member of a scan's team.
    weights_per_member: usize,
}

impl Thresholds {
    /// About 50 µs for each thread of a run, and 5 µs for a task.
    pub(super) const DEFAULT: Thresholds =
        Thresholds { per_thread: 4_000_000, task: 400_000, weights_per_member: 24 << 10 };
    /// Splits all work, so that small tests exercise the threads.
    pub(super) const LOWEST: Thresholds = Thresholds { per_thread: 0, task: 1, weights_per_member: 0 };

    /// How many threads a run is worth, up to `limit`.
    pub(super) fn threads_for(self, plan: &Plan, frame: &Frame, limit: usize) -> usize {
        if limit == 1 {
            1
        } else {
            total_cost(frame, &plan.calls).checked_div(self.per_thread).unwrap_or(limit).clamp(1, limit)
        }
    }
}

fn total_cost<'a>(frame: &Frame, calls: impl IntoIterator<Item = &'a KernelCall>) -> usize {
    calls.into_iter().map(|call| frame[call.cost]).fold(0, usize::saturating_add)
}

/// One part of a kernel call.
pub(super) struct Task {
    pub(super) stage: usize,
    pub(super) call: usize,
    pub(super) part: Part,
    pub(super) kind: TaskKind,
}

#[derive(Clone)]
pub(super) enum TaskKind {
    Alone,
    /// It joins the team with this index. Each member has a task for the same part.
    InTeam(usize),
    /// It packs its part of a matmul's right operand into these bytes of the shared memory.
    Pack(Range<usize>),
    /// It is a part of a matmul whose right operand has been packed into these bytes.
    AfterPack(Range<usize>),
}

/// The tasks of one thread, in the order of their stages.
#[derive(Default)]
pub(super) struct Queue {
    pub(super) tasks: Vec<Task>,
    /// The index of the first task that no thread has taken.
    pub(super) next: Padded<AtomicUsize>,
}

/// Tasks that may run at the same time. It is a stage of the plan, or the packing that comes before one.
pub(super) struct Stage {
    /// The number of tasks in it and in all stages before.
    pub(super) end: usize,
    /// Whether it is large enough for threads other than the caller's to take part.
    pub(super) is_parallel: bool,
}

/// The tasks of one run. Its lists are kept from run to run, so that a run does not allocate them.
pub(super) struct Tasks {
    thresholds: Thresholds,
    pub(super) balancer: LoadBalancer,
    /// One for each thread that the run uses, and then some that are empty.
    pub(super) queues: Vec<Queue>,
    pub(super) stages: Vec<Stage>,
    /// Those from `team_count` on are left from earlier runs.
    pub(super) teams: Vec<Team>,
    team_count: usize,
    /// The memory that the largest stage needs for its packed operands.
    pub(super) packed_bytes: usize,
    /// For each thread that the run uses, the cost that has been assigned to it in the stage that is being filled.
    loads: Vec<usize>,
    count: usize,
}

impl Tasks {
    pub(super) fn new(max_threads: usize, thresholds: Thresholds) -> Self {
        Self {
            thresholds,
            balancer: LoadBalancer::new(max_threads),
            queues: (0..max_threads).map(|_| Queue::default()).collect(),
            stages: Vec::new(),
            teams: Vec::new(),
            team_count: 0,
            packed_bytes: 0,
            loads: Vec::with_capacity(max_threads),
            count: 0,
        }
    }

    /// Replaces the tasks by those of a plan whose frame has its sizes, for this many threads.
    pub(super) fn cut(&mut self, plan: &Plan, frame: &Frame, threads: usize) {
        for queue in &mut self.queues {
            queue.tasks.clear();
            *queue.next.0.get_mut() = 0;
        }
        self.queues[..threads].iter_mut().for_each(|queue| queue.tasks.reserve(plan.calls.len()));
        self.stages.clear();
        self.loads.resize(threads, 0);
        (self.team_count, self.packed_bytes, self.count) = (0, 0, 0);
        for calls in &plan.stages {
            self.add_stage(plan, frame, calls.clone());
        }
    }

    fn add_stage(&mut self, plan: &Plan, frame: &Frame, call_indices: Range<usize>) {
        let threads = self.loads.len();
        let calls = || call_indices.clone().zip(&plan.calls[call_indices.clone()]);
        let is_parallel = total_cost(frame, calls().map(|(_, call)| call)) >= 2 * self.thresholds.task;
        let min_task = self.thresholds.task;
        let parts_of =
            |call: &KernelCall| if call.can_split { (frame[call.cost] / min_task).clamp(1, threads) } else { 1 };
        // The bytes of the shared memory that a call packs into, after those that earlier calls of the stage use.
        let packing_of = |call: &KernelCall, used: &mut usize| {
            let Kernel::Matmul(args) = &call.kernel else { return None };
            let bytes = *used..*used + shared_packing_bytes(frame, args, parts_of(call), min_task)?;
            *used = bytes.end;
            Some(bytes)
        };

        let mut used = 0;
        self.loads.fill(0);
        for (index, call) in calls() {
            if let Some(bytes) = packing_of(call, &mut used) {
                self.add_parts(index, parts_of(call), bytes.len(), true, &TaskKind::Pack(bytes));
            }
        }
        if used > 0 {
            self.packed_bytes = self.packed_bytes.max(used);
            self.stages.push(Stage { end: self.count, is_parallel: true });
        }

        used = 0;
        self.loads.fill(0);
        let cost_of_scans =
            total_cost(frame, calls().map(|(_, call)| call).filter(|call| matches!(call.kernel, Kernel::Scan(_))));
        for (index, call) in calls() {
            let cost = frame[call.cost];
            if let Kernel::Scan(scan) = &call.kernel {
                // Splitting a scan by sequences leaves fewer rows in each of its matmuls, which makes them less
                // efficient. So the scans of one stage divide the threads between them, rather than each using all.
                let share = (threads as f64 * cost as f64 / cost_of_scans.max(1) as f64).round() as usize;
                self.add_scan(index, call, scan, frame, share.min(cost / min_task).max(1), is_parallel);
            } else {
                let kind = packing_of(call, &mut used).map_or(TaskKind::Alone, TaskKind::AfterPack);
                self.add_parts(index, parts_of(call), cost, is_parallel, &kind);
            }
        }
        self.stages.push(Stage { end: self.count, is_parallel });
    }

    /// Divides a scan by sequences. If that would leave its threads with hardly a row each, it forms teams instead.
    fn add_scan(
        &mut self,
        index: usize,
        call: &KernelCall,
        scan: &ScanArgs,
        frame: &Frame,
        threads: usize,
        is_parallel: bool,
    ) {
        /// With fewer rows than this, a matmul takes as long as reading its weights does.
        const MIN_ROWS: usize = 3;

        let sequences = frame[scan.level].len() - 1;
        let full_parts = if call.can_split { (sequences / MIN_ROWS).max(1) } else { 1 };
        let max_members = scan.largest_weights.checked_div(self.thresholds.weights_per_member).unwrap_or(threads);
        let members = (threads / full_parts).min(max_members).max(1);
        let parts = if call.can_split { threads / members } else { 1 };
        if members == 1 {
            return self.add_parts(index, parts, frame[call.cost], is_parallel, &TaskKind::Alone);
        }
        for part in 0..parts {
            let team = self.team_count;
            self.team_count += 1;
            self.teams.resize_with(self.teams.len().max(self.team_count), Team::default);
            self.teams[team].reset(members, self.thresholds.weights_per_member);
            for _ in 0..members {
                let thread = self.least_loaded();
                self.push(thread, frame[call.cost] / threads, index, Part::even(part, parts), TaskKind::InTeam(team));
            }
        }
    }

    /// Splits a call into parts, which go to consecutive threads from the one that has the least work so far.
    fn add_parts(&mut self, call: usize, parts: usize, cost: usize, is_parallel: bool, kind: &TaskKind) {
        let threads = self.loads.len();
        // With a part for each thread, each gets the same rows as in the call before, which it has in its cache.
        let first = if parts == threads || !is_parallel { 0 } else { self.least_loaded() };
        for part in 0..parts {
            self.push((first + part) % threads, cost / parts, call, self.balancer.part(part, parts), kind.clone());
        }
    }

    fn least_loaded(&self) -> usize {
        (0..self.loads.len()).min_by_key(|&thread| self.loads[thread]).unwrap_or(0)
    }

    fn push(&mut self, thread: usize, cost: usize, call: usize, part: Part, kind: TaskKind) {
        self.loads[thread] = self.loads[thread].saturating_add(cost);
        self.queues[thread].tasks.push(Task { stage: self.stages.len(), call, part, kind });
        self.count += 1;
    }
}

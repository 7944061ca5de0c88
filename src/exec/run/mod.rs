//! Running plans.
//!
//! Steps reach their buffers through raw addresses, since threads write different parts of one at
//! once. [`Machine::run`] is the safe face of that: it borrows all the memory involved until every
//! thread is done.

mod attention;
mod call;
mod cursor;
mod frame;
mod memory;
mod pace;
mod plain;
mod product;
mod region;
mod scan;
mod team;
mod window;

use rillgraph_kernels::{FlushDenormals, Isa, RowIndices};

use self::call::{Call, Part, Worker};
pub(super) use self::frame::Frame;
use self::memory::{Arena, Bytes};
pub(super) use self::team::pool;
use self::team::{Grain, Team};
use super::allowance::Allowance;
use super::bindings::Bindings;
use super::plan::{Plan, Target};
use super::profile::Recorder;
use crate::error::Result;
use crate::ir::ops::Reduction;
use crate::tensor::Tensor;

/// The memory of a parameter of a plan.
pub(super) enum Argument<'a> {
    Read(&'a [u8]),
    /// State that a result overwrites.
    Update(&'a mut [u8]),
}

/// The threads and working memory that all plans of an executor share.
pub(super) struct Machine {
    isa: Isa,
    threads: usize,
    grain: Grain,
    pub(super) allowance: Allowance,
    /// Whether its frames check their arenas.
    is_checked: bool,
    /// Started by the first run that is large enough.
    team: Option<Team>,
    /// The caller's, and then the team's.
    workers: Vec<Worker>,
    arena: Arena,
    /// The addresses of the current run's parameters and results.
    params: Vec<Bytes>,
    results: Vec<Bytes>,
}

impl Machine {
    pub(super) fn new(isa: Isa, threads: usize, allowance: Allowance, is_stressed: bool) -> Self {
        let (grain, workers) = (if is_stressed { Grain::FINEST } else { Grain::USUAL }, vec![Worker::new(isa)]);
        let (team, arena, params, results) = Default::default();
        Self { isa, threads, grain, allowance, is_checked: is_stressed, team, workers, arena, params, results }
    }

    pub(super) fn frame(&self, plan: &Plan) -> Frame {
        Frame::new(plan, self.threads, self.is_checked)
    }

    /// Runs a plan on numbered arguments, which must include all that it reads. `fresh` has a
    /// tensor for each result whose target is [`Target::Fresh`], and `allowance` is what those leave.
    pub(super) fn run<'a>(
        &mut self,
        (plan, frame): (&Plan, &mut Frame),
        (bindings, allowance): (&Bindings<'_>, Allowance),
        arguments: impl Iterator<Item = (usize, Argument<'a>)>,
        fresh: &mut [Tensor],
    ) -> Result<()> {
        frame.start_run(plan, bindings)?;
        frame.allowance = allowance.less(frame.arena_bytes())?;
        self.params.clear();
        self.params.resize(plan.params, Bytes::EMPTY);
        for (param, argument) in arguments {
            self.params[param] = match argument {
                Argument::Read(bytes) => Bytes::of(bytes),
                Argument::Update(bytes) => Bytes::of_mut(bytes),
            };
        }
        let mut fresh = fresh.iter_mut();
        self.results.clear();
        self.results.extend(plan.targets.iter().map(|target| match *target {
            Target::Overwrite(param) => self.params[param],
            _ => fresh.next().map_or(Bytes::EMPTY, |tensor| Bytes::of_mut(tensor.bytes_mut())),
        }));
        frame.bind(plan, self.arena.reserve(frame.arena_bytes())?, &self.params, &self.results);
        // SAFETY: the frame has just been bound to our arena, and no step is running.
        unsafe { frame.fenced(plan, || self.walk(plan, frame)) }
    }

    fn walk(&mut self, plan: &Plan, frame: &Frame) -> Result<()> {
        if self.threads > 1 && self.grain.is_reached_by(plan, frame) {
            // Threads inherit the mode of the one that starts them, so that comes first.
            let team = self.team.take().map_or_else(|| self.start_team(), Ok)?;
            let _mode = FlushDenormals::enter();
            return self.team.insert(team).run(plan, frame, &mut self.workers);
        }
        let _mode = FlushDenormals::enter();
        let (picks, part) = (RowIndices::default(), Part::WHOLE);
        plan.steps.iter().try_for_each(|step| Call { plan, frame, step, picks, part }.run(&mut self.workers[0]))
    }

    /// Combines each element of `totals` with that of `terms`, which has the same type.
    pub(super) fn reduce_into(&self, reduction: Reduction, terms: &Tensor, totals: &mut Tensor) {
        let (_mode, dtype) = (FlushDenormals::enter(), terms.dtype());
        match reduction {
            Reduction::Sum => plain::add_to(self.isa, dtype, terms.as_bytes(), totals.bytes_mut()),
            Reduction::Max => plain::combine_into(reduction.combiner(), dtype, terms.as_bytes(), totals.bytes_mut()),
        }
    }

    fn start_team(&mut self) -> Result<Team> {
        let team = Team::new(self.threads, self.grain)?;
        let recorder = self.workers[0].recorder.as_ref().map(Recorder::sibling);
        let worker = || Worker { recorder: recorder.clone(), ..Worker::new(self.isa) };
        self.workers.resize_with(self.threads, worker);
        Ok(team)
    }

    /// Gives each thread a copy of `recorder`, and returns those that they had.
    pub(super) fn swap_recorders(&mut self, recorder: Option<Recorder>) -> Vec<Recorder> {
        self.workers.iter_mut().filter_map(|worker| std::mem::replace(&mut worker.recorder, recorder.clone())).collect()
    }
}

/// The bytes of intermediate values that a run of `plan` needs.
pub(super) fn working_bytes(plan: &Plan, bindings: &Bindings<'_>) -> Result<usize> {
    let mut frame = Frame::new(plan, 1, false);
    frame.start_run(plan, bindings)?;
    Ok(frame.arena_bytes().saturating_add(scan::working_bytes(plan, &frame)))
}

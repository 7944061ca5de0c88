//! A block without turns, compiled: its main plan, and the plans for work that need not be repeated.

use std::sync::{Arc, Mutex, PoisonError};

use super::allowance::Allowance;
use super::bindings::{Bindings, Check};
use super::plan::{Plan, Target, lower};
use super::run::{Argument, Frame, Machine, working_bytes};
use super::scope::Entry;
use crate::error::{ErrorKind, Result};
use crate::ir::{Block, Type};
use crate::passes::Constancy;
use crate::tensor::Tensor;

/// A plan with the types of the results that it writes to new tensors.
pub(super) struct Routine {
    plan: Plan,
    fresh: Vec<Type>,
}

impl Routine {
    pub(super) fn new(block: &Block, targets: &[Target]) -> Self {
        let fresh = block.results.iter().zip(targets).filter(|(_, target)| **target == Target::Fresh);
        Self { plan: lower(block, targets), fresh: fresh.map(|(&result, _)| block.types[result].clone()).collect() }
    }

    fn run<'a>(
        &self,
        (machine, frame): (&mut Machine, &mut Frame),
        (bindings, allowance): (&Bindings<'_>, Allowance),
        arguments: impl Iterator<Item = (usize, Argument<'a>)>,
    ) -> Result<Vec<Tensor>> {
        let allowance = allowance.less(self.fresh_bytes(bindings))?;
        let mut results = Vec::with_capacity(self.fresh.len());
        for ty in &self.fresh {
            results.push(zeros(ty, bindings)?.with_levels(bindings.levels(ty)));
        }
        machine.run((&self.plan, frame), (bindings, allowance), arguments, &mut results).map(|()| results)
    }

    fn fresh_bytes(&self, bindings: &Bindings<'_>) -> usize {
        let bytes =
            |ty: &Type| ty.shape().iter().map(|dim| bindings.size(dim)).fold(ty.dtype().size(), usize::saturating_mul);
        self.fresh.iter().map(bytes).fold(0, usize::saturating_add)
    }
}

/// Zeros of a type, without its levels.
pub(super) fn zeros(ty: &Type, bindings: &Bindings<'_>) -> Result<Tensor> {
    let shape: smallvec::SmallVec<[usize; 4]> = ty.shape().iter().map(|dim| bindings.size(dim)).collect();
    Tensor::zeros(ty.dtype(), shape).map_err(|error| error.with_kind(ErrorKind::Memory))
}

/// Computes settled values, which later routines of its unit take as further parameters.
pub(super) struct Prelude {
    routine: Routine,
    /// The numbers of the parameters that it reads.
    sources: Vec<usize>,
    /// If its results last from run to run, the latest ones that any thread has computed.
    shared: Option<Mutex<Option<Arc<Settled>>>>,
}

impl Prelude {
    pub(super) fn new(block: &Block, constancy: Constancy) -> Self {
        let routine = Routine::new(block, &vec![Target::Fresh; block.results.len()]);
        let sources = routine.plan.used_params().collect();
        Self { routine, sources, shared: (constancy == Constancy::AcrossRuns).then(Mutex::default) }
    }
}

struct Settled {
    /// The versions of the sources, and then that of the run if the results do not outlast it.
    versions: Vec<u64>,
    results: Vec<Entry>,
}

pub(super) struct Unit {
    /// Its place in a [`Workspace`].
    pub(super) number: usize,
    /// How many parameters the caller gives.
    pub(super) params: usize,
    /// Kept apart from the plans, so that optimising away an op does not hide its error.
    pub(super) checks: Vec<Check>,
    pub(super) preludes: Vec<Prelude>,
    pub(super) main: Routine,
    pub(super) has_computed_sizes: bool,
}

/// What one caller keeps from run to run for the units of one procedure.
#[derive(Default)]
pub(super) struct Workspace(Vec<Option<Bench>>);

/// Likewise for one unit.
struct Bench {
    /// For each prelude, and then for the main routine.
    frames: Vec<Frame>,
    /// For each prelude so far.
    settled: Vec<Arc<Settled>>,
}

/// All that a run works with.
pub(super) struct Context<'a, 'b> {
    pub(super) machine: &'a mut Machine,
    pub(super) workspace: &'a mut Workspace,
    pub(super) bindings: Bindings<'b>,
    /// What the values of earlier phases and rounds leave.
    pub(super) allowance: Allowance,
    /// A number that no other run has.
    pub(super) version: u64,
}

impl Unit {
    fn routines(&self) -> impl Iterator<Item = &Routine> {
        self.preludes.iter().map(|prelude| &prelude.routine).chain([&self.main])
    }

    fn bench<'w>(&self, workspace: &'w mut Workspace, machine: &Machine) -> &'w mut Bench {
        if workspace.0.len() <= self.number {
            workspace.0.resize_with(self.number + 1, || None);
        }
        let frames = || self.routines().map(|routine| machine.frame(&routine.plan)).collect();
        workspace.0[self.number].get_or_insert_with(|| Bench { frames: frames(), settled: Vec::new() })
    }

    fn check(&self, bindings: &Bindings<'_>) -> Result<()> {
        self.checks.iter().try_for_each(|check| check.run(|dim| bindings.size(dim), |dim| bindings.offsets(dim)))
    }

    /// Checks the sizes, and computes the settled values unless their sources are still the same.
    /// This must come before each [`run`](Self::run). `param` is asked only for lasting parameters.
    pub(super) fn settle<'e>(&self, cx: &mut Context<'_, '_>, param: impl Fn(usize) -> &'e Entry) -> Result<()> {
        self.check(&cx.bindings)?;
        let Bench { frames, settled } = self.bench(cx.workspace, cx.machine);
        for (index, (prelude, frame)) in self.preludes.iter().zip(frames).enumerate() {
            let earlier = || settled[..index].iter().flat_map(|settled| &settled.results);
            let source = |number: usize| match number.checked_sub(self.params) {
                Some(further) => earlier().nth(further).expect("an earlier prelude has given it"),
                None => param(number),
            };
            let versions = prelude.sources.iter().map(|&number| source(number).version);
            let versions = versions.chain(prelude.shared.is_none().then_some(cx.version));
            let is_current = |known: &Arc<Settled>| known.versions.iter().copied().eq(versions.clone());
            if settled.get(index).is_some_and(is_current) {
                continue;
            }
            let mut shared =
                prelude.shared.as_ref().map(|shared| shared.lock().unwrap_or_else(PoisonError::into_inner));
            let fresh = match shared.as_deref().and_then(Option::as_ref).filter(|known| is_current(known)) {
                Some(known) => Arc::clone(known),
                None => {
                    let arguments = prelude.sources.iter().map(|&number| (number, source(number).argument()));
                    let results = prelude.routine.run((cx.machine, frame), (&cx.bindings, cx.allowance), arguments)?;
                    Arc::new(Settled {
                        versions: versions.collect(),
                        results: results.into_iter().map(Entry::new).collect(),
                    })
                }
            };
            shared.iter_mut().for_each(|shared| **shared = Some(Arc::clone(&fresh)));
            settled.truncate(index);
            settled.push(fresh);
        }
        Ok(())
    }

    /// Runs on numbered arguments, and returns the fresh results.
    pub(super) fn run<'a>(
        &self,
        cx: &mut Context<'_, '_>,
        arguments: impl Iterator<Item = (usize, Argument<'a>)>,
    ) -> Result<Vec<Tensor>> {
        let Bench { frames, settled } = self.bench(cx.workspace, cx.machine);
        let settled = (self.params..).zip(settled.iter().flat_map(|settled| &settled.results).map(Entry::argument));
        // The cast shortens each argument's life to that of the settled ones.
        let arguments = arguments.map(|(number, argument)| (number, argument as Argument<'_>)).chain(settled);
        self.main.run((cx.machine, &mut frames[self.preludes.len()]), (&cx.bindings, cx.allowance), arguments)
    }

    /// Settles and runs on all its parameters.
    pub(super) fn call(&self, cx: &mut Context<'_, '_>, params: &[&Entry]) -> Result<Vec<Entry>> {
        self.settle(cx, |number| params[number])?;
        let results = self.run(cx, params.iter().map(|param| param.argument()).enumerate())?;
        Ok(results.into_iter().map(Entry::new).collect())
    }

    /// The bytes of its results and of its intermediate values, as far as the feeds tell.
    pub(super) fn memory(&self, bindings: &Bindings<'_>) -> Result<[usize; 2]> {
        if self.has_computed_sizes {
            return Ok([0; 2]);
        }
        self.check(bindings)?;
        let results = self.routines().map(|routine| routine.fresh_bytes(bindings));
        Ok([results.fold(0, usize::saturating_add), working_bytes(&self.main.plan, bindings)?])
    }
}

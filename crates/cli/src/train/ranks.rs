//! How ranks train together: either all share each step, or each takes steps alone and their weights are averaged.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use anyhow::{Result, ensure};
use rillgraph::distributed::World;
use rillgraph::{BuildStrategy, ExecutionStrategy, ParallelExecutor, Program, Scope};
use rillgraph_recipe::first_state;

use super::Arguments;
use super::dataset::Source;
use super::totals::Totals;

/// The processes of a training job, and how they synchronise.
pub(super) struct Ranks<'a> {
    pub(super) world: &'a World,
    /// How many steps each rank takes alone between two averages. None if all ranks share each step.
    pub(super) local_steps: Option<u64>,
}

impl<'a> Ranks<'a> {
    /// Checks that this rank has the same options as rank 0.
    pub(super) fn new(arguments: &Arguments, world: &'a World, source: &Source) -> Result<Self> {
        let mut options = arguments.shared_options();
        options.as_object_mut().into_iter().for_each(|options| options.retain(|_, value| !value.is_null()));
        let own = options.to_string();
        let digest = f64::from(BuildHasherDefault::<DefaultHasher>::new().hash_one(&own) as u32);
        // Only rank 0 adds to the sum, which so broadcasts its digest.
        let mut first = [if world.rank() == 0 { digest } else { 0.0 }];
        world.sum(&mut first)?;
        ensure!(first == [digest], "it has the options {own}, but rank 0 has others");
        // Ranks cannot share a step whose loss compares each record with all others.
        let local_steps = arguments.average_every.or(source.compares_records().then_some(1));
        Ok(Self { world, local_steps: local_steps.filter(|_| world.size() > 1) })
    }

    /// The executor of this rank, which starts from the weights of rank 0.
    pub(super) fn executor(
        &self,
        threads: Option<u16>,
        program: &Program,
        weights: &Scope,
    ) -> Result<ParallelExecutor> {
        let execution = threads.map(usize::from).into_iter().fold(ExecutionStrategy::new(), ExecutionStrategy::threads);
        let build = BuildStrategy::new().replicas(1);
        if self.local_steps.is_none() {
            return Ok(ParallelExecutor::new(build.across(self.world), execution)?.with_scope(weights.clone()));
        }
        // A rank without data must have something to average too.
        let mut state = first_state(program, weights)?;
        self.world.broadcast(&mut state)?;
        Ok(ParallelExecutor::new(build, execution)?.with_scope(state))
    }

    /// Replaces this rank's totals with those of all ranks. If they share each step, the totals already are those.
    pub(super) fn merge(&self, totals: &mut Totals) -> Result<()> {
        self.local_steps.map_or(Ok(()), |_| totals.sum_over(self.world))
    }

    /// Averages the chosen state over the ranks, with this weight for ours. If they share each step, it is already
    /// the same on all.
    pub(super) fn average(&self, scope: &mut Scope, weight: f64, is_chosen: impl Fn(&str) -> bool) -> Result<()> {
        if self.local_steps.is_some() {
            let mut chosen =
                scope.iter().filter(|(name, _)| is_chosen(name)).map(|(name, it)| (name, it.clone())).collect();
            self.world.average(&mut chosen, weight)?;
            scope.set_all(&chosen);
        }
        Ok(())
    }

    /// How many of the first `batches` of a pass are this rank's.
    pub(super) fn own_batches(&self, batches: u64) -> u64 {
        batches.saturating_sub(self.world.rank() as u64).div_ceil(self.world.size() as u64)
    }

    /// How many steps the ranks take for so many batches in all.
    pub(super) fn steps(&self, batches: u64) -> u64 {
        batches.div_ceil(self.world.size() as u64)
    }
}

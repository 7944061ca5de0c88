//! The steps of a run on several replicas.

use std::sync::Arc;

use rayon::ThreadPool;

use super::replicas::ReplicaGroup;
use super::sharded::ShardedProgram;
use super::splitter::{BatchSplitter, CallerFeeds, borrowed};
use super::strategy::Strategy;
use crate::cancel::CancelToken;
use crate::error::Result;
use crate::exec::cpu::{CpuBackend, thread_pool};
use crate::exec::request::{Batches, Feed};
use crate::exec::scope::Scope;
use crate::exec::session::{LinkedProgram, RunContext};
use crate::exec::settings::Settings;
use crate::ir::Program;
use crate::passes::GlobalSize;
use crate::tensor::Tensor;

/// The threads and memory of a parallel executor.
pub(super) struct ParallelSession {
    pub(super) settings: Settings,
    pub(super) strategy: Strategy,
    /// Has all threads, for the work that is not sharded.
    main_backend: CpuBackend,
    /// For each replica, with its share of the threads. There are none if batches are never divided.
    replica_backends: Vec<CpuBackend>,
    /// The threads, beside the caller's, that run replicas.
    pool: Option<ThreadPool>,
    /// How many items of the batch each replica had in the latest run that was sharded.
    pub(super) shares: Vec<usize>,
    /// The revision of the scope when it was last known to be the same on all ranks.
    synchronized_revision: Option<u64>,
}

impl ParallelSession {
    pub(super) fn new(settings: Settings, strategy: Strategy) -> Result<Self> {
        let main_backend = CpuBackend::new(&settings)?;
        let replicas = if strategy.divides_batches() { strategy.replicas } else { 0 };
        let replica_backend = |_| CpuBackend::new(&settings.with_threads((settings.threads / replicas).max(1)));
        let replica_backends = (0..replicas).map(replica_backend).collect::<Result<_>>()?;
        let at_once = settings.threads.min(replicas);
        let pool = if at_once > 1 { Some(thread_pool(at_once)?) } else { None };
        Ok(Self {
            settings,
            strategy,
            main_backend,
            replica_backends,
            pool,
            shares: Vec::new(),
            synchronized_revision: None,
        })
    }

    /// Runs a compiled request, and returns its fetches. If that fails, the scope and the readers are as they were.
    pub(super) fn run(
        &mut self,
        scope: &mut Scope,
        program: &Program,
        sharded: &mut ShardedProgram,
        feeds: CallerFeeds<'_, '_>,
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<Tensor>> {
        let compiled = Arc::clone(&sharded.linked.compiled);
        let mut batches = Batches::take(&compiled.pruned.readers, self.strategy.replicas)?;
        if let (Some(ranks), Some(signature)) = (&self.strategy.ranks, sharded.signature) {
            ranks.start_run(signature, &mut batches)?;
        }
        batches.require_data(&program.graph)?;
        let results = scope.undo_additions_on_error(|scope| match sharded.sharding {
            Some(_) => self.run_sharded(scope, program, sharded, feeds, &batches, cancel),
            None => self.run_whole(scope, program, sharded, feeds, &batches, cancel),
        })?;
        batches.consume();
        self.synchronized_revision = Some(scope.revision());
        Ok(results)
    }

    /// Runs a program that has no batch to divide. Each rank computes all of it.
    fn run_whole(
        &mut self,
        scope: &mut Scope,
        program: &Program,
        sharded: &mut ShardedProgram,
        feeds: CallerFeeds<'_, '_>,
        batches: &Batches<'_>,
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<Tensor>> {
        let ShardedProgram { linked, caches, .. } = sharded;
        let feeds = batches.added_to(feeds.undivided(&program.graph)?);
        let bindings = linked.compiled.pruned.bind(&program.graph, &feeds)?;
        self.prepare_state(scope, program, linked, &feeds, &|_| Ok(None), cancel)?;
        linked.run(&mut RunContext::new(&mut self.main_backend, &mut caches[0], bindings, cancel), scope, &feeds)
    }

    fn run_sharded(
        &mut self,
        scope: &mut Scope,
        program: &Program,
        sharded: &mut ShardedProgram,
        feeds: CallerFeeds<'_, '_>,
        batches: &Batches<'_>,
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<Tensor>> {
        let ShardedProgram { linked, caches, sharding, joined_fetches, .. } = sharded;
        let sharding = sharding.as_ref().expect("the caller has seen that there is a sharding");
        let splitter = BatchSplitter { graph: &program.graph, sharding };
        let owned_feeds = splitter.split(&self.strategy, feeds, batches)?;
        let feeds: Vec<_> = owned_feeds.iter().map(borrowed).collect();
        let bindings = splitter.bind(&feeds, self.strategy.ranks.as_deref())?;
        let whole_size = |name: &str| match sharding.names.contains_key(name) {
            true => bindings[0].named_size(&GlobalSize::Total.symbol(name)),
            false => bindings[0].named_size(name),
        };
        linked.compiled.pruned.assumptions.run(&program.graph, &feeds[0], &bindings[0], &whole_size)?;
        let shares = bindings.iter().map(|bindings| splitter.item_count(bindings)).collect();
        self.prepare_state(scope, program, linked, &feeds[0], &|position| splitter.sharded_axis(position), cancel)?;

        let replicas = self.replica_backends.iter_mut().zip(caches).zip(bindings);
        let mut group = ReplicaGroup {
            replicas: replicas
                .map(|((backend, caches), bindings)| RunContext::new(backend, caches, bindings, cancel))
                .collect(),
            pool: self.pool.as_ref(),
            ranks: self.strategy.ranks.as_deref(),
        };
        let mut param = |replica: usize, position: usize| linked.param(scope, &feeds[replica], position);
        // None of these values is sharded any more, so those of the first replica stand for all.
        let mut early_results = group.run_early_phases(&linked.compiled.host_program, &mut param)?.swap_remove(0);
        let joined = early_results.split_off(early_results.len() - joined_fetches.len());

        let mut cx = RunContext { backend: &mut self.main_backend, ..group.replicas.swap_remove(0) };
        let mut results = linked.run_final_segment(&mut cx, scope, &feeds[0], &early_results)?;
        for (&fetch, value) in joined_fetches.iter().zip(joined) {
            results.insert(fetch, value.tensor);
        }
        self.shares = shares;
        Ok(results)
    }

    /// Initialises missing state, and links to the scope. With other ranks, this also checks that their feeds agree
    /// with ours, and gives all of them the state of rank 0 if any has set some since the last run.
    fn prepare_state(
        &mut self,
        scope: &mut Scope,
        program: &Program,
        linked: &mut LinkedProgram,
        feeds: &[Feed<'_>],
        sharded_axis: &dyn Fn(usize) -> Result<Option<usize>>,
        cancel: Option<&CancelToken>,
    ) -> Result<()> {
        linked.initialize_and_link(program, scope, &self.settings, &mut self.main_backend, cancel)?;
        let Some(ranks) = &self.strategy.ranks else { return Ok(()) };
        let has_new_state = self.synchronized_revision != Some(scope.revision());
        if ranks.compare_feeds(&program.graph, feeds, sharded_axis, has_new_state)? {
            ranks.broadcast(scope)?;
            linked.initialize_and_link(program, scope, &self.settings, &mut self.main_backend, cancel)?;
        }
        Ok(())
    }
}

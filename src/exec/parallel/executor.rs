//! The data-parallel executor.

use super::run::ParallelSession;
use super::sharded::ShardedProgram;
use super::splitter::CallerFeeds;
use super::strategy::{BuildStrategy, ExecutionStrategy, Strategy};
use crate::cancel::{CancelToken, check_cancelled};
use crate::error::{Result, ensure, error};
use crate::exec::request::{Fetches, Request};
use crate::exec::scope::Scope;
use crate::exec::session::PlanCache;
use crate::ir::{Key, Program};
use crate::tensor::Tensor;

/// Runs a program on several replicas, each with a part of the batch, to the result of one large batch.
///
/// That holds within rounding for any loss and any parts, empty ones included. An op that mixes the items of
/// the batch other than by a sum or maximum is an error of kind [`Shard`](crate::ErrorKind::Shard).
///
/// ```
/// # use rillgraph::{BuildStrategy, ExecutionStrategy, ParallelExecutor, Program, Tensor};
/// let mut program = Program::new();
/// program.guard(|g| _ = (g.input("x", "f32[n]") * 2.0).named("y").mean().named("mean"))?;
/// let mut executor = ParallelExecutor::new(BuildStrategy::new().replicas(3), ExecutionStrategy::new())?;
/// let [y, mean] = executor.run(&program, [("x", &Tensor::new([4], [1f32, 2.0, 3.0, 10.0])?)], ["y", "mean"])?;
/// assert_eq!(executor.shares(), [2, 1, 1]);
/// assert_eq!((y.as_slice::<f32>()?, mean.item::<f32>()?), (&[2.0, 4.0, 6.0, 20.0][..], 8.0));
/// # Ok::<(), rillgraph::Error>(())
/// ```
pub struct ParallelExecutor {
    scope: Scope,
    plans: PlanCache<ShardedProgram>,
    session: ParallelSession,
}

impl std::fmt::Debug for ParallelExecutor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ParallelExecutor")
            .field("replicas", &self.device_count())
            .field("threads", &self.session.settings.threads)
            .finish_non_exhaustive()
    }
}

impl ParallelExecutor {
    /// An executor with no state, or an error if a count is out of range.
    pub fn new(build: BuildStrategy, execution: ExecutionStrategy) -> Result<Self> {
        let session = ParallelSession::new(execution.settings(), Strategy::new(build)?)?;
        Ok(Self { scope: Scope::new(), plans: PlanCache::default(), session })
    }

    /// Starts from this state, such as that of a loaded checkpoint.
    pub fn with_scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// The number of replicas in this process.
    pub fn device_count(&self) -> usize {
        self.session.strategy.replicas
    }

    /// How many items each replica had in the latest run that shared out a batch. It is empty before that,
    /// and with one replica.
    pub fn shares(&self) -> &[usize] {
        &self.session.shares
    }

    /// Like [`Executor::run`](crate::Executor::run). Feeds are split by rows or outermost sequences, and a
    /// reader gives each replica a batch. A fetch with the batch's axis comes back joined, in order.
    pub fn run<'a, 'k, 'f, F: Fetches<'f>>(
        &mut self,
        program: &Program,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        fetches: F,
    ) -> Result<F::Output> {
        self.together(|this| {
            let (request, feeds) = Request::resolve(&program.graph, feeds, fetches.keys())?;
            this.run_request(program, request, CallerFeeds::Whole(&feeds), None).map(F::collect)
        })
    }

    /// Like [`run`](Self::run), but stops when `token` is cancelled or its deadline passes, as
    /// [`Executor::run_cancellable`](crate::Executor::run_cancellable) does.
    ///
    /// In a job of several ranks the token counts only when the run starts, so that no rank stops while the others
    /// update their state. The others then fail with an error of kind [`Rank`](crate::ErrorKind::Rank).
    pub fn run_cancellable<'a, 'k, 'f, F: Fetches<'f>>(
        &mut self,
        program: &Program,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        fetches: F,
        token: &CancelToken,
    ) -> Result<F::Output> {
        self.together(|this| {
            check_cancelled(Some(token))?;
            let cancel = this.session.strategy.ranks.is_none().then_some(token);
            let (request, feeds) = Request::resolve(&program.graph, feeds, fetches.keys())?;
            this.run_request(program, request, CallerFeeds::Whole(&feeds), cancel).map(F::collect)
        })
    }

    /// Like [`run`](Self::run), with the feeds of each replica. All feed the same inputs, and agree in
    /// everything but their items of the batch.
    pub fn run_each<'a, 'k, 'f, F: Fetches<'f>>(
        &mut self,
        program: &Program,
        feeds: impl IntoIterator<Item = impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>>,
        fetches: F,
    ) -> Result<F::Output> {
        self.together(|this| {
            let resolve = |feeds| Request::resolve(&program.graph, feeds, fetches.keys());
            let (mut requests, each): (Vec<_>, Vec<_>) = feeds.into_iter().map(resolve).collect::<Result<_>>()?;
            let replicas = this.device_count();
            ensure!(each.len() == replicas, Feed, "there are feeds for {} replicas, not {replicas}", each.len());
            if let Some(other) = requests.iter().position(|request| *request != requests[0]) {
                return Err(error!(Feed, "replica {other} is fed other inputs than replica 0"));
            }
            this.run_request(program, requests.swap_remove(0), CallerFeeds::PerReplica(&each), None).map(F::collect)
        })
    }

    /// Calls `run`, and tells any other ranks if it fails, so that they do not wait for this one.
    fn together<T>(&mut self, run: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        match self.session.strategy.ranks.clone() {
            Some(ranks) => ranks.together(|| run(self)),
            None => run(self),
        }
    }

    fn run_request(
        &mut self,
        program: &Program,
        request: Request,
        feeds: CallerFeeds<'_, '_>,
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<Tensor>> {
        let Self { scope, plans, session } = self;
        // Ranks compile before they agree on their state.
        let request =
            if session.strategy.ranks.is_some() { request } else { request.with_folded_scalars(&program.graph, scope) };
        let compile =
            |request: &Request| ShardedProgram::compile(&program.graph, request, &session.settings, &session.strategy);
        let sharded = plans.get_or_compile(program, request, compile)?;
        session.run(scope, program, sharded, feeds, cancel)
    }

    /// The state store, which all replicas share.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// The state store, to set values in.
    pub fn scope_mut(&mut self) -> &mut Scope {
        &mut self.scope
    }
}

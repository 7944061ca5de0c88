//! Serving whole batches.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::served::{Instance, Served, weights_of};
use super::workers::Workers;
use crate::cancel::{CancelToken, check_cancelled};
use crate::error::{Result, error};
use crate::exec::request::{Declared, Feed, PrunedProgram, Request, require_state};
use crate::exec::scope::Scope;
use crate::exec::settings::Settings;
use crate::ir::{Key, Kind, Program, StateRole, Value};
use crate::passes::keeping_updates;
use crate::tensor::Tensor;

/// A program [pruned](Program::pruned) to some outputs and compiled with fixed weights, which any
/// number of threads can run at once.
///
/// What depends only on the weights is folded and packed once, by the first run, and shared. A run that
/// fails, as on an id out of range, changes no weights. A sequence's results have the same bits
/// whatever else is in its batch, unless the program itself mixes or pads sequences, or draws random numbers.
///
/// **A predictor never updates the weights or state that it shares.** One from [`new`](Self::new) drops every
/// [`assign`](crate::Guard::assign), even if an output reads that state, so each run sees the value that the scope had.
/// [`Program::dropped_updates`] lists such state. [`keeping_state`](Self::keeping_state) lets each caller have its own.
///
/// ```
/// # use rillgraph::{Executor, NO_FEEDS, NO_FETCHES, Predictor, Program, Tensor, nn::fc};
/// # let mut program = Program::new();
/// # program.guard(|g| _ = fc(g.input("x", "f32[n, 2]"), 3).named("y"))?;
/// # let mut executor = Executor::new();
/// # executor.run(&program.startup(), NO_FEEDS, NO_FETCHES)?;
/// let predictor = Predictor::new(&program, executor.scope(), ["y"])?;
/// let x = Tensor::new([1, 2], [0.5f32, 2.0])?;
/// std::thread::scope(|threads| {
///     for _ in 0..4 {
///         threads.spawn(|| assert_eq!(predictor.run([("x", &x)]).unwrap()[0].shape(), [1, 3]));
///     }
/// });
/// # Ok::<(), rillgraph::Error>(())
/// ```
pub struct Predictor {
    program: Program,
    served: Served,
    /// The positions of the state that each caller keeps.
    kept_state: Vec<usize>,
    /// Present if the program draws random numbers.
    run_counter: Option<RunCounter>,
    workers: Workers<Option<Instance>>,
}

/// The count of runs, from which random keys are derived. A predictor never writes state, so it feeds this instead.
struct RunCounter {
    /// The position of its declaration.
    position: usize,
    next: AtomicU64,
}

impl std::fmt::Debug for Predictor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Predictor").field("threads", &self.workers.settings.threads).finish_non_exhaustive()
    }
}

impl Predictor {
    /// Compiles the outputs, with the weights that `scope` has now. It is an error if any is missing.
    pub fn new<'k>(
        program: &Program,
        scope: &Scope,
        outputs: impl IntoIterator<Item = impl Into<Key<'k>>>,
    ) -> Result<Self> {
        let outputs: Vec<Key<'k>> = outputs.into_iter().map(Into::into).collect();
        let program = program.pruned(outputs.iter().copied())?;
        let fetches = outputs.into_iter().map(|output| program.graph.interface.value(output)).collect::<Result<_>>()?;
        Self::of_pruned(program, fetches, scope)
    }

    /// Like [`new`](Self::new), but applies the program's assignments to the state that the outputs read, such as a running
    /// total. Each caller has its own copy of that state, which it gives to [`run_with_state`](Self::run_with_state). The
    /// other ways to run start from the [initial state](Self::initial_state), and forget the result. Parameters are
    /// shared, so assignments to those are still dropped.
    ///
    /// ```
    /// # use rillgraph::{Executor, Init, NO_FEEDS, NO_FETCHES, Predictor, Program, Tensor};
    /// let mut program = Program::new();
    /// program.guard(|g| {
    ///     let total = g.state("total", "f32[]", Init::Zeros);
    ///     g.assign(total, (total + g.input("x", "f32[]")).named("sum"));
    /// })?;
    /// # let mut executor = Executor::new();
    /// # executor.run(&program.startup(), NO_FEEDS, NO_FETCHES)?;
    /// let predictor = Predictor::keeping_state(&program, executor.scope(), ["sum"])?;
    /// let mut state = predictor.initial_state();
    /// let x = Tensor::scalar(2.0f32);
    /// predictor.run_with_state(&mut state, [("x", &x)])?;
    /// assert_eq!(predictor.run_with_state(&mut state, [("x", &x)])?, [Tensor::scalar(4.0f32)]);
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    pub fn keeping_state<'k>(
        program: &Program,
        scope: &Scope,
        outputs: impl IntoIterator<Item = impl Into<Key<'k>>>,
    ) -> Result<Self> {
        let (program, fetches) = keeping_updates(program, &Vec::from_iter(outputs.into_iter().map(Into::into)))?;
        Self::of_pruned(program, fetches, scope)
    }

    fn of_pruned(program: Program, fetches: Vec<Value>, scope: &Scope) -> Result<Self> {
        let mut request = Request { fetches: fetches.into(), ..Request::default() };
        let mut kept_state = Vec::new();
        let mut run_counter = None;
        for (position, (name, declared)) in program.graph.interface.declarations.iter().enumerate() {
            if declared.kind == Kind::Input {
                request.fed.push(position);
            } else if declared.kind.role() == Some(StateRole::RunCounter) {
                request.fed.push(position);
                run_counter = Some(RunCounter { position, next: scope.get(name).map_or(Ok(0), Tensor::item)?.into() });
            } else if declared.update.is_some() {
                kept_state.push(position);
            }
        }
        let settings = Settings::from_environment();
        let served = Served::new(Arc::clone(&program.graph), request, weights_of(&program.graph, scope)?, &settings)?;
        Ok(Self { program, served, kept_state, run_counter, workers: Workers::new(settings) })
    }

    /// Lets a run use at most this many threads, which is all cores by default. With 1, every run stays
    /// on its caller's thread, as does any that finds the others busy. The results are the same.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { workers: self.workers.with(|settings| settings.threads = threads), ..self }
    }

    /// Refuses a run that needs more bytes than this, as
    /// [`Executor::with_memory_limit`](crate::Executor::with_memory_limit) does. Runs that overlap each have the limit.
    pub fn with_memory_limit(self, bytes: usize) -> Self {
        Self { workers: self.workers.with(|settings| settings.memory_limit = bytes), ..self }
    }

    /// The pruned program, whose [inputs](Program::inputs) each run must feed.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Computes the outputs, in their order.
    pub fn run<'a, 'k>(
        &self,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
    ) -> Result<Vec<Tensor>> {
        self.run_on(&mut self.initial_state(), feeds, None)
    }

    /// Like [`run`](Self::run), but stops when `token` is cancelled or its deadline passes.
    ///
    /// The error then has the kind [`Cancelled`](crate::ErrorKind::Cancelled). Runs that do not have this token go on.
    pub fn run_cancellable<'a, 'k>(
        &self,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        token: &CancelToken,
    ) -> Result<Vec<Tensor>> {
        self.run_on(&mut self.initial_state(), feeds, Some(token))
    }

    /// The state that a caller starts with: what the scope had of the state that this predictor
    /// [keeps](Self::keeping_state).
    pub fn initial_state(&self) -> Scope {
        let names = self.kept_state.iter().map(|&position| Declared::at(&self.program.graph, position).name);
        names.filter_map(|name| Some((name, self.served.weights.find(name)?.clone()))).collect()
    }

    /// Computes the outputs from a caller's state, and updates that in place. A run that fails leaves it as it was.
    pub fn run_with_state<'a, 'k>(
        &self,
        state: &mut Scope,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
    ) -> Result<Vec<Tensor>> {
        self.run_on(state, feeds, None)
    }

    /// Like [`run_with_state`](Self::run_with_state), but stops when `token` is cancelled or its deadline passes. The state
    /// is then as it was.
    pub fn run_with_state_cancellable<'a, 'k>(
        &self,
        state: &mut Scope,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        token: &CancelToken,
    ) -> Result<Vec<Tensor>> {
        self.run_on(state, feeds, Some(token))
    }

    fn run_on<'a, 'k>(
        &self,
        state: &mut Scope,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        token: Option<&CancelToken>,
    ) -> Result<Vec<Tensor>> {
        check_cancelled(token)?;
        let count = self.count_run();
        let (request, feeds) = Request::resolve(&self.program.graph, feeds, std::iter::empty())?;
        self.run_resolved(request, &feeds, count.as_ref(), state, token)
    }

    /// Advances the run counter, if there is one, and returns its value for this run.
    fn count_run(&self) -> Option<Tensor> {
        self.run_counter.as_ref().map(|counter| Tensor::scalar(counter.next.fetch_add(1, Ordering::Relaxed)))
    }

    /// `request` has what the caller has fed, and `count` is the value of the run counter if there is one.
    fn run_resolved(
        &self,
        request: Request,
        feeds: &[Feed<'_>],
        count: Option<&Tensor>,
        state: &mut Scope,
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<Tensor>> {
        let graph = &*self.program.graph;
        let mut fed = feeds.iter().map(|feed| Declared::at(graph, feed.position));
        if let Some(Declared { name, .. }) = fed.find(|declared| !declared.is_input) {
            return Err(error!(Feed, "`{name}` is state, and a predictor takes only inputs"));
        }
        let counter =
            self.run_counter.as_ref().zip(count).map(|(counter, tensor)| Feed { position: counter.position, tensor });
        let feeds = [feeds, counter.as_slice()].concat();
        if feeds.len() < self.served.request.fed.len() {
            // Pruning for what was really fed fails with an error that names the missing input.
            PrunedProgram::new(graph, &Request { fetches: self.served.request.fetches.clone(), ..request })?;
        }
        let kept_state = || self.kept_state.iter().map(|&position| Declared::at(graph, position));
        for Declared { name, ty, .. } in kept_state() {
            let tensor = state.get(name).map_err(|error| error.hint("start from `Predictor::initial_state`"))?;
            require_state(name, ty, tensor, false)?;
        }

        self.workers.lend(|backend, slot| {
            let instance = self.served.instance(slot);
            kept_state().for_each(|declared| instance.weights.swap_value(state, declared.name));
            let outcome = self.served.run(backend, instance, &feeds, cancel);
            kept_state().for_each(|declared| instance.weights.swap_value(state, declared.name));
            outcome
        })
    }
}

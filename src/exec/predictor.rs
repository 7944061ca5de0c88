//! Serving a trained model from many threads.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::compile::{CompiledProgram, compile};
use super::cpu::CpuBackend;
use super::request::{Bindings, Declared, Feed, PrunedProgram, Request, require_state};
use super::scope::Scope;
use super::session::{LinkedProgram, RunContext, SegmentCaches};
use super::settings::Settings;
use crate::cancel::{CancelToken, check_cancelled};
use crate::error::{Result, error};
use crate::ir::{Key, Program, StateRole};
use crate::tensor::Tensor;

/// A program [pruned](Program::pruned) to some outputs and compiled with fixed weights, which any
/// number of threads can run at once.
///
/// What depends only on the weights is folded and packed once, by the first run, and shared. A run that
/// fails, as on an id out of range, changes no weights. A sequence's results have the same bits
/// whatever else is in its batch, unless the program itself mixes or pads sequences, or draws random numbers.
///
/// **A predictor never updates state.** It drops every [`assign`](crate::Guard::assign), even if an output reads that
/// state, so each run sees the value that the scope had. [`Program::dropped_updates`] lists such state. To carry a value
/// from run to run, make it an input and an output, or use an [`Executor`](crate::Executor).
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
    request: Request,
    compiled: Arc<CompiledProgram>,
    weights: Scope,
    /// Present if the program draws random numbers.
    run_counter: Option<RunCounter>,
    settings: Settings,
    /// The one worker that has a thread pool, once a run has made it.
    threaded_worker: Mutex<Option<Worker>>,
    /// The single-threaded workers that no run is using.
    idle_workers: Mutex<Vec<Worker>>,
}

/// The count of runs, from which random keys are derived. A predictor never writes state, so it feeds this instead.
struct RunCounter {
    /// The position of its declaration.
    position: usize,
    next: AtomicU64,
}

/// What one run at a time works with.
struct Worker {
    backend: CpuBackend,
    linked: LinkedProgram,
    caches: SegmentCaches,
    /// Shares the data of the predictor's weights.
    weights: Scope,
}

impl Worker {
    fn run(&mut self, feeds: &[Feed<'_>], bindings: Bindings<'_>, cancel: Option<&CancelToken>) -> Result<Vec<Tensor>> {
        let mut cx = RunContext::new(&mut self.backend, &mut self.caches, bindings, cancel);
        self.linked.run(&mut cx, &mut self.weights, feeds)
    }
}

impl std::fmt::Debug for Predictor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Predictor").field("threads", &self.settings.threads).finish_non_exhaustive()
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
        let graph = &*program.graph;
        let fetches = outputs.into_iter().map(|output| graph.interface.value(output)).collect::<Result<_>>()?;
        let mut request = Request { fetches, ..Request::default() };
        let mut weights = Scope::new();
        let mut run_counter = None;
        for position in 0..graph.interface.declarations.len() {
            let Declared { name, ty, is_input, .. } = Declared::at(graph, position);
            if is_input {
                request.fed.push(position);
            } else if graph.interface.declarations[position].kind.role() == Some(StateRole::RunCounter) {
                request.fed.push(position);
                run_counter = Some(RunCounter { position, next: scope.get(name).map_or(Ok(0), Tensor::item)?.into() });
            } else {
                let hint = "train the model, load its weights, or run its startup program";
                let tensor = scope.get(name).map_err(|error| error.hint(hint))?;
                require_state(name, ty, tensor, false)?;
                weights.set(name, tensor.clone());
            }
        }
        let request = request.with_folded_scalars(graph, &weights);
        let settings = Settings::from_environment();
        let compiled = Arc::new(compile(graph, &request, &settings)?);
        Ok(Self {
            program,
            request,
            compiled,
            weights,
            run_counter,
            settings,
            threaded_worker: Mutex::default(),
            idle_workers: Mutex::default(),
        })
    }

    /// Lets a run use at most this many threads, which is all cores by default. With 1, every run stays
    /// on its caller's thread, as does any that finds the others busy. The results are the same.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { settings: Settings { threads, ..self.settings }, threaded_worker: Mutex::default(), ..self }
    }

    /// Refuses a run that needs more bytes than this, as
    /// [`Executor::with_memory_limit`](super::Executor::with_memory_limit) does. Runs that overlap each have the limit.
    pub fn with_memory_limit(self, bytes: usize) -> Self {
        let settings = Settings { memory_limit: bytes, ..self.settings };
        Self { settings, threaded_worker: Mutex::default(), idle_workers: Mutex::default(), ..self }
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
        let count = self.count_run();
        let (request, feeds) = Request::resolve(&self.program.graph, feeds, std::iter::empty())?;
        self.run_resolved(request, &feeds, count.as_ref(), None)
    }

    /// Like [`run`](Self::run), but stops when `token` is cancelled or its deadline passes.
    ///
    /// The error then has the kind [`Cancelled`](crate::ErrorKind::Cancelled). Runs that do not have this token go on.
    pub fn run_cancellable<'a, 'k>(
        &self,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        token: &CancelToken,
    ) -> Result<Vec<Tensor>> {
        check_cancelled(Some(token))?;
        let count = self.count_run();
        let (request, feeds) = Request::resolve(&self.program.graph, feeds, std::iter::empty())?;
        self.run_resolved(request, &feeds, count.as_ref(), Some(token))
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
        if feeds.len() < self.request.fed.len() {
            // Pruning for what was really fed fails with an error that names the missing input.
            PrunedProgram::new(graph, &Request { fetches: self.request.fetches.clone(), ..request })?;
        }
        let bindings = self.compiled.pruned.bind(graph, &feeds)?;

        if self.settings.threads != 1
            && let Ok(mut threaded) = self.threaded_worker.try_lock()
        {
            let worker = threaded.take().map_or_else(|| self.new_worker(self.settings.threads), Ok)?;
            return threaded.insert(worker).run(&feeds, bindings, cancel);
        }
        let idle_workers = || self.idle_workers.lock().unwrap_or_else(PoisonError::into_inner);
        let idle = idle_workers().pop();
        let mut worker = idle.map_or_else(|| self.new_worker(1), Ok)?;
        let outcome = worker.run(&feeds, bindings, cancel);
        idle_workers().push(worker);
        outcome
    }

    fn new_worker(&self, threads: usize) -> Result<Worker> {
        let backend = CpuBackend::new(&self.settings.with_threads(threads))?;
        let weights = self.weights.clone();
        let mut linked = LinkedProgram::new(Arc::clone(&self.compiled));
        linked.link(&self.program.graph, &weights);
        Ok(Worker { backend, linked, caches: SegmentCaches::default(), weights })
    }
}

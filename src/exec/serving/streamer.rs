//! Serving a causal model a few steps at a time.

use std::borrow::BorrowMut;
use std::sync::Arc;

use rillgraph_kernels::attention::paged::PageLayout;
use smallvec::SmallVec;

use super::served::{Instance, Served, weights_of};
use super::stream::{Statics, Stream, StreamState};
use super::stream_feeds::{Batch, Steps, StreamFeeds, store_carries};
use super::workers::Workers;
use crate::cancel::{CancelToken, check_cancelled};
use crate::error::{Result, ensure, error};
use crate::exec::cpu::{CpuBackend, PagedCache, SharedBudget};
use crate::exec::request::{Bindings, Declared, Feed, Request};
use crate::exec::scope::Scope;
use crate::exec::settings::Settings;
use crate::ir::{Graph, Key, Program, Type, Value};
use crate::passes::{CacheShape, StreamInputs, Streamed, stream};
use crate::tensor::{DType, Tensor};
use crate::unique::unique;

/// The step-by-step form of a causal program, compiled with fixed weights, which any number of threads can run at once.
///
/// It opens [`Stream`]s, and each run gives some of them any number of new steps. The results have the same bits as one
/// run of the program over the whole sequence, however the steps are cut and whatever shares the batch. A run that fails
/// or is cancelled changes nothing. `docs/streams.md` lists what a program may contain.
///
/// ```
/// # use rillgraph::{Executor, NO_FEEDS, NO_FETCHES, Program, Steps, Streamer, Tensor};
/// let mut program = Program::new();
/// program.guard(|g| _ = g.input("x", "i64[seqs/steps]").sequence_cumsum().named("total"))?;
/// let streamer = Streamer::new(&program, Executor::new().scope(), ["total"])?;
/// let mut streams = [streamer.open(NO_FEEDS)?, streamer.open(NO_FEEDS)?];
///
/// let x = Tensor::new([3], [1i64, 2, 10])?.with_lengths([2, 1])?;
/// streamer.run(&mut streams, [("x", &x)], Steps::All)?;
/// let totals = streamer.run(&mut streams, [("x", &x)], Steps::Last)?;
/// assert_eq!(totals[0].as_slice::<i64>()?, [6, 20]);
/// # Ok::<(), rillgraph::Error>(())
/// ```
pub struct Streamer {
    id: u64,
    /// The user's program, pruned to the outputs. The two served ones begin with its declarations.
    program: Program,
    outputs: Vec<Value>,
    opening: Served,
    step: Served,
    /// The positions of the inputs that `open` is fed.
    static_inputs: Vec<usize>,
    inputs: StreamInputs,
    caches: Vec<CacheShape>,
    has_f16_cache: bool,
    max_length: Option<usize>,
    budget: Arc<SharedBudget>,
    workers: Workers<WorkerState>,
}

#[derive(Default)]
struct WorkerState {
    opening: Option<Instance>,
    step: Option<Instance>,
    feeds: Option<StreamFeeds>,
}

/// What the caller gives a run.
struct NewSteps<'a> {
    feeds: &'a [Feed<'a>],
    /// Where each stream's steps begin in the feeds, followed by the total number of steps.
    offsets: &'a [usize],
    wanted: Steps,
}

impl std::fmt::Debug for Streamer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Streamer").field("threads", &self.workers.settings.threads).finish_non_exhaustive()
    }
}

impl Streamer {
    /// Derives and compiles the step-by-step form of the outputs, with the weights that `scope` has now.
    ///
    /// Each output must be `[seqs/steps, ...]`, with the steps of an input. If one depends on a later step, the error has
    /// the kind [`Unsupported`](crate::ErrorKind::Unsupported), and names the op that looks ahead. As in a
    /// [`Predictor`](super::Predictor), dropout does nothing and assignments are dropped.
    pub fn new<'k>(
        program: &Program,
        scope: &Scope,
        outputs: impl IntoIterator<Item = impl Into<Key<'k>>>,
    ) -> Result<Self> {
        Self::of_keys(program, scope, &Vec::from_iter(outputs.into_iter().map(Into::into)))
    }

    fn of_keys(program: &Program, scope: &Scope, outputs: &[Key<'_>]) -> Result<Self> {
        let program = program.pruned(outputs.iter().copied())?;
        let graph = &*program.graph;
        let outputs: Vec<_> = outputs.iter().map(|&output| graph.interface.value(output)).collect::<Result<_>>()?;
        let Streamed { opening, opening_results, static_inputs, step, step_results, inputs, caches, max_length } =
            stream(graph, &outputs)?;

        let settings = Settings::from_environment();
        let weights = weights_of(graph, scope)?;
        let serve = |own: Graph, user_inputs: &[usize], fetches: Vec<Value>| {
            let own_inputs = graph.interface.declarations.len()..own.interface.declarations.len();
            let mut fed: SmallVec<_> = user_inputs.iter().copied().chain(own_inputs).collect();
            fed.sort_unstable();
            let request = Request { fed, fetches: fetches.into(), ..Request::default() };
            Served::new(Arc::new(own), request, weights.clone(), &settings)
        };
        Ok(Self {
            id: unique(),
            opening: serve(opening, &static_inputs, opening_results)?,
            step: serve(step, &inputs.of_user, step_results)?,
            program,
            outputs,
            static_inputs,
            inputs,
            caches,
            has_f16_cache: false,
            max_length,
            budget: SharedBudget::new(settings.memory_limit),
            workers: Workers::new(settings),
        })
    }

    /// Lets a run use at most this many threads, as [`Predictor::with_threads`](super::Predictor::with_threads) does.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { workers: self.workers.with(|settings| settings.threads = threads), ..self }
    }

    /// Refuses a run that needs more bytes than this for its results and intermediate values.
    pub fn with_memory_limit(self, bytes: usize) -> Self {
        Self { workers: self.workers.with(|settings| settings.memory_limit = bytes), ..self }
    }

    /// Limits the [bytes that all open streams hold](Self::cache_bytes), which may otherwise fill the machine's memory. What
    /// would need more fails with the kind [`Memory`](crate::ErrorKind::Memory).
    pub fn with_cache_limit(self, bytes: usize) -> Self {
        Self { budget: SharedBudget::new(bytes), ..self }
    }

    /// Sets the dtype of cached keys and values. It is `f32` by default, and `f16` halves their memory and the time to read
    /// them. Any other dtype is an error.
    ///
    /// With `f16`, results differ slightly from those of a run over the whole sequence. They still depend neither on how the steps
    /// are cut nor on the batch. A key or value beyond 65,504 in magnitude becomes infinite.
    pub fn with_cache_dtype(self, dtype: DType) -> Result<Self> {
        ensure!(
            matches!(dtype, DType::F32 | DType::F16),
            Config,
            "keys and values are cached as f32 or f16, not {dtype}"
        );
        Ok(Self { has_f16_cache: dtype == DType::F16, ..self })
    }

    /// Refuses a run that would make a stream longer than this. It cannot raise the [limit](Self::max_length).
    pub fn with_max_length(self, steps: usize) -> Self {
        Self { max_length: Some(self.max_length.map_or(steps, |known| known.min(steps))), ..self }
    }

    /// For our own tests, and no part of the stable interface: runs as a stressed executor does.
    #[doc(hidden)]
    pub fn stressed(self) -> Self {
        Self { workers: self.workers.with(|settings| settings.is_stressed = true), ..self }
    }

    /// The most steps that a stream can have. A program that looks its positions up in a table has a limit by itself.
    pub fn max_length(&self) -> Option<usize> {
        self.max_length
    }

    /// The bytes that all open streams hold: their pages of keys and values, their recurrent state, and what was computed
    /// when they were opened. What forks share counts once.
    pub fn cache_bytes(&self) -> usize {
        self.budget.used()
    }

    /// The inputs that each run must be fed, with their types: those with the new steps, and any that all sequences share.
    pub fn step_inputs(&self) -> impl Iterator<Item = (&str, &Type)> {
        self.described(&self.inputs.of_user)
    }

    /// The inputs that [`open`](Self::open) must be fed, with their types.
    pub fn static_inputs(&self) -> impl Iterator<Item = (&str, &Type)> {
        self.described(&self.static_inputs)
    }

    fn described<'a>(&'a self, positions: &'a [usize]) -> impl Iterator<Item = (&'a str, &'a Type)> {
        positions.iter().map(|&position| Declared::at(&self.program.graph, position)).map(|it| (it.name, it.ty))
    }

    /// The types of the outputs, in their order.
    pub fn output_types(&self) -> impl Iterator<Item = &Type> {
        self.outputs.iter().map(|&output| &self.program.graph.block.types[output])
    }

    /// Opens a sequence that has had no steps.
    ///
    /// `feeds` are the inputs that are given once, such as an encoder's source, each as a batch of one sequence. What depends
    /// only on them is computed now.
    pub fn open<'a, 'k>(&self, feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>) -> Result<Stream> {
        self.open_resolved(&Request::resolve(&self.program.graph, feeds, std::iter::empty())?.1)
    }

    fn open_resolved(&self, feeds: &[Feed<'_>]) -> Result<Stream> {
        let bindings = self.check_feeds(feeds, &self.static_inputs, "opening a stream")?;
        let position = self.program.graph.interface.declarations.len();
        let batch =
            Declared::at(&self.opening.graph, position).ty.shape()[0].atom().expect("a symbol counts sequences");
        if self.static_inputs().any(|(_, ty)| ty.binds(batch)) {
            let count = bindings.size(&batch.clone().into());
            ensure!(count == 1, Feed, "a stream is opened with one sequence, but the feeds have {count}");
        }
        let one_sequence = Tensor::zeros(DType::Bool, [1, 0])?;
        let feeds = [feeds, &[Feed { position, tensor: &one_sequence }]].concat();
        self.workers.lend(|backend, worker| {
            let results = self.opening.run(backend, self.opening.instance(&mut worker.opening), &feeds, None)?;
            Ok(Stream { state: self.first_state(backend, &results)? })
        })
    }

    /// The state of a new stream, from the results of the opening.
    fn first_state(&self, backend: &CpuBackend, results: &[Tensor]) -> Result<StreamState> {
        let (carries, rest) = results.split_at(self.inputs.carries.len());
        let (values, cached) = rest.split_at(self.inputs.statics.len());
        let bytes = |tensors: &[Tensor]| tensors.iter().map(|tensor| tensor.as_bytes().len()).sum();
        let carries_charge = self.budget.charge(bytes(carries))?;
        let is_static_cache = self.caches.iter().map(|shape| shape.is_static).collect();
        let statics = Statics {
            id: unique(),
            values: values.to_vec(),
            is_static_cache,
            _charge: self.budget.charge(bytes(values))?,
        };

        let mut cached = cached.as_chunks().0.iter();
        let mut caches = Vec::new();
        for &CacheShape { heads, key_width, value_width, window, is_static } in &self.caches {
            let mut cache =
                PagedCache::new(PageLayout { heads, key_width, value_width, is_f16: self.has_f16_cache }, window);
            if is_static && let Some([keys, values]) = cached.next() {
                cache.extend(backend.isa(), keys.shape()[0], [keys.as_slice()?, values.as_slice()?], &self.budget)?;
            }
            caches.push(cache);
        }
        let carries = Vec::from_iter(carries.iter().map(Tensor::as_bytes)).concat();
        Ok(StreamState { streamer: self.id, len: 0, caches, carries, carries_charge, statics: Arc::new(statics) })
    }

    /// Gives each stream its new steps, and computes the outputs for them.
    ///
    /// Each ragged feed has one sequence for each stream, in their order, which may be empty. `streams` may hold the streams
    /// themselves, or mutable references to them.
    pub fn run<'a, 'k, S: BorrowMut<Stream>>(
        &self,
        mut streams: &mut [S],
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        steps: Steps,
    ) -> Result<Vec<Tensor>> {
        let (_, feeds) = Request::resolve(&self.program.graph, feeds, std::iter::empty())?;
        self.run_resolved(&mut streams, &feeds, steps, None)
    }

    /// Like [`run`](Self::run), but stops when `token` is cancelled or its deadline passes.
    pub fn run_cancellable<'a, 'k, S: BorrowMut<Stream>>(
        &self,
        mut streams: &mut [S],
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        steps: Steps,
        token: &CancelToken,
    ) -> Result<Vec<Tensor>> {
        check_cancelled(Some(token))?;
        let (_, feeds) = Request::resolve(&self.program.graph, feeds, std::iter::empty())?;
        self.run_resolved(&mut streams, &feeds, steps, Some(token))
    }

    fn run_resolved(
        &self,
        batch: &mut dyn Batch,
        feeds: &[Feed<'_>],
        steps: Steps,
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<Tensor>> {
        let bindings = self.check_feeds(feeds, &self.inputs.of_user, "a run of streams")?;
        let offsets = bindings.offsets(&self.program.graph.block.types[self.outputs[0]].shape()[0]);
        self.check_batch(batch, offsets, steps)?;
        let new_steps = |index: usize| offsets[index + 1] - offsets[index];

        self.workers.lend(|backend, worker| {
            let outcome =
                self.run_step_program(backend, worker, batch, NewSteps { feeds, offsets, wanted: steps }, cancel);
            for index in 0..batch.len() {
                let state = batch.state_mut(index);
                if outcome.is_ok() {
                    state.len += new_steps(index);
                    state.growing_caches().for_each(|cache| cache.commit(new_steps(index)));
                } else {
                    state.truncate(state.len);
                }
            }
            let mut results = outcome?;
            backend.spare_results.clear();
            backend.spare_results.extend(results.drain(self.outputs.len()..));
            store_carries(batch, &backend.spare_results);
            if steps == Steps::Last {
                results.iter_mut().for_each(Tensor::drop_levels);
            }
            Ok(results)
        })
    }

    /// Runs the new steps, and leaves them in the caches uncommitted.
    fn run_step_program(
        &self,
        backend: &mut CpuBackend,
        worker: &mut WorkerState,
        batch: &mut dyn Batch,
        NewSteps { feeds: user_feeds, offsets, wanted }: NewSteps<'_>,
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<Tensor>> {
        let own_feeds = worker.feeds.take().map_or_else(|| StreamFeeds::new(&self.step.graph, &self.inputs), Ok)?;
        let own_feeds = worker.feeds.insert(own_feeds);
        own_feeds.fill(batch, offsets, wanted)?;
        let feeds: SmallVec<[Feed<'_>; 64]> = user_feeds.iter().copied().chain(own_feeds.feeds(&self.inputs)).collect();
        for (index, rows) in offsets.windows(2).enumerate() {
            batch
                .state_mut(index)
                .growing_caches()
                .try_for_each(|cache| cache.reserve(rows[1] - rows[0], &self.budget))?;
        }

        backend.caches.extend((0..batch.len()).map(|index| std::mem::take(&mut batch.state_mut(index).caches)));
        let outcome = self.step.run(backend, self.step.instance(&mut worker.step), &feeds, cancel);
        backend.caches.drain(..).enumerate().for_each(|(index, caches)| batch.state_mut(index).caches = caches);
        outcome
    }

    /// Checks that the feeds are exactly the `expected` inputs, and have their types. `action` is what they are for.
    fn check_feeds<'a>(&'a self, feeds: &[Feed<'a>], expected: &[usize], action: &str) -> Result<Bindings<'a>> {
        let graph = &*self.program.graph;
        if let Some(feed) = feeds.iter().find(|feed| !expected.contains(&feed.position)) {
            let Declared { name, is_input, .. } = Declared::at(graph, feed.position);
            let error = error!(Feed, "{action} does not take `{name}`");
            return Err(error.hint(match is_input {
                true if self.static_inputs.contains(&feed.position) => "it is given once, when a stream is opened",
                true => "it is given to each run",
                false => "it is state, and a streamer takes only inputs",
            }));
        }
        if let Some(&missing) = expected.iter().find(|&&position| !feeds.iter().any(|feed| feed.position == position)) {
            let Declared { name, ty, origin, .. } = Declared::at(graph, missing);
            return Err(error!(Feed, "{action} needs the input `{name}`, {ty}").at(origin));
        }
        Bindings::new(graph, feeds)
    }

    /// Checks that each stream can take its new steps, whose offsets are given.
    fn check_batch(&self, batch: &dyn Batch, offsets: &[usize], steps: Steps) -> Result<()> {
        let (count, fed) = (batch.len(), offsets.len() - 1);
        ensure!(count > 0, Feed, "a run needs at least one stream");
        ensure!(count == fed, Feed, "there are {count} streams, but the feeds have steps for {fed}");
        for (index, rows) in offsets.windows(2).enumerate() {
            let state = &batch.stream(index).state;
            ensure!(state.streamer == self.id, State, "stream {index} was opened by another streamer");
            let len = state.len + rows[1] - rows[0];
            ensure!(len > state.len || steps == Steps::All, Feed, "stream {index} has no new step, and so no last one");
            if let Some(limit) = self.max_length.filter(|&limit| len > limit) {
                return Err(error!(
                    Run,
                    "stream {index} would have {len} steps, but the model has only {limit} positions"
                ));
            }
        }
        Ok(())
    }
}

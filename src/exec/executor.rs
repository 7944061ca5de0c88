//! The executor: the public entry point for running programs.

use rillgraph_kernels::Isa;

use super::inspect::{Explanation, Profile};
use super::request::{Fetches, Request};
use super::scope::Scope;
use super::session::Session;
use super::settings::Settings;
use crate::cancel::CancelToken;
use crate::error::{Result, ensure};
use crate::ir::{Key, Program};
use crate::tensor::Tensor;

/// Compiles and runs programs, and holds their state.
///
/// A program is compiled once for each set of feed names and fetches, and that plan serves every
/// batch size and every set of lengths. Results have the same bits at any thread count.
///
/// ```
/// # use rillgraph::{Executor, Init, Program, Tensor};
/// let mut program = Program::new();
/// program.guard(|g| {
///     let total = g.state("total", [], Init::Zeros);
///     g.assign(total, total + g.input("x", "f32[n]").sum());
/// })?;
/// let mut executor = Executor::new();
/// executor.run(&program, [("x", &Tensor::new([2], [1f32, 2.0])?)], ["total"])?;
/// let [total] = executor.run(&program, [("x", &Tensor::new([1], [4f32])?)], ["total"])?;
/// assert_eq!(total.item::<f32>()?, 7.0);
/// # Ok::<(), rillgraph::Error>(())
/// ```
pub struct Executor {
    scope: Scope,
    session: Session,
}

impl Default for Executor {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for Executor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Executor").field("threads", &self.session.settings.threads).finish_non_exhaustive()
    }
}

impl Executor {
    /// An executor with no state, that optimises, and uses all cores for runs that are large enough.
    ///
    /// Its kernels use the CPU's best instruction set, unless the environment variable
    /// `RILLGRAPH_ISA` names a lower one: `avx512`, `avx2`, `neon`, `portable`, or one of their
    /// [extensions](crate::precision#instruction-sets).
    pub fn new() -> Self {
        Self { scope: Scope::new(), session: Session::new(Settings::from_environment()) }
    }

    /// Changes the settings, which discards all that was compiled or started under the old ones.
    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.session.settings);
        Self { session: Session::new(self.session.settings), ..self }
    }

    /// Starts from this state, such as that of a loaded checkpoint. Weights that it lacks get fresh values from their
    /// initializers, unless the executor is [strict](Self::with_strict_state).
    pub fn with_scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// Makes a run fail, with an error of kind [`State`](crate::ErrorKind::State), if the scope lacks a parameter or
    /// other model state that the run reads, or has any that the program does not declare.
    ///
    /// Use it whenever weights are loaded. Fresh weights then come only from running a
    /// [startup program](Program::startup). The state of optimizers and random draws is not checked, and starts at
    /// zero if it is missing.
    pub fn with_strict_state(self, is_strict: bool) -> Self {
        self.with(|settings| settings.has_strict_state = is_strict)
    }

    /// Uses at most this many threads, the caller's among them, and no more than the machine can run at once. Runs fail
    /// unless it is 1 to 1,024.
    pub fn with_threads(self, threads: usize) -> Self {
        self.with(|settings| settings.threads = threads)
    }

    /// Refuses a run whose results and intermediate values need more bytes than this, before it allocates them.
    ///
    /// On Linux the default is the memory of the machine, or the lowest limit of the process's cgroup and its
    /// ancestors, as a container, systemd or Slurm sets it. Elsewhere there is no limit.
    pub fn with_memory_limit(self, bytes: usize) -> Self {
        self.with(|settings| settings.memory_limit = bytes)
    }

    /// For our own tests, and no part of the stable interface: spreads even the smallest work over threads, verifies
    /// plans, poisons working memory before use, and panics if a kernel writes between two buffers.
    #[doc(hidden)]
    pub fn stressed(self) -> Self {
        self.with(|settings| settings.is_stressed = true)
    }

    /// For our own benchmarks, and no part of the stable interface: divides work for this many threads, but runs it all
    /// on the caller's, and times it.
    #[doc(hidden)]
    pub fn simulating(self, threads: usize) -> Self {
        self.with_threads(threads).with(|settings| settings.is_simulated = true)
    }

    /// For each stage that has been [simulated](Self::simulating) since the last call, the time of each thread's tasks.
    #[doc(hidden)]
    pub fn take_simulated_times(&mut self) -> Result<Vec<Vec<std::time::Duration>>> {
        Ok(self.session.backend()?.take_simulated_times())
    }

    /// Turns optimisation on or off. Without it, each op that a run needs is computed as written.
    pub fn with_optimization(self, optimizes: bool) -> Self {
        self.with(|settings| settings.optimizes = optimizes)
    }

    /// Makes runs stop at the first NaN, with an error of kind [`Nan`](crate::ErrorKind::Nan) that names
    /// the op, its line, and the step of each loop around it. A gradient op has its forward op's line.
    ///
    /// Feeds and state are checked too. Infinities, such as those of a mask, pass. Runs are slower, since
    /// each op is computed as written.
    pub fn with_nan_check(self, checks: bool) -> Self {
        self.with(|settings| settings.checks_nan = checks)
    }

    /// Computes the fetches from the feeds, and applies the program's updates to the state.
    ///
    /// Only the inputs that those need must be fed, unless a [reader](crate::Guard::read_file) gives them.
    /// Feeding a parameter or other state overrides it for this run, and leaves the stored value alone.
    /// Fetching state gives its value after the run. State that is missing is first made by its initializer,
    /// unless the executor is [strict](Self::with_strict_state). A run that fails changes nothing.
    pub fn run<'a, 'k, 'f, F: Fetches<'f>>(
        &mut self,
        program: &Program,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        fetches: F,
    ) -> Result<F::Output> {
        let (request, feeds) = Request::resolve(&program.graph, feeds, fetches.keys())?;
        self.session.run(&mut self.scope, program, request, &feeds, None).map(F::collect)
    }

    /// Like [`run`](Self::run), but stops when `token` is cancelled or its deadline passes.
    ///
    /// The error then has the kind [`Cancelled`](crate::ErrorKind::Cancelled). The state and any readers are as they
    /// were, and the executor can run again.
    pub fn run_cancellable<'a, 'k, 'f, F: Fetches<'f>>(
        &mut self,
        program: &Program,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        fetches: F,
        token: &CancelToken,
    ) -> Result<F::Output> {
        let (request, feeds) = Request::resolve(&program.graph, feeds, fetches.keys())?;
        self.session.run(&mut self.scope, program, request, &feeds, Some(token)).map(F::collect)
    }

    /// The state store.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// The state store, to set values in.
    pub fn scope_mut(&mut self) -> &mut Scope {
        &mut self.scope
    }

    /// Compiles what [`run`](Self::run) would, and tells how, without running it or moving any reader.
    pub fn explain<'a, 'k, 'f>(
        &self,
        program: &Program,
        feeds: impl IntoIterator<Item = (impl Into<Key<'k>>, &'a Tensor)>,
        fetches: impl Fetches<'f>,
    ) -> Result<Explanation> {
        let (request, feeds) = Request::resolve(&program.graph, feeds, fetches.keys())?;
        let request = request.with_folded_scalars(&program.graph, &self.scope);
        Explanation::new(&program.graph, &request, &feeds, &self.session.settings)
    }

    /// Times every op of the runs that `work` makes, and returns its result with the profile.
    ///
    /// ```
    /// # use rillgraph::{Executor, Program, Tensor};
    /// # let mut program = Program::new();
    /// # program.guard(|g| _ = g.input("x", [2]).tanh().named("y"))?;
    /// # let (mut executor, x) = (Executor::new(), Tensor::new([2], [1f32, 2.0])?);
    /// let (_, profile) = executor.profile(|executor| executor.run(&program, [("x", &x)], ["y"]))?;
    /// println!("{profile}");
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    pub fn profile<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Profile)> {
        let has_clock = !cfg!(all(target_family = "wasm", target_os = "unknown"));
        ensure!(has_clock, Unsupported, "a profile needs a clock, and this target has none");
        self.session.backend()?.start_recording();
        let outcome = work(self);
        let recorders = self.session.backend()?.stop_recording();
        Ok((outcome?, Profile::new(recorders)))
    }

    /// How many plans it has compiled. This stops growing once each kind of run has been seen.
    pub fn plans_compiled(&self) -> usize {
        self.session.plans_compiled()
    }

    /// The instruction set of its kernels, or an error if `RILLGRAPH_ISA` names none.
    pub fn instruction_set(&self) -> Result<&'static str> {
        self.session.settings.isa.clone().map(Isa::family)
    }

    /// Like [`instruction_set`](Self::instruction_set), with any extension that [narrow](crate::precision) matmuls use:
    /// `avx512bf16`, `avx512vnni`, `avxvnni` or `neondot`.
    pub fn narrow_instruction_set(&self) -> Result<&'static str> {
        self.session.settings.isa.clone().map(Isa::name)
    }
}

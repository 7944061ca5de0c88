//! An executor's options, and their defaults on this machine.

mod memory;

use rillgraph_kernels::Isa;

use self::memory::system_memory;
use crate::error::{Result, error};

/// The environment variable that limits the instruction set.
const ISA_VARIABLE: &str = "RILLGRAPH_ISA";
pub(crate) const MAX_THREADS: usize = 1024;

/// How runs are compiled, and what they run on.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// The instruction set of the kernels. If the environment names an unknown one, runs report this error.
    pub(crate) isa: Result<Isa>,
    pub(crate) threads: usize,
    /// How many threads the machine can run at once.
    pub(crate) cores: usize,
    /// Set by benchmarks. Work is then divided for all `threads`, but timed on the caller's.
    pub(crate) is_simulated: bool,
    /// The most bytes that a run may allocate for its results and intermediate values.
    pub(crate) memory_limit: usize,
    /// Set by tests. Even the smallest work is then spread over threads, and plans and arenas are checked.
    pub(crate) is_stressed: bool,
    pub(crate) optimizes: bool,
    pub(crate) checks_nan: bool,
    /// Whether a run refuses model state that is missing or unknown.
    pub(crate) has_strict_state: bool,
}

impl Settings {
    pub(crate) fn from_environment() -> Self {
        let isa_limit = std::env::var_os(ISA_VARIABLE).map(|name| name.to_string_lossy().into_owned());
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
        Self {
            isa: Isa::at_most(isa_limit.as_deref()).map_err(|why| error!(Config, "{ISA_VARIABLE}: {why}")),
            threads: cores,
            cores,
            is_simulated: false,
            memory_limit: system_memory(),
            is_stressed: false,
            optimizes: true,
            checks_nan: false,
            has_strict_state: false,
        }
    }

    /// These settings with another number of threads.
    pub(crate) fn with_threads(&self, threads: usize) -> Self {
        Self { threads, ..self.clone() }
    }
}

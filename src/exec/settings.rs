//! An executor's options, and their defaults on this machine.

use std::sync::LazyLock;

use rillgraph_kernels::Isa;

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
    /// The most bytes that a run may allocate for its results and intermediate values.
    pub(crate) memory_limit: usize,
    /// Set by tests. Even the smallest work is then spread over threads, and plans and arenas are checked.
    pub(crate) is_stressed: bool,
    pub(crate) optimizes: bool,
    pub(crate) checks_nan: bool,
}

impl Settings {
    pub(crate) fn from_environment() -> Self {
        let isa_limit = std::env::var_os(ISA_VARIABLE).map(|name| name.to_string_lossy().into_owned());
        Self {
            isa: Isa::at_most(isa_limit.as_deref()).map_err(|why| error!(Config, "{ISA_VARIABLE}: {why}")),
            threads: std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS)),
            memory_limit: system_memory(),
            is_stressed: false,
            optimizes: true,
            checks_nan: false,
        }
    }

    /// These settings with another number of threads.
    pub(crate) fn with_threads(&self, threads: usize) -> Self {
        Self { threads, ..self.clone() }
    }
}

/// The memory of the machine or container, on Linux. Asking for more would succeed there, and the kernel would then
/// kill the process, so this is the default limit.
fn system_memory() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| lowest_memory_limit(&|path| std::fs::read_to_string(path).ok()));
    *BYTES
}

/// The lowest of the machine's memory and its cgroup limits, from the files that `read` gives.
fn lowest_memory_limit(read: &dyn Fn(&str) -> Option<String>) -> usize {
    let kib = |line: &str| line.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse::<usize>().ok();
    let machine = read("/proc/meminfo").and_then(|text| text.lines().find_map(kib)).map(|kib| kib.saturating_mul(1024));
    let cgroups = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let container = cgroups.into_iter().filter_map(|path| read(path)?.trim().parse().ok());
    container.chain(machine).min().unwrap_or(isize::MAX as usize)
}

#[test]
fn the_lowest_memory_limit_counts() {
    let limit = |cgroup: &str| {
        lowest_memory_limit(&|path| match path {
            "/proc/meminfo" => Some("MemTotal:   4 kB\nMemFree: 1 kB\n".into()),
            _ => Some(cgroup.into()),
        })
    };
    assert_eq!([limit("max\n"), limit("100\n"), limit("5000\n")], [4096, 100, 4096]);
}

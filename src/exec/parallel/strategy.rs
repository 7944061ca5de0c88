//! The options of a parallel executor.

use std::sync::Arc;

use super::ranks::Ranks;
use crate::error::{Result, ensure, error};
use crate::exec::settings::Settings;

/// The environment variable that sets the default number of replicas.
const REPLICAS_VARIABLE: &str = "CPU_NUM";
const MAX_REPLICAS: usize = 1024;

/// How a [`ParallelExecutor`](crate::ParallelExecutor) shares out a batch.
#[derive(Clone, Debug, Default)]
pub struct BuildStrategy {
    replicas: Option<usize>,
    balances: bool,
    symbol: Option<String>,
    /// The job, which may have only this rank.
    pub(crate) ranks: Option<Arc<Ranks>>,
}

impl BuildStrategy {
    /// As many replicas as the environment variable `CPU_NUM` says, or else as there are cores.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of replicas, from 1 to 1,024.
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas: Some(replicas), ..self }
    }

    /// Sets whether the records of a short step, the last of a pass, are dealt out evenly. Otherwise some
    /// replicas get less or nothing. That changes who does the work, and not its result.
    pub fn data_balance(self, balances: bool) -> Self {
        Self { balances, ..self }
    }

    /// Names the size along which feeds are split, such as `batch` for `f32[steps, batch, 8]`. By default it
    /// is the leading one of the first input that is fed, in the order of declaration.
    pub fn shard(self, symbol: &str) -> Self {
        Self { symbol: Some(symbol.to_owned()), ..self }
    }
}

/// What a [`ParallelExecutor`](crate::ParallelExecutor) runs on.
#[derive(Clone, Debug, Default)]
pub struct ExecutionStrategy {
    threads: Option<usize>,
    memory: Option<usize>,
    checks_nan: bool,
    has_strict_state: bool,
}

impl ExecutionStrategy {
    /// As many threads as there are cores.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses at most this many threads for all replicas together, from 1 to 1,024. That changes no bits.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// See [`Executor::with_memory_limit`](crate::Executor::with_memory_limit). Each replica has the limit.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// See [`Executor::with_nan_check`](crate::Executor::with_nan_check).
    pub fn nan_check(self, checks_nan: bool) -> Self {
        Self { checks_nan, ..self }
    }

    /// See [`Executor::with_strict_state`](crate::Executor::with_strict_state). Each rank checks its own scope.
    pub fn strict_state(self, is_strict: bool) -> Self {
        Self { has_strict_state: is_strict, ..self }
    }

    pub(super) fn settings(&self) -> Settings {
        let defaults = Settings::from_environment();
        Settings {
            threads: self.threads.unwrap_or(defaults.threads),
            memory_limit: self.memory.unwrap_or(defaults.memory_limit),
            checks_nan: self.checks_nan,
            has_strict_state: self.has_strict_state,
            ..defaults
        }
    }
}

/// A [`BuildStrategy`] that has been checked, with its defaults filled in.
pub(super) struct Strategy {
    /// The number of replicas in this process.
    pub(super) replicas: usize,
    /// Whether the items of a short step are divided evenly between the replicas.
    pub(super) balances: bool,
    /// The size to divide, if the user has named one.
    pub(super) symbol: Option<Arc<str>>,
    /// The job, if it has other processes.
    pub(super) ranks: Option<Arc<Ranks>>,
}

impl Strategy {
    pub(super) fn new(build: BuildStrategy) -> Result<Self> {
        let replicas = match build.replicas {
            Some(replicas) => replicas,
            None => default_replicas(if build.ranks.is_some() { 1 } else { Settings::from_environment().threads })?,
        };
        let source = if build.replicas.is_some() { "the replica count" } else { REPLICAS_VARIABLE };
        ensure!((1..=MAX_REPLICAS).contains(&replicas), Config, "{source} must be 1 to {MAX_REPLICAS}, not {replicas}");
        Ok(Self {
            replicas,
            balances: build.balances,
            symbol: build.symbol.map(Into::into),
            ranks: build.ranks.filter(|ranks| ranks.size() > 1),
        })
    }

    /// Whether there is more than one replica, counting those of all ranks.
    pub(super) fn divides_batches(&self) -> bool {
        self.replicas > 1 || self.ranks.is_some()
    }
}

/// The number of replicas that the environment asks for, or else `fallback`.
fn default_replicas(fallback: usize) -> Result<usize> {
    let text = std::env::var_os(REPLICAS_VARIABLE).unwrap_or_default();
    match text.to_string_lossy().trim() {
        "" => Ok(fallback),
        text => {
            text.parse().map_err(|_| error!(Config, "{REPLICAS_VARIABLE} must be a number of replicas, not {text:?}"))
        }
    }
}

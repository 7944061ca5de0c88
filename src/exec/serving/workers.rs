//! The working memory and threads of the runs that overlap.

use std::sync::{Mutex, PoisonError};

use crate::error::Result;
use crate::exec::cpu::CpuBackend;
use crate::exec::settings::Settings;

/// Workers that each serve one run at a time. A worker is a backend, and whatever else `T` keeps from run to run.
pub(super) struct Workers<T> {
    pub(super) settings: Settings,
    /// The one worker that has a thread pool, once a run has made it.
    threaded: Mutex<Option<(CpuBackend, T)>>,
    /// The single-threaded workers that no run is using.
    idle: Mutex<Vec<(CpuBackend, T)>>,
}

impl<T: Default> Workers<T> {
    pub(super) fn new(settings: Settings) -> Self {
        Self { settings, threaded: Mutex::default(), idle: Mutex::default() }
    }

    /// New workers with changed settings.
    pub(super) fn with(self, change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = self.settings;
        change(&mut settings);
        Self::new(settings)
    }

    /// Lends `run` the worker with the thread pool if that is free, and otherwise one that stays on this thread.
    pub(super) fn lend<R>(&self, run: impl FnOnce(&mut CpuBackend, &mut T) -> Result<R>) -> Result<R> {
        let new_worker = |threads| Ok((CpuBackend::new(&self.settings.with_threads(threads))?, T::default()));
        if self.settings.threads != 1
            && let Ok(mut threaded) = self.threaded.try_lock()
        {
            let worker = threaded.take().map_or_else(|| new_worker(self.settings.threads), Ok)?;
            let (backend, state) = threaded.insert(worker);
            return run(backend, state);
        }
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let worker = idle().pop();
        let (mut backend, mut state) = worker.map_or_else(|| new_worker(1), Ok)?;
        let outcome = run(&mut backend, &mut state);
        idle().push((backend, state));
        outcome
    }
}

//! How much memory a run may still allocate, and how much the streams of one model may keep between runs.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Result, error};

/// A run's memory limit, and how much of it is in use.
///
/// It is passed by value, so what a function charges to it is released when that function returns.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MemoryBudget {
    limit: usize,
    used: usize,
}

impl MemoryBudget {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, used: 0 }
    }

    /// The budget that is left after allocating `bytes`, or an error if that would pass the limit.
    #[inline]
    pub(crate) fn after(self, bytes: usize) -> Result<Self> {
        let limit = self.limit;
        match self.used.saturating_add(bytes) {
            used if used <= limit => Ok(Self { limit, used }),
            usize::MAX => Err(error!(Memory, "the run needs more memory than can be addressed")),
            used => Err(error!(Memory, "the run needs {used} bytes of memory or more, but its limit is {limit}")),
        }
    }
}

/// A limit on memory that outlives runs, and that many threads allocate.
pub(crate) struct SharedBudget {
    limit: usize,
    used: AtomicUsize,
}

/// Bytes that count against a [`SharedBudget`] until this is dropped.
pub(crate) struct Charge {
    budget: Arc<SharedBudget>,
    bytes: usize,
}

impl SharedBudget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(crate) fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge> {
        let limit = self.limit;
        match self.used.fetch_update(Relaxed, Relaxed, |used| used.checked_add(bytes).filter(|&sum| sum <= limit)) {
            Ok(_) => Ok(Charge { budget: Arc::clone(self), bytes }),
            Err(used) => {
                let error =
                    error!(Memory, "the streams need {bytes} more bytes, but hold {used} of the {limit} allowed");
                Err(error.hint("close a stream, or raise the cache limit"))
            }
        }
    }
}

impl Charge {
    /// Charges as many bytes again.
    pub(crate) fn repeated(&self) -> Result<Charge> {
        self.budget.charge(self.bytes)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}

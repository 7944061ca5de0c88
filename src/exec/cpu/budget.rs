//! How much memory a run may still allocate.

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

//! Stopping a run from another thread, or at a deadline.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crate::error::{Result, ensure};

/// Stops the runs that it is given to, when any thread [cancels](Self::cancel) it or when its deadline passes.
///
/// Give it to `run_cancellable` of an [`Executor`](crate::Executor::run_cancellable), a
/// [`Predictor`](crate::Predictor::run_cancellable) or a
/// [`ParallelExecutor`](crate::ParallelExecutor::run_cancellable). A run that it stops fails with
/// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), and like any failed run changes nothing.
///
/// A run looks at its token when it starts, between kernel calls, and at each step of a loop. It does not interrupt
/// one kernel, compilation, or a reader that waits for its source. Once a run has overwritten more state than it can
/// cheaply put back, it finishes and succeeds.
///
/// Cancelling a token cancels all its clones, for good. Each clone has a deadline of its own.
///
/// ```
/// # use std::time::Duration;
/// # use rillgraph::{CancelToken, ErrorKind, Executor, Program, Tensor};
/// let mut program = Program::new();
/// program.guard(|g| _ = g.while_loop(g.input("x", []), |x| x.less(1.0), |x| (x * 2.0, [])).0.named("y"))?;
///
/// // Doubling zero never ends.
/// let token = CancelToken::new().with_timeout(Duration::from_millis(10));
/// let outcome = Executor::new().run_cancellable(&program, [("x", &Tensor::scalar(0f32))], ["y"], &token);
/// assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct CancelToken {
    was_cancelled: Arc<AtomicBool>,
    deadline: Option<Instant>,
}

impl CancelToken {
    /// A token that has not been cancelled, and has no deadline.
    pub fn new() -> Self {
        Self::default()
    }

    /// This token with a deadline, which its other clones do not get. If it has one already, the earlier counts.
    #[must_use]
    pub fn with_deadline(self, deadline: Instant) -> Self {
        Self { deadline: Some(self.deadline.map_or(deadline, |own| own.min(deadline))), ..self }
    }

    /// This token with a [deadline](Self::with_deadline) that is `timeout` from now. It is absent on
    /// `wasm32-unknown-unknown`, which has no clock.
    #[cfg(not(all(target_family = "wasm", target_os = "unknown")))]
    #[must_use]
    pub fn with_timeout(self, timeout: std::time::Duration) -> Self {
        match Instant::now().checked_add(timeout) {
            Some(deadline) => self.with_deadline(deadline),
            None => self,
        }
    }

    /// Tells the runs that have this token or a clone of it to stop. It does not wait for them.
    pub fn cancel(&self) {
        self.was_cancelled.store(true, Ordering::Release);
    }

    /// Whether it has been cancelled, or its deadline has passed.
    pub fn is_cancelled(&self) -> bool {
        self.was_cancelled.load(Ordering::Acquire) || self.is_past_deadline()
    }

    fn is_past_deadline(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Kept out of line, so that a run without a token pays only for one branch.
    #[inline(never)]
    fn require_not_cancelled(&self) -> Result<()> {
        ensure!(!self.was_cancelled.load(Ordering::Acquire), Cancelled, "the run was cancelled");
        ensure!(!self.is_past_deadline(), Cancelled, "the run was cancelled, because its deadline has passed");
        Ok(())
    }
}

/// Fails if a run has a token, and that tells it to stop.
#[inline]
pub(crate) fn check_cancelled(token: Option<&CancelToken>) -> Result<()> {
    token.map_or(Ok(()), CancelToken::require_not_cancelled)
}

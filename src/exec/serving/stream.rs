//! One open sequence of a streamed model.

use std::sync::Arc;

use crate::error::{Result, ensure, error};
use crate::exec::cpu::{Charge, PagedCache};
use crate::tensor::Tensor;

/// One sequence that a [`Streamer`](super::Streamer) has opened, with all that its model remembers of its steps.
///
/// It may move to another thread. Dropping it closes it and frees its memory.
pub struct Stream {
    pub(super) state: StreamState,
}

pub(super) struct StreamState {
    /// The id of the streamer that opened it.
    pub(super) streamer: u64,
    pub(super) len: usize,
    /// The cache of each attention op. `statics.is_static_cache` tells which of them steps leave alone.
    pub(super) caches: Vec<PagedCache>,
    /// Its row of each carry, one after the other.
    pub(super) carries: Vec<u8>,
    pub(super) carries_charge: Charge,
    pub(super) statics: Arc<Statics>,
}

/// What the opening of a sequence has computed, and no step changes. Forks share it.
pub(super) struct Statics {
    pub(super) id: u64,
    pub(super) values: Vec<Tensor>,
    pub(super) is_static_cache: Vec<bool>,
    pub(super) _charge: Charge,
}

impl StreamState {
    /// The caches that each step adds to.
    pub(super) fn growing_caches(&mut self) -> impl Iterator<Item = &mut PagedCache> {
        let caches = self.caches.iter_mut().zip(&self.statics.is_static_cache);
        caches.filter(|(_, is_static)| !**is_static).map(|(cache, _)| cache)
    }

    /// Frees the pages beyond a length that each cache can go back to.
    pub(super) fn truncate(&mut self, len: usize) {
        self.len = len;
        self.growing_caches().for_each(|cache| cache.truncate(len));
    }
}

impl Stream {
    /// The number of steps that it has had.
    pub fn len(&self) -> usize {
        self.state.len
    }

    /// Whether it has had no steps.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A new stream with the same steps, which goes on independently.
    ///
    /// The two share their cached keys and values. Whichever next gets a step copies only the last page, if that is partly
    /// filled.
    pub fn fork(&self) -> Result<Stream> {
        let state = &self.state;
        let copy = StreamState {
            caches: state.caches.clone(),
            carries: state.carries.clone(),
            carries_charge: state.carries_charge.repeated()?,
            statics: Arc::clone(&state.statics),
            ..*state
        };
        Ok(Stream { state: copy })
    }

    /// Forgets all but the first `len` steps.
    ///
    /// Attention can go back any distance. With a sliding window, it can undo at least the stream's latest run. A model with
    /// a recurrent cell or a convolution keeps only its latest state, so [`fork`](Self::fork) it where you may want to return.
    pub fn rewind(&mut self, len: usize) -> Result<()> {
        let state = &mut self.state;
        let own = state.len;
        ensure!(len <= own, State, "cannot rewind to {len} steps, since the stream has only {own}");
        let least = match state.carries.is_empty() {
            true => state.growing_caches().map(|cache| cache.least_len()).max().unwrap_or(0),
            false => own,
        };
        if len < least {
            let why = match state.carries.is_empty() {
                true => format!("a sliding window has dropped keys, so that the least is {least}"),
                false => "a recurrent cell or a convolution has only its latest state".to_owned(),
            };
            let error = error!(State, "cannot rewind from {own} steps to {len}, since {why}");
            return Err(error.hint("fork the stream at the step that you want to return to"));
        }
        state.truncate(len);
        Ok(())
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").field("len", &self.len()).finish_non_exhaustive()
    }
}

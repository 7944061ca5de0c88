//! Timing kernel calls, for a profile.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::exec::compile::Label;

/// The most events that one thread keeps for the trace. The totals count all calls.
const MAX_EVENTS: usize = 200_000;

/// What one thread has timed.
#[derive(Clone, Debug)]
pub(crate) struct Recorder {
    /// When the profile began.
    epoch: Instant,
    /// Keyed by the address of the call's label, which the total keeps alive.
    pub(crate) totals: IndexMap<usize, CallTotal, FxBuildHasher>,
    pub(crate) events: Vec<Event>,
}

/// The sums over all the times that one kernel call of a plan has run.
#[derive(Clone, Debug)]
pub(crate) struct CallTotal {
    pub(crate) label: Arc<Label>,
    pub(crate) calls: usize,
    pub(crate) time: Duration,
    pub(crate) flops: f64,
}

/// One time that a thread ran a part of a kernel call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    /// The index of the call's total.
    pub(crate) total: usize,
    /// Since the profile began.
    pub(crate) start: Duration,
    pub(crate) duration: Duration,
}

impl Recorder {
    pub(crate) fn new() -> Self {
        Self { epoch: Instant::now(), totals: IndexMap::default(), events: Vec::new() }
    }

    /// An empty recorder with the same epoch, for a thread that starts during a profile.
    pub(super) fn for_new_thread(&self) -> Self {
        Self { epoch: self.epoch, ..Self::new() }
    }

    /// Records a part of a call that has just ended. Only the first part gives the call's `flops`, so that the call is
    /// counted once.
    pub(super) fn record(&mut self, label: &Arc<Label>, started: Instant, flops: Option<usize>) {
        let duration = started.elapsed();
        let entry = self.totals.entry(Arc::as_ptr(label).addr());
        if self.events.len() < MAX_EVENTS {
            self.events.push(Event { total: entry.index(), start: started - self.epoch, duration });
        }
        let total =
            entry.or_insert_with(|| CallTotal { label: label.clone(), calls: 0, time: Duration::ZERO, flops: 0.0 });
        total.time += duration;
        total.calls += usize::from(flops.is_some());
        total.flops += flops.unwrap_or(0) as f64;
    }
}

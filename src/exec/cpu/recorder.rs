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
    /// The sum of the own times of all calls so far.
    recorded: Duration,
    /// The time in the body of the scan that has just ended, until that scan is recorded.
    body_time: Duration,
}

/// The sums over all the times that one kernel call of a plan has run.
#[derive(Clone, Debug)]
pub(crate) struct CallTotal {
    pub(crate) label: Arc<Label>,
    pub(crate) calls: usize,
    pub(crate) time: Duration,
    /// The time without that of the calls in its body, if it is a scan.
    pub(crate) own_time: Duration,
    pub(crate) flops: f64,
}

impl CallTotal {
    /// Adds what another thread has recorded for the same call.
    pub(crate) fn add(&mut self, other: &CallTotal) {
        self.calls += other.calls;
        self.time += other.time;
        self.own_time += other.own_time;
        self.flops += other.flops;
    }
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
        Self {
            epoch: Instant::now(),
            totals: IndexMap::default(),
            events: Vec::new(),
            recorded: Duration::ZERO,
            body_time: Duration::ZERO,
        }
    }

    /// An empty recorder with the same epoch, for a thread that starts during a profile.
    pub(super) fn for_new_thread(&self) -> Self {
        Self { epoch: self.epoch, ..Self::new() }
    }

    /// The time of all calls so far, with each moment counted once.
    pub(super) fn recorded(&self) -> Duration {
        self.recorded
    }

    /// Notes that the calls since [`recorded`](Self::recorded) gave `before` were the body of the scan that is recorded
    /// next.
    pub(super) fn end_body(&mut self, before: Duration) {
        self.body_time = self.recorded - before;
    }

    /// Records a part of a call that has just ended. Only the first part gives the call's `flops`, so that the call is
    /// counted once.
    pub(super) fn record(&mut self, label: &Arc<Label>, started: Instant, flops: Option<usize>) {
        let duration = started.elapsed();
        let entry = self.totals.entry(Arc::as_ptr(label).addr());
        if self.events.len() < MAX_EVENTS {
            self.events.push(Event { total: entry.index(), start: started - self.epoch, duration });
        }
        let total = entry.or_insert_with(|| CallTotal {
            label: label.clone(),
            calls: 0,
            time: Duration::ZERO,
            own_time: Duration::ZERO,
            flops: 0.0,
        });
        let own_time = duration.saturating_sub(std::mem::take(&mut self.body_time));
        self.recorded += own_time;
        total.time += duration;
        total.own_time += own_time;
        total.calls += usize::from(flops.is_some());
        total.flops += flops.unwrap_or(0) as f64;
    }
}

//! Presenting the times of kernel calls, as a table or as a trace.

use std::fmt;
use std::time::Duration;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use serde_json::json;

use crate::erased::IteratorExt;
use crate::exec::compile::Label;
use crate::exec::cpu::{CallTotal, Recorder};

/// Where the time of some runs went, from [`Executor::profile`](crate::Executor::profile).
///
/// It displays as a table, slowest op first. Times add up over threads, so GFLOP/s, which counts
/// only matmuls, is per thread. The ops of a loop's body are marked `>`; the loop's own
/// row includes them, and so has its share in brackets.
#[derive(Clone, Debug)]
pub struct Profile {
    /// What each thread has recorded.
    recorders: Vec<Recorder>,
}

impl Profile {
    pub(crate) fn new(recorders: Vec<Recorder>) -> Self {
        Self { recorders }
    }

    /// The first 200,000 calls of each thread, as JSON for Perfetto or `chrome://tracing`.
    pub fn to_chrome_trace(&self) -> String {
        let events = self.recorders.iter().enumerate().flat_map(|(thread, recorder)| {
            recorder.events.iter().map(move |event| {
                let Label { op, detail, origin, .. } = &*recorder.totals[event.total].label;
                let [start, time] = [event.start, event.duration].map(|span| span.as_nanos() as f64 / 1e3);
                let args = json!({ "detail": detail, "source": origin.location.to_string() });
                json!({ "name": op, "ph": "X", "pid": 0, "tid": thread, "ts": start, "dur": time, "args": args })
                    .to_string()
            })
        });
        format!("{{\"traceEvents\":[\n{}\n]}}\n", events.collect_dyn::<Vec<_>>().join(",\n"))
    }

    /// The totals of each kernel call over all threads, the slowest first.
    fn totals(&self) -> Vec<CallTotal> {
        let mut merged = IndexMap::<usize, CallTotal, FxBuildHasher>::default();
        for (&key, total) in self.recorders.iter().flat_map(|recorder| &recorder.totals) {
            let add = |sum: &mut CallTotal| {
                sum.calls += total.calls;
                sum.time += total.time;
                sum.flops += total.flops;
            };
            merged.entry(key).and_modify(add).or_insert_with(|| total.clone());
        }
        merged.sorted_by(|_, a, _, b| b.time.cmp(&a.time)).map(|(_, total)| total).collect_dyn()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let totals = self.totals();
        let all: Duration = totals.iter().filter(|total| !total.label.in_loop).map(|total| total.time).sum();
        let name = |label: &Label| format!("{}{} {}", if label.in_loop { "> " } else { "" }, label.op, label.detail);
        let width = totals.iter().map(|total| name(&total.label).chars().count()).max().unwrap_or(0);
        writeln!(f, "{:>10} {:>8} {:>8} {:>8}  {:width$}  source", "ms", "share", "GFLOP/s", "calls", "op")?;
        for CallTotal { label, calls, time, flops } in &totals {
            let share = format!("{:.1}%", 100.0 * time.div_duration_f64(all));
            let share = if label.op == "scan" { format!("({share})") } else { share };
            let rate = if *flops > 0.0 { format!("{:.1}", flops / time.as_nanos() as f64) } else { String::new() };
            let ms = time.as_secs_f64() * 1e3;
            writeln!(
                f,
                "{ms:>10.3} {share:>8} {rate:>8} {calls:>8}  {:width$}  {}",
                name(label),
                label.origin.location
            )?;
        }
        writeln!(f, "{:>10.3} in all", all.as_secs_f64() * 1e3)
    }
}

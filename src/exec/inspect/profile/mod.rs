//! Where the time of some runs went: the public type, and its trace.

mod table;
mod totals;

use std::fmt;
use std::time::Duration;

use serde_json::json;

pub use self::totals::ProfileRow;
use self::totals::Totals;
use crate::erased::IteratorExt;
use crate::exec::cpu::Recorder;

/// Where the time of some runs went, from [`Executor::profile`](crate::Executor::profile).
///
/// It displays as four short tables: the slowest kernel calls, and the totals [by op](Self::by_op),
/// [by scope](Self::by_scope) and [by source](Self::by_source). The format `{:#}` gives all their rows.
///
/// Times add up over threads, so GFLOP/s, which counts only matmuls, is per thread. In the first table, the calls of a
/// loop's body are marked `>`; the loop's own row includes them, and so has its share in brackets. The totals count
/// each moment once: there, a loop has only the time that it spends outside its body.
///
/// A fused call cannot be timed in parts. If it has a matmul, all its time goes to that. Otherwise its ops get equal
/// shares.
///
/// ```
/// # use rillgraph::{Executor, Program, Tensor, nn::Fc};
/// let mut program = Program::new();
/// program.guard(|g| _ = Fc::new(8).name("hidden").apply(g.input("x", "f32[n, 2]")).named("y"))?;
/// let x = Tensor::new([1, 2], [1f32, 2.0])?;
/// let (_, profile) = Executor::new().profile(|executor| executor.run(&program, [("x", &x)], ["y"]))?;
/// let hidden = profile.by_scope().into_iter().find(|row| row.name == "hidden").unwrap();
/// assert!(hidden.time <= profile.total());
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Profile {
    /// What each thread has recorded.
    recorders: Vec<Recorder>,
    totals: Totals,
}

impl Profile {
    pub(crate) fn new(recorders: Vec<Recorder>) -> Self {
        Self { totals: Totals::new(&recorders), recorders }
    }

    /// The time of all kernel calls, summed over threads.
    pub fn total(&self) -> Duration {
        self.totals.time()
    }

    /// The time of each kind of op, such as `matmul`, slowest first. Several elementwise ops and row reductions that
    /// run as one call are `fused`.
    pub fn by_op(&self) -> Vec<ProfileRow> {
        self.totals.by_op()
    }

    /// The time of each [name scope](crate::Guard::name_scope), slowest first. A scope includes the scopes inside it,
    /// and the gradients of its ops.
    ///
    /// An imported op is in the scope that its ONNX name or its PyTorch module gives. The updates of an optimizer
    /// are in the row `(optimizer)`, and other ops outside all scopes in `(no scope)`.
    pub fn by_scope(&self) -> Vec<ProfileRow> {
        self.totals.by_scope()
    }

    /// The time of each line of your code, as `file:line`, or of each node of an imported model, slowest first.
    ///
    /// A gradient counts for the line of its forward op, and an optimizer's update for the line that calls `minimize`.
    /// The row `(copies)` has the copies that the executor makes of results and state, and `(no source line)` has
    /// any ops whose line is not known.
    pub fn by_source(&self) -> Vec<ProfileRow> {
        self.totals.by_source()
    }

    /// For the `rillgraph` command, and no part of the stable interface: names no line of Rust, since none is the
    /// user's.
    #[doc(hidden)]
    pub fn without_lines(mut self) -> Self {
        self.totals.names_lines = false;
        self
    }

    /// The first 200,000 calls of each thread, as JSON for Perfetto or `chrome://tracing`.
    pub fn to_chrome_trace(&self) -> String {
        let events = self.recorders.iter().enumerate().flat_map(|(thread, recorder)| {
            recorder.events.iter().map(move |event| {
                let label = &*recorder.totals[event.total].label;
                let [start, time] = [event.start, event.duration].map(|span| span.as_nanos() as f64 / 1e3);
                let source = self.totals.source_of_call(label);
                let args = json!({ "detail": label.detail, "source": source, "scope": label.origin.scope() });
                json!({ "name": label.op, "ph": "X", "pid": 0, "tid": thread, "ts": start, "dur": time, "args": args })
                    .to_string()
            })
        });
        format!("{{\"traceEvents\":[\n{}\n]}}\n", events.collect_dyn::<Vec<_>>().join(",\n"))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        table::write_all(f, &self.totals)
    }
}

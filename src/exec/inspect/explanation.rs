//! What the compiler made of a run, for reading.

use std::fmt;

use crate::error::Result;
use crate::exec::compile::{Compilation, HostProgram, Observer, PhaseKind};
use crate::exec::cpu::{new_result_bytes, working_bytes};
use crate::exec::request::{Batches, Bindings, Feed, Request};
use crate::exec::settings::Settings;
use crate::ir::Graph;

/// What the compiler makes of a run, from [`Executor::explain`](crate::Executor::explain).
///
/// It displays as the IR after each pass that changed it. A program with a `while_loop`, a `cond` or
/// sizes that depend on data is compiled in parts, which show one after another. The text is for
/// reading, and may differ in any release.
#[derive(Clone, Debug, Default)]
pub struct Explanation {
    text: String,
    final_ir: String,
    /// The IR after the latest pass over the present segment.
    latest: String,
    peak_memory: usize,
}

impl Explanation {
    /// Compiles a request, and works out the memory that it would need for these feeds.
    pub(crate) fn new(graph: &Graph, request: &Request, feeds: &[Feed<'_>], settings: &Settings) -> Result<Self> {
        let mut explanation = Self::default();
        let compiled = Compilation::new(graph, request, settings)?.finish(Some(&mut explanation))?;
        // The batches are only measured, and go back to their readers when they are dropped.
        let batches = Batches::take_one(graph, &compiled.pruned.readers)?;
        explanation.peak_memory =
            peak_memory(&compiled.host_program, &compiled.pruned.bind(graph, &batches.added_to(feeds))?)?;
        Ok(explanation)
    }

    /// The IR after the last pass, which is what runs.
    pub fn final_ir(&self) -> &str {
        &self.final_ir
    }

    /// The bytes that a run on these feeds needs for intermediate values and results. Feeds, state
    /// and the 2 MB or less that each thread's kernels use come on top, and so do the bodies of a
    /// `while_loop` or `cond`, and parts whose sizes depend on data.
    pub fn peak_memory(&self) -> usize {
        self.peak_memory
    }
}

impl Observer for Explanation {
    fn after_pass(&mut self, pass: &str, ir: String) {
        self.text +=
            &if ir == self.latest { format!("; {pass} changed nothing\n") } else { format!("; after {pass}\n{ir}") };
        self.latest = ir;
    }

    fn end_segment(&mut self) {
        self.final_ir += &std::mem::take(&mut self.latest);
    }

    fn remark(&mut self, remark: &str) {
        let line = format!("; {remark}\n");
        self.text += &line;
        self.final_ir += &line;
    }
}

/// The bytes that a run needs, as far as its feeds tell: the results of all segments, and the one arena that they
/// share.
fn peak_memory(program: &HostProgram, bindings: &Bindings<'_>) -> Result<usize> {
    let early_segments = program.early_phases.iter().filter_map(|phase| match &phase.kind {
        PhaseKind::Segment(segment) => Some(&**segment),
        _ => None,
    });
    let mut result_bytes = 0usize;
    let mut arena_bytes = 0;
    for segment in early_segments.chain([&program.final_segment]).filter(|segment| !segment.has_computed_sizes) {
        segment.checks.iter().try_for_each(|check| check.run(bindings))?;
        let weights =
            segment.precompute_plans.iter().flat_map(|plan| &plan.weights).map(|weight| weight.packing.bytes());
        result_bytes = segment
            .plans()
            .map(|plan| new_result_bytes(plan, bindings))
            .chain(weights)
            .fold(result_bytes, usize::saturating_add);
        arena_bytes = arena_bytes.max(working_bytes(&segment.main_plan, bindings)?);
    }
    Ok(result_bytes.saturating_add(arena_bytes))
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}; peak memory: {} bytes", self.text, self.peak_memory)
    }
}

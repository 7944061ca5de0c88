//! The plan verifier. The `unsafe` code that runs a plan is sound only if the plan has these properties:
//!
//! - The stages cover the calls in order.
//! - Each buffer that a call uses has memory. A parameter or constant is never written, and any other buffer is
//!   written by exactly one call.
//! - A slot has room for each of its buffers, and no two buffers are the same parameter or result.
//! - Only kernels that can follow row indices use an indexed buffer.
//! - A call says that it can fail if its op can, unless another call that says so checks the same indices. It says that
//!   it can be split only if its op can.
//! - Parameters and results cross the [`boundary`] of a scan's body as their roles require.
//! - Each scan has a number of its own, which selects its working memory.
//! - The stages are a topological order of the dependency graph, in which no edge joins two calls of one stage.
//!
//! The graph is built from what each call reads and writes, without any help from the scheduler. It has an edge for
//! each kind of [`Dependency`]. Those imply that two live buffers never share a slot, that a write in place comes
//! after every other reader, and that state is written after the last call that can fail unless a scatter logs it.
//!
//! The same holds for the body of each scan, where carries and stacks can be written in place too.

mod boundary;
#[cfg(test)]
mod tests;

use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;
use rustc_hash::FxHashSet;

use super::plan::{BufferId, Kernel, KernelCall, Plan, ResultTarget, ScanArgs, Storage};
use crate::ir::ops::{Failure, Splitting};

/// A sentence that says what is wrong with a plan.
type Violation = String;

/// Checks a finished plan, and the bodies of its scans.
pub(super) fn verify(plan: &Plan) -> Result<(), Violation> {
    verify_block(plan, None)
}

/// Checks a plan, which is the body of `scan` if there is one.
fn verify_block(plan: &Plan, scan: Option<&ScanArgs>) -> Result<(), Violation> {
    let mut verifier = Verifier::new(plan)?;
    verifier.check_buffers()?;
    verifier.check_calls()?;
    verifier.check_scan_numbers()?;
    scan.map_or_else(|| boundary::check_outermost(plan), boundary::check_ports)?;
    boundary::check_sums(plan)?;
    verifier.add_data_dependencies();
    verifier.add_slot_dependencies()?;
    verifier.add_state_dependencies()?;
    verifier.add_scatter_dependencies()?;
    if let Some(scan) = scan {
        verifier.add_scan_dependencies(scan)?;
    }
    verifier.check_order()?;

    for (index, call) in plan.calls.iter().enumerate() {
        if let Kernel::Scan(scan) = &call.kernel {
            verify_block(&scan.body, Some(scan)).map_err(|why| format!("in the body of call {index}, {why}"))?;
        }
    }
    Ok(())
}

/// Why one call must have ended before another begins.
#[derive(Clone, Copy)]
enum Dependency {
    /// The later call reads this buffer, which the earlier one writes.
    Data(BufferId),
    /// The later call writes `new` in the memory of `old`, which the earlier one uses.
    Overwrite { old: BufferId, new: BufferId, reason: Sharing },
    /// The later call writes state, and the earlier one can fail.
    Failure,
}

/// Why two buffers have the same memory.
#[derive(Clone, Copy)]
enum Sharing {
    Slot(usize),
    State,
    Carry,
    Stack,
}

impl std::fmt::Display for Sharing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Sharing::Slot(slot) => write!(f, "shares slot {slot} with"),
            Sharing::State => f.write_str("is the new value of the state in"),
            Sharing::Carry => f.write_str("is the next value of the carry in"),
            Sharing::Stack => f.write_str("may be stacked over"),
        }
    }
}

struct Verifier<'a> {
    plan: &'a Plan,
    /// Has a node for each call, with the same index. A node's weight is the stage of its call.
    graph: DiGraph<usize, Dependency>,
    /// For each buffer, the call that writes it.
    writers: Vec<Option<usize>>,
    /// For each buffer, the calls that read it.
    readers: Vec<Vec<usize>>,
}

impl<'a> Verifier<'a> {
    fn new(plan: &'a Plan) -> Result<Self, Violation> {
        let mut graph = DiGraph::default();
        for (stage, calls) in plan.stages.iter().enumerate() {
            if calls.start != graph.node_count() {
                return Err(format!("stage {stage} does not begin where the one before ends"));
            }
            calls.clone().for_each(|_| _ = graph.add_node(stage));
        }
        if graph.node_count() != plan.calls.len() {
            return Err(format!("the stages have {} calls, but the plan has {}", graph.node_count(), plan.calls.len()));
        }

        let mut writers = vec![None; plan.buffers.len()];
        let mut readers = vec![Vec::new(); plan.buffers.len()];
        for (index, call) in plan.calls.iter().enumerate() {
            for input in &call.inputs {
                readers[input.buffer.0].push(index);
            }
            for output in &call.outputs {
                if writers[output.buffer.0].replace(index).is_some() {
                    return Err(format!("buffer {} is written twice", output.buffer.0));
                }
            }
        }
        Ok(Self { plan, graph, writers, readers })
    }

    fn check_buffers(&self) -> Result<(), Violation> {
        let param_buffers = self.plan.param_buffers();
        let result_buffers = self.plan.result_buffers();
        for (id, buffer) in self.plan.buffers.iter().enumerate() {
            let is_written = self.writers[id].is_some();
            let is_read = !self.readers[id].is_empty();
            let fault = match buffer.storage {
                Storage::Unassigned if is_written || is_read => "is used, but has no memory",
                Storage::Param(_) | Storage::Constant(_) if is_written => "is a parameter or constant, but is written",
                Storage::Slot(_) | Storage::Result(_) | Storage::Scattered(_) if !is_written => "is never written",
                Storage::Param(param) if param_buffers[param] != Some(BufferId(id)) => {
                    "is the same parameter as another"
                }
                Storage::Result(result) if result_buffers[result] != Some(BufferId(id)) => {
                    "is the same result as another"
                }
                Storage::Slot(slot)
                    if !self.plan.slots.get(slot).is_some_and(|sizes| sizes.contains(&buffer.bytes)) =>
                {
                    "may not fit in its slot"
                }
                Storage::Slot(_) | Storage::Constant(_) if buffer.is_indexed => "is indexed, but is not a stack",
                _ => continue,
            };
            let writer = self.writers[id].map_or(String::new(), |writer| format!(" of {}", self.name(writer)));
            return Err(format!("buffer {id}{writer} {fault}"));
        }
        let is_unwritten =
            |(buffer, target): (&Option<_>, _)| buffer.is_none() && !matches!(target, &ResultTarget::Scattered(_));
        match result_buffers.iter().zip(&self.plan.targets).position(is_unwritten) {
            Some(result) => Err(format!("result {result} is never written")),
            None => Ok(()),
        }
    }

    fn check_calls(&self) -> Result<(), Violation> {
        let failing = self.plan.calls.iter().filter(|call| call.can_fail);
        let checked: FxHashSet<_> = failing.filter_map(KernelCall::checked_indices).collect();
        for (index, call) in self.plan.calls.iter().enumerate() {
            let (may_fail, must_be_whole) = match &call.kernel {
                Kernel::Generic(generic) => {
                    let description = generic.op.describe();
                    (description.failure != Failure::Never, description.splitting != Splitting::Allowed)
                }
                Kernel::Custom(custom) => (true, !custom.op.is_rowwise()),
                Kernel::CheckIndices { .. } => (true, true),
                Kernel::Scan(scan) => (true, scan.has_shared_sum()),
                Kernel::Scatter { .. } | Kernel::CacheAppend { .. } => (false, true),
                _ => (false, false),
            };
            let is_checked_elsewhere = call.checked_indices().is_some_and(|indices| checked.contains(&indices));
            if may_fail && !call.can_fail && !is_checked_elsewhere {
                return Err(format!("{} can fail, but does not say so", self.name(index)));
            }
            if must_be_whole && call.can_split {
                return Err(format!("{} cannot be split, but says that it can", self.name(index)));
            }
            if call.accesses().any(|access| self.plan.buffer(access.buffer).is_indexed && !access.supports_indexing) {
                return Err(format!("{} is given indexed rows, which it cannot follow", self.name(index)));
            }
        }
        Ok(())
    }

    fn check_scan_numbers(&self) -> Result<(), Violation> {
        let mut is_taken = vec![false; self.plan.scan_count];
        for (index, call) in self.plan.calls.iter().enumerate() {
            let Kernel::Scan(scan) = &call.kernel else { continue };
            if scan.index >= is_taken.len() || is_taken[scan.index] {
                return Err(format!("{} has no scan number of its own", self.name(index)));
            }
            is_taken[scan.index] = true;
        }
        Ok(())
    }

    fn add_data_dependencies(&mut self) {
        for (index, call) in self.plan.calls.iter().enumerate() {
            for input in &call.inputs {
                if let Some(writer) = self.writers[input.buffer.0] {
                    self.add_edge(writer, index, Dependency::Data(input.buffer));
                }
            }
        }
    }

    /// Each buffer of a slot overwrites the one that was written there before it.
    fn add_slot_dependencies(&mut self) -> Result<(), Violation> {
        let plan = self.plan;
        let mut latest_in_slot = vec![None; plan.slots.len()];
        for output in plan.calls.iter().flat_map(|call| &call.outputs) {
            if let Storage::Slot(slot) = plan.buffer(output.buffer).storage
                && let Some(old) = latest_in_slot[slot].replace(output.buffer)
            {
                self.add_overwrite(old, output.buffer, Sharing::Slot(slot))?;
            }
        }
        Ok(())
    }

    fn add_state_dependencies(&mut self) -> Result<(), Violation> {
        let plan = self.plan;
        let param_buffers = plan.param_buffers();
        let last_failing = plan.calls.iter().rposition(|call| call.can_fail);
        let mut is_overwritten = vec![false; plan.param_count];
        for (writer, call) in plan.calls.iter().enumerate() {
            for output in &call.outputs {
                let Some(param) = plan.overwritten_state(output.buffer) else { continue };
                if std::mem::replace(&mut is_overwritten[param], true) {
                    return Err(format!("the state in parameter {param} is written twice"));
                }
                if let Some(failing) = last_failing {
                    self.add_edge(failing, writer, Dependency::Failure);
                }
                if let Some(old) = param_buffers[param] {
                    self.add_overwrite(old, output.buffer, Sharing::State)?;
                }
            }
        }
        Ok(())
    }

    /// Each scatter in the memory of state overwrites what was there before it. It is the only kernel that logs old values.
    fn add_scatter_dependencies(&mut self) -> Result<(), Violation> {
        let plan = self.plan;
        let mut latest = plan.param_buffers();
        for (writer, call) in plan.calls.iter().enumerate() {
            for output in &call.outputs {
                let Storage::Scattered(param) = plan.buffer(output.buffer).storage else { continue };
                let old = latest[param]
                    .replace(output.buffer)
                    .filter(|&old| matches!(call.kernel, Kernel::Scatter { .. }) && call.inputs[0].buffer == old);
                match old.filter(|_| plan.targets.contains(&ResultTarget::Scattered(param))) {
                    Some(old) => self.add_overwrite(old, output.buffer, Sharing::State)?,
                    None => {
                        return Err(format!("{} is no scatter of the state in parameter {param}", self.name(writer)));
                    }
                }
            }
        }
        Ok(())
    }

    /// For the body of a scan, adds the results that are, or may be, written over parameters.
    fn add_scan_dependencies(&mut self, scan: &ScanArgs) -> Result<(), Violation> {
        let param_buffers = self.plan.param_buffers();
        let result_buffers = self.plan.result_buffers();
        for carry in &scan.carries {
            if carry.param_buffer != param_buffers[carry.param] || carry.result_buffer != result_buffers[carry.result] {
                return Err(format!("the carry in parameter {} names the wrong buffers", carry.param));
            }
            if let (true, Some(old), Some(new)) = (carry.is_in_place, carry.param_buffer, carry.result_buffer) {
                self.add_overwrite(old, new, Sharing::Carry)?;
            }
        }
        for stack in &scan.in_place_stacks {
            let is_indexed = |buffer: &BufferId| self.plan.buffer(*buffer).is_indexed;
            match param_buffers[stack.param].filter(is_indexed).zip(result_buffers[stack.result].filter(is_indexed)) {
                Some((old, new)) => self.add_overwrite(old, new, Sharing::Stack)?,
                None => return Err(format!("result {} is stacked in place without row indices", stack.result)),
            }
        }
        Ok(())
    }

    /// Requires all other uses of `old` to come before the call that writes `new` in the same memory. That call may
    /// itself read `old` only if its kernel can run in place.
    fn add_overwrite(&mut self, old: BufferId, new: BufferId, reason: Sharing) -> Result<(), Violation> {
        let writer = self.writers[new.0].expect("`check_buffers` has seen that it is written");
        let can_run_in_place = self.plan.buffer(old).bytes == self.plan.buffer(new).bytes
            && self.plan.calls[writer].can_write_over(old, new);
        if self.readers[old.0].contains(&writer) && !can_run_in_place {
            let name = self.name(writer);
            return Err(format!("buffer {} {reason} buffer {}, but {name} cannot run in place", new.0, old.0));
        }
        let other_readers = self.readers[old.0].iter().copied().filter(|&reader| reader != writer);
        for user in Vec::from_iter(self.writers[old.0].into_iter().chain(other_readers)) {
            self.add_edge(user, writer, Dependency::Overwrite { old, new, reason });
        }
        Ok(())
    }

    fn add_edge(&mut self, earlier: usize, later: usize, dependency: Dependency) {
        self.graph.add_edge(NodeIndex::new(earlier), NodeIndex::new(later), dependency);
    }

    /// Checks that every edge leads to a later stage, which also shows that the graph has no cycle.
    fn check_order(&self) -> Result<(), Violation> {
        let mut edges = self.graph.edge_references();
        let Some(edge) = edges.find(|edge| self.graph[edge.source()] >= self.graph[edge.target()]) else {
            return Ok(());
        };
        let earlier = self.name(edge.source().index());
        let later = self.name(edge.target().index());
        Err(match *edge.weight() {
            Dependency::Data(buffer) => format!("{later} reads buffer {} before {earlier} has written it", buffer.0),
            Dependency::Overwrite { old, new, reason } => format!(
                "buffer {} {reason} buffer {}, but {later} writes it while {earlier} still uses buffer {}",
                new.0, old.0, old.0
            ),
            Dependency::Failure => format!("{later} writes state while {earlier} can still fail"),
        })
    }

    /// How a violation refers to a call.
    fn name(&self, call: usize) -> String {
        let label = &self.plan.calls[call].label;
        format!("call {call} ({} {}, stage {})", label.op, label.detail, self.graph[NodeIndex::new(call)])
    }
}

//! Replacing rows of state in place, also if later calls read the new value.
//!
//! The new value must come from the old one by a chain of scatters. All buffers of the chain then get the memory of the
//! state, and each scatter waits for the other readers of its input.

use petgraph::algo::{has_path_connecting, toposort};
use petgraph::graph::{DiGraph, NodeIndex};

use super::plan::{BufferId, Kernel, Plan, ResultTarget, Storage};
use crate::erased::IteratorExt;

/// Finds such chains, and drops the copy onto state that lowering has added after each. The calls stay in an order that
/// is valid. For each call, this returns earlier ones that it must wait for, beside those whose results it reads.
pub(super) fn scatter_in_place(plan: &mut Plan) -> Vec<Vec<usize>> {
    let mut waits_for = vec![Vec::new(); plan.calls.len()];
    let has_scatter = plan.calls.iter().any(|call| matches!(call.kernel, Kernel::Scatter { .. }));
    if !has_scatter {
        return waits_for;
    }
    let mut flow = Dataflow::new(plan);
    let mut dropped = Vec::new();
    for copy in 0..plan.calls.len() {
        let Some(destination) = plan.calls[copy].outputs.first().map(|output| output.buffer) else { continue };
        let Some(param) = plan.overwritten_state(destination) else { continue };
        let Some(chain) = flow.chain(plan, copy, param).filter(|chain| flow.order_readers(plan, chain)) else {
            continue;
        };
        for &scatter in &chain {
            plan.buffers[plan.calls[scatter].outputs[0].buffer.0].storage = Storage::Scattered(param);
        }
        if let Storage::Result(result) =
            std::mem::replace(&mut plan.buffers[destination.0].storage, Storage::Unassigned)
        {
            plan.targets[result] = ResultTarget::Scattered(param);
        }
        dropped.push(copy);
    }
    if dropped.is_empty() {
        return waits_for;
    }

    let order = toposort(&flow.graph, None).expect("no edge that closes a cycle was added");
    let mut calls: Vec<_> = std::mem::take(&mut plan.calls).into_iter().map(Some).collect_dyn();
    let mut new_index = vec![0; calls.len()];
    waits_for.clear();
    for node in order.into_iter().filter(|node| !dropped.contains(&node.index())) {
        new_index[node.index()] = plan.calls.len();
        plan.calls.extend(calls[node.index()].take());
        let earlier = flow.graph.neighbors_directed(node, petgraph::Incoming);
        waits_for.push(earlier.map(|earlier| new_index[earlier.index()]).collect_dyn());
    }
    waits_for
}

/// Who writes and reads each buffer, and which calls must come before which.
struct Dataflow {
    /// Has a node for each call, with the same index.
    graph: DiGraph<(), ()>,
    writers: Vec<Option<usize>>,
    readers: Vec<Vec<usize>>,
}

impl Dataflow {
    fn new(plan: &Plan) -> Self {
        let count = plan.buffers.len();
        let mut flow = Self { graph: DiGraph::default(), writers: vec![None; count], readers: vec![Vec::new(); count] };
        for (index, call) in plan.calls.iter().enumerate() {
            flow.graph.add_node(());
            call.outputs.iter().for_each(|output| flow.writers[output.buffer.0] = Some(index));
        }
        for (index, call) in plan.calls.iter().enumerate() {
            for input in &call.inputs {
                flow.readers[input.buffer.0].push(index);
                if let Some(writer) = flow.writers[input.buffer.0] {
                    flow.graph.add_edge(NodeIndex::new(writer), NodeIndex::new(index), ());
                }
            }
        }
        flow
    }

    /// The scatters that lead from the state in `param` to what a call copies onto it, the last first.
    fn chain(&self, plan: &Plan, copy: usize, param: usize) -> Option<Vec<usize>> {
        let mut chain = Vec::new();
        let mut buffer: BufferId = plan.calls[copy].inputs[0].buffer;
        while matches!(plan.buffer(buffer).storage, Storage::Unassigned) {
            let scatter = self.writers[buffer.0]?;
            let call = &plan.calls[scatter];
            let table = call.inputs.first()?.buffer;
            (matches!(call.kernel, Kernel::Scatter { .. }) && call.can_write_over(table, buffer)).then_some(())?;
            chain.push(scatter);
            buffer = table;
        }
        let starts_at_state = matches!(plan.buffer(buffer).storage, Storage::Param(own) if own == param);
        // A lone scatter that nothing else reads can simply come last, and then needs no log.
        let can_come_last = chain.len() == 1 && self.readers[plan.calls[copy].inputs[0].buffer.0].len() == 1;
        (starts_at_state && !chain.is_empty() && !can_come_last).then_some(chain)
    }

    /// Has each scatter of a chain wait for the other readers of its table, if none of those needs to come after it.
    fn order_readers(&mut self, plan: &Plan, chain: &[usize]) -> bool {
        let edge_count = self.graph.edge_count();
        for &scatter in chain {
            let table = plan.calls[scatter].inputs[0].buffer;
            for &reader in self.readers[table.0].iter().filter(|&&reader| reader != scatter) {
                let [first, then] = [reader, scatter].map(NodeIndex::new);
                let writes_state =
                    plan.calls[reader].outputs.iter().any(|output| plan.overwritten_state(output.buffer).is_some());
                if writes_state || has_path_connecting(&self.graph, then, first, None) {
                    self.graph.retain_edges(|_, edge| edge.index() < edge_count);
                    return false;
                }
                self.graph.add_edge(first, then, ());
            }
        }
        true
    }
}

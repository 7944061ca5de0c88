//! Computing the activations of a recompute scope again, for its gradient rules to read.
//!
//! ```text
//! h = f(x)                      x2 = barrier x, dy
//! y = recompute g(h), x         h2 = f(x2)
//!                               dx = the rules of g and f, which read h2
//! ```
//!
//! Nothing after the forward pass then reads `h`, so its memory is free. The rules and their order are the same as
//! without the scope, and so are the bits.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::erased::IteratorExt;
use crate::ir::ops::Barrier;
use crate::ir::{Block, Guard, Node, PerValue, Value, Var, Vars};

/// The values of a block as gradient rules should read them.
pub(super) struct Recomputed<'a, 'g> {
    block: &'a Block,
    forward: &'a dyn Fn(Value) -> Var<'g>,
    /// The index of the node that defines each value. It is filled in when the first scope is met.
    producers: Option<PerValue<Option<usize>>>,
    copies: FxHashMap<Value, Var<'g>>,
}

impl<'a, 'g> Recomputed<'a, 'g> {
    pub(super) fn new(block: &'a Block, forward: &'a dyn Fn(Value) -> Var<'g>) -> Self {
        Self { block, forward, producers: None, copies: FxHashMap::default() }
    }

    /// The latest copy of a value, or else the value of the forward pass.
    pub(super) fn get(&self, value: Value) -> Var<'g> {
        self.copies.get(&value).copied().unwrap_or_else(|| (self.forward)(value))
    }

    /// Copies the nodes between the saved values and the results of a `recompute` node. The copies wait for `awaited`,
    /// which are gradients of those results. If there are none, nothing will read the copies.
    pub(super) fn replay(&mut self, g: &'g Guard, scope: &Node, awaited: &[Var<'g>]) {
        if awaited.is_empty() {
            return;
        }
        let (results, saved) = scope.operands.split_at(scope.results.len());
        // The backward body of a scan is a block of its own, so there is nothing to be merged with or moved before.
        let is_in_scan = awaited.iter().any(|gradient| gradient.ty().mentions_active());
        let mut fresh = FxHashMap::default();
        for &value in saved {
            let original = self.get(value);
            let barrier = || {
                g.at(&scope.origin.gradient_of("recompute"), || g.emit(Barrier, &[&[original], awaited].concat())[0])
            };
            fresh.insert(value, if is_in_scan { original } else { barrier() });
        }
        for index in self.nodes_between(saved, results) {
            let node = &self.block.nodes[index];
            // A host op may define a size, which must be defined only once.
            if node.op.is_host_op() || !node.operands.iter().any(|operand| fresh.contains_key(operand)) {
                continue;
            }
            let operand = |value: &Value| fresh.get(value).copied().unwrap_or_else(|| self.get(*value));
            let operands: Vars<'g> = node.operands.iter().map(operand).collect_dyn();
            let copies = match node.op.is_annotation() {
                true => operands,
                false => g.at(&node.origin.gradient_of(node.op.name()), || g.emit(node.op.clone(), &operands)),
            };
            for (&result, copy) in node.results.iter().zip(copies) {
                fresh.insert(result, copy);
                self.copies.insert(result, copy);
            }
        }
    }

    /// The indices of the nodes that `results` are computed by, going back no further than `saved`.
    fn nodes_between(&mut self, saved: &[Value], results: &[Value]) -> BTreeSet<usize> {
        let block = self.block;
        let producers = self.producers.get_or_insert_with(|| block.producer_indices());
        let mut nodes = BTreeSet::new();
        let mut pending = results.to_vec();
        while let Some(value) = pending.pop() {
            if let Some(index) = producers[value].filter(|_| !saved.contains(&value))
                && nodes.insert(index)
            {
                pending.extend(&block.nodes[index].operands);
            }
        }
        nodes
    }
}

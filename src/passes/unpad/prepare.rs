//! Bringing a program into the form that the analysis expects.

use super::sizes::shared_sizes;
use super::sources::Sources;
use crate::error::Result;
use crate::ir::ops::{Broadcast, Conform};
use crate::ir::{Copier, Graph, Guard, Node, Op, PerValue, Value, Var, Vars};
use crate::passes::attention::DecomposedAttention;
use crate::passes::user::{carry_over, declarations_of, declared_at};

/// Builds a program with the inputs and state of `old`. `build` is given those, adds the nodes and labels, and returns
/// what the values of handles and updates have become.
pub(super) fn rebuilt(
    old: &Graph,
    build: impl for<'g> FnOnce(&'g Guard, PerValue<Option<Var<'g>>>) -> PerValue<Option<Var<'g>>>,
) -> Result<Graph> {
    let guard = Guard::resume(declarations_of(old)?);
    let mut params = old.block.table(None);
    for (position, declared) in old.interface.declarations.values().enumerate() {
        params[declared.value] = Some(declared_at(&guard, position));
    }
    let copies = build(&guard, params);
    if !guard.has_failed() {
        carry_over(&guard, &old.interface, &copies);
    }
    guard.finish()
}

/// Gives the inputs that the mask describes [its sizes](shared_sizes).
pub(super) fn unify_sizes(graph: &Graph, mask: &str) -> Result<Graph> {
    let block = &graph.block;
    rebuilt(graph, |g, mut copies| {
        // What has only reconciled two sizes that are now one would hide the patterns around it.
        let mut skip_idle = |_: &Node, op: &Op, operands: &[_]| {
            let (Op::Broadcast(Broadcast { shape }) | Op::Conform(Conform { shape, .. })) = op else { return None };
            (Var::ty(operands[0]).shape() == shape).then(|| Vars::from_slice(operands))
        };
        let mut copier = Copier::new(g, &[]);
        copier.keeps_names = true;
        copier.sizes = shared_sizes(graph, mask);
        copier.replace = Some(&mut skip_idle);
        for declared in graph.interface.declarations.values() {
            let ty = copier.sizes.ty(&block.types[declared.value]);
            let stretched = |input| g.at(&declared.origin.part_of("unpad"), || Var::broadcast_to(input, ty.shape()));
            copies[declared.value] = copies[declared.value].map(stretched);
        }
        block.nodes.iter().for_each(|node| copier.node(block, node, &mut copies));
        copy_labels(g, graph, &copies);
        copies
    })
}

/// Makes each decomposed attention one op, unless `roots` need its scores or weights for something else. The old nodes
/// stay, with their labels, for the caller to prune.
pub(super) fn join_attention(graph: &Graph, mask: &str, roots: &[Value]) -> Result<Graph> {
    let block = &graph.block;
    let sources = Sources::new(graph, mask);
    let is_live = block.ancestors(roots.iter().copied());
    let live_nodes = block.nodes.iter().filter(|node| node.results.iter().any(|&result| is_live[result]));
    let mut reads = block.table(0);
    live_nodes.flat_map(|node| &node.operands).chain(roots).for_each(|&value| reads[value] += 1);
    let mut found = DecomposedAttention::all_across_reshapes_in(block);
    found.retain(|_, attention| attention.inner.iter().all(|&(value, own)| reads[value] == own));

    rebuilt(graph, |g, mut copies| {
        let mut copier = Copier::new(g, &[]);
        copier.keeps_names = true;
        for node in &block.nodes {
            let attention = node.results.first().and_then(|result| found.get(result)).filter(|_| !g.has_failed());
            let var = |value: Value| copies[value].expect("a value is copied before it is read");
            let number = |value: Value| sources.number(value);
            match attention.and_then(|attention| g.at(&node.origin, || attention.portable_result(&var, &number))) {
                Some(result) => copies[node.results[0]] = Some(result),
                None => copier.node(block, node, &mut copies),
            }
        }
        copy_labels(g, graph, &copies);
        copies
    })
}

fn copy_labels(g: &Guard, old: &Graph, copies: &PerValue<Option<Var<'_>>>) {
    for (label, &value) in &old.interface.labels {
        copies[value].into_iter().for_each(|copy| g.add_label(label, copy, None));
    }
}

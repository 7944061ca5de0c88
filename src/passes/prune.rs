//! Dead-code removal.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::erased::IteratorExt;
use crate::ir::ops::{Loop, LoopKind, Recompute, Yield};
use crate::ir::{Atom, Block, Node, Op, Value, Values};

/// Drops the nodes that no result needs, either for their values or for a size that they define. Loops and recompute
/// scopes also lose their unused operands and results. The block keeps its parameters, and each value keeps its number.
pub(crate) fn prune(block: &Block) -> Block {
    prune_to(block, block.results.clone())
}

/// Like [`prune`], with `results` in place of the block's own.
pub(super) fn prune_to(block: &Block, results: Vec<Value>) -> Block {
    let mut live = block.table(false);
    let mut sizes = FxHashSet::<Arc<str>>::default();
    for &result in results.iter() {
        live[result] = true;
    }
    let mut nodes = Vec::new();
    let has_host_ops = block.nodes.iter().any(|node| node.op.is_host_op());
    for node in block.nodes.iter().rev() {
        let defined = node.op.defines().and_then(|size| size.atom()?.name());
        if !node.results.iter().any(|&result| live[result]) && !defined.is_some_and(|name| sizes.contains(name)) {
            continue;
        }
        let needed = || node.results.iter().map(|&result| live[result]).collect_dyn();
        let pruned = match &node.op {
            Op::Scan(scan) => prune_loop(node, scan, needed()),
            Op::While(looped) => prune_loop(node, looped, needed()),
            Op::Recompute(_) => prune_recompute(node, needed()),
            _ => node.clone(),
        };
        // A recompute scope does not keep its saved values alive. The nodes inside it do, if they are needed.
        let read = if let Op::Recompute(scope) = &pruned.op { scope.results } else { pruned.operands.len() };
        for &operand in &pruned.operands[..read] {
            live[operand] = true;
        }
        if has_host_ops {
            pruned.op.any_atom(&mut |atom: &Atom| {
                sizes.extend(atom.computed_name().cloned());
                false
            });
            defined.into_iter().for_each(|name| _ = sizes.remove(name));
        }
        nodes.push(pruned);
    }
    nodes.reverse();
    // Only now is it known which of the saved values are alive.
    for node in nodes.iter_mut().filter(|node| matches!(node.op, Op::Recompute(_))) {
        node.operands.retain(|operand| live[*operand]);
    }
    Block { types: block.types.clone(), params: block.params.clone(), nodes, results }
}

/// The items whose entry in `keep` is true.
fn kept<'a, T: Copy, C: FromIterator<T>>(items: &'a [T], keep: &'a [bool]) -> C {
    items.iter().zip(keep).filter(|(_, keep)| **keep).map(|(item, _)| *item).collect_dyn()
}

/// Keeps the results of a recompute scope that are marked in `results`, and all its saved values.
fn prune_recompute(node: &Node, results: Vec<bool>) -> Node {
    let (passed_on, saved) = node.operands.split_at(results.len());
    let mut operands: Values = kept(passed_on, &results);
    let op = Recompute { results: operands.len() }.into();
    operands.extend_from_slice(saved);
    Node { op, operands, results: kept(&node.results, &results), origin: node.origin.clone() }
}

/// Removes from a loop all that is not needed for the results that are marked in `results`.
fn prune_loop<C: LoopKind>(node: &Node, looped: &Loop<C>, mut results: Vec<bool>) -> Node {
    // A carry is needed if its final value is, or if something that is needed reads it.
    let (mut body, params) = loop {
        let body = prune_to(&looped.body, kept(&looped.body.results, &results));
        let used = body.used();
        let mut params: Vec<bool> = body.params.iter().map(|&param| used[param]).collect_dyn();
        if looped.span.is_data_dependent() {
            params[0] = true;
        }
        let mut grew = false;
        for (result, &how) in results.iter_mut().zip(&looped.yields) {
            if let Yield::Carry(param) = how {
                grew |= params[param] && !*result;
                params[param] |= *result;
                *result = params[param];
            }
        }
        if !grew {
            break (body, params);
        }
    };
    body.params = kept(&body.params, &params);
    let renumber = |how: Yield| match how {
        Yield::Carry(param) => Yield::Carry(params[..param].iter().filter(|&&kept| kept).count()),
        other => other,
    };
    let yields = kept::<_, Vec<_>>(&looped.yields, &results).into_iter().map(renumber).collect_dyn();
    let op = C::into_op(Loop { span: looped.span.clone(), body, roles: kept(&looped.roles, &params), yields });
    let operands = kept(&node.operands, &params);
    let results = kept(&node.results, &results);
    Node { op, operands, results, origin: node.origin.clone() }
}

//! Dead-code removal.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::ir::ops::{Loop, LoopKind, Yield};
use crate::ir::{Atom, Block, Node, Op, Value};

/// Drops the nodes that no result needs, for their values or for a size that they define, and the
/// operands and results of loops likewise. The block keeps its parameters, and each value its number.
pub(crate) fn prune(block: &Block) -> Block {
    prune_to(block, block.results.clone())
}

pub(super) fn prune_to(block: &Block, results: Vec<Value>) -> Block {
    let (mut live, mut sizes) = (block.table(false), FxHashSet::<Arc<str>>::default());
    results.iter().for_each(|&result| live[result] = true);
    let (mut nodes, has_host_ops) = (Vec::new(), block.nodes.iter().any(|node| node.op.is_host_op()));
    for node in block.nodes.iter().rev() {
        let defined = node.op.defines().and_then(|size| size.atom()?.name());
        if !node.results.iter().any(|&result| live[result]) && !defined.is_some_and(|name| sizes.contains(name)) {
            continue;
        }
        let needed = || node.results.iter().map(|&result| live[result]).collect();
        let pruned = match &node.op {
            Op::Scan(scan) => prune_loop(node, scan, needed()),
            Op::While(looped) => prune_loop(node, looped, needed()),
            _ => node.clone(),
        };
        pruned.operands.iter().for_each(|&operand| live[operand] = true);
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
    Block { types: block.types.clone(), params: block.params.clone(), nodes, results }
}

fn kept<'a, T: Copy, C: FromIterator<T>>(items: &'a [T], keep: &'a [bool]) -> C {
    items.iter().zip(keep).filter(|(_, keep)| **keep).map(|(item, _)| *item).collect()
}

fn prune_loop<C: LoopKind>(node: &Node, looped: &Loop<C>, mut results: Vec<bool>) -> Node {
    // A carry is needed if its final value is, or if something that is needed reads it.
    let (mut body, params) = loop {
        let body = prune_to(&looped.body, kept(&looped.body.results, &results));
        let used = body.used();
        let mut params: Vec<bool> = body.params.iter().map(|&param| used[param]).collect();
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
    let yields = kept::<_, Vec<_>>(&looped.yields, &results).into_iter().map(renumber).collect();
    let op = C::into_op(Loop { span: looped.span.clone(), body, roles: kept(&looped.roles, &params), yields });
    let (operands, results) = (kept(&node.operands, &params), kept(&node.results, &results));
    Node { op, operands, results, origin: node.origin }
}

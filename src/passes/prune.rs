//! Dead-code removal.

use crate::ir::ops::{Scan, Yield};
use crate::ir::{Block, Node, Op, Value};

/// Drops the nodes that no result needs, and the operands and results of scans likewise. The
/// block keeps its parameters, and each value keeps its number.
pub(crate) fn prune(block: &Block) -> Block {
    prune_to(block, block.results.clone())
}

fn prune_to(block: &Block, results: Vec<Value>) -> Block {
    let mut live = block.table(false);
    results.iter().for_each(|&result| live[result] = true);
    let mut nodes = Vec::new();
    for node in block.nodes.iter().rev() {
        if node.results.iter().any(|&result| live[result]) {
            let node = match &node.op {
                Op::Scan(scan) => prune_scan(node, scan, node.results.iter().map(|&r| live[r]).collect()),
                _ => node.clone(),
            };
            node.operands.iter().for_each(|&operand| live[operand] = true);
            nodes.push(node);
        }
    }
    nodes.reverse();
    Block { types: block.types.clone(), params: block.params.clone(), nodes, results }
}

fn kept<'a, T: Copy, C: FromIterator<T>>(items: &'a [T], keep: &'a [bool]) -> C {
    items.iter().zip(keep).filter(|(_, keep)| **keep).map(|(item, _)| *item).collect()
}

fn prune_scan(node: &Node, scan: &Scan, mut results: Vec<bool>) -> Node {
    // A carry is needed if its final value is, or if something that is needed reads it.
    let (mut body, params) = loop {
        let body = prune_to(&scan.body, kept(&scan.body.results, &results));
        let used = body.ancestors(body.results.iter().copied());
        let mut params: Vec<bool> = body.params.iter().map(|&param| used[param]).collect();
        let mut grew = false;
        for (result, &how) in results.iter_mut().zip(&scan.yields) {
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
    let yields = kept::<_, Vec<_>>(&scan.yields, &results).into_iter().map(renumber).collect();
    let op = Scan { span: scan.span.clone(), body, roles: kept(&scan.roles, &params), yields }.into();
    let (operands, results) = (kept(&node.operands, &params), kept(&node.results, &results));
    Node { op, operands, results, origin: node.origin }
}

//! Fusion: grouping row-wise nodes into regions, and making regions the epilogues of matmuls.
//!
//! Every node that [`Rowwise`] describes ends up in a region, even if it is
//! alone there. So the same kernel computes it, and gives the same bits, however the nodes are grouped.

mod extract;
mod group;

use std::sync::Arc;

use crate::erased::IteratorExt;
use crate::ir::ops::{Fused, Rowwise};
use crate::ir::{Block, Op, Values};

/// Puts each elementwise op in a region of its own, since only regions compute them.
pub(super) fn isolate(block: &Block) -> Block {
    let mut isolated = block.clone();
    for node in &mut isolated.nodes {
        if let Op::Scan(scan) = &mut node.op {
            Arc::make_mut(scan).body = isolate(&scan.body);
        } else if node.op.is_elementwise() {
            let rows = Rowwise::of(block, node).expect("an elementwise op is row-wise").rows;
            let mut body = Block::default();
            let params: Values = node.operands.iter().map(|&x| body.add_param(block.types[x].clone())).collect_dyn();
            let result = body.add_node(node.op.clone(), &params, block.types[node.results[0]].clone(), &node.origin);
            body.results.push(result);
            node.op = Fused { rows, body }.into();
        }
    }
    isolated
}

pub(super) fn fuse(block: &Block) -> Block {
    let mut block = block.clone();
    for node in &mut block.nodes {
        if let Op::Scan(scan) = &mut node.op {
            Arc::make_mut(scan).body = fuse(&scan.body);
        }
    }
    let nodes = extract::nodes(&group::Grouping::new(&block));
    Block { nodes, ..block }
}

//! Fusion: grouping row-wise nodes into regions, and making regions the epilogues of matmuls.
//!
//! Every node that [`Rowwise`](crate::ir::ops::Rowwise) describes ends up in a region, even if it is
//! alone there. So the same kernel computes it, and gives the same bits, however the nodes are grouped.

mod extract;
mod group;

use std::sync::Arc;

use crate::ir::{Block, Op};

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

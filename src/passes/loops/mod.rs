//! Loop rewrites, which leave in a loop only what its recurrence needs.
//!
//! All rest on one fact: a row-wise node gives the same rows whether it runs on the rows of one step at a
//! time, or on the rows of all steps at once.

mod hoist;
mod matmuls;
mod sink;
mod sums;

pub(super) use self::hoist::{hoist, hoisted_for_gradient};
pub(super) use self::matmuls::{merge_matmuls, split_matmuls};
pub(super) use self::sink::sink;
pub(super) use self::sums::carry_sums;
use crate::erased::IteratorExt;
use crate::ir::ops::{Role, Rowwise, Scan};
use crate::ir::{Atom, Block, Dim, Node, Op};

/// Whether a node of the body can run outside the loop, over all steps or over all sequences.
fn can_leave(scan: &Scan, node: &Node, role: Role) -> bool {
    let can_be_outside = |dim: &Dim| scan.span.outer_dim(dim, role).is_some();
    Scan::is_rowwise(&scan.body, node) && sizes_used(&scan.body, node).iter().all(can_be_outside)
}

/// The sizes of a node's results and attributes, with the levels that only its body mentions.
pub(super) fn sizes_used(block: &Block, node: &Node) -> Vec<Dim> {
    let results = node.results.iter().flat_map(|&result| block.types[result].shape());
    let mut dims: Vec<Dim> = node.op.dims().iter().chain(results).cloned().collect_dyn();
    if let Op::Scan(inner) = &node.op {
        let note = &mut |atom: &Atom| {
            if matches!(atom, Atom::Level { parent, .. } if *parent == Dim::active()) {
                let level = atom.clone().into();
                dims.extend(inner.span.outer_dim(&level, inner.span.role_of_level(&level)));
            }
            false
        };
        for dim in inner.body.nodes.iter().flat_map(|node| sizes_used(&inner.body, node)) {
            dim.any_atom(note);
        }
    }
    dims
}

/// The op of a node that [`can_leave`], as it is outside.
fn outside(scan: &Scan, op: &Op, role: Role) -> Op {
    op.map_dims(|dim| scan.span.outer_dim(dim, role).expect("the node can leave the loop"))
}

/// Whether a node does no arithmetic: it only gives its operand, or a number, another shape.
fn is_view(node: &Node) -> bool {
    matches!(node.op, Op::Fill(_) | Op::Broadcast(_) | Op::Reshape(_) | Op::Slice(_))
}

/// Whether a node, such as a matmul, is faster when it runs once on the rows of all steps. A node that fuses is
/// better left in the loop, where its operands are in cache.
fn is_heavy(body: &Block, node: &Node) -> bool {
    let fuses_once_decomposed = matches!(node.op, Op::Softmax(_) | Op::Normalize(_));
    !is_view(node) && !fuses_once_decomposed && Rowwise::of(body, node).is_none()
}

//! Making constants of scalar parameters whose values are known.

use crate::erased::IteratorExt;
use crate::ir::ops::{Fill, Role};
use crate::ir::{Block, Op, Value};
use crate::origin::Origin;
use crate::tensor::Scalar;

/// Has the nodes of a block read a `fill` in place of each of some parameters, also inside its host loops.
pub(crate) fn specialize(block: &mut Block, known: &[(Value, Scalar)], origin: &Origin) {
    if known.is_empty() {
        return;
    }
    let used = block.used();
    let nodes = std::mem::take(&mut block.nodes);
    let mut fills = block.table(None);
    for &(param, value) in known.iter().filter(|(param, _)| used[*param]) {
        let ty = block.types[param].clone();
        fills[param] = Some((block.add_node(Fill { ty: ty.clone(), value }, &[], ty, origin), value));
    }
    for mut node in nodes {
        if let Op::While(looped) = &node.op {
            let invariants = looped.params().zip(&node.operands).filter(|((_, role), _)| *role == Role::Invariant);
            let inner: Vec<_> =
                invariants.filter_map(|((param, _), &operand)| Some((param, fills[operand]?.1))).collect_dyn();
            node.op.body_mut().into_iter().for_each(|body| specialize(body, &inner, origin));
        }
        for operand in &mut node.operands {
            *operand = fills[*operand].map_or(*operand, |(fill, _)| fill);
        }
        block.nodes.push(node);
    }
}

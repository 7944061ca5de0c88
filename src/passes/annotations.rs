//! Dropping the ops that matter only to `append_backward`.

use crate::ir::{Block, Op};

/// Replaces the results of each [annotation](Op::is_annotation) with the operands that they equal, in nested blocks
/// too. All other values keep their numbers.
pub(crate) fn drop_annotations(block: &mut Block) {
    if !block.any_op(&Op::is_annotation) {
        return;
    }
    let mut originals = block.table(None);
    block.nodes.retain_mut(|node| {
        for operand in &mut node.operands {
            *operand = originals[*operand].unwrap_or(*operand);
        }
        if node.op.is_annotation() {
            node.results.iter().zip(&node.operands).for_each(|(&result, &operand)| originals[result] = Some(operand));
            return false;
        }
        node.op.body_mut().into_iter().for_each(drop_annotations);
        true
    });
    for result in &mut block.results {
        *result = originals[*result].unwrap_or(*result);
    }
}

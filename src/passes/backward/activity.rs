//! Activity analysis: which values a gradient can reach.

use crate::ir::{Block, Op, PerValue, Value};
use crate::tensor::DType;

/// The values that are computed from `sources` and can carry a gradient. Complex ones count, so
/// that a path through them is refused rather than silently cut.
pub(super) fn active_values(block: &Block, sources: &[Value]) -> PerValue<bool> {
    let continuous = |value: Value| {
        let dtype = block.types[value].dtype();
        dtype.is_float() || dtype == DType::Complex64
    };
    let mut marked = block.table(false);
    for &source in sources {
        marked[source] = continuous(source);
    }
    for node in &block.nodes {
        if !matches!(node.op, Op::StopGradient(_)) && node.operands.iter().any(|&operand| marked[operand]) {
            for &result in &node.results {
                marked[result] = continuous(result);
            }
        }
    }
    marked
}

//! Following a layout from the result of a node back to its operands.

use super::layout::{Grid, Layout, Place, reshaped_place};
use crate::erased::IteratorExt;
use crate::ir::ops::{CustomGradient, RightLayout};
use crate::ir::{Block, Node, Op};

/// The layout of each operand of a node whose results have `layout`, if each position of the results depends only on
/// the same position of the operands. An operand lacks a place if all positions along that place read all of it.
pub(super) fn operand_layouts(grid: &Grid, block: &Block, node: &Node, layout: &Layout) -> Option<Vec<Layout>> {
    let result = block.types[*node.results.first()?].shape();
    let flow = node.op.describe().axes;
    let of_operand = |(operand, &value)| {
        let shape = block.types[value].shape();
        let follow = |place: &Option<Place>, size| {
            let Some(place) = place else { return Some(None) };
            if let Op::Reshape(_) = node.op {
                let is_evident = block.types[value].count() == block.types[node.results[0]].count();
                return reshaped_place(place, size, result, shape).filter(|_| is_evident).map(Some);
            }
            let Some(axis) = operand_axis(block, node, operand, place.axis)? else { return Some(None) };
            let is_rowwise = matches!(node.op, Op::Attention(_)) || !flow.mixes_axis(operand, axis, shape.len());
            (is_rowwise && shape[axis] == result[place.axis]).then(|| Some(Place { axis, ..place.clone() }))
        };
        let own = Layout { batch: follow(&layout.batch, &grid.batch)?, time: follow(&layout.time, &grid.time)? };
        grid.factors(&own, shape).map(|_| own)
    };
    node.operands.iter().enumerate().map(of_operand).collect_dyn()
}

/// The axis of an operand that runs along an axis of the result, or `Some(None)` if the operand has none. The op's
/// description may still say that it mixes that axis.
fn operand_axis(block: &Block, node: &Node, operand: usize, axis: usize) -> Option<Option<usize>> {
    let rank_of = |operand: usize| block.types[node.operands[operand]].rank();
    let own = block.types[node.operands[operand]].shape();
    let rank = block.types[node.results[0]].rank();
    let unless_stretched = |axis: Option<usize>| axis.filter(|&axis| !own[axis].is_one());
    Some(match &node.op {
        op if op.is_elementwise() => Some(axis),
        Op::CustomGradient(custom) if is_elementwise(custom) => Some(axis),
        Op::StopGradient(_)
        | Op::Conform(_)
        | Op::Slice(_)
        | Op::Concat(_)
        | Op::Softmax(_)
        | Op::Normalize(_)
        | Op::Cumulative(_)
        | Op::ArgSort(_)
        | Op::TopK(_)
        | Op::Fourier(_) => Some(axis),
        Op::OneHot(_) => Some((axis < own.len()).then_some(axis)?),
        Op::Transpose(transpose) => Some(transpose.order[axis]),
        Op::Broadcast(_) => unless_stretched((axis + own.len()).checked_sub(rank)),
        Op::Reduce(reduce) if reduce.keep => Some((!reduce.axes.contains(&axis)).then_some(axis)?),
        Op::Reduce(reduce) => (0..own.len()).filter(|axis| !reduce.axes.contains(axis)).nth(axis),
        Op::ArgMax(op) => Some(axis + usize::from(axis >= op.axis)),
        Op::MatMul(_) if axis + 2 < rank => Some(axis),
        Op::MatMul(matmul) => {
            let is_transposed = [matmul.transpose_left, matmul.right == RightLayout::Transposed][operand];
            (axis + 2 == rank + operand).then_some(if is_transposed { 2 * rank - 3 - axis } else { axis })
        }
        Op::Gather(_) if operand == 0 => axis.checked_sub(rank_of(1)).map(|inner| inner + 1),
        Op::Gather(_) => (axis < own.len()).then_some(axis),
        Op::Take(take) if take.depths == [0, 0] => match operand {
            _ if axis == 0 => Some(0),
            0 => axis.checked_sub(rank_of(1)).map(|inner| inner + 2),
            _ => (axis < own.len()).then_some(axis),
        },
        // Each query is treated separately, and reads all keys and values of its sequence.
        Op::Attention(_) if (0..3).all(|operand| rank_of(operand) == 4) => match (operand, axis) {
            (0, 0 | 1) | (1 | 2, 0) => Some(axis),
            (1 | 2, 1) => None,
            (_, 0 | 1) => unless_stretched(Some(2 * axis)),
            _ => return None,
        },
        _ => return None,
    })
}

/// Whether a custom gradient works element by element, as that of a quantiser does.
fn is_elementwise(custom: &CustomGradient) -> bool {
    let body = &custom.body;
    let shape = body.types[body.params[0]].shape();
    let has_shape = |values: &[_]| body.types_of(values).iter().all(|ty| ty.shape() == shape);
    let is_simple =
        |node: &Node| (node.op.is_elementwise() || matches!(node.op, Op::Fill(_))) && has_shape(&node.results);
    has_shape(&body.params) && body.nodes.iter().all(is_simple)
}

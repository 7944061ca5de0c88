//! Applying an op to values that have a row for each token.

use super::layout::{Grid, Layout};
use super::tokens::Tokens;
use crate::erased::IteratorExt;
use crate::ir::ops::{
    ArgMax, Broadcast, Concat, Conform, Cumulative, CustomGradient, Fourier, Normalize, Reduce, Slice, Softmax,
};
use crate::ir::{Block, Dim, Node, Op, Var, Vars};

/// Whether [`apply`] can take a node whose operands have these layouts.
pub(super) fn has_ragged_form(grid: &Grid, block: &Block, node: &Node, layouts: &[Layout]) -> bool {
    let all_complete = layouts.iter().all(|layout| grid.is_complete(layout));
    match (&node.op, layouts) {
        (Op::Broadcast(_), _) => true,
        (Op::MatMul(matmul), [left, right]) => {
            let is_matrix = block.types[node.operands[1]].shape().iter().rev().skip(2).all(Dim::is_one);
            all_complete || (grid.is_complete(left) && right.is_empty() && is_matrix && !matmul.transpose_left)
        }
        (Op::Gather(_), [a, b]) => (a.is_empty() && grid.is_complete(b)) || (grid.is_complete(a) && b.is_empty()),
        (Op::Take(_) | Op::Attention(_), _) => false,
        _ => all_complete,
    }
}

/// Builds the ragged results of a node whose padded results have `layout`.
///
/// Each operand is ragged, unless its entry in `layouts` is empty.
pub(super) fn apply<'g>(
    tokens: &Tokens<'g>,
    block: &Block,
    node: &Node,
    (layout, layouts): (&Layout, &[Layout]),
    operands: &[Var<'g>],
) -> Vars<'g> {
    let g = tokens.steps.guard();
    let padded = block.types[node.results[0]].shape();
    let shape = tokens.shape(layout, padded);
    let one = |result: Var<'g>| Vars::from_elem(result.reshaped(&shape), 1);
    let Some(&x) = operands.first() else { return one(g.source(with_shape(&node.op, &shape))) };
    let source = block.types[node.operands[0]].shape();
    let kept = tokens.grid.token_axes(&layouts[0], source);
    // Where an axis of the first operand is in its ragged form.
    let moved = |axis: usize| 1 + kept[..axis].iter().flatten().count();
    let op: Op = match node.op.clone() {
        Op::Reshape(_) => return one(x),
        Op::Conform(conform) => Conform { shape: shape.clone(), ..conform }.into(),
        Op::Transpose(transpose) => {
            let order = transpose.order.iter().filter(|&&axis| kept[axis].is_some()).map(|&axis| moved(axis));
            return one(x.permuted([0].into_iter().chain(order).collect_dyn()));
        }
        Op::Broadcast(_) => {
            // The operand keeps what is left of it on each axis that the result keeps.
            let new_axes = padded.len() - source.len();
            let own = |axis: usize| axis.checked_sub(new_axes).map(|axis| kept[axis].clone().unwrap_or(Dim::ONE));
            let result_axes = tokens.grid.token_axes(layout, padded);
            let axes = (0..padded.len()).filter(|&axis| result_axes[axis].is_some());
            let aligned: Vec<Dim> = match layouts[0].is_empty() {
                true => axes.filter_map(own).collect_dyn(),
                false => [tokens.level()].into_iter().chain(axes.map(|it| own(it).unwrap_or(Dim::ONE))).collect_dyn(),
            };
            let x = x.reshaped(&aligned);
            return one(if aligned == shape { x } else { x.apply(Broadcast { shape: shape.clone() }) });
        }
        Op::MatMul(matmul) if layouts[1].is_empty() => {
            let [left, right] = [x, operands[1]].map(|side| side.ty());
            let (rows, depth) = left.shape().split_at(left.rank() - 1);
            let x = x.reshaped(&[Dim::product(rows), depth[0].clone()]);
            return one(x.apply_with(matmul, operands[1].reshaped(&right.shape()[right.rank() - 2..])));
        }
        Op::Gather(_) if layouts[1].is_empty() => return one(x.gather_along(1, operands[1])),
        Op::Slice(slice) => Slice { axis: moved(slice.axis), ..slice }.into(),
        Op::Concat(concat) => Concat { axis: moved(concat.axis) }.into(),
        Op::Softmax(softmax) => Softmax { axis: moved(softmax.axis), ..softmax }.into(),
        Op::Normalize(normalize) => Normalize { axis: moved(normalize.axis), ..normalize }.into(),
        Op::Cumulative(cumulative) => Cumulative { axis: moved(cumulative.axis), ..cumulative }.into(),
        Op::Fourier(fourier) => Fourier { axis: moved(fourier.axis), ..fourier }.into(),
        Op::ArgMax(op) => ArgMax { axis: moved(op.axis) }.into(),
        Op::Reduce(reduce) => Reduce { axes: reduce.axes.iter().copied().map(moved).collect_dyn(), ..reduce }.into(),
        Op::CustomGradient(custom) => {
            CustomGradient { body: reshaped_body(&custom.body, &shape), ..(*custom).clone() }.into()
        }
        op => op,
    };
    g.emit(op, operands)
}

/// A `fill` for another shape. Any other op stays as it is.
fn with_shape(op: &Op, shape: &[Dim]) -> Op {
    let mut op = op.clone();
    if let Op::Fill(fill) = &mut op {
        fill.ty = fill.ty.with_shape(shape);
    }
    op
}

/// A block of elementwise ops and fills, for values of another shape.
fn reshaped_body(body: &Block, shape: &[Dim]) -> Block {
    let mut body = body.clone();
    for &value in body.params.iter().chain(body.nodes.iter().flat_map(|node| &node.results)) {
        body.types[value] = body.types[value].with_shape(shape);
    }
    body.nodes.iter_mut().for_each(|node| node.op = with_shape(&node.op, shape));
    body
}

//! Rough costs of nodes, which decide only how work is spread over threads.
//!
//! The unit is one flop of a large matmul, about a hundredth of a nanosecond.

use crate::ir::ops::{Attention, Conv, Depthwise, Role, Rowwise, WindowPool, has_fast_kernels};
use crate::ir::{Block, Dim, Node, Op, Value};

/// The cost of moving one byte to or from a cache beyond L1.
pub(super) const BYTE: usize = 4;
/// The cost of one element of one instruction of a region.
const VECTOR_ELEMENT: usize = 8;
/// The cost of one element of an op that is not vectorised.
const SCALAR_ELEMENT: usize = 100;

/// The floating-point operations of a node's matmuls. Those in the body of a scan do not count.
fn flops(block: &Block, node: &Node) -> Dim {
    match &node.op {
        Op::MatMul(_) | Op::Convolve(_) => {
            let (_, [_, depth, _]) = node.op.as_matmul(&block.types_of(&node.operands)).expect("the op is a matmul");
            let is_winograd = matches!(&node.op, Op::Convolve(op) if op.is_winograd);
            (block.types[node.results[0]].count() * depth * 2).quotient(if is_winograd { 4 } else { 1 })
        }
        Op::ConvolveTransposed(op) => {
            let operands = block.types_of(&node.operands);
            let [_, [_, cols]] = op.matmul.shapes(operands[0], operands[1]);
            operands[0].count() * cols * 2
        }
        Op::Conv(Conv { window_axes, .. }) | Op::WindowPool(WindowPool { window_axes, .. }) => window_axes
            .iter()
            .fold(block.types[node.results[0]].count() * VECTOR_ELEMENT, |cost, axis| cost * axis.size),
        Op::Depthwise(Depthwise(conv)) => {
            let [_, weight, output] = conv.factors(&node.operands, node.results[0]).map(|it| &block.types[it]);
            output.count() * &weight.shape()[0] * VECTOR_ELEMENT
        }
        Op::Attention(_) | Op::AttentionGrad(_) => {
            let [_, keys, ..] = Attention::sizes(&block.types[node.operands[1]]).expect("the node is valid");
            block.types[node.operands[0]].count() * keys * if node.results.len() == 1 { 4 } else { 10 }
        }
        Op::Fused(fused) => flops(&fused.body, &fused.body.nodes[0]),
        _ => 0.into(),
    }
}

/// The cost of a node, in terms of the sizes of its block.
pub(super) fn estimate_cost(block: &Block, node: &Node) -> Dim {
    let total = |costs: &mut dyn Iterator<Item = Dim>| costs.fold(Dim::from(0), |sum, cost| sum + cost);
    let bytes =
        |values: &[Value]| total(&mut block.types_of(values).into_iter().map(|ty| ty.count() * ty.dtype().size()));
    let result = &block.types[node.results[0]];
    match &node.op {
        Op::Scan(scan) => {
            let costs = scan.body.nodes.iter().map(|node| estimate_cost(&scan.body, node));
            // The rows of a static input are used at every time step, but are counted once, which is a lower bound.
            let over_loop =
                |cost: Dim| scan.span.outer_dim(&cost, Role::Step).or(scan.span.outer_dim(&cost, Role::Static));
            total(&mut costs.filter_map(over_loop))
        }
        Op::Fused(fused) => {
            let forms = fused.body.nodes.iter().filter_map(|node| Rowwise::of(&fused.body, node));
            let elements = total(&mut forms.filter(|form| !form.is_view).map(|form| form.width)) * &fused.rows;
            flops(block, node) + elements * VECTOR_ELEMENT + (bytes(&node.operands) + bytes(&node.results)) * BYTE
        }
        Op::MatMul(matmul) if !has_fast_kernels(result.dtype()) && !matmul.is_of_bytes() => flops(block, node) * 3,
        Op::DecodeRows(_) => result.count() * (4 * VECTOR_ELEMENT),
        Op::EncodeRows(_) => result.count() * (16 * VECTOR_ELEMENT),
        Op::Reshape(_) | Op::Conform(_) => 0.into(),
        Op::Transpose(_) => bytes(&node.results) * (4 * BYTE),
        Op::Slice(_) => bytes(&node.results) * (2 * BYTE),
        Op::Gather(_) | Op::GatherAlong(_) | Op::Take(_) => {
            (bytes(&node.operands[1..]) + bytes(&node.results)) * (3 * BYTE)
        }
        Op::ArgSort(_) | Op::TopK(_) => bytes(&node.operands) * BYTE + result.count() * (20 * SCALAR_ELEMENT),
        Op::Scatter(_) => bytes(&node.operands[1..]) * (2 * BYTE),
        Op::Suppression(_) => block.types[node.operands[1]].count() * SCALAR_ELEMENT,
        Op::Fourier(_) => result.count() * (3 * SCALAR_ELEMENT),
        Op::Random(_) | Op::Cumulative(_) => result.count() * SCALAR_ELEMENT,
        Op::Custom(_) => {
            let types = node.operands.iter().chain(&node.results).map(|&value| &block.types[value]);
            total(&mut types.map(|ty| ty.count() * SCALAR_ELEMENT))
        }
        Op::Ctc(_) => {
            let [scores, labels] = [0, 1].map(|operand| &block.types[node.operands[operand]].shape()[0]);
            (labels.longest() + 1) * scores * (10 * SCALAR_ELEMENT) + bytes(&node.results) * BYTE
        }
        Op::CachedAttention(op) => {
            let sequences = result.shape()[0].root();
            let cached_bytes = sequences.clone() * (2 * op.key_heads * op.value_width * size_of::<f32>());
            (result.count() * 4 + cached_bytes * BYTE) * &op.keys
        }
        Op::Barrier(_) => bytes(&node.results) * (2 * BYTE),
        _ => flops(block, node) + (bytes(&node.operands) + bytes(&node.results)) * BYTE,
    }
}

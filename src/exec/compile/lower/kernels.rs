//! Choosing the kernel for a node that has no body, and working out its arguments.

use smallvec::{SmallVec, smallvec};

use super::builder::{KernelChoice, PlanBuilder};
use crate::erased::IteratorExt;
use crate::exec::compile::arguments::{
    AttentionArgs, CachedAttentionArgs, ChannelwiseArgs, Col2imArgs, CustomArgs, GenericArgs, Im2colArgs, MatmulArgs,
    PlanarArgs, SequenceRows, TensorLayout, WindowArgs,
};
use crate::exec::compile::plan::{Access, Kernel};
use crate::exec::compile::sizes::LevelId;
use crate::ir::ops::{Attention, Depthwise, Reduction, Unpool, WindowAxis, has_fast_kernels};
use crate::ir::{Dim, Node, Op, Type, Value};

/// Chooses a fast kernel if there is one for the node's op and dtype, and otherwise the op's generic kernel.
pub(super) fn choose_kernel(builder: &mut PlanBuilder<'_>, node: &Node) -> KernelChoice {
    let types = &builder.block.types;
    let operands = &node.operands;
    let result = node.results[0];
    let is_fast = operands.first().is_some_and(|&first| has_fast_kernels(types[first].dtype()));
    let kernel = match &node.op {
        Op::MatMul(_) | Op::Convolve(_) => {
            let (matmul, inputs) = matmul_args(builder, &node.op, operands[0], operands[1]);
            let supports_indexing = is_fast && types[result].rank() == 2 && builder.is_active(matmul.rows);
            let outputs = smallvec![builder.access(result, supports_indexing)];
            return KernelChoice { kernel: Kernel::Matmul(matmul), inputs, outputs };
        }
        Op::Pack(pack) => {
            let shape = types[operands[0]].fixed_shape().and_then(|shape| shape.try_into().ok());
            Kernel::Pack { transposed: pack.transposed, shape: shape.expect("only fixed matrices are packed") }
        }
        Op::ConvolveTransposed(op) => {
            let (matmul, _) = matmul_args(builder, &op.matmul.into(), operands[0], operands[1]);
            let window = window_args(builder, &op.col2im.im2col.window_axes, result);
            Kernel::Col2im(Box::new(Col2imArgs { matmul, window }))
        }
        Op::Conv(conv) => planar(builder, None, &conv.window_axes, node),
        Op::WindowPool(pool) if pool.axis == 2 => planar(builder, Some(pool.reduction), &pool.window_axes, node),
        Op::WindowPool(pool) if is_fast && operands.len() == 1 => {
            channelwise(builder, &node.op, &pool.window_axes, operands[0])
        }
        Op::Unpool(Unpool(pool)) if is_fast => channelwise(builder, &node.op, &pool.window_axes, operands[0]),
        Op::Depthwise(Depthwise(conv)) => {
            let [images, _, _] = conv.factors(operands, result);
            channelwise(builder, &node.op, &conv.window_axes, images)
        }
        Op::Attention(op) => attention(builder, *op, operands),
        Op::AttentionGrad(gradient) => attention(builder, gradient.0, &operands[..operands.len() - 1]),
        Op::CacheAppend(op) => Kernel::CacheAppend { cache: op.cache, steps: builder.level(&types[result].shape()[0]) },
        Op::CachedAttention(op) => Kernel::CachedAttention(Box::new(CachedAttentionArgs {
            op: op.clone(),
            steps: builder.level(&types[result].shape()[0]),
            heads: builder.size(&types[result].shape()[1]),
            mask_shape: operands.get(2).map(|&mask| [1, 2].map(|axis| builder.size(&types[mask].shape()[axis]))),
        })),
        Op::Scatter(_) => Kernel::Scatter { row_bytes: builder.row_bytes(&types[result]) },
        Op::Custom(op) => Kernel::Custom(Box::new(CustomArgs {
            op: op.clone(),
            inputs: layouts(builder, operands),
            outputs: layouts(builder, &node.results),
            levels: sequence_levels(builder, node),
        })),
        _ => generic(builder, node),
    };
    builder.with_contiguous_operands(kernel, node)
}

/// The arguments of a matmul or convolution without an epilogue, and how it reads its two operands.
pub(super) fn matmul_args(
    builder: &mut PlanBuilder<'_>,
    op: &Op,
    left: Value,
    right: Value,
) -> (MatmulArgs, SmallVec<[Access; 4]>) {
    let left_type = &builder.block.types[left];
    let right_type = &builder.block.types[right];
    let (layout, [rows, depth, cols]) = op.as_matmul(&[left_type, right_type]).expect("the op is a matmul");
    let args = MatmulArgs {
        dtype: left_type.dtype(),
        layout,
        batch: builder.size(&Dim::product(&right_type.shape()[..right_type.rank() - 2])),
        rows: builder.size(&rows),
        depth: builder.size(&depth),
        cols: builder.size(&cols),
        epilogue: None,
        im2col: match op {
            Op::Convolve(convolve) => {
                let window = window_args(builder, &convolve.im2col.window_axes, left);
                Some(Box::new(Im2colArgs { window, is_winograd: convolve.is_winograd }))
            }
            _ => None,
        },
    };
    let left_supports_indexing =
        has_fast_kernels(args.dtype) && left_type.rank() == 2 && !layout.transpose_left && builder.is_active(args.rows);
    (args, smallvec![builder.access(left, left_supports_indexing), builder.access(right, false)])
}

fn window_args(builder: &mut PlanBuilder<'_>, axes: &[WindowAxis], images: Value) -> WindowArgs {
    let image_shape = builder.sizes(builder.block.types[images].shape());
    WindowArgs { axes: axes.to_vec(), image_shape: image_shape.to_vec() }
}

fn channelwise(builder: &mut PlanBuilder<'_>, op: &Op, axes: &[WindowAxis], images: Value) -> Kernel {
    Kernel::Channelwise(Box::new(ChannelwiseArgs { op: op.clone(), window: window_args(builder, axes, images) }))
}

fn planar(builder: &mut PlanBuilder<'_>, reduction: Option<Reduction>, axes: &[WindowAxis], node: &Node) -> Kernel {
    let [input, output] = [node.operands[0], node.results[0]].map(|images| builder.block.types[images].shape());
    let planes = [&[Dim::product(&input[..2])], &input[2..], &[Dim::ONE]].concat();
    let window = WindowArgs { axes: axes.to_vec(), image_shape: builder.sizes(&planes).to_vec() };
    Kernel::Planar(Box::new(PlanarArgs { reduction, planes: builder.size(&Dim::product(&output[..2])), window }))
}

/// `operands` are the queries, keys, values and any mask, also when the kernel is for the gradient.
fn attention(builder: &mut PlanBuilder<'_>, op: Attention, operands: &[Value]) -> Kernel {
    let types = builder.block.types_of(operands);
    let sizes_of = |operand: usize| Attention::sizes(types[operand]).expect("the node is valid");
    let [sequences, longest_queries, heads, key_width] = sizes_of(0);
    let [_, longest_keys, key_heads, _] = sizes_of(1);
    let [.., value_width] = sizes_of(2);
    let mut sequence_rows = |ty: &Type, longest: &Dim| SequenceRows {
        level: (ty.rank() == 3).then(|| builder.level(&ty.shape()[0])),
        longest: builder.size(longest),
    };
    Kernel::Attention(Box::new(AttentionArgs {
        op,
        queries: sequence_rows(types[0], &longest_queries),
        keys: sequence_rows(types[1], &longest_keys),
        sequences: builder.size(&sequences),
        heads: builder.size(&heads),
        key_heads: builder.size(&key_heads),
        has_keeps: operands.len() - usize::from(op.form.has_limits) == 5,
        key_width: builder.size(&key_width),
        value_width: builder.size(&value_width),
        mask_shape: types.get(3).map(|mask| std::array::from_fn(|axis| builder.size(&mask.shape()[axis]))),
    }))
}

fn generic(builder: &mut PlanBuilder<'_>, node: &Node) -> Kernel {
    assert_eq!(node.results.len(), 1, "{} has several results, which a generic kernel cannot give", node.op.name());
    Kernel::Generic(Box::new(GenericArgs {
        op: node.op.clone(),
        inputs: layouts(builder, &node.operands),
        output: layouts(builder, &node.results).remove(0),
        sizes: builder.sizes(node.op.dims()),
        levels: sequence_levels(builder, node),
    }))
}

fn layouts(builder: &mut PlanBuilder<'_>, values: &[Value]) -> Vec<TensorLayout> {
    let types = builder.block.types_of(values).into_iter();
    types.map(|ty| TensorLayout { dtype: ty.dtype(), shape: builder.sizes(ty.shape()) }).collect_dyn()
}

fn sequence_levels(builder: &mut PlanBuilder<'_>, node: &Node) -> Vec<Vec<LevelId>> {
    let levels = node.op.def().sequence_levels(&builder.block.types_of(&node.operands));
    levels.iter().map(|of_axis| of_axis.iter().map(|level| builder.level(level)).collect_dyn()).collect_dyn()
}

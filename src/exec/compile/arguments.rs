//! The arguments of kernels other than their buffers, with sizes as entries of a plan's size table.

use rillgraph_kernels::region::Region;
use rillgraph_kernels::{ElementKind, ReduceOp};
use smallvec::SmallVec;

use super::sizes::{LevelId, SizeId};
use crate::ir::Op;
use crate::ir::ops::{Attention, CachedAttention, Custom, MatMul, Reduction, WindowAxis};
use crate::tensor::DType;

/// A fused region, whose operands are the inputs and outputs of the call.
///
/// As the epilogue of a matmul, its first input is the matmul's product, and its others follow the matmul's two
/// operands among the inputs of the call.
pub(crate) struct RegionArgs {
    pub(crate) program: Region,
    pub(crate) rows: SizeId,
    /// The widths that the program is given in each call.
    pub(crate) dynamic_widths: SmallVec<[SizeId; 2]>,
    /// Its inputs, and then its outputs.
    pub(crate) operands: Vec<RegionOperand>,
    /// For the operands that are stretched, how the region's rows lead to its own.
    pub(crate) row_maps: Vec<RowMap>,
    /// Whether no node mixes columns, so that the region can run on any block of them. Its only dynamic width is then
    /// that of the block.
    pub(crate) is_pointwise: bool,
    /// Whether all elements are computed alike, so that contiguous operands can be cut into rows of any width.
    pub(crate) is_flat: bool,
}

impl RegionArgs {
    /// Whether an output may have the same memory as an input of the same size.
    pub(super) fn can_run_in_place(&self, input: usize, output: usize) -> bool {
        self.operands[input].broadcast.has_rows() && self.program.may_overwrite(input, output)
    }
}

/// The leading axes of a broadcast, outermost first.
pub(crate) struct RowMap {
    /// The sizes in the region, whose product is its number of rows.
    pub(crate) sizes: SmallVec<[SizeId; 4]>,
    /// The sizes in the operand. Each is the same, or 1.
    pub(crate) own_sizes: SmallVec<[SizeId; 4]>,
}

#[derive(Clone, Copy)]
pub(crate) struct RegionOperand {
    pub(crate) kind: ElementKind,
    pub(crate) width: SizeId,
    pub(crate) broadcast: BroadcastKind,
}

/// How an operand of a region is broadcast to the region's rows and columns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BroadcastKind {
    /// It is not broadcast: it has an element for each row and column.
    Full,
    /// It has one element for each row.
    Column,
    /// It has one row, which all rows share.
    Row,
    /// It has one element.
    Scalar,
    /// Each row of the region has one of its rows, which the [`RowMap`] with this index gives.
    Stretched { row_map: usize, has_columns: bool },
}

impl BroadcastKind {
    /// Whether the operand has its own elements for each row of the region.
    pub(crate) fn has_rows(self) -> bool {
        matches!(self, BroadcastKind::Full | BroadcastKind::Column)
    }

    /// Whether the operand has its own elements for each column of the region.
    pub(crate) fn has_columns(self) -> bool {
        matches!(self, BroadcastKind::Full | BroadcastKind::Row | BroadcastKind::Stretched { has_columns: true, .. })
    }
}

/// A batch of matmuls, each of a `rows × depth` matrix and a `depth × cols` one.
pub(crate) struct MatmulArgs {
    pub(crate) dtype: DType,
    pub(crate) layout: MatMul,
    pub(crate) batch: SizeId,
    pub(crate) rows: SizeId,
    pub(crate) depth: SizeId,
    pub(crate) cols: SizeId,
    /// A region that runs on each block of the product while that is in cache.
    pub(crate) epilogue: Option<RegionArgs>,
    /// Present for a convolution, whose first input is images rather than the left matrix.
    pub(crate) im2col: Option<Box<Im2colArgs>>,
}

/// How the left matrix of a convolution follows from its images.
pub(crate) struct Im2colArgs {
    pub(crate) window: WindowArgs,
    pub(crate) is_winograd: bool,
}

/// A matmul whose result is added onto images, as the adjoint of im2col does.
pub(crate) struct Col2imArgs {
    pub(crate) matmul: MatmulArgs,
    pub(crate) window: WindowArgs,
}

/// A window, and the shape of the images that it moves over.
pub(crate) struct WindowArgs {
    pub(crate) axes: Vec<WindowAxis>,
    /// The batch, the spatial axes and the channels.
    pub(crate) image_shape: Vec<SizeId>,
}

/// An op that moves a window over each channel separately.
pub(crate) struct ChannelwiseArgs {
    pub(crate) op: Op,
    pub(crate) window: WindowArgs,
}

/// Pooling or a depthwise convolution of channels-first images, whose window sees them as a batch of planes.
pub(crate) struct PlanarArgs {
    /// It is absent for a convolution.
    pub(crate) reduction: Option<Reduction>,
    /// The number of planes in the result.
    pub(crate) planes: SizeId,
    pub(crate) window: WindowArgs,
}

/// Attention, or its gradient.
pub(crate) struct AttentionArgs {
    pub(crate) op: Attention,
    pub(crate) queries: SequenceRows,
    pub(crate) keys: SequenceRows,
    pub(crate) sequences: SizeId,
    pub(crate) heads: SizeId,
    /// The heads of the keys and values, which divide those of the queries.
    pub(crate) key_heads: SizeId,
    pub(crate) key_width: SizeId,
    pub(crate) value_width: SizeId,
    /// The mask's sequences, heads, rows and keys, if there is a mask.
    pub(crate) mask_shape: Option<[SizeId; 4]>,
    /// Whether truth values follow the mask.
    pub(crate) has_keeps: bool,
}

/// Attention to a cache.
pub(crate) struct CachedAttentionArgs {
    pub(crate) op: CachedAttention,
    /// The level of the new steps.
    pub(crate) steps: LevelId,
    pub(crate) heads: SizeId,
    /// The mask's heads and keys, if there is a mask.
    pub(crate) mask_shape: Option<[SizeId; 2]>,
}

/// Which rows of an operand of attention belong to each sequence.
#[derive(Clone, Copy)]
pub(crate) struct SequenceRows {
    /// The level that has their offsets, if the operand is ragged.
    pub(crate) level: Option<LevelId>,
    /// The length of the longest sequence. In a dense operand, every sequence has this length.
    pub(crate) longest: SizeId,
}

/// An op that runs on its generic kernel.
pub(crate) struct GenericArgs {
    pub(crate) op: Op,
    pub(crate) inputs: Vec<TensorLayout>,
    pub(crate) output: TensorLayout,
    /// The op's [own sizes](Op::dims).
    pub(crate) sizes: SmallVec<[SizeId; 4]>,
    /// The op's [sequence levels](crate::ir::ops::OpDef::sequence_levels).
    pub(crate) levels: Vec<Vec<LevelId>>,
}

/// The arguments of the kernel of a custom op.
pub(crate) struct CustomArgs {
    pub(crate) op: Custom,
    pub(crate) inputs: Vec<TensorLayout>,
    pub(crate) outputs: Vec<TensorLayout>,
    /// For each input, the levels whose offsets the kernel sees.
    pub(crate) levels: Vec<Vec<LevelId>>,
}

/// The dtype and shape of a contiguous operand.
pub(crate) struct TensorLayout {
    pub(crate) dtype: DType,
    pub(crate) shape: SmallVec<[SizeId; 4]>,
}

/// The kernels' name for a reduction.
pub(crate) fn reduce_op(reduction: Reduction) -> ReduceOp {
    match reduction {
        Reduction::Sum => ReduceOp::Sum,
        Reduction::Max => ReduceOp::Max,
    }
}

/// The kernels' name for a dtype.
#[inline]
pub(crate) fn element_kind(dtype: DType) -> ElementKind {
    match dtype {
        DType::Bool => ElementKind::Bool,
        DType::I8 => ElementKind::I8,
        DType::I16 => ElementKind::I16,
        DType::I32 => ElementKind::I32,
        DType::I64 => ElementKind::I64,
        DType::U8 => ElementKind::U8,
        DType::U16 => ElementKind::U16,
        DType::U32 => ElementKind::U32,
        DType::U64 => ElementKind::U64,
        DType::F16 => ElementKind::F16,
        DType::BF16 => ElementKind::BF16,
        DType::F32 => ElementKind::F32,
        DType::F64 => ElementKind::F64,
        DType::Complex64 => ElementKind::Complex,
    }
}

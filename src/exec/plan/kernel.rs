//! The kernels that a step can call, with their arguments.

use rillgraph_kernels::ElementKind;
use rillgraph_kernels::region::Region;
use smallvec::SmallVec;

use super::{BufferId, LevelId, Plan, SizeId};
use crate::ir::Op;
use crate::ir::ops::{Attention, MatMul, Role, WindowAxis, Yield};
use crate::tensor::DType;

pub(in crate::exec) enum Kernel {
    /// Copies its input to its output. Either may have picked rows, of `row_bytes` each.
    Copy {
        row_bytes: SizeId,
    },
    /// Adds its input, which may have picked rows, to its output.
    Accumulate {
        dtype: DType,
        row_bytes: SizeId,
    },
    /// Packs an f32 matrix, whose shape as it is stored is given.
    Pack {
        transposed: bool,
        shape: [usize; 2],
    },
    Region(RegionCall),
    Product(Product),
    /// Pooling or depthwise convolution in f32, or a gradient of those.
    Channelwise(Box<(Op, Window)>),
    Attention(Box<Heads>),
    /// Replaces rows of its first input, which its output may be.
    Scatter {
        row_bytes: SizeId,
    },
    Loop(Box<Loop>),
    Plain(Box<Plain>),
}

/// A fused region over the step's inputs and outputs. As an epilogue, its first input is the
/// product, and the others follow the product's two.
pub(in crate::exec) struct RegionCall {
    pub(in crate::exec) region: Region,
    pub(in crate::exec) rows: SizeId,
    pub(in crate::exec) open_widths: SmallVec<[SizeId; 2]>,
    /// Inputs, then outputs.
    pub(in crate::exec) operands: Vec<RegionOperand>,
    /// Whether each element is computed alike, so that any width will do if rows are contiguous.
    pub(in crate::exec) is_flat: bool,
}

#[derive(Clone, Copy)]
pub(in crate::exec) struct RegionOperand {
    pub(in crate::exec) cell: ElementKind,
    pub(in crate::exec) width: SizeId,
    pub(in crate::exec) spacing: Spacing,
}

/// How an operand of a region lines up with the region's rows and columns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::exec) enum Spacing {
    /// One element for each.
    Full,
    /// One element for each row.
    Column,
    /// One row for all.
    Row,
    /// One element for all.
    Single,
}

/// A stack of f32 matrix products.
pub(in crate::exec) struct Product {
    pub(in crate::exec) layout: MatMul,
    /// The number of products, and the rows, depth and columns of each.
    pub(in crate::exec) sizes: [SizeId; 4],
    pub(in crate::exec) epilogue: Option<RegionCall>,
    /// If the left operand is images to unfold, their window and whether it goes by Winograd's method.
    pub(in crate::exec) unfolds: Option<Box<(Window, bool)>>,
}

/// A window, and the images that it slides over.
pub(in crate::exec) struct Window {
    pub(in crate::exec) window_axes: Vec<WindowAxis>,
    /// The batch, the spatial axes and the channels.
    pub(in crate::exec) shape: Vec<SizeId>,
}

/// Attention in f32, or its gradient.
pub(in crate::exec) struct Heads {
    pub(in crate::exec) op: Attention,
    /// For queries and for keys, their level if they are ragged, and their greatest length.
    pub(in crate::exec) sides: [(Option<LevelId>, SizeId); 2],
    /// The number of sequences and of heads, and the widths of a key and of a value.
    pub(in crate::exec) sizes: [SizeId; 4],
    pub(in crate::exec) mask: Option<[SizeId; 4]>,
}

/// A scan. The step's inputs and outputs are its operands and results.
pub(in crate::exec) struct Loop {
    /// Its number among the loops of its plan.
    pub(in crate::exec) number: usize,
    pub(in crate::exec) level: LevelId,
    pub(in crate::exec) reverse: bool,
    pub(in crate::exec) body: Plan,
    pub(in crate::exec) params: Vec<(Role, Port)>,
    pub(in crate::exec) results: Vec<(Yield, Port)>,
    pub(in crate::exec) carries: Vec<Carry>,
    /// Pairs of an input and an output whose stack may be written over it, row by row.
    pub(in crate::exec) overwrites: Vec<[usize; 2]>,
    /// The first product of the body, if it has one. It fetches the picked rows that are used next.
    pub(in crate::exec) fetching_step: Option<usize>,
    /// The picked buffers, each with whether a step uses it only after `fetching_step` has begun.
    pub(in crate::exec) stacks: Vec<(BufferId, bool)>,
    /// Whether threads can share its sequences, which a sum over all of them rules out.
    pub(in crate::exec) is_divisible: bool,
}

/// A parameter and a result of a loop body, which swap their memory after each step.
#[derive(Clone, Copy)]
pub(in crate::exec) struct Carry {
    pub(in crate::exec) param: usize,
    pub(in crate::exec) result: usize,
    /// Theirs, in that order.
    pub(in crate::exec) buffers: [Option<BufferId>; 2],
    /// Whether the result is written over the parameter instead.
    pub(in crate::exec) is_in_place: bool,
}

/// How a value crosses the edge of a loop body. Sizes and levels are those of the body.
#[derive(Clone, Copy)]
pub(in crate::exec) enum Port {
    /// The body uses the memory outside: all of it, or its picked rows.
    Shared,
    /// The body has its own copy of the running sequences' rows.
    Held { bytes: SizeId, row_bytes: SizeId, level: Option<LevelId> },
}

/// An op off the tuned path, or one that only moves data.
pub(in crate::exec) struct Plain {
    pub(in crate::exec) op: Op,
    /// The dtype and shape of each input, and then of the output.
    pub(in crate::exec) types: Vec<(DType, SmallVec<[SizeId; 4]>)>,
    /// The op's own sizes.
    pub(in crate::exec) dims: SmallVec<[SizeId; 4]>,
    /// The op's chains of levels.
    pub(in crate::exec) groupings: Vec<Vec<LevelId>>,
}

impl Kernel {
    /// Whether threads can each do a part of it.
    pub(in crate::exec) fn is_divisible(&self) -> bool {
        match self {
            Kernel::Loop(scan) => scan.is_divisible,
            Kernel::Scatter { .. } => false,
            Kernel::Plain(plain) => !matches!(
                plain.op,
                Op::SumTo(_) | Op::Orthonormalize(_) | Op::MatMul(_) | Op::ArgSort(_) | Op::Cumulative(_)
            ),
            _ => true,
        }
    }

    /// Whether an output may be given the very memory of an input of the same size.
    pub(super) fn may_overwrite(&self, input: usize, output: usize) -> bool {
        let (call, input) = match self {
            Kernel::Region(call) => (call, input),
            Kernel::Product(Product { epilogue: Some(call), .. }) if input >= 2 => (call, input - 1),
            Kernel::Loop(scan) => return scan.overwrites.contains(&[input, output]),
            Kernel::Scatter { .. } => return input == 0,
            _ => return false,
        };
        matches!(call.operands[input].spacing, Spacing::Full | Spacing::Column)
            && call.region.may_overwrite(input, output)
    }
}

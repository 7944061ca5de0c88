//! Plans: a block as a list of kernel calls on numbered buffers.
//!
//! A plan holds no shapes, only a table of symbolic sizes, so one plan serves every batch. A run evaluates that table,
//! lays out the slots of its arena, and runs the stages in order.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::arguments::{
    AttentionArgs, CachedAttentionArgs, ChannelwiseArgs, Col2imArgs, CustomArgs, GenericArgs, MatmulArgs, PlanarArgs,
    RegionArgs,
};
use super::sizes::{LevelId, SizeId, SizeTable};
use crate::exec::request::SizeCheck;
use crate::ir::ops::{Role, Yield};
use crate::ir::{Op, Type};
use crate::origin::Origin;
use crate::tensor::{DType, Tensor};

#[derive(Default)]
pub(crate) struct Plan {
    /// How many parameters its block has.
    pub(crate) param_count: usize,
    /// For each of those, whether it is read.
    pub(crate) reads_param: Vec<bool>,
    /// What becomes of each result of its block.
    pub(crate) targets: Vec<ResultTarget>,
    /// The types of the results whose target is [`ResultTarget::New`].
    pub(crate) new_result_types: Vec<Type>,
    pub(crate) sizes: SizeTable,
    pub(crate) checks: Vec<PlannedCheck>,
    pub(crate) buffers: Vec<Buffer>,
    /// For each slot of the arena, the sizes in bytes of the buffers that use it. A run makes room for the largest.
    pub(crate) slots: Vec<SmallVec<[SizeId; 2]>>,
    /// The kernel calls, stage by stage.
    pub(crate) calls: Vec<KernelCall>,
    /// Ranges of `calls`. The calls of one stage may run at the same time, and a stage begins when the one before
    /// has ended.
    pub(crate) stages: Vec<Range<usize>>,
    /// How many of the calls are scans.
    pub(crate) scan_count: usize,
}

impl Plan {
    pub(crate) fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }

    /// The indices of the parameters that it reads.
    pub(crate) fn used_params(&self) -> impl Iterator<Item = usize> {
        (0..self.param_count).filter(|&param| self.reads_param[param])
    }

    /// For each parameter, its buffer if it is read.
    pub(super) fn param_buffers(&self) -> Vec<Option<BufferId>> {
        let mut buffers = vec![None; self.param_count];
        for (id, buffer) in self.buffers.iter().enumerate() {
            if let Storage::Param(param) = buffer.storage {
                buffers[param] = Some(BufferId(id));
            }
        }
        buffers
    }

    /// For each result, the buffer that is in the caller's memory for it.
    pub(super) fn result_buffers(&self) -> Vec<Option<BufferId>> {
        let mut buffers = vec![None; self.targets.len()];
        for (id, buffer) in self.buffers.iter().enumerate() {
            if let Storage::Result(result) = buffer.storage {
                buffers[result] = Some(BufferId(id));
            }
        }
        buffers
    }

    /// If writing this buffer overwrites state, the index of the parameter that has the old value.
    pub(super) fn overwritten_state(&self, buffer: BufferId) -> Option<usize> {
        let Storage::Result(result) = self.buffer(buffer).storage else { return None };
        let ResultTarget::Overwrite(param) = self.targets[result] else { return None };
        Some(param)
    }

    /// The plans of the bodies of its scans.
    pub(super) fn bodies_mut(&mut self) -> impl Iterator<Item = &mut Plan> {
        self.calls.iter_mut().filter_map(|call| match &mut call.kernel {
            Kernel::Scan(scan) => Some(&mut scan.body),
            _ => None,
        })
    }
}

/// What becomes of a result of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ResultTarget {
    /// It is written to memory that nothing else uses.
    New,
    /// In a scan, it is written to the indexed rows of a stack.
    IndexedRows,
    /// In a scan, it is added to the sum of the earlier steps.
    Accumulate,
    /// It replaces the state that is the parameter with this index.
    Overwrite(usize),
    /// It is that state, once [scatters have replaced some rows](Storage::Scattered). It has no buffer of its own.
    Scattered(usize),
}

/// A [`SizeCheck`], with the entries of the size table that its two sides are.
pub(crate) struct PlannedCheck {
    pub(crate) check: SizeCheck,
    pub(crate) sizes: [SizeId; 2],
    /// Present if the check compares the offsets of two levels.
    pub(crate) levels: [Option<LevelId>; 2],
}

/// An index into [`Plan::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct BufferId(pub(crate) usize);

/// The memory of one value. At most one call writes it.
pub(crate) struct Buffer {
    pub(crate) bytes: SizeId,
    pub(crate) storage: Storage,
    /// Whether, in a scan's body, it stands for a whole stack outside the loop. A time step then uses only the rows
    /// that the running sequences are at, through a list of row indices.
    pub(crate) is_indexed: bool,
}

/// Where the memory of a buffer comes from.
#[derive(Clone, Debug)]
pub(crate) enum Storage {
    /// The caller gives it, for the parameter with this index.
    Param(usize),
    /// The caller gives it, for the result with this index.
    Result(usize),
    /// It is that of the state that is the parameter with this index, in which a scatter has replaced rows. A run logs
    /// their old values, so the scatter need not wait for the calls that can fail.
    Scattered(usize),
    Constant(Tensor),
    /// A slot of the arena, which buffers with other lifetimes share.
    Slot(usize),
    /// No slot has been chosen yet. In a finished plan, no call uses such a buffer.
    Unassigned,
}

/// One use of a buffer by a kernel call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub(crate) buffer: BufferId,
    /// Whether the kernel can reach this operand's rows through row indices, or needs them to be contiguous.
    pub(super) supports_indexing: bool,
}

/// One call of a kernel. It writes all of each output.
pub(crate) struct KernelCall {
    pub(crate) kernel: Kernel,
    pub(crate) inputs: SmallVec<[Access; 4]>,
    pub(crate) outputs: SmallVec<[Access; 2]>,
    /// An estimate of its time, in the units of `lower::cost`. It is zero in a scan's body, whose calls are never
    /// split.
    pub(crate) cost: SizeId,
    /// Whether state must wait for it. A call that fails only if another one does need not say so.
    pub(crate) can_fail: bool,
    /// Whether several threads can each compute a part of it.
    pub(crate) can_split: bool,
    pub(crate) label: Arc<Label>,
}

impl KernelCall {
    /// An input or output, counting inputs first.
    #[inline]
    pub(crate) fn access(&self, index: usize) -> Access {
        self.inputs.get(index).copied().unwrap_or_else(|| self.outputs[index - self.inputs.len()])
    }

    /// Its inputs, and then its outputs.
    pub(crate) fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.inputs.iter().chain(&self.outputs)
    }

    /// If it fails exactly when an index is out of range, the buffer of its indices and the number of rows.
    pub(super) fn checked_indices(&self) -> Option<(BufferId, SizeId)> {
        match &self.kernel {
            Kernel::CheckIndices { rows, .. } => Some((self.inputs[0].buffer, *rows)),
            Kernel::Generic(args) => match args.op {
                Op::Gather(_) => Some((self.inputs[1].buffer, args.inputs[0].shape[0])),
                Op::ScatterAdd(_) => Some((self.inputs[1].buffer, args.output.shape[0])),
                _ => None,
            },
            _ => None,
        }
    }

    /// Whether it writes `new`, and could do so in the memory of `old`, whether or not it reads that.
    pub(super) fn can_write_over(&self, old: BufferId, new: BufferId) -> bool {
        let mut reads = self.inputs.iter().enumerate().filter(|(_, input)| input.buffer == old);
        let output = self.outputs.iter().position(|output| output.buffer == new);
        output.is_some_and(|output| reads.all(|(input, _)| self.kernel.can_run_in_place(input, output)))
    }
}

/// What errors and profiles say about a kernel call.
#[derive(Debug)]
pub(crate) struct Label {
    pub(crate) op: &'static str,
    pub(crate) detail: String,
    pub(crate) origin: Origin,
    pub(crate) in_loop: bool,
    /// The name and origin of each op that a profile charges the call's time to.
    pub(crate) charged_ops: Vec<(&'static str, Origin)>,
}

impl Label {
    /// Whether lowering has added the call to move a value into place, so that no op of the program stands for it.
    pub(crate) fn is_copy(&self) -> bool {
        self.charged_ops.is_empty()
    }
}

/// A kernel, with its arguments other than buffers.
pub(crate) enum Kernel {
    /// Copies its input to its output. Either may have indexed rows, of `row_bytes` each.
    Copy { row_bytes: SizeId },
    /// Adds its input, which may have indexed rows, to its output.
    Accumulate { dtype: DType, row_bytes: SizeId },
    /// Prepacks the right operand of matmuls. `shape` is that of the matrix as it is stored.
    Pack { transposed: bool, shape: [usize; 2] },
    /// A fused region of elementwise ops and row reductions.
    Region(RegionArgs),
    /// A matmul or a convolution, with any epilogue.
    Matmul(MatmulArgs),
    /// Pooling or a depthwise convolution, or a gradient of those.
    Channelwise(Box<ChannelwiseArgs>),
    /// A transposed convolution.
    Col2im(Box<Col2imArgs>),
    /// Pooling or a depthwise convolution, with the channels first.
    Planar(Box<PlanarArgs>),
    /// Attention, or its gradient.
    Attention(Box<AttentionArgs>),
    /// Writes keys and values to the cache with this index. `steps` is the level of its operands.
    CacheAppend { cache: usize, steps: LevelId },
    /// Attention to a cache.
    CachedAttention(Box<CachedAttentionArgs>),
    /// Replaces rows of its first input. It can do so in place.
    Scatter { row_bytes: SizeId },
    /// A loop over the time steps of a batch of sequences.
    Scan(Box<ScanArgs>),
    /// The generic kernel of an op, which takes any dtype.
    Generic(Box<GenericArgs>),
    /// The kernel of a user's op.
    Custom(Box<CustomArgs>),
    /// Fails unless each element of its input is an index below `rows`. It has no output.
    CheckIndices { dtype: DType, rows: SizeId },
}

impl Kernel {
    /// Whether an output may have the same memory as an input of the same size.
    pub(super) fn can_run_in_place(&self, input: usize, output: usize) -> bool {
        match self {
            Kernel::Region(region) => region.can_run_in_place(input, output),
            // The call's first two inputs are the matmul's operands, and the epilogue's first is their product.
            Kernel::Matmul(MatmulArgs { epilogue: Some(epilogue), .. }) if input >= 2 => {
                epilogue.can_run_in_place(input - 1, output)
            }
            Kernel::Scan(scan) => scan.in_place_stacks.contains(&InPlaceStack { param: input, result: output }),
            Kernel::Scatter { .. } => input == 0,
            _ => false,
        }
    }
}

/// A scan. The call's inputs and outputs are its operands and results, and so match those of its body.
pub(crate) struct ScanArgs {
    /// Its number among the scans of its plan.
    pub(crate) index: usize,
    /// The level whose entries are the time steps.
    pub(crate) level: LevelId,
    pub(crate) reverse: bool,
    pub(crate) body: Plan,
    pub(crate) params: Vec<ScanParam>,
    pub(crate) results: Vec<ScanResult>,
    pub(crate) carries: Vec<Carry>,
    pub(crate) in_place_stacks: Vec<InPlaceStack>,
    /// The most elements that the right operand of any matmul in it has, among those of fixed shape.
    pub(crate) largest_weights: usize,
    /// The index of the body's first matmul, if it has one. It prefetches indexed rows while it computes.
    pub(crate) prefetching_call: Option<usize>,
    /// The body's indexed buffers, in the order in which they are used once the prefetching call has begun.
    pub(crate) prefetched_stacks: Vec<PrefetchedStack>,
}

impl ScanArgs {
    /// Whether it has a sum over all sequences, which every time step adds to in the memory outside.
    pub(super) fn has_shared_sum(&self) -> bool {
        self.results.iter().any(|result| result.yielded_as == Yield::Sum && matches!(result.port, Port::Shared))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ScanParam {
    pub(crate) role: Role,
    pub(crate) port: Port,
}

#[derive(Clone, Copy)]
pub(crate) struct ScanResult {
    pub(crate) yielded_as: Yield,
    pub(crate) port: Port,
}

/// How a value crosses the boundary of a scan's body. The sizes and levels are entries of the body's table.
#[derive(Clone, Copy)]
pub(crate) enum Port {
    /// The body uses the memory outside: all of it, or its indexed rows.
    Shared,
    /// The body has its own contiguous copy of the running sequences' rows. `level` is present if they are ragged.
    Copied { bytes: SizeId, row_bytes: SizeId, level: Option<LevelId> },
}

/// A parameter of a scan's body, and the result that is its next value.
#[derive(Clone, Copy)]
pub(crate) struct Carry {
    pub(crate) param: usize,
    pub(crate) result: usize,
    /// Absent if the body does not read the parameter.
    pub(crate) param_buffer: Option<BufferId>,
    pub(crate) result_buffer: Option<BufferId>,
    /// Whether the result is written over the parameter. Otherwise the two swap their memory after each time step.
    pub(crate) is_in_place: bool,
}

/// A stacked result of a scan that may be written over a step input, row by row.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct InPlaceStack {
    pub(super) param: usize,
    pub(super) result: usize,
}

/// An indexed buffer of a scan's body, whose rows are prefetched.
#[derive(Clone, Copy)]
pub(crate) struct PrefetchedStack {
    pub(crate) buffer: BufferId,
    /// Whether its rows are wanted for the present time step, rather than for the next.
    pub(crate) is_for_this_step: bool,
}

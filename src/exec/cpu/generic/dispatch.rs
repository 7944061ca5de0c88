//! From an op to its generic kernel.

use rillgraph_kernels::Isa;

use super::kernel::{GenericKernel, Operands, Output, Shape, element_count};
use crate::error::Result;
use crate::exec::compile::GenericArgs;
use crate::exec::cpu::invocation::Invocation;
use crate::ir::Op;
use crate::ir::ops::{self, OpDef, all_ops};

/// Runs one part of a call, which is a range of the rows of its result.
pub(crate) fn run(invocation: &Invocation<'_>, args: &GenericArgs, isa: Isa) -> Result<()> {
    /// Short rows are divided in multiples of this, so that two threads do not write one cache line.
    const SHORT_ROWS: usize = 16;

    let dtype = args.output.dtype;
    let shape: Shape = args.output.shape.iter().map(|&size| invocation.frame[size]).collect();
    let kernel = kernel_of(&args.op);
    let operands = Operands { invocation, args, isa };
    let row_axes = kernel.row_axes(&operands, &shape).min(shape.len());
    let [total_rows, width] = [&shape[..row_axes], &shape[row_axes..]].map(element_count);
    let rows = invocation.part.share_of(total_rows, if width < SHORT_ROWS { SHORT_ROWS } else { 1 });
    let row_bytes = width.saturating_mul(dtype.size());
    invocation.with_output(rows.start * row_bytes..rows.end * row_bytes, |bytes| {
        if bytes.is_empty() && !invocation.call.can_fail {
            return Ok(());
        }
        kernel.run(&operands, Output { dtype, shape, rows, width, bytes })
    })
}

macro_rules! define_kernel_of {
    ($($op:ident),+; shared $($shared:ident),+) => {
        fn kernel_of(op: &Op) -> &dyn GenericKernel {
            match op {
                $(Op::$op(op) => op,)+
                $(Op::$shared(op) => &**op,)+
            }
        }
    };
}

all_ops!(define_kernel_of);

macro_rules! no_generic_kernel {
    ($($op:ident),+) => {$(
        impl GenericKernel for ops::$op {
            fn run(&self, _: &Operands<'_>, _: Output<'_>) -> Result<()> {
                unreachable!("{} has no generic kernel", self.name())
            }
        }
    )+};
}

// Passes rewrite these into other ops.
no_generic_kernel!(Softmax, Normalize, Dequantize, Training, Recompute, CustomGradient);
// These are host ops, which are never in a plan.
no_generic_kernel!(While, Sizing, Collective);
// Lowering gives these a buffer, and no call.
no_generic_kernel!(Constant, StopGradient, Reshape, Conform);
// These are always in a region.
no_generic_kernel!(Unary, Binary, Compare, Select, Cast);
// These always have a kernel of their own.
no_generic_kernel!(Scan, Fused, Scatter, MatMul, Pack, Attention, AttentionGrad, Custom);
no_generic_kernel!(Conv, Convolve, ConvolveTransposed, Depthwise, CacheAppend, CachedAttention);

//! Handing a call's buffers to the kernel of a custom op, without copying them.

use std::ops::Range;

use smallvec::SmallVec;

use super::kernel::{LevelOffsets, Shape, element_count};
use crate::error::Result;
use crate::exec::compile::{CustomArgs, TensorLayout};
use crate::exec::cpu::invocation::Invocation;
use crate::tensor::{TensorMut, TensorRef};

type PerOperand<T> = SmallVec<[T; 4]>;

/// What the kernel sees of one buffer.
struct Window {
    shape: Shape,
    bytes: Range<usize>,
}

impl Window {
    /// The given `rows` of a value, or else all of it.
    fn new(invocation: &Invocation<'_>, layout: &TensorLayout, rows: Option<&Range<usize>>) -> Self {
        let mut shape: Shape = layout.shape.iter().map(|&size| invocation.frame[size]).collect();
        let mut start = 0;
        if let Some(rows) = rows {
            shape[0] = rows.len();
            start = rows.start * element_count(&shape[1..]) * layout.dtype.size();
        }
        let bytes = start..start + element_count(&shape) * layout.dtype.size();
        Self { shape, bytes }
    }
}

/// Runs one part of a call. That is a range of the rows if the op is row-wise, and otherwise all of it.
pub(crate) fn run_custom(invocation: &Invocation<'_>, args: &CustomArgs) -> Result<()> {
    let frame = invocation.frame;
    let rowwise_inputs = args.op.op.rowwise_inputs();
    let rows = args.op.is_rowwise().then(|| invocation.part.share_of(frame[args.outputs[0].shape[0]], 1));
    if rows.as_ref().is_some_and(Range::is_empty) {
        return Ok(());
    }

    let input_window =
        |(index, layout)| Window::new(invocation, layout, rows.as_ref().filter(|_| index < rowwise_inputs));
    let windows: PerOperand<_> = args.inputs.iter().enumerate().map(input_window).collect();
    let offsets: PerOperand<LevelOffsets<'_>> =
        args.levels.iter().map(|levels| levels.iter().map(|&level| &frame[level]).collect()).collect();
    let input = |index: usize| TensorRef {
        dtype: args.inputs[index].dtype,
        shape: &windows[index].shape,
        offsets: &offsets[index],
        bytes: &invocation.input(index)[windows[index].bytes.clone()],
    };
    let inputs: PerOperand<_> = (0..windows.len()).map(input).collect();

    let windows: PerOperand<_> =
        args.outputs.iter().map(|layout| Window::new(invocation, layout, rows.as_ref())).collect();
    let mut results = PerOperand::new();
    for ((layout, &access), Window { shape, bytes }) in args.outputs.iter().zip(&invocation.call.outputs).zip(&windows)
    {
        // SAFETY: the memory is alive while the call runs. The plan verifier has checked that no other call uses it,
        // and that it is no input or other output of this call. The rows of the call's parts do not overlap, and a call
        // that is not row-wise has one part.
        let bytes = unsafe { invocation.buffer(access).slice(bytes.clone()).write() };
        bytes.fill(0);
        results.push(TensorMut { dtype: layout.dtype, shape, bytes });
    }
    args.op.run(&inputs, &mut results)
}

//! Running pooling, depthwise convolution and their gradients, which treat each channel separately.

use rillgraph_kernels::Isa;
use rillgraph_kernels::window::Channelwise;
use rillgraph_kernels::window::planar::{self, Planar};

use super::geometry::geometry_in;
use crate::exec::compile::{ChannelwiseArgs, PlanarArgs, reduce_op};
use crate::exec::cpu::invocation::Invocation;
use crate::ir::Op;
use crate::ir::ops::{Depthwise, Factor, Unpool};
use crate::tensor::{elements, elements_mut};

/// Runs an op on channels-first images. Threads divide the rows of the result between them.
pub(crate) fn run_planar(invocation: &Invocation<'_>, args: &PlanarArgs, isa: Isa, scratch: &mut planar::Scratch) {
    let frame = invocation.frame;
    let geometry = geometry_in(frame, &args.window);
    let planes = frame[args.planes];
    let kernel = match args.reduction {
        Some(reduction) => Planar::Pool(reduce_op(reduction)),
        None => Planar::Convolve {
            weights: elements(invocation.input(1)),
            multiplier: planes / frame[args.window.image_shape[0]],
        },
    };
    let [z_axis, y_axis, x_axis] = geometry.axes;
    let rows = invocation.part.share_of(planes * z_axis.positions * y_axis.positions, 1);
    let row_bytes = x_axis.positions * size_of::<f32>();
    invocation.with_output(rows.start * row_bytes..rows.end * row_bytes, |out| {
        kernel.run(isa, &geometry, elements(invocation.input(0)), rows, elements_mut(out), scratch);
    });
}

/// Runs an op on channels-last images.
pub(crate) fn run(invocation: &Invocation<'_>, ChannelwiseArgs { op, window }: &ChannelwiseArgs, isa: Isa) {
    let geometry = geometry_in(invocation.frame, window);
    let batch = invocation.frame[window.image_shape[0]];
    let first = elements(invocation.input(0));
    let last = elements(invocation.input(invocation.call.inputs.len() - 1));
    // `result` says whether the result has the shape of a convolution's input, weight or output.
    let (kernel, result) = match op {
        Op::WindowPool(pool) => (Channelwise::Pool { op: reduce_op(pool.reduction), x: first }, Factor::Output),
        Op::Unpool(Unpool(pool)) => {
            (Channelwise::Unpool { op: reduce_op(pool.reduction), x: first, y: last }, Factor::Input)
        }
        Op::Depthwise(Depthwise(conv)) => match conv.gives {
            Factor::Input => (Channelwise::InputGradient { w: first, y: last }, conv.gives),
            Factor::Weight => (Channelwise::WeightGradient { x: first, y: last }, conv.gives),
            Factor::Output => (Channelwise::Convolve { x: first, w: last }, conv.gives),
        },
        _ => unreachable!("{} has no window", op.name()),
    };
    // Threads divide the result into whole images, taps or window positions, since those are computed separately.
    let (items, pixels_per_item) = match result {
        Factor::Input => (batch, geometry.pixels()),
        Factor::Weight => (geometry.taps(), 1),
        Factor::Output => (batch * geometry.positions(), 1),
    };
    let share = invocation.part.share_of(items, 1);
    let item_bytes = pixels_per_item * geometry.channels * size_of::<f32>();
    invocation.with_output(share.start * item_bytes..share.end * item_bytes, |out| {
        kernel.run(isa, &geometry, share, elements_mut(out));
    });
}

//! Running the f32 windows that treat each channel by itself.

use rillgraph_kernels::Isa;
use rillgraph_kernels::window::{Axis, Channelwise, Geometry};

use super::call::Call;
use crate::exec::plan::{Window, fold_of};
use crate::ir::Op;
use crate::ir::ops::{Depthwise, Factor, Unpool, WindowAxis};
use crate::tensor::{elements, elements_mut};

/// For images whose axes have these sizes.
pub(super) fn geometry(window_axes: &[WindowAxis], size: impl Fn(usize) -> usize) -> Geometry {
    let mut axes = [Axis::UNIT; WindowAxis::MAX_AXES];
    for (index, (axis, &window_axis)) in
        axes[WindowAxis::MAX_AXES - window_axes.len()..].iter_mut().zip(window_axes).enumerate()
    {
        let (WindowAxis { size: taps, stride, dilation, padding: [padding, _] }, pixels) =
            (window_axis, size(index + 1));
        *axis = Axis { pixels, positions: window_axis.count(pixels), taps, stride, dilation, padding };
    }
    Geometry { axes, channels: size(window_axes.len() + 1) }
}

pub(super) fn run(call: &Call<'_>, op: &Op, Window { window_axes, shape }: &Window, isa: Isa) {
    let (geometry, members) = (geometry(window_axes, |axis| call.frame[shape[axis]]), call.frame[shape[0]]);
    let [a, b] = [0, call.step.inputs.len() - 1].map(|input| elements(call.input(input)));
    let (kernel, gives) = match op {
        Op::WindowPool(pool) => (Channelwise::Pool { op: fold_of(pool.reduction), x: a }, Factor::Output),
        Op::Unpool(Unpool(pool)) => (Channelwise::Unpool { op: fold_of(pool.reduction), x: a, y: b }, Factor::Input),
        Op::Depthwise(Depthwise(conv)) => match conv.gives {
            Factor::Input => (Channelwise::InputGradient { w: a, y: b }, conv.gives),
            Factor::Weight => (Channelwise::WeightGradient { x: a, y: b }, conv.gives),
            Factor::Output => (Channelwise::Convolve { x: a, w: b }, conv.gives),
        },
        _ => unreachable!("{} has no window", op.name()),
    };
    let (items, pixels) = match gives {
        Factor::Input => (members, geometry.pixels()),
        Factor::Weight => (geometry.taps(), 1),
        Factor::Output => (members * geometry.positions(), 1),
    };
    let (share, bytes) = (call.part.of(items, 1), pixels * geometry.channels * size_of::<f32>());
    call.with_output(share.start * bytes..share.end * bytes, |out| {
        kernel.run(isa, &geometry, share, elements_mut(out))
    });
}

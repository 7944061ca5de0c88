//! Describing a window over images to the kernels.

use rillgraph_kernels::window::{Axis, Geometry};

use crate::exec::compile::WindowArgs;
use crate::exec::cpu::frame::Frame;
use crate::ir::ops::WindowAxis;

/// The geometry of a window over images `[batch, spatial..., channels]`, whose sizes `image_size` gives by axis.
pub(crate) fn geometry(window_axes: &[WindowAxis], image_size: impl Fn(usize) -> usize) -> Geometry {
    // The kernels always have three spatial axes. Those that the images lack come first, and have size 1.
    let mut axes = [Axis::UNIT; WindowAxis::MAX_AXES];
    let present = &mut axes[WindowAxis::MAX_AXES - window_axes.len()..];
    for (index, (axis, &window)) in present.iter_mut().zip(window_axes).enumerate() {
        let pixels = image_size(index + 1);
        let WindowAxis { size: taps, stride, dilation, padding: [padding, _] } = window;
        *axis = Axis { pixels, positions: window.count(pixels), taps, stride, dilation, padding };
    }
    Geometry { axes, channels: image_size(window_axes.len() + 1) }
}

/// The geometry of a planned window in this run.
pub(super) fn geometry_in(frame: &Frame, window: &WindowArgs) -> Geometry {
    geometry(&window.axes, |axis| frame[window.image_shape[axis]])
}

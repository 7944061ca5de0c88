//! Windows that slide over `[batch, spatial..., channels]`, off the tuned path.

use std::ops::{Add, Range};

use bytemuck::Pod;
use rillgraph_kernels::Isa;
use rillgraph_kernels::window::{Geometry, WindowPosition};

use super::{Input, Output, add_to};
use crate::exec::run::window::geometry;
use crate::ir::ops::{Reduction, WindowAxis, WindowPool};
use crate::tensor::{DType, elements, elements_mut};

/// Those of some members of the batch.
fn spots(geometry: &Geometry, members: Range<usize>) -> impl Iterator<Item = WindowPosition> {
    geometry.window_positions(members.start * geometry.positions()..members.end * geometry.positions())
}

pub(super) fn unfold(window_axes: &[WindowAxis], x: &Input<'_>, out: Output<'_>) {
    let geometry = geometry(window_axes, |axis| x.shape[axis]);
    let len = geometry.channels * x.dtype.size();
    for (spot, row) in geometry.window_positions(out.rows).zip(out.bytes.chunks_exact_mut(geometry.taps() * len)) {
        row.fill(0);
        geometry
            .for_each_tap(&spot, |tap, pixel| row[tap * len..][..len].copy_from_slice(&x.bytes[pixel * len..][..len]));
    }
}

pub(super) fn refold(window_axes: &[WindowAxis], matrix: &Input<'_>, out: Output<'_>, isa: Isa) {
    let geometry = geometry(window_axes, |axis| out.shape[axis]);
    let (len, first, taps) =
        (geometry.channels * out.dtype.size(), out.rows.start * geometry.pixels(), geometry.taps());
    out.bytes.fill(0);
    for spot in spots(&geometry, out.rows) {
        geometry.for_each_tap(&spot, |tap, pixel| {
            let terms = &matrix.bytes[(spot.index * taps + tap) * len..][..len];
            add_to(isa, out.dtype, terms, &mut out.bytes[(pixel - first) * len..][..len]);
        });
    }
}

/// f32 and f64. Narrower floats were widened.
trait Float: Pod + PartialOrd + Add<Output = Self> + From<f32> {}

impl Float for f32 {}
impl Float for f64 {}

/// The element of `x` that is the first maximum of a channel at a spot, where NaN is the greatest.
fn winner<T: Float>(geometry: &Geometry, x: &[T], spot: &WindowPosition, channel: usize) -> Option<usize> {
    let (is_nan, mut best) = (|x: T| x.partial_cmp(&x).is_none(), None::<usize>);
    geometry.for_each_tap(spot, |_, pixel| {
        let at = pixel * geometry.channels + channel;
        if best.is_none_or(|best| x[at] > x[best] || (is_nan(x[at]) && !is_nan(x[best]))) {
            best = Some(at);
        }
    });
    best
}

pub(super) fn pool(pool: &WindowPool, operands: &[Input<'_>], out: Output<'_>) {
    fn typed<T: Float>(pool: &WindowPool, operands: &[Input<'_>], out: Output<'_>) {
        let geometry = geometry(&pool.window_axes, |axis| operands[0].shape[axis]);
        let [x, values] = [0, operands.len() - 1].map(|operand| elements::<T>(operands[operand].bytes));
        let nothing = if (pool.reduction, operands.len()) == (Reduction::Max, 1) { f32::NEG_INFINITY } else { 0.0 };
        let pixels = elements_mut::<T>(out.bytes).chunks_exact_mut(geometry.channels);
        for (spot, pixel) in spots(&geometry, out.rows).zip(pixels) {
            for (channel, y) in pixel.iter_mut().enumerate() {
                *y = nothing.into();
                match pool.reduction {
                    Reduction::Sum => {
                        geometry.for_each_tap(&spot, |_, pixel| *y = *y + x[pixel * geometry.channels + channel])
                    }
                    Reduction::Max => *y = winner(&geometry, x, &spot, channel).map_or(*y, |at| values[at]),
                }
            }
        }
    }
    if out.dtype == DType::F32 { typed::<f32>(pool, operands, out) } else { typed::<f64>(pool, operands, out) }
}

/// For f64.
pub(super) fn unpool(pool: &WindowPool, x: &Input<'_>, pooled: &Input<'_>, out: Output<'_>) {
    let (geometry, first) = (geometry(&pool.window_axes, |axis| x.shape[axis]), out.span().start);
    let (channels, sums) = (geometry.channels, elements_mut::<f64>(out.bytes));
    sums.fill(0.0);
    for spot in spots(&geometry, out.rows) {
        for (channel, term) in elements::<f64>(pooled.bytes)[spot.index * channels..][..channels].iter().enumerate() {
            let mut add = |at: usize| sums[at - first] += term;
            match pool.reduction {
                Reduction::Sum => geometry.for_each_tap(&spot, |_, pixel| add(pixel * channels + channel)),
                Reduction::Max => winner::<f64>(&geometry, elements(x.bytes), &spot, channel).into_iter().for_each(add),
            }
        }
    }
}

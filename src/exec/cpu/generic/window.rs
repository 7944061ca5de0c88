//! Windows over images `[batch, spatial..., channels]`, for the cases that have no fast kernel.

use std::hint::select_unpredictable;
use std::ops::{Add, Range};

use bytemuck::Pod;
use rillgraph_kernels::indexed::Sums;
use rillgraph_kernels::window::{Geometry, WindowPosition};

use super::kernel::{GenericKernel, Operands, Output};
use crate::error::Result;
use crate::exec::compile::element_kind;
use crate::exec::cpu::fast::geometry::geometry;
use crate::ir::ops::{Col2im, Im2col, Reduction, Unpool, WindowPool};
use crate::tensor::{DType, elements, elements_mut};

/// The positions of the window over some images of the batch.
fn positions_in(geometry: &Geometry, images: Range<usize>) -> impl Iterator<Item = WindowPosition> {
    geometry.window_positions(images.start * geometry.positions()..images.end * geometry.positions())
}

impl GenericKernel for Im2col {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let x = operands.input(0);
        let geometry = geometry(&self.window_axes, |axis| x.shape[axis]);
        let pixel_bytes = geometry.channels * x.dtype.size();
        let rows = out.bytes.chunks_exact_mut(geometry.taps() * pixel_bytes);
        for (position, row) in geometry.window_positions(out.rows).zip(rows) {
            row.fill(0);
            geometry.for_each_tap(&position, |tap, pixel| {
                row[tap * pixel_bytes..][..pixel_bytes].copy_from_slice(&x.bytes[pixel * pixel_bytes..][..pixel_bytes]);
            });
        }
        Ok(())
    }
}

impl GenericKernel for Col2im {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let matrix = operands.input(0);
        let geometry = geometry(&self.im2col.window_axes, |axis| out.shape[axis]);
        let first = (out.rows.start * geometry.pixels()) as i64;
        let row_len = geometry.taps() * geometry.channels;
        out.bytes.fill(0);
        let mut sums = Sums { kind: element_kind(out.dtype), width: geometry.channels, first, bytes: out.bytes };
        let mut pixels = Vec::new();
        for image in out.rows {
            let positions = image * geometry.positions()..(image + 1) * geometry.positions();
            geometry.list_pixels(positions.clone(), &mut pixels);
            sums.add(operands.isa, matrix.slice(positions.start * row_len..positions.end * row_len), &pixels);
        }
        Ok(())
    }
}

/// The element types of pooling. Halves have been widened to f32.
trait Float: Pod + PartialOrd + Add<Output = Self> + From<f32> {}

impl Float for f32 {}
impl Float for f64 {}

/// Whether `new` is greater than `best`. NaN counts as the greatest.
#[inline(always)]
fn beats<T: Float>(new: T, best: T) -> bool {
    let is_nan = |x: T| x.partial_cmp(&x).is_none();
    (new > best) | (is_nan(new) & !is_nan(best))
}

/// The index in `x` of the first maximum of one channel under the window.
fn first_maximum<T: Float>(geometry: &Geometry, x: &[T], position: &WindowPosition, channel: usize) -> Option<usize> {
    let mut best = None::<usize>;
    geometry.for_each_tap(position, |_, pixel| {
        let at = pixel * geometry.channels + channel;
        if best.is_none_or(|best| beats(x[at], x[best])) {
            best = Some(at);
        }
    });
    best
}

impl GenericKernel for WindowPool {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        match out.dtype {
            DType::F32 => pool::<f32>(self, operands, out),
            _ => pool::<f64>(self, operands, out),
        }
        Ok(())
    }
}

fn pool<T: Float>(op: &WindowPool, operands: &Operands<'_>, out: Output<'_>) {
    let images = operands.input(0);
    let geometry = geometry(&op.window_axes, |axis| images.shape[axis]);
    let x = elements::<T>(images.bytes);
    // A maximum with a second operand gives the element of that one.
    let values = elements::<T>(operands.input(operands.input_count() - 1).bytes);
    let is_plain_maximum = op.reduction == Reduction::Max && operands.input_count() == 1;
    let if_only_padding = T::from(if is_plain_maximum { f32::NEG_INFINITY } else { 0.0 });
    let channels = geometry.channels;
    let mut maxima = vec![if_only_padding; channels];
    let pixels = elements_mut::<T>(out.bytes).chunks_exact_mut(channels);
    for (position, y) in positions_in(&geometry, out.rows).zip(pixels) {
        y.fill(if_only_padding);
        let mut is_first = true;
        geometry.for_each_tap(&position, |_, pixel| {
            let [x, values] = [x, values].map(|images| &images[pixel * channels..][..y.len()]);
            let maxima = &mut maxima[..y.len()];
            if op.reduction == Reduction::Sum {
                y.iter_mut().zip(x).for_each(|(y, &x)| *y = *y + x);
            } else {
                for channel in 0..y.len() {
                    let wins = is_first | beats(x[channel], maxima[channel]);
                    maxima[channel] = select_unpredictable(wins, x[channel], maxima[channel]);
                    y[channel] = select_unpredictable(wins, values[channel], y[channel]);
                }
            }
            is_first = false;
        });
    }
}

impl GenericKernel for Unpool {
    /// This is only for f64, since f32 has a fast kernel and halves have been widened.
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let Unpool(op) = self;
        let images = operands.input(0);
        let x = elements::<f64>(images.bytes);
        let pooled = elements::<f64>(operands.input(1).bytes);
        let geometry = geometry(&op.window_axes, |axis| images.shape[axis]);
        let channels = geometry.channels;
        let first = out.positions().start;
        let sums = elements_mut::<f64>(out.bytes);
        sums.fill(0.0);
        for position in positions_in(&geometry, out.rows) {
            for (channel, term) in pooled[position.index * channels..][..channels].iter().enumerate() {
                let mut add = |at: usize| sums[at - first] += term;
                match op.reduction {
                    Reduction::Sum => geometry.for_each_tap(&position, |_, pixel| add(pixel * channels + channel)),
                    Reduction::Max => first_maximum(&geometry, x, &position, channel).into_iter().for_each(add),
                }
            }
        }
        Ok(())
    }
}

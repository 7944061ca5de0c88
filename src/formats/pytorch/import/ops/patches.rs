//! Operators that cut images into patches, and that put patches or pooled elements back.

use super::Node;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::index::{self, Combine};
use crate::formats::build::pad::{Border, pad};
use crate::formats::build::window::window_axes;
use crate::formats::build::{along, iota, layout, shape_from, size};
use crate::ir::ops::{ScatterAdd, WindowAxis};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n;
    "im2col" "kernel_size dilation padding stride" => im2col(n)?;
    "col2im" "output_size kernel_size dilation padding stride" => col2im(n)?;
    "max_unpool2d max_unpool3d" "indices output_size stride padding" => unpool(n)?;
    "fractional_max_pool2d fractional_max_pool3d" "kernel_size output_size random_samples" => fractional_max_pool(n)?;
}

/// The places of a window over an image.
struct Patches<'g> {
    window_axes: Vec<WindowAxis>,
    /// The height and width of the image with its padding.
    padded: [Dim; 2],
    /// The row-major position in the padded image of each tap at each place, as `[taps, places]`.
    positions: Var<'g>,
}

impl<'g> Patches<'g> {
    fn new(n: &Node<'_, '_, 'g>, image: &[Dim]) -> Result<Self> {
        let g = n.g();
        let taps = n.counts("kernel_size")?;
        ensure!(image.len() == 2 && taps.len() == 2, Type, "needs the height and width of the image and of the window");
        let padding = n.counts("padding")?;
        let window_axes = window_axes(&taps, [&n.counts("stride")?, &n.counts("dilation")?, &padding, &padding])?;
        let padded = [0, 1].map(|axis| image[axis].clone() + 2 * window_axes[axis].padding[0]);
        // Both broadcast to the rows and columns of the taps, followed by those of the places.
        let [rows, cols] = [0, 1].map(|axis| {
            let window_axis = &window_axes[axis];
            let places =
                (padded[axis].clone() + window_axis.stride - window_axis.extent()).quotient(window_axis.stride);
            along(iota(g, &window_axis.size.into()) * window_axis.dilation as f64, axis, 4)
                + along(iota(g, &places) * window_axis.stride as f64, axis + 2, 4)
        });
        let positions = layout::merge(layout::merge(rows * size(g, &padded[1]) + cols, 2..4)?, 0..2)?;
        Ok(Self { window_axes, padded, positions })
    }

    /// Adds the padding to the two axes from `first` on, or with a `sign` of -1 takes it away.
    fn padded(&self, x: Var<'g>, first: usize, sign: i64) -> Result<Var<'g>> {
        let zero = Border::Constant(x.new_zeros([0usize; 0]));
        self.window_axes.iter().zip(first..).try_fold(x, |x, (window_axis, axis)| {
            pad(x, axis, window_axis.padding.map(|amount| Dim::integer(sign * amount as i64)), zero)
        })
    }
}

fn im2col<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let shape = shape_from(n.x()?, 3)?;
    let first = shape.len() - 2;
    let patches = Patches::new(n, &shape[first..])?;
    let pixels = layout::merge(patches.padded(n.x()?, first, 1)?, first..first + 2)?;
    layout::merge(pixels.gather_along(first, patches.positions), first - 1..first + 1)
}

fn col2im<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let shape = shape_from(n.x()?, 2)?;
    let first = shape.len() - 1;
    let patches = Patches::new(n, &n.sizes("output_size"))?;
    let taps = patches.positions.dim(0);
    let columns = layout::unmerge(n.y()?, first - 1, &[Dim::integer(-1), taps])?;
    let pixels = overlap_add(columns, patches.positions, &Dim::product(&patches.padded))?;
    patches.padded(layout::unmerge(pixels, first, &patches.padded)?, first, -1)
}

/// Replaces the last two axes of `x` with one of `len`, on which each element is added at its one of `positions`.
pub(super) fn overlap_add<'g>(x: Var<'g>, positions: Var<'g>, len: &Dim) -> Result<Var<'g>> {
    let outer = shape_from(x, 2)?.len() - 2;
    let x = x.permuted((outer..outer + 2).chain(0..outer).collect_dyn());
    let x = (0..2).fold(x, |x, axis| x.conform_axis(axis, &positions.dim(axis as isize), "overlap-add"));
    Ok(x.apply_with(ScatterAdd { rows: len.clone() }, positions).moved(0, outer))
}

fn unpool<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let sizes = n.sizes("output_size");
    let shape = shape_from(n.x()?, sizes.len() + 1)?;
    let first = shape.len() - sizes.len();
    let values = layout::merge(n.y()?, first..shape.len())?;
    let indices = layout::merge(n.tensor("indices")?, first..shape.len())?;
    let zeros = values.new_zeros([&shape[..first], &[Dim::product(&sizes)]].concat());
    let coordinates = index::coordinates_along(zeros, first, indices)?;
    // Overlapping windows may have the same maximum. It is written once, but PyTorch gives each copy the gradient.
    let frozen = values.stop_gradient();
    let written = index::scatter(zeros, &coordinates, frozen, Combine::Replace)?;
    let change = frozen.abs().less(f64::INFINITY).select(values - frozen, 0.0);
    layout::unmerge(index::scatter(written, &coordinates, change, Combine::Add)?, first, &sizes)
}

/// The maxima of windows whose starts each channel draws for itself, and their positions in their channel.
fn fractional_max_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let g = n.g();
    let (taps, sizes) = (n.counts("kernel_size")?, n.sizes("output_size"));
    let axes = sizes.len();
    ensure!(taps.len() == axes && n.spatial_axes() == Some(axes), Type, "needs a window and a size for each axis");
    let shape = shape_from(n.x()?, axes + 1)?;
    let first = shape.len() - axes;
    let planes = layout::merge(layout::merge(n.y()?, first..shape.len())?, 0..first)?;
    let samples = n.value("random_samples")?.stop_gradient().reshaped(&[planes.dim(0), axes.into()]);

    // It grows to an axis for the channels, then one for the places along each axis, then one for the taps along each.
    let rank = 1 + 2 * axes;
    let mut positions = size(g, &0.into());
    for axis in 0..axes {
        // In two dimensions, the sample of the width comes first.
        let own = if axes == 2 { 1 - axis } else { axis };
        let sample = samples.slice(1, own..=own).aligned_first(rank);
        let places = along(iota(g, &sizes[axis]), 1 + axis, rank);
        let [last_place, last_start] =
            [sizes[axis].clone() - 1, shape[first + axis].clone() - taps[axis]].map(|it| size(g, &it));
        let stride = last_start.cast(sample.dtype()) / last_place.maximum(1.0).cast(sample.dtype());
        let drawn = ((places.cast(sample.dtype()) + sample) * stride).floor() - (sample * stride).floor();
        let starts = places.equal(last_place).select(last_start, drawn.cast(DType::I64));
        positions = positions * size(g, &shape[first + axis])
            + starts
            + along(iota(g, &taps[axis].into()), 1 + axes + axis, rank);
    }
    let positions = layout::merge(positions, 1 + axes..rank)?;
    let best = index::gather_elements(positions, 1 + axes, planes.pick(positions).argmax_keepdims(-1))?;
    Ok([planes.pick(best), best].map(|result| result.reshaped(&[&shape[..first], &sizes].concat())))
}

//! Pooling regions of interest to a fixed size, as object detectors do.
//!
//! Each bin of a region is pooled over a grid of samples, whose size may depend on the region. A loop takes one sample
//! of every bin at a time, so the memory needed is a small multiple of the result's.

use super::bilinear::{self, Tap};
use super::{along, exact_shape, iota, size, wide};
use crate::error::{Result, ensure};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

const NAME: &str = "roi_pool";
/// Up to this many samples along each axis of a bin are taken without a loop.
const MAX_UNROLLED: usize = 2;

/// Regions of images `[batch, channels, height, width]`.
pub(in crate::formats) struct Regions<'g> {
    /// `[regions, 4]`: the left, top, right and bottom edge.
    pub(in crate::formats) boxes: Var<'g>,
    /// The index of each region's image, in integers or floats.
    pub(in crate::formats) images: Var<'g>,
    /// What turns the coordinates of the boxes into pixels.
    pub(in crate::formats) scale: f64,
    /// The height and width of the result.
    pub(in crate::formats) bins: [usize; 2],
}

/// How [`Regions::align`] samples a bin.
#[derive(Clone, Copy)]
pub(in crate::formats) struct Sampling {
    /// The number of samples along each axis. Zero means about one for each pixel.
    pub(in crate::formats) ratio: usize,
    /// Whether the centres of pixels are at halves. Otherwise they are at whole numbers, and a region spans at least
    /// one.
    pub(in crate::formats) is_half_pixel: bool,
    /// Whether a bin is the greatest weighted pixel of any sample, as ONNX defines its maximum, and not their mean.
    pub(in crate::formats) takes_max: bool,
}

/// The operands in the form that the samples need. Values for each sample broadcast to `[regions, rows, columns]`.
struct Operands<'g> {
    pixels: Var<'g>,
    /// The height and the width of the images.
    sizes: [Dim; 2],
    image: Var<'g>,
    /// The first and last coordinate on each axis, in pixels.
    edges: [[Var<'g>; 2]; 2],
    /// The index of the bin on each axis, as floats.
    bins: [Var<'g>; 2],
    /// Zeros `[regions, rows, columns, channels]`.
    zeros: Var<'g>,
}

impl<'g> Regions<'g> {
    fn operands(&self, x: Var<'g>) -> Result<Operands<'g>> {
        let g = x.guard();
        x.ty().require_float()?;
        let ([batch, channels, height, width], [count, _]) = (exact_shape(x)?, exact_shape(self.boxes)?);
        ensure!(!self.bins.contains(&0), Type, "the result must have at least one row and one column");
        let pixels = bilinear::pixel_rows(wide(x))?;
        let boxes = self.boxes.cast(pixels.dtype()).conform_axis(1, &4.into(), NAME) * self.scale;
        let [left, top, right, bottom] = boxes.unsqueeze(2).split(1);
        // The lookup fails the run if there is no such image.
        let image = iota(g, &batch).gather(self.images.cast(DType::I64).conform(std::slice::from_ref(&count), NAME));
        Ok(Operands {
            pixels,
            sizes: [height, width],
            image: along(image, 0, 3),
            edges: [[top, bottom], [left, right]],
            bins: [0, 1].map(|axis| along(iota(g, &self.bins[axis].into()), axis, 2).cast(pixels.dtype())),
            zeros: pixels.new_zeros([count, self.bins[0].into(), self.bins[1].into(), channels]),
        })
    }

    /// RoIAlign, which interpolates its samples. Gives `[regions, channels, rows, columns]`.
    pub(in crate::formats) fn align(&self, x: Var<'g>, sampling: Sampling) -> Result<Var<'g>> {
        let Operands { pixels, sizes, image, edges, bins, zeros } = self.operands(x)?;
        let g = x.guard();
        let Sampling { ratio, is_half_pixel, takes_max } = sampling;
        let edges = edges.map(|edges| edges.map(|edge| if is_half_pixel { edge - 0.5 } else { edge }));
        let bin_sizes = [0, 1].map(|axis| {
            let span = edges[axis][1] - edges[axis][0];
            (if is_half_pixel { span } else { span.maximum(1.0) }) / self.bins[axis] as f64
        });
        let counts = bin_sizes.map(|bin_size| match ratio {
            0 => bin_size.stop_gradient().ceil().maximum(0.0),
            _ => bin_size.fill_like(ratio as f64),
        });
        let combine: fn(_, _) -> _ = if takes_max { Var::maximum } else { |a, b| a + b };

        let add_sample = |pooled: Var<'g>, sample: [Var<'g>; 2]| {
            let mut corners = vec![Tap { index: image, weight: pixels.new_full([0usize; 0], 1.0) }];
            for axis in 0..2 {
                let within_bin = (sample[axis] + 0.5) * bin_sizes[axis] / counts[axis].maximum(1.0);
                let place = edges[axis][0] + bins[axis] * bin_sizes[axis] + within_bin;
                // A sample up to one pixel outside the image reads its border, and one further out is zero.
                let len = size(g, &sizes[axis]).cast(place.dtype());
                let is_near = place.greater_equal(-1.0) & place.less_equal(len);
                let place = is_near.select(place.minimum(len - 1.0).maximum(0.0), -2.0);
                corners = bilinear::with_axis(&corners, bilinear::neighbours(place, &sizes[axis]), &sizes[axis]);
            }
            let combined = combine(pooled, bilinear::read(pixels, &corners, combine));
            if ratio > 0 { combined } else { is_in_grid(sample, counts).select(combined, pooled) }
        };
        let start = if takes_max { zeros.fill_like(f64::NEG_INFINITY) } else { zeros };
        let pooled = if (1..=MAX_UNROLLED).contains(&ratio) {
            let sample = |index: usize| [index / ratio, index % ratio].map(|at| zeros.new_full([0usize; 0], at as f64));
            (0..ratio * ratio).map(sample).fold(start, add_sample)
        } else {
            for_each_sample(start, counts, &add_sample)
        };
        let total = (counts[0] * counts[1]).unsqueeze(-1);
        let pooled = if takes_max { total.greater(0.0).select(pooled, 0.0) } else { pooled / total.maximum(1.0) };
        Ok(pooled.moved(3, 1).cast(x.dtype()))
    }

    /// RoIPool, which rounds the regions and their bins to whole pixels, and takes the greatest of each bin. An empty
    /// bin gives zero. Gives `[regions, channels, rows, columns]`.
    pub(in crate::formats) fn max_pool(&self, x: Var<'g>) -> Result<Var<'g>> {
        let Operands { pixels, sizes, image, edges, bins, zeros } = self.operands(x)?;
        let lens = sizes.each_ref().map(|len| size(x.guard(), len));
        // Halves are rounded away from zero.
        let rounded = |edge: Var<'g>| edge.less(0.0).select((edge - 0.5).ceil(), (edge + 0.5).floor());
        let spans = [0, 1].map(|axis| {
            let [first, last] = edges[axis].map(|edge| rounded(edge.stop_gradient()));
            let bin_size = (last - first + 1.0).maximum(1.0) / self.bins[axis] as f64;
            [(bins[axis] * bin_size).floor(), ((bins[axis] + 1.0) * bin_size).ceil()]
                .map(|bound| (bound + first).maximum(0.0).minimum(lens[axis].cast(first.dtype())))
        });
        let counts = spans.map(|[start, end]| end - start);
        let add_sample = |pooled: Var<'g>, sample: [Var<'g>; 2]| {
            let element = |axis: usize| (spans[axis][0] + sample[axis]).cast(DType::I64).minimum(lens[axis] - 1.0);
            let own = pixels.gather((image * lens[0] + element(0)) * lens[1] + element(1));
            (is_in_grid(sample, counts) & own.greater(pooled)).select(own, pooled)
        };
        let pooled = for_each_sample(zeros.fill_like(f64::NEG_INFINITY), counts, &add_sample);
        Ok((counts[0] * counts[1]).greater(0.0).unsqueeze(-1).select(pooled, 0.0).moved(3, 1).cast(x.dtype()))
    }
}

/// Whether each bin's grid of `counts` has this sample. The result broadcasts over the channels.
fn is_in_grid<'g>(sample: [Var<'g>; 2], counts: [Var<'g>; 2]) -> Var<'g> {
    (sample[0].less(counts[0]) & sample[1].less(counts[1])).unsqueeze(-1)
}

/// Folds `add_sample` over the row and column of each sample of the largest grid of `counts`.
fn for_each_sample<'g>(
    start: Var<'g>,
    counts: [Var<'g>; 2],
    add_sample: &dyn Fn(Var<'g>, [Var<'g>; 2]) -> Var<'g>,
) -> Var<'g> {
    let g = start.guard();
    // A box that is not finite has no samples, so that the loop ends.
    let [rows, columns] =
        counts.map(|all| all.less(f64::INFINITY).select(all, 0.0).max().maximum(0.0).cast(DType::I64));
    let goes_on = |carried: Vec<Var<'g>>| carried[0].less(rows * columns);
    let (last, _) = g.while_loop(vec![g.fill("i64[]", 0.0), start], goes_on, |carried| {
        let sample = [carried[0] / columns, carried[0] % columns].map(|at| at.cast(start.dtype()));
        (vec![carried[0] + 1.0, add_sample(carried[1], sample)], Vec::<Var<'g>>::new())
    });
    last[1]
}

//! Sliding windows over batches of images, whose shape is `[batch, spatial..., channels]`.
//!
//! A *pixel* is the vector of channels at one point of one image. A *position* is one placement of
//! the window on one image, and so corresponds to a pixel of the output. A *tap* is one element of
//! the window. All three are numbered in row-major order, and pixels and positions across the whole batch.

mod channelwise;
pub mod col2im;
mod depthwise;
mod im2col;
mod max_pool;
pub mod planar;

use std::ops::Range;

pub use channelwise::Channelwise;
pub use im2col::Im2col;

/// How a window moves along one axis of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The size of the image.
    pub pixels: usize,
    /// The number of window positions, which is the size of the output.
    pub positions: usize,
    /// The size of the window.
    pub taps: usize,
    /// The distance between positions, in pixels. It is not zero.
    pub stride: usize,
    /// The distance between taps, in pixels. It is not zero.
    pub dilation: usize,
    /// The number of pixels of padding before the image.
    pub padding: usize,
}

impl Axis {
    /// An axis of size 1, for images that have fewer than three spatial axes.
    pub const UNIT: Axis = Axis { pixels: 1, positions: 1, taps: 1, stride: 1, dilation: 1, padding: 0 };

    /// The coordinate of the pixel that a tap reads. For padding, the result is `self.pixels` or more.
    #[inline(always)]
    pub(crate) fn pixel(&self, position: usize, tap: usize) -> usize {
        (position * self.stride + tap * self.dilation).wrapping_sub(self.padding)
    }

    /// The taps that read the image rather than padding.
    #[inline(always)]
    fn valid_taps(&self, position: usize) -> Range<usize> {
        let start = self.padding.saturating_sub(position * self.stride);
        let end = (self.padding + self.pixels).saturating_sub(position * self.stride);
        match self.dilation {
            1 => start.min(self.taps)..end.min(self.taps),
            dilation => start.div_ceil(dilation).min(self.taps)..end.div_ceil(dilation).min(self.taps),
        }
    }
}

/// The shape of a window and of the images that it slides over.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// The spatial axes, outermost first: z, y and x.
    pub axes: [Axis; 3],
    /// The number of elements in a pixel.
    pub channels: usize,
}

/// Consecutive window positions that differ only along the x axis.
#[derive(Clone)]
pub(crate) struct Scanline {
    /// The index of the first position in the whole batch.
    pub(crate) first: usize,
    /// The index of the image in the batch.
    pub(crate) image: usize,
    pub(crate) z: usize,
    pub(crate) y: usize,
    pub(crate) xs: Range<usize>,
}

impl Scanline {
    /// Those of its positions that are at `xs`.
    #[inline(always)]
    fn part(&self, xs: Range<usize>) -> Self {
        Self { first: self.first + xs.start - self.xs.start, xs, ..*self }
    }
}

/// One position of the window, with the box of its valid taps: those that do not read padding.
pub struct WindowPosition {
    /// The index of the position in the whole batch.
    pub index: usize,
    /// The first valid tap.
    first_tap: usize,
    /// The pixel that the first valid tap reads.
    first_pixel: usize,
    /// The number of valid taps along each axis.
    tap_counts: [usize; 3],
}

impl Geometry {
    fn volume(&self, size: fn(&Axis) -> usize) -> usize {
        self.axes.iter().map(size).fold(1, usize::saturating_mul)
    }

    /// The number of pixels in one image.
    pub fn pixels(&self) -> usize {
        self.volume(|axis| axis.pixels)
    }

    /// The number of window positions in one image.
    pub fn positions(&self) -> usize {
        self.volume(|axis| axis.positions)
    }

    /// The number of taps in the window.
    pub fn taps(&self) -> usize {
        self.volume(|axis| axis.taps)
    }

    /// Splits a range of positions into scanlines.
    #[inline(always)]
    pub(crate) fn scanlines(&self, positions: Range<usize>) -> impl Iterator<Item = Scanline> + use<> {
        let [depth, height, width] = self.axes.map(|axis| axis.positions.max(1));
        let mut first = positions.start;
        let (row, mut x) = (first / width, first % width);
        let (plane, mut y) = (row / height, row % height);
        let (mut image, mut z) = (plane / depth, plane % depth);
        std::iter::from_fn(move || {
            let len = (width - x).min(positions.end.saturating_sub(first));
            if len == 0 {
                return None;
            }
            let line = Scanline { first, image, z, y, xs: x..x + len };
            first += len;
            (x, y) = (0, y + 1);
            (y, z) = if y == height { (0, z + 1) } else { (y, z) };
            (z, image) = if z == depth { (0, image + 1) } else { (z, image) };
            Some(line)
        })
    }

    /// Iterates over the positions of a scanline.
    #[inline(always)]
    fn scanline_positions(&self, line: Scanline) -> impl Iterator<Item = WindowPosition> {
        let Scanline { first, image, z, y, xs } = line;
        let [z_axis, y_axis, x_axis] = &self.axes;
        let (z_taps, y_taps) = (z_axis.valid_taps(z), y_axis.valid_taps(y));
        let row_index = first - xs.start;
        let row_tap = (z_taps.start * y_axis.taps + y_taps.start) * x_axis.taps;
        // If no tap is valid, these may wrap around, but then they are never used.
        let plane = (image * z_axis.pixels).wrapping_add(z_axis.pixel(z, z_taps.start));
        let row = plane.wrapping_mul(y_axis.pixels).wrapping_add(y_axis.pixel(y, y_taps.start));
        let row_pixel = row.wrapping_mul(x_axis.pixels);
        xs.map(move |x| {
            let x_taps = x_axis.valid_taps(x);
            WindowPosition {
                index: row_index + x,
                first_tap: row_tap + x_taps.start,
                first_pixel: row_pixel.wrapping_add(x_axis.pixel(x, x_taps.start)),
                tap_counts: [z_taps.len(), y_taps.len(), x_taps.len()],
            }
        })
    }

    /// Iterates over a range of window positions.
    pub fn window_positions(&self, positions: Range<usize>) -> impl Iterator<Item = WindowPosition> {
        self.scanlines(positions).flat_map(|line| self.scanline_positions(line))
    }

    /// Calls `visit(tap, pixel)` for each tap that does not read padding at this position.
    pub fn for_each_tap(&self, position: &WindowPosition, mut visit: impl FnMut(usize, usize)) {
        for_each_tap!(self, position, |tap, pixel| visit(tap, pixel));
    }
}

/// [`Geometry::for_each_tap`] as a macro, for vector code. A closure would lose the target features.
macro_rules! for_each_tap {
    ($geometry:expr, $position:expr, |$tap:pat_param, $pixel:ident| $body:expr) => {{
        let [z_axis, y_axis, x_axis] = &$geometry.axes;
        let &WindowPosition { first_tap, first_pixel, tap_counts: [z_count, y_count, x_count], .. } = $position;
        for i in 0..z_count {
            for j in 0..y_count {
                let row_tap = first_tap + (i * y_axis.taps + j) * x_axis.taps;
                let row_offset = (i * z_axis.dilation * y_axis.pixels + j * y_axis.dilation) * x_axis.pixels;
                let row_pixel = first_pixel.wrapping_add(row_offset);
                for k in 0..x_count {
                    let ($tap, $pixel) = (row_tap + k, row_pixel + k * x_axis.dilation);
                    $body;
                }
            }
        }
    }};
}

use for_each_tap;

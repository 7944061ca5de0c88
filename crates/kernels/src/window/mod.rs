//! Windows that slide over images, which are `[batch, spatial..., channels]`.
//!
//! A *pixel* is the channels at one position of one member of the batch, and a *place* is likewise a position of
//! the window. A *tap* is one element of the window. All three are numbered in row-major order.

mod channelwise;
mod unfold;

use std::ops::Range;

pub use channelwise::Channelwise;
pub use unfold::Im2col;

/// How a window moves along one axis of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The image's size.
    pub pixels: usize,
    /// How many places the window takes.
    pub positions: usize,
    /// The window's size.
    pub taps: usize,
    /// From one place to the next, in pixels. It is not zero.
    pub stride: usize,
    /// From one tap to the next, in pixels. It is not zero.
    pub dilation: usize,
    /// How far before the image the first place starts.
    pub padding: usize,
}

impl Axis {
    /// Stands in for an axis that an image lacks.
    pub const UNIT: Axis = Axis { pixels: 1, positions: 1, taps: 1, stride: 1, dilation: 1, padding: 0 };

    /// The pixel under a tap. For padding it is out of range.
    #[inline(always)]
    pub(crate) fn pixel(&self, place: usize, tap: usize) -> usize {
        (place * self.stride + tap * self.dilation).wrapping_sub(self.padding)
    }

    /// The taps that are not over padding.
    #[inline(always)]
    fn inside(&self, place: usize) -> Range<usize> {
        let [start, end] =
            [self.padding, self.padding + self.pixels].map(|edge| edge.saturating_sub(place * self.stride));
        match self.dilation {
            1 => start.min(self.taps)..end.min(self.taps),
            step => start.div_ceil(step).min(self.taps)..end.div_ceil(step).min(self.taps),
        }
    }
}

/// A window over images of three spatial axes.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// Outermost first.
    pub axes: [Axis; 3],
    /// The elements of a pixel.
    pub channels: usize,
}

/// Places that differ only along the last axis.
#[derive(Clone)]
pub(crate) struct Line {
    /// The number of the first.
    pub(crate) first: usize,
    pub(crate) member: usize,
    /// Along the first two axes.
    pub(crate) at: [usize; 2],
    /// Along the last.
    pub(crate) span: Range<usize>,
}

/// The taps of one place that are not over padding.
pub struct WindowPosition {
    /// The number of the place.
    pub index: usize,
    /// The first tap, and its pixel.
    first: [usize; 2],
    counts: [usize; 3],
}

impl Geometry {
    fn product(&self, of: fn(&Axis) -> usize) -> usize {
        self.axes.iter().map(of).fold(1, usize::saturating_mul)
    }

    /// Of one member of the batch.
    pub fn pixels(&self) -> usize {
        self.product(|axis| axis.pixels)
    }

    /// Of one member of the batch.
    pub fn positions(&self) -> usize {
        self.product(|axis| axis.positions)
    }

    /// Of the window.
    pub fn taps(&self) -> usize {
        self.product(|axis| axis.taps)
    }

    /// Cuts a range of places into lines.
    #[inline(always)]
    pub(crate) fn lines(&self, positions: Range<usize>) -> impl Iterator<Item = Line> + use<> {
        let [depth, height, width] = self.axes.map(|axis| axis.positions.max(1));
        let (line, mut x, mut first) = (positions.start / width, positions.start % width, positions.start);
        let (mut member, mut z, mut y) = (line / height / depth, line / height % depth, line % height);
        std::iter::from_fn(move || {
            let len = Some((width - x).min(positions.end.saturating_sub(first))).filter(|&len| len > 0)?;
            let line = Line { first, member, at: [z, y], span: x..x + len };
            (first, x, y) = (first + len, 0, y + 1);
            (y, z) = if y == height { (0, z + 1) } else { (y, z) };
            (z, member) = if z == depth { (0, member + 1) } else { (z, member) };
            Some(line)
        })
    }

    /// Those of a line.
    #[inline(always)]
    fn spots_of(&self, Line { first, member, at: [z, y], span }: Line) -> impl Iterator<Item = WindowPosition> {
        let [deep, high, wide] = &self.axes;
        let (planes, rows, before) = (deep.inside(z), high.inside(y), first - span.start);
        let tap = (planes.start * high.taps + rows.start) * wide.taps;
        // They wrap where no tap is inside.
        let plane = (member * deep.pixels).wrapping_add(deep.pixel(z, planes.start));
        let row = plane.wrapping_mul(high.pixels).wrapping_add(high.pixel(y, rows.start)).wrapping_mul(wide.pixels);
        span.map(move |x| {
            let cols = wide.inside(x);
            let first = [tap + cols.start, row.wrapping_add(wide.pixel(x, cols.start))];
            WindowPosition { index: before + x, first, counts: [planes.len(), rows.len(), cols.len()] }
        })
    }

    /// One for each of some places.
    pub fn window_positions(&self, positions: Range<usize>) -> impl Iterator<Item = WindowPosition> {
        self.lines(positions).flat_map(|line| self.spots_of(line))
    }

    /// Calls `for_each_tap` with each tap of a spot, and its pixel.
    pub fn for_each_tap(&self, spot: &WindowPosition, mut for_each_tap: impl FnMut(usize, usize)) {
        under!(self, spot, |tap, pixel| for_each_tap(tap, pixel));
    }
}

/// [`Geometry::for_each_tap`] without a closure, which would lose the target features.
macro_rules! under {
    ($geometry:expr, $spot:expr, |$tap:pat_param, $pixel:ident| $body:expr) => {{
        let ([deep, high, wide], &WindowPosition { first: [tap, pixel], counts: [planes, rows, cols], .. }) =
            (&$geometry.axes, $spot);
        for i in 0..planes {
            for j in 0..rows {
                let tap = tap + (i * high.taps + j) * wide.taps;
                let pixel = pixel.wrapping_add((i * deep.dilation * high.pixels + j * high.dilation) * wide.pixels);
                for k in 0..cols {
                    let ($tap, $pixel) = (tap + k, pixel + k * wide.dilation);
                    $body;
                }
            }
        }
    }};
}

use under;

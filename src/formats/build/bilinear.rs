//! Reading images between their pixels, by linear interpolation along each axis.

use super::{layout, shape_from, size};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::{Dim, Var};
use crate::tensor::DType;

/// One of the elements that an interpolation reads, and its weight.
#[derive(Clone, Copy)]
pub(super) struct Tap<'g> {
    pub(super) index: Var<'g>,
    pub(super) weight: Var<'g>,
}

/// `[batch, channels, spatial...]` as a table with a row of channels for each pixel of each image.
pub(super) fn pixel_rows(images: Var<'_>) -> Result<Var<'_>> {
    let last = shape_from(images, 3)?.len() - 1;
    layout::merge(images.moved(1, last), 0..last)
}

/// The two elements around each coordinate on an axis of `len`. One that is outside the axis has no weight.
pub(super) fn neighbours<'g>(coordinates: Var<'g>, len: &Dim) -> [Tap<'g>; 2] {
    let last = size(coordinates.guard(), len).cast(coordinates.dtype()) - 1.0;
    let below = coordinates.stop_gradient().floor();
    let fraction = coordinates - below;
    [(below, 1.0 - fraction), (below + 1.0, fraction)].map(|(element, weight)| {
        let is_inside = element.greater_equal(0.0) & element.less_equal(last);
        Tap { index: is_inside.select(element, 0.0).cast(DType::I64), weight: is_inside.select(weight, 0.0) }
    })
}

/// Extends taps on the outer axes by one more axis, of `len`. The indices stay row-major.
pub(super) fn with_axis<'g>(outer: &[Tap<'g>], inner: [Tap<'g>; 2], len: &Dim) -> Vec<Tap<'g>> {
    let combined = |outer: &Tap<'g>| {
        let first = outer.index * size(outer.index.guard(), len);
        inner.map(|inner| Tap { index: first + inner.index, weight: outer.weight * inner.weight })
    };
    outer.iter().flat_map(combined).collect_dyn()
}

/// Looks up the rows of each tap, weights them, and combines the results. There must be a tap.
pub(super) fn read<'g>(rows: Var<'g>, taps: &[Tap<'g>], combine: fn(Var<'g>, Var<'g>) -> Var<'g>) -> Var<'g> {
    let term = |tap: &Tap<'g>| rows.gather(tap.index) * tap.weight.unsqueeze(-1);
    taps[1..].iter().map(term).fold(term(&taps[0]), combine)
}

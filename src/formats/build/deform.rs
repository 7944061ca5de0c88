//! Deformable convolution, whose window is moved by a learned offset at each of its taps.

use super::bilinear::{self, Tap};
use super::window::with_bias;
use super::{along, iota, layout, shape_from, size, wide};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::ops::WindowAxis;
use crate::ir::{Dim, Var};

const NAME: &str = "deform_conv";

/// The operands of a deformable convolution besides its input. ONNX and torchvision lay them out alike.
pub(in crate::formats) struct DeformConv<'g> {
    /// `[filters, channels / groups, window...]`.
    pub(in crate::formats) weight: Var<'g>,
    /// `[batch, offset_groups · taps · axes, places...]`.
    pub(in crate::formats) offsets: Var<'g>,
    /// A factor for each sample: `[batch, offset_groups · taps, places...]`.
    pub(in crate::formats) mask: Option<Var<'g>>,
    pub(in crate::formats) bias: Option<Var<'g>>,
    pub(in crate::formats) window_axes: Vec<WindowAxis>,
    pub(in crate::formats) groups: usize,
    pub(in crate::formats) offset_groups: usize,
}

impl<'g> DeformConv<'g> {
    /// Convolves `[batch, channels, spatial...]`, as a matmul of the weight with the interpolated samples.
    pub(in crate::formats) fn apply(&self, x: Var<'g>) -> Result<Var<'g>> {
        let (shape, weight_shape) = (shape_from(x, 3)?, shape_from(self.weight, 3)?);
        let axes = self.window_axes.len();
        ensure!(axes <= 3, Unsupported, "a window of {axes} axes is not supported");
        let fits = shape.len() == axes + 2 && weight_shape.len() == shape.len();
        ensure!(fits, Type, "cannot convolve {} with {}", x.ty(), self.weight.ty());
        ensure!(self.groups > 0 && self.offset_groups > 0, Type, "there must be at least one group");
        let share = |whole: &Dim, groups: usize| {
            whole.divide(&groups.into()).ok_or_else(|| error!(Type, "cannot cut {whole} channels into {groups} groups"))
        };
        let channels = weight_shape[1].clone() * self.groups;
        let places: Vec<_> = self.window_axes.iter().zip(&shape[2..]).map(|(it, len)| it.positions(len)).collect_dyn();
        let taps = Dim::product(&weight_shape[2..]);

        let rows = bilinear::pixel_rows(wide(x).conform_axis(1, &channels, NAME))?;
        let rows = rows.reshaped(&[rows.dim(0) * self.offset_groups, share(&channels, self.offset_groups)?]);
        let samples = bilinear::read(rows, &self.taps(&shape, &places, &taps), |a, b| a + b);

        let (count, groups) = (shape[0].clone() * Dim::product(&places), Dim::from(self.groups));
        let columns = samples.reshaped(&[count, taps, groups.clone(), weight_shape[1].clone()]).moved(2, 0);
        let filters = bilinear::pixel_rows(wide(self.weight))?;
        let filters =
            filters.reshaped(&[groups, share(&weight_shape[0], self.groups)?, Dim::product(&weight_shape[1..])]);
        let y = layout::merge(columns, 2..4)?.matmul(filters.t()).moved(0, 1);
        let y = y.reshaped(&[&shape[..1], &places, &weight_shape[..1]].concat()).moved(axes + 1, 1);
        Ok(with_bias(y, self.bias.map(wide)).cast(x.dtype()))
    }

    /// The corners of the samples, as `[batch, places, taps, offset_groups]`. They index the rows of a table that has
    /// one for each offset group of each pixel.
    fn taps(&self, shape: &[Dim], places: &[Dim], taps: &Dim) -> Vec<Tap<'g>> {
        let g = self.weight.guard();
        let axes = places.len();
        let by_sample = |given: Var<'g>, numbers: usize| {
            let channels = taps.clone() * self.offset_groups * numbers;
            let given = wide(given).conform(&[&shape[..1], &[channels], places].concat(), NAME);
            let split =
                [shape[0].clone(), self.offset_groups.into(), taps.clone(), numbers.into(), Dim::product(places)];
            given.reshaped(&split).transpose([3, 0, 4, 2, 1])
        };
        let offsets = by_sample(self.offsets, axes);
        let weight = self.mask.map_or(offsets.new_full([0usize; 0], 1.0), |mask| by_sample(mask, 1).squeeze(0));
        let window: Vec<_> = self.window_axes.iter().map(|it| Dim::from(it.size)).collect_dyn();

        let mut corners = vec![Tap { index: along(iota(g, &shape[0]), 0, 4), weight }];
        for (axis, window_axis) in self.window_axes.iter().enumerate() {
            // The coordinate on this axis of each element of a grid, in row-major order.
            let coordinates = |grid: &[Dim]| {
                along(iota(g, &grid[axis]), axis, axes).stretch(grid, offsets, NAME).reshaped(&[Dim::product(grid)])
            };
            let regular = along(coordinates(places) * window_axis.stride as f64 - window_axis.padding[0] as f64, 1, 4)
                + along(coordinates(&window) * window_axis.dilation as f64, 2, 4);
            let moved = regular.cast(offsets.dtype()) + offsets.slice(0, axis..=axis).squeeze(0);
            corners = bilinear::with_axis(&corners, bilinear::neighbours(moved, &shape[axis + 2]), &shape[axis + 2]);
        }
        let groups = Dim::from(self.offset_groups);
        let in_group = |tap: &Tap<'g>| Tap { index: tap.index * size(g, &groups) + iota(g, &groups), ..*tap };
        corners.iter().map(in_group).collect_dyn()
    }
}

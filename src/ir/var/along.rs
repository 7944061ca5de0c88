//! Lookups and sums whose indices run along one axis, and differ from place to place on the others.

use std::ops::Range;

use super::{Var, dense_axis};
use crate::error::ensure;
use crate::ir::ops::{Binary, OpDef, ScatterAdd, Spread};
use crate::ir::{Dim, Type};
use crate::tensor::DType;

impl Var<'_> {
    /// Adds `values` to this at `indices` along an axis, as PyTorch's `scatter_add` does. For a matrix and axis 1, that
    /// is `result[i, indices[i, j]] += values[i, j]`. Values with equal indices all count.
    ///
    /// `values` has this shape but for the axis, which must not be ragged here. The integer `indices` have the shape of
    /// `values`, or lack some of its last axes beyond `axis`. So a vector of indices on axis 0 adds whole rows, as
    /// `index_add` does. An index out of range fails the run.
    ///
    /// Integers on a later axis than the first cannot be shared by replicas, and in a step of a `dynamic_rnn` they cost
    /// the number of values times the size of the axis.
    ///
    /// ```
    /// # rillgraph::Program::new().guard(|g| {
    /// let (messages, targets) = (g.input("messages", "f32[edges, 8]"), g.input("targets", "i64[edges]"));
    /// let nodes = g.input("nodes", "f32[nodes, 8]").scatter_add(0, targets, messages);
    /// assert_eq!(nodes.ty().to_string(), "f32[nodes, 8]");
    /// # })?; Ok::<(), rillgraph::Error>(())
    /// ```
    #[doc(alias = "index_add")]
    #[track_caller]
    pub fn scatter_add(self, axis: isize, indices: Self, values: Self) -> Self {
        const NAME: &str = "scatter_add";

        self.compose(NAME, &[indices, values], |ty| {
            let axis = dense_axis(ty, axis, "`sequence_pad` gives the steps an axis of their own")?;
            Binary::Add.infer(&[ty, ty])?;
            let given = values.ty();
            let expected = ty.with_dim(axis, given.shape().get(axis).unwrap_or(&ty.shape()[axis]));
            let fits = given.dtype() == ty.dtype() && given.may_have_shape(expected.shape());
            ensure!(fits, Type, "the values must be {ty}, but for the size of axis {axis}");
            let rank = indices.ty().require_integer()?.rank();
            let leading = &expected.shape()[..rank.clamp(axis + 1, ty.rank())];
            let fits = indices.ty().may_have_shape(leading);
            ensure!(fits, Type, "the indices must have the shape {leading:?}, to match the values");

            let values = values.conform(expected.shape(), NAME);
            let indices = indices.paired_with(leading, NAME)?.cast(DType::I64);
            // The lookup fails on an index out of range, which would otherwise reach into a neighbouring row.
            let indices = self.indices_along(axis as isize).gather(indices);
            if axis > 0 {
                // This adds within each row, so it works in a step of a loop and on replicas.
                let shape = [&ty.shape()[..1], &[Dim::product(&ty.shape()[1..rank])], &ty.shape()[rank..]].concat();
                let sums =
                    values.apply_with(Spread { depths: [0, 0], shape }, self.flat_positions(1..rank, axis, indices));
                return Ok(self + sums.reshaped(ty.shape()));
            }
            let rows = Dim::product(&ty.shape()[..rank]);
            let sums = values.apply_with(ScatterAdd { rows }, self.flat_positions(0..rank, axis, indices));
            Ok(self + sums.reshaped(ty.shape()))
        })
    }

    /// The element at each of the `i64` `indices`, which have this shape but for `axis`, and must be in range.
    ///
    /// Unless the axis is the first, this indexes within each row, so it works in a step of a loop and on replicas.
    #[track_caller]
    pub(super) fn take_along(self, ty: &Type, axis: usize, indices: Self) -> Self {
        let axes = usize::from(axis > 0)..ty.rank();
        let (rows, rest) = ty.shape().split_at(axes.start);
        let table = self.reshaped(&[rows, &[Dim::product(rest)]].concat());
        let positions = self.flat_positions(axes, axis, indices);
        if axis > 0 { table.take_or_zeros([0, 0], positions) } else { table.gather(positions) }
    }

    /// Row-major positions within some `axes` of this, which end with the last axis of `indices`. Each has the
    /// coordinates of its own place in `indices`, but for `axis`, where it has the index there.
    fn flat_positions(self, axes: Range<usize>, axis: usize, indices: Self) -> Self {
        let coordinate = |own: usize| match own == axis {
            true => indices,
            false => self.indices_along(own as isize).aligned_first(axes.end - own),
        };
        (axes.start + 1..axes.end)
            .fold(coordinate(axes.start), |outer, own| outer * self.size_of_axis(own) + coordinate(own))
    }
}

//! Ops that take or give integer indices.

use super::Var;
use crate::erased::IteratorExt;
use crate::error::ensure;
use crate::ir::Dim;
use crate::ir::ops::{Gather, Iota, OneHot, Scatter, ScatterAdd, Take};
use crate::tensor::DType;

impl Var<'_> {
    /// Looks up rows of this table: `[rows, d]` by integer `[seqs/words]` gives `[seqs/words, d]`.
    ///
    /// An index outside `0..rows` fails a run that needs the result.
    #[track_caller]
    pub fn gather(self, indices: Self) -> Self {
        self.apply_with(Gather, indices)
    }

    /// Adds a last axis of `bool` that is true only at each of these integer indices.
    ///
    /// An index outside `0..classes` fails the run.
    #[track_caller]
    pub fn one_hot(self, classes: impl Into<Dim>) -> Self {
        let classes = classes.into();
        self.require_known(std::slice::from_ref(&classes));
        self.apply(OneHot { classes })
    }

    /// Picks along axis 1, with its own integer indices for each row: `[n, classes, ...]` by `[n]`
    /// gives `[n, ...]`, and by `[n, k]` gives `[n, k, ...]`. An index out of range fails the run.
    #[track_caller]
    pub fn pick(self, indices: Self) -> Self {
        self.compose("pick", &[indices], |ty| {
            ty.dim(1)?;
            indices.ty().require_integer()?;
            let indices = indices.conform_axis(0, ty.dim(0)?, "pick").cast(DType::I64);
            Ok(self.apply_with(Take { depths: [0, 0], is_checked: true }, indices))
        })
    }

    /// This table with the rows at `indices` replaced by `rows`, which has the type that
    /// [`gather`](Self::gather) would give. The last of equal indices counts, and one out of range
    /// fails the run.
    #[track_caller]
    pub fn scatter(self, indices: Self, rows: Self) -> Self {
        self.compose("scatter", &[indices, rows], |ty| {
            let given = indices.ty();
            let row = &ty.shape()[ty.rank().min(1)..];
            let expected = ty.with_shape([given.require_integer()?.shape(), row].concat());
            let fits = rows.dtype() == ty.dtype() && rows.ty().may_have_shape(expected.shape());
            ensure!(ty.rank() > 0 && fits, Type, "the new rows must be {expected}");
            let checked = self.indices_along(0).gather(indices.reshaped(&[given.count()]));
            let rows = rows.conform(expected.shape(), "scatter").reshaped(&[&[given.count()], row].concat());
            Ok(self.guard.emit(Scatter, &[self, checked, rows])[0])
        })
    }

    /// How often each of `0..` occurs in this vector of integers, as `i64`, or the sum of its float `weights`.
    ///
    /// The result ends with the greatest, or has `min_length` elements if that is more. A negative number fails
    /// the run.
    #[track_caller]
    pub fn bincount(self, weights: Option<Self>, min_length: usize) -> Self {
        self.compose("bincount", weights.as_slice(), |ty| {
            ensure!(ty.require_integer()?.rank() == 1, Type, "expected a vector");
            weights.map(|weights| weights.ty().require_float().cloned()).transpose()?;
            let bins = self.cast(DType::I64);
            let rows = (bins.max() + 1.0).maximum(min_length as f64).to_size("bins");
            Ok(weights
                .unwrap_or_else(|| bins.fill_like(1.0))
                .conform(ty.shape(), "bincount")
                .apply_with(ScatterAdd { rows }, bins))
        })
    }

    /// Gathers along `axis`, which must exist. The axes of `indices` replace it in the result.
    #[track_caller]
    pub(crate) fn gather_along(self, axis: usize, indices: Self) -> Self {
        if axis > 0 && self.ty().mentions_active() {
            return self.gather_within_rows(axis, indices);
        }
        let own = indices.ty().rank();
        let gathered = self.moved(axis, 0).gather(indices);
        gathered.permuted((own..own + axis).chain(0..own).chain(own + axis..gathered.ty().rank()).collect_dyn())
    }

    /// Like [`gather_along`](Self::gather_along), but keeps the rows on the first axis by giving each a copy of the
    /// indices. A step of a loop requires that, also of a program that was built elsewhere and is called in the step.
    #[track_caller]
    pub(super) fn gather_within_rows(self, axis: usize, indices: Self) -> Self {
        if axis == 0 {
            return self.gather(indices);
        }
        let shape = [&[self.dim(0)], indices.ty().shape()].concat();
        self.pick_along(axis, indices.stretch(&shape, self, "gather"))
    }

    /// Like [`pick`](Self::pick), along any `axis` but the first. The later axes of `indices` replace it in the result.
    #[track_caller]
    pub(super) fn pick_along(self, axis: usize, indices: Self) -> Self {
        let own = indices.ty().rank();
        let picked = self.moved(axis, 1).pick(indices);
        let earlier = own..own + axis - 1;
        let later = earlier.end..picked.ty().rank();
        picked.permuted([0].into_iter().chain(earlier).chain(1..own).chain(later).collect_dyn())
    }

    /// The indices `0..size` of an axis.
    #[track_caller]
    pub(crate) fn indices_along(self, axis: isize) -> Self {
        self.beside(Iota { size: self.dim(axis), restarts: false }, &[])
    }
}

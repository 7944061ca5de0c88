//! Ops that change shapes.

use std::ops::{Bound, RangeBounds};

use super::Var;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::ops::{Broadcast, Concat, Conform, Reshape, Slice, Transpose};
use crate::ir::{Dim, Guard, sample_values};

fn dims(shape: impl IntoIterator<Item = impl Into<Dim>>) -> Vec<Dim> {
    shape.into_iter().map(Into::into).collect_dyn()
}

/// Whether a size that is broadcast to another can be required to equal it, which saves a copy.
fn must_equal(own: &Dim, to: &Dim) -> bool {
    let is_never_stretched = || !sample_values([own, to]).any(|run| run.values[0] == 1 && run.values[1] != 1);
    let is_guessed = own.fixed().is_none() && to.fixed().is_none() && (own.is_clamped() || to.is_clamped());
    own == to || (!own.is_one() && to.is_ragged()) || (is_guessed && is_never_stretched())
}

impl<'g> Var<'g> {
    /// The size of an axis. Fails if there is no such axis.
    #[track_caller]
    pub fn dim(self, axis: isize) -> Dim {
        let ty = self.ty();
        match ty.axis(axis) {
            Ok(axis) => ty.shape()[axis].clone(),
            Err(error) => {
                self.guard.reject("dim", error, &[self]);
                Dim::ONE
            }
        }
    }

    /// Fails if `shape` has a size that neither this value nor an input gives.
    #[track_caller]
    pub(super) fn require_known(self, shape: &[Dim]) {
        let ty = self.ty();
        let own =
            |dim: &Dim| !dim.any_atom(&mut |atom| !ty.shape().iter().any(|dim| dim.any_atom(&mut |own| own == atom)));
        self.guard.require_bound(&dims(shape.iter().filter(|dim| !own(dim))));
    }

    /// The same elements in row-major order under another shape, of numbers or [`Dim`]s.
    #[track_caller]
    pub fn reshape(self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        let shape = dims(shape);
        self.require_known(&shape);
        self.reshaped(&shape)
    }

    /// Like [`reshape`](Self::reshape), for sizes that come from other values.
    #[track_caller]
    pub(crate) fn reshaped(self, shape: &[Dim]) -> Self {
        if self.ty().shape() == shape { self } else { self.apply(Reshape { shape: shape.to_vec() }) }
    }

    /// Inserts an axis of size 1, which becomes axis `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(self, axis: isize) -> Self {
        self.compose("unsqueeze", &[], |ty| {
            let mut shape = [ty.shape(), &[Dim::ONE]].concat();
            let axis = ty.with_shape(&shape).axis(axis)?;
            shape[axis..].rotate_right(1);
            Ok(self.reshaped(&shape))
        })
    }

    /// Drops an axis of size 1.
    #[track_caller]
    pub fn squeeze(self, axis: isize) -> Self {
        self.compose("squeeze", &[], |ty| {
            let axis = ty.axis(axis)?;
            let mut shape = ty.shape().to_vec();
            ensure!(shape.remove(axis).may_equal(&Dim::ONE), Type, "axis {axis} does not have size 1");
            Ok(self.conform_axis(axis, &Dim::ONE, "squeeze").reshaped(&shape))
        })
    }

    /// Makes one axis of `axis` and all after it: `flatten(1)` keeps only the batch.
    #[track_caller]
    pub fn flatten(self, axis: isize) -> Self {
        self.compose("flatten", &[], |ty| {
            let (kept, merged) = ty.shape().split_at(ty.axis(axis)?);
            Ok(self.reshaped(&[kept, &[Dim::product(merged)]].concat()))
        })
    }

    /// Adds last axes of size 1 up to `rank`, so that it broadcasts along the first axes.
    #[track_caller]
    pub(crate) fn aligned_first(self, rank: usize) -> Self {
        let mut shape = self.ty().shape().to_vec();
        if !shape.is_empty() && shape.len() < rank {
            shape.resize(rank, Dim::ONE);
        }
        self.reshaped(&shape)
    }

    /// Repeats along new leading axes and along axes of size 1, to give `shape`.
    #[track_caller]
    pub fn broadcast_to(self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        let shape = dims(shape);
        self.require_known(&shape);
        if self.ty().shape() == shape { self } else { self.apply(Broadcast { shape }) }
    }

    /// Broadcasts to the shape of `other`.
    #[track_caller]
    pub(crate) fn broadcast_like(self, other: Self) -> Self {
        let shape = other.ty().shape().to_vec();
        if self.ty().shape() == shape { self } else { other.beside(Broadcast { shape }, &[self]) }
    }

    /// Broadcasts for `op` to a shape of `anchor`'s loop. Only size 1 stretches to a ragged axis.
    #[track_caller]
    pub(crate) fn stretch(self, shape: &[Dim], anchor: Self, op: &'static str) -> Self {
        let ty = self.ty();
        let aligned = ty.shape().iter().zip(&shape[shape.len().saturating_sub(ty.rank())..]);
        let agreed = dims(aligned.map(|(own, to)| if must_equal(own, to) { to } else { own }));
        let x = self.conform(&agreed, op);
        if agreed == shape { x } else { anchor.beside(Broadcast { shape: shape.to_vec() }, &[x]) }
    }

    /// Renames the sizes to `shape`, which `op` needs them to equal. A run checks that they do.
    #[track_caller]
    pub(crate) fn conform(self, shape: &[Dim], op: &'static str) -> Self {
        let conform = Conform { shape: shape.to_vec(), reason: op.into() };
        self.compose(op, &[], |ty| {
            crate::ir::ops::OpDef::infer(&conform, &[ty])?;
            Ok(if ty.shape() == shape { self } else { self.apply(conform) })
        })
    }

    /// Like [`conform`](Self::conform), for labels. It refuses to pair one label per sequence with one prediction per
    /// row, or the reverse, even though a run might happen to have equally many of both.
    #[track_caller]
    pub(crate) fn paired_with(self, shape: &[Dim], op: &'static str) -> Result<Self> {
        match self.ty().shape().first().zip(shape.first()).filter(|(own, rows)| own.is_nested_with(rows)) {
            Some((own, rows)) => Err(error!(Type, "cannot pair {own} labels with {rows} rows")
                .hint("pool the sequences with `sequence_pool`, or repeat their values with `sequence_expand_as`")),
            None => Ok(self.conform(shape, op)),
        }
    }

    /// Like [`conform`](Self::conform), for one axis.
    #[track_caller]
    pub(crate) fn conform_axis(self, axis: usize, dim: &Dim, op: &'static str) -> Self {
        self.compose(op, &[], |ty| {
            ty.dim(axis)?;
            Ok(self.conform(ty.with_dim(axis, dim).shape(), op))
        })
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this.
    #[track_caller]
    pub fn transpose(self, order: impl Into<Vec<usize>>) -> Self {
        self.apply(Transpose { order: order.into() })
    }

    /// Like [`transpose`](Self::transpose), and adds nothing if the order is the same.
    #[track_caller]
    pub(crate) fn permuted(self, order: Vec<usize>) -> Self {
        if order.iter().copied().eq(0..self.ty().rank()) { self } else { self.transpose(order) }
    }

    /// Makes axis `from` axis `to`, and keeps the order of the others.
    #[track_caller]
    pub(crate) fn moved(self, from: usize, to: usize) -> Self {
        let mut order: Vec<_> = (0..self.ty().rank()).filter(|&axis| axis != from).collect_dyn();
        order.insert(to.min(order.len()), from);
        self.permuted(order)
    }

    /// Swaps the last two axes.
    #[track_caller]
    pub fn t(self) -> Self {
        self.compose("transpose", &[], |ty| {
            let batch = ty.axis(-2)?;
            Ok(self.transpose((0..batch).chain([batch + 1, batch]).collect_dyn::<Vec<_>>()))
        })
    }

    /// A range of one axis. A range beyond its end is an error, in the run if not before.
    #[track_caller]
    pub fn slice(self, axis: isize, range: impl RangeBounds<usize>) -> Self {
        self.compose("slice", &[], |ty| {
            let axis = ty.axis(axis)?;
            let start = match range.start_bound() {
                Bound::Included(&start) => Dim::from(start),
                Bound::Excluded(&before) => Dim::from(before) + 1,
                Bound::Unbounded => Dim::from(0),
            };
            let end = match range.end_bound() {
                Bound::Included(&last) => Dim::from(last) + 1,
                Bound::Excluded(&end) => Dim::from(end),
                Bound::Unbounded => ty.shape()[axis].clone(),
            };
            Ok(self.apply(Slice { axis, bounds: [start, end] }))
        })
    }

    /// Cuts an axis into `N` equal parts: `let [i, f, g, o] = gates.split(-1);`
    #[track_caller]
    pub fn split<const N: usize>(self, axis: isize) -> [Self; N] {
        let part = |index: usize| {
            self.compose("split", &[], |ty| {
                let axis = ty.axis(axis)?;
                let size = &ty.shape()[axis];
                let part = size.divide(&N.into());
                let part = part.ok_or_else(|| error!(Type, "cannot cut {size} into {N} equal parts"))?;
                Ok(self.apply(Slice { axis, bounds: [part.clone() * index, part * (index + 1)] }))
            })
        };
        self.guard.here(|| std::array::from_fn(part))
    }
}

impl Guard {
    /// Joins values along an axis. All their other sizes must agree.
    #[track_caller]
    pub fn concat<'g>(&'g self, axis: isize, parts: impl AsRef<[Var<'g>]>) -> Var<'g> {
        let parts = parts.as_ref();
        let Some((&first, rest)) = parts.split_first() else {
            return self.fail(error!(Type, "concat: there is nothing to join"));
        };
        first.compose("concat", rest, |ty| {
            let axis = ty.axis(axis)?;
            if rest.is_empty() {
                return Ok(first);
            }
            let conform = |&part: &Var<'g>| {
                let own = part.ty();
                ensure!(own.rank() == ty.rank(), Type, "the ranks differ");
                let wanted = ty.with_dim(axis, &own.shape()[axis]);
                ensure!(own.may_have_shape(wanted.shape()), Type, "the shapes differ in more than axis {axis}");
                Ok(part.conform(wanted.shape(), "concat"))
            };
            Ok(self.emit(Concat { axis }, &parts.iter().map(conform).collect_dyn::<Result<Vec<_>>>()?)[0])
        })
    }

    /// Joins values of one shape along a new axis, which becomes axis `axis` of the result: three of `[n, d]` along
    /// axis 1 give `[n, 3, d]`.
    #[track_caller]
    pub fn stack<'g>(&'g self, axis: isize, parts: impl AsRef<[Var<'g>]>) -> Var<'g> {
        let parts = parts.as_ref();
        let Some((&first, rest)) = parts.split_first() else {
            return self.fail(error!(Type, "stack: there is nothing to join"));
        };
        first.compose("stack", rest, |ty| {
            ensure!(rest.iter().all(|part| part.ty().may_have_shape(ty.shape())), Type, "the shapes differ");
            Ok(self.concat(axis, parts.iter().map(|part| part.unsqueeze(axis)).collect_dyn::<Vec<_>>()))
        })
    }
}

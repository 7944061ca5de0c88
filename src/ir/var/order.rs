//! Ops that order elements, or give their positions by their order.

use super::{Var, dense_axis};
use crate::error::ensure;
use crate::ir::Dim;
use crate::ir::ops::{ArgMax, ArgSort, TopK};

/// The three forms of a search: among all elements, along one axis, and along one that is kept.
macro_rules! search {
    ($what:literal, $all:ident, $axis:ident, $keep:ident, $prepare:expr) => {
        #[doc = concat!("The position of the first ", $what, " along an axis, as `i64`. A NaN wins.")]
        #[track_caller]
        pub fn $axis(self, axis: isize) -> Self {
            self.compose(stringify!($axis), &[], |ty| Ok($prepare(self).apply(ArgMax { axis: ty.axis(axis)? })))
        }

        #[doc = concat!("Like [`", stringify!($axis), "`](Self::", stringify!($axis), "), and keeps the axis with size 1.")]
        #[track_caller]
        pub fn $keep(self, axis: isize) -> Self {
            self.$axis(axis).unsqueeze(axis)
        }

        #[doc = concat!("The row-major position of the first ", $what, " of all elements, as a scalar.")]
        #[track_caller]
        pub fn $all(self) -> Self {
            self.reshaped(&[self.ty().count()]).$axis(0)
        }
    };
}

impl Var<'_> {
    search!("maximum", argmax_flat, argmax, argmax_keepdims, std::convert::identity);
    search!("minimum", argmin_flat, argmin, argmin_keepdims, Self::in_reverse_order);

    /// The indices that sort an axis ascending, as `i64`. Ties keep their order, and NaN is last.
    #[track_caller]
    pub fn argsort(self, axis: isize) -> Self {
        self.compose("argsort", &[], |ty| {
            let axis = ty.axis(axis)?;
            let last = ty.rank() - 1;
            Ok(self.moved(axis, last).apply(ArgSort).moved(last, axis))
        })
    }

    /// Like [`argsort`](Self::argsort), from the greatest down. Ties keep their order, and NaN is first.
    #[track_caller]
    pub fn argsort_descending(self, axis: isize) -> Self {
        self.compose("argsort", &[], |ty| {
            let axis = ty.axis(axis)?;
            Ok(self.leading_order(axis, &ty.shape()[axis], true))
        })
    }

    /// The elements of an axis in ascending order, and their [`argsort`](Self::argsort) indices. The axis must not be
    /// ragged.
    #[track_caller]
    pub fn sort(self, axis: isize) -> (Self, Self) {
        self.first_in_order("sort", axis, None, false)
    }

    /// Like [`sort`](Self::sort), in the order of [`argsort_descending`](Self::argsort_descending).
    #[track_caller]
    pub fn sort_descending(self, axis: isize) -> (Self, Self) {
        self.first_in_order("sort", axis, None, true)
    }

    /// The `k` greatest elements along an axis from the greatest down, and their `i64` indices. Ties keep their order,
    /// and NaN counts as greatest.
    ///
    /// `k` is a number or a [`Dim`]. One beyond the size of the axis is an error, in the run if not before. The axis
    /// must not be ragged.
    ///
    /// ```
    /// # rillgraph::Program::new().guard(|g| {
    /// let (scores, classes) = g.input("logits", "f32[seqs/words, 100]").top_k(-1, 5);
    /// assert_eq!(scores.ty().to_string(), "f32[seqs/words, 5]");
    /// assert_eq!(classes.ty().to_string(), "i64[seqs/words, 5]");
    /// # })?; Ok::<(), rillgraph::Error>(())
    /// ```
    #[doc(alias = "topk")]
    #[track_caller]
    pub fn top_k(self, axis: isize, k: impl Into<Dim>) -> (Self, Self) {
        self.first_in_order("top_k", axis, Some(k.into()), true)
    }

    /// The first `count` elements of a sorted axis, or all, and their indices.
    #[track_caller]
    fn first_in_order(self, op: &'static str, axis: isize, count: Option<Dim>, descending: bool) -> (Self, Self) {
        let mut indices = None;
        let values = self.compose(op, &[], |ty| {
            let axis = dense_axis(ty, axis, "`sequence_pad` gives the steps an axis of their own")?;
            let size = &ty.shape()[axis];
            let count = count.unwrap_or_else(|| size.clone());
            let fits = count.fixed().zip(size.fixed()).is_none_or(|(count, size)| count <= size);
            ensure!(fits, Type, "cannot take {count} of {size} elements");
            self.require_known(std::slice::from_ref(&count));
            Ok(self.take_along(ty, axis, *indices.insert(self.leading_order(axis, &count, descending))))
        });
        (values, indices.unwrap_or(values))
    }

    /// The first `count` of the indices that sort `axis`.
    #[track_caller]
    pub(crate) fn leading_order(self, axis: usize, count: &Dim, descending: bool) -> Self {
        let last = self.ty().rank().max(1) - 1;
        self.moved(axis, last).apply(TopK { count: count.clone(), is_descending: descending }).moved(last, axis)
    }

    /// Values that compare the other way round. Doing it twice changes nothing.
    #[track_caller]
    pub(crate) fn in_reverse_order(self) -> Self {
        if self.dtype().is_float() { -self } else { !self }
    }
}

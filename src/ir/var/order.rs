//! Ops that give the positions of elements by their order.

use super::Var;
use crate::ir::ops::{ArgMax, ArgSort};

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
            Ok(self.size_of_axis(axis) - 1.0 - self.flipped(axis).argsort(axis as isize).flipped(axis))
        })
    }

    /// Values that compare the other way round. Doing it twice changes nothing.
    #[track_caller]
    pub(crate) fn in_reverse_order(self) -> Self {
        if self.dtype().is_float() { -self } else { !self }
    }
}

//! Ops that cut, extend or reorder one axis, which may have a symbolic size.

use super::{Operand, Var, dense_axis};
use crate::erased::IteratorExt;
use crate::error::ensure;
use crate::ir::Dim;
use crate::ir::ops::Slice;
use crate::tensor::DType;

const SLICE_HINT: &str = "`sequence_slice` cuts each sequence";

impl<'g> Var<'g> {
    /// Reverses an axis, which must not be ragged.
    #[track_caller]
    pub fn flip(self, axis: isize) -> Self {
        self.compose("flip", &[], |ty| {
            Ok(self.flipped(dense_axis(ty, axis, "`sequence_reverse` reverses each sequence")?))
        })
    }

    /// Reverses `axis`, which must exist.
    #[track_caller]
    pub(crate) fn flipped(self, axis: usize) -> Self {
        self.gather_within_rows(axis, self.size_of_axis(axis) - 1.0 - self.indices_along(axis as isize))
    }

    /// Moves each element `shift` places along an axis, and those that pass the end to the start: `[1, 2, 3]` by 1
    /// gives `[3, 1, 2]`.
    ///
    /// `shift` is a number or an integer scalar, and may be negative or exceed the size. The axis must not be ragged.
    #[track_caller]
    pub fn roll(self, axis: isize, shift: impl Operand<'g>) -> Self {
        self.compose("roll", &[], |ty| {
            let axis = dense_axis(ty, axis, "`sequence_gather` reorders the rows of each sequence")?;
            let shift = self.size_of_axis(axis).operand(shift);
            let given = shift.ty();
            ensure!(
                given.dtype().is_integer() && given.rank() == 0,
                Type,
                "the shift must be one integer, not {given}"
            );
            // Taking the remainder first keeps the largest shifts from overflowing.
            let wide = if given.dtype() == DType::U64 { DType::U64 } else { DType::I64 };
            let period = self.size_of_axis(axis).maximum(1.0).cast(wide);
            Ok(self.rolled(axis, shift.cast(wide).modulo(period).cast(DType::I64)))
        })
    }

    /// Rolls `axis`, which must exist, by an `i64` scalar.
    #[track_caller]
    pub(crate) fn rolled(self, axis: usize, shift: Self) -> Self {
        self.gather_within_rows(axis, (self.indices_along(axis as isize) - shift).modulo(self.size_of_axis(axis)))
    }

    /// Extends an axis with `value`, by `before` elements at its start and `after` at its end.
    ///
    /// The amounts are numbers or [`Dim`]s. A negative one is an error, in the run if not before. The axis must not be
    /// ragged.
    ///
    /// ```
    /// # rillgraph::Program::new().guard(|g| {
    /// let x = g.input("x", "f32[batch, steps]");
    /// let padded = x.pad(1, 0, rillgraph::Dim::from(16) - x.dim(1), 0.0);
    /// assert_eq!(padded.ty().to_string(), "f32[batch, 16]");
    /// # })?; Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn pad(self, axis: isize, before: impl Into<Dim>, after: impl Into<Dim>, value: f64) -> Self {
        let amounts = [before.into(), after.into()];
        self.compose("pad", &[], |ty| {
            let axis = dense_axis(ty, axis, "`sequence_pad` fills each sequence up to the longest")?;
            for amount in &amounts {
                ensure!(amount.number().is_none_or(|number| number >= 0), Type, "the amount {amount} is negative");
            }
            self.require_known(&amounts);
            Ok(self.extended(axis, amounts, self.operand(value)))
        })
    }

    /// Adds copies of a scalar to both ends of `axis`, which must exist.
    #[track_caller]
    pub(crate) fn extended(self, axis: usize, amounts: [Dim; 2], value: Self) -> Self {
        let ty = self.ty();
        let [before, after] = amounts.map(|amount| {
            (amount.fixed() != Some(0)).then(|| value.stretch(ty.with_dim(axis, amount).shape(), self, "pad"))
        });
        self.guard.concat(axis as isize, [before, Some(self), after].into_iter().flatten().collect_dyn::<Vec<_>>())
    }

    /// Keeps `length` elements of an axis, from `start` on. Unlike those of [`slice`](Self::slice), these bounds may be
    /// [`Dim`]s.
    ///
    /// A range beyond either end is an error, in the run if not before. The axis must not be ragged.
    ///
    /// ```
    /// # rillgraph::Program::new().guard(|g| {
    /// let x = g.input("x", "f32[batch, steps, 8]");
    /// let last_two = x.narrow(1, x.dim(1) - 2, 2);
    /// assert_eq!(last_two.ty().to_string(), "f32[batch, 2, 8]");
    /// let positions = g.input("table", [512, 8]).narrow(0, 0, x.dim(1));
    /// assert_eq!(positions.ty().to_string(), "f32[steps, 8]");
    /// # })?; Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn narrow(self, axis: isize, start: impl Into<Dim>, length: impl Into<Dim>) -> Self {
        let start = start.into();
        let bounds = [start.clone(), start + length.into()];
        self.compose("narrow", &[], |ty| {
            let axis = dense_axis(ty, axis, SLICE_HINT)?;
            self.require_known(&bounds);
            Ok(self.apply(Slice { axis, bounds }))
        })
    }

    /// Like [`narrow`](Self::narrow), from a start that the run computes. A negative start counts from the end.
    ///
    /// `start` is an integer scalar. Unless the axis is the first, it may also be a vector with a start for each row.
    /// The type of the result does not depend on it, so this works in any loop. If the length is computed too, pass it
    /// through [`to_dim`](Self::to_dim).
    ///
    /// ```
    /// # rillgraph::Program::new().guard(|g| {
    /// let (x, start, end) = (g.input("x", "f32[n, 8]"), g.input("start", "i64[]"), g.input("end", "i64[]"));
    /// assert_eq!(x.narrow_at(0, start, 3).ty().to_string(), "f32[3, 8]");
    /// x.narrow_at(0, start, (end - start).to_dim()).named("between");
    /// # })?; Ok::<(), rillgraph::Error>(())
    /// ```
    #[doc(alias = "dynamic_slice")]
    #[track_caller]
    pub fn narrow_at(self, axis: isize, start: Self, length: impl Into<Dim>) -> Self {
        const NAME: &str = "narrow_at";

        let length = length.into();
        self.compose(NAME, &[start], |ty| {
            let axis = dense_axis(ty, axis, SLICE_HINT)?;
            let is_per_row = start.ty().require_integer()?.rank() > 0;
            let fits = !is_per_row || (start.ty().rank() == 1 && axis > 0);
            ensure!(fits, Type, "the start must be a scalar, or one for each row if the axis is not the first");
            self.require_known(std::slice::from_ref(&length));
            // This refuses a length beyond that of the axis, and the lookup refuses a start that leaves too little of
            // it.
            let offsets = self.indices_along(axis as isize).narrow(0, 0, length);
            // Test the sign first, because the cast turns a `u64` of 2^63 or more into a negative number.
            let is_from_end = start.less(0.0);
            let start = start.cast(DType::I64);
            let start = is_from_end.select(start + self.size_of_axis(axis), start);
            Ok(match is_per_row {
                true => self.pick_along(axis, start.paired_with(&ty.shape()[..1], NAME)?.unsqueeze(1) + offsets),
                false => self.gather_within_rows(axis, start + offsets),
            })
        })
    }

    /// Repeats `axis`, which must exist, as a whole or each of its elements in turn.
    #[track_caller]
    pub(crate) fn repeated(self, axis: usize, times: &Dim, each_in_turn: bool) -> Self {
        if times.is_one() {
            return self;
        }
        let ty = self.ty();
        let new = axis + usize::from(each_in_turn);
        let mut shape = ty.shape().to_vec();
        shape.insert(new, times.clone());
        let copies = self.unsqueeze(new as isize).stretch(&shape, self, "repeat");
        copies.reshaped(ty.with_dim(axis, times.clone() * &ty.shape()[axis]).shape())
    }
}

//! The ragged axis of the positions that are kept, and moving values between it and their padded shapes.

use super::layout::{Factor, Grid, Layout};
use crate::erased::IteratorExt;
use crate::ir::ops::{Measure, Sizing, Slice, Take, Transpose};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

/// What the padded positions of a value are given.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Padding {
    Zeros,
    /// Copies of a token of the same sequence, for a reader that ignores them. Zeros could make it divide by zero, and
    /// a weight of zero does not cancel a NaN.
    Copies,
}

pub(super) struct Tokens<'g> {
    pub(super) grid: Grid,
    /// Where the mask is nonzero, as `bool[batch, time]`.
    pub(super) is_real: Var<'g>,
    /// Whether some sequences may keep their padded positions too.
    pub(super) may_keep_padding: bool,
    /// The time step that each token has in the padded batch, as `i64[batch/tokens]`.
    pub(super) steps: Var<'g>,
    /// For each position, the last token of its sequence that is not after it, or else the first.
    slots: Var<'g>,
    /// The token of each real position, and -1 for the others.
    real_slots: Var<'g>,
}

impl<'g> Tokens<'g> {
    /// Keeps the real positions, and all those of the sequences for which the `bool[batch]` `is_whole` is true.
    pub(super) fn new(grid: &Grid, is_real: Var<'g>, is_whole: Option<Var<'g>>) -> Self {
        let is_kept = is_whole.map_or(is_real, |is_whole| is_real | is_whole.unsqueeze(1));
        let counts = is_kept.cast(DType::I64);
        let size = is_real.guard().fresh_size("tokens", Some(grid.batch.clone()));
        let ranks = counts.sum_axis(1).apply(Sizing { measure: Measure::Sequences, size });
        // A stable sort puts the kept positions first, in their order.
        let steps = take((!is_kept).cast(DType::I64).argsort(1), [0, 1], ranks);
        let slots = (counts.cumsum(1) - 1.0).maximum(0.0);
        let real_slots = is_real.select(slots, -1.0);
        Self { grid: grid.clone(), is_real, may_keep_padding: is_whole.is_some(), steps, slots, real_slots }
    }

    /// The ragged axis.
    pub(super) fn level(&self) -> Dim {
        self.steps.dim(0)
    }

    /// The shape of a value without its padding: the tokens, and then what is left of its axes.
    pub(super) fn shape(&self, layout: &Layout, padded: &[Dim]) -> Vec<Dim> {
        [self.level()].into_iter().chain(self.grid.token_axes(layout, padded).into_iter().flatten()).collect_dyn()
    }

    /// The factors of a shape, and the order that puts those of the batch and time first.
    fn split(&self, layout: &Layout, shape: &[Dim]) -> (Vec<Dim>, Transpose) {
        let factors = self.grid.factors(layout, shape).expect("a layout fits the shape that it was found for");
        let all = || 0..factors.len();
        let with_place = |place: Option<usize>| all().filter(|&it| factors[it].place == place).collect_dyn::<Vec<_>>();
        let order = [Some(0), Some(1), None].map(with_place).concat();
        (factors.into_iter().map(|Factor { size, .. }| size).collect_dyn(), Transpose { order })
    }

    /// A row of a padded value for each token. If the layout lacks the batch or time, tokens share rows.
    pub(super) fn unpad(&self, padded: Var<'g>, layout: &Layout) -> Var<'g> {
        if padded.guard().has_failed() {
            return padded;
        }
        let ty = padded.ty();
        let (factors, Transpose { order }) = self.split(layout, ty.shape());
        let table = padded.reshaped(&factors).permuted(order);
        let rows = match (&layout.batch, &layout.time) {
            (Some(_), Some(_)) => take(table, [0, 1], self.steps),
            (None, _) => table.gather(self.steps),
            (Some(_), None) => table.sequence_expand_as(self.steps),
        };
        rows.reshaped(&self.shape(layout, ty.shape()))
    }

    /// Gives a ragged value its padded shape, for which `layout` is complete.
    pub(super) fn pad(&self, rows: Var<'g>, layout: &Layout, shape: &[Dim], padding: Padding) -> Var<'g> {
        let padded = take(rows, [1, 0], if padding == Padding::Zeros { self.real_slots } else { self.slots });
        if padded.ty().shape() == shape && self.grid.leading(shape).as_ref() == Some(layout) {
            return padded;
        }
        let (factors, order) = self.split(layout, shape);
        let ordered: Vec<_> = order.order.iter().map(|&factor| factors[factor].clone()).collect_dyn();
        padded.reshaped(&ordered).permuted(order.inverse().order).reshaped(shape)
    }

    /// A slice along time of the padded form `[batch, time, ..]` of a ragged value, without making all of that.
    pub(super) fn slice(&self, rows: Var<'g>, slice: &Slice) -> Var<'g> {
        take(rows, [1, 0], self.slots.apply(slice.clone()))
    }
}

/// Indexes within each sequence. A position that is out of range gives zeros.
pub(super) fn take<'g>(source: Var<'g>, depths: [usize; 2], positions: Var<'g>) -> Var<'g> {
    source.apply_with(Take { depths, is_checked: false }, positions)
}

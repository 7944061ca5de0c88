//! The share of a kernel call that one thread computes.

use std::ops::Range;

/// One of the parts that a kernel call is split into. Each kernel decides what it divides, such as rows or heads.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part {
    pub(super) index: usize,
    /// How many parts the call has.
    pub(super) count: usize,
    /// Where this part starts and ends, as fractions of the call's work.
    pub(super) start: f64,
    pub(super) end: f64,
}

impl Part {
    /// The only part of a call that is not split.
    pub(super) const WHOLE: Part = Part { index: 0, count: 1, start: 0.0, end: 1.0 };

    /// One of `count` parts of equal size.
    pub(super) fn even(index: usize, count: usize) -> Self {
        Self { index, count, start: index as f64 / count as f64, end: (index + 1) as f64 / count as f64 }
    }

    /// This part's share of `0..len`, with its ends at multiples of `multiple` or at `len`.
    ///
    /// The shares of a call's parts never overlap, and together they cover the range.
    #[inline]
    pub(super) fn share_of(self, len: usize, multiple: usize) -> Range<usize> {
        if self.count == 1 {
            return 0..len;
        }
        let boundary = |fraction: f64| {
            let nearest = (fraction * len as f64 / multiple as f64 + 0.5) as usize * multiple;
            if fraction == 1.0 { len } else { len.min(nearest) }
        };
        boundary(self.start)..boundary(self.end)
    }
}

/// Cuts `0..` into blocks of `len`, and gives the index of each block that `range` reaches with its part of that block.
pub(super) fn cut_at_multiples(range: Range<usize>, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let Range { start, end } = range;
    let indices = if start >= end { 0..0 } else { start / len..end.div_ceil(len) };
    indices.map(move |index| (index, start.saturating_sub(index * len)..len.min(end - index * len)))
}

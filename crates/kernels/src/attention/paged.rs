//! Attention to keys and values that are cached in pages.
//!
//! A page holds them as prepacked right operands of the matmul kernel, which reads them in place. Each score and each
//! result is then the same chain of multiply-adds as in [`Head::forward`](super::Head::forward), and has the same bits.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::{Scratch, Undefined, softmax_row};
use crate::lanewise::halves::to_f16;
use crate::lanewise::widen_f16;
use crate::matmul::{self, COLUMN_MULTIPLE, PackedRows, Prefetch, ROW_MULTIPLE, packed_width, panel_width_of};
use crate::{AlignedBytes, Isa, View, elements, elements_mut};

/// The number of steps in a page.
pub const PAGE_STEPS: usize = COLUMN_MULTIPLE;
/// The most rows whose weights exist at a time.
const BLOCK_ROWS: usize = 8 * ROW_MULTIPLE;

/// What a page holds. For each head in turn, that is the transpose of its keys, and then its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageLayout {
    /// The number of heads of keys, and of values.
    pub heads: usize,
    /// The number of elements in a head's key.
    pub key_width: usize,
    /// The number of elements in a head's value.
    pub value_width: usize,
    /// Whether the elements are rounded to `f16`.
    pub is_f16: bool,
}

impl PageLayout {
    /// The size of a page.
    pub fn bytes(self) -> usize {
        self.heads * self.head_len() * self.element_size()
    }

    fn element_size(self) -> usize {
        if self.is_f16 { size_of::<u16>() } else { size_of::<f32>() }
    }

    fn head_len(self) -> usize {
        PAGE_STEPS * (self.key_width + packed_width(self.value_width))
    }

    /// The elements of a page that are one head's keys.
    fn keys(self, head: usize) -> Range<usize> {
        head * self.head_len()..head * self.head_len() + PAGE_STEPS * self.key_width
    }

    fn values(self, head: usize) -> Range<usize> {
        self.keys(head).end..(head + 1) * self.head_len()
    }

    /// Writes some steps of a page. `keys` and `values` begin with a row for each, in which the heads follow each other.
    ///
    /// # Panics
    /// If a slice is too short.
    pub fn write(self, isa: Isa, page: &mut [u8], steps: Range<usize>, keys: &[f32], values: &[f32]) {
        assert!(steps.end <= PAGE_STEPS, "the steps overrun the page");
        match self.is_f16 {
            true => self.write_as(isa, elements_mut(page), steps, [keys, values], to_f16),
            false => self.write_as(isa, elements_mut(page), steps, [keys, values], |element| element),
        }
    }

    fn write_as<T>(
        self,
        isa: Isa,
        page: &mut [T],
        steps: Range<usize>,
        [keys, values]: [&[f32]; 2],
        convert: impl Fn(f32) -> T,
    ) {
        let Self { heads, key_width, value_width, .. } = self;
        let panel_width = panel_width_of(isa);
        for head in 0..heads {
            for (row, step) in steps.clone().enumerate() {
                let key = &keys[(row * heads + head) * key_width..][..key_width];
                let panel = &mut page[self.keys(head)][step / panel_width * panel_width * key_width..];
                for (line, &element) in panel.chunks_exact_mut(panel_width).zip(key) {
                    line[step % panel_width] = convert(element);
                }

                let value = &values[(row * heads + head) * value_width..][..value_width];
                let panels = page[self.values(head)].chunks_mut(panel_width * PAGE_STEPS);
                for (panel, part) in panels.zip(value.chunks(panel_width)) {
                    let line = &mut panel[step * part.len().next_multiple_of(isa.lanes())..];
                    line.iter_mut().zip(part).for_each(|(stored, &element)| *stored = convert(element));
                }
            }
        }
    }

    /// A part of a page as floats. Halves are widened into `scratch`.
    fn floats<'a>(self, isa: Isa, part: &'a [u8], scratch: &'a mut AlignedBytes) -> &'a [f32] {
        if !self.is_f16 {
            return elements(part);
        }
        let floats = scratch.floats(part.len() / size_of::<u16>());
        widen_f16(isa, elements(part), floats);
        floats
    }
}

/// The new queries of one sequence, for the *group* of heads that share one head of keys.
///
/// Their *rows* are numbered query by query, and within a query head by head.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    /// A row for each query, in which the heads of the group follow each other.
    pub q: View<'a>,
    /// The number of heads in the group.
    pub heads: usize,
    /// The head of keys that they share.
    pub key_head: usize,
    /// What the pages hold.
    pub layout: PageLayout,
    /// Gives the page with an index. It is asked only for those with a key that some query sees.
    pub page: &'a dyn Fn(usize) -> &'a [u8],
    /// Which keys each query sees.
    pub visibility: Visibility,
    /// The factor that `q·kᵀ` is multiplied by.
    pub scale: f32,
    /// Gives what is added to the scaled scores of a query and a head of the group, from the first key on.
    pub mask: Option<&'a dyn Fn(usize, usize) -> &'a [f32]>,
}

/// Which keys each new query of a sequence sees.
#[derive(Clone, Copy, Debug)]
pub enum Visibility {
    /// Each query sees this many.
    All(usize),
    /// A query sees its own key, and those before it.
    Causal {
        /// The position of the first query.
        first: usize,
        /// The most keys that a query sees.
        window: usize,
    },
}

impl Visibility {
    /// The keys that a query sees. Neither end of the range decreases from one query to the next.
    #[inline]
    pub fn keys(self, query: usize) -> Range<usize> {
        match self {
            Self::All(count) => 0..count,
            Self::Causal { first, window } => (first + query + 1).saturating_sub(window)..first + query + 1,
        }
    }
}

impl Group<'_> {
    /// Computes some rows of the result. `y` is laid out like the queries.
    ///
    /// # Panics
    /// If the shapes disagree, or `y` is not writable.
    pub fn attend(
        self,
        isa: Isa,
        rows: Range<usize>,
        y: View<'_>,
        scratch: &mut Scratch,
        matmul_scratch: &mut matmul::Scratch,
    ) {
        for first in rows.clone().step_by(BLOCK_ROWS) {
            self.attend_block(isa, first..rows.end.min(first + BLOCK_ROWS), y, scratch, matmul_scratch);
        }
    }

    fn attend_block(
        self,
        isa: Isa,
        rows: Range<usize>,
        y: View<'_>,
        scratch: &mut Scratch,
        matmul_scratch: &mut matmul::Scratch,
    ) {
        let Self { layout, key_head, .. } = self;
        let PageLayout { key_width, value_width, .. } = layout;
        let Scratch { weights, queries, results, widened, .. } = scratch;
        let count = rows.len();
        let first_page = self.visibility.keys(rows.start / self.heads).start / PAGE_STEPS;
        let keys = first_page * PAGE_STEPS..self.visibility.keys((rows.end - 1) / self.heads).end;
        let page_count = keys.len().div_ceil(PAGE_STEPS);
        // The keys of a page, counted from the block's first.
        let keys_of = |page: usize| page * PAGE_STEPS..keys.len().min((page + 1) * PAGE_STEPS);
        // The keys of all pages are read first, and then their values. Each such part is prefetched during the one before.
        let part = |index: usize| {
            let elements = if index < page_count { layout.keys(key_head) } else { layout.values(key_head) };
            let size = layout.element_size();
            &(self.page)(first_page + index % page_count)[elements.start * size..elements.end * size]
        };
        let mut multiply = |index: usize, depth: usize, a: View<'_>, c: View<'_>, accumulate: bool| {
            let prefetch = match index + 1 < 2 * page_count {
                true => {
                    Prefetch::Other { address: part(index + 1).as_ptr().addr(), element_size: layout.element_size() }
                }
                false => Prefetch::Nothing,
            };
            let data = layout.floats(isa, part(index), widened);
            PackedRows { data, depth, prefetch }.multiply(isa, a, c, accumulate, matmul_scratch);
        };

        let q = View::new_mut(queries.floats(count * key_width), [count, key_width]);
        for (index, row) in rows.clone().enumerate() {
            q.rows(index..index + 1).copy_from(self.row_of(self.q, row, key_width));
        }
        // An odd number of cache lines keeps the rows in different sets of the cache.
        let stride = keys.len().next_multiple_of(PAGE_STEPS) + packed_width(1);
        let weights = weights.floats(count * stride);
        for page in 0..page_count {
            // The keys are packed in whole panels. The scores of those that are not written yet are ignored.
            let own = keys_of(page).start..keys_of(page).end.next_multiple_of(panel_width_of(isa));
            multiply(page, key_width, q, View::new_mut(weights, [count, stride]).cols(own), false);
        }
        isa.dispatch(Softmax { group: self, rows: rows.clone(), keys: keys.clone(), scores: weights, stride });

        let results = results.floats(count * value_width);
        results.fill(0.0);
        let results = View::new_mut(results, [count, value_width]);
        for page in 0..page_count {
            multiply(
                page_count + page,
                PAGE_STEPS,
                View::new(weights, [count, stride]).cols(keys_of(page)),
                results,
                true,
            );
        }
        for (index, row) in rows.enumerate() {
            self.row_of(y, row, value_width).copy_from(results.rows(index..index + 1));
        }
    }

    /// One row of the group in its queries or its result, whose heads have this width.
    fn row_of(self, matrix: View<'_>, row: usize, width: usize) -> View<'_> {
        let (query, head) = (row / self.heads, row % self.heads);
        matrix.rows(query..query + 1).cols(head * width..(head + 1) * width)
    }
}

/// Turns the scores of some rows and keys into attention weights in place.
struct Softmax<'a, 'g> {
    group: Group<'g>,
    rows: Range<usize>,
    keys: Range<usize>,
    scores: &'a mut [f32],
    stride: usize,
}

impl WithSimd for Softmax<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Softmax { group: Group { heads, visibility, scale, mask, .. }, rows, keys, scores, stride } = self;
        for (row, scores) in rows.zip(scores.chunks_exact_mut(stride)) {
            let own = visibility.keys(row / heads);
            let scores = &mut scores[..packed_width(keys.len())];
            let (before, rest) = scores.split_at_mut(own.start - keys.start);
            let (visible, after) = rest.split_at_mut(own.len());
            before.fill(f32::NEG_INFINITY);
            after.fill(f32::NEG_INFINITY);
            match mask {
                Some(mask) => {
                    let terms = &mask(row / heads, row % heads)[own];
                    visible.iter_mut().zip(terms).for_each(|(score, term)| *score = *score * scale + term);
                }
                None => visible.iter_mut().for_each(|score| *score *= scale),
            }
            softmax_row(s, scores, Undefined::default());
        }
    }
}

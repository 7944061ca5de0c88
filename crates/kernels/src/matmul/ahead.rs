//! Fetching memory for later work while a product keeps the core busy.
//!
//! What surrounds a product mostly waits for memory: packing, epilogues, and regions on rows that
//! lie too far apart for the hardware to predict. Tiles leave the memory system idle, so they work
//! off a queue of what is about to be needed, a few lines at a time.

use crate::View;
use crate::lanes::{LINE, prefetch_far};

/// More would push the product's own operands out of L2.
const MAX_BYTES: usize = 192 << 10;
const MAX_SPANS: usize = 1024;

/// Rows of `len` bytes that lie `stride` apart. Addresses are only ever prefetched, which is safe
/// whatever they point to.
#[derive(Clone, Copy, Default)]
struct Span {
    start: usize,
    len: usize,
    stride: usize,
    rows: usize,
}

/// A queue of memory that will soon be used. It is a hint, and drops what it has no room for.
pub struct PrefetchQueue {
    spans: Vec<Span>,
    /// The first span that has rows left.
    next: usize,
    /// What is left of the row being fetched.
    row: std::ops::Range<usize>,
    queued_bytes: usize,
}

impl Default for PrefetchQueue {
    fn default() -> Self {
        Self { spans: Vec::with_capacity(MAX_SPANS), next: 0, row: 0..0, queued_bytes: 0 }
    }
}

impl PrefetchQueue {
    /// Forgets what has not been fetched.
    #[inline]
    pub fn clear(&mut self) {
        self.spans.clear();
        (self.next, self.row, self.queued_bytes) = (0, 0..0, 0);
    }

    /// Adds the elements of a view, unless its rows are picked or repeated.
    #[inline]
    pub fn push(&mut self, view: View<'_>) {
        let (len, stride) = (view.cols * view.kind.size(), view.stride);
        if view.picks.is_none() && stride > 0 {
            self.push_span(Span { start: view.base.addr(), len, stride, rows: view.rows });
        }
    }

    /// Adds some floats.
    #[inline]
    pub(super) fn push_floats(&mut self, floats: &[f32]) {
        self.push_bytes(floats.as_ptr().addr(), size_of_val(floats).min(MAX_BYTES));
    }

    /// Adds `len` bytes from an address.
    #[inline]
    pub fn push_bytes(&mut self, start: usize, len: usize) {
        self.push_span(Span { start, len, stride: 0, rows: 1 });
    }

    #[inline]
    fn push_span(&mut self, span: Span) {
        let bytes = span.len * span.rows;
        if bytes > 0 && self.queued_bytes < MAX_BYTES && self.spans.len() < MAX_SPANS {
            self.queued_bytes += bytes;
            self.spans.push(span);
        }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// Asks for about this many lines.
    #[inline(always)]
    pub(super) fn fetch(&mut self, lines: usize) {
        let mut budget = lines * LINE;
        while budget > 0 {
            if self.row.is_empty() {
                let Some(span) = self.spans.get_mut(self.next) else { return self.clear() };
                self.row = span.start & !(LINE - 1)..(span.start + span.len).next_multiple_of(LINE);
                (span.start, span.rows) = (span.start + span.stride, span.rows - 1);
                self.next += usize::from(span.rows == 0);
            }
            let end = self.row.end.min(self.row.start + budget);
            budget -= end - self.row.start;
            while self.row.start < end {
                prefetch_far(self.row.start);
                self.row.start += LINE;
            }
        }
    }
}

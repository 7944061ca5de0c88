//! Prefetching memory for later work while a matmul keeps the core busy.
//!
//! The work around a matmul is mostly bound by memory latency: packing, epilogues, and regions on
//! rows that lie too far apart for the hardware prefetcher. The microkernel leaves the memory system
//! idle, so it prefetches from a queue of what will be needed next, a few cache lines at a time.

use std::ops::Range;

use crate::View;
use crate::simd::{CACHE_LINE, prefetch_l2};

/// The capacity of the queue. Prefetching more would evict the matmul's own operands from L2.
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

/// A queue of memory that will soon be used. It is only a hint, so it ignores additions when it is full.
pub struct PrefetchQueue {
    spans: Vec<Span>,
    /// The index of the first span that has rows left.
    next_span: usize,
    /// The addresses in the current row that have not been prefetched yet.
    current_row: Range<usize>,
    queued_bytes: usize,
}

impl Default for PrefetchQueue {
    fn default() -> Self {
        Self { spans: Vec::with_capacity(MAX_SPANS), next_span: 0, current_row: 0..0, queued_bytes: 0 }
    }
}

impl PrefetchQueue {
    /// Discards everything that has not been prefetched yet.
    #[inline]
    pub fn clear(&mut self) {
        self.spans.clear();
        self.next_span = 0;
        self.current_row = 0..0;
        self.queued_bytes = 0;
    }

    /// Queues the elements of a view, unless its rows are indexed or broadcast.
    #[inline]
    pub fn push(&mut self, view: View<'_>) {
        if view.row_indices.is_none() && view.stride > 0 {
            let len = view.cols * view.kind.size();
            // Adjacent rows are one long row, since narrow ones would each cost as much as a whole cache line.
            let (len, rows) = if len == view.stride { (len * view.rows, 1) } else { (len, view.rows) };
            self.push_span(Span { start: view.base.addr(), len, stride: view.stride, rows });
        }
    }

    /// Queues a slice, or its start if it is larger than the queue.
    #[inline]
    pub(super) fn push_floats(&mut self, floats: &[f32]) {
        self.push_bytes(floats.as_ptr().addr(), size_of_val(floats).min(MAX_BYTES));
    }

    /// Queues `len` bytes at the address `start`.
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

    /// Issues prefetches for up to `lines` cache lines from the front of the queue.
    ///
    /// It is inlined because a call would make the microkernel spill its sums.
    #[inline(always)]
    pub(super) fn issue(&mut self, lines: usize) {
        let mut budget = lines * CACHE_LINE;
        while budget > 0 {
            if self.current_row.is_empty() {
                let Some(span) = self.spans.get_mut(self.next_span) else { return self.clear() };
                self.current_row = span.start & !(CACHE_LINE - 1)..(span.start + span.len).next_multiple_of(CACHE_LINE);
                span.start += span.stride;
                span.rows -= 1;
                self.next_span += usize::from(span.rows == 0);
            }
            let end = self.current_row.end.min(self.current_row.start + budget);
            budget -= end - self.current_row.start;
            while self.current_row.start < end {
                prefetch_l2(self.current_row.start);
                self.current_row.start += CACHE_LINE;
            }
        }
    }
}

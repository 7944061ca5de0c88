//! The keys and values that streams keep between runs.
//!
//! A run writes past the committed length of a cache, and the length moves only once the run has succeeded. Copies of a
//! cache share their pages, and one that is about to append to a shared page copies it first.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rillgraph_kernels::attention::paged::{PAGE_STEPS, PageLayout};
use rillgraph_kernels::{AlignedBytes, Isa};

use super::budget::{Charge, SharedBudget};
use super::part::cut_at_multiples;
use crate::error::{Result, error};

struct Page {
    bytes: UnsafeCell<AlignedBytes>,
    _charge: Charge,
}

// SAFETY: only `PagedCache::append` writes a page. It checks that no other cache has the page, and its caller guarantees
// that nothing else uses this cache meanwhile.
unsafe impl Sync for Page {}

impl Page {
    fn new(len: usize, budget: &Arc<SharedBudget>) -> Result<Self> {
        let charge = budget.charge(len)?;
        let bytes =
            AlignedBytes::try_zeroed(len).ok_or_else(|| error!(Memory, "cannot allocate a page of {len} bytes"))?;
        Ok(Self { bytes: UnsafeCell::new(bytes), _charge: charge })
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: whoever calls `PagedCache::append` guarantees that no such reference exists meanwhile.
        unsafe { &*self.bytes.get() }
    }
}

/// The keys and values of one attention op for one sequence.
#[derive(Clone)]
pub(crate) struct PagedCache {
    layout: PageLayout,
    /// The most keys that a query sees.
    window: usize,
    /// The number of steps that have been committed.
    len: usize,
    /// How many pages have been dropped from the front, because the window had passed them.
    dropped_pages: usize,
    pages: VecDeque<Arc<Page>>,
}

impl PagedCache {
    pub(crate) fn new(layout: PageLayout, window: Option<usize>) -> Self {
        Self { layout, window: window.unwrap_or(usize::MAX), len: 0, dropped_pages: 0, pages: VecDeque::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn layout(&self) -> PageLayout {
        self.layout
    }

    pub(super) fn window(&self) -> usize {
        self.window
    }

    /// A page by its index in the whole sequence.
    pub(super) fn page(&self, index: usize) -> &[u8] {
        self.pages[index - self.dropped_pages].bytes()
    }

    /// Makes room for new steps, in pages that no other cache has.
    pub(crate) fn reserve(&mut self, steps: usize, budget: &Arc<SharedBudget>) -> Result<()> {
        if steps == 0 {
            return Ok(());
        }
        if let Some(partial) = self.pages.get_mut(self.len / PAGE_STEPS - self.dropped_pages)
            && Arc::get_mut(partial).is_none()
        {
            let mut copy = Page::new(self.layout.bytes(), budget)?;
            copy.bytes.get_mut().copy_from_slice(partial.bytes());
            *partial = Arc::new(copy);
        }
        while (self.dropped_pages + self.pages.len()) * PAGE_STEPS < self.len + steps {
            self.pages.push_back(Arc::new(Page::new(self.layout.bytes(), budget)?));
        }
        Ok(())
    }

    /// Writes new steps, for which room has been [reserved](Self::reserve). Each has a row in `keys` and in `values`.
    ///
    /// # Safety
    /// Nothing else may use this cache meanwhile, or hold one of its [pages](Self::page).
    pub(super) unsafe fn append(&self, isa: Isa, rows: Range<usize>, keys: &[f32], values: &[f32]) {
        let PageLayout { heads, key_width, value_width, .. } = self.layout;
        let mut row = rows.start;
        for (index, steps) in cut_at_multiples(self.len..self.len + rows.len(), PAGE_STEPS) {
            let page = &self.pages[index - self.dropped_pages];
            assert!(Arc::strong_count(page) == 1, "another cache has the page");
            // SAFETY: only this cache has the page, and the caller guarantees that nothing else uses the cache.
            let bytes = unsafe { &mut *page.bytes.get() };
            let (keys, values) = (&keys[row * heads * key_width..], &values[row * heads * value_width..]);
            row += steps.len();
            self.layout.write(isa, bytes, steps, keys, values);
        }
    }

    /// Reserves, writes and commits steps outside a run.
    pub(crate) fn extend(
        &mut self,
        isa: Isa,
        steps: usize,
        [keys, values]: [&[f32]; 2],
        budget: &Arc<SharedBudget>,
    ) -> Result<()> {
        self.reserve(steps, budget)?;
        // SAFETY: the cache is borrowed exclusively.
        unsafe { self.append(isa, 0..steps, keys, values) };
        self.commit(steps);
        Ok(())
    }

    /// Keeps the steps that have been appended, and drops the pages that the window had passed before the first of them.
    pub(crate) fn commit(&mut self, steps: usize) {
        if steps > 0 {
            let passed_pages = (self.len + 1).saturating_sub(self.window) / PAGE_STEPS;
            self.pages.drain(..passed_pages - self.dropped_pages);
            self.dropped_pages = passed_pages;
            self.len += steps;
        }
    }

    /// The least length that it can go back to, since the next step must find all the keys of its window.
    pub(crate) fn least_len(&self) -> usize {
        if self.dropped_pages == 0 { 0 } else { self.dropped_pages * PAGE_STEPS + self.window - 1 }
    }

    /// Goes back to a length that is no less than the [least](Self::least_len), and frees all pages beyond it.
    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = len;
        self.pages.truncate(len.div_ceil(PAGE_STEPS) - self.dropped_pages);
    }
}

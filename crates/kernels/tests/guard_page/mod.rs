//! An allocator that puts a guard page directly after every block, so a kernel that overruns a buffer crashes.

#![cfg(unix)]

use std::alloc::{GlobalAlloc, Layout};

/// A multiple of the page size of every system.
const PAGE: usize = 1 << 16;

struct GuardPageAllocator;

#[global_allocator]
static ALLOCATOR: GuardPageAllocator = GuardPageAllocator;

/// The size in bytes of a block, and of the whole pages that hold it.
fn sizes(layout: Layout) -> (usize, usize) {
    let len = layout.pad_to_align().size();
    (len, len.next_multiple_of(PAGE))
}

// SAFETY: each block is in a mapping of its own. It is aligned, as the mapping's end and its padded size are.
unsafe impl GlobalAlloc for GuardPageAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (len, pages) = sizes(layout);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the mapping is new, and has those pages.
        unsafe {
            let start = libc::mmap(std::ptr::null_mut(), pages + PAGE, libc::PROT_NONE, flags, -1, 0);
            if start == libc::MAP_FAILED || libc::mprotect(start, pages, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                return std::ptr::null_mut();
            }
            start.cast::<u8>().add(pages - len)
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let (len, pages) = sizes(layout);
        // SAFETY: this is the mapping that `alloc` made for the block.
        unsafe { libc::munmap(block.sub(pages - len).cast(), pages + PAGE) };
    }

    /// Newly mapped pages are already zero.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `alloc` has the same requirements as this method.
        unsafe { self.alloc(layout) }
    }
}

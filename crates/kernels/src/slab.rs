//! Memory in huge pages, for weights that are each too small to have one.
//!
//! Decoding reads every weight once for each token, and with ordinary pages about a tenth of that time goes to translating
//! addresses. So such weights are cut from shared *slabs*.

use std::sync::{Arc, Mutex, PoisonError, Weak};

pub(crate) const HUGE_PAGE: usize = 2 << 20;
const SLAB_BYTES: usize = 32 * HUGE_PAGE;
/// A multiple of the size of an ordinary page on every CPU.
const PAGE_MULTIPLE: usize = 64 << 10;

/// The slab that pieces are being cut from, and the address at which its free part begins.
static CURRENT: Mutex<(Weak<Slab>, usize)> = Mutex::new((Weak::new(), 0));

/// A mapping of [`SLAB_BYTES`] zeros, which cost no memory until they are written.
struct Slab {
    address: usize,
}

impl Slab {
    fn new() -> Option<Self> {
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: this asks for a new mapping, anywhere.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), SLAB_BYTES, protection, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return None;
        }
        // SAFETY: the range is that mapping, and this advice changes no contents. A refusal does no harm.
        unsafe { libc::madvise(start, SLAB_BYTES, libc::MADV_HUGEPAGE) };
        Some(Self { address: start.expose_provenance() })
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: each piece keeps its slab alive, so none is left.
        unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(self.address), SLAB_BYTES) };
        // The weak reference would keep a few bytes, which leak checkers report. Waiting for the lock could deadlock, since
        // `Piece::new` may drop a slab while it holds the lock; it then replaces the reference itself.
        if let Ok(mut current) = CURRENT.try_lock()
            && current.0.strong_count() == 0
        {
            current.0 = Weak::new();
        }
    }
}

/// Bytes of a slab that belong to no one else. They start as zeros, at a multiple of 64.
pub(crate) struct Piece {
    _slab: Arc<Slab>,
    address: usize,
    len: usize,
}

impl Piece {
    /// A new piece, unless `len` is too small to matter, or large enough for huge pages of its own.
    pub(crate) fn new(len: usize) -> Option<Self> {
        if !(PAGE_MULTIPLE..2 * HUGE_PAGE).contains(&len) {
            return None;
        }
        let (current, free) = &mut *CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let slab = match current.upgrade().filter(|slab| *free + len <= slab.address + SLAB_BYTES) {
            Some(slab) => slab,
            None => {
                let slab = Arc::new(Slab::new()?);
                (*current, *free) = (Arc::downgrade(&slab), slab.address.next_multiple_of(HUGE_PAGE));
                slab
            }
        };
        let address = *free;
        *free += len.next_multiple_of(crate::AlignedBytes::ALIGN);
        Some(Self { _slab: slab, address, len })
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the slab is alive and initialised, and only this piece has these bytes.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), self.len) }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and the piece is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.address), self.len) }
    }
}

/// Gives its memory back at once, since other pieces may keep the slab for much longer.
impl Drop for Piece {
    fn drop(&mut self) {
        let start = self.address.next_multiple_of(PAGE_MULTIPLE);
        let len = (self.address + self.len).saturating_sub(start) / PAGE_MULTIPLE * PAGE_MULTIPLE;
        // SAFETY: the range is inside this piece, which is never read again.
        unsafe { libc::madvise(std::ptr::with_exposed_provenance_mut(start), len, libc::MADV_DONTNEED) };
    }
}

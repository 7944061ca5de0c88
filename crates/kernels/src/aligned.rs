//! A byte buffer that is aligned to a cache line.

use std::ops::{Deref, DerefMut};

use crate::slab::Piece;

/// A zero-initialised byte buffer aligned to 64 bytes, so that no vector load straddles two cache lines.
///
/// It over-allocates a plain vector because the system allocator hands out untouched zero pages
/// only at ordinary alignments: capacity that is never touched then costs no physical memory.
#[derive(Default)]
pub struct AlignedBytes {
    words: Vec<u64>,
    start: usize,
    len: usize,
    /// If present, this has the bytes in place of `words`.
    piece: Option<Box<Piece>>,
}

impl AlignedBytes {
    /// The alignment of the first byte of a buffer that is not empty.
    pub const ALIGN: usize = 64;

    /// Allocates `len` zero bytes, or returns `None` if the system refuses.
    pub fn try_zeroed(len: usize) -> Option<Self> {
        let bytes = Self::try_zeroed_in_small_pages(len)?;
        #[cfg(target_os = "linux")]
        ask_for_huge_pages(&bytes.words);
        Some(bytes)
    }

    /// Likewise, for memory that is written in scattered pieces, and should cost only as much as has been written.
    pub fn try_zeroed_in_small_pages(len: usize) -> Option<Self> {
        let count = len.checked_add(Self::ALIGN)?.div_ceil(size_of::<u64>());
        let words: Vec<u64> = bytemuck::allocation::try_zeroed_vec(count).ok()?;
        let start = words.as_ptr().addr().wrapping_neg() % Self::ALIGN;
        Some(Self { words, start, len, piece: None })
    }

    /// Likewise, for a weight that stays as long as its model. It may share huge pages with others.
    pub fn try_zeroed_for_weight(len: usize) -> Option<Self> {
        match Piece::new(len) {
            Some(piece) => Some(Self { len, piece: Some(Box::new(piece)), ..Self::default() }),
            None => Self::try_zeroed(len),
        }
    }

    /// Allocates `len` zero bytes.
    ///
    /// # Panics
    /// If the system refuses.
    pub fn zeroed(len: usize) -> Self {
        Self::try_zeroed(len).unwrap_or_else(|| panic!("cannot allocate {len} bytes"))
    }

    /// Keeps the first `len` bytes, and gives the memory of the others back.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.words.truncate((self.len + Self::ALIGN).div_ceil(size_of::<u64>()));
        self.words.shrink_to_fit();
        self.realign();
    }

    /// Changes the length, and keeps the memory if that shrinks it. Bytes that it gains may have any value.
    ///
    /// Returns `None` if the system refuses the memory.
    pub fn try_resize(&mut self, len: usize) -> Option<()> {
        if let Some(piece) = &self.piece {
            if len > piece.bytes().len() {
                let mut larger = Self::try_zeroed_for_weight(len)?;
                larger[..self.len].copy_from_slice(self);
                *self = larger;
            }
            self.len = len;
            return Some(());
        }
        let count = len.checked_add(Self::ALIGN)?.div_ceil(size_of::<u64>());
        if count > self.words.len() {
            self.words.try_reserve(count - self.words.len()).ok()?;
            self.words.resize(count, 0);
            self.realign();
        }
        self.len = len;
        Some(())
    }

    /// Moves the bytes to an aligned start, after the allocator may have moved the words.
    fn realign(&mut self) {
        let start = self.words.as_ptr().addr().wrapping_neg() % Self::ALIGN;
        if start != self.start && !self.words.is_empty() {
            bytemuck::cast_slice_mut::<_, u8>(&mut self.words).copy_within(self.start..self.start + self.len, start);
            self.start = start;
        }
    }

    /// Returns the first `len` floats, for use as scratch. If the buffer is too small it is replaced
    /// by a larger one, and its contents are lost.
    #[inline]
    pub(crate) fn floats(&mut self, len: usize) -> &mut [f32] {
        let bytes = len * size_of::<f32>();
        if self.len < bytes {
            *self = Self::zeroed(bytes);
        }
        if len == 0 { &mut [] } else { bytemuck::cast_slice_mut(&mut self[..bytes]) }
    }

    /// Like [`floats`](Self::floats), as 32-bit words.
    #[inline]
    pub(crate) fn words(&mut self, len: usize) -> &mut [u32] {
        bytemuck::cast_slice_mut(self.floats(len))
    }
}

/// With ordinary pages, the first write to a large buffer takes several times as long as later ones. That is most of the
/// time of loading a model.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(words: &[u64]) {
    use crate::slab::HUGE_PAGE;

    if size_of_val(words) >= 2 * HUGE_PAGE {
        let before_first = words.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        let len = (size_of_val(words) - before_first) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range is inside the slice, and this advice changes no contents. A refusal does no harm.
        unsafe { libc::madvise(words.as_ptr().byte_add(before_first).cast_mut().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

impl Clone for AlignedBytes {
    fn clone(&self) -> Self {
        let mut copy = Self::zeroed(self.len);
        copy.copy_from_slice(self);
        copy
    }
}

impl Deref for AlignedBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.piece {
            Some(piece) => &piece.bytes()[..self.len],
            None => &bytemuck::cast_slice(&self.words)[self.start..self.start + self.len],
        }
    }
}

impl DerefMut for AlignedBytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.piece {
            Some(piece) => &mut piece.bytes_mut()[..self.len],
            None => &mut bytemuck::cast_slice_mut(&mut self.words)[self.start..self.start + self.len],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::AlignedBytes;

    #[test]
    fn weights_that_share_pages_keep_their_own_bytes() {
        let filled = |byte: u8| {
            let mut bytes = AlignedBytes::try_zeroed_for_weight(60_001 * usize::from(byte)).unwrap();
            assert!(bytes.iter().all(|&byte| byte == 0) && bytes.as_ptr().addr().is_multiple_of(AlignedBytes::ALIGN));
            bytes.fill(byte);
            (byte, bytes)
        };
        // These fill more than one slab.
        let mut all = Vec::from_iter((1..=60).map(filled));
        all.retain(|(byte, _)| byte % 3 > 0);
        for (byte, bytes) in &mut all {
            let len = bytes.len();
            bytes.try_resize(len + usize::from(*byte % 2)).unwrap();
            bytes.truncate(len - 1);
        }
        assert!(all.iter().all(|(byte, bytes)| bytes.len() > 1 && bytes.iter().all(|own| own == byte)));
    }
}

//! The working memory that the slots of a plan are laid out in.

use rillgraph_kernels::AlignedBytes;

use super::raw_buffer::RawBuffer;
use crate::error::{Result, error};

/// Memory that only ever grows, so that runs stop allocating once they have seen their largest batch.
#[derive(Default)]
pub(super) struct Arena(AlignedBytes);

impl Arena {
    /// The first `len` bytes. If the arena has to grow, its contents are lost and earlier addresses dangle.
    #[inline]
    pub(super) fn reserve(&mut self, len: usize) -> Result<RawBuffer> {
        if self.0.len() < len {
            self.grow(len)?;
        }
        Ok(RawBuffer::writable(&mut self.0[..len]))
    }

    /// Leaves room for somewhat larger batches. The system does not commit those pages until they are used.
    #[cold]
    fn grow(&mut self, len: usize) -> Result<()> {
        self.0 = AlignedBytes::default();
        let grown = AlignedBytes::try_zeroed(len.saturating_add(len / 2)).or_else(|| AlignedBytes::try_zeroed(len));
        self.0 = grown.ok_or_else(|| error!(Memory, "cannot allocate {len} bytes of working memory"))?;
        Ok(())
    }
}

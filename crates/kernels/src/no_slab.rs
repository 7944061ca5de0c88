//! Stands in for `slab.rs` where huge pages cannot be asked for.

/// There is no such piece.
pub(crate) enum Piece {}

impl Piece {
    pub(crate) fn new(_len: usize) -> Option<Self> {
        None
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match *self {}
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        match *self {}
    }
}

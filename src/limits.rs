//! How large things may be. Each is far above real use, and `docs/limits.md` lists them all.

/// The axes of a type.
pub(crate) const RANK: usize = 64;
/// The sequence levels of a type.
pub(crate) const LEVELS: usize = 64;
/// The elements that a type may be known to have, which keeps all size arithmetic exact.
pub(crate) const ELEMENTS: u64 = 1 << 48;
/// The terms of a type's count of elements, multiplied out.
pub(crate) const SIZE_TERMS: usize = 1024;
/// The symbols and functions that a type's sizes are written with.
pub(crate) const SIZE_ATOMS: usize = 4096;
/// How deep those nest.
pub(crate) const SIZE_DEPTH: usize = 128;
/// How deep loops and branches nest. A gradient runs each inner one again, so its cost grows steeply with this.
pub(crate) const DEPTH: usize = 16;
/// The nodes of a block.
pub(crate) const NODES: usize = 2_000_000;
/// The characters of an imported node's name that are kept for errors.
pub(crate) const NODE_NAME: usize = 256;

/// The bytes of a record of text.
#[cfg(feature = "formats")]
pub(crate) const TEXT_RECORD: usize = 1 << 26;
/// The columns of a record of text. Each takes far more memory than the two bytes that it may have in the file.
#[cfg(feature = "formats")]
pub(crate) const COLUMNS: usize = 1 << 22;

/// Refuses to unpack `len` bytes from a compressed file of `stored` bytes if that ratio suggests a decompression bomb.
#[cfg(feature = "formats")]
pub(crate) fn require_backed(len: u64, stored: u64) -> crate::Result<()> {
    const ALWAYS: u64 = 1 << 30;
    const GROWTH: u64 = 200;

    let most = stored.saturating_mul(GROWTH).max(ALWAYS);
    crate::error::ensure!(len <= most, Format, "{stored} bytes would unpack to {len}, but the limit is {most}");
    Ok(())
}

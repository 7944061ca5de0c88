//! The framing of Snappy in RecordIO, which is not the standard one.
//!
//! After a mark come blocks: a byte that tells whether it is compressed, its size as a big-endian `u16`,
//! the masked CRC-32C of its contents as a big-endian `u32`, and its data.

use crate::error::{Result, ensure, error};

const MARK: &[u8] = b"snappy\0";
/// The most that a block holds, before it is compressed.
const BLOCK: usize = 1 << 15;

fn checksum(contents: &[u8]) -> [u8; 4] {
    crc32c::crc32c(contents).rotate_right(15).wrapping_add(0xa282_ead8).to_be_bytes()
}

pub(super) fn compress(contents: &[u8]) -> Vec<u8> {
    let mut packed = MARK.to_vec();
    let mut encoder = snap::raw::Encoder::new();
    for block in contents.chunks(BLOCK) {
        let compressed = encoder.compress_vec(block).ok().filter(|data| data.len() < block.len() - block.len() / 8);
        let data = compressed.as_deref().unwrap_or(block);
        packed.push(compressed.is_some().into());
        packed.extend((data.len() as u16).to_be_bytes().into_iter().chain(checksum(block)));
        packed.extend_from_slice(data);
    }
    packed
}

/// Replaces `contents`, as long as `admit` takes their length.
///
/// The blocks' own checksums are not read, since that of the chunk covers them.
pub(super) fn decompress(mut packed: &[u8], contents: &mut Vec<u8>, admit: impl Fn(usize) -> Result<()>) -> Result<()> {
    let damaged = |why: &dyn std::fmt::Display| error!(Format, "a Snappy block is damaged: {why}");
    contents.clear();
    ensure!(packed.starts_with(MARK), Format, "the Snappy data lacks its mark");
    while !packed.is_empty() {
        if let Some(rest) = packed.strip_prefix(MARK) {
            packed = rest;
            continue;
        }
        let Some((&[kind @ (0 | 1), high, low, _, _, _, _], rest)) = packed.split_first_chunk() else {
            return Err(damaged(&"it has no header"));
        };
        let data;
        (data, packed) =
            rest.split_at_checked(u16::from_be_bytes([high, low]).into()).ok_or_else(|| damaged(&"it is cut short"))?;
        if kind == 0 {
            contents.extend_from_slice(data);
            continue;
        }
        let start = contents.len();
        let len = snap::raw::decompress_len(data).map_err(|why| damaged(&why))?;
        admit(start + len.min(2 * BLOCK))?;
        contents.resize(start + len.min(2 * BLOCK), 0);
        snap::raw::Decoder::new().decompress(data, &mut contents[start..]).map_err(|why| damaged(&why))?;
    }
    Ok(())
}

//! The checksum of a `.rill` file.

use std::ops::Range;

use crc32fast::Hasher;

use crate::data::files::safetensors::{File, PREFIX};
use crate::error::{Result, ensure};

pub(super) const KEY: &str = "rillgraph.checksum";

/// It comes first in the header, so its eight digits are always at this place in the file.
const START: usize = PREFIX + r#"{"__metadata__":{"":""#.len() + KEY.len();
pub(super) const DIGITS: Range<usize> = START..START + 8;

/// The CRC-32 of all bytes of a file but the checksum's own.
pub(super) fn of(parts: &[&[u8]]) -> String {
    let mut hasher = hasher_of(parts[0]);
    parts[1..].iter().for_each(|part| hasher.update(part));
    digits(hasher)
}

/// Reads all of a file, and checks it against the checksum in its header.
pub(super) fn verify(file: &mut File<'_>) -> Result<()> {
    const BLOCK_BYTES: usize = 128 << 10;

    let mut hasher = hasher_of(&file.head);
    let mut block = vec![0; BLOCK_BYTES];
    for offset in (file.head.len() as u64..file.contents.len()).step_by(BLOCK_BYTES) {
        let block = &mut block[..(file.contents.len() - offset).min(BLOCK_BYTES as u64) as usize];
        file.contents.read_at(offset, block)?;
        hasher.update(block);
    }
    let matches = file.head.get(DIGITS) == Some(digits(hasher).as_bytes());
    ensure!(matches, Format, "the file is damaged: its checksum does not match");
    Ok(())
}

fn hasher_of(head: &[u8]) -> Hasher {
    let mut hasher = Hasher::new();
    [head.get(..DIGITS.start), head.get(DIGITS.end..)].into_iter().flatten().for_each(|part| hasher.update(part));
    hasher
}

fn digits(hasher: Hasher) -> String {
    format!("{:08x}", hasher.finalize())
}

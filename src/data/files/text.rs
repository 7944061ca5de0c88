//! Text as editors and spreadsheets save it.

use std::io::{self, BufRead, Read};

use super::{Input, unreadable};
use crate::error::{Error, Result, error};
use crate::limits::TEXT_RECORD;

/// The text in UTF-8 if it was in UTF-16, without a byte order mark, and with `\n` at the end of each line.
pub(super) fn plain(input: Input) -> impl Read + Send {
    let decoded =
        encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input.bytes);
    LineEnds { text: decoded, after_return: false }
}

struct LineEnds<R> {
    text: R,
    after_return: bool,
}

impl<R: Read> Read for LineEnds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.text.read(buffer)?;
            let mut kept = 0;
            for index in 0..read {
                let byte = buffer[index];
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from(!(byte == b'\n' && self.after_return));
                self.after_return = byte == b'\r';
            }
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}

/// Adds the next line to `lines`, which may not outgrow a record, and gives its length.
pub(super) fn read_line(text: &mut impl BufRead, lines: &mut Vec<u8>) -> Result<usize> {
    let room = (TEXT_RECORD + 1).saturating_sub(lines.len());
    let len = text.take(room as u64).read_until(b'\n', lines).map_err(unreadable)?;
    if lines.len() > TEXT_RECORD { Err(too_long()) } else { Ok(len) }
}

pub(super) fn too_long() -> Error {
    error!(Format, "a record has more than {} MiB of text", TEXT_RECORD >> 20)
}

/// The start of some text, to show in an error.
pub(super) fn excerpt(text: &str) -> String {
    const MOST: usize = 40;

    format!(
        "{:?}{}",
        text.chars().take(MOST).collect::<String>(),
        if text.chars().nth(MOST).is_some() { "..." } else { "" }
    )
}

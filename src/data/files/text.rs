//! Text as editors and spreadsheets save it.

use std::io::{self, BufRead, Read};

use super::{Input, unreadable};
use crate::error::{Error, Result, error};
use crate::limits::{COLUMNS, TEXT_RECORD};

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

/// Adds the next line to `lines`, and gives its length. That may not be more than a record's.
pub(super) fn read_line(text: &mut impl BufRead, lines: &mut Vec<u8>) -> Result<usize> {
    let len = text.take(TEXT_RECORD as u64 + 1).read_until(b'\n', lines).map_err(unreadable)?;
    if len > TEXT_RECORD { Err(too_long()) } else { Ok(len) }
}

pub(super) fn too_long() -> Error {
    error!(Format, "a record has more than {} MiB of text", TEXT_RECORD >> 20)
}

pub(super) fn too_wide() -> Error {
    error!(Format, "a record has more than {COLUMNS} columns")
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

#[cfg(test)]
mod tests {
    use super::{TEXT_RECORD, read_line};

    #[test]
    fn the_limit_is_for_each_line_and_not_for_all_together() {
        let mut lines = vec![b'a'; TEXT_RECORD];
        assert_eq!(read_line(&mut &b"1,2\n3,4\n"[..], &mut lines).unwrap(), 4);
        assert!(read_line(&mut &lines[..], &mut Vec::new()).unwrap_err().to_string().contains("64 MiB"));
    }
}

//! Reading the bytes of a file, with limits so that a false size or a decompression bomb cannot exhaust memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use crate::error::{Error, Result, ensure, error};
use crate::limits::require_backed;

pub(super) struct Input<R = Box<dyn BufRead + Send>> {
    pub(super) bytes: R,
    /// The size of the file, if it is compressed.
    pub(super) packed: Option<u64>,
}

impl Input {
    /// Unpacks the file if it is gzipped.
    pub(super) fn open(path: &Path) -> Result<Self> {
        const BUFFER: usize = 1 << 16;

        let file = File::open(path).map_err(unreadable)?;
        let len = file.metadata().map_err(unreadable)?.len();
        let mut bytes = BufReader::with_capacity(BUFFER, file);
        if !bytes.fill_buf().map_err(unreadable)?.starts_with(&[0x1f, 0x8b, 8]) {
            return Ok(Self { bytes: Box::new(bytes), packed: None });
        }
        let unpacked = BufReader::with_capacity(BUFFER, flate2::bufread::MultiGzDecoder::new(bytes));
        Ok(Self { bytes: Box::new(unpacked), packed: Some(len) })
    }

    pub(super) fn is_at_end(&mut self) -> Result<bool> {
        Ok(self.bytes.fill_buf().map_err(unreadable)?.is_empty())
    }
}

impl<R: Read> Input<R> {
    /// Refuses to hold `len` bytes at once if that is out of proportion to the compressed file.
    pub(super) fn admit(&self, len: usize) -> Result<()> {
        self.packed.map_or(Ok(()), |packed| require_backed(len as u64, packed))
    }

    /// Adds up to `len` bytes to `buffer`, which grows only as far as the file has them.
    pub(super) fn append(&mut self, len: usize, buffer: &mut Vec<u8>) -> Result<usize> {
        self.admit(buffer.len().saturating_add(len))?;
        self.bytes.by_ref().take(len as u64).read_to_end(buffer).map_err(unreadable)
    }

    /// Replaces `buffer` with the next `len` bytes.
    pub(super) fn read_next(&mut self, len: usize, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.clear();
        ensure!(self.append(len, buffer)? == len, Format, "the file is cut short");
        Ok(())
    }

    pub(super) fn next_bytes(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_next(len, &mut bytes).map(|()| bytes)
    }
}

/// The error for a failed read. A decoder's complaint is about the file's contents.
pub(super) fn unreadable(why: io::Error) -> Error {
    if why.raw_os_error().is_some() || why.kind() == io::ErrorKind::OutOfMemory {
        error!(Io, "cannot read the file: {why}")
    } else {
        error!(Format, "the file is damaged: {why}")
    }
}

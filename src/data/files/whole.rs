//! Reading and replacing whole files.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Cursor, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use rillgraph_kernels::AlignedBytes;
use tempfile::NamedTempFile;

use crate::error::{Result, error};

/// The contents of a file, which a parser reads piece by piece, so that they are never in memory beside what it makes.
pub(crate) struct Contents<'a> {
    reader: Box<dyn Source + 'a>,
    len: u64,
}

trait Source: Read + Seek {}

impl<T: Read + Seek> Source for T {}

impl<'a> Contents<'a> {
    pub(crate) fn of(bytes: impl AsRef<[u8]> + 'a) -> Self {
        Self { len: bytes.as_ref().len() as u64, reader: Box::new(Cursor::new(bytes)) }
    }

    /// Opens a file. Any other source, such as a pipe, is read whole, since it cannot seek.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() {
            return fs::read(path).map(Self::of);
        }
        Ok(Self { reader: Box::new(BufReader::new(File::open(path)?)), len: metadata.len() })
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// Fills `target` with the bytes from `offset` on.
    pub(crate) fn read_at(&mut self, offset: u64, target: &mut [u8]) -> Result<()> {
        let read = self.reader.seek(SeekFrom::Start(offset)).and_then(|_| self.reader.read_exact(target));
        read.map_err(|why| error!(Io, "cannot read it: {why}"))
    }

    /// Reads `len` bytes from `offset` on, into memory that a tensor can take over.
    pub(crate) fn aligned_at(&mut self, offset: u64, len: usize) -> Result<AlignedBytes> {
        let mut bytes = AlignedBytes::try_zeroed(len).ok_or_else(|| error!(Memory, "cannot allocate {len} bytes"))?;
        self.read_at(offset, &mut bytes).map(|()| bytes)
    }

    /// The first `len` bytes, or all if there are fewer.
    pub(crate) fn head(&mut self, len: usize) -> Result<AlignedBytes> {
        self.aligned_at(0, self.len.min(len as u64) as usize)
    }
}

impl Read for Contents<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.reader.read(target)
    }
}

impl Seek for Contents<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.reader.seek(position)
    }
}

/// Parses a file, and names it in any error.
pub(crate) fn read<T>(path: &Path, parse: impl FnOnce(Contents<'_>) -> Result<T>) -> Result<T> {
    let contents = Contents::open(path).map_err(|why| error!(Io, "cannot read {}: {why}", path.display()))?;
    parse(contents).map_err(|error| error.context(path.display()))
}

/// Makes `parts` the contents of a file, all at once.
pub(crate) fn replace(path: &Path, parts: &[&[u8]]) -> Result<()> {
    replace_with(path, |write| parts.iter().try_for_each(|part| write(part)))
}

/// Likewise for what `fill` writes. That goes to a hidden file in the same folder, which is renamed once it
/// is on the disk.
pub(super) fn replace_with<T>(
    path: &Path,
    fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<T>,
) -> Result<T> {
    let failure = |why: io::Error| error!(Io, "cannot write {}: {why}", path.display());
    let target = followed(path).map_err(failure)?;
    let mut writer = BufWriter::new(hidden_beside(&target).map_err(failure)?);
    let output = fill(&mut |bytes| writer.write_all(bytes).map_err(failure))?;
    let finish = || {
        let hidden = writer.into_inner()?;
        hidden.as_file().sync_all()?;
        Ok(hidden.persist(&target)?)
    };
    finish().map_err(failure)?;
    // Makes the new name last too, where folders can be opened.
    _ = target.parent().map(|folder| File::open(folder).and_then(|folder| folder.sync_all()));
    Ok(output)
}

/// Where a path leads, whether or not a file is there. A link is followed, so that it stays one.
fn followed(path: &Path) -> io::Result<PathBuf> {
    const MOST_LINKS: usize = 40;

    let next = |path: &PathBuf| Some(path.parent()?.join(fs::read_link(path).ok()?));
    let last = std::iter::successors(Some(std::path::absolute(path)?), next).take(MOST_LINKS).last();
    last.filter(|last| !last.is_symlink()).ok_or_else(|| io::Error::other("its links lead in a circle"))
}

fn hidden_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let known = fs::metadata(path).ok();
    if known.as_ref().is_some_and(|known| !known.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    // Unlike the crate's own, this file gets the usual permissions.
    let hidden = tempfile::Builder::new().prefix(".rillgraph-").make_in(folder, |path| File::create_new(path))?;
    known.map(|known| hidden.as_file().set_permissions(known.permissions())).transpose()?;
    Ok(hidden)
}

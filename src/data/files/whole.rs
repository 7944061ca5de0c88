//! Reading and replacing whole files.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::error::{Result, error};

/// Parses a file, and names it in any error.
pub(crate) fn read<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    take(path, |bytes| parse(&bytes))
}

/// Likewise, for a parser that keeps the bytes.
pub(crate) fn take<T>(path: &Path, parse: impl FnOnce(Vec<u8>) -> Result<T>) -> Result<T> {
    let bytes = fs::read(path).map_err(|why| error!(Io, "cannot read {}: {why}", path.display()))?;
    parse(bytes).map_err(|error| error.context(path.display()))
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

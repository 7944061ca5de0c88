//! The files of the command line: how data files are opened, and where and whether a file can be written.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, bail, ensure};
use rillgraph::data::Files;
use tempfile::TempDir;

/// Data files, with what `--header` says about them.
pub(crate) fn data_files(paths: &[PathBuf], has_header: Option<bool>) -> Files {
    has_header.into_iter().fold(Files::from(paths), Files::header)
}

pub(crate) fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// The canonical path of the file that `path` leads to. That need not exist yet, but its folder must.
pub(crate) fn destination(path: &Path) -> Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    loop {
        // This also fails if links lead in a circle, so the loop ends.
        match path.canonicalize() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            found => return Ok(found?),
        }
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { bail!("it is no name of a file") };
        ensure!(folder.is_dir(), "its folder does not exist");
        ensure!(!path.to_string_lossy().ends_with(std::path::is_separator), "it is the name of a folder");
        match fs::read_link(&path) {
            Ok(link) => path = folder.join(link),
            Err(_) => return Ok(folder.canonicalize()?.join(name)),
        }
    }
}

/// Whether two canonical paths are one file, as hard links can be too.
pub(crate) fn is_same_file(a: &Path, b: &Path) -> bool {
    a == b || (a.is_file() && b.is_file() && same_file::is_same_file(a, b).unwrap_or(false))
}

/// A model is saved as a new file in the same folder, which is then renamed.
pub(crate) fn check_replaceable(target: &Path) -> Result<()> {
    ensure!(target.is_file() || !target.exists(), "it is not a regular file");
    let own = folder_beside(target)?;
    ensure!(
        !is_protected(target, own.path()),
        "it belongs to another user, in a folder where only its owner may replace it"
    );
    Ok(())
}

/// Whether the sticky bit of its folder, as `/tmp` has it, keeps the owner of `own` from replacing a file.
#[cfg(unix)]
fn is_protected(target: &Path, own: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    const STICKY: u32 = 0o1000;
    const ROOT: u32 = 0;

    let [Ok(file), Ok(folder), Ok(own)] = [target, target.parent().unwrap_or(target), own].map(fs::metadata) else {
        return false;
    };
    folder.mode() & STICKY != 0 && ![file.uid(), folder.uid(), ROOT].contains(&own.uid())
}

#[cfg(not(unix))]
fn is_protected(_: &Path, _: &Path) -> bool {
    false
}

pub(crate) fn folder_beside(target: &Path) -> Result<TempDir> {
    let folder = tempfile::Builder::new().prefix(".rillgraph-").tempdir_in(target.parent().unwrap_or(target));
    // The crate's message has the temporary name, which would only confuse.
    Ok(folder.map_err(|error| io::Error::from(error.kind()))?)
}

//! Names of files inside a folder, and writing such files whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

/// Whether a relative name stays inside its folder, on any system.
pub(super) fn is_inside(name: &str) -> bool {
    name.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', ':']))
}

/// A hidden file with the usual permissions, which is removed unless it is persisted. The folder is made if need be.
pub(super) fn temporary_file_in(folder: &Path) -> io::Result<NamedTempFile> {
    fs::create_dir_all(folder)?;
    tempfile::Builder::new().prefix(".rillgraph-").make_in(folder, |path| File::create_new(path))
}

/// Replaces a file all at once.
pub(crate) fn write_file(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let mut file = temporary_file_in(path.parent().unwrap_or(path))?;
        file.write_all(text.as_bytes())?;
        io::Result::Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

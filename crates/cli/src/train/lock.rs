//! Keeps a second trainer away from a checkpoint that is in use.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use same_file::Handle;

use crate::console::warn;
use crate::paths::{cannot_write, destination};

/// An advisory lock of the operating system, which ends with the process however that ends.
///
/// It is on a hidden file beside the checkpoint, since each save replaces the checkpoint with a new file. A killed
/// trainer leaves that file behind, unlocked.
pub(super) struct Lock {
    path: PathBuf,
    _file: Handle,
}

impl Lock {
    pub(super) fn take(checkpoint: &Path) -> Result<Self> {
        let target = destination(checkpoint)?;
        let path = target.with_file_name(format!(".{}.lock", target.file_name().unwrap_or_default().display()));
        loop {
            // A file that another user has left behind may only be readable, which is enough.
            let file = File::options().create(true).read(true).append(true).open(&path);
            let file =
                file.or_else(|error| File::open(&path).map_err(|_| error)).with_context(|| cannot_write(&path))?;
            let shown = checkpoint.display();
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => bail!("{shown} is in use by another `rillgraph train`"),
                Err(TryLockError::Error(why)) => {
                    warn(format_args!("cannot lock {shown}, so a second trainer would not be noticed: {why}"));
                    return Ok(Self { path, _file: Handle::from_file(file)? });
                }
            }
            // A trainer that has just ended may have removed the file between our opening and locking it.
            let file = Handle::from_file(file)?;
            if path.exists() && Handle::from_path(&path)? == file {
                return Ok(Self { path, _file: file });
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

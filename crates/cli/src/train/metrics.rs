//! The file of `--metrics`, which has each epoch once however often the run is stopped and resumed.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value as Json;

use crate::paths::cannot_write;

pub(super) struct MetricsFile<'a> {
    path: &'a Path,
    file: File,
}

impl<'a> MetricsFile<'a> {
    /// Starts the file afresh, or for a resumed run, after the line of its last finished epoch.
    pub(super) fn open(path: &'a Path, finished_epochs: Option<u64>) -> Result<Self> {
        let open = || {
            let Some(finished) = finished_epochs else { return File::create(path) };
            if path.is_file() {
                File::options().write(true).open(path)?.set_len(kept_length(&fs::read(path)?, finished) as u64)?;
            }
            File::options().create(true).append(true).open(path)
        };
        let file: io::Result<File> = open();
        Ok(Self { path, file: file.with_context(|| cannot_write(path))? })
    }

    pub(super) fn add(&mut self, line: &str) -> Result<()> {
        self.file.write_all(line.as_bytes()).with_context(|| cannot_write(self.path))
    }
}

/// How much of the file remains without the last lines that are cut short or of later epochs. An epoch's line is
/// written before its checkpoint, so a run that died between the two has left one that it will write again.
fn kept_length(text: &[u8], finished_epochs: u64) -> usize {
    let is_stale = |line: &&[u8]| match serde_json::from_slice::<Json>(line) {
        _ if !line.ends_with(b"\n") => true,
        Ok(metrics) => metrics["epoch"].as_u64().is_some_and(|epoch| epoch > finished_epochs),
        Err(_) => false,
    };
    let stale = text.split_inclusive(|&byte| byte == b'\n').rev().take_while(is_stale);
    text.len() - stale.map(<[u8]>::len).sum::<usize>()
}

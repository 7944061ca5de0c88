//! Data files, and the order in which several are read.

mod arrays;
mod cells;
mod columns;
mod csv;
mod header;
mod input;
mod json;
pub(crate) mod npz;
mod numbers;
#[cfg(feature = "parquet")]
mod parquet;
mod recordio;
pub(crate) mod safetensors;
mod snappy;
mod table;
mod text;
pub(crate) mod whole;

use std::collections::VecDeque;
use std::fs::File;
use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::cells::Cell;
use self::input::{Input, unreadable};
pub use self::recordio::RecordIo;
pub use self::table::{Table, TableRow};
use super::prefetch::prefetch;
use super::{Feeder, Reader, Stream};
use crate::error::{Result, ensure, error};
use crate::tensor::Record;

/// Which files to read, and how. An array, slice or `Vec` of paths converts into one.
#[derive(Clone, Debug)]
pub struct Files {
    paths: Vec<PathBuf>,
    threads: usize,
    passes: u64,
    interleaved: usize,
    has_header: Option<bool>,
}

macro_rules! from_paths {
    ($([$($generics:tt)*] $list:ty;)+) => {$(
        impl<P: AsRef<Path>, $($generics)*> From<$list> for Files {
            fn from(paths: $list) -> Self {
                let paths = paths.iter().map(|path| path.as_ref().to_owned()).collect();
                Self { paths, threads: 0, passes: 1, interleaved: 1, has_header: None }
            }
        }
    )+};
}

from_paths! {
    [const N: usize] [P; N];
    [] &[P];
    [] Vec<P>;
}

impl Files {
    /// Reads up to this many files ahead, each on a thread of its own. That changes no order. The default is
    /// none.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Reads all files this many times in each pass of the reader, with no end of data between.
    pub fn passes(self, passes: u64) -> Self {
        Self { passes, ..self }
    }

    /// Says whether CSV files have a header. That is needed only if it could pass for a record, as `0,1,2` can.
    pub fn header(self, has_header: bool) -> Self {
        Self { has_header: Some(has_header), ..self }
    }

    /// Takes records from this many files in turn, rather than from one file after another.
    pub fn interleave(self, files: usize) -> Self {
        Self { interleaved: files, ..self }
    }
}

/// A reader of the records of some files. `docs/data.md` says how each format meets the feeder's inputs.
///
/// The formats are RecordIO, IDX, `.npy`, `.npz`, safetensors, CSV, TSV, JSON Lines, and Parquet with the
/// feature `parquet`. All but `.npz` and Parquet may be gzipped. A file that cannot be opened is an error at
/// once, and any other fault when it is read.
pub fn open_files(files: impl Into<Files>, feeder: &Feeder) -> Result<Reader> {
    let files: Arc<Files> = Arc::new(files.into());
    let own = feeder.clone();
    ensure!(!files.paths.is_empty(), Config, "open_files: there are no files");
    ensure!(
        files.interleaved > 0 && files.passes > 0,
        Config,
        "open_files: needs at least one pass, and one file at a time"
    );
    files
        .paths
        .iter()
        .try_for_each(|path| Format::of(path).map(drop).map_err(|error| error.context(path.display())))?;
    if feeder.slots.iter().any(|slot| slot.may_infer_columns()) {
        // Read the first file now, so that it fixes the order of any inferred columns before threads can race to do so.
        let has_columns = |path: &&PathBuf| matches!(Format::of(path), Ok((format, _)) if format.has_columns());
        _ = files
            .paths
            .iter()
            .filter(has_columns)
            .find_map(|path| records(path.clone(), feeder.clone(), files.has_header).next());
    }
    Ok(Reader::from_recipe(feeder.clone(), move |_| {
        let files = Arc::clone(&files);
        let feeder = own.clone();
        Box::new(InterleavedFiles { files, feeder, opened: 0, open: VecDeque::new(), has_records: false })
    }))
}

/// The records of one pass over all files.
struct InterleavedFiles {
    files: Arc<Files>,
    feeder: Feeder,
    opened: u64,
    /// Records come from the first few of these in rotation. The rest are only reading ahead.
    open: VecDeque<OpenFile>,
    has_records: bool,
}

struct OpenFile {
    records: Stream,
    /// Whether a thread of its own reads it ahead.
    has_thread: bool,
}

impl InterleavedFiles {
    fn open_more(&mut self) {
        /// How many records a thread hands over at a time.
        const BLOCK: usize = 256;

        let Files { ref paths, threads, passes, interleaved, has_header } = *self.files;
        let count = paths.len() as u64;
        while self.open.len() < threads.max(interleaved).min(paths.len()) && self.opened / count < passes {
            let path = paths[(self.opened % count) as usize].clone();
            let feeder = self.feeder.clone();
            let has_thread = self.open.iter().filter(|file| file.has_thread).count() < threads;
            let open = move || records(path, feeder, has_header);
            let records = if has_thread { prefetch(Box::new(open), BLOCK) } else { open() };
            self.open.push_back(OpenFile { records, has_thread });
            self.opened += 1;
        }
    }
}

impl Iterator for InterleavedFiles {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        loop {
            self.open_more();
            // Stop after one pass if all files are empty, since an endless number of passes would never yield a record.
            let closed = self.opened - self.open.len() as u64;
            let mut file =
                self.open.pop_front().filter(|_| self.has_records || closed < self.files.paths.len() as u64)?;
            if let Some(record) = file.records.next() {
                let interleaved = self.files.interleaved.min(self.files.paths.len());
                self.open.insert((interleaved - 1).min(self.open.len()), file);
                self.has_records = true;
                return Some(record);
            }
        }
    }
}

/// The records of one file, with its name in any error.
fn records(path: PathBuf, feeder: Feeder, has_header: Option<bool>) -> Stream {
    let opened = Format::of(&path).and_then(|(format, input)| match format {
        Format::RecordIo => Ok(recordio::records(input, feeder)),
        Format::Idx => arrays::idx(input, feeder),
        Format::Npy => arrays::npy(input, feeder),
        Format::Npz => arrays::npz(File::open(&path).map_err(unreadable)?, feeder),
        Format::Safetensors => arrays::safetensors(input, feeder),
        Format::Csv => csv::records(input, feeder, has_header),
        Format::JsonLines => Ok(json::records(input, feeder)),
        #[cfg(feature = "parquet")]
        Format::Parquet => parquet::records(File::open(&path).map_err(unreadable)?, feeder),
    });
    let stream = opened.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))));
    Box::new(stream.map(move |record| record.map_err(|error| error.context(path.display()))))
}

enum Format {
    RecordIo,
    Idx,
    Npy,
    Npz,
    Safetensors,
    Csv,
    JsonLines,
    #[cfg(feature = "parquet")]
    Parquet,
}

impl Format {
    fn has_columns(&self) -> bool {
        !matches!(self, Format::RecordIo | Format::Idx | Format::Npy | Format::Npz | Format::Safetensors)
    }

    /// Goes by the first bytes, and else by the extension.
    fn of(path: &Path) -> Result<(Self, Input)> {
        let mut input = Input::open(path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let extension = name.trim_end_matches(".gz").rsplit('.').next().unwrap_or_default();
        let format = match (input.bytes.fill_buf().map_err(unreadable)?, extension) {
            (_, "safetensors") => Format::Safetensors,
            ([4, 3, 2, 1, ..], _) | (_, "recordio") => Format::RecordIo,
            ([0, 0, 8..=14, 1..=255, ..], _) | (_, "idx") => Format::Idx,
            ([0x93, b'N', b'U', b'M', ..], _) | (_, "npy") => Format::Npy,
            (_, "npz") => Format::Npz,
            ([b'P', b'K', 3, 4, rest @ ..], _) if rest.windows(4).take(300).any(|it| it == b".npy") => Format::Npz,
            ([b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..], _) => {
                return Err(error!(Format, "this is a spreadsheet or an archive").hint("save or unpack it as CSV"));
            }
            #[cfg(feature = "parquet")]
            ([b'P', b'A', b'R', b'1', ..], _) | (_, "parquet") => Format::Parquet,
            #[cfg(not(feature = "parquet"))]
            ([b'P', b'A', b'R', b'1', ..], _) | (_, "parquet") => {
                return Err(error!(Config, "reading Parquet needs rillgraph's feature `parquet`"));
            }
            (_, "csv" | "tsv" | "tab" | "txt") => Format::Csv,
            (_, "jsonl" | "ndjson" | "json") => Format::JsonLines,
            _ => {
                let known = "use the extension recordio, idx, npy, npz, safetensors, csv, tsv, jsonl or parquet";
                return Err(error!(Format, "cannot tell the format of this file").hint(known));
            }
        };
        Ok((format, input))
    }
}

//! Reading the rows of files as text, for front ends that tokenise them or copy them to their output.

use std::path::Path;
use std::sync::Arc;

use super::cells::{Cell, Cells, Rows, Wanted};
use super::{Files, Format, csv, json};
use crate::data::Feeder;
use crate::error::{Result, error};

/// CSV, TSV, JSON Lines or Parquet files, and the columns that are wanted of them.
#[derive(Clone, Debug)]
pub struct Table {
    files: Files,
    wanted: Wanted,
}

/// All cells of one row of a [`Table`].
#[derive(Clone, Debug)]
pub struct TableRow {
    path: Arc<Path>,
    row: Cells,
}

impl Table {
    /// Files with these columns, which are found as those of a feeder are. A CSV file must have a header unless
    /// [`Files::header`] says otherwise.
    pub fn new(files: impl Into<Files>, columns: &[String]) -> Self {
        Self { files: files.into(), wanted: Wanted::Columns(columns.to_vec()) }
    }

    /// Files with the columns of a feeder's inputs. The rows are the records that [`open_files`](super::open_files) gives,
    /// and the wanted columns are the first of each input.
    pub fn for_inputs(files: impl Into<Files>, feeder: &Feeder) -> Self {
        Self { files: files.into(), wanted: Wanted::Inputs(feeder.clone()) }
    }

    /// Whether a file is in a format that has columns.
    pub fn can_read(path: &Path) -> bool {
        Format::of(path).is_ok_and(|(format, _)| format.has_columns())
    }

    /// The rows of one file after another. They must not be read on after an error.
    pub fn rows(&self) -> impl Iterator<Item = Result<TableRow>> + Send + use<> {
        let Self { files, wanted } = self.clone();
        files.paths.into_iter().flat_map(move |path| {
            let rows =
                rows_of(&path, &wanted, files.has_header).unwrap_or_else(|it| Box::new(std::iter::once(Err(it))));
            let path = Arc::<Path>::from(path);
            rows.map(move |row| match row {
                Ok(row) => Ok(TableRow { path: Arc::clone(&path), row }),
                Err(error) => Err(error.context(path.display())),
            })
        })
    }
}

fn rows_of(path: &Path, wanted: &Wanted, has_header: Option<bool>) -> Result<Rows> {
    match Format::of(path)? {
        (Format::Csv, input) => csv::table::rows(path, input, wanted, has_header),
        (Format::JsonLines, input) => Ok(json::rows(input, wanted.clone())),
        #[cfg(feature = "parquet")]
        (Format::Parquet, _) => super::parquet::rows(std::fs::File::open(path).map_err(super::unreadable)?, wanted),
        _ => Err(error!(Format, "this file has arrays, and no columns of text").hint("use CSV, TSV or JSON Lines")),
    }
}

impl TableRow {
    /// Each column's name, or its number from 1 if it has none, with its cell.
    pub fn cells(&self) -> impl Iterator<Item = (&str, &Cell)> {
        self.row.names.iter().map(String::as_str).zip(&self.row.cells)
    }

    /// The cell of the wanted column with this index.
    pub fn wanted(&self, index: usize) -> &Cell {
        &self.row.cells[self.row.chosen[index]]
    }

    /// The file and the line, for errors.
    pub fn place(&self) -> String {
        let (unit, number) = self.row.place;
        format!("{}: {unit} {number}", self.path.display())
    }

    /// The file, the line and the wanted column with this index, for errors.
    pub fn place_of(&self, index: usize) -> String {
        format!("{}: column `{}`", self.place(), self.row.names[self.row.chosen[index]])
    }
}

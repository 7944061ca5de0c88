//! The delimiter and the header of a file, and finding them where the file has numbers for a feeder.

use super::rows::{Row, first_rows};
use crate::data::Feeder;
use crate::data::files::columns::{Columns, WantedNames};
use crate::error::{Error, Result, ensure, error};

/// How a file is laid out.
pub(super) struct Layout {
    pub(super) delimiter: u8,
    /// The rows before the data.
    pub(super) above: usize,
    /// Empty if there is no header.
    pub(super) names: Vec<String>,
    /// How many cells a row has.
    pub(super) len: usize,
    pub(super) columns: Columns,
}

impl Layout {
    /// Finds the delimiter by trying each, since a title may have any characters. That with most cells wins.
    /// Without a header only cells of numbers count, since inputs with numbered columns fit almost any delimiter.
    pub(super) fn of(start: &[u8], feeder: &Feeder, has_header: Option<bool>) -> Result<Option<Self>> {
        let mut found = None::<(usize, Self)>;
        let mut failure = None::<(usize, Error)>;
        // A lone column keeps its decimal commas, since the first of equals wins.
        for delimiter in *b";\t,|" {
            let rows = first_rows(start, delimiter);
            let mut fail = |row: &Row, error: Error| {
                if failure.as_ref().is_none_or(|(most, _)| *most < row.len) {
                    failure = Some((row.len, error.context(format_args!("line {}", row.line))));
                }
            };
            let headed = Self::with_header(&rows, delimiter, feeder, has_header, &mut fail);
            let layout = headed.map(|layout| (layout.len, layout)).or_else(|| {
                let first = rows.first().filter(|first| {
                    has_header.map_or(first.numbers().any(|is| is) || first.is_quoted_blank(), |has| !has)
                })?;
                let layout = Self::without_header(&rows, delimiter, feeder, has_header);
                let layout = layout.map_err(|error| fail(first, error)).ok()?;
                Some((first.len - first.numbers().filter(|is| !is).count(), layout))
            });
            found = found.into_iter().chain(layout).reduce(|best, other| if other.0 > best.0 { other } else { best });
        }
        match (found, failure) {
            (None, Some((_, error))) => Err(error),
            (found, _) => Ok(found.map(|(_, layout)| layout)),
        }
    }

    /// The header is the first of the widest rows above the data that give all inputs their columns.
    fn with_header(
        rows: &[Row],
        delimiter: u8,
        feeder: &Feeder,
        has_header: Option<bool>,
        fail: &mut dyn FnMut(&Row, Error),
    ) -> Option<Self> {
        let mut found = None::<Self>;
        let wanted = WantedNames::of(feeder);
        for (above, row) in rows.iter().enumerate().filter(|_| has_header != Some(false)) {
            let names = row.names();
            let is_told =
                above == 0 && (has_header == Some(true) || (names[0].is_empty() && row.len > 1 && row.is_count()));
            if is_told || wanted.any_among(&names) || !row.numbers().any(|is| is) {
                match Columns::named(feeder, &names) {
                    Ok(columns) if found.as_ref().is_none_or(|found| found.len < row.len) => {
                        found = Some(Self { delimiter, above: above + 1, names, len: row.len, columns });
                    }
                    Ok(_) => {}
                    Err(error) => fail(row, error),
                }
            } else if row.numbers().all(|is| is)
                && above + row.len > 1
                && (found.is_some() || Columns::in_order(feeder, row.len).is_ok())
            {
                break;
            }
        }
        found
    }

    fn without_header(rows: &[Row], delimiter: u8, feeder: &Feeder, has_header: Option<bool>) -> Result<Self> {
        let len = rows[0].len;
        let has = |mark: u8| rows.iter().any(|row| row.cells.as_slice().contains(&mark));
        let hint = "cells must stand between commas, semicolons, tabs or bars";
        let columns = Columns::in_order(feeder, len).map_err(|error| if len == 1 { error.hint(hint) } else { error });
        let may_be_header = has_header.is_none() && Columns::named(feeder, &rows[0].names()).is_ok();
        let columns = columns.map_err(|error| {
            if may_be_header { error.note("if the first row is a header, say so with `Files::header`") } else { error }
        })?;
        ensure!(
            len > 1 || delimiter == b',' || !has(b','),
            Data,
            "without a header, a comma may be a decimal mark or end a cell"
        );
        let is_count = rows[0].is_count() && !rows[0].cell(0).is_empty() && (len > 2 || has(b'.'));
        // As in `id,1,2,3`, if the inputs were given the columns 1, 2 and 3.
        let has_given_names = || {
            feeder.slots.iter().any(|slot| !slot.columns.is_empty())
                && !rows[0].numbers().all(|is| is)
                && Columns::named(feeder, &rows[0].names()).is_ok()
        };
        if has_header.is_none() && (is_count || has_given_names()) {
            let error = error!(Data, "the first row may be a record, or the numbers of the columns");
            return Err(error.hint("say which with `Files::header`, or give the columns names"));
        }
        Ok(Self { delimiter, above: 0, names: Vec::new(), len, columns })
    }

    /// Refuses a file without a header that would be read in another order than an equally wide one with a header. The
    /// two may be parts of one file.
    pub(super) fn compare_with_earlier_header(&self, feeder: &Feeder) -> Result<()> {
        for (slot, own) in feeder.slots.iter().zip(&self.columns.0) {
            if !self.names.is_empty() {
                slot.named_positions.get_or_init(|| (self.len, own.clone()));
            } else if slot.named_positions.get().is_some_and(|(len, named)| *len == self.len && named != own) {
                let error = error!(
                    Data,
                    "the file has no header, so `{}` would be read from other columns than in an earlier file",
                    slot.name
                );
                return Err(error.hint("give it a header too"));
            }
        }
        Ok(())
    }

    /// Whether a quoted cell runs over lines that are whole rows by themselves. Many programs write TSV without quoting,
    /// so its quotes may be mere text, and those lines would then be lost.
    fn may_hide_rows(&self, row: &Row) -> bool {
        if !b"\t|".contains(&self.delimiter) || !row.cells.as_slice().contains(&b'\n') {
            return false;
        }
        let text = Vec::from_iter(&row.cells).join(&self.delimiter);
        let is_whole = |line: &[u8]| line.split(|&byte| byte == self.delimiter).count() >= self.len;
        let mut lines = text.split(|&byte| byte == b'\n');
        lines.next().is_some_and(is_whole) && lines.next_back().is_some_and(is_whole)
    }

    /// Whether a row below the header is a record. It is an error if it is one of another width.
    pub(super) fn is_record(&self, row: &Row) -> Result<bool> {
        // Files that were joined may repeat their header.
        let last = row.cell(row.len - 1);
        let is_header = self.names.last().is_some_and(|name| last.contains(name.as_str())) && row.names() == self.names;
        if is_header || (row.is_quoted_blank() && self.len > 1) {
            return Ok(false);
        }
        if self.may_hide_rows(row) {
            let error = error!(Data, "a quote may be part of the text, or start a cell of several lines");
            return Err(error.hint("remove the quotes from the text, or save the file as CSV"));
        }
        let found = if row.len > self.len { row.len } else { row.cells.len() };
        let wanted = self.len;
        let first = if self.names.is_empty() { "first row" } else { "header" };
        let error = || error!(Data, "the row has {found} cells, but the {first} has {wanted}");
        match self.delimiter {
            b',' if row.len > wanted => {
                Err(error().hint("a comma in a text or a decimal comma needs quotes, or semicolons between the cells"))
            }
            _ if row.len > wanted || found < wanted => Err(error()),
            _ => Ok(true),
        }
    }
}

//! CSV and TSV, as people save them.

use std::borrow::Cow;
use std::io::{BufReader, Read};

use super::columns::{Columns, WantedNames};
use super::numbers::Notation;
use super::{Input, json, text, unreadable};
use crate::data::nested::Nested;
use crate::data::{Feeder, Stream};
use crate::error::{Error, Result, ensure, error};
use crate::limits::{COLUMNS, TEXT_RECORD};
use crate::tensor::DType;

/// How many lines may stand above the header.
const MOST_ABOVE: usize = 50;
/// How many rows are read ahead to learn the decimal mark.
const SAMPLE: usize = 200;
/// Reading ahead, for the header or for the decimal mark, stops early once it has this many bytes.
const MOST_AHEAD: usize = 1 << 24;
/// How many bytes the parser reads at a time.
const BUFFER: usize = 1 << 13;
/// A last line of our own. It goes missing if a quote is never closed, which the parser does not report.
const END: &[u8] = b"\0end";

/// A row that is not blank.
struct Row {
    line: u64,
    cells: csv::ByteRecord,
    /// Up to the last cell that is not blank.
    len: usize,
}

impl Row {
    /// Text that is not UTF-8 is taken for Latin-1, which is near enough to what Windows writes.
    fn cell(&self, index: usize) -> Cow<'_, str> {
        let bytes = self.cells.get(index).unwrap_or_default();
        match std::str::from_utf8(bytes) {
            Ok(text) => text.trim().into(),
            Err(_) => bytes.iter().copied().map(char::from).collect::<String>().trim().to_owned().into(),
        }
    }

    /// Its cells as names. Quotes after a space are part of a cell, and NumPy puts `#` before a header.
    fn names(&self) -> Vec<String> {
        (0..self.len).map(|index| self.cell(index).trim_matches(['"', '#', ' ', '\u{feff}']).to_owned()).collect()
    }

    /// Which cells are numbers or lists of them, leaving out blank ones.
    fn numbers(&self) -> impl Iterator<Item = bool> {
        let is_number = |word: &str| {
            let word = word.replace(',', "").replace('\u{2212}', "-").to_lowercase();
            word.is_empty() || word.parse::<f64>().is_ok() || word.parse::<bool>().is_ok()
        };
        let cells = (0..self.len).map(|index| self.cell(index)).filter(|cell| !cell.is_empty());
        cells.map(move |cell| cell.split(['[', ']', ' ']).all(is_number))
    }

    /// Whether it is `0,1,2`, as pandas names the columns of an array, after any blank for the index.
    fn is_count(&self) -> bool {
        let cells = (0..self.len).map(|index| self.cell(index)).skip_while(|cell| cell.is_empty());
        cells.enumerate().all(|(index, cell)| cell == index.to_string())
    }

    /// Whether it is `""`, which is a missing value in a file of one column.
    fn is_quoted_blank(&self) -> bool {
        self.cells.len() == 1 && self.cells.as_slice().is_empty()
    }
}

fn rows(text: impl Read, delimiter: u8) -> impl Iterator<Item = Result<Row>> {
    let text = text.chain(&b"\n"[..]).chain(END).chain(&b"\n"[..]).take(0);
    let mut builder = csv::ReaderBuilder::new();
    let mut reader =
        builder.delimiter(delimiter).has_headers(false).flexible(true).buffer_capacity(BUFFER).from_reader(text);
    let mut next = move || loop {
        let mut cells = csv::ByteRecord::new();
        let line = reader.position().line();
        reader.get_mut().set_limit((TEXT_RECORD + BUFFER) as u64);
        let more = reader.read_byte_record(&mut cells).map_err(|why| match why.into_kind() {
            csv::ErrorKind::Io(why) => unreadable(why),
            other => error!(Format, "{other:?}"),
        })?;
        if reader.get_ref().limit() == 0 {
            return Err(text::too_long().context(format_args!("line {line}")).hint("a quote may never be closed"));
        }
        if !more || cells.as_slice() == END {
            return Ok(None);
        }
        let lines = cells.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        let is_unclosed = cells.as_slice().strip_suffix(b"\n").is_some_and(|text| text.ends_with(END));
        let mut row = Row { line: reader.position().line() - lines - u64::from(!is_unclosed), cells, len: 0 };
        ensure!(!is_unclosed, Format, "line {}: a quote is never closed", row.line);
        row.len = (0..row.cells.len()).rfind(|&index| !row.cell(index).is_empty()).map_or(0, |last| last + 1);
        row.len += usize::from(row.is_quoted_blank());
        if row.len > COLUMNS {
            return Err(text::too_wide().context(format_args!("line {}", row.line)));
        }
        if row.len > 0 {
            return Ok(Some(row));
        }
    };
    std::iter::from_fn(move || next().transpose())
}

/// How a file is laid out.
struct Layout {
    delimiter: u8,
    /// The rows before the data.
    above: usize,
    /// Empty if there is no header.
    names: Vec<String>,
    /// How many cells a row has.
    len: usize,
    columns: Columns,
}

impl Layout {
    /// Finds the delimiter by trying each, since a title may have any characters. That with most cells wins.
    /// Without a header only cells of numbers count, since inputs with numbered columns fit almost any delimiter.
    fn of(start: &[u8], feeder: &Feeder, has_header: Option<bool>) -> Result<Option<Self>> {
        let mut found = None::<(usize, Self)>;
        let mut failure = None::<(usize, Error)>;
        // A lone column keeps its decimal commas, since the first of equals wins.
        for delimiter in *b";\t,|" {
            let rows: Vec<Row> = rows(start, delimiter).take(MOST_ABOVE + 1).map_while(Result::ok).collect();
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
    fn compare_with_earlier_header(&self, feeder: &Feeder) -> Result<()> {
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

    fn check(&self, row: &Row) -> Result<()> {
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
                Err(error().hint("a decimal comma needs quotes, or semicolons between the cells"))
            }
            _ if row.len > wanted || found < wanted => Err(error()),
            _ => Ok(()),
        }
    }
}

/// The numbers of a list without brackets, as in `4 2 7` or `4, 2, 7`.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_whitespace().map(|word| word.strip_suffix(',').unwrap_or(word))
}

/// Adds the contents of a cell: one number, a JSON list, or if it may be a list, numbers between spaces.
fn read_cell(text: &str, may_be_list: bool, notation: &mut Notation, nested: &mut Nested<'_>) -> Result<()> {
    if text.starts_with('[') {
        return json::read_list(text, nested);
    }
    let slot = nested.slot;
    let mut number = |text: &str, nested: &mut Nested<'_>| nested.number(notation.read(text, slot.ty.dtype())?);
    if !may_be_list || slot.width() == Some(1) || (slot.levels == 0 && text.is_empty()) {
        return number(text, nested);
    }
    if text.contains(',') && !text.contains(' ') {
        let error = error!(Data, "a comma in {} may be a decimal mark or part a list", text::excerpt(text));
        return Err(error.hint("write a list as `[10, 20]` or `10 20`"));
    }
    nested.list(|nested| words(text).try_for_each(|word| number(word, nested)))
}

pub(super) fn records(input: Input, feeder: Feeder, has_header: Option<bool>) -> Result<Stream> {
    let mut text = BufReader::new(text::plain(input));
    let mut start = Vec::new();
    let mut lines = 0;
    while lines <= MOST_ABOVE
        && start.len() < MOST_AHEAD
        && let len @ 1.. = text::read_line(&mut text, &mut start)?
    {
        lines += usize::from(start[start.len() - len..].iter().any(u8::is_ascii_alphanumeric));
    }
    let layout = Layout::of(&start, &feeder, has_header)?;
    let delimiter = layout.as_ref().map_or(b',', |layout| layout.delimiter);
    let mut rows = rows(std::io::Cursor::new(start).chain(text), delimiter);
    let Some(layout) = layout else { return rows.next().transpose().map(|_| Box::new(std::iter::empty()) as Stream) };
    layout.columns.remember_inferred(&feeder, &layout.names);
    layout.compare_with_earlier_header(&feeder)?;
    let mut sample = Vec::new();
    let mut bytes = 0;
    for row in rows.by_ref().skip(layout.above).take(SAMPLE) {
        bytes += row.as_ref().map_or(0, |row| row.cells.as_slice().len() + row.cells.len());
        sample.push(row);
        if bytes >= MOST_AHEAD {
            break;
        }
    }

    let mut notation = Notation::new(delimiter != b';' || layout.len == 1);
    for row in sample.iter().flatten() {
        let cells = layout.columns.0.iter().flatten().map(|&column| row.cell(column));
        // A list in brackets is written alike in every locale, so it shows nothing about the other cells.
        for cell in cells.filter(|cell| !cell.starts_with('[')) {
            words(&cell).for_each(|word| _ = notation.read(word, DType::F64));
        }
    }
    let mut record = move |row: &Row| {
        // Files that were joined may repeat their header.
        let last = row.cell(row.len - 1);
        if layout.names.last().is_some_and(|name| last.contains(name.as_str())) && row.names() == layout.names {
            return Ok(None);
        }
        if row.is_quoted_blank() && layout.len > 1 {
            return Ok(None);
        }
        layout.check(row)?;
        let title =
            |column: usize| layout.names.get(column).map_or((column + 1).to_string(), |name| format!("`{name}`"));
        let cell =
            |column, is_alone, nested: &mut Nested<'_>| read_cell(&row.cell(column), is_alone, &mut notation, nested);
        layout.columns.record(&feeder, title, cell).map(Some)
    };
    Ok(Box::new(sample.into_iter().chain(rows).filter_map(move |row| {
        row.and_then(|row| record(&row).map_err(|error| error.context(format_args!("line {}", row.line)))).transpose()
    })))
}

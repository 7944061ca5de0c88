//! Cutting text into rows and cells.

use std::borrow::Cow;
use std::io::{BufReader, Cursor, Read};

use crate::data::files::{Input, text, unreadable};
use crate::error::{Result, ensure, error};
use crate::limits::{COLUMNS, TEXT_RECORD};

/// How many lines may stand above the header.
pub(super) const MOST_ABOVE: usize = 50;
/// Reading ahead, for the header or for the decimal mark, stops early once it has this many bytes.
pub(super) const MOST_AHEAD: usize = 1 << 24;
/// The delimiter of a file with one column of text, which then needs no quotes around commas or semicolons.
pub(super) const NO_DELIMITER: u8 = 0x1f;
/// How many bytes the parser reads at a time.
const BUFFER: usize = 1 << 13;
/// A last line of our own. It goes missing if a quote is never closed, which the parser does not report.
const END: &[u8] = b"\0end";

/// A row that is not blank.
pub(super) struct Row {
    pub(super) line: u64,
    pub(super) cells: csv::ByteRecord,
    /// Up to the last cell that is not blank.
    pub(super) len: usize,
}

impl Row {
    /// The text of a cell as it stands. What is not UTF-8 is taken for Windows-1252, in which Excel saves CSV.
    pub(super) fn text(&self, index: usize) -> Cow<'_, str> {
        let bytes = self.cells.get(index).unwrap_or_default();
        str::from_utf8(bytes).map_or_else(|_| encoding_rs::WINDOWS_1252.decode_without_bom_handling(bytes).0, Cow::from)
    }

    /// The text of a cell, without the spaces around it.
    pub(super) fn cell(&self, index: usize) -> Cow<'_, str> {
        match self.text(index) {
            Cow::Borrowed(text) => text.trim().into(),
            Cow::Owned(text) => text.trim().to_owned().into(),
        }
    }

    /// Its cells as names. Quotes after a space are part of a cell, and NumPy puts `#` before a header.
    pub(super) fn names(&self) -> Vec<String> {
        (0..self.len).map(|index| self.cell(index).trim_matches(['"', '#', ' ', '\u{feff}']).to_owned()).collect()
    }

    /// Which cells are numbers or lists of them, leaving out blank ones.
    pub(super) fn numbers(&self) -> impl Iterator<Item = bool> {
        let is_number = |word: &str| {
            let word = word.replace(',', "").replace('\u{2212}', "-").to_lowercase();
            word.is_empty() || word.parse::<f64>().is_ok() || word.parse::<bool>().is_ok()
        };
        let cells = (0..self.len).map(|index| self.cell(index)).filter(|cell| !cell.is_empty());
        cells.map(move |cell| cell.split(['[', ']', ' ']).all(is_number))
    }

    /// Whether it is `0,1,2`, as pandas names the columns of an array, after any blank for the index.
    pub(super) fn is_count(&self) -> bool {
        let cells = (0..self.len).map(|index| self.cell(index)).skip_while(|cell| cell.is_empty());
        cells.enumerate().all(|(index, cell)| cell == index.to_string())
    }

    /// Whether it is `""`, which is a missing value in a file of one column.
    pub(super) fn is_quoted_blank(&self) -> bool {
        self.cells.len() == 1 && self.cells.as_slice().is_empty()
    }
}

fn rows(text: impl Read, delimiter: u8, has_quoting: bool) -> impl Iterator<Item = Result<Row>> {
    let text = text.chain(&b"\n"[..]).chain(END).chain(&b"\n"[..]).take(0);
    let mut builder = csv::ReaderBuilder::new();
    let mut reader = builder
        .delimiter(delimiter)
        .quoting(has_quoting)
        .has_headers(false)
        .flexible(true)
        .buffer_capacity(BUFFER)
        .from_reader(text);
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
        // A text of spaces is a row too, where there is no other column to show it.
        row.len = row.len.max(usize::from(row.is_quoted_blank() || delimiter == NO_DELIMITER));
        if row.len > COLUMNS {
            return Err(text::too_wide().context(format_args!("line {}", row.line)));
        }
        if row.len > 0 {
            return Ok(Some(row));
        }
    };
    std::iter::from_fn(move || next().transpose())
}

/// The text of a file, with its first lines read ahead so that its layout can be found.
pub(super) struct Opened {
    pub(super) start: Vec<u8>,
    rest: Box<dyn Read + Send>,
}

impl Opened {
    pub(super) fn new(input: Input) -> Result<Self> {
        let mut text = BufReader::new(text::plain(input));
        let mut start = Vec::new();
        let mut lines = 0;
        while lines <= MOST_ABOVE
            && start.len() < MOST_AHEAD
            && let len @ 1.. = text::read_line(&mut text, &mut start)?
        {
            lines += usize::from(start[start.len() - len..].iter().any(u8::is_ascii_alphanumeric));
        }
        Ok(Self { start, rest: Box::new(text) })
    }

    /// All rows, from the start.
    pub(super) fn rows(self, delimiter: u8, has_quoting: bool) -> impl Iterator<Item = Result<Row>> + Send {
        rows(Cursor::new(self.start).chain(self.rest), delimiter, has_quoting)
    }
}

/// The rows that may be a header or stand above one, if the start of a file has this delimiter.
pub(super) fn first_rows(start: &[u8], delimiter: u8) -> Vec<Row> {
    rows(start, delimiter, true).take(MOST_ABOVE + 1).map_while(Result::ok).collect()
}

//! The rows of a CSV file as text.

use std::cmp::Reverse;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use super::layout::Layout;
use super::rows::{NO_DELIMITER, Opened, Row, first_rows};
use crate::data::files::cells::{Cell, Cells, Rows, Wanted, numbered_names};
use crate::data::files::columns::Columns;
use crate::data::files::{Input, text, unreadable};
use crate::error::{Error, Result, error};

pub(in crate::data::files) fn rows(
    path: &Path,
    input: Input,
    wanted: &Wanted,
    has_header: Option<bool>,
) -> Result<Rows> {
    let opened = Opened::new(input)?;
    let layout = match wanted {
        Wanted::Inputs(feeder) => Layout::of(&opened.start, feeder, has_header)?,
        Wanted::Columns(_) => layout_of_text(&opened.start, wanted, has_header, has_extension(path, "txt"))?,
    };
    let Some(layout) = layout else {
        return opened.rows(b',', true).next().transpose().map(|_| Box::new(std::iter::empty()) as Rows);
    };
    let has_quoting = matches!(wanted, Wanted::Inputs(_)) || has_quoting(path, layout.delimiter)?;
    let names = if layout.names.is_empty() { numbered_names(layout.len) } else { layout.names.as_slice().into() };
    let chosen: Arc<[usize]> = layout.columns.firsts();
    let rows = opened.rows(layout.delimiter, has_quoting).skip(layout.above);
    let cells = move |row: Row| {
        // A lone text may well be the name of its column.
        let is_lone_text = layout.delimiter == NO_DELIMITER && row.len == 1;
        let is_record =
            is_lone_text || layout.is_record(&row).map_err(|e| e.context(format_args!("line {}", row.line)))?;
        Ok(is_record.then(|| Cells {
            place: ("line", row.line),
            names: Arc::clone(&names),
            cells: (0..layout.len).map(|column| Cell::Text(row.text(column).into_owned())).collect(),
            chosen: Arc::clone(&chosen),
        }))
    };
    Ok(Box::new(rows.filter_map(move |row| row.and_then(&cells).transpose())))
}

/// Finds the delimiter and the header of a file of texts, which may have any delimiter in them.
///
/// Any of the first rows that has the wanted columns under some delimiter may be the header, if the rows above it are
/// narrower. One that is as wide as most rows wins, then the widest, and then the first.
fn layout_of_text(start: &[u8], wanted: &Wanted, has_header: Option<bool>, is_txt: bool) -> Result<Option<Layout>> {
    let is_headless = has_header == Some(false);
    if has_header.is_none() && wanted.has_numbers() {
        let error = error!(Data, "a number may be the place of a column, or its name in a header");
        return Err(error.hint("say which with `Files::header`"));
    }
    let mut candidates = Vec::new();
    let mut failures = Vec::<(_, Error)>::new();
    for delimiter in [b',', b'\t', b';', b'|', NO_DELIMITER] {
        // With no header to show otherwise, the commas of plain lines are text.
        if is_txt && is_headless && ![b'\t', NO_DELIMITER].contains(&delimiter) {
            continue;
        }
        let rows = first_rows(start, delimiter);
        for (index, row) in rows.iter().enumerate().take(if is_headless { 1 } else { usize::MAX }) {
            let width = row.cells.len();
            if delimiter != NO_DELIMITER && rows[..index].iter().any(|above| above.len >= row.len) {
                continue;
            }
            let is_usual =
                2 * rows[index..].iter().filter(|other| other.cells.len() == width).count() > rows.len() - index;
            let rank = (is_usual, width, Reverse(row.line));
            let len = if is_headless { width } else { row.len };
            let names = if is_headless { Vec::new() } else { row.names() };
            match if is_headless { wanted.numbered(len) } else { wanted.named(&names) } {
                Ok(_) if width == 1 && delimiter != NO_DELIMITER => {}
                Ok(chosen) => {
                    let above = index + usize::from(!is_headless);
                    let columns = Columns(chosen.iter().map(|&column| vec![column]).collect());
                    candidates.push((rank, Layout { delimiter, above, names, len, columns }));
                }
                Err(error) if index == 0 => failures.push((rank, error.context(format_args!("line {}", row.line)))),
                Err(_) => {}
            }
        }
    }
    let failure = failures.into_iter().min_by_key(|(rank, _)| Reverse(*rank));
    match (candidates.into_iter().min_by_key(|(rank, _)| Reverse(*rank)), failure) {
        (None, Some((_, error))) if is_headless => Err(error),
        (None, Some((_, error))) => {
            Err(error.note("without a header, columns go by their numbers; say so with `Files::header`"))
        }
        (best, _) => Ok(best.map(|(_, layout)| layout)),
    }
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.to_string_lossy().to_lowercase().trim_end_matches(".gz").rsplit('.').next() == Some(extension)
}

/// Whether quotes enclose cells. Many programs write TSV and plain lines with no quoting, so that quotes are mere text. One
/// quote that closes in the middle of a cell shows that. In CSV it is a mistake, by which whole rows could be lost.
fn has_quoting(path: &Path, delimiter: u8) -> Result<bool> {
    if delimiter == NO_DELIMITER && has_extension(path, "txt") {
        return Ok(false);
    }
    let Some(line) = line_of_stray_quote(text::plain(Input::open(path)?), delimiter)? else { return Ok(true) };
    if b",;".contains(&delimiter) || (delimiter == NO_DELIMITER && has_extension(path, "csv")) {
        let error = error!(Format, "line {line}: a cell starts with a quote, but goes on after the closing one");
        return Err(error.hint("put the whole cell in quotes, and double those in its text"));
    }
    Ok(false)
}

/// The line of the first cell that starts with a quote, and has more than spaces after the one that closes it.
fn line_of_stray_quote(text: impl Read, delimiter: u8) -> Result<Option<u64>> {
    #[derive(Clone, Copy)]
    enum State {
        Start,
        Plain,
        Quoted,
        Closed,
    }

    let mut state = State::Start;
    let mut line = 1;
    let mut opening_line = 1;
    for byte in BufReader::new(text).bytes() {
        let byte = byte.map_err(unreadable)?;
        line += u64::from(byte == b'\n');
        state = match (state, byte) {
            (State::Quoted, b'"') => State::Closed,
            (State::Quoted, _) | (State::Closed, b'"') => State::Quoted,
            _ if byte == delimiter || byte == b'\n' => State::Start,
            (State::Start, b'"') => {
                opening_line = line;
                State::Quoted
            }
            (State::Closed, b' ') => State::Closed,
            (State::Closed, _) => return Ok(Some(opening_line)),
            _ => State::Plain,
        };
    }
    Ok(None)
}

//! CSV and TSV, as people save them.

mod layout;
mod rows;
pub(super) mod table;

use self::layout::Layout;
use self::rows::{MOST_AHEAD, Opened, Row};
use super::numbers::Notation;
use super::{Input, json, text};
use crate::data::nested::Nested;
use crate::data::{Feeder, Stream};
use crate::error::{Result, error};
use crate::tensor::DType;

/// How many rows are read ahead to learn the decimal mark.
const SAMPLE: usize = 200;

/// The numbers of a list without brackets, as in `4 2 7` or `4, 2, 7`.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_whitespace().map(|word| word.strip_suffix(',').unwrap_or(word))
}

/// Adds the contents of a cell: a label, one number, a JSON list, or if it may be a list, numbers between spaces.
fn read_cell(text: &str, may_be_list: bool, notation: &mut Notation, nested: &mut Nested<'_>) -> Result<()> {
    if nested.slot.classes.is_some() {
        return nested.label(text);
    }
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
    let opened = Opened::new(input)?;
    let layout = Layout::of(&opened.start, &feeder, has_header)?;
    let delimiter = layout.as_ref().map_or(b',', |layout| layout.delimiter);
    let mut rows = opened.rows(delimiter, true);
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
        let numeric = feeder.slots.iter().zip(&layout.columns.0).filter(|(slot, _)| slot.classes.is_none());
        let cells = numeric.flat_map(|(_, columns)| columns).map(|&column| row.cell(column));
        // A list in brackets is written alike in every locale, so it shows nothing about the other cells.
        for cell in cells.filter(|cell| !cell.starts_with('[')) {
            words(&cell).for_each(|word| _ = notation.read(word, DType::F64));
        }
    }
    let mut record = move |row: &Row| {
        if !layout.is_record(row)? {
            return Ok(None);
        }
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

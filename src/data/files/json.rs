//! JSON Lines: an object or a list on each line.
//!
//! No tree of JSON values is built, since that would take dozens of times the memory of the text. A line is split into
//! its columns, and those that the inputs need are parsed straight into their tensors.

use std::fmt;
use std::io::BufReader;
use std::sync::Arc;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::cells::{Cell, Cells, Rows, Wanted, numbered_names};
use super::columns::Columns;
use super::text::{self, excerpt};
use super::{Input, numbers};
use crate::data::nested::Nested;
use crate::data::{Feeder, Stream};
use crate::error::{Error, Result, error};
use crate::limits::COLUMNS;
use crate::tensor::{Record, Scalar};

/// Adds the numbers of a JSON value while it is parsed.
struct Adder<'a, 'slot> {
    nested: &'a mut Nested<'slot>,
    /// Why a value was refused. The parser's own error type cannot carry that.
    refusal: &'a mut Option<Error>,
}

impl Adder<'_, '_> {
    fn add<E: de::Error>(self, number: Result<Scalar>) -> Result<(), E> {
        number.and_then(|number| self.nested.number(number)).map_err(|error| {
            *self.refusal = Some(error);
            E::custom("refused")
        })
    }
}

impl<'de> DeserializeSeed<'de> for Adder<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Adder<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number or a list")
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<(), E> {
        self.add(Ok(truth.into()))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.add(Ok(Scalar::Int(number.into())))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        self.add(Ok(Scalar::Int(number.into())))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<(), E> {
        self.add(Ok(Scalar::Real(number)))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.add(numbers::plain(text.trim()))
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.add(Err(error!(Data, "null is no number")))
    }

    fn visit_map<A: MapAccess<'de>>(self, _: A) -> Result<(), A::Error> {
        self.add(Err(error!(Data, "an object is no number")))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.nested.list(|nested| {
            while items.next_element_seed(Adder { nested, refusal: self.refusal })?.is_some() {}
            Ok(())
        })
    }
}

/// Adds the value that `json` is the text of. `invalid` makes the error if it is no JSON.
fn add(json: &str, nested: &mut Nested<'_>, invalid: impl FnOnce(serde_json::Error) -> Error) -> Result<()> {
    let mut parser = serde_json::Deserializer::from_str(json);
    let mut refusal = None;
    let parsed = Adder { nested, refusal: &mut refusal }.deserialize(&mut parser).and_then(|()| parser.end());
    parsed.map_err(|why| refusal.unwrap_or_else(|| invalid(why)))
}

/// Adds a list that is the text of a cell. NumPy writes one without commas.
pub(super) fn read_list(text: &str, nested: &mut Nested<'_>) -> Result<()> {
    let invalid = |_| error!(Data, "{} is no list of numbers", excerpt(text));
    if text.contains(',') {
        return add(text, nested, invalid);
    }
    let mut json = String::new();
    for word in text.replace('[', " [ ").replace(']', " ] ").split_whitespace() {
        if word != "]" && !json.is_empty() && !json.ends_with('[') {
            json.push(',');
        }
        // As a string, a number may have forms that JSON lacks, such as `1.`.
        json += &if ["[", "]"].contains(&word) { word.to_owned() } else { format!("{word:?}") };
    }
    add(&json, nested, invalid)
}

fn invalid_json(why: serde_json::Error, json: &str) -> Error {
    let why = why.to_string().replace("line 1 column", "character");
    let error = error!(Format, "this is not valid JSON: {why}");
    let is_python = json.contains("NaN") || json.contains("Infinity");
    if is_python { error.hint("JSON has no NaN or Infinity, though Python writes them") } else { error }
}

/// The columns of a line, each still as text.
#[derive(Default)]
struct RawCells<'a> {
    /// The keys of an object. A list has none.
    names: Vec<String>,
    /// Parsing stops when these are more than the limit.
    values: Vec<&'a RawValue>,
}

impl<'a> RawCells<'a> {
    fn of(line: &'a str) -> Result<Self> {
        let mut cells = Self::default();
        let mut parser = serde_json::Deserializer::from_str(line);
        match parser.deserialize_any(&mut cells).and_then(|()| parser.end()) {
            _ if cells.values.len() > COLUMNS => Err(text::too_wide()),
            Ok(()) => Ok(cells),
            Err(why) => Err(match cells.names.get(cells.values.len()) {
                Some(unfinished) => invalid_json(why, line).context(format_args!("column `{unfinished}`")),
                None => invalid_json(why, line),
            }),
        }
    }
}

impl<'de> Visitor<'de> for &mut RawCells<'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while self.values.len() <= COLUMNS
            && let Some(name) = entries.next_key()?
        {
            self.names.push(name);
            self.values.push(entries.next_value()?);
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while self.values.len() <= COLUMNS
            && let Some(value) = items.next_element()?
        {
            self.values.push(value);
        }
        Ok(())
    }
}

/// Whether a line is a list. It is an error unless it is that or an object.
fn is_list(line: &str) -> Result<bool> {
    let first_item = line.strip_prefix('[').map(str::trim_start);
    if line == "{" || first_item.is_some_and(|item| item.is_empty() || item.starts_with('{')) {
        return Err(error!(Format, "the file is one JSON document, but JSON Lines has one record on each line"));
    }
    let is_list = first_item.is_some();
    if !is_list && !line.starts_with('{') {
        return Err(error!(Format, "expected a JSON object or list, not {}", excerpt(line)));
    }
    Ok(is_list)
}

fn cell_of(json: &str) -> Result<Cell> {
    match json.starts_with('"') {
        true => serde_json::from_str(json).map(Cell::Text).map_err(|why| invalid_json(why, json)),
        false => Ok(Cell::Json(json.to_owned())),
    }
}

/// The keys of the last line, with the columns that they gave.
type Known = Option<(Vec<String>, Columns)>;

fn record(line: &str, feeder: &Feeder, known: &mut Known) -> Result<Record> {
    let add_column = |json: &str, nested: &mut Nested<'_>| match nested.slot.classes {
        Some(_) => nested.label(cell_of(json)?.text().trim()),
        None => add(json, nested, |why| invalid_json(why, json)),
    };
    let is_list = is_list(line)?;
    // If the only input is ragged, a list is its sequence.
    if let [slot] = &feeder.slots[..]
        && is_list
        && slot.levels > 0
        && slot.columns.is_empty()
    {
        let title = |_| format!("`{}`", slot.name);
        return Columns(vec![vec![0]]).record(feeder, title, |_, _, nested| add_column(line, nested));
    }
    let RawCells { names, values } = RawCells::of(line)?;
    let cell = |column: usize, _, nested: &mut Nested<'_>| add_column(values[column].get(), nested);
    if is_list {
        return Columns::in_order(feeder, values.len())?.record(feeder, |column| (column + 1).to_string(), cell);
    }
    let (names, columns) = match known.take().filter(|(known, _)| *known == names) {
        Some(same) => known.insert(same),
        None => {
            let columns = Columns::named(feeder, &names)?;
            columns.remember_inferred(feeder, &names);
            known.insert((names, columns))
        }
    };
    columns.record(feeder, |column| format!("`{}`", names[column]), cell)
}

/// What `read` makes of each line that is not blank, and of its number.
fn map_lines<T>(
    input: Input,
    mut read: impl FnMut(&[u8], u64) -> Result<T> + Send,
) -> impl Iterator<Item = Result<T>> + Send {
    let mut text = BufReader::new(text::plain(input));
    let lines = std::iter::from_fn(move || {
        let mut line = Vec::new();
        text::read_line(&mut text, &mut line).map(|len| (len > 0).then_some(line)).transpose()
    });
    lines.zip(1u64..).filter_map(move |(line, number)| {
        let is_blank = |line: &[u8]| trimmed(&String::from_utf8_lossy(line)).is_empty();
        let item = line.and_then(|line| (!is_blank(&line)).then(|| read(&line, number)).transpose());
        item.map_err(|error| error.context(format_args!("line {number}"))).transpose()
    })
}

fn trimmed(line: &str) -> &str {
    line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

pub(super) fn records(input: Input, feeder: Feeder) -> Stream {
    let mut known = None;
    Box::new(map_lines(input, move |line, _| record(trimmed(&String::from_utf8_lossy(line)), &feeder, &mut known)))
}

/// The lines as rows of a table.
pub(super) fn rows(input: Input, wanted: Wanted) -> Rows {
    Box::new(map_lines(input, move |line, number| {
        let line = trimmed(str::from_utf8(line).map_err(|_| error!(Format, "the text is not UTF-8"))?);
        let is_list = is_list(line)?;
        let RawCells { names, values } = RawCells::of(line)?;
        let (chosen, names) = match is_list {
            true => (wanted.numbered(values.len())?, numbered_names(values.len())),
            false => (wanted.named(&names)?, Arc::from(names)),
        };
        let cells = values.iter().map(|value| cell_of(value.get())).collect::<Result<_>>()?;
        Ok(Cells { place: ("line", number), names, cells, chosen })
    }))
}

//! JSON Lines: an object or a list on each line.
//!
//! No tree of JSON values is built, since that would take dozens of times the memory of the text. A line is split into
//! its columns, and those that the inputs need are parsed straight into their tensors.

use std::fmt;
use std::io::BufReader;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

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
struct Cells<'a> {
    /// The keys of an object. A list has none.
    names: Vec<String>,
    /// Parsing stops when these are more than the limit.
    values: Vec<&'a RawValue>,
}

impl<'a> Cells<'a> {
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

impl<'de> Visitor<'de> for &mut Cells<'de> {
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

/// The keys of the last line, with the columns that they gave.
type Known = Option<(Vec<String>, Columns)>;

fn record(line: &str, feeder: &Feeder, known: &mut Known) -> Result<Record> {
    let add_column = |json: &str, nested: &mut Nested<'_>| add(json, nested, |why| invalid_json(why, json));
    let first_item = line.strip_prefix('[').map(str::trim_start);
    if line == "{" || first_item.is_some_and(|item| item.is_empty() || item.starts_with('{')) {
        return Err(error!(Format, "the file is one JSON document, but JSON Lines has one record on each line"));
    }
    let is_list = first_item.is_some();
    if !is_list && !line.starts_with('{') {
        return Err(error!(Format, "expected a JSON object or list, not {}", excerpt(line)));
    }
    // If the only input is ragged, a list is its sequence.
    if let [slot] = &feeder.slots[..]
        && is_list
        && slot.levels > 0
        && slot.columns.is_empty()
    {
        let title = |_| format!("`{}`", slot.name);
        return Columns(vec![vec![0]]).record(feeder, title, |_, _, nested| add_column(line, nested));
    }
    let Cells { names, values } = Cells::of(line)?;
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

pub(super) fn records(input: Input, feeder: Feeder) -> Stream {
    let mut text = BufReader::new(text::plain(input));
    let mut known = None;
    let lines = std::iter::from_fn(move || {
        let mut line = Vec::new();
        text::read_line(&mut text, &mut line).map(|len| (len > 0).then_some(line)).transpose()
    });
    Box::new(lines.zip(1u64..).filter_map(move |(line, number)| {
        let record = line.and_then(|line| {
            let line = String::from_utf8_lossy(&line);
            let line = line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            (!line.is_empty()).then(|| record(line, &feeder, &mut known)).transpose()
        });
        record.map_err(|error| error.context(format_args!("line {number}"))).transpose()
    }))
}

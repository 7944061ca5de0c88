//! JSON Lines: an object or a list on each line.

use std::io::BufReader;

use serde_json::Value as Json;

use super::columns::Columns;
use super::text::{self, excerpt};
use super::{Input, numbers};
use crate::data::feeder::Slot;
use crate::data::nested::{Nested, exactly};
use crate::data::{Feeder, Stream};
use crate::error::{Result, error};
use crate::tensor::{Record, Scalar};

fn add(json: &Json, slot: &Slot, nested: &mut Nested) -> Result<()> {
    let number = match json {
        Json::Array(items) => return nested.list(|nested| items.iter().try_for_each(|item| add(item, slot, nested))),
        Json::Bool(truth) => Scalar::from(*truth),
        Json::Number(number) => number.as_i128().map_or(Scalar::Real(number.as_f64().unwrap_or(f64::NAN)), Scalar::Int),
        Json::String(text) => numbers::plain(text.trim())?,
        Json::Null => return Err(error!(Data, "null is no number")),
        Json::Object(_) => return Err(error!(Data, "an object is no number")),
    };
    exactly(number, slot.ty.dtype()).map(|number| nested.number(number))
}

/// Adds a list that is the text of a cell. NumPy writes one without commas.
pub(super) fn read_list(text: &str, slot: &Slot, nested: &mut Nested) -> Result<()> {
    let with_commas = || {
        let spaced = text.replace('[', " [ ").replace(']', " ] ");
        let words = spaced
            .split_whitespace()
            .map(|word| if ["[", "]"].contains(&word) { word.to_owned() } else { format!("{word:?}") });
        words.collect::<Vec<_>>().join(",").replace("[,", "[").replace(",]", "]")
    };
    let json = if text.contains(',') { serde_json::from_str(text) } else { serde_json::from_str(&with_commas()) };
    add(&json.map_err(|_| error!(Data, "{} is no list of numbers", excerpt(text)))?, slot, nested)
}

/// The keys of the last line, with the columns that they gave.
type Known = Option<(Vec<String>, Columns)>;

fn record(line: &str, feeder: &Feeder, known: &mut Known) -> Result<Record> {
    let document = "the file is one JSON document, but JSON Lines has one record on each line";
    let (names, values): (Vec<String>, Vec<Json>) = match serde_json::from_str(line) {
        Ok(Json::Object(object)) => object.into_iter().unzip(),
        Ok(Json::Array(items)) if items.iter().any(Json::is_object) => return Err(error!(Format, "{document}")),
        Ok(Json::Array(items)) if feeder.slots.len() == 1 && feeder.slots[0].levels > 0 => {
            (vec![feeder.slots[0].sources()[0].clone()], vec![Json::Array(items)])
        }
        Ok(Json::Array(items)) => {
            let cell = |column: usize, slot: &Slot, nested: &mut Nested| add(&items[column], slot, nested);
            return Columns::in_order(feeder, items.len())?.record(feeder, |column| (column + 1).to_string(), cell);
        }
        Err(_) if ["[", "{"].contains(&line) || line.starts_with("[{") => return Err(error!(Format, "{document}")),
        Err(why) if line.starts_with(['{', '[']) => {
            let why = why.to_string().replace("line 1 column", "character");
            let error = error!(Format, "this is not valid JSON: {why}");
            let is_python = line.contains("NaN") || line.contains("Infinity");
            return Err(if is_python {
                error.hint("JSON has no NaN or Infinity, though Python writes them")
            } else {
                error
            });
        }
        _ => return Err(error!(Format, "expected a JSON object or list, not {}", excerpt(line))),
    };
    let (names, columns) = match known.take().filter(|(known, _)| *known == names) {
        Some(same) => known.insert(same),
        None => {
            let columns = Columns::named(feeder, &names)?;
            columns.remember_inferred(feeder, &names);
            known.insert((names, columns))
        }
    };
    columns.record(
        feeder,
        |column| format!("`{}`", names[column]),
        |column, slot, nested| add(&values[column], slot, nested),
    )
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

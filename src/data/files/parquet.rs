//! Parquet, a page at a time and only the columns that are needed.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parquet::basic::{ConvertedType, LogicalType, Type as PhysicalType};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;
use serde_json::Value as Json;

use super::cells::{Cell, Cells, Rows, Wanted};
use super::columns::Columns;
use super::numbers;
use crate::data::nested::Nested;
use crate::data::{Feeder, Stream};
use crate::error::{Result, error};
use crate::tensor::{Scalar, Stored};

/// Calls the crate, which panics on some damaged files and on types that it lacks.
fn attempt<T>(call: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err(ParquetError::General("its data is not valid".into())));
    outcome.map_err(|why| error!(Format, "the file is damaged or not supported: {why}"))
}

/// What a column or any part of it holds, if that is known not to be numbers. The schema must tell, since the crate
/// gives some such values as plain integers, as it does times in nanoseconds, and panics on others.
fn other_than_numbers(column: &Type) -> Option<&'static str> {
    if column.is_group() {
        return column.get_fields().iter().find_map(|field| other_than_numbers(field));
    }
    let info = column.get_basic_info();
    match (info.logical_type_ref(), info.converted_type()) {
        (Some(LogicalType::Date), _) | (_, ConvertedType::DATE) => Some("dates"),
        (Some(LogicalType::Time(_)), _) | (_, ConvertedType::TIME_MILLIS | ConvertedType::TIME_MICROS) => Some("times"),
        (Some(LogicalType::Timestamp(_)), _)
        | (_, ConvertedType::TIMESTAMP_MILLIS | ConvertedType::TIMESTAMP_MICROS) => Some("timestamps"),
        _ if column.get_physical_type() == PhysicalType::INT96 => Some("timestamps"),
        (_, ConvertedType::INTERVAL) => Some("intervals"),
        (Some(LogicalType::_Unknown { .. }), _) => Some("values of an unknown type"),
        _ => None,
    }
}

/// The value of a decimal's text. A whole one is an integer, so that it keeps all its digits.
fn decimal(text: &str) -> Result<Scalar> {
    match text.split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => numbers::plain(whole),
        _ => numbers::plain(text),
    }
}

fn add(field: &Field, nested: &mut Nested<'_>) -> Result<()> {
    if nested.slot.classes.is_some() {
        return nested.label(cell_of(field)?.text().trim());
    }
    let number = match *field {
        Field::ListInternal(ref list) => {
            return nested.list(|nested| list.elements().iter().try_for_each(|item| add(item, nested)));
        }
        Field::Bool(truth) => Scalar::from(truth),
        Field::Byte(x) => x.to_scalar(),
        Field::Short(x) => x.to_scalar(),
        Field::Int(x) => x.to_scalar(),
        Field::Long(x) => x.to_scalar(),
        Field::UByte(x) => x.to_scalar(),
        Field::UShort(x) => x.to_scalar(),
        Field::UInt(x) => x.to_scalar(),
        Field::ULong(x) => x.to_scalar(),
        Field::Float16(x) => x.to_scalar(),
        Field::Float(x) => x.to_scalar(),
        Field::Double(x) => x.to_scalar(),
        Field::Str(ref text) => numbers::plain(text.trim())?,
        Field::Decimal(_) => decimal(&attempt(|| Ok(field.to_string()))?)?,
        Field::Null => return Err(error!(Data, "null is no number")),
        Field::Group(_) | Field::MapInternal(_) => return Err(error!(Data, "a struct or a map is no number")),
        _ => return Err(error!(Data, "binary data is no number")),
    };
    nested.number(number)
}

/// A value in JSON. What JSON has no form for, such as a date, is a string.
fn json_of(field: &Field) -> Json {
    match field {
        Field::Null => Json::Null,
        Field::Str(text) => text.as_str().into(),
        Field::ListInternal(list) => list.elements().iter().map(json_of).collect(),
        Field::Group(group) => group.get_column_iter().map(|(name, field)| (name.clone(), json_of(field))).collect(),
        other => serde_json::from_str(&other.to_string()).unwrap_or_else(|_| other.to_string().into()),
    }
}

fn cell_of(field: &Field) -> Result<Cell> {
    Ok(match attempt(|| Ok(json_of(field)))? {
        Json::String(text) => Cell::Text(text),
        other => Cell::Json(other.to_string()),
    })
}

/// The records as rows of a table.
pub(super) fn rows(file: File, wanted: &Wanted) -> Result<Rows> {
    let reader = attempt(|| SerializedFileReader::new(file))?;
    let fields = reader.metadata().file_metadata().schema().get_fields();
    let names: Arc<[String]> = fields.iter().map(|field| field.name().to_owned()).collect();
    let chosen = wanted.named(&names)?;
    let mut rows = attempt(|| Ok(RowIter::from_file_into(Box::new(reader))))?;
    let rows = std::iter::from_fn(move || attempt(|| rows.next().transpose()).transpose());
    Ok(Box::new(rows.zip(0..).map(move |(row, number)| {
        let cells = row.and_then(|row| row.get_column_iter().map(|(_, field)| cell_of(field)).collect());
        let cells = cells.map_err(|error| error.context(format_args!("record {number}")))?;
        Ok(Cells { place: ("record", number), names: Arc::clone(&names), cells, chosen: Arc::clone(&chosen) })
    })))
}

pub(super) fn records(file: File, feeder: Feeder) -> Result<Stream> {
    let reader = attempt(|| SerializedFileReader::new(file))?;
    let schema = reader.metadata().file_metadata().schema().clone();
    let names: Vec<_> = schema.get_fields().iter().map(|field| field.name().to_owned()).collect();
    let mut columns = Columns::named(&feeder, &names)?;
    columns.remember_inferred(&feeder, &names);

    let mut needed: Vec<_> = columns.0.iter().flatten().copied().collect();
    needed.sort_unstable();
    needed.dedup();
    for &column in &needed {
        if let Some(contents) = other_than_numbers(&schema.get_fields()[column]) {
            return Err(error!(Data, "column `{}` has {contents}, which are no numbers", names[column]));
        }
    }
    columns.0.iter_mut().flatten().for_each(|column| *column = needed.partition_point(|other| other < column));
    let fields = needed.iter().map(|&column| schema.get_fields()[column].clone()).collect();
    let projection = attempt(|| Type::group_type_builder(schema.name()).with_fields(fields).build())?;
    let mut rows = attempt(|| RowIter::from_file_into(Box::new(reader)).project(Some(projection)))?;
    let mut numbers = 0u64..;

    Ok(Box::new(std::iter::from_fn(move || {
        let row = attempt(|| rows.next().transpose()).transpose()?;
        let number = numbers.next()?;
        let record = row.and_then(|row| {
            let cells = row.into_columns();
            let title = |column: usize| format!("`{}`", names[needed[column]]);
            columns.record(&feeder, title, |column, _, nested| add(&cells[column].1, nested))
        });
        Some(record.map_err(|error| error.context(format_args!("record {number}"))))
    })))
}

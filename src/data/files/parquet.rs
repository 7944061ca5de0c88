//! Parquet, a page at a time and only the columns that are needed.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;

use super::columns::Columns;
use super::numbers;
use crate::data::feeder::Slot;
use crate::data::nested::{Nested, exactly};
use crate::data::{Feeder, Stream};
use crate::error::{Result, error};
use crate::tensor::{Scalar, Stored};

/// Calls the crate, which panics on some damaged files and on types that it lacks.
fn attempt<T>(call: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err(ParquetError::General("its data is not valid".into())));
    outcome.map_err(|why| error!(Format, "the file is damaged or not supported: {why}"))
}

fn add(field: &Field, slot: &Slot, nested: &mut Nested) -> Result<()> {
    let number = match *field {
        Field::ListInternal(ref list) => {
            return nested.list(|nested| list.elements().iter().try_for_each(|item| add(item, slot, nested)));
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
        Field::Decimal(_) => numbers::plain(&field.to_string())?,
        _ => return Err(error!(Data, "{} is no number", field.to_string().chars().take(40).collect::<String>())),
    };
    exactly(number, slot.ty.dtype()).map(|number| nested.number(number))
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
            columns.record(&feeder, title, |column, slot, nested| add(&cells[column].1, slot, nested))
        });
        Some(record.map_err(|error| error.context(format_args!("record {number}"))))
    })))
}

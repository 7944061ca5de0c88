//! Files of whole arrays, whose rows are the records: IDX, `.npy`, `.npz` and safetensors.

use std::fs::File;
use std::io::BufReader;

use super::Input;
use super::columns::{Names, tensor_positions};
use super::header::Header;
use super::npz::Archive;
use crate::data::{Feeder, Stream};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::tensor::{DType, Tensor};

/// A header could claim any number of rows that take no room.
fn require_elements(shape: &[usize]) -> Result<()> {
    ensure!(shape[0] == 0 || !shape.contains(&0), Data, "an array of the shape {shape:?} has nothing in its rows");
    Ok(())
}

impl Header {
    /// The rows of the only array of a file, one at a time unless they do not lie together.
    fn rows(self, mut input: Input, feeder: Feeder) -> Result<Stream> {
        if feeder.slots.len() != 1 {
            let error = error!(Data, "the file has one array, but there are {} inputs", feeder.slots.len());
            return Err(error.hint("open a file for each, and join the readers with `beside`"));
        }
        tensor_positions(&feeder, 1).map_err(|error| error.context("the file has one array"))?;
        let Some((&count, row)) = self.shape.split_first() else { return Err(error!(Data, "the array is a scalar")) };
        require_elements(&self.shape)?;
        let shape = [&[1], row].concat();
        let mut bytes = Vec::new();
        let mut numbers = 0..count;
        let whole = self.is_column_major.then(|| self.read(&mut input, &self.shape, &mut bytes)).transpose()?;
        let mut next = move || {
            let Some(number) = numbers.next() else {
                ensure!(input.is_at_end()?, Format, "the file has more than the {count} rows that it claims");
                return Ok(None);
            };
            let row = whole
                .as_ref()
                .map_or_else(|| self.read(&mut input, &shape, &mut bytes), |whole| whole.part(0, number..number + 1));
            feeder.slots[0].fit_record(number, row).map(|tensor| Some(vec![tensor]))
        };
        Ok(Box::new(std::iter::from_fn(move || next().transpose())))
    }
}

pub(super) fn idx(mut input: Input, feeder: Feeder) -> Result<Stream> {
    Header::of_idx(&mut input)?.rows(input, feeder)
}

pub(super) fn npy(mut input: Input, feeder: Feeder) -> Result<Stream> {
    Header::of_npy(&mut input)?.rows(input, feeder)
}

pub(super) fn npz(file: File, feeder: Feeder) -> Result<Stream> {
    let mut archive = Archive::new(BufReader::new(file))?;
    named_rows(&archive.names.clone(), feeder, |index| archive.array(index))
}

pub(super) fn safetensors(mut input: Input, feeder: Feeder) -> Result<Stream> {
    let bytes = super::safetensors::contents(&mut input)?;
    let tensors = super::safetensors::File::open(super::whole::Contents::of(bytes))?.tensors(&|_| true)?;
    let names: Vec<_> = tensors.keys().cloned().collect();
    named_rows(&names, feeder, |index| Ok(tensors[&names[index]].clone()))
}

/// The rows of the array of each input. That of `x` is grouped into sequences by the array `x.lengths`, and
/// those again by `x.lengths.lengths`.
fn named_rows(names: &[String], feeder: Feeder, mut load: impl FnMut(usize) -> Result<Tensor>) -> Result<Stream> {
    let names = Names::new(names);
    let mut named = |name: &str| {
        let index = names.find(name, "array")?;
        load(index).map_err(|error| error.context(format_args!("array `{name}`")))
    };
    let mut arrays = Vec::new();
    for slot in feeder.slots.iter() {
        let [name] = slot.sources() else {
            return Err(error!(Config, "`{}` cannot be made of several arrays", slot.name));
        };
        let mut array = named(name)?;
        let mut name = name.clone();
        ensure!(!array.shape().is_empty(), Data, "the array `{name}` is a scalar");
        require_elements(array.shape())?;
        for _ in 0..slot.levels {
            name += ".lengths";
            let lengths = named(&name)?;
            let lengths = lengths
                .scalars()
                .map(|length| Ok(crate::data::nested::exactly(length, DType::U64)?.integer() as usize));
            let grouped = lengths.collect::<Result<Vec<_>>>().and_then(|lengths| array.with_lengths(lengths));
            array = grouped
                .map_err(|error: Error| error.with_kind(ErrorKind::Data).context(format_args!("array `{name}`")))?;
        }
        arrays.push(array);
    }
    let count = arrays[0].items(0);
    for (slot, array) in feeder.slots.iter().zip(&arrays) {
        let first = &feeder.slots[0].name;
        let own = array.items(0);
        ensure!(own == count, Data, "`{first}` has {count} records, but `{}` has {own}", slot.name);
    }
    Ok(Box::new((0..count).map(move |number| {
        feeder
            .slots
            .iter()
            .zip(&arrays)
            .map(|(slot, array)| slot.fit_record(number, array.part(0, number..number + 1)))
            .collect()
    })))
}

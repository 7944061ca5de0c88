//! `rillgraph predict` for a model whose inputs are columns of numbers.

use anyhow::{Context, Result, bail, ensure};
use rillgraph::data::{Batch, Feeder, Table, open_files};
use rillgraph::formats::Model;
use rillgraph::{DType, Program, Scope, Tensor};
use serde_json::Value as Json;

use super::{Arguments, Output, OutputDecoder, RowWriter, progress_bar};
use crate::training_record::TrainingRecord;

/// The records of a batch, unless the model fixes that.
const BATCH_SIZE: usize = 256;

pub(super) fn predict(arguments: &Arguments, model: Model, output: Output) -> Result<()> {
    let common = &arguments.common;
    ensure!(common.max_length.is_none(), "--max-length is only for text models");
    let trained = TrainingRecord::of(&model)?;
    let trained_on = trained.prediction.as_deref().filter(|name| model.program.type_of(*name).is_ok());
    let value = match (arguments.prediction.as_deref().or(trained_on), &model.program.outputs()[..]) {
        (Some(name), _) | (None, &[name]) => name.to_owned(),
        (None, outputs) => bail!("say with --prediction which value to write; the outputs are {outputs:?}"),
    };
    let decoder = decoder(&model.program, &value, &trained, arguments.raw)?;
    let predictor = common.predictor(model, &value)?;
    let program = predictor.program();
    let feeder = feeder(program, &trained, &arguments.columns)?;
    let fixed_size = program.inputs().next().and_then(|(_, ty)| ty.shape()[0].fixed());
    // Without a ragged type, records of different sizes cannot share a batch.
    let has_open_rows = program.inputs().any(|(_, ty)| ty.shape()[1..].iter().any(|size| size.fixed().is_none()));
    let batch_size = fixed_size.unwrap_or(if has_open_rows { 1 } else { BATCH_SIZE });

    let batches = open_files(common.files(), &feeder)?.batch(batch_size).double_buffer();
    let table =
        common.data.iter().all(|path| Table::can_read(path)).then(|| Table::for_inputs(common.files(), &feeder));
    let bar = progress_bar(table.as_ref())?;
    let mut rows = table.iter().flat_map(Table::rows);
    let mut writer = RowWriter::new(output, decoder.columns());
    for batch in batches {
        let batch = batch?;
        let count = records(&batch.as_ref()[0]);
        let numbers = || format!("records {} to {}", bar.position(), bar.position() + count as u64 - 1);
        let results = predictor.run(filled(&batch, fixed_size)?.iter()).with_context(numbers)?[0].cast(DType::F64)?;
        ensure!(records(&results) == fixed_size.unwrap_or(count), "`{value}` does not have one item for each record");
        for record in 0..count {
            let row = rows.next().transpose()?;
            let place = || row.as_ref().map_or_else(|| format!("record {}", bar.position()), |row| row.place());
            writer.write(row.as_ref(), &read(&decoder, &results, record).with_context(place)?)?;
            bar.inc(1);
        }
    }
    bar.finish_and_clear();
    writer.finish()
}

/// A model that was trained here is read as its loss has read it. In any other, several floats are the scores of classes.
fn decoder(program: &Program, value: &str, trained: &TrainingRecord, is_raw: bool) -> Result<OutputDecoder> {
    let ty = program.type_of(value)?;
    ensure!(ty.rank() > 0, "`{value}` is one number for a whole batch; name a value for each record with --prediction");
    let width = if ty.rank() == 1 { Some(1) } else { ty.shape()[ty.rank() - 1].fixed() };
    let activation = program.final_activation(value)?.map(|(name, _)| name);
    let is_trained = trained.prediction.as_deref().is_none_or(|name| name == value);
    let labels = if is_trained { trained.labels.clone() } else { Vec::new() };
    Ok(match (trained.loss.as_deref().filter(|_| is_trained), width) {
        _ if !ty.dtype().is_float() => OutputDecoder::Integers,
        _ if is_raw || ty.rank() > 2 => OutputDecoder::Floats,
        (Some("binary-cross-entropy"), Some(1)) => OutputDecoder::Binary { labels, is_logit: activation.is_none() },
        (None, Some(1)) if activation == Some("sigmoid") => OutputDecoder::Binary { labels, is_logit: false },
        (Some("cross-entropy") | None, Some(2..)) if activation != Some("sigmoid") => {
            OutputDecoder::Classes { labels, are_logits: activation.is_none() }
        }
        _ => OutputDecoder::Floats,
    })
}

fn feeder(program: &Program, trained: &TrainingRecord, given: &[(String, Vec<String>)]) -> Result<Feeder> {
    let known = trained.columns.iter().filter(|(input, _)| program.inputs().any(|(own, _)| own == *input));
    let columns = known.chain(given.iter().map(|(input, columns)| (input, columns)));
    Ok(columns
        .into_iter()
        .try_fold(Feeder::new(program.inputs())?, |feeder, (input, columns)| feeder.columns(input, columns))?)
}

/// The feeds of a batch. If the model fixes its size and it is short, its last record is repeated.
fn filled(batch: &Batch, size: Option<usize>) -> Result<Scope> {
    let fill = |tensor: &Tensor| match (size, tensor.shape()) {
        (Some(size), &[rows, ref row @ ..]) if rows < size && tensor.offsets().is_empty() => {
            let bytes = tensor.as_bytes();
            let last = &bytes[bytes.len() - bytes.len() / rows..];
            Tensor::from_bytes(tensor.dtype(), [&[size], row].concat(), &[bytes, &last.repeat(size - rows)].concat())
        }
        _ => Ok(tensor.clone()),
    };
    Ok(batch.into_iter().map(|(name, tensor)| Ok((name, fill(tensor)?))).collect::<rillgraph::Result<_>>()?)
}

/// How many records a tensor is of.
fn records(batch: &Tensor) -> usize {
    batch.offsets().first().map_or(batch.shape()[0], |offsets| offsets.len() - 1)
}

/// The values of the columns for one record of the results, which are f64. A sequence gives lists.
fn read(decoder: &OutputDecoder, results: &Tensor, record: usize) -> Result<Vec<Json>> {
    let width = results.shape()[1..].iter().product::<usize>();
    let numbers = results.as_slice::<f64>()?;
    let row = |row: usize| &numbers[row * width..][..width];
    if results.offsets().is_empty() {
        return decoder.of_item(row(record));
    }
    let [start, end] =
        [record, record + 1].map(|edge| results.offsets().iter().fold(edge, |edge, offsets| offsets[edge]));
    decoder.of_items((start..end).map(row))
}

//! `rillgraph embed`.

use std::io::{Seek, Write};

use anyhow::{Context, Result, bail};
use rillgraph_recipe::extension;
use rillgraph_text::Task;
use serde_json::json;

use super::batches::Job;
use super::load_text;
use crate::paths::cannot_write;
use crate::predict::{Common, Output, OutputDecoder, RowWriter};

const NAME: &str = "embedding";
/// The bytes before the numbers of an array. They are written again at the end, once the rows are counted.
const HEADER: usize = 128;

pub(crate) fn embed(arguments: &Common) -> Result<()> {
    let path = &arguments.out;
    let header: Option<fn(usize, usize) -> Vec<u8>> = match extension(path).as_str() {
        "npy" => Some(npy_header),
        "safetensors" => Some(safetensors_header),
        "jsonl" | "ndjson" => None,
        _ => bail!("{}: embeddings are written as .npy, .safetensors or .jsonl", path.display()),
    };
    let mut output = Output::create(arguments)?;
    let job = Job::new(arguments, load_text(&arguments.model, &arguments.import)?, Task::Embed)?;
    let width = job.predictor.program().type_of(NAME)?.shape().last().and_then(|size| size.fixed());
    let width = width.filter(|&width| width > 0).context("the model's embeddings have no fixed width")?;

    let Some(header) = header else {
        let mut writer = RowWriter::new(output, &[NAME]);
        job.run(|batch, vectors| {
            let mut rows = batch.rows.iter().zip(vectors.as_slice::<f32>()?.chunks(width));
            rows.try_for_each(|(row, vector)| {
                writer.write(Some(row), &[vector.iter().copied().map(OutputDecoder::float).collect()])
            })
        })?;
        return writer.finish();
    };
    let failure = || cannot_write(path);
    let mut rows = 0;
    output.writer.write_all(&[0; HEADER]).with_context(failure)?;
    job.run(|batch, vectors| {
        rows += batch.rows.len();
        output.writer.write_all(vectors.as_bytes()).with_context(failure)
    })?;
    output.writer.rewind().and_then(|()| output.writer.write_all(&header(rows, width))).with_context(failure)?;
    output.finish()
}

fn npy_header(rows: usize, width: usize) -> Vec<u8> {
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";

    let length = HEADER - MAGIC.len() - size_of::<u16>();
    let text = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {width})}}");
    [MAGIC, &(length as u16).to_le_bytes(), format!("{text:<0$}\n", length - 1).as_bytes()].concat()
}

fn safetensors_header(rows: usize, width: usize) -> Vec<u8> {
    let length = HEADER - size_of::<u64>();
    let bytes = rows * width * size_of::<f32>();
    let text = json!({ NAME: { "dtype": "F32", "shape": [rows, width], "data_offsets": [0, bytes] } }).to_string();
    [&(length as u64).to_le_bytes(), format!("{text:<length$}").as_bytes()].concat()
}

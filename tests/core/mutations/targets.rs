//! Each of our parsers, from bytes through to a run. The fuzzers use them too.
//!
//! Checksums and lengths would stop nearly any change at the door, so the formats that have those are made from a
//! form that lacks them.

use std::io::{Cursor, Write};

use rillgraph::data::{Feeder, RecordIo, Table, open_files};
use rillgraph::formats::onnx::Import;
use rillgraph::formats::{Model, pytorch};
use rillgraph::{DType, Error, ErrorKind, Executor, Result, Tensor, Type};
use serde_json::{Map, Value as Json};

const MOST_DATA: u64 = 1 << 18;

/// Ones, with two of whatever has no fixed size.
fn feed(ty: &Type) -> Option<Tensor> {
    let levels = ty.shape().first().map_or(0, |rows| rows.to_string().matches('/').count().min(4));
    let size = |(axis, dim): (usize, &rillgraph::Dim)| dim.fixed().unwrap_or(if axis == 0 { 2 << levels } else { 2 });
    let shape = Vec::from_iter(ty.shape().iter().enumerate().map(size));
    let count =
        shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size)).filter(|&count| count < 1 << 16)?;
    let ones = Tensor::from_bytes(DType::U8, shape, &vec![1; count]).and_then(|ones| ones.cast(ty.dtype()));
    ones.and_then(|ones| (0..levels).try_fold(ones, |it, level| it.with_lengths(vec![2; 1 << (levels - level)]))).ok()
}

/// A `while` is only compiled, since it need not end.
fn exercise(Model { program, scope, .. }: Model) -> Result<()> {
    let feeds = Vec::from_iter(program.inputs().filter_map(|(name, ty)| Some((name, feed(ty)?))));
    let (feeds, fetches) = (feeds.iter().map(|(name, tensor)| (*name, tensor)), program.outputs());
    let mut executor = Executor::new().with_threads(1).with_memory_limit(1 << 22).stressed().with_scope(scope);
    let text = program.to_string();
    match text.contains("= while") || text.contains("= repeat") {
        true => executor.explain(&program, feeds, &fetches).map(drop),
        false => executor.run(&program, feeds, &fetches).map(drop),
    }
}

/// From a header in which the program is no text but an object. All data is zero.
pub fn rill(form: &[u8]) -> Result<()> {
    let Ok(mut header) = serde_json::from_slice::<Map<String, Json>>(form) else {
        return Model::from_bytes(form).map(drop);
    };
    if let Some(program) = header.get_mut("__metadata__").and_then(|metadata| metadata.get_mut("rillgraph.program")) {
        *program = program.to_string().into();
    }
    let len = header.values().filter_map(|entry| entry["data_offsets"][1].as_u64()).max().unwrap_or(0);
    let header = Json::from(header).to_string();
    let mut file = [&header.len().to_le_bytes(), header.as_bytes(), &vec![0; len.min(MOST_DATA) as usize]].concat();
    let digits = 8 + r#"{"__metadata__":{"rillgraph.checksum":""#.len();
    if let Some((before, [_, _, _, _, _, _, _, _, after @ ..])) = file.split_at_checked(digits) {
        let checksum = format!("{:08x}", crc32fast::hash(&[before, after].concat()));
        file[digits..digits + 8].copy_from_slice(checksum.as_bytes());
    }
    exercise(Model::from_bytes(&file)?)
}

pub fn onnx(file: &[u8]) -> Result<()> {
    exercise(Import::new().from_bytes(file)?)
}

/// From an object of the archive's entries, in which a number stands for so many zero bytes.
pub fn pt2(form: &[u8]) -> Result<()> {
    let Ok(entries) = serde_json::from_slice::<Map<String, Json>>(form) else {
        return pytorch::from_bytes(form).map(drop);
    };
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, entry) in entries {
        let contents =
            entry.as_u64().map_or_else(|| entry.to_string().into(), |len| vec![0; len.min(MOST_DATA) as usize]);
        let options = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        _ = zip.start_file(name, options).map(|()| zip.write_all(&contents));
    }
    exercise(pytorch::from_bytes(&zip.finish().unwrap().into_inner())?)
}

fn on_disk(extension: &str, contents: &[u8]) -> tempfile::TempPath {
    let mut file = tempfile::Builder::new().suffix(extension).tempfile().unwrap();
    file.write_all(contents).unwrap();
    file.into_temp_path()
}

/// From one chunk, whose checksum and size are mended.
pub fn recordio(chunk: &[u8]) -> Result<()> {
    let mut file = chunk.to_vec();
    if let Some((header, payload)) = file.split_at_mut_checked(20) {
        header[8..12].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
        header[16..].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    }
    RecordIo::read(on_disk(".recordio", &file))?.try_for_each(|record| record.map(drop))
}

/// IDX and `.npy`, which go by their first bytes; JSON Lines if the first is a brace; and else CSV.
pub fn table(file: &[u8]) -> Result<()> {
    let (extension, ty) = match file.first() {
        Some(b'{') => (".jsonl", "f64[rows/steps, 2]"),
        Some(0 | 0x93) => (".idx", "f64[rows, width]"),
        _ => (".csv", "f64[rows, 2]"),
    };
    let path = on_disk(extension, file);
    if extension != ".idx" {
        // The command reads texts and labels as cells, with no feeder.
        Table::new([&path], &["x".to_owned()])
            .rows()
            .take(100)
            .map_while(Result::ok)
            .for_each(|row| _ = row.place_of(0));
    }
    open_files([&path], &Feeder::new([("x", ty)])?)?.batch(2).take(100).try_for_each(|batch| batch.map(drop))
}

/// The text of a program. What it is read as must print as a text that is read as the same.
pub fn text(text: &[u8]) -> Result<()> {
    let program = rillgraph::Program::parse(&String::from_utf8_lossy(text))?;
    for printed in [format!("{program}"), format!("{program:#}")] {
        assert_eq!(rillgraph::Program::parse(&printed).unwrap().to_string(), program.to_string());
    }
    exercise(Model::new(&program, &rillgraph::Scope::new()))
}

/// A tensor, a type or a program, in JSON.
pub fn serde(json: &[u8]) -> Result<()> {
    if let Ok(tensor) = serde_json::from_slice::<Tensor>(json) {
        assert_eq!(serde_json::from_value::<Tensor>(serde_json::to_value(&tensor).unwrap()).unwrap(), tensor);
        return Ok(());
    }
    if let Ok(ty) = serde_json::from_slice::<Type>(json) {
        assert_eq!(serde_json::from_value::<Type>(serde_json::to_value(&ty).unwrap()).unwrap(), ty);
        return Ok(());
    }
    let program = serde_json::from_slice(json).map_err(|why| Error::new(ErrorKind::Format, why.to_string()))?;
    exercise(Model::new(&program, &rillgraph::Scope::new()))
}

pub fn types(text: &[u8]) -> Result<()> {
    let ty: Type = String::from_utf8_lossy(text).parse()?;
    assert_eq!(ty.to_string().parse::<Type>().unwrap(), ty);
    let mut program = rillgraph::Program::new();
    program.guard(|g| _ = g.input("x", &ty).flatten(0).sum().named("y"))?;
    exercise(Model::new(&program.pruned(["y"])?, &rillgraph::Scope::new()))
}

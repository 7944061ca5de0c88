//! Files that are damaged behind their checksums. Each must be read or refused, and never panic.
//!
//! With `RILLGRAPH_CORPUS=FOLDER`, the undamaged ones are left there for the fuzzers to start from.

#![expect(unreachable_pub, reason = "the fuzzers are another crate")]

mod check;
pub(crate) mod edit;
mod targets;

use std::io::Read;
use std::path::Path;

use rillgraph::data::RecordIo;
use rillgraph::formats::{Model, onnx, pytorch};
use rillgraph::{Backward, DType, Scope};
use serde_json::{Map, Value as Json};

use self::check::check;
use crate::ops::{OPS, program_of};
use crate::support::{differentiated, ragged};

/// The files of a folder of `fixtures` that end so, in order.
fn fixtures(folder: &str, ending: &str) -> Vec<Vec<u8>> {
    let entries = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(folder).read_dir().unwrap();
    let mut paths =
        Vec::from_iter(entries.map(|it| it.unwrap().path()).filter(|it| it.to_string_lossy().ends_with(ending)));
    paths.sort();
    paths.iter().map(|path| std::fs::read(path).unwrap()).collect()
}

fn archives() -> Vec<Vec<u8>> {
    [fixtures("pt2", ".pt2"), fixtures("pt2/core", ".pt2")].concat()
}

/// Each op with its gradient, and the imported archives.
fn models() -> impl Iterator<Item = Model> {
    let own = OPS.iter().map(|&(_, op)| {
        let mut program = program_of(op, DType::F32).unwrap();
        program.guard(|g| _ = g.var("out").sum().named("loss")).unwrap();
        let program = differentiated(program, Backward::new("loss").also("a"));
        Model::new(&program.pruned(["out", "a@GRAD"]).unwrap(), &Scope::new())
    });
    own.chain(archives().into_iter().map(|file| pytorch::from_bytes(&file).unwrap()))
}

#[test]
fn saved_programs() {
    let form = |file: Vec<u8>| {
        let mut header: Json =
            serde_json::from_slice(&file[8..][..usize::from_le_bytes(*file.first_chunk().unwrap())]).unwrap();
        let program = &mut header["__metadata__"]["rillgraph.program"];
        *program = serde_json::from_str(program.as_str().unwrap()).unwrap();
        header.to_string().into_bytes()
    };
    check("rill", targets::rill, edit::json, 1500, models().map(|model| form(model.to_bytes().unwrap())).collect());
}

#[test]
fn program_texts() {
    let programs = models().map(|model| model.program).chain([crate::parsing::with_every_statement()]);
    let texts = programs.map(|program| format!("{program:#}").into_bytes());
    check("text", targets::text, edit::text, 2500, texts.filter(|text| text.len() < 20_000).collect());
}

#[test]
fn serialized_values() {
    let programs = models().step_by(4).map(|model| serde_json::to_vec(&model.program).unwrap());
    let tensor = serde_json::to_vec(&ragged(0, &[1, 0, 2], 2).with_lengths([2, 1]).unwrap()).unwrap();
    let ty = serde_json::to_vec(&"f32[docs/words, width, 3]".parse::<rillgraph::Type>().unwrap()).unwrap();
    let seeds = programs.filter(|text| text.len() < 20_000).flat_map(|text| [text, tensor.clone(), ty.clone()]);
    check("serde", targets::serde, edit::json, 600, seeds.collect());
}

#[test]
fn onnx_models() {
    check("onnx", targets::onnx, edit::protobuf, 1500, models().filter_map(|it| onnx::to_bytes(&it).ok()).collect());
}

#[test]
fn pt2_archives() {
    let form = |file: Vec<u8>| {
        let mut zip = zip::ZipArchive::new(std::io::Cursor::new(file)).unwrap();
        let entries = (0..zip.len()).filter_map(|index| {
            let (mut entry, mut bytes) = (zip.by_index(index).unwrap(), Vec::new());
            entry.read_to_end(&mut bytes).unwrap();
            let name = entry.name().unwrap().into_owned();
            let json =
                if name.ends_with(".json") { serde_json::from_slice(&bytes).unwrap() } else { bytes.len().into() };
            (!name.ends_with("byteorder")).then_some((name, json))
        });
        serde_json::to_vec(&Map::from_iter(entries)).unwrap()
    };
    check("pt2", targets::pt2, edit::json, 600, archives().into_iter().map(form).collect());
}

#[test]
fn recordio_chunks() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let chunks = [RecordIo::new(), RecordIo::new().uncompressed()].map(|format| {
        format.write(&path, (0..3).map(|seed| Ok([ragged(seed, &[1, 0, 2], 1)]))).unwrap();
        std::fs::read(&path).unwrap()
    });
    check("recordio", targets::recordio, edit::bytes, 2000, chunks.into());
}

#[test]
fn tables() {
    let idx = [&[0, 0, 8, 2, 0, 0, 0, 3, 0, 0, 0, 2][..], &[1; 6]].concat();
    let texts = ["a title\r\na;b\r\n1,5;\"2\"\r\n3;4e2\r\n", "x\n[1 2]\n", "{\"x\": [[1, 2.5]]}\n{\"x\": []}\n"];
    check(
        "table",
        targets::table,
        edit::bytes,
        2000,
        [vec![idx], fixtures("tables", ".npy"), texts.map(Vec::from).into()].concat(),
    );
}

#[test]
fn type_texts() {
    let texts = ["f32[docs/words, 1844, width, 3]", "u8[docs/sentences/words, docs, 0]", "[3, 14]"];
    check("types", targets::types, edit::bytes, 2000, texts.map(Vec::from).into());
}

//! Tests of single passes, as files of IR in `tests/passes`.
//!
//! A file has a line `; passes: NAME, ...`, a program, a line `; expected:`, and the block that those passes make of
//! the program's outputs. With `RILLGRAPH_BLESS=1`, the test writes that block in place of the expected one.

use std::path::Path;

use super::{
    Constancy, attention, convolve, decompose, drop_annotations, fuse, integer, loops, lower, narrow, precompute,
    prune, simplify,
};
use crate::error::Result;
use crate::exec::evaluate;
use crate::ir::{Block, Kind, Program, print, verify};

const PASSES: &str = "; passes:";
const EXPECTED: &str = "; expected:\n";

fn run_pass(name: &str, block: &Block, constancy: &[Constancy]) -> Result<Block> {
    match name {
        "prune" => Ok(block.clone()),
        "drop annotations" => {
            let mut block = block.clone();
            drop_annotations(&mut block);
            Ok(block)
        }
        "find attention" => attention::find_attention(block),
        "compact attention" => attention::compact_attention(block),
        "find integer matmuls" => integer::find_integer_matmuls(block),
        "widen" => decompose::widen_halves(block),
        "lower" => lower::lower(block),
        "narrow kernels" => narrow::choose_narrow_kernels(block),
        "share tables" => narrow::share_tables(block),
        "decompose" => decompose::decompose(block),
        "simplify" => simplify::simplify(block, &evaluate),
        "split matmuls" => loops::split_matmuls(block),
        "hoist" => loops::hoist(block),
        "sink" => loops::sink(block),
        "merge matmuls" => loops::merge_matmuls(block),
        "carry sums" => loops::carry_sums(block),
        "convolve" => convolve::convolve(block),
        "pack" => precompute::prepack_weights(block, constancy),
        "fuse" => Ok(fuse::fuse(block)),
        _ => panic!("there is no pass `{name}`"),
    }
}

/// What the passes that `source` lists make of its program.
fn compile(source: &str) -> Result<String> {
    let program = Program::parse(source)?;
    let graph = &program.graph;
    let declarations = &graph.interface.declarations;
    let constancy = |kind: &Kind| if *kind == Kind::Input { Constancy::PerCall } else { Constancy::AcrossRuns };
    let constancy: Vec<_> = declarations.values().map(|declared| constancy(&declared.kind)).collect();
    let results = program.outputs().into_iter().map(|name| graph.interface.labels[name]).collect();
    let mut block = Block { results, ..graph.block.clone() };
    let passes = source.lines().find_map(|line| line.strip_prefix(PASSES)).expect("the file lists its passes");
    for name in passes.split(',') {
        block = prune(&run_pass(name.trim(), &block, &constancy)?);
        verify(&block)?;
    }
    Ok(print::function(&block, declarations.keys().map(|name| Some(name.as_str()))))
}

#[test]
fn passes_give_the_expected_blocks() {
    let mut failures = Vec::new();
    let paths = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/passes").read_dir().unwrap();
    let paths: Vec<_> = paths.map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty());
    for path in paths {
        let text = std::fs::read_to_string(&path).unwrap();
        let (source, expected) = text.split_once(EXPECTED).expect("the file has an expected block");
        match compile(source) {
            Ok(actual) if actual == expected => {}
            Ok(actual) if std::env::var_os("RILLGRAPH_BLESS").is_some() => {
                std::fs::write(&path, [source, EXPECTED, &actual].concat()).unwrap();
            }
            Ok(actual) => failures.push(format!("{} gives\n{actual}", path.display())),
            Err(error) => failures.push(format!("{}: {error}", path.display())),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

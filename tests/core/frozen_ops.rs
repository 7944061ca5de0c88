//! The files of `fixtures/saved` have every op that can be saved, so a change to the saved form of any op fails a test.

use rillgraph::formats::Model;
use rillgraph::{Executor, Tensor, extend};

use crate::custom::SCALE_ROWS;
use crate::saving::saved_program;
use crate::support::tensor_mismatch;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/saved");

#[test]
fn each_saved_op_is_in_a_frozen_file() {
    extend::register(SCALE_ROWS);
    let paths = std::fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|extension| extension == "rill"));
    let programs = String::from_iter(paths.map(|path| saved_program(&Model::load(path).unwrap())));

    let table = include_str!("../../src/formats/rill/ops.rs").split("\nops! {").nth(1).unwrap();
    let names = Vec::from_iter(table.lines().filter_map(|line| line.strip_prefix("    \"")?.split('"').next()));
    assert!(names.len() > 50, "the table of ops has changed its form");
    for name in names {
        assert!(programs.contains(&format!(r#""op":"{name}""#)), "`{name}` needs a new file in fixtures/saved");
    }
}

#[test]
fn the_later_ops_of_version_1_keep_their_meaning() {
    extend::register(SCALE_ROWS);
    let bytes = std::fs::read(format!("{FOLDER}/later-ops.rill")).unwrap();
    let model = Model::from_bytes(&bytes).unwrap();
    assert!(model.to_bytes().unwrap() == bytes);

    let names = Vec::from_iter(model.scope.iter().filter_map(|(name, _)| name.strip_prefix("expected.")));
    assert_eq!(names.len(), 9);
    let mut executor = Executor::new().with_scope(model.scope.clone());
    for (name, actual) in
        names.iter().zip(executor.run(&model.program, [("scale", &Tensor::scalar(1.5f32))], &names).unwrap())
    {
        let expected = model.scope.get(&format!("expected.{name}")).unwrap();
        assert_eq!(tensor_mismatch(&actual, expected, 1e-4), None, "{name}");
    }
}

//! Importing `.pt2` archives, against what PyTorch has recorded in `fixtures/pt2`.

use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};

use rillgraph::formats::{Model, load_weights, pytorch};
use rillgraph::{DType, ErrorKind, Executor, Tensor};
use serde_json::Value as Json;

use crate::saving::saved_program;
use crate::support::{build, floats, json_list, json_sizes, numbers, run_all};

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/pt2").join(name)
}

fn runs(name: &str) -> Vec<Json> {
    serde_json::from_slice(&std::fs::read(fixture(name).with_extension("json")).unwrap()).unwrap()
}

/// Undefined contents are zeros.
fn tensor(json: &Json) -> Tensor {
    let (name, shape) = (json["dtype"].as_str().unwrap(), json_sizes(&json["shape"]));
    let dtype: DType =
        name.replace("python_", "").replace("float", "f").replace("uint", "u").replace("int", "i").parse().unwrap();
    if json["data"].is_null() {
        return Tensor::zeros(dtype, shape).unwrap();
    }
    let number =
        |x: &Json| x.as_f64().or(x.as_bool().map(f64::from)).unwrap_or_else(|| x.as_str().unwrap().parse().unwrap());
    let data = Tensor::new([json["data"].as_array().unwrap().len()], json_list(&json["data"], number)).unwrap();
    let parts = data.cast(if dtype == DType::Complex64 { DType::F32 } else { dtype }).unwrap();
    Tensor::from_bytes(dtype, shape, parts.as_bytes()).unwrap()
}

fn check(path: &Path) {
    let model = Model::from_bytes(&pytorch::load(path).unwrap().to_bytes().unwrap()).unwrap();
    for run in runs(path.file_stem().unwrap().to_str().unwrap()) {
        let (inputs, mut expected) = (json_list(&run["inputs"], tensor), json_list(&run["outputs"], tensor));
        let (feeds, mut fetches): (Vec<_>, _) =
            (model.program.inputs().map(|it| it.0).zip(&inputs).collect(), model.program.outputs());
        assert_eq!(fetches.len(), expected.len(), "{path:?}");
        let changed = feeds.first().map_or(String::new(), |feed| format!("{}.after", feed.0));
        if path.ends_with("inplace_order.pt2") {
            fetches.push(&changed);
            expected.push(tensor(&run["inputs_after"][0]));
        }
        for optimizes in [true, false] {
            let results =
                Executor::new().with_optimization(optimizes).run(&model.program, feeds.clone(), &fetches).unwrap();
            for ((name, actual), expected) in fetches.iter().zip(&results).zip(&expected) {
                assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()), "{path:?} {name}");
                let is_close = |(a, b): (f64, f64)| a == b || (a - b).abs() <= 1e-4 || (a.is_nan() && b.is_nan());
                assert!(
                    numbers(actual).into_iter().zip(numbers(expected)).all(is_close),
                    "{path:?} {name}: {actual:?}"
                );
            }
        }
    }
}

#[test]
fn archives_give_the_recorded_results() {
    let entries = ["", "core"].into_iter().flat_map(|folder| std::fs::read_dir(fixture(folder)).unwrap());
    let paths: Vec<_> =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("pt2".as_ref())).collect();
    assert_eq!(paths.len(), 34);
    paths.iter().for_each(|path| check(path));
}

#[test]
fn allclose() {
    let program = build(|g| {
        let [a, b] = ["a", "b"].map(|name| g.input(name, "f32[n]"));
        a.allclose(b, 1e-5, 1e-8, false).named("usual");
        a.allclose(b, 1e-5, 1e-8, true).named("with_nans");
    });
    let run = |a: &Tensor, b: &Tensor| run_all(&program, &[("a", a), ("b", b)], ["usual", "with_nans"]).remove(0);
    for recorded in runs("allclose") {
        let inputs = json_list(&recorded["inputs"], tensor);
        assert_eq!(run(&inputs[0], &inputs[1]).to_vec(), json_list(&recorded["outputs"], tensor));
    }
    for (a, b, expected) in [
        (1e4, 10000.05, [true; 2]),
        (f32::INFINITY, f32::INFINITY, [true; 2]),
        (1., f32::INFINITY, [false; 2]),
        (f32::NAN, f32::NAN, [false, true]),
    ] {
        assert_eq!(run(&floats([1], [a]), &floats([1], [b])), expected.map(Tensor::scalar), "{a} and {b}");
    }
}

#[test]
fn tied_weights_are_one_parameter_with_both_names() {
    let program = pytorch::load(fixture("shared_weights.pt2")).unwrap().program;
    let json: Json = serde_json::from_str(&program.diagram().to_json()).unwrap();
    let tied: Vec<_> = json["params"].as_array().unwrap().iter().filter(|param| param["aliases"].is_array()).collect();
    assert_eq!((tied.len(), &tied[0]["kind"]), (1, &"parameter".into()));
}

/// An archive whose entries have been through `edit`, which is given the name of each.
fn edited(name: &str, mut edit: impl FnMut(&mut String, &mut Vec<u8>)) -> Vec<u8> {
    let config = zip::read::Config { archive_offset: zip::read::ArchiveOffset::Known(0) };
    let mut old = zip::ZipArchive::with_config(config, std::fs::File::open(fixture(name)).unwrap()).unwrap();
    let mut new = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..old.len() {
        let (mut entry, mut bytes) = (old.by_index(index).unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        let mut name = entry.name().unwrap().into_owned();
        edit(&mut name, &mut bytes);
        new.start_file(
            name,
            zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored),
        )
        .unwrap();
        new.write_all(&bytes).unwrap();
    }
    new.finish().unwrap().into_inner()
}

/// Imports an archive with these changes to its JSON, which has no spaces, and to the names of its entries.
fn import_changed(archive: &str, changes: &[(&str, &str)]) -> rillgraph::Result<Model> {
    pytorch::from_bytes(&with_changes(archive, changes))
}

fn with_changes(archive: &str, changes: &[(&str, &str)]) -> Vec<u8> {
    let changed = |text: &str| changes.iter().fold(text.to_owned(), |text, (old, new)| text.replace(old, new));
    edited(archive, |name, bytes| {
        if name.ends_with(".json") {
            *bytes = changed(&serde_json::from_slice::<Json>(bytes).unwrap().to_string()).into_bytes();
        }
        *name = changed(name);
    })
}

fn refusal(changes: &[(&str, &str)]) -> rillgraph::Error {
    import_changed("mlp.pt2", changes).unwrap_err()
}

#[test]
fn an_error_names_the_field_that_is_wrong_or_missing() {
    for (old, new, expected) in [
        (r#""target":"#, r#""aim":"#, "`graph_module.graph.nodes[0]`: `target` is missing"),
        (r#""parameter_name":"#, r#""name":"#, "input_specs[0].parameter`: `parameter_name` is missing"),
        (r#""use_pickle":false"#, r#""use_pickle":0"#, ".use_pickle`: expected a boolean, not 0"),
        (r#""strides":[{"as_int":1}]"#, r#""strides":[{"as_int":"1"}]"#, ".strides[0].as_int`: expected an integer"),
        (r#""strides":[{"as_int":1}]"#, r#""strides":[{"as_int":1,"as_none":true}]"#, "an object with one key"),
    ] {
        let error = refusal(&[(old, new)]);
        assert_eq!(error.kind(), ErrorKind::Format);
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn unknown_fields_are_ignored_and_unknown_variants_are_refused_by_name() {
    let newer = import_changed("mlp.pt2", &[(r#""target":"#, r#""novelty":[{}],"target":"#), ("\"kind\":", "\"k\":")]);
    assert_eq!(newer.unwrap().program.to_string(), pytorch::load(fixture("mlp.pt2")).unwrap().program.to_string());
    for (old, new, expected) in [
        (r#""arg":{"as_int":"#, r#""arg":{"as_operator":"#, "an argument of the form `as_operator`"),
        (r#"{"user_input":"#, r#"{"token":"#, "an input of the kind `token`"),
        (r#"{"user_output":"#, r#"{"loss_output":"#, "an output of the kind `loss_output`"),
    ] {
        let error = refusal(&[(old, new)]);
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains(expected), "{error}");
    }
}

/// The forms of argument that the fixtures lack, each in an archive of one node.
#[test]
fn rare_forms_of_arguments_are_read() {
    let x = r#"{"as_tensor":{"name":"x"}}"#;
    let meta = r#"{"dtype":7,"sizes":[{"as_expr":{"expr_str":"Symbol('s0')","hint":null}}],"requires_grad":false,
        "strides":[{"as_int":1}],"storage_offset":{"as_int":0},"layout":7}"#;
    let run = |operator: &str, argument: &str, value: &str| {
        let program = format!(
            r#"{{"schema_version":{{"major":8}},"range_constraints":{{"s0":{{"min_val":null,"max_val":1e30}}}},
            "graph_module":{{"graph":{{"inputs":[{x}],"outputs":[],"tensor_values":{{"x":{meta},"y":{meta}}},
                "nodes":[{{"target":"torch.ops.aten.{operator}","outputs":[{{"as_tensor":{{"name":"y"}}}}],
                    "inputs":[{{"name":"self","arg":{x}}},{{"name":"{argument}","arg":{value}}}]}}]}},
            "signature":{{"input_specs":[{{"user_input":{{"arg":{x}}}}},{{"constant_input":{{"name":"c"}}}}],
                "output_specs":[{{"user_output":{{"arg":{{"as_tensor":{{"name":"y"}}}}}}}}]}}}}}}"#
        );
        let bytes = edited("mlp.pt2", |name, bytes| {
            if name.ends_with("models/model.json") {
                *bytes = program.clone().into_bytes();
            }
        });
        let program = pytorch::from_bytes(&bytes).unwrap().program;
        let [y] = Executor::new().run(&program, [("x", &floats([1], [3.0]))], ["y"]).unwrap();
        numbers(&y)[0]
    };
    let times = |value| run("mul.Tensor", "other", value);
    assert_eq!(times(r#"{"as_float":"-Infinity"}"#), f64::NEG_INFINITY);
    assert!(times(r#"{"as_float":"NaN"}"#).is_nan());
    assert_eq!(times(r#"{"as_float":2}"#), 6.0);
    assert_eq!(times(r#"{"as_sym_float":{"as_float":0.5}}"#), 1.5);
    assert_eq!(times(r#"{"as_sym_bool":{"as_bool":true}}"#), 3.0);
    assert_eq!(times(&format!(r#"{{"as_optional_tensor":{x}}}"#)), 9.0);
    assert_eq!(run("repeat.default", "repeats", r#"{"as_sym_ints":[{"as_int":2}]}"#), 3.0);
}

#[test]
fn an_at_sign_in_an_imported_name_means_nothing() {
    let changes = [(".weight\"", ".weight@1\""), (".running_mean\"", ".running@mean\""), ("\"relu\"", "\"relu@GRAD\"")];
    let imported = import_changed("cnn_bn.pt2", &changes).unwrap();
    let saved = saved_program(&imported);
    assert!(saved.contains(r#""role":"model""#) && saved.ends_with(r#""gradient_of":[["relu@GRAD",null]]}"#));

    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    imported.save(&path).unwrap();
    for model in [&imported, &Model::load(&path).unwrap()] {
        assert_eq!(model.program.without_optimizer().unwrap().to_string(), imported.program.to_string());
        assert_eq!(load_weights(&path, &model.program).unwrap().iter().len(), imported.scope.iter().len());
    }
}

#[test]
fn the_bounds_of_the_export_are_checked() {
    let bytes = edited("dynamic_batch.pt2", |_, bytes| {
        if let Ok(text) = str::from_utf8(bytes) {
            *bytes = text.replace(r#""min_val": 0, "max_val": null"#, r#""min_val": 3, "max_val": 5"#).into_bytes();
        }
    });
    let model = pytorch::from_bytes(&bytes).unwrap();
    let run = |rows: usize| {
        let feed = (model.program.inputs().next().unwrap().0, &Tensor::zeros(DType::F32, [rows, 2, 3]).unwrap());
        Executor::new().run(&model.program, [feed], model.program.outputs()).map(drop).map_err(|it| it.to_string())
    };
    assert_eq!([run(3), run(5)], [Ok(()), Ok(())]);
    assert!(run(2).unwrap_err().starts_with("the model was exported for s77 of at least 3"));
    assert!(run(6).unwrap_err().starts_with("the model was exported for s77 of at most 5"));
}

/// Whether `dynamic_batch.pt2`, saved and loaded again, runs on each batch size from 0 to 7 after these changes.
fn accepted_sizes(change: impl Fn(&mut Json, &str)) -> Vec<usize> {
    let bytes = edited("dynamic_batch.pt2", |name, bytes| {
        if name.ends_with("models/model.json") {
            let mut json: Json = serde_json::from_slice(bytes).unwrap();
            let input = json["graph_module"]["graph"]["inputs"].as_array().unwrap().last().unwrap().clone();
            change(&mut json, input["as_tensor"]["name"].as_str().unwrap());
            *bytes = json.to_string().into_bytes();
        }
    });
    let Model { program, .. } = Model::from_bytes(&pytorch::from_bytes(&bytes).unwrap().to_bytes().unwrap()).unwrap();
    let runs = |rows: &usize| {
        let feed = (program.inputs().next().unwrap().0, &Tensor::zeros(DType::F32, [*rows, 2, 3]).unwrap());
        let refusal = Executor::new().run(&program, [feed], program.outputs()).err().map(|error| error.to_string());
        assert!(refusal.iter().all(|text| text.starts_with("the model was exported for")), "{refusal:?}");
        refusal.is_none()
    };
    (0..8).filter(runs).collect()
}

#[test]
fn the_guards_of_the_export_are_checked() {
    let with_guard = |guard: &'static str| {
        accepted_sizes(move |json, input| json["guards_code"] = [guard.replace("INPUT", input)].into())
    };
    assert_eq!(with_guard("(L['INPUT'].size()[0] % 3) == 0"), [0, 3, 6]);
    assert_eq!(with_guard("math.trunc(0.4*torch.sym_float(L['flat_args'][0].size()[0])) == 1"), [3, 4]);
    assert_eq!(with_guard("L['INPUT'].stride()[0] == 7").len(), 8);
    // One that cannot be evaluated is known to hold only at the size of the export.
    assert_eq!(with_guard("math.cos(L['INPUT'].size()[0]) < 2").len(), 1);
}

#[test]
fn a_guard_that_only_rules_out_an_axis_of_one_is_not_checked() {
    let with_guard = |guard: &'static str| {
        accepted_sizes(move |json, input| {
            json["guards_code"] = [guard.replace('N', &format!("L['{input}'].size()[0]"))].into();
            // The graph gets a record of a tensor with half as many rows.
            let recorded = &mut json["graph_module"]["graph"]["tensor_values"];
            recorded["half"] = recorded[input].clone();
            let size = &mut recorded["half"]["sizes"][0]["as_expr"]["expr_str"];
            *size = format!("FloorDiv({}, Integer(2))", size.as_str().unwrap()).into();
        })
    };
    assert_eq!(with_guard("(N // 2) != 1").len(), 8);
    assert_eq!(with_guard("((N // 2)*(N // 2)) != 1").len(), 8);
    assert_eq!(with_guard("(4 % (4*(N // 2))) != 0").len(), 8);
    assert_eq!(with_guard("(N // 3) != 1"), [0, 1, 2, 6, 7]);
    assert_eq!(with_guard("(N % 2) != 1"), [0, 2, 4, 6]);
    assert_eq!(with_guard("(N // 2) != 2"), [0, 1, 2, 3, 6, 7]);
}

#[test]
fn a_size_that_follows_from_a_symbol_is_checked() {
    let odd = accepted_sizes(|json, input| {
        let size = &mut json["graph_module"]["graph"]["tensor_values"][input]["sizes"][0]["as_expr"]["expr_str"];
        *size = format!("Add(Mul(Integer(2), {}), Integer(1))", size.as_str().unwrap()).into();
    });
    assert_eq!(odd, [1, 3, 5, 7]);
}

#[test]
fn all_that_is_unsupported_is_in_one_error() {
    let error = refusal(&[("aten.relu", "aten.digamma"), ("aten.log_softmax", "acme.fold"), ("\"bias\"", "\"slant\"")]);
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    for part in [
        "the operator aten.digamma.default",
        "the operator acme.fold.int",
        "the argument `slant` of aten.linear.default",
    ] {
        assert!(error.to_string().contains(part), "{error}");
    }
}

#[test]
fn an_unknown_operator_can_be_bound_to_a_function() {
    let bytes = with_changes("mlp.pt2", &[("aten.log_softmax", "acme.fold")]);
    let import = pytorch::Import::new()
        .bind_op("acme.fold", |node| Ok(vec![node.input(0)?.log_softmax(node.integers("dim").unwrap()[0] as isize)]));
    let expected = pytorch::load(fixture("mlp.pt2")).unwrap();
    assert_eq!(import.from_bytes(&bytes).unwrap().program.to_string(), expected.program.to_string());

    let error = pytorch::Import::new().bind_op("acme.fold.int", |_| Ok(Vec::new())).from_bytes(&bytes).unwrap_err();
    assert!(error.to_string().contains("it has 1 results, but its function gives 0"), "{error}");
}

#[test]
fn a_program_may_have_any_name() {
    let renamed = edited("mlp.pt2", |name, _| *name = name.replace("/model_", "/head_").replace("/model.", "/head."));
    let expected = pytorch::load(fixture("mlp.pt2")).unwrap();
    assert_eq!(pytorch::from_bytes(&renamed).unwrap().program.to_string(), expected.program.to_string());
}

#[test]
fn older_and_pickled_archives_say_how_to_export_again() {
    for change in [
        ("model_weights_config.json", "model.pt"),
        ("\"use_pickle\":false", "\"use_pickle\":true"),
        ("\"major\":8", "\"major\":7"),
    ] {
        let error = refusal(&[change]).to_string();
        assert!(error.contains("torch.export.export"), "{error}");
    }
}

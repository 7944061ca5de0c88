//! The formats of data files.

use std::io::Write;
use std::path::{Path, PathBuf};

use rillgraph::data::{Feeder, RecordIo, open_files};
use rillgraph::{ErrorKind, Result, Tensor};
use serde_json::Value;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

fn whole(path: &Path, feeder: &Feeder) -> Result<Vec<Tensor>> {
    let mut reader = open_files([path], feeder)?.batch(1000).double_buffer();
    reader.next().map_or(Ok(Vec::new()), |batch| Ok(batch?.as_ref().to_vec()))
}

/// The one batch of a file with these contents, or its error without the folder.
fn read(name: &str, contents: impl AsRef<[u8]>, feeder: &Feeder) -> Result<Vec<Tensor>, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), contents).unwrap();
    let prefix = folder.path().join("").display().to_string();
    whole(&folder.path().join(name), feeder).map_err(|error| error.to_string().replace(&prefix, ""))
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn recorded(name: &str) -> Vec<Vec<Tensor>> {
    let tensor = |json: &Value| {
        let (shape, lod): (Vec<usize>, Vec<Vec<usize>>) =
            serde_json::from_value([json["shape"].clone(), json["lod"].clone()].into()).unwrap();
        let dtype = json["dtype"].as_str().unwrap().replace("float", "f").replace("int", "i").parse().unwrap();
        let data: Vec<f64> = serde_json::from_value(json["data"].clone()).unwrap();
        lod.into_iter().rev().try_fold(Tensor::new(shape, data)?.cast(dtype)?, Tensor::with_offsets)
    };
    let records: Vec<Vec<Value>> =
        serde_json::from_slice(&std::fs::read(fixture(&format!("fluid/{name}.records.json"))).unwrap()).unwrap();
    records.iter().map(|record| record.iter().map(|json| tensor(json).unwrap()).collect()).collect()
}

fn stored(path: impl AsRef<Path>) -> Result<Vec<Vec<Tensor>>> {
    RecordIo::read(path)?.collect()
}

fn blocks() -> Vec<Vec<Tensor>> {
    let states = std::iter::successors(Some(1u64), |state| Some((state * 1_103_515_245 + 12345) % (1 << 31)));
    let noise: Vec<i8> = states.skip(1).take(70_000).map(|state| (state >> 16) as i8).collect();
    let pattern: Vec<f32> = (0..20_000).map(|index| (index % 7) as f32).collect();
    vec![vec![Tensor::new([1, 20_000], pattern).unwrap()], vec![Tensor::new([1, 70_000], noise).unwrap()]]
}

#[test]
fn fluids_files_are_read() {
    for name in
        ["dense_none", "dense_snappy", "dense_snappy_chunks", "lod_none", "lod_snappy", "dtypes_none", "blocks_snappy"]
    {
        let expected = if name == "blocks_snappy" { blocks() } else { recorded(name.split('_').next().unwrap()) };
        assert_eq!(stored(fixture(&format!("fluid/{name}.recordio"))).unwrap(), expected, "{name}");
    }
    let feeder = Feeder::new([("ids", "i64[n/ids]"), ("x", "f32[n/groups/rows, 2]"), ("label", "u8[n]")]).unwrap();
    let batch = whole(&fixture("fluid/lod_snappy.recordio"), &feeder).unwrap();
    assert_eq!(batch[0].lengths()[0][..3], [3, 4, 5]);
    assert_eq!(batch[1].sequences()[2], recorded("lod")[2][1].sequences()[0]);
    assert_eq!(batch[2].shape(), [12]);
}

#[test]
fn our_files_are_fluids() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("own.recordio");
    for (name, per_chunk) in [("dense", 100), ("lod", 5), ("dtypes", 1)] {
        RecordIo::new()
            .uncompressed()
            .records_per_chunk(per_chunk)
            .write(&path, recorded(name).into_iter().map(Ok))
            .unwrap();
        assert!(
            std::fs::read(&path).unwrap() == std::fs::read(fixture(&format!("fluid/{name}_none.recordio"))).unwrap()
        );
    }
    RecordIo::new().write(&path, blocks().into_iter().map(Ok)).unwrap();
    assert_eq!(stored(&path).unwrap(), blocks());
    assert!(std::fs::metadata(&path).unwrap().len() < 80_000);

    let refused = RecordIo::new().write(&path, [Ok([Tensor::scalar(1u32)])]).unwrap_err();
    assert_eq!(refused.to_string(), "record 0: RecordIO cannot hold u32");
    assert_eq!(stored(&path).unwrap(), blocks());
}

#[test]
fn any_damage_to_a_record_file_is_an_error() {
    let (folder, bytes) = (tempfile::tempdir().unwrap(), std::fs::read(fixture("fluid/lod_snappy.recordio")).unwrap());
    let path = folder.path().join("damaged.recordio");
    for at in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[at] ^= 0x21;
        std::fs::write(&path, changed).unwrap();
        assert_eq!(stored(&path).unwrap_err().kind(), ErrorKind::Format, "{at}");
        // Nothing tells of a cut between chunks.
        std::fs::write(&path, &bytes[..at]).unwrap();
        assert!(stored(&path).map_or(true, |records| records.len() % 5 == 0), "{at}");
    }

    let mut bytes = std::fs::read(fixture("fluid/dense_snappy_chunks.recordio")).unwrap();
    let feeder = |width| Feeder::new([("x", format!("f32[n, {width}]")), ("y", "i64[n]".to_owned())]).unwrap();
    let misfit = "a.recordio: record 0, input `x`: expected the shape [4], not [3]";
    assert_eq!(read("a.recordio", &bytes, &feeder(4)).unwrap_err(), misfit);
    *bytes.last_mut().unwrap() ^= 1;
    let damage = "a.recordio: chunk 3, from record 96: the chunk is damaged: its checksum does not match";
    assert_eq!(read("a.recordio", &bytes, &feeder(3)).unwrap_err(), damage);
}

fn table_feeder() -> Feeder {
    Feeder::new([("point", "f32[n, 2]"), ("words", "i64[n/words]"), ("label", "u8[n]")]).unwrap()
}

fn table() -> Vec<Tensor> {
    let rows = [([0.5, -1.25], vec![4, 2], 1), ([1500.25, 2.0], vec![], 0), ([3.0, 0.125], vec![7, 7, 1], 2)];
    table_feeder().batch(rows).unwrap().as_ref().to_vec()
}

#[test]
fn arrays() {
    let parquet = ["table_snappy.parquet", "table_zstd.parquet"].into_iter().filter(|_| cfg!(feature = "parquet"));
    for name in ["table.npz", "table.safetensors"].into_iter().chain(parquet) {
        let bytes = std::fs::read(fixture("tables").join(name)).unwrap();
        assert_eq!(read(name, &bytes, &table_feeder()).unwrap(), table(), "{name}");
        assert!(read(name, &bytes[..bytes.len() - 30], &table_feeder()).unwrap_err().starts_with(name));
    }
    let points = Feeder::new([("point", "f32[n, 2]")]).unwrap();
    for name in ["points.npy", "points_by_column.npy"] {
        let bytes = std::fs::read(fixture("tables").join(name)).unwrap();
        assert_eq!(read(name, &bytes, &points).unwrap(), table()[..1], "{name}");
        assert!(read(name, &bytes[..bytes.len() - 1], &points).unwrap_err().ends_with("the file is cut short"));
    }
}

#[test]
fn idx() {
    let bytes = [
        &[0, 0, 11, 3][..],
        [2, 1, 2].map(u32::to_be_bytes).as_flattened(),
        [1, -2, 300, 4].map(i16::to_be_bytes).as_flattened(),
    ]
    .concat();
    let feeder = Feeder::new([("image", "f32[n, 2]")]).unwrap();
    for contents in [gzipped(&bytes), bytes.clone()] {
        assert_eq!(
            read("images-idx3-short", contents, &feeder).unwrap(),
            [Tensor::new([2, 2], [1f32, -2.0, 300.0, 4.0]).unwrap()]
        );
    }
    assert!(read("long", [&bytes[..], &[0]].concat(), &feeder).unwrap_err().contains("more than the 2 rows"));
    let narrow = Feeder::new([("image", "u8[n, 2]")]).unwrap();
    assert_eq!(read("a", bytes, &narrow).unwrap_err(), "a: record 0, input `image`: -2 is not a value of u8");
}

const CSV: &str = "x,y,words,label\n0.5,-1.25,4 2,1\n1500.25,2,,0\n3,0.125,7 7 1,2\n";

#[test]
fn csv_as_people_save_it() {
    let utf16: Vec<u8> =
        format!("\u{feff}{}", CSV.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        CSV.to_owned(),
        CSV.trim_end().to_owned(),
        format!("\u{feff}{}", CSV.replace('\n', "\r\n")),
        CSV.replace('\n', "\r"),
        CSV.replace(',', ";").replace('.', ","),
        CSV.replace(',', ";").replace("0.125", "0.1250"),
        CSV.replace(',', " , "),
        CSV.replace("words,label", " WORDS ,Label"),
        CSV.replace('\n', "\n\n,,,\n"),
        CSV.replace('\n', ",\n"),
        CSV.replace("1500.25", "\"1,500.25\""),
        CSV.replace("4 2", "\"[4, 2]\"").replace("7 7 1", "[7 7 1]"),
        format!("Points, words; and \"labels\"\nExported 2026\n\n{CSV}"),
        format!("sep=,\n{CSV}"),
        CSV.replace("\n3,", "\nx,y,words,label\n3,"),
        ["", "0", "1", "2"].iter().zip(CSV.lines()).map(|(index, line)| format!("{index},{line}\n")).collect(),
        CSV.split_once('\n').unwrap().1.to_owned(),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16, gzipped(CSV.as_bytes())]) {
        assert_eq!(read("a.csv", &bytes, &table_feeder()), Ok(table()), "{}", String::from_utf8_lossy(&bytes));
    }
    let swapped = table_feeder().columns("point", ["y", "x"]).unwrap();
    assert_eq!(read("a.csv", CSV, &swapped).unwrap()[0].as_slice::<f32>().unwrap()[..2], [-1.25, 0.5]);
    assert_eq!(read("a.csv", "", &table_feeder()), Ok(Vec::new()));
}

#[test]
fn csv_whose_first_row_is_in_doubt() {
    let numbers = |text: &str, ty: &str| {
        let batch = read("a.csv", text, &Feeder::new([("x", ty)]).unwrap())?;
        Ok::<_, String>(batch[0].cast(rillgraph::DType::F64).unwrap().as_slice::<f64>().unwrap().to_vec())
    };
    assert_eq!(numbers("True,False\nFalse,False", "bool[n, 2]"), Ok(vec![1.0, 0.0, 0.0, 0.0]));
    for text in [",0,1\n0,3,4", "Report,2026\na,b\n3,4", "2026\na,b\n3,4", "3,4"] {
        assert_eq!(numbers(text, "f32[n, 2]"), Ok(vec![3.0, 4.0]), "{text}");
    }
    let refused = [
        ("1.5,NA\n4,5", "f32[n, 2]", "is no number"),
        ("0,1\n0.5,2", "f32[n, 2]", "numbers of the columns"),
        ("1,2\n3,4", "f32[n]", "columns without names"),
        ("x\n\"10,20\"", "f32[n/w]", "part a list"),
        ("x\n1.5\n\"\"\n2", "f32[n]", "the cell is empty"),
        ("x\ty\n1.000\t1\n950\t1", "i64[n]", "thousands separator"),
        ("x;y\n1,000;1\n950;1", "f32[n]", "thousands separator"),
    ];
    for (text, ty, complaint) in refused {
        assert!(numbers(text, ty).unwrap_err().contains(complaint), "{text}: {:?}", numbers(text, ty));
    }
}

#[test]
fn leftover_columns_keep_their_order() {
    let feeder = Feeder::new([("x", "u8[n, 2]")]).unwrap();
    let expected = Ok(vec![Tensor::new([2, 2], [1u8, 2, 1, 2]).unwrap()]);
    assert_eq!(read("a.jsonl", "{\"a\": 1, \"b\": 2}\n{\"b\": 2, \"a\": 1}", &feeder), expected);
    assert_eq!(read("a.csv", "b,a\n2,1\n2,1", &feeder), expected);
}

#[test]
fn csv_that_is_wrong_or_ambiguous() {
    let cases = [
        (CSV.replace("0.125", "n/a"), "line 4: column `y`: \"n/a\" is no number"),
        (CSV.replace(",2,,", ",,,"), "line 3: column `y`: the cell is empty"),
        (CSV.replace(",,0", ",,256"), "line 3: column `label`: 256 is not a value of u8"),
        (CSV.replace("0.125", "0,125"), "line 4: the row has 5 cells, but the header has 4"),
        (CSV.replace(",,0", ""), "line 3: the row has 2 cells, but the header has 4"),
        (
            CSV.replace("1500.25", "\"1,500\""),
            "line 3: column `x`: the `,` in \"1,500\" may be a decimal mark or a thousands separator",
        ),
        (CSV.replace("7 7", "\"7 7"), "line 4: a quote is never closed"),
        (CSV.replace("label", "lable"), "line 1: there is no column named `label`"),
    ];
    for (text, complaint) in cases {
        assert_eq!(
            read("a.csv", text, &table_feeder()).unwrap_err().lines().next().unwrap(),
            format!("a.csv: {complaint}")
        );
    }
}

const JSON: &str = r#"{"point": [0.5, -1.25], "words": [4, 2], "label": 1}
{"label": 0, "note": null, "words": [], "point": [1500.25, 2]}
{"point": [3, 0.125], "words": [7, 7, 1], "label": 2.0}
"#;

#[test]
fn json_lines() {
    let windows = format!("\u{feff}{}", JSON.replace('\n', "\r\n\r\n"));
    for text in [JSON, JSON.trim_end(), &windows, &JSON.replace("label", "Label "), &JSON.replace("0.5", "\"0.5\"")] {
        assert_eq!(read("a.jsonl", text, &table_feeder()), Ok(table()), "{text}");
    }
    let nested = Feeder::new([("chars", "u8[n/words/chars]")]).unwrap();
    let chars = read("a.jsonl", "{\"chars\": [[1, 2], [], [3]]}\n{\"chars\": []}", &nested).unwrap();
    assert_eq!(chars[0].lengths(), [&[3, 0][..], &[2, 0, 1]]);

    let cases = [
        (JSON.replace("0.125", "null"), "line 3: column `point`: null is no number"),
        (
            JSON.replace("0.125", "Infinity"),
            "line 3: column `point`: this is not valid JSON: expected value at character 15",
        ),
        (JSON.replace(", 2]}", "]}"), "line 2: column `point`: expected the shape [2], not [1]"),
        (JSON.replace("[4, 2]", "[4, [2]]"), "line 1: column `words`: numbers and lists stand side by side"),
        (JSON.replace("\"label\": 0, ", ""), "line 2: there is no column named `label`"),
        (format!("[\n{JSON}]"), "line 1: the file is one JSON document, but JSON Lines has one record on each line"),
    ];
    for (text, complaint) in cases {
        assert_eq!(
            read("a.jsonl", text, &table_feeder()).unwrap_err().lines().next().unwrap(),
            format!("a.jsonl: {complaint}")
        );
    }
}

#[test]
fn columns_without_names_go_by_number() {
    let feeder = Feeder::new([("x", "u8[n, 2]"), ("label", "u8[n]")]).unwrap();
    let given = |input: &str, columns: &[&str]| feeder.clone().columns(input, columns.to_vec()).unwrap();
    let batch = |x: [u8; 2]| Ok(feeder.batch([(x, 9)]).unwrap().as_ref().to_vec());
    for (name, text) in [("a.csv", "9,4,5"), ("a.jsonl", "[9, 4, 5]")] {
        assert_eq!(read(name, text, &given("label", &["1"])), batch([4, 5]));
        assert_eq!(read(name, text, &given("x", &["3", "2"])), batch([5, 4]));
        assert!(read(name, text, &given("x", &["a", "b"])).unwrap_err().contains("the columns have no names"));
        assert!(read(name, text, &given("label", &["0"])).unwrap_err().contains("numbered from 1 to 3"));
    }
    let both = given("x", &["3", "2"]).columns("label", ["4"]).unwrap();
    assert_eq!(read("a.csv", "first,5,6,9", &both), batch([6, 5]));
    assert!(read("a.csv", "id,2,3,4\nfirst,5,6,9", &both).unwrap_err().contains("may be a record"));

    let second = Feeder::new([("x", "f32[n]")]).unwrap().columns("x", ["2"]).unwrap();
    assert_eq!(read("a.csv", "1,5;2,5;3,5", &second), Ok(vec![Tensor::new([1], [2.5f32]).unwrap()]));

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.recordio");
    RecordIo::new()
        .write(&path, [Ok([Tensor::new([1], [9u8]).unwrap(), Tensor::new([1, 2], [4u8, 5]).unwrap()])])
        .unwrap();
    assert_eq!(Ok(whole(&path, &given("label", &["1"])).unwrap()), batch([4, 5]));
    assert!(whole(&path, &given("label", &["class"])).unwrap_err().to_string().contains("no names"));
    let point = Feeder::new([("point", "f32[n, 2]")]).unwrap().columns("point", ["2", "1"]).unwrap();
    assert!(whole(&fixture("tables/points.npy"), &point).unwrap_err().to_string().contains("has one array"));
}

/// Comparing each name with all others would take hours.
#[test]
fn a_header_may_be_very_wide() {
    const WIDTH: usize = 30_000;

    let names = Vec::from_iter((0..WIDTH).map(|index| format!("Gene {index}")));
    let text = format!("{}\n{}", names.join(","), Vec::from_iter((0..WIDTH).map(|it| it.to_string())).join(","));
    let feeder = Feeder::new([("x", format!("i64[n, {WIDTH}]"))]).unwrap();
    let reversed = feeder.clone().columns("x", (0..WIDTH).rev().map(|index| format!("gene_{index}"))).unwrap();
    let numbers = |feeder| read("a.csv", &text, feeder).unwrap()[0].as_slice::<i64>().unwrap().to_vec();
    assert!(numbers(&feeder).into_iter().eq(0..WIDTH as i64));
    assert!(numbers(&reversed).into_iter().eq((0..WIDTH as i64).rev()));
}

#[test]
fn the_commas_of_a_list_are_no_decimal_marks() {
    let feeder = Feeder::new([("x", "f32[n, 3]"), ("y", "f32[n]")]).unwrap();
    for list in ["[4, 2, 7]", "[4,2, 7]", "[4, 2,7 ]", "4, 2, 7"] {
        let complaint = read("a.csv", format!("x,y\n\"{list}\",\"1,500\""), &feeder).unwrap_err();
        assert!(complaint.contains("thousands separator"), "{list}: {complaint}");
    }
    let expected = feeder.batch([([1.5, 2.5, 7.0], 0.5)]).unwrap().as_ref().to_vec();
    assert_eq!(read("a.csv", "x,y\n\"1.500, 2.5, 7\",0.5", &feeder), Ok(expected));
}

#[test]
fn quotes_in_tsv_hide_no_rows() {
    let feeder = Feeder::new([("x", "u8[n]")]).unwrap();
    for text in ["text\tx\n\"it was\t1\nfine\t2\nsaid he\"\t4\n", "x|text\n1|\"it was\n2|a 5\" nail\n"] {
        assert!(
            read("a.tsv", text, &feeder).unwrap_err().starts_with("a.tsv: line 2: a quote may be part of the text")
        );
    }
    let quoted = "text\tx\n\"two\nlines\"\t1\n\"a\ttab\"\t2\na 5\" nail\t3\n";
    assert_eq!(read("a.tsv", quoted, &feeder), Ok(vec![Tensor::new([3], [1u8, 2, 3]).unwrap()]));
}

/// What an `i64` input reads from a Parquet file of one field, whose only leaf has one value.
#[cfg(feature = "parquet")]
fn parquet_number<T: parquet::data_type::DataType>(field: &str, value: T::T) -> Result<i64, String> {
    let schema = parquet::schema::parser::parse_message_type(&format!("message table {{ {field} }}")).unwrap();
    let mut file =
        parquet::file::writer::SerializedFileWriter::new(Vec::new(), schema.into(), Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<T>().write_batch(&[value], Some(&[1]), Some(&[0])).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    Ok(read("a.parquet", file.into_inner().unwrap(), &Feeder::new([("x", "i64[n]")]).unwrap())?[0].item().unwrap())
}

#[cfg(feature = "parquet")]
#[test]
fn parquet_types_are_numbers_or_refused() {
    use parquet::data_type::{ByteArrayType, FixedLenByteArrayType, Int32Type, Int64Type, Int96, Int96Type};

    let long =
        |annotation: &str, value| parquet_number::<Int64Type>(&format!("optional int64 x ({annotation});"), value);
    let odd = (1 << 53) + 1;
    assert_eq!([long("DECIMAL(18,0)", odd), long("DECIMAL(18,2)", -100 * odd)], [Ok(odd), Ok(-odd)]);
    let bytes = |field: &str| parquet_number::<FixedLenByteArrayType>(field, vec![1u8; 12].into());
    let in_list = "required group x (LIST) { repeated group list { required int64 element (TIME(NANOS,true)); } }";
    for (outcome, complaint) in [
        (long("DECIMAL(18,2)", 150), "1.5 is not a value of i64"),
        (long("TIMESTAMP_MICROS", i64::MAX), "column `x` has timestamps"),
        (long("TIMESTAMP(MILLIS,true)", i64::MIN), "column `x` has timestamps"),
        (long("TIMESTAMP(NANOS,false)", 1), "column `x` has timestamps"),
        (long("TIME(NANOS,false)", 1), "column `x` has times"),
        (parquet_number::<Int64Type>(in_list, 1), "column `x` has times"),
        (parquet_number::<Int32Type>("optional int32 x (DATE);", i32::MAX), "column `x` has dates"),
        (parquet_number::<Int96Type>("optional int96 x;", Int96::new()), "column `x` has timestamps"),
        (bytes("optional fixed_len_byte_array(12) x (INTERVAL);"), "column `x` has intervals"),
        (bytes("optional fixed_len_byte_array(12) x;"), "binary data is no number"),
        (parquet_number::<ByteArrayType>("optional binary x (STRING);", "cat".into()), "\"cat\" is no number"),
        (parquet_number::<Int32Type>("required group x { optional int32 y; }", 1), "a struct or a map is no number"),
    ] {
        assert!(outcome.as_ref().is_err_and(|error| error.contains(complaint)), "{complaint}: {outcome:?}");
    }
}

#[test]
fn a_file_that_cannot_be_opened_is_refused_at_once() {
    assert_eq!(open_files(["no such file.csv"], &table_feeder()).unwrap_err().kind(), ErrorKind::Io);
    assert!(read("a.xlsx", b"PK\x03\x04", &table_feeder()).unwrap_err().contains("spreadsheet"));
}

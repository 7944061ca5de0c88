//! Readers, alone and feeding executors.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use rillgraph::data::{Feeder, Files, Position, Reader, RecordIo, open_files};
use rillgraph::formats::Model;
use rillgraph::nn::{fc, mean_squared_error};
use rillgraph::optim::{Adam, Optimizer, Schedule};
use rillgraph::{
    BuildStrategy, DType, ErrorKind, ExecutionStrategy, Executor, Init, Interpreter, NO_FEEDS, NO_FETCHES,
    ParallelExecutor, Program, Result, Tensor,
};

fn feeder() -> Feeder {
    Feeder::new([("data", "f32[n, 3]"), ("label", "i64[n]")]).unwrap()
}

/// Record `n` is `[n, n, n]` with the label `n`.
fn numbers(range: std::ops::Range<i32>) -> Reader {
    Reader::new(&feeder(), move || range.clone().map(|n| ([n; 3], n)))
}

fn batches(reader: &Reader) -> Vec<Vec<i64>> {
    reader.clone().map(|batch| batch.unwrap().get("label").unwrap().as_slice().unwrap().to_vec()).collect()
}

fn labels(reader: &Reader) -> Vec<i64> {
    batches(reader).concat()
}

fn sorted(mut labels: Vec<i64>) -> Vec<i64> {
    labels.sort();
    labels
}

fn reading(reader: &Reader) -> Program {
    let mut program = Program::new();
    program.guard(|g| _ = g.read_file::<2>(reader)[1].sum().named("sum")).unwrap();
    program
}

fn replicas(count: usize, balances: bool) -> ParallelExecutor {
    let build = BuildStrategy::new().replicas(count).data_balance(balances);
    ParallelExecutor::new(build, ExecutionStrategy::new().threads(2)).unwrap()
}

/// The results of all runs up to the end of the pass.
fn to_the_end<T>(mut run: impl FnMut() -> Result<T>) -> Vec<T> {
    std::iter::from_fn(|| run().map_err(|error| assert_eq!(error.kind(), ErrorKind::EndOfData, "{error}")).ok())
        .collect()
}

fn buffered_if(buffers: bool, reader: Reader) -> Reader {
    if buffers { reader.double_buffer() } else { reader }
}

#[test]
fn every_record_comes_once_in_every_pass() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("numbers.recordio");
    for (records, count) in [(100, 20), (103, 20), (100, 3), (103, 3)] {
        assert_eq!(RecordIo::new().write(&path, numbers(0..records)).unwrap(), records as u64);
        for (buffers, balances) in [(false, false), (false, true), (true, false), (true, true)] {
            let reader = buffered_if(buffers, open_files([&path], &feeder()).unwrap().batch(5));
            let (program, mut executor) = (reading(&reader), replicas(count, balances));
            assert_eq!(executor.device_count(), count);
            for _ in 0..100 {
                let mut seen = Vec::new();
                for [data, label] in to_the_end(|| executor.run(&program, NO_FEEDS, ["data", "label"])) {
                    let label = label.as_slice::<i64>().unwrap();
                    assert_eq!(
                        data.as_slice::<f32>().unwrap(),
                        label.iter().flat_map(|&n| [n as f32; 3]).collect::<Vec<_>>()
                    );
                    seen.extend_from_slice(label);
                }
                assert_eq!(seen, Vec::from_iter(0..records.into()));
                reader.reset();
            }
        }
    }
}

#[test]
fn the_end_of_a_pass_is_kept() {
    for (buffers, balances) in [(false, false), (false, true), (true, false), (true, true)] {
        let reader = buffered_if(buffers, numbers(0..11).batch(2));
        let (program, mut executor) = (reading(&reader), replicas(4, balances));
        for _ in 0..2 {
            let steps = to_the_end(|| executor.run(&program, NO_FEEDS, ["label", "sum"]));
            let steps: Vec<_> =
                steps.iter().map(|[label, sum]| (label.shape()[0], sum.item::<i64>().unwrap())).collect();
            assert_eq!(steps, [(8, 28), (3, 27)]);
            assert_eq!(executor.shares(), if balances { [1, 1, 1, 0] } else { [2, 1, 0, 0] });
            reader.reset();
        }
    }
}

#[test]
fn a_prefetching_reader_can_be_reset_or_dropped_at_any_time() {
    let mut reader = numbers(0..100).double_buffer();
    reader.next().unwrap().unwrap();
    reader.reset();
    assert_eq!(labels(&reader), Vec::from_iter(0..100));

    // This source is stuck at its second record until the test ends.
    let (_release, stuck) = mpsc::channel::<()>();
    let stuck = Arc::new(Mutex::new(stuck));
    let rows = move || {
        let stuck = stuck.clone();
        (0..).inspect(move |&n| _ = (n > 0).then(|| stuck.lock().unwrap().recv())).map(|n| ([n; 3], n))
    };
    let mut reader = Reader::new(&feeder(), rows).double_buffer();
    for _ in 0..2 {
        assert_eq!(reader.next().unwrap().unwrap().get("label").unwrap().item::<i64>().unwrap(), 0);
        reader.reset();
    }
}

#[test]
fn a_failure_of_the_source_reaches_the_caller() {
    let rows = || (0..100).map(|n| if n == 2 { Err("the cable is cut") } else { Ok(([n; 3], n)) });
    let reader = Reader::new(&feeder(), rows).double_buffer();
    let (program, mut executor) = (reading(&reader), Executor::new());
    let mut run = || executor.run(&program, NO_FEEDS, ["sum"]).map(drop).map_err(|e| (e.kind(), e.to_string()));
    let failure = Err((ErrorKind::Data, "the cable is cut".to_owned()));
    assert_eq!([run(), run(), run(), run()], [Ok(()), Ok(()), failure.clone(), failure]);

    let panics = Reader::new(&feeder(), || (0..9).map(|n| ([n; 3], 6 / (2 - n)))).double_buffer();
    assert_eq!(panics.map(|batch| batch.is_ok()).collect::<Vec<_>>(), [true, true, false]);
}

fn training(reader: &Reader) -> Program {
    let mut program = Program::new();
    program
        .guard(|g| {
            let [data, label] = g.read_file(reader);
            mean_squared_error(fc(data.dropout(0.3), 1).squeeze(1), label.cast(DType::F32)).named("loss");
            let steps = g.state("steps", "i64[]", Init::Zeros);
            g.assign(steps, steps + 1.0);
        })
        .unwrap();
    Adam::new(Schedule::steps(0.1, 0.5, 1)).minimize(&mut program, "loss").unwrap();
    program
}

#[test]
fn the_end_of_data_changes_no_state() {
    let reader = numbers(0..6).batch(2);
    let (program, mut executor) = (training(&reader), Executor::new());
    let scopes = to_the_end(|| executor.run(&program, NO_FEEDS, NO_FETCHES).map(|[]| executor.scope().clone()));
    assert_eq!(executor.scope().get("steps").unwrap().item::<i64>().unwrap(), 3);
    assert_eq!(*executor.scope(), scopes[2]);

    reader.reset();
    let mut executor = replicas(2, false);
    let scopes = to_the_end(|| executor.run(&program, NO_FEEDS, NO_FETCHES).map(|[]| executor.scope().clone()));
    assert_eq!((scopes.len(), executor.scope()), (2, &scopes[1]));
}

#[test]
fn a_run_resumed_in_mid_pass_sees_the_remaining_records() {
    let make = || numbers(0..50).shuffle(20, 7).batch(4).double_buffer();
    let step = |executor: &mut Executor, program: &Program| executor.run(program, NO_FEEDS, ["label", "loss"]);
    let (reader, mut executor) = (make(), Executor::new());
    let program = training(&reader);
    reader.reset();
    let before: Vec<_> = (0..5).map(|_| step(&mut executor, &program).unwrap()).collect();
    let saved = Model::new(&program, executor.scope()).to_bytes().unwrap();
    let after = to_the_end(|| step(&mut executor, &program));

    let (mut model, fresh) = (Model::from_bytes(&saved).unwrap(), make());
    model.resume(&fresh).unwrap();
    assert_eq!(fresh.tell(), Position::new(1, 5));
    let mut resumed = Executor::new().with_scope(model.scope);
    assert_eq!(to_the_end(|| step(&mut resumed, &model.program)), after);
    assert_eq!(resumed.scope(), executor.scope());
    let seen = before.iter().chain(&after).flat_map(|[label, _]| label.as_slice::<i64>().unwrap().to_vec());
    assert_eq!(sorted(seen.collect()), Vec::from_iter(0..50));

    [&reader, &fresh].into_iter().for_each(Reader::reset);
    assert_eq!(labels(&reader), labels(&fresh));
}

#[test]
fn only_a_run_that_needs_a_batch_and_succeeds_takes_one() {
    let reader = numbers(0..6).batch(2);
    let mut program = reading(&reader);
    program
        .guard(|g| {
            g.parameter("table", [3], Init::Zeros).gather(g.var("label")).named("rows");
            g.arange(g.var("data").dim(0)).named("places");
        })
        .unwrap();
    let (mut executor, own) = (Executor::new(), Tensor::new([1], [9i64]).unwrap());
    executor.run(&program, NO_FEEDS, ["table"]).unwrap();
    executor.explain(&program, NO_FEEDS, ["sum"]).unwrap();
    assert_eq!(executor.run(&program, [("label", &own)], ["sum"]).unwrap()[0].item::<i64>().unwrap(), 9);
    let partly = executor.run(&program, [("label", &own)], ["data"]).unwrap_err();
    assert!(partly.to_string().contains("must feed all"), "{partly}");
    assert_eq!(reader.tell().batches, 0);

    assert_eq!(executor.run(&program, NO_FEEDS, ["places"]).unwrap()[0].shape(), [2]);
    assert_eq!(executor.run(&program, NO_FEEDS, ["rows"]).unwrap_err().kind(), ErrorKind::Run);
    assert_eq!(Interpreter::new().run(&program, NO_FEEDS, ["sum"]).unwrap()[0].item::<i64>().unwrap(), 5);
    assert_eq!(labels(&reader), [4, 5]);
    assert!(program.to_string().contains("read data, label"));
}

#[test]
fn a_feed_lines_up_with_the_batches_of_all_replicas() {
    let reader = numbers(0..7).batch(2);
    let mut program = reading(&reader);
    program.guard(|g| _ = (g.var("label") * g.input("weight", "i64[n]")).named("weighted")).unwrap();
    let weight = Tensor::new([6], [1i64, 10, 100, 1, 10, 100]).unwrap();
    let [weighted] = replicas(3, false).run(&program, [("weight", &weight)], ["weighted"]).unwrap();
    assert_eq!(weighted.as_slice::<i64>().unwrap(), [0, 10, 200, 3, 40, 500]);
}

#[test]
fn shuffling_follows_its_seed_and_pass() {
    let shuffled = |seed| numbers(0..100).shuffle(100, seed);
    let (reader, first) = (shuffled(1), labels(&shuffled(1)));
    assert_eq!(labels(&reader), first);
    reader.reset();
    let orders = [Vec::from_iter(0..100), first, labels(&reader), labels(&shuffled(2))];
    for (index, order) in orders.iter().enumerate() {
        assert!(!orders[..index].contains(order));
        assert_eq!(sorted(order.clone()), orders[0]);
    }
}

#[test]
fn batches_shards_and_samples() {
    assert_eq!(batches(&numbers(0..5).batch(2)), [&[0, 1][..], &[2, 3], &[4]]);
    assert_eq!(batches(&numbers(0..5).full_batches(2)), [[0, 1], [2, 3]]);
    assert_eq!([0, 1, 2].map(|part| labels(&numbers(0..7).shard(part, 3))), [&[0, 3, 6][..], &[1, 4], &[2, 5]]);
    let drawn = labels(&numbers(0..4).sample(4000, 3));
    assert!((0..4).all(|n| (900..1100).contains(&drawn.iter().filter(|&&label| label == n).count())));

    let feeder = Feeder::new([("words", "u8[n/words]"), ("label", "i64[n]")]).unwrap();
    let sentences = Reader::new(&feeder, || [3, 2, 1, 9, 0, 4].map(|length| (vec![1u8; length], length)));
    assert_eq!(batches(&sentences.batch_by_tokens(5)), [&[3, 2][..], &[1], &[9], &[0, 4]]);

    for mut invalid in [numbers(0..5).batch(0), numbers(0..5).shard(2, 2), numbers(0..5).shuffle(0, 0)] {
        assert_eq!(invalid.next().unwrap().unwrap_err().kind(), ErrorKind::Config);
    }
}

#[test]
fn the_order_of_files_does_not_depend_on_threads() {
    let folder = tempfile::tempdir().unwrap();
    let paths = [0..600, 600..600, 600..603, 603..1000].map(|range| {
        let path = folder.path().join(format!("{}-{}.recordio", range.start, range.end));
        RecordIo::new().records_per_chunk(70).write(&path, numbers(range)).map(|_| path).unwrap()
    });
    for interleaved in [1, 2, 9] {
        let files = |threads| Files::from(&paths[..]).passes(2).interleave(interleaved).threads(threads);
        let orders = [0, 1, 2, 7].map(|threads| labels(&open_files(files(threads), &feeder()).unwrap()));
        assert!(orders.iter().all(|order| *order == orders[0]));
        assert_eq!(sorted(orders[0].clone()), Vec::from_iter((0..2000).map(|n| n / 2)));
        assert_eq!(orders[0][..1000].is_sorted(), interleaved == 1);
    }
}

#[test]
fn prefetching_reads_only_a_little_ahead() {
    let made = Arc::new(AtomicUsize::new(0));
    let count = made.clone();
    let rows =
        move || std::iter::repeat_n(count.clone(), 1000).map(|count| ([0; 3], count.fetch_add(1, Ordering::SeqCst)));
    for (taken, _) in Reader::new(&feeder(), rows).double_buffer().enumerate() {
        assert!(made.load(Ordering::SeqCst) <= taken + 3);
    }
}

#[test]
fn one_open_size_takes_what_a_flat_row_leaves() {
    let shape = |ty: &str, row: Tensor| {
        let batch = Feeder::new([("x", ty)]).unwrap().batch([(row,)]).ok()?;
        Some(batch.get("x").unwrap().shape().to_vec())
    };
    let zeros = |shape: &[usize]| Tensor::zeros(rillgraph::DType::F32, shape).unwrap();
    assert_eq!(shape("f32[n, steps, 2]", zeros(&[6])), Some(vec![1, 3, 2]));
    assert_eq!(shape("f32[n, steps, 1]", zeros(&[])), Some(vec![1, 1, 1]));
    assert_eq!(shape("f32[n, steps, 2]", zeros(&[5])), None);
    assert_eq!(shape("f32[n, height, width]", zeros(&[6])), None);
    assert_eq!(shape("f32[n, steps]", zeros(&[2, 3])), None);
}

#[test]
fn rows_that_do_not_fit_are_refused() {
    let complaint = |batch: Result<rillgraph::data::Batch>| batch.unwrap_err().to_string();
    assert_eq!(complaint(feeder().batch([([1, 2], 0)])), "row 0, input `data`: expected the shape [3], not [2]");
    assert_eq!(
        complaint(feeder().batch([([0; 3], 1.0), ([0; 3], 1.5)])),
        "row 1, input `label`: 1.5 is not a value of i64"
    );
    assert_eq!(complaint(feeder().batch([(1,)])), "row 0 has 1 values, but there are 2 inputs");
    let extra = Reader::new(&Feeder::new([("extra", "i64[n]")]).unwrap(), || [(1,)]);
    let unequal = numbers(0..2).beside(extra).unwrap().last().unwrap();
    assert_eq!(complaint(unequal), "`extra` ends after 1 records, but `data` has more");
}

/// Labels of `100 * pass + label`, with a sequence as long as the number of the record.
fn mapped(reader: Reader) -> Reader {
    let target = Feeder::new([("words", "u8[n/words]"), ("label", "i64[n]")]).unwrap();
    reader.map_records(&target.clone(), move |record, position| {
        let label = record.get("label")?.item::<i64>()? + 100 * position.pass as i64;
        Ok(target.batch([(vec![1; position.batches as usize], label)])?)
    })
}

#[test]
fn mapped_records_shuffle_prefetch_and_resume() {
    let make = || mapped(numbers(0..7)).shuffle(4, 1).batch(2).double_buffer();
    let reader = make();
    assert_eq!(sorted(labels(&reader)), [0, 1, 2, 3, 4, 5, 6]);
    reader.reset();
    let first = reader.clone().next().unwrap().unwrap();
    let numbers = first.get("label").unwrap().as_slice::<i64>().unwrap().iter().map(|&label| label as usize - 100);
    assert_eq!(first.get("words").unwrap().lengths(), [Vec::from_iter(numbers)]);
    let resumed = make();
    resumed.seek(reader.tell());
    let rest = batches(&reader);
    assert_eq!((rest.len(), batches(&resumed)), (3, rest));
}

#[test]
fn whole_batches_can_be_mapped() {
    let target = Feeder::new([("label", "i64[n]")]).unwrap();
    let reader = numbers(0..5).batch(3).map_records(&target, |batch, _| Ok([batch.get("label")?.cast(DType::U8)?]));
    assert_eq!(batches(&reader), [vec![0, 1, 2], vec![3, 4]]);
}

#[test]
fn a_failed_mapping_fails_the_reader() {
    type Outcome = Result<Vec<Tensor>, Box<dyn std::error::Error>>;
    type Change = fn() -> Outcome;
    fn zeros(shapes: &[&[usize]]) -> Outcome {
        Ok(shapes.iter().map(|shape| Tensor::zeros(DType::F32, shape)).collect::<Result<_>>()?)
    }
    let cases: [(Change, &str); 4] = [
        (|| Err("no such image".into()), "record 1: no such image"),
        (|| zeros(&[&[1, 3]]), "record 1 has 1 tensors, but there are 2 inputs"),
        (|| zeros(&[&[1, 4], &[1]]), "record 1, input `data`: expected the shape [3], not [4]"),
        (|| zeros(&[&[1, 3], &[2]]), "record 1 has 1 items of `data`, but 2 of `label`"),
    ];
    for (outcome, expected) in cases {
        let reader = numbers(0..3).map_records(&feeder(), move |record, position| match position.batches {
            1 => outcome(),
            _ => Ok(record.as_ref().to_vec()),
        });
        let (program, mut executor) = (reading(&reader.double_buffer()), Executor::new());
        executor.run(&program, NO_FEEDS, ["sum"]).unwrap();
        for _ in 0..2 {
            let error = executor.run(&program, NO_FEEDS, ["sum"]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Data);
            assert!(error.to_string().contains(&format!("map_records: {expected}")), "{error}");
        }
    }
}

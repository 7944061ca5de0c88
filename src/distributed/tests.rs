//! Jobs whose ranks are threads. `.ci/features` has those on MPI.

use std::sync::{Arc, Barrier, Mutex};

use super::World;
use crate::data::{Feeder, Reader};
use crate::exec::{Ranks, Transport};
use crate::nn::{BatchNorm, Embedding, Recurrent, fc, softmax_cross_entropy};
use crate::optim::{Optimizer, Sgd};
use crate::{
    Backward, BuildStrategy, DType, ErrorKind, ExecutionStrategy, Executor, Guard, Init, NO_FEEDS, ParallelExecutor,
    Pool, Program, Scope, Tensor,
};

#[derive(Debug)]
struct Thread(usize, Arc<(Barrier, Mutex<Vec<Vec<u8>>>)>);

impl Transport for Thread {
    fn rank(&self) -> usize {
        self.0
    }

    fn size(&self) -> usize {
        self.1.1.lock().unwrap().len()
    }

    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        let (barrier, board) = &*self.1;
        board.lock().unwrap()[self.0] = own.to_vec();
        barrier.wait();
        let all = board.lock().unwrap().clone();
        barrier.wait();
        all
    }

    fn sum(&self, dtype: DType, terms: &[u8], totals: &mut [u8]) {
        let len = terms.len() / dtype.size();
        let each =
            Vec::from_iter(self.gather(terms).iter().map(|it| numbers(&Tensor::from_bytes(dtype, [len], it).unwrap())));
        let sums = Vec::from_iter((0..len).map(|at| each.iter().map(|own| own[at]).sum::<f64>()));
        totals.copy_from_slice(Tensor::new([len], sums).unwrap().cast(dtype).unwrap().as_bytes());
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.gather(bytes)[0]);
    }
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::F64).unwrap().as_slice().unwrap().to_vec()
}

/// What each rank gives.
fn job<T: Send>(size: usize, work: impl Fn(&World) -> T + Sync) -> Vec<T> {
    let shared = Arc::new((Barrier::new(size), Mutex::new(vec![Vec::new(); size])));
    let run = |rank| work(&World(Arc::new(Ranks::new(Box::new(Thread(rank, shared.clone()))))));
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..size).map(|rank| scope.spawn(move || run(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn executor(world: &World, replicas: usize) -> ParallelExecutor {
    let build = BuildStrategy::new().replicas(replicas).across(world);
    ParallelExecutor::new(build, ExecutionStrategy::new().threads(1)).unwrap()
}

fn build(ops: impl FnOnce(&Guard)) -> Program {
    let mut program = Program::new();
    program.guard(ops).unwrap();
    program
}

fn vector(values: &[f32]) -> Tensor {
    Tensor::new([values.len()], values).unwrap()
}

fn sentences(is_own: impl Fn(usize) -> bool + Copy + Send + Sync + 'static) -> Reader {
    let feeder = Feeder::new([("words", "i64[seqs/words]"), ("label", "i64[seqs]")]).unwrap();
    let row = |n: i64| (Vec::from_iter((0..n * 3 % 5).map(|at| (n + at) % 7)), n % 3);
    Reader::new(&feeder, move || (0..13).filter(move |&n| is_own(n as usize)).map(row))
}

fn train(reader: &Reader, sparse: bool, mut step: impl FnMut(&Program) -> crate::Result<[Tensor; 1]>) {
    let mut program = build(|g| {
        let [words, label] = g.read_file(reader);
        let words = BatchNorm::new().apply(Embedding::new(7, 4).name("table").apply(words)).dropout(0.25);
        let states = Recurrent::lstm(5).apply(words.sequence_reverse()).steps;
        // Its gradient takes several buckets.
        let wide = fc(fc(states.sequence_pool(Pool::Max), 600), 600);
        softmax_cross_entropy(fc(wide - wide.max(), 3), label).named("loss");
    });
    let backward = if sparse { Backward::new("loss").sparse("table") } else { Backward::new("loss") };
    Sgd::new(0.01).momentum(0.5).minimize(&mut program, backward).unwrap();
    while reader.tell().pass < 2 {
        if let Err(error) = step(&program) {
            assert_eq!(error.kind(), ErrorKind::EndOfData, "{error}");
            reader.reset();
        }
    }
}

#[test]
fn uneven_ranks_train_as_one_process_does() {
    for (size, replicas, sparse) in [(2, 1, false), (3, 1, true), (2, 2, true)] {
        let mut single = Executor::new().with_threads(1);
        train(&sentences(|_| true).batch(2 * size * replicas), sparse, |program| {
            single.run(program, NO_FEEDS, ["loss"])
        });
        let scopes = job(size, |world| {
            let mut executor = executor(world, replicas);
            let rank = world.rank();
            let reader = sentences(move |n| n / (2 * replicas) % size == rank).batch(2);
            train(&reader, sparse, |program| executor.run(program, NO_FEEDS, ["loss"]));
            executor.scope().clone()
        });
        assert!(scopes.iter().all(|scope| *scope == scopes[0]));
        for (name, expected) in single.scope().iter() {
            let pairs = numbers(scopes[0].get(name).unwrap()).into_iter().zip(numbers(expected));
            pairs.for_each(|(a, b)| assert!((a - b).abs() <= 1e-4 * (1.0 + b.abs()), "{name}: {a} is not {b}"));
        }
    }
}

#[test]
fn uneven_shards_are_one_batch_with_the_first_ranks_weights() {
    let mut program =
        build(|g| _ = (g.parameter("w", [], Init::Zeros) * g.input("x", "f32[n]")).named("y").mean().named("loss"));
    crate::append_backward(&mut program, "loss").unwrap();
    let parts = [vector(&[1.0, 2.0, 3.0]), vector(&[10.0])];
    let results = job(2, |world| {
        let mut executor = executor(world, 1);
        [1f32, 2.0].map(|w| {
            if world.rank() == 0 {
                executor.scope_mut().set("w", Tensor::scalar(w));
            }
            executor
                .run(&program, [("x", &parts[world.rank()])], ["loss", "w@GRAD", "y"])
                .unwrap()
                .map(|it| numbers(&it))
        })
    });
    assert_eq!(results[0][0], [vec![4.0], vec![4.0], vec![1.0, 2.0, 3.0]]);
    assert_eq!(results[1][1], [vec![8.0], vec![4.0], vec![20.0]]);
}

#[test]
fn a_failure_reaches_all_ranks_and_changes_nothing() {
    let mut program = build(|g| _ = Embedding::new(3, 2).apply(g.input("ids", "i64[n]")).sum().named("loss"));
    Sgd::new(1.0).minimize(&mut program, "loss").unwrap();
    let errors = job(3, |world| {
        let mut executor = executor(world, 1);
        let is_odd = world.rank() == 1;
        let [good, bad] = [0i64, 9].map(|id| Tensor::new([1], [id]).unwrap());
        executor.run(&program, [("ids", &good)], ["loss"]).unwrap();
        let before = executor.scope().clone();
        let errors = [("ids", &bad), ("typo", &good), ("ids", &vector(&[1.0]))]
            .map(|odd| executor.run(&program, [if is_odd { odd } else { ("ids", &good) }], ["loss"]).unwrap_err());
        assert_eq!(*executor.scope(), before);
        executor.run(&program, [("ids", &good)], ["loss"]).unwrap();
        errors
    });
    for (own, other) in errors[1].iter().zip(&errors[2]) {
        assert_eq!((other.kind(), other.to_string()), (ErrorKind::Rank, format!("on rank 1: {own}")));
    }
}

#[test]
fn ranks_that_do_different_things_are_told() {
    let program = build(|g| _ = (g.input("x", "f32[n, m]").named("y").sum() * g.input("k", "f32[]")).named("total"));
    let messages = job(2, |world| {
        let mut executor = executor(world, 1);
        let rank = world.rank();
        let mut run = |width: usize, k: usize, fetch: &str| {
            let feeds = [("x", &Tensor::zeros(DType::F32, [1, 1 + width]).unwrap()), ("k", &Tensor::scalar(k as f32))];
            executor.run(&program, feeds, [fetch]).map(drop)
        };
        let mut outcomes = vec![run(rank, 0, "total"), run(0, rank, "total"), run(0, 0, ["total", "y"][rank])];
        outcomes.push(if rank == 0 { world.sum(&mut [1.0]) } else { run(0, 0, "total") });
        outcomes.extend((rank == 0).then(|| world.sum(&mut [1.0])));
        Vec::from_iter(outcomes.into_iter().map(|outcome| outcome.unwrap_err().to_string()))
    });
    let expected = [
        "`x` has other sizes on rank 1 than on rank 0",
        "`k` is not shared out, but is other on rank 1 than on rank 0",
        "rank 1 runs another program, feeds or fetches than rank 0",
        "the ranks are out of step: rank 0 sums, but rank 1 starts a run",
        "rank 1 has left the job",
    ];
    assert_eq!(
        (&messages[0][..], &messages[1][..]),
        (&expected.map(String::from)[..], &expected.map(String::from)[..4])
    );
}

#[test]
fn all_learn_why_a_rank_has_left() {
    let errors = job(3, |world| {
        let failure = (world.rank() == 2).then_some("no such file");
        assert!(failure.is_some() || world.sum(&mut []).is_err());
        world.leave(failure).unwrap_err().to_string()
    });
    assert_eq!(errors, ["on rank 2: no such file"; 3]);
}

#[test]
fn ranks_average_as_scopes_do() {
    let parts = [(1.0, 3.0), (5.0, 1.0), (f32::NAN, 0.0)].map(|(w, weight)| {
        let half = vector(&[w]).cast(DType::F16).unwrap();
        (Scope::from_iter([("w", vector(&[w, 2.0])), ("half", half), ("steps", Tensor::scalar(weight as i64))]), weight)
    });
    let expected = Scope::average(parts.iter().map(|(scope, weight)| (scope, *weight))).unwrap();
    assert_eq!(Vec::from_iter(expected.iter().flat_map(|(_, it)| numbers(it))), [2.0, 2.0, 2.0, 3.0]);
    job(3, |world| {
        let (mut scope, weight) = parts[world.rank()].clone();
        world.average(&mut scope, weight).unwrap();
        assert_eq!(scope, expected);
        assert_eq!(world.average(&mut scope, 0.0).unwrap_err().kind(), ErrorKind::Config);
        scope.set("w", vector(&vec![0.0; world.rank()]));
        assert_eq!(world.average(&mut scope, 1.0).unwrap_err().kind(), ErrorKind::State);
    });
    let error = Scope::average([(&expected, 1.0), (&Scope::new(), 1.0)]).unwrap_err();
    assert_eq!(error.to_string(), "`w` is missing in part 1 of the average, but f32[2] in part 0");
}

#[test]
fn rows_that_no_rank_has_used_are_not_sent() {
    let mut program =
        build(|g| _ = Embedding::new(1000, 128).name("table").apply(g.input("ids", "i64[n]")).sum().named("loss"));
    crate::append_backward(&mut program, "loss").unwrap();
    job(2, |world| {
        let mut executor = executor(world, 1);
        let ids = Tensor::new([2], [500, 999 * world.rank() as i64]).unwrap();
        executor.run(&program, [("ids", &ids)], ["loss"]).unwrap();
        let before = world.bytes_sent();
        let [gradient] = executor.run(&program, [("ids", &ids)], ["table.w@GRAD"]).unwrap();
        let rows = Vec::from_iter(numbers(&gradient).into_iter().step_by(128).enumerate().filter(|row| row.1 != 0.0));
        assert_eq!(rows, [(0, 1.0), (500, 2.0), (999, 1.0)]);
        assert!(world.bytes_sent() - before < 5 * 512);
    });
}

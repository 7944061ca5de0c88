//! Cancelling a run, and deadlines.
//!
//! No test depends on how fast anything is. A run that must be stopped would go on for hours, and a run that races with
//! its deadline may end either way.

use std::time::{Duration, Instant};

use rillgraph::data::{Feeder, Reader};
use rillgraph::nn::{Recurrent, fc};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{
    BuildStrategy, CancelToken, ErrorKind, ExecutionStrategy, Executor, Guard, Init, NO_FEEDS, NO_FETCHES,
    ParallelExecutor, Predictor, Program, Result, Scope, Tensor,
};

use crate::support::{build, executors, ragged, random, threaded, vector};

#[track_caller]
fn assert_cancelled<T>(outcome: Result<T>) {
    assert_eq!(outcome.err().map(|error| error.kind()), Some(ErrorKind::Cancelled));
}

/// Calls `run` with a token that another thread cancels a moment later.
fn cancelled_soon<T>(run: impl FnOnce(&CancelToken) -> T) -> T {
    let token = CancelToken::new();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            std::thread::sleep(Duration::from_millis(30));
            token.cancel();
        });
        run(&token)
    })
}

fn count_runs(g: &Guard) {
    let runs = g.state("runs", [], Init::Zeros);
    g.assign(runs, runs + 1.0);
}

/// Doubles the sum of `x` until it reaches 100, which never happens if it is zero.
fn doubling() -> Program {
    build(|g| {
        count_runs(g);
        g.while_loop(g.input("x", "f32[n]").sum(), |x| x.less(100.0), |x| (x * 2.0, [])).0.named("y");
    })
}

/// A scan over `x` with a scan over `y` in each step, so that it takes the product of their lengths.
fn nested_scans() -> Program {
    build(|g| {
        count_runs(g);
        let (x, y) = (g.input("x", "f32[seqs/steps, 1]"), g.input("y", "f32[seqs/others, 1]"));
        let last = g.dynamic_rnn(|outer| {
            let state = outer.memory([1]);
            let (start, y) = (state.previous() + outer.step_input(x), outer.static_input(y));
            state.update(g.dynamic_rnn(|inner| {
                let state = inner.memory_from(start);
                state.update((state.previous() + inner.step_input(y)).tanh());
                state.last()
            }));
            state.last()
        });
        last.named("last");
    })
}

#[test]
fn clones_share_their_cancellation_but_not_their_deadlines() {
    let token = CancelToken::new();
    let late = token.clone().with_deadline(Instant::now()).with_timeout(Duration::from_secs(3600));
    let endless = token.clone().with_timeout(Duration::MAX);
    assert_eq!([&token, &late, &endless].map(CancelToken::is_cancelled), [false, true, false]);
    endless.cancel();
    assert!(token.is_cancelled());

    let message = |token| Executor::new().run_cancellable(&Program::new(), NO_FEEDS, NO_FETCHES, token).unwrap_err();
    assert_eq!(message(&token).to_string(), "the run was cancelled");
    let late = CancelToken::new().with_timeout(Duration::ZERO);
    assert_eq!(message(&late).to_string(), "the run was cancelled, because its deadline has passed");
}

#[test]
fn an_endless_loop_stops_and_changes_nothing() {
    let program = doubling();
    let (zero, one) = (vector([0.0]), vector([1.0]));
    for mut executor in executors() {
        assert_cancelled(cancelled_soon(|token| executor.run_cancellable(&program, [("x", &zero)], ["y"], token)));
        assert_eq!(*executor.scope(), Scope::new());

        let [y] = executor.run_cancellable(&program, [("x", &one)], ["y"], &CancelToken::new()).unwrap();
        assert_eq!(y, Tensor::scalar(128f32));
        let token = CancelToken::new().with_timeout(Duration::from_millis(10));
        assert_cancelled(executor.run_cancellable(&program, [("x", &zero)], ["y"], &token));
        assert_eq!(*executor.scope().get("runs").unwrap(), Tensor::scalar(1f32));
    }
}

#[test]
fn an_endless_loop_that_computes_nothing_stops() {
    let program = build(|g| _ = g.while_loop(g.input("go", "bool[]"), |go| go, |go| (go, [])).0.named("y"));
    let go = Tensor::scalar(true);
    assert_cancelled(cancelled_soon(|token| Executor::new().run_cancellable(&program, [("go", &go)], ["y"], token)));
}

#[test]
fn a_long_scan_stops_and_changes_nothing() {
    let program = nested_scans();
    let (long, short) = (ragged(0, &[200_000; 2], 1), ragged(1, &[3, 2], 1));
    for mut executor in [Executor::new().with_threads(1), Executor::new().with_threads(2), threaded(3)] {
        let expected = executor.run(&program, [("x", &short), ("y", &short)], ["last"]).unwrap();
        let before = executor.scope().clone();
        let feeds = [("x", &long), ("y", &long)];
        assert_cancelled(cancelled_soon(|token| executor.run_cancellable(&program, feeds, ["last"], token)));
        assert_eq!(*executor.scope(), before);
        assert_eq!(executor.run(&program, [("x", &short), ("y", &short)], ["last"]).unwrap(), expected);
    }
}

#[test]
fn a_long_plan_stops_and_puts_back_the_counter_that_it_wrote_first() {
    const MATMULS: usize = 300;

    let program = build(|g| {
        count_runs(g);
        // This is too large to be put back, so it must be written last.
        let cache = g.state("cache", [100_000], Init::Zeros);
        g.assign(cache, cache + 1.0);
        let x = g.input("x", "f32[n, n]");
        (0..MATMULS).fold(x, |y, _| y.matmul(x)).named("y");
    });
    let (large, small) = (random(0, [768, 768]), random(0, [1, 1]));
    for threads in [1, 2] {
        let mut executor = Executor::new().with_threads(threads);
        let expected = executor.run(&program, [("x", &small)], ["y"]).unwrap();
        // The whole plan has 270 billion operations, which no two cores do in this time.
        let token = CancelToken::new().with_timeout(Duration::from_millis(20));
        assert_cancelled(executor.run_cancellable(&program, [("x", &large)], ["y"], &token));
        assert_eq!(*executor.scope().get("runs").unwrap(), Tensor::scalar(1f32));
        assert_eq!(executor.run(&program, [("x", &small)], ["y"]).unwrap(), expected);
    }
}

/// Deadlines fall all over a training step. The narrow model's state can be put back, and the wide one's cannot.
#[test]
fn a_training_step_happens_whole_or_not_at_all() {
    for (width, threads) in [(4, 1), (4, 3), (200, 1), (200, 3)] {
        let mut program = build(|g| {
            let states = Recurrent::gru(4).apply(g.input("x", "f32[seqs/steps, 3]")).steps.dropout(0.1);
            (0..3).fold(states, |x, _| fc(x, width).tanh()).mean().named("loss");
        });
        Adam::new(0.01).minimize(&mut program, "loss").unwrap();
        let x = ragged(0, &[5, 2, 7], 3);
        let (mut executor, mut undisturbed) = (threaded(threads), threaded(1));
        executor.run(&program, [("x", &x)], ["loss"]).unwrap();
        undisturbed.run(&program, [("x", &x)], ["loss"]).unwrap();

        let started = Instant::now();
        executor.run(&program, [("x", &x)], ["loss"]).unwrap();
        let step = started.elapsed();
        undisturbed.run(&program, [("x", &x)], ["loss"]).unwrap();
        for part in 0..40 {
            let token = CancelToken::new().with_timeout(step * part / 32);
            match executor.run_cancellable(&program, [("x", &x)], ["loss"], &token) {
                Ok(loss) => assert_eq!(loss, undisturbed.run(&program, [("x", &x)], ["loss"]).unwrap()),
                failed => assert_cancelled(failed),
            }
            assert!(executor.scope() == undisturbed.scope(), "width {width}, {threads} threads, deadline {part}");
        }
    }
}

#[test]
fn a_cancelled_run_puts_its_batch_back() {
    let reader = Reader::new(&Feeder::new([("x", "f32[n]")]).unwrap(), || [(0f32,), (1.0,)]);
    let program = doubling().reading(&reader).unwrap();
    assert_cancelled(cancelled_soon(|token| Executor::new().run_cancellable(&program, NO_FEEDS, ["y"], token)));
    assert_eq!(reader.tell().batches, 0);
    let batches: Vec<_> = reader.map(|batch| batch.unwrap().get("x").unwrap().clone()).collect();
    assert_eq!(batches, [vector([0.0]), vector([1.0])]);
}

#[test]
fn a_caller_of_a_predictor_cancels_only_its_own_run() {
    let (zero, one) = (vector([0.0]), vector([1.0]));
    for threads in [1, 2] {
        let predictor = Predictor::new(&doubling(), &Scope::new(), ["y"]).unwrap().with_threads(threads);
        let tokens = [CancelToken::new(), CancelToken::new()];
        let (first, bystander, second_went_on, second) = std::thread::scope(|scope| {
            let endless = |token| predictor.run_cancellable([("x", &zero)], token);
            let [first, second] = tokens.each_ref().map(|token| scope.spawn(move || endless(token)));
            std::thread::sleep(Duration::from_millis(30));
            tokens[0].cancel();
            let first = first.join().unwrap();
            let bystander = predictor.run([("x", &one)]);
            let second_went_on = !second.is_finished();
            tokens[1].cancel();
            (first, bystander, second_went_on, second.join().unwrap())
        });
        assert_cancelled(first);
        assert_cancelled(second);
        assert!(second_went_on);
        assert_eq!(bystander.unwrap(), [Tensor::scalar(128f32)]);
        assert_eq!(predictor.run([("x", &one)]).unwrap(), [Tensor::scalar(128f32)]);
    }
}

#[test]
fn replicas_stop_together() {
    let (long, short) = (ragged(0, &[200_000; 2], 1), ragged(1, &[3, 2], 1));
    let (zeros, ones) = (vector([0.0; 4]), vector([1.0; 4]));
    let cases = [
        (doubling(), "y", vec![("x", &zeros)], vec![("x", &ones)]),
        (nested_scans(), "last", vec![("x", &long), ("y", &long)], vec![("x", &short), ("y", &short)]),
    ];
    for (program, fetch, endless, quick) in cases {
        for replicas in [1, 2] {
            let mut executor =
                ParallelExecutor::new(BuildStrategy::new().replicas(replicas), ExecutionStrategy::new()).unwrap();
            let expected = executor.run(&program, quick.clone(), [fetch]).unwrap();
            let before = executor.scope().clone();
            assert_cancelled(cancelled_soon(|token| {
                executor.run_cancellable(&program, endless.clone(), [fetch], token)
            }));
            assert_eq!(*executor.scope(), before);
            assert_eq!(executor.run(&program, quick.clone(), [fetch]).unwrap(), expected);
        }
    }
}

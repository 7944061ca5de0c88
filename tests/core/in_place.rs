//! Writing rows of state and of carried tensors without copying them, and reusing the memory of loops.

use rillgraph::{Executor, Guard, Init, Interpreter, Program, Tensor, Var};

use crate::support::{build, executors, ids, random, run_all};

const ROWS: usize = 4096;

/// Writes `rows` at `at`, then doubles the row `then`, and reads the row `read` of each version.
fn cache_program() -> Program {
    build(|g| {
        let old = g.state("cache", [ROWS, 8], Init::Constant(1.0));
        let (then, read) = (g.input("then", "i64[1]"), g.input("read", "i64[1]"));
        let written = old.scatter(g.input("at", "i64[n]"), g.input("rows", "f32[n, 8]"));
        let new = written.scatter(then, written.gather(then) * 2.0);
        g.assign(old, new);
        g.concat(0, [old, written, new].map(|version| version.gather(read))).named("out");
    })
}

fn cache_feeds(at: &[i64], then: i64, read: i64) -> [(&'static str, Tensor); 4] {
    [("at", ids(at)), ("rows", random(read as u64, [at.len(), 8])), ("then", ids([then])), ("read", ids([read]))]
}

fn borrowed<'a>(feeds: &'a [(&'static str, Tensor)]) -> Vec<(&'static str, &'a Tensor)> {
    feeds.iter().map(|(name, feed)| (*name, feed)).collect()
}

#[test]
fn each_version_of_state_is_read_as_it_was() {
    let program = cache_program();
    for mut executor in executors() {
        let mut interpreter = Interpreter::new();
        for (at, then, read) in [(&[3, 9][..], 3, 3), (&[], 9, 9), (&[5, 5, 3], 4095, 5)] {
            let feeds = cache_feeds(at, then, read);
            let expected = interpreter.run(&program, borrowed(&feeds), ["out"]).unwrap();
            assert_eq!(executor.run(&program, borrowed(&feeds), ["out"]).unwrap(), expected);
            assert_eq!(executor.scope(), interpreter.scope());
        }
    }
}

#[test]
fn state_whose_rows_are_written_is_not_copied() {
    let (program, feeds, mut executor) = (cache_program(), cache_feeds(&[3], 3, 3), Executor::new());
    let address_after_run = |executor: &mut Executor| {
        executor.run(&program, borrowed(&feeds), ["out"]).unwrap();
        executor.scope().get("cache").unwrap().as_bytes().as_ptr()
    };
    assert_eq!(address_after_run(&mut executor), address_after_run(&mut executor));
    let explanation = executor.explain(&program, borrowed(&feeds), ["out"]).unwrap();
    assert!(explanation.peak_memory() < ROWS * 8 * size_of::<f32>() / 2, "{explanation}");

    let snapshot = executor.scope().clone();
    let before = snapshot.get("cache").unwrap().as_bytes().to_vec();
    address_after_run(&mut executor);
    assert_eq!(snapshot.get("cache").unwrap().as_bytes(), before);
}

#[test]
fn rows_are_put_back_if_a_later_op_fails() {
    let program = cache_program();
    for mut executor in executors() {
        executor.run(&program, borrowed(&cache_feeds(&[3], 3, 3)), ["out"]).unwrap();
        let before = executor.scope().get("cache").unwrap().as_bytes().to_vec();
        for (at, then, read) in [(&[3, 7, 3][..], 7, 5000), (&[1, 2], 5000, 0), (&[1, 5000], 0, 0)] {
            executor.run(&program, borrowed(&cache_feeds(at, then, read)), ["out"]).unwrap_err();
            assert!(executor.scope().get("cache").unwrap().as_bytes() == before);
        }
    }
}

/// In each round, a row becomes the sum of the two before it, and is collected.
fn fibonacci<'g>(g: &'g Guard, start: Var<'g>) -> (Var<'g>, Var<'g>) {
    let end = g.input("end", "i64[]");
    let ([_, table], rows) = g.while_loop(
        [g.fill("i64[]", 2.0), start],
        |[at, _]| at.less(end),
        |[at, table]| {
            let row = table.gather(at - 1.0) + table.gather(at - 2.0);
            let table = table.scatter(at.unsqueeze(0), row.unsqueeze(0));
            ([at + 1.0, table], table.gather(at))
        },
    );
    (table, rows)
}

#[test]
fn a_loop_that_writes_rows_leaves_its_operand_alone() {
    let program = build(|g| {
        let start = g.input("start", [9, 3]);
        let (table, rows) = fibonacci(g, start);
        (table - start).named("out");
        rows.named("rows");
    });
    let start = random(0, [9, 3]);
    for end in [0i64, 3, 9] {
        run_all(&program, &[("start", &start), ("end", &Tensor::scalar(end))], ["out", "rows"]);
    }
    assert_eq!(start, random(0, [9, 3]));
}

#[test]
fn a_collected_result_outlives_later_runs() {
    let program = build(|g| _ = fibonacci(g, g.input("start", [9, 3])).1.named("rows"));
    let mut executor = Executor::new();
    let mut kept = Vec::new();
    for (seed, end) in [9i64, 4, 9, 2, 6, 5, 8].into_iter().enumerate() {
        let feeds = [("start", &random(seed as u64, [9, 3])), ("end", &Tensor::scalar(end))];
        let [rows] = executor.run(&program, feeds, ["rows"]).unwrap();
        let [expected] = Interpreter::new().run(&program, feeds, ["rows"]).unwrap();
        assert_eq!(rows, expected);
        kept.extend((seed % 3 == 1).then_some((rows, expected)));
    }
    kept.iter().for_each(|(rows, expected)| assert_eq!(rows, expected));
}

//! Work that is divided for many threads has the bits that one thread gives.

use rillgraph::nn::{Attention, Conv, Recurrent, Window, fc};
use rillgraph::{Backward, DType, Executor, Program, Tensor};

use crate::support::{Feeds, build, differentiated, ragged, random, threaded};

fn check(program: &Program, feeds: Feeds<'_>, fetches: &[&str]) {
    let run = |mut executor: Executor| executor.run(program, feeds.iter().copied(), fetches).unwrap();
    let expected = run(Executor::new().with_threads(1));
    for threads in [2, 5, 16] {
        assert!(run(threaded(threads)) == expected, "{threads} threads");
    }
    for threads in [8, 64] {
        assert!(run(Executor::new().simulating(threads)) == expected, "a plan for {threads} threads");
    }
}

#[test]
fn matmuls_are_tiled_in_both_dimensions() {
    for dtype in [DType::F32, DType::F64] {
        let program = build(|g| {
            let (a, b) = (g.input("a", format!("{dtype}[m, k]")), g.input("b", format!("{dtype}[k, n]")));
            a.matmul(b).tanh().named("out").sum().named("loss");
        });
        let program = differentiated(program, Backward::new("loss").also("a").also("b"));
        for [m, k, n] in [[1, 300, 700], [700, 40, 3], [131, 77, 203], [300, 260, 270]] {
            let [a, b] = [random(1, [m, k]), random(2, [k, n])].map(|x| (x.cast(dtype)).unwrap());
            check(&program, &[("a", &a), ("b", &b)], &["out", "a@GRAD", "b@GRAD"]);
        }
    }
}

#[test]
fn a_scan_with_few_sequences_shares_its_matmuls() {
    let program = build(|g| {
        let x = g.input("x", "f32[seqs/steps, 9]");
        fc(Recurrent::lstm(130).bidirectional().apply(x).steps, 3).named("out").sin().sum().named("loss");
    });
    let program = differentiated(program, Backward::new("loss").also("x"));
    for lengths in [&[40][..], &[7, 0, 31], &[]] {
        check(&program, &[("x", &ragged(0, lengths, 9))], &["out", "x@GRAD"]);
    }
}

#[test]
fn one_long_head_and_one_image_are_divided_too() {
    let program = build(|g| {
        let x = g.input("x", "f32[seqs/steps, 1, 8]");
        Attention::new().causal().apply(x, x, x).named("attended");
        let image = g.input("image", "f32[1, 6, 40, 37]");
        Conv::new(70, Window::new([3, 3]).stride(2)).apply(image).named("convolved");
    });
    let x: Tensor = random(0, [700, 1, 8]).with_lengths([700]).unwrap();
    check(&program, &[("x", &x), ("image", &random(1, [1, 6, 40, 37]))], &["attended", "convolved"]);
}

#[test]
fn small_work_stays_on_few_threads() {
    let program = build(|g| _ = fc(g.input("x", "f32[n, 256]"), 256).named("out"));
    let busy_threads = [1, 200, 8000].map(|rows| {
        let mut executor = Executor::new().simulating(64);
        // The first run also makes the weights.
        let [_, stages] = [(); 2].map(|()| {
            executor.run(&program, [("x", &random(0, [rows, 256]))], ["out"]).unwrap();
            executor.take_simulated_times().unwrap()
        });
        stages.last().map_or(1, Vec::len)
    });
    assert!(matches!(busy_threads, [1, 2..16, 64]), "{busy_threads:?}");
}

//! How time and memory grow with the batch, the lengths, the run and the program.
//!
//! `cargo bench --bench scaling [-- sizes|steps|nodes|saving]` prints Markdown tables, for one thread.

use std::time::Instant;

use rillgraph::formats::{Model, onnx, pytorch};
use rillgraph::nn::{Fc, Recurrent, fc, mean_squared_error};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{Executor, Guard, NO_FEEDS, NO_FETCHES, Program, Result, Scope, Tensor, Var};

const WIDTH: usize = 128;

fn main() -> Result<()> {
    let chosen = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    let tables = [("sizes", sizes as fn() -> Result<()>), ("steps", steps), ("nodes", nodes), ("saving", saving)];
    tables
        .iter()
        .filter(|(name, _)| chosen.as_ref().is_none_or(|chosen| chosen == name))
        .try_for_each(|(_, table)| table())
}

fn millis(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64() * 1e3)
}

/// Lengths are uniform from a half to one and a half times `length`.
fn batch(sequences: usize, length: usize, width: usize, scale: f32) -> Result<Tensor> {
    let mut rng = fastrand::Rng::with_seed(0);
    let lengths: Vec<usize> = (0..sequences).map(|sequence| length / 2 + sequence % 10 * length / 9).collect();
    let rows: usize = lengths.iter().sum();
    Tensor::new([rows, width], (0..rows * width).map(|_| (rng.f32() - 0.5) * scale).collect::<Vec<_>>())?
        .with_lengths(lengths)
}

/// An LSTM that learns to repeat `y` from `x`, with Adam.
fn trainer(width: usize) -> Result<Program> {
    let mut program = Program::new();
    program.guard(|g| {
        let [x, y] = ["x", "y"].map(|name| g.input(name, format!("f32[seqs/steps, {width}]")));
        mean_squared_error(Recurrent::lstm(width).apply(x).steps, y).named("loss");
    })?;
    Adam::new(1e-3).minimize(&mut program, "loss")?;
    Ok(program)
}

fn sizes() -> Result<()> {
    let program = trainer(WIDTH)?;
    let mut executor = Executor::new().with_threads(1);
    let shapes = [(30, 27), (300, 27), (3000, 27), (30, 270), (30, 2700)];
    let batches =
        shapes.iter().map(|&(sequences, length)| batch(sequences, length, WIDTH, 1.0)).collect::<Result<Vec<_>>>()?;
    let mut best = vec![f64::INFINITY; shapes.len()];
    for _ in 0..8 {
        for (x, best) in batches.iter().zip(&mut best) {
            for _ in 0..2 {
                *best = best.min(millis(|| executor.run(&program, [("x", x), ("y", x)], NO_FETCHES).map(drop))?);
            }
        }
    }
    println!("| sequences | mean length | ms per step | µs per token | planned MiB |\n| --: | --: | --: | --: | --: |");
    for (((sequences, length), x), ms) in shapes.iter().zip(&batches).zip(best) {
        let mib =
            executor.explain(&program, [("x", x), ("y", x)], NO_FETCHES)?.peak_memory() as f64 / f64::from(1 << 20);
        println!("| {sequences} | {length} | {ms:.1} | {:.1} | {mib:.1} |", 1e3 * ms / x.shape()[0] as f64);
    }
    println!();
    Ok(())
}

/// After the first steps the input is zero, so the moments of its weights decay through the whole
/// range of floats: the first by step 1,000, and the second by step 80,000.
fn steps() -> Result<()> {
    const WINDOW: usize = 10_000;

    let program = trainer(48)?;
    let y = batch(4, 4, 48, 1.0)?;
    let zeros = batch(4, 4, 48, 0.0)?;
    let [mut aged, mut control] = [(); 2].map(|()| Executor::new().with_threads(1));
    let step = |executor: &mut Executor, x: &Tensor| {
        millis(|| executor.run(&program, [("x", x), ("y", &y)], NO_FETCHES).map(drop))
    };
    println!("| steps | median time, over that of a run that restarts every 100 steps |\n| --: | --: |");
    for start in (0..10).map(|window| window * WINDOW) {
        let mut ratios = Vec::new();
        for at in start..start + WINDOW {
            if at % 100 == 0 {
                *control.scope_mut() = Scope::new();
            }
            ratios.push(step(&mut aged, if at < 10 { &y } else { &zeros })? / step(&mut control, &y)?);
        }
        ratios.sort_by(f64::total_cmp);
        println!("| {start} to {} | {:.2} |", start + WINDOW, ratios[WINDOW / 2]);
    }
    println!();
    Ok(())
}

/// Builds a model with a number of repeated units.
type Shape = for<'g> fn(&'g Guard, Var<'g>, usize) -> Var<'g>;

const SHAPES: [(&str, usize, Shape); 6] = [
    ("layers", 55, |_, x, units| (0..units).fold(x, |x, _| fc(x, 8).tanh())),
    ("one elementwise chain", 220, |_, x, units| (0..units).fold(fc(x, 8), |x, _| x.tanh() * 1.5)),
    ("branches side by side", 55, |_, x, units| (0..units).fold(x, |sum, _| sum + fc(x, 8).tanh())),
    ("stacked loops", 15, |_, x, units| Recurrent::lstm(8).layers(units).apply(x).steps),
    ("a loop body with no memory", 50, |g, x, units| {
        g.dynamic_rnn(|rnn| rnn.output((0..units).fold(rnn.step_input(x), |x, _| fc(x, 8).tanh())))
    }),
    ("one long loop body", 50, |g, x, units| {
        g.dynamic_rnn(|rnn| {
            let h = rnn.memory([8]);
            let next = (0..units).fold(rnn.step_input(x) + h.previous(), |x, _| Fc::new(8).apply(x).tanh());
            h.update(next);
            rnn.output(next)
        })
    }),
];

fn nodes() -> Result<()> {
    let x = batch(2, 2, 8, 1.0)?;
    println!("Nodes: ms from an empty program to the end of its first step (µs per node)\n");
    println!("| program | 1 × | 3 × | 10 × |\n| --- | --: | --: | --: |");
    for (name, units, shape) in SHAPES {
        let cell = |factor: usize| {
            let mut program = Program::new();
            let mut best = f64::INFINITY;
            for _ in 0..3 {
                program = Program::new();
                best = best.min(millis(|| {
                    program.guard(|g| {
                        _ = shape(g, g.input("x", "f32[seqs/steps, 8]"), units * factor).mean().named("loss")
                    })?;
                    Adam::new(1e-3).minimize(&mut program, "loss")?;
                    Executor::new().with_threads(1).run(&program, [("x", &x)], ["loss"]).map(drop)
                })?);
            }
            let is_node = |line: &&str| line.trim_start().split(' ').next().is_some_and(|first| first.ends_with(':'));
            let nodes = program.to_string().lines().filter(is_node).count();
            Ok(format!("{nodes}: {best:.0} ({:.0})", 1e3 * best / nodes as f64))
        };
        println!("| {name} | {} |", [1, 3, 10].into_iter().map(cell).collect::<Result<Vec<_>>>()?.join(" | "));
    }
    println!();
    Ok(())
}

/// Each layer has two weights and a constant of its own, for all of which the writers must find names.
fn saving() -> Result<()> {
    let folder = tempfile::tempdir().expect("there is a temporary folder");
    let path = |name| folder.path().join(name);
    println!("Saving: µs per layer\n\n| layers | .rill | .onnx | .py |\n| --: | --: | --: | --: |");
    for layers in [1000, 4000, 16_000] {
        let constants = (0..layers).map(|layer| Tensor::new([2], [layer as f32, 0.5])).collect::<Result<Vec<_>>>()?;
        let mut program = Program::new();
        program.guard(|g| {
            constants.iter().fold(g.input("x", "f32[n, 2]"), |x, it| fc(x, 2) + g.constant(it)).named("y");
        })?;
        let mut executor = Executor::new().with_threads(1);
        executor.run(&program.startup(), NO_FEEDS, NO_FETCHES)?;
        let model = Model::new(&program, executor.scope());
        let times = [
            millis(|| model.save(path("model.rill")))?,
            millis(|| onnx::save(path("model.onnx"), &model))?,
            millis(|| pytorch::save_source(path("model.py"), &model))?,
        ];
        println!("| {layers} | {} |", times.map(|ms| format!("{:.0}", 1e3 * ms / f64::from(layers))).join(" | "));
    }
    println!();
    Ok(())
}

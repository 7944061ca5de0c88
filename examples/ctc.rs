//! Computes the CTC loss of a batch and its gradient, and prints the seconds that each of some further runs takes.
//!
//! `cargo run --release --example ctc BATCH RESULTS REPEATS THREADS`
//!
//! `checks/ctc.py` writes the batch, and compares the results with PyTorch's. Both are safetensors files.

use std::time::Instant;

use rillgraph::formats::{load_tensors, save_tensors};
use rillgraph::nn::Ctc;
use rillgraph::{Backward, Executor, Program, Scope, Tensor, append_backward};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The tensor called `rows`, grouped into sequences by the one called `lengths`.
fn ragged(batch: &Scope, rows: &str, lengths: &str) -> Result<Tensor> {
    let lengths = batch.get(lengths)?.as_slice::<i64>()?.iter().map(|&length| length as usize);
    Ok(batch.get(rows)?.clone().with_lengths(Vec::from_iter(lengths))?)
}

fn main() -> Result<()> {
    let [_, from, to, repeats, threads] = <[String; 5]>::try_from(Vec::from_iter(std::env::args()))
        .map_err(|_| "usage: ctc BATCH RESULTS REPEATS THREADS")?;
    let batch = load_tensors(from)?;
    let (logits, labels) = (ragged(&batch, "logits", "steps")?, ragged(&batch, "labels", "lengths")?);
    let classes = logits.shape().last().ok_or("the logits have no classes")?;

    let mut program = Program::new();
    program.guard(|g| {
        let logits = g.input("logits", format!("f32[seqs/steps, {classes}]"));
        let labels = g.input("labels", "i64[seqs/letters]");
        Ctc::new().each(logits, labels).named("each");
        Ctc::new().zero_infinity().apply(logits, labels).named("loss");
    })?;
    append_backward(&mut program, Backward::new("loss").also("logits"))?;

    let mut executor = Executor::new().with_threads(threads.parse()?);
    let feeds = [("logits", &logits), ("labels", &labels)];
    let [each] = executor.run(&program, feeds, ["each"])?;
    let [loss, gradient] = executor.run(&program, feeds, ["loss", "logits@GRAD"])?;
    let gradient = gradient.reshape(gradient.shape())?;
    save_tensors(to, &Scope::from_iter([("each", each), ("loss", loss), ("gradient", gradient)]))?;

    let mut seconds = Vec::new();
    for _ in 0..repeats.parse()? {
        let started = Instant::now();
        executor.run(&program, feeds, ["loss", "logits@GRAD"])?;
        seconds.push(started.elapsed().as_secs_f64());
    }
    println!("{seconds:?}");
    Ok(())
}

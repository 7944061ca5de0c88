//! Times the runs of an ONNX or `.pt2` model, and prints the seconds of the fastest.
//!
//! `latency MODEL FEEDS THREADS RUNS`, where the feeds are an `.npz` or safetensors file. The model is imported without
//! example feeds, as a server would have it. A profile of one more run goes to standard error.

use std::time::{Duration, Instant};

use rillgraph::Executor;
use rillgraph::formats::{load_tensors, onnx, pytorch};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [path, feeds, threads, runs] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("usage: latency MODEL FEEDS THREADS RUNS".into());
    };
    let model = if path.ends_with(".pt2") { pytorch::load(path)? } else { onnx::load(path)? };
    let feeds = load_tensors(feeds)?;
    let program = model.program.for_evaluation();
    let outputs = program.outputs();
    let mut executor = Executor::new().with_scope(model.scope).with_threads(threads.parse()?);
    let run = |executor: &mut Executor| executor.run(&program, feeds.iter(), &outputs);

    let mut fastest = Duration::MAX;
    for _ in 0..runs.parse()? {
        let started = Instant::now();
        run(&mut executor)?;
        fastest = fastest.min(started.elapsed());
    }
    println!("{}", fastest.as_secs_f64());
    eprintln!("{:#}", executor.profile(run)?.1.without_lines());
    Ok(())
}

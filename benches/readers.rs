//! What reading from files costs.
//!
//! `cargo bench --bench readers` trains the race's `mlp` from memory and from RecordIO, in
//! turn, and then reads small and large files in processes of their own to tell their peak memory, on Linux.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use rillgraph::data::{Batch, Feeder, Reader, RecordIo, open_files};
use rillgraph::nn::{fc, softmax_cross_entropy};
use rillgraph::optim::{Adam, Optimizer};
use rillgraph::{Executor, NO_FEEDS, Program};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BATCH: usize = 128;
const STEPS: usize = 200;
const ROUNDS: usize = 15;

fn main() -> Result<()> {
    let feeder = Feeder::new([("x", "f32[n, 784]"), ("labels", "i64[n]")])?;
    if let Some(path) = std::env::args().nth(1).filter(|arg| !arg.starts_with('-')) {
        train(&mut Executor::new(), &trainer(&feeder)?, &from_file(path.as_ref(), &feeder)?)?;
        let status = std::fs::read_to_string("/proc/self/status")?;
        print!("{}", status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or("unknown").trim());
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    times(&feeder, &folder.path().join("timed.recordio"))?;
    println!("\n| file | peak memory for {} records | for ten times as many |\n| --- | --: | --: |", BATCH * STEPS / 4);
    for extension in ["recordio", "csv"] {
        let path = folder.path().join(format!("sized.{extension}"));
        print!("| {extension} |");
        for records in [BATCH * STEPS / 4, BATCH * STEPS / 4 * 10] {
            write(&path, &feeder, records, RecordIo::new())?;
            print!(
                " {} |",
                String::from_utf8(std::process::Command::new(std::env::current_exe()?).arg(&path).output()?.stdout)?
            );
        }
        println!();
    }
    Ok(())
}

fn trainer(feeder: &Feeder) -> Result<Program> {
    let mut program = Program::new();
    program.guard(|g| {
        let inputs: Vec<_> = feeder.inputs().map(|(name, ty)| g.input(name, ty)).collect();
        softmax_cross_entropy(fc(fc(fc(inputs[0], 512).relu(), 256).relu(), 10), inputs[1]).named("loss");
    })?;
    Adam::new(1e-3).minimize(&mut program, "loss")?;
    Ok(program)
}

fn write(path: &Path, feeder: &Feeder, records: usize, writer: RecordIo) -> Result<()> {
    let rows = move || {
        let mut rng = fastrand::Rng::with_seed(0);
        (0..records).map(move |_| (std::array::from_fn::<_, 784, _>(|_| rng.f32() - 0.5), rng.i64(0..10)))
    };
    if path.extension().is_some_and(|extension| extension == "recordio") {
        return Ok(writer.write(path, Reader::new(feeder, rows)).map(drop)?);
    }
    let mut file = std::io::BufWriter::new(std::fs::File::create(path)?);
    rows().try_for_each(|(x, label)| writeln!(file, "{},{label}", x.map(|x| format!("{x:.2}")).join(",")))?;
    Ok(file.flush()?)
}

fn from_file(path: &Path, feeder: &Feeder) -> Result<Reader> {
    Ok(open_files([path], feeder)?.batch(BATCH).double_buffer())
}

/// One pass.
fn train(executor: &mut Executor, program: &Program, reader: &Reader) -> Result<()> {
    let program = program.reading(reader)?;
    loop {
        match executor.run(&program, NO_FEEDS, ["loss"]) {
            Err(error) if error.kind() == rillgraph::ErrorKind::EndOfData => break,
            outcome => outcome?,
        };
    }
    reader.reset();
    Ok(())
}

fn times(feeder: &Feeder, path: &Path) -> Result<()> {
    println!("| threads | ms a step from memory | from RecordIO | ratio |\n| --: | --: | --: | --: |");
    write(path, feeder, BATCH * STEPS, RecordIo::new())?;
    let program = trainer(feeder)?;
    let reader = from_file(path, feeder)?;
    let batches: Vec<Batch> = from_file(path, feeder)?.collect::<rillgraph::Result<_>>()?;
    for threads in [1, 2] {
        let mut executors = [(); 2].map(|()| Executor::new().with_threads(threads));
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            let started = Instant::now();
            batches.iter().try_for_each(|batch| executors[0].run(&program, batch, ["loss"]).map(drop))?;
            times[0].push(started.elapsed());
            let started = Instant::now();
            train(&mut executors[1], &program, &reader)?;
            times[1].push(started.elapsed());
        }
        let [memory, file] =
            times.map(|mut times| times.select_nth_unstable(ROUNDS / 2).1.as_secs_f64() * 1e3 / STEPS as f64);
        println!("| {threads} | {memory:.2} | {file:.2} | {:.2} |", file / memory);
    }
    Ok(())
}

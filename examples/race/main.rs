//! rillgraph's contestant in the race. `benches/race/README.md` has the contract.
//!
//! `race WORKLOAD CASE --threads N --seconds S [--precision NAME] [--explain] [--profile TRACE.json] [--replay]`
//!
//! `--explain` prints the IR after each pass, and `--profile` a profile of one more pass over the batches. `--replay`
//! prints estimates for many cores in place of the report.

mod case;
mod models;
mod ranks;
mod replay;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use rillgraph::distributed::World;
use rillgraph::formats::onnx;
use rillgraph::optim::{Adam, Optimizer, Sgd};
use rillgraph::precision::{Conversion, Precision};
use rillgraph::{Executor, Program, Tensor};

use self::case::{Case, Tensors};
use self::models::{Model, Sizes};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: race WORKLOAD CASE --threads N --seconds S [--precision NAME] [--explain] [--profile TRACE.json] [--replay]";
const UNSUPPORTED: u8 = 3;
const CHECKS: usize = 5;

struct Options {
    threads: usize,
    duration: Duration,
    precision: Precision,
    explain: bool,
    replay: bool,
    trace: Option<String>,
}

impl Options {
    fn parse(mut args: impl Iterator<Item = String>) -> Result<Self> {
        let mut options = Options {
            threads: 1,
            duration: Duration::from_secs(2),
            precision: Precision::F32,
            explain: false,
            replay: false,
            trace: None,
        };
        while let Some(flag) = args.next() {
            let mut value = || args.next().ok_or(USAGE);
            match flag.as_str() {
                "--threads" => options.threads = value()?.parse()?,
                "--seconds" => options.duration = Duration::try_from_secs_f64(value()?.parse()?)?,
                "--precision" => options.precision = value()?.parse()?,
                "--explain" => options.explain = true,
                "--replay" => options.replay = true,
                "--profile" => options.trace = Some(value()?),
                _ => return Err(USAGE.into()),
            }
        }
        Ok(options)
    }
}

fn main() -> Result<ExitCode> {
    let mut args = std::env::args().skip(1);
    let (workload, path) = args.next().zip(args.next()).ok_or(USAGE)?;
    let options = Options::parse(args)?;
    let model = models::by_name(&workload);
    if model.is_none() && !workload.starts_with("onnx-") {
        return Ok(UNSUPPORTED.into());
    }
    let mut case = Case::read(&path)?;

    let started = Instant::now();
    let mut executor = Executor::new().with_threads(options.threads);
    let mut program = match model {
        Some(model) => build(model, &mut case, &mut executor)?,
        None => import(&case, &mut executor)?,
    };
    Conversion::new(options.precision).apply(&mut program, executor.scope_mut())?;
    let world = World::join()?;
    if world.size() > 1 {
        return ranks::time(&world, &program, executor.scope(), &case, &options).map(|()| ExitCode::SUCCESS);
    }
    if options.replay {
        return replay::report(&program, executor.scope(), &case.batches).map(|()| ExitCode::SUCCESS);
    }
    let step = |executor: &mut Executor, batch: &Tensors| executor.run(&program, batch, ["result"]);
    let pass = |executor: &mut Executor| case.batches.iter().try_for_each(|batch| step(executor, batch).map(drop));

    let mut checks = Vec::new();
    let mut first_step = None;
    for batch in &case.batches {
        let [result] = step(&mut executor, batch)?;
        first_step.get_or_insert(started.elapsed());
        if checks.len() < CHECKS {
            checks.push(check_value(&result)?);
        }
    }
    let first_step = first_step.ok_or("the case has no batches")?;

    let started = Instant::now();
    let mut passes = Vec::new();
    while passes.is_empty() || started.elapsed() < options.duration {
        let started = Instant::now();
        pass(&mut executor)?;
        passes.push(started.elapsed());
    }
    let report = serde_json::json!({
        "checks": checks,
        "ms_per_step": 1e3 * median(passes).as_secs_f64() / case.batches.len() as f64,
        "first_step_ms": 1e3 * first_step.as_secs_f64(),
        "peak_rss_mb": peak_rss_mb()?,
    });

    if options.explain {
        print!("{}", executor.explain(&program, &case.batches[0], ["result"])?);
    }
    if let Some(path) = options.trace {
        let ((), profile) = executor.profile(pass)?;
        print!("{profile}");
        std::fs::write(path, profile.to_chrome_trace())?;
    }
    println!("{report}");
    Ok(ExitCode::SUCCESS)
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2
}

/// Builds the program, and moves the case's weights into the executor.
fn build(model: Model, case: &mut Case, executor: &mut Executor) -> Result<Program> {
    let mut program = Program::new();
    let sizes = Sizes([&case.params, case.batches.first().ok_or("the case has no batches")?]);
    program.guard(|g| _ = model(g, &sizes).named("result"))?;
    for (name, ty) in program.parameters() {
        let weights = case.params.remove(&models::name_in_case(name));
        let weights = weights.ok_or_else(|| format!("the case has no weights for {name}"))?;
        // The case gives the heads of attention their own axes.
        executor.scope_mut().set(name, weights.reshape(ty.fixed_shape().unwrap_or_default())?);
    }
    if let Some(optimizer) = case.metadata.get("optimizer") {
        let rate: f64 = case.metadata.get("lr").ok_or("the case has no learning rate")?.parse()?;
        match optimizer.as_str() {
            "sgd" => Sgd::new(rate).minimize(&mut program, "result")?,
            "adam" => Adam::new(rate).minimize(&mut program, "result")?,
            _ => return Err(format!("unknown optimizer {optimizer}").into()),
        };
    }
    Ok(program)
}

/// Loads the ONNX model that the case names, whose first output is the result.
fn import(case: &Case, executor: &mut Executor) -> Result<Program> {
    let mut model = onnx::load(case.metadata.get("model").ok_or("the case names no model")?)?;
    let output = model.program.outputs().first().ok_or("the model has no output")?.to_string();
    model.program.guard(|g| _ = g.var(&output).named("result"))?;
    *executor.scope_mut() = model.scope;
    Ok(model.program)
}

/// A loss itself, or a weighted sum of an output.
fn check_value(result: &Tensor) -> Result<f64> {
    if result.shape().is_empty() {
        return Ok(result.item::<f32>()?.into());
    }
    let elements = result.as_slice::<f32>()?;
    let terms = elements.iter().enumerate().map(|(k, &element)| f64::from(element) * (k as f64).sin());
    Ok(terms.sum::<f64>() / (elements.len() as f64).sqrt())
}

fn peak_rss_mb() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    Ok(kib.ok_or("the system does not report VmHWM")?.parse::<f64>()? / 1024.0)
}

//! Timing a workload under `mpirun`, where each rank has other batches of the case.

use std::time::Instant;

use rillgraph::distributed::World;
use rillgraph::{BuildStrategy, ExecutionStrategy, ParallelExecutor, Program, Scope};

use crate::case::Case;
use crate::{Options, Result, median};

pub(crate) fn time(world: &World, program: &Program, weights: &Scope, case: &Case, options: &Options) -> Result<()> {
    let build = BuildStrategy::new().across(world);
    let execution = ExecutionStrategy::new().threads(options.threads);
    let mut executor = ParallelExecutor::new(build, execution)?.with_scope(weights.clone());
    let steps = case.batches.len();
    let mut own = case.batches.iter().cycle().skip(steps * world.rank() / world.size());
    let mut pass = || own.by_ref().take(steps).try_for_each(|batch| executor.run(program, batch, ["result"]).map(drop));
    pass()?;

    let started = Instant::now();
    let before = world.bytes_sent();
    let mut passes = Vec::new();
    let mut is_over = [0.0];
    while is_over == [0.0] {
        let pass_started = Instant::now();
        pass()?;
        passes.push(pass_started.elapsed());
        is_over = [(started.elapsed() >= options.duration).into()];
        world.sum(&mut is_over)?;
    }
    let bytes = (world.bytes_sent() - before) / (steps * passes.len()) as u64;
    let millis = 1e3 * median(passes).as_secs_f64() / steps as f64;
    if world.rank() == 0 {
        println!("{}", serde_json::json!({"ms_per_step": millis, "bytes_per_step": bytes}));
    }
    Ok(())
}

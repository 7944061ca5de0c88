//! `rillgraph train`.

mod arguments;
mod checkpoint;
mod ranks;
mod setup;
mod totals;
mod trainer;
mod weights;

use std::fs::File;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rillgraph::distributed::World;
use rillgraph::{ErrorKind, Scope};
use rillgraph_recipe::{extension, message, with_program, writer};
use serde_json::Value as Json;

pub(crate) use self::arguments::Arguments;
use self::setup::Setup;
use self::trainer::Trainer;

/// Trains, alone or as one rank of a job. Whichever rank fails, only rank 0 prints the error.
pub(crate) fn train(arguments: &Arguments) -> ExitCode {
    let world = match World::join() {
        Ok(world) => world,
        Err(error) => return crate::report(Err(error.into())),
    };
    let mut outcome = train_on_this_rank(arguments, &world);
    if world.size() > 1 {
        let is_own = |error: &&anyhow::Error| error.downcast_ref().map(rillgraph::Error::kind) != Some(ErrorKind::Rank);
        let failure = outcome.as_ref().err().filter(is_own).map(message);
        outcome = world.leave(failure.as_deref()).map_err(Into::into).and(outcome);
    }
    if world.rank() > 0 && outcome.is_err() { ExitCode::FAILURE } else { crate::report(outcome) }
}

fn train_on_this_rank(arguments: &Arguments, world: &World) -> Result<()> {
    let is_first = world.rank() == 0;
    let out = arguments.out.as_ref().filter(|_| is_first);
    let write = out.map(|path| writer(path).map(|write| (write, path))).transpose()?;
    for path in arguments.out.iter().chain(&arguments.checkpoint).filter(|_| is_first) {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        ensure!(folder.is_none_or(|folder| folder.is_dir()), "{}: its folder does not exist", path.display());
    }
    let is_rill = arguments.checkpoint.as_ref().is_none_or(|path| extension(path) == "rill");
    ensure!(is_rill, "a checkpoint must be a .rill file");
    let model = arguments.import.load(&arguments.model, &Scope::new())?;
    let model = with_program(&model, &model.program.without_optimizer()?, &model.scope);
    let setup = Setup::new(arguments, &model.program)?;

    let mut trainer = Trainer::new(arguments, world, &model, &setup)?;
    let is_resumed = arguments.resume && trainer.resume()?;
    let open = |path| {
        let file = File::options().create(true).write(true).append(is_resumed).truncate(!is_resumed).open(path);
        file.with_context(|| format!("cannot write {}", std::path::Path::display(path)))
    };
    let mut metrics = arguments.metrics.as_deref().filter(|_| is_first).map(open).transpose()?;
    while trainer.reader.tell().pass < arguments.epochs {
        let line = Json::from(trainer.epoch()?);
        if is_first {
            crate::print(format_args!("{line}\n"))?;
        }
        metrics.iter_mut().try_for_each(|file| writeln!(file, "{line}")).context("cannot write the metrics")?;
        trainer.save()?;
    }
    let trained = with_program(&model, &model.program, trainer.executor.scope());
    Ok(write.map_or(Ok(()), |(write, path)| write(path, &trained))?)
}

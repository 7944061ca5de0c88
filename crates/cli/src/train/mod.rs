//! `rillgraph train`.

mod arguments;
mod best;
mod checkpoint;
mod dataset;
mod diagnosis;
mod finite;
mod labels;
mod lock;
mod method;
mod metrics;
mod mixing;
mod outputs;
mod provenance;
mod ranks;
mod setup;
mod totals;
mod trainer;
mod warnings;
mod weights;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use rillgraph::distributed::World;
use rillgraph::{ErrorKind, Scope};
use rillgraph_recipe::{extension, message, with_program};

pub(crate) use self::arguments::{Arguments, parse_columns};
use self::lock::Lock;
use self::metrics::MetricsFile;
use self::setup::Setup;
use self::trainer::Trainer;
#[cfg(feature = "text")]
pub(crate) use self::{
    arguments::{DEFAULT_LOSS, DEFAULT_TARGET, TaskName},
    labels::{in_natural_order, shown_labels},
};
use crate::{console, text};

/// Trains, alone or as one rank of a job. Whichever rank fails, only rank 0 prints the error.
pub(crate) fn train(arguments: &Arguments) -> ExitCode {
    let world = match World::join() {
        Ok(world) => world,
        Err(error) => return console::report(Err(error.into())),
    };
    let mut outcome = train_on_this_rank(arguments, &world);
    if world.size() > 1 {
        let is_own = |error: &&anyhow::Error| error.downcast_ref().map(rillgraph::Error::kind) != Some(ErrorKind::Rank);
        let failure = outcome.as_ref().err().filter(is_own).map(message);
        outcome = world.leave(failure.as_deref()).map_err(Into::into).and(outcome);
    }
    if world.rank() > 0 && outcome.is_err() { ExitCode::FAILURE } else { console::report(outcome) }
}

fn train_on_this_rank(arguments: &Arguments, world: &World) -> Result<()> {
    let is_first = world.rank() == 0;
    let is_rill = arguments.checkpoint.as_ref().is_none_or(|path| extension(path) == "rill");
    ensure!(is_rill, "a checkpoint must be a .rill file");
    if is_first {
        outputs::check_paths(arguments)?;
    }
    // Only rank 0 writes files.
    let [out, checkpoint, metrics] =
        [&arguments.out, &arguments.checkpoint, &arguments.metrics].map(|path| path.as_deref().filter(|_| is_first));
    let _lock = checkpoint.map(Lock::take).transpose()?;

    let (mut model, examples) = match arguments.text.text.is_empty() {
        true => (arguments.import.load(&arguments.model, &Scope::new())?, None),
        false => text::prepare(arguments, is_first).map(|(model, examples)| (model, Some(examples)))?,
    };
    let needs_text = examples.is_none() && arguments.loss == arguments::DEFAULT_LOSS && text::has_tokenizer(&model);
    ensure!(!needs_text, "this is a text model, so say what it is to learn with --task and --text");
    model.metadata.retain(|key, _| !checkpoint::KEYS.contains(&key.as_str()));
    model = with_program(&model, &model.program.without_optimizer()?, &model.scope);
    let setup = Setup::new(arguments, world, &mut model, examples)?;
    out.map(|path| outputs::check_export(path, &model)).transpose()?;
    if is_first {
        console::note(&setup.summary);
        setup.warnings.iter().for_each(console::warn);
    }

    let mut trainer = Trainer::new(arguments, world, &model, &setup)?;
    let is_resumed = arguments.resume && trainer.resume()?;
    trainer.try_validation()?;
    let finished_epochs = is_resumed.then(|| trainer.finished_epochs());
    let mut metrics = metrics.map(|path| MetricsFile::open(path, finished_epochs)).transpose()?;
    let best = |trainer: &Trainer<'_>| trainer.best.as_ref()?.summary();
    while trainer.finished_epochs() < arguments.epochs {
        let outcome = trainer.epoch(|line| {
            let line = format!("{line}\n");
            if is_first {
                console::print(&line)?;
            }
            metrics.iter_mut().try_for_each(|file| file.add(&line))
        });
        // An epoch whose validation or report has failed must not be lost.
        if let Some(path) = out.filter(|_| outcome.is_err() && trainer.has_unsaved_epoch && best(&trainer).is_none()) {
            trainer.write_out()?;
            let epoch = trainer.finished_epochs() + 1;
            console::note(format_args!("{} has the weights after epoch {epoch}", path.display()));
        }
        outcome?;
    }
    match out.zip(best(&trainer)) {
        Some((path, best)) => {
            ensure!(path.exists(), "{} is gone, and only it had the weights of {best}", path.display());
            console::note(format_args!("{} has the weights of {best}", path.display()));
            Ok(())
        }
        None => trainer.write_out(),
    }
}

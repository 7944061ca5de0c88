//! The training loop.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rillgraph::data::Reader;
use rillgraph::distributed::World;
use rillgraph::formats::Model;
use rillgraph::{ParallelExecutor, Program};
use rillgraph_recipe::Objective;
use serde_json::{Map, Value as Json, json};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::ranks::Ranks;
use super::totals::Totals;
use super::{Arguments, Setup};

pub(super) struct Trainer<'a> {
    pub(super) arguments: &'a Arguments,
    pub(super) ranks: Ranks<'a>,
    pub(super) model: &'a Model,
    objective: &'a Objective,
    pub(super) reader: Reader,
    pub(super) program: Program,
    validation: Option<(Program, Reader)>,
    pub(super) executor: ParallelExecutor,
    frozen: BTreeSet<&'a str>,
    /// The metrics of this epoch so far, over all ranks.
    pub(super) totals: Totals,
    /// How many batches of this epoch all ranks together have read.
    pub(super) batches: u64,
    /// How many steps the last epoch had.
    steps: Option<u64>,
    is_stopped: Arc<AtomicBool>,
}

impl<'a> Trainer<'a> {
    pub(super) fn new(arguments: &'a Arguments, world: &'a World, model: &'a Model, setup: &'a Setup) -> Result<Self> {
        let Setup { training, objective, .. } = setup;
        let ranks = Ranks::new(arguments, world)?;
        let reader = setup.reader(arguments, world, &arguments.data, true)?;
        let validating = |paths| {
            let reader = setup.reader(arguments, world, paths, false)?;
            anyhow::Ok((training.for_evaluation().reading(&reader)?, reader))
        };
        let validation =
            Some(&arguments.validation[..]).filter(|paths| !paths.is_empty()).map(validating).transpose()?;
        let is_stopped = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM].into_iter().filter(|_| arguments.checkpoint.is_some()) {
            // A second signal ends the process at once.
            signal_hook::flag::register_conditional_default(signal, Arc::clone(&is_stopped))?;
            signal_hook::flag::register(signal, Arc::clone(&is_stopped))?;
        }
        Ok(Self {
            program: training.reading(&reader)?,
            executor: ranks.executor(arguments.threads, training, &model.scope)?,
            frozen: &BTreeSet::from_iter(training.parameters().map(|(name, _)| name)) - &training.trainable().collect(),
            totals: Totals::new(objective),
            batches: 0,
            steps: None,
            arguments,
            ranks,
            model,
            objective,
            reader,
            validation,
            is_stopped,
        })
    }

    /// Trains to the end of the current epoch, and returns its metrics.
    pub(super) fn epoch(&mut self) -> Result<Map<String, Json>> {
        let started = Instant::now();
        let epoch = self.reader.tell().pass + 1;
        let bar = self.progress_bar(epoch)?;
        let mut before = self.ranks.steps(self.batches);
        while let Some(is_stopped) = self.round()? {
            let step = self.ranks.steps(self.batches);
            bar.set_position(step);
            bar.set_message(format!("loss {:.4}", self.totals.mean_loss()));
            if is_stopped || self.arguments.checkpoint_every.is_some_and(|every| step / every > before / every) {
                self.average_training_state()?;
                self.save()?;
            }
            if is_stopped {
                bail!("interrupted after step {step} of epoch {epoch}; --resume goes on from there");
            }
            before = step;
        }
        bar.finish_and_clear();
        ensure!(self.totals.items > 0.0, "the data has no batch to train on");
        if self.reader.tell().batches < self.ranks.own_batches(self.batches) {
            eprintln!("warning: the data of rank {} is shorter than that of others", self.ranks.world.rank());
        }
        self.average_training_state()?;
        let steps = *self.steps.insert(self.ranks.steps(std::mem::take(&mut self.batches)));
        let mut line = Map::from_iter([("epoch".to_owned(), epoch.into()), ("steps".to_owned(), steps.into())]);
        line.extend(std::mem::replace(&mut self.totals, Totals::new(self.objective)).means(self.objective, ""));
        if let Some((program, reader)) = &self.validation {
            let mut totals = Totals::new(self.objective);
            while totals.step(&mut self.executor, program, self.objective)? {}
            self.ranks.merge(&mut totals)?;
            ensure!(totals.items > 0.0, "the data has no batch to validate on");
            line.extend(totals.means(self.objective, "validation_"));
            reader.reset();
        }
        line.insert("seconds".to_owned(), json!(started.elapsed().as_millis() as f64 / 1e3));
        self.reader.reset();
        Ok(line)
    }

    /// Trains until the ranks next synchronise, which is one step unless they average their weights. Returns whether
    /// any rank has been told to stop, or nothing if the pass has ended.
    fn round(&mut self) -> Result<Option<bool>> {
        let mut own = Totals::new(self.objective);
        for _ in 0..self.ranks.local_steps.unwrap_or(1) {
            if !own.step(&mut self.executor, &self.program, self.objective)? {
                break;
            }
        }
        let mut progress = [self.reader.tell().batches as f64, self.is_stopped.load(Ordering::Relaxed).into()];
        self.ranks.world.sum(&mut progress)?;
        let [batches, stopped_ranks] = progress;
        if batches as u64 == self.batches {
            return Ok(None);
        }
        self.batches = batches as u64;
        let items = own.items;
        self.ranks.merge(&mut own)?;
        if own.items > 0.0 {
            let is_weight = |name: &str| !self.program.is_training_state(name) && !self.frozen.contains(name);
            self.ranks.average(self.executor.scope_mut(), items, is_weight)?;
        }
        self.totals.add(&own);
        Ok(Some(stopped_ranks > 0.0))
    }

    /// Makes the optimizer's state and the run counter the same on all ranks too, so that one checkpoint serves them
    /// all.
    fn average_training_state(&mut self) -> Result<()> {
        self.ranks.average(self.executor.scope_mut(), 1.0, |name| self.program.is_training_state(name))
    }

    fn progress_bar(&self, epoch: u64) -> Result<ProgressBar> {
        let template = match self.steps {
            _ if self.ranks.world.rank() > 0 => return Ok(ProgressBar::hidden()),
            Some(_) => "{prefix} {bar:30} step {pos}/{len}  {msg}",
            None => "{prefix} {spinner} step {pos}  {msg}",
        };
        let bar = ProgressBar::new(self.steps.unwrap_or(0)).with_style(ProgressStyle::with_template(template)?);
        Ok(bar.with_prefix(format!("epoch {epoch}/{}", self.arguments.epochs)))
    }
}

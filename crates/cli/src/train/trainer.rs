//! The training loop.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rillgraph::ParallelExecutor;
use rillgraph::data::Position;
use rillgraph::distributed::World;
use rillgraph::formats::Model;
use rillgraph_recipe::with_program;
use serde_json::{Map, Value as Json, json};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::best::Best;
use super::checkpoint::CheckpointFile;
use super::dataset::Dataset;
use super::diagnosis::explain;
use super::finite::{NotFinite, require_finite};
use super::method::end_accumulation;
use super::mixing::Mixing;
use super::outputs::write_or_rescue;
use super::provenance::Provenance;
use super::ranks::Ranks;
use super::totals::Totals;
use super::{Arguments, Setup};
use crate::console::warn;

const NO_VALIDATION: &str = "the data has no batch to validate on";

pub(super) struct Trainer<'a> {
    pub(super) arguments: &'a Arguments,
    pub(super) ranks: Ranks<'a>,
    pub(super) model: &'a Model,
    setup: &'a Setup,
    pub(super) data: Dataset<'a>,
    validation: Option<Dataset<'a>>,
    /// Only rank 0 has one.
    pub(super) checkpoint: Option<CheckpointFile<'a>>,
    pub(super) executor: ParallelExecutor,
    frozen: BTreeSet<&'a str>,
    /// The metrics of this epoch so far, over all ranks.
    pub(super) totals: Totals,
    /// How many batches of this epoch all ranks together have read.
    pub(super) batches: u64,
    /// How many steps the last epoch had.
    steps: Option<u64>,
    /// With `--accumulate`, how many steps this rank takes in this epoch.
    own_steps: Option<u64>,
    pub(super) best: Option<Best>,
    /// For each of the setup's labels, how well it is shuffled. Only rank 0 measures that, and only for one epoch.
    mixing: Vec<Mixing>,
    /// Whether there has been a step since the optimizer's state was last averaged.
    has_stepped: bool,
    is_stopped: Arc<AtomicBool>,
    /// Whether the weights are those at the end of an epoch, and no checkpoint is kept of them.
    pub(super) has_unsaved_epoch: bool,
}

impl<'a> Trainer<'a> {
    pub(super) fn new(arguments: &'a Arguments, world: &'a World, model: &'a Model, setup: &'a Setup) -> Result<Self> {
        let Setup { training, objective, labels, .. } = setup;
        let is_first = world.rank() == 0;
        let ranks = Ranks::new(arguments, world, &setup.source)?;
        let data = Dataset::training(arguments, world, setup)?;
        let validation = Dataset::validation(arguments, world, setup)?;
        let file =
            |path| Provenance::new(arguments, model, setup).map(|provenance| CheckpointFile { path, provenance });
        let checkpoint = arguments.checkpoint.as_deref().filter(|_| is_first).map(file).transpose()?;
        let is_stopped = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM].into_iter().filter(|_| arguments.checkpoint.is_some()) {
            // A second signal ends the process at once.
            signal_hook::flag::register_conditional_default(signal, Arc::clone(&is_stopped))?;
            signal_hook::flag::register(signal, Arc::clone(&is_stopped))?;
        }
        Ok(Self {
            executor: ranks.executor(arguments.threads, training, &model.scope)?,
            frozen: &BTreeSet::from_iter(training.parameters().map(|(name, _)| name)) - &training.trainable().collect(),
            totals: Totals::new(objective),
            batches: 0,
            steps: None,
            own_steps: None,
            best: arguments.keep_best.as_deref().map(|metric| Best::new(metric, objective)).transpose()?,
            mixing: labels.iter().filter(|_| is_first).map(|_| Mixing::default()).collect(),
            has_stepped: false,
            has_unsaved_epoch: false,
            arguments,
            ranks,
            model,
            setup,
            data,
            validation,
            checkpoint,
            is_stopped,
        })
    }

    pub(super) fn finished_epochs(&self) -> u64 {
        self.data.reader.tell().pass
    }

    /// Evaluates the first batch of the validation data, to find what the model cannot take before it is trained.
    pub(super) fn try_validation(&mut self) -> Result<()> {
        let Some(data) = &self.validation else { return Ok(()) };
        let objective = &self.setup.objective;
        let outcome = Totals::new(objective).step(&mut self.executor, &data.program, objective, &[]);
        match outcome.map_err(|error| explain(error, self.setup, data, self.executor.scope())) {
            // If no cell is to blame, the cause may be that the weights are not trained yet.
            Err(error) if error.is::<NotFinite>() => {}
            // The first batch goes to rank 0, so others may have none.
            outcome => ensure!(outcome?.is_some() || self.ranks.world.rank() > 0, NO_VALIDATION),
        }
        data.reader.seek(Position::new(0, 0));
        Ok(())
    }

    /// Finishes the current epoch, gives its line of metrics to `report`, and saves.
    ///
    /// A checkpoint at the end of the epoch's data is saved before validation, and if reporting fails. A run that
    /// resumes from there takes no more steps, but validates and reports, so neither the epoch nor its metrics are lost.
    pub(super) fn epoch(&mut self, report: impl FnOnce(&Json) -> Result<()>) -> Result<()> {
        let started = Instant::now();
        self.has_unsaved_epoch = false;
        let objective = &self.setup.objective;
        self.train().map_err(|error| explain(error, self.setup, &self.data, self.executor.scope()))?;
        self.has_unsaved_epoch = self.arguments.checkpoint.is_none();
        let steps = *self.steps.insert(self.ranks.steps(self.batches));
        let epoch = self.finished_epochs() + 1;
        let mut line = Map::from_iter([("epoch".to_owned(), epoch.into()), ("steps".to_owned(), steps.into())]);
        line.extend(self.totals.means(objective, ""));
        if self.validation.is_some() {
            self.write_checkpoint()?;
        }
        line.extend(self.validate()?);
        line.insert("seconds".to_owned(), json!(started.elapsed().as_millis() as f64 / 1e3));
        if self.best.as_mut().is_some_and(|best| best.add(epoch, &line)) {
            self.write_out()?;
        }
        if let Err(error) = report(&line.into()) {
            return self.write_checkpoint().and(Err(error));
        }
        self.totals = Totals::new(objective);
        self.batches = 0;
        self.data.reader.reset();
        self.write_checkpoint()
    }

    /// Writes the model with its present weights to any `--out`. Only rank 0 does.
    pub(super) fn write_out(&self) -> Result<()> {
        let Some(path) = self.arguments.out.as_ref().filter(|_| self.ranks.world.rank() == 0) else { return Ok(()) };
        write_or_rescue(path, &with_program(self.model, &self.model.program, self.executor.scope()))
    }

    /// Takes the remaining steps of the epoch, and checks that they leave finite state.
    fn train(&mut self) -> Result<()> {
        let epoch = self.finished_epochs() + 1;
        if self.arguments.accumulate > 1 {
            let batches = self.setup.source.count_batches(self.arguments, epoch - 1)?;
            self.steps = Some(self.ranks.steps(batches));
            self.own_steps = self.ranks.local_steps.map_or(self.steps, |_| Some(self.ranks.own_batches(batches)));
        }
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
        if self.data.reader.tell().batches < self.ranks.own_batches(self.batches) {
            warn(format_args!("the data of rank {} is shorter than that of others", self.ranks.world.rank()));
        }
        self.warn_if_poorly_mixed();
        self.average_training_state()?;
        self.require_finite()
    }

    /// The metrics of any validation data.
    fn validate(&mut self) -> Result<Vec<(String, Json)>> {
        let Some(data) = &self.validation else { return Ok(Vec::new()) };
        let objective = &self.setup.objective;
        let mut totals = Totals::new(objective);
        while totals
            .step(&mut self.executor, &data.program, objective, &[])
            .map_err(|error| explain(error, self.setup, data, self.executor.scope()))?
            .is_some()
        {}
        self.ranks.merge(&mut totals)?;
        ensure!(totals.items > 0.0, NO_VALIDATION);
        data.reader.reset();
        Ok(totals.means(objective, "validation_"))
    }

    pub(super) fn require_finite(&self) -> Result<()> {
        require_finite(self.executor.scope(), &self.setup.training, &self.model.scope)
    }

    fn warn_if_poorly_mixed(&mut self) {
        let records = self.batches * self.data.batch_size as u64;
        let buffer = self.arguments.shuffle;
        let mut labels = self.setup.labels.iter().zip(std::mem::take(&mut self.mixing));
        if let Some((label, _)) = labels.find(|(_, mixing)| records > buffer.into() && mixing.is_poor()) {
            warn(format_args!(
                "the data is sorted or grouped by `{label}`, and --shuffle {buffer} is too little to mix it, so the \
                 model will favour the last records; use --shuffle {records}, or shuffle the data first"
            ));
        }
    }

    /// Trains until the ranks next synchronise, which is one step unless they average their weights. Returns whether
    /// any rank has been told to stop, or nothing if the pass has ended.
    fn round(&mut self) -> Result<Option<bool>> {
        let Setup { objective, labels, training, .. } = self.setup;
        let mut own = Totals::new(objective);
        for step in (self.ranks.steps(self.batches) + 1..).take(self.ranks.local_steps.unwrap_or(1) as usize) {
            if self.own_steps == Some(step) {
                end_accumulation(self.arguments, training, self.executor.scope_mut())?;
            }
            let Some(labels) = own.step(&mut self.executor, &self.data.program, objective, labels)? else { break };
            self.mixing.iter_mut().zip(&labels).try_for_each(|(mixing, batch)| mixing.add(batch))?;
        }
        let mut progress = [self.data.reader.tell().batches as f64, self.is_stopped.load(Ordering::Relaxed).into()];
        self.ranks.world.sum(&mut progress)?;
        let [batches, stopped_ranks] = progress;
        if batches as u64 == self.batches {
            return Ok(None);
        }
        self.batches = batches as u64;
        self.has_stepped = true;
        let items = own.items;
        self.ranks.merge(&mut own)?;
        if own.items > 0.0 {
            let is_weight = |name: &str| !training.is_training_state(name) && !self.frozen.contains(name);
            self.ranks.average(self.executor.scope_mut(), items, is_weight)?;
        }
        self.totals.add(&own);
        Ok(Some(stopped_ranks > 0.0))
    }

    /// Makes the optimizer's state and the run counter the same on all ranks too, so that one checkpoint serves them
    /// all.
    fn average_training_state(&mut self) -> Result<()> {
        // Averaging equal values again could round them, and a resumed run would then differ from an unbroken one.
        if !std::mem::take(&mut self.has_stepped) {
            return Ok(());
        }
        self.ranks.average(self.executor.scope_mut(), 1.0, |name| self.setup.training.is_training_state(name))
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

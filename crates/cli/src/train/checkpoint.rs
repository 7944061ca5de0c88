//! Saving and resuming. Only rank 0 reads and writes the file. Its reader position counts the batches of all ranks.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rillgraph::Program;
use rillgraph::data::Position;
use rillgraph::formats::Model;
use rillgraph_recipe::with_program;
use serde_json::{Map, Value as Json, json};

use super::Trainer;
use super::provenance::Provenance;
use crate::console::warn;

/// The keys of a checkpoint's metadata: the totals of its epoch so far, the options that a resumed run must share, and
/// its [`Provenance`], which older checkpoints lack. With `--keep-best`, it also has the best epoch so far.
const TOTALS: &str = "train.totals";
const OPTIONS: &str = "train.options";
const PROVENANCE: &str = "train.provenance";
const BEST: &str = "train.best";
pub(super) const KEYS: [&str; 4] = [TOTALS, OPTIONS, PROVENANCE, BEST];

/// The file of `--checkpoint`, and what this run records in it about itself.
pub(super) struct CheckpointFile<'a> {
    pub(super) path: &'a Path,
    pub(super) provenance: Provenance,
}

impl Trainer<'_> {
    /// Fails if the state is not finite, and otherwise writes any checkpoint.
    pub(super) fn save(&self) -> Result<()> {
        self.require_finite()?;
        self.write_checkpoint()
    }

    /// Writes any checkpoint, of state that is known to be finite.
    pub(super) fn write_checkpoint(&self) -> Result<()> {
        let Some(CheckpointFile { path, provenance }) = &self.checkpoint else { return Ok(()) };
        let mut checkpoint = with_program(self.model, &self.data.program, self.executor.scope());
        checkpoint.positions.values_mut().for_each(|position| position.batches = self.batches);
        checkpoint.metadata.extend(self.best.as_ref().map(|best| (BEST.to_owned(), best.to_text())));
        Ok(checkpoint
            .with_metadata(TOTALS, json!(self.totals.to_numbers()).to_string())
            .with_metadata(OPTIONS, self.arguments.shared_options().to_string())
            .with_metadata(PROVENANCE, provenance.0.to_string())
            .save(path)?)
    }

    /// Goes on from the checkpoint on all ranks, and returns whether there is one.
    pub(super) fn resume(&mut self) -> Result<bool> {
        let is_loaded = self.load()?;
        let position = self.data.reader.tell();
        // The other ranks have loaded nothing and add zeros, so these sums broadcast what rank 0 has.
        let mut progress = [is_loaded.into(), position.pass as f64, position.batches as f64];
        self.ranks.world.sum(&mut progress)?;
        self.totals.sum_over(self.ranks.world)?;
        self.ranks.world.broadcast(self.executor.scope_mut())?;
        let [loaded, pass, batches] = progress;
        self.batches = batches as u64;
        self.data.reader.seek(Position::new(pass as u64, self.ranks.own_batches(self.batches)));
        Ok(loaded > 0.0)
    }

    /// Reads the checkpoint on rank 0, and returns whether it did.
    fn load(&mut self) -> Result<bool> {
        let Some(file) = self.checkpoint.as_ref().filter(|file| file.path.exists()) else { return Ok(false) };
        let checkpoint = Model::load(file.path)?;
        let path = file.path.display();
        let [options, totals] = [OPTIONS, TOTALS].map(|key| {
            checkpoint.metadata.get(key).cloned().with_context(|| format!("{path} is no checkpoint of `train`"))
        });
        let options: Map<String, Json> = serde_json::from_str(&options?)?;
        let own = self.arguments.shared_options();
        // Only the options that the checkpoint lists are compared, since a later release may have more.
        match options.iter().find(|&(flag, value)| own[flag] != *value) {
            Some((flag, Json::Null)) => bail!("{path} was made without --{flag}"),
            Some((flag, value)) => bail!("{path} was made with --{flag} {value}"),
            None => {}
        }
        let totals: Vec<f64> = serde_json::from_str(&totals?)?;
        let is_alike = totals.len() == self.totals.to_numbers().len()
            && has_parameters_of(&checkpoint.program, &self.data.program)
            && has_parameters_of(&self.data.program, &checkpoint.program);
        ensure!(is_alike, "{path} is of another model or loss");
        if let Some(earlier) = checkpoint.metadata.get(PROVENANCE) {
            self.compare(file, &checkpoint, &Provenance(serde_json::from_str(earlier)?))?;
        }
        let [before, now] = [&checkpoint.program, &self.data.program].map(|it| BTreeSet::from_iter(it.trainable()));
        if let Some(name) = before.symmetric_difference(&now).next() {
            let change = if now.contains(name) { "now trained" } else { "now left alone" };
            warn(format_args!("{path} has trained other parameters: `{name}`, for one, is {change}"));
        }
        let position = checkpoint.positions.values().next();
        self.data.reader.seek(*position.with_context(|| format!("{path} has no position in its data"))?);
        self.totals.set_numbers(&totals);
        if let Some((best, recorded)) = self.best.as_mut().zip(checkpoint.metadata.get(BEST)) {
            best.resume(recorded)?;
        }
        self.executor.scope_mut().set_all(&checkpoint.scope);
        self.require_finite().with_context(|| format!("cannot resume from {path}"))?;
        Ok(true)
    }

    /// Refuses another model or other columns. Other data is allowed with a warning, since the user may have mended a
    /// record that stopped the run.
    fn compare(&self, file: &CheckpointFile<'_>, checkpoint: &Model, earlier: &Provenance) -> Result<()> {
        let CheckpointFile { path, provenance } = file;
        let path = path.display();
        // So it is if the model is the checkpoint itself, or the `--out` of its run.
        let has_its_weights = || {
            let is_equal =
                |name| self.model.scope.get(name).is_ok_and(|own| checkpoint.scope.get(name).ok() == Some(own));
            self.model.program.parameters().all(|(name, _)| is_equal(name))
        };
        ensure!(
            provenance.has_model_of(earlier) || has_its_weights(),
            "{path} was made from another model than {}\n  \
             hint: to start afresh, leave out --resume; to go on with the earlier model, give {path} as the model",
            self.arguments.model.display()
        );
        let prediction = earlier.prediction();
        ensure!(provenance.prediction() == prediction, "{path} was made with --prediction {prediction}");
        provenance.require_columns_of(earlier).with_context(|| format!("{path} was made with other columns"))?;
        if !provenance.has_data_of(earlier) {
            warn(format_args!(
                "{path} was made with other data, and its weights and position are used all the same; \
                 to start afresh, leave out --resume"
            ));
        }
        Ok(())
    }
}

/// Whether `program` has a value of the name and type of each parameter of `other`. That value need not be a parameter,
/// since another release may have imported it as a constant.
fn has_parameters_of(program: &Program, other: &Program) -> bool {
    other.parameters().all(|(name, ty)| program.type_of(name).is_ok_and(|own| own == ty))
}

//! Saving and resuming. Only rank 0 reads and writes the file. Its reader position counts the batches of all ranks.

use anyhow::{Context, Result, ensure};
use rillgraph::data::Position;
use rillgraph::formats::Model;
use rillgraph_recipe::with_program;
use serde_json::{Map, Value as Json, json};

use super::Trainer;

/// The keys of a checkpoint's metadata: the totals of its epoch so far, and the options that a resumed run must share.
const TOTALS: &str = "train.totals";
const OPTIONS: &str = "train.options";

impl Trainer<'_> {
    fn file(&self) -> Option<&std::path::Path> {
        self.arguments.checkpoint.as_deref().filter(|_| self.ranks.world.rank() == 0)
    }

    pub(super) fn save(&self) -> Result<()> {
        let Some(path) = self.file() else { return Ok(()) };
        let mut checkpoint = with_program(self.model, &self.program, self.executor.scope());
        checkpoint.positions.values_mut().for_each(|position| position.batches = self.batches);
        let totals = json!(self.totals.to_numbers()).to_string();
        Ok(checkpoint
            .with_metadata(TOTALS, totals)
            .with_metadata(OPTIONS, self.arguments.shared_options().to_string())
            .save(path)?)
    }

    /// Goes on from the checkpoint on all ranks, and returns whether there is one.
    pub(super) fn resume(&mut self) -> Result<bool> {
        let is_loaded = self.load()?;
        let position = self.reader.tell();
        // The other ranks have loaded nothing and add zeros, so these sums broadcast what rank 0 has.
        let mut progress = [is_loaded.into(), position.pass as f64, position.batches as f64];
        self.ranks.world.sum(&mut progress)?;
        self.totals.sum_over(self.ranks.world)?;
        self.ranks.world.broadcast(self.executor.scope_mut())?;
        let [loaded, pass, batches] = progress;
        self.batches = batches as u64;
        self.reader.seek(Position::new(pass as u64, self.ranks.own_batches(self.batches)));
        Ok(loaded > 0.0)
    }

    /// Reads the checkpoint on rank 0, and returns whether it did.
    fn load(&mut self) -> Result<bool> {
        let Some(path) = self.file().filter(|path| path.exists()) else { return Ok(false) };
        let mut checkpoint = Model::load(path)?;
        let path = path.display();
        let [options, totals] = [OPTIONS, TOTALS].map(|key| {
            checkpoint.metadata.get(key).cloned().with_context(|| format!("{path} is no checkpoint of `train`"))
        });
        let options: Map<String, Json> = serde_json::from_str(&options?)?;
        let own = self.arguments.shared_options();
        // Only the options that the checkpoint lists are compared, since a later release may have more.
        options.iter().try_for_each(|(flag, value)| {
            ensure!(own[flag] == *value, "{path} was made with --{flag} {value}");
            Ok(())
        })?;
        let totals: Vec<f64> = serde_json::from_str(&totals?)?;
        let is_alike = totals.len() == self.totals.to_numbers().len()
            && checkpoint.program.parameters().eq(self.program.parameters());
        ensure!(is_alike, "{path} is of another model or loss");
        checkpoint.resume(&self.reader)?;
        self.totals.set_numbers(&totals);
        *self.executor.scope_mut() = checkpoint.scope;
        Ok(true)
    }
}

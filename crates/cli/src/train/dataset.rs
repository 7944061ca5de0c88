//! The files of `--data` or `--validation`, as the batches of one rank.

use std::path::PathBuf;

use anyhow::{Result, bail};
use rillgraph::Program;
use rillgraph::data::{Batch, Feeder, Position, Reader, open_files};
use rillgraph::distributed::World;

use super::{Arguments, Setup};
use crate::console::warn;
use crate::paths::data_files;
use crate::text::Examples;

const DEFAULT_BATCH_SIZE: usize = 32;

/// How files become records.
pub(super) struct Source {
    pub(super) feeder: Feeder,
    /// Those of a text model. Any other has numbers for its feeder.
    examples: Option<Examples>,
    has_header: Option<bool>,
}

impl Source {
    pub(super) fn new(arguments: &Arguments, feeder: Feeder, examples: Option<Examples>) -> Self {
        Self { feeder, examples, has_header: arguments.header }
    }

    fn records(&self, paths: &[PathBuf], feeder: &Feeder) -> Result<Reader> {
        match &self.examples {
            Some(examples) => Ok(examples.reader(paths, feeder)),
            None => Ok(open_files(data_files(paths, self.has_header), feeder)?),
        }
    }

    /// Whether the loss of a record depends on the others of its batch.
    pub(super) fn compares_records(&self) -> bool {
        self.examples.as_ref().is_some_and(Examples::compares_records)
    }

    /// The size of a batch, if the model takes only one.
    fn fixed_batch_size(&self) -> Option<usize> {
        self.feeder.inputs().next().and_then(|(_, ty)| ty.shape()[0].fixed())
    }

    /// The batches of all ranks, and the most records that one has.
    fn batches(&self, arguments: &Arguments, paths: &[PathBuf], buffer: usize) -> Result<(Reader, usize)> {
        let records = self.records(paths, &self.feeder)?.shuffle(buffer, arguments.seed);
        let [size, tokens] = [arguments.batch_size, arguments.batch_tokens].map(|size| size.map(|size| size as usize));
        Ok(match (self.fixed_batch_size(), tokens) {
            (Some(fixed), _) if size.is_some_and(|size| size != fixed) || tokens.is_some() => {
                bail!("the model fixes the size of a batch at {fixed}")
            }
            (Some(fixed), _) => (records.full_batches(fixed), fixed),
            (None, Some(tokens)) => (records.batch_by_tokens(tokens), tokens),
            (None, None) => (records.batch(size.unwrap_or(DEFAULT_BATCH_SIZE)), size.unwrap_or(DEFAULT_BATCH_SIZE)),
        })
    }

    /// How many batches all ranks together train on in the pass with this number. This reads all the data.
    pub(super) fn count_batches(&self, arguments: &Arguments, pass: u64) -> Result<u64> {
        let (mut batches, _) = self.batches(arguments, &arguments.data, arguments.shuffle as usize)?;
        batches.seek(Position::new(pass, 0));
        Ok(batches.try_fold(0, |count, batch| batch.map(|_| count + 1))?)
    }
}

pub(super) struct Dataset<'a> {
    /// All ranks shuffle alike, and then take batches in turn.
    pub(super) reader: Reader,
    /// The program that the reader feeds.
    pub(super) program: Program,
    /// The most records of a batch.
    pub(super) batch_size: usize,
    paths: &'a [PathBuf],
    source: &'a Source,
    /// The records that are shuffled at a time.
    buffer: usize,
    ranks: usize,
}

impl<'a> Dataset<'a> {
    pub(super) fn training(arguments: &'a Arguments, world: &World, setup: &'a Setup) -> Result<Self> {
        let Setup { source, training, .. } = setup;
        let dataset = Self::new(arguments, world, source, &arguments.data, training, arguments.shuffle as usize)?;
        if let Some(fixed) = source.fixed_batch_size().filter(|&fixed| fixed > 1 && world.rank() == 0) {
            warn(format_args!(
                "the model takes only batches of {fixed}, so the last records of an epoch may be left out"
            ));
        }
        Ok(dataset)
    }

    /// Reads the first batch of each file at once, so that a mistake there does not show only after an epoch.
    pub(super) fn validation(arguments: &'a Arguments, world: &World, setup: &'a Setup) -> Result<Option<Self>> {
        let Setup { source, training, .. } = setup;
        let paths = &arguments.validation;
        if paths.is_empty() {
            return Ok(None);
        }
        let dataset = Self::new(arguments, world, source, paths, &training.for_evaluation(), 1)?;
        for path in paths.chunks(1) {
            source.records(path, &source.feeder)?.take(dataset.batch_size).try_for_each(|it| it.map(drop))?;
        }
        Ok(Some(dataset))
    }

    fn new(
        arguments: &Arguments,
        world: &World,
        source: &'a Source,
        paths: &'a [PathBuf],
        program: &Program,
        buffer: usize,
    ) -> Result<Self> {
        let (batches, batch_size) = source.batches(arguments, paths, buffer)?;
        if source.fixed_batch_size().is_some() && world.size() > 1 && arguments.average_every.is_none() {
            bail!(
                "the model fixes the size of a batch at {batch_size}, so ranks cannot share a step; \
                 give its batch axis a name, or use --average-every"
            );
        }
        let reader = batches.shard(world.rank(), world.size()).double_buffer();
        let program = program.reading(&reader)?;
        Ok(Self { reader, program, batch_size, paths, source, buffer, ranks: world.size() })
    }

    /// The records from the start of the files, as far as this pass can have taken any, through another feeder.
    pub(super) fn read_again(&self, feeder: &Feeder) -> Result<impl Iterator<Item = rillgraph::Result<Batch>> + use<>> {
        let batches = self.reader.tell().batches as usize * self.ranks;
        Ok(self.source.records(self.paths, feeder)?.take(batches * self.batch_size + self.buffer))
    }
}

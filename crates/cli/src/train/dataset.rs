//! The files of `--data` or `--validation`, as the batches of one rank.

use std::path::PathBuf;

use anyhow::{Result, bail};
use rillgraph::Program;
use rillgraph::data::{Batch, Feeder, Files, Reader, open_files};
use rillgraph::distributed::World;

use super::{Arguments, Setup};
use crate::console::warn;

pub(super) struct Dataset<'a> {
    /// All ranks shuffle alike, and then take batches in turn.
    pub(super) reader: Reader,
    /// The program that the reader feeds.
    pub(super) program: Program,
    /// The records of a full batch.
    pub(super) batch_size: usize,
    paths: &'a [PathBuf],
    has_header: Option<bool>,
    /// The records that are shuffled at a time.
    buffer: usize,
    ranks: usize,
}

impl<'a> Dataset<'a> {
    pub(super) fn training(arguments: &'a Arguments, world: &World, setup: &Setup) -> Result<Self> {
        let dataset = Self::new(arguments, world, setup, &arguments.data, &setup.training, arguments.shuffle as usize)?;
        if let Some(fixed) = setup.fixed_batch_size().filter(|&fixed| fixed > 1 && world.rank() == 0) {
            warn(format_args!(
                "the model takes only batches of {fixed}, so the last records of an epoch may be left out"
            ));
        }
        Ok(dataset)
    }

    /// Reads the first batch of each file at once, so that a mistake there does not show only after an epoch.
    pub(super) fn validation(arguments: &'a Arguments, world: &World, setup: &Setup) -> Result<Option<Self>> {
        let paths = &arguments.validation;
        if paths.is_empty() {
            return Ok(None);
        }
        let dataset = Self::new(arguments, world, setup, paths, &setup.training.for_evaluation(), 1)?;
        for path in paths.chunks(1) {
            records(path, arguments.header, &setup.feeder)?.take(dataset.batch_size).try_for_each(|it| it.map(drop))?;
        }
        Ok(Some(dataset))
    }

    fn new(
        arguments: &Arguments,
        world: &World,
        setup: &Setup,
        paths: &'a [PathBuf],
        program: &Program,
        buffer: usize,
    ) -> Result<Self> {
        let records = records(paths, arguments.header, &setup.feeder)?.shuffle(buffer, arguments.seed);
        let (batch_size, batches) = match (setup.fixed_batch_size(), arguments.batch_size.map(|size| size as usize)) {
            (Some(fixed), Some(size)) if fixed != size => bail!("the model fixes the size of a batch at {fixed}"),
            (Some(fixed), _) if world.size() > 1 && arguments.average_every.is_none() => bail!(
                "the model fixes the size of a batch at {fixed}, so ranks cannot share a step; \
                 give its batch axis a name, or use --average-every"
            ),
            (Some(fixed), _) => (fixed, records.full_batches(fixed)),
            (None, size) => (size.unwrap_or(32), records.batch(size.unwrap_or(32))),
        };
        let reader = batches.shard(world.rank(), world.size()).double_buffer();
        let program = program.reading(&reader)?;
        Ok(Self { reader, program, batch_size, paths, has_header: arguments.header, buffer, ranks: world.size() })
    }

    /// The records from the start of the files, as far as this pass can have taken any, through another feeder.
    pub(super) fn read_again(&self, feeder: &Feeder) -> Result<impl Iterator<Item = rillgraph::Result<Batch>> + use<>> {
        let batches = self.reader.tell().batches as usize * self.ranks;
        Ok(records(self.paths, self.has_header, feeder)?.take(batches * self.batch_size + self.buffer))
    }
}

fn records(paths: &[PathBuf], has_header: Option<bool>, feeder: &Feeder) -> Result<Reader> {
    Ok(open_files(has_header.into_iter().fold(Files::from(paths), Files::header), feeder)?)
}

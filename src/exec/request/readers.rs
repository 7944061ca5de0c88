//! Taking batches from readers for one run.

use super::declared::Declared;
use super::feeds::{Feed, FeedList};
use crate::error::{Result, error};
use crate::ir::{Graph, ReaderBinding};
use crate::tensor::Record;

/// The batches that a run has taken from its readers.
///
/// Dropping this puts them back, so that a failed run moves no reader. A run that succeeds calls
/// [`consume`](Self::consume) instead.
pub(crate) struct Batches<'a> {
    readers: &'a [ReaderBinding],
    /// For each reader, its batches. There are none if it is at the end of its pass.
    taken: Vec<Vec<Record>>,
    /// For each reader, a batch that stands in if it gave none. Usually this is empty.
    placeholders: Vec<Option<Record>>,
}

impl<'a> Batches<'a> {
    /// Takes up to `count` batches from each reader.
    pub(crate) fn take(readers: &'a [ReaderBinding], count: usize) -> Result<Self> {
        let mut batches = Self { readers, taken: Vec::new(), placeholders: Vec::new() };
        for reader in readers {
            batches.taken.push(reader.source.take(count)?);
        }
        Ok(batches)
    }

    /// Takes one batch from each reader, or fails if any is at the end of its pass.
    pub(crate) fn take_one(graph: &Graph, readers: &'a [ReaderBinding]) -> Result<Self> {
        let batches = Self::take(readers, 1)?;
        batches.require_data(graph)?;
        Ok(batches)
    }

    /// Sets, for each reader, a batch to use if it has given none. Placeholders are never put back.
    pub(crate) fn set_placeholders(&mut self, placeholders: Vec<Option<Record>>) {
        self.placeholders = placeholders;
    }

    /// Each reader with its batches.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&'a ReaderBinding, &[Record])> {
        self.readers.iter().zip(&self.taken).enumerate().map(|(index, (reader, taken))| {
            match self.placeholders.get(index) {
                Some(placeholder) if taken.is_empty() => (reader, placeholder.as_slice()),
                _ => (reader, taken.as_slice()),
            }
        })
    }

    /// Fails if any reader has no batch.
    pub(crate) fn require_data(&self, graph: &Graph) -> Result<()> {
        let Some((reader, _)) = self.iter().find(|(_, batches)| batches.is_empty()) else { return Ok(()) };
        let name = Declared::at(graph, reader.inputs[0]).name;
        Err(error!(EndOfData, "the reader of `{name}` is at the end of its pass").hint("`reset` starts the next"))
    }

    /// The caller's feeds, followed by the tensors of each reader's first batch.
    pub(crate) fn added_to<'f>(&'f self, feeds: &[Feed<'f>]) -> FeedList<'f> {
        let mut all = FeedList::from_slice(feeds);
        for (reader, batches) in self.iter() {
            for (&position, tensor) in reader.inputs.iter().zip(&batches[0]) {
                all.push(Feed { position, tensor });
            }
        }
        all
    }

    /// Leaves the readers after these batches.
    pub(crate) fn consume(mut self) {
        self.taken.clear();
    }
}

impl Drop for Batches<'_> {
    fn drop(&mut self) {
        // Two bindings may share a reader, so the latest batches go back first.
        while let Some(batches) = self.taken.pop() {
            self.readers[self.taken.len()].source.put_back(batches);
        }
    }
}

//! Taking batches from readers for one run.

use super::Ranks;
use super::request::{FeedList, Feeds, declaration};
use crate::error::{Result, error};
use crate::ir::{Graph, ReaderBinding};
use crate::tensor::Record;

/// Takes up to `count` batches from each reader, and gives `work` those, of which each has at least one. On
/// any failure they are put back.
///
/// With ranks, which bring the signature of their run, a pass ends only once it has on all. Until then a rank
/// without data gets an empty batch.
pub(super) fn with_batches<T>(
    graph: &Graph,
    readers: &[ReaderBinding],
    (count, ranks): (usize, Option<(&Ranks, [u64; 2])>),
    work: impl FnOnce(&[Vec<Record>]) -> Result<T>,
) -> Result<T> {
    let mut taken = Vec::new();
    let attempt = || {
        readers.iter().try_for_each(|supply| supply.source.take(count).map(|batches| taken.push(batches)))?;
        let filled = ranks.map(|(ranks, signature)| {
            let empties = ranks.start(signature, &taken, readers.iter().map(|supply| supply.inputs.len()))?;
            let or_empty =
                |(own, empty): (&Vec<_>, _)| if own.is_empty() { Vec::from_iter(empty) } else { own.clone() };
            Ok::<Vec<_>, crate::Error>(taken.iter().zip(empties).map(or_empty).collect())
        });
        let filled = filled.transpose()?;
        let batches = filled.as_ref().unwrap_or(&taken);
        if let Some(ended) = batches.iter().position(Vec::is_empty) {
            let name = declaration(graph, readers[ended].inputs[0]).0;
            let error = error!(EndOfData, "the reader of `{name}` is at the end of its pass");
            return Err(error.hint("`reset` starts the next"));
        }
        work(batches)
    };
    let outcome = { attempt }();
    if outcome.is_err() {
        readers.iter().zip(taken).rev().for_each(|(supply, batches)| supply.source.put_back(batches));
    }
    outcome
}

/// The feeds, and the first batch of each reader.
pub(super) fn with_first<'a>(feeds: &Feeds<'a>, readers: &[ReaderBinding], batches: &'a [Vec<Record>]) -> FeedList<'a> {
    let read = readers.iter().zip(batches).flat_map(|(supply, batches)| supply.inputs.iter().copied().zip(&batches[0]));
    feeds.iter().copied().chain(read).collect()
}

//! The inputs that a run of streams feeds by itself, and what it keeps of the results.

use std::borrow::BorrowMut;
use std::iter::once;

use super::stream::{Stream, StreamState};
use crate::error::Result;
use crate::exec::request::{Declared, Feed};
use crate::ir::Graph;
use crate::passes::StreamInputs;
use crate::tensor::{Tensor, elements_mut};

/// Which of a run's new steps to compute the outputs for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Steps {
    /// All of them. Each output is ragged, with the lengths of the feeds.
    All,
    /// The last of each stream, which must have one. Each output has a row for each stream. The layers after the model's
    /// last attention or recurrence, such as its logits, then run on those rows alone.
    Last,
}

/// The streams of a run, however the caller holds them.
pub(super) trait Batch {
    fn len(&self) -> usize;

    fn stream(&self, index: usize) -> &Stream;

    fn stream_mut(&mut self, index: usize) -> &mut Stream;
}

impl<S: BorrowMut<Stream>> Batch for &mut [S] {
    fn len(&self) -> usize {
        <[S]>::len(self)
    }

    fn stream(&self, index: usize) -> &Stream {
        self[index].borrow()
    }

    fn stream_mut(&mut self, index: usize) -> &mut Stream {
        self[index].borrow_mut()
    }
}

/// These are for a batch that has been checked to have no closed stream.
impl dyn Batch + '_ {
    pub(super) fn states(&self) -> impl Iterator<Item = &StreamState> {
        (0..self.len()).map(|index| &self.stream(index).state)
    }

    pub(super) fn state_mut(&mut self, index: usize) -> &mut StreamState {
        &mut self.stream_mut(index).state
    }
}

/// The tensors for the [`StreamInputs`] that are not the user's. A worker refills them for each run.
pub(super) struct StreamFeeds {
    past: Tensor,
    wanted: Tensor,
    lengths: Tensor,
    carries: Vec<Tensor>,
    /// The static values of the latest batch, and the id of each stream's. They are joined again only if those change.
    statics: Vec<Tensor>,
    static_ids: Vec<u64>,
}

impl StreamFeeds {
    pub(super) fn new(graph: &Graph, inputs: &StreamInputs) -> Result<Self> {
        let empty = |&position: &usize| {
            let ty = Declared::at(graph, position).ty;
            Tensor::zeros(ty.dtype(), Vec::from_iter(ty.shape().iter().map(|size| size.fixed().unwrap_or(0))))
        };
        Ok(Self {
            past: empty(&inputs.past)?,
            wanted: empty(&inputs.wanted)?.with_lengths([])?,
            lengths: empty(&inputs.lengths)?,
            carries: inputs.carries.iter().map(empty).collect::<Result<_>>()?,
            statics: Vec::new(),
            static_ids: Vec::new(),
        })
    }

    /// Fills them for a batch of at least one stream. `offsets` are those of the new steps.
    pub(super) fn fill(&mut self, batch: &dyn Batch, offsets: &[usize], steps: Steps) -> Result<()> {
        let count = batch.len();
        let new_steps = || offsets.windows(2).map(|pair| pair[1] - pair[0]);
        fill_integers(self.past.refill(once(count))?.0, batch.states().map(|state| state.len));

        let (bytes, levels) = self.wanted.refill(once(if steps == Steps::All { offsets[count] } else { count }))?;
        levels[0].clear();
        if steps == Steps::All {
            fill_integers(bytes, new_steps().flat_map(|len| 0..len));
            levels[0].extend(offsets);
        } else {
            fill_integers(bytes, new_steps().map(|len| len - 1));
            levels[0].extend(0..=count);
        }

        let longest = batch.states().zip(new_steps()).map(|(state, new)| state.len + new).max().unwrap_or(0);
        let caches = batch.states().flat_map(|state| &state.caches);
        self.lengths.refill([longest, caches.map(|cache| cache.len()).fold(longest, usize::max), 0].into_iter())?;

        let mut start = 0;
        for carry in &mut self.carries {
            let row_bytes = carry.row_bytes();
            let shape = smallvec::SmallVec::<[usize; 4]>::from_slice(&carry.shape()[1..]);
            let (bytes, _) = carry.refill(once(count).chain(shape))?;
            for (row, state) in bytes.chunks_exact_mut(row_bytes.max(1)).zip(batch.states()) {
                row.copy_from_slice(&state.carries[start..][..row_bytes]);
            }
            start += row_bytes;
        }
        self.join_static_values(batch)
    }

    fn join_static_values(&mut self, batch: &dyn Batch) -> Result<()> {
        let ids = || batch.states().map(|state| state.statics.id);
        let count = batch.states().next().map_or(0, |first| first.statics.values.len());
        if count == 0 || ids().eq(self.static_ids.iter().copied()) {
            return Ok(());
        }
        let join = |index: usize| match &Vec::from_iter(batch.states().map(|state| &state.statics.values[index]))[..] {
            [only] => Ok((*only).clone()),
            parts => Tensor::join(parts, 0, "the input of stream"),
        };
        self.statics = (0..count).map(join).collect::<Result<_>>()?;
        self.static_ids = ids().collect();
        Ok(())
    }

    pub(super) fn feeds<'a>(&'a self, inputs: &'a StreamInputs) -> impl Iterator<Item = Feed<'a>> {
        let single = [(&inputs.past, &self.past), (&inputs.wanted, &self.wanted), (&inputs.lengths, &self.lengths)];
        let all = single.into_iter().chain(inputs.carries.iter().zip(&self.carries));
        all.chain(inputs.statics.iter().zip(&self.statics)).map(|(&position, tensor)| Feed { position, tensor })
    }
}

fn fill_integers(bytes: &mut [u8], values: impl Iterator<Item = usize>) {
    elements_mut::<i64>(bytes).iter_mut().zip(values).for_each(|(element, value)| *element = value as i64);
}

/// Gives each stream its row of the carries that a run has computed.
pub(super) fn store_carries(batch: &mut dyn Batch, carries: &[Tensor]) {
    let mut start = 0;
    for carry in carries {
        let row_bytes = carry.row_bytes();
        for (index, row) in carry.as_bytes().chunks_exact(row_bytes.max(1)).enumerate() {
            batch.state_mut(index).carries[start..][..row_bytes].copy_from_slice(row);
        }
        start += row_bytes;
    }
}

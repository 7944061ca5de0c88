//! What the ranks agree on before a run computes anything.

use super::rendezvous::{Purpose, Ranks};
use super::wire::{digest, numbers};
use crate::error::{Result, ensure, error};
use crate::exec::request::{Batches, Declared, Feed};
use crate::ir::{Block, Graph, print};
use crate::tensor::{Record, Tensor};

/// Identifies what a run computes, down to the bits of its results. It is the same in every process.
#[derive(Clone, Copy)]
pub(crate) struct Signature {
    program: u64,
    isa: u64,
}

impl Signature {
    pub(crate) fn new(block: &Block, isa: &str) -> Self {
        Self { program: digest(print::function(block, block.params.iter().map(|_| None))), isa: digest(isa) }
    }
}

impl Ranks {
    /// Checks that all ranks start the same run.
    ///
    /// A pass over the data ends only when it has ended on all ranks. Until then, a rank whose reader has run out gets
    /// a placeholder: a batch without items, whose other sizes are those of another rank's batch.
    pub(crate) fn start_run(&self, signature: Signature, batches: &mut Batches<'_>) -> Result<()> {
        // The message is the signature, a flag for each reader, and an empty batch for each reader that has data.
        let has_data: Vec<bool> = batches.iter().map(|(_, batches)| !batches.is_empty()).collect();
        let mut message = vec![numbers(&[signature.program, signature.isa]), Tensor::new([has_data.len()], has_data)?];
        for tensor in batches.iter().filter_map(|(_, batches)| batches.first()).flatten() {
            message.push(tensor.part(0, 0..0)?);
        }
        let messages = self.rendezvous(Purpose::StartRun, &message)?;

        let first: &[u64] = messages[0][0].as_slice()?;
        for (rank, message) in messages.iter().enumerate() {
            let own: &[u64] = message[0].as_slice()?;
            ensure!(own[0] == first[0], Rank, "rank {rank} runs another program, feeds or fetches than rank 0");
            if own[1] != first[1] {
                let error =
                    error!(Rank, "rank {rank} has another instruction set than rank 0, so they would drift apart");
                return Err(error.hint("set RILLGRAPH_ISA to one that all have"));
            }
        }

        let mut placeholders: Vec<Option<Record>> = batches.iter().map(|_| None).collect();
        for message in &messages {
            let has_data = message[1].as_bytes();
            let mut empty_tensors = message[2..].iter().cloned();
            for (index, (reader, _)) in batches.iter().enumerate().filter(|&(index, _)| has_data[index] != 0) {
                let empty_batch = empty_tensors.by_ref().take(reader.inputs.len()).collect();
                placeholders[index].get_or_insert(empty_batch);
            }
        }
        batches.set_placeholders(placeholders);
        Ok(())
    }

    /// Checks that the feeds of all ranks differ only along their sharded axes. `sharded_axis` gives that axis for the
    /// position of a declaration. To save a rendezvous, this also returns whether any rank `has_new_state`.
    pub(crate) fn compare_feeds(
        &self,
        graph: &Graph,
        feeds: &[Feed<'_>],
        sharded_axis: &dyn Fn(usize) -> Result<Option<usize>>,
        has_new_state: bool,
    ) -> Result<bool> {
        let mut message = Vec::new();
        for &Feed { position, tensor } in feeds {
            let axis = sharded_axis(position)?;
            let other_sizes = Vec::from_iter((0..).zip(tensor.shape()).filter(|&(own, _)| Some(own) != axis));
            let offsets = (axis != Some(0)).then(|| tensor.offsets());
            let elements = axis.is_none().then(|| tensor.as_bytes());
            message.push(digest((other_sizes, offsets, elements)));
        }
        message.push(has_new_state.into());
        let messages = self.gather_numbers(&message)?;

        for (index, &Feed { position, .. }) in feeds.iter().enumerate() {
            if let Some(rank) = messages.iter().position(|message| message[index] != messages[0][index]) {
                let is_sharded = sharded_axis(position)?.is_some();
                let how = if is_sharded { "has other sizes" } else { "is not shared out, but is other" };
                return Err(error!(
                    Feed,
                    "`{}` {how} on rank {rank} than on rank 0",
                    Declared::at(graph, position).name
                ));
            }
        }
        Ok(messages.iter().any(|message| message[feeds.len()] != 0))
    }
}

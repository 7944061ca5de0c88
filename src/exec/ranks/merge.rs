//! Sums and maxima over all ranks.

use super::{Purpose, Ranks, words};
use crate::error::{Result, ensure};
use crate::exec::run::Machine;
use crate::ir::ops::Reduction;
use crate::tensor::{DType, Tensor};

/// The bytes of one all-reduce: enough to hide a network's latency, and few enough to stay in cache.
const BUCKET: usize = 1 << 20;
/// A block of so many bytes is not sent if it is zero on all ranks, as most rows of an embedding's gradient are.
const BLOCK: usize = 512;
/// The dtypes that a fabric sums.
pub(super) const SUMMED: [DType; 2] = [DType::F32, DType::F64];

impl Ranks {
    /// Replaces each tensor with its reduction over all ranks. Sums of floats are all-reduced. The others are few
    /// and small, so they are brought to the meeting.
    pub(in crate::exec) fn reduce(&self, machine: &Machine, parts: &mut [(Reduction, &mut Tensor)]) -> Result<()> {
        let (summed, brought): (Vec<_>, Vec<_>) =
            parts.iter_mut().partition(|(how, tensor)| *how == Reduction::Sum && SUMMED.contains(&tensor.dtype()));
        let own = brought.iter().map(|part| part.1.clone()).chain([filled_blocks(summed.iter().map(|part| &*part.1))]);
        let each = self.meet(Purpose::Merge, &Vec::from_iter(own))?;
        let filled = each.iter().map(|own| own[brought.len()].as_slice()).collect::<Result<Vec<&[u64]>>>()?;
        let filled = Vec::from_iter((0..filled[0].len()).map(|word| filled.iter().fold(0, |any, own| any | own[word])));
        for (index, (reduction, total)) in brought.into_iter().enumerate() {
            **total = each[0][index].clone();
            each[1..].iter().for_each(|terms| machine.reduce_into(*reduction, &terms[index], total));
        }
        self.sum_in_buckets(summed.into_iter().map(|part| &mut *part.1), |block| {
            filled[block / 64] >> (block % 64) & 1 == 1
        });
        Ok(())
    }

    /// Each rank's tensor.
    pub(in crate::exec) fn gather(&self, own: Tensor) -> Result<Vec<Tensor>> {
        Ok(self.meet(Purpose::Merge, &[own])?.concat())
    }

    /// Each rank's numbers, of which all have as many.
    pub(in crate::exec) fn sizes(&self, own: &[u64]) -> Result<Vec<Vec<u64>>> {
        self.meet(Purpose::Sizes, &[words(own)])?.concat().iter().map(|it| Ok(it.as_slice()?.to_vec())).collect()
    }

    /// Replaces each number with its sum over all ranks, in their order.
    pub(crate) fn sum(&self, numbers: &mut [f64]) -> Result<()> {
        let each = self.meet(Purpose::Sum, &[Tensor::new([numbers.len()], &numbers)?])?.concat();
        let each = each.iter().map(Tensor::as_slice).collect::<Result<Vec<&[f64]>>>()?;
        ensure!(each.iter().all(|own| own.len() == numbers.len()), Rank, "the ranks sum different counts of numbers");
        numbers.iter_mut().enumerate().for_each(|(index, total)| *total = each.iter().map(|own| own[index]).sum());
        Ok(())
    }

    /// Sums the chosen blocks, numbered throughout, of tensors of the dtypes in [`SUMMED`]. Large tensors are cut
    /// into buckets, and small ones share one.
    pub(super) fn sum_in_buckets<'t>(
        &self,
        tensors: impl Iterator<Item = &'t mut Tensor>,
        is_chosen: impl Fn(usize) -> bool,
    ) {
        let blocks =
            |tensor: &'t mut Tensor| std::iter::repeat(tensor.dtype()).zip(tensor.bytes_mut().chunks_mut(BLOCK));
        let mut buckets = SUMMED.map(|dtype| (dtype, Vec::new()));
        // Aligned for any dtype.
        let mut staging = [Vec::<u64>::new(), Vec::new()];
        for (_, (dtype, block)) in tensors.flat_map(blocks).enumerate().filter(|&(number, _)| is_chosen(number)) {
            let (_, bucket) = &mut buckets[usize::from(dtype != SUMMED[0])];
            bucket.push(block);
            if bucket.len() == BUCKET / BLOCK {
                self.sum_bucket(dtype, bucket, &mut staging);
            }
        }
        for (dtype, bucket) in buckets.iter_mut().filter(|(_, bucket)| !bucket.is_empty()) {
            self.sum_bucket(*dtype, bucket, &mut staging);
        }
    }

    fn sum_bucket(&self, dtype: DType, blocks: &mut Vec<&mut [u8]>, staging: &mut [Vec<u64>; 2]) {
        let len: usize = blocks.iter().map(|block| block.len()).sum();
        let [terms, totals] = staging.each_mut().map(|words| {
            words.resize(words.len().max(len.div_ceil(8)), 0);
            &mut bytemuck::cast_slice_mut::<_, u8>(words)[..len]
        });
        blocks.iter().fold(0, |at, block| {
            terms[at..][..block.len()].copy_from_slice(block);
            at + block.len()
        });
        self.count_sent(terms);
        self.transport.sum(dtype, terms, totals);
        blocks.drain(..).fold(0, |at, block| {
            block.copy_from_slice(&totals[at..][..block.len()]);
            at + block.len()
        });
    }
}

/// A bit for each block of the tensors, which is set unless all its bytes are zero.
fn filled_blocks<'t>(tensors: impl Iterator<Item = &'t Tensor>) -> Tensor {
    let blocks = tensors.flat_map(|tensor| tensor.as_bytes().chunks(BLOCK));
    let filled = Vec::from_iter(blocks.map(|block| *block != [0; BLOCK][..block.len()]));
    words(&Vec::from_iter(filled.chunks(64).map(|bits| bits.iter().rfold(0, |word, &bit| word << 1 | u64::from(bit)))))
}

//! Gathering and reducing values over all ranks.

use super::rendezvous::{Purpose, Ranks};
use super::wire::numbers;
use crate::error::{Result, ensure};
use crate::exec::cpu::CpuBackend;
use crate::ir::ops::Reduction;
use crate::tensor::{DType, Tensor};

/// The bytes in one all-reduce: enough to hide a network's latency, and few enough to stay in cache.
const BUCKET_BYTES: usize = 1 << 20;
/// A block of this many bytes is not sent if it is zero on all ranks, as most rows of an embedding's gradient are.
const BLOCK_BYTES: usize = 512;
/// The dtypes that a transport can sum.
pub(super) const TRANSPORT_DTYPES: [DType; 2] = [DType::F32, DType::F64];

/// A tensor that is to be replaced with its reduction over all ranks.
pub(crate) struct Reduced<'a> {
    pub(crate) reduction: Reduction,
    pub(crate) tensor: &'a mut Tensor,
}

impl Ranks {
    /// Replaces each tensor with its reduction over all ranks.
    ///
    /// Sums of floats go through the transport's all-reduce. All others are few and small, so they are sent with the
    /// rendezvous, and each rank reduces them itself.
    pub(crate) fn all_reduce(&self, backend: &CpuBackend, values: Vec<Reduced<'_>>) -> Result<()> {
        let is_float_sum =
            |value: &Reduced<'_>| value.reduction == Reduction::Sum && TRANSPORT_DTYPES.contains(&value.tensor.dtype());
        let (float_sums, others): (Vec<_>, Vec<_>) = values.into_iter().partition(is_float_sum);
        let mut message: Vec<_> = others.iter().map(|value| value.tensor.clone()).collect();
        message.push(nonzero_blocks(&float_sums));
        let messages = self.rendezvous(Purpose::Collective, &message)?;

        let mut is_nonzero_anywhere = vec![0; message[others.len()].shape()[0]];
        for message in &messages {
            let bitmap = message[others.len()].as_slice::<u64>()?;
            is_nonzero_anywhere.iter_mut().zip(bitmap).for_each(|(any, own)| *any |= own);
        }
        for (index, Reduced { reduction, tensor }) in others.into_iter().enumerate() {
            *tensor = messages[0][index].clone();
            messages[1..].iter().for_each(|message| backend.reduce_into(reduction, &message[index], tensor));
        }
        let is_sent = |block: usize| is_nonzero_anywhere[block / 64] >> (block % 64) & 1 == 1;
        self.sum_in_buckets(float_sums.into_iter().map(|value| value.tensor).collect(), &is_sent);
        Ok(())
    }

    /// The tensor that each rank gives.
    pub(crate) fn gather(&self, own: Tensor) -> Result<Vec<Tensor>> {
        Ok(self.rendezvous(Purpose::Collective, &[own])?.concat())
    }

    /// The numbers that each rank gives. All ranks must give equally many.
    pub(crate) fn gather_numbers(&self, own: &[u64]) -> Result<Vec<Vec<u64>>> {
        let each = self.rendezvous(Purpose::Numbers, &[numbers(own)])?.concat();
        each.iter().map(|tensor| Ok(tensor.as_slice()?.to_vec())).collect()
    }

    /// Replaces each number with its sum over all ranks, added in their order.
    pub(crate) fn sum(&self, values: &mut [f64]) -> Result<()> {
        let each = self.rendezvous(Purpose::Sum, &[Tensor::new([values.len()], &values)?])?.concat();
        let each = each.iter().map(Tensor::as_slice).collect::<Result<Vec<&[f64]>>>()?;
        ensure!(each.iter().all(|own| own.len() == values.len()), Rank, "the ranks sum different counts of numbers");
        for (index, total) in values.iter_mut().enumerate() {
            *total = each.iter().map(|own| own[index]).sum();
        }
        Ok(())
    }

    /// Sums tensors of the [`TRANSPORT_DTYPES`] over all ranks. `is_sent` chooses blocks, which are numbered through
    /// all the tensors. A large tensor fills several buckets, and small ones share one.
    pub(super) fn sum_in_buckets(&self, tensors: Vec<&mut Tensor>, is_sent: &dyn Fn(usize) -> bool) {
        let mut buckets = TRANSPORT_DTYPES.map(|dtype| Bucket { dtype, blocks: Vec::new() });
        let mut staging = Staging::default();
        let mut block_numbers = 0..;
        for tensor in tensors {
            let bucket = &mut buckets[usize::from(tensor.dtype() != TRANSPORT_DTYPES[0])];
            for (block, number) in tensor.bytes_mut().chunks_mut(BLOCK_BYTES).zip(&mut block_numbers) {
                if is_sent(number) {
                    bucket.blocks.push(block);
                }
                if bucket.blocks.len() == BUCKET_BYTES / BLOCK_BYTES {
                    self.sum_bucket(bucket, &mut staging);
                }
            }
        }
        for bucket in buckets.iter_mut().filter(|bucket| !bucket.blocks.is_empty()) {
            self.sum_bucket(bucket, &mut staging);
        }
    }

    /// Sums the blocks of a bucket in one all-reduce, and empties it.
    fn sum_bucket(&self, bucket: &mut Bucket<'_>, staging: &mut Staging) {
        let len: usize = bucket.blocks.iter().map(|block| block.len()).sum();
        let [terms, totals] = [&mut staging.terms, &mut staging.totals].map(|words| {
            words.resize(words.len().max(len.div_ceil(8)), 0);
            &mut bytemuck::cast_slice_mut::<_, u8>(words)[..len]
        });
        let mut offset = 0;
        for block in &bucket.blocks {
            terms[offset..][..block.len()].copy_from_slice(block);
            offset += block.len();
        }
        self.count_sent(terms);
        self.transport.sum(bucket.dtype, terms, totals);
        let mut offset = 0;
        for block in bucket.blocks.drain(..) {
            block.copy_from_slice(&totals[offset..][..block.len()]);
            offset += block.len();
        }
    }
}

/// Blocks of one dtype that wait to be summed in one all-reduce.
struct Bucket<'a> {
    dtype: DType,
    blocks: Vec<&'a mut [u8]>,
}

/// Contiguous memory for an all-reduce. It is made of `u64` so that it is aligned for any dtype.
#[derive(Default)]
struct Staging {
    terms: Vec<u64>,
    totals: Vec<u64>,
}

/// A bitmap with a bit for each block of the tensors, which is set unless all the block's bytes are zero.
fn nonzero_blocks(values: &[Reduced<'_>]) -> Tensor {
    let blocks = values.iter().flat_map(|value| value.tensor.as_bytes().chunks(BLOCK_BYTES));
    let bits: Vec<bool> = blocks.map(|block| *block != [0; BLOCK_BYTES][..block.len()]).collect();
    let word = |bits: &[bool]| bits.iter().rfold(0, |word, &bit| word << 1 | u64::from(bit));
    numbers(&Vec::from_iter(bits.chunks(64).map(word)))
}

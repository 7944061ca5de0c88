//! Padded batches, laid out as in Thinc.

use std::borrow::Borrow;
use std::cmp::Reverse;

use super::{DType, Tensor};
use crate::error::{Result, ensure};

/// Sequences as one dense, time-major array whose columns are sorted by decreasing length. Of two
/// with equal lengths, the later comes first.
///
/// [`Var::with_padded`](crate::Var::with_padded) gives the same as values of a program, with `i64` for
/// the counts.
///
/// ```
/// # use rillgraph::{DType, Padded, Tensor};
/// let list = [5, 8, 2].map(|length| Tensor::zeros(DType::F32, [length, 4]).unwrap());
/// let padded = Padded::from_list(&list)?;
/// assert_eq!(padded.data.shape(), [8, 3, 4]);
/// assert_eq!(padded.size_at_t, [3, 3, 2, 2, 2, 1, 1, 1]);
/// assert_eq!(padded.to_list()?, list);
/// # Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Padded<Data = Tensor, Counts = Vec<usize>> {
    /// `[longest, sequences, ...]`, with zeros after the end of each sequence.
    pub data: Data,
    /// For each step, how many sequences have it.
    pub size_at_t: Counts,
    /// The length of each column.
    pub lengths: Counts,
    /// Which of the original sequences each column is.
    pub indices: Counts,
}

impl Padded {
    /// Pads tensors that differ only in their number of rows. None give `f32[0, 0, 0]`.
    pub fn from_list(list: impl IntoIterator<Item = impl Borrow<Tensor>>) -> Result<Self> {
        let mut list = list.into_iter().peekable();
        let batch = match list.peek() {
            Some(_) => Tensor::from_sequences(list)?,
            None => Tensor::zeros(DType::F32, [0, 0])?.with_lengths([])?,
        };
        let [offsets] = batch.offsets() else {
            return Err(crate::error::error!(Tensor, "cannot pad sequences that have levels of their own"));
        };
        let length = |sequence: usize| offsets[sequence + 1] - offsets[sequence];
        let mut indices: Vec<_> = (0..offsets.len() - 1).collect();
        indices.sort_by_key(|&sequence| Reverse((length(sequence), sequence)));
        let lengths: Vec<_> = indices.iter().map(|&sequence| length(sequence)).collect();
        let longest = lengths.first().copied().unwrap_or(0);
        let size_at_t: Vec<_> = (0..longest).map(|step| lengths.partition_point(|&length| length > step)).collect();

        let mut data = Tensor::zeros(batch.dtype, [&[longest, indices.len()], &batch.shape[1..]].concat())?;
        let row = batch.row_bytes();
        let target = data.bytes_mut();
        for (step, &size) in size_at_t.iter().enumerate() {
            for (column, &sequence) in indices[..size].iter().enumerate() {
                let source = &batch.data[(offsets[sequence] + step) * row..][..row];
                target[(step * indices.len() + column) * row..][..row].copy_from_slice(source);
            }
        }
        Ok(Self { data, size_at_t, lengths, indices })
    }

    /// The sequences in their original order. `data` may have been replaced, by a layer's output say.
    pub fn to_list(&self) -> Result<Vec<Tensor>> {
        let Self { data, lengths, indices, .. } = self;
        let count = indices.len();
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let fits = matches!(*data.shape(), [steps, columns, ..] if steps >= longest && columns == count);
        ensure!(fits, Tensor, "{} does not hold {count} sequences of up to {longest} steps", data.describe());
        let mut columns: Vec<_> = (0..count).collect();
        columns.sort_by_key(|&column| indices[column]);
        let is_order = lengths.len() == count && columns.iter().map(|&column| indices[column]).eq(0..count);
        ensure!(is_order, Tensor, "the indices and lengths must have one entry for each sequence");
        let sequence = |column: usize| {
            let mut sequence = Tensor::zeros(data.dtype, [&[lengths[column]], &data.shape[2..]].concat())?;
            let row = sequence.row_bytes();
            for (step, target) in sequence.bytes_mut().chunks_mut(row.max(1)).enumerate() {
                target.copy_from_slice(&data.data[(step * count + column) * row..][..row]);
            }
            Ok(sequence)
        };
        columns.into_iter().map(sequence).collect()
    }
}

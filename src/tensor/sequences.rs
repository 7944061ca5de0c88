//! The sequence levels of a tensor.

use std::borrow::Borrow;

use super::Tensor;
use crate::error::{Result, ensure, error};

impl Tensor {
    /// Groups the rows into sequences of these lengths, which may be zero.
    ///
    /// If the tensor has levels already, this groups its outermost sequences. So build levels from
    /// the inside out: `chars.with_lengths(word_lengths)?.with_lengths(sentence_lengths)`.
    pub fn with_lengths(self, lengths: impl AsRef<[usize]>) -> Result<Self> {
        let mut offsets = vec![0usize];
        for &length in lengths.as_ref() {
            offsets.push(offsets[offsets.len() - 1].saturating_add(length));
        }
        let total = offsets[offsets.len() - 1];
        let (count, items) = self.outermost()?;
        ensure!(total == count, Tensor, "the lengths add up to {total}, but there are {count} {items}");
        self.with_offsets(offsets)
    }

    /// Like [`with_lengths`](Self::with_lengths), where sequence `i` is `offsets[i]..offsets[i + 1]`.
    ///
    /// The offsets must start at zero, never decrease, and end at the number of items grouped.
    pub fn with_offsets(mut self, offsets: impl Into<Vec<usize>>) -> Result<Self> {
        let offsets = offsets.into();
        let (count, items) = self.outermost()?;
        ensure!(offsets.first() == Some(&0), Tensor, "offsets must start with 0");
        if let Some(at) = offsets.windows(2).position(|pair| pair[0] > pair[1]) {
            let from = offsets[at];
            let to = offsets[at + 1];
            let at = at + 1;
            return Err(error!(Tensor, "offsets decrease from {from} to {to} at position {at}"));
        }
        let end = offsets[offsets.len() - 1];
        ensure!(end == count, Tensor, "offsets end at {end}, but there are {count} {items}");
        self.levels.insert(0, offsets);
        Ok(self)
    }

    /// Sets levels that are known to fit.
    pub(crate) fn with_levels(self, levels: Vec<Vec<usize>>) -> Self {
        Self { levels, ..self }
    }

    /// Leaves plain rows.
    pub(crate) fn drop_levels(&mut self) {
        self.levels.clear();
    }

    /// How many items a new level would group, and what they are.
    fn outermost(&self) -> Result<(usize, &'static str)> {
        match (self.levels.first(), self.shape.first()) {
            (Some(level), _) => Ok((level.len() - 1, "inner sequences")),
            (None, Some(&rows)) => Ok((rows, "rows")),
            (None, None) => Err(error!(Tensor, "a scalar has no rows to group into sequences")),
        }
    }

    /// Joins tensors into a batch with one more level, in which each is a sequence.
    ///
    /// They must agree in dtype, number of levels, and all sizes but the first. There must be at
    /// least one; make an empty batch with [`zeros`](Self::zeros) and no lengths.
    pub fn from_sequences(sequences: impl IntoIterator<Item = impl Borrow<Tensor>>) -> Result<Self> {
        let sequences: Vec<_> = sequences.into_iter().collect();
        let sequences: Vec<&Tensor> = sequences.iter().map(Borrow::borrow).collect();
        if sequences.is_empty() {
            let error = error!(Tensor, "an empty list of sequences has no dtype or shape");
            return Err(error.hint("use `Tensor::zeros(dtype, [0, ...])?.with_lengths([])`"));
        }
        let lengths = sequences.iter().map(|sequence| Ok(sequence.outermost()?.0)).collect::<Result<Vec<_>>>()?;
        Self::join(&sequences, 0, "sequence")?.with_lengths(lengths)
    }

    /// Splits off the outermost level, undoing [`from_sequences`](Self::from_sequences). A tensor
    /// without levels has no sequences.
    pub fn sequences(&self) -> Vec<Tensor> {
        let sequence = |index: usize| {
            let mut part = self.part(0, index..index + 1).expect("a part of a valid tensor is valid");
            part.levels.remove(0);
            part
        };
        (0..self.levels.first().map_or(0, |_| self.items(0))).map(sequence).collect()
    }

    /// The offsets of each level, outermost first. Each counts entries of the next level, and the
    /// last counts rows.
    pub fn offsets(&self) -> &[Vec<usize>] {
        &self.levels
    }

    /// The lengths of the sequences of each level, outermost first.
    pub fn lengths(&self) -> Vec<Vec<usize>> {
        let lengths = |level: &Vec<usize>| level.windows(2).map(|pair| pair[1] - pair[0]).collect();
        self.levels.iter().map(lengths).collect()
    }
}

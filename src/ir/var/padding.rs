//! Between sequences and dense, padded batches.

use super::Var;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::ops::{Iota, Take};
use crate::tensor::{DType, Padded};

impl<'g> Var<'g> {
    /// `0..longest` for each innermost sequence.
    fn padded_positions(self) -> Result<Self> {
        let ty = self.ty();
        let (rows, batch) = ty.require_ragged()?;
        let steps = self.beside(Iota { size: rows.longest(), restarts: false }, &[]);
        Ok(steps.stretch(&[batch.clone(), rows.longest()], self, "sequence_pad"))
    }

    #[track_caller]
    pub(crate) fn padded_with_zeros(self) -> Self {
        self.compose("sequence_pad", &[], |_| Ok(self.take_or_zeros([1, 0], self.padded_positions()?)))
    }

    /// Fills each innermost sequence up to the longest with `value`: `[seqs/words, d]` gives
    /// `[seqs, longest(seqs/words), d]`.
    #[track_caller]
    pub fn sequence_pad(self, value: f64) -> Self {
        self.compose("sequence_pad", &[], |ty| {
            let padded = self.padded_with_zeros();
            Ok(if value.to_bits() == 0 {
                padded
            } else {
                self.sequence_mask().aligned_first(ty.rank() + 1).select(padded, value)
            })
        })
    }

    /// Where [`sequence_pad`](Self::sequence_pad) gives real rows, as `bool[seqs, longest]`.
    #[track_caller]
    pub fn sequence_mask(self) -> Self {
        self.compose("sequence_mask", &[], |_| Ok(self.padded_positions()?.less(self.sequence_lengths().unsqueeze(1))))
    }

    /// Keeps the first `lengths[i]` steps of row `i`: `[seqs, steps, d]` gives `[seqs/kept, d]`, with a
    /// new level. A length beyond `steps` fails the run.
    #[track_caller]
    pub fn sequence_unpad(self, lengths: Self) -> Self {
        self.compose("sequence_unpad", &[lengths], |ty| {
            Ok(self.sequence_unpad_as(lengths.conform_axis(0, ty.dim(0)?, "sequence_unpad").new_level("kept")?))
        })
    }

    /// Like [`sequence_unpad`](Self::sequence_unpad), to the innermost level of `other`.
    #[track_caller]
    pub fn sequence_unpad_as(self, other: Self) -> Self {
        self.compose("sequence_unpad_as", &[other], |ty| {
            ty.dim(1)?;
            let rows = self.conform_axis(0, other.ty().require_ragged()?.1, "sequence_unpad_as");
            Ok(rows.apply_with(Take { depths: [0, 1], is_checked: true }, other.sequence_positions()))
        })
    }

    /// Runs a layer that wants a dense batch. It gets the innermost sequences as a [`Padded`] of values,
    /// and gives `[longest, seqs, ...]` in that order, which comes back as sequences like these.
    ///
    /// ```
    /// # rillgraph::Program::new().guard(|g| {
    /// let words = g.input("words", "f32[seqs/words, 4]");
    /// let out = words.with_padded(|padded| rillgraph::nn::fc(padded.data, 7));
    /// assert_eq!(out.ty().to_string(), "f32[seqs/words, 7]");
    /// # })?; Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn with_padded(self, layer: impl FnOnce(Padded<Self, Self>) -> Self) -> Self {
        const NAME: &str = "with_padded";

        let swap = |x: Self| x.transpose([1, 0].into_iter().chain(2..x.ty().rank()).collect_dyn::<Vec<_>>());
        let mut padded = Padded { data: self, size_at_t: self, lengths: self, indices: self };
        let data = self.compose(NAME, &[], |ty| {
            ty.require_ragged()?;
            let ascending = self.sequence_lengths().argsort(-1);
            padded.indices = ascending.gather(ascending.size_of(&[0]) - 1.0 - ascending.indices_along(0));
            padded.lengths = self.sequence_lengths().gather(padded.indices);
            padded.size_at_t = self.sequence_mask().cast(DType::I64).sum_axis(0);
            Ok(swap(self.padded_with_zeros().gather(padded.indices)))
        });
        let out = layer(Padded { data, ..padded });
        out.compose(NAME, &[], |ty| {
            ensure!(ty.rank() >= 2, Type, "the layer must keep the axes of steps and sequences");
            let out = out.conform_axis(0, &data.dim(0), NAME).conform_axis(1, &data.dim(1), NAME);
            Ok(swap(out).gather(padded.indices.argsort(-1)).sequence_unpad_as(self))
        })
    }
}

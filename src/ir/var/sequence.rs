//! Ops on the innermost sequence level that keep its lengths.

use super::Var;
use crate::erased::IteratorExt;
use crate::ir::ops::{Binary, Iota, Lengths, OpDef, Pooling, SegmentExpand, SegmentReduce, Take};
use crate::tensor::{DType, Tensor};

/// How [`Var::sequence_pool`] makes one row of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pool {
    /// The sum of the rows.
    Sum,
    /// The sum divided by the length.
    Average,
    /// The sum divided by the square root of the length.
    Sqrt,
    /// The maximum of each column, or NaN if it has one. The first maximum gets the gradient.
    Max,
    /// The first row.
    First,
    /// The last row.
    Last,
}

impl Var<'_> {
    /// Pools each innermost sequence: `[seqs/words, d]` becomes `[seqs, d]`.
    ///
    /// An empty sequence gives zeros. Outer levels stay.
    ///
    /// ```
    /// # use rillgraph::Pool;
    /// # rillgraph::Program::new().guard(|g| {
    /// let words = g.input("X", "f32[docs/sentences/words, 32]");
    /// assert_eq!(words.sequence_pool(Pool::Max).ty().to_string(), "f32[docs/sentences, 32]");
    /// # })?; Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn sequence_pool(self, pool: Pool) -> Self {
        self.compose("sequence_pool", &[], |ty| {
            let pooling = match pool {
                Pool::Sum | Pool::Average | Pool::Sqrt => Pooling::Sum,
                Pool::Max => Pooling::Max,
                Pool::First => Pooling::First,
                Pool::Last => Pooling::Last,
            };
            if !matches!(pool, Pool::Average | Pool::Sqrt) {
                return Ok(self.apply(SegmentReduce(pooling)));
            }
            let level = ty.require_float()?.require_ragged()?.0;
            let dtype = ty.dtype().widened();
            let sums = self.cast(dtype).apply(SegmentReduce(pooling));
            let lengths = self.beside(Lengths { level: level.clone(), dtype }, &[]);
            let lengths = lengths.aligned_first(ty.rank()).maximum(1.0);
            Ok((sums / if pool == Pool::Sqrt { lengths.sqrt() } else { lengths }).cast(ty.dtype()))
        })
    }

    /// The length of each innermost sequence, as `i64`.
    #[track_caller]
    pub fn sequence_lengths(self) -> Self {
        self.compose("sequence_lengths", &[], |ty| {
            Ok(self.beside(Lengths { level: ty.require_ragged()?.0.clone(), dtype: DType::I64 }, &[]))
        })
    }

    /// The position of each row in its innermost sequence, as `i64`: `[seqs/words, d]` gives
    /// `[seqs/words]`.
    #[track_caller]
    pub fn sequence_positions(self) -> Self {
        self.compose("sequence_positions", &[], |ty| {
            Ok(self.beside(Iota { size: ty.require_ragged()?.0.clone(), restarts: true }, &[]))
        })
    }

    /// The softmax over the rows of each innermost sequence, column by column.
    #[track_caller]
    pub fn sequence_softmax(self) -> Self {
        self.compose("sequence_softmax", &[], |ty| {
            ty.require_ragged()?;
            Ok(self.on_floats("sequence_softmax", |x| {
                let exp = (x - x.stop_gradient().sequence_pool(Pool::Max).sequence_expand_as(x)).exp();
                exp / exp.sequence_pool(Pool::Sum).sequence_expand_as(x)
            }))
        })
    }

    /// Each row added to all before it in its innermost sequence, column by column.
    ///
    /// Each sum starts from zero, so no other sequence affects it. Floats are summed in f64, and integers wrap.
    #[track_caller]
    pub fn sequence_cumsum(self) -> Self {
        self.compose("sequence_cumsum", &[], |ty| {
            ty.require_ragged()?;
            Binary::Add.infer(&[ty, ty])?;
            let terms = if ty.dtype().is_float() { self.cast(DType::F64) } else { self };
            let sums = self.guard.dynamic_rnn(|rnn| {
                let term = rnn.step_rows(terms);
                let sum = rnn.memory(ty.with_dtype(terms.dtype()).with_shape(&ty.shape()[1..]));
                let next = sum.previous() + term;
                sum.update(next);
                rnn.output(next)
            });
            Ok(sums.cast(ty.dtype()))
        })
    }

    /// Reverses the rows of each innermost sequence.
    #[track_caller]
    pub fn sequence_reverse(self) -> Self {
        self.compose("sequence_reverse", &[], |ty| {
            ty.require_ragged()?;
            let last = (self.sequence_lengths() - 1.0).sequence_expand_as(self);
            Ok(self.take_or_zeros([1, 1], last - self.sequence_positions()))
        })
    }

    /// Gives each row its neighbours at these distances, with zeros beyond its sequence's ends:
    /// `[seqs/words, d]` with `-1..=1` gives `[seqs/words, 3, d]`.
    #[track_caller]
    pub fn sequence_windows(self, distances: impl IntoIterator<Item = isize>) -> Self {
        self.compose("sequence_windows", &[], |ty| {
            ty.require_ragged()?;
            let distances: Vec<i64> = distances.into_iter().map(|distance| distance as i64).collect_dyn();
            let distances = self.guard.constant(&Tensor::new([distances.len()], distances)?);
            Ok(self.take_or_zeros([1, 1], self.sequence_positions().unsqueeze(1) + distances))
        })
    }

    /// Looks up rows by their integer positions within each innermost sequence: `[seqs/words, d]` by
    /// `[seqs, ...]` or `[seqs/picks, ...]` gives that shape and then `d`. A position out of range
    /// fails the run.
    #[track_caller]
    pub fn sequence_gather(self, positions: Self) -> Self {
        self.compose("sequence_gather", &[positions], |ty| {
            let batch = ty.require_ragged()?.1;
            let given = positions.ty();
            let rows = given.require_integer()?.dim(0)?;
            let depth = rows.levels().len().saturating_sub(batch.levels().len());
            let positions = match depth {
                0 => positions.conform_axis(0, batch, "sequence_gather"),
                1 => positions.in_batch(batch, "sequence_gather")?,
                _ => positions,
            };
            Ok(self.apply_with(Take { depths: [1, depth], is_checked: true }, positions.cast(DType::I64)))
        })
    }

    /// A [`Take`] that cannot fail.
    #[track_caller]
    pub(super) fn take_or_zeros(self, depths: [usize; 2], positions: Self) -> Self {
        self.apply_with(Take { depths, is_checked: false }, positions)
    }

    /// Repeats row `i` for each row of innermost sequence `i` of `other`: `[seqs, d]` becomes
    /// `[seqs/words, d]`.
    #[track_caller]
    pub fn sequence_expand_as(self, other: Self) -> Self {
        self.compose("sequence_expand_as", &[other], |_| {
            let ty = other.ty();
            let (level, count) = ty.require_ragged()?;
            let rows = self.conform_axis(0, count, "sequence_expand_as");
            Ok(other.beside(SegmentExpand { level: level.clone() }, &[rows]))
        })
    }
}

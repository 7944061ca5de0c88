//! Ops on the innermost sequence level.

use super::Var;
use crate::ir::Dim;
use crate::ir::ops::{Lengths, Pooling, SegmentExpand, SegmentReduce};
use crate::tensor::DType;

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
            let (level, count) = ty.require_float()?.require_ragged()?;
            let dtype = if ty.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            let sums = self.cast(dtype).apply(SegmentReduce(pooling));
            let mut column = vec![Dim::ONE; ty.rank()];
            column[0] = count.clone();
            let lengths = self.beside(Lengths { level: level.clone(), dtype }, &[]);
            let lengths = lengths.reshaped(&column).maximum(1.0);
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

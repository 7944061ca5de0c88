//! Ops that make sequences of new lengths. Each gives a new level, such as `seqs/slice#0`.

use super::{Operand, Pool, Var};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::ops::{Lengths, Measure, Size, Sizing};
use crate::ir::{Dim, Guard};
use crate::tensor::DType;

impl<'g> Var<'g> {
    /// Defines a level with these lengths, and gives the position of each of its rows.
    pub(super) fn new_level(self, stem: &str) -> Result<Self> {
        let ty = self.ty();
        let [count] = ty.require_integer()?.shape() else {
            return Err(error!(Type, "expected a vector of lengths, not {ty}"));
        };
        let size = self.guard.fresh_size(stem, Some(count.clone()));
        Ok(self.cast(DType::I64).apply(Sizing { measure: Measure::Sequences, size }))
    }

    /// Defines a new size whose value is this scalar integer. The run fails if it is negative.
    #[track_caller]
    pub(crate) fn to_size(self, stem: &str) -> Dim {
        let size = self.guard.fresh_size(stem, None);
        self.cast(DType::I64).reshaped(&[Dim::ONE]).apply(Sizing { measure: Measure::Count, size: size.clone() });
        size
    }

    /// This integer scalar as a size, for a shape or a bound that the run computes. A negative number fails the run.
    ///
    /// The size is new, and shows in types under a name such as `size#0`. It cannot leave the `while_loop` or branch
    /// that makes it, nor depend on a step of a `dynamic_rnn`.
    #[track_caller]
    pub fn to_dim(self) -> Dim {
        let mut size = Dim::ONE;
        self.compose("to_dim", &[], |ty| {
            ensure!(ty.require_integer()?.count().is_one(), Type, "expected one integer");
            size = self.to_size("size");
            Ok(self)
        });
        size
    }

    /// Retypes this value so that its innermost sequences are the items of `batch`. A run checks that the outer levels
    /// agree.
    pub(crate) fn in_batch(self, batch: &Dim, op: &'static str) -> Result<Self> {
        if self.ty().require_ragged()?.1 == batch {
            return Ok(self);
        }
        Ok(self.conform_axis(0, &self.sequence_lengths().conform_axis(0, batch, op).new_level("rows")?.dim(0), op))
    }

    /// The distinct elements of this `i64` vector in order of first occurrence, and the index of each element among
    /// them.
    pub(crate) fn unique(self) -> [Self; 2] {
        let size = self.guard.fresh_size("unique", None);
        let results = self.guard.emit(Sizing { measure: Measure::Unique, size }, &[self]);
        [results[0], results[1]]
    }

    /// Groups the rows into sequences of these integer lengths, which must add up to their number.
    #[track_caller]
    pub fn with_lengths(self, lengths: Self) -> Self {
        self.compose("with_lengths", &[lengths], |ty| {
            ensure!(!ty.dim(0)?.is_ragged(), Type, "the rows are already grouped into sequences");
            Ok(self.conform_axis(0, &lengths.new_level("rows")?.dim(0), "with_lengths"))
        })
    }

    /// Keeps `length` rows of each innermost sequence, from `offset` on, or as many as it has.
    ///
    /// Both are numbers, or integers with one for each sequence. A negative offset counts from the end.
    ///
    /// ```
    /// # use rillgraph::{Executor, Program, Tensor};
    /// let mut program = Program::new();
    /// program.guard(|g| {
    ///     let x = g.input("x", "i64[seqs/words]");
    ///     x.sequence_slice(1.0, x.sequence_lengths()).named("all_but_first");
    /// })?;
    /// let x = Tensor::new([4], [1i64, 2, 3, 4])?.with_lengths([3, 0, 1])?;
    /// let [rest] = Executor::new().run(&program, [("x", &x)], ["all_but_first"])?;
    /// assert_eq!(rest, Tensor::new([2], [2i64, 3])?.with_lengths([2, 0, 0])?);
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn sequence_slice(self, offset: impl Operand<'g>, length: impl Operand<'g>) -> Self {
        self.compose("sequence_slice", &[], |ty| {
            let batch = ty.require_ragged()?.1;
            let whole = self.sequence_lengths();
            let each = |given: Self| {
                given.ty().require_integer()?;
                Ok(given.cast(DType::I64).stretch(std::slice::from_ref(batch), self, "sequence_slice"))
            };
            let (offset, length) = (each(whole.operand(offset))?, each(whole.operand(length))?);
            let start = offset.less(0.0).select(offset + whole, offset).maximum(0.0);
            let positions = length.minimum(whole - start).maximum(0.0).new_level("slice")?;
            Ok(self.take_or_zeros([1, 1], positions + start.sequence_expand_as(positions)))
        })
    }

    /// Keeps the rows at which `mask` is true, in their order and in their sequences: `[seqs/words, d]` by
    /// `bool[seqs/words]` gives `[seqs/kept, d]`, with a new level. A sequence that keeps no row is empty.
    #[doc(alias = "masked_select")]
    #[track_caller]
    pub fn sequence_filter(self, mask: Self) -> Self {
        const NAME: &str = "sequence_filter";

        self.compose(NAME, &[mask], |ty| {
            let rows = ty.require_ragged()?.0;
            let given = mask.ty();
            let fits = given.dtype() == DType::Bool && given.rank() == 1 && !given.shape()[0].is_nested_with(rows);
            ensure!(fits, Type, "the mask must be bool[{rows}]");
            let mask = mask.conform_axis(0, rows, NAME);
            let kept = mask.cast(DType::I64).sequence_pool(Pool::Sum).new_level("kept")?;
            // A stable sort puts the positions of the kept rows first, in their order. Only the mask is padded.
            let sources = (!mask.padded_with_zeros()).argsort(1).sequence_unpad_as(kept);
            Ok(self.take_or_zeros([1, 1], sources))
        })
    }

    /// Merges one of the sizes that a ragged first axis names with the next, and leaves the rows as they are. The sizes
    /// are numbered as axes are, so a negative `outer` counts from the end.
    ///
    /// | type | `outer` | result |
    /// | --- | --- | --- |
    /// | `[docs/sentences/words, d]` | 1 or -2 | the words of each document, `[docs/merged, d]` |
    /// | `[docs/sentences/words, d]` | 0 or -3 | a batch of all sentences, `[merged/rows, d]` |
    /// | `[seqs/words, d]` | 0 or -2 | all words, no longer ragged, `[merged, d]` |
    ///
    /// ```
    /// # use rillgraph::{Executor, Program, Tensor};
    /// let mut program = Program::new();
    /// program.guard(|g| _ = g.input("x", "i64[docs/sentences/words]").merge_levels(1).named("words"))?;
    /// let x = Tensor::new([4], [1i64, 2, 3, 4])?.with_lengths([1, 2, 1])?.with_lengths([2, 1])?;
    /// let [words] = Executor::new().run(&program, [("x", &x)], ["words"])?;
    /// assert_eq!(words.lengths(), [[3, 1]]);
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    #[doc(alias = "sequence_flatten")]
    #[track_caller]
    pub fn merge_levels(self, outer: isize) -> Self {
        self.compose("merge_levels", &[], |ty| {
            let rows = ty.require_ragged()?.0;
            // The size with the number `i` is the parent of `levels[i]`.
            let levels = rows.levels();
            let index = if outer < 0 { (levels.len() + 1).checked_add_signed(outer) } else { Some(outer as usize) };
            let Some(index) = index.filter(|&index| index < levels.len()) else {
                return Err(error!(Type, "{rows} has no size {outer} with a level under it"));
            };
            let lengths = |level: &Dim| self.beside(Lengths { level: level.clone(), dtype: DType::I64 }, &[]);
            let mut merged = match index {
                0 => self.beside(Size { dim: levels[0].clone(), dtype: DType::I64 }, &[]).to_size("merged"),
                _ => lengths(levels[index]).sequence_pool(Pool::Sum).new_level("merged")?.dim(0),
            };
            // The levels further in keep their lengths, under a new parent.
            for level in &levels[index + 1..] {
                merged = lengths(level).reshaped(&[merged]).new_level("rows")?.dim(0);
            }
            Ok(self.reshaped(ty.with_dim(0, merged).shape()))
        })
    }

    /// Repeats item `i` as often as the integer `counts[i]` says, as the sequence `i` of a new level.
    ///
    /// With a count for each row, `[n, d]` gives `[n/copies, d]`. With one for each innermost sequence,
    /// `[seqs/words, d]` gives `[seqs/copies/words, d]`.
    #[track_caller]
    pub fn sequence_expand(self, counts: Self) -> Self {
        self.compose("sequence_expand", &[counts], |ty| {
            let rows = ty.dim(0)?;
            let sequences = rows.parent().filter(|_| counts.dim(0).levels().len() < rows.levels().len());
            let copies = counts.conform_axis(0, sequences.unwrap_or(rows), "sequence_expand").new_level("copies")?;
            if sequences.is_none() {
                return Ok(self.sequence_expand_as(copies));
            }
            Ok(self.take_or_zeros([1, 2], self.sequence_lengths().sequence_expand_as(copies).new_level("rows")?))
        })
    }
}

impl Guard {
    /// Joins sequence `i` of each part end to end, for each `i` of their innermost level.
    #[track_caller]
    pub fn sequence_concat<'g>(&'g self, parts: impl AsRef<[Var<'g>]>) -> Var<'g> {
        let Some((&first, rest)) = parts.as_ref().split_first() else {
            return self.fail(error!(Type, "sequence_concat: there is nothing to join"));
        };
        first.compose("sequence_concat", rest, |ty| {
            let batch = ty.require_ragged()?.1;
            let rest =
                rest.iter().map(|part| part.in_batch(batch, "sequence_concat")).collect_dyn::<Result<Vec<_>>>()?;
            let mut ends = vec![first.sequence_lengths()];
            for part in &rest {
                let fits = self.has_failed() || part.ty().with_dim(0, 0) == ty.with_dim(0, 0);
                ensure!(fits, Type, "the parts differ in more than their lengths");
                ends.push(ends[ends.len() - 1] + part.sequence_lengths());
            }
            let positions = ends[rest.len()].new_level("joined")?;
            Ok(rest.iter().zip(ends).fold(first.take_or_zeros([1, 1], positions), |earlier, (part, start)| {
                let own = positions - start.sequence_expand_as(positions);
                own.less(0.0).aligned_first(ty.rank()).select(earlier, part.take_or_zeros([1, 1], own))
            }))
        })
    }
}

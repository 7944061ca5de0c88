//! Matmuls whose weights have 16, 8 or 4 bits.
//!
//! All of them work on 32-bit *words*, each of which holds a few neighbours along the depth. A prepacked matrix is a
//! sequence of *panels* of 16 columns, and a panel is a sequence of *lines* with one word of each column. That is the
//! order in which the dot-product instructions of every CPU read, so it does not depend on the instruction set.
//!
//! | file | job |
//! | --- | --- |
//! | `pack` | putting weights into panels, and getting them back |
//! | `widen` | turning a block of panels into floats, for the f32 kernel |
//! | `arithmetic` | choosing the instructions, and converting the left operand for them |
//! | `blocking` | the outer loops |
//! | `tile` | the inner loops, which are generic over a `Dot` |
//! | `x86`, `neon`, `portable` | the instructions |
//!
//! As in f32, a result's bits do not depend on how the matmul is split, nor on the other rows.

mod arithmetic;
mod blocking;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pack;
mod portable;
mod tile;
mod widen;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

pub(super) use self::blocking::{Right, multiply};
pub use self::pack::Layout;
pub(super) use self::widen::widen;
use crate::quantize::Encoding;

/// The number of columns in a panel.
const PANEL: usize = 16;

/// What the elements of narrow weights are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// IEEE halves. A line has the even element of all its columns, and then the odd one, so that it converts in order.
    F16,
    /// `bfloat16`, the upper half of an `f32`.
    Bf16,
    /// Signed bytes, which are multiplied exactly by unsigned ones. A column ends with a word that is not zero if a pair
    /// of its products could overflow 16 bits.
    Bytes,
    /// Columns that are [quantised](crate::quantize) rows of weights.
    Encoded(Encoding),
}

impl Format {
    /// The number of words in a column of `depth` elements.
    pub fn column_words(self, depth: usize) -> usize {
        match self {
            Self::F16 | Self::Bf16 => depth.div_ceil(2),
            Self::Bytes => depth.div_ceil(4) + 1,
            Self::Encoded(encoding) => encoding.row_words(depth),
        }
    }
}

/// Prepacked narrow weights.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    format: Format,
    /// The depth and the number of columns.
    pub(super) shape: [usize; 2],
    words: &'a [u32],
    /// Whether the left operand may be rounded to `bf16`, if these are brain floats.
    allows_bf16: bool,
}

impl<'a> Matrix<'a> {
    /// Wraps the output of [`Layout::pack`] for a matrix of this depth and these columns.
    ///
    /// # Panics
    /// If there are too few words.
    #[inline]
    pub fn new(format: Format, shape @ [depth, cols]: [usize; 2], words: &'a [u32]) -> Self {
        let words = &words[..cols.next_multiple_of(PANEL) * format.column_words(depth)];
        Self { format, shape, words, allows_bf16: false }
    }

    /// Lets a matmul with brain floats round its left operand to `bf16`, on a CPU that has instructions for those.
    #[inline]
    pub fn allowing_bf16(self, allows_bf16: bool) -> Self {
        Self { allows_bf16, ..self }
    }

    /// A range of the columns, which starts at a panel.
    #[inline]
    pub(super) fn cols(self, range: Range<usize>) -> Self {
        assert!(range.is_empty() || range.start.is_multiple_of(PANEL) && range.end <= self.shape[1]);
        let words = &self.words[range.start * self.column_words()..];
        Self::new(self.format, [self.shape[0], range.len()], words).allowing_bf16(self.allows_bf16)
    }

    #[inline]
    fn column_words(self) -> usize {
        self.format.column_words(self.shape[0])
    }

    /// The lines of the panel with this index.
    #[inline]
    fn panel(self, index: usize) -> &'a [[u32; PANEL]] {
        &self.words.as_chunks().0[index * self.column_words()..][..self.column_words()]
    }
}

//! What the shape and the elements of a stored tensor look like.

use crate::erased::IteratorExt;
use crate::tensor::Tensor;

/// Each test stops at the first element that fails it, so an ordinary weight is hardly read.
pub(super) struct Contents {
    pub(super) rank: usize,
    pub(super) is_single: bool,
    /// Whether at most one axis is longer than 1, as for a value for each channel.
    pub(super) is_vector: bool,
    /// Whether it has the shape `[batch, 1, queries, keys]` of an attention mask.
    pub(super) is_for_all_heads: bool,
    /// Whether all elements are equal.
    pub(super) is_uniform: bool,
    first: f64,
    /// Whether it has zeros and ones, and nothing else.
    pub(super) is_binary: bool,
    /// Whether its elements are zero or so far below it that adding them before a softmax hides an item.
    pub(super) hides: bool,
    /// Whether it [hides](Self::hides) some items and not others.
    pub(super) hides_some: bool,
    /// Whether it is a table with a row for each position, and a column that is the sine or cosine of the position.
    pub(super) is_sinusoid: bool,
}

impl Contents {
    pub(super) fn of(tensor: &Tensor) -> Self {
        const HIDES: f64 = -1e4;
        /// Enough beside zeros, if it is the only other value. Swin Transformer uses this.
        const HIDES_ALONE: f64 = -100.0;

        let tensor = &tensor.peek();
        let numbers = || tensor.scalars().map(|x| x.real());
        let first = numbers().next().unwrap_or(0.0);
        let is_uniform = numbers().all(|x| x == first);
        let other = numbers().find(|&x| x != 0.0).unwrap_or(0.0);
        let is_two_valued = !is_uniform && numbers().all(|x| x == 0.0 || x == other);
        let hides =
            (other <= HIDES && numbers().all(|x| x == 0.0 || x <= HIDES)) || (other <= HIDES_ALONE && is_two_valued);
        let long_axes: Vec<_> = tensor.shape().iter().copied().filter(|&size| size != 1).collect_dyn();
        Self {
            rank: tensor.shape().len(),
            is_single: long_axes.is_empty(),
            is_vector: long_axes.len() <= 1,
            is_for_all_heads: matches!(tensor.shape(), [_, 1, _, _]),
            is_uniform,
            first,
            is_binary: is_two_valued && other == 1.0,
            hides,
            hides_some: hides && numbers().any(|x| x == 0.0),
            is_sinusoid: matches!(long_axes[..], [rows, width] if rows >= POSITIONS && is_sinusoid(tensor, width)),
        }
    }

    pub(super) fn is_all(&self, number: f64) -> bool {
        self.is_uniform && self.first == number
    }

    /// Whether all elements are one tiny positive number.
    pub(super) fn is_tiny(&self) -> bool {
        self.is_uniform && self.first > 0.0 && self.first < 2e-3
    }
}

/// How many rows show that a table is sinusoidal.
const POSITIONS: usize = 4;

/// Sinusoidal and rotary encodings both have a column whose frequency is 1.
fn is_sinusoid(tensor: &Tensor, width: usize) -> bool {
    // Enough for bf16.
    const TOLERANCE: f64 = 4e-3;

    let rows: Vec<_> = tensor.scalars().take(POSITIONS * width).map(|x| x.real()).collect_dyn();
    let follows = |column: usize, wave: fn(f64) -> f64| {
        (0..POSITIONS).all(|row| (rows[row * width + column] - wave(row as f64)).abs() < TOLERANCE)
    };
    (0..width).any(|column| follows(column, f64::sin) || follows(column, f64::cos))
}

//! Scaled dot-product attention for one head of one sequence, and its gradient.
//!
//! Queries are taken a block at a time, so the weights of only one block ever exist, and stay in
//! cache. The gradient computes them again.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use crate::matmul::{self, Operand, ROW_MULTIPLE, RightOperand, Sink, matmul, packed_width};
use crate::wide::Wide;
use crate::{AlignedBytes, Isa, View};

/// The weights of a block take about this many floats, unless that leaves too few rows.
const BLOCK_FLOATS: usize = 24 * 1024;
const FEWEST_ROWS: usize = 8 * ROW_MULTIPLE;

/// `softmax(scale · q·kᵀ + mask) · v`, where a query that sees no key gives zeros.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    /// A row for each query.
    pub q: View<'a>,
    /// A row for each key, as wide as `q`.
    pub k: View<'a>,
    /// A row for each key.
    pub v: View<'a>,
    /// Added to the scaled scores.
    pub mask: Option<Mask<'a>>,
    /// The factor of the scores.
    pub scale: f32,
    /// Whether query `i` sees only the keys up to `i`.
    pub is_causal: bool,
    /// Whether a query whose scores are all `-inf` gives NaN instead.
    pub nan_if_all_masked: bool,
}

/// An additive attention mask, with a row for each query and a column for each key.
#[derive(Clone, Copy)]
pub struct Mask<'a> {
    /// The elements, starting with the row of the first query.
    pub values: &'a [f32],
    /// The distance between rows, in floats. Zero gives every query the same row.
    pub row_stride: usize,
}

/// Where [`Head::backward`] writes. Each matrix has the shape of the operand whose gradient it is.
#[derive(Clone, Copy)]
pub struct Gradients<'a> {
    /// The gradient of the queries.
    pub dq: View<'a>,
    /// The gradient of the keys.
    pub dk: View<'a>,
    /// The gradient of the values.
    pub dv: View<'a>,
}

/// Working memory for one thread. It grows with the number of keys.
#[derive(Default)]
pub struct Scratch {
    weights: AlignedBytes,
    gradients: AlignedBytes,
}

/// Some queries, and how many keys any of them sees.
struct Block {
    queries: Range<usize>,
    keys: usize,
}

impl Block {
    fn floats(&self) -> usize {
        self.queries.len() * packed_width(self.keys)
    }

    fn view<'a>(&self, data: &'a mut [f32]) -> View<'a> {
        View::new_mut(data, [self.queries.len(), packed_width(self.keys)]).cols(0..self.keys)
    }

    fn rows<'a>(&self, data: &'a mut [f32]) -> impl Iterator<Item = &'a mut [f32]> {
        data.chunks_exact_mut(packed_width(self.keys).max(1))
    }
}

fn plain(view: View<'_>) -> Operand<'_> {
    Operand::new(view, false)
}

fn transposed(view: View<'_>) -> Operand<'_> {
    Operand::new(view, true)
}

impl Head<'_> {
    /// The blocks, last first. There is at least one, and the first given has all keys.
    fn blocks(self) -> impl Iterator<Item = Block> {
        let (queries, keys) = (self.q.rows, self.k.rows);
        let count = queries.div_ceil(FEWEST_ROWS.max(BLOCK_FLOATS / keys.max(1))).max(1);
        let height = queries.div_ceil(count).next_multiple_of(ROW_MULTIPLE);
        (0..count).rev().map(move |block| {
            let [start, end] = [block, block + 1].map(|edge| queries.min(edge * height));
            Block { queries: start..end, keys: if self.is_causal && block + 1 < count { keys.min(end) } else { keys } }
        })
    }

    /// Computes the weights of a block, with zeros in the padding of each row.
    fn weigh(self, isa: Isa, block: &Block, weights: &mut [f32], products: &mut matmul::Scratch) {
        let (q, k) = (self.q.rows(block.queries.clone()), self.k.rows(0..block.keys));
        matmul(isa, plain(q), RightOperand::Unpacked(transposed(k)), Sink::Overwrite(block.view(weights)), products);
        isa.dispatch(Softmax { head: self, block, scores: weights });
    }

    /// Writes a row of `y` for each query.
    ///
    /// # Panics
    /// If the shapes disagree, or `y` is not writable.
    pub fn forward(self, isa: Isa, y: View<'_>, scratch: &mut Scratch, products: &mut matmul::Scratch) {
        for block in self.blocks() {
            let weights = scratch.weights.floats(block.floats());
            self.weigh(isa, &block, weights, products);
            let (v, y) = (self.v.rows(0..block.keys), y.rows(block.queries.clone()));
            matmul(isa, plain(block.view(weights)), RightOperand::Unpacked(plain(v)), Sink::Overwrite(y), products);
        }
    }

    /// Writes the gradients of `q`, `k` and `v`, given that of the result.
    ///
    /// # Panics
    /// If the shapes disagree, or a gradient is not writable.
    pub fn backward(
        self,
        isa: Isa,
        dy: View<'_>,
        Gradients { dq, dk, dv }: Gradients<'_>,
        scratch: &mut Scratch,
        products: &mut matmul::Scratch,
    ) {
        for (index, block) in self.blocks().enumerate() {
            let (weights, ds) = (scratch.weights.floats(block.floats()), scratch.gradients.floats(block.floats()));
            self.weigh(isa, &block, weights, products);
            let [q, dy, dq] = [self.q, dy, dq].map(|view| view.rows(block.queries.clone()));
            let [k, v, dk, dv] = [self.k, self.v, dk, dv].map(|view| view.rows(0..block.keys));
            let mut multiply = |a: Operand<'_>, b: Operand<'_>, c: View<'_>, adds: bool| {
                matmul(
                    isa,
                    a,
                    RightOperand::Unpacked(b),
                    if adds { Sink::Accumulate(c) } else { Sink::Overwrite(c) },
                    products,
                );
            };
            multiply(plain(dy), transposed(v), block.view(ds), false);
            isa.dispatch(SoftmaxGradient { scale: self.scale, block: &block, weights, gradients: ds });
            multiply(transposed(block.view(weights)), plain(dy), dv, index > 0);
            multiply(transposed(block.view(ds)), plain(q), dk, index > 0);
            multiply(plain(block.view(ds)), plain(k), dq, false);
        }
    }
}

#[inline(always)]
fn one<S: Simd>(s: S, vector: S::f32s) -> Wide<S, 1> {
    Wide { s, vectors: [vector] }
}

/// Turns the products of a block into weights.
struct Softmax<'a> {
    head: Head<'a>,
    block: &'a Block,
    scores: &'a mut [f32],
}

impl WithSimd for Softmax<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Softmax { head: Head { mask, scale, is_causal, nan_if_all_masked, .. }, block, scores } = self;
        for (query, row) in block.queries.clone().zip(block.rows(scores)) {
            let (seen, hidden) = row.split_at_mut(if is_causal { block.keys.min(query + 1) } else { block.keys });
            hidden.fill(f32::NEG_INFINITY);
            match mask {
                Some(Mask { values, row_stride }) => {
                    let terms = &values[query * row_stride..][..seen.len()];
                    seen.iter_mut().zip(terms).for_each(|(score, term)| *score = *score * scale + term);
                }
                None => seen.iter_mut().for_each(|score| *score *= scale),
            }
            let (row, _) = S::as_mut_simd_f32s(row);
            let mut top = s.splat_f32s(f32::NEG_INFINITY);
            for &scores in &*row {
                top = s.max_f32s(top, scores);
            }
            // Whether or not the maximum shows a NaN, the total does.
            let top = Some(s.reduce_max_f32s(top)).filter(|&top| top != f32::NEG_INFINITY).unwrap_or(0.0);
            let mut total = s.splat_f32s(0.0);
            for scores in &mut *row {
                [*scores] = (one(s, *scores) - top).exp().vectors;
                total = s.add_f32s(total, *scores);
            }
            let total = s.reduce_sum_f32s(total);
            let factor = s.splat_f32s(if total == 0.0 && !nan_if_all_masked { 0.0 } else { total.recip() });
            for weights in row {
                *weights = s.mul_f32s(*weights, factor);
            }
        }
    }
}

/// Turns the gradients of a block's weights into those of its products.
struct SoftmaxGradient<'a> {
    scale: f32,
    block: &'a Block,
    weights: &'a mut [f32],
    gradients: &'a mut [f32],
}

impl WithSimd for SoftmaxGradient<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let SoftmaxGradient { scale, block, weights, gradients } = self;
        for (weights, gradients) in block.rows(weights).zip(block.rows(gradients)) {
            gradients[block.keys..].fill(0.0);
            let (weights, gradients) = (S::as_simd_f32s(weights).0, S::as_mut_simd_f32s(gradients).0);
            let mut mean = Wide::splat(s, 0.0);
            for (&weights, &gradients) in weights.iter().zip(&*gradients) {
                mean = one(s, weights).mul_add(one(s, gradients), mean);
            }
            let mean = s.reduce_sum_f32s(mean.vectors[0]);
            for (&weights, gradients) in weights.iter().zip(gradients) {
                [*gradients] = (one(s, weights) * (one(s, *gradients) - mean) * scale).vectors;
            }
        }
    }
}

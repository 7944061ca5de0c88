//! Scaled dot-product attention for one head of one sequence, and its gradient.
//!
//! Queries are processed in blocks, so the attention weights of only one block exist at a time, and
//! they stay in cache. The backward pass recomputes them.

pub mod paged;

use std::ops::Range;

use pulp::{Simd, WithSimd};

use crate::matmul::{self, Operand, ROW_MULTIPLE, RightOperand, Sink, matmul, packed_width};
use crate::vectors::Vectors;
use crate::{AlignedBytes, Isa, View};

/// The target size of the attention weights of a block, unless that leaves fewer than [`MIN_BLOCK_ROWS`].
const BLOCK_FLOATS: usize = 24 * 1024;
const MIN_BLOCK_ROWS: usize = 8 * ROW_MULTIPLE;

/// The operands of `softmax(scale · q·kᵀ + mask) · v`.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    /// The queries, one per row.
    pub q: View<'a>,
    /// The keys, one per row and as wide as the queries.
    pub k: View<'a>,
    /// The values, with a row for each key.
    pub v: View<'a>,
    /// Applied to the scaled scores.
    pub mask: Option<Mask<'a>>,
    /// The factor that `q·kᵀ` is multiplied by.
    pub scale: f32,
    /// Whether query `i` attends only to the keys up to `i`.
    pub is_causal: bool,
    /// What a query gives if its weights are not defined.
    pub undefined: Undefined,
}

/// What a query gives if its softmax is NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Undefined {
    /// Zeros if that is because all its scores are `-inf`, and otherwise NaN.
    #[default]
    ZerosIfAllMasked,
    /// NaN.
    Nan,
    /// Its weights are zeros, whatever the reason.
    Zeros,
}

/// An attention mask.
#[derive(Clone, Copy)]
pub struct Mask<'a> {
    /// What is added to the scaled scores.
    pub terms: &'a [f32],
    /// Laid out like the terms. Where it is zero, a term replaces the score.
    pub keeps: Option<&'a [u8]>,
    /// The length of a row, which has a column for each key and perhaps some more.
    pub width: usize,
    /// Which row each query has.
    pub rows: MaskRows<'a>,
}

/// The rows of a [`Mask`].
#[derive(Clone, Copy)]
pub enum MaskRows<'a> {
    /// All queries share one.
    Shared,
    /// Each query has its own.
    PerQuery,
    /// There are two. A query has the first for the keys below its limit, and the second for the rest.
    Split {
        /// One for each query.
        limits: &'a [i64],
    },
}

impl Mask<'_> {
    /// The two ranges into which a query's row divides `0..visible`, each with the offset of its row in the mask.
    #[inline(always)]
    fn pieces(self, query: usize, visible: usize) -> [(Range<usize>, usize); 2] {
        let (limit, offset) = match self.rows {
            MaskRows::Shared => (visible, 0),
            MaskRows::PerQuery => (visible, query * self.width),
            MaskRows::Split { limits } => (limits[query].clamp(0, visible as i64) as usize, 0),
        };
        [(0..limit, offset), (limit..visible, self.width)]
    }

    /// How many leading keys can have any weight for some queries.
    ///
    /// The keys beyond their limits can be left out if all of those are hidden, and each query sees a key that is not.
    fn keys_with_weight(self, queries: Range<usize>, keys: usize) -> usize {
        /// No real score makes up for a term that is this low, or for the gap between these two.
        const HIDDEN: f32 = -1e30;
        const SEEN: f32 = -1e20;

        let MaskRows::Split { limits } = self.rows else { return keys };
        let limits = limits[queries].iter().map(|&limit| limit.clamp(0, keys as i64) as usize);
        let (least, greatest) = (limits.clone().min().unwrap_or(0), limits.max().unwrap_or(keys));
        let (early, late) = (&self.terms[..least], &self.terms[self.width..][greatest..keys]);
        if early.iter().any(|&term| term > SEEN) && late.iter().all(|&term| term <= HIDDEN) { greatest } else { keys }
    }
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
    /// For paged attention: a block's queries and results, and a page of halves once it is widened.
    queries: AlignedBytes,
    results: AlignedBytes,
    widened: AlignedBytes,
}

/// A range of queries, and the number of keys that they can attend to.
///
/// Its attention weights are stored with each row padded to whole vectors.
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

fn row_major(view: View<'_>) -> Operand<'_> {
    Operand::new(view, false)
}

fn transposed(view: View<'_>) -> Operand<'_> {
    Operand::new(view, true)
}

impl Head<'_> {
    /// Splits the queries into one or more blocks, and returns them in reverse order.
    ///
    /// The first block returned covers all keys, even in causal attention. The backward pass can
    /// therefore overwrite `dk` and `dv` with that block and accumulate the others.
    fn blocks(self) -> impl Iterator<Item = Block> {
        let (queries, keys) = (self.q.rows, self.k.rows);
        let count = queries.div_ceil(MIN_BLOCK_ROWS.max(BLOCK_FLOATS / keys.max(1))).max(1);
        let height = queries.div_ceil(count).next_multiple_of(ROW_MULTIPLE);
        (0..count).rev().map(move |block| {
            let [start, end] = [block, block + 1].map(|edge| queries.min(edge * height));
            let keys = match self.mask {
                _ if block + 1 == count => keys,
                _ if self.is_causal => keys.min(end),
                mask => mask.map_or(keys, |mask| mask.keys_with_weight(start..end, keys)),
            };
            Block { queries: start..end, keys }
        })
    }

    /// Computes the attention weights of a block, with zeros in the padding of each row.
    fn compute_weights(self, isa: Isa, block: &Block, weights: &mut [f32], matmul_scratch: &mut matmul::Scratch) {
        let (q, k) = (self.q.rows(block.queries.clone()), self.k.rows(0..block.keys));
        matmul(
            isa,
            row_major(q),
            RightOperand::Unpacked(transposed(k)),
            Sink::Overwrite(block.view(weights)),
            matmul_scratch,
        );
        isa.dispatch(Softmax { head: self, block, scores: weights });
    }

    /// Writes the result to `y`, which has a row for each query.
    ///
    /// Several calls can share one head. Each then gives its `share` as fractions of the queries, and gets whole blocks.
    ///
    /// # Panics
    /// If the shapes disagree, or `y` is not writable.
    pub fn forward(
        self,
        isa: Isa,
        y: View<'_>,
        share: Range<f64>,
        scratch: &mut Scratch,
        matmul_scratch: &mut matmul::Scratch,
    ) {
        let is_own = |block: &Block| share.contains(&(block.queries.start as f64 / self.q.rows.max(1) as f64));
        for block in self.blocks().filter(is_own) {
            let weights = scratch.weights.floats(block.floats());
            self.compute_weights(isa, &block, weights, matmul_scratch);
            let (v, y) = (self.v.rows(0..block.keys), y.rows(block.queries.clone()));
            matmul(
                isa,
                row_major(block.view(weights)),
                RightOperand::Unpacked(row_major(v)),
                Sink::Overwrite(y),
                matmul_scratch,
            );
        }
    }

    /// Writes the gradients of `q`, `k` and `v`, given the gradient `dy` of the result.
    ///
    /// # Panics
    /// If the shapes disagree, or a gradient is not writable.
    pub fn backward(
        self,
        isa: Isa,
        dy: View<'_>,
        gradients: Gradients<'_>,
        scratch: &mut Scratch,
        matmul_scratch: &mut matmul::Scratch,
    ) {
        let Gradients { dq, dk, dv } = gradients;
        for (index, block) in self.blocks().enumerate() {
            let weights = scratch.weights.floats(block.floats());
            // This holds the gradient of the weights at first, and then that of `q·kᵀ`.
            let ds = scratch.gradients.floats(block.floats());
            self.compute_weights(isa, &block, weights, matmul_scratch);
            let [q, dy, dq] = [self.q, dy, dq].map(|view| view.rows(block.queries.clone()));
            let [k, v, dk, dv] = [self.k, self.v, dk, dv].map(|view| view.rows(0..block.keys));
            let mut multiply = |a: Operand<'_>, b: Operand<'_>, c: View<'_>, accumulate: bool| {
                matmul(
                    isa,
                    a,
                    RightOperand::Unpacked(b),
                    if accumulate { Sink::Accumulate(c) } else { Sink::Overwrite(c) },
                    matmul_scratch,
                );
            };
            multiply(row_major(dy), transposed(v), block.view(ds), false);
            isa.dispatch(SoftmaxGradient { head: self, block: &block, weights, gradients: ds });
            multiply(transposed(block.view(weights)), row_major(dy), dv, index > 0);
            multiply(transposed(block.view(ds)), row_major(q), dk, index > 0);
            multiply(row_major(block.view(ds)), row_major(k), dq, false);
        }
    }
}

#[inline(always)]
fn single<S: Simd>(s: S, vector: S::f32s) -> Vectors<S, 1> {
    Vectors { s, vectors: [vector] }
}

#[inline(always)]
fn zero_unless_kept(values: &mut [f32], keeps: &[u8]) {
    values.iter_mut().zip(keeps).for_each(|(value, &keep)| *value = if keep == 0 { 0.0 } else { *value });
}

/// Turns a block of `q·kᵀ` into attention weights in place: scales it, masks it and applies softmax.
struct Softmax<'a> {
    head: Head<'a>,
    block: &'a Block,
    scores: &'a mut [f32],
}

impl WithSimd for Softmax<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Softmax { head: Head { mask, scale, is_causal, undefined, .. }, block, scores } = self;
        for (query, row) in block.queries.clone().zip(block.rows(scores)) {
            let (visible, masked) = row.split_at_mut(if is_causal { block.keys.min(query + 1) } else { block.keys });
            masked.fill(f32::NEG_INFINITY);
            match mask {
                Some(mask) => {
                    for (keys, offset) in mask.pieces(query, visible.len()).into_iter().filter(|it| !it.0.is_empty()) {
                        let scores = &mut visible[keys.clone()];
                        if let Some(keeps) = mask.keeps {
                            zero_unless_kept(scores, &keeps[offset + keys.start..]);
                        }
                        let terms = &mask.terms[offset + keys.start..];
                        scores.iter_mut().zip(terms).for_each(|(score, term)| *score = *score * scale + term);
                    }
                }
                None => visible.iter_mut().for_each(|score| *score *= scale),
            }
            softmax_row(s, row, undefined);
        }
    }
}

/// Applies softmax to a row of whole vectors. Its bits do not depend on how many vectors of `-inf` begin or end it.
#[inline(always)]
fn softmax_row<S: Simd>(s: S, row: &mut [f32], undefined: Undefined) {
    let (row, _) = S::as_mut_simd_f32s(row);
    let mut max = s.splat_f32s(f32::NEG_INFINITY);
    for &scores in &*row {
        max = s.max_f32s(max, scores);
    }
    // The hardware's maximum may drop a NaN, but the NaN still reaches the total below.
    let max = Some(s.reduce_max_f32s(max)).filter(|&max| max != f32::NEG_INFINITY).unwrap_or(0.0);
    let mut total = s.splat_f32s(0.0);
    for scores in &mut *row {
        [*scores] = (single(s, *scores) - max).exp().vectors;
        total = s.add_f32s(total, *scores);
    }
    let total = s.reduce_sum_f32s(total);
    if total.is_nan() && undefined == Undefined::Zeros {
        return row.fill(s.splat_f32s(0.0));
    }
    let factor = s.splat_f32s(if total == 0.0 && undefined != Undefined::Nan { 0.0 } else { total.recip() });
    for weights in row {
        *weights = s.mul_f32s(*weights, factor);
    }
}

/// Turns the gradient of a block's attention weights into the gradient of `q·kᵀ`, in place.
struct SoftmaxGradient<'a> {
    head: Head<'a>,
    block: &'a Block,
    weights: &'a mut [f32],
    gradients: &'a mut [f32],
}

impl WithSimd for SoftmaxGradient<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let SoftmaxGradient { head: Head { mask, scale, .. }, block, weights, gradients } = self;
        for (query, (weights, row)) in block.queries.clone().zip(block.rows(weights).zip(block.rows(gradients))) {
            row[block.keys..].fill(0.0);
            let (weights, gradients) = (S::as_simd_f32s(weights).0, S::as_mut_simd_f32s(row).0);
            let mut mean = Vectors::splat(s, 0.0);
            for (&weights, &gradients) in weights.iter().zip(&*gradients) {
                mean = single(s, weights).mul_add(single(s, gradients), mean);
            }
            let mean = s.reduce_sum_f32s(mean.vectors[0]);
            for (&weights, gradients) in weights.iter().zip(gradients) {
                [*gradients] = (single(s, weights) * (single(s, *gradients) - mean) * scale).vectors;
            }
            if let Some(mask @ Mask { keeps: Some(keeps), .. }) = mask {
                for (keys, offset) in mask.pieces(query, block.keys).into_iter().filter(|it| !it.0.is_empty()) {
                    zero_unless_kept(&mut row[keys.clone()], &keeps[offset + keys.start..]);
                }
            }
        }
    }
}

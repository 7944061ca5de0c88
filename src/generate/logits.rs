//! Passes over one row of logits.
//!
//! A vocabulary has tens of thousands of tokens, and these run for each token that is generated. So the inner loops have
//! no branches and keep several partial results, which lets the compiler vectorise them.

use std::cmp::Ordering;

use crate::error::{Result, ensure};

/// How many partial results a reduction keeps.
const LANES: usize = 16;
/// How many elements a search tests at once, before it looks at any of them singly.
pub(super) const BLOCK: usize = 64;

/// A token, or a position in a row, with its logit or its weight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub(super) index: usize,
    pub(super) value: f32,
}

impl Candidate {
    /// Orders by falling value, and equal values by rising index.
    pub(super) fn best_first(&self, other: &Self) -> Ordering {
        other.value.total_cmp(&self.value).then(self.index.cmp(&other.index))
    }
}

fn reduce(values: &[f32], identity: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [identity; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], chunk[lane]);
        }
    }
    lanes.iter().chain(rest).fold(identity, |total, &value| combine(total, value))
}

/// Like `Iterator::any`, but without the early exit, which would keep the loop from being vectorised.
fn any(values: &[f32], test: impl Fn(f32) -> bool) -> bool {
    values.iter().fold(false, |found, &value| found | test(value))
}

/// The greatest logit. It is an error if the logits describe no distribution.
pub(super) fn greatest(logits: &[f32]) -> Result<f32> {
    ensure!(!any(logits, f32::is_nan), Nan, "the model has given a logit that is NaN");
    let greatest = reduce(logits, f32::NEG_INFINITY, |a, b| if a > b { a } else { b });
    ensure!(greatest != f32::INFINITY, Nan, "the model has given a logit that is infinite");
    ensure!(greatest != f32::NEG_INFINITY, Nan, "all logits are minus infinity, so no token is possible");
    Ok(greatest)
}

/// The values that are at least `floor`, in the order of their indices.
pub(super) fn at_least(values: &[f32], floor: f32) -> impl Iterator<Item = Candidate> {
    let blocks = values.chunks(BLOCK).enumerate().filter(move |(_, block)| any(block, |value| value >= floor));
    let candidates = blocks.flat_map(|(number, block)| {
        block.iter().zip(number * BLOCK..).map(|(&value, index)| Candidate { index, value })
    });
    candidates.filter(move |candidate| candidate.value >= floor)
}

/// Fills `best` with the `count` greatest values, in no order. Minus infinity is never among them.
pub(super) fn select_best(values: &[f32], count: usize, best: &mut Vec<Candidate>) {
    best.clear();
    // A value must be above this to be among the best. Once it has risen, most blocks have no such value.
    let mut floor = f32::NEG_INFINITY;
    for (number, block) in values.chunks(BLOCK).enumerate() {
        if !any(block, |value| value > floor) {
            continue;
        }
        let candidates = block.iter().zip(number * BLOCK..).map(|(&value, index)| Candidate { index, value });
        best.extend(candidates.filter(|candidate| candidate.value > floor));
        if best.len() / 2 >= count {
            floor = best.select_nth_unstable_by(count - 1, Candidate::best_first).1.value;
            best.truncate(count);
        }
    }
    if best.len() > count {
        best.select_nth_unstable_by(count - 1, Candidate::best_first);
        best.truncate(count);
    }
}

/// The sum, in an order that depends only on the length.
pub(super) fn sum(values: &[f32]) -> f64 {
    values.chunks(BLOCK).map(|block| f64::from(reduce(block, 0.0, |a, b| a + b))).sum()
}

/// Fills `weights` with `exp((logit - greatest) * scale)`, which is softmax without its division.
pub(super) fn exponentiate(logits: impl Iterator<Item = f32>, greatest: f32, scale: f32, weights: &mut Vec<f32>) {
    weights.clear();
    weights.extend(logits.map(|logit| exp((logit - greatest) * scale)));
}

/// `e^x` for an `x` that is not positive, and zero where that would be subnormal.
///
/// Unlike `f32::exp`, it can be vectorised, and has the same bits on every platform.
#[inline]
fn exp(x: f32) -> f32 {
    const LEAST: f32 = -87.0;
    /// Adding this rounds a small float to an integer, which is then in the low bits of the sum.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// `ln 2` in two parts. The first has so few bits that its product with the exponent is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    // x = n ln 2 + r, so e^x = 2^n e^r, and r is small enough for seven terms of the Taylor series.
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = x - n * LN_2[0] - n * LN_2[1];
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    if x < LEAST { 0.0 } else { series * power }
}

/// Makes each token of `seen` less likely, once however often it occurs. `penalised` becomes `scores` with that change.
pub(super) fn penalise<'t>(
    scores: &[f32],
    seen: impl Iterator<Item = &'t u32>,
    penalty: f32,
    penalised: &mut Vec<f32>,
) {
    penalised.clear();
    penalised.extend_from_slice(scores);
    for &token in seen {
        // A prompt may have tokens that the model never predicts, such as one that starts a text.
        if let Some(&score) = scores.get(token as usize) {
            penalised[token as usize] = if score < 0.0 { score * penalty } else { score / penalty };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_range() {
        for step in 0..=87_000 {
            let x = step as f32 * -0.001;
            let error = f64::from(exp(x.max(-87.0))) / f64::from(x.max(-87.0)).exp() - 1.0;
            assert!(error.abs() < 4e-7, "{x}: {error}");
        }
        assert_eq!([0.0, -88.0, -1e30, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
    }
}

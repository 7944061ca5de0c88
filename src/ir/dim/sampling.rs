//! The values that sizes take in a fixed sample of runs.
//!
//! Algebra cannot tell that `min(n, 512)` is 1 exactly when `n` is, but trying values suggests it. A sample proves
//! nothing, so it may only choose between forms that a run checks: a bad guess then costs a refusal, never a wrong result.

use super::{Atom, Dim};

const RUNS: u64 = 512;
/// The number of bits of a symbol's value in each run, in turn. Special cases lie at small sizes.
const BITS: [u64; 8] = [1, 2, 3, 4, 6, 8, 12, 16];
/// Values of at most this many bits are small.
const SMALL_BITS: u64 = 6;

/// The values of some sizes in one run of the sample.
pub(crate) struct Sample<const N: usize> {
    pub(crate) values: [usize; N],
    /// Whether all symbols are small.
    pub(crate) is_small: bool,
}

/// Evaluates the lengths of some axes in each run of the sample in which none is negative.
pub(crate) fn sample_values<const N: usize>(dims: [&Dim; N]) -> impl Iterator<Item = Sample<N>> {
    let mut symbols: Vec<Atom> = Vec::new();
    (0..RUNS).filter_map(move |run| {
        let bits = BITS[run as usize % BITS.len()];
        let mut value_of = |atom: &Atom| {
            let place = symbols.iter().position(|known| known == atom).unwrap_or_else(|| {
                symbols.push(atom.clone());
                symbols.len() - 1
            });
            (scramble(run + RUNS * place as u64) >> (64 - bits)) as usize
        };
        let mut values = [0; N];
        for (value, dim) in values.iter_mut().zip(dims) {
            *value = dim.evaluate_signed(&mut value_of).try_into().ok()?;
        }
        Some(Sample { values, is_small: bits <= SMALL_BITS })
    })
}

/// A multiplicative hash, whose high bits are well mixed.
fn scramble(number: u64) -> u64 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

    let spread = number.wrapping_mul(GOLDEN);
    (spread ^ (spread >> 32)).wrapping_mul(GOLDEN)
}

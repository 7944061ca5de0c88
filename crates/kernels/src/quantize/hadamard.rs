//! The randomised Hadamard transform, which spreads the outliers of a row over its other elements.
//!
//! It is orthonormal, so rotating both operands of a matmul along their depth leaves the product unchanged. A row is
//! padded to whole blocks and cut into *runs*: as many of 512 elements as fit, and then at most one of each smaller power
//! of two. Each run is multiplied by fixed random signs, and then by Sylvester's Hadamard matrix. Without the signs, the
//! mean of a row would itself become an outlier.
//!
//! Every instruction set does the same additions, and so gives the same bits.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use super::BLOCK;
use crate::Isa;

pub(super) const MAX_RUN: usize = 512;

/// For a run of each length `len`, from `len - BLOCK` on: its signs over the square root of its length. The signs are the
/// top bits of a linear congruential generator.
static FACTORS: [f32; 2 * MAX_RUN - BLOCK] = {
    let mut factors = [0.0; 2 * MAX_RUN - BLOCK];
    let (mut state, mut at) = (0u64, BLOCK);
    while at < 2 * MAX_RUN {
        let rounds = at.ilog2();
        let norm = if rounds % 2 == 0 { 1.0 } else { FRAC_1_SQRT_2 } / (1 << (rounds / 2)) as f32;
        if at.is_power_of_two() {
            state = 0;
        }
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        factors[at - BLOCK] = if state >> 63 == 1 { -norm } else { norm };
        at += 1;
    }
    factors
};
static ONES: [f32; MAX_RUN] = [1.0; MAX_RUN];

fn factors_of(run: &[f32]) -> &'static [f32] {
    &FACTORS[run.len() - BLOCK..][..run.len()]
}

/// The runs of a row whose length is a multiple of [`BLOCK`].
pub(super) fn runs(len: usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end;
        end += MAX_RUN.min(1 << (len - start).checked_ilog2()?);
        Some(start..end)
    })
}

/// Writes the rotation of `row` to `out`, which is as long as the padded row.
pub(super) fn rotate(isa: Isa, row: &[f32], out: &mut [f32]) {
    assert_eq!(out.len(), row.len().next_multiple_of(BLOCK), "the result has the wrong length");
    for run in runs(out.len()) {
        let out = &mut out[run.clone()];
        let source = row.get(run.clone());
        if source.is_none() {
            let (own, padding) = out.split_at_mut(row.len() - run.start);
            own.copy_from_slice(&row[run.start..]);
            padding.fill(0.0);
        }
        transform(isa, source, factors_of(out), out);
    }
}

/// Undoes the rotation of one run.
pub(super) fn unrotate_run(isa: Isa, run: &mut [f32]) {
    let factors = factors_of(run);
    transform(isa, None, &ONES, run);
    run.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
}

/// Multiplies a run by `factors` and by the Hadamard matrix. Without a `source`, it works in place.
fn transform(isa: Isa, source: Option<&[f32]>, factors: &[f32], out: &mut [f32]) {
    let len = out.len();
    assert!(len.is_power_of_two() && (BLOCK..=MAX_RUN).contains(&len) && source.is_none_or(|it| it.len() == len));
    let factors = &factors[..len];
    #[cfg(target_arch = "x86_64")]
    if isa.lanes() >= 8 {
        let to = out.as_mut_ptr();
        // SAFETY: vectors of this width imply AVX2 and FMA, and the assertion covers the memory.
        return unsafe { avx2::transform(source.map_or(to, <[f32]>::as_ptr), factors.as_ptr(), to, len) };
    }
    let _ = isa;
    if let Some(source) = source {
        out.copy_from_slice(source);
    }
    for (four, factors) in out.as_chunks_mut::<4>().0.iter_mut().zip(factors.as_chunks::<4>().0) {
        let [a, b, c, d] = std::array::from_fn(|at| four[at] * factors[at]);
        *four = [(a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)];
    }
    for distance in (2..len.ilog2()).map(|round| 1 << round) {
        for (low, high) in out.chunks_exact_mut(2 * distance).map(|pair| pair.split_at_mut(distance)) {
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use crate::simd::unroll;

    const LANES: usize = 8;
    /// The elements that the first pass keeps in registers.
    const CHUNK: usize = 8 * LANES;

    /// # Safety
    /// The CPU must have the features. `len` must be the length of a run, with as many floats readable at `from` and
    /// `factors`, and writable at `to`, which may be `from`.
    #[target_feature(enable = "avx2,fma")]
    pub(super) unsafe fn transform(from: *const f32, factors: *const f32, to: *mut f32, len: usize) {
        // SAFETY: each pass stays within the run.
        unsafe {
            if len < CHUNK {
                return first_pass::<4>(from, factors, to);
            }
            for at in (0..len).step_by(CHUNK) {
                first_pass::<8>(from.add(at), factors.add(at), to.add(at));
            }
            match len / CHUNK {
                2 => second_pass::<2>(to),
                4 => second_pass::<4>(to),
                8 => second_pass::<8>(to),
                _ => {}
            }
        }
    }

    /// Transforms `N` vectors.
    #[inline(always)]
    unsafe fn first_pass<const N: usize>(from: *const f32, factors: *const f32, to: *mut f32) {
        // SAFETY: the caller has the features, and guarantees `N` vectors at each address.
        unsafe {
            let mut vectors = [_mm256_setzero_ps(); N];
            unroll!(I < N <= 8, {
                vectors[I] = _mm256_mul_ps(_mm256_loadu_ps(from.add(I * LANES)), _mm256_loadu_ps(factors.add(I * LANES)));
            });
            // Each round within a vector adds a lane's partner to the lane itself, or to its negation.
            macro_rules! round {
                ($signs:expr, |$x:ident| $partners:expr) => {
                    unroll!(I < N <= 8, {
                        let $x = vectors[I];
                        vectors[I] = _mm256_fmadd_ps($x, bytemuck::cast::<[f32; LANES], _>($signs), $partners);
                    })
                };
            }
            round!([1.0, -1.0, 1.0, -1.0, 1.0, -1.0, 1.0, -1.0], |x| _mm256_permute_ps::<0b10_11_00_01>(x));
            round!([1.0, 1.0, -1.0, -1.0, 1.0, 1.0, -1.0, -1.0], |x| _mm256_permute_ps::<0b01_00_11_10>(x));
            round!([1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, -1.0], |x| _mm256_permute2f128_ps::<1>(x, x));
            butterflies(&mut vectors);
            unroll!(I < N <= 8, { _mm256_storeu_ps(to.add(I * LANES), vectors[I]) });
        }
    }

    /// Combines `N` chunks that have each been transformed.
    #[inline(always)]
    unsafe fn second_pass<const N: usize>(run: *mut f32) {
        for at in (0..CHUNK).step_by(LANES) {
            // SAFETY: the caller has the features, and guarantees `N` chunks.
            unsafe {
                let mut vectors = [_mm256_setzero_ps(); N];
                unroll!(I < N <= 8, { vectors[I] = _mm256_loadu_ps(run.add(I * CHUNK + at)) });
                butterflies(&mut vectors);
                unroll!(I < N <= 8, { _mm256_storeu_ps(run.add(I * CHUNK + at), vectors[I]) });
            }
        }
    }

    #[inline(always)]
    unsafe fn butterflies<const N: usize>(vectors: &mut [__m256; N]) {
        macro_rules! rounds {
            ($($distance:literal),+) => {$(
                unroll!(I < N <= 8, {
                    if const { I & $distance != 0 } {
                        let (a, b) = (vectors[I & !$distance], vectors[I]);
                        // SAFETY: the caller has the features.
                        (vectors[I & !$distance], vectors[I]) = unsafe { (_mm256_add_ps(a, b), _mm256_sub_ps(a, b)) };
                    }
                });
            )+};
        }
        rounds!(1, 2, 4);
    }
}

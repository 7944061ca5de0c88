//! Elementary functions on vectors, to a relative error of about 3e-7.
//!
//! NaN gives NaN and infinities give their limits. The polynomials interpolate their functions at
//! Chebyshev nodes.

use pulp::Simd;

use crate::lanes::Lanes;

/// Adding this rounds a small float to an integer, which lands in the low mantissa bits.
const ROUNDER: f32 = 12_582_912.0;
/// ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
const MANTISSA_BITS: u32 = 23;

/// The larger of `a` and `b`, or NaN if either is.
#[inline(always)]
pub(crate) fn max<S: Simd>(s: S, a: S::f32s, b: S::f32s) -> S::f32s {
    let larger = s.select_f32s(s.greater_than_f32s(a, b), a, b);
    s.select_f32s(s.equal_f32s(a, a), larger, a)
}

/// The smaller of `a` and `b`, or NaN if either is.
#[inline(always)]
pub(crate) fn min<S: Simd>(s: S, a: S::f32s, b: S::f32s) -> S::f32s {
    let smaller = s.select_f32s(s.less_than_f32s(a, b), a, b);
    s.select_f32s(s.equal_f32s(a, a), smaller, a)
}

/// Raises `x` to `limit`, keeping NaN.
#[inline(always)]
pub(crate) fn at_least<S: Simd>(s: S, x: S::f32s, limit: f32) -> S::f32s {
    let limit = s.splat_f32s(limit);
    s.select_f32s(s.greater_than_f32s(limit, x), limit, x)
}

/// Lowers `x` to `limit`, keeping NaN.
#[inline(always)]
fn at_most<S: Simd>(s: S, x: S::f32s, limit: f32) -> S::f32s {
    let limit = s.splat_f32s(limit);
    s.select_f32s(s.less_than_f32s(limit, x), limit, x)
}

/// Evaluates a polynomial whose coefficients run from the highest power down.
#[inline(always)]
fn horner<S: Simd, const N: usize>(s: S, x: S::f32s, coefficients: [f32; N]) -> S::f32s {
    let mut sum = s.splat_f32s(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = s.fma(sum, x, s.splat_f32s(coefficient));
    }
    sum
}

/// Finds the integer `n` and the small `p` with `exp(x) = 2ⁿ·(1 + p)`.
#[inline(always)]
fn reduce_exp<S: Simd>(s: S, x: S::f32s) -> (S::f32s, S::f32s) {
    let rounder = s.splat_f32s(ROUNDER);
    let n = s.sub_f32s(s.fma(x, s.splat_f32s(std::f32::consts::LOG2_E), rounder), rounder);
    let r = s.fma(n, s.splat_f32s(-LN_2[1]), s.fma(n, s.splat_f32s(-LN_2[0]), x));
    let q = horner(s, r, [0.001_392_618_2, 0.008_363_178, 0.041_666_556, 0.166_665_76, 0.5]);
    (n, s.fma(s.mul_f32s(r, r), q, r))
}

/// `2ⁿ` for an integer `n` from -126 to 127, and infinity for 128.
#[inline(always)]
fn power_of_two<S: Simd>(s: S, n: S::f32s) -> S::f32s {
    let biased = s.transmute_u32s_f32s(s.add_f32s(n, s.splat_f32s(ROUNDER + 127.0)));
    s.transmute_f32s_u32s(s.wrapping_dyn_shl_u32s(biased, s.splat_u32s(MANTISSA_BITS)))
}

#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::f32s) -> S::f32s {
    let (n, p) = reduce_exp(s, at_most(s, at_least(s, x, -105.0), 90.0));
    // Two factors, so that overflow and underflow happen where they should.
    let rounder = s.splat_f32s(ROUNDER);
    let half = s.sub_f32s(s.fma(n, s.splat_f32s(0.5), rounder), rounder);
    let first = power_of_two(s, half);
    s.mul_f32s(s.fma(p, first, first), power_of_two(s, s.sub_f32s(n, half)))
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(s: S, x: S::f32s) -> S::f32s {
    let one = s.splat_f32s(1.0);
    let (n, p) = reduce_exp(s, at_most(s, at_least(s, s.neg_f32s(x), -30.0), 89.0));
    s.div_f32s(one, s.fma(s.add_f32s(p, one), power_of_two(s, n), one))
}

/// `e / (e + 2)` with `e = exp(2|x|) - 1`, which stays accurate near zero.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(s: S, x: S::f32s) -> S::f32s {
    let size = at_most(s, s.abs_f32s(x), 10.0);
    let (n, p) = reduce_exp(s, s.add_f32s(size, size));
    let scale = power_of_two(s, n);
    let e = s.fma(p, scale, s.sub_f32s(scale, s.splat_f32s(1.0)));
    let magnitude = s.div_f32s(e, s.add_f32s(e, s.splat_f32s(2.0)));
    s.or_f32s(magnitude, s.and_f32s(x, s.splat_f32s(-0.0)))
}

/// The natural logarithm. Denormals count as zero.
#[inline(always)]
pub(crate) fn log<S: Simd>(s: S, x: S::f32s) -> S::f32s {
    // x = 2ⁿ·m with m in [√½, √2); the shift moves the binade's edge from 1 to √½.
    let low = std::f32::consts::FRAC_1_SQRT_2.to_bits();
    let shifted = s.add_u32s(s.transmute_u32s_f32s(x), s.splat_u32s(1f32.to_bits() - low));
    let biased = s.wrapping_dyn_shr_u32s(shifted, s.splat_u32s(MANTISSA_BITS));
    let rounded = s.transmute_f32s_u32s(s.or_u32s(biased, s.splat_u32s(ROUNDER.to_bits())));
    let n = s.sub_f32s(rounded, s.splat_f32s(ROUNDER + 127.0));
    let fraction = s.and_u32s(shifted, s.splat_u32s((1 << MANTISSA_BITS) - 1));
    let m = s.transmute_f32s_u32s(s.add_u32s(fraction, s.splat_u32s(low)));

    // ln m = 2·atanh(t)
    let one = s.splat_f32s(1.0);
    let t = s.div_f32s(s.sub_f32s(m, one), s.add_f32s(m, one));
    let series = horner(s, s.mul_f32s(t, t), [0.295_800_45, 0.399_887_77, 0.666_666_87, 2.0]);
    let small = s.fma(t, series, s.mul_f32s(n, s.splat_f32s(LN_2[1])));
    let y = s.fma(n, s.splat_f32s(LN_2[0]), small);

    let tiny = s.less_than_f32s(x, s.splat_f32s(f32::MIN_POSITIVE));
    let y = s.select_f32s(tiny, s.splat_f32s(f32::NEG_INFINITY), y);
    let y = s.select_f32s(s.less_than_f32s(x, s.splat_f32s(0.0)), s.splat_f32s(f32::NAN), y);
    s.select_f32s(s.less_than_f32s(x, s.splat_f32s(f32::INFINITY)), y, x)
}

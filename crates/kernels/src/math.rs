//! Elementary functions on vectors, to a relative error of about 3e-7.
//!
//! NaN gives NaN and infinities give their limits. The polynomials interpolate their functions at
//! Chebyshev nodes, unless they say otherwise.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use pulp::Simd;

use crate::simd::unroll;
use crate::vectors::Vectors;

/// Adding 1.5·2²³ to a small float rounds it to an integer and leaves that integer in the low bits
/// of the mantissa. The extra 127 is the exponent bias, so a shift turns the result into a power of two.
const ROUNDER: f32 = 12_582_912.0 + 127.0;
/// ln 2 is split in two parts. The high part has so few bits that multiplying it by an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = -2.121_944_4e-4;
const MANTISSA_BITS: u32 = 23;

impl<S: Simd, const N: usize> Vectors<S, N> {
    /// Evaluates a polynomial whose coefficients run from the highest power down.
    #[inline(always)]
    fn horner<const TERMS: usize>(self, coefficients: [f32; TERMS]) -> Self {
        let mut sum = self.constant(coefficients[0]);
        unroll!(I < TERMS <= 8, {
            if const { I != 0 } {
                sum = sum.mul_add(self, self.constant(coefficients[I]));
            }
        });
        sum
    }

    /// Finds the integer `n` and the small `p` with `exp(x) = 2ⁿ·(1 + p)`. Returns `(n + ROUNDER, p)`.
    #[inline(always)]
    fn exp_range_reduce(self) -> (Self, Self) {
        let rounded = self.mul_add(self.constant(LOG2_E), self.constant(ROUNDER));
        let n = rounded - ROUNDER;
        let r = n.mul_add(n.constant(-LN_2_LOW), n.mul_add(n.constant(-LN_2_HIGH), self));
        (rounded, r * r.horner([0.001_392_618_2, 0.008_363_178, 0.041_666_556, 0.166_665_76, 0.5, 1.0]))
    }

    /// `2ⁿ` from `n + ROUNDER`, for an integer `n` from -126 to 127; infinity for 128.
    #[inline(always)]
    fn power_of_two(self) -> Self {
        self.shift_left(MANTISSA_BITS)
    }

    #[inline(always)]
    pub(crate) fn exp(self) -> Self {
        let (rounded, p) = self.clamp_min(-105.0).clamp_max(90.0).exp_range_reduce();
        // 2ⁿ is applied as two factors, since it may be out of range when the result is not.
        let half = (rounded - ROUNDER).mul_add(self.constant(0.5), self.constant(ROUNDER));
        let first = half.power_of_two();
        p.mul_add(first, first) * (rounded - (half - ROUNDER)).power_of_two()
    }

    #[inline(always)]
    pub(crate) fn sigmoid(self) -> Self {
        let (rounded, p) = (-self).clamp_min(-30.0).clamp_max(89.0).exp_range_reduce();
        let one = self.constant(1.0);
        one / (p + one).mul_add(rounded.power_of_two(), one)
    }

    /// `exp(x) - 1`, accurate near zero, for `x` from -80 to 80.
    #[inline(always)]
    fn exp_m1_in_range(self) -> Self {
        let (rounded, p) = self.exp_range_reduce();
        let scale = rounded.power_of_two();
        p.mul_add(scale, scale - 1.0)
    }

    #[inline(always)]
    pub(crate) fn exp_m1(self) -> Self {
        self.select_lt(self.constant(20.0), self.clamp_min(-20.0).exp_m1_in_range(), self.exp())
    }

    /// `e / (e + 2)` with `e = exp(2|x|) - 1`.
    #[inline(always)]
    pub(crate) fn tanh(self) -> Self {
        let size = self.abs().clamp_max(10.0);
        let e = (size + size).exp_m1_in_range();
        (e / (e + 2.0)).with_sign_of(self)
    }

    /// `1 - exp(|x|·q(|x|))`, where `q` is a minimax fit that weights the error of the result.
    #[inline(always)]
    pub(crate) fn erf(self) -> Self {
        const Q: [f32; 8] = [
            -4.070_808_4e-5,
            3.810_018_2e-4,
            -1.251_75e-3,
            -2.057_111_6e-4,
            0.019_321_712,
            -0.102_814_406,
            -0.636_616_47,
            -FRAC_2_SQRT_PI,
        ];
        let size = self.abs().clamp_max(4.0);
        (size * size.horner(Q)).exp_m1_in_range().abs().with_sign_of(self)
    }

    /// `ln(1 + x)`, with a first-order correction for the rounding error of `1 + x`.
    #[inline(always)]
    pub(crate) fn ln_1p(self) -> Self {
        let sum = self + 1.0;
        sum.log() + self.abs().select_lt(self.constant(1.0), (self - (sum - 1.0)) / sum, self.constant(0.0))
    }

    /// The natural logarithm. Denormals count as zero.
    #[inline(always)]
    pub(crate) fn log(self) -> Self {
        // x = 2ⁿ·m with m in [√½, √2); the offset makes the exponent change at √½ instead of at 1.
        let low = FRAC_1_SQRT_2.to_bits();
        let shifted = self.add_bits(1f32.to_bits() - low);
        let n = shifted.shift_right(MANTISSA_BITS).or_bits((ROUNDER - 127.0).to_bits()) - ROUNDER;
        let m = shifted.and_bits((1 << MANTISSA_BITS) - 1).add_bits(low);

        // ln m = 2·atanh(t)
        let t = (m - 1.0) / (m + 1.0);
        let series = (t * t).horner([0.295_800_45, 0.399_887_77, 0.666_666_87, 2.0]);
        let y = n.mul_add(n.constant(LN_2_HIGH), t.mul_add(series, n * LN_2_LOW));

        let y = self.select_lt(y.constant(f32::MIN_POSITIVE), y.constant(f32::NEG_INFINITY), y);
        let y = self.select_lt(y.constant(0.0), y.constant(f32::NAN), y);
        self.select_lt(y.constant(f32::INFINITY), y, self)
    }
}

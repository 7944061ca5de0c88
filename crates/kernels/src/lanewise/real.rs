//! Elementary functions of one `f32` or `f64`, written without branches so that a loop over them is vectorised.
//!
//! They need a fused multiply-add, and are within a few units in the last place. Each gives NaN for the unusual
//! arguments that it does not handle, and the caller then asks the scalar library.
//!
//! The polynomials interpolate their functions at Chebyshev nodes. Their coefficients run from the highest power down.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, PI, SQRT_2};
use std::ops::{Add, Div, Mul, Neg, Sub};

/// A float, with the constants that suit its precision.
pub(super) trait Real:
    'static
    + Copy
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    const MIN_POSITIVE: Self;
    /// Adding this to a small number rounds it to an integer, and leaves that in the low bits of the mantissa with
    /// the exponent bias added.
    const ROUNDER: Self;
    /// The exponentials of numbers beyond this size overflow or underflow.
    const EXP_LIMIT: Self;
    /// The size up to which an angle can be reduced accurately.
    const ANGLE_LIMIT: Self;
    /// Sums that are ln 2 and π/2 to more than the type's precision.
    const LN_2_PARTS: [Self; 2];
    const HALF_PI_PARTS: [Self; 3];
    /// `(exp r - 1 - r) / r²` in terms of `r`, for `|r| ≤ ln 2 / 2`.
    const EXP: &[Self];
    /// `(2·atanh t - 2t) / t³` in terms of `t²`, for `|t| ≤ 3 - 2√2`.
    const LOG: &[Self];
    /// `(sin r - r) / r³` and `(cos r - 1) / r²` in terms of `r²`, for `|r|` up to a little over π/4.
    const SIN: &[Self];
    const COS: &[Self];
    /// `(atan t - t) / t³` in terms of `t²`, for `|t| ≤ √2 - 1`.
    const ATAN: &[Self];

    fn of(value: f64) -> Self;
    fn fma(self, factor: Self, addend: Self) -> Self;
    fn magnitude(self) -> Self;
    fn root(self) -> Self;
    fn with_sign_of(self, other: Self) -> Self;
    /// `2ⁿ` from `n + ROUNDER`, for an integer `n` in the range of normal exponents.
    fn power_of_two(self) -> Self;
    /// Whether a bit of the integer `n` is set, from `n + ROUNDER`.
    fn has_bit(self, bit: u32) -> bool;
    /// The integer `n` and the `m` in `[√½, √2)` whose `2ⁿ·m` is this positive normal number.
    fn exponent_and_mantissa(self) -> (Self, Self);
}

macro_rules! real {
    ($float:ident, $bits:ty, { $($constants:item)+ }) => {
        impl Real for $float {
            const MIN_POSITIVE: Self = $float::MIN_POSITIVE;
            const ROUNDER: Self = ((3 << (Self::MANTISSA_DIGITS - 2)) + Self::MAX_EXP as u64 - 1) as Self;
            $($constants)+

            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn fma(self, factor: Self, addend: Self) -> Self {
                self.mul_add(factor, addend)
            }

            #[inline(always)]
            fn magnitude(self) -> Self {
                self.abs()
            }

            #[inline(always)]
            fn root(self) -> Self {
                self.sqrt()
            }

            #[inline(always)]
            fn with_sign_of(self, other: Self) -> Self {
                self.copysign(other)
            }

            #[inline(always)]
            fn power_of_two(self) -> Self {
                Self::from_bits(self.to_bits() << (Self::MANTISSA_DIGITS - 1))
            }

            #[inline(always)]
            fn has_bit(self, bit: u32) -> bool {
                self.to_bits().wrapping_sub(Self::ROUNDER.to_bits()) & (1 << bit) != 0
            }

            #[inline(always)]
            fn exponent_and_mantissa(self) -> (Self, Self) {
                const SHIFT: u32 = $float::MANTISSA_DIGITS - 1;
                // This offset makes the exponent change at √½ instead of at 1.
                let low: $bits = Self::of(FRAC_1_SQRT_2).to_bits();
                let shifted = self.to_bits().wrapping_add(Self::of(1.0).to_bits() - low);
                let unbiased = Self::ROUNDER - (Self::MAX_EXP - 1) as Self;
                let exponent = Self::from_bits(shifted >> SHIFT | unbiased.to_bits()) - Self::ROUNDER;
                (exponent, Self::from_bits((shifted & ((1 << SHIFT) - 1)).wrapping_add(low)))
            }
        }
    };
}

real!(f32, u32, {
    const EXP_LIMIT: f32 = 105.0;
    const ANGLE_LIMIT: f32 = 2e5;
    const LN_2_PARTS: [f32; 2] = [LN_2 as f32, -1.904_654_2e-9];
    const HALF_PI_PARTS: [f32; 3] = [FRAC_PI_2 as f32, -4.371_139e-8, -1.715_124_5e-15];
    const EXP: &[f32] = &[0.001_392_637_6, 0.008_363_333_5, 0.041_666_552, 0.166_665_76, 0.5];
    const LOG: &[f32] = &[0.295_804, 0.399_887_7, 0.666_666_87];
    const SIN: &[f32] = &[-1.957_028_6e-4, 0.008_332_664, -0.166_666_64];
    const COS: &[f32] = &[2.444_032e-5, -0.001_388_740_1, 0.041_666_646, -0.5];
    const ATAN: &[f32] = &[-0.064_518_414, 0.107_437_05, -0.142_639_53, 0.199_995_4, -0.333_333_3];
});

real!(f64, u64, {
    const EXP_LIMIT: f64 = 750.0;
    const ANGLE_LIMIT: f64 = 1e12;
    const LN_2_PARTS: [f64; 2] = [LN_2, 2.3190468138462996e-17];
    const HALF_PI_PARTS: [f64; 3] = [FRAC_PI_2, 6.123233995736766e-17, -1.4973849048591698e-33];
    const EXP: &[f64] = &[
        2.091488256348507e-09,
        2.5105490906986696e-08,
        2.7557273171941026e-07,
        2.7557254740405416e-06,
        2.4801587325920163e-05,
        0.00019841269875342141,
        0.0013888888888883642,
        0.008333333333325985,
        0.04166666666666667,
        0.1666666666666667,
        0.5,
    ];
    const LOG: &[f64] = &[
        0.1461703754879165,
        0.1533167403016786,
        0.18182890556695602,
        0.2222221111514416,
        0.2857142862609589,
        0.3999999999989924,
        0.666666666666667,
    ];
    const SIN: &[f64] = &[
        -7.582484699028373e-13,
        1.6058457659934204e-10,
        -2.505210574933618e-08,
        2.7557319217898644e-06,
        -0.00019841269841263146,
        0.00833333333333333,
        -0.16666666666666666,
    ];
    const COS: &[f64] = &[
        -1.136084422814688e-11,
        2.0875761124461313e-09,
        -2.755731474581085e-07,
        2.480158729124681e-05,
        -0.0013888888888877516,
        0.04166666666666662,
        -0.5,
    ];
    const ATAN: &[f64] = &[
        -0.01917627151752634,
        0.0392311556198723,
        -0.050854323376990765,
        0.05858145587628202,
        -0.06664511064599371,
        0.07692183163650894,
        -0.09090904576954117,
        0.11111111015227572,
        -0.14285714284666184,
        0.19999999999995519,
        -0.3333333333333333,
    ];
});

#[inline(always)]
fn polynomial<T: Real>(x: T, coefficients: &[T]) -> T {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = sum.fma(x, coefficient);
    }
    sum
}

/// Both values are computed, so this needs no branch.
#[inline(always)]
fn choose<T>(condition: bool, yes: T, no: T) -> T {
    std::hint::select_unpredictable(condition, yes, no)
}

#[inline(always)]
fn nan_unless<T: Real>(is_handled: bool, y: T) -> T {
    choose(is_handled, y, T::of(f64::NAN))
}

/// Clamps to `-limit..=limit`, and keeps NaN.
#[inline(always)]
fn limited<T: Real>(x: T, limit: T) -> T {
    let x = choose(x > limit, limit, x);
    choose(x < -limit, -limit, x)
}

/// Finds the integer `n` and the small `p` with `exp(x) = 2ⁿ·(1 + p)`. Returns `(n + ROUNDER, p)`.
#[inline(always)]
fn reduce_exponent<T: Real>(x: T) -> (T, T) {
    let rounded = x.fma(T::of(LOG2_E), T::ROUNDER);
    let n = rounded - T::ROUNDER;
    let r = n.fma(-T::LN_2_PARTS[1], n.fma(-T::LN_2_PARTS[0], x));
    (rounded, (r * r).fma(polynomial(r, T::EXP), r))
}

#[inline(always)]
pub(super) fn exp<T: Real>(x: T) -> T {
    let (rounded, p) = reduce_exponent(limited(x, T::EXP_LIMIT));
    scaled(rounded, p)
}

/// `2ⁿ·(1 + p)` from `n + ROUNDER`. The power is applied as two factors, since it may be out of range when the result
/// is not.
#[inline(always)]
fn scaled<T: Real>(rounded: T, p: T) -> T {
    let half = (rounded - T::ROUNDER).fma(T::of(0.5), T::ROUNDER);
    let first = half.power_of_two();
    p.fma(first, first) * (rounded - (half - T::ROUNDER)).power_of_two()
}

/// `exp(x) - 1`, for `x` from -80 to 80.
#[inline(always)]
fn exp_m1_in_range<T: Real>(x: T) -> T {
    let (rounded, p) = reduce_exponent(x);
    let scale = rounded.power_of_two();
    p.fma(scale, scale - T::of(1.0))
}

#[inline(always)]
pub(super) fn exp_m1<T: Real>(x: T) -> T {
    nan_unless(x < T::of(80.0), exp_m1_in_range(limited(x, T::of(80.0))).with_sign_of(x))
}

#[inline(always)]
pub(super) fn sigmoid<T: Real>(x: T) -> T {
    T::of(1.0) / (T::of(1.0) + exp(-x))
}

#[inline(always)]
pub(super) fn tanh<T: Real>(x: T) -> T {
    let size = limited(x.magnitude(), T::of(20.0));
    let e = exp_m1_in_range(size + size);
    (e / (e + T::of(2.0))).with_sign_of(x)
}

#[inline(always)]
pub(super) fn sinh<T: Real>(x: T) -> T {
    let e = exp_m1(x.magnitude());
    (T::of(0.5) * (e + e / (e + T::of(1.0)))).with_sign_of(x)
}

#[inline(always)]
pub(super) fn cosh<T: Real>(x: T) -> T {
    let e = exp_m1(x.magnitude()) + T::of(1.0);
    T::of(0.5) * (e + T::of(1.0) / e)
}

#[inline(always)]
pub(super) fn log<T: Real>(x: T) -> T {
    let (n, m) = x.exponent_and_mantissa();
    // ln m = 2·atanh(t)
    let t = (m - T::of(1.0)) / (m + T::of(1.0));
    let small = (t * (t * t)).fma(polynomial(t * t, T::LOG), n * T::LN_2_PARTS[1]);
    let y = n.fma(T::LN_2_PARTS[0], t.fma(T::of(2.0), small));
    let y = nan_unless((x >= T::MIN_POSITIVE) & (x < T::of(f64::INFINITY)), y);
    choose(x == T::of(0.0), T::of(f64::NEG_INFINITY), y)
}

/// `ln(1 + x)`, with a first-order correction for the rounding error of `1 + x`.
#[inline(always)]
pub(super) fn ln_1p<T: Real>(x: T) -> T {
    let sum = x + T::of(1.0);
    (log(sum) + (x - (sum - T::of(1.0))) / sum).with_sign_of(x)
}

#[inline(always)]
pub(super) fn asinh<T: Real>(x: T) -> T {
    let one = T::of(1.0);
    ln_1p(x.magnitude() + x * x / (one + x.fma(x, one).root())).with_sign_of(x)
}

#[inline(always)]
pub(super) fn acosh<T: Real>(x: T) -> T {
    let t = x - T::of(1.0);
    nan_unless(t >= T::of(0.0), ln_1p(t + t.fma(t, t + t).root()))
}

#[inline(always)]
pub(super) fn atanh<T: Real>(x: T) -> T {
    let size = x.magnitude();
    (T::of(0.5) * ln_1p((size + size) / (T::of(1.0) - size))).with_sign_of(x)
}

/// The sine and the cosine.
#[inline(always)]
pub(super) fn sin_cos<T: Real>(x: T) -> (T, T) {
    // x = n·π/2 + r
    let rounded = x.fma(T::of(FRAC_2_PI), T::ROUNDER);
    let n = rounded - T::ROUNDER;
    let [high, middle, low] = T::HALF_PI_PARTS;
    let r = nan_unless(x.magnitude() < T::ANGLE_LIMIT, n.fma(-low, n.fma(-middle, n.fma(-high, x))));
    let sin = (r * (r * r)).fma(polynomial(r * r, T::SIN), r);
    let cos = (r * r).fma(polynomial(r * r, T::COS), T::of(1.0));
    let (is_odd, is_far_half) = (rounded.has_bit(0), rounded.has_bit(1));
    let (sin, cos) = (choose(is_odd, cos, sin), choose(is_odd, -sin, cos));
    (choose(x == T::of(0.0), x, choose(is_far_half, -sin, sin)), choose(is_far_half, -cos, cos))
}

#[inline(always)]
pub(super) fn tan<T: Real>(x: T) -> T {
    let (sin, cos) = sin_cos(x);
    sin / cos
}

/// The angle of the point `(x, y)`.
#[inline(always)]
pub(super) fn atan2<T: Real>(y: T, x: T) -> T {
    let is_steep = y.magnitude() > x.magnitude();
    let low = choose(is_steep, x, y).magnitude();
    let high = choose(is_steep, y, x).magnitude();
    // Beyond π/8, the angle is measured from the diagonal.
    let is_near_diagonal = low > high * T::of(SQRT_2 - 1.0);
    let t = choose(is_near_diagonal, low - high, low) / choose(is_near_diagonal, low + high, high);
    let angle = (t * (t * t)).fma(polynomial(t * t, T::ATAN), t) + T::of(choose(is_near_diagonal, FRAC_PI_4, 0.0));
    let angle = choose(is_steep, T::of(FRAC_PI_2) - angle, angle);
    let angle = choose(x < T::of(0.0), T::of(PI) - angle, angle);
    nan_unless(low + high < T::of(f64::INFINITY), angle.with_sign_of(y))
}

/// `√(1 - x²)`, without cancellation near 1.
#[inline(always)]
pub(super) fn complement<T: Real>(x: T) -> T {
    (-x).fma(x, T::of(1.0)).root()
}

/// `exp(y·ln|x|)`. An error in the exponent grows with its size, so that is computed in `f64`.
#[inline(always)]
pub(super) fn pow(x: f32, y: f32) -> f32 {
    /// `(2·atanh t - 2t) / t³` in terms of `t²`, to a precision between those of the two floats.
    const LOG: &[f64] =
        &[0.19363186932161763, 0.22191373380944632, 0.2857175496835035, 0.39999998795219155, 0.6666666666737665];

    let (exponent, m) = x.abs().exponent_and_mantissa();
    let t = (f64::from(m) - 1.0) / (f64::from(m) + 1.0);
    let log = f64::from(exponent).mul_add(LN_2, t * (t * t).mul_add(polynomial(t * t, LOG), 2.0));
    let product = limited(f64::from(y) * log, f32::EXP_LIMIT.into());
    let rounded = (product as f32).mul_add(LOG2_E as f32, f32::ROUNDER);
    let r = f64::from(rounded - f32::ROUNDER).mul_add(-LN_2, product) as f32;
    let size = scaled(rounded, (r * r).mul_add(polynomial(r, f32::EXP), r));
    let size = nan_unless((x.abs() >= f32::MIN_POSITIVE) & (x.abs() < f32::INFINITY), size);
    let size = choose((x == 0.0) & (y > 0.0), 0.0, size);
    let is_integer = y.floor() == y;
    let is_odd = is_integer & ((y * 0.5).floor() * 2.0 != y);
    nan_unless(is_integer | (x >= 0.0), choose(is_odd, size.copysign(x), size))
}

/// `general`, unless `y` is one of the exponents that a compiler turns into arithmetic if it knows them. A power then
/// has the same bits whether or not its exponent is a constant.
#[inline(always)]
pub(super) fn unless_small_power<T: Real>(x: T, y: T, general: T) -> T {
    let square = x * x;
    let low = choose(y == T::of(1.0), x, choose(y == T::of(2.0), square, general));
    choose(y == T::of(3.0), square * x, choose(y == T::of(4.0), square * square, low))
}

#[inline(always)]
pub(super) fn erf(x: f64) -> f64 {
    /// `erf(x) / x` in terms of `x²`, up to 1.
    const NEAR: &[f64] = &[
        -7.795898827002142e-10,
        1.3720064546777686e-08,
        -1.6208483801871705e-07,
        1.6447424703317362e-06,
        -1.492473690741966e-05,
        0.00012055294904839707,
        -0.0008548325975389692,
        0.0052239776071164225,
        -0.02686617064323777,
        0.11283791670945006,
        -0.37612638903183543,
        std::f64::consts::FRAC_2_SQRT_PI,
    ];
    /// `exp(x²)·erfc(x)` in terms of `(x - 3) / (x + 3)`, from 1 to 6.
    const FAR: &[f64] = &[
        1.2801900862962662e-06,
        2.023603179641757e-06,
        -8.008021319412685e-06,
        -1.284889451252353e-05,
        6.406182073530546e-05,
        4.525472635483354e-05,
        -0.0005970623517093284,
        0.0007077464443901538,
        0.004269136347508256,
        -0.024392499318273194,
        0.07166583719774874,
        -0.15011593650078744,
        0.24560380171233195,
        -0.32623356004303716,
        0.17900115118138996,
    ];

    let size = limited(x.abs(), 6.0);
    let (rounded, p) = reduce_exponent(-size * size);
    let tail = polynomial((size - 3.0) / (size + 3.0), FAR) * rounded.power_of_two();
    choose(size < 1.0, size * polynomial(size * size, NEAR), 1.0 - p.mul_add(tail, tail)).copysign(x)
}

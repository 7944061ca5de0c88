//! Converting between `f32` and the bits of 16-bit floats, without branches so that a loop is vectorised.
//!
//! Rounding is to the nearest, with ties to even. No step makes an `f32` denormal, so flushing those changes nothing.

use std::hint::select_unpredictable as choose;

/// The number of mantissa bits that `f32` has and `f16` lacks.
const DROPPED_BITS: u32 = 13;
/// The difference between the exponent biases of `f32` and `f16`, at the place of an `f32`'s exponent.
const REBIAS: u32 = (127 - 15) << 23;
const F16_MIN_NORMAL: f32 = 1.0 / 16384.0;
const F16_MAX: f32 = 65504.0;
/// The spacing of `f32`s above this number is that of `f16` denormals.
const DENORMAL_BASE: f32 = 0.5;

#[inline(always)]
pub(crate) fn from_f16(bits: u16) -> f32 {
    let size = u32::from(bits) & 0x7fff;
    let normal = (size << DROPPED_BITS).wrapping_add(choose(size >= 0x7c00, 2 * REBIAS, REBIAS));
    let denormal = f32::from_bits(DENORMAL_BASE.to_bits() | size) - DENORMAL_BASE;
    f32::from_bits(choose(size < 0x400, denormal.to_bits(), normal) | (u32::from(bits) & 0x8000) << 16)
}

/// The nearest value that an `f16` can hold.
#[inline(always)]
pub(crate) fn round_to_f16(x: f32) -> f32 {
    let size = x.abs();
    let in_range = choose(size > F16_MIN_NORMAL, size, F16_MIN_NORMAL);
    let in_range = choose(in_range < F16_MAX, in_range, F16_MAX);
    // Adding a power of two that is this much larger rounds away the dropped bits.
    let rounder = f32::from_bits((in_range.to_bits() & f32::INFINITY.to_bits()).wrapping_add(DROPPED_BITS << 23));
    let rounded = size + rounder - rounder;
    choose(rounded > F16_MAX, f32::INFINITY, rounded).copysign(x)
}

#[inline(always)]
pub(crate) fn to_f16(x: f32) -> u16 {
    let size = x.abs();
    let bits = size.to_bits();
    let just_under_half = (1 << (DROPPED_BITS - 1)) - 1;
    let normal = bits.wrapping_sub(REBIAS).wrapping_add(just_under_half + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS;
    let denormal = (size + DENORMAL_BASE).to_bits() & 0x7ff;
    let finite = choose(size < F16_MIN_NORMAL, denormal, normal).min(0x7c00);
    (choose(x.is_nan(), 0x7e00, finite) | x.to_bits() >> 16 & 0x8000) as u16
}

#[inline(always)]
pub(crate) fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The nearest value that a `bf16` can hold.
#[inline(always)]
pub(crate) fn round_to_bf16(x: f32) -> f32 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    f32::from_bits(choose(x.is_nan(), bits | 0x40_0000, rounded) & 0xffff_0000)
}

#[inline(always)]
pub(crate) fn to_bf16(x: f32) -> u16 {
    (round_to_bf16(x).to_bits() >> 16) as u16
}

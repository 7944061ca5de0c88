//! The narrow instructions of NEON and its dot-product extension. Those that stable Rust has no intrinsic for are written
//! in assembly.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::PANEL;
use super::tile::{Dot, Strip, Tiles, Vector, with_features};
use crate::matmul::PrefetchQueue;

impl Vector for uint32x4_t {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn load(from: *const u32) -> Self {
        // SAFETY: the caller guarantees the memory.
        unsafe { vld1q_u32(from) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u32) {
        // SAFETY: the caller guarantees the memory.
        unsafe { vst1q_u32(to, self) }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self {
        cast([word; 4])
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        // SAFETY: the caller guarantees NEON.
        cast(unsafe { vcvtq_f32_s32(cast(self)) })
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        // SAFETY: the caller guarantees NEON.
        cast(unsafe { vmulq_f32(cast(self), cast(other)) })
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        // SAFETY: the caller guarantees NEON.
        cast(unsafe { vfmaq_f32(cast(term), cast(self), cast(factor)) })
    }

    #[inline(always)]
    unsafe fn widen_bf16(self, is_high: bool) -> Self {
        // SAFETY: the caller guarantees NEON.
        unsafe { if is_high { vandq_u32(self, Self::splat(0xffff_0000)) } else { vshlq_n_u32::<16>(self) } }
    }

    #[inline(always)]
    unsafe fn look_up_nibbles(self, is_high: bool, table: &[u8; 16]) -> Self {
        // SAFETY: the caller guarantees NEON.
        unsafe {
            let codes = if is_high { vshrq_n_u8::<4>(cast(self)) } else { vandq_u8(cast(self), vdupq_n_u8(15)) };
            cast(vqtbl1q_u8(cast(*table), codes))
        }
    }
}

/// Halves that are widened in registers, and multiplied by a left operand in f32.
pub(super) struct Widened<const IS_BF16: bool>;

impl<const IS_BF16: bool> Dot for Widened<IS_BF16> {
    type Vector = uint32x4_t;
    const ROWS: usize = 6;
    const PARTS: usize = 2;

    #[inline(always)]
    unsafe fn weights(line: *const u32, lane: usize, part: usize) -> uint32x4_t {
        // SAFETY: the caller guarantees NEON and the line. The assembly only converts a register.
        unsafe {
            if const { IS_BF16 } {
                return uint32x4_t::load(line.add(lane)).widen_bf16(part == 1);
            }
            let halves = vld1_u16(line.cast::<u16>().add(part * PANEL + lane));
            let floats;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
            floats
        }
    }

    #[inline(always)]
    unsafe fn add(sums: uint32x4_t, left: uint32x4_t, weights: uint32x4_t) -> uint32x4_t {
        // SAFETY: the caller guarantees NEON.
        unsafe { left.mul_add(weights, sums) }
    }

    with_features!("neon");
}

/// `udot` for signed weights and an unsigned left operand, and `sdot` for the opposite. Both instructions need operands
/// of one signedness, so the top bit of each weight is flipped.
pub(super) struct DotProduct<const SIGNED_WEIGHTS: bool>;

impl<const SIGNED_WEIGHTS: bool> Dot for DotProduct<SIGNED_WEIGHTS> {
    type Vector = uint32x4_t;
    const ROWS: usize = 6;
    const BIAS: i32 = if SIGNED_WEIGHTS { -128 } else { 128 };

    #[inline(always)]
    unsafe fn add(mut sums: uint32x4_t, left: uint32x4_t, weights: uint32x4_t) -> uint32x4_t {
        /// The assembler takes the instructions only in a function that has the feature.
        #[inline]
        #[target_feature(enable = "neon,dotprod")]
        fn dot<const IS_UNSIGNED: bool>(sums: &mut uint32x4_t, left: uint32x4_t, weights: uint32x4_t) {
            let weights = veorq_u32(weights, vdupq_n_u32(0x8080_8080));
            macro_rules! with {
                ($instruction:literal) => {
                    // SAFETY: it only changes a register, and the function has the feature.
                    unsafe {
                        asm!(
                            concat!($instruction, " {:v}.4s, {:v}.16b, {:v}.16b"),
                            inout(vreg) *sums, in(vreg) left, in(vreg) weights,
                            options(pure, nomem, nostack, preserves_flags),
                        )
                    }
                };
            }
            if IS_UNSIGNED { with!("udot") } else { with!("sdot") }
        }

        // SAFETY: the caller guarantees the extension.
        unsafe { dot::<SIGNED_WEIGHTS>(&mut sums, left, weights) };
        sums
    }

    with_features!("neon,dotprod");
}

//! The narrow instructions of AVX2, AVX-512 and their extensions.

use std::arch::asm;
use std::arch::x86_64::*;
use std::marker::PhantomData;

use super::PANEL;
use super::tile::{Dot, Strip, Tiles, Vector, with_features};
use crate::matmul::PrefetchQueue;

/// Halves that are widened in registers, and multiplied by a left operand in f32.
pub(super) struct Widened<T, const IS_BF16: bool>(PhantomData<T>);

/// `vpmaddubsw`, `vpmaddwd` and an addition. The first saturates unless each pair of the signed bytes sums to at most 128
/// in magnitude. Those are the weights if `SIGNED_WEIGHTS` is set, and otherwise the left operand.
pub(super) struct SmallPairs<T, const SIGNED_WEIGHTS: bool>(PhantomData<T>);

/// Any signed weights, whose even and odd bytes are widened for `vpmaddwd`. The left operand has two words of `i16` for
/// each word of weights: first its even elements, and then its odd ones.
pub(super) struct AnyBytes<T>(PhantomData<T>);

/// `vpdpbusd`, with the signedness as in [`SmallPairs`].
pub(super) struct Vnni<T, const SIGNED_WEIGHTS: bool>(PhantomData<T>);

/// `vdpbf16ps`.
pub(super) struct Bf16Pairs;

/// Implements everything for one width of register, from the names of its intrinsics.
macro_rules! register {
    (
        $vector:ty, $class:ident, $lanes:literal lanes, $rows:literal rows, $features:literal, $vnni_features:literal;
        $splat:ident $to_floats:ident $mul:ident $fma:ident $from_f16:ident $and:ident $shuffle:ident $repeat:ident;
        $shift_left_32:ident $shift_left_16:ident $shift_right_16:ident $shift_right_signed_16:ident;
        $maddubs:ident $madd:ident $add:ident $dpbusd:ident
    ) => {
        // SAFETY: in every block of this macro, the caller guarantees the instructions and the memory.
        #[allow(clippy::undocumented_unsafe_blocks, reason = "the comment above is for all of them")]
        const _: () = {
            use bytemuck::cast;

            /// Adds integers in the order given. LLVM would regroup the additions, and run out of registers.
            #[inline]
            #[target_feature(enable = $features)]
            fn add_in_order(sums: $vector, terms: $vector) -> $vector {
                let mut sums = $add(sums, terms);
        unsafe { asm!("/* {} */", inout($class) sums, options(nomem, nostack, preserves_flags)) };
                sums
            }

            impl Vector for $vector {
                const LANES: usize = $lanes;

                #[inline(always)]
                unsafe fn load(from: *const u32) -> Self {
                    unsafe { from.cast::<Self>().read_unaligned() }
                }

                #[inline(always)]
                unsafe fn store(self, to: *mut u32) {
                    unsafe { to.cast::<Self>().write_unaligned(self) }
                }

                #[inline(always)]
                unsafe fn splat(word: u32) -> Self {
                    unsafe { $splat(word as i32) }
                }

                #[inline(always)]
                unsafe fn to_floats(self) -> Self {
                    cast(unsafe { $to_floats(self) })
                }

                #[inline(always)]
                unsafe fn mul(self, other: Self) -> Self {
                    cast(unsafe { $mul(cast(self), cast(other)) })
                }

                #[inline(always)]
                unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
                    cast(unsafe { $fma(cast(self), cast(factor), cast(term)) })
                }

                #[inline(always)]
                unsafe fn widen_bf16(self, is_high: bool) -> Self {
                    unsafe { if is_high { $and(self, Self::splat(0xffff_0000)) } else { $shift_left_32::<16>(self) } }
                }

                #[inline(always)]
                unsafe fn look_up_nibbles(self, is_high: bool, table: &[u8; 16]) -> Self {
                    unsafe {
                        let shifted = if is_high { $shift_right_16::<4>(self) } else { self };
                        $shuffle($repeat(cast(*table)), $and(shifted, Self::splat(0x0f0f_0f0f)))
                    }
                }
            }

            impl<const IS_BF16: bool> Dot for Widened<$vector, IS_BF16> {
                type Vector = $vector;
                const ROWS: usize = 6;
                const PARTS: usize = 2;

                #[inline(always)]
                unsafe fn weights(line: *const u32, lane: usize, part: usize) -> $vector {
                    if const { IS_BF16 } {
                        return unsafe { <$vector>::load(line.add(lane)).widen_bf16(part == 1) };
                    }
                    let halves = line.cast::<u16>().wrapping_add(part * PANEL + lane).cast::<[u16; $lanes]>();
                    cast(unsafe { $from_f16(cast(halves.read())) })
                }

                #[inline(always)]
                unsafe fn add(sums: $vector, left: $vector, weights: $vector) -> $vector {
                    unsafe { left.mul_add(weights, sums) }
                }

                with_features!($features);
            }

            impl<const SIGNED_WEIGHTS: bool> Dot for SmallPairs<$vector, SIGNED_WEIGHTS> {
                type Vector = $vector;
                const ROWS: usize = $rows;

                #[inline(always)]
                unsafe fn add(sums: $vector, left: $vector, weights: $vector) -> $vector {
                    let (unsigned, signed) = if const { SIGNED_WEIGHTS } { (left, weights) } else { (weights, left) };
                    unsafe { add_in_order(sums, $madd($maddubs(unsigned, signed), <$vector>::splat(0x0001_0001))) }
                }

                with_features!($features);
            }

            impl Dot for AnyBytes<$vector> {
                type Vector = $vector;
                const ROWS: usize = $rows;
                const PARTS: usize = 2;

                #[inline(always)]
                unsafe fn weights(line: *const u32, lane: usize, part: usize) -> $vector {
                    unsafe {
                        let bytes = <$vector>::load(line.add(lane));
                        $shift_right_signed_16::<8>(if part == 0 { $shift_left_16::<8>(bytes) } else { bytes })
                    }
                }

                #[inline(always)]
                unsafe fn add(sums: $vector, left: $vector, weights: $vector) -> $vector {
                    unsafe { add_in_order(sums, $madd(left, weights)) }
                }

                with_features!($features);
            }

            impl<const SIGNED_WEIGHTS: bool> Dot for Vnni<$vector, SIGNED_WEIGHTS> {
                type Vector = $vector;
                const ROWS: usize = 6;

                #[inline(always)]
                unsafe fn add(sums: $vector, left: $vector, weights: $vector) -> $vector {
                    let (unsigned, signed) = if const { SIGNED_WEIGHTS } { (left, weights) } else { (weights, left) };
                    unsafe { $dpbusd(sums, unsigned, signed) }
                }

                with_features!($vnni_features);
            }
        };
    };
}

register! {
    __m256i, ymm_reg, 8 lanes, 4 rows, "avx2,fma,f16c", "avx2,fma,avxvnni";
    _mm256_set1_epi32 _mm256_cvtepi32_ps _mm256_mul_ps _mm256_fmadd_ps _mm256_cvtph_ps _mm256_and_si256
    _mm256_shuffle_epi8 _mm256_broadcastsi128_si256;
    _mm256_slli_epi32 _mm256_slli_epi16 _mm256_srli_epi16 _mm256_srai_epi16;
    _mm256_maddubs_epi16 _mm256_madd_epi16 _mm256_add_epi32 _mm256_dpbusd_avx_epi32
}

register! {
    __m512i, zmm_reg, 16 lanes, 4 rows, "avx512f,avx512bw", "avx512f,avx512bw,avx512vnni";
    _mm512_set1_epi32 _mm512_cvtepi32_ps _mm512_mul_ps _mm512_fmadd_ps _mm512_cvtph_ps _mm512_and_si512
    _mm512_shuffle_epi8 _mm512_broadcast_i32x4;
    _mm512_slli_epi32 _mm512_slli_epi16 _mm512_srli_epi16 _mm512_srai_epi16;
    _mm512_maddubs_epi16 _mm512_madd_epi16 _mm512_add_epi32 _mm512_dpbusd_epi32
}

impl Dot for Bf16Pairs {
    type Vector = __m512i;
    const ROWS: usize = 6;

    #[inline(always)]
    unsafe fn add(sums: __m512i, left: __m512i, weights: __m512i) -> __m512i {
        // SAFETY: the caller guarantees the instruction, and any bits are valid in both types of register.
        unsafe {
            let [left, weights] = std::mem::transmute::<[__m512i; 2], [__m512bh; 2]>([left, weights]);
            bytemuck::cast(_mm512_dpbf16_ps(bytemuck::cast(sums), left, weights))
        }
    }

    with_features!("avx512f,avx512bw,avx512bf16");
}

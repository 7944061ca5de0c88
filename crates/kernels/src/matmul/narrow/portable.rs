//! Integer dot products in plain Rust, for any CPU.

use std::array::from_fn;

use super::PANEL;
use super::tile::{Dot, Strip, Tiles, Vector, with_features};
use crate::matmul::PrefetchQueue;

/// A whole line.
type Line = [u32; PANEL];

impl Vector for Line {
    const LANES: usize = PANEL;

    #[inline(always)]
    unsafe fn load(from: *const u32) -> Self {
        // SAFETY: the caller guarantees the memory.
        unsafe { from.cast::<Self>().read() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u32) {
        // SAFETY: the caller guarantees the memory.
        unsafe { to.cast::<Self>().write(self) }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self {
        [word; PANEL]
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        self.map(|word| (word as i32 as f32).to_bits())
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        from_fn(|lane| (f32::from_bits(self[lane]) * f32::from_bits(other[lane])).to_bits())
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        from_fn(|lane| {
            (f32::from_bits(self[lane]) * f32::from_bits(factor[lane]) + f32::from_bits(term[lane])).to_bits()
        })
    }

    #[inline(always)]
    unsafe fn widen_bf16(self, is_high: bool) -> Self {
        self.map(|word| if is_high { word & 0xffff_0000 } else { word << 16 })
    }

    #[inline(never)]
    unsafe fn look_up_nibbles(self, is_high: bool, table: &[u8; 16]) -> Self {
        let shift = if is_high { 4 } else { 0 };
        bytemuck::cast(bytemuck::cast::<_, [u8; 4 * PANEL]>(self).map(|byte| table[usize::from(byte >> shift & 15)]))
    }
}

/// Unsigned bytes times signed ones, which are the weights if `SIGNED_WEIGHTS` is set.
pub(super) struct Plain<const SIGNED_WEIGHTS: bool>;

impl<const SIGNED_WEIGHTS: bool> Dot for Plain<SIGNED_WEIGHTS> {
    type Vector = Line;
    const ROWS: usize = 2;

    #[inline(always)]
    unsafe fn add(mut sums: Line, left: Line, weights: Line) -> Line {
        let (unsigned, signed) = if const { SIGNED_WEIGHTS } { (left, weights) } else { (weights, left) };
        // Each product fits in 16 bits, and every SIMD instruction set can multiply those.
        let (unsigned, signed): ([u16; 2 * PANEL], [i16; 2 * PANEL]) =
            (bytemuck::cast(unsigned), bytemuck::cast(signed));
        let even: [i16; 2 * PANEL] = from_fn(|at| ((unsigned[at] & 0xff) as i16).wrapping_mul(signed[at] << 8 >> 8));
        let odd: [i16; 2 * PANEL] = from_fn(|at| ((unsigned[at] >> 8) as i16).wrapping_mul(signed[at] >> 8));
        for products in [even, odd] {
            for (sum, pair) in sums.iter_mut().zip(bytemuck::cast::<_, [i32; PANEL]>(products)) {
                *sum = sum.wrapping_add_signed((pair << 16 >> 16).wrapping_add(pair >> 16));
            }
        }
        sums
    }

    with_features!();
}

//! Quantising a row of a matmul's left operand to signed bytes, as the matmul runs.
//!
//! The scales follow from the row alone, so its result does not depend on its batch. A row that is not finite gets the
//! scale NaN.

use pulp::{Simd, WithSimd};

use super::{BLOCK, Encoding, greatest_magnitude, hadamard, nearest_integer};
use crate::Isa;

/// The words that follow bytes with a common scale: their sum as an `i32`, and that scale.
pub(crate) const TRAILER_WORDS: usize = 2;
/// The words of a block with its trailer.
pub(crate) const BLOCK_WORDS: usize = BLOCK / 4 + TRAILER_WORDS;

/// How rows are quantised for weights of some encoding. They have one scale for 8-bit weights, and otherwise one for each
/// block.
#[derive(Clone, Copy)]
pub(crate) struct Quantizer {
    pub(crate) encoding: Encoding,
    /// Whether each even byte and the next must sum to at most 128 in magnitude. Without VNNI, x86 adds their two
    /// products with unsigned bytes in 16 bits, and this keeps that from saturating.
    pub(crate) bounds_pairs: bool,
}

impl Quantizer {
    /// The number of words in a quantised row of `depth` elements.
    pub(crate) fn row_words(self, depth: usize) -> usize {
        let blocks = depth.div_ceil(BLOCK);
        if self.encoding == Encoding::Int8 { blocks * BLOCK / 4 + TRAILER_WORDS } else { blocks * BLOCK_WORDS }
    }

    /// Quantises `row` into `words`. `scratch` is as long as the padded row.
    pub(crate) fn quantize(self, isa: Isa, row: &[f32], scratch: &mut [f32], words: &mut [u32]) {
        if self.encoding.is_rotated() {
            hadamard::rotate(isa, row, scratch);
        } else {
            scratch[..row.len()].copy_from_slice(row);
            scratch[row.len()..].fill(0.0);
        }
        isa.dispatch(Quantize { quantizer: self, values: scratch, words });
    }
}

struct Quantize<'a> {
    quantizer: Quantizer,
    values: &'a [f32],
    words: &'a mut [u32],
}

impl WithSimd for Quantize<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Quantize { quantizer: Quantizer { encoding, bounds_pairs }, values, words } = self;
        if encoding == Encoding::Int8 {
            return with_one_scale::<S>(values, bounds_pairs, words);
        }
        for (block, words) in values.as_chunks::<BLOCK>().0.iter().zip(words.as_chunks_mut::<BLOCK_WORDS>().0) {
            with_one_scale::<S>(block, bounds_pairs, words);
        }
    }
}

/// Fills `words` with the bytes of whole blocks, and their trailer.
#[inline(always)]
fn with_one_scale<S: Simd>(values: &[f32], bounds_pairs: bool, words: &mut [u32]) {
    let (codes, trailer) = words.split_last_chunk_mut::<TRAILER_WORDS>().expect("a row has a trailer");
    let bytes: &mut [i8] = bytemuck::cast_slice_mut(codes);
    assert!(bytes.len() == values.len() && values.len().is_multiple_of(BLOCK), "the row has the wrong length");
    #[cfg(target_arch = "x86_64")]
    if const { S::F32_LANES >= 8 } {
        // SAFETY: vectors of this width imply AVX2, and the assertion covers the memory.
        unsafe {
            let greatest = avx2::greatest_magnitude(values, bounds_pairs);
            *trailer = trailer_of(avx2::round(values, 127.0 / greatest, bytes), greatest);
        }
        return;
    }
    debug_assert!(!bounds_pairs, "only x86 needs it");
    let greatest = greatest_magnitude(values);
    let factor = 127.0 / greatest;
    let mut sum = 0i32;
    for (byte, value) in bytes.iter_mut().zip(values) {
        *byte = nearest_integer(value * factor) as i8;
        sum = sum.wrapping_add((*byte).into());
    }
    *trailer = trailer_of(sum, greatest);
}

#[inline(always)]
fn trailer_of(sum: i32, greatest: f32) -> [u32; TRAILER_WORDS] {
    [sum as u32, if greatest.is_finite() { greatest / 127.0 } else { f32::NAN }.to_bits()]
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use crate::quantize::{BLOCK, MIN_MAGNITUDE};

    /// The greatest magnitude among the elements, and among the sums of their pairs if `of_pairs` is set.
    ///
    /// # Safety
    /// The CPU must have AVX2.
    #[inline(always)]
    pub(super) unsafe fn greatest_magnitude(values: &[f32], of_pairs: bool) -> f32 {
        // SAFETY: the caller guarantees the feature.
        unsafe {
            let magnitude = _mm256_set1_epi32(i32::MAX);
            let mut greatest = [_mm256_set1_epi32(MIN_MAGNITUDE.to_bits() as i32); 3];
            macro_rules! include {
                ($index:literal, $x:expr) => {
                    let bits = _mm256_and_si256(_mm256_castps_si256($x), magnitude);
                    greatest[$index] = _mm256_max_epi32(greatest[$index], bits);
                };
            }
            for sixteen in values.as_chunks::<16>().0 {
                let [a, b]: [__m256; 2] = bytemuck::cast(*sixteen);
                include!(0, a);
                include!(1, b);
                if of_pairs {
                    include!(2, _mm256_add_ps(_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xdd>(a, b)));
                }
            }
            let lanes: [u32; 8] =
                bytemuck::cast(_mm256_max_epi32(_mm256_max_epi32(greatest[0], greatest[1]), greatest[2]));
            f32::from_bits(lanes.into_iter().fold(0, u32::max))
        }
    }

    /// Writes the nearest byte to each element times `factor`, and returns their sum.
    ///
    /// # Safety
    /// The CPU must have AVX2.
    #[inline(always)]
    pub(super) unsafe fn round(values: &[f32], factor: f32, bytes: &mut [i8]) -> i32 {
        // SAFETY: the caller guarantees the feature.
        unsafe {
            let factor = _mm256_set1_ps(factor);
            let mut sums = _mm256_setzero_si256();
            for (block, bytes) in values.as_chunks::<BLOCK>().0.iter().zip(bytes.as_chunks_mut::<BLOCK>().0) {
                let [a, b, c, d]: [__m256; 4] = bytemuck::cast(*block);
                let (a, b) =
                    (_mm256_cvtps_epi32(_mm256_mul_ps(a, factor)), _mm256_cvtps_epi32(_mm256_mul_ps(b, factor)));
                let (c, d) =
                    (_mm256_cvtps_epi32(_mm256_mul_ps(c, factor)), _mm256_cvtps_epi32(_mm256_mul_ps(d, factor)));
                let (low, high) = (_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
                sums = _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_add_epi16(low, high), _mm256_set1_epi16(1)));
                // Packing works within each half of a vector, which leaves the groups of four bytes out of order.
                let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
                *bytes = bytemuck::cast(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
            }
            bytemuck::cast::<_, [i32; 8]>(sums).into_iter().fold(0, i32::wrapping_add)
        }
    }
}

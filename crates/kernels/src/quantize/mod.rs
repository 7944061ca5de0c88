//! Quantising rows of floats to integers of 8 or 4 bits.
//!
//! A row of weights is encoded as 32-bit *words* that hold its scales too, so rows can be looked up, sliced and
//! prepacked like any others. Saved models have these words, so the layouts must never change.

pub(crate) mod activations;
mod hadamard;

use std::cell::LazyCell;

use pulp::{Simd, WithSimd};

use crate::Isa;
use crate::lanewise::halves::{from_bf16, to_bf16};

/// Rows are padded with zeros to whole blocks of this many elements. In the 4-bit encodings, each has its own scale.
pub const BLOCK: usize = 32;
/// The longest row. The integer sums of a longer one could overflow.
pub const MAX_DEPTH: usize = 1 << 17;

/// The byte that stands for zero in [`Encoding::Int8`] and in [`INT4_LEVELS`].
pub(crate) const ZERO_BYTE: u8 = 128;
/// The bytes that the codes of [`Encoding::Int4`] stand for. Lloyd's algorithm fitted them to blocks of normally
/// distributed numbers, as those of a rotated row nearly are.
pub(crate) const INT4_LEVELS: [u8; 16] = [1, 28, 49, 66, 80, 94, 106, 119, 130, 142, 153, 165, 178, 193, 211, 235];
/// Smaller magnitudes count as this, so that the reciprocal of a scale is finite.
const MIN_MAGNITUDE: f32 = 1e-35;

/// How a row of weights is stored in words.
///
/// A word with 4-bit codes has eight elements: the first four in the low halves of its bytes, and the others in the high
/// halves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// The rotated row as unsigned bytes with the zero point 128, followed by their scale as an `f32`.
    Int8,
    /// The rotated row as 4-bit codes of unevenly spaced levels. Before each pair of blocks stands a word with their two
    /// scales as `bf16`.
    Int4,
    /// Each block is a scale and a zero point as `f32`, and then 4-bit codes. An element is `(code - zero) · scale`, and
    /// the row is not rotated. Published models have weights of this kind.
    Affine4 {
        /// Whether a matmul may quantise its other operand to 8 bits, as it does for the rotated encodings.
        quantizes_left: bool,
    },
}

impl Encoding {
    /// The number of words in a row of `depth` elements.
    pub fn row_words(self, depth: usize) -> usize {
        let blocks = depth.div_ceil(BLOCK);
        match self {
            Self::Int8 => 8 * blocks + 1,
            Self::Int4 => 4 * blocks + blocks.div_ceil(2),
            Self::Affine4 { .. } => 6 * blocks,
        }
    }

    pub(crate) fn is_rotated(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4)
    }

    /// The position in a row of the first word of a block's codes.
    #[inline(always)]
    pub(crate) fn codes_position(self, block: usize) -> usize {
        match self {
            Self::Int8 => 8 * block,
            Self::Int4 => 4 * block + block / 2 + 1,
            Self::Affine4 { .. } => 6 * block + 2,
        }
    }

    /// The position in a row of the word with a block's scale, in a 4-bit encoding.
    #[inline(always)]
    pub(crate) fn scale_position(self, block: usize) -> usize {
        if self == Self::Int4 { 9 * (block / 2) } else { 6 * block }
    }

    /// Encodes the rows of a matrix that is `depth` wide, or gives `None` if an element is not finite once it is rotated.
    ///
    /// # Panics
    /// For [`Affine4`](Self::Affine4), whose blocks come from [`affine_block`].
    pub fn encode(self, isa: Isa, matrix: &[f32], depth: usize) -> Option<Vec<u32>> {
        assert!(self.is_rotated() && depth > 0, "only rotated rows with elements can be encoded");
        let row_words = self.row_words(depth);
        let mut words = vec![0; matrix.len() / depth * row_words];
        let mut rotated = vec![0.0; depth.next_multiple_of(BLOCK)];
        let nearest_codes = LazyCell::new(nearest_int4_codes);
        for (row, words) in matrix.chunks_exact(depth).zip(words.chunks_exact_mut(row_words)) {
            hadamard::rotate(isa, row, &mut rotated);
            let greatest = Some(greatest_magnitude(&rotated)).filter(|greatest| greatest.is_finite())?;
            if self == Self::Int8 {
                encode_int8(&rotated, greatest, words);
                continue;
            }
            for (index, block) in rotated.as_chunks().0.iter().enumerate() {
                let (scale, codes) = fit_int4_block(block, &nearest_codes);
                words[self.scale_position(index)] |= u32::from(scale) << (16 * (index % 2));
                words[self.codes_position(index)..][..4].copy_from_slice(&nibble_words(&codes));
            }
        }
        Some(words)
    }

    /// Decodes a row as long as `out`, whose words lie `stride` apart.
    pub fn decode(self, isa: Isa, words: &[u32], stride: usize, out: &mut [f32]) {
        let depth = out.len();
        let buffer = &mut [0.0; hadamard::MAX_RUN];
        for run in hadamard::runs(depth.next_multiple_of(BLOCK)) {
            let values = &mut buffer[..run.len()];
            isa.dispatch(DecodeBlocks { encoding: self, words, stride, depth, first_block: run.start / BLOCK, values });
            if self.is_rotated() {
                hadamard::unrotate_run(isa, values);
            }
            let own = run.start..run.end.min(depth);
            out[own.clone()].copy_from_slice(&values[..own.len()]);
        }
    }
}

/// The words of one block of [`Encoding::Affine4`]. Each code is below 16.
pub fn affine_block(scale: f32, zero: f32, codes: &[u8; BLOCK]) -> [u32; 6] {
    let [a, b, c, d] = nibble_words(codes);
    [scale.to_bits(), zero.to_bits(), a, b, c, d]
}

fn nibble_words(codes: &[u8; BLOCK]) -> [u32; 4] {
    let quads: &[[u8; 4]] = codes.as_chunks().0;
    std::array::from_fn(|word| u32::from_le_bytes(quads[2 * word]) | u32::from_le_bytes(quads[2 * word + 1]) << 4)
}

/// The greatest magnitude, which is not finite if any element is not. Comparing bits keeps a NaN, and vectorises.
#[inline(always)]
fn greatest_magnitude(values: &[f32]) -> f32 {
    let mut greatest = MIN_MAGNITUDE.to_bits();
    for value in values {
        greatest = greatest.max(value.abs().to_bits());
    }
    f32::from_bits(greatest)
}

/// The nearest integer to a number below 2²² in magnitude, with ties to even. Adding a large number rounds away the
/// fraction, which needs no instruction that a CPU may lack.
#[inline(always)]
fn nearest_integer(x: f32) -> i32 {
    const ROUNDER: f32 = 12_582_912.0;

    (x + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

fn encode_int8(rotated: &[f32], greatest: f32, words: &mut [u32]) {
    let (scale, codes) = words.split_last_mut().expect("a row has a scale");
    let factor = 127.0 / greatest;
    for (byte, value) in bytemuck::cast_slice_mut::<_, u8>(codes).iter_mut().zip(rotated) {
        *byte = nearest_integer(value * factor) as u8 ^ ZERO_BYTE;
    }
    *scale = (greatest / 127.0).to_bits();
}

fn int4_level(code: u8) -> f32 {
    f32::from(INT4_LEVELS[usize::from(code & 15)]) - f32::from(ZERO_BYTE)
}

/// For each byte, the code whose level is nearest.
fn nearest_int4_codes() -> [u8; 256] {
    let nearest = |byte: usize| (0..16).min_by_key(|&code| usize::from(INT4_LEVELS[code]).abs_diff(byte));
    std::array::from_fn(|byte| nearest(byte).unwrap_or(0) as u8)
}

/// Chooses the scale, as the bits of a `bf16`, and the codes with the least squared error among a few candidates.
fn fit_int4_block(block: &[f32; BLOCK], nearest_codes: &[u8; 256]) -> (u16, [u8; BLOCK]) {
    /// Each candidate puts the element of the greatest magnitude here, which is near the lowest or the highest level.
    const TARGETS: [f32; 7] = [-138.0, -127.0, -117.0, -106.0, 103.0, 113.0, 124.0];

    let extreme = block.iter().fold(MIN_MAGNITUDE, |extreme, &x| if x.abs() > extreme.abs() { x } else { extreme });
    let relative = block.map(|x| x / extreme);
    let codes_for = |factor: f32| {
        relative.map(|x| nearest_codes[(nearest_integer(x * factor) + i32::from(ZERO_BYTE)).clamp(0, 255) as usize])
    };
    let (mut best_gain, mut best_scale) = (0.0, 0.0);
    for target in TARGETS {
        let levels = codes_for(target).map(int4_level);
        let (mut product, mut norm) = ([0.0; 8], [0.0; 8]);
        for (at, (level, x)) in levels.into_iter().zip(relative).enumerate() {
            product[at % 8] += level * x;
            norm[at % 8] += level * level;
        }
        // This is the least-squares scale for these codes, and the gain is how much of the squared norm it explains.
        let product: f32 = product.iter().sum();
        let scale = product / norm.iter().sum::<f32>();
        if scale * product > best_gain {
            (best_gain, best_scale) = (scale * product, scale);
        }
    }
    let scale = to_bf16(best_scale * extreme);
    let factor = extreme / from_bf16(scale);
    (scale, codes_for(if factor.is_finite() { factor } else { 0.0 }))
}

/// Fills `values` with the blocks of a row from `first_block` on, without undoing any rotation.
struct DecodeBlocks<'a> {
    encoding: Encoding,
    words: &'a [u32],
    stride: usize,
    depth: usize,
    first_block: usize,
    values: &'a mut [f32],
}

impl WithSimd for DecodeBlocks<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let DecodeBlocks { encoding, words, stride, depth, first_block, values } = self;
        for (block, values) in (first_block..).zip(values.as_chunks_mut::<BLOCK>().0) {
            let first = encoding.codes_position(block);
            let quads: [u32; 8] = std::array::from_fn(|quad| match encoding {
                Encoding::Int8 => words[(first + quad) * stride],
                _ => words[(first + quad / 2) * stride] >> (4 * (quad % 2)) & 0x0f0f_0f0f,
            });
            let mut bytes: [u8; BLOCK] = bytemuck::cast(quads);
            let scale_position = encoding.scale_position(block);
            let (scale, zero) = match encoding {
                Encoding::Int8 => (f32::from_bits(words[(encoding.row_words(depth) - 1) * stride]), ZERO_BYTE.into()),
                Encoding::Int4 => {
                    bytes = bytes.map(|code| INT4_LEVELS[usize::from(code & 15)]);
                    (from_bf16((words[scale_position * stride] >> (16 * (block % 2))) as u16), ZERO_BYTE.into())
                }
                Encoding::Affine4 { .. } => (
                    f32::from_bits(words[scale_position * stride]),
                    f32::from_bits(words[(scale_position + 1) * stride]),
                ),
            };
            for at in 0..BLOCK {
                values[at] = (f32::from(bytes[at]) - zero) * scale;
            }
        }
    }
}

//! Choosing the instructions of a narrow matmul, and converting its left operand to the words that they read.

use super::pack::round_row;
use super::portable::Plain;
use super::tile::{Blocks, Dot, OneRow, Strip, Sums, Tiles, Vector, WholeColumns};
use super::{Format, Matrix, PANEL};
use crate::isa::Token;
use crate::matmul::PrefetchQueue;
use crate::quantize::activations::{Quantizer, TRAILER_WORDS};
use crate::quantize::{BLOCK, Encoding};
use crate::{AlignedBytes, Isa, View};

/// What the rows of the left operand are converted to.
#[derive(Clone, Copy)]
pub(super) enum LeftForm {
    /// Floats, padded to an even depth.
    #[cfg_attr(
        not(any(target_arch = "x86_64", target_arch = "aarch64")),
        expect(dead_code, reason = "no kernel reads it")
    )]
    Floats,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86 has the instructions"))]
    Bf16,
    /// Unsigned bytes and a trailer. If they are `widened`, each word becomes two, of its even and of its odd bytes.
    Bytes {
        widened: bool,
    },
    Quantized(Quantizer),
}

impl LeftForm {
    /// The number of words in a row of `depth` elements.
    pub(super) fn row_words(self, depth: usize) -> usize {
        match self {
            Self::Floats => depth.next_multiple_of(2),
            Self::Bf16 => depth.div_ceil(2),
            Self::Bytes { widened } => (depth.div_ceil(4) << usize::from(widened)) + TRAILER_WORDS,
            Self::Quantized(quantizer) => quantizer.row_words(depth),
        }
    }

    /// What an inner loop's sums are, and how many steps it takes over this depth.
    pub(super) fn sums_and_steps(self, depth: usize) -> (Sums, usize) {
        match self {
            Self::Floats | Self::Bf16 => (Sums::Floats, depth.div_ceil(2)),
            Self::Bytes { .. } => (Sums::Integers, depth.div_ceil(4)),
            Self::Quantized(Quantizer { encoding, .. }) => {
                let per_block = if encoding == Encoding::Int8 { BLOCK / 4 } else { 1 };
                (Sums::Scaled(encoding), depth.div_ceil(BLOCK) * per_block)
            }
        }
    }

    /// Converts the rows of `block` to those of `out`, which lie `stride` words apart.
    pub(super) fn convert(self, isa: Isa, block: View<'_>, out: &mut [u32], stride: usize, scratch: &mut AlignedBytes) {
        let [rows, depth] = block.shape();
        for (row, words) in (0..rows).zip(out.chunks_exact_mut(stride)) {
            let words = &mut words[..self.row_words(depth)];
            match self {
                Self::Floats => block.read_row(row, |floats| {
                    words[..depth].copy_from_slice(floats);
                    words[depth..].fill(0);
                }),
                Self::Bf16 => block.read_row(row, |floats| round_row(isa, floats, words)),
                Self::Bytes { widened } => block.read_row(row, |bytes| copy_bytes(bytes, widened, words)),
                Self::Quantized(quantizer) => block.read_row(row, |floats| {
                    quantizer.quantize(isa, floats, scratch.floats(depth.next_multiple_of(BLOCK)), words);
                }),
            }
        }
    }
}

fn copy_bytes(bytes: &[u8], widened: bool, words: &mut [u32]) {
    let (words, [sum, _]) = words.split_last_chunk_mut::<TRAILER_WORDS>().expect("a row has a trailer");
    // Only NEON's instructions need the sum.
    if cfg!(target_arch = "aarch64") {
        *sum = bytes.iter().fold(0, |sum, &byte| sum.wrapping_add(byte.into()));
    }
    if !widened {
        let (own, padding) = bytemuck::cast_slice_mut(words).split_at_mut(bytes.len());
        own.copy_from_slice(bytes);
        return padding.fill(0);
    }
    let (quads, rest) = bytes.as_chunks::<4>();
    let last = std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0));
    let (pairs, last_pair) = words.as_chunks_mut::<2>().0.split_at_mut(quads.len());
    let split = |quad: [u8; 4]| [0, 8].map(|shift| u32::from_le_bytes(quad) >> shift & 0x00ff_00ff);
    pairs.iter_mut().zip(quads).for_each(|(pair, &quad)| *pair = split(quad));
    last_pair.fill(split(last));
}

/// An inner loop, and the left operand that it needs.
#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    pub(super) left: LeftForm,
    /// Computes a strip of at most so many panels.
    pub(super) widest: (usize, StripLoop),
    /// The same for the fewest panels that fill its registers well.
    pub(super) narrowest: (usize, StripLoop),
    /// The same for a single row.
    pub(super) one_row: (usize, StripLoop),
}

/// # Safety
/// The strip must be valid for the [`Arithmetic`] that has this loop.
type StripLoop = unsafe fn(&Strip, &mut PrefetchQueue);

impl Arithmetic {
    /// Where widening halves in registers takes time from the multiply-adds, more rows than this share one widened copy
    /// of each block.
    const MAX_ROWS_WIDENING_IN_REGISTERS: usize = 48;

    /// The arithmetic for these weights, or none if they are better widened to floats for the f32 kernel. Both give the
    /// same bits, so that choice may depend on the number of rows.
    pub(super) fn choose(isa: Isa, weights: Matrix<'_>, rows: usize) -> Option<Self> {
        match weights.format {
            Format::Bf16 if weights.allows_bf16 && isa.has_bf16() => Self::for_bf16(isa),
            Format::Bf16 | Format::F16 if isa.shares_ports && rows > Self::MAX_ROWS_WIDENING_IN_REGISTERS => None,
            Format::Bf16 => Self::widening::<true>(isa),
            Format::F16 => Self::widening::<false>(isa),
            Format::Bytes => Some(Self::for_bytes(isa, weights)),
            Format::Encoded(Encoding::Affine4 { quantizes_left: false }) => None,
            Format::Encoded(Encoding::Int8) => Some(Self::quantizing::<WholeColumns>(isa, Encoding::Int8)),
            Format::Encoded(encoding) => Some(Self::quantizing::<Blocks>(isa, encoding)),
        }
    }

    /// The arithmetic on pairs of `bf16`, if the CPU has any.
    pub(super) fn for_bf16(isa: Isa) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if isa.has_bf16() {
            return Some(Self::new::<super::x86::Bf16Pairs, WholeColumns, 4, 2>(LeftForm::Bf16));
        }
        let _ = isa;
        None
    }

    fn widening<const IS_BF16: bool>(isa: Isa) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        use {
            super::x86::Widened,
            std::arch::x86_64::{__m256i, __m512i},
        };

        match isa.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => Some(Self::new::<Widened<__m512i, IS_BF16>, WholeColumns, 4, 2>(LeftForm::Floats)),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => Some(Self::new::<Widened<__m256i, IS_BF16>, WholeColumns, 2, 2>(LeftForm::Floats)),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => Some(Self::new::<super::neon::Widened<IS_BF16>, WholeColumns, 4, 4>(LeftForm::Floats)),
            Token::Portable => None,
        }
    }

    fn for_bytes(isa: Isa, weights: Matrix<'_>) -> Self {
        #[cfg(target_arch = "x86_64")]
        if isa.saturates_pairs() && weights.has_large_pairs() {
            use std::arch::x86_64::{__m256i, __m512i};

            use super::x86::AnyBytes;

            let left = LeftForm::Bytes { widened: true };
            return match isa.token {
                Token::Avx512(_) => Self::new::<AnyBytes<__m512i>, WholeColumns, 4, 2>(left),
                _ => Self::new::<AnyBytes<__m256i>, WholeColumns, 2, 2>(left),
            };
        }
        let _ = weights;
        Self::on_bytes::<WholeColumns, true>(isa, LeftForm::Bytes { widened: false })
    }

    fn quantizing<K: Tiles>(isa: Isa, encoding: Encoding) -> Self {
        // Codes below 16 are too small to saturate anything.
        let bounds_pairs = isa.saturates_pairs() && encoding.is_rotated();
        Self::on_bytes::<K, false>(isa, LeftForm::Quantized(Quantizer { encoding, bounds_pairs }))
    }

    /// The fastest way to multiply unsigned bytes by signed ones, whose pairs are small if the CPU needs that.
    fn on_bytes<K: Tiles, const SIGNED_WEIGHTS: bool>(isa: Isa, left: LeftForm) -> Self {
        #[cfg(target_arch = "x86_64")]
        use {
            super::x86::{SmallPairs, Vnni},
            std::arch::x86_64::{__m256i, __m512i},
        };

        match (isa.token, isa.has_dot_product()) {
            #[cfg(target_arch = "x86_64")]
            (Token::Avx512(_), true) => Self::new::<Vnni<__m512i, SIGNED_WEIGHTS>, K, 4, 2>(left),
            #[cfg(target_arch = "x86_64")]
            (Token::Avx512(_), false) => Self::new::<SmallPairs<__m512i, SIGNED_WEIGHTS>, K, 4, 2>(left),
            #[cfg(target_arch = "x86_64")]
            (Token::Avx2(_), true) => Self::new::<Vnni<__m256i, SIGNED_WEIGHTS>, K, 2, 2>(left),
            #[cfg(target_arch = "x86_64")]
            (Token::Avx2(_), false) => Self::new::<SmallPairs<__m256i, SIGNED_WEIGHTS>, K, 2, 2>(left),
            #[cfg(target_arch = "aarch64")]
            (Token::Neon(_), true) => Self::new::<super::neon::DotProduct<SIGNED_WEIGHTS>, K, 4, 4>(left),
            _ => Self::new::<Plain<SIGNED_WEIGHTS>, K, 1, 1>(left),
        }
    }

    /// The loops whose tiles are `WIDEST` and `NARROWEST` vectors wide.
    fn new<D: Dot, K: Tiles, const WIDEST: usize, const NARROWEST: usize>(left: LeftForm) -> Self {
        let panels = |vectors: usize| vectors * D::Vector::LANES / PANEL;
        let widest: (usize, StripLoop) = (panels(WIDEST), D::with_features::<K, WIDEST>);
        Self {
            left,
            widest,
            narrowest: (panels(NARROWEST), D::with_features::<K, NARROWEST>),
            // A single row is as fast as its weights arrive, which they do sooner from several panels at once.
            one_row: if const { D::Vector::LANES != 8 } {
                widest
            } else if const { K::SUMS_PER_VECTOR == 1 } {
                (panels(8), D::with_features::<OneRow<K>, 8>)
            } else {
                (panels(4), D::with_features::<OneRow<K>, 4>)
            },
        }
    }
}

impl Matrix<'_> {
    /// Whether any column of [`Format::Bytes`] is marked.
    #[cfg(target_arch = "x86_64")]
    fn has_large_pairs(self) -> bool {
        (0..self.shape[1].div_ceil(PANEL)).any(|panel| self.panel(panel).last() != Some(&[0; PANEL]))
    }
}

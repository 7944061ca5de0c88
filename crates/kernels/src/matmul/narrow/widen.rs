//! Widening a block of narrow weights to floats, so that the f32 kernel can multiply many rows by it.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::{Format, Matrix, PANEL};
use crate::Isa;
use crate::element::elements;
use crate::lanewise::halves::from_f16;
use crate::matmul::microkernel::panel_width;
use crate::quantize::{BLOCK, Encoding};
use crate::simd::{prefetch_l2, unroll};

/// Writes a range of the rows of `matrix` as floats, in the layout of [`pack`](crate::matmul::pack). The range starts at
/// a multiple of [`BLOCK`].
///
/// # Panics
/// Unless the weights are halves or [`Encoding::Affine4`].
pub(in crate::matmul) fn widen(isa: Isa, matrix: Matrix<'_>, rows: Range<usize>, out: &mut [f32]) {
    assert!(rows.start.is_multiple_of(BLOCK), "the rows start inside a block");
    isa.dispatch(Widen { matrix, rows, out });
}

struct Widen<'a> {
    matrix: Matrix<'a>,
    rows: Range<usize>,
    out: &'a mut [f32],
}

impl WithSimd for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Widen { matrix, rows, out } = self;
        let cols = matrix.shape[1].next_multiple_of(S::F32_LANES);
        for first in (0..cols).step_by(S::F32_LANES) {
            let (lines, lane) = (matrix.panel(first / PANEL), first % PANEL);
            let left = first / panel_width::<S>() * panel_width::<S>();
            let width = panel_width::<S>().min(cols - left);
            let out = &mut out[left * rows.len()..][..width * rows.len()];
            let mut column = Column { rest: out.get_mut(first - left..).unwrap_or_default(), stride: width };
            // The same lines of the next panel are prefetched.
            let next_panel = size_of_val(lines);
            match matrix.format {
                Format::F16 => {
                    for halves in &elements::<[u16; PANEL]>(bytemuck::cast_slice(lines))[rows.clone()] {
                        prefetch_l2(halves.as_ptr().addr() + next_panel);
                        column.push::<S>(widen_f16::<S>(&halves[lane..][..S::F32_LANES]));
                    }
                }
                Format::Bf16 => {
                    for line in &lines[rows.start / 2..rows.end.div_ceil(2)] {
                        prefetch_l2(line.as_ptr().addr() + next_panel);
                        let words = vector_of::<S>(line, lane);
                        column.push::<S>(map_lanes::<S>(words, |_, word| f32::from_bits(word << 16)));
                        column.push::<S>(map_lanes::<S>(words, |_, word| f32::from_bits(word & 0xffff_0000)));
                    }
                }
                Format::Encoded(Encoding::Affine4 { .. }) => {
                    for [scales, zeros, codes @ ..] in
                        &lines.as_chunks::<6>().0[rows.start / BLOCK..rows.end.div_ceil(BLOCK)]
                    {
                        let (scales, zeros) = (vector_of::<S>(scales, lane), vector_of::<S>(zeros, lane));
                        for line in codes {
                            const CODES: usize = 8;

                            prefetch_l2(line.as_ptr().addr() + next_panel);
                            let words = vector_of::<S>(line, lane);
                            unroll!(K < CODES <= 8, {
                                column.push::<S>(map_lanes::<S>(words, |at, word| {
                                    let code = (word >> (K % 4 * 8 + K / 4 * 4) & 15) as i32 as f32;
                                    (code - f32::from_bits(zeros[at])) * f32::from_bits(scales[at])
                                }));
                            });
                        }
                    }
                }
                format => panic!("{format:?} is never widened"),
            }
        }
    }
}

/// The rows that are still to be written, of one vector of columns.
struct Column<'a> {
    rest: &'a mut [f32],
    stride: usize,
}

impl Column<'_> {
    /// Writes the next row from the first vector of `floats`, unless it is padding after the last row.
    #[inline(always)]
    fn push<S: Simd>(&mut self, floats: [f32; PANEL]) {
        if let Some(row) = self.rest.get_mut(..S::F32_LANES) {
            row.copy_from_slice(&floats[..S::F32_LANES]);
            self.rest = std::mem::take(&mut self.rest).get_mut(self.stride..).unwrap_or_default();
        }
    }
}

/// The vector of a line that starts at `lane`, followed by zeros.
#[inline(always)]
fn vector_of<S: Simd>(line: &[u32; PANEL], lane: usize) -> [u32; PANEL] {
    let mut words = [0; PANEL];
    words[..S::F32_LANES].copy_from_slice(&line[lane..][..S::F32_LANES]);
    words
}

/// Converts the first vector of `words`.
#[inline(always)]
fn map_lanes<S: Simd>(words: [u32; PANEL], convert: impl Fn(usize, u32) -> f32) -> [f32; PANEL] {
    let mut floats = [0.0; PANEL];
    for at in 0..S::F32_LANES {
        floats[at] = convert(at, words[at]);
    }
    floats
}

/// Converts one vector of halves.
#[inline(always)]
fn widen_f16<S: Simd>(halves: &[u16]) -> [f32; PANEL] {
    let mut floats = [0.0; PANEL];
    #[cfg(target_arch = "x86_64")]
    if const { S::F32_LANES >= 8 } {
        for (from, to) in halves.as_chunks::<8>().0.iter().zip(floats.as_chunks_mut::<8>().0) {
            // SAFETY: an `Isa` with vectors of this width has F16C.
            *to = bytemuck::cast(unsafe { std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(*from)) });
        }
        return floats;
    }
    for at in 0..S::F32_LANES {
        floats[at] = from_f16(halves[at]);
    }
    floats
}

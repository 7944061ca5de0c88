//! The inner loops of narrow matmuls. Each keeps a tile of the result in registers, as the f32 microkernel does.

use std::marker::PhantomData;

use super::PANEL;
use crate::matmul::PrefetchQueue;
use crate::quantize::activations::BLOCK_WORDS;
use crate::quantize::{Encoding, INT4_LEVELS, ZERO_BYTE};
use crate::simd::{prefetch_l2, unroll};

/// A SIMD register, whose 32-bit lanes hold floats, integers or bytes.
///
/// # Safety
/// Each function needs a CPU that has the register's instructions, and memory for what it loads or stores.
pub(super) trait Vector: Copy {
    const LANES: usize;

    unsafe fn load(from: *const u32) -> Self;
    unsafe fn store(self, to: *mut u32);
    unsafe fn splat(word: u32) -> Self;
    /// Converts signed integers.
    unsafe fn to_floats(self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    /// `self · factor + term`, in floats.
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The `bf16` in the low or the high half of each lane, as a float.
    unsafe fn widen_bf16(self, is_high: bool) -> Self;
    /// Replaces each byte by the entry of `table` that its low or its high four bits select.
    unsafe fn look_up_nibbles(self, is_high: bool, table: &[u8; 16]) -> Self;
}

/// A way to add the products of one word of a left row with a line of weights to a vector of sums.
///
/// # Safety
/// Each function needs a CPU that has its instructions, and memory for what it loads.
pub(super) trait Dot {
    type Vector: Vector;

    /// The most rows of a tile.
    const ROWS: usize;
    /// How many words of the left row each word of weights meets. It is 2 where the left operand is wider.
    const PARTS: usize = 1;
    /// What [`add`](Self::add) subtracts from each weight, if it has to change their signedness.
    const BIAS: i32 = 0;

    /// The weights for one part, from the columns of `line` that start at `lane`.
    #[inline(always)]
    unsafe fn weights(line: *const u32, lane: usize, _part: usize) -> Self::Vector {
        // SAFETY: the caller guarantees the line.
        unsafe { Self::Vector::load(line.add(lane)) }
    }

    unsafe fn add(sums: Self::Vector, left: Self::Vector, weights: Self::Vector) -> Self::Vector;

    /// Calls `K::run` with the target features that the other functions need.
    unsafe fn with_features<K: Tiles, const V: usize>(strip: &Strip, queue: &mut PrefetchQueue);
}

/// Defines [`Dot::with_features`].
macro_rules! with_features {
    ($($features:literal)?) => {
        $(#[target_feature(enable = $features)])?
        #[inline(never)]
        unsafe fn with_features<K: Tiles, const V: usize>(strip: &Strip, queue: &mut PrefetchQueue) {
            // SAFETY: the caller guarantees the strip and the features.
            unsafe { K::run::<Self, V>(strip, queue) }
        }
    };
}

pub(super) use with_features;

/// What the integers or floats in a tile's registers stand for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sums {
    Floats,
    /// Floats, which continue from those in memory.
    MoreFloats,
    /// Integers. The left rows have a trailer.
    Integers,
    /// Sums of quantised rows and columns, which are scaled to floats.
    Scaled(Encoding),
}

/// The operands of a column of tiles. Strides count words.
pub(super) struct Strip {
    pub(super) kind: Sums,
    pub(super) rows: usize,
    /// The number of lines of weights, or of their blocks in a 4-bit encoding.
    pub(super) steps: usize,
    pub(super) left: *const u32,
    pub(super) left_stride: usize,
    /// The first line of each panel that the widest tile covers. Past the last panel, that one is repeated.
    pub(super) panels: [*const u32; 4],
    /// Where the prefetches start, and how far apart the panels are.
    pub(super) prefetched: *const u32,
    pub(super) panel_words: usize,
    pub(super) sums: *mut u32,
    pub(super) sums_stride: usize,
}

/// The prefetches of a strip, which are spread evenly over the steps of all its tiles. They go through several panels side by
/// side, since a core reads memory much faster at several places than at one.
pub(super) struct NextPanels {
    address: usize,
    /// How far the address moves for each line that a tile reads.
    stride: usize,
    panel_bytes: usize,
}

impl NextPanels {
    #[inline(always)]
    fn advance<T: Vector, const V: usize>(&mut self) {
        unroll!(J < V <= 8, {
            if const { (J * T::LANES).is_multiple_of(PANEL) } {
                prefetch_l2(self.address.wrapping_add(J * T::LANES / PANEL * self.panel_bytes));
            }
        });
        self.address = self.address.wrapping_add(self.stride);
    }
}

/// An inner loop.
///
/// # Safety
/// The strip must be valid for the functions' `Dot` and for `V` vectors of columns, and the CPU must have that `Dot`.
pub(super) trait Tiles {
    /// A further limit on the rows of a tile.
    const ROWS: usize;
    /// How many registers each vector of the result takes.
    const SUMS_PER_VECTOR: usize = 1;

    /// Computes the tile of `R` rows whose first left row and first sums are given.
    unsafe fn tile<D: Dot, const R: usize, const V: usize>(
        strip: &Strip,
        left: *const u32,
        sums: *mut u32,
        next: &mut NextPanels,
    );

    /// Computes all tiles of a strip.
    #[inline(always)]
    unsafe fn run<D: Dot, const V: usize>(strip: &Strip, queue: &mut PrefetchQueue) {
        /// The most cache lines that are prefetched from the queue between two tiles.
        const PREFETCH_BURST: usize = 16;

        let tiles = strip.rows.div_ceil(D::ROWS.min(Self::ROWS));
        let next = &mut NextPanels {
            address: strip.prefetched.addr(),
            stride: (4 * PANEL).div_ceil(tiles),
            panel_bytes: 4 * strip.panel_words,
        };
        let mut top = 0;
        while top < strip.rows {
            if !queue.is_empty() {
                queue.issue(PREFETCH_BURST.min(strip.steps / 2));
            }
            // The last two tiles share their rows evenly, so that each has enough independent sums.
            let height = match (strip.rows - top, D::ROWS.min(Self::ROWS)) {
                (rest, most) if rest <= most => rest,
                (rest, most) => most.min(rest.div_ceil(2)),
            };
            macro_rules! tile_of_height {
                ($($rows:literal)+) => {
                    match height {
                        $($rows if const { $rows <= D::ROWS && $rows <= Self::ROWS } => {
                            // SAFETY: the caller guarantees the strip, which has these rows.
                            unsafe {
                                let (left, sums) = (strip.left.add(top * strip.left_stride), strip.sums.add(top * strip.sums_stride));
                                Self::tile::<D, $rows, V>(strip, left, sums, next);
                            }
                        })+
                        _ => unreachable!("no tile is higher"),
                    }
                };
            }
            tile_of_height!(1 2 3 4 5 6);
            top += height;
        }
    }
}

/// The loop `K` for a single row, which has registers to spare for more panels.
pub(super) struct OneRow<K>(PhantomData<K>);

impl<K: Tiles> Tiles for OneRow<K> {
    const ROWS: usize = 1;

    #[inline(always)]
    unsafe fn tile<D: Dot, const R: usize, const V: usize>(
        strip: &Strip,
        left: *const u32,
        sums: *mut u32,
        next: &mut NextPanels,
    ) {
        // SAFETY: the caller's obligations are the same.
        unsafe { K::tile::<D, R, V>(strip, left, sums, next) }
    }
}

/// Runs a statement for each row `I` and each vector `J` of a tile.
macro_rules! for_each_vector {
    ($body:expr) => {
        unroll!(I < R <= 6, { unroll!(J < V <= 8, { $body }) })
    };
}

impl Strip {
    /// The line with this index in the panel of a tile's vector, and the vector's first lane in it.
    #[inline(always)]
    fn line<T: Vector>(&self, vector: usize, index: usize) -> (*const u32, usize) {
        (self.panels[vector * T::LANES / PANEL].wrapping_add(index * PANEL), vector * T::LANES % PANEL)
    }

    /// # Safety
    /// The panels must have the line, and the CPU the register.
    #[inline(always)]
    unsafe fn load<T: Vector>(&self, vector: usize, index: usize) -> T {
        let (line, lane) = self.line::<T>(vector, index);
        // SAFETY: the caller guarantees it.
        unsafe { T::load(line.add(lane)) }
    }
}

/// The inner loop whose sums run over the whole depth.
pub(super) struct WholeColumns;

impl Tiles for WholeColumns {
    const ROWS: usize = 6;

    #[inline(always)]
    unsafe fn tile<D: Dot, const R: usize, const V: usize>(
        strip: &Strip,
        left: *const u32,
        out: *mut u32,
        next: &mut NextPanels,
    ) {
        let Strip { kind, steps, left_stride, sums_stride, .. } = *strip;
        let lanes = D::Vector::LANES;
        // SAFETY: the caller guarantees the rows with any trailers, the panels with any scales, and the sums.
        unsafe {
            let trailers = left.add(steps * D::PARTS);
            let zero = D::Vector::splat(0);
            let mut sums = [[zero; V]; R];
            if kind == Sums::MoreFloats {
                for_each_vector!(sums[I][J] = D::Vector::load(out.add(I * sums_stride + J * lanes)));
            } else if kind != Sums::Floats {
                // Where every weight is too large by some amount, a sum is too large by that times the sum of its row.
                let excess = if kind == Sums::Integers { 0 } else { i32::from(ZERO_BYTE) } - D::BIAS;
                for_each_vector!(
                    sums[I][J] = D::Vector::splat((*trailers.add(I * left_stride)).wrapping_mul(-excess as u32))
                );
            }
            // Each part loads the line again. If LLVM knew that, it would keep the line in registers and spill sums instead.
            let opaque_zero = if const { D::PARTS > 1 } { std::hint::black_box(0) } else { 0 };
            for step in 0..steps {
                next.advance::<D::Vector, V>();
                for part in 0..D::PARTS {
                    let mut weights = [zero; V];
                    unroll!(J < V <= 8, {
                        let (line, lane) = strip.line::<D::Vector>(J, step);
                        weights[J] = D::weights(line.add(part * opaque_zero), lane, part);
                    });
                    unroll!(I < R <= 6, {
                        let word = D::Vector::splat(*left.add(I * left_stride + step * D::PARTS + part));
                        unroll!(J < V <= 8, { sums[I][J] = D::add(sums[I][J], word, weights[J]) });
                    });
                }
            }
            if let Sums::Scaled(_) = kind {
                for_each_vector!({
                    let row_scale = D::Vector::splat(*trailers.add(I * left_stride + 1));
                    sums[I][J] = sums[I][J].to_floats().mul(strip.load(J, steps)).mul(row_scale);
                });
            }
            for_each_vector!(sums[I][J].store(out.add(I * sums_stride + J * lanes)));
        }
    }
}

/// The inner loop for 4-bit weights. It looks their bytes up, and adds each block's scaled integer sums to floats.
pub(super) struct Blocks;

impl Tiles for Blocks {
    const ROWS: usize = 4;
    const SUMS_PER_VECTOR: usize = 2;

    #[inline(always)]
    unsafe fn tile<D: Dot, const R: usize, const V: usize>(
        strip: &Strip,
        left: *const u32,
        out: *mut u32,
        next: &mut NextPanels,
    ) {
        const CODES: [u8; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

        let Strip { kind: Sums::Scaled(encoding), steps, left_stride, sums_stride, .. } = *strip else {
            unreachable!("blocks have scales")
        };
        let has_zero_points = encoding != Encoding::Int4;
        let levels = if has_zero_points { &CODES } else { &INT4_LEVELS };
        let excess = if has_zero_points { 0 } else { i32::from(ZERO_BYTE) } - D::BIAS;
        // SAFETY: the caller guarantees this many blocks in each row and panel, and the sums.
        unsafe {
            let zero = D::Vector::splat(0);
            let mut totals = [[zero; V]; R];
            for block in 0..steps {
                let left = left.add(block * BLOCK_WORDS);
                let trailers = left.add(BLOCK_WORDS - 2);
                let mut sums = [[zero; V]; R];
                for_each_vector!(
                    sums[I][J] = D::Vector::splat((*trailers.add(I * left_stride)).wrapping_mul(-excess as u32))
                );
                let first = encoding.codes_position(block);
                for line in 0..4 {
                    next.advance::<D::Vector, V>();
                    for part in 0..2 {
                        let mut weights = [zero; V];
                        unroll!(J < V <= 8, {
                            weights[J] = strip.load::<D::Vector>(J, first + line).look_up_nibbles(part == 1, levels);
                        });
                        unroll!(I < R <= 6, {
                            let word = D::Vector::splat(*left.add(I * left_stride + 2 * line + part));
                            unroll!(J < V <= 8, { sums[I][J] = D::add(sums[I][J], word, weights[J]) });
                        });
                    }
                }

                let header = encoding.scale_position(block);
                let mut scales = [zero; V];
                unroll!(J < V <= 8, { scales[J] = strip.load(J, header) });
                for_each_vector!(sums[I][J] = sums[I][J].to_floats());
                if block % 2 == 0 || has_zero_points {
                    next.advance::<D::Vector, V>();
                }
                if has_zero_points {
                    next.advance::<D::Vector, V>();
                    for_each_vector!({
                        let negated_sum = D::Vector::splat((*trailers.add(I * left_stride)).wrapping_neg());
                        sums[I][J] = negated_sum.to_floats().mul_add(strip.load(J, header + 1), sums[I][J]);
                    });
                } else {
                    unroll!(J < V <= 8, { scales[J] = scales[J].widen_bf16(block % 2 == 1) });
                }
                for_each_vector!({
                    let row_scale = D::Vector::splat(*trailers.add(I * left_stride + 1));
                    totals[I][J] = sums[I][J].mul(scales[J]).mul_add(row_scale, totals[I][J]);
                });
            }
            for_each_vector!(totals[I][J].store(out.add(I * sums_stride + J * D::Vector::LANES)));
        }
    }
}

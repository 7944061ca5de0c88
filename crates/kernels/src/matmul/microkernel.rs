//! The GEMM microkernel. It computes a tile of the result, a few rows by a few vectors, in registers.

use pulp::{Simd, WithSimd};

use super::PrefetchQueue;
use crate::Isa;
use crate::simd::{CACHE_LINE, MAX_LANES, SimdExt, prefetch, prefetch_l2, unroll};

/// The maximum number of rows in a tile (MR in BLIS).
pub(super) const TILE_ROWS: usize = 6;

/// The depth that a tile of two vectors covers between bursts of prefetches: about 400 cycles.
const PREFETCH_INTERVAL: usize = 64;
/// The number of cache lines in a burst. More would stall on the core's line fill buffers.
const PREFETCH_BURST: usize = 14;

/// The maximum number of columns in a tile (NR in BLIS), which is the width of a packed panel.
pub(super) const fn panel_width<S: Simd>() -> usize {
    S::F32_LANES * if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// [`panel_width`] for an instruction set that is chosen at run time.
#[inline]
pub(crate) fn panel_width_of(isa: Isa) -> usize {
    struct PanelWidth;

    impl WithSimd for PanelWidth {
        type Output = usize;

        #[inline(always)]
        fn with_simd<S: Simd>(self, _: S) -> usize {
            panel_width::<S>()
        }
    }
    isa.with_token(PanelWidth)
}

/// The operands of a column of tiles, which all use the same panel of `b`. Strides count floats.
pub(super) struct Strip<'a> {
    pub(super) cols: usize,
    pub(super) depth: usize,
    /// The start of each row of the left operand.
    pub(super) a: &'a [*const f32],
    /// The stride of the left operand along the depth.
    pub(super) a_stride: usize,
    pub(super) b: *const f32,
    /// The stride of the right operand along the depth.
    pub(super) b_stride: usize,
    /// The start of each row of the result. The strip begins at column `first_col` of these rows.
    pub(super) c: &'a [*mut f32],
    pub(super) first_col: usize,
    /// Whether to start from the values in `c`, rather than from zero.
    pub(super) accumulate: bool,
    /// A panel that a later strip will read, if that is probably not in cache.
    pub(super) next_panel: Option<PanelPrefetch>,
}

/// The progress of prefetching a panel, which is spread evenly over the tiles of a strip.
#[derive(Clone, Copy, Default)]
pub(super) struct PanelPrefetch {
    pub(super) address: usize,
    /// How many bytes the address advances per unit of depth.
    pub(super) stride: usize,
}

impl Strip<'_> {
    /// Computes `c[i][first_col + j] += a[i][k·a_stride] · b[k·b_stride + j]` for ascending `k`.
    ///
    /// # Safety
    /// For every row `i`, `j < cols` and `k < depth`, those elements of `a` must be readable and
    /// those of `c` writable. Those of `b` must be readable, with `cols` rounded up to whole vectors.
    #[inline(always)]
    pub(super) unsafe fn run<S: Simd>(&self, s: S, queue: &mut PrefetchQueue) {
        let strip = self;
        match self.cols.div_ceil(S::F32_LANES) {
            1 => s.run(Tiles::<1> { strip, queue }),
            2 => s.run(Tiles::<2> { strip, queue }),
            3 if const { S::REGISTER_COUNT >= 32 } => s.run(Tiles::<3> { strip, queue }),
            4 if const { S::REGISTER_COUNT >= 32 } => s.run(Tiles::<4> { strip, queue }),
            _ => unreachable!("a strip is no wider than a panel"),
        }
    }

    /// Computes the tile of `R` rows and `V` vectors that starts at row `top`.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and `V` must be the fewest vectors that cover the columns.
    #[inline(always)]
    unsafe fn tile<S: Simd, const R: usize, const V: usize>(
        &self,
        s: S,
        top: usize,
        queue: &mut PrefetchQueue,
        next_panel: &mut PanelPrefetch,
    ) {
        let Strip { cols, depth, a_stride, b, b_stride, first_col, accumulate, .. } = *self;
        let (a, c) = (&self.a[top..top + R], &self.c[top..top + R]);
        let a: [*const f32; R] = std::array::from_fn(|i| a[i]);
        let lanes = S::F32_LANES;
        let last_cols = cols - (V - 1) * lanes;
        let is_full_width = last_cols == lanes;
        let zero = s.splat_f32s(0.0);
        let mut sums = [[zero; V]; R];
        // SAFETY: the caller guarantees every element that is accessed, and a partial vector of `c` is masked.
        unsafe {
            // Runs a statement for each vector of the tile, given its address in `c`.
            macro_rules! for_each_vector {
                (|$at:ident| $body:expr) => {
                    unroll!(I < R <= 6, {
                        unroll!(J < V <= 4, {
                            let $at = c[I].add(first_col + J * lanes);
                            $body;
                        })
                    })
                };
            }
            if !accumulate {
                for_each_vector!(|at| prefetch(at));
            } else if is_full_width {
                for_each_vector!(|at| sums[I][J] = s.load(at));
            } else {
                let mask = s.prefix_mask(last_cols);
                for_each_vector!(
                    |at| sums[I][J] = if const { J + 1 < V } { s.load(at) } else { s.load_masked(mask, at) }
                );
            }
            let mut done = 0;
            while done < depth {
                let mut count = depth - done;
                if !queue.is_empty() {
                    // Without this hint, LLVM takes the prefetch loops for the hottest ones because they are
                    // nested deepest, and spills registers that the multiply-add loop needs.
                    cold_path();
                    queue.issue(PREFETCH_BURST);
                    count = count.min(PREFETCH_INTERVAL * 2 / V.max(2));
                }
                let mut a_offset = done * a_stride;
                let mut b = b.wrapping_add(done * b_stride);
                // Without `black_box`, LLVM would spend registers in the inner loop on tracking the
                // addresses that the next iteration of this loop starts from.
                done = std::hint::black_box(done + count);
                macro_rules! rank_1_update {
                    () => {
                        let mut b_row = [zero; V];
                        unroll!(J < V <= 4, { b_row[J] = s.load(b.add(J * lanes)) });
                        unroll!(I < R <= 6, {
                            let factor = s.splat_f32s(*a[I].add(a_offset));
                            unroll!(J < V <= 4, { sums[I][J] = s.fma(factor, b_row[J], sums[I][J]) });
                        });
                        a_offset += a_stride;
                        b = b.wrapping_add(b_stride);
                    };
                }
                if S::IS_PORTABLE || self.next_panel.is_none() {
                    for _ in 0..count {
                        rank_1_update!();
                    }
                    continue;
                }
                let PanelPrefetch { mut address, stride } = *next_panel;
                for _ in 0..count {
                    prefetch_l2(address);
                    if const { V * S::F32_LANES > 2 * MAX_LANES } {
                        prefetch_l2(address + CACHE_LINE);
                    }
                    address += stride;
                    rank_1_update!();
                }
                next_panel.address = address;
            }
            if is_full_width {
                for_each_vector!(|at| s.store(at, sums[I][J]));
            } else {
                for_each_vector!(|at| if const { J + 1 < V } {
                    s.store(at, sums[I][J])
                } else {
                    s.store_prefix(last_cols, at, sums[I][J])
                });
            }
        }
    }
}

/// Tells LLVM that the calling branch is rarely taken.
#[cold]
#[inline]
fn cold_path() {}

/// Computes all tiles of a strip that is `V` vectors wide. Only [`Strip::run`] constructs this.
struct Tiles<'a, const V: usize> {
    strip: &'a Strip<'a>,
    queue: &'a mut PrefetchQueue,
}

impl<const V: usize> WithSimd for Tiles<'_, V> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Tiles { strip, queue } = self;
        let rows = strip.a.len();
        let next_panel = &mut strip.next_panel.unwrap_or_default();
        if next_panel.stride > 0 && rows > TILE_ROWS {
            next_panel.stride = next_panel.stride.div_ceil(rows.div_ceil(TILE_ROWS));
        }
        let mut top = 0;
        while top < rows {
            // The last two tiles share their rows evenly, since a tile of very few rows has too few
            // independent sums to hide the latency of a multiply-add.
            let height = match rows - top {
                rest if rest <= TILE_ROWS => rest,
                rest if rest < 2 * TILE_ROWS => rest / 2,
                _ => TILE_ROWS,
            };
            // SAFETY: the caller of `Strip::run` guarantees the memory, and `Strip::run` chose `V`.
            unsafe {
                match height {
                    1 => strip.tile::<S, 1, V>(s, top, queue, next_panel),
                    2 => strip.tile::<S, 2, V>(s, top, queue, next_panel),
                    3 => strip.tile::<S, 3, V>(s, top, queue, next_panel),
                    4 => strip.tile::<S, 4, V>(s, top, queue, next_panel),
                    5 => strip.tile::<S, 5, V>(s, top, queue, next_panel),
                    _ => strip.tile::<S, 6, V>(s, top, queue, next_panel),
                }
            }
            top += height;
        }
    }
}

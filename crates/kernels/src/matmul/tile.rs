//! The innermost kernel: a few rows of the product, a few vectors wide, held in registers.

use pulp::{Simd, WithSimd};

use super::PrefetchQueue;
use crate::lanes::{LINE, Lanes, MAX_LANES, prefetch, prefetch_far};

/// The most rows of a tile.
pub(super) const TILE_ROWS: usize = 6;

/// Steps in depth between bursts of fetching ahead, for a tile of two vectors: about 400 cycles.
const STRETCH: usize = 64;
/// Lines in a burst. More would wait for the core's miss buffers.
const LINES_AHEAD: usize = 14;

/// The most columns of a tile, which is the width of a packed panel.
pub(super) const fn panel_width<S: Simd>() -> usize {
    S::F32_LANES * if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The operands of a column of tiles, which share one panel. Steps count floats.
pub(super) struct Strip<'a> {
    pub(super) cols: usize,
    pub(super) depth: usize,
    /// The start of each row.
    pub(super) a: &'a [*const f32],
    pub(super) a_step: usize,
    pub(super) b: *const f32,
    pub(super) b_step: usize,
    /// The start of each row, `left` columns before the strip.
    pub(super) c: &'a [*mut f32],
    pub(super) left: usize,
    /// Whether to continue the sums in `c`, rather than start from zero.
    pub(super) resume: bool,
    /// Whether to fetch as much memory again as `b` has, from its end on, for the next strip.
    pub(super) streams: bool,
}

impl Strip<'_> {
    /// Computes `c[i][left + j] += a[i][k·a_step] · b[k·b_step + j]` for ascending `k`.
    ///
    /// # Safety
    /// For every row `i`, `j < cols` and `k < depth`, those elements of `a` must be readable and
    /// those of `c` writable. So must `b` be readable, with `cols` rounded up to whole vectors.
    #[inline(always)]
    pub(super) unsafe fn run<S: Simd>(&self, s: S, prefetch_queue: &mut PrefetchQueue) {
        match self.cols.div_ceil(S::F32_LANES) {
            1 => s.vectorize(Tiles::<1>(self, prefetch_queue)),
            2 => s.vectorize(Tiles::<2>(self, prefetch_queue)),
            3 if S::REGISTER_COUNT >= 32 => s.vectorize(Tiles::<3>(self, prefetch_queue)),
            4 if S::REGISTER_COUNT >= 32 => s.vectorize(Tiles::<4>(self, prefetch_queue)),
            _ => unreachable!("a strip is no wider than a panel"),
        }
    }

    /// # Safety
    /// As for [`run`](Self::run), and `V` vectors must just cover the columns.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    unsafe fn tile<S: Simd, const R: usize, const V: usize>(
        &self,
        s: S,
        top: usize,
        prefetch_queue: &mut PrefetchQueue,
        stream: &mut [usize; 2],
    ) {
        let Strip { cols, depth, a_step, b, b_step, left, resume, .. } = *self;
        let (a, c) = (&self.a[top..top + R], &self.c[top..top + R]);
        let a: [*const f32; R] = std::array::from_fn(|i| a[i]);
        let (lanes, is_whole) = (S::F32_LANES, cols == V * S::F32_LANES);
        let mut sums = [[s.splat_f32s(0.0); V]; R];
        // SAFETY: the caller vouches for every element touched, and a partial vector of `c` is masked.
        unsafe {
            for i in 0..R {
                for v in 0..V {
                    let at = c[i].add(left + v * lanes);
                    match resume {
                        true if v + 1 < V || is_whole => sums[i][v] = s.load(at),
                        true => sums[i][v] = s.load_masked(s.first_lanes(cols - v * lanes), at),
                        false => prefetch(at),
                    }
                }
            }
            let mut done = 0;
            while done < depth {
                let mut stretch = depth - done;
                if !prefetch_queue.is_empty() {
                    prefetch_queue.fetch(LINES_AHEAD);
                    stretch = stretch.min(STRETCH * 2 / V.max(2));
                }
                let (mut offset, mut b) = (done * a_step, b.wrapping_add(done * b_step));
                // Opaque, or the loop would also keep up the addresses that the next one starts from.
                done = std::hint::black_box(done + stretch);
                macro_rules! step {
                    () => {
                        let mut row = [s.splat_f32s(0.0); V];
                        for v in 0..V {
                            row[v] = s.load(b.add(v * lanes));
                        }
                        for i in 0..R {
                            let factor = s.splat_f32s(*a[i].add(offset));
                            for v in 0..V {
                                sums[i][v] = s.fma(factor, row[v], sums[i][v]);
                            }
                        }
                        offset += a_step;
                        b = b.wrapping_add(b_step);
                    };
                }
                if !self.streams {
                    for _ in 0..stretch {
                        step!();
                    }
                    continue;
                }
                let [mut next, pace] = *stream;
                for _ in 0..stretch {
                    for line in 0..(V * lanes).div_ceil(2 * MAX_LANES) {
                        prefetch_far(next + line * LINE);
                    }
                    next += pace;
                    step!();
                }
                stream[0] = next;
            }
            for i in 0..R {
                for v in 0..V {
                    let at = c[i].add(left + v * lanes);
                    match v + 1 < V || is_whole {
                        true => s.store(at, sums[i][v]),
                        false => s.store_first(cols - v * lanes, at, sums[i][v]),
                    }
                }
            }
        }
    }
}

/// A strip of `V` vectors. Only [`Strip::run`] makes one.
struct Tiles<'a, const V: usize>(&'a Strip<'a>, &'a mut PrefetchQueue);

impl<const V: usize> WithSimd for Tiles<'_, V> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let (Tiles(strip, prefetch_queue), mut top) = (self, 0);
        // The next address to fetch, and how far each step in depth moves it, so that the tiles share the work.
        let stream = &mut [0; 2];
        if strip.streams {
            let pace = (strip.b_step * size_of::<f32>()).div_ceil(strip.a.len().div_ceil(TILE_ROWS).max(1));
            *stream = [strip.b.wrapping_add(strip.depth * strip.b_step).addr(), pace];
        }
        while top < strip.a.len() {
            // The last two tiles are even, since one of few rows would wait on its own sums.
            let height = match strip.a.len() - top {
                rest if rest <= TILE_ROWS => rest,
                rest if rest < 2 * TILE_ROWS => rest / 2,
                _ => TILE_ROWS,
            };
            // SAFETY: the caller of `Strip::run` vouches for the memory, and that chose `V`.
            unsafe {
                match height {
                    1 => strip.tile::<S, 1, V>(s, top, prefetch_queue, stream),
                    2 => strip.tile::<S, 2, V>(s, top, prefetch_queue, stream),
                    3 => strip.tile::<S, 3, V>(s, top, prefetch_queue, stream),
                    4 => strip.tile::<S, 4, V>(s, top, prefetch_queue, stream),
                    5 => strip.tile::<S, 5, V>(s, top, prefetch_queue, stream),
                    _ => strip.tile::<S, 6, V>(s, top, prefetch_queue, stream),
                }
            }
            top += height;
        }
    }
}

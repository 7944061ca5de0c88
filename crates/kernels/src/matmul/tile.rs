//! The innermost kernel: a few rows of the product, a few vectors wide, held in registers.

use pulp::{Simd, WithSimd};

use crate::lanes::{Lanes, prefetch};

/// The most rows of a tile.
pub(super) const TILE_ROWS: usize = 6;

/// The most columns of a tile, which is the width of a packed panel.
pub(super) const fn panel_width<S: Simd>() -> usize {
    S::F32_LANES * if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The operands of one tile. Steps count floats.
pub(super) struct Tile {
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) depth: usize,
    pub(super) a: [*const f32; TILE_ROWS],
    pub(super) a_step: usize,
    pub(super) b: *const f32,
    pub(super) b_step: usize,
    pub(super) c: [*mut f32; TILE_ROWS],
    /// Whether to continue the sums in `c`, rather than start from zero.
    pub(super) resume: bool,
}

impl Tile {
    /// Computes `c[i][j] += a[i][k·a_step] · b[k·b_step + j]` for ascending `k`.
    ///
    /// # Safety
    /// For `i < rows`, `j < cols` and `k < depth`, those elements of `a` must be readable and those
    /// of `c` writable. So must `b` be readable, with `cols` rounded up to whole vectors.
    #[inline(always)]
    pub(super) unsafe fn run<S: Simd>(&self, s: S) {
        macro_rules! by_rows {
            ($vectors:literal) => {
                match self.rows {
                    1 => s.vectorize(Sized::<1, $vectors>(self)),
                    2 => s.vectorize(Sized::<2, $vectors>(self)),
                    3 => s.vectorize(Sized::<3, $vectors>(self)),
                    4 => s.vectorize(Sized::<4, $vectors>(self)),
                    5 => s.vectorize(Sized::<5, $vectors>(self)),
                    6 => s.vectorize(Sized::<6, $vectors>(self)),
                    _ => unreachable!("a tile has 1 to {TILE_ROWS} rows"),
                }
            };
        }
        match self.cols.div_ceil(S::F32_LANES) {
            1 => by_rows!(1),
            2 => by_rows!(2),
            3 if S::REGISTER_COUNT >= 32 => by_rows!(3),
            4 if S::REGISTER_COUNT >= 32 => by_rows!(4),
            _ => unreachable!("a tile is no wider than a panel"),
        }
    }
}

/// A tile of `R` rows and `V` vectors. Only [`Tile::run`] makes one.
struct Sized<'a, const R: usize, const V: usize>(&'a Tile);

impl<const R: usize, const V: usize> WithSimd for Sized<'_, R, V> {
    type Output = ();

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    fn with_simd<S: Simd>(self, s: S) {
        let Tile { cols, depth, a, a_step, mut b, b_step, ref c, resume, .. } = *self.0;
        let lanes = S::F32_LANES;
        let last = s.first_lanes(cols - (V - 1) * lanes);
        let mut sums = [[s.splat_f32s(0.0); V]; R];
        // SAFETY: the caller of `Tile::run` vouches for every element touched, since `R` is its
        // row count, `V` covers its columns, and the last vector of `c` is masked.
        unsafe {
            for i in 0..R {
                for v in 0..V {
                    let at = c[i].add(v * lanes);
                    if resume {
                        sums[i][v] = if v + 1 < V { s.load(at) } else { s.load_masked(last, at) };
                    } else {
                        prefetch(at);
                    }
                }
            }
            let mut offset = 0;
            for _ in 0..depth {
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
            }
            for i in 0..R {
                for v in 0..V - 1 {
                    s.store(c[i].add(v * lanes), sums[i][v]);
                }
                s.store_masked(last, c[i].add((V - 1) * lanes), sums[i][V - 1]);
            }
        }
    }
}

//! Reductions down the columns of a matrix.

use pulp::{Simd, WithSimd};

use crate::lanes::Lanes;
use crate::wide::Wide;
use crate::{Isa, View};

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReduceOp {
    /// The sum; zero for no elements.
    Sum,
    /// The maximum, or NaN if there is one; negative infinity for no elements.
    Max,
}

impl ReduceOp {
    #[inline(always)]
    pub(crate) fn identity(self) -> f32 {
        if self == ReduceOp::Sum { 0.0 } else { f32::NEG_INFINITY }
    }

    #[inline(always)]
    pub(crate) fn combine<S: Simd, const N: usize>(self, a: Wide<S, N>, b: Wide<S, N>) -> Wide<S, N> {
        if self == ReduceOp::Sum { a + b } else { a.max(b) }
    }
}

/// Rows folded in registers before they join the total. Keeps long sums accurate, and keeps the
/// rows being read few enough for the hardware to prefetch.
const BAND: usize = 32;

/// Sets each element of `out` to the fold of that column of `rows`.
pub fn reduce_rows(isa: Isa, fold: ReduceOp, rows: View<'_>, out: &mut [f32]) {
    const COLUMNS: usize = 512;

    assert_eq!(rows.cols, out.len(), "one result per column");
    out.fill(fold.identity());
    if rows.rows <= BAND * BAND {
        return isa.dispatch(FoldInto { fold, rows, out });
    }
    // A tree, in which no total has more than `BAND` terms.
    let height = BAND.pow((rows.rows - 1).ilog(BAND));
    for (left, out) in (0..).step_by(COLUMNS).zip(out.chunks_mut(COLUMNS)) {
        let partial = &mut [0.0; COLUMNS][..out.len()];
        for top in (0..rows.rows).step_by(height) {
            reduce_rows(isa, fold, rows.rows(top..rows.rows.min(top + height)).cols(left..left + out.len()), partial);
            isa.dispatch(FoldInto { fold, rows: View::new(partial, [1, out.len()]), out });
        }
    }
}

/// Adds `terms` to `sums`, element by element.
pub fn add_to(isa: Isa, terms: &[f32], sums: &mut [f32]) {
    isa.dispatch(FoldInto { fold: ReduceOp::Sum, rows: View::new(terms, [1, sums.len()]), out: sums });
}

/// Folds `rows` into `out`, which has one element per column.
struct FoldInto<'a> {
    fold: ReduceOp,
    rows: View<'a>,
    out: &'a mut [f32],
}

impl WithSimd for FoldInto<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        match self.fold {
            ReduceOp::Sum => self.run(s, ReduceOp::Sum),
            ReduceOp::Max => self.run(s, ReduceOp::Max),
        }
    }
}

impl FoldInto<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S, fold: ReduceOp) {
        let Self { rows, out, .. } = self;
        let (stride, lanes, cols, out) = (rows.float_stride(), S::F32_LANES, out.len(), out.as_mut_ptr());
        for first in (0..rows.rows).step_by(BAND) {
            let (top, height) = (rows.row(first).cast::<f32>(), BAND.min(rows.rows - first));
            let whole = cols / (4 * lanes) * (4 * lanes);
            // SAFETY: the rows are in the view, and each access is whole or masked at the last column.
            unsafe {
                for col in (0..whole).step_by(4 * lanes) {
                    let mut band = Wide::<S, 4>::splat(s, fold.identity());
                    for row in 0..height {
                        band = fold.combine(band, Wide::load(s, top.add(row * stride + col)));
                    }
                    fold.combine(Wide::load(s, out.add(col)), band).store(out.add(col));
                }
                for col in (whole..cols).step_by(lanes) {
                    let mask = s.first_lanes((cols - col).min(lanes));
                    let mut band = Wide::splat(s, fold.identity());
                    for row in 0..height {
                        band = fold.combine(band, Wide::load_masked(s, mask, top.add(row * stride + col)));
                    }
                    let total = fold.combine(Wide::load_masked(s, mask, out.add(col)), band);
                    if col + lanes <= cols {
                        total.store(out.add(col))
                    } else {
                        total.store_first(cols - col, out.add(col))
                    }
                }
            }
        }
    }
}

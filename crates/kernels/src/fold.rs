//! Reductions down the columns of a matrix.

use pulp::{Simd, WithSimd};

use crate::lanes::Lanes;
use crate::{Isa, View, math};

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fold {
    /// The sum; zero for no elements.
    Sum,
    /// The maximum, or NaN if there is one; negative infinity for no elements.
    Max,
}

impl Fold {
    #[inline(always)]
    pub(crate) fn identity<S: Simd>(self, s: S) -> S::f32s {
        s.splat_f32s(if self == Fold::Sum { 0.0 } else { f32::NEG_INFINITY })
    }

    #[inline(always)]
    pub(crate) fn combine<S: Simd>(self, s: S, a: S::f32s, b: S::f32s) -> S::f32s {
        if self == Fold::Sum { s.add_f32s(a, b) } else { math::max(s, a, b) }
    }
}

/// Rows folded in registers before they join the total. Keeps long sums accurate, and keeps the
/// rows being read few enough for the hardware to prefetch.
const BAND: usize = 32;

/// Sets each element of `out` to the fold of that column of `rows`.
pub fn fold_rows(isa: Isa, fold: Fold, rows: View<'_>, out: &mut [f32]) {
    const COLUMNS: usize = 512;

    assert_eq!(rows.cols, out.len(), "one result per column");
    out.fill(if fold == Fold::Sum { 0.0 } else { f32::NEG_INFINITY });
    if rows.rows <= BAND * BAND {
        return isa.dispatch(FoldInto { fold, rows, out });
    }
    // A tree, in which no total has more than `BAND` terms.
    let height = BAND.pow((rows.rows - 1).ilog(BAND));
    for (left, out) in (0..).step_by(COLUMNS).zip(out.chunks_mut(COLUMNS)) {
        let partial = &mut [0.0; COLUMNS][..out.len()];
        for top in (0..rows.rows).step_by(height) {
            fold_rows(isa, fold, rows.rows(top..rows.rows.min(top + height)).cols(left..left + out.len()), partial);
            isa.dispatch(FoldInto { fold, rows: View::new(partial, [1, out.len()]), out });
        }
    }
}

/// Adds `terms` to `sums`, element by element.
pub fn add_to(isa: Isa, terms: &[f32], sums: &mut [f32]) {
    isa.dispatch(FoldInto { fold: Fold::Sum, rows: View::new(terms, [1, sums.len()]), out: sums });
}

/// Folds `rows` into `out`, which has one element per column.
struct FoldInto<'a> {
    fold: Fold,
    rows: View<'a>,
    out: &'a mut [f32],
}

impl WithSimd for FoldInto<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let Self { fold, rows, out } = self;
        let stride = rows.float_stride();
        for first in (0..rows.rows).step_by(BAND) {
            let top = rows.row(first).cast::<f32>();
            for col in (0..out.len()).step_by(S::F32_LANES) {
                let mask = s.first_lanes((out.len() - col).min(S::F32_LANES));
                let mut band = fold.identity(s);
                for row in 0..BAND.min(rows.rows - first) {
                    // SAFETY: the row is in the view, and the mask stops at its last column.
                    let x = unsafe { s.load_masked(mask, top.add(row * stride + col)) };
                    band = fold.combine(s, band, x);
                }
                let total = out[col..].as_mut_ptr();
                // SAFETY: the mask stops at the end of `out`.
                unsafe {
                    s.store_masked(mask, total, fold.combine(s, s.load_masked(mask, total), band));
                }
            }
        }
    }
}

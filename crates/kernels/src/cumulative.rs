//! Running sums and products down the columns of matrices.

use pulp::{Simd, WithSimd};

use crate::element::{Number, elements, elements_mut, with_number};
use crate::{ElementKind, Isa};

/// The number of columns whose totals are kept at a time.
const BLOCK_COLS: usize = 2048;
/// A matrix with fewer columns is taken one column at a time.
const MIN_COLS: usize = 8;

/// Running totals over the rows of each of a batch of matrices. Those of `f32` are kept in `f64`.
#[derive(Clone, Copy)]
pub struct Cumulative {
    /// The kind of the elements, which must not be a half or a truth value.
    pub kind: ElementKind,
    /// The numbers of rows and columns in a matrix. Neither is zero.
    pub shape: [usize; 2],
    /// Whether the elements are multiplied, rather than added.
    pub multiplies: bool,
    /// Whether the totals run from the last row up.
    pub reverse: bool,
}

impl Cumulative {
    /// Writes the totals of `x` to `out`.
    ///
    /// # Panics
    /// If a slice is misaligned.
    pub fn run(self, isa: Isa, x: &[u8], out: &mut [u8]) {
        with_number!(self.kind, T => {
            let (x, out) = (elements::<T>(x), elements_mut::<T>(out));
            if self.multiplies { self.typed::<T, true>(isa, x, out) } else { self.typed::<T, false>(isa, x, out) }
        });
    }

    /// The index of the row that is the `step`th to be taken.
    #[inline(always)]
    fn row(self, step: usize) -> usize {
        if self.reverse { self.shape[0] - 1 - step } else { step }
    }

    fn typed<T: Number, const MULTIPLIES: bool>(self, isa: Isa, x: &[T], out: &mut [T]) {
        let [rows, cols] = self.shape;
        let mut totals = vec![T::Total::ZERO; if cols < MIN_COLS { 0 } else { cols.min(BLOCK_COLS) }];
        for (x, out) in x.chunks_exact(rows * cols).zip(out.chunks_exact_mut(rows * cols)) {
            for left in (0..cols).step_by(totals.len().max(1)) {
                let first = self.row(0) * cols + left;
                if totals.is_empty() {
                    let mut total = x[first].to_total();
                    out[first] = x[first];
                    for at in (1..rows).map(|step| self.row(step) * cols + left) {
                        total = combined::<T, MULTIPLIES>(total, x[at]);
                        out[at] = T::from_total(total);
                    }
                    continue;
                }
                let totals = &mut totals[..BLOCK_COLS.min(cols - left)];
                totals.iter_mut().zip(&x[first..]).for_each(|(total, term)| *total = term.to_total());
                out[first..][..totals.len()].copy_from_slice(&x[first..][..totals.len()]);
                for at in (1..rows).map(|step| self.row(step) * cols + left) {
                    isa.dispatch(NextRow::<T, MULTIPLIES> { totals, terms: &x[at..], out: &mut out[at..] });
                }
            }
        }
    }
}

#[inline(always)]
fn combined<T: Number, const MULTIPLIES: bool>(total: T::Total, term: T) -> T::Total {
    if MULTIPLIES { total.times(term.to_total()) } else { total.plus(term.to_total()) }
}

/// Takes one more row into the totals, and stores them.
struct NextRow<'a, T: Number, const MULTIPLIES: bool> {
    totals: &'a mut [T::Total],
    terms: &'a [T],
    out: &'a mut [T],
}

impl<T: Number, const MULTIPLIES: bool> WithSimd for NextRow<'_, T, MULTIPLIES> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let NextRow { totals, terms, out } = self;
        let (terms, out) = (&terms[..totals.len()], &mut out[..totals.len()]);
        for col in 0..totals.len() {
            totals[col] = combined::<T, MULTIPLIES>(totals[col], terms[col]);
            out[col] = T::from_total(totals[col]);
        }
    }
}

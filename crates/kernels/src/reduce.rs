//! Reducing the rows of a matrix to a single row.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use crate::element::{elements, elements_mut, with_bits};
use crate::lanewise::{Map, combine_each, identity};
use crate::simd::SimdExt;
use crate::vectors::Vectors;
use crate::{ElementKind, Isa, View};

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReduceOp {
    /// The sum; zero for no elements.
    Sum,
    /// The maximum, or NaN if there is one; negative infinity for no elements.
    Max,
}

impl ReduceOp {
    /// The operation that combines a total with one more element.
    pub fn combiner(self) -> Map {
        if self == ReduceOp::Sum { Map::Add } else { Map::Max }
    }

    #[inline(always)]
    pub(crate) fn identity(self) -> f32 {
        if self == ReduceOp::Sum { 0.0 } else { f32::NEG_INFINITY }
    }
}

/// A [`ReduceOp`] as a type, so that a kernel is compiled with only the operation that it uses.
pub(crate) struct Reducer<const IS_SUM: bool>;

impl<const IS_SUM: bool> Reducer<IS_SUM> {
    #[inline(always)]
    pub(crate) fn identity<S: Simd, const N: usize>(s: S) -> Vectors<S, N> {
        Vectors::splat(s, if IS_SUM { ReduceOp::Sum } else { ReduceOp::Max }.identity())
    }

    #[inline(always)]
    pub(crate) fn combine<S: Simd, const N: usize>(a: Vectors<S, N>, b: Vectors<S, N>) -> Vectors<S, N> {
        if IS_SUM { a + b } else { a.max(b) }
    }
}

/// The number of rows that are reduced in registers before they are combined with the total. This
/// keeps long sums accurate, and the rows being read few enough for the hardware to prefetch.
const BLOCK_ROWS: usize = 32;

/// Sets each element of `out` to the reduction of that column of `matrix`.
pub fn reduce_rows(isa: Isa, op: ReduceOp, matrix: View<'_>, out: &mut [f32]) {
    const BLOCK_COLS: usize = 512;

    assert_eq!(matrix.cols, out.len(), "one result per column");
    out.fill(op.identity());
    if matrix.rows <= BLOCK_ROWS * BLOCK_ROWS {
        return accumulate(isa, op, matrix, out);
    }
    // Taller matrices are reduced as a tree, in which no node has more than `BLOCK_ROWS` children.
    let child_rows = BLOCK_ROWS.pow((matrix.rows - 1).ilog(BLOCK_ROWS));
    for (left, out) in (0..).step_by(BLOCK_COLS).zip(out.chunks_mut(BLOCK_COLS)) {
        let partial = &mut [0.0; BLOCK_COLS][..out.len()];
        for top in (0..matrix.rows).step_by(child_rows) {
            let child = matrix.rows(top..matrix.rows.min(top + child_rows)).cols(left..left + out.len());
            reduce_rows(isa, op, child, partial);
            accumulate(isa, op, View::new(partial, [1, out.len()]), out);
        }
    }
}

/// Like [`reduce_rows`] for any kind but the halves. It reduces the columns `cols` of a matrix that is `width` wide.
///
/// # Panics
/// If a slice is misaligned, or the kind has no such reduction.
pub fn reduce_columns(
    isa: Isa,
    op: ReduceOp,
    kind: ElementKind,
    (matrix, width): (&[u8], usize),
    cols: Range<usize>,
    out: &mut [u8],
) {
    /// The rows of a tall and narrow matrix are first reduced side by side, in groups of about this many elements.
    const GROUP_LEN: usize = 64;

    let size = kind.size();
    let group_bytes = GROUP_LEN / width * width * size;
    if width > GROUP_LEN / 4 || matrix.len() < 4 * group_bytes {
        return reduce_in_order(isa, op, kind, (matrix, width), cols, out);
    }
    let (groups, rest) = matrix.split_at(matrix.len() / group_bytes * group_bytes);
    let partials = &mut [0u64; 2 * GROUP_LEN];
    let partials = &mut bytemuck::cast_slice_mut::<_, u8>(partials)[..group_bytes + rest.len()];
    reduce_in_order(isa, op, kind, (groups, group_bytes / size), 0..group_bytes / size, &mut partials[..group_bytes]);
    partials[group_bytes..].copy_from_slice(rest);
    reduce_in_order(isa, op, kind, (partials, width), cols, out);
}

/// The part of [`reduce_columns`] that takes whole rows, one after another.
fn reduce_in_order(
    isa: Isa,
    op: ReduceOp,
    kind: ElementKind,
    (matrix, width): (&[u8], usize),
    cols: Range<usize>,
    out: &mut [u8],
) {
    const BLOCK_BYTES: usize = 8 << 10;

    let size = kind.size();
    let row_bytes = width * size;
    if kind == ElementKind::F32 {
        let view = View::new(elements(matrix), [matrix.len() / row_bytes, width]).cols(cols);
        return reduce_rows(isa, op, view, elements_mut(out));
    }
    with_bits!(size, T => elements_mut::<T>(out).fill(bytemuck::pod_read_unaligned(&identity(op, kind)[..size])));
    for (left, out) in (cols.start * size..).step_by(BLOCK_BYTES).zip(out.chunks_mut(BLOCK_BYTES)) {
        let len = out.len();
        combine_each(isa, op.combiner(), kind, matrix.chunks_exact(row_bytes).map(|row| &row[left..][..len]), out);
    }
}

/// Combines each element of `totals` with that of `terms`, for any kind but the halves.
///
/// # Panics
/// If the slices differ in length or are misaligned, or the kind has no such reduction.
pub fn reduce_into(isa: Isa, op: ReduceOp, kind: ElementKind, terms: &[u8], totals: &mut [u8]) {
    combine_each(isa, op.combiner(), kind, std::iter::once(terms), totals);
}

/// Combines every row of `matrix` with `out`, which has one element per column.
#[inline]
fn accumulate(isa: Isa, op: ReduceOp, matrix: View<'_>, out: &mut [f32]) {
    match op {
        ReduceOp::Sum => isa.dispatch(Accumulate::<true> { matrix: &matrix, out }),
        ReduceOp::Max => isa.dispatch(Accumulate::<false> { matrix: &matrix, out }),
    }
}

struct Accumulate<'a, const IS_SUM: bool> {
    matrix: &'a View<'a>,
    out: &'a mut [f32],
}

impl<const IS_SUM: bool> WithSimd for Accumulate<'_, IS_SUM> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) {
        let matrix = *self.matrix;
        let stride = matrix.float_stride();
        let lanes = S::F32_LANES;
        let cols = self.out.len();
        let out = self.out.as_mut_ptr();
        let unrolled_cols = cols / (4 * lanes) * (4 * lanes);
        for first_row in (0..matrix.rows).step_by(BLOCK_ROWS) {
            let top = matrix.row(first_row).cast::<f32>();
            let height = BLOCK_ROWS.min(matrix.rows - first_row);
            // SAFETY: the rows are in the view, and each access is a full vector inside a row or is
            // masked at the last column.
            unsafe {
                for col in (0..unrolled_cols).step_by(4 * lanes) {
                    let mut partial = Reducer::<IS_SUM>::identity::<S, 4>(s);
                    for row in 0..height {
                        partial = Reducer::<IS_SUM>::combine(partial, Vectors::load(s, top.add(row * stride + col)));
                    }
                    Reducer::<IS_SUM>::combine(Vectors::load(s, out.add(col)), partial).store(out.add(col));
                }
                for col in (unrolled_cols..cols).step_by(lanes) {
                    let mask = s.prefix_mask((cols - col).min(lanes));
                    let mut partial = Reducer::<IS_SUM>::identity(s);
                    for row in 0..height {
                        let x = Vectors::load_masked(s, mask, top.add(row * stride + col));
                        partial = Reducer::<IS_SUM>::combine(partial, x);
                    }
                    let total = Reducer::<IS_SUM>::combine(Vectors::load_masked(s, mask, out.add(col)), partial);
                    if col + lanes <= cols {
                        total.store(out.add(col))
                    } else {
                        total.store_prefix(cols - col, out.add(col))
                    }
                }
            }
        }
    }
}

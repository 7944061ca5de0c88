//! Reductions along one axis.

use std::ops::Range;

use rillgraph_kernels::{Isa, View, reduce_rows};

use super::movement::{offset, stretched_steps};
use super::{Input, Output, count};
use crate::exec::plan::fold_of;
use crate::ir::ops::{ArgMax, Binary, Cumulative, Reduction};
use crate::tensor::{DType, Stored, elements, elements_mut, with_stored};

/// Reduces some rows of `x`, seen as a matrix `width` wide, into `target` for the columns `cols`.
pub(super) fn fold(
    reduction: Reduction,
    (x, width): (&Input<'_>, usize),
    [rows, cols]: [Range<usize>; 2],
    target: &mut [u8],
    isa: Isa,
) {
    let matrix = x.part(rows.start * width..rows.end * width);
    if x.dtype == DType::F32 {
        let matrix = View::new(elements(matrix), [rows.len(), width]).cols(cols);
        return reduce_rows(isa, fold_of(reduction), matrix, elements_mut(target));
    }
    let combiner = reduction.combiner();
    with_stored!(x.dtype, T => {
        let totals = elements_mut::<T>(target);
        totals.fill(T::from_scalar(reduction.identity(x.dtype)));
        for row in elements::<T>(matrix).chunks(width) {
            for (total, term) in totals.iter_mut().zip(&row[cols.clone()]) {
                *total = T::from_scalar(combiner.apply(total.to_scalar(), term.to_scalar()));
            }
        }
    });
}

pub(super) fn reduce(reduction: Reduction, x: &Input<'_>, axis: usize, mut out: Output<'_>, isa: Isa) {
    let (len, width) = (x.shape[axis], count(&x.shape[axis + 1..]));
    for (block, cols, target) in out.blocks(width) {
        fold(reduction, (x, width), [block * len..(block + 1) * len, cols], target, isa);
    }
}

/// Which of some rows of `x`, seen as a matrix `width` wide, has the first maximum of a column.
pub(super) fn first_maximum((x, width): (&Input<'_>, usize), rows: Range<usize>, col: usize) -> Option<usize> {
    with_stored!(x.dtype, T => {
        let matrix = elements::<T>(x.bytes);
        ArgMax::of(rows.map(|row| matrix[row * width + col].to_scalar()))
    })
}

pub(super) fn argmax(x: &Input<'_>, axis: usize, out: Output<'_>) {
    let (len, width) = (x.shape[axis], count(&x.shape[axis + 1..]));
    let rows = |block: usize| block * len..(block + 1) * len;
    for (at, index) in out.span().zip(elements_mut::<i64>(out.bytes)) {
        *index = first_maximum((x, width), rows(at / width), at % width).unwrap_or(0) as i64;
    }
}

/// The whole of a sum over the axes that a broadcast stretched.
pub(super) fn sum_to(x: &Input<'_>, out: Output<'_>) {
    let steps = stretched_steps(&out.shape, x.shape.len());
    out.bytes.fill(0);
    with_stored!(x.dtype, T => {
        let sums = elements_mut::<T>(out.bytes);
        for (at, term) in elements::<T>(x.bytes).iter().enumerate() {
            let sum = &mut sums[offset(at, &x.shape, &steps)];
            *sum = T::from_scalar(Binary::Add.apply(sum.to_scalar(), term.to_scalar()));
        }
    });
}

/// The whole of a cumulative sum or product. A total is rounded only where it is stored.
pub(super) fn cumulate(op: Cumulative, x: &Input<'_>, out: Output<'_>) {
    let (len, width) = (x.shape[op.axis], count(&x.shape[op.axis + 1..]));
    with_stored!(x.dtype, T => {
        let blocks = elements::<T>(x.bytes).chunks(len * width).zip(elements_mut::<T>(out.bytes).chunks_mut(len * width));
        for (terms, totals) in blocks {
            for col in 0..width {
                let mut total = None;
                for at in (0..len).map(|row| if op.reverse { len - 1 - row } else { row } * width + col) {
                    let term = terms[at].to_scalar();
                    totals[at] = T::from_scalar(*total.insert(total.map_or(term, |total| op.combiner().apply(total, term))));
                }
            }
        }
    });
}

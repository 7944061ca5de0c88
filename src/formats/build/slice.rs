//! Slices whose bounds count from either end, and are clamped to their axis.

use super::assume::refuse_if;
use super::layout::narrow;
use super::signed::{Lengths, is_short, suits_an_axis};
use super::{Known, iota, size};
use crate::error::{Result, ensure};
use crate::ir::{Applies, Dim, Var};
use crate::limits::ELEMENTS;
use crate::tensor::DType;

/// How many steps fit in a span that is not negative, the last of which may be cut short.
pub(in crate::formats) fn steps(span: &Dim, step: usize) -> Dim {
    (span.clone() + (step - 1)).quotient(step)
}

/// Where a bound of a slice lies in `low..=high`. One that is negative counts from the end of an axis of `len`.
fn place(lengths: &Lengths, bound: &Dim, len: &Dim, [low, high]: [Dim; 2]) -> Dim {
    let clamp = |lengths: &Lengths, at: &Dim| lengths.min(&lengths.max(at, &low), &high);
    let from_the_end = bound.clone() + len;
    let below_zero = Dim::integer(-1) - bound;
    if lengths.is_never_negative(&below_zero) {
        return clamp(lengths, &from_the_end);
    }
    // Both rules give `low` if a negative bound always lies before the axis, as `n - 1` does in one of `n`.
    let if_negative = lengths.with(&below_zero);
    if lengths.is_never_negative(bound) || if_negative.is_at_most(&from_the_end, &low) {
        return clamp(lengths, bound);
    }
    let is_negative = lengths.less(bound, &0.into());
    is_negative.clone() * clamp(&if_negative, &from_the_end)
        + (Dim::ONE - is_negative) * clamp(&lengths.with(bound), bound)
}

/// `x[start:end:step]` along an axis, where the bounds are integer scalars.
pub(in crate::formats) fn slice<'g>(
    known: &Known<'g>,
    mut x: Var<'g>,
    axis: usize,
    bounds: [Var<'g>; 2],
    step: i64,
) -> Result<Var<'g>> {
    /// Exporters write "to the end" as some number beyond this.
    const FAR: u64 = 1 << 29;

    ensure!(step != 0, Type, "the step is zero");
    let g = x.guard();
    let len = x.dim(axis as isize);
    let lengths = known.lengths().with(&len);
    let stride = usize::try_from(step.unsigned_abs().min(1 << 40)).unwrap_or(usize::MAX);
    let signed_stride = stride as f64 * step.signum() as f64;
    let last = len.clone() - usize::from(step < 0);
    let limits = [[0.into(), last.clone()], [Dim::integer(-i64::from(step < 0)), last]];

    let mut placed = |side: usize| {
        let bound = known.size(bounds[side])?;
        let [low, high] = limits[side].clone();
        let Some(far) = bound.number().filter(|far| far.unsigned_abs() >= FAR && len.fixed().is_none()) else {
            return (suits_an_axis(&bound) || bound == len).then(|| place(&lengths, &bound, &len, [low, high]));
        };
        // The ends of the integers' ranges mean the end of any axis.
        if !matches!(far.unsigned_abs(), 0x7fff_ffff | 0x8000_0000 | ELEMENTS..) {
            let message = format!("the import has taken {far} for the end of an axis, but that is longer");
            let is_longer = lengths.less(&(far.unsigned_abs() as usize).into(), &len);
            x = refuse_if(x, &is_longer, &message, vec![Applies::Always]);
        }
        Some(if far > 0 { high } else { lengths.min(&low, &high) })
    };
    let (start, count) = match [placed(0), placed(1)].map(|place| place.filter(is_short)) {
        [Some(start), Some(end)] => {
            let span = if step > 0 { end - &start } else { start.clone() - end };
            let count = known.axis_length(g, &steps(&lengths.positive(&span), stride));
            if step == 1 && suits_an_axis(&start) {
                return Ok(narrow(x, axis, &start, &count));
            }
            (size(g, &start), count)
        }
        _ => {
            let [start, end] = [0, 1].map(|side| {
                let bound = bounds[side].cast(DType::I64);
                let [low, high] = &limits[side];
                bound.less(0.0).select(bound + size(g, &len), bound).maximum(size(g, low)).minimum(size(g, high))
            });
            let count = (end - start + (signed_stride - signed_stride.signum())) / signed_stride;
            (start, count.maximum(0.0).to_size("slice"))
        }
    };
    Ok(x.gather_along(axis, iota(g, &count) * signed_stride + start))
}

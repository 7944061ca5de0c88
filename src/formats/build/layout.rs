//! Reshaping, slicing and padding, with sizes that may be symbolic or negative.

use super::assume::refuse_if;
use super::signed::{Lengths, is_short, suits_an_axis};
use super::{Known, axes_of, iota, shape, shape_from, size};
use crate::erased::{IteratorExt, SliceExt};
use crate::error::{Result, ensure, error};
use crate::ir::ops::Slice;
use crate::ir::{Applies, Dim, Function, Guard, Var};
use crate::limits::ELEMENTS;
use crate::tensor::DType;

/// One size may be -1, for what the others leave.
pub(in crate::formats) fn reshape<'g>(x: Var<'g>, mut shape: Vec<Dim>) -> Result<Var<'g>> {
    if let Some(open) = shape.iter().position(|size| size.number() == Some(-1)) {
        shape[open] = Dim::ONE;
        let count = x.ty().count();
        let others = Dim::product(&shape);
        ensure!(
            others.number().is_none_or(|others| others > 0),
            Type,
            "cannot infer the size -1 beside a size of {others}"
        );
        shape[open] = count.divide(&others).unwrap_or_else(|| Function::Quotient.of(vec![count, others]));
    }
    Ok(x.reshaped(&shape))
}

/// Makes one axis of a range of them.
pub(in crate::formats) fn merge(x: Var<'_>, axes: std::ops::Range<usize>) -> Result<Var<'_>> {
    let mut shape = shape_from(x, axes.end)?;
    ensure!(axes.start <= axes.end, Type, "the axes {axes:?} are no range");
    let merged = Dim::product(&shape[axes.clone()]);
    shape.splice(axes, [merged]);
    Ok(x.reshaped(&shape))
}

/// Makes several axes of one. A size may be -1.
pub(in crate::formats) fn unmerge<'g>(x: Var<'g>, axis: usize, sizes: &[Dim]) -> Result<Var<'g>> {
    let mut shape = shape_from(x, axis + 1)?;
    shape.splice(axis..=axis, sizes.iter().cloned());
    reshape(x, shape)
}

/// `axes` are those of the result.
pub(in crate::formats) fn unsqueeze<'g>(x: Var<'g>, axes: &[i64]) -> Result<Var<'g>> {
    let mut shape = shape(x);
    let mut axes = axes_of(x.ty().rank() + axes.len(), axes)?;
    axes.sort_dyn();
    axes.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
    Ok(x.reshaped(&shape))
}

pub(in crate::formats) fn squeeze<'g>(x: Var<'g>, mut axes: Vec<usize>) -> Var<'g> {
    axes.sort_dyn();
    axes.into_iter().rev().fold(x, |x, axis| x.squeeze(axis as isize))
}

/// Broadcasts `x` and `shape` against each other.
pub(in crate::formats) fn expand<'g>(x: Var<'g>, shape: &[Dim]) -> Result<Var<'g>> {
    Ok(x.stretch(&crate::ir::unify_shapes(x.ty().shape(), shape)?, x, "expand"))
}

pub(in crate::formats) fn stack<'g>(g: &'g Guard, axis: isize, parts: &[Var<'g>]) -> Var<'g> {
    g.concat(axis, parts.iter().map(|part| part.unsqueeze(axis)).collect_dyn::<Vec<_>>())
}

/// Repeats an axis as a whole, or each of its elements in turn.
pub(in crate::formats) fn repeat<'g>(x: Var<'g>, axis: usize, times: &Dim, each_in_turn: bool) -> Result<Var<'g>> {
    if times.is_one() {
        return Ok(x);
    }
    let mut shape = shape_from(x, axis + 1)?;
    let new = axis + usize::from(each_in_turn);
    shape.insert(new, times.clone());
    merge(x.unsqueeze(new as isize).stretch(&shape, x, "repeat"), axis..axis + 2)
}

pub(in crate::formats) fn tile<'g>(x: Var<'g>, times: &[Dim]) -> Result<Var<'g>> {
    ensure!(times.len() == x.ty().rank(), Type, "needs a count for each axis of {}", x.ty());
    times.iter().enumerate().try_fold(x, |x, (axis, times)| repeat(x, axis, times, false))
}

/// A range that must be within the axis.
pub(in crate::formats) fn narrow<'g>(x: Var<'g>, axis: usize, start: &Dim, len: &Dim) -> Var<'g> {
    let is_whole = start.fixed() == Some(0) && x.ty().shape().get(axis) == Some(len);
    if is_whole { x } else { x.apply(Slice { axis, bounds: [start.clone(), start.clone() + len] }) }
}

/// Parts of these sizes, which must add up to that of the axis.
pub(in crate::formats) fn split<'g>(x: Var<'g>, axis: usize, sizes: &[Dim]) -> Vec<Var<'g>> {
    let total = sizes.iter().fold(Dim::from(0), |sum, size| sum + size);
    let mut end = Dim::from(0);
    let x = x.conform_axis(axis, &total, "split");
    let part = |size: &Dim| {
        end = end.clone() + size;
        narrow(x, axis, &(end.clone() - size), size)
    };
    sizes.iter().map(part).collect_dyn()
}

/// The sizes of `count` parts of `each`, of which the last has what is left of `total`.
pub(in crate::formats) fn chunks(total: &Dim, each: &Dim, count: usize) -> Vec<Dim> {
    (1..=count)
        .map(|part| if part < count { each.clone() } else { total.clone() - each.clone() * (count - 1) })
        .collect_dyn()
}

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
    let stride = step.unsigned_abs().min(1 << 40) as usize;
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

/// What lies beyond the ends of an axis.
#[derive(Clone, Copy)]
pub(in crate::formats) enum Border<'g> {
    /// A scalar.
    Constant(Var<'g>),
    Edge,
    /// A mirror image about the outermost element.
    Reflect,
    Wrap,
}

/// Adds to both ends of an axis, and then takes from those whose amount is negative.
pub(in crate::formats) fn pad<'g>(x: Var<'g>, axis: usize, amounts: [Dim; 2], border: Border<'g>) -> Result<Var<'g>> {
    let g = x.guard();
    let mut shape = shape_from(x, axis + 1)?;
    let lengths = Lengths::default().with(&shape[axis]);
    let total = shape[axis].clone() + &amounts[0] + &amounts[1];
    let margins = amounts.each_ref().map(|amount| lengths.positive(amount));
    let cut = lengths.deficit(&amounts[0]);
    if margins.iter().all(|margin| margin.fixed() == Some(0)) {
        return Ok(narrow(x, axis, &cut, &total));
    }
    let places = iota(g, &total) - size(g, &amounts[0]);
    let len = size(g, &shape[axis]);
    let sources = match border {
        Border::Constant(value) => {
            let [before, after] = margins.map(|amount| {
                shape[axis] = amount;
                (shape[axis].fixed() != Some(0)).then(|| value.stretch(&shape, x, "pad"))
            });
            let padded =
                g.concat(axis as isize, [before, Some(x), after].into_iter().flatten().collect_dyn::<Vec<_>>());
            return Ok(narrow(padded, axis, &cut, &total));
        }
        Border::Edge => places.minimum(len - 1.0).maximum(0.0),
        Border::Reflect => len - 1.0 - (places.modulo(((len - 1.0) * 2.0).maximum(1.0)) - (len - 1.0)).abs(),
        Border::Wrap => places.modulo(len),
    };
    Ok(x.gather_along(axis, sources))
}

/// Like [`pad`], but the border repeats only what is left once the negative amounts are taken.
pub(in crate::formats) fn cut_then_pad<'g>(
    x: Var<'g>,
    axis: usize,
    amounts: [Dim; 2],
    border: Border<'g>,
) -> Result<Var<'g>> {
    if matches!(border, Border::Constant(_)) {
        return pad(x, axis, amounts, border);
    }
    let margins = amounts.each_ref().map(|amount| Lengths::default().positive(amount));
    let [first, last] = [0, 1].map(|end| margins[end].clone() - &amounts[end]);
    let kept = shape_from(x, axis + 1)?[axis].clone() - &first - last;
    pad(narrow(x, axis, &first, &kept), axis, margins, border)
}

/// Zeroes each matrix below a diagonal, or above it. `diagonal` is an integer scalar.
pub(in crate::formats) fn triangle<'g>(x: Var<'g>, diagonal: Var<'g>, keeps_upper: bool) -> Result<Var<'g>> {
    shape_from(x, 2)?;
    let offsets = x.indices_along(-1) - x.indices_along(-2).unsqueeze(1);
    Ok(if keeps_upper { offsets.greater_equal(diagonal) } else { offsets.less_equal(diagonal) }.select(x, 0.0))
}

/// Moves channels of `[n, c, h, w]` into blocks of pixels. They are the outer part of the channels, or the inner.
pub(in crate::formats) fn depth_to_space(x: Var<'_>, block: usize, blocks_are_outer: bool) -> Result<Var<'_>> {
    let [n, c, h, w] = super::exact_shape(x)?;
    let b = Dim::from(block);
    let c = c
        .divide(&(Dim::from(block) * block))
        .ok_or_else(|| error!(Type, "cannot make blocks of {block} of {c} channels"))?;
    let (cut, order) = match blocks_are_outer {
        true => ([&n, &b, &b, &c, &h, &w], [0, 3, 4, 1, 5, 2]),
        false => ([&n, &c, &b, &b, &h, &w], [0, 1, 4, 2, 5, 3]),
    };
    Ok(x.reshaped(&cut.map(Dim::clone)).transpose(order).reshaped(&[n, c, h * block, w * block]))
}

/// Undoes [`depth_to_space`].
pub(in crate::formats) fn space_to_depth(x: Var<'_>, block: usize, blocks_are_outer: bool) -> Result<Var<'_>> {
    let [n, c, h, w] = super::exact_shape(x)?;
    ensure!(block > 0, Type, "the block is empty");
    let b = Dim::from(block);
    let h = h.quotient(block);
    let w = w.quotient(block);
    let order = if blocks_are_outer { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    Ok(x.reshaped(&[&n, &c, &h, &b, &w, &b].map(Dim::clone)).transpose(order).reshaped(&[n, c * block * block, h, w]))
}

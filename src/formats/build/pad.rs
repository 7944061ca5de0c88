//! Padding an axis by amounts that may be negative.

use super::layout::narrow;
use super::{Lengths, iota, shape_from, size};
use crate::error::Result;
use crate::ir::{Dim, Var};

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
    let shape = shape_from(x, axis + 1)?;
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
        Border::Constant(value) => return Ok(narrow(x.extended(axis, margins, value), axis, &cut, &total)),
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

/// Cuts an axis to `len` elements, or pads its end with zeros.
pub(in crate::formats) fn with_length<'g>(x: Var<'g>, axis: usize, len: &Dim) -> Result<Var<'g>> {
    let missing = len.clone() - &shape_from(x, axis + 1)?[axis];
    pad(x, axis, [0.into(), missing], Border::Constant(x.new_zeros([0usize; 0])))
}

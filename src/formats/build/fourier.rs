//! Fourier transforms of real and complex signals.
//!
//! Complex numbers are *pairs* here: floats with a last axis of size 2, for the real and the imaginary part. No transform
//! divides by its length.

use super::pad::with_length;
use super::{along, iota, layout, shape_from, size};
use crate::error::Result;
use crate::ir::ops::Fourier;
use crate::ir::{Dim, Var};

/// Real numbers as pairs.
pub(in crate::formats) fn as_pairs(real: Var<'_>) -> Var<'_> {
    real.guard().stack(-1, [real, real.fill_like(0.0)])
}

/// The transform of pairs along an axis.
pub(in crate::formats) fn fft(pairs: Var<'_>, axis: usize, is_inverse: bool) -> Var<'_> {
    pairs.apply(Fourier { axis, is_inverse })
}

/// The first `len / 2 + 1` frequencies of real signals, as pairs. The others are their conjugates.
pub(in crate::formats) fn rfft(real: Var<'_>, axis: usize) -> Var<'_> {
    let bins = real.dim(axis as isize).quotient(2) + 1;
    layout::narrow(fft(as_pairs(real), axis, false), axis, &0.into(), &bins)
}

/// The real signals of `len` samples whose first frequencies are these pairs, times `len`. Missing frequencies are zero.
pub(in crate::formats) fn irfft<'g>(pairs: Var<'g>, axis: usize, len: &Dim) -> Result<Var<'g>> {
    let g = pairs.guard();
    let rank = shape_from(pairs, axis + 2)?.len();
    let bins = len.quotient(2) + 1;
    // A frequency and its conjugate add the same to the real part, so each that has a conjugate counts twice.
    let frequencies = iota(g, &bins);
    let has_conjugate = frequencies.greater(0.0) & (frequencies * 2.0).less(size(g, len));
    let weights = along(has_conjugate.cast(pairs.dtype()) + 1.0, axis, rank);
    let spectrum = with_length(with_length(pairs, axis, &bins)? * weights, axis, len)?;
    Ok(fft(spectrum, axis, true).slice(-1, ..1).squeeze(-1))
}

/// Replaces an axis with two: the frames that fit it, each `hop` after the last, and the `len` samples of each.
pub(in crate::formats) fn frames<'g>(x: Var<'g>, axis: usize, len: &Dim, hop: usize) -> Var<'g> {
    let g = x.guard();
    let count = (x.dim(axis as isize) - len + hop).quotient(hop);
    x.gather_along(axis, iota(g, &count).unsqueeze(1) * hop as f64 + iota(g, len))
}

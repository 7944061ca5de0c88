//! Fourier transforms and filter banks. A signal has a last axis of size 1 if it is real, and of size 2 if it is
//! complex.

use super::Node;
use crate::error::{Result, ensure, error};
use crate::formats::build::fourier::{as_pairs, fft, frames, irfft, rfft};
use crate::formats::build::pad::with_length;
use crate::formats::build::{along, axis_of, count, iota, item, layout, shape_from, size};
use crate::ir::Var;
use crate::tensor::DType;

table! { n;
    DFT "axis inverse onesided" => n.widened(transform)?;
    STFT "onesided" => n.widened(short_time_transform)?;
    MelWeightMatrix "output_datatype" => mel_filters(n)?;
}

fn pairs_of(signal: Var<'_>) -> Result<Var<'_>> {
    match signal.dim(-1).fixed() {
        Some(1) => Ok(as_pairs(signal.squeeze(-1))),
        Some(2) => Ok(signal),
        _ => Err(error!(Type, "the last axis of the signal {} must have the size 1 or 2", signal.ty())),
    }
}

/// The forward transform along an axis, or only its frequencies up to half the length.
fn spectrum(signal: Var<'_>, axis: usize, is_one_sided: bool) -> Result<Var<'_>> {
    if !is_one_sided {
        return Ok(fft(pairs_of(signal)?, axis, false));
    }
    ensure!(signal.dim(-1).is_one(), Type, "a one-sided transform needs a real signal, not {}", signal.ty());
    Ok(rfft(signal.squeeze(-1), axis))
}

fn transform<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let rank = shape_from(x, 2)?.len();
    let axis = axis_of(rank, n.integer(2)?.or(n.int("axis")).unwrap_or(if n.opset() < 20 { 1 } else { -2 }))?;
    ensure!(axis + 1 < rank, Format, "the last axis has the real and imaginary parts, and cannot be transformed");
    let pairs = pairs_of(x)?;
    let (is_inverse, is_one_sided) = (n.flag("inverse", false), n.flag("onesided", false));
    let own = x.dim(axis as isize);
    let len = match n.optional(1) {
        Some(_) => n.size(1)?,
        None if is_inverse && is_one_sided => (own - 1) * 2,
        None => own,
    };
    let sums = match (is_inverse, is_one_sided) {
        (false, _) => return spectrum(with_length(x, axis, &len)?, axis, is_one_sided),
        (true, false) => fft(with_length(pairs, axis, &len)?, axis, true),
        (true, true) => irfft(pairs, axis, &len)?.unsqueeze(-1),
    };
    Ok(sums / size(n.g(), &len).cast(x.dtype()))
}

fn short_time_transform<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let given = n.x(0)?;
    // ONNX Runtime also takes a real signal without its last axis.
    let signal = if given.ty().rank() == 2 { given.unsqueeze(2) } else { given };
    ensure!(signal.ty().rank() == 3, Type, "expected a batch of signals, not {}", given.ty());
    let hop = count(n.required("frame_step", n.integer(1)?)?)?;
    ensure!(hop > 0, Format, "`frame_step` is zero");
    let window = n.optional(2);
    let len = if n.optional(3).is_some() { n.size(3)? } else { window.map_or(signal.dim(1), |window| window.dim(0)) };
    let framed = frames(signal, 1, &len, hop);
    let windowed = window.map_or(framed, |window| framed * along(window.conform(&[len], "STFT"), 2, 4));
    spectrum(windowed, 2, n.flag("onesided", true))
}

/// Triangular filters `[frequencies, bands]`, whose corners are evenly spaced on the mel scale and then rounded down to
/// whole frequency bins.
fn mel_filters<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let g = n.g();
    let (bands, len) = (n.size(0)?, n.size(1)?);
    let [_, _, rate, low, high] = n.first()?.map(|it| item(it).cast(DType::F64));
    // The mel scale is proportional to this logarithm.
    let [low, high] = [low, high].map(|hertz| (hertz / 700.0).log1p());
    let corners = bands.clone() + 2;
    let mels = iota(g, &corners).cast(DType::F64) * ((high - low) / size(g, &corners).cast(DType::F64)) + low;
    let corners = (mels.expm1() * 700.0 * (size(g, &len).cast(DType::F64) + 1.0) / rate).floor();
    let [left, peak, right] = [0usize, 1, 2].map(|first| layout::narrow(corners, 0, &first.into(), &bands));
    let bins = iota(g, &(len.quotient(2) + 1)).cast(DType::F64).unsqueeze(1);
    let slope = bins.less(peak).select((bins - left) / (peak - left), (right - bins) / (right - peak));
    let weights = bins.equal(peak).select(1.0, slope.maximum(0.0));
    Ok(weights.cast(n.dtype("output_datatype")?.unwrap_or(DType::F32)))
}

//! Fourier transforms, spectrograms and their windows.

use std::f64::consts::TAU;

use super::Node;
use super::patches::overlap_add;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::complex::{conjugate, from_pairs, is_complex, to_pairs};
use crate::formats::build::fourier::{as_pairs, fft, frames, irfft, rfft};
use crate::formats::build::pad::{Border, pad, with_length};
use crate::formats::build::{axes_of, iota, layout, shape_from, size, wide};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n;
    "fft_fft fft_fft2 fft_fftn" "n s dim norm" => named(n, Sides::Both, false)?;
    "fft_ifft fft_ifft2 fft_ifftn" "n s dim norm" => named(n, Sides::Both, true)?;
    "fft_rfft fft_rfft2 fft_rfftn" "n s dim norm" => named(n, Sides::HalfOutput, false)?;
    "fft_ihfft fft_ihfft2 fft_ihfftn" "n s dim norm" => named(n, Sides::HalfOutput, true)?;
    "fft_hfft fft_hfft2 fft_hfftn" "n s dim norm" => named(n, Sides::HalfInput, false)?;
    "fft_irfft fft_irfft2 fft_irfftn" "n s dim norm" => named(n, Sides::HalfInput, true)?;
    "_fft_c2c" "dim normalization forward" => decomposed(n, Sides::Both, !n.flag("forward", true))?;
    "_fft_r2c" "dim normalization onesided" => decomposed(n, if n.flag("onesided", true) { Sides::HalfOutput } else { Sides::Both }, false)?;
    "_fft_c2r" "dim normalization last_dim_size" => decomposed(n, Sides::HalfInput, true)?;
    "fft_fftshift fft_ifftshift" "dim" => shifted(n)?;
    "fft_fftfreq fft_rfftfreq" "n d dtype" => frequencies(n)?;

    "stft" "n_fft hop_length win_length window center pad_mode normalized onesided return_complex" => stft(n)?;
    "istft" "n_fft hop_length win_length window center normalized onesided length return_complex" => istft(n)?;
    "hann_window" "window_length periodic dtype" => window(n, &|phase| 0.5 - (phase * TAU).cos() * 0.5)?;
    "hamming_window" "window_length periodic alpha beta dtype" => window(n, &|phase| n.real("alpha").unwrap_or(0.54) - (phase * TAU).cos() * n.real("beta").unwrap_or(0.46))?;
    "blackman_window" "window_length periodic dtype" => window(n, &|phase| 0.42 - (phase * TAU).cos() * 0.5 + (phase * (2.0 * TAU)).cos() * 0.08)?;
    "bartlett_window" "window_length periodic dtype" => window(n, &|phase| 1.0 - (phase * 2.0 - 1.0).abs())?;
}

/// Whether one end of a transform is real, so that the other has only half of its last axis.
#[derive(Clone, Copy, PartialEq)]
enum Sides {
    Both,
    HalfOutput,
    HalfInput,
}

/// What a transform is divided by.
#[derive(Clone, Copy)]
enum Divisor {
    One,
    RootOfLength,
    Length,
}

struct Transform {
    /// Each transformed axis, with the length of its whole signal.
    axes: Vec<(usize, Dim)>,
    sides: Sides,
    is_inverse: bool,
    divisor: Divisor,
}

impl Transform {
    fn of<'g>(&self, x: Var<'g>) -> Result<Var<'g>> {
        let ((last, len), others) =
            self.axes.split_last().ok_or_else(|| error!(Type, "there is no axis to transform"))?;
        ensure!(
            self.axes.iter().all(|(_, len)| len.number().is_none_or(|len| len > 0)),
            Type,
            "a signal cannot be empty"
        );
        let along = |axes: &[(usize, Dim)], pairs: Var<'g>, is_inverse: bool| -> Result<Var<'g>> {
            axes.iter()
                .try_fold(pairs, |pairs, (axis, len)| Ok(fft(with_length(pairs, *axis, len)?, *axis, is_inverse)))
        };
        let x = if is_complex(x) || x.dtype().is_float() { wide(x) } else { x.cast(DType::F32) };
        let pairs = |x: Var<'g>| if is_complex(x) { to_pairs(x) } else { as_pairs(x) };
        // Conjugating the complex end of a real transform turns it into one in the other direction.
        Ok(match self.sides {
            Sides::Both => from_pairs(self.scaled(along(&self.axes, pairs(x), self.is_inverse)?))?,
            Sides::HalfOutput => {
                let half = rfft(with_length(x, *last, len)?, *last);
                let spectrum = from_pairs(self.scaled(along(others, half, false)?))?;
                if self.is_inverse { conjugate(spectrum) } else { spectrum }
            }
            Sides::HalfInput => {
                let spectrum = if self.is_inverse { x } else { conjugate(x) };
                self.scaled(irfft(along(others, pairs(spectrum), true)?, *last, len)?)
            }
        })
    }

    fn scaled<'g>(&self, x: Var<'g>) -> Var<'g> {
        let length = || size(x.guard(), &self.axes.iter().fold(Dim::ONE, |all, (_, len)| all * len)).cast(x.dtype());
        match self.divisor {
            Divisor::One => x,
            Divisor::RootOfLength => x / length().sqrt(),
            Divisor::Length => x / length(),
        }
    }
}

/// A function of `torch.fft`, over one axis, two or any number.
fn named<'g>(n: &Node<'_, '_, 'g>, sides: Sides, is_inverse: bool) -> Result<Var<'g>> {
    let x = n.x()?;
    let rank = x.ty().rank();
    let given = [n.sizes("n"), n.sizes("s")].concat();
    let count = match (n.is("fftn."), n.is("fft2.")) {
        (true, _) if given.is_empty() => rank,
        (true, _) => given.len(),
        (_, true) => 2,
        _ => 1,
    };
    let axes = axes_of(rank, &if n.has("dim") { n.ints("dim") } else { Vec::from_iter(-(count as i64)..0) })?;
    ensure!(given.is_empty() || given.len() == axes.len(), Type, "needs a length for each of {} axes", axes.len());
    let with_length = |(at, &axis): (usize, &usize)| {
        let own = x.dim(axis as isize);
        let usual = if sides == Sides::HalfInput && at + 1 == axes.len() { (own - 1) * 2 } else { own };
        (axis, given.get(at).filter(|len| len.number() != Some(-1)).cloned().unwrap_or(usual))
    };
    let divisor = match (n.text("norm"), is_inverse) {
        ("ortho", _) => Divisor::RootOfLength,
        ("" | "backward", true) | ("forward", false) => Divisor::Length,
        ("" | "backward" | "forward", _) => Divisor::One,
        (other, _) => return Err(error!(Format, "there is no normalisation {other:?}")),
    };
    Transform { axes: axes.iter().enumerate().map(with_length).collect_dyn(), sides, is_inverse, divisor }.of(x)
}

/// One of the three operators that the functions of `torch.fft` decompose into.
fn decomposed<'g>(n: &Node<'_, '_, 'g>, sides: Sides, is_inverse: bool) -> Result<Var<'g>> {
    let x = n.x()?;
    let axes = axes_of(x.ty().rank(), &n.ints("dim"))?;
    let mut axes: Vec<_> = axes.into_iter().map(|axis| (axis, x.dim(axis as isize))).collect_dyn();
    if let Some(((_, len), given)) = axes.last_mut().zip(n.sizes("last_dim_size").pop()) {
        *len = given;
    }
    let divisor = [Divisor::One, Divisor::RootOfLength, Divisor::Length].get(n.count("normalization", 0)?).copied();
    Transform { axes, sides, is_inverse, divisor: n.required("normalization", divisor)? }.of(x)
}

/// Moves the frequency zero to the middle of each axis, or back.
fn shifted<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let rank = x.ty().rank();
    let axes = if n.has("dim") { axes_of(rank, &n.ints("dim"))? } else { (0..rank).collect_dyn() };
    Ok(axes.into_iter().fold(x, |x, axis| {
        let half = size(n.g(), &x.dim(axis as isize).quotient(2));
        x.rolled(axis, if n.is("ifftshift") { -half } else { half })
    }))
}

fn frequencies<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let len = n.size("n")?;
    let count = size(n.g(), &len);
    let cycles = if n.is("rfftfreq") {
        iota(n.g(), &(len.quotient(2) + 1))
    } else {
        let bins = iota(n.g(), &len);
        (bins * 2.0).less(count).select(bins, bins - count)
    };
    Ok(cycles.cast(DType::F64) / (count.cast(DType::F64) * n.real("d").unwrap_or(1.0)))
}

/// A window whose `shape` is a function of a phase from 0 to 1. A periodic one stops a step short of 1.
fn window<'g>(n: &Node<'_, '_, 'g>, shape: &dyn Fn(Var<'g>) -> Var<'g>) -> Result<Var<'g>> {
    let len = n.size("window_length")?;
    let count = size(n.g(), &len).cast(DType::F64);
    let period = if n.flag("periodic", true) { count } else { count - 1.0 };
    Ok(count.equal(1.0).select(1.0, shape(iota(n.g(), &len).cast(DType::F64) / period)))
}

/// How a short-time transform cuts a signal into frames.
struct Framing<'g> {
    len: usize,
    hop: usize,
    /// Padded on both sides to the length of a frame.
    window: Var<'g>,
}

impl<'g> Framing<'g> {
    fn new(n: &Node<'_, '_, 'g>) -> Result<Self> {
        let len = n.count("n_fft", 0)?;
        let hop = n.count("hop_length", len as i64 / 4)?;
        let width = n.count("win_length", len as i64)?;
        ensure!(hop > 0 && (1..=len).contains(&width), Type, "cannot take {width} of {len} samples after every {hop}");
        let window =
            n.optional("window").map_or_else(|| n.g().fill([width], 1.0), wide).conform(&[width.into()], "window");
        let margins = [(len - width) / 2, (len - width).div_ceil(2)].map(Dim::from);
        Ok(Self { len, hop, window: pad(window, 0, margins, Border::Constant(window.new_zeros([0usize; 0])))? })
    }
}

/// From `[..., samples]` to `[..., frequencies, frames]`.
fn stft<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let Framing { len, hop, window } = Framing::new(n)?;
    let mut x = wide(n.x()?);
    let last = shape_from(x, 1)?.len() - 1;
    // The other overload has no centring, for which `torch.stft` has padded the signal.
    if n.flag("center", n.is(".center")) {
        let border = match n.text("pad_mode") {
            "" | "reflect" => Border::Reflect,
            "replicate" => Border::Edge,
            "circular" => Border::Wrap,
            _ => Border::Constant(x.new_zeros([0usize; 0])),
        };
        x = pad(x, last, [len / 2; 2].map(Dim::from), border)?;
    }
    let dtype = if is_complex(window) { DType::Complex64 } else { x.dtype() };
    let windowed = frames(x.cast(dtype), last, &len.into(), hop) * window.cast(dtype);
    let sides = if n.flag("onesided", !is_complex(windowed)) { Sides::HalfOutput } else { Sides::Both };
    let divisor = if n.flag("normalized", false) { Divisor::RootOfLength } else { Divisor::One };
    let spectra = Transform { axes: vec![(last + 1, len.into())], sides, is_inverse: false, divisor }.of(windowed)?.t();
    Ok(if n.dtype()? == DType::Complex64 { spectra } else { to_pairs(spectra) })
}

/// Adds up the windowed frames, and divides by the sum of the squared windows.
fn istft<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let g = n.g();
    let Framing { len, hop, window } = Framing::new(n)?;
    let last = shape_from(n.x()?, 2)?.len() - 2;
    let spectra = n.x()?.t();
    let count = spectra.dim(-2);
    let sides = if n.dtype()? == DType::Complex64 { Sides::Both } else { Sides::HalfInput };
    let divisor = if n.flag("normalized", false) { Divisor::RootOfLength } else { Divisor::Length };
    let signals = Transform { axes: vec![(last + 1, len.into())], sides, is_inverse: true, divisor }.of(spectra)?;
    let window = window.cast(signals.dtype());

    let total = (count.clone() - 1) * hop + len;
    let positions = iota(g, &count).unsqueeze(1) * hop as f64 + iota(g, &len.into());
    let sums = overlap_add(signals * window, positions, &total)?;
    let envelope = overlap_add((window * window).broadcast_like(positions), positions, &total)?;

    let margin = if n.flag("center", true) { len / 2 } else { 0 };
    let length = n.sizes("length").pop().unwrap_or_else(|| total.clone() - 2 * margin);
    let kept = n.known().lengths().min(&length, &(total - margin));
    let [sums, envelope] =
        [(sums, last), (envelope, 0)].map(|(x, axis)| layout::narrow(x, axis, &margin.into(), &kept));
    with_length(sums / envelope, last, &length)
}

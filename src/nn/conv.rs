//! Convolutions, over dense axes and over sequences.

use super::{Fc, Window, channels, features, uniform_by};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::ops::{self, Factor, WindowAxis};
use crate::ir::{Dim, Init, Type, Var};

/// A convolution of `[batch, channels, spatial...]` in one to three dimensions, as in PyTorch.
///
/// `w` is `[outputs, inputs / groups, window...]`, or `[inputs, outputs / groups, window...]` if it is
/// transposed. It and the bias `b` start uniform within `±1 / sqrt(n)`, where `n` is the size of `w[0]`.
#[derive(Clone, Debug)]
pub struct Conv {
    outputs: usize,
    window: Window,
    groups: usize,
    /// If it is transposed, what is added to each size of its result.
    output_padding: Option<Vec<usize>>,
    has_bias: bool,
    init: Option<Init>,
    name: Option<String>,
}

impl Conv {
    /// A layer with this many output channels.
    pub fn new(outputs: usize, window: impl Into<Window>) -> Self {
        Self { outputs, window: window.into(), groups: 1, output_padding: None, has_bias: true, init: None, name: None }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Cuts the inputs and outputs into groups, each connected only within itself. With one for each
    /// input, the convolution is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Makes it the transpose of the convolution with this window, so that a stride enlarges.
    pub fn transposed(self) -> Self {
        self.transposed_with([])
    }

    /// Like [`transposed`](Self::transposed), and adds this much, less than the stride, to the end of
    /// each axis of the result.
    pub fn transposed_with(self, output_padding: impl Into<Vec<usize>>) -> Self {
        Self { output_padding: Some(output_padding.into()), ..self }
    }

    /// Leaves out `b`.
    pub fn without_bias(self) -> Self {
        Self { has_bias: false, ..self }
    }

    /// Sets the initializer of the weight, which cannot be [`Init::Orthogonal`].
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }

    /// Adds the layer. The spatial sizes may vary from run to run.
    #[track_caller]
    pub fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        let g = x.guard();
        x.compose("conv", &[], |ty| {
            let (weight, _) = self.weight(ty)?;
            let shape = weight.fixed_shape().unwrap_or_default();
            let taps = shape[2..].iter().product::<usize>();
            ensure!(
                self.init != Some(Init::Orthogonal),
                Config,
                "`Init::Orthogonal` does not know its weight's layout"
            );
            let init = match self.init.clone() {
                // The initializer itself takes the last axis for the outputs.
                Some(Init::Xavier) => {
                    let bound = (6.0 / ((shape[0] + shape[1]) * taps).max(1) as f64).sqrt();
                    Init::Uniform(-bound, bound)
                }
                init => init.unwrap_or_else(|| uniform_by(shape[1] * taps)),
            };
            Ok(g.layer("conv", self.name.as_deref(), || {
                let y = self.convolve(x, g.shared_parameter("w", weight, init));
                let bias = || g.shared_parameter("b", ty.with_shape([self.outputs]), uniform_by(shape[1] * taps));
                if self.has_bias { y + bias().aligned_first(ty.rank() - 1) } else { y }
            }))
        })
    }

    /// Convolves with a weight of your own, and makes no parameters.
    #[track_caller]
    pub fn convolve<'g>(&self, x: Var<'g>, w: Var<'g>) -> Var<'g> {
        x.compose("conv", &[w], |ty| {
            let (weight, window_axes) = self.weight(ty)?;
            let groups = self.groups;
            ensure!(w.ty() == weight, Type, "the weight must be {weight}");
            let spatial = ty.shape()[2..].to_vec();
            let Some(extra) = &self.output_padding else {
                return Ok(x.apply_with(ops::Conv::new(Factor::Output, window_axes, groups, spatial), w));
            };
            let fits = extra.len() == window_axes.len()
                && extra.iter().zip(&window_axes).all(|(&extra, window_axis)| extra < window_axis.stride);
            ensure!(extra.is_empty() || fits, Type, "each axis needs an output padding that is less than its stride");
            let size = |(axis, (size, window_axis)): (usize, (Dim, &WindowAxis))| {
                let padded =
                    (size - 1) * window_axis.stride + window_axis.extent() + extra.get(axis).copied().unwrap_or(0);
                padded - window_axis.padding[0] - window_axis.padding[1]
            };
            let spatial = spatial.into_iter().zip(&window_axes).enumerate().map(size).collect_dyn();
            Ok(w.apply_with(ops::Conv::new(Factor::Input, window_axes, groups, spatial), x))
        })
    }

    /// The type of the weight for an input of type `ty`, and how it slides.
    fn weight(&self, ty: &Type) -> Result<(Type, Vec<WindowAxis>)> {
        let window_axes = self.window.window_axes(|_| 1)?;
        let outputs = self.outputs;
        let groups = self.groups;
        ensure!(
            ty.rank() == window_axes.len() + 2,
            Type,
            "expected a batch, channels and {} spatial axes",
            window_axes.len()
        );
        let inputs = channels(ty)?;
        let divides = groups > 0 && inputs % groups == 0 && outputs.is_multiple_of(groups);
        ensure!(divides, Type, "cannot cut {inputs} inputs and {outputs} outputs into {groups} groups");
        let leading =
            if self.output_padding.is_some() { [inputs, outputs / groups] } else { [outputs, inputs / groups] };
        let weight = ty.with_shape(leading.into_iter().chain(window_axes.iter().map(|window_axis| window_axis.size)));
        weight.require_sane().map(|()| (weight, window_axes))
    }
}

/// A convolution along each innermost sequence, which sees zeros beyond its ends and keeps its length.
///
/// It is an [`Fc`] on each row's [window](Var::sequence_windows), so `w` is `[window · inputs, outputs]`.
#[derive(Clone, Debug)]
pub struct SequenceConv {
    outputs: usize,
    window: usize,
    dilation: usize,
    is_causal: bool,
    name: Option<String>,
}

impl SequenceConv {
    /// A layer whose window of rows is centred. An even one has one row more before than after.
    pub fn new(outputs: usize, window: usize) -> Self {
        Self { outputs, window, dilation: 1, is_causal: false, name: None }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Sets the rows of the window this far apart.
    pub fn dilation(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    /// Makes the window end at its own row, so that nothing later is seen.
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }

    /// Adds the layer: `[seqs/words, inputs]` gives `[seqs/words, outputs]`.
    #[track_caller]
    pub fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        x.compose("sequence_conv", &[], |ty| {
            let [window, dilation] = [self.window, self.dilation].map(|size| u16::try_from(size).unwrap_or(0) as isize);
            ensure!(window > 0 && dilation > 0, Type, "the window and the dilation must be 1 to {}", u16::MAX);
            ty.require_ragged()?;
            ensure!(ty.rank() == 2, Type, "expected `[seqs/steps, inputs]`");
            features(ty)?;
            let before = if self.is_causal { window - 1 } else { window / 2 };
            let rows =
                x.sequence_windows((-before..window - before).map(|row| row.saturating_mul(dilation))).flatten(1);
            Ok(x.guard().layer("sequence_conv", self.name.as_deref(), || Fc::new(self.outputs).name("").apply(rows)))
        })
    }
}

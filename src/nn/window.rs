//! Sliding windows, and pooling with them.

use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::Var;
use crate::ir::ops::{Reduction, WindowAxis, WindowPool};

/// How a convolution or a pooling slides over one to three axes. Its sizes convert into one.
///
/// ```
/// # use rillgraph::nn::{Conv, Window, max_pool};
/// # rillgraph::Program::new().guard(|g| {
/// let images = g.input("images", "f32[batch, 3, 32, 32]");
/// let edges = Conv::new(16, Window::new([5, 5]).stride(2).padding(2)).apply(images);
/// assert_eq!(max_pool(edges, [2, 2]).ty().to_string(), "f32[batch, 16, 8, 8]");
/// # })?; Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Window {
    sizes: Vec<usize>,
    strides: Option<Vec<usize>>,
    dilations: Vec<usize>,
    /// None to keep the size.
    paddings: Option<Vec<[usize; 2]>>,
}

impl<const N: usize> From<[usize; N]> for Window {
    fn from(sizes: [usize; N]) -> Self {
        Self::new(sizes)
    }
}

impl Window {
    /// A window of these sizes, without padding. A convolution moves it by 1, and a pooling by its size.
    pub fn new(sizes: impl Into<Vec<usize>>) -> Self {
        let sizes = sizes.into();
        Self { strides: None, dilations: vec![1; sizes.len()], paddings: Some(vec![[0; 2]; sizes.len()]), sizes }
    }

    /// Moves it this far at a time on every axis.
    pub fn stride(self, stride: usize) -> Self {
        Self { strides: Some(vec![stride; self.sizes.len()]), ..self }
    }

    /// Sets the stride of each axis.
    pub fn strides(self, strides: impl Into<Vec<usize>>) -> Self {
        Self { strides: Some(strides.into()), ..self }
    }

    /// Sets its elements this far apart on every axis.
    pub fn dilation(self, dilation: usize) -> Self {
        Self { dilations: vec![dilation; self.sizes.len()], ..self }
    }

    /// Sets the dilation of each axis.
    pub fn dilations(self, dilations: impl Into<Vec<usize>>) -> Self {
        Self { dilations: dilations.into(), ..self }
    }

    /// Pads both ends of every axis by this much.
    pub fn padding(self, padding: usize) -> Self {
        Self { paddings: Some(vec![[padding; 2]; self.sizes.len()]), ..self }
    }

    /// Sets the padding before and after each axis.
    pub fn paddings(self, paddings: impl Into<Vec<[usize; 2]>>) -> Self {
        Self { paddings: Some(paddings.into()), ..self }
    }

    /// Pads so that a stride of 1 keeps each size. An odd element goes at the end.
    pub fn same(self) -> Self {
        Self { paddings: None, ..self }
    }

    /// `stride` gives the default for an axis from the window's size.
    pub(super) fn window_axes(&self, stride: fn(usize) -> usize) -> Result<Vec<WindowAxis>> {
        let Self { sizes, strides, dilations, paddings } = self;
        let counts = [strides.as_ref().map(Vec::len), Some(dilations.len()), paddings.as_ref().map(Vec::len)];
        let agree = counts.into_iter().flatten().all(|count| count == sizes.len());
        ensure!(agree, Type, "a window of {} axes needs as many strides, dilations and paddings", sizes.len());
        let window_axis = |axis: usize| {
            let (size, dilation) = (sizes[axis], dilations[axis]);
            let lost = size.saturating_sub(1).saturating_mul(dilation);
            let padding = paddings.as_ref().map_or([lost / 2, lost.div_ceil(2)], |paddings| paddings[axis]);
            WindowAxis {
                size,
                stride: strides.as_ref().map_or(stride(size), |strides| strides[axis]),
                dilation,
                padding,
            }
        };
        let window_axes: Vec<_> = (0..sizes.len()).map(window_axis).collect_dyn();
        WindowAxis::check_all(&window_axes).map(|()| window_axes)
    }

    fn pool<'g>(&self, x: Var<'g>, reduction: Reduction) -> Result<Var<'g>> {
        let window_axes = self.window_axes(|size| size)?;
        let overlaps = window_axes
            .iter()
            .all(|window_axis| window_axis.padding.iter().all(|&padding| padding < window_axis.extent()));
        ensure!(overlaps, Type, "the padding must be smaller than the window");
        Ok(x.apply(WindowPool { reduction, window_axes, axis: 2 }))
    }
}

/// The maximum at each place of a window over `[batch, channels, spatial...]`, or NaN if there is one.
///
/// Padding never wins, and the first maximum gets the gradient. Where the window does not fit once more,
/// the rest of an axis is dropped.
#[track_caller]
pub fn max_pool(x: Var<'_>, window: impl Into<Window>) -> Var<'_> {
    x.compose("max_pool", &[], |_| window.into().pool(x, Reduction::Max))
}

/// Like [`max_pool`], for the mean. Padding counts as zeros.
#[track_caller]
pub fn average_pool(x: Var<'_>, window: impl Into<Window>) -> Var<'_> {
    let window = window.into();
    x.compose("average_pool", &[], |ty| {
        let sums = window.pool(x.cast(ty.dtype().widened()), Reduction::Sum)?;
        Ok((sums / window.sizes.iter().product::<usize>() as f64).cast(ty.dtype()))
    })
}

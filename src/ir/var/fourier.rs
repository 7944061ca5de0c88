//! Fourier transforms.

use super::{Var, dense_axis};
use crate::ir::ops::Fourier;

impl Var<'_> {
    /// The discrete Fourier transform along `axis`, which may have any length but must not be ragged.
    ///
    /// The last axis has size 2, and holds the real and the imaginary part of each number.
    ///
    /// ```
    /// # rillgraph::Program::new().guard(|g| {
    /// let frames = g.input("frames", "f32[clips/frames, 400]");
    /// let spectrum = frames.unsqueeze(-1).pad(-1, 0, 1, 0.0).fft(1).slice(1, ..=200);
    /// let power = (spectrum * spectrum).sum_axis(-1);
    /// assert_eq!(power.ty().to_string(), "f32[clips/frames, 201]");
    /// # })?; Ok::<(), rillgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn fft(self, axis: isize) -> Self {
        self.compose("fft", &[], |ty| Ok(self.apply(Fourier { axis: dense_axis(ty, axis, HINT)?, is_inverse: false })))
    }

    /// Undoes [`fft`](Self::fft).
    #[track_caller]
    pub fn ifft(self, axis: isize) -> Self {
        self.compose("ifft", &[], |ty| {
            let axis = dense_axis(ty, axis, HINT)?;
            let wide = self.cast(ty.dtype().widened());
            Ok((wide.apply(Fourier { axis, is_inverse: true }) / wide.size_of(&[axis])).cast(ty.dtype()))
        })
    }
}

const HINT: &str = "`sequence_pad` gives the steps an axis of their own";

//! Reductions and normalisations over axes.

use super::Var;
use crate::erased::IteratorExt;
use crate::error::ensure;
use crate::ir::Dim;
use crate::ir::ops::{Cumulative, Normalize, Reduce, Reduction, Size, Softmax};
use crate::tensor::{DType, Scalar};

/// The three forms of a reduction: over all axes, over one, and over one that is kept.
macro_rules! reduction {
    ($what:literal, $all:ident, $axis:ident, $keep:ident, $build:ident) => {
        #[doc = concat!("The ", $what, " of all elements, as a scalar.")]
        #[track_caller]
        pub fn $all(self) -> Self {
            self.$build((0..self.ty().rank()).collect_dyn(), false)
        }

        #[doc = concat!("The ", $what, " along an axis, which is dropped.")]
        #[track_caller]
        pub fn $axis(self, axis: isize) -> Self {
            self.compose(stringify!($all), &[], |ty| Ok(self.$build(vec![ty.axis(axis)?], false)))
        }

        #[doc = concat!("The ", $what, " along an axis, which is kept with size 1.")]
        #[track_caller]
        pub fn $keep(self, axis: isize) -> Self {
            self.compose(stringify!($all), &[], |ty| Ok(self.$build(vec![ty.axis(axis)?], true)))
        }
    };
}

impl Var<'_> {
    reduction!("sum", sum, sum_axis, sum_keepdims, sum_axes);
    reduction!("mean (NaN of nothing)", mean, mean_axis, mean_keepdims, mean_axes);
    reduction!("maximum (NaN if there is one)", max, max_axis, max_keepdims, max_axes);
    reduction!("minimum (NaN if there is one)", min, min_axis, min_keepdims, min_axes);

    #[track_caller]
    fn reduce(self, reduction: Reduction, axes: Vec<usize>, keep: bool) -> Self {
        if axes.is_empty() { self } else { self.apply(Reduce { reduction, axes, keep }) }
    }

    #[track_caller]
    pub(crate) fn sum_axes(self, axes: Vec<usize>, keep: bool) -> Self {
        self.reduce(Reduction::Sum, axes, keep)
    }

    #[track_caller]
    pub(crate) fn max_axes(self, axes: Vec<usize>, keep: bool) -> Self {
        self.reduce(Reduction::Max, axes, keep)
    }

    #[track_caller]
    pub(crate) fn min_axes(self, axes: Vec<usize>, keep: bool) -> Self {
        self.compose("min", &[], |_| Ok(self.in_reverse_order().max_axes(axes, keep).in_reverse_order()))
    }

    #[track_caller]
    pub(crate) fn mean_axes(self, axes: Vec<usize>, keep: bool) -> Self {
        self.compose("mean", &[], |ty| {
            ty.require_float()?;
            let wide = self.cast(ty.dtype().widened());
            Ok((wide.sum_axes(axes.clone(), keep) / wide.size_of(&axes)).cast(ty.dtype()))
        })
    }

    /// Whether any element is true or not zero, as a `bool` scalar.
    #[track_caller]
    pub fn any(self) -> Self {
        self.compose("any", &[], |_| Ok(self.cast(DType::Bool).max()))
    }

    /// Whether all elements are true or not zero, as a `bool` scalar.
    #[track_caller]
    pub fn all(self) -> Self {
        self.compose("all", &[], |_| Ok(!(!self.cast(DType::Bool)).max()))
    }

    /// `log(sum(exp(x)))` along an axis, which is dropped. Where all terms are `-inf`, so is the
    /// result, and their gradient is zero.
    #[track_caller]
    pub fn logsumexp(self, axis: isize) -> Self {
        self.compose("logsumexp", &[], |ty| {
            let axis = ty.axis(axis)? as isize;
            Ok(self.on_floats("logsumexp", |x| {
                let top = x.finite_max(axis);
                let total = (x - top).exp().sum_keepdims(axis);
                let is_empty = total.equal(0.0);
                is_empty.select(f64::NEG_INFINITY, is_empty.select(1.0, total).log() + top).squeeze(axis)
            }))
        })
    }

    /// What to subtract before exponentiating: the maximum along an axis, which is kept, or zero if
    /// that is infinite. It has no gradient, since no result depends on it.
    #[track_caller]
    pub(crate) fn finite_max(self, axis: isize) -> Self {
        let top = self.stop_gradient().max_keepdims(axis);
        top.abs().equal(f64::INFINITY).select(0.0, top)
    }

    /// The number of elements along these axes, as a scalar of this dtype.
    #[track_caller]
    pub(crate) fn size_of(self, axes: &[usize]) -> Self {
        let ty = self.ty();
        let dim = Dim::product(axes.iter().filter_map(|&axis| ty.shape().get(axis)));
        self.beside(Size { dim, dtype: ty.dtype() }, &[])
    }

    /// The size of `axis`, which must exist, as an `i64` scalar.
    #[track_caller]
    pub(crate) fn size_of_axis(self, axis: usize) -> Self {
        self.beside(Size { dim: self.dim(axis as isize), dtype: DType::I64 }, &[])
    }

    /// Each element added to all before it along an axis.
    #[track_caller]
    pub fn cumsum(self, axis: isize) -> Self {
        self.compose("cumsum", &[], |ty| {
            Ok(self.apply(Cumulative { axis: ty.axis(axis)?, multiplies: false, reverse: false }))
        })
    }

    /// Each element multiplied by all before it along an axis.
    #[track_caller]
    pub fn cumprod(self, axis: isize) -> Self {
        self.compose("cumprod", &[], |ty| {
            Ok(self.apply(Cumulative { axis: ty.axis(axis)?, multiplies: true, reverse: false }))
        })
    }

    /// Exponentiates and normalises to a sum of one along an axis.
    #[track_caller]
    pub fn softmax(self, axis: isize) -> Self {
        self.compose("softmax", &[], |ty| Ok(self.apply(Softmax { axis: ty.axis(axis)?, log: false })))
    }

    /// The logarithm of the [`softmax`](Self::softmax), computed stably.
    #[track_caller]
    pub fn log_softmax(self, axis: isize) -> Self {
        self.compose("log_softmax", &[], |ty| Ok(self.apply(Softmax { axis: ty.axis(axis)?, log: true })))
    }

    /// `(x - mean) / sqrt(variance + epsilon)` along an axis, with the biased variance.
    #[track_caller]
    pub fn normalize(self, axis: isize, epsilon: f64) -> Self {
        let epsilon = Scalar::Real(epsilon);
        self.compose("normalize", &[], |ty| Ok(self.apply(Normalize { axis: ty.axis(axis)?, epsilon })))
    }

    /// Scales to a Euclidean length of one along an axis: `x / max(‖x‖, epsilon)`. PyTorch's `epsilon` is 1e-12.
    ///
    /// A vector of zeros stays zero, and its gradient is that of `x / epsilon`.
    #[track_caller]
    pub fn l2_normalize(self, axis: isize, epsilon: f64) -> Self {
        self.compose("l2_normalize", &[], |ty| {
            let axis = ty.axis(axis)?;
            let wide = ty.require_float()?.dtype().widened();
            let rounded = Scalar::of(wide, epsilon).real();
            let fits = rounded > 0.0 && rounded.is_finite();
            ensure!(fits, Type, "epsilon must be finite and above 0 as {wide}, unlike {epsilon:?}");
            Ok(self.on_floats("l2_normalize", |x| {
                let squares = (x * x).sum_axes(vec![axis], true);
                x / squares.masked_root(squares.equal(0.0), Self::sqrt).maximum(epsilon)
            }))
        })
    }

    /// Zero where `is_zero` holds, and the root elsewhere. The root never sees those zeros, where its slope is
    /// infinite.
    #[track_caller]
    pub(crate) fn masked_root(self, is_zero: Self, root: impl FnOnce(Self) -> Self) -> Self {
        is_zero.select(0.0, root(is_zero.select(1.0, self)))
    }
}

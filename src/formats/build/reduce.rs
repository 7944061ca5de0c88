//! Reductions over several axes.

use super::complex::{is_complex, magnitude, parts};
use super::{as_floats, axes_of, layout, pad, shape};
use crate::erased::{IteratorExt, SliceExt};
use crate::error::Result;
use crate::ir::ops::{Cumulative, Reduce, Reduction};
use crate::ir::{Dim, Var};

/// Axes to reduce, and whether they stay with size 1.
#[derive(Clone)]
pub(in crate::formats) struct ReductionAxes {
    axes: Vec<usize>,
    keep: bool,
}

impl ReductionAxes {
    /// Without any axes given, all are reduced.
    pub(in crate::formats) fn new(x: Var<'_>, axes: Option<&[i64]>, keep: bool) -> Result<Self> {
        let rank = x.ty().rank();
        let mut axes = axes.map_or_else(|| Ok((0..rank).collect_dyn()), |axes| axes_of(rank, axes))?;
        axes.sort_dyn();
        Ok(Self { axes, keep })
    }

    fn kept(&self) -> Self {
        Self { keep: true, ..self.clone() }
    }

    fn result_shape(&self, x: Var<'_>) -> Vec<Dim> {
        Reduce { reduction: Reduction::Sum, axes: self.axes.clone(), keep: self.keep }.shape(&x.ty(), self.keep)
    }

    pub(in crate::formats) fn sum<'g>(&self, x: Var<'g>) -> Var<'g> {
        x.sum_axes(self.axes.clone(), self.keep)
    }

    pub(in crate::formats) fn max<'g>(&self, x: Var<'g>) -> Var<'g> {
        x.max_axes(self.axes.clone(), self.keep)
    }

    pub(in crate::formats) fn min<'g>(&self, x: Var<'g>) -> Var<'g> {
        x.min_axes(self.axes.clone(), self.keep)
    }

    pub(in crate::formats) fn mean<'g>(&self, x: Var<'g>) -> Var<'g> {
        if is_complex(x) {
            return self.sum(x) / x.size_of(&self.axes);
        }
        as_floats(x, |x| x.mean_axes(self.axes.clone(), self.keep))
    }

    /// The sum of the squared deviations, over their number less `correction`. It is real even if `x` is complex.
    pub(in crate::formats) fn variance<'g>(&self, x: Var<'g>, correction: f64) -> Var<'g> {
        if is_complex(x) {
            let [re, im] = parts(x).map(|part| self.variance(part, correction));
            return re + im;
        }
        as_floats(x, |x| {
            let centred = x - self.kept().mean(x);
            self.sum(centred * centred) / (x.size_of(&self.axes) - correction).maximum(0.0)
        })
    }

    pub(in crate::formats) fn product<'g>(&self, x: Var<'g>) -> Var<'g> {
        let last = |x: Var<'g>, &axis: &usize| {
            let len = x.dim(axis as isize);
            let one = x.new_full(
                x.ty().shape().iter().enumerate().map(|(own, size)| if own == axis { &Dim::ONE } else { size }),
                1.0,
            );
            layout::narrow(x.guard().concat(axis as isize, [one, x]).cumprod(axis as isize), axis, &len, &Dim::ONE)
        };
        self.axes.iter().fold(x, last).reshaped(&self.result_shape(x))
    }

    pub(in crate::formats) fn log_sum_exp<'g>(&self, x: Var<'g>) -> Var<'g> {
        as_floats(x, |x| self.axes.iter().rev().fold(x, |x, &axis| x.logsumexp(axis as isize)))
            .reshaped(&self.result_shape(x))
    }

    /// The `p`-norm, which is real even if `x` is complex. At zero its gradient is zero.
    pub(in crate::formats) fn norm<'g>(&self, x: Var<'g>, p: f64) -> Var<'g> {
        let x = if is_complex(x) { magnitude(x) } else { x };
        match p {
            0.0 => self.sum(x.not_equal(0.0).cast(x.dtype())),
            1.0 => self.sum(x.abs()),
            f64::INFINITY => self.max(x.abs()),
            f64::NEG_INFINITY => self.min(x.abs()),
            _ => as_floats(x, |x| {
                let total = self.sum(if p == 2.0 { x * x } else { x.abs().pow(p) });
                let safe = total.equal(0.0).select(1.0, total);
                let at_zero = if p > 0.0 { 0.0 } else { f64::INFINITY };
                total.equal(0.0).select(at_zero, if p == 2.0 { safe.sqrt() } else { safe.pow(p.recip()) })
            }),
        }
    }
}

/// If it is `exclusive`, each total leaves out its own element.
pub(in crate::formats) fn cumulate(x: Var<'_>, op: Cumulative, exclusive: bool) -> Result<Var<'_>> {
    let neutral = pad::Border::Constant(x.new_full(&shape(x)[..0], f64::from(op.multiplies)));
    let step = if op.reverse { -1 } else { 1 } * i64::from(exclusive);
    Ok(pad::pad(x, op.axis, [step, -step].map(Dim::integer), neutral)?.apply(op))
}

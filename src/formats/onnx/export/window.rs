//! Convolutions and poolings in terms of other ops, where ONNX Runtime cannot run them as they are.
//!
//! It has no convolution and no average in f64, and refuses a pooling whose padding is as long as its window.

use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::formats::build::layout;
use crate::formats::build::pad::{self, Border};
use crate::formats::build::{iota, shape, size};
use crate::ir::ops::{Conv, Factor, Reduction, WindowAxis, WindowPool};
use crate::ir::{Dim, Op, Type, Var};
use crate::tensor::DType;

/// Whether an op on operands of these types needs its [`replacement`].
pub(super) fn is_replaced(op: &Op, operands: &[&Type]) -> bool {
    let is_f64 = operands.first().is_some_and(|ty| ty.dtype() == DType::F64);
    match op {
        Op::Conv(conv) => is_f64 && conv.gives != Factor::Weight,
        Op::WindowPool(pool) => {
            let is_overpadded = |axis: &WindowAxis| axis.padding.iter().any(|&padding| padding >= axis.size);
            let is_sum = pool.reduction == Reduction::Sum;
            operands.len() > 1 || (is_f64 && is_sum) || pool.window_axes.iter().any(is_overpadded)
        }
        _ => false,
    }
}

pub(super) fn replacement<'g>(op: &Op, operands: &[Var<'g>]) -> Result<Var<'g>> {
    match (op, operands) {
        (Op::Conv(conv), &[x, w]) if conv.gives == Factor::Output => {
            Ok(matmul_by_groups(forward_taps(x, &conv.window_axes, 0.0)?, w, conv.groups))
        }
        (Op::Conv(conv), &[w, y]) => transposed_conv(conv, w, y),
        (Op::WindowPool(pool), &[x, labels]) => label_of_max(pool, x, labels),
        (Op::WindowPool(pool), &[x]) if pool.reduction == Reduction::Sum && x.dtype() == DType::F64 => {
            Ok(forward_taps(x, &pool.window_axes, 0.0)?.sum_axis(2))
        }
        (Op::WindowPool(pool), &[x]) => padded_first(pool, x),
        _ => Err(error!(Unsupported, "{} has no ONNX form", op.name())),
    }
}

/// The im2col matrix of `[batch, channels, spatial...]`, as `[batch, channels, taps, positions...]`.
///
/// `elements` has a matrix `[positions, taps]` of indices for each spatial axis. One out of range gives `outside`.
fn taps<'g>(x: Var<'g>, elements: &[Var<'g>], outside: f64) -> Result<Var<'g>> {
    let axes = elements.len();
    let border = Border::Constant(x.new_full([0usize; 0], outside));
    let mut gathered = x;
    for (axis, &indices) in (2..2 + axes).zip(elements).rev() {
        let len = size(x.guard(), &x.dim(axis as isize));
        let indices = (indices.greater_equal(0.0) & indices.less(len)).select(indices, len);
        gathered = pad::pad(gathered, axis, [0.into(), Dim::ONE], border)?.gather_along(axis, indices);
    }
    let [positions, taps] = [2, 3].map(|first| (first..).step_by(2).take(axes));
    layout::merge(gathered.permuted((0..2).chain(taps).chain(positions).collect_dyn()), 2..2 + axes)
}

/// How far each tap is from the start of its window, less the padding before the first window.
fn tap_offsets<'g>(x: Var<'g>, axis: &WindowAxis) -> Var<'g> {
    iota(x.guard(), &axis.size.into()) * axis.dilation as f64 - axis.padding[0] as f64
}

/// The [`taps`] of a window that slides over `x`.
fn forward_taps<'g>(x: Var<'g>, window_axes: &[WindowAxis], outside: f64) -> Result<Var<'g>> {
    let elements = |(axis, index): (&WindowAxis, isize)| {
        iota(x.guard(), &axis.positions(&x.dim(index))).unsqueeze(1) * axis.stride as f64 + tap_offsets(x, axis)
    };
    taps(x, &window_axes.iter().zip(2..).map(elements).collect_dyn::<Vec<_>>(), outside)
}

/// Multiplies [`taps`] by weights `[outputs, channels / groups, window...]`.
fn matmul_by_groups<'g>(taps: Var<'g>, w: Var<'g>, groups: usize) -> Var<'g> {
    let positions = shape(taps).get(3..).unwrap_or_default().to_vec();
    let depth = w.dim(1) * taps.dim(2);
    let columns = taps.reshaped(&[taps.dim(0), groups.into(), depth.clone(), Dim::product(&positions)]);
    let rows = w.reshaped(&[groups.into(), w.dim(0).quotient(groups), depth]);
    rows.matmul(columns).reshaped(&[vec![taps.dim(0), w.dim(0)], positions].concat())
}

/// Each element of the result gathers, for each tap, the position of `y` from which that tap reaches it.
fn transposed_conv<'g>(conv: &Conv, w: Var<'g>, y: Var<'g>) -> Result<Var<'g>> {
    let positions = |(axis, len): (&WindowAxis, &Dim)| {
        let starts = iota(y.guard(), len).unsqueeze(1) - tap_offsets(y, axis);
        (starts % axis.stride as f64).equal(0.0).select(starts / axis.stride as f64, -1.0)
    };
    let gathered = taps(y, &conv.window_axes.iter().zip(&conv.spatial).map(positions).collect_dyn::<Vec<_>>(), 0.0)?;
    let grouped = layout::unmerge(w, 0, &[conv.groups.into(), w.dim(0).quotient(conv.groups)])?;
    Ok(matmul_by_groups(gathered, layout::merge(grouped.moved(2, 1), 0..2)?, conv.groups))
}

/// The element of `labels` at the first maximum of each window of `x`.
fn label_of_max<'g>(pool: &WindowPool, x: Var<'g>, labels: Var<'g>) -> Result<Var<'g>> {
    let values = forward_taps(x, &pool.window_axes, f64::NEG_INFINITY)?;
    let is_inside = forward_taps(x.fill_like(1.0), &pool.window_axes, 0.0)?.equal(1.0);
    let is_greatest = is_inside & (values.equal(values.max_keepdims(2)) | values.not_equal(values));
    let is_first = is_greatest.argmax_keepdims(2).equal(values.indices_along(2).aligned_first(x.ty().rank() - 1));
    Ok(is_first.select(forward_taps(labels, &pool.window_axes, 0.0)?, 0.0).sum_axis(2))
}

/// Pads with what changes no result, and then pools without padding.
fn padded_first<'g>(pool: &WindowPool, x: Var<'g>) -> Result<Var<'g>> {
    let border = Border::Constant(x.new_full([0usize; 0], pool.reduction.identity(x.dtype()).real()));
    let pad = |x, (axis, index): (&WindowAxis, usize)| pad::pad(x, index, axis.padding.map(Dim::from), border);
    let window_axes = pool.window_axes.iter().map(|&axis| WindowAxis { padding: [0; 2], ..axis }).collect_dyn();
    Ok(pool.window_axes.iter().zip(2..).try_fold(x, pad)?.apply(WindowPool { window_axes, ..pool.clone() }))
}

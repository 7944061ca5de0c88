//! Convolution and pooling over `[batch, channels, spatial...]`.

use super::pad::{Border, pad};
use super::{along, fixed, index, iota, shape_from, size};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::ir::ops::{Conv, Factor, Reduction, WindowAxis, WindowPool};
use crate::ir::{Dim, Var};
use crate::tensor::{DType, Scalar};

/// A window axis for each size. The other lists have an entry for each, or one for all, or none for the default.
pub(in crate::formats) fn window_axes(
    sizes: &[usize],
    [strides, dilations, before, after]: [&[usize]; 4],
) -> Result<Vec<WindowAxis>> {
    let fits = [strides, dilations, before, after].iter().all(|list| list.len() <= 1 || list.len() == sizes.len());
    ensure!(fits, Type, "a window of {} axes needs as many strides, dilations and paddings", sizes.len());
    let window_axis = |(axis, &size): (usize, &usize)| {
        let of = |list: &[usize], default| list.get(axis).or(list.first()).copied().unwrap_or(default);
        WindowAxis { size, stride: of(strides, 1), dilation: of(dilations, 1), padding: [of(before, 0), of(after, 0)] }
    };
    let window_axes: Vec<_> = sizes.iter().enumerate().map(window_axis).collect_dyn();
    WindowAxis::check_all(&window_axes).map(|()| window_axes)
}

/// The sizes of the window of a weight.
pub(in crate::formats) fn window_of(w: Var<'_>) -> Result<Vec<usize>> {
    shape_from(w, 3)?[2..].iter().map(fixed).collect_dyn()
}

fn spatial(x: Var<'_>, window_axes: &[WindowAxis]) -> Result<Vec<Dim>> {
    ensure!(
        x.ty().rank() == window_axes.len() + 2,
        Type,
        "expected a batch, channels and {} spatial axes, not {}",
        window_axes.len(),
        x.ty()
    );
    Ok(x.ty().shape()[2..].to_vec())
}

/// What must be added to both ends of each spatial axis before a window goes over it, where the window's own padding cannot
/// say that. A negative amount takes away elements that no window reaches.
#[derive(Default)]
pub(in crate::formats) struct Margins(Vec<[Dim; 2]>);

impl Margins {
    pub(in crate::formats) fn is_empty(&self) -> bool {
        self.0.iter().flatten().all(|amount| amount.number() == Some(0))
    }

    /// `x` with margins of `value`.
    pub(in crate::formats) fn around<'g>(&self, x: Var<'g>, value: Scalar) -> Result<Var<'g>> {
        let border = Border::Constant(super::scalar(x.guard(), x.dtype(), value));
        self.0.iter().zip(2..).try_fold(x, |x, (amounts, axis)| pad(x, axis, amounts.clone(), border))
    }
}

/// Pads so that each size becomes its quotient by the stride, rounded up. An odd element goes last or first.
///
/// With a stride, the padding depends on the size. If that is open, the padding is among the margins, and not in the window.
pub(in crate::formats) fn pad_to_same(
    x: Var<'_>,
    window_axes: &mut [WindowAxis],
    odd_goes_last: bool,
) -> Result<Margins> {
    let mut margins = Vec::new();
    for (size, window_axis) in spatial(x, window_axes)?.iter().zip(window_axes) {
        let missing = spread_size(&super::slice::steps(size, window_axis.stride), window_axis) - size;
        let total = super::Lengths::default().positive(&missing);
        let before = (total.clone() + usize::from(!odd_goes_last)).quotient(2);
        let padding = total.fixed().zip(before.fixed()).map(|(total, before)| [before, total - before]);
        window_axis.padding = padding.unwrap_or_default();
        margins.push(if padding.is_some() { [0.into(), 0.into()] } else { [before.clone(), missing - before] });
    }
    Ok(Margins(margins))
}

pub(in crate::formats) fn with_bias<'g>(y: Var<'g>, bias: Option<Var<'g>>) -> Var<'g> {
    bias.map_or(y, |bias| y + along(bias, 1, y.ty().rank()))
}

pub(in crate::formats) fn conv<'g>(
    x: Var<'g>,
    w: Var<'g>,
    window_axes: Vec<WindowAxis>,
    groups: usize,
) -> Result<Var<'g>> {
    let spatial = spatial(x, &window_axes)?;
    let x = x.conform_axis(1, &(w.dim(1) * groups), "conv");
    Ok(x.apply_with(Conv::new(Factor::Output, window_axes, groups, spatial), w))
}

/// The size of an axis after a transposed convolution without padding.
pub(in crate::formats) fn spread_size(size: &Dim, window_axis: &WindowAxis) -> Dim {
    (size.clone() - 1) * window_axis.stride + window_axis.extent()
}

/// `cuts` says what to take from each end of each axis of the result, in place of the window's padding.
pub(in crate::formats) fn conv_transpose<'g>(
    x: Var<'g>,
    w: Var<'g>,
    window_axes: &[WindowAxis],
    groups: usize,
    cuts: Vec<[Dim; 2]>,
) -> Result<Var<'g>> {
    let spatial = spatial(x, window_axes)?
        .iter()
        .zip(window_axes)
        .map(|(size, window_axis)| spread_size(size, window_axis))
        .collect_dyn();
    let window_axes =
        window_axes.iter().map(|&window_axis| WindowAxis { padding: [0; 2], ..window_axis }).collect_dyn();
    let y = w.apply_with(Conv::new(Factor::Input, window_axes, groups, spatial), x.conform_axis(1, &w.dim(0), "conv"));
    let zero = Border::Constant(x.new_zeros([0usize; 0]));
    cuts.into_iter().zip(2..).try_fold(y, |y, (cuts, axis)| pad(y, axis, cuts.map(|cut| Dim::from(0) - cut), zero))
}

/// A pooling's window.
pub(in crate::formats) struct Pool {
    pub(in crate::formats) window_axes: Vec<WindowAxis>,
    /// Whether it also takes a last place at which it does not fit, if that starts before the end of the data.
    pub(in crate::formats) rounds_up: bool,
}

impl Pool {
    fn op(&self, reduction: Reduction) -> WindowPool {
        let widened = |&window_axis: &WindowAxis| {
            let [before, after] = window_axis.padding;
            let more = if self.rounds_up { (after + window_axis.stride).min(window_axis.extent()) - 1 } else { 0 };
            WindowAxis { padding: [before, after.max(more)], ..window_axis }
        };
        WindowPool { reduction, window_axes: self.window_axes.iter().map(widened).collect_dyn(), axis: 2 }
    }

    pub(in crate::formats) fn sum<'g>(&self, x: Var<'g>) -> Var<'g> {
        x.apply(self.op(Reduction::Sum))
    }

    pub(in crate::formats) fn max<'g>(&self, x: Var<'g>) -> Var<'g> {
        super::as_floats(x, |x| x.apply(self.op(Reduction::Max)))
    }

    /// The element of `labels`, which broadcasts to `x`, at each first maximum.
    pub(in crate::formats) fn label_of_max<'g>(&self, x: Var<'g>, labels: Var<'g>) -> Var<'g> {
        let x = x.stop_gradient().cast(DType::F64);
        x.apply_with(self.op(Reduction::Max), labels.cast(DType::F64).broadcast_like(x)).cast(DType::I64)
    }

    /// Padding counts as zeros, or not at all. What a last place has beyond it never counts.
    pub(in crate::formats) fn mean<'g>(&self, x: Var<'g>, counts_padding: bool) -> Result<Var<'g>> {
        let g = x.guard();
        let op = self.op(Reduction::Sum);
        let sizes = spatial(x, &self.window_axes)?;
        let is_full = |(own, widened): (&WindowAxis, &WindowAxis)| {
            widened.padding == if counts_padding { own.padding } else { [0; 2] }
        };
        if self.window_axes.iter().zip(&op.window_axes).all(is_full) {
            return Ok(
                self.sum(x) / self.window_axes.iter().map(|window_axis| window_axis.size as f64).product::<f64>()
            );
        }
        let count = |axis: usize| {
            let window_axis = op.window_axes[axis];
            let len = &sizes[axis];
            let [before, after] = if counts_padding { self.window_axes[axis].padding } else { [0; 2] };
            let starts =
                iota(g, &window_axis.positions(len)) * window_axis.stride as f64 - window_axis.padding[0] as f64;
            let taps = starts.unsqueeze(1) + iota(g, &window_axis.size.into()) * window_axis.dilation as f64;
            let counts = taps.greater_equal(-(before as f64)) & taps.less(size(g, len) + after as f64);
            along(counts.cast(x.dtype()).sum_axis(1), axis, sizes.len())
        };
        Ok(self.sum(x) / (1..sizes.len()).map(count).fold(count(0), |a, b| a * b))
    }
}

/// The windows of an adaptive pooling, which cut an axis into `len` shares and round each outward.
struct AdaptiveWindows<'g> {
    axis: usize,
    /// `[len, width]`: the elements of each window. One that is narrower than the widest repeats its last element.
    elements: Var<'g>,
    /// `[len, width]`: false for those repetitions.
    is_inside: Var<'g>,
}

impl<'g> AdaptiveWindows<'g> {
    fn new(x: Var<'g>, axis: usize, len: &Dim) -> Self {
        let g = x.guard();
        let from = x.dim(axis as isize);
        let (old, new) = (size(g, &from), size(g, len).maximum(1.0));
        let width = match len.fixed() {
            Some(len) => (from + 2 * len.saturating_sub(1)).quotient(len.max(1)),
            None => ((old + (new - 1.0) * 2.0) / new).to_size("window"),
        };
        let shares = iota(g, len).unsqueeze(1);
        let (first, last) = (shares * old / new, ((shares + 1.0) * old - 1.0) / new);
        let elements = first + iota(g, &width);
        Self { axis, elements: elements.minimum(last), is_inside: elements.less_equal(last) }
    }

    /// The windows of `x`, as `[len, width, other axes...]`.
    fn of(&self, x: Var<'g>) -> Var<'g> {
        x.moved(self.axis, 0).gather(self.elements)
    }
}

/// Reduces an axis to `len` elements, each the mean or maximum of its share, with shares rounded outward.
pub(in crate::formats) fn adaptive_pool<'g>(x: Var<'g>, axis: usize, len: &Dim, takes_max: bool) -> Result<Var<'g>> {
    if let Some(share) = x.dim(axis as isize).divide(len) {
        let shares = super::layout::unmerge(x, axis, &[len.clone(), share])?;
        return Ok(if takes_max { shares.max_axis(axis as isize + 1) } else { shares.mean_axis(axis as isize + 1) });
    }
    // A matmul with weights of zero outside each window would spread an infinity or a NaN to all windows.
    let windows = AdaptiveWindows::new(x, axis, len);
    let pooled = if takes_max {
        windows.of(x).max_axis(1)
    } else {
        let is_inside = windows.is_inside.aligned_first(x.ty().rank() + 1);
        is_inside.select(windows.of(x), 0.0).sum_axis(1) / is_inside.cast(x.dtype()).sum_axis(1)
    };
    Ok(pooled.moved(0, axis))
}

/// The row-major position of the first maximum in each window of an adaptive pooling of the last axes to `sizes`.
pub(in crate::formats) fn adaptive_argmax<'g>(x: Var<'g>, sizes: &[Dim]) -> Result<Var<'g>> {
    let shape = shape_from(x, sizes.len())?;
    let first = shape.len() - sizes.len();
    let mut maxima = x.stop_gradient();
    let mut positions = iota(x.guard(), &Dim::product(&shape[first..])).reshaped(&shape[first..]).broadcast_like(x);
    // The last axis goes first, so that a tie goes to the earliest row.
    for axis in (first..shape.len()).rev() {
        let windows = AdaptiveWindows::new(maxima, axis, &sizes[axis - first]);
        let candidates = windows.of(maxima);
        let best = index::coordinates_along(candidates, 1, candidates.argmax_keepdims(1))?;
        positions = index::gather(windows.of(positions), &best)?.squeeze(1).moved(0, axis);
        maxima = candidates.max_axis(1).moved(0, axis);
    }
    Ok(positions)
}

//! Builder functions for what other frameworks' ops mean, which all importers share.
//!
//! After a failure in the guard, new values claim to be scalars. So these functions check the ranks of their
//! arguments first, and never index the shape of a value that they have built.

pub(super) mod attention;
pub(super) mod einsum;
pub(super) mod index;
mod known;
pub(super) mod layout;
pub(super) mod loss;
pub(super) mod norm;
pub(super) mod recurrent;
pub(super) mod reduce;
pub(super) mod resample;
mod unsupported;
pub(super) mod window;

pub(super) use self::known::Known;
pub(super) use self::unsupported::UnsupportedFeatures;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::ops::{Fill, Iota, Size};
use crate::ir::{Dim, Guard, Type, Var};
use crate::tensor::{DType, Scalar};

pub(super) fn shape(x: Var<'_>) -> Vec<Dim> {
    x.ty().shape().to_vec()
}

/// The shape, which must have `N` axes.
pub(super) fn exact_shape<const N: usize>(x: Var<'_>) -> Result<[Dim; N]> {
    shape(x).try_into().map_err(|_| error!(Type, "expected {N} axes, not {}", x.ty()))
}

/// The shape, which must have at least so many axes.
pub(super) fn shape_from(x: Var<'_>, least: usize) -> Result<Vec<Dim>> {
    ensure!(x.ty().rank() >= least, Type, "expected at least {least} axes, not {}", x.ty());
    Ok(shape(x))
}

/// One of `rank` axes, counting from the end if it is negative.
pub(super) fn axis_of(rank: usize, axis: i64) -> Result<usize> {
    let index = usize::try_from(if axis < 0 { axis.saturating_add(rank as i64) } else { axis }).ok();
    index.filter(|&index| index < rank).ok_or_else(|| error!(Type, "there is no axis {axis} among {rank}"))
}

/// Several, which must differ.
pub(super) fn axes_of(rank: usize, axes: &[i64]) -> Result<Vec<usize>> {
    let found = axes.iter().map(|&axis| axis_of(rank, axis)).collect_dyn::<Result<Vec<_>>>()?;
    ensure!((0..found.len()).all(|index| !found[..index].contains(&found[index])), Type, "{axes:?} repeats an axis");
    Ok(found)
}

/// A size that a list of values or a table must be made for.
pub(super) fn fixed(dim: &Dim) -> Result<usize> {
    const MOST: usize = 1 << 20;

    dim.fixed()
        .filter(|&size| size <= MOST)
        .ok_or_else(|| error!(Type, "needs a fixed size of at most {MOST}, not {dim}"))
}

/// An attribute that counts something.
pub(super) fn count(number: i64) -> Result<usize> {
    fixed(&Dim::integer(number))
}

pub(super) fn counts(numbers: &[i64]) -> Result<Vec<usize>> {
    numbers.iter().map(|&number| count(number)).collect_dyn()
}

pub(super) fn scalar(g: &Guard, dtype: DType, value: Scalar) -> Var<'_> {
    g.source(Fill { ty: Type::scalar(dtype), value: value.to_dtype(dtype) })
}

/// A size as an `i64` scalar. Unlike a [`Size`], it may be negative.
pub(super) fn size<'g>(g: &'g Guard, dim: &Dim) -> Var<'g> {
    match (dim.number(), dim.negative_part()) {
        (Some(number), _) => scalar(g, DType::I64, Scalar::Int(number.into())),
        (_, Some(taken)) => size(g, &(dim.clone() + &taken)) - size(g, &taken),
        (_, None) => g.source(Size { dim: dim.clone(), dtype: DType::I64 }),
    }
}

pub(super) fn iota<'g>(g: &'g Guard, dim: &Dim) -> Var<'g> {
    g.source(Iota { size: dim.clone(), restarts: false })
}

/// A vector or scalar, made to broadcast along one of `rank` axes.
pub(super) fn along(vector: Var<'_>, axis: usize, rank: usize) -> Var<'_> {
    vector.aligned_first(rank.saturating_sub(axis))
}

/// The only element, as a scalar.
pub(super) fn item(x: Var<'_>) -> Var<'_> {
    x.reshaped(&[])
}

/// Broadcasts to a shape, for an assignment, which may drop leading axes of size 1.
pub(super) fn fit<'g>(x: Var<'g>, to: &[Dim]) -> Var<'g> {
    let spare = x.ty().rank().saturating_sub(to.len());
    layout::squeeze(x, (0..spare).collect_dyn()).stretch(to, x, "assign")
}

/// In the dtype that its arithmetic is done in.
pub(super) fn wide(x: Var<'_>) -> Var<'_> {
    x.cast(x.dtype().widened())
}

/// Applies a function of floats to numbers of any dtype.
pub(super) fn as_floats<'g>(x: Var<'g>, apply: impl FnOnce(Var<'g>) -> Var<'g>) -> Var<'g> {
    apply(if x.dtype().is_float() { wide(x) } else { x.cast(DType::F64) }).cast(x.dtype())
}

/// `base` to a power, in the dtype of `base`.
pub(super) fn power<'g>(base: Var<'g>, exponent: Var<'g>) -> Var<'g> {
    let rounded = as_floats(base, |base| base.pow(exponent.cast(base.dtype())));
    if !(base.dtype().is_integer() && exponent.dtype().is_integer()) {
        return rounded;
    }
    // Floats lack the last digits. From an exponent of 64 on, only 0, 1 and -1 do not overflow.
    let exponent = exponent.cast(DType::I64);
    let (exact, _) = (0..6).fold((base.fill_like(1.0), base), |(product, square), bit| {
        let is_set = (exponent & exponent.fill_like(f64::from(1 << bit))).not_equal(0.0);
        (is_set.select(product * square, product), square * square)
    });
    (exponent.greater_equal(0.0) & exponent.less(64.0)).select(exact, rounded)
}

/// 1, -1 or 0. NaN stays NaN.
pub(super) fn sign(x: Var<'_>) -> Var<'_> {
    as_floats(x.stop_gradient(), |x| x.greater(0.0).select(1.0, x.less(0.0).select(-1.0, x)))
}

/// Limits each element, first from below. A bound passes the whole gradient to `x`.
pub(super) fn clamp<'g>(x: Var<'g>, low: Option<Var<'g>>, high: Option<Var<'g>>) -> Var<'g> {
    let raised = low.map_or(x, |low| x.less(low).select(low, x));
    high.map_or(raised, |high| raised.greater(high).select(high, raised))
}

/// `x` times 2 to the power of `bits`, or divided by that, for integers.
pub(super) fn shift<'g>(x: Var<'g>, bits: Var<'g>, is_left: bool) -> Var<'g> {
    let factor = bits.cast(DType::F64).fill_like(2.0).pow(bits.cast(DType::F64)).cast(DType::U64).cast(x.dtype());
    let shifted = if is_left { x * factor } else { (x - x.modulo(factor)) / factor };
    bits.less(8.0 * x.dtype().size() as f64).select(shifted, 0.0)
}

/// From `start` up to `limit` in steps, as scalars of one dtype.
pub(super) fn range<'g>(known: &Known<'g>, [start, limit, step]: [Var<'g>; 3]) -> Var<'g> {
    let dtype = start.dtype();
    let [start, limit, step] = [start, limit, step].map(|x| wide(item(x)));
    let count = match (known.size(start).zip(known.size(limit)), known.size(step).and_then(|step| step.number())) {
        (Some((start, limit)), Some(step @ 1..)) => layout::steps(&start, &limit, step.unsigned_abs() as usize),
        _ => {
            let count = ((limit - start).cast(DType::F64) / step.cast(DType::F64)).ceil().maximum(0.0);
            known.shape(count).remove(0)
        }
    };
    (iota(start.guard(), &count).cast(start.dtype()) * step + start).cast(dtype)
}

//! Builder functions for what other frameworks' ops mean, which all importers share.
//!
//! After a failure in the guard, new values claim to be scalars. So these functions check the ranks of their
//! arguments first, and never index the shape of a value that they have built.

pub(super) mod arithmetic;
pub(super) mod assume;
pub(super) mod attention;
mod bilinear;
pub(super) mod branch;
pub(super) mod complex;
pub(super) mod deform;
pub(super) mod determinant;
pub(super) mod doubling;
pub(super) mod einsum;
pub(super) mod fourier;
pub(super) mod grouped;
pub(super) mod index;
mod known;
pub(super) mod layout;
pub(super) mod loops;
pub(super) mod loss;
pub(super) mod norm;
pub(super) mod pad;
pub(super) mod phase;
pub(super) mod prefix;
pub(super) mod recurrent;
pub(super) mod reduce;
pub(super) mod resample;
pub(super) mod roi;
mod signed;
pub(super) mod slice;
pub(super) mod suppression;
pub(super) mod unique;
mod unsupported;
pub(super) mod window;

pub(super) use self::arithmetic::{as_floats, clamp, power, root, shift, sign, wide};
pub(super) use self::known::Known;
pub(super) use self::signed::Lengths;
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
    match (dim.number(), dim.negative_part().filter(|_| !dim.is_never_negative())) {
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

/// From `start` up to `limit` in steps, as scalars of one dtype.
pub(super) fn range<'g>(known: &Known<'g>, [start, limit, step]: [Var<'g>; 3]) -> Var<'g> {
    let g = start.guard();
    let dtype = start.dtype();
    let [start, limit, step] = [start, limit, step].map(|x| wide(item(x)));
    let count = match (known.size(start).zip(known.size(limit)), known.size(step).and_then(|step| step.number())) {
        (Some((start, limit)), Some(step)) if step != 0 => {
            let span = if step > 0 { limit - start } else { start - limit };
            known.axis_length(g, &slice::steps(&known.lengths().positive(&span), step.unsigned_abs() as usize))
        }
        _ => {
            let count = ((limit - start).cast(DType::F64) / step.cast(DType::F64)).ceil().maximum(0.0);
            known.shape(count).remove(0)
        }
    };
    (iota(g, &count).cast(start.dtype()) * step + start).cast(dtype)
}

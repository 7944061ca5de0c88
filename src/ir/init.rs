//! Initializers.

use std::fmt;

use super::ops::{Constant, Distribution, Fill, Omitted, OpDef, Orthonormalize, Random};
use super::{Guard, Type, Var};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Scalar, Tensor};

/// The first value of a parameter or other state.
///
/// Random ones depend only on the program's seed and the state's name. Weights are laid out
/// `[inputs..., outputs]`, so the last axis is the fan-out and the others make the fan-in.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// All zeros.
    Zeros,
    /// The same number everywhere.
    Constant(f64),
    /// Uniform between a lower and an upper bound.
    Uniform(f64, f64),
    /// Normal, with a mean and a standard deviation.
    Normal(f64, f64),
    /// Uniform within `±sqrt(6 / (fan_in + fan_out))`, after Glorot and Bengio.
    Xavier,
    /// A random matrix whose rows, or columns if those are fewer, are orthonormal.
    Orthogonal,
    /// A copy of this tensor, which must have the declared type.
    Value(Tensor),
    /// A tensor of which a parsed text had only this checksum.
    #[doc(hidden)]
    Omitted(u32),
}

impl Init {
    /// Checks that this can make a value of the type, whose shape is fixed.
    pub(super) fn check(&self, ty: &Type) -> Result<()> {
        match *self {
            Init::Zeros | Init::Omitted(_) => return Ok(()),
            Init::Constant(value) => return Fill::holding(ty.clone(), value).map(drop),
            Init::Value(ref tensor) => {
                let fits = Type::of(tensor) == *ty && tensor.offsets().is_empty();
                ensure!(fits, Type, "the initial value is {}, not {ty}", tensor.describe());
                return Ok(());
            }
            Init::Uniform(low, high) => {
                ensure!((high - low).is_finite() && low <= high, Type, "{self} has no valid range");
            }
            Init::Normal(mean, deviation) => {
                ensure!((mean + deviation).is_finite() && deviation >= 0.0, Type, "{self} is not valid");
            }
            Init::Xavier => {}
            Init::Orthogonal => {
                ensure!(ty.rank() >= 2, Type, "{self} needs a matrix, not {ty}");
            }
        }
        ty.require_float().map(drop)
    }

    /// Builds the value, for a type that passed [`check`](Self::check).
    pub(super) fn build<'g>(&self, g: &'g Guard, ty: &Type, key: u64) -> Var<'g> {
        let draw = |distribution, ty: &Type| g.key(key).apply(Random { distribution, each: ty.clone() });
        let uniform = |low: f64, high: f64| draw(Distribution::Uniform, ty) * (high - low) + low;
        let shape = ty.fixed_shape().unwrap_or_default();
        let (&fan_out, inputs) = shape.split_last().unwrap_or((&1, &[]));
        let fan_in: usize = inputs.iter().product();
        match *self {
            Init::Zeros => g.fill(ty.clone(), 0.0),
            Init::Constant(value) => g.source(Fill { ty: ty.clone(), value: Scalar::of(ty.dtype(), value) }),
            Init::Uniform(low, high) => uniform(low, high),
            Init::Normal(mean, deviation) => draw(Distribution::Normal, ty) * deviation + mean,
            Init::Xavier => {
                let bound = (6.0 / (fan_in + fan_out).max(1) as f64).sqrt();
                uniform(-bound, bound)
            }
            Init::Orthogonal => {
                let wide = Type::new(DType::F64, [fan_in.min(fan_out), fan_in.max(fan_out)]);
                let rows = draw(Distribution::Normal, &wide).apply(Orthonormalize);
                if fan_in > fan_out { rows.t() } else { rows }.reshape(shape).cast(ty.dtype())
            }
            Init::Value(ref tensor) => g.constant(tensor),
            Init::Omitted(checksum) => g.source(Omitted { ty: ty.clone(), checksum }),
        }
    }
}

impl fmt::Display for Init {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Init::Zeros => f.write_str("zeros"),
            Init::Constant(value) => write!(f, "constant({value:?})"),
            Init::Uniform(low, high) => write!(f, "uniform({:?}, {:?})", *low as f32, *high as f32),
            Init::Normal(mean, deviation) => {
                write!(f, "normal({:?}, {:?})", *mean as f32, *deviation as f32)
            }
            Init::Xavier => f.write_str("xavier"),
            Init::Orthogonal => f.write_str("orthogonal"),
            Init::Value(tensor) => write!(f, "value({})", Constant(tensor.clone()).attributes()),
            Init::Omitted(checksum) => write!(f, "value(#{checksum:08x})"),
        }
    }
}

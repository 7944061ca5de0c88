//! Layers and losses.
//!
//! All are plain functions over [`Var`](crate::Var)'s public ops, so a layer of your own is as fast
//! as these. A layer infers its input size, and makes its parameters in a scope of its own: `fc_0`,
//! `fc_1` and so on, or the name that it is given. Layers with one name share their parameters.

mod embedding;
mod fc;
mod loss;
mod lstm;
mod norm;

pub use self::embedding::Embedding;
pub use self::fc::{Fc, fc};
pub use self::loss::{mean_squared_error, softmax_cross_entropy};
pub use self::lstm::{Lstm, LstmOutput};
pub use self::norm::LayerNorm;
use crate::error::{Result, error};
use crate::ir::Type;

/// The size of the last axis, which a layer needs in order to make its parameters.
fn features(ty: &Type) -> Result<usize> {
    let last = ty.require_float()?.shape().last().ok_or_else(|| error!(Type, "a scalar has no features"))?;
    last.fixed().ok_or_else(|| error!(Type, "the last axis must have a fixed size, not {last}"))
}

/// Uniform within `±1 / sqrt(size)`, which is PyTorch's default for linear and recurrent layers.
fn uniform_by(size: usize) -> crate::Init {
    let bound = (size.max(1) as f64).sqrt().recip();
    crate::Init::Uniform(-bound, bound)
}

//! Layers and losses.
//!
//! All are plain functions that add ops, so a layer of your own is as fast as these. Activations and
//! dropout are methods of [`Var`](crate::Var).
//!
//! A layer infers its input size, and makes its parameters in a scope of its own: `fc_0`,
//! `fc_1` and so on, or the name that it is given. A value such as `Fc::new(4)` only describes a layer, so each `apply`
//! makes new parameters, unless it has a name: layers with one name in one scope share theirs.

mod attention;
mod attention_dropout;
mod contrastive;
mod conv;
mod crf;
mod ctc;
mod ctc_decode;
mod embedding;
mod fc;
mod loss;
mod norm;
mod recurrent;
mod rotary;
mod transformer;
mod window;

pub use self::attention::{Attention, MultiHeadAttention};
pub use self::contrastive::ContrastiveLoss;
pub use self::conv::{Conv, SequenceConv};
pub use self::crf::Crf;
pub use self::ctc::Ctc;
pub use self::ctc_decode::ctc_greedy_decode;
pub use self::embedding::Embedding;
pub use self::fc::{Fc, fc};
pub use self::loss::{CrossEntropy, accuracy, binary_cross_entropy, huber, mean_squared_error, softmax_cross_entropy};
pub use self::norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use self::recurrent::{Recurrent, RecurrentOutput};
pub use self::rotary::Rotary;
#[cfg(feature = "formats")]
pub(crate) use self::rotary::rotate_pairs;
pub use self::transformer::TransformerLayer;
pub use self::window::{Window, average_pool, max_pool};
use crate::error::{Result, error};
use crate::ir::Type;

/// The size of the last axis, which a layer needs in order to make its parameters.
fn features(ty: &Type) -> Result<usize> {
    let last = ty.require_float()?.shape().last().ok_or_else(|| error!(Type, "a scalar has no features"))?;
    last.fixed().ok_or_else(|| error!(Type, "the last axis must have a fixed size, not {last}"))
}

/// Likewise the size of axis 1, in `[batch, channels, ...]`.
fn channels(ty: &Type) -> Result<usize> {
    let size = ty.require_float()?.dim(1)?;
    size.fixed().ok_or_else(|| error!(Type, "the channels, on axis 1, must have a fixed number, not {size}"))
}

/// Uniform within `±1 / sqrt(size)`, which is PyTorch's default for linear and recurrent layers.
fn uniform_by(size: usize) -> crate::Init {
    let bound = (size.max(1) as f64).sqrt().recip();
    crate::Init::Uniform(-bound, bound)
}

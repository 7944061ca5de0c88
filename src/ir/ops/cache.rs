//! Attention in a stream, whose keys and values are in caches outside the program.
//!
//! Only the streaming pass makes these ops. Each names a cache by its index among those of a sequence.

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{OpDef, Types, exactly};
use crate::error::{Result, ensure, error};
use crate::ir::{Dim, Type};
use crate::tensor::{DType, Scalar};

/// Writes the keys and values of the new steps, each `f32[seqs/steps, heads, width]`, after those that each sequence has
/// cached. Its result has no meaningful value: it only orders this op before the attention that reads the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CacheAppend {
    pub(crate) cache: usize,
}

impl OpDef for CacheAppend {
    fn name(&self) -> &'static str {
        "cache_append"
    }

    fn attributes(&self) -> String {
        format!("cache={}", self.cache)
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::InnerAxes]),
            failure: Failure::Never,
            splitting: Splitting::Never,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [k, v] = exactly(operands)?;
        ensure!(has_heads(k) && has_heads(v) && k.shape()[..2] == v.shape()[..2], Type, "needs a value for each key");
        Ok([Type::new(DType::Bool, [k.require_ragged()?.0])].into())
    }
}

/// [`Attention`](super::Attention) of the new steps to a cache.
///
/// The operands are the queries, then the result of the cache's [`CacheAppend`] if it is causal, and then any mask. That
/// is `[seqs/steps, heads or 1, keys]`, and is added to the scores.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CachedAttention {
    pub(crate) cache: usize,
    pub(crate) scale: Scalar,
    /// Whether the cache has a key for each step, of which a query sees those up to its own. Otherwise the cache was
    /// filled when the sequence was opened, and a query sees all of it.
    pub(crate) is_causal: bool,
    pub(crate) key_heads: usize,
    pub(crate) value_width: usize,
    /// About how many keys a query sees. Only the estimate of its cost depends on this.
    pub(crate) keys: Dim,
}

impl OpDef for CachedAttention {
    fn name(&self) -> &'static str {
        "cached_attention"
    }

    fn attributes(&self) -> String {
        format!("cache={} scale={}{}", self.cache, self.scale, if self.is_causal { " causal" } else { "" })
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::InnerAxes]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Kept,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let q = operands.first().filter(|q| has_heads(q)).ok_or_else(|| error!(Type, "needs queries with heads"))?;
        let fits = match (self.is_causal, &operands[1..]) {
            (false, []) | (true, [_]) => true,
            (true, [_, mask]) => has_heads(mask) && mask.shape()[0] == q.shape()[0],
            _ => false,
        };
        ensure!(fits, Type, "has the wrong operands");
        Ok([q.with_dim(2, self.value_width)].into())
    }
}

fn has_heads(ty: &Type) -> bool {
    ty.dtype() == DType::F32 && ty.rank() == 3 && ty.shape()[0].is_ragged()
}

//! Deciding which weights can be narrow.

use rillgraph_kernels::quantize::{BLOCK, MAX_DEPTH};
use rustc_hash::FxHashSet;

use super::{Conversion, Precision};
use crate::ir::view::{Node, Value};
use crate::ir::{Interface, Kind, Op, Program};
use crate::tensor::DType;

/// A sum of fewer terms gains nothing from `bf16`, and is often one of positions and frequencies, which need every bit.
const MIN_BF16_DEPTH: usize = 16;

/// The axes of a weight, with that of its outputs first, or the reason why no narrow kernel can read it.
pub(super) type Order = Result<Vec<usize>, &'static str>;

/// Decides what becomes of each weight.
pub(super) struct StoragePolicy<'a> {
    interface: &'a Interface,
    settings: &'a Conversion,
    chosen: &'a dyn Fn(&str) -> bool,
    trainable: FxHashSet<&'a str>,
}

impl<'a> StoragePolicy<'a> {
    pub(super) fn new(program: &'a Program, settings: &'a Conversion, chosen: &'a dyn Fn(&str) -> bool) -> Self {
        Self { interface: &program.graph.interface, settings, chosen, trainable: program.trainable().collect() }
    }

    /// The precision in which to store a weight, or the reason why it stays as it is. `node` is its first reader, and
    /// `sources` are the names of the state that it is computed from.
    pub(super) fn storage(
        &self,
        node: &Node<'_>,
        weight: &Value<'_>,
        sources: &[&str],
        order: Order,
    ) -> Result<Precision, &'static str> {
        let Self { interface, settings, .. } = *self;
        let require = |holds: bool, reason| if holds { Ok(()) } else { Err(reason) };
        let any_source = |test: &dyn Fn(&str) -> bool| sources.iter().any(|name| test(name));
        let is_left_out = |name: &str| settings.kept_patterns.iter().any(|pattern| interface.matches(pattern, name));
        require(any_source(self.chosen) && !any_source(&is_left_out), "left out by a pattern")?;
        require(weight.ty().dtype().widened() == DType::F32, "in f64")?;
        let is_lookup = matches!(node.node.op, Op::Gather(_));
        // Tables of positions and masks are stored as state, or as parameters that the importer has marked as constants.
        let is_parameter = |name: &str| {
            matches!(interface.declarations[name].kind, Kind::Parameter(_))
                && !interface.untrained_notes.contains_key(name)
        };
        // An earlier narrowing to `bf16` has made its weights state, which is widened where it is read.
        let is_narrowed = weight.producer().is_none()
            && weight.ty().dtype() == DType::BF16
            && node.results()[0].ty().dtype() == DType::F32;
        require(any_source(&is_parameter) || is_narrowed, "not learned")?;

        let shape = weight.ty().fixed_shape().ok_or("without a fixed shape")?;
        let count: usize = shape.iter().product();
        let is_trained = any_source(&|name| {
            interface.declarations[name].update.is_some() || settings.is_for_training && self.trainable.contains(name)
        });
        if settings.precision == Precision::Bf16 {
            let stays_wide = is_trained || settings.is_for_training;
            // Rounding the operands needs no prepacked weights, and so works for any matmul or convolution.
            if stays_wide && order.is_err() && !is_lookup {
                return Ok(Precision::F32);
            }
            let rows = shape[order?[0]];
            require(rows > 1 && count >= rows * MIN_BF16_DEPTH, "too small")?;
            return Ok(if stays_wide { Precision::F32 } else { Precision::Bf16 });
        }
        require(!is_trained, "trained")?;
        let rows = shape[order?[0]];
        require(rows > 1 && count >= rows * BLOCK, "too small")?;
        require(count / rows <= MAX_DEPTH, "too deep for integer sums")?;
        Ok(settings.precision)
    }
}

//! Regions of a graph that run in another mode: with gradients on or off, or with autocast.

use std::cell::Cell;

use super::graph::Importer;
use super::node::{Arg, Call};
use crate::error::{Result, error};
use crate::tensor::DType;

/// The operators that autocast runs in its lower precision, each by the first name of its row.
const LOWERED: &str = "matmul linear addmm addmv addr addbmm baddbmm einsum tensordot linalg_vecdot conv1d prelu \
                       scaled_dot_product_attention lstm lstm_cell";

/// The modes in which nodes are being built.
pub(super) struct Modes {
    /// False in a `no_grad` region.
    pub(super) has_gradients: Cell<bool>,
    /// True in an enabled `autocast` region.
    pub(super) autocasts: Cell<bool>,
}

impl Default for Modes {
    fn default() -> Self {
        Self { has_gradients: true.into(), autocasts: false.into() }
    }
}

/// Builds the graph of a region in the mode that its call sets.
pub(super) fn build<'a, 'g>(importer: &Importer<'a, 'g>, call: &Call<'a, 'g>) -> Result<Vec<Arg<'a, 'g>>> {
    let modes = &importer.modes;
    let arguments = call.values();
    let (mode, is_enabled, graph, inputs) = match &arguments[..] {
        [Arg::Literal(is_enabled, _), Arg::Graph(graph), inputs @ ..] => {
            (&modes.has_gradients, is_enabled, graph, inputs)
        }
        // The device and the dtype show in the recorded types of the results, and the cache changes no result.
        [Arg::Text(_device), _dtype, Arg::Literal(is_enabled, _), _caches, Arg::Graph(graph), inputs @ ..] => {
            (&modes.autocasts, is_enabled, graph, inputs)
        }
        _ => return Err(error!(Format, "expected a mode, a graph and its inputs")),
    };
    let outer = mode.replace(is_enabled.is_true());
    let outputs = importer.subgraph(graph, inputs);
    mode.set(outer);
    outputs
}

/// Casts the operands of a call as autocast has. The graph lacks those casts, but the recorded result has their dtype.
pub(super) fn autocast(call: &mut Call<'_, '_>) -> Result<()> {
    let Some(Some(result)) = call.metas.first() else { return Ok(()) };
    let dtype = result.dtype()?;
    if dtype.is_float() && LOWERED.split(' ').any(|name| name == call.row.name()) {
        call.arguments.iter_mut().for_each(|(_, argument)| cast_floats(argument, dtype));
    }
    Ok(())
}

/// Autocast leaves f64 alone.
fn cast_floats(argument: &mut Arg<'_, '_>, dtype: DType) {
    match argument {
        Arg::Tensor(var, ..) if var.dtype().is_float() && var.dtype() != DType::F64 => *var = var.cast(dtype),
        Arg::List(items) => items.iter_mut().for_each(|item| cast_floats(item, dtype)),
        _ => {}
    }
}

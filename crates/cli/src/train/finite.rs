//! Finds NaN and infinity in the state of a run, so that they are never saved.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Result, bail};
use rillgraph::{DType, Program, Scope, Tensor};
use rillgraph_recipe::first_state;

/// The error for a loss or state that is NaN or infinite. It has a sentence that says which.
#[derive(Debug)]
pub(super) struct NotFinite(pub(super) String);

impl fmt::Display for NotFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NotFinite {}

/// Fails if training has made any value of `state` NaN or infinite, that of the optimizer included. An element that has
/// been so from the start, such as `-inf` in an attention mask, is no fault. `weights` are those that it started with.
pub(super) fn require_finite(state: &Scope, program: &Program, weights: &Scope) -> Result<()> {
    let mut suspects = Vec::new();
    // Reading a frozen weight would unpack it, and keep that copy beside the prepacked one.
    let frozen = &BTreeSet::from_iter(program.parameters().map(|(name, _)| name)) - &program.trainable().collect();
    for (name, tensor) in state.iter().filter(|(name, tensor)| !frozen.contains(name) && !tensor.dtype().is_integer()) {
        if !is_finite(tensor)? {
            suspects.push((name, tensor));
        }
    }
    if suspects.is_empty() {
        return Ok(());
    }
    // Where a weight and its optimizer's state are both spoilt, the weight means more to the user.
    suspects.sort_by_key(|(name, _)| program.is_training_state(name));
    let first = first_state(program, weights)?;
    for (name, tensor) in suspects {
        let Ok(before) = first.get(name) else { continue };
        let is_spoilt =
            |&(now, before): &(f64, f64)| !now.is_finite() && now != before && !(now.is_nan() && before.is_nan());
        if let Some((number, _)) = numbers(tensor)?.into_iter().zip(numbers(before)?).find(is_spoilt) {
            bail!(NotFinite(format!(
                "training has put {number} into `{name}`, so nothing more is saved; a gradient may be undefined, as that \
                 of a square root at 0, or --lr may be too high"
            )));
        }
    }
    Ok(())
}

fn is_finite(tensor: &Tensor) -> Result<bool> {
    Ok(match tensor.dtype() {
        DType::F32 => tensor.as_slice::<f32>()?.iter().all(|number| number.is_finite()),
        _ => numbers(tensor)?.iter().all(|number| number.is_finite()),
    })
}

/// The elements of a tensor, or both parts of each if they are complex.
fn numbers(tensor: &Tensor) -> Result<Vec<f64>> {
    let bytes = tensor.as_bytes();
    let real = match tensor.dtype() {
        DType::Complex64 => Tensor::from_bytes(DType::F32, [bytes.len() / size_of::<f32>()], bytes)?,
        _ => tensor.clone(),
    };
    Ok(real.cast(DType::F64)?.as_slice::<f64>()?.to_vec())
}

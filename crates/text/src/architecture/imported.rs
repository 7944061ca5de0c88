//! An ONNX model of padded batches, as a program of ragged ones.

use std::path::Path;

use anyhow::{Context, Result, bail};
use rillgraph::formats::{Model, onnx};
use rillgraph::{DType, Program, UnpadReport};

use super::RAGGED_IDS;
use crate::{HIDDEN_STATES, INPUT_IDS, TOKEN_TYPE_IDS};

/// What exporters call an output, and what we call it.
const OUTPUTS: [(&str, &str); 4] = [
    (HIDDEN_STATES, HIDDEN_STATES),
    ("token_embeddings", HIDDEN_STATES),
    ("sentence_embedding", "embedding"),
    ("logits", "logits"),
];

/// Loads the model, removes its padding, and calls it from a program whose input is ragged. Its outputs are those of
/// `last_hidden_state`, `embedding` and `logits` that the model has.
///
/// The ids are padded with the token `padding`, by which some models find the end of a text.
pub(crate) fn load_onnx(path: &Path, mask: &str, padding: u32) -> Result<(Model, UnpadReport)> {
    let padded = onnx::load(path)?;
    let (unpadded, report) = padded.program.unpad(mask)?;
    let known = [INPUT_IDS, mask, TOKEN_TYPE_IDS, "position_ids"];
    if let Some((name, _)) = unpadded.inputs().find(|(name, _)| !known.contains(name)) {
        bail!("the ONNX model has the input `{name}`, but only {} can be made from a text", known.join(", "));
    }
    let exported = unpadded.outputs();
    let mut outputs = Vec::from_iter(OUTPUTS.into_iter().filter(|(name, _)| exported.contains(name)));
    outputs.dedup_by_key(|(_, ours)| *ours);
    if outputs.is_empty() {
        // An exporter that was given no names has made some up.
        let first = exported.first().context("the ONNX model has no output")?;
        outputs.push((first, if unpadded.type_of(*first)?.rank() == 3 { HIDDEN_STATES } else { "logits" }));
    }

    let mut program = Program::new();
    program.guard(|g| {
        let ids = g.input(INPUT_IDS, RAGGED_IDS);
        let arguments = unpadded.inputs().map(|(name, ty)| {
            let argument = match name {
                INPUT_IDS => ids.sequence_pad(padding.into()),
                TOKEN_TYPE_IDS => ids.fill_like(0.0).named(TOKEN_TYPE_IDS).sequence_pad(0.0),
                "position_ids" => ids.sequence_positions().sequence_pad(0.0),
                _ => ids.sequence_mask(),
            };
            (name, argument.cast(ty.dtype()))
        });
        let results = g.call(&unpadded, Vec::from_iter(arguments), outputs.iter().map(|(name, _)| *name));
        for (result, (_, name)) in results.into_iter().zip(&outputs) {
            let ragged = if result.ty().rank() == 3 { result.sequence_unpad_as(ids) } else { result };
            ragged.cast(DType::F32).named(name);
        }
    })?;
    Ok((Model::new(&program, &padded.scope), report))
}

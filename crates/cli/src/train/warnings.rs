//! Warnings about a model that would train, but not as its user expects.

use anyhow::Result;
use rillgraph::Program;
use rillgraph_recipe::{Objective, extension};

use super::arguments::Arguments;

/// The warnings for `model`, which `training` has added `objective` to.
pub(super) fn of_model(
    arguments: &Arguments,
    model: &Program,
    training: &Program,
    objective: &Objective,
) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    if training.always_drops_out(objective.loss())? {
        warnings.push(
            "the model's dropout cannot be switched off, so it also drops out in validation and in the trained \
             model; export it in evaluation mode to avoid that"
                .to_owned(),
        );
    }

    let outputs = model.outputs();
    let loss = &arguments.loss;
    let takes_logits = objective.target.is_some() && loss.ends_with("cross-entropy");
    if let Some(prediction) = arguments.prediction.as_deref().or(outputs.first().copied()).filter(|_| takes_logits)
        && let Some((activation, logits)) = model.final_activation(prediction)?
    {
        let remedy = match logits {
            Some(logits) => format!("use --prediction {logits}"),
            None => format!("name the value before the {activation} with --prediction"),
        };
        warnings.push(format!("{loss} expects logits, but `{prediction}` is the result of a {activation}; {remedy}"));
    }

    if arguments.out.as_deref().is_some_and(|path| extension(path) == "onnx") {
        warnings.extend(crate::model::dropped_updates(model, &outputs)?);
    }
    Ok(warnings)
}

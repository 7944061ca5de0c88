//! Low-rank adapters, and the folders in which PEFT keeps them.

mod apply;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rillgraph::lora::Lora;
use rillgraph::{Program, Scope, Tensor};
use serde_json::json;

pub(crate) use self::apply::load;
use crate::architecture::{Architecture, is_of_head, is_of_pooler};
use crate::description::{self, Description, Metadata, TASK};
use crate::files::Settings;
use crate::save::Contents;
use crate::{Task, TextModel};

pub(crate) const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT puts before each name.
const PEFT_SCOPE: &str = "base_model.model.";
/// How the name of each factor ends in a program, and for PEFT.
const FACTORS: [(&str, &str); 2] = [(".weight.lora_a", ".lora_A.weight"), (".weight.lora_b", ".lora_B.weight")];

/// Adds adapters to a program, and gives the text of their [`CONFIG`]. `base` names the model that they are for.
pub(crate) fn add(
    program: &mut Program,
    weights: &Scope,
    description: Description<'_>,
    task: &Task,
    rank: usize,
    base: Option<&str>,
) -> Result<String> {
    // An ONNX file of a known architecture has its names too.
    let architecture =
        Architecture::new(&description.settings(description::CONFIG)?).context("cannot choose layers to adapt")?;
    let layers = architecture.adapted_layers();
    let is_trained = |name: &str| !task.labels().is_empty() && (is_of_head(name) || weights.get(name).is_err());
    let trained = Vec::from_iter(program.parameters().map(|(name, _)| name.to_owned()).filter(|name| is_trained(name)));

    let alpha = rank.saturating_mul(2);
    let patterns = Vec::from_iter(layers.iter().map(|layer| format!("*.{layer}.weight")));
    Lora::new(rank).alpha(alpha as f64).apply(program, patterns.iter().map(String::as_str))?;
    trained.iter().try_for_each(|name| program.set_trainable(name, true))?;

    let module = |name: &str| if is_of_pooler(name) { "pooler".to_owned() } else { name.split('.').take(1).collect() };
    let modules = BTreeSet::from_iter(trained.iter().map(|name| module(name)));
    let (base, revision) = match base.filter(|base| Path::new(base).is_relative()).and_then(|name| name.split_once('@'))
    {
        Some((name, revision)) => (Some(name), Some(revision)),
        None => (base, None),
    };
    let config = json!({
        "peft_type": "LORA",
        "task_type": match task {
            Task::Embed => "FEATURE_EXTRACTION",
            Task::Classify(_) => "SEQ_CLS",
            Task::Tag(_) => "TOKEN_CLS",
            Task::Generate => "CAUSAL_LM",
        },
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": layers,
        "modules_to_save": (!modules.is_empty()).then_some(modules),
        "fan_in_fan_out": architecture.has_transposed_weights(),
        "inference_mode": true,
    });
    Ok(format!("{config:#}\n"))
}

/// The rank in the text of a [`CONFIG`].
pub(crate) fn rank(config: &str) -> Result<usize> {
    Settings::parse(CONFIG, Some(config))?.size("r")
}

/// The text of a [`CONFIG`] for adapters that cannot be saved by themselves.
pub(crate) fn without_base(rank: usize) -> String {
    json!({ "r": rank }).to_string()
}

/// The folder of a model's adapters, and of the head that was trained with them.
pub(crate) fn contents(text: &TextModel, config: &str) -> Result<Contents> {
    let architecture = text.description().architecture().context("only a .rill file can hold these adapters")?;
    let settings = Settings::parse(CONFIG, Some(config))?;
    ensure!(
        settings.get("base_model_name_or_path").is_some(),
        "these adapters fit no base model that is stored: the model had adapters before, or came from `from_model`\n  \
         hint: write a .rill file, or first save the model without these adapters, and load that"
    );
    let modules = settings.texts("modules_to_save")?.unwrap_or_default();
    let is_in_module = |name: &str| name.split('.').take(2).any(|scope| modules.contains(&scope));
    let mut weights = Scope::new();
    let trainable = BTreeSet::from_iter(text.model.program.trainable());
    for (name, _) in text.model.program.parameters() {
        if factor_name(name).is_none() && !is_in_module(name) {
            ensure!(
                !trainable.contains(name),
                "a folder of adapters cannot hold the trained `{name}`; use a .rill file"
            );
            continue;
        }
        let Ok(tensor) = text.model.scope.get(name) else { continue };
        let (name, tensor) = for_peft(&architecture, &text.task, name, tensor)?;
        weights.set(&name, tensor);
    }
    let mut own_metadata = Metadata::new();
    description::insert(&mut own_metadata, TASK, text.task.to_json());
    Ok(Contents { weights: (WEIGHTS, weights), texts: vec![(CONFIG, config.to_owned())], own_metadata })
}

/// What PEFT calls a factor of an adapter, or None if the parameter is no factor.
fn factor_name(name: &str) -> Option<String> {
    FACTORS.iter().find_map(|(ours, theirs)| Some(format!("{}{theirs}", name.strip_suffix(ours)?)))
}

/// A parameter with the name and the layout that PEFT gives it.
fn for_peft(architecture: &Architecture, task: &Task, name: &str, tensor: &Tensor) -> Result<(String, Tensor)> {
    let factor = factor_name(name);
    // PEFT's factors are `[outputs, inputs]`, whatever the weight is.
    let needs_transpose = factor.is_some() && architecture.has_transposed_weights();
    let tensor = if needs_transpose { transposed(tensor)? } else { tensor.clone() };
    Ok((format!("{PEFT_SCOPE}{}", architecture.name_for(task, factor.as_deref().unwrap_or(name))), tensor))
}

fn transposed(matrix: &Tensor) -> Result<Tensor> {
    Ok(Tensor::from(matrix.as_ndarray::<f32>()?.t()))
}

//! Low-rank adapters, and the folders in which PEFT keeps them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rillgraph::lora::Lora;
use rillgraph::{Executor, Program, Scope, Tensor};
use serde_json::json;

use crate::architecture::{Architecture, OUTPUT_LAYER, is_of_head, is_of_pooler};
use crate::description::{self, Description, IMPORTED, Metadata, TASK};
use crate::files::{Folder, Settings, load_safetensors};
use crate::load::from_weights;
use crate::save::{Contents, read_own_metadata};
use crate::task::default_labels;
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
            Task::Language => "CAUSAL_LM",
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
        "these adapters fit no base model that is stored, since the model had adapters before\n  \
         hint: write a .rill file, or first make a base model of the earlier adapters with `convert`"
    );
    let modules = settings.texts("modules_to_save")?.unwrap_or_default();
    let is_in_module = |name: &str| name.split('.').take(2).any(|scope| modules.contains(&scope));
    let mut weights = Scope::new();
    let trainable = BTreeSet::from_iter(text.model.program.trainable());
    for (name, _) in text.model.program.parameters() {
        let factor = FACTORS.iter().find_map(|(ours, theirs)| Some(format!("{}{theirs}", name.strip_suffix(ours)?)));
        if factor.is_none() && !is_in_module(name) {
            ensure!(
                !trainable.contains(name),
                "a folder of adapters cannot hold the trained `{name}`; use a .rill file"
            );
            continue;
        }
        let Ok(tensor) = text.model.scope.get(name) else { continue };
        // PEFT's factors are `[outputs, inputs]`, whatever the weight is.
        let needs_transpose = factor.is_some() && architecture.has_transposed_weights();
        let tensor = if needs_transpose { Tensor::from(tensor.as_ndarray::<f32>()?.t()) } else { tensor.clone() };
        weights.set(
            &format!("{PEFT_SCOPE}{}", architecture.name_for(&text.task, factor.as_deref().unwrap_or(name))),
            tensor,
        );
    }
    let mut own_metadata = Metadata::new();
    description::insert(&mut own_metadata, TASK, text.task.to_json());
    Ok(Contents { weights: (WEIGHTS, weights), texts: vec![(CONFIG, config.to_owned())], own_metadata })
}

/// The base model of a folder of adapters, with those merged into its weights. `config` is the text of its [`CONFIG`].
pub(crate) fn load(
    folder: &Folder,
    config: &str,
    load_base: impl FnOnce(&Path) -> Result<TextModel>,
) -> Result<TextModel> {
    let config = Settings::parse(CONFIG, Some(config))?;
    let scale = scale(&config)?;
    let stored = load_safetensors(&folder.required_file(WEIGHTS)?)?;
    let base = load_base(&base_source(&config)?)?;
    ensure!(
        base.description().text(IMPORTED).is_none() && base.is_plain(),
        "its base model is imported, narrowed or has adapters"
    );
    let architecture = base.description().architecture()?;
    let TextModel { model, task: base_task, .. } = base;
    let (mut weights, mut metadata) = (model.scope, model.metadata);
    metadata.retain(|key, _| key.starts_with(description::PREFIX));
    metadata.remove(&format!("{}{TASK}", description::PREFIX));
    description::read_into(&mut metadata, folder)?;
    metadata.extend(read_own_metadata(folder)?);
    let task = match Description(&metadata).text(TASK) {
        Some(task) => Task::from_json(task)?,
        None => task_of(&config, &stored, base_task)?,
    };

    let scope = architecture.scope_in(&weights);
    let own_name = |name: &str| architecture.in_scope(scope, name.strip_prefix(PEFT_SCOPE).unwrap_or(name));
    // PEFT changes a table or the output layer alone, so that they are tied no longer.
    if let Some(table) = architecture.tied_table(&weights).filter(|_| weights.get(OUTPUT_LAYER).is_err())
        && stored.iter().any(|(name, _)| own_name(name) == table || own_name(name).starts_with("lm_head."))
    {
        weights.set(OUTPUT_LAYER, weights.get(&table)?.clone());
    }
    let [(_, first), (_, second)] = FACTORS;
    let mut in_order = Vec::from_iter(stored.iter());
    // A weight that is replaced must be so before its adapter is added.
    in_order.sort_by_key(|(name, _)| name.ends_with(first));
    for (name, tensor) in in_order {
        if let Some(layer) = name.strip_suffix(first) {
            let own = format!("{}.weight", own_name(layer));
            let is_transposed = architecture.has_transposed_weights() && !is_of_head(&own);
            let factors = [tensor, stored.get(&format!("{layer}{second}"))?];
            let merged = merged(weights.get(&own)?, factors, scale, is_transposed);
            weights.set(&own, merged.with_context(|| format!("the adapter of `{own}` does not fit it"))?);
        } else if let Some(layer) = name.strip_suffix(second) {
            stored.get(&format!("{layer}{first}"))?;
        } else {
            ensure!(!name.contains(".lora_embedding_"), "`{name}`: adapters of embeddings are not implemented");
            // Beside the adapter of an output layer, PEFT saves that layer too.
            let own = own_name(&name.replace(".base_layer.", "."));
            ensure!(
                is_of_head(&own) || is_of_pooler(&own) || weights.get(&own).is_ok(),
                "`{name}` is no weight of the base model"
            );
            weights.set(&own, tensor.clone());
        }
    }
    from_weights(&architecture, weights, metadata, task)
}

/// What the product of the factors is multiplied by.
fn scale(config: &Settings) -> Result<f64> {
    config.require("peft_type", "LORA")?;
    config.require_off(&[
        "use_dora",
        "ensure_weight_tying",
        "use_qalora",
        "lora_bias",
        "rank_pattern",
        "alpha_pattern",
        "layer_replication",
        "target_parameters",
        "trainable_token_indices",
        "alora_invocation_tokens",
    ])?;
    // Some ways to start the factors also change the weights of the base model.
    if config.get("init_lora_weights").is_some_and(|how| !how.is_boolean() && how != "gaussian") {
        return config.refuse("init_lora_weights");
    }
    let rank = config.size("r")? as f64;
    Ok(config.number("lora_alpha")?.unwrap_or(8.0) / if config.flag("use_rslora", false)? { rank.sqrt() } else { rank })
}

/// The base model is a path if there is one of its name, and otherwise on the Hub.
fn base_source(config: &Settings) -> Result<PathBuf> {
    let name = config.text("base_model_name_or_path")?.with_context(|| format!("{CONFIG} names no base model"))?;
    let is_local = Path::new(name).exists() || Path::new(name).is_absolute();
    Ok(if is_local { name.into() } else { format!("hf:{name}@{}", config.text("revision")?.unwrap_or("main")).into() })
}

/// The task of adapters that PEFT has saved. It does not save the names of classes.
fn task_of(config: &Settings, stored: &Scope, base: Task) -> Result<Task> {
    let labels = || {
        let names = ["classifier.out_proj.weight", "classifier.weight", "score.weight"];
        let head = names.iter().find_map(|name| stored.get(&format!("{PEFT_SCOPE}{name}")).ok());
        match head.and_then(|weight| weight.shape().first()) {
            Some(&count) if count != base.labels().len() => Ok(default_labels(count)),
            _ if base.labels().is_empty() => bail!("neither the adapters nor their base model have a head for classes"),
            _ => Ok(base.labels().to_vec()),
        }
    };
    Ok(match config.text("task_type")? {
        None => base.clone(),
        Some("FEATURE_EXTRACTION") => Task::Embed,
        Some("SEQ_CLS") => Task::Classify(labels()?),
        Some("TOKEN_CLS") => Task::Tag(labels()?),
        Some("CAUSAL_LM") => Task::Language,
        Some(_) => return config.refuse("task_type"),
    })
}

/// `weight + scale · B·A`, or with the transpose of that product.
fn merged(weight: &Tensor, [a, b]: [&Tensor; 2], scale: f64, is_transposed: bool) -> Result<Tensor> {
    let mut program = Program::new();
    let sum = program.guard(|g| {
        let product = g.input("b", b.shape()).matmul(g.input("a", a.shape())) * scale;
        (g.input("weight", weight.shape()) + if is_transposed { product.t() } else { product }).handle()
    })?;
    let [merged] = Executor::new().with_threads(1).run(&program, [("weight", weight), ("a", a), ("b", b)], [sum])?;
    Ok(merged)
}

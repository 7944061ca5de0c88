//! Putting adapters that have been trained on a model.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rillgraph::formats::Model;
use rillgraph::lora::{AdapterNames, Lora};
use rillgraph::{ErrorKind, Executor, Program, Scope, Tensor};
use serde_json::json;

use super::{CONFIG, FACTORS, PEFT_SCOPE, WEIGHTS, factor_name, for_peft, transposed};
use crate::architecture::{Architecture, OUTPUT_LAYER, is_of_head, is_of_pooler};
use crate::description::{self, Description, IMPORTED, Metadata, TASK};
use crate::error::{bail_as, reported};
use crate::files::{Folder, Settings, load_safetensors};
use crate::load::from_weights;
use crate::save::read_own_metadata;
use crate::task::default_labels;
use crate::{Task, TextModel};

impl TextModel {
    /// This model with the LoRA adapters of `source`, whatever base model those name. `source` is a folder that PEFT or
    /// [`save_folder`](Self::save_folder) has written, such a folder on the Hub, or a `.rill` file of a model with adapters.
    ///
    /// They are merged into weights of f32, and so cost nothing when the model runs. Beside narrow weights they stay apart.
    /// It is an error if the model is imported from ONNX, or has adapters that are not merged.
    pub fn with_adapters(self, source: impl AsRef<Path>) -> rillgraph::Result<Self> {
        reported(ErrorKind::Format, || {
            let source = source.as_ref();
            let in_source = || source.display().to_string();
            let trained = if Self::is_folder(source) {
                let folder = Folder::open(source).with_context(in_source)?;
                let config = folder.text(CONFIG).and_then(|text| text.with_context(|| format!("there is no {CONFIG}")));
                config.and_then(|config| Trained::of_folder(&folder, &config))
            } else {
                if !source.exists() {
                    bail_as!(Io, "{}: there is no such folder or file", in_source());
                }
                let is_rill = source.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("rill"));
                ensure!(is_rill, "{}: adapters are in a folder, in hf:ORG/NAME or in a .rill file", in_source());
                Trained::of_model(Self::load(source)?)
            };
            trained.and_then(|trained| trained.apply_to(self)).with_context(in_source)
        })
    }
}

/// The base model of a folder of adapters, with those merged into its weights. `config` is the text of its [`CONFIG`].
pub(crate) fn load(
    folder: &Folder,
    config: &str,
    load_base: impl FnOnce(&Path) -> Result<TextModel>,
) -> Result<TextModel> {
    let trained = Trained::of_folder(folder, config)?;
    let base = load_base(&base_source(&trained.config)?)?;
    trained.apply_to(base)
}

/// Adapters apart from their base model.
struct Trained {
    config: Settings,
    /// What the product of the factors is multiplied by.
    scale: f64,
    /// The factors, and any other weights that were trained with them, as PEFT saves them.
    stored: Scope,
    /// What replaces the metadata of the base model, such as a tokenizer with another chat template.
    metadata: Metadata,
}

impl Trained {
    fn of_folder(folder: &Folder, config: &str) -> Result<Self> {
        let config = Settings::parse(CONFIG, Some(config))?;
        let scale = scale(&config)?;
        let stored = load_safetensors(&folder.required_file(WEIGHTS)?)?;
        let mut metadata = Metadata::new();
        description::read_into(&mut metadata, folder)?;
        metadata.extend(read_own_metadata(folder)?);
        Ok(Self { config, scale, stored, metadata })
    }

    fn of_model(text: TextModel) -> Result<Self> {
        ensure!(text.description().text(CONFIG).is_some(), "this model has no adapters");
        let architecture = text.description().architecture()?;
        let mut config = text.description().settings(CONFIG)?;
        let usual_alpha = 2 * config.size("r")?;
        config.values.entry("lora_alpha").or_insert(usual_alpha.into());
        let Model { program, scope, mut metadata, .. } = text.model;
        metadata.remove(&format!("{}{CONFIG}", description::PREFIX));
        let trainable = BTreeSet::from_iter(program.trainable());
        let trained = scope.iter().filter(|(name, _)| factor_name(name).is_some() || trainable.contains(name));
        let stored = trained.map(|(name, tensor)| for_peft(&architecture, &text.task, name, tensor));
        Ok(Self { scale: scale(&config)?, config, stored: stored.collect::<Result<_>>()?, metadata })
    }

    fn apply_to(self, base: TextModel) -> Result<TextModel> {
        let Self { config, scale, stored, metadata: own_metadata } = self;
        if [IMPORTED, CONFIG].iter().any(|name| base.description().text(name).is_some()) || base.has_merged_adapters {
            bail_as!(Config, "the base model is imported from ONNX, or has adapters already");
        }
        let (architecture, is_narrow) = (base.description().architecture()?, !base.is_plain());
        let TextModel { mut model, task: base_task, .. } = base;
        let mut metadata = std::mem::take(&mut model.metadata);
        metadata.retain(|key, _| key.starts_with(description::PREFIX));
        metadata.remove(&format!("{}{TASK}", description::PREFIX));
        metadata.extend(own_metadata);
        let task = match Description(&metadata).text(TASK) {
            Some(task) => Task::from_json(task)?,
            None => task_of(&config, &stored, base_task.clone())?,
        };
        if !is_narrow {
            let weights =
                merge(model.scope, &architecture, &stored, scale).context("the adapters do not fit this model")?;
            let merged = from_weights(&architecture, weights, metadata, task)?;
            return Ok(TextModel { has_merged_adapters: true, ..merged });
        }
        ensure!(task == base_task, "the adapters are for another task than their narrow base model");
        description::insert(&mut metadata, CONFIG, attach(&mut model, &architecture, &stored, scale)?);
        Ok(TextModel::new(&model.program, &model.scope, metadata, task))
    }
}

/// The weights with each adapter added to its own, and with any others that are stored in place of theirs.
fn merge(mut weights: Scope, architecture: &Architecture, stored: &Scope, scale: f64) -> Result<Scope> {
    let scope = architecture.scope_in(&weights);
    let own_name = |name: &str| own_name(architecture, scope, name);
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
            if name.contains(".lora_embedding_") {
                bail_as!(Unsupported, "`{name}`: adapters of embeddings are not implemented");
            }
            // Beside the adapter of an output layer, PEFT saves that layer too.
            let own = own_name(&name.replace(".base_layer.", "."));
            ensure!(
                is_of_head(&own) || is_of_pooler(&own) || weights.get(&own).is_ok(),
                "`{name}` is no weight of the base model"
            );
            weights.set(&own, tensor.clone());
        }
    }
    Ok(weights)
}

/// Adds adapters beside narrow weights, which cannot take a correction. It gives the text of their [`CONFIG`].
fn attach(model: &mut Model, architecture: &Architecture, stored: &Scope, scale: f64) -> Result<String> {
    let scope = architecture.scope_in(&model.scope);
    let mut factors = Scope::new();
    for (name, tensor) in stored.iter() {
        let layer = FACTORS.iter().find_map(|(ours, theirs)| Some((name.strip_suffix(theirs)?, ours)));
        let (layer, suffix) = layer.with_context(|| {
            format!(
                "`{name}` cannot replace a narrow weight\n  hint: put the adapters on the f32 model, and narrow that"
            )
        })?;
        let own = format!("{}{suffix}", own_name(architecture, scope, layer));
        let is_transposed = architecture.has_transposed_weights() && !is_of_head(&own);
        factors.set(&own, if is_transposed { transposed(tensor)? } else { tensor.clone() });
    }
    // The rank is the smaller size of any factor.
    let rank = factors.iter().filter_map(|(_, factor)| factor.shape().iter().copied().min()).min();
    let rank = rank.context("there are no adapters in it")?;
    let weights = BTreeSet::from_iter(factors.iter().filter_map(|(name, _)| Some(name.rsplit_once('.')?.0)));
    let alpha = scale * rank as f64;
    let added = Lora::new(rank).alpha(alpha).apply(&mut model.program, weights).context("the adapters do not fit")?;
    for AdapterNames { weight, a, b, .. } in added.iter() {
        for name in [a, b] {
            let (shape, factor) = (model.program.type_of(name)?.fixed_shape(), factors.get(name)?);
            ensure!(shape.as_deref() == Some(factor.shape()), "the adapter of `{weight}` does not fit it");
        }
    }
    model.scope.set_all(&factors);
    Ok(json!({ "r": rank, "lora_alpha": alpha }).to_string())
}

/// The name in a model whose body has this `scope`, for one that PEFT has saved.
fn own_name(architecture: &Architecture, scope: &str, name: &str) -> String {
    architecture.in_scope(scope, name.strip_prefix(PEFT_SCOPE).unwrap_or(name))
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
        Some("CAUSAL_LM") => Task::Generate,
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

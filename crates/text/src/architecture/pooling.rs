//! From the states of a text's tokens to its embedding, as the files of sentence-transformers describe it.

use anyhow::{Context, Result};
use rillgraph::{DType, Pool, Var};
use serde_json::{Value as Json, json};

use crate::error::bail_as;
use crate::files::Settings;

pub(crate) const MODULES: &str = "modules.json";
/// Where a model keeps the settings of its pooling, whatever its folder has called them.
pub(crate) const POOLING: &str = "1_Pooling/config.json";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Plain(Pool),
    /// A mean in which each token weighs as much as its position, counted from 1.
    WeightedMean,
}

/// Each mode with its name, and with the flag that older files have for it. Several are joined in this order.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::Plain(Pool::First), "cls", "pooling_mode_cls_token"),
    (Mode::Plain(Pool::Max), "max", "pooling_mode_max_tokens"),
    (Mode::Plain(Pool::Average), "mean", "pooling_mode_mean_tokens"),
    (Mode::Plain(Pool::Sqrt), "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Mode::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Mode::Plain(Pool::Last), "lasttoken", "pooling_mode_lasttoken"),
];

/// What `modules.json` lists after the transformer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Modules {
    /// The folder with the settings of the pooling, if there is any pooling.
    pub(crate) pooling_folder: Option<String>,
    pub(crate) is_normalized: bool,
}

impl Modules {
    pub(crate) fn parse(text: Option<&str>) -> Result<Self> {
        let list: Vec<Json> = serde_json::from_str(text.unwrap_or("[]")).context("modules.json is no JSON list")?;
        let mut modules = Self::default();
        for (index, module) in list.iter().enumerate() {
            let [class, path] = ["type", "path"].map(|key| module[key].as_str().unwrap_or_default());
            let own_class = class.strip_prefix("sentence_transformers.").and_then(|rest| rest.rsplit('.').next());
            match (index, own_class) {
                (0, Some("Transformer")) if path.is_empty() => {}
                (1, Some("Pooling")) => modules.pooling_folder = Some(path.to_owned()),
                (2.., Some("Normalize")) => modules.is_normalized = true,
                _ => bail_as!(Unsupported, "modules.json: the module `{class}` in {path:?} is not implemented"),
            }
        }
        Ok(modules)
    }

    /// The text of `modules.json`, with the pooling in [`POOLING`].
    pub(crate) fn to_text(&self) -> String {
        let modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")];
        let entries = modules.iter().take(2 + usize::from(self.is_normalized)).enumerate().map(|(index, (class, path))| {
            json!({ "idx": index, "name": index.to_string(), "path": path, "type": format!("sentence_transformers.models.{class}") })
        });
        format!("{:#}\n", Json::from_iter(entries))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Pooling {
    modes: Vec<Mode>,
    is_normalized: bool,
    /// How many leading elements are kept, if not all.
    width: Option<usize>,
}

impl Pooling {
    /// `settings` are those of [`POOLING`]. If they choose no mode, it is `default`.
    pub(crate) fn new(modules: &Modules, settings: &Settings, width: Option<usize>, default: Pool) -> Result<Self> {
        let mut modes = Vec::new();
        for name in settings.texts("pooling_mode")?.into_iter().flatten() {
            let known = MODES.iter().find(|(_, own, _)| *own == name);
            modes.push(known.map_or_else(|| settings.refuse("pooling_mode"), |(mode, ..)| Ok(*mode))?);
        }
        for (mode, _, flag) in MODES.into_iter().filter(|_| settings.get("pooling_mode").is_none()) {
            modes.extend(settings.flag(flag, false)?.then_some(mode));
        }
        if modes.is_empty() {
            modes.push(Mode::Plain(default));
        }
        Ok(Self { modes, is_normalized: modules.is_normalized, width })
    }

    /// The text of [`POOLING`] for a model that had no such file, and whose states are this wide.
    pub(crate) fn to_text(&self, width: usize) -> String {
        let flags = MODES.iter().map(|(mode, _, flag)| (*flag, json!(self.modes.contains(mode))));
        format!("{:#}\n", Json::from_iter([("word_embedding_dimension", json!(width))].into_iter().chain(flags)))
    }

    pub(super) fn apply<'g>(&self, states: Var<'g>) -> Var<'g> {
        let pool = |mode: &Mode| match *mode {
            Mode::Plain(pool) => states.sequence_pool(pool),
            Mode::WeightedMean => {
                let weights = (states.sequence_positions().cast(DType::F32) + 1.0).unsqueeze(1);
                (states * weights).sequence_pool(Pool::Sum) / weights.sequence_pool(Pool::Sum).maximum(1.0)
            }
        };
        let joined = states.guard().concat(1, Vec::from_iter(self.modes.iter().map(pool)));
        let embedding = if self.is_normalized { joined.l2_normalize(1, 1e-12) } else { joined };
        match self.width.filter(|&width| Some(width) < embedding.dim(1).fixed()) {
            Some(width) => embedding.slice(1, 0..width),
            None => embedding,
        }
    }
}

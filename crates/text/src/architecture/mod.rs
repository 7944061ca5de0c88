//! The programs of the architectures, with a head for each task.

mod decoder;
mod encoder;
mod imported;
mod layers;
mod pooling;
mod rotary;

use anyhow::{Context, Result, ensure};
use rillgraph::{Guard, Init, Pool, Program, Scope, Type, Var};

use self::decoder::Decoder;
use self::encoder::Encoder;
pub(crate) use self::imported::load_onnx;
use self::layers::{dropout, linear};
pub(crate) use self::pooling::{MODULES, Modules, POOLING, Pooling};
use crate::error::bail_as;
use crate::files::Settings;
use crate::{HIDDEN_STATES, INPUT_IDS, TOKEN_TYPE_IDS, Task};

const RAGGED_IDS: &str = "i64[texts/tokens]";
/// The weight that gives a decoder's logits, unless that is its table of tokens.
pub(crate) const OUTPUT_LAYER: &str = "lm_head.weight";
const MOST_LAYERS: usize = 1024;
/// The name scopes of the heads. All other parameters are the body's.
const HEADS: [&str; 4] = ["classifier", "pre_classifier", "score", "lm_head"];

/// Whether a parameter belongs to a head.
pub(crate) fn is_of_head(name: &str) -> bool {
    name.split_once('.').is_some_and(|(scope, _)| HEADS.contains(&scope))
}

/// What a program is built for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blueprint<'a> {
    pub(crate) task: &'a Task,
    pub(crate) pooling: &'a Pooling,
    pub(crate) has_pairs: bool,
    pub(crate) dropout: f64,
    /// Of a new head's weights, and of dropout.
    pub(crate) seed: u64,
}

impl<'a> Blueprint<'a> {
    /// For single texts, and without dropout.
    pub(crate) fn plain(task: &'a Task, pooling: &'a Pooling) -> Self {
        Self { task, pooling, has_pairs: false, dropout: 0.0, seed: 0 }
    }

    fn token_types<'g>(&self, ids: Var<'g>) -> Var<'g> {
        match self.has_pairs {
            true => ids.guard().input(TOKEN_TYPE_IDS, RAGGED_IDS),
            false => ids.fill_like(0.0).named(TOKEN_TYPE_IDS),
        }
    }

    /// A program that calls `body`, which has the inputs and the names of a text model but is not known otherwise.
    ///
    /// With `keeps_head`, its output is that of `body`. Otherwise it has a new head, which classifies the mean state.
    pub(crate) fn wrap(&self, body: &Program, keeps_head: bool) -> Result<Program> {
        let has_states = body.type_of(HIDDEN_STATES).is_ok();
        ensure!(keeps_head || has_states, "the model does not give `{HIDDEN_STATES}`, so it cannot have another head");
        ensure!(keeps_head || *self.task != Task::Generate, "the model has no head that predicts the next token");
        let mut program = Program::with_seed(self.seed);
        program.guard(|g| {
            let ids = g.input(INPUT_IDS, RAGGED_IDS);
            let types = body.type_of(TOKEN_TYPE_IDS).is_ok().then(|| (TOKEN_TYPE_IDS, self.token_types(ids)));
            let wanted = [has_states.then_some(HIDDEN_STATES), keeps_head.then_some(self.task.output())];
            let results = g.call(body, [(INPUT_IDS, ids)].into_iter().chain(types), wanted.into_iter().flatten());
            let states = if has_states { results[0].named(HIDDEN_STATES) } else { results[0] };
            let output = match self.task {
                _ if keeps_head => results[results.len() - 1],
                Task::Classify(labels) => linear(states.sequence_pool(Pool::Average), "classifier", labels.len()),
                Task::Tag(labels) => linear(states, "classifier", labels.len()),
                Task::Embed | Task::Generate => self.pooling.apply(states),
            };
            output.named(self.task.output());
        })?;
        Ok(program)
    }
}

#[derive(Clone, Debug)]
enum Family {
    Encoder(Encoder),
    Decoder(Decoder),
}

/// A model of a known family, as its `config.json` describes it.
#[derive(Clone, Debug)]
pub(crate) struct Architecture {
    family: Family,
    /// The start of the names of its classes in `transformers`.
    class: &'static str,
    /// The name scope of the body, in a class that has a head.
    usual_scope: &'static str,
}

impl Architecture {
    pub(crate) fn new(config: &Settings) -> Result<Self> {
        use {decoder::Kind as D, encoder::Kind as E};

        let encoder = |kind| Encoder::new(kind, config).map(Family::Encoder);
        let decoder = |kind| Decoder::new(kind, config).map(Family::Decoder);
        let (family, class, usual_scope) = match config
            .text("model_type")?
            .context("config.json has no `model_type`")?
        {
            "bert" => (encoder(E::Bert)?, "Bert", "bert"),
            "distilbert" => (encoder(E::DistilBert)?, "DistilBert", "distilbert"),
            "roberta" => (encoder(E::Roberta)?, "Roberta", "roberta"),
            "xlm-roberta" => (encoder(E::Roberta)?, "XLMRoberta", "roberta"),
            "mpnet" => (encoder(E::MpNet)?, "MPNet", "mpnet"),
            "gpt2" => (decoder(D::Gpt2)?, "GPT2", "transformer"),
            "llama" => (decoder(D::Llama)?, "Llama", "model"),
            "qwen2" => (decoder(D::Qwen2)?, "Qwen2", "model"),
            "qwen3" => (decoder(D::Qwen3)?, "Qwen3", "model"),
            other => bail_as!(
                Unsupported,
                "config.json: the `model_type` {other:?} is not implemented\n  hint: bert, distilbert, roberta, xlm-roberta, \
                 mpnet, gpt2, llama, qwen2 and qwen3 are; export any other to ONNX, and give that file"
            ),
        };
        // `auto_map` names Python code of the model's own, which may compute anything.
        config.require_off(&[
            "auto_map",
            "quantization_config",
            "pruned_heads",
            "is_encoder_decoder",
            "attn_logit_softcapping",
        ])?;
        let (Family::Encoder(Encoder { layers, .. }) | Family::Decoder(Decoder { layers, .. })) = family;
        ensure!(layers <= MOST_LAYERS, "config.json: the model has more than {MOST_LAYERS} layers");
        Ok(Self { family, class, usual_scope })
    }

    /// How many tokens a text may have.
    pub(crate) fn positions(&self) -> usize {
        match &self.family {
            Family::Encoder(encoder) => encoder.positions(),
            Family::Decoder(decoder) => decoder.positions,
        }
    }

    /// The class of `transformers` that has this task's head.
    pub(crate) fn class(&self, task: &Task) -> String {
        let head = match task {
            Task::Embed => "Model",
            Task::Classify(_) => "ForSequenceClassification",
            Task::Tag(_) => "ForTokenClassification",
            Task::Generate if self.has_transposed_weights() => "LMHeadModel",
            Task::Generate => "ForCausalLM",
        };
        format!("{}{head}", self.class)
    }

    /// Whether the weights of its layers are `[inputs, outputs]`.
    pub(crate) fn has_transposed_weights(&self) -> bool {
        matches!(&self.family, Family::Decoder(decoder) if decoder.kind == decoder::Kind::Gpt2)
    }

    /// The linear layers of each transformer layer that PEFT gives adapters by default.
    pub(crate) fn adapted_layers(&self) -> Vec<&'static str> {
        match &self.family {
            Family::Encoder(encoder) => encoder.adapted_layers(),
            Family::Decoder(decoder) => decoder.adapted_layers(),
        }
    }

    /// The name scope of the body among these weights. It is empty if they were saved without a head.
    pub(crate) fn scope_in(&self, weights: &Scope) -> &'static str {
        let prefix = format!("{}.", self.usual_scope);
        if weights.iter().any(|(name, _)| name.starts_with(&prefix)) { self.usual_scope } else { "" }
    }

    /// The name of the table of tokens among these weights, if the configuration ties the output layer to it.
    pub(crate) fn tied_table(&self, weights: &Scope) -> Option<String> {
        let Family::Decoder(decoder) = &self.family else { return None };
        decoder.is_tied.then(|| self.in_scope(self.scope_in(weights), &format!("{}.weight", decoder.table())))
    }

    /// The name of a weight in the class that has this task's head. `name` may be that in any class.
    pub(crate) fn name_for(&self, task: &Task, name: &str) -> String {
        self.in_scope(if *task == Task::Embed { "" } else { self.usual_scope }, name)
    }

    /// The name of a weight if the body has this scope.
    pub(crate) fn in_scope(&self, scope: &str, name: &str) -> String {
        let bare = name.strip_prefix(&format!("{}.", self.usual_scope)).unwrap_or(name);
        if scope.is_empty() || is_of_head(name) { bare.to_owned() } else { format!("{scope}.{bare}") }
    }

    /// The program, with the names that `weights` have.
    pub(crate) fn build(&self, blueprint: &Blueprint<'_>, weights: &Scope) -> Result<Program> {
        let Blueprint { task, pooling, dropout: rate, seed, .. } = *blueprint;
        let scope = self.scope_in(weights);
        let is_masked = matches!(self.family, Family::Encoder(_));
        ensure!(!(is_masked && *task == Task::Generate), "an encoder cannot predict the next token; use a decoder");
        let mut program = Program::with_seed(seed);
        program.guard(|g| {
            let ids = g.input(INPUT_IDS, RAGGED_IDS);
            let has_types = matches!(&self.family, Family::Encoder(encoder) if encoder.token_types.is_some());
            let types = has_types.then(|| blueprint.token_types(ids));
            let mut first_states = None;
            let states = g.name_scope(scope, || match &self.family {
                Family::Encoder(encoder) => {
                    let (all, first) = encoder.states(ids, types, rate);
                    first_states = matches!(task, Task::Classify(_)).then(first);
                    all
                }
                Family::Decoder(decoder) => decoder.states(ids, rate),
            });
            let states = states.named(HIDDEN_STATES);
            let output = match (task, &self.family) {
                (Task::Classify(labels), Family::Encoder(encoder)) => {
                    // A named value that nothing reads would count as an output.
                    _ = states.stop_gradient();
                    encoder.classify(first_states.expect("they are made for this task"), scope, labels.len(), rate)
                }
                (Task::Classify(labels), Family::Decoder(decoder)) => decoder.classify(ids, states, labels.len()),
                (Task::Tag(labels), Family::Decoder(decoder)) if decoder.kind != decoder::Kind::Gpt2 => {
                    linear(dropout(states, rate), "score", labels.len())
                }
                (Task::Tag(labels), _) => linear(dropout(states, rate), "classifier", labels.len()),
                (Task::Generate, Family::Decoder(decoder)) => {
                    decoder.next_token(states, scope, weights.get(OUTPUT_LAYER).is_ok())
                }
                (Task::Embed | Task::Generate, _) => {
                    keep_pooler(g, weights);
                    pooling.apply(states)
                }
            };
            output.named(task.output());
        })?;
        Ok(program)
    }
}

/// Declares any pooler as state. No embedding reads it, but `transformers` expects it, and a later classifier starts from it.
fn keep_pooler(g: &Guard, weights: &Scope) {
    for (name, tensor) in weights.iter().filter(|(name, _)| is_of_pooler(name)) {
        g.state(name, Type::new(tensor.dtype(), tensor.shape().iter().copied()), Init::Zeros);
    }
}

pub(crate) fn is_of_pooler(name: &str) -> bool {
    name.split('.').take(2).any(|scope| scope == "pooler")
}

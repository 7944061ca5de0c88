//! Causal decoders: GPT-2, Llama, Qwen2 and Qwen3.

use anyhow::{Result, ensure};
use rillgraph::nn::{Attention, Rotary};
use rillgraph::{Pool, Tensor, Var};

use super::layers::{
    Activation, activate, activation, dropout, embedding, into_heads, layer_norm, linear, linear_without_bias,
    rms_norm, transposed_linear,
};
use super::rotary;
use crate::files::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Gpt2,
    Llama,
    Qwen2,
    Qwen3,
}

#[derive(Clone, Debug)]
pub(super) struct Decoder {
    pub(super) kind: Kind,
    pub(super) layers: usize,
    pub(super) positions: usize,
    vocabulary: usize,
    width: usize,
    heads: usize,
    key_heads: usize,
    head_width: usize,
    inner_width: usize,
    /// Those of the rotary embeddings. GPT-2 has a table of positions instead.
    frequencies: Option<Tensor>,
    /// How many tokens each layer sees, if not all that came before.
    windows: Vec<Option<usize>>,
    biases: Biases,
    /// Whether the output layer is the table of tokens.
    pub(super) is_tied: bool,
    padding: Option<u32>,
    activation: Activation,
    epsilon: f64,
}

/// Which linear layers have a bias.
#[derive(Clone, Copy, Debug)]
struct Biases {
    /// Those that make queries, keys and values.
    projections: bool,
    attention_output: bool,
    feed_forward: bool,
}

impl Decoder {
    pub(super) fn new(kind: Kind, config: &Settings) -> Result<Self> {
        /// Far more than any model has. A head's frequencies are made before its weights show its real width.
        const MOST_HEAD_WIDTH: usize = 1 << 16;

        config.require_off(&[
            "add_cross_attention",
            "scale_attn_by_inverse_layer_idx",
            "use_bidirectional_attention",
            "use_mrope",
        ])?;
        config.require("is_causal", true)?;
        config.require("scale_attn_weights", true)?;
        let is_gpt2 = kind == Kind::Gpt2;
        let [layers, positions, width, heads] = match is_gpt2 {
            true => ["n_layer", "n_positions", "n_embd", "n_head"],
            false => ["num_hidden_layers", "max_position_embeddings", "hidden_size", "num_attention_heads"],
        };
        let [layers, positions, width, heads] =
            [config.size(layers)?, config.size(positions)?, config.size(width)?, config.size(heads)?];
        let head_width = match config.optional_size("head_dim")? {
            Some(given) if !is_gpt2 => given,
            None if kind == Kind::Qwen3 => 128,
            _ => config.head_width(width, heads)?,
        };
        ensure!(head_width <= MOST_HEAD_WIDTH, "config.json: a head is more than {MOST_HEAD_WIDTH} wide");
        let has_attention_bias = kind != Kind::Qwen2 && config.flag("attention_bias", false)?;
        Ok(Self {
            kind,
            layers,
            positions,
            vocabulary: config.size("vocab_size")?,
            width,
            heads,
            key_heads: config.optional_size("num_key_value_heads")?.filter(|_| !is_gpt2).unwrap_or(heads),
            head_width,
            inner_width: match is_gpt2 {
                true => config.optional_size("n_inner")?.unwrap_or(4 * width),
                false => config.size("intermediate_size")?,
            },
            frequencies: (!is_gpt2).then(|| rotary::frequencies(config, head_width)).transpose()?,
            windows: windows(kind, config, layers)?,
            biases: Biases {
                projections: has_attention_bias || kind == Kind::Qwen2,
                attention_output: has_attention_bias,
                feed_forward: kind == Kind::Llama && config.flag("mlp_bias", false)?,
            },
            is_tied: config.flag("tie_word_embeddings", is_gpt2)?,
            padding: config.id("pad_token_id")?,
            activation: match is_gpt2 {
                true => activation(config, "activation_function", "gelu_new")?,
                false => activation(config, "hidden_act", "silu")?,
            },
            epsilon: match is_gpt2 {
                true => config.number("layer_norm_epsilon")?.unwrap_or(1e-5),
                false => config.number("rms_norm_eps")?.unwrap_or(1e-6),
            },
        })
    }

    /// The name of the table of tokens.
    pub(super) fn table(&self) -> &'static str {
        if self.kind == Kind::Gpt2 { "wte" } else { "embed_tokens" }
    }

    /// The projections to queries and values. GPT-2 has one for both, and for the keys.
    pub(super) fn adapted_layers(&self) -> Vec<&'static str> {
        if self.kind == Kind::Gpt2 { vec!["attn.c_attn"] } else { vec!["self_attn.q_proj", "self_attn.v_proj"] }
    }

    /// The states of the last layer, after its norm. `rate` is that of dropout.
    pub(super) fn states<'g>(&self, ids: Var<'g>, rate: f64) -> Var<'g> {
        let g = ids.guard();
        let tokens = embedding(ids, self.table(), self.vocabulary, self.width);
        let attention = Attention::new().causal().dropout(rate);
        let Some(frequencies) = &self.frequencies else {
            let embedded =
                dropout(tokens + embedding(ids.sequence_positions(), "wpe", self.positions, self.width), rate);
            let layer = |x, index| g.name_scope(&format!("h.{index}"), || self.gpt2_layer(x, attention, rate));
            return layer_norm((0..self.layers).fold(embedded, layer), "ln_f", self.epsilon);
        };
        let attention = attention.rotary(Rotary::new().frequencies(g.constant(frequencies)));
        let layer = |x, index: usize| {
            let window = self.windows.get(index).copied().flatten();
            let attention = window.map_or(attention, |size| attention.sliding_window(size));
            g.name_scope(&format!("layers.{index}"), || self.llama_layer(x, attention))
        };
        rms_norm((0..self.layers).fold(tokens, layer), "norm", self.epsilon)
    }

    fn gpt2_layer<'g>(&self, x: Var<'g>, attention: Attention<'g>, rate: f64) -> Var<'g> {
        let projected = transposed_linear(layer_norm(x, "ln_1", self.epsilon), "attn.c_attn", 3 * self.width);
        let [q, k, v] = projected.split(-1).map(|part| into_heads(part, self.heads, self.head_width));
        let x = x + dropout(transposed_linear(attention.apply(q, k, v).flatten(-2), "attn.c_proj", self.width), rate);

        let inner = transposed_linear(layer_norm(x, "ln_2", self.epsilon), "mlp.c_fc", self.inner_width);
        x + dropout(transposed_linear(activate(inner, self.activation), "mlp.c_proj", self.width), rate)
    }

    fn llama_layer<'g>(&self, x: Var<'g>, attention: Attention<'g>) -> Var<'g> {
        let linear = |has_bias: bool| if has_bias { linear } else { linear_without_bias };
        let normal = rms_norm(x, "input_layernorm", self.epsilon);
        let attended = x.guard().name_scope("self_attn", || {
            let project = |name, heads| {
                into_heads(
                    linear(self.biases.projections)(normal, name, heads * self.head_width),
                    heads,
                    self.head_width,
                )
            };
            let normalize =
                |heads, name| if self.kind == Kind::Qwen3 { rms_norm(heads, name, self.epsilon) } else { heads };
            let q = normalize(project("q_proj", self.heads), "q_norm");
            let k = normalize(project("k_proj", self.key_heads), "k_norm");
            let v = project("v_proj", self.key_heads);
            linear(self.biases.attention_output)(attention.apply(q, k, v).flatten(-2), "o_proj", self.width)
        });
        let x = x + attended;

        let normal = rms_norm(x, "post_attention_layernorm", self.epsilon);
        let linear = linear(self.biases.feed_forward);
        let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|name| linear(normal, name, self.inner_width));
        x + linear(x.guard().recompute(|| (self.activation)(gate) * up), "mlp.down_proj", self.width)
    }

    /// The logits of the token after each one. `scope` is that of the decoder's own parameters.
    ///
    /// As in `transformers`, an output layer that is stored is used even if the configuration ties it.
    pub(super) fn next_token<'g>(&self, states: Var<'g>, scope: &str, has_own_layer: bool) -> Var<'g> {
        match self.is_tied && !has_own_layer {
            true => states.guard().name_scope(scope, || linear_without_bias(states, self.table(), self.vocabulary)),
            false => linear_without_bias(states, "lm_head", self.vocabulary),
        }
    }

    /// The logits of each text, from the state of its last token that is not the one for padding.
    pub(super) fn classify<'g>(&self, ids: Var<'g>, states: Var<'g>, classes: usize) -> Var<'g> {
        let logits = linear_without_bias(states, "score", classes);
        let Some(padding) = self.padding else { return logits.sequence_pool(Pool::Last) };
        let positions = ids.sequence_positions();
        let last = ids.not_equal(f64::from(padding)).select(positions, 0.0).sequence_pool(Pool::Max);
        positions.equal(last.sequence_expand_as(ids)).unsqueeze(1).select(logits, 0.0).sequence_pool(Pool::Sum)
    }
}

/// The sliding windows of the first layers. The rest have none.
fn windows(kind: Kind, config: &Settings, layers: usize) -> Result<Vec<Option<usize>>> {
    let has_windows = matches!(kind, Kind::Qwen2 | Kind::Qwen3) && config.flag("use_sliding_window", false)?;
    let size = if has_windows { config.optional_size("sliding_window")? } else { None };
    let Some(types) = config.texts("layer_types")? else {
        let first = config.number("max_window_layers")?.unwrap_or(28.0) as usize;
        return Ok((0..layers.min(super::MOST_LAYERS)).map(|index| size.filter(|_| index >= first)).collect());
    };
    let window = |layer_type| match layer_type {
        "full_attention" => Ok(None),
        "sliding_attention" if size.is_some() => Ok(size),
        _ => config.refuse("layer_types"),
    };
    types.into_iter().map(window).collect()
}

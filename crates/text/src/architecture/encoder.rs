//! Encoders in the manner of BERT: DistilBERT, RoBERTa, XLM-R and MPNet.

use anyhow::Result;
use rillgraph::nn::Attention;
use rillgraph::{DType, Pool, Tensor, Var};

use super::layers::{Activation, activate, activation, dropout, embedding, into_heads, layer_norm, linear};
use crate::files::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Bert,
    DistilBert,
    /// XLM-R too.
    Roberta,
    MpNet,
}

/// What an architecture calls the parts of a layer.
struct Names {
    layers: &'static str,
    /// The projections to queries, keys and values, and that of the result.
    attention: [&'static str; 4],
    attention_norm: &'static str,
    feed_forward: [&'static str; 2],
    feed_forward_norm: &'static str,
}

const BERT: Names = Names {
    layers: "encoder.layer",
    attention: ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"],
    attention_norm: "attention.output.LayerNorm",
    feed_forward: ["intermediate.dense", "output.dense"],
    feed_forward_norm: "output.LayerNorm",
};
const DISTILBERT: Names = Names {
    layers: "transformer.layer",
    attention: ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"],
    attention_norm: "sa_layer_norm",
    feed_forward: ["ffn.lin1", "ffn.lin2"],
    feed_forward_norm: "output_layer_norm",
};
const MPNET: Names = Names {
    attention: ["attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o"],
    attention_norm: "attention.LayerNorm",
    ..BERT
};

/// MPNet's classes of distances between two tokens, and the distance from which all are alike.
const BUCKETS: usize = 32;
const FARTHEST: i64 = 128;

#[derive(Clone, Debug)]
pub(super) struct Encoder {
    pub(super) kind: Kind,
    pub(super) layers: usize,
    vocabulary: usize,
    width: usize,
    heads: usize,
    head_width: usize,
    inner_width: usize,
    /// The rows of the table of positions.
    position_rows: usize,
    /// The token for padding, if positions count on from its id.
    padding: Option<u32>,
    /// The rows of the table of token types, if there is one.
    pub(super) token_types: Option<usize>,
    activation: Activation,
    epsilon: f64,
}

impl Encoder {
    pub(super) fn new(kind: Kind, config: &Settings) -> Result<Self> {
        config.require_off(&["is_decoder", "add_cross_attention", "is_causal"])?;
        config.require("position_embedding_type", "absolute")?;
        config.require("relative_attention_num_buckets", BUCKETS)?;
        let [layers, width, heads, inner_width, activation_key] = match kind {
            Kind::DistilBert => ["n_layers", "dim", "n_heads", "hidden_dim", "activation"],
            _ => ["num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "hidden_act"],
        };
        let width = config.size(width)?;
        let heads = config.size(heads)?;
        Ok(Self {
            kind,
            layers: config.size(layers)?,
            vocabulary: config.size("vocab_size")?,
            width,
            heads,
            head_width: config.head_width(width, heads)?,
            inner_width: config.size(inner_width)?,
            position_rows: config.size("max_position_embeddings")?,
            padding: match kind {
                Kind::Bert | Kind::DistilBert => None,
                Kind::Roberta => Some(config.id("pad_token_id")?.unwrap_or(1)),
                Kind::MpNet => Some(1),
            },
            token_types: match kind {
                Kind::Bert | Kind::Roberta => Some(config.optional_size("type_vocab_size")?.unwrap_or(2)),
                Kind::DistilBert | Kind::MpNet => None,
            },
            activation: activation(config, activation_key, "gelu")?,
            epsilon: config.number("layer_norm_eps")?.filter(|_| kind != Kind::DistilBert).unwrap_or(1e-12),
        })
    }

    fn names(&self) -> &'static Names {
        match self.kind {
            Kind::Bert | Kind::Roberta => &BERT,
            Kind::DistilBert => &DISTILBERT,
            Kind::MpNet => &MPNET,
        }
    }

    /// How many tokens a text may have.
    pub(super) fn positions(&self) -> usize {
        self.position_rows.saturating_sub(self.padding.map_or(0, |padding| padding as usize + 1))
    }

    /// The projections to queries and values.
    pub(super) fn adapted_layers(&self) -> Vec<&'static str> {
        let [query, _, value, _] = self.names().attention;
        vec![query, value]
    }

    /// The states of the last layer, and those of each text's first token alone. `rate` is that of dropout.
    ///
    /// The latter are computed by themselves from the last attention on. So a run that needs only them, as a classifier's
    /// does, spares most of a layer.
    pub(super) fn states<'g>(
        &self,
        ids: Var<'g>,
        types: Option<Var<'g>>,
        rate: f64,
    ) -> (Var<'g>, impl FnOnce() -> Var<'g>) {
        let g = ids.guard();
        let mut attention = Attention::new().dropout(rate);
        if self.kind == Kind::MpNet {
            attention = attention.mask(self.relative_bias(ids));
        }
        let scope = |index: usize| format!("{}.{index}", self.names().layers);
        let embedded = dropout(g.name_scope("embeddings", || self.embed(ids, types)), rate);
        let x = (0..self.layers - 1).fold(embedded, |x, index| {
            g.name_scope(&scope(index), || self.feed_forward(x, self.attend(x, attention), rate))
        });
        let last = scope(self.layers - 1);
        let attended = g.name_scope(&last, || self.attend(x, attention));
        let all = g.name_scope(&last, || self.feed_forward(x, attended, rate));
        let first = move || {
            let [x, attended] = [x, attended].map(|rows| rows.sequence_pool(Pool::First));
            g.name_scope(&last, || self.feed_forward(x, attended, rate))
        };
        (all, first)
    }

    fn embed<'g>(&self, ids: Var<'g>, types: Option<Var<'g>>) -> Var<'g> {
        let positions = self.padding.map_or(ids.sequence_positions(), |padding| {
            // A text may spell out the token for padding, which then takes no position.
            let counts = ids.not_equal(f64::from(padding)).cast(DType::I64);
            counts.sequence_cumsum() * counts + f64::from(padding)
        });
        let mut sum = embedding(ids, "word_embeddings", self.vocabulary, self.width);
        if let Some((types, rows)) = types.zip(self.token_types) {
            sum = sum + embedding(types, "token_type_embeddings", rows, self.width);
        }
        sum = sum + embedding(positions, "position_embeddings", self.position_rows, self.width);
        layer_norm(sum, "LayerNorm", self.epsilon)
    }

    fn attend<'g>(&self, x: Var<'g>, attention: Attention<'g>) -> Var<'g> {
        let [query, key, value, _] = self.names().attention;
        let [q, k, v] =
            [query, key, value].map(|name| into_heads(linear(x, name, self.width), self.heads, self.head_width));
        attention.apply(q, k, v).flatten(-2)
    }

    /// The rest of a layer after its attention, which treats each token by itself.
    fn feed_forward<'g>(&self, x: Var<'g>, attended: Var<'g>, rate: f64) -> Var<'g> {
        let Names { attention: [.., output], attention_norm, feed_forward: [up, down], feed_forward_norm, .. } =
            *self.names();
        let x = layer_norm(x + dropout(linear(attended, output, self.width), rate), attention_norm, self.epsilon);
        let inner = activate(linear(x, up, self.inner_width), self.activation);
        layer_norm(x + dropout(linear(inner, down, self.width), rate), feed_forward_norm, self.epsilon)
    }

    /// What MPNet adds to the scores of all layers, `[1, heads, longest, longest]`.
    fn relative_bias<'g>(&self, ids: Var<'g>) -> Var<'g> {
        let g = ids.guard();
        let buckets = Vec::from_iter((-FARTHEST..=FARTHEST).map(bucket));
        let buckets = g.constant(&Tensor::new([buckets.len()], buckets).expect("the shape is their number"));
        let by_offset = embedding(buckets, "encoder.relative_attention_bias", BUCKETS, self.heads);

        let positions = g.arange(ids.sequence_mask().dim(1));
        let farthest = FARTHEST as f64;
        let offsets = (positions - positions.unsqueeze(1)).clamp(-farthest, farthest) + farthest;
        by_offset.gather(offsets).transpose([2, 0, 1]).unsqueeze(0)
    }

    /// The logits of each text, from the state of its first token. `scope` is that of the encoder's own parameters.
    pub(super) fn classify<'g>(&self, first: Var<'g>, scope: &str, classes: usize, rate: f64) -> Var<'g> {
        let (hidden, name) = match self.kind {
            Kind::Bert => {
                (first.guard().name_scope(scope, || linear(first, "pooler.dense", self.width)).tanh(), "classifier")
            }
            Kind::DistilBert => (linear(first, "pre_classifier", self.width).relu(), "classifier"),
            Kind::Roberta | Kind::MpNet => {
                (linear(dropout(first, rate), "classifier.dense", self.width).tanh(), "classifier.out_proj")
            }
        };
        linear(dropout(hidden, rate), name, classes)
    }
}

/// The bucket of a key that is `offset` tokens after its query. Half of the buckets are for each direction. Half of those
/// are for one distance each, and the rest for distances that grow exponentially.
fn bucket(offset: i64) -> i64 {
    const HALF: i64 = BUCKETS as i64 / 2;
    const EXACT: i64 = HALF / 2;

    let distance = offset.abs();
    let share = (distance as f64 / EXACT as f64).log2() / (FARTHEST as f64 / EXACT as f64).log2();
    let own = if distance < EXACT { distance } else { (EXACT + (share * EXACT as f64) as i64).min(HALF - 1) };
    if offset > 0 { HALF + own } else { own }
}

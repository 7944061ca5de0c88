//! The transformer's encoder layer.

use super::{Attention, Fc, LayerNorm, MultiHeadAttention, features};
use crate::ir::Var;

/// Self-attention and then two linear layers, each pair with a residual connection and a layer norm.
///
/// Its scope has `ln1`, `qkv` and `proj`, and then `ln2`, `ff1` and `ff2`. With a causal
/// [`Attention`], it is a layer of a language model.
///
/// ```
/// # use rillgraph::{Var, nn::TransformerLayer};
/// # rillgraph::Program::new().guard(|g| {
/// let layer = TransformerLayer::new(4, 256).norm_first().activation(Var::gelu).dropout(0.1);
/// let encoded = (0..6).fold(g.input("x", "f32[seqs/words, 64]"), |x, _| layer.apply(x));
/// assert_eq!(encoded.ty().to_string(), "f32[seqs/words, 64]");
/// # })?; Ok::<(), rillgraph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TransformerLayer<'g> {
    attention: MultiHeadAttention<'g>,
    hidden: usize,
    activation: fn(Var<'g>) -> Var<'g>,
    norms_first: bool,
    dropout: f64,
    epsilon: f64,
    name: Option<String>,
}

impl<'g> TransformerLayer<'g> {
    /// A layer with this many heads, and `hidden` units between its linear layers. As in PyTorch, those
    /// are ReLUs, and each norm comes after its sum.
    pub fn new(heads: usize, hidden: usize) -> Self {
        let attention = MultiHeadAttention::new(heads).name("");
        Self { attention, hidden, activation: Var::relu, norms_first: false, dropout: 0.0, epsilon: 1e-5, name: None }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Gives the keys and values fewer heads, as [`MultiHeadAttention::kv_heads`] does.
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        Self { attention: self.attention.kv_heads(kv_heads), ..self }
    }

    /// Sets the masks, the window, the scale, rotary positions and dropout on the attention weights.
    pub fn attention(self, attention: Attention<'g>) -> Self {
        Self { attention: self.attention.attention(attention), ..self }
    }

    /// Sets the function between the linear layers.
    pub fn activation(self, activation: fn(Var<'g>) -> Var<'g>) -> Self {
        Self { activation, ..self }
    }

    /// Puts each norm at the start of its branch instead.
    pub fn norm_first(self) -> Self {
        Self { norms_first: true, ..self }
    }

    /// Sets the rate of dropout on the hidden units and on the result of each branch. That on the attention
    /// weights is set apart, with [`Attention::dropout`].
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Sets what the norms add to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Adds the layer, for `x` of type `[seqs/steps, width]` or `[batch, steps, width]`.
    #[track_caller]
    pub fn apply(&self, x: Var<'g>) -> Var<'g> {
        let residual = |x: Var<'g>, norm: &str, branch: &dyn Fn(Var<'g>) -> Var<'g>| {
            let norm = |x| LayerNorm::new().name(norm).epsilon(self.epsilon).apply(x);
            let branch = |x| branch(x).dropout(self.dropout);
            if self.norms_first { x + branch(norm(x)) } else { norm(x + branch(x)) }
        };
        x.compose("transformer", &[], |ty| {
            let widen = Fc::new(self.hidden).name("ff1");
            let narrow = Fc::new(features(ty)?).name("ff2");
            Ok(x.guard().layer("transformer", self.name.as_deref(), || {
                let x = residual(x, "ln1", &|x| self.attention.apply(x));
                residual(x, "ln2", &|x| narrow.apply((self.activation)(widen.apply(x)).dropout(self.dropout)))
            }))
        })
    }
}

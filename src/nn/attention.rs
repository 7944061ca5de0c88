//! Attention.

use super::attention_dropout::attend_with_dropout;
use super::{Fc, Rotary, features};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::{Atom, Dim, Var, ops};
use crate::limits::ELEMENTS;
use crate::tensor::{DType, Scalar};

const NAME: &str = "attention";

/// Scaled dot-product attention, `softmax(scale · q·kᵀ + mask) · v`, and what it may see.
///
/// Ragged sequences are never padded, and the weights are never stored, except to train with
/// [`dropout`](Self::dropout). A query that sees no key gives zeros, and has no gradient.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Attention<'g> {
    scale: Option<f64>,
    is_causal: bool,
    mask: Option<Var<'g>>,
    key_mask: Option<Var<'g>>,
    window: Option<usize>,
    rotary: Option<Rotary<'g>>,
    dropout: f64,
}

impl<'g> Attention<'g> {
    /// Each query sees all keys of its sequence, with the scale `1 / sqrt(width)`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the factor of the products.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Lets query `i` of a sequence see only the keys up to `i`.
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }

    /// Masks pairs of a query and a key: `bool` that is true where one may see the other, or floats to
    /// add. It is `[queries, keys]`, `[batch, queries, keys]` or `[batch, heads, queries, keys]`, where any
    /// size but the last may be 1. For ragged sequences, it must cover the longest.
    pub fn mask(self, mask: Var<'g>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Like [`mask`](Self::mask), with one element for each key: `[seqs/keys]` or `[batch, keys]`.
    pub fn key_mask(self, mask: Var<'g>) -> Self {
        Self { key_mask: Some(mask), ..self }
    }

    /// Lets query `i` of a sequence see only the keys less than `size` steps from `i`. If it is also
    /// [`causal`](Self::causal), those are key `i` and the `size - 1` before it. Queries and keys both count from 0.
    ///
    /// Over whole sequences, the window is a mask as large as the longest squared, and saves no time. A
    /// [stream](crate::Streamer) keeps and reads only the keys in it.
    #[doc(alias = "local")]
    pub fn sliding_window(self, size: usize) -> Self {
        Self { window: Some(size), ..self }
    }

    /// First turns the queries and the keys by their positions.
    ///
    /// Both count from 0, or both have the positions that `rotary` was given. Where they differ, as with a cache of
    /// keys, use [`Rotary::apply`] on each instead.
    pub fn rotary(self, rotary: Rotary<'g>) -> Self {
        Self { rotary: Some(rotary), ..self }
    }

    /// Sets the rate of [dropout](Var::dropout) on the weights, after the softmax.
    ///
    /// Training then pads the sequences and stores the weights. A copy
    /// [for evaluation](crate::Program::for_evaluation) does neither.
    pub fn dropout(self, rate: f64) -> Self {
        Self { dropout: rate, ..self }
    }

    /// Attends within each sequence and head. Queries, and keys with their values, are each
    /// `[seqs/steps, heads, width]` or `[batch, steps, heads, width]`. The result has the rows of `q`.
    ///
    /// Keys and values may have fewer heads, if their number divides that of the queries. Each then serves a group of
    /// consecutive query heads, which is grouped-query attention.
    #[track_caller]
    pub fn apply(&self, q: Var<'g>, k: Var<'g>, v: Var<'g>) -> Var<'g> {
        q.compose(NAME, &[k, v], |ty| {
            let [count, queries, heads, width] = ops::Attention::sizes(ty)?;
            let scale = self.scale.or_else(|| Some((width.fixed()?.max(1) as f64).sqrt().recip()));
            ensure!(scale.is_some_and(f64::is_finite), Type, "needs a finite scale, or a fixed width");
            if ty.mentions_active() && [k, v].iter().any(|side| !side.ty().mentions_active()) {
                let error =
                    error!(Build, "the queries are of a step, but the keys or values are from outside the loop");
                return Err(error.hint("pass them in with `rnn.static_input`, so that each sequence sees its own"));
            }
            let k = if k.ty().rank() == 4 { k.conform_axis(0, &count, NAME) } else { k.in_batch(&count, NAME)? };
            let [_, keys, key_heads, _] = ops::Attention::sizes(&k.ty())?;
            let rank = k.ty().rank();
            let v = v.conform(k.ty().with_dim(rank - 1, v.dim(-1)).shape(), NAME);
            let [q, k] = [q, k].map(|side| self.rotary.map_or(side, |rotary| rotary.apply(side)));
            let [k, v] = [shared_among(k, &key_heads, &heads)?, shared_among(v, &key_heads, &heads)?];
            let mask = q.guard().with_padding(|| self.terms(q, k, [count, heads, queries, keys]))?;
            let op = ops::Attention {
                scale: Scalar::Real(scale.unwrap_or(1.0)),
                is_causal: self.is_causal,
                form: Default::default(),
            };
            let operands = [&[q, k, v], mask.as_slice()].concat();
            if self.dropout != 0.0 {
                return q.guard().with_padding(|| attend_with_dropout(op, &operands, self.dropout));
            }
            let attend = || q.guard().emit(op, &operands)[0];
            Ok(if mask.is_some() { q.guard().with_padding(attend) } else { attend() })
        })
    }

    /// What the masks and the window add to scores of the shape `full`.
    fn terms(&self, q: Var<'g>, k: Var<'g>, full: [Dim; 4]) -> Result<Option<Var<'g>>> {
        let additive = |mask: Var<'g>| match mask.dtype() {
            DType::Bool => Ok(mask.select(0.0, f64::NEG_INFINITY).cast(k.dtype())),
            _ => mask.ty().require_float().map(|_| mask.cast(k.dtype())),
        };
        let fitted = |mask: Var<'g>| {
            let mask = match mask.ty().rank() {
                2 => mask.unsqueeze(0).unsqueeze(0),
                3 => mask.unsqueeze(1),
                _ => mask,
            };
            let trim = |mask: Var<'g>, axis: usize| match (mask.ty().shape().get(axis), full[axis].atom()) {
                (Some(own), Some(Atom::Longest(_))) if *own != full[axis] && !(own.is_one() && axis < 3) => {
                    mask.apply(ops::Slice { axis, bounds: [0.into(), full[axis].clone()] })
                }
                _ => mask,
            };
            let mask = [2, 3].into_iter().fold(mask, trim);
            let ty = mask.ty();
            let size =
                |(axis, own): (usize, &Dim)| if own.is_one() && axis < 3 { Dim::ONE } else { full[axis].clone() };
            let shape: Vec<_> = ty.shape().iter().take(4).enumerate().map(size).collect_dyn();
            ensure!(ty.rank() == 4 && ty.may_have_shape(&shape), Type, "the mask {ty} does not stretch to {full:?}");
            Ok(mask.conform(&shape, NAME))
        };
        let of_keys = |mask: Var<'g>| {
            let ty = mask.ty();
            let is_ragged = ty.rank() == 1 && k.ty().rank() == 3;
            ensure!(is_ragged || ty.rank() == 2, Type, "the key mask {ty} does not have one element for each key");
            let dense = if is_ragged { mask.conform_axis(0, &k.dim(0), NAME).padded_with_zeros() } else { mask };
            Ok(dense.unsqueeze(1))
        };
        let of_window = |size: usize| {
            ensure!(size > 0, Type, "the sliding window is empty");
            let [query, key] = [(q, 2), (k, 3)]
                .map(|(side, axis)| side.beside(ops::Iota { size: full[axis].clone(), restarts: false }, &[]));
            // No sequence is as long as the limit on elements, and a larger number might not be exact.
            Ok((query.unsqueeze(1) - key).abs().less((size as u64).min(ELEMENTS) as f64))
        };
        let masks = [self.mask.map(Ok), self.key_mask.map(of_keys), self.window.map(of_window)].into_iter().flatten();
        let masks = masks.map(|mask| fitted(additive(mask?)?)).collect_dyn::<Result<Vec<_>>>()?;
        Ok(masks.into_iter().reduce(|a, b| a + b))
    }
}

/// Repeats each of the `own` heads of keys or values, so that there is one for each of the `heads` of the queries.
fn shared_among<'g>(x: Var<'g>, own: &Dim, heads: &Dim) -> Result<Var<'g>> {
    if own == heads {
        return Ok(x);
    }
    let times =
        heads.divide(own).ok_or_else(|| error!(Type, "cannot share {own} key heads among {heads} query heads"))?;
    Ok(x.repeated(x.ty().axis(-2)?, &times, true))
}

/// [`Attention`] between linear layers, over `[seqs/steps, width]` or `[batch, steps, width]`.
///
/// Self-attention has the [`Fc`] layers `qkv`, whose outputs are all queries, then keys, then values,
/// and `proj`. Attention to a source has `q` and `kv` in place of `qkv`.
#[derive(Clone, Debug)]
pub struct MultiHeadAttention<'g> {
    heads: usize,
    kv_heads: usize,
    attention: Attention<'g>,
    name: Option<String>,
}

impl<'g> MultiHeadAttention<'g> {
    /// A layer that cuts the width into this many heads.
    pub fn new(heads: usize) -> Self {
        Self { heads, kv_heads: heads, attention: Attention::new(), name: None }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Gives the keys and values only so many heads, which must divide the number of query heads. That is grouped-query
    /// attention, or multi-query attention with one. Their parts of `qkv` or `kv` are narrower in proportion.
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        Self { kv_heads, ..self }
    }

    /// Sets the masks, the window, the scale, rotary positions and dropout on the weights.
    pub fn attention(self, attention: Attention<'g>) -> Self {
        Self { attention, ..self }
    }

    /// Adds self-attention, which keeps the type of `x`.
    #[track_caller]
    pub fn apply(&self, x: Var<'g>) -> Var<'g> {
        self.build(x, &[], |width, kv_width| {
            let all = Fc::new(width + 2 * kv_width).name("qkv").apply(x);
            let values = width + kv_width;
            [0..width, width..values, values..values + kv_width].map(|part| all.slice(-1, part))
        })
    }

    /// Adds attention from `x` to the same sequences of `source`. `x` may also be one query for each of
    /// those, `[seqs, width]`, as in a step of a decoder. There, `source` must come from
    /// [`static_input`](crate::Rnn::static_input). Such a query has no position, so a window and rotary positions are
    /// refused, and a causal mask would take it for the first.
    #[track_caller]
    pub fn apply_to(&self, x: Var<'g>, source: Var<'g>) -> Var<'g> {
        let (own, other) = (x.ty(), source.ty());
        let depth = |ty: &crate::Type| ty.shape().first().map_or(0, |rows| rows.levels().len());
        if own.rank() == 2 && depth(&own) + usize::from(other.rank() == 2) <= depth(&other) {
            if self.attention.window.is_some() || self.attention.rotary.is_some() {
                let error =
                    error!(Build, "a lone query has no position, which a sliding window or rotary positions need");
                let error =
                    error.hint("use `Attention::apply`, with a `key_mask` and with `Rotary::apply` on each side");
                return x.guard().reject("multi_head_attention", error, &[x, source]);
            }
            return self.apply_to(x.unsqueeze(1), source).squeeze(1);
        }
        self.build(x, &[source], |width, kv_width| {
            let q = Fc::new(width).name("q").apply(x);
            let [k, v] = Fc::new(2 * kv_width).name("kv").apply(source).split(-1);
            [q, k, v]
        })
    }

    /// `project` gives the queries, keys and values, from the width of the first and that of the other two.
    #[track_caller]
    fn build(&self, x: Var<'g>, others: &[Var<'g>], project: impl FnOnce(usize, usize) -> [Var<'g>; 3]) -> Var<'g> {
        x.compose("multi_head_attention", others, |ty| {
            let width = features(ty)?;
            let heads = self.heads;
            ensure!(heads > 0 && width % heads == 0, Type, "cannot cut a width of {width} into {heads} heads");
            let kv_heads = self.kv_heads;
            let is_shared = kv_heads > 0 && heads.is_multiple_of(kv_heads);
            ensure!(is_shared, Type, "cannot share {kv_heads} key heads among {heads} query heads");
            let head_width = width / heads;
            let has_steps = |ty: crate::Type| ty.rank() == 3 || (ty.rank() == 2 && ty.shape()[0].is_ragged());
            let fits = others.iter().chain([&x]).all(|side| has_steps(side.ty()));
            ensure!(fits, Type, "expected `[seqs/steps, width]` or `[batch, steps, width]`");
            let cut = |x: Var<'g>, heads: usize| {
                let mut shape = x.ty().shape().to_vec();
                shape.splice(shape.len().saturating_sub(1).., [heads.into(), head_width.into()]);
                x.reshaped(&shape)
            };
            Ok(x.guard().layer(NAME, self.name.as_deref(), || {
                let [q, k, v] = project(width, kv_heads * head_width);
                let [q, k, v] = [cut(q, heads), cut(k, kv_heads), cut(v, kv_heads)];
                Fc::new(width).name("proj").apply(self.attention.apply(q, k, v).flatten(-2))
            }))
        })
    }
}

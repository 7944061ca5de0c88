//! Attention.

use super::{Fc, features};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::{Atom, Dim, Var, ops};
use crate::tensor::{DType, Scalar};

const NAME: &str = "attention";

/// Scaled dot-product attention, `softmax(scale · q·kᵀ + mask) · v`, and what it may see.
///
/// Ragged sequences are never padded, and the weights are never stored. A query that sees no key gives
/// zeros, and has no gradient.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Attention<'g> {
    scale: Option<f64>,
    is_causal: bool,
    mask: Option<Var<'g>>,
    key_mask: Option<Var<'g>>,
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

    /// Attends within each sequence and head. Queries, and keys with their values, are each
    /// `[seqs/steps, heads, width]` or `[batch, steps, heads, width]`. The result has the rows of `q`.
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
            let [_, keys, ..] = ops::Attention::sizes(&k.ty())?;
            let rank = k.ty().rank();
            let v = v.conform(k.ty().with_dim(rank - 1, v.dim(-1)).shape(), NAME);
            let mask = q.guard().with_padding(|| self.terms(k, [count, heads, queries, keys]))?;
            let op = ops::Attention {
                scale: Scalar::Real(scale.unwrap_or(1.0)),
                is_causal: self.is_causal,
                is_strict: false,
            };
            let attend = || q.guard().emit(op, &[&[q, k, v], mask.as_slice()].concat())[0];
            Ok(if mask.is_some() { q.guard().with_padding(attend) } else { attend() })
        })
    }

    /// What the masks add to scores of the shape `full`.
    fn terms(&self, k: Var<'g>, full: [Dim; 4]) -> Result<Option<Var<'g>>> {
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
        let masks = self.mask.map(Ok).into_iter().chain(self.key_mask.map(of_keys));
        let masks = masks.map(|mask| fitted(additive(mask?)?)).collect_dyn::<Result<Vec<_>>>()?;
        Ok(masks.into_iter().reduce(|a, b| a + b))
    }
}

/// [`Attention`] between linear layers, over `[seqs/steps, width]` or `[batch, steps, width]`.
///
/// Self-attention has the [`Fc`] layers `qkv`, whose outputs are all queries, then keys, then values,
/// and `proj`. Attention to a source has `q` and `kv` in place of `qkv`.
#[derive(Clone, Debug)]
pub struct MultiHeadAttention<'g> {
    heads: usize,
    attention: Attention<'g>,
    name: Option<String>,
}

impl<'g> MultiHeadAttention<'g> {
    /// A layer that cuts the width into this many heads.
    pub fn new(heads: usize) -> Self {
        Self { heads, attention: Attention::new(), name: None }
    }

    /// Names the scope of its parameters.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Sets the masks and the scale.
    pub fn attention(self, attention: Attention<'g>) -> Self {
        Self { attention, ..self }
    }

    /// Adds self-attention, which keeps the type of `x`.
    #[track_caller]
    pub fn apply(&self, x: Var<'g>) -> Var<'g> {
        self.build(x, &[], |width| Fc::new(3 * width).name("qkv").apply(x).split(-1))
    }

    /// Adds attention from `x` to the same sequences of `source`. `x` may also be one query for each of
    /// those, `[seqs, width]`, as in a step of a decoder. There, `source` must come from
    /// [`static_input`](crate::Rnn::static_input).
    #[track_caller]
    pub fn apply_to(&self, x: Var<'g>, source: Var<'g>) -> Var<'g> {
        let (own, other) = (x.ty(), source.ty());
        let depth = |ty: &crate::Type| ty.shape().first().map_or(0, |rows| rows.levels().len());
        if own.rank() == 2 && depth(&own) + usize::from(other.rank() == 2) <= depth(&other) {
            return self.apply_to(x.unsqueeze(1), source).squeeze(1);
        }
        self.build(x, &[source], |width| {
            let q = Fc::new(width).name("q").apply(x);
            let [k, v] = Fc::new(2 * width).name("kv").apply(source).split(-1);
            [q, k, v]
        })
    }

    #[track_caller]
    fn build(&self, x: Var<'g>, others: &[Var<'g>], project: impl FnOnce(usize) -> [Var<'g>; 3]) -> Var<'g> {
        x.compose("multi_head_attention", others, |ty| {
            let width = features(ty)?;
            let heads = self.heads;
            ensure!(heads > 0 && width % heads == 0, Type, "cannot cut a width of {width} into {heads} heads");
            let has_steps = |ty: crate::Type| ty.rank() == 3 || (ty.rank() == 2 && ty.shape()[0].is_ragged());
            let fits = others.iter().chain([&x]).all(|side| has_steps(side.ty()));
            ensure!(fits, Type, "expected `[seqs/steps, width]` or `[batch, steps, width]`");
            let cut = |x: Var<'g>| {
                let mut shape = x.ty().shape().to_vec();
                shape.splice(shape.len().saturating_sub(1).., [heads.into(), (width / heads).into()]);
                x.reshaped(&shape)
            };
            Ok(x.guard().layer(NAME, self.name.as_deref(), || {
                let [q, k, v] = project(width).map(cut);
                Fc::new(width).name("proj").apply(self.attention.apply(q, k, v).flatten(-2))
            }))
        })
    }
}

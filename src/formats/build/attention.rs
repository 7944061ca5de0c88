//! Attention over `[batch, heads, steps, width]`.

use super::{along, exact_shape, fixed, layout, shape_from};
use crate::error::{Result, error};
use crate::ir::{Dim, Var, ops};
use crate::tensor::DType;

/// A mask as what it adds to the scores. One of `bool` is true where a query may see a key.
pub(in crate::formats) fn additive(mask: Var<'_>, dtype: DType) -> Var<'_> {
    if mask.dtype() == DType::Bool { mask.select(0.0, f64::NEG_INFINITY) } else { mask }.cast(dtype)
}

/// Repeats each head of keys or values, so that there is one for each head of `q`. Heads are the third axis from the end.
pub(in crate::formats) fn for_each_head<'g>(q: Var<'g>, shared: Var<'g>) -> Result<Var<'g>> {
    let axis = shape_from(shared, 3)?.len() - 3;
    let (heads, own) = (q.dim(-3), shared.dim(-3));
    let times = heads.divide(&own).ok_or_else(|| error!(Type, "cannot share {own} heads among {heads}"))?;
    layout::repeat(shared, axis, &times, true)
}

pub(in crate::formats) fn usual_scale(q: Var<'_>) -> Result<f64> {
    Ok((fixed(&q.dim(-1))? as f64).sqrt().recip())
}

/// `mask` is [additive], and broadcasts to the scores. A query that sees no key gives zeros.
pub(in crate::formats) fn attend<'g>(
    [q, k, v]: [Var<'g>; 3],
    mask: Option<Var<'g>>,
    scale: f64,
    is_causal: bool,
) -> Result<Var<'g>> {
    let ([batch, heads, queries, width], [_, _, keys, _]) = (exact_shape(q)?, exact_shape(k)?);
    let side = |x: Var<'g>, width: Dim| {
        let shape = [batch.clone(), heads.clone(), keys.clone(), width];
        Ok::<_, crate::Error>(for_each_head(q, x)?.stretch(&shape, q, "attention").transpose([0, 2, 1, 3]))
    };
    let mut operands = vec![q.transpose([0, 2, 1, 3]), side(k, width)?, side(v, v.dim(-1))?];
    if let Some(mask) = mask {
        let own = exact_shape::<4>(layout::expand(mask, &[Dim::ONE; 4])?)?;
        let full = [&batch, &heads, &queries, &keys];
        let shape: [Dim; 4] =
            std::array::from_fn(|axis| if axis < 3 && own[axis].is_one() { Dim::ONE } else { full[axis].clone() });
        operands.push(mask.stretch(&shape, q, "attention"));
    }
    Ok(q.guard().emit(ops::Attention::new(scale, is_causal), &operands)[0].transpose([0, 2, 1, 3]))
}

/// A softmax that gives zeros where all scores are `-inf`.
pub(in crate::formats) fn safe_softmax(scores: Var<'_>, axis: isize) -> Var<'_> {
    let is_blind = scores.stop_gradient().max_keepdims(axis).equal(f64::NEG_INFINITY);
    is_blind.select(0.0, is_blind.select(0.0, scores).softmax(axis))
}

/// How queries and keys become the weights of the values.
#[derive(Clone, Copy)]
pub(in crate::formats) struct Scoring<'g> {
    pub(in crate::formats) scale: f64,
    /// A soft limit on the scores, which makes each `cap · tanh(score / cap)`.
    pub(in crate::formats) cap: Option<f64>,
    /// It is [additive], and comes after the cap.
    pub(in crate::formats) mask: Option<Var<'g>>,
    /// Whether query `i` sees only the keys up to `i`.
    pub(in crate::formats) is_causal: bool,
}

/// The scores `[batch, heads, queries, keys]` after each step of a [`Scoring`].
pub(in crate::formats) struct Stages<'g> {
    pub(in crate::formats) scaled: Var<'g>,
    pub(in crate::formats) capped: Var<'g>,
    pub(in crate::formats) masked: Var<'g>,
    pub(in crate::formats) weights: Var<'g>,
}

impl<'g> Scoring<'g> {
    pub(in crate::formats) fn stages(self, q: Var<'g>, k: Var<'g>) -> Result<Stages<'g>> {
        let scaled = q.matmul(for_each_head(q, k)?.t()) * self.scale;
        let capped = self.cap.map_or(scaled, |cap| (scaled / cap).tanh() * cap);
        let mut masked = self.mask.map_or(capped, |mask| capped + mask);
        if self.is_causal {
            masked = k.indices_along(2).less_equal(q.indices_along(2).unsqueeze(1)).select(masked, f64::NEG_INFINITY);
        }
        Ok(Stages { scaled, capped, masked, weights: safe_softmax(masked, -1) })
    }

    /// Like [`attend`]. The IR's op has no cap, so attention with one is decomposed.
    pub(in crate::formats) fn attend(self, [q, k, v]: [Var<'g>; 3]) -> Result<Var<'g>> {
        match self.cap {
            Some(_) => Ok(self.stages(q, k)?.weights.matmul(for_each_head(q, v)?)),
            None => attend([q, k, v], self.mask, self.scale, self.is_causal),
        }
    }

    /// Attends with one more score for each head, which takes its share of the softmax and has no value.
    pub(in crate::formats) fn attend_with_sinks(
        self,
        [q, k, v]: [Var<'g>; 3],
        sinks: Var<'g>,
    ) -> Result<(Var<'g>, Stages<'g>)> {
        let ([batch, heads, queries, _], [_, _, keys, _]) = (exact_shape(q)?, exact_shape(k)?);
        // A sink is a last key and value of zeros, whose score comes from the mask alone.
        let columns =
            |x: Var<'g>, count: &Dim| x.stretch(&[&batch, &heads, &queries, count].map(Dim::clone), q, "attention");
        let mut mask = self.mask.unwrap_or_else(|| q.new_zeros([0usize; 0]));
        if self.is_causal {
            mask = k.indices_along(2).less_equal(q.indices_along(2).unsqueeze(1)).select(mask, f64::NEG_INFINITY);
        }
        let mask = q.guard().concat(3, [columns(mask, &keys), columns(along(sinks, 1, 4), &Dim::ONE)]);
        let scoring = Self { mask: Some(mask), is_causal: false, ..self };
        let [k, v] = [k, v].map(|x| x.pad(2, 0, 1, 0.0));
        let Stages { scaled, capped, masked, weights } = scoring.stages(q, k)?;
        let [scaled, capped, masked, weights] =
            [scaled, capped, masked, weights].map(|stage| layout::narrow(stage, 3, &0.into(), &keys));
        Ok((scoring.attend([q, k, v])?, Stages { scaled, capped, masked, weights }))
    }
}

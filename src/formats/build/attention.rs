//! Attention over `[batch, heads, steps, width]`.

use super::{exact_shape, fixed, layout, shape_from};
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

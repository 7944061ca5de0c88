//! Scaled dot-product attention, and its gradient.
//!
//! Both are primitives so that their kernels need no padding and keep no weights. Their meaning is
//! their definition on padded batches, which also serves other dtypes and further gradients.

use rillgraph_kernels::attention::Undefined;

use super::description::{AxisFlow, Description, Failure, Halves, Mixed, Splitting};
use super::{Grad, MatMul, OpDef, Types, Vjp, innermost_levels, require_same_dtype};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::ir::{Dim, Type, Var, Vars};
use crate::tensor::{DType, Scalar};

/// `softmax(scale · q·kᵀ + mask) · v` for each head of each sequence. A query that sees no key
/// gives zeros.
///
/// Queries, and keys with their values, are each `[n/a, heads, width]` or `[n, a, heads, width]`.
/// The optional mask is `[n, heads, queries, keys]`, where a level counts as its longest sequence,
/// and any size but the last may be 1. It may be followed by truth values of the same shape, and where those are false
/// the mask replaces the score.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    pub(crate) scale: Scalar,
    /// Whether query `i` of a sequence sees only the keys up to `i`.
    pub(crate) is_causal: bool,
    pub(crate) form: CompiledForm,
}

/// The variants of attention that only the compiler makes, after gradients are taken. They are neither saved nor defined
/// by other ops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct CompiledForm {
    /// What a query gives if its softmax is NaN.
    pub(crate) undefined: Undefined,
    /// Whether keys and values have fewer heads, each of which serves several consecutive heads of the queries. Their
    /// gradients still have one for each of those.
    pub(crate) shares_heads: bool,
    /// Whether the mask has two rows in place of one for each query, and is followed by a vector of limits. A query has
    /// the first row for the keys below its limit, and the second for the rest.
    pub(crate) has_limits: bool,
}

impl Attention {
    pub(crate) fn new(scale: f64, is_causal: bool) -> Self {
        Self { scale: Scalar::Real(scale), is_causal, form: CompiledForm::default() }
    }

    /// The number of sequences, their padded length, the heads and the width.
    pub(crate) fn sizes(ty: &Type) -> Result<[Dim; 4]> {
        match ty.require_float()?.shape() {
            [rows, heads, width] if rows.is_ragged() => {
                Ok([ty.require_ragged()?.1.clone(), rows.longest(), heads.clone(), width.clone()])
            }
            dense => <&[Dim; 4]>::try_from(dense).cloned().map_err(|_| {
                error!(Type, "expected `[seqs/steps, heads, width]` or `[batch, steps, heads, width]`, not {ty}")
            }),
        }
    }

    /// The result in terms of other ops, with the weights multiplied by any `factors`, as dropout does.
    pub(crate) fn decomposed<'g>(self, operands: &[Var<'g>], factors: Option<Var<'g>>) -> Var<'g> {
        let (weights, [.., v]) = self.weights_and_operands(operands);
        unpadded(factors.map_or(weights, |factors| weights * factors).apply_with(MatMul::PLAIN, v), operands[0])
    }

    /// The weights `[n, heads, queries, keys]`, and the padded `q`, `k` and `v`.
    fn weights_and_operands<'g>(self, operands: &[Var<'g>]) -> (Var<'g>, [Var<'g>; 3]) {
        let [q, k, v] = [0, 1, 2].map(|operand| padded(operands[operand]));
        let scores = q.apply_with(MatMul::new(false, true), k) * self.scale.real();
        let scores = operands.get(4).map_or(scores, |keeps| keeps.select(scores, 0.0));
        let mut scores = operands.get(3).map_or(scores, |&mask| scores + mask);
        let query = scores.indices_along(2).unsqueeze(1);
        let key = scores.indices_along(3);
        if self.is_causal {
            scores = key.less_equal(query).select(scores, f64::NEG_INFINITY);
        }
        for (side, position) in [(operands[0], query), (operands[1], key)] {
            if side.ty().rank() == 3 {
                scores = position.less(side.sequence_lengths().aligned_first(4)).select(scores, f64::NEG_INFINITY);
            }
        }
        let exp = (scores - scores.finite_max(3)).exp();
        let total = exp.sum_keepdims(3);
        (exp / total.equal(0.0).select(1.0, total), [q, k, v])
    }
}

/// An operand as `[n, heads, steps, width]`.
fn padded(x: Var<'_>) -> Var<'_> {
    if x.ty().rank() == 3 { x.padded_with_zeros() } else { x }.transpose([0, 2, 1, 3])
}

/// Undoes [`padded`], for a value with the rows of `like`.
fn unpadded<'g>(x: Var<'g>, like: Var<'g>) -> Var<'g> {
    let x = x.transpose([0, 2, 1, 3]);
    if like.ty().rank() == 3 { x.sequence_unpad_as(like) } else { x }
}

impl OpDef for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn attributes(&self) -> String {
        let CompiledForm { undefined, shares_heads, has_limits } = self.form;
        let flags = [
            (self.is_causal, " causal"),
            (has_limits, " limits"),
            (shares_heads, " shared_heads"),
            (undefined == Undefined::Nan, " keeps_nan"),
            (undefined == Undefined::Zeros, " zeroes_nan"),
        ];
        format!("scale={}{}", self.scale, String::from_iter(flags.iter().filter(|flag| flag.0).map(|flag| flag.1)))
    }

    fn describe(&self) -> Description {
        Description {
            axes: AxisFlow::mixes([Mixed::InnerAxes]),
            failure: Failure::Never,
            splitting: Splitting::Allowed,
            results: 1,
            halves: Halves::Widened,
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let (operands, limits) = operands.split_at(operands.len().saturating_sub(self.form.has_limits.into()));
        let (&[q, k, v], masks @ ([] | [_] | [_, _])) = operands.split_at(operands.len().min(3)) else {
            return Err(error!(Type, "takes 3 to 5 operands, not {}", operands.len()));
        };
        operands.iter().take(4).try_for_each(|operand| require_same_dtype(q, operand))?;
        let [count, queries, heads, width] = Self::sizes(q)?;
        let [key_count, keys, key_heads, key_width] = Self::sizes(k)?;
        ensure!(count == key_count, Type, "there are {count} sequences of queries, but {key_count} of keys");
        let heads_fit = heads == key_heads || (self.form.shares_heads && heads.divide(&key_heads).is_some());
        ensure!(heads_fit && width == key_width, Type, "queries and keys differ in their heads or width");
        let [.., value_width] = Self::sizes(v)?;
        ensure!(k.with_dim(k.rank() - 1, &value_width) == *v, Type, "needs a value for each key");
        ensure!(
            limits.iter().all(|&limits| *limits == Type::new(DType::I64, [&queries])),
            Type,
            "needs a limit for each query"
        );
        if let [mask, keeps @ ..] = masks {
            ensure!(
                keeps.iter().all(|&keeps| *keeps == mask.with_dtype(DType::Bool)),
                Type,
                "needs a truth value for each term"
            );
            let full = [count, heads, if self.form.has_limits { 2.into() } else { queries }, keys];
            let fits = |(axis, size): (usize, &Dim)| *size == full[axis] || (size.is_one() && axis < 3);
            let fits = mask.rank() == 4 && mask.shape().iter().enumerate().all(fits);
            ensure!(fits, Type, "the mask {mask} does not stretch to {full:?}");
        }
        Ok([q.with_dim(q.rank() - 1, value_width)].into())
    }

    fn sequence_levels(&self, operands: &[&Type]) -> Vec<Vec<Dim>> {
        operands[..2].iter().map(|side| innermost_levels(&side.shape()[0], 4 - side.rank())).collect_dyn()
    }

    fn definition<'g>(&self, operands: &[Var<'g>]) -> Option<Vars<'g>> {
        Some(Vars::from_elem(self.decomposed(operands, None), 1))
    }

    fn vjps<'g>(&self, cx: &Vjp<'_, 'g>, asked: &[bool]) -> Vec<Grad<'g>> {
        // The gradient of a mask is as large as the weights, so only the definition gives it.
        if asked.get(3) == Some(&true) {
            return vec![Grad::NoRule; asked.len()];
        }
        let (q, _, dy) = cx.parts();
        let grads = q.guard().emit(AttentionGrad(*self), &[cx.operands, &[dy]].concat());
        grads.into_iter().map(Grad::Whole).collect_dyn()
    }
}

/// The gradients of `q`, `k` and `v`, from the operands of an [`Attention`] and its result's gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AttentionGrad(pub(crate) Attention);

impl OpDef for AttentionGrad {
    fn name(&self) -> &'static str {
        "attention_gradient"
    }

    fn attributes(&self) -> String {
        self.0.attributes()
    }

    fn describe(&self) -> Description {
        Description { results: 3, ..self.0.describe() }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let (&dy, forward) = operands.split_last().ok_or_else(|| error!(Type, "has no operands"))?;
        ensure!(self.0.infer(forward)?[0] == *dy, Type, "the gradient does not have the result's type");
        let heads = &forward[0].shape()[forward[0].rank() - 2];
        Ok(forward[..3].iter().map(|ty| ty.with_dim(ty.rank() - 2, heads)).collect_dyn())
    }

    fn sequence_levels(&self, operands: &[&Type]) -> Vec<Vec<Dim>> {
        self.0.sequence_levels(operands)
    }

    fn definition<'g>(&self, operands: &[Var<'g>]) -> Option<Vars<'g>> {
        let (&dy, forward) = operands.split_last()?;
        let (weights, [q, k, v]) = self.0.weights_and_operands(forward);
        let dy = padded(dy);
        let dw = dy.apply_with(MatMul::new(false, true), v);
        let ds = weights * (dw - (dw * weights).sum_keepdims(3)) * self.0.scale.real();
        let ds = forward.get(4).map_or(ds, |keeps| keeps.select(ds, 0.0));
        let from_queries = |a: Var<'g>, b| a.apply_with(MatMul::new(true, false), b);
        let grads = [ds.apply_with(MatMul::PLAIN, k), from_queries(ds, q), from_queries(weights, dy)];
        Some(grads.into_iter().zip(forward).map(|(grad, &like)| unpadded(grad, like)).collect_dyn())
    }
}

//! The nodes that make up decomposed attention, and the fused ops that can stand for them.

use rillgraph_kernels::attention::Undefined;
use rustc_hash::FxHashMap;

use crate::erased::IteratorExt;
use crate::ir::ops::{
    Attention, AttentionGrad, Binary, Compare, CompiledForm, Fill, MatMul, OpDef, RightLayout, Softmax,
    has_fast_kernels,
};
use crate::ir::{Block, Dim, Node, Op, PerValue, Value, Var, Vars};
use crate::tensor::{DType, Scalar};

/// The most steps between `q·kᵀ` and the softmax that are followed.
const MAX_STEPS: usize = 8;

/// `softmax(steps(q·kᵀ)) · v`, as values of a block.
pub(crate) struct DecomposedAttention {
    /// The queries, the keys and the values.
    pub(crate) factors: [Value; 3],
    /// Whether the keys are stored with a column for each, rather than a row.
    are_keys_columns: bool,
    steps: Vec<Step>,
    /// What replaces the weights that are NaN, if anything does.
    nan_replacement: Option<Number>,
    /// The values from the weights back to `q·kᵀ`, each with how often the pattern itself reads it.
    pub(crate) inner: Vec<(Value, usize)>,
}

/// One thing that is done to the scores.
#[derive(Clone, Copy)]
enum Step {
    /// They are multiplied or divided by one number.
    Scale(Binary, Number),
    Add(Value),
    /// They are kept where `condition` is `keeps_if`, and replaced by `other` elsewhere.
    Select {
        condition: Value,
        keeps_if: bool,
        other: Value,
    },
}

#[derive(Clone, Copy)]
enum Number {
    Constant(Scalar),
    /// A value with one element.
    Value(Value),
}

/// Gives the values of the block as they are in a guard.
type VarOf<'a, 'g> = &'a dyn Fn(Value) -> Var<'g>;

struct Matcher<'a> {
    block: &'a Block,
    producers: PerValue<Option<&'a Node>>,
    /// Whether the stack of scores may be regrouped on the way, as from `[batch*heads, ..]` to `[batch, heads, ..]`.
    crosses_reshapes: bool,
}

impl Matcher<'_> {
    fn producer(&self, value: Value) -> Option<(&Op, &[Value])> {
        self.producers[value].map(|node| (&node.op, &node.operands[..]))
    }

    /// Whether the fused op, which computes in f32, is at least as precise as this value.
    fn is_narrow_float(&self, value: Value) -> bool {
        has_fast_kernels(self.block.types[value].dtype().widened())
    }

    /// Whether a reshape may be followed, and leaves each matrix of a stack as it is.
    fn regroups(&self, source: Value, result: Value) -> bool {
        let [from, to] = [source, result].map(|value| &self.block.types[value]);
        let has_same_matrices = from.shape().last_chunk::<2>() == to.shape().last_chunk::<2>();
        self.crosses_reshapes && has_same_matrices && from.count() == to.count()
    }

    /// The one number that all elements of a value are.
    fn number(&self, value: Value) -> Option<Number> {
        match self.producer(value)? {
            (Op::Fill(fill), _) => Some(Number::Constant(fill.value)),
            (Op::Broadcast(_), &[source]) => self.block.types[source].count().is_one().then_some(Number::Value(source)),
            _ => None,
        }
    }

    /// Matches the last matmul of the pattern, and all before it.
    fn attention(&self, node: &Node) -> Option<DecomposedAttention> {
        let (Op::MatMul(MatMul { transpose_left: false, right: RightLayout::Plain, .. }), &[mut weights, v]) =
            (&node.op, &node.operands[..])
        else {
            return None;
        };
        let shape = self.block.types[weights].shape();
        (matches!(shape.len(), 3 | 4) && !shape[0].is_ragged()).then_some(())?;
        let mut inner = vec![(weights, 1)];
        let mut nan_replacement = None;
        let scores = loop {
            (self.is_narrow_float(weights) && inner.len() <= MAX_STEPS).then_some(())?;
            let (source, reads) = match self.producer(weights)? {
                (&Op::Softmax(Softmax { axis, log: false }), &[scores])
                    if axis + 1 == self.block.types[scores].rank() =>
                {
                    break scores;
                }
                (Op::Reshape(_), &[source]) if self.regroups(source, weights) => (source, 1),
                (Op::Cast(_), &[source]) => (source, 1),
                (Op::Select(_), &[is_nan, replacement, source]) if nan_replacement.is_none() => {
                    (self.producer(is_nan)? == (&Op::Compare(Compare::NotEqual), &[source, source][..]))
                        .then_some(())?;
                    nan_replacement = Some(self.number(replacement)?);
                    (source, 3)
                }
                _ => return None,
            };
            inner.push((source, reads));
            weights = source;
        };
        let mut found = self.scores(scores, MAX_STEPS)?;
        found.factors[2] = v;
        inner.extend(found.inner.into_iter().rev());
        Some(DecomposedAttention { inner, nan_replacement, ..found })
    }

    /// Matches `steps(q·kᵀ)`. The result has no values yet, and its inner values are in the order of their definitions.
    fn scores(&self, scores: Value, max_steps: usize) -> Option<DecomposedAttention> {
        self.is_narrow_float(scores).then_some(())?;
        let after = |source: Value, step: Option<Step>| {
            let mut found = self.scores(source, max_steps.checked_sub(1)?)?;
            found.steps.extend(step);
            Some(found)
        };
        let scaled = |source, op, number| after(source, Some(Step::Scale(op, self.number(number)?)));
        let mut found = match self.producer(scores)? {
            (&Op::MatMul(MatMul { transpose_left: false, right, .. }), &[q, k]) => Some(DecomposedAttention {
                factors: [q, k, k],
                are_keys_columns: right != RightLayout::Transposed,
                steps: Vec::new(),
                nan_replacement: None,
                inner: Vec::new(),
            }),
            (Op::Cast(_), &[source]) => after(source, None),
            (Op::Reshape(_), &[source]) if self.regroups(source, scores) => after(source, None),
            (Op::Binary(Binary::Div), &[a, b]) => scaled(a, Binary::Div, b),
            (Op::Binary(Binary::Mul), &[a, b]) => scaled(a, Binary::Mul, b).or_else(|| scaled(b, Binary::Mul, a)),
            (Op::Binary(Binary::Add), &[a, b]) => after(a, Some(Step::Add(b))).or_else(|| after(b, Some(Step::Add(a)))),
            (Op::Select(_), &[condition, a, b]) => after(a, Some(Step::Select { condition, keeps_if: true, other: b }))
                .or_else(|| after(b, Some(Step::Select { condition, keeps_if: false, other: a }))),
            _ => None,
        }?;
        found.inner.push((scores, 1));
        Some(found)
    }
}

impl DecomposedAttention {
    /// Each attention of a block, by its result.
    pub(crate) fn all_in(block: &Block) -> FxHashMap<Value, Self> {
        Self::find_all(block, false)
    }

    /// Like [`all_in`](Self::all_in), and also those that regroup their scores. Their masks must then be stored for each
    /// head, and only their [`portable_result`](Self::portable_result) can be built.
    pub(crate) fn all_across_reshapes_in(block: &Block) -> FxHashMap<Value, Self> {
        Self::find_all(block, true)
    }

    fn find_all(block: &Block, crosses_reshapes: bool) -> FxHashMap<Value, Self> {
        if !block.nodes.iter().any(|node| matches!(node.op, Op::Softmax(_))) {
            return FxHashMap::default();
        }
        let matcher = Matcher { block, producers: block.producers(), crosses_reshapes };
        block.nodes.iter().filter_map(|node| Some((*node.results.first()?, matcher.attention(node)?))).collect_dyn()
    }

    /// The floats that scale or mask the scores, or replace weights.
    pub(crate) fn modifiers(&self) -> impl Iterator<Item = Value> {
        let replacement = if let Some(Number::Value(value)) = self.nan_replacement { Some(value) } else { None };
        let of_steps = self.steps.iter().filter_map(|step| match *step {
            Step::Scale(_, Number::Constant(_)) => None,
            Step::Scale(_, Number::Value(value)) | Step::Add(value) | Step::Select { other: value, .. } => Some(value),
        });
        of_steps.chain(replacement)
    }

    /// Builds its result with the fused op, unless NaN is replaced by something that is not known to be zero.
    pub(super) fn result<'g>(&self, var: VarOf<'_, 'g>) -> Option<Var<'g>> {
        let v = var(self.factors[2]);
        let undefined = match self.nan_replacement {
            None => Undefined::Nan,
            Some(Number::Constant(value)) if value.real() == 0.0 => Undefined::Zeros,
            Some(_) => return None,
        };
        let op =
            Attention { form: CompiledForm { undefined, ..CompiledForm::default() }, ..Attention::new(1.0, false) };
        Some(by_head(v.guard().emit(op, &self.operands(var))[0], v))
    }

    /// Like [`result`](Self::result), with the form of the op that can be saved and differentiated. A query that sees no
    /// key gives zeros. `number` tells which values are known scalars.
    pub(crate) fn portable_result<'g>(
        &self,
        var: VarOf<'_, 'g>,
        number: &dyn Fn(Value) -> Option<Scalar>,
    ) -> Option<Var<'g>> {
        let replacement = match self.nan_replacement {
            None => 0.0,
            Some(Number::Constant(value)) => value.real(),
            Some(Number::Value(value)) => number(value)?.real(),
        };
        let v = var(self.factors[2]);
        (replacement == 0.0).then(|| by_head(v.guard().emit(Attention::new(1.0, false), &self.operands(var))[0], v))
    }

    /// Builds the gradients of its [factors](Self::factors) with the fused op.
    ///
    /// A query that sees no key adds nothing to them, where the decomposed ops would give NaN. So it does not matter what
    /// replaces its weights, which an imported model has in a parameter.
    pub(crate) fn gradients<'g>(&self, var: VarOf<'_, 'g>, dy: Var<'g>) -> [Var<'g>; 3] {
        let mut operands = self.operands(var);
        operands.push(by_step(dy));
        let grads = dy.guard().emit(AttentionGrad(Attention::new(1.0, false)), &operands);
        let [q, k, v] = self.factors.map(var);
        let dk = by_head(grads[1], k);
        [
            by_head(self.scaled(grads[0], var), q),
            if self.are_keys_columns { swap_last(dk) } else { dk },
            by_head(grads[2], v),
        ]
    }

    /// Applies the steps that scale.
    fn scaled<'g>(&self, x: Var<'g>, var: VarOf<'_, 'g>) -> Var<'g> {
        let scales =
            self.steps.iter().filter_map(|step| if let Step::Scale(op, by) = *step { Some((op, by)) } else { None });
        scales.fold(x, |x, (op, by)| scale(x, op, by, var))
    }

    /// The operands of the fused op. Scales are applied to the queries, so that they need not be constants.
    fn operands<'g>(&self, var: VarOf<'_, 'g>) -> Vars<'g> {
        let [q, k, v] = self.factors.map(var);
        let stack = v.ty().shape()[..v.ty().rank() - 2].to_vec();
        let regrouped = |x: Var<'g>| x.reshaped(&[&stack[..], &[x.dim(-2), x.dim(-1)]].concat());
        let [q, k] = [q, k].map(regrouped);
        let k = if self.are_keys_columns { swap_last(k) } else { k };
        let mut operands: Vars<'g> = [self.scaled(by_step(q), var), by_step(k), by_step(v)].into_iter().collect_dyn();

        let small = |value: Value| before_broadcast(regrouped(var(value)));
        let (mut terms, mut keeps) = (None::<Var<'g>>, None::<Var<'g>>);
        for &step in &self.steps {
            match step {
                Step::Scale(op, by) => terms = terms.map(|terms| scale(terms, op, by, var)),
                Step::Add(added) => {
                    let added = small(added).cast(DType::F32);
                    terms = Some(terms.map_or(added, |terms| terms + added));
                }
                Step::Select { condition, keeps_if, other } => {
                    let kept = if keeps_if { small(condition) } else { !small(condition) };
                    let other = small(other).cast(DType::F32);
                    terms = Some(kept.select(terms.unwrap_or_else(|| other.fill_like(0.0)), other));
                    keeps = Some(keeps.map_or(kept, |keeps| keeps & kept));
                }
            }
        }
        if let Some(terms) = terms {
            let shape = terms.ty().with_dim(3, operands[1].dim(1)).shape().to_vec();
            operands.extend([terms].into_iter().chain(keeps).map(|mask| mask.stretch(&shape, q, "attention")));
        }
        operands
    }
}

fn scale<'g>(x: Var<'g>, op: Binary, by: Number, var: VarOf<'_, 'g>) -> Var<'g> {
    let by = match by {
        Number::Constant(value) => x.fill_like(value.real()),
        Number::Value(value) => var(value).reshaped(&[]).cast(DType::F32).broadcast_like(x),
    };
    x.apply_with(op, by)
}

fn swap_last(x: Var<'_>) -> Var<'_> {
    x.moved(x.ty().rank() - 1, x.ty().rank() - 2)
}

fn with_heads(x: Var<'_>) -> Var<'_> {
    if x.ty().rank() == 3 { x.unsqueeze(1) } else { x }
}

/// A stack of matrices as the fused op takes it: `[batch, steps, heads, width]` of f32.
fn by_step(x: Var<'_>) -> Var<'_> {
    with_heads(x).transpose([0, 2, 1, 3]).cast(DType::F32)
}

/// Undoes [`by_step`], to the rank and dtype of `like`.
fn by_head<'g>(x: Var<'g>, like: Var<'g>) -> Var<'g> {
    let x = x.cast(like.dtype()).transpose([0, 2, 1, 3]);
    if like.ty().rank() == 3 { x.squeeze(1) } else { x }
}

/// A value with the shape of the scores, with four axes, and with size 1 along those that it was broadcast along.
fn before_broadcast(x: Var<'_>) -> Var<'_> {
    let rank = x.ty().rank();
    with_heads(match x.producer() {
        Some((Op::Fill(fill), _)) => x.beside(Fill { ty: fill.ty.with_shape(vec![Dim::ONE; rank]), ..fill }, &[]),
        Some((Op::Broadcast(broadcast), small)) if broadcast.requirements(&[&small[0].ty()]).is_empty() => {
            let own = small[0].ty();
            small[0].reshaped(&[&vec![Dim::ONE; rank - own.rank()], own.shape()].concat())
        }
        _ => x,
    })
}

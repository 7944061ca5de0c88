//! Walking a block backwards, applying each op's gradient rule.

use std::cell::RefCell;

use super::activity::active_values;
use super::attention::fusable_attention;
use super::loops::pull_back_loop;
use super::recompute::Recomputed;
use crate::erased::{IteratorExt, SliceExt};
use crate::error::error;
use crate::ir::ops::{Concat, CustomGradient, Fill, Grad, OpDef, Vjp};
use crate::ir::{Block, Copier, Dim, Guard, Node, Op, PerValue, Value, Var, Vars};
use crate::passes::loops::hoisted_for_gradient;
use crate::passes::rewrite::Replay;
use crate::tensor::{DType, Scalar};

/// Builds the gradient of each of `wanted`, given gradients of `seeds`. One that is identically
/// zero is `None`. `forward` gives the values of `block` as they are in the guard.
pub(super) fn pull_back<'g>(
    g: &'g Guard,
    block: &Block,
    forward: &dyn Fn(Value) -> Var<'g>,
    seeds: &[(Value, Var<'g>)],
    wanted: &[Value],
) -> Vec<Option<Var<'g>>> {
    let varies = active_values(block, wanted);
    let mut terms: PerValue<Vec<Grad<'g>>> = block.table(Vec::new());
    for &(value, seed) in seeds {
        terms[value].push(seed.into());
    }
    let total = |terms: &mut PerValue<Vec<Grad<'g>>>, value: Value| {
        let sum = add_up(forward(value), std::mem::take(&mut terms[value]));
        terms[value].extend(sum.map(Grad::Whole));
        sum
    };
    let mut recomputed = Recomputed::new(block, forward);
    let observed = seeds.iter().map(|seed| seed.0).chain(wanted.iter().copied());
    let attention = fusable_attention(block, observed, wanted);
    // The matmuls `q·kᵀ` whose operands have had their gradients from a fused op.
    let mut is_fused = block.table(false);
    for node in block.nodes.iter().rev() {
        let mut asked: Vec<bool> = node.operands.iter().map(|&operand| varies[operand]).collect_dyn();
        if g.has_failed() || !asked.contains(&true) || node.results.iter().any(|&result| is_fused[result]) {
            continue;
        }
        if let Op::Recompute(_) = node.op {
            // The terms are handed on as they are, so that they are added in the same order as without the scope.
            let mut awaited = Vec::new();
            for (&result, &operand) in node.results.iter().zip(&node.operands).filter(|(_, operand)| varies[**operand])
            {
                let own = terms[result].clone();
                awaited.extend(own.iter().rev().find_map(Grad::value));
                terms[operand].extend(own);
            }
            recomputed.replay(g, node, &awaited);
            continue;
        }
        g.at(&node.origin.gradient_of(node.op.name()), || {
            let grads: Vec<_> = node.results.iter().map(|&result| total(&mut terms, result)).collect_dyn();
            if let [Some(dy)] = grads[..]
                && let Some(attention) = attention.get(&node.results[0])
            {
                for (factor, grad) in
                    attention.factors.into_iter().zip(attention.gradients(&|value| recomputed.get(value), dy))
                {
                    terms[factor].extend(varies[factor].then_some(grad.into()));
                }
                is_fused[attention.inner[attention.inner.len() - 1].0] = true;
                // Scales and masks get theirs through the decomposed ops.
                asked = vec![attention.modifiers().any(|value| varies[value]), false];
            }
            if grads.iter().any(Option::is_some) && asked.contains(&true) {
                let [operands, results] = [&node.operands, &node.results]
                    .map(|values| values.iter().map(|&value| recomputed.get(value)).collect_dyn::<Vars<'g>>());
                let cx = Vjp { operands: &operands, results: &results, grads: &grads };
                for (&operand, grad) in node.operands.iter().zip(apply_rule(g, node, &cx, &asked)) {
                    terms[operand].extend(varies[operand].then_some(grad));
                }
            }
        });
    }
    wanted.iter().map(|&value| total(&mut terms, value)).collect_dyn()
}

/// Builds the gradients of a node's operands, or fails the guard if its op has none.
fn apply_rule<'g>(g: &'g Guard, node: &Node, cx: &Vjp<'_, 'g>, asked: &[bool]) -> Vec<Grad<'g>> {
    let has_rule = |grads: &Vec<Grad<'g>>| !grads.iter().any(|grad| matches!(grad, Grad::NoRule));
    let is_complex =
        cx.operands.iter().zip(asked).any(|(operand, &asked)| asked && operand.dtype() == DType::Complex64);
    let grads = match &node.op {
        Op::Scan(scan) => Some(match hoisted_for_gradient(scan, cx.operands, &node.origin) {
            Some(Ok(hoisted)) => pull_back_equivalent(g, &hoisted, cx, cx.results, asked),
            Some(Err(error)) => vec![g.fail(error).into()],
            None => pull_back_loop(g, scan, cx, asked),
        }),
        Op::While(looped) => Some(pull_back_loop(g, looped, cx, asked)),
        Op::CustomGradient(custom) => Some(pull_back_custom(g, custom, cx)),
        _ if is_complex => None,
        op => Some(op.def().vjps(cx, asked)).filter(has_rule).or_else(|| pull_back_definition(g, op, cx, asked)),
    };
    grads.unwrap_or_else(|| {
        let error = error!(Gradient, "this op is on the way to the loss, but has no gradient");
        g.reject(node.op.name(), error.hint("use `stop_gradient` if none should flow"), cx.operands);
        Vec::new()
    })
}

/// Copies the body of a custom gradient to here.
fn pull_back_custom<'g>(g: &'g Guard, custom: &CustomGradient, cx: &Vjp<'_, 'g>) -> Vec<Grad<'g>> {
    let arguments = [&cx.grads_or_zeros(), &cx.operands[custom.results..]].concat();
    let mut body = custom.body.clone();
    body.nodes.iter_mut().for_each(|node| node.origin = node.origin.gradient_of(custom.name()));
    let results = Copier::new(g, &arguments).block(&body, arguments.iter().copied().map(Some));
    let mut grads = vec![Grad::Zero; cx.operands.len()];
    for (&target, grad) in custom.targets.iter().zip(results) {
        grads[target] = grads[target].value().map_or(grad, |earlier| earlier + grad).into();
    }
    grads
}

/// The gradients of an op that has no rule for them, if it is defined by other ops.
fn pull_back_definition<'g>(g: &'g Guard, op: &Op, cx: &Vjp<'_, 'g>, asked: &[bool]) -> Option<Vec<Grad<'g>>> {
    let types: Vec<_> = cx.operands.iter().map(|operand| operand.ty()).collect_dyn();
    let block = op.definition(&types.iter().collect_dyn::<Vec<_>>(), &g.origin())?;
    Some(pull_back_equivalent(g, &block, cx, &[], asked))
}

/// The gradients of a node's operands, through a block that computes the same from them. The block's values are computed
/// where a gradient needs them, but for any `results` that are given.
fn pull_back_equivalent<'g>(
    g: &'g Guard,
    block: &Block,
    cx: &Vjp<'_, 'g>,
    results: &[Var<'g>],
    asked: &[bool],
) -> Vec<Grad<'g>> {
    let mut given = block.table(None);
    for (&value, &var) in block.params.iter().zip(cx.operands).chain(block.results.iter().zip(results)) {
        given[value] = Some(var);
    }
    let replay = RefCell::new(Replay::new(g, block));
    let forward = |value: Value| replay.borrow_mut().get(value, |value| given[value], Op::clone);
    let seeds: Vec<_> =
        block.results.iter().zip(cx.grads).filter_map(|(&result, &grad)| Some((result, grad?))).collect_dyn();
    let wanted: Vec<_> =
        block.params.iter().zip(asked).filter(|(_, asked)| **asked).map(|(&param, _)| param).collect_dyn();
    let mut grads = pull_back(g, block, &forward, &seeds, &wanted).into_iter();
    let next_grad = |&asked: &bool| if asked { grads.next().flatten() } else { None };
    asked.iter().map(next_grad).map(|grad| grad.map_or(Grad::Zero, Grad::Whole)).collect_dyn()
}

/// Gradients of slices that do not overlap, to be concatenated along `axis`. So far they cover it up to `end`.
struct Concatenation<'g> {
    axis: usize,
    end: Dim,
    pieces: Vec<Var<'g>>,
}

impl<'g> Concatenation<'g> {
    /// Appends zeros up to `position`. `whole` is the value that was sliced.
    fn pad_to(&mut self, position: &Dim, whole: Var<'g>) {
        let gap = position.clone() - &self.end;
        if gap.fixed() != Some(0) {
            let ty = whole.ty().with_dim(self.axis, gap);
            self.pieces.push(whole.beside(Fill { value: Scalar::of(ty.dtype(), 0.0), ty }, &[]));
        }
    }
}

/// The sum of the terms of the gradient of `whole`.
///
/// The gradients of slices that do not overlap are joined, not padded and added, so the gradient
/// of a split is one concatenation.
fn add_up<'g>(whole: Var<'g>, terms: Vec<Grad<'g>>) -> Option<Var<'g>> {
    let mut sums = Vec::new();
    let mut parts = Vec::new();
    for term in terms {
        match term {
            Grad::Whole(value) => sums.push(value),
            Grad::Part { axis, start, value } => parts.push((axis, start, value)),
            Grad::Zero | Grad::NoRule => {}
        }
    }
    if whole.guard().has_failed() {
        return None;
    }
    parts.sort_dyn_by_key(|(axis, start, _)| (*axis, start.number()));
    let mut concats: Vec<Concatenation<'g>> = Vec::new();
    for (axis, start, value) in parts {
        let has_room =
            |concat: &Concatenation<'g>| concat.axis == axis && (start.clone() - &concat.end).fixed().is_some();
        let index = concats.iter().position(has_room).unwrap_or_else(|| {
            concats.push(Concatenation { axis, end: 0.into(), pieces: Vec::new() });
            concats.len() - 1
        });
        let concat = &mut concats[index];
        concat.pad_to(&start, whole);
        concat.pieces.push(value);
        concat.end = start + value.dim(axis as isize);
    }
    for mut concat in concats {
        concat.pad_to(&whole.dim(concat.axis as isize), whole);
        sums.push(whole.guard().emit(Concat { axis: concat.axis }, &concat.pieces)[0]);
    }
    sums.into_iter().reduce(|a, b| a + b)
}

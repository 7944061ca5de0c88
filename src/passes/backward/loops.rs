//! The gradient of a loop, which is a loop over the same steps in the other direction.
//!
//! | forward             | backward                                |
//! | ------------------- | --------------------------------------- |
//! | carry               | carry, starting from the final gradient |
//! | step input          | stacked result                          |
//! | static or invariant | sum                                     |
//! | stacked result      | step input                              |
//! | sum                 | static input or invariant               |
//!
//! The forward loop also stacks the *residuals*: values that the backward step reads and that would
//! be costly to compute again.
//!
//! Work that needs no carry has been taken out of a scan before it gets here, so its gradient is not in the loop either.

use super::pullback::pull_back;
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{Binary, Grad, Loop, LoopKind, Role, Unary, Vjp, Yield};
use crate::ir::{Block, Guard, Op, PerValue, Value, Var};
use crate::origin::Origin;
use crate::passes::prune;
use crate::passes::rewrite::Replay;

/// The gradient of one step, as a function of all the forward step's values.
struct StepGradient {
    /// Takes `values`, then the gradient of each seeded result.
    block: Block,
    /// All values of the forward body.
    values: Vec<Value>,
    /// The indices of the results of the forward body that have a gradient.
    seeded: Vec<usize>,
    /// For each result of `block`, the parameter of the forward body whose gradient it is.
    reached: Vec<usize>,
}

impl StepGradient {
    fn new<C: LoopKind>(looped: &Loop<C>, seeded: Vec<usize>, asked: &[bool], origin: &Origin) -> Result<Self> {
        let body = &looped.body;
        let results = body.nodes.iter().flat_map(|node| &node.results);
        let values: Vec<Value> = body.params.iter().chain(results).copied().collect_dyn();
        let outputs: Vec<Value> = seeded.iter().map(|&result| body.results[result]).collect_dyn();
        let wanted: Vec<_> = (0..asked.len()).filter(|&i| asked[i] || looped.roles[i] == Role::Carry).collect_dyn();
        let mut reached = Vec::new();
        let types = values.iter().chain(&outputs).map(|&value| &body.types[value]);
        let block = Guard::function(types, false, |g, params| {
            let mut vars = body.table(None);
            for (&value, &var) in values.iter().zip(params) {
                vars[value] = Some(var);
            }
            let forward = |value: Value| vars[value].expect("every value is a parameter");
            let seeds: Vec<_> = outputs.iter().copied().zip(params[values.len()..].iter().copied()).collect_dyn();
            let sources: Vec<_> = wanted.iter().map(|&param| body.params[param]).collect_dyn();
            let grads = wanted.iter().zip(g.at(origin, || pull_back(g, body, &forward, &seeds, &sources)));
            let present = grads.filter_map(|(&param, grad)| Some((param, grad?)));
            let grads;
            (reached, grads) = present.unzip();
            grads
        })?;
        Ok(Self { block: prune(&block), values, seeded, reached })
    }

    /// Seeds the results that have a gradient, and then each carry that any gradient reaches, until no more are
    /// reached.
    fn at_fixed_point<C: LoopKind>(
        looped: &Loop<C>,
        grads: &[Option<Var<'_>>],
        asked: &[bool],
        origin: &Origin,
    ) -> Result<Self> {
        let mut seeded: Vec<_> = (0..grads.len()).filter(|&result| grads[result].is_some()).collect_dyn();
        loop {
            let step = Self::new(looped, seeded, asked, origin)?;
            let gets_gradient = |result: &usize| {
                step.seeded.contains(result)
                    || matches!(looped.yields[*result], Yield::Carry(param) if step.reached.contains(&param))
            };
            seeded = (0..grads.len()).filter(gets_gradient).collect_dyn();
            if seeded == step.seeded {
                return Ok(step);
            }
        }
    }
}

/// Whether computing an op again costs less than storing and loading its result.
fn is_cheap(op: &Op) -> bool {
    match op {
        Op::Unary(unary) => matches!(unary, Unary::Neg | Unary::Abs | Unary::Relu),
        Op::Binary(binary) => !matches!(binary, Binary::Div | Binary::Pow),
        Op::Compare(_) | Op::Select(_) | Op::Cast(_) | Op::Slice(_) | Op::Concat(_) | Op::Transpose(_) => true,
        _ => is_free(op),
    }
}

/// Whether an op's result is never worth storing in place of its operands.
fn is_free(op: &Op) -> bool {
    matches!(
        op,
        Op::Fill(_)
            | Op::Lengths(_)
            | Op::Iota(_)
            | Op::Broadcast(_)
            | Op::Reshape(_)
            | Op::Conform(_)
            | Op::SegmentExpand(_)
            | Op::StopGradient(_)
    ) || op.is_annotation()
}

/// Chooses the values of the body that the forward loop stacks, so that the `needed` ones can be recomputed cheaply
/// from those and the loop's inputs. Values that are the same in every round are always recomputed, and so is each
/// size that the body defines.
fn choose_residuals<C: LoopKind>(looped: &Loop<C>, mut needed: PerValue<bool>) -> Vec<Value> {
    let body = &looped.body;
    let mut varies = body.table(false);
    for (param, role) in looped.params() {
        varies[param] = role != Role::Invariant;
    }
    for node in &body.nodes {
        let node_varies = !C::IS_LAZY || node.operands.iter().any(|&operand| varies[operand]);
        for &result in &node.results {
            varies[result] = node_varies;
        }
    }
    for node in body.nodes.iter().rev() {
        let stackable =
            |result: Value| varies[result] && looped.span.result_type(&body.types[result], Yield::Stack).is_ok();
        let rebuilt = |&result: &Value| needed[result] && (is_free(&node.op) || !stackable(result));
        if node.op.defines().is_some() || node.results.iter().any(rebuilt) {
            for &result in &node.results {
                needed[result] = false;
            }
            for &operand in &node.operands {
                needed[operand] = true;
            }
        }
    }
    let mut residuals = Vec::new();
    let mut available = body.table(false);
    for (param, role) in looped.params() {
        available[param] = role != Role::Carry || needed[param];
        residuals.extend((role == Role::Carry && needed[param]).then_some(param));
    }
    for node in &body.nodes {
        let is_recomputed = is_cheap(&node.op) && node.operands.iter().all(|&operand| available[operand]);
        for &result in &node.results {
            available[result] = is_recomputed || needed[result];
            residuals.extend((needed[result] && !is_recomputed).then_some(result));
        }
    }
    residuals
}

/// Builds the gradients of a loop's operands. `asked` says which of them are needed.
pub(super) fn pull_back_loop<'g, C: LoopKind>(
    g: &'g Guard,
    looped: &Loop<C>,
    cx: &Vjp<'_, 'g>,
    asked: &[bool],
) -> Vec<Grad<'g>> {
    let mut grads = vec![Grad::Zero; asked.len()];
    match StepGradient::at_fixed_point(looped, cx.grads, asked, &g.origin()) {
        Ok(step) => {
            let sources = forward_sources(g, looped, cx, &step);
            for (operand, grad) in backward_loop(g, looped, cx, &step, &sources) {
                grads[operand] = if asked[operand] { grad.into() } else { Grad::Zero };
            }
        }
        Err(error) => _ = g.fail(error),
    }
    grads
}

/// For each input and residual of the forward body, the outer value that holds it and the role in which the backward
/// body imports that.
type Sources<'g> = PerValue<Option<(Role, Var<'g>)>>;

fn forward_sources<'g, C: LoopKind>(
    g: &'g Guard,
    looped: &Loop<C>,
    cx: &Vjp<'_, 'g>,
    step: &StepGradient,
) -> Sources<'g> {
    let mut sources = looped.body.table(None);
    for ((param, role), &operand) in looped.params().zip(cx.operands) {
        sources[param] = Some((role, operand));
    }
    let read = step.block.used();
    let mut needed = looped.body.table(false);
    for (&value, &param) in step.values.iter().zip(&step.block.params) {
        needed[value] = read[param];
    }
    // Inside the gradient of an outer loop there is no forward node to extend, so it runs again.
    let forward = match cx.results[0].producer() {
        Some(_) => cx.results[0],
        None => g.emit(C::into_op(looped.clone()), cx.operands)[0],
    };
    for residual in choose_residuals(looped, needed) {
        sources[residual] = Some((Role::Step, g.extend_loop(forward, residual, Yield::Stack)));
    }
    sources
}

/// Builds the backward loop, and returns the index and gradient of each forward operand that has one.
fn backward_loop<'g, C: LoopKind>(
    g: &'g Guard,
    looped: &Loop<C>,
    cx: &Vjp<'_, 'g>,
    step: &StepGradient,
    sources: &Sources<'g>,
) -> Vec<(usize, Var<'g>)> {
    let seed = |&result: &usize| cx.grads[result].unwrap_or_else(|| cx.results[result].fill_like(0.0));
    let seeds: Vec<_> = step.seeded.iter().map(seed).collect_dyn();
    let span = looped.span.reversed();
    let body = g.open_body::<C>();
    let mut inputs = step.block.table(None);
    let mut carries = vec![None; looped.roles.len()];
    for ((&result, grad), &param) in step.seeded.iter().zip(seeds).zip(&step.block.params[step.values.len()..]) {
        let role = match looped.yields[result] {
            Yield::Carry(_) => Role::Carry,
            Yield::Stack => Role::Step,
            Yield::Sum if step.block.types[param].mentions_active() => Role::Static,
            Yield::Sum => Role::Invariant,
        };
        inputs[param] = Some(body.import(&span, role, grad));
        if let Yield::Carry(operand) = looped.yields[result] {
            carries[operand] = inputs[param];
        }
    }

    let read = step.block.used();
    let import = |value: Value| sources[value].map(|(role, outer)| body.import(&span, role, outer));
    let mut forward = Replay::new(g, &looped.body);
    for node in looped.body.nodes.iter().filter(|node| node.op.defines().is_some()) {
        forward.node(node, import);
    }
    for (&value, &param) in step.values.iter().zip(&step.block.params).filter(|(_, param)| read[**param]) {
        inputs[param] = Some(forward.get(value, import, Op::clone));
    }
    let mut backward = Replay::new(g, &step.block);
    let mut grads = vec![None; looped.roles.len()];
    for (&operand, &result) in step.reached.iter().zip(&step.block.results) {
        grads[operand] = Some(backward.get(result, |value| inputs[value], Op::clone));
    }

    let result = |operand: usize| {
        let (grad, how) = match (looped.roles[operand], carries[operand]) {
            (_, Some(carry)) => {
                (grads[operand].unwrap_or_else(|| carry.fill_like(0.0)), Yield::Carry(body.position(carry)))
            }
            (Role::Step, _) => (grads[operand]?, Yield::Stack),
            _ => (grads[operand]?, Yield::Sum),
        };
        Some((operand, (grad, how)))
    };
    let (operands, results): (Vec<_>, Vec<_>) = (0..looped.roles.len()).filter_map(result).unzip();
    let closed = body.close(span, &results).filter(|_| !results.is_empty());
    closed.map_or_else(Vec::new, |(op, inputs)| operands.into_iter().zip(g.emit(op, &inputs)).collect_dyn())
}

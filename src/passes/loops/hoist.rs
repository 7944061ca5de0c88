//! Moving work that needs no carry to before its loop.

use super::{can_leave, is_heavy, is_view, outside};
use crate::error::Result;
use crate::ir::ops::{Failure, Lengths, Role, Scan, SegmentExpand};
use crate::ir::{Block, Dim, Guard, Op, PerValue, Value, Var, Vars};
use crate::origin::Origin;
use crate::passes::rewrite::rewrite;
use crate::tensor::DType;

/// Turns work on step inputs into a step input, and work on static inputs into a static input.
///
/// ```text
/// scan(step x = X) { y = x·W; ... }   becomes   Y = X·W; scan(step y = Y) { ... }
/// ```
pub(crate) fn hoist(block: &Block) -> Result<Block> {
    rewrite(block, |site| {
        let Op::Scan(scan) = site.op else { return None };
        Some(emit_hoisted(site.g, scan, site.operands, &|var| var))
    })
}

/// A function with the operands and results of `scan`, which does first what can be done before the loop. Its gradient
/// has the gradient of that work after the backward loop. There is none if nothing can be hoisted.
///
/// The values that stay in the body keep their numbers, so `scan` itself can still be asked to stack them.
pub(crate) fn hoisted_for_gradient(scan: &Scan, operands: &[Var<'_>], origin: &Origin) -> Option<Result<Block>> {
    // An annotation is about the nodes before it, so those must stay with it.
    let can_hoist = [Role::Static, Role::Step].into_iter().any(|role| !choose(scan, role).is_empty());
    (can_hoist && !scan.body.any_op(&Op::is_annotation)).then(|| {
        let types = Vec::from_iter(operands.iter().map(|operand| operand.ty()));
        Guard::function(&types, false, |g, params| {
            g.at(origin, || emit_hoisted(g, scan, params, &|var| zero_if_empty(&scan.span.level, var))).to_vec()
        })
    })
}

/// Builds the work that can be hoisted, and then the scan without it. `adjust_static` may replace each value outside
/// that has rows for each sequence.
fn emit_hoisted<'g>(
    g: &'g Guard,
    scan: &Scan,
    operands: &[Var<'g>],
    adjust_static: &dyn Fn(Var<'g>) -> Var<'g>,
) -> Vars<'g> {
    let body = &scan.body;
    let mut hoisted = scan.clone();
    let mut all_operands = operands.to_vec();
    let mut taken = body.table(false);
    for role in [Role::Static, Role::Step] {
        let chosen = Vec::from_iter(choose(scan, role).into_iter().filter(|&value| !taken[value]));
        let needed = body.ancestors(chosen.iter().copied());
        let adjust = |value: Value, var: Var<'g>| {
            let has_rows = scan.span.outer_type(&body.types[value], role).is_some();
            Some(if role == Role::Static && has_rows { adjust_static(var) } else { var })
        };
        let mut outer = body.table(None);
        for (&param, &operand) in body.params.iter().zip(operands).filter(|(param, _)| needed[**param]) {
            outer[param] = adjust(param, operand);
        }
        for node in body.nodes.iter().filter(|node| node.results.iter().any(|&result| needed[result])) {
            let inputs = Vars::from_iter(node.operands.iter().filter_map(|&operand| outer[operand]));
            g.at(&node.origin, || {
                for (&result, var) in node.results.iter().zip(g.emit(outside(scan, &node.op, role), &inputs)) {
                    outer[result] = adjust(result, var);
                }
            });
        }
        for value in chosen {
            taken[value] = true;
            all_operands.extend(outer[value]);
            hoisted.body.params.push(value);
            hoisted.roles.push(role);
        }
    }
    hoisted.body.nodes.retain(|node| !taken[node.results[0]]);
    g.emit(hoisted, &all_operands)
}

/// Sets to zero the rows of a float that belong to an empty sequence of `level`.
///
/// No step reads those rows, so they may be NaN, or have an infinite derivative. Their gradient is zero, but a product
/// with that would still be NaN.
fn zero_if_empty<'g>(level: &Dim, x: Var<'g>) -> Var<'g> {
    if !x.dtype().is_float() {
        return x;
    }
    let ty = x.ty();
    let has_steps = x.beside(Lengths { level: level.clone(), dtype: DType::I64 }, &[]).greater(0.0);
    let inner_levels = ty.shape()[0].levels().into_iter().skip(level.levels().len() - 1);
    let keeps = inner_levels.fold(has_steps, |keeps, inner| x.beside(SegmentExpand { level: inner.clone() }, &[keeps]));
    keeps.aligned_first(ty.rank()).select(x, 0.0)
}

/// The values to compute outside and pass in with this role, all results of a node or none.
fn choose(scan: &Scan, role: Role) -> Vec<Value> {
    let body = &scan.body;
    // The values that can be computed before the loop.
    let mut available = body.table(false);
    // Those of them that depend on an input of this role, and not only on invariants.
    let mut varies = body.table(false);
    // Those that are worth hoisting, but have no type that can be passed into the loop.
    let mut pending = body.table(false);
    for (param, own) in scan.params() {
        available[param] = own == role || own == Role::Invariant;
        varies[param] = own == role;
    }
    let mut chosen = Vec::new();
    for node in &body.nodes {
        let any = |table: &PerValue<bool>| node.operands.iter().any(|&operand| table[operand]);
        if !node.operands.iter().all(|&operand| available[operand]) || !can_leave(scan, node, role) {
            continue;
        }
        // Outside the loop it would also check the items of empty sequences, which may be invalid placeholders.
        if role == Role::Static && node.op.describe().failure == Failure::OnValues {
            continue;
        }
        // Work on static inputs would be repeated at every step, so even light work leaves.
        let has_input = any(&varies);
        let repeated = role == Role::Static && any(&varies) && !is_view(node);
        let worthwhile = is_heavy(body, node) || repeated || any(&pending);
        // A result such as `[8*active, d]` cannot be passed in, so a later value has to be.
        let passable = node.results.iter().all(|&value| scan.span.outer_type(&body.types[value], role).is_some());
        for &result in &node.results {
            available[result] = true;
            varies[result] = has_input;
            pending[result] = worthwhile && !passable;
        }
        if worthwhile && passable {
            chosen.extend(&node.results);
        }
    }
    chosen
}

//! Moving work that needs no carry to before its loop.

use super::{can_leave, is_heavy, is_view, outside};
use crate::error::Result;
use crate::ir::ops::{Failure, Role, Scan};
use crate::ir::{Block, Op, PerValue, Value};
use crate::passes::rewrite::{Replay, rewrite};

/// Turns work on step inputs into a step input, and work on static inputs into a static input.
///
/// ```text
/// scan(step x = X) { y = x·W; ... }   becomes   Y = X·W; scan(step y = Y) { ... }
/// ```
pub(crate) fn hoist(block: &Block) -> Result<Block> {
    rewrite(block, |site| {
        let Op::Scan(scan) = site.op else { return None };
        let mut hoisted = Scan::clone(scan);
        let mut operands = site.operands.to_vec();
        let mut outer = scan.body.table(None);
        scan.body.params.iter().zip(site.operands).for_each(|(&param, &var)| outer[param] = Some(var));
        let mut taken = scan.body.table(false);
        for role in [Role::Static, Role::Step] {
            let mut replay = Replay::new(site.g, &scan.body);
            for value in choose(scan, role) {
                if !std::mem::replace(&mut taken[value], true) {
                    operands.push(replay.get(value, |value| outer[value], |op| outside(scan, op, role)));
                    hoisted.body.params.push(value);
                    hoisted.roles.push(role);
                }
            }
        }
        hoisted.body.nodes.retain(|node| !taken[node.results[0]]);
        Some(site.g.emit(hoisted, &operands))
    })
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

//! Lowering a scan.

use super::lower::{Call, Lowering};
use super::{BufferId, Carry, Home, Kernel, Loop, Plan, Port, Target};
use crate::ir::ops::{Role, Scan, Yield};
use crate::ir::{Node, Type, Value};

impl Lowering<'_> {
    pub(super) fn scan(&mut self, node: &Node, scan: &Scan) -> Call {
        let Scan { span, body, .. } = scan;
        // Steps with one row per sequence are read and written where they lie.
        let is_dense = |value: Value| body.types[value].shape().first().is_some_and(|rows| !rows.is_ragged());
        let picked: Vec<_> = scan.params().map(|(param, role)| role == Role::Step && is_dense(param)).collect();
        let target = |(value, how)| match how {
            Yield::Stack if is_dense(value) => Target::Picked,
            Yield::Stack | Yield::Carry(_) => Target::Fresh,
            Yield::Sum => Target::Sum,
        };
        let targets: Vec<_> = scan.results().map(target).collect();
        let over_all = |(value, how): (Value, Yield)| how == Yield::Sum && !body.types[value].mentions_active();

        let (plan, (params, results)) = Lowering::run(self.tables, Some(span), body, &picked, &targets, |inner| {
            let params = scan.params().zip(&picked).map(|((param, role), &picked)| {
                (role, inner.port(&body.types[param], picked || role == Role::Invariant))
            });
            let params = params.collect();
            let results = scan.results().zip(&targets).map(|((value, how), &target)| {
                (how, inner.port(&body.types[value], target == Target::Picked || over_all((value, how))))
            });
            (params, results.collect())
        });
        let (number, level) = (self.plan.loops, self.level(&span.level));
        self.plan.loops += 1;
        let is_divisible = !scan.results().any(over_all);
        let carries = carries(scan, &plan);
        let fetching_step = plan.steps.iter().position(|step| matches!(step.kernel, Kernel::Product(_)));
        let (stacks, reverse) = (stacks_by_next_use(&plan, fetching_step.unwrap_or(0)), span.reverse);
        let kernel =
            Loop { number, level, reverse, body: plan, params, results, carries, fetching_step, stacks, is_divisible };
        self.dense_call(Kernel::Loop(Box::new(kernel)), node)
    }

    fn port(&mut self, ty: &Type, shared: bool) -> Port {
        if shared {
            return Port::Shared;
        }
        let level = ty.shape().first().filter(|rows| rows.is_ragged()).map(|rows| self.level(rows));
        Port::Held { bytes: self.bytes(ty), row_bytes: self.row_bytes(ty), level }
    }
}

fn carries(scan: &Scan, body: &Plan) -> Vec<Carry> {
    let (mut params, mut results) = (vec![None; scan.roles.len()], vec![None; scan.yields.len()]);
    for (id, buffer) in body.buffers.iter().enumerate() {
        match buffer.home {
            Home::Param(param) => params[param] = Some(BufferId(id)),
            Home::Result(result) => results[result] = Some(BufferId(id)),
            _ => {}
        }
    }
    let carry = |(result, &how): (usize, &Yield)| {
        let Yield::Carry(param) = how else { return None };
        let buffers = [params[param], results[result]];
        let is_in_place = buffers[0].zip(buffers[1]).is_some_and(|(old, new)| can_overwrite(body, old, new));
        Some(Carry { param, result, buffers, is_in_place })
    };
    scan.yields.iter().enumerate().filter_map(carry).collect()
}

/// Whether the last step to read `old` also writes `new`, and may do so over it.
fn can_overwrite(body: &Plan, old: BufferId, new: BufferId) -> bool {
    let last_reader = body.steps.iter().rfind(|step| step.inputs.iter().any(|input| input.buffer == old));
    last_reader.is_some_and(|step| step.can_write_over(old, new))
}

/// The picked buffers of a body as its steps use them from `first` on, and then round again.
fn stacks_by_next_use(body: &Plan, first: usize) -> Vec<(BufferId, bool)> {
    let mut stacks = indexmap::IndexMap::new();
    for index in (first..body.steps.len()).chain(0..first) {
        let accesses = body.steps[index].inputs.iter().chain(&body.steps[index].outputs);
        let picked = accesses.map(|access| access.buffer).filter(|buffer| body.buffers[buffer.0].picked);
        stacks.extend(picked.map(|buffer| (buffer, index >= first)));
    }
    stacks.into_iter().collect()
}

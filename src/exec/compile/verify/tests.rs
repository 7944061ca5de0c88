//! Damages valid plans in each way that the verifier looks for.

use crate::exec::compile::compile;
use crate::exec::compile::plan::{BufferId, InPlaceStack, Kernel, Plan, Port, ResultTarget, ScanArgs, Storage};
use crate::exec::compile::verify::verify;
use crate::exec::request::Request;
use crate::exec::settings::Settings;
use crate::ir::ops::Yield;
use crate::ir::{Guard, Init, Kind, Program};

/// The valid plan of a program that fetches `y`, with all its inputs fed.
fn plan_of(optimizes: bool, build: impl FnOnce(&Guard)) -> Plan {
    let mut program = Program::new();
    program.guard(build).unwrap();
    let interface = &program.graph.interface;
    let inputs = interface.declarations.values().enumerate().filter(|(_, declared)| declared.kind == Kind::Input);
    let request = Request {
        fed: inputs.map(|(position, _)| position).collect(),
        fetches: [interface.value("y".into()).unwrap()].into_iter().collect(),
        folded: Default::default(),
    };
    let settings = Settings { optimizes, ..Settings::from_environment() };
    let plan = compile(&program.graph, &request, &settings).unwrap().host_program.final_segment.main_plan;
    assert_eq!(verify(&plan), Ok(()));
    plan
}

#[track_caller]
fn assert_caught(mut plan: Plan, damage: impl FnOnce(&mut Plan), expected: &str) {
    damage(&mut plan);
    let violation = verify(&plan).expect_err("the damage went unnoticed");
    assert!(violation.contains(expected), "expected `{expected}` in: {violation}");
}

/// The index of the only call whose label mentions `op`.
#[track_caller]
fn call(plan: &Plan, op: &str) -> usize {
    let mentions = |&index: &usize| plan.calls[index].label.op == op || plan.calls[index].label.detail.contains(op);
    let found = Vec::from_iter((0..plan.calls.len()).filter(mentions));
    assert_eq!(found.len(), 1, "calls of {op}");
    found[0]
}

fn output(plan: &Plan, op: &str) -> BufferId {
    plan.calls[call(plan, op)].outputs[0].buffer
}

/// Puts the output of one op in the slot of another's.
fn share_slot(plan: &mut Plan, op: &str, other: &str) {
    let storage = plan.buffer(output(plan, other)).storage.clone();
    let buffer = output(plan, op);
    plan.buffers[buffer.0].storage = storage;
}

/// Moves a call to just before another, and makes each call a stage of its own.
fn move_before(plan: &mut Plan, op: &str, other: &str) {
    let moved = plan.calls.remove(call(plan, op));
    plan.calls.insert(call(plan, other), moved);
    plan.stages = (0..plan.calls.len()).map(|index| index..index + 1).collect();
}

/// Unoptimised, so that each op is a call of its generic kernel.
fn diamond() -> Plan {
    plan_of(false, |g| {
        let top = g.input("x", "f32[n, 4]").exp();
        (top.sin() * top.cos()).tanh().named("y");
    })
}

/// Updates `w` in place, after a matmul has read it and a lookup has had its chance to fail.
fn update() -> Plan {
    plan_of(true, |g| {
        let w = g.state("w", [4, 4], Init::Zeros);
        g.input("x", "f32[n, 4]").matmul(w).gather(g.input("ids", "i64[k]")).named("y");
        g.assign(w, w.tanh());
    })
}

/// A scan whose matmuls read a step input and the carry, which they cannot write over.
fn recurrence() -> Plan {
    plan_of(false, |g| {
        let x = g.input("x", "f32[seqs/steps, 4]");
        let w = g.input("w", [4, 4]);
        let states = g.dynamic_rnn(|rnn| {
            let h = rnn.memory([4]);
            h.update(h.previous().matmul(w));
            rnn.output((rnn.step_input(x).matmul(w) + h.previous().exp()).sin())
        });
        states.named("y");
    })
}

fn scan_of(plan: &mut Plan) -> &mut ScanArgs {
    let index = call(plan, "scan");
    let Kernel::Scan(scan) = &mut plan.calls[index].kernel else { unreachable!() };
    scan
}

#[test]
fn a_slot_that_two_live_buffers_share_is_caught() {
    // Both are written in one stage.
    assert_caught(diamond(), |plan| share_slot(plan, "cos", "sin"), "shares slot");
    // A generic kernel cannot write over its own input.
    let running_sum = plan_of(false, |g| _ = g.input("x", "f32[n, 4]").sin().cumsum(1).cos().named("y"));
    assert_caught(running_sum, |plan| share_slot(plan, "cumsum", "sin"), "cannot run in place");
    // The first is read again after the second is written.
    let chain = plan_of(false, |g| {
        let early = g.input("x", "f32[n, 4]").exp();
        (early.sin().cos() * early).named("y");
    });
    assert_caught(chain, |plan| share_slot(plan, "cos", "exp"), "still uses buffer");
}

#[test]
fn a_missing_dependency_is_caught() {
    let join_last_stages = |plan: &mut Plan| {
        let last = plan.stages.pop().unwrap();
        plan.stages.last_mut().unwrap().end = last.end;
    };
    assert_caught(diamond(), join_last_stages, "has written it");
    assert_caught(diamond(), |plan| move_before(plan, "sin", "exp"), "has written it");
    assert_caught(diamond(), |plan| _ = plan.stages.pop(), "but the plan has");
    assert_caught(diamond(), |plan| _ = plan.stages.remove(1), "does not begin where");
}

#[test]
fn an_early_write_of_state_is_caught() {
    assert_caught(update(), |plan| move_before(plan, "tanh", "gather"), "can still fail");

    let without_failure = plan_of(true, |g| {
        let w = g.state("w", [4, 4], Init::Zeros);
        g.input("x", "f32[n, 4]").matmul(w).named("y");
        g.assign(w, w.tanh());
    });
    assert_caught(without_failure, |plan| move_before(plan, "tanh", "matmul"), "is the new value of the state");
}

#[test]
fn a_call_that_misdescribes_its_op_is_caught() {
    let hide_failure = |plan: &mut Plan| {
        let gather = call(plan, "gather");
        plan.calls[gather].can_fail = false;
    };
    assert_caught(update(), hide_failure, "does not say so");

    let rows_replaced = plan_of(false, |g| {
        g.input("x", "f32[n]").scatter(g.input("at", "i64[m]"), g.input("new", "f32[m]")).named("y");
    });
    let allow_splitting = |plan: &mut Plan| {
        let scatter = call(plan, "scatter");
        plan.calls[scatter].can_split = true;
    };
    assert_caught(rows_replaced, allow_splitting, "cannot be split");
}

#[test]
fn a_buffer_without_proper_memory_is_caught() {
    let store_exp_in = |storage: Storage| {
        move |plan: &mut Plan| {
            let buffer = output(plan, "exp");
            plan.buffers[buffer.0].storage = storage;
        }
    };
    assert_caught(diamond(), store_exp_in(Storage::Unassigned), "has no memory");
    assert_caught(diamond(), store_exp_in(Storage::Result(0)), "is the same result");
    assert_caught(diamond(), |plan| plan.slots[0].clear(), "may not fit");

    let write_sin_to = |buffer: fn(&Plan) -> BufferId| {
        move |plan: &mut Plan| {
            let sin = call(plan, "sin");
            plan.calls[sin].outputs[0].buffer = buffer(plan);
        }
    };
    assert_caught(diamond(), write_sin_to(|plan| output(plan, "cos")), "written twice");
    assert_caught(diamond(), write_sin_to(|plan| plan.param_buffers()[0].unwrap()), "but is written");
}

#[test]
fn damage_in_the_body_of_a_scan_is_caught() {
    assert_caught(recurrence(), |plan| move_before(&mut scan_of(plan).body, "add", "exp"), "in the body of call");
    assert_caught(recurrence(), |plan| scan_of(plan).carries[0].is_in_place = true, "next value of the carry");

    let forget_indexing = |plan: &mut Plan| {
        let calls = &mut scan_of(plan).body.calls;
        calls.iter_mut().flat_map(|call| &mut call.inputs).for_each(|input| input.supports_indexing = false);
    };
    assert_caught(recurrence(), forget_indexing, "cannot follow");

    let stack_over_carry = |plan: &mut Plan| {
        let scan = scan_of(plan);
        scan.in_place_stacks.push(InPlaceStack { param: scan.carries[0].param, result: scan.carries[0].result });
    };
    assert_caught(recurrence(), stack_over_carry, "without row indices");
}

#[test]
fn a_wrong_boundary_is_caught() {
    let share_carry = |plan: &mut Plan| {
        let scan = scan_of(plan);
        scan.params[scan.carries[0].param].port = Port::Shared;
    };
    assert_caught(recurrence(), share_carry, "wrong port for its role");

    let share_next_carry = |plan: &mut Plan| {
        let scan = scan_of(plan);
        scan.results[scan.carries[0].result].port = Port::Shared;
    };
    assert_caught(recurrence(), share_next_carry, "the way that it is yielded");

    let overwrite_sum = |plan: &mut Plan| {
        let scan = scan_of(plan);
        let result = scan.carries[0].result;
        scan.results[result].yielded_as = Yield::Sum;
        scan.body.targets[result] = ResultTarget::Accumulate;
    };
    assert_caught(recurrence(), overwrite_sum, "is a sum, but is overwritten");

    assert_caught(recurrence(), |plan| scan_of(plan).index = 1, "no scan number of its own");
    assert_caught(diamond(), |plan| plan.targets[0] = ResultTarget::Accumulate, "outside a scan");
}

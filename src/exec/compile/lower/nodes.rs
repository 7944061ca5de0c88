//! Lowering a block node by node, and the bodies of its scans in turn.

use super::boundary::{gather_indexed_params, place_results};
use super::builder::{KernelChoice, PlanBuilder};
use super::cost::estimate_cost;
use super::kernels::choose_kernel;
use super::region::lower_region;
use super::scan::{BodyInterface, scan_kernel};
use crate::erased::IteratorExt;
use crate::exec::compile::plan::{KernelCall, Plan, PlannedCheck, ResultTarget, Storage};
use crate::exec::compile::sizes::SizeTableBuilder;
use crate::exec::request::SizeCheck;
use crate::ir::ops::{Failure, Relation, Scan, Splitting};
use crate::ir::{Block, Node, Op};

/// Lowers a block in which every op has a kernel. `targets` says what becomes of each of its results.
pub(crate) fn lower(block: &Block, targets: &[ResultTarget]) -> Plan {
    let mut tables = Vec::new();
    let mut builder = PlanBuilder::new(&mut tables, SizeTableBuilder::default(), block, targets, &|_| false);
    lower_block(&mut builder);
    builder.finish()
}

fn lower_block(builder: &mut PlanBuilder<'_>) {
    for node in &builder.block.nodes {
        add_checks(builder, node);
        lower_node(builder, node);
    }
    gather_indexed_params(builder);
    place_results(builder);
}

fn add_checks(builder: &mut PlanBuilder<'_>, node: &Node) {
    for check in SizeCheck::all_of(builder.block, node) {
        let dims = &check.requirement.sizes;
        let compares_levels = check.requirement.relation == Relation::SameLengths;
        let sizes = dims.each_ref().map(|dim| builder.size(dim));
        let levels = dims.each_ref().map(|dim| compares_levels.then(|| builder.level(dim)));
        builder.plan.checks.push(PlannedCheck { check, sizes, levels });
    }
}

fn lower_node(builder: &mut PlanBuilder<'_>, node: &Node) {
    let block = builder.block;
    let first_result = node.results[0];
    match &node.op {
        // These leave the bytes as they are, so they need no call.
        Op::Reshape(_) | Op::Conform(_) | Op::StopGradient(_) => {
            builder.buffer_of[first_result] = builder.buffer_of[node.operands[0]];
        }
        Op::Constant(constant) => {
            let buffer = builder.add_buffer(&block.types[first_result], Storage::Constant(constant.0.clone()));
            builder.buffer_of[first_result] = Some(buffer);
        }
        _ => add_call(builder, node),
    }
}

fn add_call(builder: &mut PlanBuilder<'_>, node: &Node) {
    let block = builder.block;
    for &result in &node.results {
        builder.buffer_of[result] = Some(builder.add_buffer(&block.types[result], Storage::Unassigned));
    }
    let KernelChoice { kernel, inputs, outputs } = match &node.op {
        Op::Scan(scan) => lower_scan(builder, node, scan),
        Op::Fused(fused) => lower_region(builder, node, fused),
        _ => choose_kernel(builder, node),
    };
    let description = node.op.describe();
    let can_fail = description.failure != Failure::Never;
    let can_split = description.splitting == Splitting::Allowed;
    let cost = builder.cost(|| estimate_cost(block, node));
    let label = builder.label(node.op.name(), profile_detail(block, node), &node.origin, &charged_nodes(node));
    builder.plan.calls.push(KernelCall { kernel, inputs, outputs, cost, can_fail, can_split, label });
}

fn lower_scan(builder: &mut PlanBuilder<'_>, node: &Node, scan: &Scan) -> KernelChoice {
    let interface = BodyInterface::new(scan);
    let table = SizeTableBuilder::for_scan_body(&scan.span);
    let is_indexed = |param: usize| interface.indexed_params[param];
    let mut body_builder = PlanBuilder::new(builder.tables, table, &scan.body, &interface.targets, &is_indexed);
    lower_block(&mut body_builder);
    let body = interface.finish(body_builder);
    let kernel = scan_kernel(builder, scan, body);
    builder.with_contiguous_operands(kernel, node)
}

/// What a profile shows beside the op's name: its attributes, or the ops of a region, and the type of its result.
fn profile_detail(block: &Block, node: &Node) -> String {
    const MAX_NAMES: usize = 5;

    let ty = &block.types[node.results[0]];
    let Op::Fused(fused) = &node.op else {
        return format!("{} {ty}", node.op.def().attributes()).trim().to_owned();
    };
    let mut names = Vec::new();
    for node in &fused.body.nodes {
        if computes(node) && !names.contains(&node.op.name()) {
            names.push(node.op.name());
        }
    }
    let ellipsis = if names.len() > MAX_NAMES { " ..." } else { "" };
    names.truncate(MAX_NAMES);
    format!("{{{}{ellipsis}}} {ty}", names.join(" "))
}

/// Whether a node of a region does any work, unlike a constant or a view.
fn computes(node: &Node) -> bool {
    !matches!(node.op, Op::Fill(_) | Op::Broadcast(_) | Op::Reshape(_))
}

/// The nodes that a profile charges a call to, of which there is at least one. A matmul stands for its epilogue too,
/// which costs far less.
fn charged_nodes(node: &Node) -> Vec<&Node> {
    let Op::Fused(fused) = &node.op else { return vec![node] };
    let nodes = &fused.body.nodes;
    let candidates = if nodes[0].op.is_matmul() { &nodes[..1] } else { nodes };
    let charged: Vec<_> = candidates.iter().filter(|node| computes(node)).collect_dyn();
    if charged.is_empty() { vec![node] } else { charged }
}

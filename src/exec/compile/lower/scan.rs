//! Lowering a scan: how values cross the boundary of its body, and which of them can be written in place.

use super::builder::PlanBuilder;
use crate::erased::IteratorExt;
use crate::exec::compile::plan::{
    BufferId, Carry, InPlaceStack, Kernel, KernelCall, Plan, Port, PrefetchedStack, ResultTarget, ScanArgs, ScanParam,
    ScanResult, Storage,
};
use crate::exec::compile::sizes::SizeId;
use crate::ir::ops::{Role, Scan, Yield};
use crate::ir::{Type, Value};

/// How the body of a scan takes its parameters and gives its results.
///
/// Step inputs and stacks with one row for each sequence are read and written where they lie, through row indices.
pub(super) struct BodyInterface<'a> {
    scan: &'a Scan,
    pub(super) indexed_params: Vec<bool>,
    pub(super) targets: Vec<ResultTarget>,
}

/// The plan of a scan's body, with a port for each of its parameters and results.
pub(super) struct LoweredBody {
    plan: Plan,
    params: Vec<ScanParam>,
    results: Vec<ScanResult>,
}

impl<'a> BodyInterface<'a> {
    pub(super) fn new(scan: &'a Scan) -> Self {
        let is_dense = |value: Value| scan.body.types[value].shape().first().is_some_and(|rows| !rows.is_ragged());
        let target = |(value, how)| match how {
            Yield::Stack if is_dense(value) => ResultTarget::IndexedRows,
            Yield::Stack | Yield::Carry(_) => ResultTarget::New,
            Yield::Sum => ResultTarget::Accumulate,
        };
        Self {
            scan,
            indexed_params: scan.params().map(|(param, role)| role == Role::Step && is_dense(param)).collect_dyn(),
            targets: scan.results().map(target).collect_dyn(),
        }
    }

    /// Adds the sizes that the ports need to the body's table, and finishes its plan.
    pub(super) fn finish(&self, mut body: PlanBuilder<'_>) -> LoweredBody {
        let types = &self.scan.body.types;
        let mut params = Vec::new();
        for ((param, role), &is_indexed) in self.scan.params().zip(&self.indexed_params) {
            let is_shared = is_indexed || role == Role::Invariant;
            params.push(ScanParam {
                role,
                port: if is_shared { Port::Shared } else { copied(&mut body, &types[param]) },
            });
        }
        let mut results = Vec::new();
        for ((value, yielded_as), &target) in self.scan.results().zip(&self.targets) {
            let is_shared = target == ResultTarget::IndexedRows || self.scan.is_sum_over_all(value, yielded_as);
            let port = if is_shared { Port::Shared } else { copied(&mut body, &types[value]) };
            results.push(ScanResult { yielded_as, port });
        }
        LoweredBody { plan: body.finish(), params, results }
    }
}

fn copied(body: &mut PlanBuilder<'_>, ty: &Type) -> Port {
    let level = ty.shape().first().filter(|rows| rows.is_ragged()).map(|rows| body.level(rows));
    Port::Copied { bytes: body.bytes(ty), row_bytes: body.row_bytes(ty), level }
}

/// The kernel of a scan whose body has been lowered. `outer` builds the plan that the scan is in.
pub(super) fn scan_kernel(outer: &mut PlanBuilder<'_>, scan: &Scan, body: LoweredBody) -> Kernel {
    let LoweredBody { plan: body, params, results } = body;
    let index = outer.plan.scan_count;
    outer.plan.scan_count += 1;
    let reuse = ParamReuse::new(&body);
    let prefetching_call = body.calls.iter().position(|call| matches!(call.kernel, Kernel::Matmul(_)));
    Kernel::Scan(Box::new(ScanArgs {
        index,
        level: outer.level(&scan.span.level),
        reverse: scan.span.reverse,
        params,
        results,
        carries: reuse.carries(scan),
        in_place_stacks: reuse.in_place_stacks(),
        largest_weights: largest_weights(&body),
        prefetching_call,
        prefetched_stacks: prefetched_stacks(&body, prefetching_call.unwrap_or(0)),
        body,
    }))
}

fn largest_weights(body: &Plan) -> usize {
    let fixed = |size: SizeId| body.sizes.dims[size.0].fixed().unwrap_or(0);
    let weights = |call: &KernelCall| match &call.kernel {
        Kernel::Matmul(args) => fixed(args.depth).saturating_mul(fixed(args.cols)),
        Kernel::Scan(inner) => inner.largest_weights,
        _ => 0,
    };
    body.calls.iter().map(weights).max().unwrap_or(0)
}

/// Finds the results of a body that can take over the memory of its parameters.
struct ParamReuse<'a> {
    body: &'a Plan,
    param_buffers: Vec<Option<BufferId>>,
    /// For each buffer, the last call that reads it.
    last_readers: Vec<Option<&'a KernelCall>>,
}

impl<'a> ParamReuse<'a> {
    fn new(body: &'a Plan) -> Self {
        let mut last_readers = vec![None; body.buffers.len()];
        for call in &body.calls {
            for input in &call.inputs {
                last_readers[input.buffer.0] = Some(call);
            }
        }
        Self { body, param_buffers: body.param_buffers(), last_readers }
    }

    /// The results that the last reader of a parameter writes, and could write over that parameter.
    fn possible_overwriters(&self, param: usize) -> Vec<usize> {
        let Some(old) = self.param_buffers[param] else { return Vec::new() };
        let Some(reader) = self.last_readers[old.0] else { return Vec::new() };
        let results = reader.outputs.iter().filter_map(|output| match self.body.buffer(output.buffer).storage {
            Storage::Result(result) if reader.can_write_over(old, output.buffer) => Some(result),
            _ => None,
        });
        results.collect_dyn()
    }

    fn carries(&self, scan: &Scan) -> Vec<Carry> {
        let result_buffers = self.body.result_buffers();
        let carry = |(result, &how): (usize, &Yield)| {
            let Yield::Carry(param) = how else { return None };
            Some(Carry {
                param,
                result,
                param_buffer: self.param_buffers[param],
                result_buffer: result_buffers[result],
                is_in_place: self.possible_overwriters(param).contains(&result),
            })
        };
        scan.yields.iter().enumerate().filter_map(carry).collect_dyn()
    }

    fn in_place_stacks(&self) -> Vec<InPlaceStack> {
        let mut stacks = Vec::new();
        for (param, buffer) in self.param_buffers.iter().enumerate() {
            if buffer.is_some_and(|buffer| self.body.buffer(buffer).is_indexed) {
                let results = self.possible_overwriters(param).into_iter();
                let indexed = results.filter(|&result| self.body.targets[result] == ResultTarget::IndexedRows);
                stacks.extend(indexed.map(|result| InPlaceStack { param, result }));
            }
        }
        stacks
    }
}

/// The indexed buffers of a body, in the order in which its calls use them from the call `first` to the end of the
/// time step, and then from the start of the next.
fn prefetched_stacks(body: &Plan, first: usize) -> Vec<PrefetchedStack> {
    let mut stacks: Vec<PrefetchedStack> = Vec::new();
    let mut position_of = vec![None; body.buffers.len()];
    for index in (first..body.calls.len()).chain(0..first) {
        for access in body.calls[index].accesses().filter(|access| body.buffer(access.buffer).is_indexed) {
            // A buffer that is used both before and after the call `first` is already in cache for this step.
            let stack = PrefetchedStack { buffer: access.buffer, is_for_this_step: index >= first };
            match position_of[access.buffer.0] {
                Some(position) => stacks[position] = stack,
                None => {
                    position_of[access.buffer.0] = Some(stacks.len());
                    stacks.push(stack);
                }
            }
        }
    }
    stacks
}

//! Checks that a plan takes its parameters and gives its results in the way that its caller expects.

use super::Violation;
use crate::exec::compile::plan::{BufferId, Kernel, Plan, Port, ResultTarget, ScanArgs};
use crate::ir::ops::{Role, Yield};

/// Checks a plan that is not the body of a scan, and so has no row indices and no earlier steps.
pub(super) fn check_outermost(plan: &Plan) -> Result<(), Violation> {
    let is_for_scans = |target: &ResultTarget| matches!(target, ResultTarget::IndexedRows | ResultTarget::Accumulate);
    if let Some(result) = plan.targets.iter().position(is_for_scans) {
        return Err(format!("result {result} is stacked or summed outside a scan"));
    }
    match plan.buffers.iter().position(|buffer| buffer.is_indexed) {
        Some(buffer) => Err(format!("buffer {buffer} is indexed outside a scan")),
        None => Ok(()),
    }
}

/// Checks that each port of a scan suits the value that crosses it.
///
/// The threads of a scan each run some of its sequences. So the body may use the memory outside only for an invariant,
/// through row indices, or for a sum over all sequences, which keeps the scan on one thread.
pub(super) fn check_ports(scan: &ScanArgs) -> Result<(), Violation> {
    let body = &scan.body;
    if scan.params.len() != body.param_count || scan.results.len() != body.targets.len() {
        return Err("the ports do not match the parameters and results".to_owned());
    }
    let is_indexed = |buffer: BufferId| body.buffer(buffer).is_indexed;

    for (index, (param, buffer)) in scan.params.iter().zip(body.param_buffers()).enumerate() {
        let is_shared = matches!(param.port, Port::Shared);
        let suits_role = match param.role {
            Role::Step => true,
            Role::Invariant => is_shared,
            Role::Static | Role::Carry => !is_shared,
        };
        let must_be_indexed = param.role == Role::Step && is_shared;
        if !suits_role || buffer.is_some_and(|buffer| is_indexed(buffer) != must_be_indexed) {
            return Err(format!("parameter {index} has the wrong port for its role"));
        }
    }

    for (index, (result, buffer)) in scan.results.iter().zip(body.result_buffers()).enumerate() {
        let expected = match (result.yielded_as, result.port) {
            (Yield::Sum, _) => Some(ResultTarget::Accumulate),
            (Yield::Stack, Port::Shared) => Some(ResultTarget::IndexedRows),
            (Yield::Stack | Yield::Carry(_), Port::Copied { .. }) => Some(ResultTarget::New),
            (Yield::Carry(_), Port::Shared) => None,
        };
        let target = body.targets[index];
        if expected != Some(target) || buffer.is_some_and(is_indexed) != (target == ResultTarget::IndexedRows) {
            return Err(format!("result {index} has the wrong port for the way that it is yielded"));
        }
    }
    Ok(())
}

/// Checks that sums over steps, and no other buffers, are written by the kernel that adds to its output.
pub(super) fn check_sums(plan: &Plan) -> Result<(), Violation> {
    let mut is_sum = vec![false; plan.buffers.len()];
    for (&target, buffer) in plan.targets.iter().zip(plan.result_buffers()) {
        if let (ResultTarget::Accumulate, Some(buffer)) = (target, buffer) {
            is_sum[buffer.0] = true;
        }
    }
    for call in &plan.calls {
        let adds = matches!(call.kernel, Kernel::Accumulate { .. });
        if let Some(output) = call.outputs.iter().find(|output| is_sum[output.buffer.0] != adds) {
            let fault = if adds { "is added to, but is not a sum" } else { "is a sum, but is overwritten" };
            return Err(format!("buffer {} {fault}", output.buffer.0));
        }
    }
    Ok(())
}

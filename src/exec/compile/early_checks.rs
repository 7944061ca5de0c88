//! Checking indices early, so that state need not wait for the end of the backward pass.
//!
//! State is written after the last call that can fail. The gradient of an embedding is a `scatter_add`, which can fail
//! and comes last of all. Every optimizer update would wait for it, and keep the activations that it reads alive. But
//! the indices are known long before, and usually the forward lookup has checked them already.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::{SmallVec, smallvec};

use super::plan::{Kernel, KernelCall, Plan, ResultTarget};
use crate::ir::Op;

/// Makes each `scatter_add` of a plan that writes state a call that state need not wait for. Unless a lookup checks
/// the same indices, a call that only checks them is added.
pub(super) fn check_indices_early(plan: &mut Plan) {
    if !plan.targets.iter().any(|target| matches!(target, ResultTarget::Overwrite(_))) {
        return;
    }
    let mut checked = FxHashSet::default();
    let mut checks = Vec::new();
    for call in &mut plan.calls {
        let (Some(indices @ (_, rows)), Kernel::Generic(args)) = (call.checked_indices(), &call.kernel) else {
            continue;
        };
        let is_new = checked.insert(indices);
        if let Op::ScatterAdd(_) = args.op {
            call.can_fail = false;
            checks.extend(is_new.then(|| KernelCall {
                kernel: Kernel::CheckIndices { dtype: args.inputs[1].dtype, rows },
                inputs: smallvec![call.inputs[1]],
                outputs: SmallVec::new(),
                // This takes a few nanoseconds for each index, and the size of the indices stands in for that.
                cost: plan.buffers[call.inputs[1].buffer.0].bytes,
                can_fail: true,
                can_split: false,
                label: Arc::clone(&call.label),
            }));
        }
    }
    plan.calls.append(&mut checks);
}

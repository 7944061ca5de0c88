//! Connecting a block's parameters and results to the caller's memory. Copies are added only where a kernel cannot
//! use that memory directly.

use smallvec::smallvec;

use super::builder::PlanBuilder;
use super::cost::BYTE;
use crate::exec::compile::plan::{Access, BufferId, Kernel, KernelCall, ResultTarget, Storage};
use crate::ir::{Dim, Type};
use crate::origin::Origin;

/// Copies each indexed parameter to contiguous memory, unless all its readers can follow row indices.
pub(super) fn gather_indexed_params(builder: &mut PlanBuilder<'_>) {
    let block = builder.block;
    let can_be_indexed = can_be_indexed(builder);
    let mut copy_of = vec![None; can_be_indexed.len()];
    let mut gathers = Vec::new();
    for &param in &block.params {
        let Some(buffer) = builder.buffer_of[param] else { continue };
        if builder.plan.buffer(buffer).is_indexed && !can_be_indexed[buffer.0] {
            let copy = builder.add_buffer(&block.types[param], Storage::Unassigned);
            gathers.push(transfer(builder, Transfer::Copy, &block.types[param], buffer, copy));
            copy_of[buffer.0] = Some(copy);
        }
    }

    let redirected = |buffer: BufferId| copy_of.get(buffer.0).copied().flatten().unwrap_or(buffer);
    for input in builder.plan.calls.iter_mut().flat_map(|call| &mut call.inputs) {
        input.buffer = redirected(input.buffer);
    }
    for &result in &block.results {
        builder.buffer_of[result] = builder.buffer_of[result].map(redirected);
    }
    builder.plan.calls.splice(0..0, gathers);
}

/// Has each result computed in the caller's memory where that is possible, and otherwise copied there.
///
/// A new value of state is always copied here. The scheduler removes that copy if it can.
pub(super) fn place_results(builder: &mut PlanBuilder<'_>) {
    let block = builder.block;
    let can_be_indexed = can_be_indexed(builder);
    for (index, &result) in block.results.iter().enumerate() {
        let ty = &block.types[result];
        let target = builder.plan.targets[index];
        let is_indexed = target == ResultTarget::IndexedRows;
        let mut source = builder.buffer(result);

        let buffer = &mut builder.plan.buffers[source.0];
        let can_write_directly = target == ResultTarget::New || (is_indexed && can_be_indexed[source.0]);
        if can_write_directly && matches!(buffer.storage, Storage::Unassigned) {
            buffer.storage = Storage::Result(index);
            buffer.is_indexed = is_indexed;
            continue;
        }

        if let (ResultTarget::Overwrite(_), Storage::Param(_)) = (target, &buffer.storage) {
            // The source may be state that is overwritten too, as when two values swap, so it is saved first.
            let saved = builder.add_buffer(ty, Storage::Unassigned);
            let save = transfer(builder, Transfer::Copy, ty, source, saved);
            builder.plan.calls.push(save);
            source = saved;
        }
        let destination = builder.add_buffer(ty, Storage::Result(index));
        builder.plan.buffers[destination.0].is_indexed = is_indexed;
        let how = if target == ResultTarget::Accumulate { Transfer::Add } else { Transfer::Copy };
        let call = transfer(builder, how, ty, source, destination);
        builder.plan.calls.push(call);
    }
}

/// For each buffer, whether all its uses could reach its rows through row indices.
fn can_be_indexed(builder: &PlanBuilder<'_>) -> Vec<bool> {
    let mut can_be_indexed = vec![true; builder.plan.buffers.len()];
    for access in builder.plan.calls.iter().flat_map(KernelCall::accesses) {
        can_be_indexed[access.buffer.0] &= access.supports_indexing;
    }
    // A result may be a reshaped buffer, whose rows are then not those of the running sequences.
    for &result in &builder.block.results {
        can_be_indexed[builder.buffer(result).0] &= has_active_rows(&builder.block.types[result]);
    }
    can_be_indexed
}

/// Whether a value has exactly one row for each running sequence.
fn has_active_rows(ty: &Type) -> bool {
    ty.shape().first() == Some(&Dim::active())
}

#[derive(Clone, Copy)]
enum Transfer {
    Copy,
    Add,
}

/// A call that copies or adds a value of type `ty` from one buffer to another.
fn transfer(builder: &mut PlanBuilder<'_>, how: Transfer, ty: &Type, from: BufferId, to: BufferId) -> KernelCall {
    let row_bytes = builder.row_bytes(ty);
    let (name, kernel) = match how {
        Transfer::Copy => ("copy", Kernel::Copy { row_bytes }),
        Transfer::Add => ("accumulate", Kernel::Accumulate { dtype: ty.dtype(), row_bytes }),
    };
    let supports_indexing = has_active_rows(ty);
    let origin = builder.block.nodes.last().map_or(Origin::caller(), |node| node.origin.clone());
    KernelCall {
        kernel,
        inputs: smallvec![Access { buffer: from, supports_indexing }],
        outputs: smallvec![Access { buffer: to, supports_indexing }],
        cost: builder.cost(|| ty.count() * (2 * BYTE * ty.dtype().size())),
        can_fail: false,
        can_split: true,
        label: builder.label(name, ty.to_string(), &origin, &[]),
    }
}

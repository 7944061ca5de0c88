//! The kernels that move whole rows: copying, accumulating and scattering.

use rillgraph_kernels::{AlignedBytes, Isa, ReduceOp, indexed, reduce_into};

use super::invocation::Invocation;
use crate::exec::compile::{Storage, element_kind};
use crate::tensor::{DType, elements};

pub(super) fn copy(invocation: &Invocation<'_>, row_bytes: usize) {
    transfer(invocation, row_bytes, |from, to| to.copy_from_slice(from));
}

pub(super) fn accumulate(invocation: &Invocation<'_>, row_bytes: usize, dtype: DType, isa: Isa) {
    transfer(invocation, row_bytes, |terms, sums| reduce_into(isa, ReduceOp::Sum, element_kind(dtype), terms, sums));
}

/// Calls `apply` on corresponding byte ranges of the call's only input and output, either of which may be indexed.
fn transfer(invocation: &Invocation<'_>, row_bytes: usize, apply: impl Fn(&[u8], &mut [u8])) {
    let input = invocation.call.inputs[0];
    let source = invocation.buffer(input);
    let source_is_indexed = invocation.is_indexed(input);
    let target_is_indexed = invocation.is_indexed(invocation.call.outputs[0]);
    let apply_at = |from: usize, to: usize, len: usize| {
        // SAFETY: the memory is alive, and no call writes these bytes now, as `invocation` explains. This reads only
        // the rows that it needs, because another thread may be writing other rows of an indexed stack.
        let source = unsafe { source.slice(from..from + len).read() };
        invocation.with_output(to..to + len, |target| apply(source, target));
    };
    if !source_is_indexed && !target_is_indexed {
        let share = invocation.part.share_of(source.len(), AlignedBytes::ALIGN);
        return apply_at(share.start, share.start, share.len());
    }
    for (row, &indexed_row) in invocation.row_indices.rows().iter().enumerate() {
        let offset = |is_indexed: bool| if is_indexed { indexed_row * row_bytes } else { row * row_bytes };
        apply_at(offset(source_is_indexed), offset(target_is_indexed), row_bytes);
    }
}

/// Replaces rows of a table. The table is copied to the output first, unless the call runs in place.
pub(super) fn scatter(invocation: &Invocation<'_>, row_bytes: usize) {
    let table = invocation.buffer(invocation.call.inputs[0]);
    let output = invocation.buffer(invocation.call.outputs[0]);
    let indices = elements::<i64>(invocation.input(1));
    if let Storage::Scattered(_) = invocation.plan.buffer(invocation.call.outputs[0].buffer).storage {
        let rows = indices
            .iter()
            .filter_map(|&index| usize::try_from(index).ok())
            .filter(|&row| row < output.len() / row_bytes);
        // SAFETY: the memory is alive, and no other call uses it now, as `invocation` explains.
        unsafe { invocation.frame.undo_log.log(rows.map(|row| output.rows(row..row + 1, row_bytes))) };
    }
    invocation.with_output(0..output.len(), |target| {
        if !table.aliases(output) {
            target.copy_from_slice(invocation.input(0));
        }
        indexed::scatter(row_bytes, invocation.input(2), indices, target);
    });
}

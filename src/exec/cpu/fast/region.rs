//! Running a fused region. Threads divide its rows between them.

use std::ops::Range;

use rillgraph_kernels::View;
use smallvec::SmallVec;

use crate::exec::compile::{Access, BroadcastKind, RegionArgs, RegionOperand};
use crate::exec::cpu::invocation::Invocation;
use crate::exec::cpu::thread_state::ThreadState;

/// The width of the rows that a flat region is cut into.
const FLAT_WIDTH: usize = 128;

pub(crate) fn run(invocation: &Invocation<'_>, region: &RegionArgs, thread: &mut ThreadState) {
    let Invocation { frame, call, .. } = *invocation;
    let rows = frame[region.rows];
    if region.is_flat && !call.accesses().any(|&access| invocation.is_indexed(access)) {
        return run_flat(invocation, region, rows * frame[region.dynamic_widths[0]], thread);
    }
    let share = invocation.part.share_of(rows, 1);
    let mut widths = SmallVec::<[usize; 4]>::new();
    region.dynamic_widths.iter().for_each(|&width| widths.push(frame[width]));
    let operand =
        |index: usize| operand_rows(invocation, call.access(index), region.operands[index], rows, share.clone());
    region.program.run(thread.isa, share.len(), &widths, operand, &mut thread.region_scratch);
}

/// A range of the rows of an operand, in a region that has `total_rows` rows.
#[inline(always)]
pub(super) fn operand_rows<'a>(
    invocation: &Invocation<'a>,
    access: Access,
    operand: RegionOperand,
    total_rows: usize,
    rows: Range<usize>,
) -> View<'a> {
    let width = invocation.frame[operand.width];
    if operand.broadcast.has_rows() {
        invocation.matrix(access, operand.kind, 0, [total_rows, width]).rows(rows)
    } else {
        invocation.matrix(access, operand.kind, 0, [1, width]).broadcast_row(rows.len())
    }
}

/// Runs a region whose `count` elements are all computed alike, on rows of a width that suits the kernel. What is left
/// over makes one shorter row.
fn run_flat(invocation: &Invocation<'_>, region: &RegionArgs, count: usize, thread: &mut ThreadState) {
    let share = invocation.part.share_of(count, FLAT_WIDTH);
    let full_rows = share.len() / FLAT_WIDTH;
    let rest = share.len() % FLAT_WIDTH;
    for (offset, [rows, cols]) in [(share.start, [full_rows, FLAT_WIDTH]), (share.end - rest, [1, rest])] {
        let operand = |index: usize| {
            let RegionOperand { kind, broadcast, .. } = region.operands[index];
            let access = invocation.call.access(index);
            match broadcast {
                BroadcastKind::Scalar => invocation.matrix(access, kind, 0, [1, 1]).broadcast_row(rows),
                _ => invocation.matrix(access, kind, offset, [rows, cols]),
            }
        };
        if rows * cols > 0 {
            region.program.run(thread.isa, rows, &[cols], operand, &mut thread.region_scratch);
        }
    }
}

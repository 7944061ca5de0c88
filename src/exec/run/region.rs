//! Running a fused region.

use std::ops::Range;

use rillgraph_kernels::View;
use smallvec::SmallVec;

use super::call::{Call, Worker};
use crate::exec::plan::{Access, RegionCall, RegionOperand, Spacing};

/// The width of the rows that a region without any of its own is cut into.
const FLAT_WIDTH: usize = 128;

pub(super) fn run(call: &Call<'_>, region: &RegionCall, worker: &mut Worker) {
    let Call { frame, step, .. } = *call;
    let rows = frame[region.rows];
    let access = |index: usize| step.access(index);
    if region.is_flat && !step.inputs.iter().chain(&step.outputs).any(|&access| call.is_picked(access)) {
        return run_flat(call, region, rows * frame[region.open_widths[0]], worker);
    }
    let share = call.part.of(rows, 1);
    let mut open = SmallVec::<[usize; 4]>::new();
    region.open_widths.iter().for_each(|&width| open.push(frame[width]));
    let operand = |index: usize| operand_rows(call, access(index), region.operands[index], rows, share.clone());
    region.region.run(worker.isa, share.len(), &open, operand, &mut worker.regions);
}

/// A range of the rows of an operand of a region that has `rows` in all.
#[inline(always)]
pub(super) fn operand_rows<'a>(
    call: &Call<'a>,
    access: Access,
    RegionOperand { cell, width, spacing }: RegionOperand,
    rows: usize,
    range: Range<usize>,
) -> View<'a> {
    match spacing {
        Spacing::Full | Spacing::Column => call.matrix(access, cell, 0, [rows, call.frame[width]]).rows(range),
        Spacing::Row | Spacing::Single => {
            call.matrix(access, cell, 0, [1, call.frame[width]]).broadcast_row(range.len())
        }
    }
}

/// Runs on rows of a convenient width, and then on one shorter row.
fn run_flat(call: &Call<'_>, region: &RegionCall, count: usize, worker: &mut Worker) {
    let share = call.part.of(count, FLAT_WIDTH);
    let (whole, rest) = (share.len() / FLAT_WIDTH, share.len() % FLAT_WIDTH);
    for (skip, [rows, cols]) in [(share.start, [whole, FLAT_WIDTH]), (share.end - rest, [1, rest])] {
        let operand = |index: usize| match region.operands[index] {
            RegionOperand { cell, spacing: Spacing::Single, .. } => {
                call.matrix(call.step.access(index), cell, 0, [1, 1]).broadcast_row(rows)
            }
            RegionOperand { cell, .. } => call.matrix(call.step.access(index), cell, skip, [rows, cols]),
        };
        if rows * cols > 0 {
            region.region.run(worker.isa, rows, &[cols], operand, &mut worker.regions);
        }
    }
}

//! Running a fused region. Threads divide its rows between them, or its columns if it has few rows.

use std::ops::Range;

use rillgraph_kernels::{Isa, RowIndices, View, region};
use smallvec::SmallVec;

use crate::exec::compile::{BroadcastKind, RegionArgs, RegionOperand, RowMap};
use crate::exec::cpu::frame::Frame;
use crate::exec::cpu::invocation::Invocation;
use crate::exec::cpu::thread_state::RegionScratch;

/// The width of the rows that a flat region is cut into.
const FLAT_WIDTH: usize = 128;
/// Threads divide the columns of a pointwise region if each would otherwise get fewer rows than this.
const MIN_ROWS_PER_PART: usize = 8;

pub(crate) fn run(invocation: &Invocation<'_>, region: &RegionArgs, isa: Isa, scratch: &mut RegionScratch) {
    let Invocation { frame, call, part, .. } = *invocation;
    let rows = frame[region.rows];
    if region.is_flat && !call.accesses().any(|&access| invocation.is_indexed(access)) {
        return run_flat(invocation, region, rows * frame[region.dynamic_widths[0]], isa, scratch);
    }
    let operands = RegionOperands { invocation, region, product: None };
    if region.is_pointwise && part.count > 1 && rows < MIN_ROWS_PER_PART * part.count {
        let cols = part.share_of(frame[region.dynamic_widths[0]], FLAT_WIDTH);
        operands.run(0..rows, Some(cols), isa, scratch);
    } else {
        operands.run(part.share_of(rows, 1), None, isa, scratch);
    }
}

/// The operands of a region in one call.
#[derive(Clone, Copy)]
pub(super) struct RegionOperands<'a> {
    pub(super) invocation: &'a Invocation<'a>,
    pub(super) region: &'a RegionArgs,
    /// For an epilogue, the block of the product that is its first operand. The call has the matmul's two operands in
    /// place of that.
    pub(super) product: Option<View<'a>>,
}

impl<'a> RegionOperands<'a> {
    /// Runs the region on some rows, and if it is pointwise perhaps on only some columns.
    #[inline(always)]
    pub(super) fn run(self, rows: Range<usize>, cols: Option<Range<usize>>, isa: Isa, scratch: &mut RegionScratch) {
        if self.region.row_maps.is_empty() {
            self.run_block(rows, cols, isa, &[], &mut scratch.kernel);
        } else {
            self.run_stretched(rows, cols, isa, scratch);
        }
    }

    /// Runs a region with stretched operands, whose rows are listed for a block at a time.
    #[inline(never)]
    fn run_stretched(self, rows: Range<usize>, cols: Option<Range<usize>>, isa: Isa, scratch: &mut RegionScratch) {
        let RegionScratch { kernel, listed_rows } = scratch;
        for top in rows.clone().step_by(RegionScratch::LISTED_ROWS) {
            let block = top..rows.end.min(top + RegionScratch::LISTED_ROWS);
            listed_rows.clear();
            for row_map in &self.region.row_maps {
                list_rows(self.invocation.frame, row_map, block.clone(), listed_rows);
            }
            let product = self.product.map(|product| product.rows(block.start - rows.start..block.end - rows.start));
            Self { product, ..self }.run_block(block, cols.clone(), isa, listed_rows, kernel);
        }
    }

    #[inline(always)]
    fn run_block(
        self,
        rows: Range<usize>,
        cols: Option<Range<usize>>,
        isa: Isa,
        listed_rows: &[usize],
        scratch: &mut region::Scratch,
    ) {
        let Self { invocation: Invocation { frame, .. }, region, product } = self;
        let mut widths = SmallVec::<[usize; 4]>::new();
        match &cols {
            Some(cols) => widths.push(cols.len()),
            None => region.dynamic_widths.iter().for_each(|&width| widths.push(frame[width])),
        }
        region.program.run(
            isa,
            rows.len(),
            &widths,
            #[inline(always)]
            |index: usize| match product {
                Some(product) if index == 0 => product,
                _ => self.view(index, rows.clone(), cols.clone(), listed_rows),
            },
            scratch,
        );
    }

    /// What a block needs of the region's operand with this index. If it is stretched, the block's rows must be listed.
    #[inline(always)]
    pub(super) fn view<'b>(
        self,
        index: usize,
        rows: Range<usize>,
        cols: Option<Range<usize>>,
        listed_rows: &'b [usize],
    ) -> View<'b>
    where
        'a: 'b,
    {
        let Self { invocation, region, product } = self;
        let frame = invocation.frame;
        let RegionOperand { kind, width, broadcast } = region.operands[index];
        let access = invocation.call.access(index + usize::from(product.is_some()));
        let mut row_indices = RowIndices::default();
        let stored_rows = match broadcast {
            BroadcastKind::Full | BroadcastKind::Column => frame[region.rows],
            BroadcastKind::Row | BroadcastKind::Scalar => 1,
            BroadcastKind::Stretched { row_map, .. } => {
                row_indices = RowIndices::new(&listed_rows[row_map * rows.len()..][..rows.len()]);
                row_indices.bound()
            }
        };
        let stored = invocation.matrix(access, kind, 0, [stored_rows, frame[width]]);
        let view = match broadcast {
            BroadcastKind::Full | BroadcastKind::Column => stored.rows(rows),
            BroadcastKind::Row | BroadcastKind::Scalar => stored.broadcast_row(rows.len()),
            BroadcastKind::Stretched { .. } => stored.index_rows(row_indices),
        };
        cols.filter(|_| broadcast.has_columns()).map_or(view, |cols| view.cols(cols))
    }
}

/// Appends the row of a stretched operand that each of these rows of the region has.
fn list_rows(frame: &Frame, RowMap { sizes, own_sizes }: &RowMap, rows: Range<usize>, listed: &mut Vec<usize>) {
    let last = sizes.len() - 1;
    let (len, advances) = (frame[sizes[last]], frame[own_sizes[last]] > 1);
    let mut row = rows.start;
    while row < rows.end {
        let (mut rest, mut own_row, mut stride) = (row, 0, 1);
        for (&size, &own_size) in sizes.iter().zip(own_sizes).rev() {
            own_row += if frame[own_size] > 1 { rest % frame[size] * stride } else { 0 };
            stride *= frame[own_size];
            rest /= frame[size];
        }
        let run = (len - row % len).min(rows.end - row);
        listed.extend((0..run).map(|step| own_row + if advances { step } else { 0 }));
        row += run;
    }
}

/// Runs a region whose `count` elements are all computed alike, on rows of a width that suits the kernel. What is left
/// over makes one shorter row.
fn run_flat(invocation: &Invocation<'_>, region: &RegionArgs, count: usize, isa: Isa, scratch: &mut RegionScratch) {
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
            region.program.run(isa, rows, &[cols], operand, &mut scratch.kernel);
        }
    }
}

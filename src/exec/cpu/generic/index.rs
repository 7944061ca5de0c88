//! Ops that take integer indices.

use std::ops::Range;

use rillgraph_kernels::indexed::{Sums, gather};
use smallvec::SmallVec;

use super::kernel::{Chunk, GenericKernel, Input, Operands, Output, Shape};
use crate::error::Result;
use crate::exec::compile::element_kind;
use crate::exec::cpu::invocation::Invocation;
use crate::exec::cpu::part::cut_at_multiples;
use crate::ir::ops::{Gather, GatherAlong, OneHot, ScatterAdd, checked_index};
use crate::tensor::{DType, convert, elements};

/// Calls `visit` with consecutive blocks of a range of indices as `i64`, each with its offset in the range.
pub(super) fn for_each_block(indices: &Input<'_>, range: Range<usize>, mut visit: impl FnMut(usize, &[i64])) {
    const BLOCK: usize = 512;

    if indices.dtype == DType::I64 {
        return visit(0, elements(indices.slice(range)));
    }
    let converted = &mut [0i64; BLOCK];
    for first in range.clone().step_by(BLOCK) {
        let converted = &mut converted[..BLOCK.min(range.end - first)];
        let given = indices.slice(first..first + converted.len());
        convert(indices.dtype, given, DType::I64, bytemuck::cast_slice_mut(converted));
        visit(first - range.start, converted);
    }
}

/// Fails at the first index that is not below `limit`.
pub(super) fn check_indices(indices: &Input<'_>, limit: usize) -> Result<()> {
    let mut greatest = 0;
    for_each_block(indices, 0..indices.len(), |_, block| {
        greatest = block.iter().fold(greatest, |greatest, &index| greatest.max(index as u64));
    });
    if greatest < limit as u64 {
        return Ok(());
    }
    (0..indices.len()).try_for_each(|position| checked_index(indices.get(position), limit).map(drop))
}

/// Checks the indices that are the only input of a call.
pub(crate) fn check_indices_of(invocation: &Invocation<'_>, dtype: DType, limit: usize) -> Result<()> {
    check_indices(&Input { dtype, shape: Shape::new(), bytes: invocation.input(0) }, limit)
}

impl GenericKernel for Gather {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        GatherAlong::axis(0).run(operands, out)
    }

    fn row_axes(&self, operands: &Operands<'_>, _: &[usize]) -> usize {
        operands.rank(1)
    }
}

impl GenericKernel for GatherAlong {
    /// Each row of the output is one item of the table. A *line* is the items that the last indices select.
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let table = operands.input(0);
        let all_indices: SmallVec<[_; 2]> = (1..operands.input_count()).map(|index| operands.input(index)).collect();
        let check_all = || match self.is_checked {
            true => self.axes.iter().zip(&all_indices).try_for_each(|(&axis, it)| check_indices(it, table.shape[axis])),
            false => Ok(()),
        };
        if out.shape.contains(&0) {
            return check_all();
        }
        let (&axis, indices) = (&self.axes[self.axes.len() - 1], &all_indices[self.axes.len() - 1]);
        let (len, count) = (table.shape[axis], indices.len());
        let item_bytes = out.width * out.dtype.size();
        // The line of the table that a line of the result comes from, if its earlier indices are in range.
        let source_line = |mut line: usize| {
            if self.axes.len() == 1 {
                return Some(line);
            }
            let (mut source, mut stride) = (0, 1);
            for earlier in (0..axis).rev() {
                let mut index = line % out.shape[earlier];
                if let Some(gathered) = self.axes.iter().position(|&axis| axis == earlier) {
                    index = usize::try_from(elements::<i64>(all_indices[gathered].bytes)[index]).ok()?;
                }
                source += (index < table.shape[earlier]).then_some(index)? * stride;
                stride *= table.shape[earlier];
                line /= out.shape[earlier];
            }
            Some(source)
        };
        let may_have_runs = out.rows.len() > 4 * count && item_bytes < MIN_RUN_BYTES;
        let runs = if may_have_runs { runs_of(indices, len, count * item_bytes / MIN_RUN_BYTES) } else { None };

        let mut has_all = true;
        let mut rest = out.bytes;
        let mut previous: (Option<usize>, &[u8]) = (None, &[]);
        for (line, own) in cut_at_multiples(out.rows, count) {
            let target = rest.split_off_mut(..own.len() * item_bytes).expect("the lines fill the output");
            let source_line = source_line(line);
            let source =
                source_line.map_or(&[][..], |line| &table.bytes[line * len * item_bytes..][..len * item_bytes]);
            match &runs {
                _ if source_line == previous.0 && own.len() == count && previous.1.len() == target.len() => {
                    target.copy_from_slice(previous.1);
                }
                Some(runs) if own.len() == count => has_all &= copy_runs(runs, item_bytes, source, target),
                _ => for_each_block(indices, own, |offset, block| {
                    has_all &= gather(item_bytes, source, block, &mut target[offset * item_bytes..]);
                }),
            }
            previous = (source_line, target);
        }
        if has_all { Ok(()) } else { check_all() }
    }

    fn row_axes(&self, operands: &Operands<'_>, _: &[usize]) -> usize {
        self.axes[self.axes.len() - 1] + operands.rank(self.axes.len())
    }
}

/// Runs of items are copied whole if they have at least this many bytes on average.
const MIN_RUN_BYTES: usize = 64;

/// Consecutive indices, which are all in range or all outside it.
struct Run {
    /// The first index, if it is in range.
    first: Option<usize>,
    len: usize,
}

/// The runs of the indices, if there are at most `max_runs`, as in a pad or a roll.
fn runs_of(indices: &Input<'_>, limit: usize, max_runs: usize) -> Option<Vec<Run>> {
    let indices: &[i64] = (indices.dtype == DType::I64).then(|| elements(indices.bytes))?;
    let valid = move |index: i64| usize::try_from(index).ok().filter(|&index| index < limit);
    let runs = indices.chunk_by(move |&a, &b| valid(a).map(|a| a + 1) == valid(b));
    let run = |indices: &[i64]| Run { first: valid(indices[0]), len: indices.len() };
    (runs.clone().count() <= max_runs).then(|| runs.map(run).collect())
}

/// Fills `target` with the runs of `source`, or zeros where there are none. Returns whether all were found.
fn copy_runs(runs: &[Run], item_bytes: usize, source: &[u8], mut target: &mut [u8]) -> bool {
    let mut has_all = true;
    for &Run { first, len } in runs {
        let own = target.split_off_mut(..len * item_bytes).expect("the runs fill the line");
        match first.and_then(|first| source.get(first * item_bytes..(first + len) * item_bytes)) {
            Some(items) => own.copy_from_slice(items),
            None => {
                own.fill(0);
                has_all = false;
            }
        }
    }
    has_all
}

impl GenericKernel for ScatterAdd {
    /// Every part reads all indices, and adds the terms that fall in its own rows.
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let [terms, indices] = [0, 1].map(|index| operands.input(index));
        let Output { dtype, shape, rows, width, bytes } = out;
        check_indices(&indices, shape[0])?;
        if !bytes.is_empty() {
            bytes.fill(0);
            let mut sums = Sums { kind: element_kind(dtype), width, first: rows.start as i64, bytes };
            for_each_block(&indices, 0..indices.len(), |offset, block| {
                sums.add(operands.isa, terms.slice(offset * width..terms.len()), block);
            });
        }
        Ok(())
    }
}

impl GenericKernel for OneHot {
    fn run(&self, operands: &Operands<'_>, mut out: Output<'_>) -> Result<()> {
        let indices = operands.input(0);
        let classes = operands.size(0);
        if classes == 0 {
            return check_indices(&indices, classes);
        }
        out.bytes.fill(0);
        for Chunk { index, range, bytes: flags } in out.chunks(classes) {
            let class = checked_index(indices.get(index), classes)?;
            if range.contains(&class) {
                flags[class - range.start] = 1;
            }
        }
        Ok(())
    }
}

//! Which sequences of a scan are running at one time step, and where their rows are.
//!
//! The sequences are sorted longest first, so those that are still running are always a prefix. A sequence's place in
//! that order is its *sorted position*, and is its row in the values of the body.

use std::cmp::Reverse;
use std::ops::Range;

use rillgraph_kernels::matmul::PrefetchQueue;

use super::frame::{Frame, SizeSource};
use super::generic::sequence_of_row;
use super::invocation::Invocation;
use super::part::Part;
use super::raw_buffer::RawBuffer;
use crate::error::{Error, ErrorKind};
use crate::exec::compile::{Level, Port, PrefetchedStack, ScanArgs};
use crate::ir::ops::Role;

/// What a time step costs beyond its rows, counted in rows. This is mostly reading the weights once more.
const STEP_OVERHEAD: usize = 3;

/// The position of a scan in the sequences that one thread has taken.
pub(super) struct Cursor {
    /// The index in the batch of each sequence, by sorted position.
    sequences: Vec<usize>,
    /// For each running sequence, the entry of the scan's level that it is at. These are the row indices of the stacks.
    pub(super) row_indices: Vec<usize>,
    /// For each level of the body, and for each running sequence, its range of that level's entries outside the scan.
    outer_ranges: Vec<Vec<Range<usize>>>,
}

/// Whether the cursor is at a time step, or before or after all of them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ScanProgress {
    AtStep,
    /// The levels of step inputs are then empty.
    OutsideSteps,
}

/// Which way rows are copied.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    IntoBody,
    OutOfBody,
}

/// A value outside a scan, and the body's copy of its rows for the running sequences.
#[derive(Clone, Copy)]
pub(super) struct CopiedValue {
    pub(super) port: Port,
    pub(super) outside: RawBuffer,
    pub(super) inside: RawBuffer,
}

impl Cursor {
    pub(super) fn new(scan: &ScanArgs) -> Self {
        let outer_ranges = vec![Vec::new(); scan.body.sizes.levels.len()];
        Self { sequences: Vec::new(), row_indices: Vec::new(), outer_ranges }
    }

    /// The number of running sequences.
    pub(super) fn active(&self) -> usize {
        self.row_indices.len()
    }

    /// Takes all the sequences of a level, which has these offsets.
    pub(super) fn take_all(&mut self, offsets: &[usize]) {
        self.sequences.clear();
        self.sequences.extend(0..offsets.len() - 1);
        self.sequences.sort_unstable_by_key(|&sequence| (Reverse(offsets[sequence + 1] - offsets[sequence]), sequence));
        self.activate_all();
    }

    /// Keeps only one part's sequences. They have similar lengths, so that each time step has many rows.
    pub(super) fn keep_part(&mut self, offsets: &[usize], part: Part) {
        let all = &mut self.sequences;
        let positions = balanced_share(all.len(), |position| offsets[all[position] + 1] - offsets[all[position]], part);
        all.truncate(positions.end);
        all.drain(..positions.start);
        self.activate_all();
    }

    /// Counts all sequences as running, at no time step in particular.
    pub(super) fn activate_all(&mut self) {
        self.row_indices.resize(self.sequences.len(), 0);
    }

    /// Moves to a time step, which drops the sequences that are too short for it.
    pub(super) fn move_to(&mut self, offsets: &[usize], time: usize, reverse: bool) {
        let rows = self.sequences.iter().map_while(|&sequence| {
            let rows = offsets[sequence]..offsets[sequence + 1];
            (rows.start + time < rows.end).then(|| if reverse { rows.end - 1 - time } else { rows.start + time })
        });
        self.row_indices.clear();
        self.row_indices.extend(rows);
    }

    /// Gives the body's frame the levels and sizes of the running sequences. `outer` is the frame that the scan is in.
    pub(super) fn evaluate_frame(&mut self, scan: &ScanArgs, outer: &Frame, frame: &mut Frame, progress: ScanProgress) {
        for (index, level) in scan.body.sizes.levels.iter().enumerate() {
            let &Level::Inner { outer: outer_level, parent, role } = level else {
                unreachable!("the body of a scan has only inner levels")
            };
            let outer_offsets = &outer[outer_level];
            let (of_earlier_levels, of_this_level) = self.outer_ranges.split_at_mut(index);
            let ranges = &mut of_this_level[0];
            let offsets = &mut frame.levels[index];
            ranges.clear();
            offsets.clear();
            offsets.push(0);
            for (position, (&row, &sequence)) in self.row_indices.iter().zip(&self.sequences).enumerate() {
                // The entries of the parent level that this sequence has now.
                let parents = match (parent, role) {
                    (_, Role::Step) if progress == ScanProgress::OutsideSteps => break,
                    (Some(parent), _) => of_earlier_levels[parent.0][position].clone(),
                    (None, Role::Step) => row..row + 1,
                    (None, _) => sequence..sequence + 1,
                };
                let first = outer_offsets[parents.start];
                let base = offsets[offsets.len() - 1];
                ranges.push(first..outer_offsets[parents.end]);
                offsets
                    .extend(outer_offsets[parents.start + 1..=parents.end].iter().map(|offset| base + offset - first));
            }
        }
        frame.evaluate_sizes(&scan.body, SizeSource::Scan { outer, active: self.active() });
    }

    /// Copies the rows of the sequences with these sorted positions into or out of the body, unless the port is shared.
    /// If the value is ragged, the sorted positions must start at 0.
    pub(super) fn copy_rows(&self, frame: &Frame, value: CopiedValue, positions: Range<usize>, direction: Direction) {
        let Port::Copied { row_bytes, level, .. } = value.port else { return };
        let row_bytes = frame[row_bytes];
        let mut next_inside = positions.start;
        for position in positions {
            let rows = match level {
                Some(level) => self.outer_ranges[level.0][position].clone(),
                None => self.sequences[position]..self.sequences[position] + 1,
            };
            let inside = value.inside.rows(next_inside..next_inside + rows.len(), row_bytes);
            next_inside += rows.len();
            let outside = value.outside.rows(rows, row_bytes);
            let (from, to) = if direction == Direction::IntoBody { (outside, inside) } else { (inside, outside) };
            // SAFETY: the memory inside belongs to this thread. Outside, nothing writes an input that is copied, and
            // each row of an output belongs to one sequence, and so to one thread.
            unsafe { to.write().copy_from_slice(from.read()) };
        }
    }

    /// Queues the rows of the stacks that the rest of this time step uses, and then those for the start of the next.
    /// The hardware cannot predict them, because they are scattered.
    pub(super) fn queue_prefetches(&self, scan: &ScanArgs, frame: &Frame, queue: &mut PrefetchQueue) {
        /// Keeps the search for aliases from being quadratic in a body with very many stacks.
        const MAX_COMPARED: usize = 32;

        queue.clear();
        for (index, &PrefetchedStack { buffer, is_for_this_step }) in scan.prefetched_stacks.iter().enumerate() {
            let stack = frame.buffer(buffer);
            // A stack that is written over another has the same rows, which have been queued already.
            let mut earlier = scan.prefetched_stacks[..index].iter().take(MAX_COMPARED);
            if earlier.any(|other| frame.buffer(other.buffer).aliases(stack)) {
                continue;
            }
            let row_bytes = frame[scan.body.buffer(buffer).bytes] / self.active();
            let shift = match (is_for_this_step, scan.reverse) {
                (true, _) => 0,
                (false, true) => -1,
                (false, false) => 1,
            };
            for row in &self.row_indices {
                queue.push_bytes(stack.address(row.wrapping_add_signed(shift).wrapping_mul(row_bytes)), row_bytes);
            }
        }
    }

    /// If the error is a NaN, adds the sequence and the time step that have it. The error then carries the sorted
    /// position of the enclosing scan's sequence, so that that scan can do the same.
    pub(super) fn locate_nan(&self, invocation: &Invocation<'_>, scan: &ScanArgs, time: usize, error: Error) -> Error {
        if error.kind() != ErrorKind::Nan {
            return error;
        }
        let Some(position) = error.item() else { return error.note(format!("in a loop, after {time} steps")) };
        let mut sequence = self.sequences[position];
        let mut level = scan.level;
        let step = self.row_indices[position] - invocation.frame[level][sequence];
        let error = error.note(format!("in step {step} of sequence {sequence}"));
        while let Level::Inner { parent: Some(parent), .. } = invocation.plan.sizes.levels[level.0] {
            sequence = sequence_of_row(&invocation.frame[parent], sequence);
            level = parent;
        }
        error.with_item(Some(sequence))
    }
}

/// The sorted positions that a part takes of `count` sequences, whose lengths descend.
///
/// A sequence costs its rows. Each time step also has a fixed overhead, which is charged to the shortest sequence that
/// is still running in it. That accounts for an earlier part running for more time steps than a later one.
fn balanced_share(count: usize, length: impl Fn(usize) -> usize, part: Part) -> Range<usize> {
    let cost = |position: usize| {
        let next = length((position + 1).min(count - 1));
        (length(position) + STEP_OVERHEAD * (length(position) - next)) as f64
    };
    let total: f64 = (0..count).map(cost).sum();
    let boundary = |fraction: f64| {
        let mut spent = 0.0;
        let is_before = |&position: &usize| {
            spent += cost(position);
            spent - cost(position) / 2.0 < fraction * total
        };
        if fraction == 1.0 { count } else { (0..count).take_while(is_before).count() }
    };
    boundary(part.start)..boundary(part.end)
}

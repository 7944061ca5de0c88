//! Where the sequences of a scan are at one step, and moving their rows in and out.

use std::cmp::Reverse;
use std::ops::Range;

use rillgraph_kernels::matmul::PrefetchQueue;

use super::call::{Call, Part};
use super::frame::{Frame, Surroundings};
use super::memory::Bytes;
use crate::error::{Error, ErrorKind};
use crate::exec::plan::{Level, Loop, Port};
use crate::ir::ops::Role;

/// What a step costs beyond its rows, in rows: mostly reading the weights once more.
const STEP_OVERHEAD: usize = 3;

/// Which sequences are running, and where they are.
#[derive(Default)]
pub(super) struct Cursor {
    /// This part's sequences, longest first.
    sequences: Vec<usize>,
    /// For each running sequence, its current entry in the loop's level.
    pub(super) items: Vec<usize>,
    /// For each level of the body and each running sequence, its entries of that level outside.
    entries: Vec<Vec<Range<usize>>>,
}

impl Cursor {
    pub(super) fn new(scan: &Loop) -> Self {
        Self { entries: vec![Vec::new(); scan.body.sizes.levels.len()], ..Self::default() }
    }

    /// Takes all sequences.
    pub(super) fn sort(&mut self, offsets: &[usize]) {
        self.sequences.clear();
        self.sequences.extend(0..offsets.len() - 1);
        self.sequences.sort_unstable_by_key(|&sequence| (Reverse(offsets[sequence + 1] - offsets[sequence]), sequence));
        self.rewind();
    }

    /// Keeps a part's sequences: a run of similar lengths, so that its steps have many rows.
    pub(super) fn narrow(&mut self, offsets: &[usize], part: Part) {
        let all = &mut self.sequences;
        let share = balanced_run(all.len(), |rank| offsets[all[rank] + 1] - offsets[all[rank]], part);
        all.truncate(share.end);
        all.drain(..share.start);
        self.rewind();
    }

    /// Counts all sequences as running, at no step in particular.
    pub(super) fn rewind(&mut self) {
        self.items.resize(self.sequences.len(), 0);
    }

    pub(super) fn move_to(&mut self, offsets: &[usize], time: usize, reverse: bool) {
        let items = self.sequences.iter().map_while(|&sequence| {
            let (start, end) = (offsets[sequence], offsets[sequence + 1]);
            (start + time < end).then(|| if reverse { end - 1 - time } else { start + time })
        });
        self.items.clear();
        self.items.extend(items);
    }

    /// Says at which step a NaN came up, and passes on which running sequence of an outer loop has it.
    pub(super) fn locate(&self, call: &Call<'_>, scan: &Loop, time: usize, error: Error) -> Error {
        if error.kind() != ErrorKind::Nan {
            return error;
        }
        let Some(rank) = error.item() else { return error.note(format!("in a loop, after {time} steps")) };
        let (mut sequence, mut level) = (self.sequences[rank], scan.level);
        let error =
            error.note(format!("in step {} of sequence {sequence}", self.items[rank] - call.frame[level][sequence]));
        while let Level::Inner { parent: Some(parent), .. } = call.plan.sizes.levels[level.0] {
            (sequence, level) = (super::plain::owner(&call.frame[parent], sequence), parent);
        }
        error.with_item(Some(sequence))
    }

    /// Gives the body's frame its levels and sizes. Those of steps are empty unless `at_step`.
    pub(super) fn measure(&mut self, scan: &Loop, outer: &Frame, frame: &mut Frame, at_step: bool) {
        for (index, level) in scan.body.sizes.levels.iter().enumerate() {
            let &Level::Inner { outer: source, parent, role } = level else { unreachable!("a loop is not fed") };
            let (above, own) = self.entries.split_at_mut(index);
            let (source, entries, offsets) = (&outer[source], &mut own[0], &mut frame.levels[index]);
            entries.clear();
            offsets.clear();
            offsets.push(0);
            for (rank, (&item, &sequence)) in self.items.iter().zip(&self.sequences).enumerate() {
                let groups = match (parent, role) {
                    (_, Role::Step) if !at_step => break,
                    (Some(parent), _) => above[parent.0][rank].clone(),
                    (None, Role::Step) => item..item + 1,
                    (None, _) => sequence..sequence + 1,
                };
                let (first, base) = (source[groups.start], offsets[offsets.len() - 1]);
                entries.push(first..source[groups.end]);
                offsets.extend(source[groups.start + 1..=groups.end].iter().map(|offset| base + offset - first));
            }
        }
        frame.evaluate(&scan.body, Surroundings::Loop { outer, active: self.items.len() });
    }

    /// Queues the rows of stacks that the rest of this step uses, and the start of the next.
    pub(super) fn fetch_ahead(&self, scan: &Loop, frame: &Frame, ahead: &mut PrefetchQueue) {
        const MOST_COMPARED: usize = 32;

        ahead.clear();
        for (index, &(stack, in_this_step)) in scan.stacks.iter().enumerate() {
            // A stack that is written over another has the same rows.
            let start = frame.place(stack).address(0);
            if scan.stacks[..index].iter().take(MOST_COMPARED).any(|earlier| frame.place(earlier.0).address(0) == start)
            {
                continue;
            }
            let row_bytes = frame[scan.body.buffers[stack.0].bytes] / self.items.len();
            let shift = if in_this_step {
                0
            } else if scan.reverse {
                -1
            } else {
                1
            };
            for item in &self.items {
                ahead.push_bytes(
                    frame.place(stack).address(item.wrapping_add_signed(shift).wrapping_mul(row_bytes)),
                    row_bytes,
                );
            }
        }
    }

    /// Copies the rows of the running sequences from `ranks.start` on, which must be 0 if they are
    /// ragged, between a value outside and its held copy.
    pub(super) fn exchange(
        &self,
        frame: &Frame,
        port: Port,
        ranks: Range<usize>,
        [outside, held]: [Bytes; 2],
        way: Way,
    ) {
        let Port::Held { row_bytes, level, .. } = port else { return };
        let (row_bytes, mut next) = (frame[row_bytes], ranks.start);
        for rank in ranks {
            let dense = || self.sequences[rank]..self.sequences[rank] + 1;
            let rows = level.map_or_else(dense, |level| self.entries[level.0][rank].clone());
            let (held, outside) =
                (held.rows(next..next + rows.len(), row_bytes), outside.rows(rows.clone(), row_bytes));
            let (from, to) = if way == Way::In { (outside, held) } else { (held, outside) };
            // SAFETY: held memory is this part's own. Outside, nothing writes the inputs that are
            // held, and the rows of its outputs belong to one sequence each.
            unsafe { to.write().copy_from_slice(from.read()) };
            next += rows.len();
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    In,
    Out,
}

/// A part's share of `count` sequences of descending lengths.
///
/// A sequence costs its rows, and the steps that the next shorter one lacks. Those are what makes
/// an earlier part run for more steps than a later one.
fn balanced_run(count: usize, length: impl Fn(usize) -> usize, part: Part) -> Range<usize> {
    let cost = |rank: usize| {
        let next = length((rank + 1).min(count - 1));
        (length(rank) + STEP_OVERHEAD * (length(rank) - next)) as f64
    };
    let total: f64 = (0..count).map(cost).sum();
    let edge = |bound: f64| {
        let mut spent = 0.0;
        let before = |&rank: &usize| {
            spent += cost(rank);
            spent - cost(rank) / 2.0 < bound * total
        };
        if bound == 1.0 { count } else { (0..count).take_while(before).count() }
    };
    edge(part.bounds[0])..edge(part.bounds[1])
}

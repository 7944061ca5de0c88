//! Indexing within each member of a batch, and its adjoint.

use std::ops::Range;

use super::arithmetic::add_to;
use super::kernel::{GenericKernel, Input, LevelOffsets, Operands, Output, element_count};
use crate::error::Result;
use crate::ir::ops::{Spread, Take, checked_index};
use crate::tensor::{Scalar, elements};

/// The rows that belong to one member of the batch.
struct Member {
    /// In the value that is indexed: the operand of a `Take`, or the result of a `Spread`.
    source_rows: Range<usize>,
    position_rows: Range<usize>,
}

/// The members of the batch, or none if there are no positions at all.
fn members<'a>(operands: &Operands<'a>, positions: &Input<'_>) -> impl Iterator<Item = Member> + use<'a> {
    let [source_levels, position_levels] = [0, 1].map(|side| operands.levels(side).unwrap_or_default());
    let count = position_levels.first().map_or(positions.shape[0], |offsets| offsets.len() - 1);
    let rows = |member: usize, levels: &LevelOffsets<'_>| {
        levels.iter().fold(member..member + 1, |range, offsets| offsets[range.start]..offsets[range.end])
    };
    (0..if positions.bytes.is_empty() { 0 } else { count }).map(move |member| Member {
        source_rows: rows(member, &source_levels),
        position_rows: rows(member, &position_levels),
    })
}

/// How the value that is indexed divides into items.
struct Items {
    per_row: usize,
    /// The number of elements in an item.
    width: usize,
}

impl Items {
    fn new(take: Take, source_shape: &[usize]) -> Self {
        let (leading, item) = source_shape.split_at(take.leading_axes());
        Self { per_row: element_count(&leading[1..]), width: element_count(item) }
    }
}

impl GenericKernel for Take {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let [source, positions] = [0, 1].map(|index| operands.input(index));
        let items = Items::new(*self, &source.shape);
        let item_bytes = items.width * out.dtype.size();
        let positions_per_row = element_count(&positions.shape[1..]);
        let all_positions = elements::<i64>(positions.bytes);
        for Member { source_rows, position_rows } in members(operands, &positions) {
            let first_item = source_rows.start * items.per_row;
            let item_count = source_rows.len() * items.per_row;
            let rows = position_rows.start.max(out.rows.start)..position_rows.end.min(out.rows.end);
            let own = all_positions.iter().enumerate().take(rows.end * positions_per_row);
            for (at, &position) in own.skip(rows.start * positions_per_row) {
                let target = &mut out.bytes[(at - out.rows.start * positions_per_row) * item_bytes..][..item_bytes];
                match usize::try_from(position).ok().filter(|&index| index < item_count) {
                    Some(index) => {
                        target.copy_from_slice(&source.bytes[(first_item + index) * item_bytes..][..item_bytes])
                    }
                    None if self.is_checked => {
                        return checked_index(Scalar::Int(position.into()), item_count).map(drop);
                    }
                    None => target.fill(0),
                }
            }
        }
        Ok(())
    }
}

impl GenericKernel for Spread {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let [terms, positions] = [0, 1].map(|index| operands.input(index));
        let items = Items::new(self.adjoint(), &out.shape);
        let own_items = out.rows.start * items.per_row..out.rows.end * items.per_row;
        let positions_per_row = element_count(&positions.shape[1..]);
        let all_positions = elements::<i64>(positions.bytes);
        out.bytes.fill(0);
        for Member { source_rows, position_rows } in members(operands, &positions) {
            if source_rows.start >= out.rows.end || source_rows.end <= out.rows.start {
                continue;
            }
            let own = all_positions.iter().enumerate().take(position_rows.end * positions_per_row);
            for (at, &position) in own.skip(position_rows.start * positions_per_row) {
                let index = usize::try_from(position).ok().filter(|&index| index < source_rows.len() * items.per_row);
                let item = index.map(|index| source_rows.start * items.per_row + index);
                if let Some(item) = item.filter(|item| own_items.contains(item)) {
                    let terms = terms.slice(at * items.width..(at + 1) * items.width);
                    let sums = &mut out.bytes[(item - own_items.start) * terms.len()..][..terms.len()];
                    add_to(operands.isa, out.dtype, terms, sums);
                }
            }
        }
        Ok(())
    }
}

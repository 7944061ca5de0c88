//! Indexing within each member of a batch, and its adjoint.

use std::ops::Range;

use rillgraph_kernels::indexed::{Sums, gather};

use super::kernel::{GenericKernel, Input, LevelOffsets, Operands, Output, element_count};
use crate::error::Result;
use crate::exec::compile::element_kind;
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
        for Member { source_rows, position_rows } in members(operands, &positions) {
            let rows = position_rows.start.max(out.rows.start)..position_rows.end.min(out.rows.end);
            if rows.is_empty() {
                continue;
            }
            let own = elements::<i64>(positions.slice(rows.start * positions_per_row..rows.end * positions_per_row));
            let [first_item, item_count] = [source_rows.start, source_rows.len()].map(|rows| rows * items.per_row);
            let source = &source.bytes[first_item * item_bytes..][..item_count * item_bytes];
            let target = &mut out.bytes[(rows.start - out.rows.start) * positions_per_row * item_bytes..];
            let has_all = item_bytes > 0 && gather(item_bytes, source, own, target);
            if !has_all && self.is_checked {
                own.iter()
                    .try_for_each(|&position| checked_index(Scalar::Int(position.into()), item_count).map(drop))?;
            }
        }
        Ok(())
    }
}

impl GenericKernel for Spread {
    fn run(&self, operands: &Operands<'_>, out: Output<'_>) -> Result<()> {
        let [terms, positions] = [0, 1].map(|index| operands.input(index));
        let Items { per_row, width } = Items::new(self.adjoint(), &out.shape);
        let row_bytes = out.width * out.dtype.size();
        let positions_per_row = element_count(&positions.shape[1..]);
        out.bytes.fill(0);
        for Member { source_rows, position_rows } in members(operands, &positions) {
            let rows = source_rows.start.max(out.rows.start)..source_rows.end.min(out.rows.end);
            if rows.is_empty() {
                continue;
            }
            let bytes = &mut out.bytes[(rows.start - out.rows.start) * row_bytes..][..rows.len() * row_bytes];
            let first = ((rows.start - source_rows.start) * per_row) as i64;
            let own = position_rows.start * positions_per_row..position_rows.end * positions_per_row;
            let terms = terms.slice(own.start * width..own.end * width);
            Sums { kind: element_kind(out.dtype), width, first, bytes }.add(
                operands.isa,
                terms,
                elements(positions.slice(own)),
            );
        }
        Ok(())
    }
}

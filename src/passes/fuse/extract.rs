//! Turning groups of nodes into fused ops.

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use super::group::{Grouping, Placement};
use crate::erased::{IteratorExt, SliceExt};
use crate::ir::ops::{Fused, Reading, has_fast_kernels};
use crate::ir::{Block, Dim, Node, Op, PerValue, Value, Values};

/// Who reads a value.
#[derive(Clone, Copy, PartialEq)]
enum Readers {
    None,
    /// Only the group with this number, and row by row.
    Group(usize),
    Several,
}

/// The nodes of the block once each group is a region, in an order that is valid.
pub(super) fn nodes(grouping: &Grouping<'_>) -> Vec<Node> {
    let block = grouping.block;
    let mut readers = block.table(Readers::None);
    let mut groups = IndexMap::<usize, Vec<usize>>::new();
    for index in (0..block.nodes.len()).filter(|&index| grouping.placements[index] != Placement::Copied) {
        let number = grouping.group_of[index];
        groups.entry(number).or_default().push(index);
        for edge in &grouping.edges[index] {
            let alone = [Readers::None, Readers::Group(number)].contains(&readers[edge.value]);
            let by_row = edge.reading == Reading::ByRow;
            readers[edge.value] = if alone && by_row { Readers::Group(number) } else { Readers::Several };
        }
    }
    block.results.iter().for_each(|&result| readers[result] = Readers::Several);
    let mut groups: Vec<_> = groups.into_iter().collect_dyn();
    groups.sort_dyn_by_key(|(_, members)| grouping.levels[members[0]]);

    // An epilogue takes its matmul from an earlier level, so regions are made last to first.
    let mut absorbed = vec![false; block.nodes.len()];
    let mut nodes = Vec::new();
    for &(number, ref members) in groups.iter().rev() {
        match (&grouping.forms[members[0]], grouping.placements[members[0]]) {
            (Some(form), Placement::Member) => {
                let group = Group { grouping, readers: &readers, number, members, rows: &form.rows };
                let mut region = group.extract(None);
                if let Some(matmul) = group.matmul_for(&region) {
                    region = group.extract(Some(matmul));
                    absorbed[matmul] = true;
                }
                nodes.push(region);
            }
            _ if absorbed[members[0]] => {}
            _ => nodes.push(block.nodes[members[0]].clone()),
        }
    }
    nodes.reverse();
    nodes
}

struct Group<'a> {
    grouping: &'a Grouping<'a>,
    readers: &'a PerValue<Readers>,
    number: usize,
    members: &'a [usize],
    rows: &'a Dim,
}

impl Group<'_> {
    /// The last matmul that only this group reads, if `region` can run on any block of it.
    fn matmul_for(&self, region: &Node) -> Option<usize> {
        let block = self.grouping.block;
        let mixes_columns = |node: &Node| matches!(node.op, Op::Reduce(_) | Op::Slice(_) | Op::Concat(_));
        if region.op.body()?.nodes.iter().any(mixes_columns) {
            return None;
        }
        let fits = |&value: &Value| {
            let index = self.grouping.producers[value]?;
            let ty = &block.types[value];
            let op = &block.nodes[index].op;
            let fits = op.is_matmul()
                && self.readers[value] == Readers::Group(self.number)
                && (has_fast_kernels(ty.dtype()) || matches!(op, Op::MatMul(matmul) if matmul.is_of_bytes()))
                && ty.rank() == 2
                && ty.shape()[0] == *self.rows
                && region.results.iter().all(|&result| block.types[result].count() == ty.count());
            fits.then_some(index)
        };
        region.operands.iter().filter_map(fits).max()
    }

    fn extract(&self, matmul: Option<usize>) -> Node {
        let block = self.grouping.block;
        let mut region = Region { block, body: Block::default(), inner: FxHashMap::default(), operands: Values::new() };
        if let Some(matmul) = matmul {
            region.copy(&block.nodes[matmul], Reading::Repeated);
        }
        let mut results = Values::new();
        for &member in self.members {
            let node = &block.nodes[member];
            let reading = self.grouping.forms[member].as_ref().map_or(Reading::ByRow, |form| form.reading);
            if reading == Reading::ByRow {
                node.operands.iter().for_each(|&operand| self.copy_views(&mut region, operand));
            }
            let inner = region.copy(node, reading);
            if self.readers[node.results[0]] != Readers::Group(self.number) {
                region.body.results.push(inner);
                results.push(node.results[0]);
            }
        }
        let origin = &block.nodes[matmul.unwrap_or(self.members[self.members.len() - 1])].origin;
        let op = Fused { rows: self.rows.clone(), body: region.body }.into();
        Node { op, operands: region.operands, results, origin: origin.clone() }
    }

    /// Copies the chain of views that ends in `value`, as far as the region lacks it.
    fn copy_views(&self, region: &mut Region<'_>, value: Value) {
        let mut chain = Vec::new();
        let mut next = Some(value);
        while let Some(value) = next.filter(|&value| !region.inner.contains_key(&(value, Reading::ByRow))) {
            let Some((view, reading)) = self.grouping.view(value, self.rows) else { break };
            let node = &self.grouping.block.nodes[view];
            chain.push((node, reading));
            let source = self.grouping.source(view);
            node.operands.iter().filter(|&&fill| Some(fill) != source).for_each(|&fill| self.copy_views(region, fill));
            next = source.filter(|_| reading == Reading::ByRow);
        }
        chain.into_iter().rev().for_each(|(node, reading)| _ = region.copy(node, reading));
    }
}

/// The body of a region under construction.
struct Region<'a> {
    block: &'a Block,
    body: Block,
    /// A value that is read both row by row and whole is two parameters.
    inner: FxHashMap<(Value, Reading), Value>,
    operands: Values,
}

impl Region<'_> {
    /// Copies a node. Operands that the region does not compute become parameters.
    fn copy(&mut self, node: &Node, reading: Reading) -> Value {
        let operands = node.operands.iter().map(|&operand| {
            *self.inner.entry((operand, reading)).or_insert_with(|| {
                self.operands.push(operand);
                self.body.add_param(self.block.types[operand].clone())
            })
        });
        let operands: Values = operands.collect_dyn();
        let result =
            self.body.add_node(node.op.clone(), &operands, self.block.types[node.results[0]].clone(), &node.origin);
        self.inner.insert((node.results[0], Reading::ByRow), result);
        result
    }
}

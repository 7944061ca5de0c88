//! Splitting and merging the matmuls of a loop's rows with invariant matrices.

use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{Concat, MatMul, Role, Scan, Slice};
use crate::ir::{Block, Dim, Node, Op, PerValue, Value, Var};
use crate::passes::rewrite::{one, rewrite_with};

/// The matmuls of a loop body whose right operand is a plain invariant, and whose left operand is an untransposed matrix.
fn invariant_matmuls(scan: Option<&Scan>) -> Vec<(&Node, MatMul)> {
    let Some(scan) = scan else { return Vec::new() };
    let mut invariant = scan.body.table(false);
    for (param, role) in scan.params() {
        invariant[param] = role == Role::Invariant;
    }
    let matmuls = scan.body.nodes.iter().filter_map(|node| match node.op {
        Op::MatMul(matmul) if !matmul.transpose_left && !matmul.is_prepacked() && invariant[node.operands[1]] => {
            (scan.body.types[node.results[0]].rank() == 2).then_some((node, matmul))
        }
        _ => None,
    });
    matmuls.collect_dyn()
}

/// The ways in which a matmul with invariant weights is worth splitting.
#[derive(Clone, Default)]
struct Splits {
    /// If its left operand is a concatenation, whether each part depends on a carry.
    parts_need_carry: Vec<bool>,
    /// Whether it is only read in slices of its columns, and the carries do not need them all.
    by_columns: bool,
}

fn plan_splits(block: &Block, scan: Option<&Scan>) -> PerValue<Splits> {
    let mut splits = block.table(Splits::default());
    let Some(scan) = scan else { return splits };
    let feeds_carry = block.ancestors(scan.updates());
    let producers = block.producers();
    let (mut needs_carry, mut read_whole) = (block.table(false), block.table(false));
    let mut carried_columns = block.table(Dim::from(0));
    for (param, role) in scan.params() {
        needs_carry[param] = role == Role::Carry;
    }
    for &result in &block.results {
        read_whole[result] = true;
    }
    for node in &block.nodes {
        let needs = node.operands.iter().any(|&operand| needs_carry[operand]);
        for &result in &node.results {
            needs_carry[result] = needs;
        }
        match node.op {
            Op::Slice(Slice { axis: 1, .. }) if feeds_carry[node.results[0]] => {
                let columns = &mut carried_columns[node.operands[0]];
                *columns = columns.clone() + &block.types[node.results[0]].shape()[1];
            }
            Op::Slice(Slice { axis: 1, .. }) => {}
            _ => node.operands.iter().for_each(|&operand| read_whole[operand] = true),
        }
    }
    for (node, _) in invariant_matmuls(Some(scan)) {
        let joined = producers[node.operands[0]].filter(|left| left.op == Op::Concat(Concat { axis: 1 }));
        let parts_need_carry =
            joined.iter().flat_map(|left| &left.operands).map(|&part| needs_carry[part]).collect_dyn();
        let matmul = node.results[0];
        let spare = block.types[matmul].shape()[1].clone() - &carried_columns[matmul];
        splits[matmul] = Splits {
            parts_need_carry,
            by_columns: !read_whole[matmul] && spare.number().is_some_and(|spare| spare > 0),
        };
    }
    splits
}

/// Separates the parts of a matmul that can leave its loop from those that cannot.
///
/// ```text
/// concat(x, h)·W    becomes   x·W[..n, ..] + h·W[n.., ..]
/// (dz·V)[.., ..n]   becomes   dz·V[.., ..n]
/// ```
pub(crate) fn split_matmuls(block: &Block) -> Result<Block> {
    rewrite_with(block, plan_splits, |site, splits| match site.op {
        Op::MatMul(matmul) => {
            let needs_carry = &splits[site.node.results[0]].parts_need_carry;
            (needs_carry.contains(&true) && needs_carry.contains(&false)).then_some(())?;
            let mut parts = site.operands[0].producer()?.1.into_iter();
            let mut end = Dim::from(0);
            let terms = needs_carry.chunk_by(bool::eq).map(|run| {
                let left = site.g.concat(1, parts.by_ref().take(run.len()).collect_dyn::<Vec<_>>());
                let start = end.clone();
                end = start.clone() + left.dim(1);
                let rows = Slice { axis: matmul.right_axes()[0], bounds: [start, end.clone()] };
                left.apply_with(*matmul, site.operands[1].apply(rows))
            });
            terms.reduce(|a, b| a + b).map(one)
        }
        Op::Slice(slice) if splits[site.node.operands[0]].by_columns => {
            let (Op::MatMul(matmul), factors) = site.operands[0].producer()? else { return None };
            let columns = Slice { axis: matmul.right_axes()[1], bounds: slice.bounds.clone() };
            Some(one(factors[0].apply_with(matmul, factors[1].apply(columns))))
        }
        _ => None,
    })
}

/// Merges the matmuls of a loop that share their left operand into one wide matmul. The results keep their exact bits.
///
/// ```text
/// h·U, h·V   become   slices of h·concat(U, V)
/// ```
pub(crate) fn merge_matmuls(block: &Block) -> Result<Block> {
    let by_left_operand = |block: &Block, scan: Option<&Scan>| {
        let mut rights: PerValue<Vec<(MatMul, Value)>> = block.table(Vec::new());
        for (node, matmul) in invariant_matmuls(scan) {
            if block.types[node.operands[1]].fixed_shape().is_some() {
                rights[node.operands[0]].push((matmul, node.operands[1]));
            }
        }
        rights
    };
    rewrite_with(block, by_left_operand, |site, rights| {
        let &Op::MatMul(matmul) = site.op else { return None };
        let alike = rights[site.node.operands[0]].iter().filter(|(other, _)| *other == matmul);
        let own = alike.clone().position(|&(_, right)| right == site.node.operands[1])?;
        let rights: Vec<Var<'_>> = alike.map(|&(_, right)| site.var(right)).collect_dyn();
        (rights.len() > 1).then(|| {
            let axis = matmul.right_axes()[1] as isize;
            let end = |parts: usize| rights[..parts].iter().fold(Dim::from(0), |sum, part| sum + part.dim(axis));
            let merged = site.operands[0].apply_with(matmul, site.g.concat(axis, &rights));
            one(merged.apply(Slice { axis: 1, bounds: [end(own), end(own + 1)] }))
        })
    })
}

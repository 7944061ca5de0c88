//! Splitting and merging the products of a loop's rows with invariant matrices.

use crate::error::Result;
use crate::ir::ops::{Concat, MatMul, Role, Scan, Slice};
use crate::ir::{Block, Dim, Node, Op, PerValue, Value, Var};
use crate::passes::rewrite::{one, rewrite_with};

/// The products in a loop body of a matrix that is not transposed with an invariant.
fn recurring(scan: Option<&Scan>) -> Vec<(&Node, MatMul)> {
    let Some(scan) = scan else { return Vec::new() };
    let mut invariant = scan.body.table(false);
    scan.params().for_each(|(param, role)| invariant[param] = role == Role::Invariant);
    let products = scan.body.nodes.iter().filter_map(|node| match node.op {
        Op::MatMul(product) if !product.transpose_left && invariant[node.operands[1]] => {
            (scan.body.types[node.results[0]].rank() == 2).then_some((node, product))
        }
        _ => None,
    });
    products.collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Cut {
    Never,
    /// A recurring product, to be cut if its left operand is a concatenation.
    Depth,
    /// One that is only read in slices of its columns, of which some feed no carry.
    Columns,
}

fn plan_cuts(block: &Block, scan: Option<&Scan>) -> PerValue<Cut> {
    let mut cuts = block.table(Cut::Never);
    let feeds_carry = block.ancestors(scan.into_iter().flat_map(Scan::updates));
    let (mut read_whole, mut idle_slice) = (block.table(false), block.table(false));
    block.results.iter().for_each(|&result| read_whole[result] = true);
    for node in &block.nodes {
        match node.op {
            Op::Slice(Slice { axis: 1, .. }) => idle_slice[node.operands[0]] |= !feeds_carry[node.results[0]],
            _ => node.operands.iter().for_each(|&operand| read_whole[operand] = true),
        }
    }
    for (node, _) in recurring(scan) {
        let value = node.results[0];
        cuts[value] = if idle_slice[value] && !read_whole[value] { Cut::Columns } else { Cut::Depth };
    }
    cuts
}

/// Separates the parts of a product that can leave its loop from those that cannot.
///
/// ```text
/// concat(x, h)·W    becomes   x·W[..n, ..] + h·W[n.., ..]
/// (dz·V)[.., ..n]   becomes   dz·V[.., ..n]
/// ```
pub(crate) fn split_products(block: &Block) -> Result<Block> {
    rewrite_with(block, plan_cuts, |site, cuts| match site.op {
        Op::MatMul(product) if cuts[site.node.results[0]] != Cut::Never => {
            let (Op::Concat(Concat { axis: 1 }), parts) = site.operands[0].producer()? else {
                return None;
            };
            let mut end = Dim::from(0);
            let terms = parts.into_iter().map(|part| {
                let start = end.clone();
                end = start.clone() + part.dim(1);
                let rows = Slice { axis: product.right_axes()[0], bounds: [start, end.clone()] };
                part.apply_with(*product, site.operands[1].apply(rows))
            });
            terms.reduce(|a, b| a + b).map(one)
        }
        Op::Slice(slice) if cuts[site.node.operands[0]] == Cut::Columns => {
            let (Op::MatMul(product), factors) = site.operands[0].producer()? else { return None };
            let columns = Slice { axis: product.right_axes()[1], bounds: slice.bounds.clone() };
            Some(one(factors[0].apply_with(product, factors[1].apply(columns))))
        }
        _ => None,
    })
}

/// Makes one wide product of those in a loop that share their left operand. No bits change.
///
/// ```text
/// h·U, h·V   become   slices of h·concat(U, V)
/// ```
pub(crate) fn merge_products(block: &Block) -> Result<Block> {
    let by_left_operand = |block: &Block, scan: Option<&Scan>| {
        let mut rights: PerValue<Vec<(MatMul, Value)>> = block.table(Vec::new());
        for (node, product) in recurring(scan) {
            if block.types[node.operands[1]].fixed_shape().is_some() {
                rights[node.operands[0]].push((product, node.operands[1]));
            }
        }
        rights
    };
    rewrite_with(block, by_left_operand, |site, rights| {
        let &Op::MatMul(product) = site.op else { return None };
        let alike = rights[site.node.operands[0]].iter().filter(|(other, _)| *other == product);
        let own = alike.clone().position(|&(_, right)| right == site.node.operands[1])?;
        let rights: Vec<Var<'_>> = alike.map(|&(_, right)| site.var(right)).collect();
        (rights.len() > 1).then(|| {
            let axis = product.right_axes()[1] as isize;
            let end = |parts: usize| rights[..parts].iter().fold(Dim::from(0), |sum, part| sum + part.dim(axis));
            let merged = site.operands[0].apply_with(product, site.g.concat(axis, &rights));
            one(merged.apply(Slice { axis: 1, bounds: [end(own), end(own + 1)] }))
        })
    })
}

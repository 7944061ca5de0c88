//! Operators that build matrices from diagonals and blocks, and small linear algebra.

use super::Node;
use super::layout::diagonal_of;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::determinant::determinant;
use crate::formats::build::pad::{Border, pad};
use crate::formats::build::{axes_of, axis_of, exact_shape, index, iota, layout, shape, shape_from, size};
use crate::ir::{Dim, Var};

table! { n;
    "diag" "diagonal" => diag(n)?;
    "diag_embed" "offset dim1 dim2" => diag_embed(n)?;
    "diagflat" "offset" => on_diagonal(n.x()?.reshaped(&[n.x()?.ty().count()]), n.int("offset").unwrap_or(0))?;
    "trace" "" => diagonal_of(n, n.y()?, [0, 1], 0)?.sum();
    "fill_diagonal" "fill_value" => fill_diagonal(n)?;
    "tril_indices triu_indices" "row col offset dtype" => triangle_indices(n)?;
    "block_diag" "tensors" => block_diagonal(n)?;
    "kron" "other" => kronecker(n.y()?, n.value("other")?)?;
    "det linalg_det _linalg_det" "A" => determinant(n.y()?)?;
    "cross linalg_cross" "other dim" => cross(n)?;
}

fn zeros_around(x: Var<'_>, axis: usize, amounts: [Dim; 2]) -> Result<Var<'_>> {
    pad(x, axis, amounts, Border::Constant(x.new_zeros([0usize; 0])))
}

/// Square matrices that have the last axis of `x` on a diagonal, and zeros elsewhere.
fn on_diagonal(x: Var<'_>, offset: i64) -> Result<Var<'_>> {
    let last = shape_from(x, 1)?.len() - 1;
    let columns = zeros_around(x, last, [offset, offset.saturating_neg()].map(|amount| Dim::integer(amount.max(0))))?;
    let indices = columns.indices_along(-1);
    let is_diagonal = (indices - indices.unsqueeze(1)).equal(size(x.guard(), &Dim::integer(offset)));
    Ok(is_diagonal.select(columns.unsqueeze(-2), 0.0))
}

fn diag<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let offset = n.int("diagonal").unwrap_or(0);
    if x.ty().rank() == 1 { on_diagonal(x, offset) } else { diagonal_of(n, x, [0, 1], offset) }
}

fn diag_embed<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let rank = n.x()?.ty().rank() + 1;
    let matrices = on_diagonal(n.x()?, n.int("offset").unwrap_or(0))?;
    let axes = axes_of(rank, &[n.int("dim1").unwrap_or(-2), n.int("dim2").unwrap_or(-1)])?;
    let source = |axis: usize| match axes.iter().position(|&own| own == axis) {
        Some(side) => rank - 2 + side,
        None => axis - axes.iter().filter(|&&own| own < axis).count(),
    };
    Ok(matrices.permuted((0..rank).map(source).collect_dyn()))
}

fn fill_diagonal<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.y()?;
    let [rows, cols] = exact_shape(x)?.map(|len| iota(n.g(), &len));
    Ok(rows.unsqueeze(1).equal(cols).select(n.value("fill_value")?, x))
}

fn triangle_indices<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let all = n.g().fill(crate::ir::Type::new(crate::DType::Bool, [n.size("row")?, n.size("col")?]), 1.0);
    let offset = n.optional("offset").unwrap_or_else(|| size(n.g(), &0.into()));
    Ok(n.g().stack(0, index::nonzero(layout::triangle(all, offset, n.is("triu"))?)))
}

fn block_diagonal<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let dtype = n.dtype()?;
    let as_matrix = |block: Var<'g>| layout::expand(block.cast(dtype), &[Dim::ONE, Dim::ONE]);
    let blocks = n.tensors("tensors").into_iter().map(as_matrix).collect_dyn::<Result<Vec<_>>>()?;
    let mut before = Dim::from(0);
    let mut after = blocks.iter().fold(Dim::from(0), |width, block| width + block.dim(1));
    let mut bands = Vec::new();
    for block in blocks {
        after = after - block.dim(1);
        bands.push(zeros_around(block, 1, [before.clone(), after.clone()])?);
        before = before + block.dim(1);
    }
    Ok(n.g().concat(0, bands))
}

fn kronecker<'g>(a: Var<'g>, b: Var<'g>) -> Result<Var<'g>> {
    let ones = vec![Dim::ONE; a.ty().rank().max(b.ty().rank())];
    let [outer, inner] = [shape(layout::expand(a, &ones)?), shape(layout::expand(b, &ones)?)];
    let interleaved = |first: &[Dim], second: &[Dim]| {
        first.iter().zip(second).flat_map(|(a, b)| [a.clone(), b.clone()]).collect_dyn::<Vec<_>>()
    };
    let sizes: Vec<_> = outer.iter().zip(&inner).map(|(a, b)| a.clone() * b).collect_dyn();
    Ok((a.reshaped(&interleaved(&outer, &ones)) * b.reshaped(&interleaved(&ones, &inner))).reshaped(&sizes))
}

/// Without an axis, `cross` takes the first of size 3, and `linalg_cross` the last.
fn cross<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [a, b] = [n.y()?, n.value("other")?];
    let sizes = shape(a);
    let first = sizes.iter().position(|size| size.fixed() == Some(3)).filter(|_| !n.is("linalg"));
    let axis = axis_of(sizes.len(), n.int("dim").unwrap_or(first.map_or(-1, |axis| axis as i64)))?;
    ensure!(sizes[axis].may_equal(&3.into()), Type, "needs vectors of 3 elements, not {}", sizes[axis]);
    let [[ax, ay, az], [bx, by, bz]] = [a, b].map(|v| v.conform_axis(axis, &3.into(), "cross").split(axis as isize));
    Ok(n.g().concat(axis as isize, [ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx]))
}

//! Operators that join tensors, and that split them.

use super::layout::mesh;
use super::{Arg, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::{axis_of, layout, size, slice};
use crate::ir::{Dim, Var};

table! { n;
    "split split_with_sizes unsafe_split chunk unsafe_chunk" "split_size split_sizes chunks dim" View => split(n)?;
    "unbind" "dim" View => { let axis = n.axis("dim", 0)?; layout::split(n.x()?, axis, &vec![Dim::ONE; n.call.metas.len()]).iter().map(|it| it.squeeze(axis as isize)).collect_dyn::<Vec<_>>() };
    "tensor_split" "sections indices tensor_indices_or_sections dim" View => split_at(n, n.int("dim").unwrap_or(0))?;
    "hsplit" "sections indices" View => split_at(n, (n.x()?.ty().rank() > 1).into())?;
    "vsplit" "sections indices" View => split_at(n, 0)?;
    "dsplit" "sections indices" View => split_at(n, 2)?;

    "cat concat concatenate" "tensors dim" => n.g().concat(n.int("dim").unwrap_or(0) as isize, parts(n, true)?);
    "stack" "tensors dim" => n.g().stack(n.int("dim").unwrap_or(0) as isize, &parts(n, false)?);
    "hstack" "tensors" => { let parts = with_rank(parts(n, true)?, 1)?; n.g().concat(parts.iter().any(|part| part.ty().rank() > 1).into(), parts) };
    "vstack row_stack" "tensors" => n.g().concat(0, with_rank(parts(n, false)?, 2)?);
    "dstack" "tensors" => n.g().concat(2, with_rank(parts(n, false)?, 3)?);
    "column_stack" "tensors" => n.g().concat(1, parts(n, false)?.into_iter().map(|part| part.aligned_first(part.ty().rank().max(2))).collect_dyn::<Vec<_>>());
    "atleast_1d atleast_2d atleast_3d" "tensors" View => with_rank([n.tensors("self"), n.tensors("tensors")].concat(), n.spatial_axes().unwrap_or(1))?;
    "cartesian_prod" "tensors" => cartesian_product(n)?;
}

/// Gives each tensor at least `rank` axes. The first two are added in front, and a third at the end.
fn with_rank(all: Vec<Var<'_>>, rank: usize) -> Result<Vec<Var<'_>>> {
    let ones = vec![Dim::ONE; rank.min(2)];
    all.into_iter().map(|x| Ok(layout::expand(x, &ones)?.aligned_first(rank.max(x.ty().rank())))).collect_dyn()
}

fn cartesian_product<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let columns: Vec<_> = mesh(n)?.into_iter().map(|grid| grid.reshaped(&[grid.ty().count()])).collect_dyn();
    Ok(if let [only] = columns[..] { only } else { n.g().stack(1, columns) })
}

/// Splits at given indices, or into sections of which the first are longer by one if they cannot all be equal.
fn split_at<'g>(n: &Node<'_, '_, 'g>, axis: i64) -> Result<Vec<Var<'g>>> {
    let x = n.x()?;
    let axis = axis_of(x.ty().rank(), axis)?;
    let total = x.dim(axis as isize);
    let count = n.call.metas.len();
    ensure!(count > 0, Type, "needs at least one section");
    let given = n.optional("tensor_indices_or_sections");
    if n.has("sections") || given.is_some_and(|it| it.ty().rank() == 0) {
        let shortest = total.quotient(count);
        let longer = total - shortest.clone() * count;
        let lengths = n.known().lengths();
        let start = |part: usize| shortest.clone() * part + lengths.min(&part.into(), &longer);
        let end = |part: usize| if part + 1 == count { x.dim(axis as isize) } else { start(part + 1) };
        return Ok((0..count)
            .map(|part| layout::narrow(x, axis, &start(part), &(end(part) - start(part))))
            .collect_dyn());
    }
    let indices = match given {
        Some(indices) => (0..count - 1).map(|at| indices.slice(0, at..=at).squeeze(0)).collect_dyn(),
        None => n.tensors("indices"),
    };
    let bounds = [vec![size(n.g(), &0.into())], indices, vec![size(n.g(), &total)]].concat();
    bounds.windows(2).map(|ends| slice::slice(n.known(), x, axis, [ends[0], ends[1]], 1)).collect_dyn()
}

fn split<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let x = n.x()?;
    let axis = n.axis("dim", 0)?;
    let count = n.call.metas.len();
    let total = x.dim(axis as isize);
    let sizes = match (n.get("split_size"), n.has("chunks")) {
        (_, true) => layout::chunks(&total, &slice::steps(&total, n.count("chunks", 1)?.max(1)), count),
        (Some(Arg::List(_)), _) => n.sizes("split_size"),
        (Some(_), _) => layout::chunks(&total, &n.size("split_size")?, count),
        (None, _) => n.sizes("split_sizes"),
    };
    Ok(layout::split(x, axis, &sizes))
}

/// In the dtype of the result. An empty vector can be joined to anything.
fn parts<'g>(n: &Node<'_, '_, 'g>, skips_empty: bool) -> Result<Vec<Var<'g>>> {
    let mut parts = n.tensors("tensors");
    let dtype = n.dtype()?;
    let is_void = |part: &Var<'g>| part.ty().shape() == [0.into()];
    if skips_empty && !parts.iter().all(is_void) {
        parts.retain(|part| !is_void(part));
    }
    Ok(parts.into_iter().map(|part| part.cast(dtype)).collect_dyn())
}

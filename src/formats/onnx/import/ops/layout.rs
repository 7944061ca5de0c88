//! Ops that rearrange elements.

use super::Node;
use super::reshape::{reshape, squeeze};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::layout;
use crate::formats::build::pad::{self, Border};
use crate::formats::build::{self, along, axes_of, count, fixed, item, shape, slice};
use crate::ir::{Dim, Var};
use crate::tensor::Scalar;

table! { n;
    Identity "" => n.item(0);
    Reshape "allowzero" => reshape(n)?;
    Flatten "axis" => flatten(n)?;
    Squeeze "axes" => squeeze(n)?;
    Unsqueeze "axes" => layout::unsqueeze(n.x(0)?, &n.required("axes", n.axes(1)?)?)?;
    Transpose "perm" => n.x(0)?.permuted(if n.ints("perm").is_some() { n.counts("perm")? } else { (0..n.x(0)?.ty().rank()).rev().collect_dyn() });
    Expand "" => layout::expand(n.x(0)?, &n.sizes(1)?)?;
    Tile "" => layout::tile(n.x(0)?, &n.sizes(1)?)?;
    Concat "axis" => n.g().concat(n.required("axis", n.int("axis"))? as isize, n.all()?);
    Split "axis split num_outputs" => split(n)?;
    Slice "starts ends axes" => slice(n)?;
    Pad "mode=constant|edge|reflect|wrap pads value" => pad(n)?;
    CenterCropPad "axes" => center(n)?;
    Trilu "upper" => layout::triangle(n.x(0)?, n.optional(1).map_or(n.g().fill("i64[]", 0.0), item), n.flag("upper", true))?;
    DepthToSpace "blocksize mode=DCR|CRD" => layout::depth_to_space(n.x(0)?, n.count("blocksize")?, n.text("mode") != "CRD")?;
    SpaceToDepth "blocksize mode=DCR|CRD" => layout::space_to_depth(n.x(0)?, n.count("blocksize")?, n.text("mode") != "CRD")?;
    ReverseSequence "batch_axis time_axis" => reverse_sequences(n)?;
}

fn flatten<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let shape = shape(n.x(0)?);
    let axis = if n.int("axis").unwrap_or(1) == shape.len() as i64 { shape.len() } else { n.axis(x, 1)? };
    Ok(x.reshaped(&[&shape[..axis], &shape[axis..]].map(Dim::product)))
}

fn split<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let x = n.x(0)?;
    let parts = n.int("num_outputs").map_or(Ok(n.outputs.len()), count)?;
    let axis = n.axis(x, 0)?;
    ensure!(parts == n.outputs.len() && parts > 0, Format, "it has {} outputs for {parts} parts", n.outputs.len());
    let total = x.dim(axis as isize);
    let sizes = match (n.optional(1), n.ints("split")) {
        (Some(_), _) => n.sizes(1)?,
        (_, Some(sizes)) => sizes.iter().map(|&size| Dim::integer(size)).collect_dyn(),
        _ => layout::chunks(&total, &slice::steps(&total, parts), parts),
    };
    Ok(layout::split(x, axis, &sizes))
}

fn slice<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let (x, starts, ends) = (n.x(0)?, n.input_or_ints(1, "starts")?, n.input_or_ints(2, "ends")?);
    let count = fixed(&starts.dim(0))?;
    let axes = axes_of(x.ty().rank(), &n.axes(3)?.unwrap_or_else(|| (0..count as i64).collect_dyn()))?;
    let steps = n.integers(4)?.unwrap_or_else(|| vec![1; count]);
    ensure!(axes.len() == count && steps.len() == count, Format, "needs an axis and a step for each start");
    (0..count).try_fold(x, |x, index| {
        slice::slice(
            n.known(),
            x,
            axes[index],
            [starts, ends].map(|all| item(all.slice(0, index..=index))),
            steps[index],
        )
    })
}

fn zero<'g>(x: Var<'g>) -> Var<'g> {
    build::scalar(x.guard(), x.dtype(), Scalar::Int(0))
}

/// The axes that an op names, or else all of `x`.
fn axes_or_all(x: Var<'_>, axes: Option<Vec<i64>>) -> Result<Vec<usize>> {
    axes.map_or_else(|| Ok((0..x.ty().rank()).collect_dyn()), |axes| axes_of(x.ty().rank(), &axes))
}

fn pad<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    let amounts = n.known().amounts(n.input_or_ints(1, "pads")?)?;
    let axes = axes_or_all(x, n.integers(3)?)?;
    ensure!(amounts.len() == 2 * axes.len(), Format, "needs two amounts for each axis");
    let border = match n.text("mode") {
        "edge" => Border::Edge,
        "reflect" => Border::Reflect,
        "wrap" => Border::Wrap,
        _ => Border::Constant(
            n.optional(2).map_or_else(|| x.new_full([0usize; 0], n.float("value").unwrap_or(0.0)), item),
        ),
    };
    let ends = |index: usize| [index, index + axes.len()].map(|index| amounts[index].clone());
    axes.iter().enumerate().try_fold(x, |x, (index, &axis)| pad::cut_then_pad(x, axis, ends(index), border))
}

fn center<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x(0)?;
    axes_or_all(x, n.axes(2)?)?.into_iter().zip(n.sizes(1)?).try_fold(x, |x, (axis, size)| {
        let gain = size - x.dim(axis as isize);
        let before = n.required("shape", n.known().lengths().truncated_quotient(&gain, &2.into()))?;
        pad::pad(x, axis, [before.clone(), gain - before], Border::Constant(zero(x)))
    })
}

fn reverse_sequences<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [x, lengths] = n.first()?;
    let [batch, time] = [n.int("batch_axis").unwrap_or(1), n.int("time_axis").unwrap_or(0)];
    ensure!(matches!((batch, time), (0, 1) | (1, 0)), Format, "the batch and time must be the first two axes");
    let rows = x.moved(batch as usize, 0);
    let steps = rows.indices_along(1);
    let lengths = along(lengths, 0, 2);
    Ok(rows.pick(steps.less(lengths).select(lengths - 1.0 - steps, steps)).moved(0, batch as usize))
}

//! Operators that rearrange elements.

use super::{Arg, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::arithmetic::floor_divide;
use crate::formats::build::assume::{count_of_ones, refuse_if};
use crate::formats::build::doubling::search_sorted;
use crate::formats::build::index::{Combine, gather, scatter_through, take};
use crate::formats::build::layout;
use crate::formats::build::pad::{self, Border};
use crate::formats::build::{self, along, axes_of, axis_of, iota, shape, size, slice};
use crate::ir::{Dim, Var};
use crate::tensor::{DType, Tensor};

table! { n;
    "view _unsafe_view" "size dtype" View => if n.has("dtype") { reinterpreted(n)? } else { layout::reshape(n.x()?, n.sizes("size"))? };
    "view_as" "other" View => n.x()?.reshaped(&shape(n.tensor("other")?));
    "reshape" "shape" ViewIfAble => layout::reshape(n.x()?, n.sizes("shape"))?;
    "reshape_as" "other" ViewIfAble => n.x()?.reshaped(&shape(n.tensor("other")?));
    "flatten ravel" "start_dim end_dim" ViewIfAble => flatten(n)?;
    "unflatten" "dim sizes" View => layout::unmerge(n.x()?, n.axis("dim", 0)?, &n.sizes("sizes"))?;
    "squeeze" "dim" View => squeeze(n)?;
    "unsqueeze" "dim" View => layout::unsqueeze(n.x()?, &n.ints("dim"))?;
    "permute" "dims" View => n.x()?.permuted(axes_of(n.x()?.ty().rank(), &n.ints("dims"))?);
    "t numpy_T" "" View => n.x()?.permuted((0..n.x()?.ty().rank()).rev().collect_dyn());
    "transpose swapdims mT" "dim0 dim1" View => swap(n, [n.axis("dim0", -2)?, n.axis("dim1", -1)?])?;
    "swapaxes" "axis0 axis1" View => swap(n, [n.axis("axis0", 0)?, n.axis("axis1", 0)?])?;
    "movedim moveaxis" "source destination" View => move_axes(n)?;
    "expand broadcast_to" "size implicit" View => expand(n)?;
    "expand_as" "other" View => n.x()?.broadcast_like(n.tensor("other")?);
    "as_strided" "size stride storage_offset" View => strided(n, n.x()?)?;
    "as_strided_scatter" "src size stride storage_offset" => replaced(n, strided)?;
    "slice" "dim start end step" View => slice(n, n.x()?)?;
    "slice_scatter" "src dim start end step" => replaced(n, slice)?;
    "select" "dim index" View => select(n, n.x()?)?;
    "select_scatter" "src dim index" => replaced(n, select)?;
    "diagonal" "offset dim1 dim2" View => diagonal(n, n.x()?)?;
    "diagonal_scatter" "src offset dim1 dim2" => replaced(n, diagonal)?;
    "narrow" "dim start length" View => narrow(n)?;
    "unfold" "dimension size step" View => unfold(n)?;

    "broadcast_tensors" "tensors" View => broadcast_all(n.tensors("tensors"))?;
    "meshgrid" "tensors indexing" View => mesh(n)?;
    "repeat tile" "repeats dims" => tile(n)?;
    "repeat_interleave" "repeats dim output_size" => repeat_each(n)?;
    "flip" "dims" => axes_of(n.x()?.ty().rank(), &n.ints("dims"))?.into_iter().fold(n.x()?, Var::flipped);
    "fliplr" "" => n.x()?.flip(1);
    "flipud" "" => n.x()?.flip(0);
    "rot90" "k dims" => rotate(n)?;
    "roll" "shifts dims" => roll(n)?;
    "diff" "n dim prepend append" => differences(n)?;
    "tril triu" "diagonal" => layout::triangle(n.x()?, n.optional("diagonal").unwrap_or_else(|| n.g().fill("i64[]", 0.0)), n.is("triu"))?;
    "pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d" "pad padding mode value" => pad(n)?;
    "channel_shuffle native_channel_shuffle" "groups" => shuffle_channels(n)?;
    "pixel_shuffle" "upscale_factor" => per_image(n, layout::depth_to_space, n.count("upscale_factor", 1)?)?;
    "pixel_unshuffle" "downscale_factor" => per_image(n, layout::space_to_depth, n.count("downscale_factor", 1)?)?;
}

/// The first argument, with `src` in a view of it.
fn replaced<'g>(n: &Node<'_, '_, 'g>, view: fn(&Node<'_, '_, 'g>, Var<'g>) -> Result<Var<'g>>) -> Result<Var<'g>> {
    scatter_through(n.x()?, |positions| view(n, positions), n.tensor("src")?.cast(n.x()?.dtype()), Combine::Replace)
}

/// Moves pixels between channels and blocks. Any number of axes may come before the three of an image.
fn per_image<'g>(
    n: &Node<'_, '_, 'g>,
    rearrange: fn(Var<'g>, usize, bool) -> Result<Var<'g>>,
    block: usize,
) -> Result<Var<'g>> {
    let x = n.x()?;
    let mut batch = build::shape_from(x, 3)?;
    batch.truncate(batch.len() - 3);
    layout::unmerge(rearrange(layout::merge(x, 0..batch.len())?, block, false)?, 0, &batch)
}

/// The same bytes as elements of another dtype. If that has another size, the last axis grows or shrinks.
fn reinterpreted<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = super::complex::viewed(n)?;
    let dtype = n.dtype()?;
    let [old, new] = [x.dtype(), dtype].map(DType::size);
    // The bytes of truth values are 0 and 1.
    let x = if x.dtype() == DType::Bool { x.cast(DType::U8) } else { x };
    let stored = if dtype == DType::Bool { DType::U8 } else { dtype };
    if old == new {
        return Ok(x.bitcast(stored));
    }
    let unsigned = |size: usize| [DType::U8, DType::U16, DType::U32, DType::U64][size.ilog2() as usize];
    let signed = |size: usize| [DType::I8, DType::I16, DType::I32, DType::I64][size.ilog2() as usize];
    let last = build::shape_from(x, 1)?.len() - 1;
    let (narrow, wide) = (old.min(new), old.max(new));
    // The value of each narrow element within a wide one, whose least significant bytes come first.
    let places = Vec::from_iter((0..wide).step_by(narrow).map(|byte| 1i64 << (8 * byte)));
    let places = n.g().constant(&Tensor::new([wide / narrow], places)?).cast(signed(wide));
    let bits = if old < new {
        let digits = layout::unmerge(x.bitcast(unsigned(old)), last, &[Dim::integer(-1), (new / old).into()])?;
        (digits.cast(signed(new)) * places).sum_axis(-1)
    } else {
        layout::merge(floor_divide(x.bitcast(signed(old)).unsqueeze(-1), places), last..last + 2)?.cast(signed(new))
    };
    Ok(bits.bitcast(stored))
}

fn flatten<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    if x.ty().rank() == 0 {
        Ok(x.unsqueeze(0))
    } else {
        layout::merge(x, n.axis("start_dim", 0)?..n.axis("end_dim", -1)? + 1)
    }
}

/// Takes away those of the axes that have size 1.
fn squeeze<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let shape = shape(n.x()?);
    let axes = if n.has("dim") && !shape.is_empty() {
        axes_of(shape.len(), &n.ints("dim"))?
    } else {
        (0..shape.len()).collect_dyn()
    };
    // The graph goes on with the rank of the export, so an open axis that was 1 then must be 1 in every run.
    let at_export = |axis: usize| n.call.viewed(0)?.1?.sizes.get(axis)?.at_export();
    let (dropped, kept): (Vec<_>, Vec<_>) =
        axes.into_iter().partition(|&axis| shape[axis].is_one() || at_export(axis) == Some(1));
    let violation = count_of_ones(kept.iter().map(|&axis| &shape[axis]));
    let message = format!("the model was exported for sizes at which `squeeze` keeps each open axis of {}", x.ty());
    let scopes = if violation.number().is_none() { n.where_rank_matters() } else { Vec::new() };
    Ok(refuse_if(layout::squeeze(x, dropped), &violation, &message, scopes))
}

fn swap<'g>(n: &Node<'_, '_, 'g>, [a, b]: [usize; 2]) -> Result<Var<'g>> {
    let mut order: Vec<_> = (0..n.x()?.ty().rank()).collect_dyn();
    order.swap(a, b);
    Ok(n.x()?.permuted(order))
}

fn move_axes<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let rank = n.x()?.ty().rank();
    let from = axes_of(rank, &n.ints("source"))?;
    let to = axes_of(rank, &n.ints("destination"))?;
    let mut others = (0..rank).filter(|axis| !from.contains(axis));
    let source =
        |axis| to.iter().zip(&from).find(|(to, _)| **to == axis).map(|(_, &from)| from).or_else(|| others.next());
    Ok(n.x()?.permuted((0..rank).filter_map(source).collect_dyn()))
}

fn expand<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let mut sizes = n.sizes("size");
    for (size, own) in
        sizes.iter_mut().rev().zip(shape(x).into_iter().rev()).filter(|(size, _)| size.number() == Some(-1))
    {
        *size = own;
    }
    Ok(x.stretch(&sizes, x, "expand"))
}

/// `as_strided`. It indexes the storage of `x`, which is known only if `x` fills it without gaps or overlaps.
fn strided<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let unsupported = || error!(Unsupported, "it is supported only on a tensor without gaps or overlaps");
    let Some(Arg::Tensor(_, _, Some(meta))) = n.call.subject() else { return Err(unsupported()) };
    let mut own = meta.storage_layout().filter(|own| own.sizes.len() == x.ty().rank()).ok_or_else(unsupported)?;
    let sizes = n.sizes("size");
    let strides = n.sizes("stride");
    let offset = n.sizes("storage_offset").pop().map_or(0.into(), |offset| offset - own.offset);
    let keeps = |((size, new), &old): ((&Dim, &Dim), &usize)| size.is_one() || *new == old.into();
    if sizes == shape(x) && offset.fixed() == Some(0) && sizes.iter().zip(&strides).zip(&own.strides).all(keeps) {
        return Ok(x);
    }
    // The axes by falling stride. There are few, so inserting each in its place saves compiling a sort.
    let mut order = Vec::new();
    for (axis, stride) in own.strides.iter().enumerate() {
        order.insert(order.partition_point(|&earlier: &usize| own.strides[earlier] >= *stride), axis);
    }
    [own.sizes, own.strides] =
        [&own.sizes, &own.strides].map(|list| order.iter().map(|&axis| list[axis]).collect_dyn());
    if !own.is_contiguous() {
        return Err(unsupported());
    }
    let steps = sizes
        .iter()
        .zip(&strides)
        .enumerate()
        .map(|(axis, (len, stride))| along(iota(n.g(), len) * size(n.g(), stride), axis, sizes.len()));
    Ok(x.permuted(order).reshaped(&[x.ty().count()]).gather(steps.fold(size(n.g(), &offset), |a, b| a + b)))
}

fn slice<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let axis = n.axis("dim", 0)?;
    let step = n.int("step").unwrap_or(1);
    let bounds = [("start", 0.into()), ("end", x.dim(axis as isize))]
        .map(|(name, usual)| n.optional(name).unwrap_or_else(|| size(n.g(), &usual)));
    slice::slice(n.known(), x, axis, bounds, step)
}

fn select<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    take(n.known(), x, n.axis("dim", 0)?, n.tensor("index")?)
}

fn diagonal<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    diagonal_of(n, x, [n.axis("dim1", 0)?, n.axis("dim2", 1)?], n.int("offset").unwrap_or(0))
}

/// Replaces two axes with a last one for their diagonal.
pub(super) fn diagonal_of<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>, axes: [usize; 2], offset: i64) -> Result<Var<'g>> {
    let rank = build::shape_from(x, 2)?.len();
    let starts = [offset.saturating_neg(), offset].map(|start| Dim::integer(start.max(0)));
    let lengths = n.known().lengths();
    let [down, across] = [0, 1].map(|side| x.dim(axes[side] as isize) - &starts[side]);
    let len = lengths.positive(&lengths.min(&down, &across));
    let rows = x.permuted(axes.into_iter().chain((0..rank).filter(|axis| !axes.contains(axis))).collect_dyn());
    Ok(gather(rows, &starts.map(|start| iota(n.g(), &len) + size(n.g(), &start)))?.moved(0, rank.saturating_sub(2)))
}

fn narrow<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let axis = n.axis("dim", 0)?;
    let start = n.size("start")?;
    let start = n.known().lengths().less(&start, &0.into()) * x.dim(axis as isize) + start;
    Ok(layout::narrow(x, axis, &start, &n.size("length")?))
}

fn unfold<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let axis = n.axis("dimension", 0)?;
    let len = n.size("size")?;
    let step = n.count("step", 1)?.max(1);
    let starts = iota(n.g(), &((x.dim(axis as isize) - &len).quotient(step) + 1)) * step as f64;
    Ok(x.gather_along(axis, starts.unsqueeze(1) + iota(n.g(), &len)).moved(axis + 1, x.ty().rank()))
}

fn broadcast_all(all: Vec<Var<'_>>) -> Result<Vec<Var<'_>>> {
    all.iter().map(|&x| all.iter().try_fold(x, |x, other| layout::expand(x, other.ty().shape()))).collect_dyn()
}

pub(super) fn mesh<'g>(n: &Node<'_, '_, 'g>) -> Result<Vec<Var<'g>>> {
    let all = n.tensors("tensors");
    let place = |axis: usize| if n.text("indexing") == "xy" && axis < 2 && all.len() > 1 { 1 - axis } else { axis };
    broadcast_all(all.iter().enumerate().map(|(axis, &x)| along(x, place(axis), all.len())).collect_dyn())
}

fn tile<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let times = [n.sizes("repeats"), n.sizes("dims")].concat();
    let rank = times.len().max(x.ty().rank());
    layout::tile(layout::expand(x, &vec![Dim::ONE; rank])?, &[vec![Dim::ONE; rank - times.len()], times].concat())
}

/// Repeats each element along an axis. Given only the counts, it repeats their indices.
fn repeat_each<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let counts = n.tensor("repeats")?.cast(DType::I64);
    let x = n.optional("self").unwrap_or_else(|| counts.indices_along(0));
    let x = if n.has("dim") { x } else { x.reshaped(&[x.ty().count()]) };
    let axis = axis_of(x.ty().rank(), n.int("dim").unwrap_or(0))?;
    if counts.ty().count().is_one() {
        return layout::repeat(x, axis, &n.size("repeats")?, true);
    }
    let counts = counts.conform(&[x.dim(axis as isize)], "repeat_interleave");
    // A negative count makes the total negative, which fails the run.
    let total = counts.less(0.0).any().select(-1.0, counts.sum()).to_size("repeats");
    let mut places = iota(n.g(), &total);
    if n.has("output_size") {
        places = places.conform(&[n.size("output_size")?], "repeat_interleave");
    }
    Ok(x.gather_along(axis, search_sorted(counts.cumsum(0), places, true)?))
}

/// Turns by quarters, from the first of two axes toward the second.
fn rotate<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let axes = axes_of(x.ty().rank(), &if n.has("dims") { n.ints("dims") } else { vec![0, 1] })?;
    let [a, b] = axes[..] else { return Err(error!(Type, "needs two axes, not {axes:?}")) };
    Ok(match n.int("k").unwrap_or(1).rem_euclid(4) {
        0 => x,
        1 => swap(n, [a, b])?.flipped(a),
        2 => x.flipped(a).flipped(b),
        _ => swap(n, [a, b])?.flipped(b),
    })
}

fn shuffle_channels<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    Ok(layout::unmerge(x, 1, &[n.size("groups")?, Dim::integer(-1)])?.moved(1, 2).reshaped(&shape(x)))
}

fn roll<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let given = n.ints("dims");
    let (whole, axes) = if given.is_empty() { (x.reshaped(&[x.ty().count()]), vec![0]) } else { (x, given) };
    let rolled = axes
        .into_iter()
        .zip(n.tensors("shifts"))
        .try_fold(whole, |x, (axis, shift)| axis_of(x.ty().rank(), axis).map(|axis| x.rolled(axis, shift)));
    Ok(rolled?.reshaped(&shape(x)))
}

fn differences<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let axis = n.axis("dim", -1)?;
    let parts = ["prepend", "self", "append"].into_iter().filter(|name| n.has(name));
    let whole = n.g().concat(axis as isize, parts.map(|name| n.value(name)).collect_dyn::<Result<Vec<_>>>()?);
    Ok((0..n.count("n", 1)?).fold(whole, |x, _| {
        let len = x.dim(axis as isize);
        let first = n.known().lengths().min(&len, &1.into());
        let [before, after] = [&0.into(), &first].map(|start| layout::narrow(x, axis, start, &(len.clone() - &first)));
        if x.dtype() == DType::Bool { after ^ before } else { after - before }
    }))
}

/// The amounts come in pairs, from the last axis on.
fn pad<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.x()?;
    let mut amounts = Vec::new();
    for amount in [n.tensors("pad"), n.tensors("padding")].concat() {
        amounts.extend(n.known().amounts(amount)?);
    }
    ensure!(
        amounts.len() % 2 == 0 && amounts.len() / 2 <= x.ty().rank(),
        Type,
        "needs two amounts for each padded axis"
    );
    let border = match n.text("mode") {
        mode if mode == "reflect" || n.is("reflection") => Border::Reflect,
        mode if mode == "replicate" || n.is("replication") => Border::Edge,
        "circular" => Border::Wrap,
        _ if n.has("value") => Border::Constant(n.converted(n.get("value"), "value", x.dtype())?),
        _ => Border::Constant(build::scalar(n.g(), x.dtype(), false.into())),
    };
    let pad = if matches!(border, Border::Wrap) { pad::cut_then_pad } else { pad::pad };
    amounts
        .as_chunks()
        .0
        .iter()
        .zip((0..x.ty().rank()).rev())
        .try_fold(x, |x, (ends, axis)| pad(x, axis, ends.clone(), border))
}
